//! The other end of a connection, as the socket and the TLS handshake show it.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::config::PeerCertificate;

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

impl Peer {
    /// The client certificate that the TLS handshake verified.
    pub(crate) fn certificate(&self) -> Option<&PeerCertificate> {
        self.tls.as_ref()?.certificate.as_ref()
    }
}

/// The connection's name, which tools build for themselves in order to close it.
impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} -> {}", self.remote, self.local)
    }
}
