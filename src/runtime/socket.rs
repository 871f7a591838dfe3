//! A client's socket, as a shard sees it. It never waits. The runtime says when it is ready, so one
//! task can serve thousands of sockets without a future for each.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Inbox;

/// A connection that a listener has accepted, on its way to the shard that will serve it.
pub trait AcceptedSocket: Send {
    fn remote_address(&self) -> io::Result<SocketAddr>;

    fn local_address(&self) -> io::Result<SocketAddr>;

    /// Binds the socket to the calling shard. `token` is sent to `ready` whenever a read or a write
    /// that could not go on may be tried again.
    fn register(self: Box<Self>, token: u64, ready: Arc<Inbox<u64>>)
    -> io::Result<Box<dyn Socket>>;
}

/// A stream that never waits: a read or write that cannot go on fails with `WouldBlock`.
pub trait Socket: Read + Write + std::fmt::Debug {
    /// Whether a read may find something. If not, the token is sent once one may. It makes no
    /// system call.
    fn is_readable(&mut self) -> bool;

    /// What the kernel knows of the other end. It reads nothing, and costs system calls.
    fn peer_state(&self) -> io::Result<PeerState>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PeerState {
    /// Whether its FIN or RST has arrived. Unread data may lie before that.
    pub has_hung_up: bool,
    /// For how long its host has acknowledged nothing, although it was sent something. It is zero
    /// for a peer that only does not read, since its host answers the probes of its closed window.
    pub unresponsive_for: Duration,
    /// How many bytes its host has acknowledged in all.
    pub acked_bytes: u64,
}
