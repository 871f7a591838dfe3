//! A replica's ticks: when the next is due, when it stands for election, and when it may stop ticking.

use std::time::Duration;

use raft::{Raft, StateRole};

use super::Surroundings;
use super::raft_log::RaftLog;
use crate::message::{NodeId, SteadyTime};
use crate::runtime::disk::Disk;

const TICK_MS: u64 = 100;
pub const ELECTION_TICKS: usize = 10;
pub const MAX_ELECTION_TICKS: usize = 15;
/// A pre-vote disturbs nobody and a split vote leads nowhere, so either is repeated within this.
const RETRY_TICKS: usize = 3;
/// A leader that is still one after two election timeouts has heard from a majority since the last thing happened.
const REST_TICKS: usize = 2 * ELECTION_TICKS + 1;
/// A disk that has synced none of the entries that wait for this long is full or hung.
const STALL_TICKS: usize = 2 * ELECTION_TICKS;

pub struct Pulse {
    /// `None` at rest.
    tick_at: Option<SteadyTime>,
    idle_ticks: usize,
    timeout_ticks: usize,
    /// The last synced entry, and for how many ticks others have waited behind it.
    stall: (u64, usize),
}

impl Pulse {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let timeout_ticks = random.usize(ELECTION_TICKS..MAX_ELECTION_TICKS);
        Self {
            tick_at: None,
            idle_ticks: 0,
            timeout_ticks,
            stall: (0, 0),
        }
    }

    pub fn next_tick(&self) -> Option<SteadyTime> {
        self.tick_at
    }

    pub fn has_been_idle(&self) -> bool {
        self.idle_ticks >= REST_TICKS
    }

    pub fn has_disk_stalled(&self) -> bool {
        self.stall.1 >= STALL_TICKS
    }

    pub fn wake<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        // Replicas that one event wakes must not tick in step, or they would split the vote.
        self.tick_at.get_or_insert_with(|| {
            around.now.steady + Duration::from_millis(around.random.u64(1..=TICK_MS))
        });
        self.idle_ticks = 0;
    }

    pub fn rest(&mut self) {
        self.tick_at = None;
    }

    /// Counts a tick that is due, and sets the next.
    pub fn beat<D: Disk>(&mut self, raft: &Raft<RaftLog>, around: &mut Surroundings<D>) {
        self.tick_at = Some(
            around.now.steady
                + Duration::from_millis(around.random.u64(TICK_MS * 3 / 4..TICK_MS * 5 / 4)),
        );
        self.idle_ticks += 1;
        let synced = raft.raft_log.persisted;
        let is_waiting = synced == self.stall.0 && synced < raft.raft_log.last_index();
        self.stall = (synced, if is_waiting { self.stall.1 + 1 } else { 0 });
    }

    /// Passes a tick to a replica that does not lead.
    pub fn count_down<D: Disk>(
        &mut self,
        raft: &mut Raft<RaftLog>,
        voters: &[u64],
        around: &mut Surroundings<D>,
    ) {
        let (granted, refused, _) = raft.prs().tally_votes();
        let reachable = voters
            .iter()
            .filter(|&&id| around.network.reaches(NodeId(id)))
            .count();
        let is_split =
            raft.state == StateRole::Candidate && refused > 0 && granted + refused >= reachable;
        if is_split || raft.state == StateRole::PreCandidate {
            let soon = self.timeout_ticks - around.random.usize(1..=RETRY_TICKS);
            raft.election_elapsed = raft.election_elapsed.max(soon);
        }
        raft.set_randomized_election_timeout(self.timeout_ticks);
        // The crate lets nobody lead with entries that are not yet on its disk.
        if raft.raft_log.persisted == raft.raft_log.last_index() && raft.tick() {
            self.timeout_ticks = around.random.usize(ELECTION_TICKS..MAX_ELECTION_TICKS);
        }
    }
}
