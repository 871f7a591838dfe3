//! A shard's client sockets: TLS, reading and writing, and the table of connections.
//!
//! This module moves bytes between sockets and state machines that implement [`Protocol`]. It
//! never looks inside those bytes, and never waits for a socket.

mod client_socket;
mod connection_table;
mod probe;
mod protocol;
mod proxy;
mod reassembly_budget;
mod transport;

pub(crate) use self::connection_table::ConnectionTable;
pub use self::protocol::{CloseReason, Protocol, Status};
