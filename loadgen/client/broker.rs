//! A broker to put under load. Its password is sent to it and shown nowhere.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lepus::message::MAX_SHORT_STRING_BYTES;
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use url::{Host, Url};

/// What an AMQP URI says.
pub struct Address {
    pub label: Option<String>,
    pub host_and_port: String,
    pub host: String,
    pub port: u16,
    pub is_tls: bool,
    pub user: String,
    pub password: String,
    pub vhost: String,
}

pub struct Node {
    pub address: Address,
    pub tls: Option<Arc<ClientConfig>>,
}

/// A lone broker, or the nodes of one cluster.
#[derive(Clone)]
pub struct Broker {
    /// What reports call it.
    pub label: String,
    /// At least one.
    pub nodes: Arc<[Node]>,
    /// Its process, if it runs on this host and is to be measured.
    pub pid: Option<i32>,
    /// How long it may stay silent while something is expected of it.
    pub timeout: Duration,
    /// For the connections under load. 0 turns heartbeats off.
    pub heartbeat_seconds: u16,
}

impl Broker {
    pub fn new(nodes: Vec<Node>, timeout: Duration) -> Self {
        let addresses = || nodes.iter().map(|node| &node.address);
        let label = addresses().find_map(|address| address.label.clone());
        let hosts: Vec<_> = addresses().map(|address| &*address.host_and_port).collect();
        Self {
            label: label.unwrap_or(hosts.join(",")),
            nodes: nodes.into(),
            pid: None,
            timeout,
            heartbeat_seconds: 0,
        }
    }

    /// How long to wait for each node while trying them in turn, so that one which is silent leaves
    /// time for the others.
    pub fn timeout_per_node(&self) -> Duration {
        self.timeout / self.nodes.len() as u32
    }

    /// The time between heartbeat ticks, of which there are two in each interval.
    pub fn heartbeat_tick(&self) -> Duration {
        Duration::from_secs(self.heartbeat_seconds.into()) / 2
    }
}

impl Address {
    /// Reads `[LABEL=]amqp[s]://[USER[:PASSWORD]@]HOST[:PORT][/VHOST]`.
    pub fn parse(text: &str) -> Result<Self> {
        let (label, uri) = match text.split_once('=') {
            Some((label, uri)) if !label.contains("://") => (Some(label.trim()), uri),
            _ => (None, text),
        };
        ensure!(
            !label.is_some_and(|label| label.contains(char::is_control)),
            "a label cannot hold control characters"
        );
        let url = Url::parse(uri)
            .context("expected a URI such as amqp://guest:guest@localhost:5672/%2F")?;
        let (is_tls, default_port) = match url.scheme() {
            "amqp" if url.has_authority() => (false, 5672),
            "amqps" if url.has_authority() => (true, 5671),
            _ => bail!("the URI must start with amqp:// or amqps://"),
        };
        ensure!(
            url.fragment().is_none(),
            "a '#' in the URI must be written %23"
        );
        ensure!(
            url.query().is_none(),
            "the URI takes no query: see --help for the TLS flags, and write a '?' as %3F"
        );
        // A second URI would pass for a part of the vhost, which errors show.
        ensure!(
            !url.path().contains("://"),
            "only the first URI of a list may have a label, and a comma must come before each other"
        );
        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string(),
            None => "localhost".into(),
        };
        let port = url.port().unwrap_or(default_port);
        let or_default = |part: &str, default: &str| -> Result<String> {
            let part = if part.is_empty() { default } else { part };
            Ok(percent_decode_str(part)
                .decode_utf8()
                .context("the URI is not UTF-8 once decoded")?
                .into_owned())
        };
        let vhost = or_default(url.path().strip_prefix('/').unwrap_or_default(), "/")?;
        ensure!(
            vhost.len() <= MAX_SHORT_STRING_BYTES,
            "a vhost's name is at most {MAX_SHORT_STRING_BYTES} bytes"
        );
        Ok(Self {
            label: label.map(str::to_owned),
            host_and_port: format!("{}:{port}", url.host_str().unwrap_or(&host)),
            user: or_default(url.username(), "guest")?,
            password: or_default(url.password().unwrap_or_default(), "guest")?,
            host,
            port,
            is_tls,
            vhost,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(uri: &str) -> String {
        let Address {
            label,
            host_and_port,
            host,
            port,
            is_tls,
            user,
            password,
            vhost,
        } = Address::parse(uri).unwrap();
        let label = label.unwrap_or(host_and_port);
        format!("{label} {host} {port} {is_tls} {user} {password} {vhost}")
    }

    #[test]
    fn uri_parts_are_decoded_and_missing_ones_have_defaults() {
        assert_eq!(
            parts("amqp://localhost"),
            "localhost:5672 localhost 5672 false guest guest /"
        );
        assert_eq!(
            parts("amqps://a%40b:p=%2F@[::1]/x%2Fy"),
            "[::1]:5671 ::1 5671 true a@b p=/ x/y"
        );
        assert_eq!(
            parts("Lepus=amqp://127.0.0.1:1/"),
            "Lepus 127.0.0.1 1 false guest guest /"
        );
    }

    #[test]
    fn a_bad_uri_is_refused_without_showing_its_password() {
        for uri in [
            "http://u:secret@localhost",
            "amqp://u:secret@localhost:99999",
            "u:secret@localhost",
            "amqp:/u:secret@localhost",
            "amqp://localhost/v,b=amqp://u:secret@localhost",
        ] {
            assert!(!format!("{:#}", Address::parse(uri).err().unwrap()).contains("secret"));
        }
    }
}
