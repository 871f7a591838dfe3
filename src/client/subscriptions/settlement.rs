//! Ends deliveries: acknowledges, rejects or requeues them.
//!
//! That takes two steps, because a transaction puts time between them. The client's delivery tags
//! are resolved at once, and the queues are told at the commit.

use smallvec::SmallVec;

use super::Subscriptions;
use crate::base::{Columnar, Counter, Error, ErrorKind, QueueRef, Seq, SeqMap, SteadyTime};
use crate::client::ClientContext;
use crate::message::{QueueRequest, Settlement};

/// The deliveries that a client settles at once.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DeliveryTags {
    Only(u64),
    /// As if each were settled on its own, in order.
    Each {
        first: u64,
        last: u64,
    },
    /// This one, which must be unacknowledged, and all before it that are.
    UpTo(u64),
    /// As `UpTo`, but this one itself may have been settled.
    UpToAnyTag(u64),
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

/// Settled deliveries of one entry, whose messages are consecutive in their queue.
#[derive(Clone, Copy)]
struct SettledRun {
    serial: u32,
    first: Seq,
    count: u32,
}

impl Subscriptions {
    /// Takes deliveries off the list of unacknowledged ones, oldest first, and stops at an unknown
    /// tag. `on_settled` must see to it that each goes to [`settle`](Self::settle) or
    /// [`reinstate`](Self::reinstate).
    #[inline]
    pub(in crate::client) fn resolve(
        &mut self,
        tags: DeliveryTags,
        settlement: Settlement,
        mut on_settled: impl FnMut(SettledDelivery),
    ) -> Result<(), Error> {
        let mut visit = |tag, unacked| {
            on_settled(SettledDelivery {
                tag,
                unacked,
                settlement,
            })
        };
        let last_tag = match tags {
            DeliveryTags::Only(tag) => {
                let unacked = self.unacked.remove(Seq(tag));
                visit(Seq(tag), unacked.ok_or_else(|| unknown_tag(tag))?);
                return Ok(());
            }
            DeliveryTags::Each { first, last } => {
                let unknown = (first..=last).find(|&tag| !self.unacked.contains(Seq(tag)));
                let end = unknown.unwrap_or_else(|| last + 1);
                self.unacked.remove_range(Seq(first)..Seq(end), visit);
                return unknown.map_or(Ok(()), |tag| Err(unknown_tag(tag)));
            }
            DeliveryTags::UpTo(tag) if !self.unacked.contains(Seq(tag)) => {
                return Err(unknown_tag(tag));
            }
            DeliveryTags::UpTo(tag) | DeliveryTags::UpToAnyTag(tag) => Seq(tag),
            DeliveryTags::All => self.last_delivery_tag,
        };
        self.unacked.remove_range(Seq(0)..last_tag.next(), visit);
        Ok(())
    }

    /// Tells a queue how its delivery ended, and returns that queue. It is `None` if the delivery's
    /// entry has been released, since the queue then has the message back already.
    pub(in crate::client) fn settle(
        &mut self,
        settled: SettledDelivery,
        context: &mut ClientContext,
    ) -> Option<QueueRef> {
        self.settle_run(SettledRun::of(settled), settled.settlement, context)
    }

    /// Both steps at once, outside a transaction.
    pub(in crate::client) fn resolve_and_settle(
        &mut self,
        tags: DeliveryTags,
        settlement: Settlement,
        context: &mut ClientContext,
    ) -> Result<(), Error> {
        let mut runs: SmallVec<[SettledRun; 4]> = SmallVec::new();
        let result = self.resolve(tags, settlement, |settled| match runs.last_mut() {
            Some(run) if run.is_continued_by(settled) => run.count += 1,
            _ => runs.push(SettledRun::of(settled)),
        });
        for &run in &runs {
            self.settle_run(run, settlement, context);
        }
        result
    }

    #[inline(always)]
    fn settle_run(
        &mut self,
        run: SettledRun,
        settlement: Settlement,
        context: &mut ClientContext,
    ) -> Option<QueueRef> {
        let entry = self.entries.get_mut(&run.serial)?;
        let queue = entry.queue;
        let request = QueueRequest::Settle {
            first: run.first,
            count: run.count,
            settlement,
        };
        context.send_request(self.channel, run.serial, queue, request);

        let count = u64::from(run.count);
        if settlement == Settlement::Acked {
            self.counters.add(Counter::Acked, count);
        }
        if !entry.is_getter {
            self.prefetched_count -= count;
        }
        entry.unacked_count -= count;
        if entry.consumer.is_none() {
            self.remove_if_idle(run.serial);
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
        self.resolve_and_settle(DeliveryTags::All, Settlement::Requeued, context)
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

impl SettledRun {
    #[inline(always)]
    fn of(settled: SettledDelivery) -> Self {
        Self {
            serial: settled.serial(),
            first: settled.unacked.seq,
            count: 1,
        }
    }

    #[inline(always)]
    fn is_continued_by(self, next: SettledDelivery) -> bool {
        next.serial() == self.serial && next.unacked.seq.0 == self.first.0 + u64::from(self.count)
    }
}

#[cold]
fn unknown_tag(tag: u64) -> Error {
    let text = format!("unknown delivery tag {tag}");
    Error::new(ErrorKind::PreconditionFailed, text)
}
