//! The JSON that describes each kind of object, with RabbitMQ's field names.
//!
//! The API sends these documents, and the console renders them, so the two show the same figures.
//! Nothing here decides whether the caller may see an object: the operations do.

pub(super) mod audit;
pub(super) mod binding;
pub(super) mod bridge;
pub(super) mod connection;
pub(super) mod exchange;
pub(super) mod listing;
pub(super) mod message;
pub(super) mod node;
pub(super) mod projection;
pub(super) mod queue;
pub(super) mod routing;
mod vhost;
