//! A replica's ticks: when the next is due, and what is measured in them.
//!
//! An idle group *quiesces*: its replicas stop ticking, and rely on the links to tell them of a
//! failure. Anything that happens to a replica wakes it.

use std::time::Duration;

use super::ReplicaContext;
use super::raft_log::QueueRaft;
use crate::base::SteadyTime;
use crate::raft::ELECTION_TICKS;
use crate::runtime::disk::Disk;

const TICK_MS: u64 = 100;
/// A leader that is still one after two election timeouts has heard from a majority since the last
/// thing happened.
const IDLE_TICKS: usize = 2 * ELECTION_TICKS + 1;
/// A disk that has synced none of the waiting entries for this long is full or hung.
const STALL_TICKS: usize = 2 * ELECTION_TICKS;

/// It starts quiescent.
#[derive(Default)]
pub(super) struct Ticker {
    /// `None` while quiescent.
    tick_at: Option<SteadyTime>,
    /// Since the replica was last woken.
    idle_ticks: usize,
    /// The last synced entry, as of the last tick.
    synced_index: u64,
    /// For how long other entries have waited behind that one.
    stalled_ticks: usize,
}

impl Ticker {
    pub(super) fn next_tick(&self) -> Option<SteadyTime> {
        self.tick_at
    }

    pub(super) fn is_due(&self, now: SteadyTime) -> bool {
        self.tick_at.is_some_and(|tick_at| tick_at <= now)
    }

    pub(super) fn is_quiescent(&self) -> bool {
        self.tick_at.is_none()
    }

    /// Whether a leader has been idle for long enough to quiesce.
    pub(super) fn has_been_idle(&self) -> bool {
        self.idle_ticks >= IDLE_TICKS
    }

    pub(super) fn has_disk_stalled(&self) -> bool {
        self.stalled_ticks >= STALL_TICKS
    }

    pub(super) fn wake<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        if self.tick_at.is_none() {
            // Replicas that one event wakes must not tick in step, or they would split the vote.
            let delay_ms = context.random.u64(1..=TICK_MS);
            self.tick_at = Some(context.now.steady + Duration::from_millis(delay_ms));
        }
        self.idle_ticks = 0;
    }

    pub(super) fn quiesce(&mut self) {
        self.tick_at = None;
    }

    /// Counts a tick that is due, and sets the next.
    pub(super) fn tick<D: Disk>(&mut self, raft: &QueueRaft, context: &mut ReplicaContext<D>) {
        let delay_ms = context.random.u64(TICK_MS * 3 / 4..TICK_MS * 5 / 4);
        self.tick_at = Some(context.now.steady + Duration::from_millis(delay_ms));
        self.idle_ticks += 1;
        if raft.has_unsynced_entries() && raft.synced_index() == self.synced_index {
            self.stalled_ticks += 1;
        } else {
            self.stalled_ticks = 0;
        }
        self.synced_index = raft.synced_index();
    }
}
