//! No call does work that grows with the depth of the queue. These tests count work, and time
//! nothing.

use budget::{MINIMUM_STEPS, TURN_STEPS};

use super::*;
use crate::message::{DelayedRetry, RetryOn};

const DEPTH: usize = 5 * SLICE;

fn deep_queue(settings: QueueSettings) -> Harness {
    let mut harness = Harness::new(settings);
    harness.fill(DEPTH, small());
    harness
}

fn with_ttl() -> QueueSettings {
    QueueSettings {
        message_ttl: Some(Duration::from_secs(1)),
        ..Default::default()
    }
}

impl Harness {
    /// Makes a request without the `advance` that follows it, and checks that it did little.
    fn request_without_advance(&mut self, serial: u64, request: QueueRequest) {
        self.queue
            .handle(client(serial), request, self.now, &mut self.effects);
        assert!(self.effects.len() <= MINIMUM_STEPS as usize + 1);
    }

    /// Advances the queue until it is idle, checks the effects of each turn, and counts the turns.
    fn count_turns(&mut self) -> usize {
        for turns in 1.. {
            let before = self.output.removed.len() + self.output.delivered.len();
            self.advance();
            let done = self.output.removed.len() + self.output.delivered.len() - before;
            assert!(
                done <= SLICE + 2 * MINIMUM_STEPS as usize,
                "{done} in a turn"
            );
            if !self.queue.next_timeout().is_due(self.now) {
                return turns;
            }
        }
        unreachable!()
    }
}

#[test]
fn a_get_passes_expired_messages_in_slices_and_returns_the_first_live_one() {
    let mut harness = deep_queue(with_ttl());
    harness.now = harness.now + Duration::from_millis(900);
    harness.publish(small());
    harness.now = harness.now + Duration::from_millis(200);
    harness.request_without_advance(1, QueueRequest::Get { no_ack: false });
    assert!(harness.count_turns() >= 5);
    let delivered = harness.take_output().delivered;
    assert_eq!((delivered.len(), delivered[0].seq), (1, Seq(DEPTH as u64)));
}

#[test]
fn publishes_under_a_new_length_limit_each_do_little() {
    let mut harness = deep_queue(QueueSettings::default());
    let limited = QueueSettings {
        max_length: Some(1),
        ..Default::default()
    };
    harness.queue.reconfigure(limited, &mut harness.effects);
    for _ in 0..10 {
        harness
            .queue
            .enqueue(small(), harness.now, &mut harness.effects);
    }
    assert!(harness.effects.len() <= 10 * MINIMUM_STEPS as usize);
    harness.effects.clear();
    harness.request_without_advance(1, QueueRequest::Get { no_ack: true });
    harness.count_turns();
    assert_eq!(
        harness.take_output().delivered[0].seq,
        Seq(DEPTH as u64 + 9)
    );
}

#[test]
fn a_publish_does_not_clear_all_expired_messages_for_a_consumer() {
    let mut harness = deep_queue(with_ttl());
    harness.now = harness.now + Duration::from_secs(2);
    harness.request_without_advance(1, QueueRequest::Consume(ConsumerOptions::default()));
    harness
        .queue
        .enqueue(small(), harness.now, &mut harness.effects);
    assert!(harness.effects.len() <= 2 * MINIMUM_STEPS as usize + 1);
    harness.count_turns();
    assert_eq!(harness.recipients(), [1]);
}

#[test]
fn new_priority_levels_are_sorted_in_slices_before_anything_is_delivered() {
    let mut harness = deep_queue(QueueSettings::default());
    harness.publish(small().with_priority(Some(5)));
    let prioritised = QueueSettings {
        max_priority: 9,
        ..Default::default()
    };
    harness.queue.reconfigure(prioritised, &mut harness.effects);
    assert_eq!(harness.queue.ready_count() as usize, DEPTH + 1);
    harness.request_without_advance(1, QueueRequest::Get { no_ack: true });
    assert!(harness.count_turns() >= 5);
    assert_eq!(harness.take_output().delivered[0].seq, Seq(DEPTH as u64));
}

#[test]
fn a_deep_peek_takes_several_turns_and_shows_the_right_messages() {
    let mut harness = Harness::new(QueueSettings::default());
    let depth = 3 * 64 * SLICE as u64;
    for _ in 0..depth {
        harness
            .queue
            .enqueue(small(), harness.now, &mut harness.effects);
    }
    let offset = depth - 3;
    harness.request_without_advance(1, QueueRequest::Peek { offset, count: 2 });
    assert!(harness.count_turns() >= 3);
    let output = harness.take_output();
    let shown: Vec<_> = output
        .delivered
        .iter()
        .map(|dispatch| (dispatch.seq.0, dispatch.remaining))
        .collect();
    assert_eq!(shown, [(offset, Some(2)), (offset + 1, Some(1))]);
    assert_eq!(output.events, [(client(1), Event::Reply(Reply::Done))]);
}

#[test]
fn a_mass_ack_and_a_purge_of_delayed_messages_are_done_in_slices() {
    let hour = Duration::from_secs(3600);
    let mut harness = deep_queue(QueueSettings {
        delayed_retry: Some(DelayedRetry {
            on: RetryOn::All,
            min: hour,
            max: hour,
        }),
        ..Default::default()
    });
    harness.get_many(1, DEPTH);
    let half = DEPTH as u32 / 2;
    for (first, settlement) in [(0, Settlement::Acked), (half, Settlement::Requeued)] {
        harness.request_without_advance(
            1,
            QueueRequest::Settle {
                first: Seq(first.into()),
                count: half,
                settlement,
            },
        );
    }
    harness.request_without_advance(1, QueueRequest::Purge);
    assert!(harness.count_turns() >= 7);
    let output = harness.take_output();
    assert_eq!(output.removed.len(), DEPTH);
    assert_eq!(
        output.events,
        [(client(1), Event::Reply(Reply::Removed(half)))]
    );
}

#[test]
fn many_queues_share_one_turns_budget_and_each_gets_on() {
    let mut harnesses: Vec<_> = (0..20).map(|_| deep_queue(with_ttl())).collect();
    let mut budget = WorkBudget::for_turn();
    let mut total = 0;
    for Harness { queue, effects, .. } in &mut harnesses {
        queue.advance(START + Duration::from_secs(2), &mut budget, effects);
        assert!(effects.len() >= MINIMUM_STEPS as usize);
        total += effects.len() as u32;
    }
    assert!(total <= TURN_STEPS + 20 * MINIMUM_STEPS);
}

#[test]
fn a_new_leaders_index_is_built_in_slices() {
    let first_seq = Seq(DEPTH as u64);
    let mut queue = Queue::new(
        QueueSettings::default(),
        Stored::default(),
        first_seq,
        START,
    );
    let mut next = Some(Seq(0));
    while let Some(start) = next {
        let stored = (start.0..first_seq.0).map(|seq| (Seq(seq), small(), None));
        next = queue.restore(stored, START, &mut WorkBudget::for_turn());
        assert!(next.unwrap_or(first_seq).0 - start.0 <= SLICE as u64);
    }
    assert!(queue.upcoming().eq((0..first_seq.0).map(Seq)));
}

/// A large message drops hundreds of small ones, which takes more than one publish may do.
#[test]
fn a_burst_into_a_full_priority_queue_drops_what_single_publishes_would() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let settings = QueueSettings {
            max_priority: 3,
            max_length_bytes: Some(10_000),
            overflow: [Overflow::DropHead, Overflow::DropLowestPriority][seed as usize % 2],
            ..Default::default()
        };
        let mut singly = Harness::new(settings.clone());
        let mut burst = Harness::new(settings);
        for _ in 0..3000 {
            let is_large = random.u8(..100) == 0;
            let bytes = if is_large { random.usize(..9000) } else { 10 };
            let meta = Meta::new(bytes, 16).with_priority(Some(random.u8(..4)));
            singly.publish(meta);
            singly.count_turns();
            burst.queue.enqueue(meta, burst.now, &mut burst.effects);
        }
        burst.advance();
        burst.count_turns();
        assert!(burst.output.removed == singly.output.removed, "seed {seed}");
    }
}

#[test]
fn a_delivery_from_a_burst_does_not_expose_the_rest_to_an_earlier_excess() {
    let mut harness = Harness::new(QueueSettings {
        max_priority: 3,
        max_length_bytes: Some(10_000),
        overflow: Overflow::DropLowestPriority,
        ..Default::default()
    });
    let message = |bytes, priority| Meta::new(bytes, 16).with_priority(Some(priority));
    harness.fill(1000, message(10, 1));
    let mut enqueue = |meta| {
        let admission = harness
            .queue
            .enqueue(meta, harness.now, &mut harness.effects);
        admission.seq.unwrap()
    };
    enqueue(message(5000, 1));
    let least_urgent = enqueue(message(0, 0));
    let most_urgent = enqueue(message(9000, 3));
    let one_at_a_time = ConsumerOptions {
        prefetch_count: 1,
        ..Default::default()
    };
    harness.request(1, QueueRequest::Consume(one_at_a_time));
    harness.count_turns();
    assert_eq!(harness.output.delivered[0].seq, most_urgent);
    assert_eq!(harness.output.removed.len(), 500);
    assert!(!harness.output.removed.contains(&least_urgent));
}
