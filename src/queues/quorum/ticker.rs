//! A replica's ticks: when the next is due, when it stands for election, and when it may stop ticking.

use std::time::Duration;

use raft::{Raft, StateRole};

use super::ReplicaContext;
use super::raft_log::RaftLog;
use crate::base::SteadyTime;
use crate::message::GroupMembers;
use crate::runtime::disk::Disk;

const TICK_MS: u64 = 100;
pub(crate) const ELECTION_TICKS: usize = 10;
pub(crate) const MAX_ELECTION_TICKS: usize = 15;
/// A pre-vote disturbs nobody and a split vote leads nowhere, so either is repeated within this.
const RETRY_TICKS: usize = 3;
/// Each term that passes without a leader doubles the range of a random delay before the next campaign, up to this.
/// Otherwise rivals keep splitting the vote where a round trip is longer than the spread of their timeouts.
const MAX_BACKOFF_TICKS: usize = 48;
/// Long enough for the others to elect one of themselves.
const ABSTAIN_TICKS: usize = 3 * MAX_ELECTION_TICKS;
/// A leader that is still one after two election timeouts has heard from a majority since the last thing happened.
const REST_TICKS: usize = 2 * ELECTION_TICKS + 1;
/// A disk that has synced none of the entries that wait for this long is full or hung.
const STALL_TICKS: usize = 2 * ELECTION_TICKS;

pub(crate) struct Ticker {
    /// `None` at rest.
    tick_at: Option<SteadyTime>,
    idle_ticks: usize,
    timeout_ticks: usize,
    /// The term at the last tick.
    term: u64,
    /// How many terms have begun since an entry was last known to be committed in the current one.
    unsettled_terms: u32,
    /// How long the next campaign waits after the election timeout.
    backoff_ticks: usize,
    /// The last synced entry, and for how many ticks others have waited behind it.
    stall: (u64, usize),
}

impl Ticker {
    pub(crate) fn new(term: u64, random: &mut fastrand::Rng) -> Self {
        let timeout_ticks = random.usize(ELECTION_TICKS..MAX_ELECTION_TICKS);
        Self {
            tick_at: None,
            idle_ticks: 0,
            timeout_ticks,
            term,
            unsettled_terms: 0,
            backoff_ticks: 0,
            stall: (0, 0),
        }
    }

    pub(crate) fn next_tick(&self) -> Option<SteadyTime> {
        self.tick_at
    }

    pub(crate) fn has_been_idle(&self) -> bool {
        self.idle_ticks >= REST_TICKS
    }

    pub(crate) fn has_disk_stalled(&self) -> bool {
        self.stall.1 >= STALL_TICKS
    }

    pub(crate) fn wake<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        // Replicas that one event wakes must not tick in step, or they would split the vote.
        self.tick_at.get_or_insert_with(|| {
            cx.now.steady + Duration::from_millis(cx.random.u64(1..=TICK_MS))
        });
        self.idle_ticks = 0;
    }

    pub(crate) fn quiesce(&mut self) {
        self.tick_at = None;
    }

    /// Leaves the next election to the others.
    pub(crate) fn abstain(&mut self) {
        self.backoff_ticks = ABSTAIN_TICKS;
    }

    /// Counts a tick that is due, and sets the next.
    pub(crate) fn tick<D: Disk>(&mut self, raft: &Raft<RaftLog>, cx: &mut ReplicaContext<D>) {
        self.tick_at = Some(
            cx.now.steady + Duration::from_millis(cx.random.u64(TICK_MS * 3 / 4..TICK_MS * 5 / 4)),
        );
        self.idle_ticks += 1;
        let synced = raft.raft_log.persisted;
        let is_waiting = synced == self.stall.0 && synced < raft.raft_log.last_index();
        self.stall = (synced, if is_waiting { self.stall.1 + 1 } else { 0 });

        if raft.leader_id != raft::INVALID_ID && raft.commit_to_current_term() {
            self.unsettled_terms = 0;
            self.backoff_ticks = 0;
        } else if raft.term != self.term {
            let range_ticks = (RETRY_TICKS << self.unsettled_terms.min(8)) - RETRY_TICKS;
            self.backoff_ticks = cx.random.usize(..=range_ticks.min(MAX_BACKOFF_TICKS));
            self.unsettled_terms += 1;
        }
        self.term = raft.term;
    }

    /// Passes a tick to a replica that does not lead.
    pub(crate) fn tick_election<D: Disk>(
        &mut self,
        raft: &mut Raft<RaftLog>,
        members: &GroupMembers,
        cx: &mut ReplicaContext<D>,
    ) {
        let (granted, refused, _) = raft.prs().tally_votes();
        let reachable = members
            .all_voters()
            .filter(|&node| cx.peers.reaches(node))
            .count();
        let is_split =
            raft.state == StateRole::Candidate && refused > 0 && granted + refused >= reachable;
        if is_split || raft.state == StateRole::PreCandidate {
            let soon = self.timeout_ticks - cx.random.usize(1..=RETRY_TICKS);
            raft.election_elapsed = raft.election_elapsed.max(soon);
        }
        raft.set_randomized_election_timeout(self.timeout_ticks);
        if self.backoff_ticks > 0 && raft.election_elapsed + 1 >= self.timeout_ticks {
            self.backoff_ticks -= 1;
            // A follower refuses its vote until the timeout has passed, so that much time must still be counted.
            raft.election_elapsed = self.timeout_ticks;
            return;
        }
        // The crate lets nobody lead with entries that are not yet on its disk.
        if raft.raft_log.persisted == raft.raft_log.last_index() && raft.tick() {
            self.timeout_ticks = cx.random.usize(ELECTION_TICKS..MAX_ELECTION_TICKS);
        }
    }
}
