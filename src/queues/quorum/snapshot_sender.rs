//! Streams snapshots. The follower pulls the live messages that it lacks, a portion at a time, while the queue goes on.
//! The snapshot is taken only when the stream has caught up, so the leader keeps no entries for it meanwhile.

use std::collections::BTreeMap;

use super::{ReplicaContext, ReplicaState};
use crate::base::{NodeId, QueueId, Seq};
use crate::queues::wire::{self, PeerMessage, ReplicaMessage};
use crate::runtime::disk::Disk;

/// The snapshots that a leader is sending.
#[derive(Default)]
pub(crate) struct SnapshotSender(BTreeMap<NodeId, Transfer>);

#[derive(Default)]
struct Transfer {
    /// An offer may be repeated, and is taken up once.
    offer: u64,
    /// Where the portion that is being read has got to, and how much more it takes.
    chunk: Option<(Seq, usize)>,
}

impl SnapshotSender {
    /// Makes or repeats an offer to each of `laggards`, and ends the transfers to all others.
    pub(crate) fn offer<D: Disk>(
        &mut self,
        queue: QueueId,
        laggards: &[NodeId],
        cx: &mut ReplicaContext<D>,
    ) {
        self.0.retain(|node, _| laggards.contains(node));
        for &node in laggards {
            if let Transfer {
                offer: number,
                chunk: None,
            } = *self.0.entry(node).or_default()
            {
                cx.send(node, queue, ReplicaMessage::SnapshotOffer { number });
            }
        }
    }

    pub(crate) fn handle_request(&mut self, node: NodeId, number: u64, chunk: (Seq, usize)) {
        if let Some(transfer) = self
            .0
            .get_mut(&node)
            .filter(|transfer| transfer.offer == number)
        {
            *transfer = Transfer {
                offer: number + 1,
                chunk: Some(chunk),
            };
        }
    }

    /// Sends as much as is in memory and the log's allowance permits.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        queue: QueueId,
        term: u64,
        state: &ReplicaState,
        cx: &mut ReplicaContext<D>,
    ) {
        let generation = cx.generation.number;
        let ReplicaContext {
            store,
            peers,
            rate_budget_bytes: allowance_bytes,
            ..
        } = cx;
        'transfers: for (&node, Transfer { offer, chunk }) in &mut self.0 {
            let Some((next, room_bytes)) = chunk else {
                continue;
            };
            for (seq, meta) in state.applied_from(*next) {
                if *room_bytes == 0 || **allowance_bytes == 0 {
                    if *room_bytes == 0 {
                        peers.send(
                            node,
                            queue,
                            PeerMessage::Replica(
                                generation,
                                ReplicaMessage::SnapshotOffer { number: *offer },
                            ),
                            &[],
                        );
                        *chunk = None;
                    }
                    continue 'transfers;
                }
                let copy = PeerMessage::Replica(
                    generation,
                    ReplicaMessage::SnapshotChunk {
                        applied: state.meta.index,
                        seq,
                        meta,
                    },
                );
                if state
                    .read(store, seq, |message| peers.send(node, queue, copy, message))
                    .is_none()
                {
                    store.prefetch(queue, state.applied_from(seq).map(|(seq, _)| seq));
                    continue 'transfers;
                }
                let bytes = meta.weight_bytes() as usize;
                (*next, *room_bytes) = (seq.next(), room_bytes.saturating_sub(bytes));
                **allowance_bytes = allowance_bytes.saturating_sub(bytes);
            }
            let finish = PeerMessage::Replica(generation, ReplicaMessage::SnapshotDone { term });
            peers.send_with(node, queue, finish, |out| {
                wire::encode(out, &state.snapshot_index())
            });
            *chunk = None;
        }
    }
}
