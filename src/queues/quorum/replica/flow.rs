//! Keeps replication going on slow links.
//!
//! Heartbeats overtake entries, so a follower answers many of them while a large entry is still on its way. The crate
//! takes each answer as a reason to send entries again. A link loses nothing while it is up, so here the leader asks
//! with an empty append instead, which queues behind the entries, and sends them again only if that is rejected.

use raft::ProgressState;
use raft::eraftpb::{Message, MessageType};

use super::Replica;
use crate::base::NodeId;
use crate::cluster::links::Priority;
use crate::queues::quorum::ReplicaContext;
use crate::runtime::disk::Disk;

/// A probe keeps entries up to this size, which saves a round trip after an election.
const MAX_PROBE_BYTES: usize = 4 << 10;
/// How long a leader may commit nothing, though its followers answer and their disks work, before it gives way.
const PATIENCE_TICKS: usize = 40;
/// It has one tick more for each this many bytes that may be on the links ahead of its entries.
const BYTES_PER_TICK: usize = 128 << 10;
const MAX_DOUBLINGS: u32 = 6;

/// For how long a leader's entries have been getting nowhere.
#[derive(Default)]
pub(crate) struct CommitWatch {
    committed: u64,
    stalled_ticks: usize,
    /// Whether a link has broken during the wait. A link that stays up is moving data, however slowly.
    has_lost_link: bool,
    /// Each doubles the patience, so that on links that are merely slow some leader is left to finish.
    resignations: u32,
}

impl CommitWatch {
    /// Something other than the leader's links explains the wait.
    pub(crate) fn excuse(&mut self) {
        self.stalled_ticks = 0;
    }

    pub(crate) fn note_lost_link(&mut self) {
        self.has_lost_link = true;
    }

    /// Counts a tick. Returns whether the entries have waited too long on links that break.
    fn tick(&mut self, committed: u64, last_index: u64, held_bytes: usize) -> bool {
        let is_stalled = committed == self.committed && committed < last_index;
        self.committed = committed;
        if is_stalled {
            self.stalled_ticks += 1;
        } else {
            self.stalled_ticks = 0;
            self.has_lost_link = false;
        }
        let patience_ticks = (PATIENCE_TICKS + held_bytes / BYTES_PER_TICK) << self.resignations;
        self.has_lost_link && self.stalled_ticks >= patience_ticks
    }

    fn note_resignation(&mut self) {
        self.stalled_ticks = 0;
        self.resignations = MAX_DOUBLINGS.min(self.resignations + 1);
    }
}

/// Entries travel in order, and everything else may overtake them. Raft tolerates any reordering.
pub(crate) fn priority_of(message: &Message) -> Priority {
    match message.msg_type {
        MessageType::MsgAppend => Priority::Bulk,
        _ => Priority::Control,
    }
}

impl Replica {
    /// Takes large entries out of the appends for followers whose position is unknown. Call it before a follower can
    /// leave that state, and before messages are sent.
    pub(super) fn shorten_probes(&mut self) {
        let mut messages = std::mem::take(&mut self.node.raft.msgs);
        for message in &mut messages {
            let progress = self.node.raft.prs().get(message.to);
            if progress.is_some_and(|progress| progress.state == ProgressState::Probe)
                && message
                    .entries
                    .iter()
                    .map(|entry| entry.data.len())
                    .sum::<usize>()
                    > MAX_PROBE_BYTES
            {
                message.clear_entries();
            }
        }
        self.node.raft.msgs = messages;
    }

    /// At the leader.
    pub(super) fn step_append_response(&mut self, response: Message) {
        let follower = response.from;
        let Some(progress) = self.node.raft.prs().get(follower) else {
            _ = self.node.step(response);
            return;
        };
        let is_probing = progress.state == ProgressState::Probe;
        // The crate ends a probe only on an answer that tells it something new, which that to an empty append may not.
        let confirms_position = is_probing
            && !response.reject
            && response.term == self.node.raft.term
            && response.index == progress.matched
            && response.index + 1 == progress.next_idx;
        if is_probing {
            self.shorten_probes();
        }
        _ = self.node.step(response);
        if confirms_position && let Some(progress) = self.node.raft.mut_prs().get_mut(follower) {
            progress.become_replicate();
            self.node.raft.send_append(follower);
        }
    }

    /// At the leader.
    pub(super) fn step_heartbeat_response(&mut self, response: Message) {
        let raft = &mut self.node.raft;
        let window_end = raft
            .prs()
            .get(response.from)
            .filter(|progress| progress.state == ProgressState::Replicate && progress.ins.full())
            .map(|progress| progress.next_idx - 1);
        // The crate would widen a full window at each heartbeat, and so fill the link's buffer without bound.
        if response.term == raft.term
            && let Some(index) = window_end
            && let Ok(log_term @ 1..) = raft.raft_log.term(index)
            && let Some(progress) = raft.mut_prs().get_mut(response.from)
        {
            progress.recent_active = true;
            let empty_append = Message {
                msg_type: MessageType::MsgAppend,
                from: raft.id,
                to: response.from,
                term: raft.term,
                index,
                log_term,
                commit: raft.raft_log.committed,
                ..Message::default()
            };
            raft.msgs.push(empty_append);
        } else {
            _ = self.node.step(response);
        }
    }

    /// Counts a leader's tick. Returns whether it should step down, because its entries do not get through and the
    /// other voters could do without it.
    pub(super) fn watch_commits<D: Disk>(&mut self, cx: &ReplicaContext<D>) -> bool {
        let raft = &self.node.raft;
        let log = &raft.raft_log;
        let watch = &mut self.commit_watch;
        let is_overdue = watch.tick(log.committed, log.last_index(), cx.held_bytes);
        let members = &self.state.meta.members;
        let is_other = |node: NodeId| node.0 != raft.id && cx.peers.reaches(node);
        if !is_overdue || !members.has_quorum(is_other) {
            return false;
        }
        watch.note_resignation();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many ticks pass until the leader should give way, while one entry waits.
    fn patience(watch: &mut CommitWatch, held_bytes: usize) -> Option<usize> {
        (1..10_000).find(|_| watch.tick(0, 1, held_bytes))
    }

    #[test]
    fn leader_keeps_the_lead_on_links_that_are_only_slow() {
        assert_eq!(patience(&mut CommitWatch::default(), 0), None);
    }

    #[test]
    fn link_that_broke_before_the_last_commit_is_forgotten() {
        let mut watch = CommitWatch::default();
        watch.note_lost_link();
        watch.tick(0, 0, 0);
        assert_eq!(patience(&mut watch, 0), None);
    }

    #[test]
    fn leader_on_breaking_links_waits_longer_for_more_bytes_and_after_each_resignation() {
        let mut watch = CommitWatch::default();
        watch.note_lost_link();
        assert_eq!(patience(&mut watch, 1 << 20), Some(48));
        watch.note_resignation();
        assert_eq!(patience(&mut watch, 1 << 20), Some(96));
    }
}
