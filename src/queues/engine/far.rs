//! The ready messages that are far from the head of their priority level.
//!
//! A set for each level would cost every message a bit for each level. So all levels share one set,
//! and a message's level is read from its `Meta` when it is needed.

use super::rules::Rules;
use crate::base::pages::{BLOCK_PAGES, Bitmap, block_of_seq, locate, members, pages_of};
use crate::base::{Columnar, Seq, SeqMap, SeqSet};
use crate::message::Meta;

#[derive(Debug, Default)]
pub(super) struct FarMessages {
    messages: SeqSet,
    /// By level and then by block number, so that no block is searched in vain. No count is 0.
    counts: Vec<SeqMap<Count>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Count(u16);

/// Tells the level of each message.
#[derive(Clone, Copy)]
pub(super) struct Priorities<'a> {
    metas: &'a SeqMap<Meta>,
    rules: &'a Rules,
}

impl<'a> Priorities<'a> {
    #[inline(always)]
    pub(super) fn new(metas: &'a SeqMap<Meta>, rules: &'a Rules) -> Self {
        Self { metas, rules }
    }
}

impl FarMessages {
    pub(super) fn messages(&self) -> &SeqSet {
        &self.messages
    }

    pub(super) fn into_messages(self) -> SeqSet {
        self.messages
    }

    pub(super) fn insert(&mut self, level: u8, seq: Seq) {
        self.messages.insert(seq);
        self.add_to_count(level, block_of_seq(seq), 1);
    }

    pub(super) fn insert_block(&mut self, level: u8, block: u64, bitmap: &Bitmap) {
        let old_len = self.messages.len();
        self.messages.insert_block(block, bitmap);
        self.add_to_count(level, block, (self.messages.len() - old_len) as i16);
    }

    /// Returns whether the message was there. `level` must be its own.
    pub(super) fn remove(&mut self, level: u8, seq: Seq) -> bool {
        let was_there = self.messages.remove(seq);
        if was_there {
            self.add_to_count(level, block_of_seq(seq), -1);
        }
        was_there
    }

    /// The first block that has a message of this level.
    pub(super) fn first_block(&self, level: u8) -> Option<u64> {
        let (Seq(block), _) = self.counts.get(usize::from(level))?.first()?;
        Some(block)
    }

    /// Removes a level's messages in one block, and returns them.
    pub(super) fn take_block(&mut self, level: u8, block: u64, priorities: Priorities) -> Bitmap {
        let mut bitmap = [0; BLOCK_PAGES];
        let counts = self.counts.get_mut(usize::from(level));
        if counts
            .and_then(|counts| counts.remove(Seq(block)))
            .is_some()
        {
            for (bits, page) in bitmap.iter_mut().zip(pages_of(block)) {
                *bits = self.bits(level, page, priorities);
                if *bits != 0 {
                    self.messages.remove_bits(page, *bits);
                }
            }
        }
        bitmap
    }

    /// A level's messages at and after `start`, in order.
    pub(super) fn iter_from(
        &self,
        level: u8,
        start: Seq,
        priorities: Priorities,
    ) -> impl Iterator<Item = Seq> {
        let counts = self.counts.get(usize::from(level)).into_iter();
        counts
            .flat_map(move |counts| counts.iter_from(Seq(block_of_seq(start))))
            .flat_map(|(Seq(block), _)| pages_of(block))
            .skip_while(move |&page| page < locate(start).0)
            .flat_map(move |page| members(page, self.bits(level, page, priorities)))
            .skip_while(move |&seq| seq < start)
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.messages.heap_bytes() + self.counts.iter().map(SeqMap::heap_bytes).sum::<usize>()
    }

    /// A level's messages in one page.
    fn bits(&self, level: u8, page: u64, priorities: Priorities) -> u64 {
        let Priorities { metas, rules } = priorities;
        let is_of_level = |number| rules.level_of_column(number) == level;
        metas.select(
            page,
            self.messages.bits(page),
            Meta::PRIORITY_COLUMN,
            is_of_level,
        )
    }

    fn add_to_count(&mut self, level: u8, block: u64, change: i16) {
        let level = usize::from(level);
        if self.counts.len() <= level {
            self.counts.resize_with(level + 1, SeqMap::default);
        }
        let counts = &mut self.counts[level];
        let Count(old) = counts.get(Seq(block)).unwrap_or_default();
        match old.strict_add_signed(change) {
            0 => counts.remove(Seq(block)),
            new => counts.insert(Seq(block), Count(new)),
        };
    }
}

impl Columnar for Count {
    type Columns = [u64; 1];

    fn to_columns(self) -> [u64; 1] {
        [self.0.into()]
    }

    fn from_columns([count]: [u64; 1]) -> Self {
        Self(count as u16)
    }
}
