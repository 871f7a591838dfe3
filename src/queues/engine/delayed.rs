//! The messages that wait out a retry delay.
//!
//! Neighbours that were requeued in the same millisecond share one entry, so a mass requeue costs
//! about a byte a message.

use std::collections::BTreeMap;

use crate::base::pages::{locate, members};
use crate::base::{Seq, SteadyTime};

#[derive(Debug, Default)]
pub(super) struct Delayed {
    /// For each key, a bit for each of its page's messages that has those times.
    pages: BTreeMap<Key, u64>,
    len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    check_at: SteadyTime,
    page: u64,
    until: SteadyTime,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Delay {
    pub(super) seq: Seq,
    /// The end of the delay.
    pub(super) until: SteadyTime,
}

impl Delayed {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// `check_at` is when to look at the message again: at the end of its delay, or when it expires
    /// if that is sooner.
    pub(super) fn insert(&mut self, Delay { seq, until }: Delay, check_at: SteadyTime) {
        let (page, bit) = locate(seq);
        let key = Key {
            check_at,
            page,
            until,
        };
        *self.pages.entry(key).or_default() |= bit;
        self.len += 1;
    }

    #[inline]
    pub(super) fn next_check(&self) -> Option<SteadyTime> {
        self.pages.first_key_value().map(|(key, _)| key.check_at)
    }

    /// Takes the message that is to be looked at first.
    pub(super) fn pop_first(&mut self) -> Option<Delay> {
        let mut entry = self.pages.first_entry()?;
        let Key { page, until, .. } = *entry.key();
        let seq = members(page, *entry.get()).next()?;
        *entry.get_mut() &= !locate(seq).1;
        if *entry.get() == 0 {
            entry.remove();
        }
        self.len -= 1;
        Some(Delay { seq, until })
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        2 * self.pages.len() * size_of::<(Key, u64)>()
    }
}
