//! Runs random mixes of operations on a queue and on a naive model of one, which scans a list for
//! everything.

use std::cmp::Reverse;

use super::keys::{deduplication, key_settings, message};
use super::*;
use crate::message::{DelayedRetry, RetryOn};

const GETTER: u64 = 1;
const CONSUMER: u64 = 2;
/// How long a key is remembered, in the runs that do so.
const WINDOW_MS: u64 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Ready,
    Delayed(u64),
    UnackedBy(u64),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    seq: u64,
    bytes: u64,
    priority: Option<u8>,
    enqueued_at: u64,
    ttl: Option<u64>,
    requeue_count: u32,
    state: State,
    keys: Keys,
}

#[derive(Clone, Copy, Debug)]
struct Keys {
    id: Option<u64>,
    account: Option<u64>,
    is_moved: bool,
}

#[derive(Default)]
struct Model {
    settings: QueueSettings,
    now: u64,
    entries: Vec<Entry>,
    next_seq: u64,
    prefetch_count: Option<usize>,
    delivered: Vec<(u64, u64, bool)>,
    dead: Vec<(Seq, Reason)>,
    removed: Vec<Seq>,
    window_ms: u64,
    /// The ids of messages that have left, each with its enqueue time.
    remembered: Vec<(u64, u64)>,
    /// Each busy account's message that may be delivered. `None` if that has left since the last sync.
    heads: BTreeMap<u64, Option<u64>>,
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

    fn entries_where(&self, is_wanted: impl Fn(State) -> bool) -> Vec<Entry> {
        self.entries
            .iter()
            .copied()
            .filter(|entry| is_wanted(entry.state))
            .collect()
    }

    fn ready(&self) -> Vec<Entry> {
        let mut ready = self.entries_where(|state| state == State::Ready);
        ready.sort_by_key(|entry| (Reverse(self.level(entry)), entry.seq));
        ready
    }

    fn deliverable(&self) -> Vec<Entry> {
        let is_head = |entry: &Entry| {
            let head = entry.keys.account.and_then(|it| self.heads.get(&it));
            head.is_none_or(|head| *head == Some(entry.seq))
        };
        self.ready().into_iter().filter(is_head).collect()
    }

    /// Gives each account that is not busy its oldest message as its head.
    fn choose_heads(&mut self) {
        for entry in &self.entries {
            if let Some(account) = entry
                .keys
                .account
                .filter(|_| self.settings.order_by().is_some())
            {
                self.heads.entry(account).or_insert(Some(entry.seq));
            }
        }
    }

    fn sync(&mut self) {
        self.heads.retain(|_, head| head.is_some());
        self.choose_heads();
    }

    fn reconfigure(&mut self, settings: QueueSettings) {
        if settings.deduplication().is_none() {
            self.remembered.clear();
        }
        if settings.order_by().is_none() {
            self.heads.clear();
        }
        self.settings = settings;
        self.choose_heads();
    }

    fn is_duplicate(&self, keys: Keys) -> bool {
        let Some(id) = keys.id.filter(|_| self.settings.deduplication().is_some()) else {
            return false;
        };
        let newest = self.entries.iter().rfind(|entry| entry.keys.id == Some(id));
        if keys.is_moved {
            return newest.is_some_and(|entry| entry.state == State::Ready);
        }
        let is_remembered =
            |&(key, time): &(u64, u64)| key == id && self.now < time + self.window_ms;
        newest.is_some() || self.remembered.iter().any(is_remembered)
    }

    fn entry(&mut self, seq: u64) -> &mut Entry {
        self.entries
            .iter_mut()
            .find(|entry| entry.seq == seq)
            .unwrap()
    }

    fn would_exceed_limits(&self, more_count: u64, more_bytes: u64) -> bool {
        let ready = self.ready();
        let count = ready.len() as u64 + more_count;
        let bytes = ready.iter().map(|entry| entry.bytes).sum::<u64>() + more_bytes;
        self.settings.max_length.is_some_and(|max| count > max)
            || self
                .settings
                .max_length_bytes
                .is_some_and(|max| bytes > max)
    }

    fn remove(&mut self, seq: u64, death: Option<Reason>) {
        let Entry {
            keys, enqueued_at, ..
        } = *self.entry(seq);
        if self.settings.deduplication().is_some() {
            self.remembered.extend(keys.id.map(|id| (id, enqueued_at)));
        }
        for head in self.heads.values_mut() {
            head.take_if(|head| *head == seq);
        }
        self.entries.retain(|entry| entry.seq != seq);
        self.removed.push(Seq(seq));
        if let Some(reason) = death
            && self.settings.dead_letter.is_some()
        {
            self.dead.push((Seq(seq), reason));
        }
    }

    fn deliver(&mut self, seq: u64, to: u64) {
        self.entry(seq).state = State::UnackedBy(to);
        let redelivered = self.entry(seq).requeue_count > 0;
        self.delivered.push((to, seq, redelivered));
    }

    fn consumer_has_room(&self) -> bool {
        self.prefetch_count.is_some_and(|count| {
            self.entries_where(|state| state == State::UnackedBy(CONSUMER))
                .len()
                < count
        })
    }

    fn publish(
        &mut self,
        bytes: u64,
        priority: Option<u8>,
        ttl: Option<u64>,
        mut keys: Keys,
    ) -> bool {
        if self.is_duplicate(keys) {
            return true;
        }
        let delayed_count = self
            .entries_where(|state| matches!(state, State::Delayed(_)))
            .len() as u64;
        let may_refuse = matches!(
            self.settings.overflow,
            Overflow::RejectPublish | Overflow::RejectPublishDlx
        );
        let is_refused = may_refuse && self.would_exceed_limits(delayed_count + 1, bytes);
        if is_refused && self.settings.overflow == Overflow::RejectPublish {
            return false;
        }
        if is_refused {
            (keys.id, keys.account) = (None, None);
        }
        let seq = self.next_seq;
        self.entries.push(Entry {
            seq,
            bytes,
            priority,
            enqueued_at: self.now,
            ttl,
            requeue_count: 0,
            state: State::Ready,
            keys,
        });
        self.choose_heads();
        if is_refused {
            self.remove(seq, Some(Reason::Maxlen));
        } else if self.consumer_has_room() && !self.deliverable().is_empty() {
            self.deliver(seq, CONSUMER);
        }
        !is_refused
    }

    fn settle(&mut self, seq: u64, settlement: Settlement) {
        let requeue_count = self.entry(seq).requeue_count + 1;
        match settlement {
            Settlement::Acked => self.remove(seq, None),
            Settlement::Rejected => self.remove(seq, Some(Reason::Rejected)),
            Settlement::Released => self.entry(seq).state = State::Ready,
            _ if self
                .settings
                .delivery_limit
                .is_some_and(|limit| requeue_count > limit) =>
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
                    self.now + (retry.min * requeue_count).min(retry.max).as_millis() as u64
                });
                *self.entry(seq) = Entry {
                    requeue_count,
                    state: until.map_or(State::Ready, State::Delayed),
                    ..*self.entry(seq)
                };
                if self.settings.kind == QueueKind::Classic {
                    self.drop_one_over_limit();
                }
            }
        }
    }

    fn advance(&mut self) {
        for entry in self.entries_where(|state| !matches!(state, State::UnackedBy(_))) {
            if self.has_expired(&entry) {
                self.remove(entry.seq, Some(Reason::Expired));
            } else if matches!(entry.state, State::Delayed(until) if self.now > until) {
                self.entry(entry.seq).state = State::Ready;
            }
        }
        while let Some(head) = self
            .deliverable()
            .first()
            .filter(|_| self.consumer_has_room())
        {
            self.deliver(head.seq, CONSUMER);
        }
        while self.drop_one_over_limit() {}
    }

    fn drop_one_over_limit(&mut self) -> bool {
        if !self.would_exceed_limits(0, 0) {
            return false;
        }
        let victim = match self.settings.overflow {
            Overflow::DropHead => self.ready()[0],
            Overflow::DropLowestPriority => self
                .ready()
                .into_iter()
                .min_by_key(|entry| (self.level(entry), entry.seq))
                .unwrap(),
            Overflow::RejectPublish | Overflow::RejectPublishDlx => return false,
        };
        self.remove(victim.seq, Some(Reason::Maxlen));
        true
    }
}

fn maybe<T>(random: &mut fastrand::Rng, value: impl FnOnce(&mut fastrand::Rng) -> T) -> Option<T> {
    (random.u8(..3) == 0).then(|| value(random))
}

fn settings(random: &mut fastrand::Rng, kind: QueueKind, window_ms: u64) -> QueueSettings {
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
        survives_restart: true,
        keys: key_settings(
            maybe(random, |_| deduplication(ms(window_ms), u64::MAX)),
            random.u8(..3) == 0,
        ),
        ..QueueSettings::default()
    }
}

fn step(random: &mut fastrand::Rng, harness: &mut Harness, model: &mut Model) {
    use Settlement::*;
    match random.u8(..100) {
        0..40 => {
            let bytes = random.u64(..100);
            let priority = random.bool().then(|| random.u8(..8));
            let ttl = maybe(random, |random| random.u64(..200));
            let meta = Meta::new(bytes as usize, 16)
                .with_priority(priority)
                .with_ttl(ttl.map(Duration::from_millis));
            let keys = Keys {
                id: Some(random.u64(..25)).filter(|&id| id < 20),
                account: Some(random.u64(..5)).filter(|&account| account < 4),
                is_moved: random.u8(..10) == 0,
            };
            // Key records take numbers too.
            model.next_seq = harness.queue.next_seq().0;
            let stored = message(keys.id, keys.account, keys.is_moved);
            assert_eq!(
                harness.publish_stored(meta, stored).accepted,
                model.publish(bytes, priority, ttl, keys)
            );
        }
        // A get would wait for the sync.
        40..52 | 85..90 if model.heads.values().any(Option::is_none) => {
            harness.sync();
            model.sync();
        }
        40..52 => {
            let no_ack = random.bool() && model.settings.order_by().is_none();
            harness.request(GETTER, QueueRequest::Get { no_ack });
            if let Some(head) = model.deliverable().first() {
                model.deliver(head.seq, GETTER);
                if no_ack {
                    model.remove(head.seq, None);
                }
            }
        }
        52..75 => {
            let unacked =
                random.choice(model.entries_where(|state| matches!(state, State::UnackedBy(_))));
            let Some(Entry {
                seq,
                state: State::UnackedBy(serial),
                ..
            }) = unacked
            else {
                return;
            };
            let settlement = random
                .choice([Acked, Rejected, Requeued, RequeuedAsFailed, Released])
                .unwrap();
            harness.request(
                serial,
                QueueRequest::Settle {
                    first: Seq(seq),
                    count: 1,
                    settlement,
                },
            );
            model.settle(seq, settlement);
        }
        75..80 if model.prefetch_count.is_some() => {
            model.prefetch_count = None;
            harness.request(CONSUMER, QueueRequest::Cancel);
        }
        75..80 => {
            let prefetch_count = *model.prefetch_count.insert(random.usize(1..5)) as u16;
            harness.request(
                CONSUMER,
                QueueRequest::Consume(ConsumerOptions {
                    prefetch_count,
                    ..ConsumerOptions::default()
                }),
            );
        }
        80..83 => {
            let serial = random.choice([GETTER, CONSUMER]).unwrap();
            harness.request(serial, QueueRequest::Release(RequeuedAsFailed));
            if serial == CONSUMER {
                model.prefetch_count = None;
            }
            for entry in model.entries_where(|state| state == State::UnackedBy(serial)) {
                model.settle(entry.seq, RequeuedAsFailed);
            }
        }
        83 => {
            harness.request(GETTER, QueueRequest::Purge);
            for entry in model.entries_where(|state| !matches!(state, State::UnackedBy(_))) {
                model.remove(entry.seq, None);
            }
        }
        84 => {
            harness.sync();
            model.sync();
            model.advance();
            model.reconfigure(settings(random, model.settings.kind, model.window_ms));
            harness
                .queue
                .reconfigure(model.settings.clone(), &mut harness.effects);
            harness.advance();
            harness.wait(0);
        }
        _ => {
            harness.wait(random.u64(..40));
            model.now = harness.now.wall.0;
        }
    }
}

fn run(seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let kind = random
        .choice([QueueKind::Classic, QueueKind::Classic, QueueKind::Quorum])
        .unwrap();
    let window_ms = WINDOW_MS * random.u64(..2);
    let mut model = Model {
        settings: settings(random, kind, window_ms),
        window_ms,
        now: START.wall.0,
        ..Model::default()
    };
    let mut harness = Harness::new(model.settings.clone());
    for number in 0..300 {
        step(random, &mut harness, &mut model);
        model.advance();
        let mut output = harness.take_output();
        let delivered: Vec<_> = output
            .delivered
            .iter()
            .map(|dispatch| (serial_of(dispatch.to), dispatch.seq.0, dispatch.redelivered))
            .collect();
        output.dead.sort_by_key(|&(seq, _)| seq);
        model.dead.sort_by_key(|&(seq, _)| seq);
        output.removed.sort();
        model.removed.sort();
        let ready: Vec<_> = harness.queue.upcoming().map(|seq| seq.0).collect();
        let model_ready: Vec<_> = model.deliverable().iter().map(|entry| entry.seq).collect();
        harness.queue.check_invariants();
        assert_eq!(
            harness.queue.ready_count() as usize,
            model.ready().len(),
            "LEPUS_SEED={seed}, step {number}"
        );
        let expected = (
            model.delivered.split_off(0),
            model.dead.split_off(0),
            model.removed.split_off(0),
            model_ready,
        );
        assert_eq!(
            (delivered, output.dead, output.removed, ready),
            expected,
            "LEPUS_SEED={seed}, step {number}"
        );
    }
}

#[test]
fn queue_agrees_with_a_naive_model() {
    match std::env::var("LEPUS_SEED") {
        Ok(seed) => run(seed.parse().unwrap()),
        Err(_) => (0..800).for_each(run),
    }
}
