//! Turns a socket into a link, or says why not: TLS, then the protocol's version, who each end is, and its verdict on
//! the other. Nothing is decoded before the peer has proved that it has the secret.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{IpAddr, SocketAddr};

use rustls::pki_types::ServerName;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio_rustls::TlsStream;

use super::hub::Hub;
use super::tls::{self, Keys};
use super::wire::{self, PROTOCOL, Signal};
use super::{Refusal, Status};
use crate::config::NodeName;

const BUFFER_BYTES: usize = 256 << 10;

pub type Stream = TlsStream<BufReader<TcpStream>>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unreachable(io::Error),
    #[error("it has another cluster secret")]
    WrongSecret,
    #[error("it does not speak Lepus's cluster protocol ({0})")]
    Foreign(rustls::Error),
    #[error(
        "it runs Lepus {1}, whose cluster protocol {0} is incompatible with this node's {PROTOCOL}"
    )]
    Incompatible(u32, String),
    #[error("{0}")]
    Refused(Refusal),
    #[error("it says of this node: {0}")]
    Rebuffed(Refusal),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error
            .get_ref()
            .and_then(|cause| cause.downcast_ref::<rustls::Error>())
        {
            Some(cause) if tls::is_wrong_secret(cause) => Self::WrongSecret,
            Some(cause) => Self::Foreign(cause.clone()),
            None => Self::Unreachable(error),
        }
    }
}

/// Connects from `interface` if that is one address, so that the cluster's traffic keeps to the network meant for it.
pub async fn dial(keys: &Keys, to: &NodeName, interface: IpAddr) -> io::Result<Stream> {
    let mut failure = io::Error::other("its host has no address");
    for address in lookup_host((to.host.as_str(), to.port)).await? {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        if !interface.is_unspecified() && interface.is_ipv4() == address.is_ipv4() {
            socket.bind(SocketAddr::new(interface, 0))?;
        }
        match socket.connect(address).await {
            Ok(socket) => {
                let server = ServerName::from(address.ip());
                return Ok(keys
                    .connector
                    .connect_with(server, buffered(socket)?, widen)
                    .await?
                    .into());
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub async fn accept(keys: &Keys, socket: TcpStream) -> io::Result<Stream> {
    Ok(keys
        .acceptor
        .accept_with(buffered(socket)?, widen)
        .await?
        .into())
}

/// By default rustls makes a system call for every 64 KiB that it sends.
fn widen<Side>(connection: &mut impl std::ops::DerefMut<Target = rustls::ConnectionCommon<Side>>) {
    connection.set_buffer_limit(Some(BUFFER_BYTES));
}

fn buffered(socket: TcpStream) -> io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, socket))
}

/// Finds out who is at the other end. Whoever gives no `status` of its own only wants to know that.
pub async fn greet(stream: &mut Stream, status: Option<Status>) -> Result<Option<Status>, Failure> {
    match trade(stream, &(PROTOCOL, env!("CARGO_PKG_VERSION").to_owned())).await? {
        (PROTOCOL, _) => Ok(trade(stream, &status).await?),
        (protocol, release) => Err(Failure::Incompatible(protocol, release)),
    }
}

/// Returns the peer, if this connection is to be the link to it.
pub async fn negotiate(
    stream: &mut Stream,
    hub: &RefCell<Hub>,
    expected: Option<&str>,
) -> Result<Option<Status>, Failure> {
    let own = hub.borrow().status();
    let Some(peer) = greet(stream, Some(own.clone())).await? else {
        return Ok(None);
    };
    let is_misnamed = expected.is_some_and(|name| *name != *peer.name);
    let verdict = if is_misnamed {
        Some(Refusal::Misnamed(peer.name.clone()))
    } else {
        hub.borrow().refusal(&peer)
    };
    match (trade(stream, &verdict).await?, verdict) {
        (Some(refusal @ Refusal::Banished(_)), _) | (Some(refusal), None) => {
            Err(Failure::Rebuffed(refusal))
        }
        (_, Some(refusal)) => Err(Failure::Refused(refusal)),
        // Both ends may dial at once. The one with the lower id keeps a connection, and says so by using it.
        _ if own.id < peer.id => Ok((!hub.borrow().is_linked(peer.id)).then_some(peer)),
        _ => match receive(stream).await {
            Ok(Signal::Status(peer)) => Ok(Some(peer)),
            _ => Ok(None),
        },
    }
}

async fn trade<T: Serialize + DeserializeOwned>(stream: &mut Stream, ours: &T) -> io::Result<T> {
    wire::write(stream, &wire::encode(ours)).await?;
    stream.flush().await?;
    receive(stream).await
}

async fn receive<T: DeserializeOwned>(stream: &mut Stream) -> io::Result<T> {
    wire::decode(&wire::read(stream, &Cell::default()).await?)
}
