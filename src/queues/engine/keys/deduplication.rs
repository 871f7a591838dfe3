//! The keys that make a new message a duplicate.
//!
//! A key is *in the queue* while its message is ready, delayed or unacked. When the message leaves or
//! dies, the key is *remembered* for the rest of its window. Only remembered keys go into
//! [key records](super::record), since the others can be read from their messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use super::key_set::{KeyEntry, KeySet};
use super::record::{Body, Coverage, MAX_KEYS_PER_RECORD, NewKeyRecord};
use crate::base::Counter;
use crate::base::LocalCounters;
use crate::base::{Seq, Timestamp};
use crate::message::QueueMetrics;
use crate::message::{DeduplicationKey, DeduplicationSettings, KeyDigest};

/// A key whose window has ended may keep its memory for this much longer. It spares the queue a
/// wake-up for each key.
const EXPIRY_SLACK: Duration = Duration::from_millis(250);

/// Keys are remembered and forgotten in batches of this many, whose look-ups are prefetched together.
const BATCH_LEN: usize = 64;

#[derive(Debug)]
pub(crate) struct Deduplication {
    pub(crate) settings: DeduplicationSettings,
    /// Whether the queue outlives a restart, and so needs key records.
    is_durable: bool,
    /// The newest message in the queue of each key, under its sequence number.
    in_queue: KeySet,
    /// The messages in the queue whose key a newer one has too. That happens only if the newer one
    /// came from a queue, or before deduplication was turned on.
    superseded: BTreeMap<Seq, KeyEntry>,
    superseded_by_key: BTreeSet<(KeyDigest, Seq)>,
    /// The keys of the messages that have just left. They are remembered before any key is looked up.
    released: Vec<KeyEntry>,
    /// Numbered in the order in which their messages left.
    remembered: KeySet,
    next_number: Seq,
    /// The remembered keys that are in no record yet.
    unrecorded: VecDeque<KeyEntry>,
    /// The stored records, oldest first.
    records: VecDeque<(Seq, Coverage)>,
    /// The time of the queue's last turn. If it is old, a key is at worst remembered needlessly.
    now: Timestamp,
    /// How many keys were forgotten within their window since the last report.
    evicted_count: u64,
}

/// Where a queue has found a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    /// With the newest message that has it.
    InQueue(Seq),
    Remembered,
}

impl Deduplication {
    pub(crate) fn new(settings: DeduplicationSettings, is_durable: bool) -> Self {
        Self {
            settings,
            is_durable,
            in_queue: KeySet::default(),
            superseded: BTreeMap::new(),
            superseded_by_key: BTreeSet::new(),
            released: Vec::new(),
            remembered: KeySet::default(),
            next_number: Seq(0),
            unrecorded: VecDeque::new(),
            records: VecDeque::new(),
            now: Timestamp(0),
            evicted_count: 0,
        }
    }

    pub(crate) fn report(&mut self, metrics: &QueueMetrics, counters: &mut LocalCounters) {
        metrics.remembered_keys.set(self.remembered.len() as u64);
        if self.evicted_count > 0 {
            metrics.last_key_evicted_at.set(self.now.0);
            counters.add(Counter::KeysEvicted, mem::take(&mut self.evicted_count));
        }
    }

    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Makes the next calls of [`find`](Self::find) for these digests quicker.
    pub(super) fn prefetch(&self, digests: impl Iterator<Item = KeyDigest> + Clone) {
        self.in_queue.prefetch(digests.clone());
        self.remembered.prefetch(digests);
    }

    pub(super) fn find(&mut self, digest: KeyDigest, now: Timestamp) -> Option<Found> {
        self.remember_released();
        if let Some((seq, _)) = self.in_queue.find(digest) {
            return Some(Found::InQueue(seq));
        }
        let of_key = (digest, Seq(0))..(digest, Seq(u64::MAX));
        if let Some(&(_, seq)) = self.superseded_by_key.range(of_key).next_back() {
            return Some(Found::InQueue(seq));
        }
        let (_, entry) = self.remembered.find(digest)?;
        self.is_within_window(entry, now)
            .then_some(Found::Remembered)
    }

    /// Notes that a message is in the queue. It does nothing if that is known already.
    pub(super) fn add(&mut self, seq: Seq, key: DeduplicationKey, enqueued_at: Timestamp) {
        if self.in_queue.has_number(seq) || self.superseded.contains_key(&seq) {
            return;
        }
        if let Some((older_seq, older)) = self.in_queue.find(key.digest) {
            self.in_queue.remove(older_seq);
            self.superseded.insert(older_seq, older);
            self.superseded_by_key.insert((key.digest, older_seq));
        }
        let entry = KeyEntry {
            digest: key.digest,
            enqueued_at,
            own_window_ms: key.own_window.map(|window| window.as_millis() as u64),
        };
        self.in_queue.insert(seq, entry);
    }

    /// Notes that a message has left or died. It does nothing for one without a key, or a second time.
    pub(crate) fn release(&mut self, seq: Seq) {
        let entry = self.in_queue.remove(seq);
        let Some(entry) = entry.or_else(|| self.remove_superseded(seq)) else {
            return;
        };
        if self.is_within_window(entry, self.now) {
            self.released.push(entry);
            if self.released.len() == BATCH_LEN {
                self.remember_released();
            }
        }
    }

    /// Forgets a batch of the oldest keys, as far as their windows have ended or the cache is over its
    /// size. Returns how many.
    pub(super) fn forget_batch(&mut self) -> u32 {
        let excess_count = (self.remembered.len() as u64).saturating_sub(self.settings.cache_size);
        let mut due = Vec::new();
        for (number, entry) in self.remembered.iter().take(BATCH_LEN) {
            if self.is_within_window(entry, self.now) {
                if due.len() as u64 >= excess_count {
                    break;
                }
                // Without an end to the window, the size is the only limit, and reaching it is no fault.
                let has_end = entry.window_end(self.settings.window).is_some();
                self.evicted_count += u64::from(has_end);
            }
            due.push((number, entry.digest));
        }
        self.remembered
            .prefetch(due.iter().map(|&(_, digest)| digest));
        for &(number, _) in &due {
            self.remembered.remove(number);
        }
        due.len() as u32
    }

    /// When [`forget_batch`](Self::forget_batch) should next be called.
    pub(super) fn next_timeout(&self) -> Option<Timestamp> {
        let (_, oldest) = self.remembered.first()?;
        let end = oldest.window_end(self.settings.window)?;
        Some(end.at_least(EXPIRY_SLACK))
    }

    pub(super) fn take_new_record(&mut self) -> Option<NewKeyRecord> {
        self.remember_released();
        if self.unrecorded.is_empty() {
            return None;
        }
        let count = self.unrecorded.len().min(MAX_KEYS_PER_RECORD);
        let body = Body {
            source: self.settings.source.clone(),
            keys: self.unrecorded.drain(..count).collect(),
        };
        Some(body.into_record(Coverage(self.next_number), self.now))
    }

    /// Notes that a record has been stored. Sequence numbers must rise.
    pub(super) fn add_record(&mut self, seq: Seq, coverage: Coverage) {
        self.records.push_back((seq, coverage));
    }

    /// Remembers the keys of a stored record, unless it has them already. Returns false if the record
    /// is of no use, because the queue took its keys from another place then.
    pub(super) fn load_record(&mut self, seq: Seq, stored: &[u8]) -> bool {
        if self.records.back().is_some_and(|&(last, _)| seq <= last) {
            return true;
        }
        let body = Body::read(stored);
        if body.source != self.settings.source {
            return false;
        }
        // A record also has keys that were evicted, and counted, before it was read.
        let evicted_count = self.evicted_count;
        for batch in body.keys.chunks(BATCH_LEN) {
            self.remembered
                .prefetch(batch.iter().map(|entry| entry.digest));
            for &entry in batch {
                let enqueued_at = entry.enqueued_at.min(self.now);
                self.remember(KeyEntry {
                    enqueued_at,
                    ..entry
                });
            }
            self.forget_batch();
        }
        self.evicted_count = evicted_count;
        self.add_record(seq, Coverage(self.next_number));
        true
    }

    /// The oldest record, if all its keys are forgotten.
    pub(super) fn pop_obsolete_record(&mut self) -> Option<Seq> {
        let oldest = self.remembered.first();
        let oldest = oldest.map_or(self.next_number, |(number, _)| number);
        let obsolete = self.records.pop_front_if(|(_, end)| end.0 <= oldest);
        obsolete.map(|(seq, _)| seq)
    }

    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.in_queue.heap_bytes() + self.remembered.heap_bytes()
    }

    #[inline]
    fn remember_released(&mut self) {
        if self.released.is_empty() {
            return;
        }
        let mut released = mem::take(&mut self.released);
        self.remembered
            .prefetch(released.iter().map(|entry| entry.digest));
        for entry in released.drain(..) {
            if self.remember(entry) && self.is_durable {
                self.unrecorded.push_back(entry);
            }
        }
        self.released = released;
        // New keys pay for old ones, so the cache keeps to its size whatever the budget.
        self.forget_batch();
    }

    /// Returns false if the key's window has ended, or it is remembered for longer already.
    fn remember(&mut self, entry: KeyEntry) -> bool {
        if !self.is_within_window(entry, self.now) {
            return false;
        }
        if let Some((number, earlier)) = self.remembered.find(entry.digest) {
            let end = entry.window_end(self.settings.window);
            if end.is_some_and(|end| self.is_within_window(earlier, end)) {
                return false;
            }
            self.remembered.remove(number);
        }
        self.remembered.insert(self.next_number, entry);
        self.next_number = self.next_number.next();
        true
    }

    fn remove_superseded(&mut self, seq: Seq) -> Option<KeyEntry> {
        let entry = self.superseded.remove(&seq)?;
        self.superseded_by_key.remove(&(entry.digest, seq));
        Some(entry)
    }

    fn is_within_window(&self, entry: KeyEntry, now: Timestamp) -> bool {
        // An empty window is over even if the clock has gone back.
        let end = entry.window_end(self.settings.window);
        end.is_none_or(|end| now.max(entry.enqueued_at) < end)
    }
}
