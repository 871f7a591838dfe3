//! Queues across nodes. A client's node has a [`Relay`] for each queue that is not simply its own, the queue's node has
//! [`Sessions`] with those relays, and each member of a quorum queue has a [`Replica`].
//!
//! Nothing here does I/O or reads a clock, and the disk is reached only through a `Store`.

mod checkpoints;
mod context;
mod leader;
mod live_set;
mod membership;
mod queue;
mod raft_log;
mod replica;
mod replica_state;
pub mod salvage;
mod snapshot_sender;
mod survey;
mod ticker;

pub use self::context::{ReplicaContext, ReplicaLimits};
pub use self::leader::RelayedPublish;
pub use self::live_set::LiveSet;
pub use self::queue::QuorumQueue;
pub use self::raft_log::{Loader, log_id, owner_of};
pub use self::replica::{BodyMessage, Replica};
pub use self::replica_state::{Applied, LogCommand, ReplicaState};
pub use self::survey::{Survey, best_replica, is_lossless};
