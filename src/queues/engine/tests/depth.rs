//! A deep queue takes little memory, and behaves as a short one does.

use std::cmp::Reverse;

use fastrand::Rng;

use super::*;
use crate::base::{SeqMapBuilder, Timestamp};
use crate::message::{DelayedRetry, RetryOn};

/// Enough that most of a queue with priorities is far from its head.
const DEPTH: u64 = 160 * 1024;
const HOUR: Duration = Duration::from_secs(3600);

fn with_priorities() -> QueueSettings {
    QueueSettings {
        max_priority: 9,
        ..Default::default()
    }
}

impl Harness {
    /// Publishes 500 messages in each millisecond.
    fn fill_deep(&mut self, count: u64, mut meta_of: impl FnMut() -> Meta) {
        for index in 0..count {
            self.now = self.now + Duration::from_millis(u64::from(index % 500 == 0));
            self.queue.enqueue(meta_of(), self.now, &mut self.effects);
        }
    }

    /// Subscribes a consumer that has no limit, and acknowledges nothing.
    fn deliver_all(&mut self, serial: u64) -> Vec<Seq> {
        let options = ConsumerOptions {
            window_bytes: u32::MAX,
            ..ConsumerOptions::default()
        };
        self.request(serial, QueueRequest::Consume(options));
        self.wait(0);
        let delivered = self.take_output().delivered;
        delivered.iter().map(|dispatch| dispatch.seq).collect()
    }

    /// Checks what each further message costs. `change` is given an empty queue and a depth.
    fn assert_bits_each(settings: QueueSettings, most: f64, change: impl Fn(&mut Self, u64)) {
        let [half, whole] = [DEPTH / 2, DEPTH].map(|depth| {
            let mut harness = Self::new(settings.clone());
            change(&mut harness, depth);
            harness.queue.states.heap_bytes() as f64
        });
        let bits = (whole - half) * 8.0 / (DEPTH / 2) as f64;
        assert!(bits <= most, "{bits} bits a message");
    }
}

#[test]
fn a_message_costs_little_more_than_the_bits_by_which_it_differs() {
    Harness::assert_bits_each(QueueSettings::default(), 1.5, |harness, depth| {
        harness.fill_deep(depth, small);
    });
    Harness::assert_bits_each(QueueSettings::default(), 10.0, |harness, depth| {
        let mut rng = Rng::with_seed(1);
        harness.fill_deep(depth, || Meta::new(rng.usize(16..=256), 16));
    });
    Harness::assert_bits_each(with_priorities(), 7.0, |harness, depth| {
        let mut rng = Rng::with_seed(1);
        harness.fill_deep(depth, || small().with_priority(Some(rng.u8(..10))));
    });
    Harness::assert_bits_each(QueueSettings::default(), 3.0, |harness, depth| {
        harness.fill_deep(depth, || small().with_ttl(Some(HOUR)));
    });
}

#[test]
fn a_mass_requeue_takes_next_to_no_memory() {
    let requeue_all = |harness: &mut Harness, depth| {
        harness.fill_deep(depth, small);
        harness.deliver_all(1);
        harness.request(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
        harness.wait(0);
    };
    Harness::assert_bits_each(QueueSettings::default(), 2.5, requeue_all);
    let with_delay = QueueSettings {
        delayed_retry: Some(DelayedRetry {
            on: RetryOn::All,
            min: HOUR,
            max: HOUR,
        }),
        ..Default::default()
    };
    Harness::assert_bits_each(with_delay, 11.0, requeue_all);
}

#[test]
fn dead_letters_that_wait_take_next_to_no_memory() {
    let settings = QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(true),
        ..Default::default()
    };
    // Each also has its reason among the delivery states, for a backup or a conversion.
    Harness::assert_bits_each(settings, 3.5, |harness, depth| {
        harness.fill_deep(depth, small);
        assert_eq!(harness.queue.dead_letter_count(), depth);
    });
}

#[test]
fn deep_priorities_keep_their_order_through_expiry_and_a_requeue() {
    let mut rng = Rng::with_seed(2);
    let mut metas = Vec::new();
    let mut harness = Harness::new(with_priorities());
    harness.fill_deep(DEPTH, || {
        // Level 9 is rare and level 3 expires, so that some blocks have none of a level.
        let priority = if rng.u16(..3000) == 0 {
            200
        } else {
            rng.u8(..5)
        };
        let ttl = (priority == 3 || rng.u8(..50) == 0).then_some(HOUR);
        let meta = small().with_priority(Some(priority)).with_ttl(ttl);
        metas.push(meta);
        meta
    });
    let mut expected: Vec<Seq> = (0..DEPTH).map(Seq).collect();
    expected.sort_by_key(|seq| Reverse(metas[seq.0 as usize].priority()));
    assert!(harness.queue.upcoming().eq(expected.iter().copied()));

    let offset = DEPTH - 1000;
    harness.request(1, QueueRequest::Peek { offset, count: 1 });
    harness.wait(0);
    assert_eq!(
        harness.take_output().delivered[0].seq,
        expected[offset as usize]
    );

    assert!(harness.deliver_all(1) == expected);
    harness.request(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
    harness.wait(2 * HOUR.as_millis() as u64);
    expected.retain(|seq| metas[seq.0 as usize].ttl().is_none());
    assert!(harness.deliver_all(2) == expected);
}

/// Stretches of stored messages, each of which is plain in some respects and not in others.
fn random_stored(rng: &mut Rng, count: u64) -> Stored {
    let mut messages = SeqMapBuilder::default();
    let mut delivery_states = SeqMapBuilder::default();
    let mut time = START.wall.0 - 2000;
    let mut seqs = (0..count).map(Seq).peekable();
    while seqs.peek().is_some() {
        let [
            gaps,
            sizes,
            priorities,
            ttls,
            some_ttls,
            requeues,
            deaths,
            delays,
            steps_back,
        ] = std::array::from_fn(|_| rng.u8(..4) == 0);
        for seq in seqs.by_ref().take(rng.usize(..4000)) {
            if gaps && rng.bool() {
                continue;
            }
            time += u64::from(rng.u8(..50) == 0);
            time -= 5 * u64::from(steps_back && rng.u16(..2000) == 0);
            let ttl_ms = if some_ttls { rng.u64(1..5000) } else { 3000 };
            let has_ttl = ttls || (some_ttls && rng.bool());
            let meta = Meta::new(if sizes { rng.usize(..300) } else { 7 }, 16)
                .with_enqueued_at(Timestamp(time))
                .with_priority(priorities.then(|| rng.u8(..12)))
                .with_ttl(has_ttl.then_some(Duration::from_millis(ttl_ms)));
            messages.push_slice(seq, &[meta]);
            let is_odd_one = rng.u16(..500) == 0;
            let state = DeliveryState {
                count: 1,
                not_before: Timestamp(START.wall.0 + u64::from(delays && is_odd_one) * 700),
                death: Reason::Rejected
                    .to_stored()
                    .filter(|_| deaths && is_odd_one),
            };
            if requeues || is_odd_one {
                delivery_states.push_slice(seq, &[state]);
            }
        }
    }
    Stored {
        messages: messages.finish().unwrap(),
        delivery_states: delivery_states.finish().unwrap(),
        maybe_delivered_below: Seq(0),
    }
}

#[test]
fn a_queue_indexed_by_blocks_equals_one_indexed_message_by_message() {
    for (seed, count) in [(0, 90_000), (1, 20_000), (2, 20_000), (3, 20_000), (4, 700)] {
        let stored = random_stored(&mut Rng::with_seed(seed), count);
        let settings = QueueSettings {
            max_priority: if seed % 2 == 0 { 9 } else { 0 },
            message_ttl: (seed == 3).then_some(Duration::from_millis(2500)),
            dead_letter: dead_letter(false),
            delayed_retry: Some(DelayedRetry {
                on: RetryOn::All,
                min: HOUR,
                max: HOUR,
            }),
            ..Default::default()
        };
        let mut one_by_one = Harness::new(settings.clone());
        for (seq, meta) in stored.messages.iter() {
            let state = stored.delivery_states.get(seq);
            one_by_one.queue.states.restore(seq, meta, state, START);
        }
        let mut by_blocks = Harness::new(settings.clone());
        by_blocks.queue = Queue::new(settings, stored, Seq(count), START);

        for _ in 0..4 {
            by_blocks.queue.check_invariants();
            assert!(
                by_blocks.queue.upcoming().eq(one_by_one.queue.upcoming()),
                "seed {seed}"
            );
            let [left, right] = [&mut by_blocks, &mut one_by_one].map(|harness| {
                harness.advance();
                harness.wait(0);
                harness.wait(600);
                harness.take_output().dead
            });
            assert!(left == right, "seed {seed}");
        }
    }
}

#[test]
fn a_purge_waits_while_its_effects_are_not_carried_out() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.fill_deep(30_000, small);
    let Harness {
        queue,
        effects,
        now,
        ..
    } = &mut harness;
    queue.handle(client(1), QueueRequest::Purge, *now, effects);
    while queue.next_timeout().is_due(*now) {
        queue.advance(*now, &mut WorkBudget::for_turn(), effects);
        queue.resume_if_room(effects);
    }
    assert!(effects.len() <= MAX_WAITING_EFFECTS + SLICE);

    harness.advance();
    harness.wait(0);
    assert_eq!(harness.take_output().removed.len(), 30_000);
}
