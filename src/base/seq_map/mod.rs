//! An ordered map from sequence numbers, whose memory follows the information in its values and
//! not their number.
//!
//! An entry is either *loose*, and kept as it is, or *packed* in a block of 1,024 neighbouring
//! numbers. Every write makes a loose entry. When the writes to a long map move on to another
//! block, the one that they have left is packed. So no call does more work than that of a few
//! blocks. A short map is not packed, nor is one whose entries soon leave again.

mod block;
mod blocks;
mod builder;
mod column;
mod scan;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::block::Block;
use self::blocks::Blocks;
pub use self::builder::{DuplicateSeq, SeqMapBuilder};
pub(crate) use self::scan::{BlockView, Numbers};
use super::Seq;
use super::paged_map::{Page, PagedMap};
use super::pages::{
    BLOCK_LEN, BLOCK_PAGES, LAST_PAGE, block_of, block_of_seq, locate, mask_from, members,
    page_masks, pages_of, range_mask, union,
};

/// A map with no more entries than this packs none.
const MAX_SHORT_LEN: usize = 2 * BLOCK_LEN;
/// A map whose first entries keep leaving packs none while it has no more than this. They would be
/// gone before packing had saved anything.
const MAX_FLOWING_LEN: usize = 16 * BLOCK_LEN;
/// A map stops flowing when its writes move to another block this often while its head stays.
const MAX_MOVES_AT_ONE_HEAD: u8 = 8;
/// Fewer entries of a block take less memory loose than packed.
const MIN_PACKED_LEN: usize = 8;
/// A block is packed again once it has one loose entry for this many packed ones. That bounds both
/// the work and the memory that scattered writes cost.
const PACKED_PER_LOOSE: usize = 32;

/// A value that can be taken apart into numbers, its *columns*, each of which is packed on its own.
///
/// A column costs nothing where it is constant, and next to nothing where it rises evenly or
/// changes seldom. Otherwise it costs the bits by which neighbours differ. So give each field that
/// varies by itself a column of its own.
pub trait Columnar: Copy {
    /// An array of at most eight `u64`.
    type Columns: Copy + PartialEq + Default + AsRef<[u64]> + AsMut<[u64]>;

    fn to_columns(self) -> Self::Columns;

    /// The inverse of [`to_columns`](Self::to_columns).
    fn from_columns(columns: Self::Columns) -> Self;
}

/// Any entry is read or removed in constant time. To fill a map with millions of entries at once,
/// use a [`SeqMapBuilder`].
#[derive(Clone, Debug)]
pub struct SeqMap<T> {
    loose: PagedMap<T>,
    /// No number is both here and in `loose`. `None` if it would be empty.
    packed: Option<Box<Blocks<T>>>,
    /// The block of the latest write before `tail_block`, if any. It stays loose too, since a map
    /// may be rewritten and appended to by turns.
    written_block: Option<u64>,
    /// The highest block that has been written since the map became long. It stays loose, since it
    /// is still growing.
    tail_block: u64,
    /// The first page, as of the last time that the writes moved to another block.
    head_page: Option<u64>,
    /// For how many more of those moves the map counts as flowing.
    flowing_moves: u8,
}

/// The loose and the packed entries of one page.
#[derive(Clone, Copy)]
struct PageView<'a, T> {
    number: u64,
    loose: Option<&'a Page<T>>,
    block: Option<&'a Block<T>>,
}

impl<T> Default for SeqMap<T> {
    fn default() -> Self {
        Self {
            loose: PagedMap::default(),
            packed: None,
            written_block: None,
            tail_block: 0,
            head_page: None,
            flowing_moves: 0,
        }
    }
}

impl<T: Columnar> SeqMap<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.loose.len() + self.packed.as_ref().map_or(0, |packed| packed.len())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.loose.len() == 0 && self.packed.is_none()
    }

    #[inline(always)]
    pub fn get(&self, seq: Seq) -> Option<T> {
        match self.loose.get(seq) {
            Some(value) => Some(value),
            None => self.packed.as_ref()?.get(seq),
        }
    }

    /// Unlike [`get`](Self::get), it unpacks nothing.
    #[inline]
    pub fn contains(&self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.page(page).bits() & bit != 0
    }

    /// Returns the value that `seq` had before.
    #[inline(always)]
    pub(crate) fn insert(&mut self, seq: Seq, value: T) -> Option<T> {
        let previous = self.loose.insert(seq, value);
        if previous.is_some() || self.is_short() {
            return previous;
        }
        self.finish_insert(seq)
    }

    /// Gives each of `seqs` a value, in rising order. It replaces any that they have.
    #[inline]
    pub fn insert_range(&mut self, seqs: Range<Seq>, mut value_of: impl FnMut(Seq) -> T) {
        for (page, mask) in page_masks(seqs) {
            self.loose.fill(page, mask, &mut value_of);
            if !self.is_short() {
                self.clear_packed(page, mask);
                self.record_write(block_of(page));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, seq: Seq) -> Option<T> {
        match self.loose.remove(seq) {
            Some(value) => Some(value),
            None if self.packed.is_some() => self.remove_packed(seq),
            None => None,
        }
    }

    /// Removes the entries among `seqs`, and shows each to `visit`, in order. Its time depends on
    /// the entries, so the range may be of any width.
    #[inline]
    pub fn remove_range(&mut self, seqs: Range<Seq>, mut visit: impl FnMut(Seq, T)) {
        if seqs.is_empty() {
            return;
        }
        let (first, _) = locate(seqs.start);
        let (last, _) = locate(Seq(seqs.end.0 - 1));
        // Each part is searched only when its next page has been used, since it may be far ahead.
        let mut next_loose = self.next_loose_page(first, last);
        let mut next_packed = self.next_packed_page(first, last);
        while let Some(page) = next_loose.into_iter().chain(next_packed).min() {
            let mask = range_mask(page, &seqs);
            self.page(page).for_each(mask, &mut visit);
            if next_loose == Some(page) {
                self.loose.clear(page, mask);
                next_loose = self.next_loose_page(page + 1, last);
            }
            if next_packed == Some(page) {
                self.clear_packed(page, mask);
                next_packed = self.next_packed_page(page + 1, last);
            }
        }
        if self.packed.is_some() {
            self.shrink_if_thin(seqs.start);
        }
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(Seq, T)> {
        let loose = self.loose.first_page();
        let Some(packed) = &self.packed else {
            let (number, page) = loose?;
            let seq = members(number, page.bits()).next()?;
            return Some((seq, page.get(locate(seq).1)?));
        };
        let loose = loose.map(|(number, _)| number);
        let page = loose.into_iter().chain(packed.first_page()).min()?;
        self.page(page).entries(u64::MAX).next()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seq, T)> + '_ {
        self.iter_from(Seq(0))
    }

    /// The entries at and after `start`, in order.
    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = (Seq, T)> + '_ {
        self.pages_from(locate(start).0)
            .flat_map(move |page| self.page(page).entries(mask_from(page, start)))
    }

    /// The memory that the map has allocated.
    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        let packed = self.packed.as_ref();
        self.loose.heap_bytes() + packed.map_or(0, |packed| packed.heap_bytes())
    }

    #[inline(always)]
    fn is_short(&self) -> bool {
        self.packed.is_none() && self.loose.len() <= MAX_SHORT_LEN
    }

    #[inline(always)]
    fn page(&self, number: u64) -> PageView<'_, T> {
        PageView {
            number,
            loose: self.loose.page(number),
            block: self.block(block_of(number)),
        }
    }

    #[inline(always)]
    fn block(&self, number: u64) -> Option<&Block<T>> {
        self.packed.as_ref()?.block(number)
    }

    /// The pages at and after `first` that are not empty.
    fn pages_from(&self, first: u64) -> impl Iterator<Item = u64> {
        let packed = self.packed.iter();
        let packed = packed.flat_map(move |packed| packed.pages(first, LAST_PAGE));
        union(self.loose.pages(first, LAST_PAGE), packed)
    }

    #[inline]
    fn next_loose_page(&self, first: u64, last: u64) -> Option<u64> {
        if first > last {
            return None;
        }
        if self.loose.page(first).is_some_and(|page| page.bits() != 0) {
            return Some(first);
        }
        self.loose.pages(first, last).next()
    }

    #[inline]
    fn next_packed_page(&self, first: u64, last: u64) -> Option<u64> {
        let packed = self.packed.as_ref().filter(|_| first <= last)?;
        let block = packed.block(block_of(first));
        if block.is_some_and(|block| block.bits(first) != 0) {
            return Some(first);
        }
        packed.pages(first, last).next()
    }

    /// Follows the insertion of a loose entry in a long map. Returns the packed value that it
    /// replaces.
    fn finish_insert(&mut self, seq: Seq) -> Option<T> {
        let block = block_of_seq(seq);
        let previous = self.remove_packed(seq);
        self.record_write(block);
        previous
    }

    #[inline]
    fn remove_packed(&mut self, seq: Seq) -> Option<T> {
        let (value, left_count) = self.packed.as_mut()?.remove(seq)?;
        if left_count == 0 {
            self.packed.take_if(|packed| packed.len() == 0);
        } else if left_count.is_power_of_two() {
            self.shrink_if_thin(seq);
        }
        Some(value)
    }

    fn clear_packed(&mut self, page: u64, mask: u64) {
        if let Some(packed) = &mut self.packed {
            packed.clear(page, mask);
        }
        self.packed.take_if(|packed| packed.len() == 0);
    }

    #[inline]
    fn record_write(&mut self, block: u64) {
        if !self.is_being_written(block) {
            self.move_writes_to(block);
        }
    }

    #[inline]
    fn is_being_written(&self, block: u64) -> bool {
        block == self.tail_block || Some(block) == self.written_block
    }

    #[inline(never)]
    fn move_writes_to(&mut self, block: u64) {
        let left = if block > self.tail_block {
            Some(std::mem::replace(&mut self.tail_block, block))
        } else {
            self.written_block.replace(block)
        };
        self.watch_head();
        if self.flowing_moves > 0 && self.len() <= MAX_FLOWING_LEN {
            return;
        }
        // The first loose block may be from when the map was short or flowing.
        let first = self
            .loose
            .pages(0, LAST_PAGE)
            .map(block_of)
            .find(|&number| !self.is_being_written(number));
        for number in left.into_iter().chain(first) {
            if self.is_worth_packing(number) {
                self.pack(number);
            }
        }
    }

    fn watch_head(&mut self) {
        let head_page = self.first().map(|(seq, _)| locate(seq).0);
        let previous = std::mem::replace(&mut self.head_page, head_page);
        self.flowing_moves = if previous.is_some() && previous < head_page {
            MAX_MOVES_AT_ONE_HEAD
        } else {
            self.flowing_moves.saturating_sub(1)
        };
    }

    fn is_worth_packing(&self, block: u64) -> bool {
        let loose_pages = pages_of(block).filter_map(|page| self.loose.page(page));
        let loose_count: u32 = loose_pages.map(|page| page.bits().count_ones()).sum();
        let packed_count = self.block(block).map_or(0, Block::len);
        loose_count as usize >= MIN_PACKED_LEN.max(packed_count / PACKED_PER_LOOSE)
    }

    /// Packs all entries of a block, of which there must be some.
    fn pack(&mut self, number: u64) {
        let mut bits = [0; BLOCK_PAGES];
        let mut values = Vec::with_capacity(BLOCK_LEN);
        for (page_bits, page) in bits.iter_mut().zip(pages_of(number)) {
            let view = self.page(page);
            *page_bits = view.bits();
            match view.loose.and_then(|loose| loose.slice(*page_bits)) {
                Some(slice) => values.extend_from_slice(slice),
                None => view.for_each(u64::MAX, |_, value| values.push(value)),
            }
        }
        self.put_block(number, Block::pack(&bits, &values));
    }

    /// Replaces all entries of a block.
    fn put_block(&mut self, number: u64, block: Block<T>) {
        for page in pages_of(number) {
            self.loose.clear(page, u64::MAX);
        }
        self.packed.get_or_insert_default().put(number, block);
    }

    /// Follows the removal of `removed`, so that a few old entries do not hold on to the memory of
    /// their neighbours.
    #[inline(never)]
    fn shrink_if_thin(&mut self, removed: Seq) {
        let number = block_of_seq(removed);
        let Some(block) = self.block(number) else {
            return;
        };
        if block.len() * 4 > block.stored_count() {
            return;
        }
        // A block that drains from its front will soon be freed whole.
        let mut seqs = pages_of(number).flat_map(|page| members(page, block.bits(page)));
        if seqs.next().is_none_or(|first| first > removed) {
            return;
        }
        if block.len() < MIN_PACKED_LEN {
            self.unpack(number);
        } else if block.is_large() {
            self.pack(number);
        }
    }

    fn unpack(&mut self, number: u64) {
        if let Some(block) = self.packed.as_mut().and_then(|packed| packed.take(number)) {
            for (seq, value) in block.entries(number) {
                self.loose.insert(seq, value);
            }
        }
        self.packed.take_if(|packed| packed.len() == 0);
    }
}

impl<T: Columnar> PageView<'_, T> {
    #[inline(always)]
    fn bits(self) -> u64 {
        let packed = self.block.map_or(0, |block| block.bits(self.number));
        self.loose.map_or(0, Page::bits) | packed
    }

    #[inline]
    fn entries(self, mask: u64) -> impl Iterator<Item = (Seq, T)> {
        members(self.number, self.bits() & mask).filter_map(move |seq| {
            let loose = self.loose.and_then(|page| page.get(locate(seq).1));
            let value = loose.or_else(|| Some(self.block?.value(seq)))?;
            Some((seq, value))
        })
    }

    #[inline(always)]
    fn for_each(self, mask: u64, mut visit: impl FnMut(Seq, T)) {
        let bits = self.bits() & mask;
        let slice = self.loose.and_then(|page| page.slice(bits));
        if let (Some(values), Some(first)) = (slice, members(self.number, bits).next()) {
            for (index, &value) in values.iter().enumerate() {
                visit(Seq(first.0 + index as u64), value);
            }
        } else {
            for (seq, value) in self.entries(mask) {
                visit(seq, value);
            }
        }
    }
}
