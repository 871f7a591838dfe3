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
        "When the oldest ready message came, in Unix seconds",
    );
    page.each(head, scrape.queues(), |queue| {
        Some(oldest_enqueued_at(queue)?.0 / 1000)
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
    counts(
        scrape,
        page,
        &[(
            counter(
                "rabbitmq_queue_messages_published_total",
                "Messages that came in",
            ),
            Published,
        )],
    );
}

pub(crate) fn waits_and_deaths(scrape: &Scrape, page: &mut Page) {
    let (queues, now) = (scrape.queues(), scrape.node_state.now().wall);
    let age = gauge(
        "lepus_queue_oldest_message_age_seconds",
        "How long the oldest ready message has waited",
    );
    let seconds_since =
        move |oldest: Option<Timestamp>| now.since(oldest.unwrap_or(now)).as_secs_f64();
    if page.is_aggregated() {
        page.single(
            age,
            seconds_since(queues.iter().filter_map(oldest_enqueued_at).min()),
        );
    }
    page.each(age, queues, move |queue| {
        Some(seconds_since(oldest_enqueued_at(queue)))
    });
    page.levels(queues, &WAITS);
    page.each(
        counter(
            "lepus_queue_messages_died_total",
            "Messages dead-lettered or dropped",
        ),
        queues,
        |queue| {
            let tally = queue.metrics.counters.read();
            Some(
                [DeadRejected, DeadExpired, DeadMaxlen, DeadDeliveryLimit]
                    .map(|why| tally.get(why))
                    .iter()
                    .sum::<u64>(),
            )
        },
    );
    page.each(
        counter(
            "lepus_queue_dead_letters_received_total",
            "Dead letters that came in",
        ),
        queues,
        |queue| Some(queue.metrics.counters.read().get(DeadLettersReceived)),
    );
    page.each(
        counter(
            "lepus_queue_dead_letters_dropped_total",
            "Dead letters of this queue that were dropped",
        ),
        queues,
        |queue| {
            Some(
                queue
                    .metrics
                    .counters
                    .read()
                    .get(Counter::DeadLettersDropped),
            )
        },
    );
}

pub(crate) fn type_label(kind: QueueKind) -> (&'static str, &'static str) {
    let module = match kind {
        QueueKind::Classic | QueueKind::Delay => "rabbit_classic_queue",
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

fn info(scrape: &Scrape, page: &mut Page) {
    struct Typed(Queue, &'static str);

    impl Object for Typed {
        fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
            self.0
                .labels()
                .into_iter()
                .chain([type_label(self.0.settings.kind), ("membership", self.1)])
        }
    }

    if !page.is_aggregated() {
        let typed = |queue: &Queue| {
            Typed(
                queue.clone(),
                if scrape.nodes.runs_here(queue) {
                    "leader"
                } else {
                    "follower"
                },
            )
        };
        let queues: Arc<[_]> = scrape
            .all_queues()
            .filter(|queue| scrape.nodes.is_held_here(queue))
            .map(typed)
            .collect();
        page.each(
            gauge("rabbitmq_queue_info", "A queue's type"),
            &queues,
            |_| Some(1),
        );
    }
}

fn oldest_enqueued_at(queue: &Queue) -> Option<Timestamp> {
    Some(queue.metrics.oldest_enqueued_at.get())
        .filter(|&millis| millis > 0)
        .map(Timestamp)
}
