//! What a run does: its loads, and the scenarios that have names.

mod load;
mod phases;
mod properties;

pub use load::{Exchange, Load, QueuePattern, Routing, Settlement};
pub use phases::{Phase, Phases};
pub use properties::{MessageProperties, table_of};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub summary: &'static str,
    /// The load that is reported first, and that flags change.
    pub load: Load,
    /// A load that runs beside it, to disturb it.
    pub background: Option<Load>,
}

/// `compare` runs this many of the scenarios unless it is told which.
pub const STANDARD_COUNT: usize = 14;

impl Scenario {
    pub fn all() -> Vec<Self> {
        let new = |name, summary, load| Self {
            name,
            summary,
            load,
            background: None,
        };
        let small = || Load::of(256);
        let kib = || Load::of(1024);
        let tiny = || Load {
            in_flight: Some(20_000),
            ..Load::of(24)
        };
        let durable = |window| kib().confirmed(window).with_acks();
        let ingest = |window| Load {
            consumers: 0,
            ..kib().confirmed(window)
        };
        let topic = |distinct_keys| Load {
            routing: Routing::Topic {
                bindings: 200,
                distinct_keys,
            },
            ..small().on_queues(4)
        };
        let connections = |count: usize| Load {
            in_flight: Some(100),
            ..small().on_queues(count / 2)
        };
        let acked = Load {
            prefetch: 1000,
            ack_every: Some(1),
            ..kib()
        };
        let fanout = Load {
            routing: Routing::Fanout,
            publishers: 1,
            ..small().on_queues(8)
        };
        let paced = |rate| Load {
            rate: Some(rate),
            ..kib()
        };
        let chatty = Load {
            in_flight: Some(1),
            ..small().on_queues(64)
        };
        let jobs = Load {
            prefetch: 1,
            ack_every: Some(1),
            ..Load::of(512).confirmed(1).on_queues(64)
        };
        let keyed = |arguments: &[(&str, &str)]| Load {
            key_header: Some("key".into()),
            queue_arguments: Vec::from_iter(
                arguments
                    .iter()
                    .map(|&(key, text)| (key.into(), text.into())),
            ),
            ..durable(1000)
        };
        vec![
            new(
                "chatty",
                "256 B, 64 queues, one message in flight on each",
                chatty,
            ),
            new(
                "jobs",
                "512 B persistent, 64 queues, waiting for each confirm, prefetch 1",
                jobs,
            ),
            new("tiny", "24 B", tiny()),
            new("acked", "1 KiB, prefetch 1,000, each acked singly", acked),
            new(
                "durable",
                "1 KiB persistent, 1,000 unconfirmed, acks",
                durable(1000),
            ),
            new(
                "durable-16q",
                "1 KiB persistent, 16 queues, 100 unconfirmed each, acks",
                durable(100).on_queues(16),
            ),
            new(
                "ingest",
                "1 KiB persistent, 1,000 unconfirmed, no consumer",
                ingest(1000),
            ),
            new(
                "one-by-one",
                "1 KiB persistent, waiting for each confirm, no consumer",
                ingest(1),
            ),
            new(
                "fanout",
                "256 B, one publisher to 8 queues; counts deliveries",
                fanout,
            ),
            new(
                "topic",
                "256 B, 4 queues, 200 wildcard bindings, no key twice",
                topic(None),
            ),
            new(
                "priority",
                "256 B, 10 levels, acks",
                Load {
                    priorities: 10,
                    ..small().with_acks()
                },
            ),
            new(
                "large",
                "64 KiB",
                Load {
                    in_flight: Some(200),
                    ..Load::of(64 * 1024)
                },
            ),
            new(
                "quorum",
                "as durable, on a quorum queue",
                Load {
                    quorum: true,
                    ..durable(1000)
                },
            ),
            new("latency", "1 KiB at 5,000/s", paced(5000.0)),
            Self {
                background: Some(tiny()),
                ..new("neighbour", "1 KiB at 500/s, beside tiny", paced(500.0))
            },
            new(
                "topic-one-key",
                "as topic, but each publisher repeats one key",
                topic(Some(1)),
            ),
            new(
                "deduplicated",
                "as durable, each with a key of its own, of which the queue remembers a million",
                keyed(&[
                    ("x-message-deduplication", "true"),
                    ("x-deduplication-header", "key"),
                    ("x-cache-ttl", "3600000"),
                    ("x-cache-size", "1000000"),
                ]),
            ),
            new(
                "ordered",
                "as durable, each with a key of its own, in a queue that keeps order per key",
                keyed(&[("x-order-by-header", "key")]),
            ),
            new(
                "connections-10",
                "256 B, 5 queues, 10 connections",
                connections(10),
            ),
            new(
                "connections-1000",
                "256 B, 500 queues, 1,000 connections",
                connections(1000),
            ),
        ]
    }

    /// What flags start from when no scenario is named. As in PerfTest, each message is acked.
    pub fn custom() -> Self {
        let load = Load {
            ack_every: Some(1),
            ..Load::of(1024)
        };
        Self {
            name: "custom",
            summary: "set by flags",
            load,
            background: None,
        }
    }

    /// What `scale` runs by default: at least two queues for each shard.
    pub fn for_shards(shards: usize) -> Self {
        let load = Load {
            in_flight: Some(1000),
            ..Load::of(256).on_queues((2 * shards).max(16))
        };
        Self {
            name: "many-queues",
            summary: "256 B, 1,000 in flight on each queue",
            load,
            background: None,
        }
    }

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        std::iter::once(&self.load).chain(&self.background)
    }
}
