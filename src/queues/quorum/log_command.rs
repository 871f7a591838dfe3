//! The commands that a Raft entry is made of: how they are stored, and how they are read back.

use std::iter;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::{NodeId, Seq, Timestamp};
use crate::message::{DeliveryState, Meta};
use crate::queues::packed_run::PackedRun;
use crate::queues::wire;

/// One change in a Raft entry. It is encoded after its payload, as a [`wire`] frame. This is part
/// of the data format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LogCommand {
    /// What data format 1 wrote for each message, in place of `Publish`. The payload is the
    /// message, or empty if the queue does not keep it.
    PublishV1 {
        node: NodeId,
        number: u64,
        unconfirmed_span: u32,
        meta: Meta,
        accepted: bool,
    },
    Remove {
        first: Seq,
        count: u32,
    },
    SaveDeliveryState {
        seq: Seq,
        state: DeliveryState,
    },
    /// The payload is a [`PackedRun`] of the messages, or empty if the queue does not keep them.
    /// Messages that are kept take the next sequence numbers.
    Publish {
        decision: PublishDecision,
        enqueued_at: Timestamp,
    },
    /// The payload is a [`PackedRun`] of one key record, which takes the next sequence number.
    SaveKeyRecord {
        enqueued_at: Timestamp,
    },
}

/// The leader's decision on consecutive publishes from the proxy on `node`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublishDecision {
    pub(crate) node: NodeId,
    /// The proxy's own number for the first publish.
    pub(crate) first_number: u64,
    pub(crate) count: u32,
    /// How many numbers lie from the oldest that the proxy may send again to `first_number`, both
    /// included.
    pub(crate) unconfirmed_span: u32,
    pub(crate) accepted: bool,
}

impl PublishDecision {
    #[inline]
    pub(crate) fn numbers(self) -> Range<u64> {
        self.first_number..self.first_number + u64::from(self.count)
    }
}

/// The messages of a [`PublishDecision`] that the queue keeps.
#[derive(Clone, Debug)]
pub(crate) struct KeptMessages {
    pub(super) run: PackedRun,
    pub(super) enqueued_at: Timestamp,
}

impl KeptMessages {
    /// With its enqueue time, which the run's own `Meta` lacks.
    #[inline]
    pub(super) fn meta(&self, index: usize) -> Meta {
        self.run.meta(index).with_enqueued_at(self.enqueued_at)
    }

    #[inline]
    pub(super) fn metas(&self) -> impl Iterator<Item = Meta> + Clone {
        (0..self.run.count()).map(|index| self.meta(index))
    }
}

/// A command with its payload, whichever data format it was stored in.
pub(super) enum Change {
    Publish(PublishDecision, Option<KeptMessages>),
    Remove(Range<Seq>),
    SaveDeliveryState(Seq, DeliveryState),
    SaveKeyRecord(KeptMessages),
}

/// The changes in an entry's data. Their messages share it, but for those of data format 1.
pub(super) fn changes(entry: &Bytes) -> impl Iterator<Item = Change> {
    wire::frames(entry).map(|(command, payload)| {
        let is_kept = !payload.is_empty();
        match command {
            LogCommand::Publish {
                decision,
                enqueued_at,
            } => {
                let kept = is_kept.then(|| KeptMessages {
                    run: PackedRun::from_bytes(entry.slice_ref(payload)),
                    enqueued_at,
                });
                Change::Publish(decision, kept)
            }
            LogCommand::PublishV1 {
                node,
                number,
                unconfirmed_span,
                meta,
                accepted,
            } => {
                let decision = PublishDecision {
                    node,
                    first_number: number,
                    count: 1,
                    unconfirmed_span,
                    accepted,
                };
                let kept = is_kept.then(|| KeptMessages {
                    run: PackedRun::pack(iter::once((meta, payload))),
                    enqueued_at: meta.enqueued_at(),
                });
                Change::Publish(decision, kept)
            }
            LogCommand::SaveKeyRecord { enqueued_at } => Change::SaveKeyRecord(KeptMessages {
                run: PackedRun::from_bytes(entry.slice_ref(payload)),
                enqueued_at,
            }),
            LogCommand::Remove { first, count } => {
                Change::Remove(first..Seq(first.0 + u64::from(count)))
            }
            LogCommand::SaveDeliveryState { seq, state } => Change::SaveDeliveryState(seq, state),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publish_of_data_format_1_is_read_as_a_run_of_one() {
        // The payload, and then the variant, node, number, span, two words of `Meta` and the ack.
        let entry = Bytes::from_static(&[2, 0, 0, 0, b'h', b'i', 0, 3, 9, 4, 77, 2, 1]);
        let changes: Vec<_> = changes(&entry).collect();
        let [Change::Publish(decision, Some(kept))] = &changes[..] else {
            panic!("the entry has one publish that is kept");
        };
        let expected = PublishDecision {
            node: NodeId(3),
            first_number: 9,
            count: 1,
            unconfirmed_span: 4,
            accepted: true,
        };
        assert_eq!(*decision, expected);
        assert_eq!(kept.meta(0), Meta::from_words([77, 2]));
        assert_eq!(kept.run.message(0), b"hi");
    }
}
