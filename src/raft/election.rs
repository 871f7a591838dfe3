//! When a member stands for election.
//!
//! The crate draws its election timeouts from the system's randomness. Both timers here replace
//! them before each tick with ones that follow from a seed, so that a simulation replays exactly.

use fastrand::Rng;
use raft_rs::StateRole;
use raft_rs::eraftpb::{self as proto, MessageType};

use super::{GroupConfig, Log, RaftGroup};

/// The shortest election timeout. A member that has heard from its leader within this time refuses
/// its vote, and a leader that has not heard from a majority within it steps down.
pub(crate) const ELECTION_TICKS: usize = 10;
/// A pre-vote disturbs nobody and a split vote leads nowhere, so either is repeated within this.
const RETRY_TICKS: usize = 3;
const MAX_BACKOFF_TICKS: usize = 48;
/// How many of the longest timeouts the other members get to elect one of themselves.
const ABSTAIN_TIMEOUTS: usize = 3;

/// Raft's plain randomised timeout, for a group whose timeouts are spread widely.
pub(crate) struct ElectionTimer {
    timeout_ticks: usize,
    random: Rng,
}

impl ElectionTimer {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            timeout_ticks: ELECTION_TICKS,
            random: Rng::with_seed(seed),
        }
    }

    /// Passes a tick to the group, whatever this member's role.
    pub(crate) fn tick<L: Log>(&mut self, group: &mut RaftGroup<L>) {
        if group.node.raft.election_elapsed == 0 {
            self.timeout_ticks = random_timeout(group.config, &mut self.random);
        }
        let raft = &mut group.node.raft;
        raft.set_randomized_election_timeout(self.timeout_ticks);
        raft.tick();
    }
}

/// Elections for a group that must fail over fast, and so has timeouts that lie close together.
///
/// A campaign that has plainly failed is repeated early. Where a round trip is longer than the
/// spread of the timeouts, rivals would keep splitting the vote. So each term that passes without a
/// leader doubles the range of a random delay before the next campaign.
///
/// At each tick, call [`observe`](Self::observe), and then one of [`tick`](Self::tick),
/// [`RaftGroup::tick_leader`] and [`RaftGroup::tick_without_campaigning`].
pub(crate) struct ElectionBackoff {
    timeout_ticks: usize,
    /// The term at the last tick.
    term: u64,
    /// How many terms have begun since an entry was last known to be committed in the current one.
    failed_terms: u32,
    /// How long the next campaign waits after the election timeout.
    backoff_ticks: usize,
}

impl ElectionBackoff {
    pub(crate) fn new(term: u64, config: &GroupConfig, random: &mut Rng) -> Self {
        Self {
            timeout_ticks: random_timeout(config, random),
            term,
            failed_terms: 0,
            backoff_ticks: 0,
        }
    }

    /// Leaves the next election to the other members.
    pub(crate) fn abstain<L: Log>(&mut self, group: &RaftGroup<L>) {
        self.backoff_ticks = ABSTAIN_TIMEOUTS * group.config.max_election_ticks;
    }

    /// Lengthens the back-off if a new term has begun, and ends it once a leader has committed.
    pub(crate) fn observe<L: Log>(&mut self, group: &RaftGroup<L>, random: &mut Rng) {
        if group.leader().is_some() && group.node.raft.commit_to_current_term() {
            self.failed_terms = 0;
            self.backoff_ticks = 0;
        } else if group.term() != self.term {
            let range_ticks = (RETRY_TICKS << self.failed_terms.min(8)) - RETRY_TICKS;
            self.backoff_ticks = random.usize(..=range_ticks.min(MAX_BACKOFF_TICKS));
            self.failed_terms += 1;
        }
        self.term = group.term();
    }

    /// Passes a tick to a member that does not lead. `reachable_voters` includes that member.
    pub(crate) fn tick<L: Log>(
        &mut self,
        group: &mut RaftGroup<L>,
        reachable_voters: usize,
        random: &mut Rng,
    ) {
        debug_assert!(!group.is_leader());
        let has_unsynced_entries = group.has_unsynced_entries();
        let raft = &mut group.node.raft;
        let (granted, refused, _) = raft.prs().tally_votes();
        let is_vote_split = raft.state == StateRole::Candidate
            && refused > 0
            && granted + refused >= reachable_voters;
        if is_vote_split || raft.state == StateRole::PreCandidate {
            let nearly_timed_out = self.timeout_ticks - random.usize(1..=RETRY_TICKS);
            raft.election_elapsed = raft.election_elapsed.max(nearly_timed_out);
        }
        raft.set_randomized_election_timeout(self.timeout_ticks);
        if self.backoff_ticks > 0 && raft.election_elapsed + 1 >= self.timeout_ticks {
            self.backoff_ticks -= 1;
            // A follower refuses its vote until the timeout has passed, so that much time must
            // still be counted.
            raft.election_elapsed = self.timeout_ticks;
            return;
        }
        // The crate lets nobody lead with entries that are not yet on its disk.
        if has_unsynced_entries {
            return;
        }
        let has_campaigned = raft.tick();
        if has_campaigned {
            self.timeout_ticks = random_timeout(group.config, random);
        }
    }
}

fn random_timeout(config: &GroupConfig, random: &mut Rng) -> usize {
    random.usize(ELECTION_TICKS..config.max_election_ticks)
}

impl<L: Log> RaftGroup<L> {
    /// Sends heartbeats when they are due, and steps down if no majority has answered.
    pub(crate) fn tick_leader(&mut self) {
        debug_assert!(self.is_leader());
        self.node.tick();
    }

    /// For a member that may not lead. It must still notice that its leader is gone, or it would
    /// never vote for another.
    pub(crate) fn tick_without_campaigning(&mut self) {
        self.node.raft.election_elapsed += 1;
    }

    /// The crate would count a pre-vote that was granted for an earlier term, and so start an
    /// election that nobody wants.
    pub(super) fn is_late_pre_vote(&self, message: &proto::Message) -> bool {
        message.msg_type == MessageType::MsgRequestPreVoteResponse
            && !message.reject
            && message.term != self.term() + 1
    }
}
