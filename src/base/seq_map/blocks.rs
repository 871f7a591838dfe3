//! The packed part of a [`SeqMap`](super::SeqMap): its blocks, by their numbers.

use super::Columnar;
use super::block::Block;
use crate::base::Seq;
use crate::base::pages::{LAST_PAGE, Page, Pages, block_of, locate, pages_of};

/// No block is empty.
#[derive(Clone, Debug)]
pub(super) struct Blocks<T> {
    blocks: Pages<Option<Block<T>>>,
    /// The entries of all blocks.
    len: usize,
}

impl<T> Page for Option<Block<T>> {
    fn is_empty(&self) -> bool {
        self.is_none()
    }
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self {
            blocks: Pages::default(),
            len: 0,
        }
    }
}

impl<T: Columnar> Blocks<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn block(&self, number: u64) -> Option<&Block<T>> {
        self.blocks.get(number)?.as_ref()
    }

    #[inline]
    pub(super) fn get(&self, seq: Seq) -> Option<T> {
        let (page, bit) = locate(seq);
        let block = self.block(block_of(page))?;
        (block.bits(page) & bit != 0).then(|| block.value(seq))
    }

    /// The first page that is not empty.
    #[inline]
    pub(super) fn first_page(&self) -> Option<u64> {
        let (number, block) = self.blocks.first()?;
        let block = block.as_ref()?;
        pages_of(number).find(|&page| block.bits(page) != 0)
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u64> {
        let blocks = self.blocks.filled(0, block_of(LAST_PAGE));
        blocks.map(|(number, _)| number)
    }

    /// The pages from `first` to `last` that are not empty.
    pub(super) fn pages(&self, first: u64, last: u64) -> impl Iterator<Item = u64> {
        self.blocks
            .filled(block_of(first), block_of(last))
            .flat_map(move |(number, block)| {
                let is_filled = |page| block.as_ref().is_some_and(|block| block.bits(page) != 0);
                pages_of(number)
                    .filter(move |page| (first..=last).contains(page))
                    .filter(move |&page| is_filled(page))
            })
    }

    /// Replaces any block of that number.
    pub(super) fn put(&mut self, number: u64, block: Block<T>) {
        self.len += block.len();
        let replaced = self.blocks.get_or_insert(number).replace(block);
        self.len -= replaced.map_or(0, |block| block.len());
    }

    pub(super) fn take(&mut self, number: u64) -> Option<Block<T>> {
        let block = self.blocks.get_mut(number)?.take()?;
        self.blocks.remove(number);
        self.len -= block.len();
        Some(block)
    }

    /// Returns the value, and how many entries its block has left.
    #[inline]
    pub(super) fn remove(&mut self, seq: Seq) -> Option<(T, usize)> {
        let (page, bit) = locate(seq);
        let block = self.blocks.get_mut(block_of(page))?.as_mut()?;
        if block.bits(page) & bit == 0 {
            return None;
        }
        let value = block.value(seq);
        block.clear(page, bit, 1);
        self.len -= 1;
        let left_count = block.len();
        if left_count == 0 {
            self.take(block_of(page));
        }
        Some((value, left_count))
    }

    /// Removes those of a page's numbers that are in `mask`.
    pub(super) fn clear(&mut self, page: u64, mask: u64) {
        let Some(Some(block)) = self.blocks.get_mut(block_of(page)) else {
            return;
        };
        let bits = block.bits(page) & mask;
        if bits == 0 {
            return;
        }
        let count = bits.count_ones() as usize;
        block.clear(page, bits, count);
        self.len -= count;
        if block.len() == 0 {
            self.take(block_of(page));
        }
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let bytes_of = |block: &Option<Block<T>>| block.as_ref().map_or(0, Block::heap_bytes);
        self.blocks.heap_bytes(bytes_of)
    }
}
