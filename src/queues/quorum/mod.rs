//! Quorum queues. Each is a Raft group, with a [`Replica`] on each of its member nodes.
//!
//! Only the leader runs the queue's state machine. It proposes publishes and removals as
//! [`LogCommand`]s, and a publish is confirmed once a majority has synced its entry and the leader
//! has applied it. Every replica keeps the live messages, their delivery states, and what it needs
//! to recognise a repeated publish. Those are also its snapshot.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | One node's share of a quorum queue. It joins the modules below. |
//! | `leader` | The queue itself, while this node's replica leads |
//! | `replica`, `ticker` | A member of the Raft group, and its ticks |
//! | `log_command` | The changes that an entry is made of |
//! | `replica_state`, `entry_only` | What the applied entries add up to |
//! | `raft_log`, `checkpoints` | The entries, and when they can be dropped |
//! | `snapshot_sender` | Brings a follower up to date that lacks dropped entries |
//! | `membership` | Adds and removes replicas |
//! | `survey` | Recovers a group that has lost its majority, where that loses nothing |
//! | `salvage` | Reads a stopped replica, for `lepus repair` |
//!
//! Nothing here does I/O or reads a clock, and the disk is reached only through a `Store`.

mod checkpoints;
mod context;
mod entry_only;
mod leader;
mod log_command;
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
pub(crate) use self::log_command::LogCommand;
pub(crate) use self::queue::QuorumQueue;
pub(crate) use self::raft_log::{Loader, owner_of, raft_log_queue_id};
pub use self::replica::BodyMessage;
pub(crate) use self::replica::Replica;
pub(crate) use self::replica_state::{Applied, ReplicaState};
pub(crate) use self::survey::{Survey, best_replica, is_lossless};
