//! What the model test leaves out of deduplication and order per key: restarts, the size of the cache,
//! memory, and the work that a deep key makes.

use std::sync::Arc;

use super::*;
use crate::base::Counter;
use crate::message::{DeduplicationSettings, KeySettings, KeySource, Message, Properties};

const HOUR: Duration = Duration::from_secs(3600);

pub(super) fn deduplication(window: Duration, cache_size: u64) -> DeduplicationSettings {
    DeduplicationSettings {
        source: KeySource::MessageId,
        queue: "q".into(),
        window: Some(window),
        allows_own_window: false,
        cache_size,
    }
}

pub(super) fn key_settings(
    deduplication: Option<DeduplicationSettings>,
    is_ordered: bool,
) -> Option<Arc<KeySettings>> {
    let settings = KeySettings {
        deduplication,
        order_by: is_ordered.then_some(KeySource::CorrelationId),
    };
    (settings != KeySettings::default()).then(|| Arc::new(settings))
}

/// A stored message with these keys for deduplication and for order.
pub(super) fn message(id: Option<u64>, account: Option<u64>, is_moved: bool) -> Vec<u8> {
    let [id, account] = [id, account].map(|key| key.map(u64::to_be_bytes));
    let mut properties = Vec::new();
    Properties {
        message_id: id.as_ref().map(|it| &it[..]),
        correlation_id: account.as_ref().map(|it| &it[..]),
        ..Properties::default()
    }
    .encode(&mut properties);
    let mut stored = Vec::new();
    let message = Message {
        properties: &properties,
        is_moved,
        ..Message::default()
    };
    message.write(&mut stored);
    stored
}

fn harness(deduplication: Option<DeduplicationSettings>, is_ordered: bool) -> Harness {
    Harness::new(QueueSettings {
        survives_restart: true,
        keys: key_settings(deduplication, is_ordered),
        ..QueueSettings::default()
    })
}

impl Harness {
    /// Returns whether it was enqueued.
    fn publish_id(&mut self, id: u64) -> bool {
        let admission = self.publish_stored(small(), message(Some(id), Some(id), false));
        admission.seq.is_some()
    }

    fn pass_through(&mut self, ids: std::ops::Range<u64>) {
        for id in ids {
            assert!(self.publish_id(id));
            self.request(1, QueueRequest::Get { no_ack: true });
        }
    }

    fn restart(mut self, settings: Option<QueueSettings>) -> Self {
        let settings = settings.unwrap_or_else(|| self.queue.settings().clone());
        let first_seq = self.queue.next_seq();
        self.queue = Queue::new(settings, self.queue.into_stored(), first_seq, self.now);
        self.advance();
        self.wait(0);
        self
    }

    fn counted(&mut self, counter: Counter) -> u64 {
        let metrics = QueueMetrics::default();
        self.queue.report(&metrics, &ShardCounters::default());
        metrics.counters.read().get(counter)
    }
}

#[test]
fn restart_keeps_the_keys_of_messages_that_are_there_and_of_those_that_left() {
    let mut harness = harness(Some(deduplication(HOUR, 10_000)), false);
    harness.pass_through(0..3000);
    (3000..6000).for_each(|id| assert!(harness.publish_id(id)));
    let mut harness = harness.restart(None);
    harness.queue.check_invariants();
    assert!((0..6000).all(|id| !harness.publish_id(id)));
    assert!(harness.publish_id(6000));
}

#[test]
fn key_records_go_when_their_window_ends_or_the_queue_no_longer_deduplicates() {
    let mut harness = harness(Some(deduplication(HOUR, 10_000)), false);
    harness.pass_through(0..10);
    harness.wait(HOUR.as_millis() as u64 / 2);
    harness.pass_through(10..15);
    harness.wait(HOUR.as_millis() as u64 / 2 + 1000);
    assert!((1..=5).contains(&harness.bodies.len()));
    harness.wait(HOUR.as_millis() as u64 / 2);
    assert_eq!(harness.bodies.len(), 0);
    harness.pass_through(15..20);
    let harness = harness.restart(Some(QueueSettings::default()));
    assert_eq!(harness.bodies.len(), 0);
}

#[test]
fn keys_from_another_place_are_not_taken_for_todays() {
    let mut harness = harness(Some(deduplication(HOUR, 10)), false);
    harness.pass_through(0..1);
    let mut settings = harness.queue.settings().clone();
    let elsewhere = DeduplicationSettings {
        source: KeySource::CorrelationId,
        ..deduplication(HOUR, 10)
    };
    settings.keys = key_settings(Some(elsewhere), false);
    assert!(harness.restart(Some(settings)).publish_id(0));
}

#[test]
fn full_cache_forgets_its_oldest_keys_and_never_one_that_is_in_the_queue() {
    let mut harness = harness(Some(deduplication(HOUR, 3)), false);
    assert!(harness.publish_id(100));
    harness.get_many(2, 1);
    harness.pass_through(0..5);
    assert_eq!(harness.counted(Counter::KeysEvicted), 2);
    harness.advance();
    assert_eq!(harness.bodies.len(), 1 + 3);
    let enqueued = [100, 0, 1, 2, 3, 4].map(|id| harness.publish_id(id));
    assert_eq!(enqueued, [false, true, true, false, false, false]);
}

#[test]
fn lost_body_does_not_stop_the_reading_of_keys() {
    let mut harness = harness(Some(deduplication(HOUR, 10)), true);
    (0..3).for_each(|id| assert!(harness.publish_id(id)));
    harness.bodies.remove(&Seq(1));
    let mut harness = harness.restart(None);
    assert!(harness.queue.is_reading_keys());
    harness
        .queue
        .drop_lost(&[Seq(1)], harness.now, &mut harness.effects);
    harness.wait(0);
    assert_eq!(
        [0, 1, 2].map(|id| harness.publish_id(id)),
        [false, true, false]
    );
}

#[test]
fn key_takes_less_than_64_bytes_at_any_size() {
    for (is_ordered, is_purged) in [(true, false), (false, false), (false, true)] {
        let deduplication = (!is_ordered).then(|| deduplication(HOUR, u64::MAX));
        let mut harness = harness(deduplication, is_ordered);
        for step in 1..=12 {
            let count = step * 10_000;
            (count - 10_000..count).for_each(|id| assert!(harness.publish_id(id)));
            if is_purged {
                harness.request(1, QueueRequest::Purge);
                harness.wait(0);
            }
            let bytes_per_key = harness.queue.states.heap_bytes() as u64 / count;
            assert!(step < 4 || bytes_per_key < 56, "{bytes_per_key} at {count}");
        }
    }
}

#[test]
fn deep_key_is_named_and_others_pass_it_within_one_turn() {
    let mut harness = harness(None, true);
    for (account, count) in [(1, 3), (2, 50_000), (3, 1), (4, 2)] {
        for _ in 0..count {
            harness.publish_stored(small(), message(None, Some(account), false));
        }
    }
    harness.request(1, QueueRequest::Consume(ConsumerOptions::default()));
    let delivered = harness.take_output().delivered;
    let seqs = Vec::from_iter(delivered.iter().map(|it| it.seq.0));
    assert_eq!(seqs, [0, 3, 50_003, 50_004]);
    assert!(!harness.queue.next_timeout().is_due(harness.now));

    harness.request(2, QueueRequest::ShowKeyBacklogs);
    let shown = harness.take_output().delivered;
    let backlogs = Vec::from_iter(shown.iter().map(|it| (it.seq.0, it.remaining.unwrap())));
    assert_eq!(backlogs, [(4, 49_999), (1, 2), (50_005, 1)]);
}

#[test]
fn get_waits_for_the_sync_that_frees_the_next_message_of_a_key() {
    let mut harness = harness(None, true);
    assert!(harness.publish_id(1) && harness.publish_id(1));
    harness.get_many(1, 1);
    let ack = QueueRequest::Settle {
        first: Seq(0),
        count: 1,
        settlement: Settlement::Acked,
    };
    harness.request(1, ack);
    harness.get_many(1, 1);
    assert_eq!(harness.take_output().delivered.len(), 1);
    assert!(!harness.queue.next_timeout().is_due(harness.now));
    harness.sync();
    assert_eq!(harness.take_output().delivered[0].seq, Seq(1));
}

#[test]
fn small_records_are_merged_and_keep_their_keys() {
    let mut harness = harness(Some(deduplication(HOUR, 10_000)), false);
    harness.pass_through(0..5000);
    assert!(
        harness.bodies.len() < 5000 / 128 + 20,
        "{}",
        harness.bodies.len()
    );
    let mut harness = harness.restart(None);
    assert!((0..5000).all(|id| !harness.publish_id(id)));
}

#[test]
fn old_key_keeps_no_later_record_alive() {
    let mut harness = harness(Some(deduplication(HOUR, 10_000)), false);
    harness.pass_through(0..1);
    // A message that comes back is remembered anew each time.
    for _ in 0..100 {
        for id in 1..200 {
            harness.publish_stored(small(), message(Some(id), None, true));
        }
        harness.request(1, QueueRequest::Purge);
        harness.wait(1);
    }
    assert!(harness.bodies.len() < 20, "{}", harness.bodies.len());
    let mut harness = harness.restart(None);
    assert!((0..200).all(|id| !harness.publish_id(id)));
}

#[test]
fn message_that_has_expired_unnoticed_is_no_original() {
    let mut harness = harness(Some(deduplication(Duration::ZERO, 10)), false);
    let brief = small().with_ttl(Some(Duration::from_millis(10)));
    harness.publish_stored(brief, message(Some(1), None, false));
    harness.now = harness.now + HOUR;
    assert!(harness.publish_id(1));
}

#[test]
fn waiting_get_stops_no_consumer_and_waits_for_no_later_sync() {
    let mut harness = harness(None, true);
    assert!([1, 1, 2, 3].into_iter().all(|id| harness.publish_id(id)));
    let options = ConsumerOptions {
        prefetch_count: 1,
        ..ConsumerOptions::default()
    };
    let ack = |seq| QueueRequest::Settle {
        first: Seq(seq),
        count: 1,
        settlement: Settlement::Acked,
    };
    harness.request(1, QueueRequest::Consume(options));
    harness.request(1, ack(0));
    let first_sync = harness.unsynced_departures;
    harness.get_many(2, 1);
    harness.request(1, ack(2));
    assert_eq!(harness.recipients(), [1, 1, 1]);
    harness.unsynced_departures = first_sync;
    harness.sync();
    assert_eq!(harness.recipients(), [2]);
}
