//! The ready messages, in delivery order: by priority level, then by age. A level that was never used costs nothing.

use crate::message::{Seq, SeqSet};

#[derive(Debug, Default)]
pub struct Levels {
    /// Lowest first. One that has emptied stays, since a busy queue empties its highest levels all the time.
    levels: Vec<(u8, SeqSet)>,
    /// The levels from this index on are empty.
    end: usize,
    len: u64,
}

impl Levels {
    pub fn len(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn insert(&mut self, level: u8, seq: Seq) {
        let index = self.find(level).unwrap_or_else(|index| {
            self.levels.reserve_exact(1);
            self.levels.insert(index, (level, SeqSet::default()));
            self.end = self.levels.len();
            index
        });
        self.len += u64::from(self.levels[index].1.insert(seq));
        self.end = self.end.max(index + 1);
    }

    pub fn remove(&mut self, level: u8, seq: Seq) -> bool {
        let removed = self
            .find(level)
            .is_ok_and(|index| self.levels[index].1.remove(seq));
        self.len -= u64::from(removed);
        removed
    }

    /// Takes the oldest message of the highest level.
    #[inline]
    pub fn pop_head(&mut self) -> Option<Seq> {
        loop {
            if let Some(seq) = self.levels[..self.end].last_mut()?.1.pop_first() {
                self.len -= 1;
                return Some(seq);
            }
            self.end -= 1;
        }
    }

    /// The oldest message of the lowest level.
    pub fn lowest(&self) -> Option<Seq> {
        self.sets().find_map(SeqSet::first)
    }

    pub fn oldest(&self) -> Option<Seq> {
        self.sets().filter_map(SeqSet::first).min()
    }

    pub fn iter(&self) -> impl Iterator<Item = Seq> {
        self.sets().rev().flat_map(SeqSet::iter)
    }

    pub fn into_sets(self) -> impl Iterator<Item = SeqSet> {
        self.levels.into_iter().map(|(_, members)| members)
    }

    fn sets(&self) -> impl DoubleEndedIterator<Item = &SeqSet> {
        self.levels[..self.end].iter().map(|(_, members)| members)
    }

    #[inline]
    fn find(&self, level: u8) -> Result<usize, usize> {
        self.levels
            .binary_search_by_key(&level, |&(level, _)| level)
    }
}
