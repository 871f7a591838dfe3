//! Expiry and delays when the system clock is stepped, or stored times come from another clock.

use super::*;
use crate::base::Timestamp;
use crate::message::{DelayedRetry, RetryOn};

const TTL: Duration = Duration::from_secs(10);
const SKEW_MS: u64 = 500_000;

fn with_queue_ttl() -> QueueSettings {
    QueueSettings {
        message_ttl: Some(TTL),
        ..Default::default()
    }
}

/// A queue with a TTL, and one whose messages have their own.
fn both_kinds_of_ttl() -> [(QueueSettings, Meta); 2] {
    [
        (with_queue_ttl(), small()),
        (QueueSettings::default(), small().with_ttl(Some(TTL))),
    ]
}

/// A queue that finds messages with these stamps at its start.
fn restarted(settings: QueueSettings, meta: Meta, stamps: &[u64]) -> Harness {
    let mut stored = Stored::default();
    for (seq, &stamp) in (0..).zip(stamps) {
        let meta = meta.with_enqueued_at(Timestamp(stamp));
        stored.messages.insert(Seq(seq), meta);
    }
    let mut harness = Harness::new(settings.clone());
    harness.queue = Queue::new(settings, stored, Seq(100), START);
    harness.advance();
    harness
}

#[test]
fn after_a_step_back_old_and_new_messages_expire_on_time() {
    for (settings, meta) in both_kinds_of_ttl() {
        let mut harness = Harness::new(settings);
        harness.publish(meta);
        harness.wait(4000);
        harness.now.wall.0 -= SKEW_MS;
        harness.publish(meta);
        harness.wait(6000);
        assert_eq!(harness.take_output().removed, []);
        harness.wait(1);
        assert_eq!(harness.take_output().removed, [Seq(0)]);
        harness.wait(3999);
        assert_eq!(harness.take_output().removed, []);
        harness.wait(1);
        assert_eq!(harness.take_output().removed, [Seq(1)]);
    }
}

#[test]
fn a_stored_stamp_from_the_future_counts_as_now_and_holds_up_no_other() {
    let now = START.wall.0;
    for (settings, meta) in both_kinds_of_ttl() {
        let mut harness = restarted(settings, meta, &[now + SKEW_MS, now - 9000]);
        harness.wait(1001);
        assert_eq!(harness.take_output().removed, [Seq(1)]);
        harness.publish(meta);
        harness.wait(8999);
        assert_eq!(harness.take_output().removed, []);
        harness.wait(1);
        assert_eq!(harness.take_output().removed, [Seq(0)]);
    }
}

#[test]
fn correcting_a_clock_that_was_slow_at_the_start_expires_nothing_early() {
    for (settings, meta) in both_kinds_of_ttl() {
        let mut harness = restarted(settings, meta, &[START.wall.0 + SKEW_MS]);
        harness.now.wall.0 += SKEW_MS;
        harness.wait(10_000);
        assert_eq!(harness.take_output().removed, []);
        harness.wait(1);
        assert_eq!(harness.take_output().removed, [Seq(0)]);
    }
}

#[test]
fn stamps_in_any_order_never_get_an_expired_message_delivered() {
    let now = START.wall.0;
    let stamps: Vec<_> = (0..100).map(|seq| now - seq % 2 * SKEW_MS).collect();
    let mut harness = restarted(with_queue_ttl(), small(), &stamps);
    for _ in 0..100 {
        harness.request(1, QueueRequest::Get { no_ack: true });
    }
    let delivered = harness.take_output().delivered;
    assert!(
        delivered
            .iter()
            .map(|dispatch| dispatch.seq.0)
            .eq((0..100).step_by(2))
    );
}

#[test]
fn a_retry_delay_is_never_longer_than_its_setting() {
    let settings = QueueSettings {
        delayed_retry: Some(DelayedRetry {
            on: RetryOn::All,
            min: TTL,
            max: TTL,
        }),
        ..Default::default()
    };
    let mut stepped = Harness::new(settings.clone());
    stepped.publish(small());
    stepped.request(1, QueueRequest::Get { no_ack: false });
    stepped.request(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
    stepped.now.wall.0 -= SKEW_MS;

    let mut stored = Stored::default();
    let delivery_state = DeliveryState {
        count: 1,
        not_before: Timestamp(START.wall.0 + SKEW_MS),
        death: None,
    };
    stored.messages.insert(Seq(0), small());
    stored.delivery_states.insert(Seq(0), delivery_state);
    let mut failed_over = Harness::new(settings.clone());
    failed_over.queue = Queue::new(settings, stored, Seq(1), START);

    for mut harness in [stepped, failed_over] {
        harness.wait(10_000);
        assert_eq!(harness.queue.ready_count(), 0);
        harness.wait(1);
        assert_eq!(harness.queue.ready_count(), 1);
    }
}
