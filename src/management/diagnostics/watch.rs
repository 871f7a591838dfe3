//! The last few samples of each queue, which findings are judged on. A queue that has never been used takes no room,
//! and one that is at rest takes one entry.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::Point;
use crate::base::{Counter, QueueId, SharedCounters, Timestamp};
use crate::catalog::{Exchange, QueueDef, Vhost};
use crate::shard::NodeState;

/// How many intervals a trend is judged over.
pub(crate) const STEPS: usize = 6;
/// How many intervals count as a long time.
pub(crate) const LONG_STEPS: u32 = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) published: u64,
    /// To consumers and gets that are to acknowledge it.
    pub(crate) lent: u64,
    /// To those that are not.
    pub(crate) given: u64,
    /// Every `basic.get`, also those that found nothing.
    pub(crate) polls: u64,
    pub(crate) redelivered: u64,
    pub(crate) acked: u64,
    pub(crate) rejected: u64,
    pub(crate) ready: u64,
    pub(crate) unacked: u64,
}

/// The last `STEPS` + 1 samples of something, oldest first, and then its present state.
pub(crate) type Window<T> = [T; STEPS + 2];

#[derive(Default)]
pub(super) struct Watch {
    /// The number of the last sample.
    sample: u64,
    /// The last in which a shard had worked.
    stirred_sample: u64,
    queues: HashMap<QueueId, Watched>,
    /// Exchanges that have had unroutable messages, by the address of their meters.
    strays: HashMap<usize, Strays>,
    /// How many connections had closed at each of the last samples.
    closed: VecDeque<u64>,
}

struct Watched {
    /// By the number of the sample that saw them, oldest first. The first holds from before the window.
    changes: SmallVec<[(u64, Counts); 1]>,
    /// Since when it has had unacked messages, and none was settled.
    held_since: Option<Timestamp>,
    seen_sample: u64,
}

struct Strays {
    /// Keeps the address from being reused.
    metrics: Arc<SharedCounters>,
    count: u64,
    rose_sample: u64,
}

impl Counts {
    fn of(queue: &QueueDef) -> Self {
        let tally = queue.metrics.counters.read();
        let sum = |counters: &[Counter]| counters.iter().map(|&counter| tally.get(counter)).sum();
        Self {
            published: tally.get(Counter::Published),
            lent: sum(&[Counter::Delivered, Counter::Got]),
            given: sum(&[Counter::DeliveredNoAck, Counter::GotNoAck]),
            polls: sum(&[Counter::Got, Counter::GotNoAck, Counter::GetEmpty]),
            redelivered: tally.get(Counter::Redelivered),
            acked: tally.get(Counter::Acked),
            rejected: tally.get(Counter::DeadRejected),
            ready: queue.metrics.ready.get(),
            unacked: queue.metrics.unacked.get(),
        }
    }

    /// The deliveries that have ended, in whatever way.
    pub(crate) fn settled(&self) -> u64 {
        self.lent.saturating_sub(self.unacked)
    }

    fn still_holds(&self, before: &Self) -> bool {
        self.unacked > 0 && self.settled() == before.settled()
    }
}

impl Watch {
    /// Starts a sample, and returns whether it needs a look at the queues.
    pub(crate) fn begin(&mut self, node_state: &NodeState, is_stirred: bool) -> bool {
        self.sample += 1;
        self.closed
            .push_back(node_state.server.churn.connections_closed.get());
        self.closed
            .drain(..self.closed.len().saturating_sub(STEPS + 1));
        if is_stirred {
            self.stirred_sample = self.sample;
        }
        // One more look, a window after the last work, lets go of the changes that no longer matter.
        is_stirred || self.sample == self.stirred_sample + STEPS as u64 + 1
    }

    /// Returns how the queue was before, if it has changed.
    pub(crate) fn note_queue(&mut self, queue: &QueueDef, now: Timestamp) -> Option<Point> {
        let (counts, sample) = (Counts::of(queue), self.sample);
        if counts == Counts::default() && !self.queues.contains_key(&queue.queue.id) {
            return None;
        }
        let fresh = || Watched {
            changes: smallvec![(0, Counts::default())],
            held_since: None,
            seen_sample: 0,
        };
        let watched = self.queues.entry(queue.queue.id).or_insert_with(fresh);
        watched.seen_sample = sample;
        let before = watched.at(sample);
        watched.held_since = watched
            .held_since
            .filter(|_| counts.still_holds(&before))
            .or((counts.unacked > 0).then_some(now));
        if counts != before {
            watched.changes.push((sample, counts));
        }
        watched.forget_before(sample.saturating_sub(STEPS as u64));
        let Counts {
            published,
            lent,
            given,
            acked,
            ready,
            unacked,
            ..
        } = before;
        (counts != before).then_some(Point {
            at: now,
            published,
            delivered: lent + given,
            acked,
            confirmed: 0,
            ready,
            unacked,
        })
    }

    pub(crate) fn note_exchanges(&mut self, vhost: &Vhost) {
        for exchange in vhost.exchanges() {
            let count = unroutable_count(exchange);
            if count > self.strays_of(exchange).map_or(0, |strays| strays.count) {
                let strays = Strays {
                    metrics: exchange.metrics.clone(),
                    count,
                    rose_sample: self.sample,
                };
                self.strays
                    .insert(Arc::as_ptr(&exchange.metrics).addr(), strays);
            }
        }
    }

    /// Ends a sample in which every queue was noted.
    pub(crate) fn forget_deleted(&mut self) {
        self.queues
            .retain(|_, watched| watched.seen_sample == self.sample);
        self.strays
            .retain(|_, strays| Arc::strong_count(&strays.metrics) > 1);
    }

    /// With the time since which its consumers have held messages and settled none.
    pub(crate) fn window_of(&self, queue: &QueueDef) -> (Window<Counts>, Option<Timestamp>) {
        let (now, watched) = (Counts::of(queue), self.queues.get(&queue.queue.id));
        let window: Window<_> = std::array::from_fn(|index| match watched {
            _ if index > STEPS => now,
            Some(watched) => watched.at((self.sample + index as u64).saturating_sub(STEPS as u64)),
            None => Counts::default(),
        });
        (
            window,
            watched
                .and_then(|watched| watched.held_since)
                .filter(|_| now.still_holds(&window[STEPS])),
        )
    }

    pub(crate) fn closed_connections(&self, node_state: &NodeState) -> Window<u64> {
        let now = node_state.server.churn.connections_closed.get();
        std::array::from_fn(|index| {
            self.closed
                .get((self.closed.len() + index).saturating_sub(STEPS + 1))
                .copied()
                .unwrap_or(now)
        })
    }

    /// Its whole count of unroutable messages, if that has risen lately.
    pub(crate) fn lately_unroutable(&self, exchange: &Exchange) -> Option<u64> {
        let count = unroutable_count(exchange);
        let is_recent = |strays: &Strays| {
            count > strays.count || self.sample < strays.rose_sample + u64::from(LONG_STEPS)
        };
        (count > 0 && self.strays_of(exchange).is_none_or(is_recent)).then_some(count)
    }

    fn strays_of(&self, exchange: &Exchange) -> Option<&Strays> {
        self.strays.get(&Arc::as_ptr(&exchange.metrics).addr())
    }
}

impl Watched {
    fn at(&self, sample: u64) -> Counts {
        self.changes
            .iter()
            .rfind(|&&(seen, _)| seen <= sample)
            .unwrap_or(&self.changes[0])
            .1
    }

    fn forget_before(&mut self, sample: u64) {
        let stale_count = self
            .changes
            .iter()
            .rposition(|&(seen, _)| seen <= sample)
            .unwrap_or(0);
        self.changes.drain(..stale_count);
        if self.changes.len() == 1 {
            self.changes.shrink_to_fit();
        }
    }
}

/// Those that were dropped and those that were returned.
pub(crate) fn unroutable_count(exchange: &Exchange) -> u64 {
    let tally = exchange.metrics.read();
    tally.get(Counter::UnroutableDropped) + tally.get(Counter::UnroutableReturned)
}
