//! Rates, from counters that only rise. A rate runs from an earlier sample until the moment it is asked for, so it is
//! as current as the counts beside it. Things that have never counted anything take no room in a sample.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;

use super::projection::{Fields, rated};
use crate::base::{Counter, LocalCounters, QueueId, SharedCounters};
use crate::catalog::{Exchange, QueueDef, Vhost};
use crate::config::Config;
use crate::shard::NodeState;

/// The time between samples. A rate covers between one and two of these, so never more than the configured interval.
pub(crate) fn sample_period(config: &Config) -> Duration {
    config.api.sample_interval / 2
}

/// The counters and depths of something at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub(crate) tally: LocalCounters,
    pub(crate) ready: u64,
    pub(crate) unacked: u64,
    /// Waiting for a retry.
    pub(crate) delayed: u64,
}

impl Reading {
    pub(crate) fn of_queue(queue: &QueueDef) -> Self {
        let metrics = &queue.metrics;
        Self {
            tally: metrics.counters.read(),
            ready: metrics.ready.get(),
            unacked: metrics.unacked.get(),
            delayed: metrics.delayed.get(),
        }
    }

    pub(crate) fn of_vhost(vhost: &Vhost) -> Self {
        vhost
            .queues()
            .fold(Self::of_meters(&vhost.metrics), |mut sum, queue| {
                sum.ready += queue.metrics.ready.get();
                sum.unacked += queue.metrics.unacked.get();
                sum.delayed += queue.metrics.delayed.get();
                sum
            })
    }

    fn of_meters(metrics: &SharedCounters) -> Self {
        Self {
            tally: metrics.read(),
            ..Self::default()
        }
    }

    pub(crate) fn messages(&self) -> u64 {
        self.ready + self.unacked + self.delayed
    }

    pub(crate) fn sum(&self, counters: &[Counter]) -> u64 {
        counters
            .iter()
            .map(|&counter| self.tally.get(counter))
            .sum()
    }

    fn absorb(&mut self, other: &Self) {
        self.tally.absorb(&other.tally);
        self.ready += other.ready;
        self.unacked += other.unacked;
        self.delayed += other.delayed;
    }
}

/// Two readings of one thing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trend {
    pub(crate) now: Reading,
    pub(crate) before: Reading,
    pub(crate) elapsed: Duration,
}

impl Trend {
    /// The change a second in what `measure` reads, to one decimal place.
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

    pub(crate) fn describe_stats(&self, stats: &[&[Stat]], fields: &mut Fields) {
        if fields.with_stats {
            fields.nest("message_stats", |fields| {
                for &(names, counters) in stats.iter().copied().flatten() {
                    fields.put_rated(names, self.now.sum(counters), || {
                        self.rate(|reading| reading.sum(counters))
                    });
                }
            });
        }
    }
}

pub(crate) fn per_second(before: u64, now: u64, elapsed: Duration) -> f64 {
    // Just after a start, a moment's worth would be blown up into a rate that never was.
    let rate = (now as f64 - before as f64) / elapsed.as_secs_f64().max(0.05);
    (rate * 10.0).round() / 10.0
}

/// A field of `message_stats`, and the counters that add up to it.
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

/// The last two samples, the older first.
pub(crate) struct Rates(ArcSwap<[Arc<Sample>; 2]>);

struct Sample {
    taken_at: Instant,
    churn: [u64; 7],
    queues: foldhash::HashMap<QueueId, Reading>,
    /// Of vhosts and exchanges, by the address of their meters. Holding those keeps the address from being reused.
    others: foldhash::HashMap<usize, (Arc<SharedCounters>, Reading)>,
}

impl Rates {
    pub(crate) fn new(node_state: &NodeState) -> Self {
        let first = Arc::new(Sample::of(node_state));
        Self(ArcSwap::from_pointee([first.clone(), first]))
    }

    pub(crate) fn sample(&self, node_state: &NodeState) {
        let older = self.0.load()[1].clone();
        self.0
            .store(Arc::new([older, Arc::new(Sample::of(node_state))]));
    }

    pub(crate) fn of_queue(&self, queue: &QueueDef) -> Trend {
        self.trend(Reading::of_queue(queue), |sample| {
            sample.queues.get(&queue.queue.id).copied()
        })
    }

    pub(crate) fn of_exchange(&self, exchange: &Exchange) -> Trend {
        self.trend(Reading::of_meters(&exchange.metrics), |sample| {
            sample.other(&exchange.metrics)
        })
    }

    /// Their sum. It reads every queue in them.
    pub(crate) fn of_vhosts<'a>(&self, vhosts: impl IntoIterator<Item = &'a Vhost>) -> Trend {
        let mut sum = self.trend(Reading::default(), |_| None);
        for vhost in vhosts {
            let trend = self.trend(Reading::of_vhost(vhost), |sample| {
                sample.other(&vhost.metrics)
            });
            sum.now.absorb(&trend.now);
            sum.before.absorb(&trend.before);
        }
        sum
    }

    pub(crate) fn describe_churn(&self, node_state: &NodeState, fields: &mut Fields) {
        let older = &self.0.load()[0];
        for ((names, now), before) in churn(node_state).into_iter().zip(older.churn) {
            fields.put_rated(names, now, || {
                per_second(before, now, older.taken_at.elapsed())
            });
        }
    }

    fn trend(&self, now: Reading, find: impl FnOnce(&Sample) -> Option<Reading>) -> Trend {
        let older = &self.0.load()[0];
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
            others: Default::default(),
        };
        let is_used = |reading: &Reading| *reading != Reading::default();
        for vhost in catalog.vhosts() {
            let queues = vhost
                .queues()
                .map(|queue| (queue.queue.id, Reading::of_queue(queue)));
            sample
                .queues
                .extend(queues.filter(|(_, reading)| is_used(reading)));
            let exchanges = vhost
                .exchanges()
                .map(|exchange| (&exchange.metrics, Reading::of_meters(&exchange.metrics)));
            let used = exchanges
                .chain([(&vhost.metrics, Reading::of_vhost(vhost))])
                .filter(|(_, reading)| is_used(reading));
            sample.others.extend(used.map(|(metrics, reading)| {
                (Arc::as_ptr(metrics).addr(), (metrics.clone(), reading))
            }));
        }
        sample
    }

    fn other(&self, metrics: &Arc<SharedCounters>) -> Option<Reading> {
        self.others
            .get(&Arc::as_ptr(metrics).addr())
            .map(|&(_, reading)| reading)
    }
}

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
