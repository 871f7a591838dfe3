//! Distinct deduplication keys, each under a number, to be found by either.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::table::KeyTable;
use crate::base::{Columnar, Seq, SeqMap, Timestamp};
use crate::message::KeyDigest;

/// What a queue keeps of a message's key. Key records store it, so it is part of the data format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct KeyEntry {
    pub(super) digest: KeyDigest,
    pub(super) enqueued_at: Timestamp,
    pub(super) own_window_ms: Option<u64>,
}

/// It takes 16 bytes for each digest, and 16 to 22 for its place in the table.
#[derive(Debug, Default)]
pub(super) struct KeySet {
    entries: SeqMap<KeyEntry>,
    /// As bytes, so that a slot needs no padding.
    numbers: KeyTable<[u8; 8]>,
}

impl KeyEntry {
    /// When its window ends, if ever. `window` is that of its queue.
    pub(super) fn window_end(self, window: Option<Duration>) -> Option<Timestamp> {
        let window_ms = self
            .own_window_ms
            .or(window.map(|it| it.as_millis() as u64))?;
        Some(Timestamp(self.enqueued_at.0.saturating_add(window_ms)))
    }
}

impl Columnar for KeyEntry {
    type Columns = [u64; 4];

    fn to_columns(self) -> [u64; 4] {
        let digest = u128::from_le_bytes(self.digest.0);
        let own_window = self.own_window_ms.map_or(0, |ms| ms + 1);
        [
            digest as u64,
            (digest >> 64) as u64,
            self.enqueued_at.0,
            own_window,
        ]
    }

    fn from_columns([low, high, enqueued_at, own_window]: [u64; 4]) -> Self {
        let digest = u128::from(low) | (u128::from(high) << 64);
        Self {
            digest: KeyDigest(digest.to_le_bytes()),
            enqueued_at: Timestamp(enqueued_at),
            own_window_ms: own_window.checked_sub(1),
        }
    }
}

impl KeySet {
    pub(super) fn len(&self) -> usize {
        self.numbers.len()
    }

    pub(super) fn has_number(&self, number: Seq) -> bool {
        self.entries.contains(number)
    }

    /// In the order of their numbers.
    pub(super) fn iter_from(&self, number: Seq) -> impl Iterator<Item = (Seq, KeyEntry)> {
        self.entries.iter_from(number)
    }

    /// The entry with the lowest number.
    pub(super) fn first(&self) -> Option<(Seq, KeyEntry)> {
        self.entries.first()
    }

    pub(super) fn find(&self, digest: KeyDigest) -> Option<(Seq, KeyEntry)> {
        let entry_of = |number| self.entries.get(Seq(u64::from_ne_bytes(number)));
        let matches = |number| entry_of(number).is_some_and(|it| it.digest == digest);
        let number = self.numbers.find(digest, matches)?;
        Some((Seq(u64::from_ne_bytes(number)), entry_of(number)?))
    }

    /// Makes the next calls for these digests quicker.
    pub(super) fn prefetch(&self, digests: impl Iterator<Item = KeyDigest>) {
        self.numbers.prefetch(digests);
    }

    /// Neither the number nor the digest may be in the set.
    pub(super) fn insert(&mut self, number: Seq, new: KeyEntry) {
        self.entries.insert(number, new);
        self.numbers.insert(new.digest, number.0.to_ne_bytes());
    }

    pub(super) fn remove(&mut self, number: Seq) -> Option<KeyEntry> {
        let removed = self.entries.remove(number)?;
        self.numbers
            .remove(removed.digest, |it| it == number.0.to_ne_bytes());
        Some(removed)
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.entries.heap_bytes() + self.numbers.heap_bytes()
    }
}
