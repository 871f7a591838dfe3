//! The ready messages, in delivery order: by priority level, then by age. A level without messages costs nothing.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::message::{Seq, SeqSet};

#[derive(Debug, Default)]
pub struct Levels {
    levels: BTreeMap<u8, SeqSet>,
    len: u64,
}

impl Levels {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn insert(&mut self, level: u8, seq: Seq) {
        self.len += u64::from(self.levels.entry(level).or_default().insert(seq));
    }

    pub fn remove(&mut self, level: u8, seq: Seq) -> bool {
        let Entry::Occupied(mut members) = self.levels.entry(level) else { return false };
        let removed = members.get_mut().remove(seq);
        if members.get().is_empty() {
            members.remove();
        }
        self.len -= u64::from(removed);
        removed
    }

    /// Takes the oldest message of the highest level.
    pub fn pop_head(&mut self) -> Option<Seq> {
        let mut members = self.levels.last_entry()?;
        let seq = members.get_mut().pop_first();
        if members.get().is_empty() {
            members.remove();
        }
        self.len -= 1;
        seq
    }

    /// The oldest message of the lowest level.
    pub fn lowest(&self) -> Option<Seq> {
        self.levels.first_key_value().and_then(|(_, members)| members.first())
    }

    pub fn oldest(&self) -> Option<Seq> {
        self.levels.values().filter_map(SeqSet::first).min()
    }

    pub fn iter(&self) -> impl Iterator<Item = Seq> {
        self.levels.values().rev().flat_map(SeqSet::iter)
    }

    pub fn into_sets(self) -> impl Iterator<Item = SeqSet> {
        self.levels.into_values()
    }
}
