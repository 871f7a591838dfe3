//! A replica that has lost entries which it acknowledged: it was erased, or its directory is an old copy.
//!
//! Raft's safety rests on a voter refusing any candidate that lacks what the voter has acknowledged. So such a replica
//! stores how far it is known to have got, votes as if its log were still that long, and does not stand for election
//! until it is. It learns that position from the leader's heartbeats.

use raft::ProgressState;
use raft::eraftpb::Message;

use super::Replica;
use crate::base::NodeId;
use crate::message::LogPosition;
use crate::queues::quorum::ReplicaContext;
use crate::queues::wire::ReplicaMessage;
use crate::runtime::disk::Disk;

impl Replica {
    pub(super) fn last_position(&self) -> LogPosition {
        let log = &self.node.raft.raft_log;
        LogPosition {
            term: log.last_term(),
            index: log.last_index(),
        }
    }

    pub(super) fn has_forgotten_entries(&self) -> bool {
        self.last_position() < self.node.store().acknowledged()
    }

    pub(super) fn may_vote_for(&self, request: &Message) -> bool {
        let candidate = LogPosition {
            term: request.log_term,
            index: request.index,
        };
        // An empty replica may have had entries, and not know it, unless it has stored how far it got.
        let acknowledged = self.node.store().acknowledged();
        let knows_its_past = self.state.meta.index > 0 || acknowledged.index > 0;
        knows_its_past && candidate >= acknowledged
    }

    /// Adds the last entry that the follower has acknowledged, in two fields that Raft's heartbeats leave unused. Its
    /// term is 0 if the leader has dropped that entry.
    pub(super) fn add_acknowledged(&self, heartbeat: &mut Message) {
        let raft = &self.node.raft;
        if self.leads()
            && heartbeat.term == raft.term
            && let Some(progress) = raft.prs().get(heartbeat.to)
        {
            heartbeat.index = progress.matched;
            heartbeat.log_term = raft.raft_log.term(progress.matched).unwrap_or(0);
        }
        heartbeat.commit = heartbeat.commit.min(heartbeat.index);
    }

    /// Compares the log with what a heartbeat says that this replica has acknowledged.
    pub(super) fn check_acknowledged<D: Disk>(
        &mut self,
        heartbeat: &mut Message,
        cx: &mut ReplicaContext<D>,
    ) {
        let raft = &self.node.raft;
        let log = &raft.raft_log;
        if heartbeat.term < raft.term || heartbeat.index <= log.committed {
            return;
        }
        let is_within_log = heartbeat.index <= log.last_index();
        if is_within_log && log.match_term(heartbeat.index, heartbeat.log_term) {
            return;
        }
        // The leader's commit index may not be applied to entries that could differ from the leader's.
        heartbeat.commit = 0;
        let is_term_known = heartbeat.log_term > 0;
        if is_within_log && !is_term_known {
            return;
        }
        let acknowledged = LogPosition {
            term: if is_term_known {
                heartbeat.log_term
            } else {
                heartbeat.term
            },
            index: heartbeat.index,
        };
        if self
            .node
            .mut_store()
            .raise_acknowledged(acknowledged, cx.store)
        {
            self.vote_lsn = cx.store.lsn();
            tracing::warn!(
                queue_id = self.queue.0,
                "a replica lacks entries that it had acknowledged, and cannot lead until it has them again"
            );
        } else if self.vote_lsn <= cx.store.synced() {
            // Only now may the leader give up its own record of the position.
            let note = ReplicaMessage::Forgotten {
                term: heartbeat.term,
            };
            cx.send(NodeId(heartbeat.from), self.queue, note);
        }
    }

    /// At the leader: starts again to find out how much a follower has.
    pub(super) fn handle_forgotten(&mut self, follower: NodeId) {
        let next_index = self.node.raft.raft_log.last_index() + 1;
        if let Some(progress) = self.node.raft.mut_prs().get_mut(follower.0) {
            progress.matched = 0;
            if progress.state != ProgressState::Snapshot {
                progress.become_probe();
                progress.next_idx = next_index;
            }
        }
    }

    /// Whether a follower rejects entries for lack of one that it has acknowledged. The crate cannot make sense of that.
    /// Either the rejection is stale, or the follower will soon send [`ReplicaNote::Forgotten`].
    pub(super) fn contradicts_acknowledged(&self, response: &Message) -> bool {
        let raft = &self.node.raft;
        response.reject
            && response.term == raft.term
            && raft
                .prs()
                .get(response.from)
                .is_some_and(|progress| response.reject_hint < progress.matched)
    }
}
