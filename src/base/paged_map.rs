//! An ordered map from sequence numbers, which keeps its values as they are. It stores no keys, so
//! an entry costs its value and about one byte.
//!
//! It is for what stays short. [`SeqMap`](super::SeqMap) adds packing to it.

use super::Seq;
use super::pages::{self, PAGE_LEN, Pages, locate, members};

/// No more buffers than this wait to be used again.
const MAX_SPARE_BUFFERS: usize = 32;
/// A map that has emptied keeps one buffer, if it has room for no more values than this.
const IDLE_CAPACITY: usize = 4;

/// Values in pages of 64 neighbouring sequence numbers. A page shrinks when most of its entries are
/// removed, so that a few old ones do not hold on to the memory of their neighbours.
#[derive(Clone, Debug)]
pub(crate) struct PagedMap<T> {
    pages: Pages<Page<T>>,
    len: usize,
    /// The emptied buffers of removed pages, so that steady traffic allocates nothing.
    spare_buffers: Vec<Vec<T>>,
}

#[derive(Clone, Debug)]
pub(super) struct Page<T> {
    /// A bit for each number that has a slot in `values`. The slots are in the order of the bits.
    stored: u64,
    /// The stored numbers that have not been removed. A removal only clears a bit here.
    live: u64,
    values: Vec<T>,
}

impl<T> Default for PagedMap<T> {
    fn default() -> Self {
        Self {
            pages: Pages::default(),
            len: 0,
            spare_buffers: Vec::new(),
        }
    }
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self {
            stored: 0,
            live: 0,
            values: Vec::new(),
        }
    }
}

impl<T> pages::Page for Page<T> {
    fn is_empty(&self) -> bool {
        self.live == 0
    }
}

impl<T: Copy> PagedMap<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn get(&self, seq: Seq) -> Option<T> {
        let (number, bit) = locate(seq);
        self.pages.get(number)?.get(bit)
    }

    /// Returns the value that `seq` had before.
    #[inline(always)]
    pub(crate) fn insert(&mut self, seq: Seq, value: T) -> Option<T> {
        let (number, bit) = locate(seq);
        let previous = match self.pages.get_filled_mut(number) {
            Some(page) => page.insert(bit, value),
            None => self.add_page(number).insert(bit, value),
        };
        self.len += usize::from(previous.is_none());
        previous
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, seq: Seq) -> Option<T> {
        let (number, bit) = locate(seq);
        let page = self.pages.get_mut(number)?;
        let value = page.get(bit)?;
        page.clear(bit);
        self.len -= 1;
        if page.live == 0 {
            self.remove_page(number);
        }
        Some(value)
    }

    /// The page may be empty.
    #[inline]
    pub(super) fn page(&self, number: u64) -> Option<&Page<T>> {
        self.pages.get(number)
    }

    /// The first page that is not empty.
    #[inline]
    pub(super) fn first_page(&self) -> Option<(u64, &Page<T>)> {
        self.pages.first()
    }

    /// The pages from `first` to `last` that are not empty.
    pub(super) fn pages(&self, first: u64, last: u64) -> impl Iterator<Item = u64> {
        self.pages.filled(first, last).map(|(number, _)| number)
    }

    /// Gives a value to each of a page's numbers in `mask`, whose bits must be consecutive.
    #[inline]
    pub(super) fn fill(&mut self, number: u64, mask: u64, mut value_of: impl FnMut(Seq) -> T) {
        let page = match self.pages.get_filled_mut(number) {
            Some(page) => page,
            None => self.add_page(number),
        };
        let new_count = (mask & !page.live).count_ones() as usize;
        let first_bit = mask.trailing_zeros();
        let is_past_last_slot = 1 << first_bit > page.stored;
        if is_past_last_slot {
            let first = number * PAGE_LEN + u64::from(first_bit);
            let values = (0..new_count as u64).map(|index| value_of(Seq(first + index)));
            page.reserve(new_count);
            page.values.extend(values);
            page.stored |= mask;
            page.live |= mask;
        } else {
            for seq in members(number, mask) {
                page.insert(locate(seq).1, value_of(seq));
            }
        }
        self.len += new_count;
    }

    /// Removes those of a page's numbers that are in `mask`.
    #[inline]
    pub(super) fn clear(&mut self, number: u64, mask: u64) {
        let Some(page) = self.pages.get_mut(number) else {
            return;
        };
        let bits = page.live & mask;
        if bits == 0 {
            return;
        }
        page.clear(bits);
        self.len -= bits.count_ones() as usize;
        if page.live == 0 {
            self.remove_page(number);
        }
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let bytes_of = |values: &Vec<T>| values.capacity() * size_of::<T>();
        let spare_bytes: usize = self.spare_buffers.iter().map(bytes_of).sum();
        spare_bytes + self.pages.heap_bytes(|page| bytes_of(&page.values))
    }

    /// The caller must not leave the page empty.
    #[inline(never)]
    fn add_page(&mut self, number: u64) -> &mut Page<T> {
        // A page that follows a well-filled one will probably fill too.
        let previous = self.pages.get(number.wrapping_sub(1));
        let will_fill = previous.is_some_and(|page| page.values.len() > PAGE_LEN as usize / 2);
        let mut values = Vec::new();
        if will_fill || self.len == 0 {
            values = self.spare_buffers.pop().unwrap_or_default();
        }
        if will_fill {
            values.reserve_exact(PAGE_LEN as usize);
        }
        let page = self.pages.get_or_insert(number);
        page.values = values;
        page
    }

    #[inline(never)]
    fn remove_page(&mut self, number: u64) {
        let mut buffer = self.pages.remove(number).values;
        buffer.clear();
        if self.len == 0 {
            self.spare_buffers.clear();
            self.spare_buffers.shrink_to(1);
            if buffer.capacity() <= IDLE_CAPACITY {
                self.spare_buffers.reserve_exact(1);
                self.spare_buffers.push(buffer);
            }
            return;
        }
        // The spare buffers never take much more memory than the entries do.
        let max_count = MAX_SPARE_BUFFERS.min(self.len.div_ceil(PAGE_LEN as usize));
        self.spare_buffers.push(buffer);
        self.spare_buffers.truncate(max_count);
    }
}

impl<T: Copy> Page<T> {
    #[inline(always)]
    pub(super) fn bits(&self) -> u64 {
        self.live
    }

    #[inline(always)]
    pub(super) fn get(&self, bit: u64) -> Option<T> {
        (self.live & bit != 0).then(|| self.values[self.index(bit)])
    }

    /// The values of `bits`, if those are live and consecutive.
    #[inline]
    pub(super) fn slice(&self, bits: u64) -> Option<&[T]> {
        let lowest = bits & bits.wrapping_neg();
        let is_consecutive = bits != 0 && bits.wrapping_add(lowest) & bits == 0;
        if !is_consecutive || self.live & bits != bits {
            return None;
        }
        let count = u64::BITS - bits.leading_zeros() - bits.trailing_zeros();
        Some(&self.values[self.index(lowest)..][..count as usize])
    }

    /// The slot of `bit`, which is the number of stored bits below it.
    #[inline(always)]
    fn index(&self, bit: u64) -> usize {
        let below = self.stored & (bit - 1);
        let lowest = self.stored & self.stored.wrapping_neg();
        // Most pages have no gaps. That spares counting bits, for which the oldest x86-64 has no
        // instruction.
        if below == bit - 1 {
            bit.trailing_zeros() as usize
        } else if below.wrapping_add(lowest) == bit {
            (bit.trailing_zeros() - lowest.trailing_zeros()) as usize
        } else {
            below.count_ones() as usize
        }
    }

    /// Makes room for more values, and never for more than a page can have.
    #[inline]
    fn reserve(&mut self, count: usize) {
        let needed = self.values.len() + count;
        if needed > self.values.capacity() {
            self.values
                .reserve_exact(needed.next_power_of_two() - self.values.len());
        }
    }

    #[inline(always)]
    fn insert(&mut self, bit: u64, value: T) -> Option<T> {
        let mut previous = None;
        let is_past_last_slot = bit > self.stored;
        if is_past_last_slot {
            self.values.push(value);
        } else {
            previous = self.insert_among_slots(bit, value);
        }
        self.stored |= bit;
        self.live |= bit;
        previous
    }

    fn insert_among_slots(&mut self, bit: u64, value: T) -> Option<T> {
        let index = self.index(bit);
        if self.stored & bit == 0 {
            self.values.insert(index, value);
            return None;
        }
        let old = std::mem::replace(&mut self.values[index], value);
        (self.live & bit != 0).then_some(old)
    }

    #[inline(always)]
    fn clear(&mut self, bits: u64) {
        self.live &= !bits;
        // A page that drains from its front will soon be freed whole. So it is worth shrinking only
        // if it still has entries before those removed.
        let has_earlier_entries = self.live & (bits - 1) != 0;
        if has_earlier_entries {
            self.shrink_if_thin();
        }
    }

    #[inline(never)]
    fn shrink_if_thin(&mut self) {
        let live_count = self.live.count_ones() as usize;
        if live_count * 4 > self.values.len() || self.values.len() <= 4 {
            return;
        }
        let mut kept = Vec::with_capacity(live_count);
        kept.extend(members(0, self.live).filter_map(|seq| self.get(locate(seq).1)));
        self.values = kept;
        self.stored = self.live;
    }
}
