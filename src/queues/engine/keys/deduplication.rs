//! The keys that make a new message a duplicate.
//!
//! A key is *in the queue* while its message is ready, delayed or unacked. When the message leaves or
//! dies, the key is *remembered* for the rest of its window. Only remembered keys go into
//! [key records](super::record), since the others can be read from their messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::cache::{BATCH_LEN, KeyCache};
use super::key_set::{KeyEntry, KeySet};
use super::record::{Body, Coverage, NewKeyRecord};
use super::stored_records::StoredRecords;
use crate::base::{Counter, LocalCounters, Seq, Timestamp};
use crate::message::{DeduplicationKey, DeduplicationSettings, KeyDigest, QueueMetrics};
use crate::queues::engine::WorkBudget;

/// A key whose window has ended may keep its memory for this much longer. It spares the queue a
/// wake-up for each key.
const EXPIRY_SLACK: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Deduplication {
    /// Whether the queue outlives a restart, and so needs key records.
    is_durable: bool,
    /// The newest message in the queue of each key, under its sequence number.
    in_queue: KeySet,
    /// The messages in the queue whose key a newer one has too. That happens only if the newer one
    /// came from a queue, or before deduplication was turned on.
    superseded: BTreeMap<Seq, KeyEntry>,
    superseded_by_key: BTreeSet<(KeyDigest, Seq)>,
    /// The keys of the messages that have just left, on their way to `cache`.
    released: Vec<KeyEntry>,
    cache: KeyCache,
    records: StoredRecords,
    /// The time of the queue's last turn. If it is old, a key is at worst remembered needlessly.
    now: Timestamp,
}

impl Deduplication {
    pub(crate) fn new(settings: DeduplicationSettings, is_durable: bool) -> Self {
        Self {
            is_durable,
            in_queue: KeySet::default(),
            superseded: BTreeMap::new(),
            superseded_by_key: BTreeSet::new(),
            released: Vec::new(),
            cache: KeyCache::new(settings),
            records: StoredRecords::default(),
            now: Timestamp(0),
        }
    }

    pub(super) fn settings_mut(&mut self) -> &mut DeduplicationSettings {
        &mut self.cache.settings
    }

    pub(crate) fn report(&mut self, metrics: &QueueMetrics, counters: &mut LocalCounters) {
        metrics.remembered_keys.set(self.cache.len());
        if let evicted_count @ 1.. = self.cache.take_evicted_count() {
            metrics.last_key_evicted_at.set(self.now.0);
            counters.add(Counter::KeysEvicted, evicted_count);
        }
    }

    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Makes the next look-ups of these digests quicker.
    pub(super) fn prefetch(&self, digests: impl Iterator<Item = KeyDigest> + Clone) {
        self.in_queue.prefetch(digests.clone());
        self.cache.prefetch(digests);
    }

    /// The newest message in the queue that has this key.
    pub(super) fn message_with(&self, digest: KeyDigest) -> Option<Seq> {
        if let Some((seq, _)) = self.in_queue.find(digest) {
            return Some(seq);
        }
        let of_key = (digest, Seq(0))..(digest, Seq(u64::MAX));
        let newest = self.superseded_by_key.range(of_key).next_back();
        newest.map(|&(_, seq)| seq)
    }

    /// Call [`remember_released`](Self::remember_released) first.
    pub(super) fn is_remembered(&self, digest: KeyDigest, now: Timestamp) -> bool {
        debug_assert!(self.released.is_empty());
        self.cache.contains(digest, now)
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
        if self.cache.is_within_window(entry, self.now) {
            self.released.push(entry);
            if self.released.len() == BATCH_LEN {
                self.remember_released();
            }
        }
    }

    /// Forgets the keys that are due, and returns the records that are no longer needed.
    pub(super) fn advance(&mut self, now: Timestamp, budget: &mut WorkBudget) -> Vec<Seq> {
        self.now = now;
        while budget.has_steps()
            && let count @ 1.. = self.cache.forget_batch(now)
        {
            budget.spend(count);
        }
        let mut obsolete = Vec::new();
        budget.repeat(|| {
            self.records
                .discard_obsolete(&self.cache, |seq| obsolete.push(seq))
        });
        obsolete
    }

    /// When [`advance`](Self::advance) should next be called.
    pub(super) fn next_timeout(&self) -> Option<Timestamp> {
        Some(self.cache.next_window_end()?.at_least(EXPIRY_SLACK))
    }

    pub(super) fn take_new_record(&mut self) -> Option<NewKeyRecord> {
        self.remember_released();
        if !self.is_durable {
            return None;
        }
        self.records.take_new(&self.cache, self.now)
    }

    /// Notes that a record has been stored. Sequence numbers must rise.
    pub(super) fn add_record(&mut self, seq: Seq, coverage: Coverage) {
        self.records.add(seq, coverage);
    }

    /// Remembers the keys of a stored record, unless it has them already. Returns false if the record
    /// is of no use, because the queue took its keys from another place then.
    pub(super) fn load_record(&mut self, seq: Seq, stored: &[u8]) -> bool {
        if self.records.contains(seq) {
            return true;
        }
        let mut body = Body::read(stored);
        if body.source != self.cache.settings.source {
            return false;
        }
        for entry in &mut body.keys {
            entry.enqueued_at = entry.enqueued_at.min(self.now);
        }
        let start = self.cache.next_number();
        for batch in body.keys.chunks(BATCH_LEN) {
            self.cache.insert_batch(batch, self.now);
        }
        // A record also has keys that were evicted, and counted, before it was read.
        self.cache.take_evicted_count();
        self.add_record(seq, Coverage(start..self.cache.next_number()));
        true
    }

    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.in_queue.heap_bytes() + self.cache.heap_bytes()
    }

    pub(super) fn remember_released(&mut self) {
        if !self.released.is_empty() {
            self.cache.insert_batch(&self.released, self.now);
            self.released.clear();
        }
    }

    fn remove_superseded(&mut self, seq: Seq) -> Option<KeyEntry> {
        let entry = self.superseded.remove(&seq)?;
        self.superseded_by_key.remove(&(entry.digest, seq));
        Some(entry)
    }
}
