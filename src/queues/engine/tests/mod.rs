//! A queue on a bench: its effects are carried out at once, and time jumps.

mod bulk_work;
mod clock;
mod damage;
mod dead_letters;
mod model;

use std::time::Duration;

use super::*;
use crate::base::{Address, ConnectionId, ShardId};
use crate::message::{ConsumerOptions, DeadLetter, QueueKind, Refusal};

const START: Now = Now::from_millis(1_000_000);

/// What one queue may do in a turn that it has to itself.
const SLICE: usize = budget::TURN_STEPS as usize / 2;

struct Bench {
    queue: Queue,
    now: Now,
    effects: Effects,
    /// What becomes of each dead letter.
    forward: Box<dyn Fn(Seq) -> DeadLetterResult>,
    seen: Seen,
}

/// What has come out of the queue.
#[derive(Debug, Default)]
struct Seen {
    handed: Vec<Dispatch>,
    dead: Vec<(Seq, Reason)>,
    removed: Vec<Seq>,
    told: Vec<(ConsumerAddress, Event)>,
    deletions: usize,
    drained: usize,
}

fn client(serial: u64) -> ConsumerAddress {
    ConnectionId {
        shard: ShardId(0),
        serial,
    }
    .into()
}

fn serial_of(client: ConsumerAddress) -> u64 {
    match client.owner {
        Address::Connection { serial, .. } => serial,
        other => panic!("{other:?} is no connection"),
    }
}

fn dead_letter(at_least_once: bool) -> Option<DeadLetter> {
    Some(DeadLetter {
        exchange: "dlx".into(),
        routing_key: None,
        at_least_once,
    })
}

impl Bench {
    fn new(settings: QueueSettings) -> Self {
        let queue = Queue::new(settings, Stored::default(), Seq(0), START);
        Self {
            queue,
            now: START,
            effects: Effects::new(),
            forward: Box::new(|_| DeadLetterResult::Finished),
            seen: Seen::default(),
        }
    }

    fn publish(&mut self, meta: Meta) -> Admission {
        let admission = self.queue.enqueue(meta, self.now, &mut self.effects);
        self.advance();
        admission
    }

    fn fill(&mut self, count: usize, meta: Meta) {
        (0..count).for_each(|_| _ = self.publish(meta));
    }

    fn ask(&mut self, serial: u64, op: QueueRequest) {
        self.queue
            .handle(client(serial), op, self.now, &mut self.effects);
        self.advance();
    }

    /// Lets time pass, and wakes the queue only if it asked for that.
    fn wait(&mut self, ms: u64) {
        self.now = self.now + Duration::from_millis(ms);
        while self.queue.next_timeout().is_due(self.now) {
            self.advance();
        }
    }

    fn advance(&mut self) {
        self.queue
            .advance(self.now, &mut WorkBudget::for_turn(), &mut self.effects);
        while let Some(DeadMessage { seq, reason, .. }) = self.queue.next_dead_letter() {
            self.queue.mark_dead_letter_sent();
            self.seen.dead.push((seq, reason));
            let result = (self.forward)(seq);
            self.queue
                .handle_dead_letter_result(seq, reason, result, self.now, &mut self.effects);
        }
        while let Some(effect) = self.effects.pop_front() {
            match effect {
                Effect::Deliver(dispatch) => {
                    self.seen
                        .removed
                        .extend(dispatch.settled.then_some(dispatch.seq));
                    self.seen.handed.push(dispatch);
                }
                Effect::Remove(seq) => self.seen.removed.push(seq),
                Effect::SaveDeliveryState(..) => {}
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    self.seen.told.push((to, event))
                }
                Effect::Delete => self.seen.deletions += 1,
                Effect::Drained => self.seen.drained += 1,
            }
        }
    }

    fn take(&mut self) -> Seen {
        std::mem::take(&mut self.seen)
    }

    fn takers(&mut self) -> Vec<u64> {
        self.take()
            .handed
            .iter()
            .map(|dispatch| serial_of(dispatch.to))
            .collect()
    }
}

fn small() -> Meta {
    Meta::new(1, 16)
}

#[test]
fn a_consumer_whose_socket_is_behind_gets_nothing_until_it_is_refilled() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.ask(
        1,
        QueueRequest::Consume(ConsumerOptions {
            no_ack: true,
            ..ConsumerOptions::default()
        }),
    );
    bench.fill(5, Meta::new(300 << 10, 16));
    let handed = bench.take().handed;
    assert_eq!(handed.len(), 2);
    bench.ask(
        1,
        QueueRequest::WindowUpdate {
            bytes: handed[0].weight_bytes,
        },
    );
    assert_eq!(bench.takers(), [1]);
}

#[test]
fn a_higher_priority_takes_over_a_quorum_queue_once_the_active_consumer_has_settled() {
    let mut bench = Bench::new(QueueSettings {
        kind: QueueKind::Quorum,
        single_active_consumer: true,
        ..<_>::default()
    });
    bench.ask(1, QueueRequest::Consume(ConsumerOptions::default()));
    bench.publish(small());
    bench.ask(
        2,
        QueueRequest::Consume(ConsumerOptions {
            priority: 5,
            ..ConsumerOptions::default()
        }),
    );
    bench.publish(small());
    assert_eq!(bench.takers(), [1]);
    bench.ask(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 1,
            settlement: Settlement::Acked,
        },
    );
    assert_eq!(bench.takers(), [2]);
}

#[test]
fn a_borrower_asks_once_and_uses_no_more_than_its_loan() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.ask(
        1,
        QueueRequest::Consume(ConsumerOptions {
            uses_global_prefetch: true,
            ..ConsumerOptions::default()
        }),
    );
    bench.take();
    bench.fill(3, small());
    assert_eq!(bench.take().told, [(client(1), Event::PrefetchWanted)]);
    bench.ask(1, QueueRequest::GrantCredit { count: 2 });
    let seen = bench.take();
    assert_eq!(
        (seen.handed.len(), seen.told),
        (2, vec![(client(1), Event::PrefetchWanted)])
    );
}

#[test]
fn a_mass_expiry_is_done_in_slices() {
    let mut bench = Bench::new(QueueSettings {
        message_ttl: Some(Duration::from_secs(1)),
        ..<_>::default()
    });
    bench.fill(3 * SLICE, small());
    bench.now = bench.now + Duration::from_secs(2);
    bench.advance();
    assert!((1..=SLICE).contains(&bench.take().removed.len()));
    bench.wait(0);
    assert_eq!(bench.queue.ready_count(), 0);
}

#[test]
fn a_mass_requeue_keeps_the_order_and_is_answered_when_it_is_done() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.fill(3 * SLICE + 1, small());
    (0..3 * SLICE).for_each(|_| bench.ask(1, QueueRequest::Get { no_ack: false }));
    bench.take();
    bench.ask(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
    assert_eq!(bench.take().told, []);
    bench.ask(
        2,
        QueueRequest::Consume(ConsumerOptions {
            prefetch_count: 3,
            ..ConsumerOptions::default()
        }),
    );
    bench.wait(0);
    let seen = bench.take();
    assert!(seen.handed.iter().map(|dispatch| dispatch.seq.0).eq(0..3));
    assert!(
        seen.told
            .contains(&(client(1), Event::Reply(Reply::Released)))
    );
}

#[test]
fn at_least_once_keeps_a_dead_letter_until_a_target_takes_it() {
    let settings = QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(true),
        ..<_>::default()
    };
    let mut bench = Bench::new(settings);
    bench.forward = Box::new(|_| DeadLetterResult::Blocked(Blockage::default()));
    bench.publish(small());
    bench.wait(1000);
    let seen = bench.take();
    assert_eq!((seen.dead.len(), seen.removed.len()), (2, 0));
    bench.forward = Box::new(|_| DeadLetterResult::Finished);
    bench.wait(1000);
    assert_eq!(
        (bench.take().removed, bench.queue.next_timeout()),
        (vec![Seq(0)], Deadline::NEVER)
    );
}

#[test]
fn the_last_cancel_of_an_auto_delete_queue_is_answered_when_the_queue_is_gone() {
    let mut bench = Bench::new(QueueSettings {
        auto_delete: true,
        ..<_>::default()
    });
    bench.ask(1, QueueRequest::Consume(ConsumerOptions::default()));
    bench.take();
    bench.ask(1, QueueRequest::Cancel);
    bench.ask(2, QueueRequest::Describe);
    bench.wait(1000);
    let seen = bench.take();
    assert_eq!((seen.deletions, seen.told.len()), (2, 0));
    bench.queue.close(bench.now, &mut bench.effects);
    assert_eq!(
        bench.effects,
        [reply(client(1), Reply::Done), reply(client(2), Reply::Gone)]
    );
}

#[test]
fn a_deleted_queue_still_sends_on_all_its_dead_letters() {
    let mut bench = Bench::new(QueueSettings {
        dead_letter: dead_letter(false),
        ..<_>::default()
    });
    bench.ask(1, QueueRequest::Consume(ConsumerOptions::default()));
    bench.fill(2 * SLICE, small());
    bench.ask(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 2 * SLICE as u32,
            settlement: Settlement::Rejected,
        },
    );
    bench.queue.close(bench.now, &mut bench.effects);
    assert!(!bench.queue.is_drained());
    (0..SLICE).for_each(|_| bench.advance());
    assert_eq!(
        (bench.take().dead.len(), bench.queue.is_drained()),
        (2 * SLICE, true)
    );
}

#[test]
fn a_request_sees_the_whole_of_a_mass_requeue_that_came_before_it() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.fill(2 * SLICE, small());
    (0..2 * SLICE).for_each(|_| bench.ask(1, QueueRequest::Get { no_ack: false }));
    let requeue = QueueRequest::Settle {
        first: Seq(0),
        count: 2 * SLICE as u32,
        settlement: Settlement::Requeued,
    };
    for op in [
        requeue,
        QueueRequest::Delete {
            if_unused: false,
            if_empty: true,
        },
        QueueRequest::Purge,
    ] {
        bench
            .queue
            .handle(client(1), op, bench.now, &mut bench.effects);
    }
    bench.wait(0);
    let replies = [
        Reply::Refused(Refusal::NotEmpty),
        Reply::Removed(2 * SLICE as u32),
    ];
    assert_eq!(
        bench.take().told,
        replies.map(|reply| (client(1), Event::Reply(reply)))
    );
}

#[test]
fn a_borrower_that_is_at_its_own_prefetch_asks_for_no_loan() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.ask(
        1,
        QueueRequest::Consume(ConsumerOptions {
            uses_global_prefetch: true,
            prefetch_count: 1,
            ..ConsumerOptions::default()
        }),
    );
    bench.fill(3, small());
    bench.take();
    bench.ask(1, QueueRequest::GrantCredit { count: 1 });
    assert_eq!(bench.take().told, []);
    bench.ask(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 1,
            settlement: Settlement::Acked,
        },
    );
    assert_eq!(bench.take().told, [(client(1), Event::PrefetchWanted)]);
}

#[test]
fn a_refused_dead_letter_does_not_hold_up_the_others() {
    let settings = QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(true),
        ..<_>::default()
    };
    let mut bench = Bench::new(settings);
    bench.forward = Box::new(|_| DeadLetterResult::Blocked(Blockage::default()));
    bench.publish(Meta::new(1 << 20, 16));
    bench.forward = Box::new(|_| DeadLetterResult::Finished);
    bench.publish(small());
    assert_eq!(bench.take().removed, [Seq(1)]);
}

#[test]
fn a_message_that_was_never_sent_comes_again_flagged_and_uncounted() {
    let mut bench = Bench::new(QueueSettings {
        delivery_limit: Some(0),
        ..QueueSettings::default()
    });
    bench.fill(1, small());
    bench.ask(1, QueueRequest::Get { no_ack: false });
    bench.ask(1, QueueRequest::Release(Settlement::Unsent));
    bench.take();

    bench.ask(2, QueueRequest::Get { no_ack: false });
    let handed = bench.take().handed;
    assert!(handed[0].redelivered);
    assert_eq!(handed[0].delivery_count, 0);
}
