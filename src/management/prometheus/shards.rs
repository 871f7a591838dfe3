//! What RabbitMQ has no name for: each shard's load, and each log's size, syncs and compaction.

use std::time::Duration;

use super::page::{Level, Page, counter, gauge, histogram};
use super::scrape::Scrape;
use crate::base::AtomicCounter;
use crate::shard::ShardMetrics;
use crate::storage::LogMetrics;

const SHARDS: [Level<ShardMetrics>; 2] = [
    (
        gauge("lepus_shard_connections", "Sockets that a shard serves"),
        |shard| shard.connections.get(),
    ),
    (
        gauge(
            "lepus_shard_queues",
            "Queues that a shard holds, hidden ones included",
        ),
        |shard| shard.queues.get(),
    ),
];

const LOGS: [Level<LogMetrics>; 13] = [
    (
        gauge("lepus_log_disk_bytes", "The size of a log's files"),
        |log| log.disk_bytes.get(),
    ),
    (
        gauge(
            "lepus_log_live_bytes",
            "The part of a log that is still needed",
        ),
        |log| log.live_bytes.get(),
    ),
    (
        gauge("lepus_log_cache_bytes", "Bodies held in memory"),
        |log| log.cache_bytes.get(),
    ),
    (
        counter("lepus_log_written_bytes_total", "Bytes written to disk"),
        |log| log.written_bytes.get(),
    ),
    (
        counter("lepus_log_read_bytes_total", "Bytes read from disk"),
        |log| log.read_bytes.get(),
    ),
    (
        counter(
            "lepus_log_compacted_bytes_total",
            "Bytes copied by compaction",
        ),
        |log| log.compacted_bytes.get(),
    ),
    (
        counter(
            "lepus_log_damaged_messages_total",
            "Messages whose stored bodies were found damaged",
        ),
        |log| log.damaged_messages.get(),
    ),
    (
        counter(
            "lepus_log_repaired_messages_total",
            "Damaged messages that were stored again from a whole copy",
        ),
        |log| log.repaired_messages.get(),
    ),
    (
        gauge(
            "lepus_log_unrepaired_messages",
            "Damaged messages that are neither repaired nor removed",
        ),
        |log| log.unrepaired_messages.get(),
    ),
    (
        counter(
            "lepus_log_damaged_segments_total",
            "Segments found with a damaged start, index or commit",
        ),
        |log| log.damaged_segments.get(),
    ),
    (
        gauge(
            "lepus_log_set_aside_bytes",
            "The size of the files that keep damaged messages",
        ),
        |log| log.set_aside_bytes.get(),
    ),
    (
        counter(
            "lepus_log_scrubbed_bytes_total",
            "Bytes checked by the scrub",
        ),
        |log| log.scrubbed_bytes.get(),
    ),
    (
        counter(
            "lepus_log_scrub_passes_total",
            "Passes that the scrub has completed",
        ),
        |log| log.scrub_passes.get(),
    ),
];

pub(crate) fn load(scrape: &Scrape, page: &mut Page) {
    let shards = || numbered(&scrape.node_state.shard_metrics);
    let mut busy = page.metric(counter(
        "lepus_shard_busy_seconds_total",
        "Time spent working; its rate is the load",
    ));
    for (number, shard) in shards() {
        busy.add(
            &[("shard", &number)],
            Duration::from_nanos(shard.busy_nanos.get()).as_secs_f64(),
        );
    }
    for (metric, read) in SHARDS {
        let mut series = page.metric(metric);
        for (number, shard) in shards() {
            series.add(&[("shard", &number)], read(shard));
        }
    }
}

pub(crate) fn logs(scrape: &Scrape, page: &mut Page) {
    let logs = || numbered(&scrape.node_state.log_metrics);
    for (metric, read) in LOGS {
        let mut series = page.metric(metric);
        for (number, log) in logs() {
            series.add(&[("log", &number)], read(log));
        }
    }
    let stalled_millis = scrape.node_state.resources.disk_health.stalled_millis.get();
    page.single(
        gauge(
            "lepus_disk_stalled_seconds",
            "How long a disk operation has hung; 0 while the disk answers",
        ),
        stalled_millis / 1000,
    );
    sync_durations(scrape, page);
}

fn sync_durations(scrape: &Scrape, page: &mut Page) {
    let seconds = |micros: u64| micros as f64 / 1e6;
    let mut syncs = page.metric(histogram(
        "lepus_log_sync_duration_seconds",
        "How long a commit took to be durable",
    ));
    for (number, log) in numbered(&scrape.node_state.log_metrics) {
        let mut counts: Vec<u64> = log
            .syncs_by_duration
            .iter()
            .map(AtomicCounter::get)
            .collect();
        // The syncs that fell in no bucket were slower than the last bound.
        counts.push(log.syncs.get().saturating_sub(counts.iter().sum()));
        let bounds = LogMetrics::SYNC_BUCKETS.map(seconds);
        syncs.add_histogram(
            &[("log", &number)],
            &bounds,
            &counts,
            seconds(log.sync_micros.get()),
        );
    }
}

/// Each item with its index, as the text of a label.
fn numbered<T>(all: &[T]) -> impl Iterator<Item = (String, &T)> {
    all.iter()
        .enumerate()
        .map(|(number, each)| (number.to_string(), each))
}
