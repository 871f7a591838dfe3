//! Lets a follower find out that it has lost entries which it acknowledged, and its leader send
//! them again. Raft assumes that this never happens, and the crate would panic.
//!
//! The leader puts the follower's last acknowledged entry in each heartbeat, in two fields that
//! heartbeats otherwise leave unused. What the follower must do about a loss is up to the group's
//! user.

use raft_rs::ProgressState;
use raft_rs::eraftpb::{self as proto, MessageType};

use super::{Log, Message, MessageKind, RaftGroup};
use crate::base::NodeId;
use crate::message::LogPosition;

impl<L: Log> RaftGroup<L> {
    /// Adds to an outgoing heartbeat the last entry that its recipient has acknowledged. The term
    /// is given as 0 if the leader has dropped that entry.
    pub(crate) fn attach_recipients_last_ack(&self, heartbeat: &mut Message) {
        debug_assert_eq!(heartbeat.kind(), MessageKind::Heartbeat);
        let heartbeat = &mut heartbeat.0;
        let raft = &self.node.raft;
        if self.is_leader()
            && heartbeat.term == raft.term
            && let Some(progress) = raft.prs().get(heartbeat.to)
        {
            heartbeat.index = progress.matched;
            heartbeat.log_term = raft.raft_log.term(progress.matched).unwrap_or(0);
        }
        heartbeat.commit = heartbeat.commit.min(heartbeat.index);
    }

    /// Compares the log with what an incoming heartbeat says that this member has acknowledged, and
    /// makes the heartbeat safe to [`step`](Self::step). If the log lacks that entry, returns its
    /// position, with the leader's own term in place of one that the leader no longer knows.
    pub(crate) fn check_acknowledged(&self, heartbeat: &mut Message) -> Option<LogPosition> {
        debug_assert_eq!(heartbeat.kind(), MessageKind::Heartbeat);
        let heartbeat = &mut heartbeat.0;
        let log = &self.node.raft.raft_log;
        if heartbeat.term < self.term() || heartbeat.index <= log.committed {
            return None;
        }
        let is_within_log = heartbeat.index <= log.last_index();
        if is_within_log && log.match_term(heartbeat.index, heartbeat.log_term) {
            return None;
        }
        // The leader's commit index may not be applied to entries that could differ from its own.
        heartbeat.commit = 0;
        let term = match heartbeat.log_term {
            0 if is_within_log => return None,
            0 => heartbeat.term,
            known => known,
        };
        Some(LogPosition {
            term,
            index: heartbeat.index,
        })
    }

    /// At the leader: forgets what `follower` has acknowledged, and probes its log afresh.
    pub(crate) fn forget_acknowledged(&mut self, follower: NodeId) {
        let next_index = self.last_index() + 1;
        if let Some(progress) = self.node.raft.mut_prs().get_mut(follower.0) {
            progress.matched = 0;
            if progress.state != ProgressState::Snapshot {
                progress.become_probe();
                progress.next_idx = next_index;
            }
        }
    }

    /// Whether a follower rejects an append for lack of an entry that it has acknowledged. The
    /// crate cannot make sense of that. Either the rejection is stale, or the follower will soon
    /// report its loss.
    pub(super) fn contradicts_acknowledged(&self, message: &proto::Message) -> bool {
        let is_rejection = message.msg_type == MessageType::MsgAppendResponse && message.reject;
        if !is_rejection || !self.is_leader() || message.term != self.term() {
            return false;
        }
        self.progress(NodeId(message.from))
            .is_some_and(|progress| message.reject_hint < progress.matched)
    }
}
