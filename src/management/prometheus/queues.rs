//! What queues hold, and what has passed through them.

use std::sync::Arc;

use super::page::{Level, Metric, Object, Page, counter, gauge};
use super::scrape::{Queue, Scrape};
use crate::base::Counter::{self, *};
use crate::base::Timestamp;
use crate::message::{DeadLetterStrategy, QueueKind};

const DEPTHS: [Level<Queue>; 3] = [
    (
        gauge(
            "rabbitmq_queue_messages_ready",
            "Messages ready for delivery",
        ),
        |queue| queue.metrics.ready.get(),
    ),
    (
        gauge(
            "rabbitmq_queue_messages_unacked",
            "Messages that await an ack",
        ),
        |queue| queue.metrics.unacked.get(),
    ),
    (
        gauge(
            "rabbitmq_queue_messages",
            "Ready, unacked and delayed messages",
        ),
        |queue| {
            let metrics = &queue.metrics;
            metrics.ready.get() + metrics.unacked.get() + metrics.delayed.get()
        },
    ),
];

const CONSUMERS: Level<Queue> = (gauge("rabbitmq_queue_consumers", "Consumers"), |queue| {
    queue.metrics.consumers.get()
});

const BYTES: [Level<Queue>; 3] = [
    (
        gauge("rabbitmq_queue_messages_ready_bytes", "Ready bodies"),
        |queue| queue.metrics.ready_bytes.get(),
    ),
    (
        gauge("rabbitmq_queue_messages_unacked_bytes", "Unacked bodies"),
        |queue| queue.metrics.unacked_bytes.get(),
    ),
    (
        gauge("rabbitmq_queue_messages_bytes", "Ready and unacked bodies"),
        |queue| queue.metrics.ready_bytes.get() + queue.metrics.unacked_bytes.get(),
    ),
];

const WAITS: [Level<Queue>; 2] = [
    (
        gauge(
            "lepus_queue_messages_delayed",
            "Messages that wait to be retried",
        ),
        |queue| queue.metrics.delayed.get(),
    ),
    (
        gauge(
            "lepus_queue_messages_dying",
            "Dead letters that no target has yet taken",
        ),
        |queue| queue.metrics.pending_dead_letters.get(),
    ),
];

const KEY_LEVELS: [Level<Queue>; 2] = [
    (
        gauge(
            "lepus_queue_messages_held_back",
            "Messages that wait for an earlier one of their key",
        ),
        |queue| queue.metrics.held_back.get(),
    ),
    (
        gauge(
            "lepus_queue_keys_remembered",
            "Deduplication keys of messages that have left",
        ),
        |queue| queue.metrics.remembered_keys.get(),
    ),
];

const DELIVERIES: [(Metric, Counter); 7] = [
    (
        counter(
            "rabbitmq_queue_messages_delivered_ack_total",
            "Deliveries that need an ack",
        ),
        Delivered,
    ),
    (
        counter(
            "rabbitmq_queue_messages_delivered_total",
            "Deliveries that need no ack",
        ),
        DeliveredNoAck,
    ),
    (
        counter("rabbitmq_queue_get_ack_total", "Gets that need an ack"),
        Got,
    ),
    (
        counter("rabbitmq_queue_get_total", "Gets that need no ack"),
        GotNoAck,
    ),
    (
        counter("rabbitmq_queue_get_empty_total", "Gets that found nothing"),
        GetEmpty,
    ),
    (
        counter("rabbitmq_queue_messages_redelivered_total", "Redeliveries"),
        Redelivered,
    ),
    (
        counter(
            "rabbitmq_queue_messages_acked_total",
            "Messages acknowledged",
        ),
        Acked,
    ),
];

/// Each metric is the sum of its counters.
const DEAD_LETTERS: [(Metric, &[Counter]); 3] = [
    (
        counter(
            "lepus_queue_messages_died_total",
            "Messages dead-lettered or dropped",
        ),
        &[DeadRejected, DeadExpired, DeadMaxlen, DeadDeliveryLimit],
    ),
    (
        counter(
            "lepus_queue_dead_letters_received_total",
            "Dead letters that came in",
        ),
        &[DeadLettersReceived],
    ),
    (
        counter(
            "lepus_queue_dead_letters_dropped_total",
            "Dead letters of this queue that were dropped",
        ),
        &[DeadLettersDropped],
    ),
];

const KEY_COUNTS: [(Metric, &[Counter]); 2] = [
    (
        counter(
            "lepus_queue_duplicates_dropped_total",
            "Messages dropped as duplicates",
        ),
        &[Duplicates],
    ),
    (
        counter(
            "lepus_queue_keys_evicted_total",
            "Deduplication keys forgotten within their window",
        ),
        &[KeysEvicted],
    ),
];

pub(crate) fn depths(scrape: &Scrape, page: &mut Page) {
    page.levels(scrape.queues(), &DEPTHS);
    info(scrape, page);
}

pub(crate) fn consumers(scrape: &Scrape, page: &mut Page) {
    page.levels(scrape.queues(), &[CONSUMERS]);
    info(scrape, page);
}

pub(crate) fn contents(scrape: &Scrape, page: &mut Page) {
    consumers(scrape, page);
    page.levels(scrape.queues(), &BYTES);
    let head = gauge(
        "rabbitmq_queue_head_message_timestamp",
        "The timestamp property of the next message to be delivered",
    );
    page.per_object(head, scrape.queues(), |queue| {
        queue.metrics.head_timestamp()
    });
}

pub(crate) fn deliveries(scrape: &Scrape, page: &mut Page) {
    counts(scrape, page, &DELIVERIES);
}

pub(crate) fn arrivals(scrape: &Scrape, page: &mut Page) {
    let metric = counter(
        "rabbitmq_queue_exchange_messages_published_total",
        "Messages that came in",
    );
    counts(scrape, page, &[(metric, Published)]);
}

pub(crate) fn arrivals_from_channels(scrape: &Scrape, page: &mut Page) {
    let metric = counter(
        "rabbitmq_queue_messages_published_total",
        "Messages that came in",
    );
    counts(scrape, page, &[(metric, Published)]);
}

pub(crate) fn waits_and_dead_letters(scrape: &Scrape, page: &mut Page) {
    oldest_message_age(scrape, page);
    page.levels(scrape.queues(), &WAITS);
    page.levels(scrape.queues(), &KEY_LEVELS);
    for (metric, parts) in DEAD_LETTERS.into_iter().chain(KEY_COUNTS) {
        page.per_object(metric, scrape.queues(), move |queue| {
            let counters = queue.metrics.counters.read();
            Some(parts.iter().map(|&part| counters.get(part)).sum::<u64>())
        });
    }
}

/// An aggregated page has the greatest age, as a sum would mean nothing.
fn oldest_message_age(scrape: &Scrape, page: &mut Page) {
    let metric = gauge(
        "lepus_queue_oldest_message_age_seconds",
        "How long the oldest ready message has waited",
    );
    let queues = scrape.queues();
    let now = scrape.node_state.now().wall;
    let age = move |oldest: Option<Timestamp>| now.since(oldest.unwrap_or(now)).as_secs_f64();
    if page.is_aggregated() {
        let oldest = queues.iter().filter_map(oldest_enqueued_at).min();
        page.single(metric, age(oldest));
    } else {
        page.per_object(metric, queues, move |queue| {
            Some(age(oldest_enqueued_at(queue)))
        });
    }
}

/// RabbitMQ labels a queue's type with the name of its Erlang module.
pub(crate) fn type_label(kind: QueueKind) -> (&'static str, &'static str) {
    let module = match kind {
        QueueKind::Classic | QueueKind::Holding => "rabbit_classic_queue",
        QueueKind::Quorum => "rabbit_quorum_queue",
        QueueKind::Reply => "rabbit_volatile_queue",
    };
    ("queue_type", module)
}

fn counts(scrape: &Scrape, page: &mut Page, counts: &[(Metric, Counter)]) {
    let total = scrape.queue_totals(
        &[QueueKind::Classic, QueueKind::Quorum],
        &DeadLetterStrategy::ALL,
    );
    page.counts(
        scrape.queues(),
        |queue| queue.metrics.counters.read(),
        &total,
        counts,
    );
}

/// A queue that has a copy on this node, labelled with its type and this node's role.
struct HeldQueue {
    queue: Queue,
    membership: &'static str,
}

impl Object for HeldQueue {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        let more = [
            type_label(self.queue.settings.kind),
            ("membership", self.membership),
        ];
        self.queue.labels().into_iter().chain(more)
    }
}

/// Unlike the other metrics, this one also covers the replicas that do not lead.
fn info(scrape: &Scrape, page: &mut Page) {
    if page.is_aggregated() {
        return;
    }
    let nodes = &scrape.nodes;
    let queues: Arc<[HeldQueue]> = scrape
        .all_queues()
        .filter(|queue| nodes.is_held_here(queue))
        .map(|queue| HeldQueue {
            queue: queue.clone(),
            membership: if nodes.runs_here(queue) {
                "leader"
            } else {
                "follower"
            },
        })
        .collect();
    let metric = gauge("rabbitmq_queue_info", "A queue's type");
    page.per_object(metric, &queues, |_| Some(1));
}

/// `None` if the queue has no ready message, for which the gauge holds 0.
fn oldest_enqueued_at(queue: &Queue) -> Option<Timestamp> {
    match queue.metrics.oldest_enqueued_at.get() {
        0 => None,
        millis => Some(Timestamp(millis)),
    }
}
