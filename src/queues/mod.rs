//! A shard's queues: their state machine, and how each type of queue joins it to the log and to
//! other nodes.

pub mod classic;
mod cluster_queues;
mod clustered_queue;
mod context;
pub mod dead_letter;
pub mod engine;
mod partition;
mod peer_outbox;
mod pending_confirms;
pub mod proxy;
pub mod quorum;
mod shard_queues;
pub mod wire;

pub(crate) use self::context::QueueContext;
pub(crate) use self::partition::{ClusterSetup, Partition, PartitionSetup};
pub use self::peer_outbox::PeerOutbox;
pub(crate) use self::shard_queues::{DeadLetterMode, ShardQueues};
