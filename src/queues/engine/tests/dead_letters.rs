//! Dead letters that must wait, in an open queue and in a deleted one.

use super::*;
use crate::base::{QueueId, Timestamp};

fn blocked_by(target: u64) -> DeadLetterResult {
    DeadLetterResult::Blocked(Blockage {
        blocked_by: vec![QueueId(target)],
        taken_by: Vec::new(),
    })
}

/// Every message that is published to it dies at once.
fn lethal_queue() -> Bench {
    Bench::new(QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(false),
        ..<_>::default()
    })
}

#[test]
fn any_number_of_dead_letters_wait_cheaply_and_then_leave_in_order() {
    let mut bench = lethal_queue();
    bench.forward = Box::new(|_| blocked_by(1));
    bench.fill(30_000, small());
    bench.take();
    (0..5).for_each(|_| bench.wait(1000));
    let seen = bench.take();
    assert_eq!((seen.dead.len(), seen.removed.len()), (5, 0));

    bench.forward = Box::new(|_| DeadLetterResult::Finished);
    bench.wait(1000);
    assert!(bench.take().removed.into_iter().eq((0..30_000).map(Seq)));
}

#[test]
fn letters_for_a_target_that_has_recovered_pass_those_that_are_still_blocked() {
    let mut bench = lethal_queue();
    bench.forward = Box::new(|seq| blocked_by(seq.0 / 5000));
    bench.fill(6000, small());
    bench.forward = Box::new(|seq| match seq.0 {
        ..5000 => blocked_by(0),
        _ => DeadLetterResult::Finished,
    });
    bench.wait(1000);
    assert_eq!(bench.take().removed.len(), 1000);
}

#[test]
fn a_letter_that_is_too_large_for_its_target_does_not_block_the_rest_for_ever() {
    let mut bench = lethal_queue();
    bench.forward = Box::new(|_| blocked_by(1));
    bench.fill(100, small());
    bench.forward = Box::new(|seq| match seq.0 {
        0 => blocked_by(1),
        _ => DeadLetterResult::Finished,
    });
    (0..20).for_each(|_| bench.wait(1000));
    assert_eq!(bench.queue.dead_letter_count(), 1);
}

#[test]
fn a_deleted_queue_found_at_a_start_keeps_only_what_had_died() {
    let deleted_at = Timestamp(START.wall.0 - 60_000);
    let settings = QueueSettings {
        dead_letter: dead_letter(false),
        deleted_at: Some(deleted_at),
        ..<_>::default()
    };
    let enqueued = small().with_enqueued_at(Timestamp(deleted_at.0 - 1000));
    let expiring = |ms| enqueued.with_ttl(Some(Duration::from_millis(ms)));
    let mut stored = Stored::default();
    for (seq, meta) in (0..).zip([enqueued, expiring(500), expiring(5000), enqueued]) {
        stored.messages.insert(Seq(seq), meta);
    }
    let rejected = DeliveryState {
        death: Reason::Rejected.to_stored(),
        ..<_>::default()
    };
    stored.returns.insert(Seq(0), rejected);
    let mut bench = Bench::new(settings.clone());
    bench.queue = Queue::new(settings, stored, Seq(4), START);

    bench.forward = Box::new(|_| blocked_by(1));
    bench.advance();
    bench.wait(0);
    let seen = bench.take();
    assert_eq!(
        seen.dead,
        [(Seq(0), Reason::Rejected), (Seq(1), Reason::Expired)]
    );
    assert_eq!((seen.removed, seen.drained), (vec![Seq(2), Seq(3)], 0));

    bench.forward = Box::new(|_| DeadLetterResult::Finished);
    bench.wait(1000);
    let seen = bench.take();
    assert_eq!((seen.removed, seen.drained), (vec![Seq(0), Seq(1)], 1));
}
