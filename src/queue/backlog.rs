//! A queue's messages, and the order and deadlines of those that wait. A message that is neither ready nor resting is
//! *out*: with a client, or on its way to a dead-letter exchange. It keeps its place for when it comes back.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use super::deadlines::Deadlines;
use super::levels::Levels;
use crate::message::{Meta, QueueKind, QueueSettings, Seq, SeqMap, SeqSet, Timestamp};

/// The level of a quorum queue's messages that name no priority.
const DEFAULT_QUORUM_PRIORITY: u8 = 4;

#[derive(Debug)]
pub struct Backlog {
    rules: Rules,
    metas: SeqMap<Meta>,
    ready: Levels,
    ready_bytes: u64,
    /// The lowest and the highest level that a message has come in at.
    levels_seen: (u8, u8),
    /// When each ready message with a TTL of its own expires. The queue's TTL needs no index: it takes the oldest first.
    deadlines: Deadlines,
    /// The returned messages that sit out a retry delay: when each wakes, and when its delay ends. It wakes sooner if
    /// it expires sooner.
    resting: BTreeMap<(Timestamp, Seq), Timestamp>,
}

/// The settings that give a message its level and its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Rules {
    max_priority: u8,
    default_priority: u8,
    message_ttl: Option<Duration>,
}

impl Backlog {
    /// A backlog in which all of `metas` are out.
    pub fn new(settings: &QueueSettings, metas: SeqMap<Meta>) -> Self {
        Self {
            rules: Rules::of(settings),
            metas,
            ready: Levels::default(),
            ready_bytes: 0,
            levels_seen: (u8::MAX, 0),
            deadlines: Deadlines::default(),
            resting: BTreeMap::new(),
        }
    }

    pub fn ready_count(&self) -> u64 {
        self.ready.len()
    }

    pub fn ready_bytes(&self) -> u64 {
        self.ready_bytes
    }

    pub fn resting_count(&self) -> u64 {
        self.resting.len() as u64
    }

    pub fn mixes_priorities(&self) -> bool {
        self.levels_seen.0 < self.levels_seen.1
    }

    pub fn meta(&self, seq: Seq) -> Meta {
        self.metas
            .get(seq)
            .expect("a message keeps its entry until it is forgotten")
    }

    pub fn in_delivery_order(&self) -> impl Iterator<Item = Seq> {
        self.ready.iter()
    }

    pub fn oldest_enqueued_at(&self) -> Option<Timestamp> {
        self.ready.oldest().map(|seq| self.meta(seq).enqueued_at())
    }

    /// Adds a message that is out.
    #[inline]
    pub fn add(&mut self, seq: Seq, meta: Meta) {
        self.note_level(meta);
        self.metas.insert(seq, meta);
    }

    #[inline]
    pub fn note_level(&mut self, meta: Meta) {
        let ((lowest, highest), level) = (self.levels_seen, self.rules.level(meta));
        self.levels_seen = (lowest.min(level), highest.max(level));
    }

    /// Drops a message that is out.
    pub fn forget(&mut self, seq: Seq) -> Meta {
        self.metas.remove(seq).expect("a message is forgotten once")
    }

    /// Puts a message that is out in its place among the ready.
    pub fn make_ready(&mut self, seq: Seq, meta: Meta) {
        self.ready.insert(self.rules.level(meta), seq);
        self.ready_bytes += meta.body_bytes();
        self.deadlines.insert(seq, meta);
    }

    /// Makes every message ready for which `is_ready` holds. All must be out.
    pub fn make_ready_where(&mut self, is_ready: impl Fn(Seq) -> bool) {
        let metas = mem::take(&mut self.metas);
        metas
            .iter()
            .filter(|&(seq, _)| is_ready(seq))
            .for_each(|(seq, meta)| self.make_ready(seq, meta));
        self.metas = metas;
    }

    /// Keeps a message that is out from being ready before `until`, or before it expires if that is sooner.
    pub fn rest(&mut self, seq: Seq, until: Timestamp) {
        let expiry = self.rules.expiry(self.meta(seq));
        self.resting.insert((until.or_sooner(expiry), seq), until);
    }

    /// Makes one message ready whose rest is over. Returns whether there was one.
    pub fn wake_one(&mut self, now: Timestamp) -> bool {
        let Some(&(_, seq)) = self
            .resting
            .keys()
            .next()
            .filter(|(wakes_at, _)| *wakes_at <= now)
        else {
            return false;
        };
        self.resting.pop_first();
        self.make_ready(seq, self.meta(seq));
        true
    }

    /// Takes out the message that is next to be delivered.
    #[inline]
    pub fn take_head(&mut self) -> Option<(Seq, Meta)> {
        let seq = self.ready.pop_head()?;
        Some(self.unlist(seq))
    }

    /// Takes out the oldest message of the lowest level.
    pub fn take_lowest(&mut self) -> Option<(Seq, Meta)> {
        self.take(self.ready.lowest()?)
    }

    /// Takes out a message that has expired, wherever it stands.
    pub fn take_expired(&mut self, now: Timestamp) -> Option<(Seq, Meta)> {
        let by_queue = self
            .next_by_queue_ttl()
            .filter(|&(expiry, _)| expiry <= now);
        let (_, seq) = by_queue
            .into_iter()
            .chain(self.deadlines.first_expired(now, &self.metas))
            .min()?;
        self.take(seq)
    }

    /// Takes out one message, if it is ready.
    pub fn take(&mut self, seq: Seq) -> Option<(Seq, Meta)> {
        let level = self.rules.level(self.metas.get(seq)?);
        self.ready.remove(level, seq).then(|| self.unlist(seq))
    }

    /// Takes out all that waits.
    pub fn take_all(&mut self) -> impl Iterator<Item = SeqSet> + use<> {
        self.ready_bytes = 0;
        self.deadlines = Deadlines::default();
        let resting = mem::take(&mut self.resting)
            .into_keys()
            .map(|(_, seq)| seq)
            .collect();
        mem::take(&mut self.ready).into_sets().chain([resting])
    }

    pub fn has_expired(&self, meta: Meta, now: Timestamp) -> bool {
        self.rules.expiry(meta).is_some_and(|expiry| expiry <= now)
    }

    /// When a message may next expire or end its rest.
    pub fn next_timeout(&self) -> Option<Timestamp> {
        let known = self
            .next_by_queue_ttl()
            .into_iter()
            .chain(self.resting.keys().next().copied());
        known
            .map(|(time, _)| time)
            .chain(self.deadlines.next_check())
            .min()
    }

    /// Applies a change of policy to the messages that already wait.
    pub fn reconfigure(&mut self, settings: &QueueSettings) {
        let old = mem::replace(&mut self.rules, Rules::of(settings));
        if old.max_priority != self.rules.max_priority {
            for members in mem::take(&mut self.ready).into_sets() {
                members
                    .iter()
                    .for_each(|seq| self.ready.insert(self.rules.level(self.meta(seq)), seq));
            }
        }
        if old.message_ttl != self.rules.message_ttl {
            mem::take(&mut self.resting)
                .into_iter()
                .for_each(|((_, seq), until)| self.rest(seq, until));
        }
    }

    fn next_by_queue_ttl(&self) -> Option<(Timestamp, Seq)> {
        let (ttl, oldest) = (self.rules.message_ttl?, self.ready.oldest()?);
        Some((self.meta(oldest).enqueued_at().at_least(ttl), oldest))
    }

    #[inline]
    fn unlist(&mut self, seq: Seq) -> (Seq, Meta) {
        let meta = self.meta(seq);
        self.ready_bytes -= meta.body_bytes();
        if meta.ttl().is_some() {
            self.deadlines.remove(seq);
        }
        (seq, meta)
    }
}

impl Rules {
    fn of(settings: &QueueSettings) -> Self {
        let default_priority = if settings.kind == QueueKind::Quorum {
            DEFAULT_QUORUM_PRIORITY
        } else {
            0
        };
        Self {
            max_priority: settings.max_priority,
            default_priority,
            message_ttl: settings.message_ttl,
        }
    }

    fn level(self, meta: Meta) -> u8 {
        meta.priority()
            .unwrap_or(self.default_priority)
            .min(self.max_priority)
    }

    fn expiry(self, meta: Meta) -> Option<Timestamp> {
        meta.ttl()
            .into_iter()
            .chain(self.message_ttl)
            .min()
            .map(|ttl| meta.enqueued_at().at_least(ttl))
    }
}
