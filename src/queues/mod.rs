//! A shard's queues: their state machine, and how each type of queue joins it to the log and to
//! other nodes.

pub mod classic;
mod cluster_queues;
mod clustered_queue;
pub mod dead_letter;
pub mod engine;
mod partition;
mod peer_outbox;
mod pending_confirms;
pub mod proxy;
pub mod quorum;
pub mod wire;

pub(crate) use self::cluster_queues::ClusterQueues;
pub(crate) use self::partition::Partition;
pub use self::peer_outbox::PeerOutbox;
