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

pub(crate) use self::context::ReplicaContext;
pub use self::context::ReplicaLimits;
pub(crate) use self::live_set::LiveSet;
pub(crate) use self::queue::QuorumQueue;
pub(crate) use self::raft_log::{Loader, log_id, owner_of};
pub use self::replica::BodyMessage;
pub(crate) use self::replica::Replica;
pub(crate) use self::replica_state::{Applied, LogCommand, ReplicaState};
pub(crate) use self::survey::{Survey, best_replica, is_lossless};
