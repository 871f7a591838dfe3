//! Queues across nodes. A client's node has a [`Relay`] for each queue that is not simply its own, the queue's node has
//! [`Sessions`] with those relays, and each member of a quorum queue has a [`Replica`].
//!
//! Nothing here does I/O or reads a clock, and the disk is reached only through a `Store`.

mod checkpoints;
mod contents;
mod joins;
mod manifest;
mod membership;
mod network;
mod pulse;
mod raft_log;
mod relay;
mod replica;
pub mod salvage;
mod sessions;
mod surroundings;
mod survey;
mod transfer;
pub mod wire;

pub use contents::{Applied, LogCommand, ReplicaState};
pub use joins::{PendingPublish, PendingPublishes, ProxyResult};
pub use manifest::LiveSet;
pub use network::PeerOutbox;
pub use raft_log::{Loader, log_id, owner_of};
pub use relay::{ProxiedPublish, ProxyContext, QueueProxy};
pub use replica::Replica;
pub use sessions::{ProxySessions, RemoteConsumerShard};
pub use surroundings::{ReplicaContext, ReplicaLimits};
pub use survey::{Survey, best_replica, is_lossless};
