//! What a replica does at each tick. A follower counts towards an election, and a leader looks
//! after its group. Either stops ticking when there is nothing to wait for.

use super::{Replica, followers_needing_snapshots};
use crate::base::NodeId;
use crate::queues::quorum::ReplicaContext;
use crate::queues::quorum::membership::Step;
use crate::queues::wire::ReplicaMessage;
use crate::raft::ELECTION_TICKS;
use crate::runtime::disk::Disk;

/// On average, an unwanted replica asks whether it may erase itself once in this many ticks.
const UNWANTED_INTERVAL_TICKS: usize = ELECTION_TICKS / 2;

impl Replica {
    pub(super) fn tick<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        self.ticker.tick(&self.raft, context);
        self.elections.observe(&self.raft, context.random);
        if self.raft.is_leader() {
            self.tick_leader(context);
        } else {
            self.tick_follower(context);
        }
    }

    /// Also for a candidate, a learner, and a replica that is no member.
    fn tick_follower<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let is_wanted = context.is_wanted_here();
        let is_barred_from_raft = self.is_barred_from_raft(context);
        let has_log = self.state.applied.has_log();
        let has_messages = !self.state.messages().is_empty();
        if !has_log && !is_barred_from_raft {
            // It cannot stand for election, and a leader's snapshot will wake it.
            self.ticker.quiesce();
            if !is_wanted && has_messages {
                self.erase_messages(context.store);
            }
            return;
        }
        let is_to_be_erased = !is_wanted && (has_log || has_messages);
        if is_to_be_erased && context.random.usize(..UNWANTED_INTERVAL_TICKS) == 0 {
            context.broadcast(self.queue, ReplicaMessage::Unwanted, &[]);
        }
        if is_barred_from_raft {
            if !is_to_be_erased {
                self.ticker.quiesce();
            }
        } else if self.has_forgotten_entries() {
            self.raft.tick_without_campaigning();
        } else {
            let voters = self.members().all_voters();
            let reachable_voters = voters.filter(|&node| context.peers.reaches(node)).count();
            self.elections
                .tick(&mut self.raft, reachable_voters, context.random);
        }
    }

    fn tick_leader<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        self.raft.tick_leader();
        let followers = followers_needing_snapshots(&self.raft);
        self.snapshot_sender.offer(self.queue, &followers, context);
        self.send_low_water_mark(context);

        self.commit_watch
            .tick(self.raft.commit_index(), self.raft.last_index());
        if self.commit_watch.is_overdue(context.held_bytes) && self.have_others_a_quorum(context) {
            return self.resign(context);
        }
        if let Some(transferee) = self.transferee_for_stalled_disk(context) {
            self.wanted_transferee = Some(transferee);
            return;
        }
        if !self.may_change_members(context) {
            return self.wake(context);
        }
        let members = &self.state.applied.members;
        let step = self
            .reconciler
            .next_step(&self.raft, members, context.wanted, context.peers);
        match step {
            Some(Step::Propose(change)) => {
                self.raft.propose_membership_change(&change);
                self.wake(context);
            }
            Some(Step::TransferLeadership) => {
                self.wanted_transferee = self.best_transferee(context)
            }
            None => self.quiesce_if_idle(context),
        }
    }

    /// A follower that cannot take entries, for lack of room or because it is far behind, must
    /// still be able to free space.
    fn send_low_water_mark<D: Disk>(&self, context: &mut ReplicaContext<D>) {
        let mark = ReplicaMessage::LowWaterMark(self.state.low_water_mark());
        for (node, progress) in self.raft.all_progress() {
            if progress.matched < self.state.applied.index {
                context.send(node, self.queue, mark);
            }
        }
    }

    fn have_others_a_quorum<D: Disk>(&self, context: &ReplicaContext<D>) -> bool {
        self.members()
            .has_quorum(|node| node != self.raft.me() && context.peers.reaches(node))
    }

    /// For a leader whose entries do not get through. No follower has its whole log, so the lead
    /// cannot be transferred.
    fn resign<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        self.commit_watch.record_resignation();
        self.raft.step_down();
        self.elections.abstain(&self.raft);
        self.wake(context);
    }

    /// If the leader's disk has stalled, a voter whose own disk has got further.
    fn transferee_for_stalled_disk<D: Disk>(&self, context: &ReplicaContext<D>) -> Option<NodeId> {
        if !self.ticker.has_disk_stalled() {
            return None;
        }
        let transferee = self.best_transferee(context)?;
        let is_ahead = self.raft.progress(transferee)?.matched > self.raft.synced_index();
        is_ahead.then_some(transferee)
    }

    fn may_change_members<D: Disk>(&self, context: &ReplicaContext<D>) -> bool {
        // A founder takes on no other replica while the catalog could still have it found the
        // generation again.
        let is_founding = context.generation.founder.is_some();
        self.established_term().is_some()
            && !is_founding
            && !self.raft.is_changing_members()
            && !self.raft.is_transferring_leadership()
    }

    /// Stops the group's ticks once every replica within reach has had the whole log for a while.
    fn quiesce_if_idle<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let last_index = self.raft.last_index();
        let is_anyone_behind = self
            .raft
            .all_progress()
            .any(|(node, progress)| context.peers.reaches(node) && progress.matched < last_index);
        if is_anyone_behind || self.raft.applied_index() < last_index {
            return self.wake(context);
        }
        if !self.ticker.has_been_idle() {
            return;
        }
        // A heartbeat that followed the `Quiesce` would wake the followers again.
        self.raft.discard_unsent_messages();
        let quiesce = ReplicaMessage::Quiesce {
            term: self.raft.term(),
            commit: last_index,
        };
        for (node, _) in self.raft.all_progress() {
            if node != self.raft.me() {
                context.send(node, self.queue, quiesce);
            }
        }
        self.ticker.quiesce();
    }
}
