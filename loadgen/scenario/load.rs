//! One set of queues, with its publishers and consumers.

use std::ops::Range;

use serde::Serialize;

use super::{MessageProperties, Phases};

/// Rates, counts and windows are those of each channel.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Load {
    /// 0 if the run only publishes, to a predeclared exchange.
    pub queues: usize,
    /// The name of the queue, or the stem or pattern of several. Without one, names are made up.
    pub queue_name: Option<String>,
    #[serde(skip)]
    pub queue_pattern: Option<QueuePattern>,
    pub quorum: bool,
    pub queue_arguments: Vec<(String, String)>,
    pub routing: Routing,
    pub exchange: Exchange,
    /// Connections that publish.
    pub publishers: usize,
    pub publisher_channels: u16,
    /// Connections that consume.
    pub consumers: usize,
    pub consumer_channels: u16,
    pub body_bytes: usize,
    /// Takes the place of `body_bytes`.
    pub variable_size: Option<Phases>,
    pub persistent: bool,
    pub mandatory: bool,
    pub properties: MessageProperties,
    /// The header in which each message has a key of its own.
    pub key_header: Option<String>,
    /// Messages take the priorities below this number in turn. With 1 they have none.
    pub priorities: u8,
    /// Messages a second from each publisher.
    pub rate: Option<f64>,
    /// Takes the place of `rate`.
    pub variable_rate: Option<Phases>,
    /// How many unconfirmed messages a publisher may have. `None` leaves confirms off.
    pub confirm_window: Option<u64>,
    /// Publishes in a transaction. It excludes `confirm_window`.
    pub publish_tx_size: Option<u64>,
    /// How many messages may be between a queue's publishers and its consumers.
    pub in_flight: Option<u64>,
    pub prefetch: u16,
    pub channel_prefetch: u16,
    pub consumer_arguments: Vec<(String, String)>,
    /// One ack covers this many deliveries. `None` is automatic acks.
    pub ack_every: Option<u16>,
    pub settlement: Settlement,
    /// Deliveries settled in a transaction.
    pub consume_tx_size: Option<u16>,
    /// The most messages a second that a consumer takes.
    pub consumer_rate: Option<f64>,
    /// How long a consumer works on each message before it settles it.
    pub consumer_latency_us: Option<Phases>,
    pub publish_count: Option<u64>,
    pub consume_count: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "type")]
pub enum Routing {
    /// To the publisher's own queue, by its name.
    #[default]
    Direct,
    /// To every queue.
    Fanout,
    /// To every queue, since all are bound with the one key.
    SharedKey,
    /// To the publisher's own queue, by each of that queue's share of the bindings in turn.
    Topic {
        bindings: usize,
        distinct_keys: Option<u64>,
    },
    /// By rules or bindings that the run does not know. A message may reach any queue, or none.
    Unknown,
}

impl Routing {
    pub fn reaches_one_queue(self) -> bool {
        matches!(self, Self::Direct | Self::Topic { .. })
    }

    /// The type of its exchange, unless the user names one.
    pub fn exchange_type(self) -> &'static str {
        match self {
            Self::Fanout => "fanout",
            Self::Topic { .. } => "topic",
            Self::Direct | Self::SharedKey | Self::Unknown => "direct",
        }
    }
}

/// What the user has said about the exchange. The rest follows from the `Routing`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Exchange {
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub routing_key: Option<String>,
    /// How many random routing keys there are, if they are used.
    pub random_keys: Option<u64>,
    /// Whether one that exists is used as it is, whatever its type.
    pub predeclared: bool,
    pub skip_binding: bool,
}

/// What a consumer answers to a delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Settlement {
    #[default]
    Ack,
    Reject,
    Requeue,
}

/// Queue names with a rising number in them.
#[derive(Clone, Debug)]
pub struct QueuePattern {
    pub prefix: String,
    pub suffix: String,
    /// Shorter numbers are padded with zeros.
    pub digits: usize,
    pub first: usize,
}

impl Load {
    /// One publisher and one consumer with automatic acks.
    pub(super) fn of(body_bytes: usize) -> Self {
        Self {
            queues: 1,
            publishers: 1,
            publisher_channels: 1,
            consumers: 1,
            consumer_channels: 1,
            body_bytes,
            priorities: 1,
            in_flight: Some(3000),
            ..Self::default()
        }
    }

    pub(super) fn on_queues(self, queues: usize) -> Self {
        Self {
            queues,
            publishers: queues,
            consumers: queues,
            ..self
        }
    }

    pub(super) fn confirmed(self, window: u64) -> Self {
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

    pub fn is_paced(&self) -> bool {
        self.rate.is_some() || self.variable_rate.is_some()
    }

    /// Whether anything follows phases, which a warm-up would cut into.
    pub fn varies(&self) -> bool {
        [
            &self.variable_rate,
            &self.variable_size,
            &self.consumer_latency_us,
        ]
        .into_iter()
        .flatten()
        .any(|phases| phases.all().len() > 1)
    }

    /// Whether deliveries wait in a consumer for their turn.
    pub fn has_slow_consumers(&self) -> bool {
        self.consumer_rate.is_some()
            || self.consumer_latency_us.is_some()
            || self.consume_tx_size.is_some()
    }

    pub fn publishing_channels(&self) -> usize {
        self.publishers * usize::from(self.publisher_channels)
    }

    pub fn consuming_channels(&self) -> usize {
        self.consumers * usize::from(self.consumer_channels)
    }

    /// How many messages may await a confirm or a commit, if the broker answers publishes at all.
    #[inline]
    pub fn answer_window(&self) -> Option<u64> {
        self.confirm_window.or(self.publish_tx_size)
    }

    /// Whether a message that the broker has answered must reach a consumer through any outage.
    pub fn survives_outages(&self) -> bool {
        let is_stored = self.persistent || self.quorum;
        let is_acked = self.consumers == 0 || self.ack_every.is_some();
        self.answer_window().is_some() && is_stored && is_acked
    }

    /// The longest that the load itself may leave messages under way with nothing moving, in
    /// seconds.
    pub fn longest_pause(&self) -> f64 {
        let latencies = self.consumer_latency_us.iter().flat_map(Phases::all);
        let working = latencies.map(|phase| phase.value / 1e6).fold(0.0, f64::max);
        let mut pause = working + self.consumer_rate.map_or(0.0, f64::recip);
        if self.publish_tx_size.is_some() {
            pause += self.rate.map_or(0.0, f64::recip);
            if let Some(rates) = &self.variable_rate {
                pause += rates.cycle_seconds() / rates.integral().min(1.0);
            }
        }
        pause
    }

    /// The size of a body that is due `time` nanoseconds into the run.
    #[inline]
    pub fn body_bytes_at(&self, time: u64) -> usize {
        match &self.variable_size {
            None => self.body_bytes,
            Some(sizes) => sizes.at(time).value as usize,
        }
    }

    pub fn name_of_queue(&self, index: usize, made_up_stem: &str) -> String {
        match (&self.queue_pattern, &self.queue_name) {
            (Some(pattern), _) => {
                let number = pattern.first + index;
                let digits = pattern.digits;
                format!("{}{number:0digits$}{}", pattern.prefix, pattern.suffix)
            }
            (None, Some(name)) if self.queues == 1 => name.clone(),
            (None, stem) => format!("{}-{}", stem.as_deref().unwrap_or(made_up_stem), index + 1),
        }
    }

    /// The queues that the messages of a publishing connection may reach.
    pub fn queues_of(&self, publisher: usize) -> Range<usize> {
        if self.routing.reaches_one_queue() {
            publisher % self.queues..publisher % self.queues + 1
        } else {
            0..self.queues
        }
    }

    /// Consuming connections are dealt to the queues in turn.
    pub fn consumers_of(&self, queue: usize) -> impl ExactSizeIterator<Item = usize> + use<> {
        (queue..self.consumers).step_by(self.queues)
    }
}
