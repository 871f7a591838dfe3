//! Expiry and delays when the system clock is stepped, or stored times come from another clock.

use super::*;
use crate::base::Timestamp;
use crate::message::{DelayedRetry, RetryOn};

const TTL: Duration = Duration::from_secs(10);
const SKEW_MS: u64 = 500_000;

fn with_queue_ttl() -> QueueSettings {
    QueueSettings {
        message_ttl: Some(TTL),
        ..<_>::default()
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
fn restarted(settings: QueueSettings, meta: Meta, stamps: &[u64]) -> Bench {
    let mut stored = Stored::default();
    for (seq, &stamp) in (0..).zip(stamps) {
        let meta = meta.with_enqueued_at(Timestamp(stamp));
        stored.messages.insert(Seq(seq), meta);
    }
    let mut bench = Bench::new(settings.clone());
    bench.queue = Queue::new(settings, stored, Seq(100), START);
    bench.advance();
    bench
}

#[test]
fn after_a_step_back_old_and_new_messages_expire_on_time() {
    for (settings, meta) in both_kinds_of_ttl() {
        let mut bench = Bench::new(settings);
        bench.publish(meta);
        bench.wait(4000);
        bench.now.wall.0 -= SKEW_MS;
        bench.publish(meta);
        bench.wait(6000);
        assert_eq!(bench.take().removed, []);
        bench.wait(1);
        assert_eq!(bench.take().removed, [Seq(0)]);
        bench.wait(3999);
        assert_eq!(bench.take().removed, []);
        bench.wait(1);
        assert_eq!(bench.take().removed, [Seq(1)]);
    }
}

#[test]
fn a_stored_stamp_from_the_future_counts_as_now_and_holds_up_no_other() {
    let now = START.wall.0;
    for (settings, meta) in both_kinds_of_ttl() {
        let mut bench = restarted(settings, meta, &[now + SKEW_MS, now - 9000]);
        bench.wait(1001);
        assert_eq!(bench.take().removed, [Seq(1)]);
        bench.publish(meta);
        bench.wait(8999);
        assert_eq!(bench.take().removed, []);
        bench.wait(1);
        assert_eq!(bench.take().removed, [Seq(0)]);
    }
}

#[test]
fn correcting_a_clock_that_was_slow_at_the_start_expires_nothing_early() {
    for (settings, meta) in both_kinds_of_ttl() {
        let mut bench = restarted(settings, meta, &[START.wall.0 + SKEW_MS]);
        bench.now.wall.0 += SKEW_MS;
        bench.wait(10_000);
        assert_eq!(bench.take().removed, []);
        bench.wait(1);
        assert_eq!(bench.take().removed, [Seq(0)]);
    }
}

#[test]
fn stamps_in_any_order_never_get_an_expired_message_delivered() {
    let now = START.wall.0;
    let stamps: Vec<_> = (0..100).map(|seq| now - seq % 2 * SKEW_MS).collect();
    let mut bench = restarted(with_queue_ttl(), small(), &stamps);
    (0..100).for_each(|_| bench.ask(1, QueueRequest::Get { no_ack: true }));
    let handed = bench.take().handed;
    assert!(handed.iter().map(|it| it.seq.0).eq((0..100).step_by(2)));
}

#[test]
fn a_retry_delay_is_never_longer_than_its_setting() {
    let settings = QueueSettings {
        delayed_retry: Some(DelayedRetry {
            on: RetryOn::All,
            min: TTL,
            max: TTL,
        }),
        ..<_>::default()
    };
    let mut stepped = Bench::new(settings.clone());
    stepped.publish(small());
    stepped.ask(1, QueueRequest::Get { no_ack: false });
    stepped.ask(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
    stepped.now.wall.0 -= SKEW_MS;

    let mut stored = Stored::default();
    let returns = DeliveryState {
        count: 1,
        not_before: Timestamp(START.wall.0 + SKEW_MS),
        death: None,
    };
    stored.messages.insert(Seq(0), small());
    stored.returns.insert(Seq(0), returns);
    let mut failed_over = Bench::new(settings.clone());
    failed_over.queue = Queue::new(settings, stored, Seq(1), START);

    for mut bench in [stepped, failed_over] {
        bench.wait(10_000);
        assert_eq!(bench.queue.ready_count(), 0);
        bench.wait(1);
        assert_eq!(bench.queue.ready_count(), 1);
    }
}
