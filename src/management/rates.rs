//! Turns counters, which only rise, into rates for the API.
//!
//! A rate runs from an earlier sample until the moment it is asked for, so it is as current as the
//! counts beside it. An object that has never counted anything must take no room in a sample.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;

use super::documents::projection::{Fields, rated};
use crate::base::{Counter, LocalCounters, QueueId, SharedCounters};
use crate::catalog::{Exchange, QueueDef, Vhost};
use crate::config::Config;
use crate::shard::NodeState;

/// The time between samples. A rate covers between one and two of these, so never more than the
/// configured interval.
pub(crate) fn sample_period(config: &Config) -> Duration {
    config.api.sample_interval / 2
}

/// The counters and depths of a queue, an exchange or a vhost at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub(crate) counters: LocalCounters,
    pub(crate) ready: u64,
    pub(crate) unacked: u64,
    /// Waiting for a retry.
    pub(crate) delayed: u64,
}

impl Reading {
    pub(crate) fn of_queue(queue: &QueueDef) -> Self {
        let metrics = &queue.metrics;
        Self {
            counters: metrics.counters.read(),
            ready: metrics.ready.get(),
            unacked: metrics.unacked.get(),
            delayed: metrics.delayed.get(),
        }
    }

    /// A vhost has counters of its own, but its depths are the sums of its queues'.
    pub(crate) fn of_vhost(vhost: &Vhost) -> Self {
        let mut reading = Self::of_counters(&vhost.metrics);
        for queue in vhost.queues() {
            reading.ready += queue.metrics.ready.get();
            reading.unacked += queue.metrics.unacked.get();
            reading.delayed += queue.metrics.delayed.get();
        }
        reading
    }

    fn of_counters(metrics: &SharedCounters) -> Self {
        Self {
            counters: metrics.read(),
            ..Self::default()
        }
    }

    pub(crate) fn messages(&self) -> u64 {
        self.ready + self.unacked + self.delayed
    }

    pub(crate) fn sum(&self, counters: &[Counter]) -> u64 {
        counters
            .iter()
            .map(|&counter| self.counters.get(counter))
            .sum()
    }

    fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    fn absorb(&mut self, other: &Self) {
        self.counters.absorb(&other.counters);
        self.ready += other.ready;
        self.unacked += other.unacked;
        self.delayed += other.delayed;
    }
}

/// Two readings of one object, `elapsed` apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trend {
    pub(crate) now: Reading,
    pub(crate) before: Reading,
    pub(crate) elapsed: Duration,
}

impl Trend {
    /// The change per second in what `measure` reads, to one decimal place.
    pub(crate) fn rate(&self, measure: impl Fn(&Reading) -> u64) -> f64 {
        per_second(measure(&self.before), measure(&self.now), self.elapsed)
    }

    pub(crate) fn describe_depths(&self, fields: &mut Fields) {
        fields.put_rated(rated!("messages"), self.now.messages(), || {
            self.rate(Reading::messages)
        });
        fields.put_rated(rated!("messages_ready"), self.now.ready, || {
            self.rate(|reading| reading.ready)
        });
        fields.put_rated(rated!("messages_unacknowledged"), self.now.unacked, || {
            self.rate(|reading| reading.unacked)
        });
    }

    /// Writes `message_stats`, with the fields of each group, unless the request disables
    /// statistics.
    pub(crate) fn describe_stats(&self, groups: &[&[Stat]], fields: &mut Fields) {
        if !fields.with_stats {
            return;
        }
        fields.nest("message_stats", |fields| {
            for &(names, counters) in groups.iter().copied().flatten() {
                let rate = || self.rate(|reading| reading.sum(counters));
                fields.put_rated(names, self.now.sum(counters), rate);
            }
        });
    }
}

pub(crate) fn per_second(before: u64, now: u64, elapsed: Duration) -> f64 {
    // Just after a start, dividing by the few milliseconds that have passed would give an absurd
    // rate.
    const MIN_SECONDS: f64 = 0.05;
    let rate = (now as f64 - before as f64) / elapsed.as_secs_f64().max(MIN_SECONDS);
    (rate * 10.0).round() / 10.0
}

/// A field of `message_stats`: the names of its count and of its rate, and the counters that add up
/// to it.
pub(crate) type Stat = ([&'static str; 2], &'static [Counter]);

pub(crate) const QUEUE_STATS: &[Stat] = &[
    (rated!("publish"), &[Counter::Published]),
    (rated!("deliver"), &[Counter::Delivered]),
    (rated!("deliver_no_ack"), &[Counter::DeliveredNoAck]),
    (rated!("get"), &[Counter::Got]),
    (rated!("get_no_ack"), &[Counter::GotNoAck]),
    (rated!("get_empty"), &[Counter::GetEmpty]),
    (
        rated!("deliver_get"),
        &[
            Counter::Delivered,
            Counter::DeliveredNoAck,
            Counter::Got,
            Counter::GotNoAck,
        ],
    ),
    (rated!("redeliver"), &[Counter::Redelivered]),
    (rated!("ack"), &[Counter::Acked]),
];

pub(crate) const PUBLISHER_STATS: &[Stat] = &[
    (rated!("confirm"), &[Counter::Confirmed]),
    (rated!("drop_unroutable"), &[Counter::UnroutableDropped]),
    (rated!("return_unroutable"), &[Counter::UnroutableReturned]),
];

pub(crate) const EXCHANGE_STATS: &[Stat] = &[
    (rated!("publish_in"), &[Counter::Published]),
    (rated!("publish_out"), &[Counter::Routed]),
    (rated!("drop_unroutable"), &[Counter::UnroutableDropped]),
    (rated!("return_unroutable"), &[Counter::UnroutableReturned]),
];

/// The last two samples. A task calls [`sample`](Self::sample) once each [`sample_period`], and
/// requests read trends at any time.
pub(crate) struct Rates(ArcSwap<Samples>);

struct Samples {
    /// Rates start here, because the newer sample may be only a moment old.
    older: Arc<Sample>,
    newer: Arc<Sample>,
}

struct Sample {
    taken_at: Instant,
    /// In the order of [`churn`].
    churn: [u64; 7],
    queues: foldhash::HashMap<QueueId, Reading>,
    /// Vhosts and exchanges have no id, so the key is the address of their counters.
    vhosts_and_exchanges: foldhash::HashMap<usize, PinnedReading>,
}

struct PinnedReading {
    /// Holding the counters keeps their address from being reused.
    _counters: Arc<SharedCounters>,
    reading: Reading,
}

impl Rates {
    pub(crate) fn new(node_state: &NodeState) -> Self {
        let first = Arc::new(Sample::of(node_state));
        Self(ArcSwap::from_pointee(Samples {
            older: first.clone(),
            newer: first,
        }))
    }

    pub(crate) fn sample(&self, node_state: &NodeState) {
        let older = self.0.load().newer.clone();
        let newer = Arc::new(Sample::of(node_state));
        self.0.store(Arc::new(Samples { older, newer }));
    }

    pub(crate) fn of_queue(&self, queue: &QueueDef) -> Trend {
        self.trend(Reading::of_queue(queue), |sample| {
            sample.queues.get(&queue.queue.id).copied()
        })
    }

    pub(crate) fn of_exchange(&self, exchange: &Exchange) -> Trend {
        self.trend(Reading::of_counters(&exchange.metrics), |sample| {
            sample.reading_of(&exchange.metrics)
        })
    }

    /// The sum of some vhosts. This reads every queue in them.
    pub(crate) fn of_vhosts<'a>(&self, vhosts: impl IntoIterator<Item = &'a Vhost>) -> Trend {
        let mut sum = self.trend(Reading::default(), |_| None);
        for vhost in vhosts {
            let trend = self.trend(Reading::of_vhost(vhost), |sample| {
                sample.reading_of(&vhost.metrics)
            });
            sum.now.absorb(&trend.now);
            sum.before.absorb(&trend.before);
        }
        sum
    }

    pub(crate) fn describe_churn(&self, node_state: &NodeState, fields: &mut Fields) {
        let older = &self.0.load().older;
        for ((names, now), before) in churn(node_state).into_iter().zip(older.churn) {
            fields.put_rated(names, now, || {
                per_second(before, now, older.taken_at.elapsed())
            });
        }
    }

    /// `find` looks the object up in a sample. An object that is not there had counted nothing.
    fn trend(&self, now: Reading, find: impl FnOnce(&Sample) -> Option<Reading>) -> Trend {
        let older = &self.0.load().older;
        Trend {
            now,
            before: find(older).unwrap_or_default(),
            elapsed: older.taken_at.elapsed(),
        }
    }
}

impl Sample {
    fn of(node_state: &NodeState) -> Self {
        let catalog = node_state.catalog.snapshot();
        let mut sample = Self {
            taken_at: Instant::now(),
            churn: churn(node_state).map(|(_, count)| count),
            queues: Default::default(),
            vhosts_and_exchanges: Default::default(),
        };
        for vhost in catalog.vhosts() {
            for queue in vhost.queues() {
                let reading = Reading::of_queue(queue);
                if !reading.is_zero() {
                    sample.queues.insert(queue.queue.id, reading);
                }
            }
            for exchange in vhost.exchanges() {
                sample.record(&exchange.metrics, Reading::of_counters(&exchange.metrics));
            }
            sample.record(&vhost.metrics, Reading::of_vhost(vhost));
        }
        sample
    }

    fn record(&mut self, counters: &Arc<SharedCounters>, reading: Reading) {
        if reading.is_zero() {
            return;
        }
        let address = Arc::as_ptr(counters).addr();
        let pinned = PinnedReading {
            _counters: counters.clone(),
            reading,
        };
        self.vhosts_and_exchanges.insert(address, pinned);
    }

    fn reading_of(&self, counters: &Arc<SharedCounters>) -> Option<Reading> {
        let address = Arc::as_ptr(counters).addr();
        Some(self.vhosts_and_exchanges.get(&address)?.reading)
    }
}

/// The fields of `churn_rates`, each with its present count.
fn churn(node_state: &NodeState) -> [([&'static str; 2], u64); 7] {
    let churn = &node_state.server.churn;
    [
        (rated!("connection_created"), churn.connections_opened.get()),
        (rated!("connection_closed"), churn.connections_closed.get()),
        (rated!("channel_created"), churn.channels_opened.get()),
        (rated!("channel_closed"), churn.channels_closed.get()),
        (rated!("queue_declared"), churn.queues_declared.get()),
        (rated!("queue_created"), node_state.queues_created.get()),
        (rated!("queue_deleted"), node_state.queues_deleted.get()),
    ]
}
