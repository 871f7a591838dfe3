//! A replica that has lost entries which it acknowledged: it was erased, or its directory is an old
//! copy.
//!
//! Raft's safety rests on a voter refusing any candidate that lacks what the voter has
//! acknowledged. So such a replica stores how far it is known to have got, votes as if its log were
//! still that long, and does not stand for election until it is. It learns that position from the
//! leader's heartbeats.

use super::Replica;
use crate::message::LogPosition;
use crate::queues::quorum::ReplicaContext;
use crate::queues::wire::ReplicaMessage;
use crate::raft::Message;
use crate::runtime::disk::Disk;

impl Replica {
    pub(super) fn has_forgotten_entries(&self) -> bool {
        self.raft.last_position() < self.raft.log().acknowledged_before_loss()
    }

    /// `candidate` is the position of the candidate's last entry. Raft's own checks come on top.
    pub(super) fn may_vote_for(&self, candidate: LogPosition) -> bool {
        let acknowledged = self.raft.log().acknowledged_before_loss();
        // An empty replica may have had entries without knowing it, unless it has stored how far it
        // got.
        let knows_its_past = self.state.applied.has_log() || acknowledged.index > 0;
        knows_its_past && candidate >= acknowledged
    }

    /// Call it for each heartbeat, before Raft sees that.
    pub(super) fn check_for_forgotten_entries<D: Disk>(
        &mut self,
        heartbeat: &mut Message,
        context: &mut ReplicaContext<D>,
    ) {
        let Some(lost) = self.raft.check_acknowledged(heartbeat) else {
            return;
        };
        let is_new = self.raft.log_mut().raise_acknowledged(lost, context.store);
        if is_new {
            self.term_and_vote_lsn = context.store.request_sync();
            tracing::warn!(
                queue_id = self.queue.0,
                "a replica lacks entries that it had acknowledged, and cannot lead until it has \
                 them again"
            );
        } else if self.term_and_vote_lsn <= context.store.synced() {
            // Only now that the position is synced here may the leader give up its record of it.
            let forgotten = ReplicaMessage::Forgotten {
                term: heartbeat.term(),
            };
            context.send(heartbeat.sender(), self.queue, forgotten);
        }
    }
}
