//! The flags of `lepus serve`, which beat the files and the `RABBITMQ_*` variables.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use super::NodeName;
use super::value::Value;

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct Overrides {
    /// A file in the format of rabbitmq.conf; conf.d/*.conf beside it is read too
    #[arg(long = "config", env = "LEPUS_CONFIG", value_name = "FILE")]
    pub(crate) config_file: Option<PathBuf>,

    /// Where messages and definitions are kept [default: ~/.local/share/lepus]
    #[arg(long, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,

    /// Where to listen for AMQP: PORT, IP:PORT, HOST:PORT or none [default: 5672]
    #[arg(long, env = "LEPUS_AMQP", value_name = "ADDR")]
    pub(crate) amqp: Option<ListenerFlag>,

    /// Where to serve the HTTP API and the console [default: 15672]
    #[arg(long, env = "LEPUS_MANAGEMENT", value_name = "ADDR")]
    pub(crate) management: Option<ListenerFlag>,

    /// Where to serve Prometheus metrics [default: 127.0.0.1:15692]
    #[arg(long, env = "LEPUS_PROMETHEUS", value_name = "ADDR")]
    pub(crate) prometheus: Option<ListenerFlag>,

    /// How many shards to run [default: one for each CPU that this process may use]
    #[arg(long, env = "LEPUS_SHARDS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(crate) shards: Option<u16>,

    /// This node's name, and where the other nodes of a cluster reach it [default:
    /// lepus@HOSTNAME:25672]
    #[arg(long, env = "LEPUS_NODE_NAME", value_name = "NAME@HOST:PORT")]
    pub(crate) node_name: Option<NodeName>,

    /// A file with the secret that the nodes of a cluster share; with it, this node opens its
    /// cluster port
    #[arg(long, env = "LEPUS_CLUSTER_SECRET_FILE", value_name = "FILE")]
    pub(crate) cluster_secret_file: Option<PathBuf>,
}

/// What replaces a protocol's plain listeners.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ListenerFlag {
    Off,
    Port(u16),
    Address(SocketAddr),
}

impl ListenerFlag {
    /// The listener, if any. A bare port is on `interface`.
    pub(super) fn address(self, interface: IpAddr) -> Option<SocketAddr> {
        match self {
            Self::Off => None,
            Self::Port(port) => Some(SocketAddr::new(interface, port)),
            Self::Address(address) => Some(address),
        }
    }
}

impl FromStr for ListenerFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<ListenerFlag, String> {
        let text = text.trim();
        if text == "none" {
            return Ok(Self::Off);
        }
        if let Ok(port) = text.parse() {
            return Ok(Self::Port(port));
        }
        <SocketAddr as Value>::parse(text)
            .map(Self::Address)
            .map_err(|expected| format!("expected {expected}"))
    }
}
