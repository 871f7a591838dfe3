//! Turns counters, which only rise, into rates for the API.
//!
//! A rate runs from an earlier sample until the moment it is asked for, so it is as current as the
//! counts beside it. An object that has never counted anything must take no room in a sample.

mod history;
mod sampling;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use smallvec::SmallVec;

use self::history::History;
pub(crate) use self::sampling::SampleRanges;
use super::documents::projection::{Fields, rated};
use crate::base::{Counter, LocalCounters, QueueId, SharedCounters, Timestamp};
use crate::catalog::{Exchange, QueueDef, Vhost};
use crate::config::Config;
use crate::shard::NodeState;
use crate::storage::LogMetrics;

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
        let mut reading = Self::of_counters(vhost.cluster_counters());
        for queue in vhost.queues() {
            reading.ready += queue.metrics.ready.get();
            reading.unacked += queue.metrics.unacked.get();
            reading.delayed += queue.metrics.delayed.get();
        }
        reading
    }

    fn of_counters(counters: LocalCounters) -> Self {
        Self {
            counters,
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

/// Tells one object's readings from all others. A vhost or an exchange has no id, so the address of
/// its counters stands for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Queue(QueueId),
    Exchange(usize),
    Vhost(usize),
}

impl Key {
    fn of_exchange(exchange: &Exchange) -> Self {
        Self::Exchange(Arc::as_ptr(&exchange.metrics).addr())
    }

    fn of_vhost(vhost: &Vhost) -> Self {
        Self::Vhost(Arc::as_ptr(&vhost.metrics).addr())
    }
}

/// Two readings of one object, `elapsed` apart.
pub(crate) struct Trend {
    pub(crate) now: Reading,
    pub(crate) before: Reading,
    pub(crate) elapsed: Duration,
    /// `None` for an object whose earlier readings are not kept.
    pub(crate) past: Option<Past>,
}

/// Where to find the earlier readings of an object, or of several that are summed.
pub(crate) struct Past {
    history: Arc<Mutex<History>>,
    /// Each object with its reading in the newest sample.
    sampled: SmallVec<[(Key, Reading); 1]>,
}

impl Trend {
    /// The change per second in what `measure` reads, to one decimal place.
    pub(crate) fn rate(&self, measure: impl Fn(&Reading) -> u64) -> f64 {
        per_second(measure(&self.before), measure(&self.now), self.elapsed)
    }

    pub(crate) fn describe_depths(&self, fields: &mut Fields) {
        self.put(rated!("messages"), Reading::messages, fields);
        self.put(rated!("messages_ready"), |it| it.ready, fields);
        self.put(rated!("messages_unacknowledged"), |it| it.unacked, fields);
    }

    pub(crate) fn describe(&self, stats: &[Stat], fields: &mut Fields) {
        for &(names, counters) in stats {
            self.put(names, |reading| reading.sum(counters), fields);
        }
    }

    /// Writes `message_stats`, with the fields of each group, unless the request disables
    /// statistics.
    pub(crate) fn describe_stats(&self, groups: &[&[Stat]], fields: &mut Fields) {
        if !fields.with_stats {
            return;
        }
        fields.nest("message_stats", |fields| {
            for stats in groups {
                self.describe(stats, fields);
            }
        });
    }

    fn put(&self, names: [&str; 2], measure: impl Fn(&Reading) -> u64, fields: &mut Fields) {
        let value_at = |at| {
            let past = self.past.as_ref()?;
            let history = past.history.lock().expect("a panic ends the process");
            let objects = past.sampled.iter();
            objects
                .map(|&(key, latest)| Some(measure(&history.reading_at(key, latest, at)?)))
                .sum()
        };
        fields.put_sampled(names, measure(&self.now), || self.rate(&measure), value_at);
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

pub(crate) const TRAFFIC_STATS: &[Stat] = &[
    (rated!("recv_oct"), &[Counter::ReceivedBytes]),
    (rated!("send_oct"), &[Counter::SentBytes]),
];

/// The last two samples, and the history before them. A task calls [`sample`](Self::sample) once
/// each [`sample_period`], and requests read trends at any time.
pub(crate) struct Rates {
    samples: ArcSwap<Samples>,
    history: Arc<Mutex<History>>,
}

struct Samples {
    /// Rates start here, because the newer sample may be only a moment old.
    older: Arc<Sample>,
    newer: Arc<Sample>,
}

struct Sample {
    taken_at: Instant,
    /// In the order of [`churn`].
    churn: [u64; 7],
    /// In the order of [`usage`].
    usage: [u64; 5],
    readings: foldhash::HashMap<Key, Reading>,
    /// Holding the counters keeps the addresses in the keys from being reused.
    pinned: Vec<Arc<SharedCounters>>,
}

impl Rates {
    pub(crate) fn new(node_state: &NodeState) -> Self {
        let first = Arc::new(Sample::of(node_state));
        Self {
            samples: ArcSwap::from_pointee(Samples {
                older: first.clone(),
                newer: first,
            }),
            history: Arc::new(Mutex::new(History::new(node_state.now().wall))),
        }
    }

    pub(crate) fn sample(&self, node_state: &NodeState) {
        let older = self.samples.load().newer.clone();
        let newer = Arc::new(Sample::of(node_state));
        self.extend_history(&older, &newer, node_state.now().wall);
        self.samples.store(Arc::new(Samples { older, newer }));
    }

    fn extend_history(&self, older: &Sample, newer: &Sample, now: Timestamp) {
        let mut history = self.history.lock().expect("a panic ends the process");
        // An object that is in no sample has been deleted, or has never counted anything.
        history.retain(|key| newer.readings.contains_key(key), now);
        for (&key, &reading) in &newer.readings {
            let before = older.reading_of(key);
            if reading != before {
                history.record(key, before, reading, now);
            }
        }
    }

    pub(crate) fn of_queue(&self, queue: &QueueDef) -> Trend {
        self.trend([(Key::Queue(queue.queue.id), Reading::of_queue(queue))])
    }

    pub(crate) fn of_exchange(&self, exchange: &Exchange) -> Trend {
        let reading = Reading::of_counters(exchange.cluster_counters());
        self.trend([(Key::of_exchange(exchange), reading)])
    }

    /// The sum of some vhosts. This reads every queue in them.
    pub(crate) fn of_vhosts<'a>(&self, vhosts: impl IntoIterator<Item = &'a Vhost>) -> Trend {
        let vhosts = vhosts.into_iter();
        self.trend(vhosts.map(|vhost| (Key::of_vhost(vhost), Reading::of_vhost(vhost))))
    }

    pub(crate) fn describe_churn(&self, node_state: &NodeState, fields: &mut Fields) {
        let older = &self.samples.load().older;
        older.describe_since(&older.churn, &churn(node_state), fields);
    }

    pub(crate) fn describe_usage(&self, node_state: &NodeState, fields: &mut Fields) {
        let older = &self.samples.load().older;
        older.describe_since(&older.usage, &usage(node_state), fields);
    }

    /// The sum of the objects, each of which is given with its present reading.
    fn trend(&self, objects: impl IntoIterator<Item = (Key, Reading)>) -> Trend {
        let Samples { older, newer } = &**self.samples.load();
        let mut now = Reading::default();
        let mut before = Reading::default();
        let mut sampled = SmallVec::new();
        for (key, reading) in objects {
            now.absorb(&reading);
            before.absorb(&older.reading_of(key));
            sampled.push((key, newer.reading_of(key)));
        }
        let history = self.history.clone();
        Trend {
            now,
            before,
            elapsed: older.taken_at.elapsed(),
            past: Some(Past { history, sampled }),
        }
    }
}

impl Sample {
    fn of(node_state: &NodeState) -> Self {
        let catalog = node_state.catalog.snapshot();
        let mut sample = Self {
            taken_at: Instant::now(),
            churn: churn(node_state).map(|(_, count)| count),
            usage: usage(node_state).map(|(_, count)| count),
            readings: Default::default(),
            pinned: Vec::new(),
        };
        for vhost in catalog.vhosts() {
            for queue in vhost.queues() {
                let reading = Reading::of_queue(queue);
                if !reading.is_zero() {
                    sample.readings.insert(Key::Queue(queue.queue.id), reading);
                }
            }
            for exchange in vhost.exchanges() {
                let reading = Reading::of_counters(exchange.cluster_counters());
                sample.record(Key::of_exchange(exchange), &exchange.metrics, reading);
            }
            sample.record(
                Key::of_vhost(vhost),
                &vhost.metrics,
                Reading::of_vhost(vhost),
            );
        }
        sample
    }

    fn record(&mut self, key: Key, counters: &Arc<SharedCounters>, reading: Reading) {
        if !reading.is_zero() {
            self.pinned.push(counters.clone());
            self.readings.insert(key, reading);
        }
    }

    /// An object that is not in the sample had counted nothing.
    fn reading_of(&self, key: Key) -> Reading {
        self.readings.get(&key).copied().unwrap_or_default()
    }

    /// `counts` are those that were `before` in this sample.
    fn describe_since(&self, before: &[u64], counts: &[NamedCount], fields: &mut Fields) {
        for (&(names, now), &before) in counts.iter().zip(before) {
            fields.put_rated(names, now, || {
                per_second(before, now, self.taken_at.elapsed())
            });
        }
    }
}

/// The names of a count and of its rate, and its present value.
type NamedCount = ([&'static str; 2], u64);

/// What this node uses of its machine.
fn usage(node_state: &NodeState) -> [NamedCount; 5] {
    let resources = &node_state.resources;
    let of_logs =
        |read: fn(&LogMetrics) -> u64| node_state.log_metrics.iter().map(|log| read(log)).sum();
    [
        (rated!("mem_used"), resources.memory_used_bytes.get()),
        (rated!("disk_free"), resources.disk_free_bytes.get()),
        (rated!("io_read_bytes"), of_logs(|log| log.read_bytes.get())),
        (
            rated!("io_write_bytes"),
            of_logs(|log| log.written_bytes.get()),
        ),
        (rated!("io_sync_count"), of_logs(|log| log.syncs.get())),
    ]
}

/// The fields of `churn_rates`, each with its present count.
fn churn(node_state: &NodeState) -> [NamedCount; 7] {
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
