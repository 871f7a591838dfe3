//! The last few samples of each queue, from which findings are worked out. A queue that has never
//! been used must take no room, and an idle one takes a single entry.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::Point;
use crate::base::{Counter, QueueId, SharedCounters, Timestamp};
use crate::catalog::{Exchange, QueueDef, Vhost};
use crate::shard::NodeState;

/// How many sample intervals a trend is judged over.
pub(crate) const STEPS: usize = 6;
/// How many intervals count as a long time.
pub(crate) const LONG_STEPS: u32 = 12;

/// The counters and depths of a queue that findings depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) published: u64,
    /// Deliveries and gets that need an ack.
    pub(crate) delivered: u64,
    /// Deliveries and gets that need none.
    pub(crate) delivered_no_ack: u64,
    /// Every `basic.get`, also those that found nothing.
    pub(crate) polls: u64,
    pub(crate) redelivered: u64,
    pub(crate) acked: u64,
    pub(crate) rejected: u64,
    pub(crate) ready: u64,
    pub(crate) unacked: u64,
}

/// The last `STEPS` + 1 samples of a value, oldest first, and then the present value.
pub(crate) type Window<T> = [T; STEPS + 2];
/// The index in a [`Window`] of the latest sample.
pub(crate) const LATEST: usize = STEPS;
/// The index in a [`Window`] of the present value.
pub(crate) const PRESENT: usize = STEPS + 1;

/// Each sample starts with [`begin_sample`](Self::begin_sample). If it
/// [`needs_scan`](Self::needs_scan), the sampler then records every queue and exchange, and ends
/// with [`forget_deleted`](Self::forget_deleted). Samples are numbered from 1.
#[derive(Default)]
pub(super) struct RecentSamples {
    /// The number of the latest sample.
    sample: u64,
    /// The latest sample that found that a shard had worked.
    last_busy_sample: u64,
    queues: HashMap<QueueId, QueueSamples>,
    /// The exchanges that have had unroutable messages, by the address of their counters.
    unroutable: HashMap<usize, UnroutableCount>,
    /// How many connections had closed at each of the last samples.
    closed_connections: VecDeque<u64>,
}

struct QueueSamples {
    /// Oldest first, and never empty. The first is what held at the start of the window.
    changes: SmallVec<[Change; 1]>,
    /// Since when the queue has had unacked messages without any being settled.
    unsettled_since: Option<Timestamp>,
    /// The latest sample that found the queue in the catalog.
    last_seen_sample: u64,
}

/// Counts that differ from those of the sample before.
struct Change {
    sample: u64,
    counts: Counts,
}

struct UnroutableCount {
    /// Holding the counters keeps their address from being reused.
    counters: Arc<SharedCounters>,
    count: u64,
    last_rise_sample: u64,
}

impl Counts {
    fn of(queue: &QueueDef) -> Self {
        let counters = queue.metrics.counters.read();
        let sum = |parts: &[Counter]| parts.iter().map(|&part| counters.get(part)).sum();
        Self {
            published: counters.get(Counter::Published),
            delivered: sum(&[Counter::Delivered, Counter::Got]),
            delivered_no_ack: sum(&[Counter::DeliveredNoAck, Counter::GotNoAck]),
            polls: sum(&[Counter::Got, Counter::GotNoAck, Counter::GetEmpty]),
            redelivered: counters.get(Counter::Redelivered),
            acked: counters.get(Counter::Acked),
            rejected: counters.get(Counter::DeadRejected),
            ready: queue.metrics.ready.get(),
            unacked: queue.metrics.unacked.get(),
        }
    }

    /// The deliveries that were acked, rejected or requeued.
    fn settled(&self) -> u64 {
        self.delivered.saturating_sub(self.unacked)
    }

    /// The deliveries that went back to the queue.
    pub(crate) fn requeued(&self) -> u64 {
        self.settled().saturating_sub(self.acked + self.rejected)
    }

    /// Whether consumers hold messages, and have settled none since `before`.
    fn is_unsettled_since(&self, before: &Self) -> bool {
        self.unacked > 0 && self.settled() == before.settled()
    }

    fn to_point(self, at: Timestamp) -> Point {
        Point {
            at,
            published: self.published,
            delivered: self.delivered + self.delivered_no_ack,
            acked: self.acked,
            confirmed: 0,
            ready: self.ready,
            unacked: self.unacked,
        }
    }
}

impl RecentSamples {
    pub(crate) fn begin_sample(&mut self, node_state: &NodeState, shards_have_worked: bool) {
        self.sample += 1;
        if shards_have_worked {
            self.last_busy_sample = self.sample;
        }
        let closed = node_state.server.churn.connections_closed.get();
        self.closed_connections.push_back(closed);
        if self.closed_connections.len() > STEPS + 1 {
            self.closed_connections.pop_front();
        }
    }

    /// No counter changes while the shards are idle. But one more scan, a window after their last
    /// work, frees the changes that no longer matter.
    pub(crate) fn needs_scan(&self) -> bool {
        let idle_samples = self.sample - self.last_busy_sample;
        idle_samples == 0 || idle_samples == STEPS as u64 + 1
    }

    /// If the queue has changed since the last sample, returns how it was then.
    pub(crate) fn record_queue(&mut self, queue: &QueueDef, now: Timestamp) -> Option<Point> {
        let id = queue.queue.id;
        let counts = Counts::of(queue);
        if counts == Counts::default() && !self.queues.contains_key(&id) {
            return None;
        }
        let sample = self.sample;
        let samples = self.queues.entry(id).or_insert_with(QueueSamples::unused);
        samples.last_seen_sample = sample;

        let before = samples.counts_at(sample);
        samples.unsettled_since = match samples.unsettled_since {
            Some(since) if counts.is_unsettled_since(&before) => Some(since),
            _ if counts.unacked > 0 => Some(now),
            _ => None,
        };
        let has_changed = counts != before;
        if has_changed {
            samples.changes.push(Change { sample, counts });
        }
        samples.forget_before(sample.saturating_sub(STEPS as u64));
        has_changed.then(|| before.to_point(now))
    }

    pub(crate) fn record_exchanges(&mut self, vhost: &Vhost) {
        for exchange in vhost.exchanges() {
            let key = exchange_key(exchange);
            let count = unroutable_count(exchange);
            let known_count = self.unroutable.get(&key).map_or(0, |known| known.count);
            if count > known_count {
                let risen = UnroutableCount {
                    counters: exchange.metrics.clone(),
                    count,
                    last_rise_sample: self.sample,
                };
                self.unroutable.insert(key, risen);
            }
        }
    }

    /// Ends a scan. A queue that it did not record has been deleted, and so has an exchange whose
    /// counters nobody else holds.
    pub(crate) fn forget_deleted(&mut self) {
        self.queues
            .retain(|_, samples| samples.last_seen_sample == self.sample);
        self.unroutable
            .retain(|_, known| Arc::strong_count(&known.counters) > 1);
    }

    pub(crate) fn window_of(&self, queue: &QueueDef) -> Window<Counts> {
        let mut window = Window::<Counts>::default();
        if let Some(samples) = self.queues.get(&queue.queue.id) {
            for (index, counts) in window[..=LATEST].iter_mut().enumerate() {
                let age = (LATEST - index) as u64;
                *counts = samples.counts_at(self.sample.saturating_sub(age));
            }
        }
        window[PRESENT] = Counts::of(queue);
        window
    }

    /// Since when consumers have held messages and settled none. `window` is the queue's.
    pub(crate) fn unsettled_since(
        &self,
        queue: &QueueDef,
        window: &Window<Counts>,
    ) -> Option<Timestamp> {
        if !window[PRESENT].is_unsettled_since(&window[LATEST]) {
            return None;
        }
        self.queues.get(&queue.queue.id)?.unsettled_since
    }

    /// While there are too few samples, the oldest one stands in for those before it.
    pub(crate) fn closed_connections(&self, node_state: &NodeState) -> Window<u64> {
        let present = node_state.server.churn.connections_closed.get();
        let samples = &self.closed_connections;
        let missing_count = STEPS + 1 - samples.len();
        std::array::from_fn(|index| {
            let sample = samples.get(index.saturating_sub(missing_count));
            sample.copied().unwrap_or(present)
        })
    }

    /// The exchange's whole count of unroutable messages, if that has risen lately.
    pub(crate) fn lately_unroutable(&self, exchange: &Exchange) -> Option<u64> {
        let count = unroutable_count(exchange);
        let has_risen_lately = match self.unroutable.get(&exchange_key(exchange)) {
            Some(known) => {
                count > known.count || self.sample < known.last_rise_sample + u64::from(LONG_STEPS)
            }
            None => count > 0,
        };
        has_risen_lately.then_some(count)
    }
}

impl QueueSamples {
    fn unused() -> Self {
        let start = Change {
            sample: 0,
            counts: Counts::default(),
        };
        Self {
            changes: smallvec![start],
            unsettled_since: None,
            last_seen_sample: 0,
        }
    }

    fn counts_at(&self, sample: u64) -> Counts {
        self.changes[self.index_in_effect_at(sample)].counts
    }

    fn forget_before(&mut self, sample: u64) {
        let stale_count = self.index_in_effect_at(sample);
        self.changes.drain(..stale_count);
        // A single change fits inline, so an idle queue holds no allocation.
        if self.changes.len() == 1 {
            self.changes.shrink_to_fit();
        }
    }

    /// The index of the last change up to that sample, or else of the first.
    fn index_in_effect_at(&self, sample: u64) -> usize {
        self.changes
            .iter()
            .rposition(|change| change.sample <= sample)
            .unwrap_or(0)
    }
}

/// An exchange has no id, and its name can be reused.
fn exchange_key(exchange: &Exchange) -> usize {
    Arc::as_ptr(&exchange.metrics).addr()
}

/// The unroutable messages that were dropped, and those that were returned.
pub(crate) fn unroutable_count(exchange: &Exchange) -> u64 {
    let counters = exchange.cluster_counters();
    counters.get(Counter::UnroutableDropped) + counters.get(Counter::UnroutableReturned)
}
