//! RabbitMQ's global counters: all that has happened to messages since the start, whatever has been
//! deleted since.

use super::page::{Page, counter, gauge, histogram};
use super::queues::type_label;
use super::scrape::Scrape;
use crate::base::Counter::{self, *};
use crate::message::{DeadLetterStrategy, DropReason, QueueKind, ShardCounters};

pub(crate) const PROTOCOL: (&str, &str) = ("protocol", "amqp091");

const KINDS: [QueueKind; 3] = [QueueKind::Classic, QueueKind::Quorum, QueueKind::Reply];

// Each row of these tables is a metric's name, its help text, and what it counts.

const PUBLISHES: [(&str, &str, Counter); 6] = [
    (
        "rabbitmq_global_messages_received_total",
        "Messages published",
        Published,
    ),
    (
        "rabbitmq_global_messages_received_confirm_total",
        "Messages published in confirm mode",
        PublishedForConfirm,
    ),
    (
        "rabbitmq_global_messages_confirmed_total",
        "Messages confirmed",
        Confirmed,
    ),
    (
        "rabbitmq_global_messages_routed_total",
        "Copies sent to queues",
        Routed,
    ),
    (
        "rabbitmq_global_messages_unroutable_dropped_total",
        "Unroutable messages dropped",
        UnroutableDropped,
    ),
    (
        "rabbitmq_global_messages_unroutable_returned_total",
        "Unroutable messages returned",
        UnroutableReturned,
    ),
];

const DELIVERIES: [(&str, &str, &[Counter]); 8] = [
    (
        "rabbitmq_global_messages_delivered_total",
        "Deliveries and gets",
        &[Delivered, DeliveredNoAck, Got, GotNoAck],
    ),
    (
        "rabbitmq_global_messages_delivered_consume_manual_ack_total",
        "Deliveries that need an ack",
        &[Delivered],
    ),
    (
        "rabbitmq_global_messages_delivered_consume_auto_ack_total",
        "Deliveries that need no ack",
        &[DeliveredNoAck],
    ),
    (
        "rabbitmq_global_messages_delivered_get_manual_ack_total",
        "Gets that need an ack",
        &[Got],
    ),
    (
        "rabbitmq_global_messages_delivered_get_auto_ack_total",
        "Gets that need no ack",
        &[GotNoAck],
    ),
    (
        "rabbitmq_global_messages_get_empty_total",
        "Gets that found nothing",
        &[GetEmpty],
    ),
    (
        "rabbitmq_global_messages_redelivered_total",
        "Redeliveries",
        &[Redelivered],
    ),
    (
        "rabbitmq_global_messages_acknowledged_total",
        "Messages acknowledged",
        &[Acked],
    ),
];

const DEAD_LETTERS: [(&str, &str, Counter); 4] = [
    (
        "rabbitmq_global_messages_dead_lettered_expired_total",
        "Messages that expired",
        DeadExpired,
    ),
    (
        "rabbitmq_global_messages_dead_lettered_maxlen_total",
        "Messages that overflowed a queue",
        DeadMaxlen,
    ),
    (
        "rabbitmq_global_messages_dead_lettered_rejected_total",
        "Messages rejected for good",
        DeadRejected,
    ),
    (
        "rabbitmq_global_messages_dead_lettered_delivery_limit_total",
        "Messages returned too often",
        DeadDeliveryLimit,
    ),
];

pub(crate) fn all(scrape: &Scrape, page: &mut Page) {
    consumers_and_publishers(scrape, page);
    publishes(scrape, page);
    deliveries(scrape, page);
    dead_letters(scrape, page);
    drops(scrape, page);
}

fn consumers_and_publishers(scrape: &Scrape, page: &mut Page) {
    let consumers: u64 = scrape
        .queues()
        .iter()
        .map(|queue| queue.metrics.consumers.get())
        .sum();
    page.single(gauge("rabbitmq_consumers", "Consumers"), consumers);
    page.metric(gauge("rabbitmq_global_consumers", "Consumers"))
        .add(&[PROTOCOL], consumers);
    if let Some(clients) = &scrape.clients {
        let count = clients
            .channels
            .iter()
            .filter(|channel| channel.report.counters.get(Published) > 0)
            .count();
        page.metric(gauge(
            "rabbitmq_global_publishers",
            "Open channels that have published",
        ))
        .add(&[PROTOCOL], count);
    }
}

fn publishes(scrape: &Scrape, page: &mut Page) {
    let totals = scrape.node_state.server.metrics.read();
    for (name, help, counted) in PUBLISHES {
        page.metric(counter(name, help))
            .add(&[PROTOCOL], totals.get(counted));
    }

    let mut counts = [0; ShardCounters::BODY_BUCKETS.len() + 1];
    let mut sum_bytes = 0;
    for shard in &scrape.node_state.shard_metrics {
        for (total, count) in counts.iter_mut().zip(shard.totals.bodies_by_size()) {
            *total += count;
        }
        sum_bytes += shard.totals.body_bytes();
    }
    let mut sizes = page.metric(histogram(
        "rabbitmq_message_size_bytes",
        "The sizes of published bodies",
    ));
    sizes.add_histogram(
        &[PROTOCOL],
        &ShardCounters::BODY_BUCKETS,
        &counts,
        sum_bytes,
    );
}

fn deliveries(scrape: &Scrape, page: &mut Page) {
    let totals_by_type = KINDS.map(|kind| {
        (
            type_label(kind),
            scrape.queue_totals(&[kind], &DeadLetterStrategy::ALL),
        )
    });
    for (name, help, parts) in DELIVERIES {
        let mut series = page.metric(counter(name, help));
        for (queue_type, totals) in &totals_by_type {
            series.add(
                &[PROTOCOL, *queue_type],
                parts.iter().map(|&part| totals.get(part)).sum::<u64>(),
            );
        }
    }
}

fn drops(scrape: &Scrape, page: &mut Page) {
    let mut series = page.metric(counter(
        "lepus_dead_letters_dropped_total",
        "Dead letters and delayed messages that were dropped",
    ));
    for reason in DropReason::ALL {
        let shards = scrape.node_state.shard_metrics.iter();
        let count: u64 = shards.map(|shard| shard.totals.drops.count(reason)).sum();
        series.add(&[("reason", reason.name())], count);
    }
}

fn dead_letters(scrape: &Scrape, page: &mut Page) {
    for (name, help, counted) in DEAD_LETTERS {
        let mut series = page.metric(counter(name, help));
        for kind in [QueueKind::Classic, QueueKind::Quorum] {
            for (strategy, strategy_name) in [
                (DeadLetterStrategy::Disabled, "disabled"),
                (DeadLetterStrategy::AtMostOnce, "at_most_once"),
                (DeadLetterStrategy::AtLeastOnce, "at_least_once"),
            ] {
                let count = scrape.queue_totals(&[kind], &[strategy]).get(counted);
                series.add(
                    &[type_label(kind), ("dead_letter_strategy", strategy_name)],
                    count,
                );
            }
        }
    }
}
