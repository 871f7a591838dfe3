//! Dead letters that must wait, in an open queue and in a deleted one.

use super::*;
use crate::base::{QueueId, Timestamp};

fn blocked_by(target: u64) -> DeadLetterResult {
    DeadLetterResult::Blocked(Blockage {
        blocked_by: vec![QueueId(target)],
        accepted_by: Vec::new(),
    })
}

fn queue_that_dead_letters_everything() -> Harness {
    Harness::new(QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(false),
        ..Default::default()
    })
}

#[test]
fn any_number_of_dead_letters_wait_cheaply_and_then_leave_in_order() {
    let mut harness = queue_that_dead_letters_everything();
    harness.dead_letter_result = Box::new(|_| blocked_by(1));
    harness.fill(30_000, small());
    harness.take_output();
    for _ in 0..5 {
        harness.wait(1000);
    }
    let output = harness.take_output();
    assert_eq!((output.dead.len(), output.removed.len()), (5, 0));

    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Finished);
    harness.wait(1000);
    assert!(
        harness
            .take_output()
            .removed
            .into_iter()
            .eq((0..30_000).map(Seq))
    );
}

#[test]
fn letters_for_a_target_that_has_recovered_pass_those_that_are_still_blocked() {
    let mut harness = queue_that_dead_letters_everything();
    harness.dead_letter_result = Box::new(|seq| blocked_by(seq.0 / 5000));
    harness.fill(6000, small());
    harness.dead_letter_result = Box::new(|seq| match seq.0 {
        ..5000 => blocked_by(0),
        _ => DeadLetterResult::Finished,
    });
    harness.wait(1000);
    assert_eq!(harness.take_output().removed.len(), 1000);
}

#[test]
fn a_letter_that_is_too_large_for_its_target_does_not_block_the_rest_for_ever() {
    let mut harness = queue_that_dead_letters_everything();
    harness.dead_letter_result = Box::new(|_| blocked_by(1));
    harness.fill(100, small());
    harness.dead_letter_result = Box::new(|seq| match seq.0 {
        0 => blocked_by(1),
        _ => DeadLetterResult::Finished,
    });
    for _ in 0..20 {
        harness.wait(1000);
    }
    assert_eq!(harness.queue.dead_letter_count(), 1);
}

#[test]
fn a_deleted_queue_found_at_a_start_keeps_only_what_had_died() {
    let deleted_at = Timestamp(START.wall.0 - 60_000);
    let settings = QueueSettings {
        dead_letter: dead_letter(false),
        deleted_at: Some(deleted_at),
        ..Default::default()
    };
    let enqueued = small().with_enqueued_at(Timestamp(deleted_at.0 - 1000));
    let expiring = |ms| enqueued.with_ttl(Some(Duration::from_millis(ms)));
    let mut stored = Stored::default();
    for (seq, meta) in (0..).zip([enqueued, expiring(500), expiring(5000), enqueued]) {
        stored.messages.insert(Seq(seq), meta);
    }
    let rejected = DeliveryState {
        death: Reason::Rejected.to_stored(),
        ..Default::default()
    };
    stored.delivery_states.insert(Seq(0), rejected);
    let mut harness = Harness::new(settings.clone());
    harness.queue = Queue::new(settings, stored, Seq(4), START);

    harness.dead_letter_result = Box::new(|_| blocked_by(1));
    harness.advance();
    harness.wait(0);
    let output = harness.take_output();
    assert_eq!(
        output.dead,
        [(Seq(0), Reason::Rejected), (Seq(1), Reason::Expired)]
    );
    assert_eq!((output.removed, output.drained), (vec![Seq(2), Seq(3)], 0));

    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Finished);
    harness.wait(1000);
    let output = harness.take_output();
    assert_eq!((output.removed, output.drained), (vec![Seq(0), Seq(1)], 1));
}
