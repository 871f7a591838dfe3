//! What a run does: its loads, and the scenarios that have names.

use std::ops::Range;

use serde::Serialize;

/// One set of queues, with its publishers and consumers. Each of those has a connection of its own.
#[derive(Clone, Debug, Serialize)]
pub struct Load {
    pub queues: usize,
    /// The name of the queue, or the stem of several. Without one, names are made up.
    pub queue_name: Option<String>,
    pub quorum: bool,
    pub queue_arguments: Vec<(String, String)>,
    pub routing: Routing,
    pub publishers: usize,
    pub consumers: usize,
    pub body_bytes: usize,
    pub persistent: bool,
    pub mandatory: bool,
    /// Messages take the priorities below this number in turn. With 1 they have none.
    pub priorities: u8,
    /// Messages a second from each publisher.
    pub rate: Option<f64>,
    /// How many unconfirmed messages a publisher may have. `None` leaves confirms off.
    pub confirm_window: Option<u64>,
    /// How many messages may be between a queue's publishers and its consumers.
    pub in_flight: Option<u64>,
    pub prefetch: u16,
    /// One ack covers this many deliveries. `None` is automatic acks.
    pub ack_every: Option<u16>,
    pub publish_count: Option<u64>,
    pub consume_count: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "type")]
pub enum Routing {
    /// Through the default exchange, to the publisher's own queue.
    Direct,
    /// To every queue.
    Fanout,
    /// To the publisher's own queue, by each of that queue's share of the bindings in turn.
    Topic {
        bindings: usize,
        distinct_keys: Option<u64>,
    },
}

impl Load {
    pub fn is_paced(&self) -> bool {
        self.rate.is_some()
    }

    /// The queues that a publisher's messages reach.
    pub fn queues_of(&self, publisher: usize) -> Range<usize> {
        match self.routing {
            Routing::Fanout => 0..self.queues,
            Routing::Direct | Routing::Topic { .. } => {
                publisher % self.queues..publisher % self.queues + 1
            }
        }
    }

    /// Consumers are dealt to the queues in turn.
    pub fn consumers_of(&self, queue: usize) -> impl ExactSizeIterator<Item = usize> + use<> {
        (queue..self.consumers).step_by(self.queues)
    }

    /// One publisher and one consumer with automatic acks.
    const fn of(body_bytes: usize) -> Self {
        Self {
            queues: 1,
            queue_name: None,
            quorum: false,
            queue_arguments: Vec::new(),
            routing: Routing::Direct,
            publishers: 1,
            consumers: 1,
            body_bytes,
            persistent: false,
            mandatory: false,
            priorities: 1,
            rate: None,
            confirm_window: None,
            in_flight: Some(3000),
            prefetch: 0,
            ack_every: None,
            publish_count: None,
            consume_count: None,
        }
    }

    fn on_queues(self, queues: usize) -> Self {
        Self {
            queues,
            publishers: queues,
            consumers: queues,
            ..self
        }
    }

    fn confirmed(self, window: u64) -> Self {
        Self {
            persistent: true,
            confirm_window: Some(window),
            ..self
        }
    }

    pub fn with_acks(self) -> Self {
        Self {
            prefetch: 1000,
            ack_every: Some(100),
            ..self
        }
    }
}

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

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        std::iter::once(&self.load).chain(&self.background)
    }
}
