//! The plain data that the catalog service shares with the roles that it runs.

use std::path::PathBuf;

use crate::base::{BootEpoch, Name};
use crate::catalog::{CatalogHandle, Command, Reply};
use crate::cluster::links::{MembershipView, NodeStatus};
use crate::storage::DataDir;

/// What the service needs to know about this start of the node.
#[derive(Clone, Debug)]
pub struct Boot {
    pub epoch: BootEpoch,
    /// Whether the catalog's journal has never had a record.
    pub is_new: bool,
    /// The directory of a log that once had files and now has none, as when its disk is unmounted.
    pub emptied_log: Option<PathBuf>,
    pub shard_count: u16,
    /// Gives the node's id, this run's nonce, a new cluster's id and the election timeouts, so it
    /// must differ for every start of every node.
    pub seed: u64,
}

/// What a member's links start from.
pub struct LinkSetup {
    pub own: NodeStatus,
    pub membership: MembershipView,
    /// The nodes to dial besides the members.
    pub seeds: Vec<Name>,
    /// The links must wake this after each event that they send to the service.
    pub catalog: CatalogHandle,
}

/// How far the catalog service has got. It passes through these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A member waits for its cluster.
    Starting,
    /// The shards may restore their queues. The snapshot stays as it is until `serve`.
    Ready,
    Serving,
    /// A member finishes its commands, and hands back its lease and its lead.
    Stopping,
    Stopped,
}

/// What a member in [`Phase::Starting`] waits for.
pub(super) struct WaitReason {
    /// It begins with "waiting".
    pub(super) text: String,
    /// Whether the wait may never end unless an operator acts.
    pub(super) needs_operator: bool,
}

impl WaitReason {
    pub(super) fn ordinary(text: String) -> Self {
        Self {
            text,
            needs_operator: false,
        }
    }
}

/// The messages that one step of the service handles.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) commands: Vec<(Command, Reply)>,
    pub(super) has_stop: bool,
}

impl Boot {
    pub(crate) fn of(data_dir: &DataDir, shard_count: u16, seed: u64) -> Self {
        Self {
            epoch: data_dir.epoch(),
            is_new: data_dir.is_new(),
            emptied_log: data_dir.emptied_log(),
            shard_count,
            seed,
        }
    }
}
