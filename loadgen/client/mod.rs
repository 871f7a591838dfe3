//! Just enough of an AMQP client: where a broker is, and a connection to it with one channel.

mod broker;
mod connection;
mod tls;
mod transport;

pub use broker::{Address, Broker};
pub use connection::{CHANNEL, Connection, Refusal};
pub use tls::TlsOptions;
