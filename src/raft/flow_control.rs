//! Keeps a leader from sending entries twice on a slow link.
//!
//! Heartbeats overtake entries, so a follower answers many of them while a large entry is still on
//! its way. The crate takes each answer as a reason to send entries again. A link loses nothing
//! while it is up, so here the leader asks with an empty append instead. That queues behind the
//! entries, which are sent again only if it is rejected.

use raft_rs::ProgressState;
use raft_rs::eraftpb::{Message, MessageType};

use super::{Log, RaftGroup};

/// A probe keeps entries up to this size, which saves a round trip after an election.
const MAX_PROBE_BYTES: usize = 4 << 10;

impl<L: Log> RaftGroup<L> {
    /// Takes large entries out of the unsent appends for followers that are being probed. Call it
    /// before a follower can leave that state, and before messages are sent.
    pub(super) fn shorten_probes(&mut self) {
        let raft = &mut self.node.raft;
        let mut messages = std::mem::take(&mut raft.msgs);
        for message in &mut messages {
            let progress = raft.prs().get(message.to);
            let is_probe = progress.is_some_and(|progress| progress.state == ProgressState::Probe);
            if is_probe && entry_bytes(message) > MAX_PROBE_BYTES {
                message.clear_entries();
            }
        }
        raft.msgs = messages;
    }

    /// At the leader. The crate ends a probe only on an answer that tells it something new, which
    /// the answer to an empty append may not.
    pub(super) fn step_append_response(&mut self, response: Message) {
        let follower = response.from;
        let progress = self.node.raft.prs().get(follower);
        let Some(probed) = progress.filter(|progress| progress.state == ProgressState::Probe)
        else {
            return self.step_raw_node(response);
        };
        let confirms_position = !response.reject
            && response.term == self.term()
            && response.index == probed.matched
            && response.index + 1 == probed.next_idx;
        self.shorten_probes();
        self.step_raw_node(response);
        if confirms_position && let Some(progress) = self.node.raft.mut_prs().get_mut(follower) {
            progress.become_replicate();
            self.node.raft.send_append(follower);
        }
    }

    /// At the leader. The crate would widen a full window of appends at each heartbeat, and so fill
    /// the link's buffer without bound.
    pub(super) fn step_heartbeat_response(&mut self, response: Message) {
        let Some(empty_append) = self.append_behind_full_window(&response) else {
            return self.step_raw_node(response);
        };
        let raft = &mut self.node.raft;
        // The crate never sees this response, but must count it when it checks for a majority.
        if let Some(progress) = raft.mut_prs().get_mut(response.from) {
            progress.recent_active = true;
        }
        raft.msgs.push(empty_append);
    }

    /// If the window to the sender of `response` is full, an empty append that follows on from the
    /// last entry in that window.
    fn append_behind_full_window(&self, response: &Message) -> Option<Message> {
        let raft = &self.node.raft;
        let progress = raft.prs().get(response.from)?;
        let is_window_full = progress.state == ProgressState::Replicate && progress.ins.full();
        if response.term != raft.term || !is_window_full {
            return None;
        }
        let index = progress.next_idx - 1;
        // The crate gives 0 as the term of an entry that the log has dropped.
        let log_term = raft.raft_log.term(index).ok().filter(|&term| term > 0)?;
        Some(Message {
            msg_type: MessageType::MsgAppend,
            from: raft.id,
            to: response.from,
            term: raft.term,
            index,
            log_term,
            commit: raft.raft_log.committed,
            ..Message::default()
        })
    }
}

fn entry_bytes(message: &Message) -> usize {
    message.entries.iter().map(|entry| entry.data.len()).sum()
}
