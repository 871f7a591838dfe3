//! Each node's publisher and consumer, and the audit of all that any of them has seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use lepus::cluster::queues::Manifest;
use lepus::message::{
    Client, ConnectionId, Delivery, Event, Message, Meta, Op, Outbox, Outcome, Reply, Seq, ShardId,
    Subscription,
};

use crate::node::QUEUE;

const MAX_UNCONFIRMED: usize = 20;

/// A publisher, and the message's number among its own.
type MessageId = (u64, u64);

/// The chances, at each step, that a node's clients publish and that they settle what they hold.
#[derive(Clone, Copy)]
pub struct Pace {
    pub publishing: f64,
    pub settling: f64,
}

pub struct Clients {
    name: u64,
    unconfirmed: BTreeSet<u64>,
    published_count: u64,
    credit_bytes: u64,
    consumer: Client,
    is_subscribed: bool,
    awaited_replies: usize,
    held: VecDeque<(Delivery, MessageId)>,
    /// For each publisher, the last message that this node got without the redelivered flag.
    last_fresh: HashMap<u64, u64>,
}

#[derive(Default)]
pub struct Audit {
    /// `None` until its publisher has a verdict.
    verdicts: BTreeMap<MessageId, Option<bool>>,
    seqs: BTreeMap<MessageId, Seq>,
    ids: HashMap<Seq, MessageId>,
    acked: BTreeSet<MessageId>,
    pub confirmed_count: u64,
}

impl Clients {
    pub fn new(name: u64) -> Self {
        Self {
            name,
            unconfirmed: BTreeSet::new(),
            published_count: 0,
            credit_bytes: 0,
            consumer: connection(2),
            is_subscribed: false,
            awaited_replies: 0,
            held: VecDeque::new(),
            last_fresh: HashMap::new(),
        }
    }

    pub fn are_answered(&self) -> bool {
        self.unconfirmed.is_empty() && self.credit_bytes == 0 && self.awaited_replies == 0
    }

    pub fn act(
        &mut self,
        pace: Pace,
        outbox: &mut Outbox,
        audit: &mut Audit,
        random: &mut fastrand::Rng,
    ) {
        if self.unconfirmed.len() < MAX_UNCONFIRMED && random.f64() < pace.publishing {
            (0..random.u8(1..4)).for_each(|_| self.publish(outbox, audit));
        }
        if random.f64() >= pace.settling {
            return;
        }
        if !self.is_subscribed || random.u8(..100) == 0 {
            self.resubscribe(outbox);
        }
        for (delivery, id) in self.held.drain(..) {
            let outcome = if random.u8(..10) == 0 {
                Outcome::Returned
            } else {
                Outcome::Acked
            };
            audit
                .acked
                .extend((outcome == Outcome::Acked).then_some(id));
            outbox.ask(
                self.consumer,
                QUEUE,
                Op::Settle {
                    first: delivery.seq,
                    count: 1,
                    outcome,
                },
            );
            outbox.ask(
                self.consumer,
                QUEUE,
                Op::Refill {
                    bytes: delivery.weight_bytes,
                },
            );
        }
    }

    pub fn handle_event(&mut self, to: Client, event: Event, message: &[u8], audit: &mut Audit) {
        match event {
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                for number in first..first + u64::from(count) {
                    assert!(
                        self.unconfirmed.remove(&number),
                        "a publish has one verdict"
                    );
                    audit.verdicts.insert((self.name, number), Some(accepted));
                    audit.confirmed_count += u64::from(accepted);
                }
            }
            Event::Credit { bytes } => self.credit_bytes -= bytes,
            Event::Deliver(delivery) => {
                let id = audit.note_delivery(delivery.seq, Message::read(message).body);
                if !delivery.redelivered {
                    assert!(
                        self.last_fresh.insert(id.0, id.1) < Some(id.1),
                        "{id:?} is out of order or not flagged"
                    );
                }
                self.held
                    .extend((to == self.consumer).then_some((delivery, id)));
            }
            Event::Reply(Reply::Done | Reply::Released) => self.awaited_replies -= 1,
            Event::Reply(Reply::Refused(_)) if to != self.consumer => self.awaited_replies -= 1,
            Event::Lapsed => {}
            _ => panic!("no client expects {event:?}"),
        }
    }

    fn publish(&mut self, outbox: &mut Outbox, audit: &mut Audit) {
        self.published_count += 1;
        let id = (self.name, self.published_count);
        let body = body_of(id);
        let message = Message {
            properties: &[0, 0],
            body: &body,
            ..Message::default()
        };
        self.credit_bytes += outbox
            .publish(
                connection(1),
                &message,
                Meta::new(body.len(), 13),
                &[QUEUE],
                id.1,
            )
            .cost_bytes;
        self.unconfirmed.insert(id.1);
        audit.verdicts.insert(id, None);
    }

    fn resubscribe(&mut self, outbox: &mut Outbox) {
        if std::mem::replace(&mut self.is_subscribed, true) {
            outbox.ask(self.consumer, QUEUE, Op::Release(Outcome::Failed));
            self.awaited_replies += 1;
        }
        self.held.clear();
        self.consumer.connection.serial += 1;
        outbox.ask(
            self.consumer,
            QUEUE,
            Op::Consume(Subscription {
                prefetch_count: 16,
                ..Subscription::default()
            }),
        );
        self.awaited_replies += 1;
    }
}

impl Audit {
    fn note_delivery(&mut self, seq: Seq, body: &[u8]) -> MessageId {
        let word = |at: usize| u64::from_le_bytes(body[at..at + 8].try_into().unwrap());
        let id = (word(0), word(8));
        assert!(
            self.verdicts.contains_key(&id) && body == body_of(id),
            "{id:?} was never published"
        );
        assert_eq!(
            *self.seqs.entry(id).or_insert(seq),
            seq,
            "{id:?} was enqueued twice"
        );
        assert_eq!(
            *self.ids.entry(seq).or_insert(id),
            id,
            "{seq:?} was delivered before it was committed"
        );
        id
    }

    /// Checks that a replica has every message that was delivered and never acknowledged.
    pub fn check_backlog(&self, messages: &Manifest) {
        let owed = self.seqs.iter().filter(|(id, _)| !self.acked.contains(id));
        owed.for_each(|(id, &seq)| {
            assert!(
                messages.contains(seq),
                "{id:?} is gone, and nobody acknowledged it"
            )
        });
    }

    /// Call it once the queue is empty.
    pub fn close(&self) {
        for (id, verdict) in &self.verdicts {
            assert!(
                *verdict != Some(true) || self.acked.contains(id),
                "{id:?} was confirmed and is lost"
            );
            assert!(
                *verdict != Some(false) || !self.seqs.contains_key(id),
                "{id:?} was refused and delivered"
            );
        }
        for ((earlier, its_seq), (later, seq)) in self.seqs.iter().zip(self.seqs.iter().skip(1)) {
            assert!(
                earlier.0 != later.0 || its_seq < seq,
                "{later:?} overtook {earlier:?}"
            );
        }
    }
}

fn connection(serial: u64) -> Client {
    ConnectionId {
        shard: ShardId(0),
        serial,
    }
    .into()
}

fn body_of((publisher, number): MessageId) -> Vec<u8> {
    [publisher.to_le_bytes(), number.to_le_bytes()]
        .concat()
        .repeat(1 + (number * 7 % 23) as usize)
}
