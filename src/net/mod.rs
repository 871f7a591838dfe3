//! A shard's client sockets: TLS, reading and writing, and the table of connections.

mod client_socket;
mod connection_table;
mod probe;
mod reassembly_budget;
mod transport;

pub(crate) use self::connection_table::ConnectionTable;
pub(crate) use self::probe::Probe;
