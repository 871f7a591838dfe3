//! Tests of one queue alone. The harness carries out its effects at once, and time jumps.

mod bulk_work;
mod clock;
mod damage;
mod dead_letters;
mod depth;
mod keys;
mod model;

use std::collections::BTreeMap;
use std::time::Duration;

use super::*;
use crate::base::{Address, ConnectionId, SeqSet, ShardId};
use crate::message::{
    ConsumerOptions, DeadLetter, Overflow, QueueKind, Refusal, Reply, Settlement,
};

const START: Now = Now::from_millis(1_000_000);

/// What one queue may do in a turn that it has to itself.
const SLICE: usize = budget::TURN_STEPS as usize / 2;

struct Harness {
    queue: Queue,
    now: Now,
    effects: Effects,
    /// What becomes of each dead letter.
    dead_letter_result: Box<dyn Fn(Seq) -> DeadLetterResult>,
    output: Output,
    /// The messages that were published with their stored form, and the key records.
    bodies: BTreeMap<Seq, Vec<u8>>,
    key_records: SeqSet,
    /// The last that the queue has asked to have synced.
    unsynced_departures: Option<Departures>,
}

/// What has come out of the queue.
#[derive(Debug, Default)]
struct Output {
    delivered: Vec<Dispatch>,
    dead: Vec<(Seq, Reason)>,
    removed: Vec<Seq>,
    events: Vec<(ClientAddress, Event)>,
    deletions: usize,
    drained: usize,
}

fn client(serial: u64) -> ClientAddress {
    ConnectionId {
        shard: ShardId(0),
        serial,
    }
    .into()
}

fn serial_of(client: ClientAddress) -> u64 {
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

impl Harness {
    fn new(settings: QueueSettings) -> Self {
        let queue = Queue::new(settings, Stored::default(), Seq(0), START);
        Self {
            queue,
            now: START,
            effects: Effects::new(),
            dead_letter_result: Box::new(|_| DeadLetterResult::Finished),
            output: Output::default(),
            bodies: BTreeMap::new(),
            key_records: SeqSet::default(),
            unsynced_departures: None,
        }
    }

    fn publish(&mut self, meta: Meta) -> Admission {
        let admission = self.queue.enqueue(meta, self.now, &mut self.effects);
        self.advance();
        admission
    }

    /// A duplicate is accepted, and gets no number.
    fn publish_stored(&mut self, meta: Meta, stored: Vec<u8>) -> Admission {
        let keys = self.queue.has_keys().then(|| self.queue.keys_of(&stored));
        let check = |keys| {
            self.queue
                .check_for_duplicate(keys, self.now, &mut self.effects)
        };
        if keys.and_then(check).is_some() {
            return Admission {
                accepted: true,
                seq: None,
            };
        }
        let admission = self
            .queue
            .enqueue_with_keys(meta, keys, self.now, &mut self.effects);
        self.bodies.extend(admission.seq.map(|seq| (seq, stored)));
        self.advance();
        admission
    }

    /// Makes all effects so far durable.
    fn sync(&mut self) {
        if let Some(departures) = self.unsynced_departures.take() {
            self.queue.handle_durable_departures(departures, self.now);
            self.wait(0);
        }
    }

    fn fill(&mut self, count: usize, meta: Meta) {
        for _ in 0..count {
            self.publish(meta);
        }
    }

    fn request(&mut self, serial: u64, request: QueueRequest) {
        self.queue
            .handle(client(serial), request, self.now, &mut self.effects);
        self.advance();
    }

    /// Takes messages with `basic.get`, and leaves them unacked.
    fn get_many(&mut self, serial: u64, count: usize) {
        for _ in 0..count {
            self.request(serial, QueueRequest::Get { no_ack: false });
        }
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
        if self.queue.is_reading_keys() {
            let read = |seq, visit: &mut dyn FnMut(&[u8])| {
                self.bodies.get(&seq).map(|stored| visit(stored)).is_some()
            };
            let budget = &mut WorkBudget::for_turn();
            self.queue
                .read_keys(read, true, self.now, budget, &mut self.effects);
        }
        while let Some(record) = self.queue.take_new_key_record() {
            let seq = self.queue.insert_key_record(record.meta, record.coverage);
            self.key_records.insert(seq);
            self.bodies.insert(seq, record.stored);
        }
        let old_removed_count = self.output.removed.len();
        while let Some(DeadMessage { seq, reason, .. }) = self.queue.next_dead_letter() {
            self.queue.mark_dead_letter_sent();
            self.output.dead.push((seq, reason));
            let result = (self.dead_letter_result)(seq);
            self.queue
                .handle_dead_letter_result(seq, reason, result, self.now, &mut self.effects);
        }
        while let Some(effect) = self.effects.pop_front() {
            match effect {
                Effect::Deliver(dispatch) => {
                    if dispatch.no_ack {
                        self.output.removed.push(dispatch.seq);
                    }
                    self.output.delivered.push(dispatch);
                }
                Effect::Remove(seq) if self.key_records.remove(seq) => _ = self.bodies.remove(&seq),
                Effect::Remove(seq) => self.output.removed.push(seq),
                Effect::RemoveRange { first, end } => {
                    self.output.removed.extend((first.0..end.0).map(Seq))
                }
                Effect::SaveDeliveryState(..)
                | Effect::SendScanned { .. }
                | Effect::MakeDurable(_) => {}
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    self.output.events.push((to, event))
                }
                Effect::SyncDepartures(departures) => self.unsynced_departures = Some(departures),
                Effect::Delete => self.output.deletions += 1,
                Effect::Drained => self.output.drained += 1,
            }
        }
        for seq in &self.output.removed[old_removed_count..] {
            self.bodies.remove(seq);
        }
        self.queue.resume_if_room(&self.effects);
    }

    fn take_output(&mut self) -> Output {
        std::mem::take(&mut self.output)
    }

    fn recipients(&mut self) -> Vec<u64> {
        self.take_output()
            .delivered
            .iter()
            .map(|dispatch| serial_of(dispatch.to))
            .collect()
    }
}

fn small() -> Meta {
    Meta::new(1, 16)
}

#[test]
fn a_consumer_whose_window_is_full_gets_nothing_until_a_window_update() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.request(
        1,
        QueueRequest::Consume(ConsumerOptions {
            no_ack: true,
            ..ConsumerOptions::default()
        }),
    );
    harness.fill(5, Meta::new(300 << 10, 16));
    let delivered = harness.take_output().delivered;
    assert_eq!(delivered.len(), 2);
    harness.request(
        1,
        QueueRequest::WindowUpdate {
            bytes: delivered[0].weight_bytes,
        },
    );
    assert_eq!(harness.recipients(), [1]);
}

#[test]
fn a_higher_priority_takes_over_a_quorum_queue_once_the_active_consumer_has_settled() {
    let mut harness = Harness::new(QueueSettings {
        kind: QueueKind::Quorum,
        single_active_consumer: true,
        ..Default::default()
    });
    harness.request(1, QueueRequest::Consume(ConsumerOptions::default()));
    harness.publish(small());
    harness.request(
        2,
        QueueRequest::Consume(ConsumerOptions {
            priority: 5,
            ..ConsumerOptions::default()
        }),
    );
    harness.publish(small());
    assert_eq!(harness.recipients(), [1]);
    harness.request(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 1,
            settlement: Settlement::Acked,
        },
    );
    assert_eq!(harness.recipients(), [2]);
}

#[test]
fn a_consumer_asks_once_for_credit_and_uses_no_more_than_it_is_granted() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.request(
        1,
        QueueRequest::Consume(ConsumerOptions {
            uses_global_prefetch: true,
            ..ConsumerOptions::default()
        }),
    );
    harness.take_output();
    harness.fill(3, small());
    assert_eq!(
        harness.take_output().events,
        [(client(1), Event::PrefetchWanted)]
    );
    harness.request(1, QueueRequest::GrantCredit { count: 2 });
    let output = harness.take_output();
    assert_eq!(
        (output.delivered.len(), output.events),
        (2, vec![(client(1), Event::PrefetchWanted)])
    );
}

#[test]
fn a_mass_expiry_is_done_in_slices() {
    let mut harness = Harness::new(QueueSettings {
        message_ttl: Some(Duration::from_secs(1)),
        ..Default::default()
    });
    harness.fill(3 * SLICE, small());
    harness.now = harness.now + Duration::from_secs(2);
    harness.advance();
    assert!((1..=SLICE).contains(&harness.take_output().removed.len()));
    harness.wait(0);
    assert_eq!(harness.queue.ready_count(), 0);
}

#[test]
fn a_mass_requeue_keeps_the_order_and_is_answered_when_it_is_done() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.fill(3 * SLICE + 1, small());
    harness.get_many(1, 3 * SLICE);
    harness.take_output();
    harness.request(1, QueueRequest::Release(Settlement::RequeuedAsFailed));
    assert_eq!(harness.take_output().events, []);
    harness.request(
        2,
        QueueRequest::Consume(ConsumerOptions {
            prefetch_count: 3,
            ..ConsumerOptions::default()
        }),
    );
    harness.wait(0);
    let output = harness.take_output();
    assert!(
        output
            .delivered
            .iter()
            .map(|dispatch| dispatch.seq.0)
            .eq(0..3)
    );
    assert!(
        output
            .events
            .contains(&(client(1), Event::Reply(Reply::Released)))
    );
}

#[test]
fn at_least_once_keeps_a_dead_letter_until_a_target_takes_it() {
    let settings = QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(true),
        ..Default::default()
    };
    let mut harness = Harness::new(settings);
    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Blocked(Blockage::default()));
    harness.publish(small());
    harness.wait(1000);
    let output = harness.take_output();
    assert_eq!((output.dead.len(), output.removed.len()), (2, 0));
    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Finished);
    harness.wait(1000);
    assert_eq!(
        (harness.take_output().removed, harness.queue.next_timeout()),
        (vec![Seq(0)], Deadline::NEVER)
    );
}

#[test]
fn the_last_cancel_of_an_auto_delete_queue_is_answered_when_the_queue_is_gone() {
    let mut harness = Harness::new(QueueSettings {
        auto_delete: true,
        ..Default::default()
    });
    harness.request(1, QueueRequest::Consume(ConsumerOptions::default()));
    harness.take_output();
    harness.request(1, QueueRequest::Cancel);
    harness.request(2, QueueRequest::Describe);
    harness.wait(1000);
    let output = harness.take_output();
    assert_eq!((output.deletions, output.events.len()), (2, 0));
    harness.queue.close(harness.now, &mut harness.effects);
    assert_eq!(
        harness.effects,
        [
            Effect::reply(client(1), Reply::Done),
            Effect::reply(client(2), Reply::Gone)
        ]
    );
}

#[test]
fn a_deleted_queue_still_sends_on_all_its_dead_letters() {
    let mut harness = Harness::new(QueueSettings {
        dead_letter: dead_letter(false),
        ..Default::default()
    });
    harness.request(1, QueueRequest::Consume(ConsumerOptions::default()));
    harness.fill(2 * SLICE, small());
    harness.request(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 2 * SLICE as u32,
            settlement: Settlement::Rejected,
        },
    );
    harness.queue.close(harness.now, &mut harness.effects);
    assert!(!harness.queue.is_drained());
    for _ in 0..SLICE {
        harness.advance();
    }
    assert_eq!(
        (harness.take_output().dead.len(), harness.queue.is_drained()),
        (2 * SLICE, true)
    );
}

#[test]
fn a_request_sees_the_whole_of_a_mass_requeue_that_came_before_it() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.fill(2 * SLICE, small());
    harness.get_many(1, 2 * SLICE);
    let requeue = QueueRequest::Settle {
        first: Seq(0),
        count: 2 * SLICE as u32,
        settlement: Settlement::Requeued,
    };
    for request in [
        requeue,
        QueueRequest::Delete {
            if_unused: false,
            if_empty: true,
        },
        QueueRequest::Purge,
    ] {
        harness
            .queue
            .handle(client(1), request, harness.now, &mut harness.effects);
    }
    harness.wait(0);
    let replies = [
        Reply::Refused(Refusal::NotEmpty),
        Reply::Removed(2 * SLICE as u32),
    ];
    assert_eq!(
        harness.take_output().events,
        replies.map(|reply| (client(1), Event::Reply(reply)))
    );
}

#[test]
fn a_consumer_that_is_at_its_own_prefetch_asks_for_no_credit() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.request(
        1,
        QueueRequest::Consume(ConsumerOptions {
            uses_global_prefetch: true,
            prefetch_count: 1,
            ..ConsumerOptions::default()
        }),
    );
    harness.fill(3, small());
    harness.take_output();
    harness.request(1, QueueRequest::GrantCredit { count: 1 });
    assert_eq!(harness.take_output().events, []);
    harness.request(
        1,
        QueueRequest::Settle {
            first: Seq(0),
            count: 1,
            settlement: Settlement::Acked,
        },
    );
    assert_eq!(
        harness.take_output().events,
        [(client(1), Event::PrefetchWanted)]
    );
}

#[test]
fn a_refused_dead_letter_does_not_hold_up_the_others() {
    let settings = QueueSettings {
        max_length: Some(0),
        dead_letter: dead_letter(true),
        ..Default::default()
    };
    let mut harness = Harness::new(settings);
    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Blocked(Blockage::default()));
    harness.publish(Meta::new(1 << 20, 16));
    harness.dead_letter_result = Box::new(|_| DeadLetterResult::Finished);
    harness.publish(small());
    assert_eq!(harness.take_output().removed, [Seq(1)]);
}

#[test]
fn a_message_that_was_never_sent_comes_again_flagged_and_uncounted() {
    let mut harness = Harness::new(QueueSettings {
        delivery_limit: Some(0),
        ..QueueSettings::default()
    });
    harness.fill(1, small());
    harness.request(1, QueueRequest::Get { no_ack: false });
    harness.request(1, QueueRequest::Release(Settlement::Unsent));
    harness.take_output();

    harness.request(2, QueueRequest::Get { no_ack: false });
    let delivered = harness.take_output().delivered;
    assert!(delivered[0].redelivered);
    assert_eq!(delivered[0].delivery_count, 0);
}
