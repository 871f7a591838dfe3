//! Who is at the other end of a connection: what the socket says, and what the handshake established.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::base::Name;
use crate::config::{Mechanism, PeerCertificate};
use crate::message::{Table, Value};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub tls: Option<Box<TlsInfo>>,
}

/// What a TLS handshake agreed on, in RabbitMQ's words.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TlsInfo {
    pub(crate) protocol: Cow<'static, str>,
    pub(crate) cipher: Cow<'static, str>,
    pub(crate) hash: Cow<'static, str>,
    pub(crate) key_exchange: Cow<'static, str>,
    pub(crate) certificate: Option<PeerCertificate>,
}

/// The connection's name, which tools build for themselves in order to close it.
impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} -> {}", self.remote, self.local)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Login {
    pub(crate) user: Name,
    pub(crate) vhost: Name,
    pub(crate) mechanism: Mechanism,
    pub(crate) client_properties: Table,
    pub(crate) tuning: Tuning,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Tuning {
    pub(crate) channel_max: u16,
    pub(crate) frame_max: u32,
    pub(crate) heartbeat_seconds: u16,
}

/// Whether a client says that it understands something that not all do.
pub(crate) fn has_capability(client_properties: &Table, name: &str) -> bool {
    let capabilities = client_properties
        .get("capabilities")
        .and_then(Value::as_table);
    capabilities.and_then(|capabilities| capabilities.get(name)?.as_bool()) == Some(true)
}
