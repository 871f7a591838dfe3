//! The remembered keys: those of messages that have left, for the rest of their windows.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

use super::key_set::{KeyEntry, KeySet};
use crate::base::{Seq, Timestamp};
use crate::message::{DeduplicationSettings, KeyDigest};

/// Keys are remembered and forgotten in batches of this many, whose look-ups are prefetched together.
pub(super) const BATCH_LEN: usize = 64;

/// Keys are numbered in the order in which their messages left, and mostly forgotten in that order.
#[derive(Debug)]
pub(super) struct KeyCache {
    pub(super) settings: DeduplicationSettings,
    keys: KeySet,
    next_number: Seq,
    /// Only if messages may set their own windows, which then end in any order.
    window_ends: BTreeSet<(Timestamp, Seq)>,
    /// How many keys were forgotten within their window since this was last taken.
    evicted_count: u64,
}

impl KeyCache {
    pub(super) fn new(settings: DeduplicationSettings) -> Self {
        Self {
            settings,
            keys: KeySet::default(),
            next_number: Seq(0),
            window_ends: BTreeSet::new(),
            evicted_count: 0,
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.keys.len() as u64
    }

    pub(super) fn next_number(&self) -> Seq {
        self.next_number
    }

    pub(super) fn take_evicted_count(&mut self) -> u64 {
        mem::take(&mut self.evicted_count)
    }

    pub(super) fn iter_from(&self, number: Seq) -> impl Iterator<Item = (Seq, KeyEntry)> {
        self.keys.iter_from(number)
    }

    pub(super) fn has_any_of(&self, numbers: &Range<Seq>) -> bool {
        let first = self.iter_from(numbers.start).next();
        first.is_some_and(|(number, _)| number < numbers.end)
    }

    pub(super) fn prefetch(&self, digests: impl Iterator<Item = KeyDigest>) {
        self.keys.prefetch(digests);
    }

    pub(super) fn contains(&self, digest: KeyDigest, now: Timestamp) -> bool {
        let found = self.keys.find(digest);
        found.is_some_and(|(_, entry)| self.is_within_window(entry, now))
    }

    pub(super) fn is_within_window(&self, entry: KeyEntry, now: Timestamp) -> bool {
        // An empty window is over even if the clock has gone back.
        let end = self.window_end(entry);
        end.is_none_or(|end| now.max(entry.enqueued_at) < end)
    }

    /// Remembers up to [`BATCH_LEN`] keys. They pay for as many old ones, so the cache keeps to its size
    /// whatever the queue's budget.
    pub(super) fn insert_batch(&mut self, entries: &[KeyEntry], now: Timestamp) {
        self.prefetch(entries.iter().map(|entry| entry.digest));
        for &entry in entries {
            if self.is_within_window(entry, now) {
                self.insert(entry);
            }
        }
        self.forget_batch(now);
    }

    /// Forgets a batch of keys, as far as their windows have ended or the cache is over its size.
    /// Returns how many.
    pub(super) fn forget_batch(&mut self, now: Timestamp) -> u32 {
        let mut ended_count = 0;
        while let Some(&(end, number)) = self.window_ends.first()
            && end <= now
            && ended_count < BATCH_LEN
        {
            self.remove(number);
            ended_count += 1;
        }

        let excess_count = self.len().saturating_sub(self.settings.cache_size);
        let mut due = Vec::new();
        for (number, entry) in self.keys.iter_from(Seq(0)).take(BATCH_LEN - ended_count) {
            if self.is_within_window(entry, now) {
                if due.len() as u64 >= excess_count {
                    break;
                }
                // Without an end to the window, the size is the only limit, and reaching it is no fault.
                self.evicted_count += u64::from(self.window_end(entry).is_some());
            }
            due.push((number, entry.digest));
        }
        self.prefetch(due.iter().map(|&(_, digest)| digest));
        for &(number, _) in &due {
            self.remove(number);
        }
        (ended_count + due.len()) as u32
    }

    /// When [`forget_batch`](Self::forget_batch) will next find a window that has ended.
    pub(super) fn next_window_end(&self) -> Option<Timestamp> {
        match self.window_ends.first() {
            Some(&(end, _)) => Some(end),
            None => self.window_end(self.keys.first()?.1),
        }
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.keys.heap_bytes()
    }

    /// Does nothing if the key is remembered for longer already.
    fn insert(&mut self, entry: KeyEntry) {
        let end = self.window_end(entry);
        if let Some((number, earlier)) = self.keys.find(entry.digest) {
            if end.is_some_and(|end| self.is_within_window(earlier, end)) {
                return;
            }
            self.remove(number);
        }
        self.keys.insert(self.next_number, entry);
        if let Some(end) = end.filter(|_| self.settings.allows_own_window) {
            self.window_ends.insert((end, self.next_number));
        }
        self.next_number = self.next_number.next();
    }

    fn remove(&mut self, number: Seq) {
        if let Some(entry) = self.keys.remove(number)
            && let Some(end) = self.window_end(entry)
        {
            self.window_ends.remove(&(end, number));
        }
    }

    fn window_end(&self, entry: KeyEntry) -> Option<Timestamp> {
        entry.window_end(self.settings.window)
    }
}
