//! Just enough of an AMQP client: where a broker is, and a connection to it.

mod broker;
mod connection;
mod errors;
mod handshake;
mod options;
mod tls;
mod transport;

pub use broker::{Address, Broker, Node};
pub use connection::{CHANNEL, Connection, ConnectionSettings};
pub use errors::{Disconnect, Refusal};
pub use options::BrokerOptions;
