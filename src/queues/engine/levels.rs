//! The ready messages, in delivery order: by priority level, then by age. A level that was never used costs nothing.

use crate::base::{Seq, SeqSet};

#[derive(Debug, Default)]
pub(crate) struct PriorityLevels {
    /// Lowest first. One that has emptied stays, since a busy queue empties its highest levels all the time.
    levels: Vec<(u8, SeqSet)>,
    /// The levels from this index on are empty.
    end: usize,
}

/// A place in the delivery order. It stays valid while messages come and go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    level: u8,
    pub(crate) seq: Seq,
}

impl Position {
    pub(crate) const HEAD: Self = Self {
        level: u8::MAX,
        seq: Seq(0),
    };

    pub(crate) fn successor(self) -> Self {
        Self {
            seq: self.seq.next(),
            ..self
        }
    }
}

impl PriorityLevels {
    #[inline]
    pub(crate) fn insert(&mut self, level: u8, seq: Seq) {
        let index = self.find(level).unwrap_or_else(|index| {
            self.levels.reserve_exact(1);
            self.levels.insert(index, (level, SeqSet::default()));
            self.end = self.levels.len();
            index
        });
        self.levels[index].1.insert(seq);
        self.end = self.end.max(index + 1);
    }

    pub(crate) fn remove(&mut self, level: u8, seq: Seq) -> bool {
        self.find(level)
            .is_ok_and(|index| self.levels[index].1.remove(seq))
    }

    /// Takes the oldest message of the highest level.
    #[inline]
    pub(crate) fn pop_head(&mut self) -> Option<Seq> {
        loop {
            if let Some(seq) = self.levels[..self.end].last_mut()?.1.pop_first() {
                return Some(seq);
            }
            self.end -= 1;
        }
    }

    /// The oldest message of the lowest level.
    pub(crate) fn lowest(&self) -> Option<Seq> {
        self.sets().find_map(SeqSet::first)
    }

    pub(crate) fn oldest(&self) -> Option<Seq> {
        self.sets().filter_map(SeqSet::first).min()
    }

    /// The oldest message at or after `start`, whatever its level.
    pub(crate) fn oldest_from(&self, start: Seq) -> Option<Seq> {
        self.sets()
            .filter_map(|members| members.iter_from(start).next())
            .min()
    }

    /// The messages in delivery order, from `start` on.
    pub(crate) fn iter_from(&self, start: Position) -> impl Iterator<Item = Position> {
        let levels = self.levels[..self.end].iter().rev();
        levels
            .filter(move |&&(level, _)| level <= start.level)
            .flat_map(move |&(level, ref members)| {
                let first = if level == start.level {
                    start.seq
                } else {
                    Seq(0)
                };
                members
                    .iter_from(first)
                    .map(move |seq| Position { level, seq })
            })
    }

    pub(crate) fn into_sets(self) -> impl Iterator<Item = SeqSet> {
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
