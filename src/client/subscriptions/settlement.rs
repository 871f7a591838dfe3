//! Ends deliveries: acknowledges, rejects or requeues them.
//!
//! That takes two steps, because a transaction puts time between them. The client's delivery tags
//! are resolved at once, and the queues are told at the commit.

use super::Subscriptions;
use crate::base::{Columnar, Counter, Error, ErrorKind, QueueRef, Seq, SeqMap, SteadyTime};
use crate::client::ClientContext;
use crate::message::{QueueRequest, Settlement};

/// The deliveries that a client settles at once.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DeliveryTags {
    Only(u64),
    /// This one, which must be unacknowledged, and all before it that are.
    UpTo(u64),
    All,
}

/// A delivery that the client has not yet settled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unacked {
    /// The message's number in its queue.
    pub(super) seq: Seq,
    /// The consumer or getter that holds it.
    pub(super) consumer_serial: u32,
    /// In ticks since the connection opened.
    pub(super) delivered_at: u32,
}

impl Columnar for Unacked {
    type Columns = [u64; 3];

    #[inline]
    fn to_columns(self) -> [u64; 3] {
        [
            self.seq.0,
            self.consumer_serial.into(),
            self.delivered_at.into(),
        ]
    }

    #[inline]
    fn from_columns([seq, consumer_serial, delivered_at]: [u64; 3]) -> Self {
        Self {
            seq: Seq(seq),
            consumer_serial: consumer_serial as u32,
            delivered_at: delivered_at as u32,
        }
    }
}

/// A delivery that the client has settled, and whose queue has not yet been told.
#[derive(Clone, Copy, Debug)]
pub(in crate::client) struct SettledDelivery {
    tag: Seq,
    unacked: Unacked,
    settlement: Settlement,
}

impl SettledDelivery {
    pub(in crate::client) fn serial(&self) -> u32 {
        self.unacked.consumer_serial
    }
}

impl Subscriptions {
    /// Takes deliveries off the list of unacknowledged ones, oldest first. `on_settled` must see to
    /// it that each goes to [`settle`](Self::settle) or [`reinstate`](Self::reinstate).
    #[inline]
    pub(in crate::client) fn resolve(
        &mut self,
        tags: DeliveryTags,
        settlement: Settlement,
        mut on_settled: impl FnMut(&mut Self, SettledDelivery),
    ) -> Result<(), Error> {
        let settled = |tag, unacked| SettledDelivery {
            tag,
            unacked,
            settlement,
        };
        let last_tag = match tags {
            DeliveryTags::Only(tag) => {
                let unacked = self.unacked.remove(Seq(tag));
                let unacked = unacked.ok_or_else(|| unknown_tag(tag))?;
                on_settled(self, settled(Seq(tag), unacked));
                return Ok(());
            }
            DeliveryTags::UpTo(tag) if self.unacked.get(Seq(tag)).is_none() => {
                return Err(unknown_tag(tag));
            }
            DeliveryTags::UpTo(tag) => Seq(tag),
            DeliveryTags::All => self.last_delivery_tag,
        };
        while let Some((tag, unacked)) = self.unacked.first()
            && tag <= last_tag
        {
            self.unacked.remove(tag);
            on_settled(self, settled(tag, unacked));
        }
        Ok(())
    }

    /// Tells a queue how its delivery ended, and returns that queue. It is `None` if the delivery's
    /// entry has been released, since the queue then has the message back already.
    #[inline]
    pub(in crate::client) fn settle(
        &mut self,
        settled: SettledDelivery,
        context: &mut ClientContext,
    ) -> Option<QueueRef> {
        let serial = settled.serial();
        let entry = self.entries.get_mut(&serial)?;
        let queue = entry.queue;
        let request = QueueRequest::Settle {
            first: settled.unacked.seq,
            count: 1,
            settlement: settled.settlement,
        };
        context.send_request(self.channel, serial, queue, request);

        let is_ack = settled.settlement == Settlement::Acked;
        self.counters.add(Counter::Acked, is_ack.into());
        self.prefetched_count -= u64::from(!entry.is_getter);
        entry.unacked_count -= 1;
        if entry.consumer.is_none() {
            self.remove_if_idle(serial);
        }
        Some(queue)
    }

    /// Undoes [`resolve`](Self::resolve), for a transaction that is rolled back.
    pub(in crate::client) fn reinstate(&mut self, settled: SettledDelivery, now: SteadyTime) {
        self.unacked.insert(settled.tag, settled.unacked);
        // The delivery may have become overdue while it was off the list.
        self.check_at = Some(now);
    }

    /// Requeues every unacknowledged delivery at once, even inside a transaction.
    pub(crate) fn requeue_all(&mut self, context: &mut ClientContext) -> Result<(), Error> {
        self.resolve(DeliveryTags::All, Settlement::Requeued, |this, settled| {
            this.settle(settled, context);
        })
    }

    /// A failover has put all that an entry holds back in its queue.
    pub(in crate::client) fn handle_requeued(&mut self, serial: u32, context: &mut ClientContext) {
        self.forget_requeued(serial, context);
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.requeued_through = self.last_delivery_tag;
        }
    }

    /// Whether a settlement comes too late to keep its message from being delivered again.
    pub(in crate::client) fn was_requeued(&self, settled: &SettledDelivery) -> bool {
        self.entries
            .get(&settled.serial())
            .is_none_or(|entry| settled.tag <= entry.requeued_through)
    }

    /// Frees the list of unacknowledged deliveries, for a channel that takes no more acks.
    pub(in crate::client) fn forget_delivery_tags(&mut self) {
        self.unacked = SeqMap::default();
    }
}

#[cold]
fn unknown_tag(tag: u64) -> Error {
    let text = format!("unknown delivery tag {tag}");
    Error::new(ErrorKind::PreconditionFailed, text)
}
