//! AMQP 0-9-1, with RabbitMQ's extensions: the wire [`codec`], and the state machine of one
//! [`Connection`]. [`outgoing`] is the other side, for bridges to other brokers.
//!
//! Bytes, events and the time go in. Bytes, requests for queues and commands for the catalog come
//! out. Nothing here does I/O or reads a clock, and nothing that a client sends may cause a panic.

mod calls;
mod channel;
mod channel_context;
mod channels;
pub mod codec;
mod connection;
mod content_assembler;
mod departure;
mod handshake;
mod heartbeat;
mod method_error;
mod open_connection;
pub(crate) mod outgoing;
mod output;

pub use self::connection::Connection;
pub(crate) use self::content_assembler::{take_publish, write_publish};
