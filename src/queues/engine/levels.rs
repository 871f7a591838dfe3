//! The ready messages in delivery order: by priority level, and then by age. A level that has never
//! been used costs nothing.

use crate::base::{Seq, SeqSet};

#[derive(Debug, Default)]
pub(super) struct PriorityLevels {
    /// Lowest priority first. A level that has emptied stays, since a busy queue empties its
    /// highest levels all the time.
    levels: Vec<Level>,
    /// The levels from this index on are empty.
    end: usize,
}

#[derive(Debug)]
struct Level {
    priority: u8,
    messages: SeqSet,
}

/// A place in the delivery order. It stays valid while messages come and go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    priority: u8,
    pub(super) seq: Seq,
}

impl Position {
    /// Before every message.
    pub(super) const HEAD: Self = Self {
        priority: u8::MAX,
        seq: Seq(0),
    };

    pub(super) fn successor(self) -> Self {
        Self {
            seq: self.seq.next(),
            ..self
        }
    }
}

impl PriorityLevels {
    #[inline]
    pub(super) fn insert(&mut self, priority: u8, seq: Seq) {
        let index = match self.find(priority) {
            Ok(index) => index,
            Err(index) => {
                // Most queues only ever have one level.
                self.levels.reserve_exact(1);
                let messages = SeqSet::default();
                self.levels.insert(index, Level { priority, messages });
                self.end = self.levels.len();
                index
            }
        };
        self.levels[index].messages.insert(seq);
        self.end = self.end.max(index + 1);
    }

    /// Returns whether the message was there.
    pub(super) fn remove(&mut self, priority: u8, seq: Seq) -> bool {
        match self.find(priority) {
            Ok(index) => self.levels[index].messages.remove(seq),
            Err(_) => false,
        }
    }

    /// Takes the oldest message of the highest level.
    #[inline]
    pub(super) fn pop_head(&mut self) -> Option<Seq> {
        while let Some(highest) = self.levels[..self.end].last_mut() {
            if let Some(seq) = highest.messages.pop_first() {
                return Some(seq);
            }
            self.end -= 1;
        }
        None
    }

    /// The oldest message of the lowest level.
    pub(super) fn lowest(&self) -> Option<Seq> {
        self.sets().find_map(SeqSet::first)
    }

    /// The oldest message, whatever its level.
    pub(super) fn oldest(&self) -> Option<Seq> {
        self.sets().filter_map(SeqSet::first).min()
    }

    /// The oldest message at or after `start`, whatever its level.
    pub(super) fn oldest_from(&self, start: Seq) -> Option<Seq> {
        self.sets()
            .filter_map(|messages| messages.iter_from(start).next())
            .min()
    }

    /// The messages in delivery order, from `start` on.
    pub(super) fn iter_from(&self, start: Position) -> impl Iterator<Item = Position> {
        let highest_first = self.levels[..self.end].iter().rev();
        highest_first
            .filter(move |level| level.priority <= start.priority)
            .flat_map(move |level| {
                let priority = level.priority;
                let first = if priority == start.priority {
                    start.seq
                } else {
                    Seq(0)
                };
                let seqs = level.messages.iter_from(first);
                seqs.map(move |seq| Position { priority, seq })
            })
    }

    pub(super) fn into_sets(self) -> impl Iterator<Item = SeqSet> {
        self.levels.into_iter().map(|level| level.messages)
    }

    fn sets(&self) -> impl Iterator<Item = &SeqSet> {
        self.levels[..self.end].iter().map(|level| &level.messages)
    }

    #[inline]
    fn find(&self, priority: u8) -> Result<usize, usize> {
        self.levels
            .binary_search_by_key(&priority, |level| level.priority)
    }
}
