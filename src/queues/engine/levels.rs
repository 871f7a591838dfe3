//! The ready messages in delivery order: by priority level, and then by age. A level that has never
//! been used costs nothing.
//!
//! Each level has a set of its *near* messages, which include its first. In a deep queue with
//! several levels the others are [far](FarMessages), and become near a block at a time.

use super::far::{FarMessages, Priorities};
use crate::base::pages::{Bitmap, block_of_seq, union};
use crate::base::{Seq, SeqSet};

/// A message is near if it lies no more blocks than this after the first of its level.
const NEAR_BLOCKS: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct PriorityLevels {
    /// Lowest priority first. A level that has emptied stays, since a busy queue empties its
    /// highest levels all the time.
    levels: Vec<Level>,
    /// The levels from this index on are empty.
    end: usize,
    far: Option<Box<FarMessages>>,
}

#[derive(Debug)]
struct Level {
    priority: u8,
    near: SeqSet,
    /// No far message of this level is in an earlier block. The first near one is.
    first_far_block: Option<u64>,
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
        let index = self.use_level(priority);
        match self.far_for(index, block_of_seq(seq)) {
            Some(far) => far.insert(priority, seq),
            None => {
                self.levels[index].near.insert(seq);
            }
        }
    }

    /// Inserts some messages of one block.
    pub(super) fn insert_block(&mut self, priority: u8, block: u64, bitmap: &Bitmap) {
        let index = self.use_level(priority);
        match self.far_for(index, block) {
            Some(far) => far.insert_block(priority, block, bitmap),
            None => self.levels[index].near.insert_block(block, bitmap),
        }
    }

    /// Returns whether the message was there. `priority` must be its level.
    pub(super) fn remove(&mut self, priority: u8, seq: Seq, priorities: Priorities) -> bool {
        let Ok(index) = self.find(priority) else {
            return false;
        };
        let level = &mut self.levels[index];
        if level.near.remove(seq) {
            level.keep_first_near(&mut self.far, priorities);
            return true;
        }
        self.far
            .as_mut()
            .is_some_and(|far| far.remove(priority, seq))
    }

    /// `priority` must be the message's level.
    pub(super) fn contains(&self, priority: u8, seq: Seq) -> bool {
        let near = self
            .find(priority)
            .ok()
            .map(|index| &self.levels[index].near);
        let far = self.far.as_ref().map(|far| far.messages());
        near.into_iter().chain(far).any(|set| set.contains(seq))
    }

    /// Takes the oldest message of the highest level.
    #[inline]
    pub(super) fn pop_head(&mut self, priorities: Priorities) -> Option<Seq> {
        while let Some(highest) = self.levels[..self.end].last_mut() {
            if let Some(seq) = highest.near.pop_first() {
                highest.keep_first_near(&mut self.far, priorities);
                return Some(seq);
            }
            self.end -= 1;
        }
        None
    }

    /// The oldest message of each level, from the lowest level up.
    pub(super) fn oldest_of_each_level(&self) -> impl DoubleEndedIterator<Item = Seq> {
        self.near_sets().filter_map(SeqSet::first)
    }

    /// The oldest message, whatever its level.
    pub(super) fn oldest(&self) -> Option<Seq> {
        self.oldest_of_each_level().min()
    }

    /// The oldest message at or after `start`, whatever its level.
    pub(super) fn oldest_from(&self, start: Seq) -> Option<Seq> {
        self.near_sets()
            .chain(self.far.as_ref().map(|far| far.messages()))
            .filter_map(|messages| messages.iter_from(start).next())
            .min()
    }

    /// The messages in delivery order, from `start` on.
    pub(super) fn iter_from(
        &self,
        start: Position,
        priorities: Priorities,
    ) -> impl Iterator<Item = Position> {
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
                let far = self.far.iter();
                let far = far.flat_map(move |far| far.iter_from(priority, first, priorities));
                union(level.near.iter_from(first), far).map(move |seq| Position { priority, seq })
            })
    }

    /// About how many messages [`iter_from`](Self::iter_from) looks at for each that it yields.
    pub(super) fn iteration_cost(&self) -> u64 {
        if self.far.is_some() {
            self.levels.len() as u64
        } else {
            1
        }
    }

    /// Every message is in one of the sets.
    pub(super) fn into_sets(self) -> impl Iterator<Item = SeqSet> {
        let near = self.levels.into_iter().map(|level| level.near);
        near.chain(self.far.map(|far| far.into_messages()))
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let near_bytes: usize = self.near_sets().map(SeqSet::heap_bytes).sum();
        near_bytes + self.far.as_ref().map_or(0, |far| far.heap_bytes())
    }

    /// The index of a level that is about to get a message.
    #[inline]
    fn use_level(&mut self, priority: u8) -> usize {
        let index = self.find(priority).unwrap_or_else(|index| {
            // Most queues only ever have one level.
            self.levels.reserve_exact(1);
            let level = Level {
                priority,
                near: SeqSet::default(),
                first_far_block: None,
            };
            self.levels.insert(index, level);
            self.end = self.levels.len();
            index
        });
        self.end = self.end.max(index + 1);
        index
    }

    /// Where a level's new messages in `block` must go, if they are far.
    #[inline]
    fn far_for(&mut self, index: usize, block: u64) -> Option<&mut FarMessages> {
        // The set of a lone level is one long run, which costs nothing.
        if self.levels.len() == 1 {
            return None;
        }
        let level = &mut self.levels[index];
        if block <= block_of_seq(level.near.first()?) + NEAR_BLOCKS {
            return None;
        }
        level.first_far_block = Some(
            level
                .first_far_block
                .map_or(block, |first| first.min(block)),
        );
        Some(self.far.get_or_insert_default())
    }

    fn near_sets(&self) -> impl DoubleEndedIterator<Item = &SeqSet> {
        self.levels[..self.end].iter().map(|level| &level.near)
    }

    #[inline]
    fn find(&self, priority: u8) -> Result<usize, usize> {
        // Most queues use all the priorities up to their highest.
        let index = usize::from(priority);
        if self
            .levels
            .get(index)
            .is_some_and(|level| level.priority == priority)
        {
            return Ok(index);
        }
        self.levels
            .binary_search_by_key(&priority, |level| level.priority)
    }
}

impl Level {
    /// Must follow the removal of a near message.
    #[inline]
    fn keep_first_near(&mut self, far: &mut Option<Box<FarMessages>>, priorities: Priorities) {
        while let Some(block) = self.first_far_block
            && self
                .near
                .first()
                .is_none_or(|first| block_of_seq(first) >= block)
        {
            self.make_near(block, far, priorities);
        }
    }

    #[inline(never)]
    fn make_near(
        &mut self,
        block: u64,
        far: &mut Option<Box<FarMessages>>,
        priorities: Priorities,
    ) {
        self.first_far_block = None;
        if let Some(far) = far {
            let bitmap = far.take_block(self.priority, block, priorities);
            self.near.insert_block(block, &bitmap);
            self.first_far_block = far.first_block(self.priority);
        }
        far.take_if(|far| far.messages().is_empty());
    }
}
