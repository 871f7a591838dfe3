//! Runs random mixes of operations on a queue and on a naive model of one, which scans a list for everything.

use std::cmp::Reverse;

use super::*;
use crate::message::{DelayedRetry, RetryOn};

const GETTER: u64 = 1;
const CONSUMER: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Ready,
    Resting(u64),
    HeldBy(u64),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    seq: u64,
    bytes: u64,
    priority: Option<u8>,
    enqueued_at: u64,
    ttl: Option<u64>,
    returns: u32,
    place: Place,
}

#[derive(Default)]
struct Model {
    settings: QueueSettings,
    now: u64,
    entries: Vec<Entry>,
    next_seq: u64,
    prefetch_count: Option<usize>,
    handed: Vec<(u64, u64, bool)>,
    dead: Vec<(Seq, Reason)>,
    removed: Vec<Seq>,
}

impl Model {
    fn level(&self, entry: &Entry) -> u8 {
        let default = if self.settings.kind == QueueKind::Quorum {
            4
        } else {
            0
        };
        entry
            .priority
            .unwrap_or(default)
            .min(self.settings.max_priority)
    }

    fn has_expired(&self, entry: &Entry) -> bool {
        let mut ttls = entry
            .ttl
            .into_iter()
            .chain(self.settings.message_ttl.map(|ttl| ttl.as_millis() as u64));
        ttls.any(|ttl| ttl == 0 || self.now > entry.enqueued_at + ttl)
    }

    fn at(&self, place: impl Fn(Place) -> bool) -> Vec<Entry> {
        self.entries
            .iter()
            .copied()
            .filter(|entry| place(entry.place))
            .collect()
    }

    fn ready(&self) -> Vec<Entry> {
        let mut ready = self.at(|place| place == Place::Ready);
        ready.sort_by_key(|entry| (Reverse(self.level(entry)), entry.seq));
        ready
    }

    fn entry(&mut self, seq: u64) -> &mut Entry {
        self.entries
            .iter_mut()
            .find(|entry| entry.seq == seq)
            .unwrap()
    }

    fn exceeds(&self, more_count: u64, more_bytes: u64) -> bool {
        let (count, bytes) = self
            .ready()
            .iter()
            .fold((more_count, more_bytes), |sum, e| {
                (sum.0 + 1, sum.1 + e.bytes)
            });
        self.settings.max_length.is_some_and(|max| count > max)
            || self
                .settings
                .max_length_bytes
                .is_some_and(|max| bytes > max)
    }

    fn remove(&mut self, seq: u64, death: Option<Reason>) {
        self.entries.retain(|entry| entry.seq != seq);
        self.removed.push(Seq(seq));
        self.dead.extend(
            death
                .filter(|_| self.settings.dead_letter.is_some())
                .map(|reason| (Seq(seq), reason)),
        );
    }

    fn hand(&mut self, seq: u64, to: u64) {
        self.entry(seq).place = Place::HeldBy(to);
        let redelivered = self.entry(seq).returns > 0;
        self.handed.push((to, seq, redelivered));
    }

    fn consumer_has_room(&self) -> bool {
        self.prefetch_count
            .is_some_and(|count| self.at(|place| place == Place::HeldBy(CONSUMER)).len() < count)
    }

    fn publish(&mut self, bytes: u64, priority: Option<u8>, ttl: Option<u64>) -> bool {
        let resting_count = self.at(|place| matches!(place, Place::Resting(_))).len() as u64;
        let may_refuse = matches!(
            self.settings.overflow,
            Overflow::RejectPublish | Overflow::RejectPublishDlx
        );
        let is_refused = may_refuse && self.exceeds(resting_count + 1, bytes);
        if is_refused && self.settings.overflow == Overflow::RejectPublish {
            return false;
        }
        let seq = self.next_seq;
        self.next_seq += 1;
        self.entries.push(Entry {
            seq,
            bytes,
            priority,
            enqueued_at: self.now,
            ttl,
            returns: 0,
            place: Place::Ready,
        });
        if is_refused {
            self.remove(seq, Some(Reason::Maxlen));
        } else if self.consumer_has_room() {
            self.hand(seq, CONSUMER);
        }
        !is_refused
    }

    fn settle(&mut self, seq: u64, settlement: Settlement) {
        let returns = self.entry(seq).returns + 1;
        match settlement {
            Settlement::Acked => self.remove(seq, None),
            Settlement::Rejected => self.remove(seq, Some(Reason::Rejected)),
            Settlement::Released => self.entry(seq).place = Place::Ready,
            _ if self
                .settings
                .delivery_limit
                .is_some_and(|limit| returns > limit) =>
            {
                self.remove(seq, Some(Reason::DeliveryLimit));
            }
            _ => {
                let exempt = if settlement == Settlement::RequeuedAsFailed {
                    RetryOn::Returned
                } else {
                    RetryOn::Failed
                };
                let retry = self
                    .settings
                    .delayed_retry
                    .filter(|retry| retry.on != exempt);
                let until = retry.map(|retry| {
                    self.now + (retry.min * returns).min(retry.max).as_millis() as u64
                });
                *self.entry(seq) = Entry {
                    returns,
                    place: until.map_or(Place::Ready, Place::Resting),
                    ..*self.entry(seq)
                };
            }
        }
    }

    fn advance(&mut self) {
        for entry in self.at(|place| !matches!(place, Place::HeldBy(_))) {
            if self.has_expired(&entry) {
                self.remove(entry.seq, Some(Reason::Expired));
            } else if matches!(entry.place, Place::Resting(until) if self.now > until) {
                self.entry(entry.seq).place = Place::Ready;
            }
        }
        while let Some(head) = self.ready().first().filter(|_| self.consumer_has_room()) {
            self.hand(head.seq, CONSUMER);
        }
        while self.exceeds(0, 0) {
            let victim = match self.settings.overflow {
                Overflow::DropHead => self.ready()[0],
                Overflow::DropLowestPriority => self
                    .ready()
                    .into_iter()
                    .min_by_key(|e| (self.level(e), e.seq))
                    .unwrap(),
                Overflow::RejectPublish | Overflow::RejectPublishDlx => break,
            };
            self.remove(victim.seq, Some(Reason::Maxlen));
        }
    }
}

fn maybe<T>(random: &mut fastrand::Rng, value: impl FnOnce(&mut fastrand::Rng) -> T) -> Option<T> {
    (random.u8(..3) == 0).then(|| value(random))
}

fn settings(random: &mut fastrand::Rng, kind: QueueKind) -> QueueSettings {
    use Overflow::*;
    let ms = Duration::from_millis;
    QueueSettings {
        kind,
        max_priority: if kind == QueueKind::Quorum {
            31
        } else {
            random.choice([0, 1, 5, 255]).unwrap()
        },
        message_ttl: maybe(random, |random| ms(random.u64(..300))),
        max_length: maybe(random, |random| random.u64(..12)),
        max_length_bytes: maybe(random, |random| random.u64(..600)),
        overflow: random
            .choice([
                DropHead,
                DropLowestPriority,
                RejectPublish,
                RejectPublishDlx,
            ])
            .unwrap(),
        dead_letter: dead_letter(false).filter(|_| random.u8(..4) > 0),
        delivery_limit: maybe(random, |random| random.u32(..3)),
        delayed_retry: maybe(random, |random| DelayedRetry {
            on: random
                .choice([RetryOn::All, RetryOn::Failed, RetryOn::Returned])
                .unwrap(),
            min: ms(random.u64(1..40)),
            max: ms(random.u64(40..90)),
        }),
        ..QueueSettings::default()
    }
}

fn step(random: &mut fastrand::Rng, bench: &mut Bench, model: &mut Model) {
    use Settlement::*;
    match random.u8(..100) {
        0..40 => {
            let (bytes, priority) = (random.u64(..100), random.bool().then(|| random.u8(..8)));
            let ttl = maybe(random, |random| random.u64(..200));
            let meta = Meta::new(bytes as usize, 16)
                .with_priority(priority)
                .with_ttl(ttl.map(Duration::from_millis));
            assert_eq!(
                bench.publish(meta).accepted,
                model.publish(bytes, priority, ttl)
            );
        }
        40..52 => {
            let no_ack = random.bool();
            bench.ask(GETTER, QueueRequest::Get { no_ack });
            if let Some(head) = model.ready().first() {
                model.hand(head.seq, GETTER);
                no_ack.then(|| model.remove(head.seq, None));
            }
        }
        52..75 => {
            let held = random.choice(model.at(|place| matches!(place, Place::HeldBy(_))));
            let Some(Entry {
                seq,
                place: Place::HeldBy(holder),
                ..
            }) = held
            else {
                return;
            };
            let settlement = random
                .choice([Acked, Rejected, Requeued, RequeuedAsFailed, Released])
                .unwrap();
            bench.ask(
                holder,
                QueueRequest::Settle {
                    first: Seq(seq),
                    count: 1,
                    settlement,
                },
            );
            model.settle(seq, settlement);
        }
        75..80 if model.prefetch_count.take().is_some() => {
            bench.ask(CONSUMER, QueueRequest::Cancel)
        }
        75..80 => {
            let prefetch_count = *model.prefetch_count.insert(random.usize(1..5)) as u16;
            bench.ask(
                CONSUMER,
                QueueRequest::Consume(ConsumerOptions {
                    prefetch_count,
                    ..ConsumerOptions::default()
                }),
            );
        }
        80..83 => {
            let holder = random.choice([GETTER, CONSUMER]).unwrap();
            bench.ask(holder, QueueRequest::Release(RequeuedAsFailed));
            model.prefetch_count.take_if(|_| holder == CONSUMER);
            model
                .at(|place| place == Place::HeldBy(holder))
                .iter()
                .for_each(|entry| model.settle(entry.seq, RequeuedAsFailed));
        }
        83 => {
            bench.ask(GETTER, QueueRequest::Purge);
            model
                .at(|place| !matches!(place, Place::HeldBy(_)))
                .iter()
                .for_each(|entry| model.remove(entry.seq, None));
        }
        84 => {
            model.settings = settings(random, model.settings.kind);
            bench
                .queue
                .reconfigure(model.settings.clone(), &mut bench.effects);
            bench.advance();
        }
        _ => {
            bench.wait(random.u64(..40));
            model.now = bench.now.wall.0;
        }
    }
}

fn run(seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let kind = random
        .choice([QueueKind::Classic, QueueKind::Classic, QueueKind::Quorum])
        .unwrap();
    let mut model = Model {
        settings: settings(random, kind),
        now: START.wall.0,
        ..Model::default()
    };
    let mut bench = Bench::new(model.settings.clone());
    for number in 0..300 {
        step(random, &mut bench, &mut model);
        model.advance();
        let mut seen = bench.take();
        let handed: Vec<_> = seen
            .handed
            .iter()
            .map(|h| (serial_of(h.to), h.seq.0, h.redelivered))
            .collect();
        seen.dead.sort_by_key(|&(seq, _)| seq);
        model.dead.sort_by_key(|&(seq, _)| seq);
        seen.removed.sort();
        model.removed.sort();
        let ready: Vec<_> = bench.queue.upcoming().map(|seq| seq.0).collect();
        let model_ready: Vec<_> = model.ready().iter().map(|entry| entry.seq).collect();
        let expected = (
            model.handed.split_off(0),
            model.dead.split_off(0),
            model.removed.split_off(0),
            model_ready,
        );
        assert_eq!(
            (handed, seen.dead, seen.removed, ready),
            expected,
            "LEPUS_SEED={seed}, step {number}"
        );
    }
}

#[test]
fn queue_agrees_with_a_naive_model() {
    match std::env::var("LEPUS_SEED") {
        Ok(seed) => run(seed.parse().unwrap()),
        Err(_) => (0..400).for_each(run),
    }
}
