//! Streams snapshots. The follower pulls the live messages that it lacks, a portion at a time, while the queue goes on.
//! The snapshot is taken only when the stream has caught up, so the leader keeps no entries for it meanwhile.

use std::collections::BTreeMap;

use super::wire::{self, Note, ReplicaNote};
use super::{Contents, Surroundings};
use crate::message::{NodeId, QueueId, Seq};
use crate::runtime::disk::Disk;

/// The snapshots that a leader is sending.
#[derive(Default)]
pub struct Transfers(BTreeMap<NodeId, Transfer>);

#[derive(Default)]
struct Transfer {
    /// An offer may be repeated, and is taken up once.
    offer: u64,
    /// Where the portion that is being read has got to, and how much more it takes.
    portion: Option<(Seq, usize)>,
}

impl Transfers {
    /// Makes or repeats an offer to each of `laggards`, and ends the transfers to all others.
    pub fn offer<D: Disk>(
        &mut self,
        queue: QueueId,
        laggards: &[NodeId],
        around: &mut Surroundings<D>,
    ) {
        self.0.retain(|node, _| laggards.contains(node));
        for &node in laggards {
            if let Transfer {
                offer: number,
                portion: None,
            } = *self.0.entry(node).or_default()
            {
                around.send(node, queue, ReplicaNote::Offer { number });
            }
        }
    }

    pub fn handle_want(&mut self, node: NodeId, number: u64, portion: (Seq, usize)) {
        if let Some(transfer) = self
            .0
            .get_mut(&node)
            .filter(|transfer| transfer.offer == number)
        {
            *transfer = Transfer {
                offer: number + 1,
                portion: Some(portion),
            };
        }
    }

    /// Sends as much as is in memory and the log's allowance permits.
    pub fn advance<D: Disk>(
        &mut self,
        queue: QueueId,
        term: u64,
        contents: &Contents,
        around: &mut Surroundings<D>,
    ) {
        let generation = around.generation.number;
        let Surroundings {
            store,
            network,
            allowance_bytes,
            ..
        } = around;
        'transfers: for (&node, Transfer { offer, portion }) in &mut self.0 {
            let Some((next, room_bytes)) = portion else {
                continue;
            };
            for (seq, meta) in contents.applied_from(*next) {
                if *room_bytes == 0 || **allowance_bytes == 0 {
                    if *room_bytes == 0 {
                        network.send(
                            node,
                            queue,
                            Note::Replica(generation, ReplicaNote::Offer { number: *offer }),
                            &[],
                        );
                        *portion = None;
                    }
                    continue 'transfers;
                }
                let copy = Note::Replica(
                    generation,
                    ReplicaNote::Copy {
                        applied: contents.summary.index,
                        seq,
                        meta,
                    },
                );
                if contents
                    .read(store, seq, |message| {
                        network.send(node, queue, copy, message)
                    })
                    .is_none()
                {
                    store.prefetch(queue, contents.applied_from(seq).map(|(seq, _)| seq));
                    continue 'transfers;
                }
                let bytes = meta.weight_bytes() as usize;
                (*next, *room_bytes) = (seq.next(), room_bytes.saturating_sub(bytes));
                **allowance_bytes = allowance_bytes.saturating_sub(bytes);
            }
            let finish = Note::Replica(generation, ReplicaNote::Finish { term });
            network.send_with(node, queue, finish, |out| {
                wire::encode(out, &contents.inventory())
            });
            *portion = None;
        }
    }
}
