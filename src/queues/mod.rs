//! A shard's queues: their state machine, and how each type of queue joins it to the log and to
//! other nodes. Nothing here opens a socket, reads a clock or knows a client's protocol.
//!
//! | Part | Job |
//! |---|---|
//! | `ShardQueues` | All that the shard calls. It has a `Partition` for each of the shard's logs. |
//! | `Partition` | One log, and a table with a `QueueSlot` for each of the log's queues. |
//! | `CatalogBacklog` | Spreads a change of policy, or the deletion of many queues, over turns. |
//! | [`engine`] | The state machine of one queue. It decides, and says what to do as effects. |
//! | `QueueDriver` | Carries out those effects, on a `Backend` that each type of queue supplies. |
//! | `classic` | A queue that runs on one node, and records its changes in the store. |
//! | [`quorum`] | A queue that runs at the leader of a Raft group, and records them in entries. |
//! | [`proxy`] | Stands in for a queue that another node runs, or may come to run. |
//! | `conversion` | Hands a queue over from one of those types to the other. |
//! | `dead_letter` | Publishes dead letters, and delayed messages that are due. |

mod body_source;
mod catalog_backlog;
mod classic;
mod cluster_resources;
mod confirms;
mod context;
mod conversion;
mod dead_letter;
mod deferred_input;
mod driver;
pub mod engine;
mod packed_run;
mod partition;
mod peer_outbox;
pub mod proxy;
pub mod quorum;
mod shard_queues;
mod slot;
pub mod wire;

pub(crate) use self::cluster_resources::ClusterSetup;
pub(crate) use self::context::QueueContext;
pub use self::context::Submission;
pub(crate) use self::partition::{Partition, PartitionSetup};
pub use self::peer_outbox::PeerOutbox;
pub(crate) use self::shard_queues::{DeadLetterMode, ShardQueues};
