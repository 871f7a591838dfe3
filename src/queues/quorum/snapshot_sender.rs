//! The leader's side of a snapshot, for followers that lack entries which it has dropped.
//!
//! 1. The leader sends a `SnapshotOffer`.
//! 2. The follower answers with a `SnapshotRequest` that names the first message that it lacks.
//! 3. The leader sends live messages from there, each as a `SnapshotChunk`, until it has sent as
//!    much as one request allows. It then goes back to step 1.
//! 4. When it reaches its newest message, it sends `SnapshotDone` with its state at that moment.
//!
//! The queue goes on meanwhile. Since the snapshot is fixed only in the last step, the leader keeps
//! no entries for it.

use std::collections::BTreeMap;

use super::{ReplicaContext, ReplicaState};
use crate::base::{NodeId, QueueId, Seq};
use crate::queues::wire::{self, PeerMessage, ReplicaMessage};
use crate::runtime::disk::Disk;

#[derive(Default)]
pub(super) struct SnapshotSender {
    transfers: BTreeMap<NodeId, Transfer>,
}

#[derive(Default)]
struct Transfer {
    /// The number of the current offer. An offer may be repeated, but is taken up only once.
    offer: u64,
    /// `None` while the leader waits for a request.
    request: Option<Request>,
}

/// What is left of a request.
struct Request {
    next_seq: Seq,
    room_bytes: usize,
}

impl SnapshotSender {
    /// Makes or repeats an offer to each of `followers`, and ends the transfers to all others.
    pub(super) fn offer<D: Disk>(
        &mut self,
        queue: QueueId,
        followers: &[NodeId],
        context: &mut ReplicaContext<D>,
    ) {
        self.transfers.retain(|node, _| followers.contains(node));
        for &follower in followers {
            let transfer = self.transfers.entry(follower).or_default();
            if transfer.request.is_none() {
                let number = transfer.offer;
                context.send(follower, queue, ReplicaMessage::SnapshotOffer { number });
            }
        }
    }

    pub(super) fn handle_request(
        &mut self,
        follower: NodeId,
        offer: u64,
        first_seq: Seq,
        max_bytes: usize,
    ) {
        if let Some(transfer) = self.transfers.get_mut(&follower)
            && transfer.offer == offer
        {
            transfer.offer += 1;
            transfer.request = Some(Request {
                next_seq: first_seq,
                room_bytes: max_bytes,
            });
        }
    }

    /// Sends as much as is in memory and the rate budget permits.
    pub(super) fn advance<D: Disk>(
        &mut self,
        queue: QueueId,
        term: u64,
        state: &ReplicaState,
        context: &mut ReplicaContext<D>,
    ) {
        for (&follower, transfer) in &mut self.transfers {
            transfer.advance(follower, queue, term, state, context);
        }
    }
}

impl Transfer {
    fn advance<D: Disk>(
        &mut self,
        follower: NodeId,
        queue: QueueId,
        term: u64,
        state: &ReplicaState,
        context: &mut ReplicaContext<D>,
    ) {
        let Some(request) = &mut self.request else {
            return;
        };
        let store = context.store;
        for (seq, meta) in state.applied_from(request.next_seq) {
            if request.room_bytes == 0 {
                self.request = None;
                let number = self.offer;
                return context.send(follower, queue, ReplicaMessage::SnapshotOffer { number });
            }
            if *context.rate_budget_bytes == 0 {
                return;
            }
            let chunk = ReplicaMessage::SnapshotChunk {
                applied: state.applied.index,
                seq,
                meta,
            };
            let sent = state.read(store, seq, |message| {
                context.send_payload(follower, queue, chunk, message);
            });
            if sent.is_none() {
                // The queue is advanced again when the store has loaded the message.
                return store.prefetch(queue, state.applied_from(seq).map(|(seq, _)| seq));
            }
            let bytes = meta.weight_bytes() as usize;
            request.next_seq = seq.next();
            request.room_bytes = request.room_bytes.saturating_sub(bytes);
            *context.rate_budget_bytes = context.rate_budget_bytes.saturating_sub(bytes);
        }
        let done = ReplicaMessage::SnapshotDone { term };
        let done = PeerMessage::Replica(context.generation.number, done);
        context.peers.send_with(follower, queue, done, |payload| {
            wire::encode(payload, &state.snapshot_index());
        });
        self.request = None;
    }
}
