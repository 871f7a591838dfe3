//! Connections and channels, as their shards describe them. If the shards did not answer, the
//! gauges are left out, since a zero would be wrong.

use super::page::{Level, Metric, Page, counter, gauge};
use super::scrape::{Channel, Clients, Connection, Scrape};
use crate::base::Counter::{self, *};

const LEVELS: [Level<Channel>; 7] = [
    (
        gauge("rabbitmq_channel_consumers", "Consumers"),
        |channel| channel.report.consumers.len() as u64,
    ),
    (
        gauge(
            "rabbitmq_channel_messages_unacked",
            "Deliveries that await an ack",
        ),
        |channel| channel.report.unacked_count,
    ),
    (
        gauge(
            "rabbitmq_channel_messages_unconfirmed",
            "Publishes that await a confirm",
        ),
        |channel| channel.report.unconfirmed_count as u64,
    ),
    (
        gauge(
            "rabbitmq_channel_messages_uncommitted",
            "Publishes in an open transaction",
        ),
        |channel| channel.report.uncommitted_message_count as u64,
    ),
    (
        gauge(
            "rabbitmq_channel_acks_uncommitted",
            "Acks in an open transaction",
        ),
        |channel| channel.report.uncommitted_ack_count as u64,
    ),
    (
        gauge("rabbitmq_consumer_prefetch", "Prefetch of each consumer"),
        |channel| channel.report.prefetch_count.into(),
    ),
    (
        gauge("rabbitmq_channel_prefetch", "Prefetch that consumers share"),
        |channel| channel.report.global_prefetch_count.into(),
    ),
];

const PUBLISHES: [(Metric, Counter); 4] = [
    (
        counter(
            "rabbitmq_channel_messages_published_total",
            "Messages published",
        ),
        Published,
    ),
    (
        counter(
            "rabbitmq_channel_messages_confirmed_total",
            "Messages confirmed",
        ),
        Confirmed,
    ),
    (
        counter(
            "rabbitmq_channel_messages_unroutable_dropped_total",
            "Unroutable and dropped",
        ),
        UnroutableDropped,
    ),
    (
        counter(
            "rabbitmq_channel_messages_unroutable_returned_total",
            "Unroutable and returned",
        ),
        UnroutableReturned,
    ),
];

const DELIVERIES: [(Metric, Counter); 7] = [
    (
        counter(
            "rabbitmq_channel_messages_delivered_ack_total",
            "Deliveries that need an ack",
        ),
        Delivered,
    ),
    (
        counter(
            "rabbitmq_channel_messages_delivered_total",
            "Deliveries that need no ack",
        ),
        DeliveredNoAck,
    ),
    (
        counter("rabbitmq_channel_get_ack_total", "Gets that need an ack"),
        Got,
    ),
    (
        counter("rabbitmq_channel_get_total", "Gets that need no ack"),
        GotNoAck,
    ),
    (
        counter(
            "rabbitmq_channel_get_empty_total",
            "Gets that found nothing",
        ),
        GetEmpty,
    ),
    (
        counter(
            "rabbitmq_channel_messages_redelivered_total",
            "Redeliveries",
        ),
        Redelivered,
    ),
    (
        counter(
            "rabbitmq_channel_messages_acked_total",
            "Messages acknowledged",
        ),
        Acked,
    ),
];

pub(crate) fn connection_bytes(scrape: &Scrape, page: &mut Page) {
    let Some(Clients { connections, .. }) = &scrape.clients else {
        return;
    };
    let incoming = counter("rabbitmq_connection_incoming_bytes_total", "Bytes received");
    page.per_object(incoming, connections, |connection| {
        Some(connection.received_bytes)
    });
    let outgoing = counter("rabbitmq_connection_outgoing_bytes_total", "Bytes sent");
    page.per_object(outgoing, connections, |connection| {
        Some(connection.sent_bytes)
    });
}

pub(crate) fn connection_channels(scrape: &Scrape, page: &mut Page) {
    let Some(Clients { connections, .. }) = &scrape.clients else {
        return;
    };
    let open_channels: Level<Connection> = (
        gauge("rabbitmq_connection_channels", "Open channels"),
        |connection| connection.channel_count,
    );
    page.levels(connections, &[open_channels]);
}

pub(crate) fn channel_levels(scrape: &Scrape, page: &mut Page) {
    let Some(Clients { channels, .. }) = &scrape.clients else {
        return;
    };
    page.levels(channels, &LEVELS);
}

pub(crate) fn channel_publishes(scrape: &Scrape, page: &mut Page) {
    counts(scrape, page, &PUBLISHES);
}

pub(crate) fn channel_deliveries(scrape: &Scrape, page: &mut Page) {
    counts(scrape, page, &DELIVERIES);
}

/// The aggregated totals are the node's own, so they are written even if the shards did not answer.
fn counts(scrape: &Scrape, page: &mut Page, counts: &[(Metric, Counter)]) {
    let channels = scrape
        .clients
        .as_ref()
        .map(|clients| clients.channels.clone())
        .unwrap_or_default();
    page.counts(
        &channels,
        |channel| channel.report.counters,
        &scrape.node_state.server.metrics.read(),
        counts,
    );
}
