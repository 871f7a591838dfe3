//! Listens for AMQP connections, and hands them to the shards in turn.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::anyhow;
use rustix::process::{Resource, getrlimit};
use socket2::SockRef;

use crate::config::{Certificates, Config};
use crate::runtime::Port;
use crate::shard::{Listener, NodeState, ShardMessage};

/// The descriptors that connections must leave free, so that each log can still open its segments.
const RESERVED_PER_LOG: u64 = 32;
/// The same for the catalog, the management API and the rest.
const RESERVED_FOR_NODE: u64 = 32;
/// How long to wait after `accept` fails, since trying again at once would fail the same way.
const BACKOFF: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// A bound port that is not yet served.
pub(super) struct Acceptor {
    port: Arc<Port>,
    pub(super) listener: Listener,
}

impl Acceptor {
    /// Binds every AMQP listener of the configuration.
    pub(super) fn bind_all(config: &Config) -> anyhow::Result<Vec<Self>> {
        let certificates = config.tls.as_ref().map(Certificates::load).transpose()?;
        let amqp = &config.amqp;
        let mut acceptors = Vec::new();
        for &address in &amqp.tcp_listeners {
            acceptors.push(Self::bind(address, None, amqp.backlog)?);
        }
        for &address in &amqp.tls_listeners {
            acceptors.push(Self::bind(address, certificates.clone(), amqp.backlog)?);
        }
        Ok(acceptors)
    }

    fn bind(
        address: SocketAddr,
        certificates: Option<Certificates>,
        backlog: u32,
    ) -> anyhow::Result<Self> {
        let (protocol, setting) = match certificates {
            Some(_) => ("amqp/ssl", "listeners.ssl.*"),
            None => ("amqp", "--amqp or listeners.tcp.*"),
        };
        let port = Port::bind(address, backlog)
            .map(Arc::new)
            .map_err(|error| match error.kind() {
                ErrorKind::AddrInUse => {
                    anyhow!("{address} is in use: stop what listens there, or change {setting}")
                }
                _ => anyhow!("cannot listen on {address}: {error}. Change {setting}"),
            })?;
        Ok(Self {
            listener: Listener {
                protocol,
                address: port.address(),
                certificates,
                client_port: Some(port.clone()),
            },
            port,
        })
    }

    /// Accepts on a thread of its own, for as long as the process lives, whenever the port is open.
    pub(super) fn spawn(self, node_state: Arc<NodeState>) -> io::Result<()> {
        thread::Builder::new()
            .name("acceptor".into())
            .spawn(move || self.run(&node_state))
            .map(drop)
    }

    fn run(self, node_state: &NodeState) {
        let mut warned_at: Option<Instant> = None;
        for shard in node_state.inboxes.shards().cycle() {
            match self.accept(node_state) {
                Ok(stream) => {
                    let certificates = self.listener.certificates.as_ref();
                    let tls = certificates.map(Certificates::current);
                    let message = ShardMessage::Accepted(Box::new(stream), tls);
                    node_state.inboxes.inbox(shard).send(message);
                }
                Err(error) => {
                    if warned_at.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                        warned_at = Some(Instant::now());
                        let address = self.listener.address;
                        tracing::warn!(%address, "refusing connections: {error}");
                    }
                }
            }
        }
    }

    fn accept(&self, node_state: &NodeState) -> io::Result<TcpStream> {
        let mut stream = self.port.accept().inspect_err(|_| thread::sleep(BACKOFF))?;
        // The kernel hands out the lowest free descriptor, so refusing connections that get one of
        // the highest keeps those free for files.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let reserved = RESERVED_FOR_NODE + RESERVED_PER_LOG * node_state.log_metrics.len() as u64;
        let is_reserved =
            |stream: &TcpStream| stream.as_raw_fd() as u64 >= limit - reserved.min(limit / 2);
        // `accept` chose its descriptor before it began to wait. A lower one may have come free
        // since, and a duplicate gets that.
        if is_reserved(&stream) {
            stream = stream.try_clone()?;
        }
        if is_reserved(&stream) {
            return Err(io::Error::other(format!(
                "nearly all {limit} file descriptors are in use; raise `ulimit -n`"
            )));
        }
        stream.set_nodelay(node_state.config.amqp.nodelay)?;
        SockRef::from(&stream).set_keepalive(node_state.config.amqp.keepalive)?;
        Ok(stream)
    }
}
