//! Just enough of an AMQP client: where a broker is, and a connection to it with one channel.

mod broker;
mod connection;
mod options;
mod tls;
mod transport;

pub use broker::Broker;
pub use connection::{CHANNEL, Connection, Refusal};
pub use options::BrokerOptions;
