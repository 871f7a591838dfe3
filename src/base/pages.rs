//! The storage behind `SeqMap` and `SeqSet`: numbered pages, each for 64 neighbouring sequence
//! numbers or for a block of those.
//!
//! The newest pages, for as long as they lie close together, form a window in which a page is found
//! by a subtraction. Older ones move to a tree, so that one old entry does not keep all the empty
//! pages after it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::Seq;

/// How many sequence numbers a page is for.
pub(crate) const PAGE_LEN: u64 = 64;
pub(super) const LAST_PAGE: u64 = u64::MAX / PAGE_LEN;
/// How many neighbouring pages make a *block*.
pub(crate) const BLOCK_PAGES: usize = 16;
pub(super) const BLOCK_LEN: usize = BLOCK_PAGES * PAGE_LEN as usize;

/// A bit for each of a block's sequence numbers.
pub(crate) type Bitmap = [u64; BLOCK_PAGES];

/// The window may always span this many pages.
pub(super) const MIN_SPAN: u64 = 128;
/// The window may span more while at least one page in this many is not empty.
const SPARSENESS: u64 = 4;
/// A window that has emptied keeps no more room than this.
const IDLE_PAGES: usize = 4;
/// A window that is in use keeps this much room, so that batches do not resize it.
const BUSY_PAGES: usize = 32;

/// A default page must be empty.
pub(super) trait Page: Default {
    fn is_empty(&self) -> bool;
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pages<P> {
    /// Each is numbered below the whole window.
    older: BTreeMap<u64, P>,
    /// The pages from `start` on. The first is never empty.
    window: VecDeque<P>,
    start: u64,
    /// How many pages of the window are not empty.
    filled_count: u64,
}

impl<P: Page> Pages<P> {
    /// The page may be empty.
    #[inline(always)]
    pub(crate) fn get(&self, number: u64) -> Option<&P> {
        self.window
            .get(self.window_index(number))
            .or_else(|| self.older.get(&number))
    }

    /// The page may be empty, and must then stay so. A caller that empties a page must
    /// [`remove`](Self::remove) it.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, number: u64) -> Option<&mut P> {
        self.window
            .get_mut(self.window_index(number))
            .or_else(|| self.older.get_mut(&number))
    }

    /// A page that is not empty. A caller that empties it must [`remove`](Self::remove) it.
    #[inline(always)]
    pub(crate) fn get_filled_mut(&mut self, number: u64) -> Option<&mut P> {
        self.get_mut(number).filter(|page| !page.is_empty())
    }

    /// The caller must not leave the page empty.
    #[inline(always)]
    pub(crate) fn get_or_insert(&mut self, number: u64) -> &mut P {
        let index = self.window_index(number);
        if self.window.get(index).is_some_and(|page| !page.is_empty()) {
            &mut self.window[index]
        } else {
            self.insert(number)
        }
    }

    /// Removes a page that was filled, although the caller may just have emptied it.
    #[inline]
    pub(crate) fn remove(&mut self, number: u64) -> P {
        // A queue whose consumers keep up removes its only page all the time.
        let is_only_page = number == self.start && self.window.len() == 1;
        if is_only_page && self.window.capacity() <= IDLE_PAGES {
            self.filled_count = 0;
            return self.window.pop_front().unwrap_or_default();
        }
        let removed = match self.window.get_mut(self.window_index(number)) {
            Some(page) => {
                self.filled_count -= 1;
                std::mem::take(page)
            }
            None => self.older.remove(&number).unwrap_or_default(),
        };
        self.narrow_to(self.end());
        if self.window.is_empty() {
            self.window.shrink_to(IDLE_PAGES);
        } else if self.window.capacity() > 4 * self.window.len() {
            self.window.shrink_to(BUSY_PAGES.max(2 * self.window.len()));
        }
        removed
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(u64, &P)> {
        match self.older.first_key_value() {
            Some((&number, page)) => Some((number, page)),
            None => Some((self.start, self.window.front()?)),
        }
    }

    /// The pages from `first` to `last` that are not empty. `first` must not be after `last`.
    pub(crate) fn filled(&self, first: u64, last: u64) -> impl Iterator<Item = (u64, &P)> {
        let index_of = |number: u64| number.clamp(self.start, self.end()) - self.start;
        let indexes = index_of(first) as usize..index_of(last + 1) as usize;
        let window = (self.start + indexes.start as u64..).zip(self.window.range(indexes));
        self.older
            .range(first..=last)
            .map(|(&number, page)| (number, page))
            .chain(window.filter(|(_, page)| !page.is_empty()))
    }

    /// About how much memory is allocated. `bytes_of` gives what a page has allocated itself.
    #[cfg(test)]
    pub(crate) fn heap_bytes(&self, bytes_of: impl Fn(&P) -> usize) -> usize {
        let slot_count = self.window.capacity() + 2 * self.older.len();
        let pages = self.older.values().chain(&self.window);
        slot_count * size_of::<P>() + pages.map(bytes_of).sum::<usize>()
    }

    /// The index is out of bounds if the page lies on either side of the window.
    #[inline(always)]
    fn window_index(&self, number: u64) -> usize {
        number.wrapping_sub(self.start) as usize
    }

    #[inline(never)]
    fn insert(&mut self, number: u64) -> &mut P {
        if self.window.is_empty() && self.older.is_empty() {
            self.start = number;
            self.filled_count = 1;
            return self.window.push_back_mut(P::default());
        }
        let is_far_behind = !self.window.is_empty() && number + MIN_SPAN < self.start;
        let is_among_older = self
            .older
            .last_key_value()
            .is_some_and(|(&last, _)| number <= last);
        if is_far_behind || is_among_older {
            return self.older.entry(number).or_default();
        }
        self.narrow_to(number + 1);
        if self.window.is_empty() {
            self.start = number;
        }
        while self.start > number {
            self.window.push_front(P::default());
            self.start -= 1;
        }
        let index = self.window_index(number);
        self.window
            .resize_with(self.window.len().max(index + 1), P::default);
        self.filled_count += 1;
        &mut self.window[index]
    }

    /// Takes pages off the front of the window, until the first is not empty and the window may
    /// stretch as far as `end`.
    fn narrow_to(&mut self, end: u64) {
        while let Some(front) = self.window.front() {
            let is_too_wide = self.start + self.max_span() < end;
            if !front.is_empty() && !is_too_wide {
                break;
            }
            if let Some(page) = self.window.pop_front().filter(|page| !page.is_empty()) {
                self.older.insert(self.start, page);
                self.filled_count -= 1;
            }
            self.start += 1;
        }
    }

    fn end(&self) -> u64 {
        self.start + self.window.len() as u64
    }

    fn max_span(&self) -> u64 {
        MIN_SPAN.max(SPARSENESS * self.filled_count)
    }
}

/// The page that holds `seq`, and its bit there.
#[inline(always)]
pub(crate) fn locate(seq: Seq) -> (u64, u64) {
    (seq.0 >> 6, 1 << (seq.0 & 63))
}

/// The number of the block that a page is in.
#[inline(always)]
pub(crate) fn block_of(page: u64) -> u64 {
    page / BLOCK_PAGES as u64
}

#[inline(always)]
pub(crate) fn block_of_seq(seq: Seq) -> u64 {
    seq.0 / BLOCK_LEN as u64
}

#[inline(always)]
pub(crate) fn pages_of(block: u64) -> Range<u64> {
    block * BLOCK_PAGES as u64..(block + 1) * BLOCK_PAGES as u64
}

/// The sequence numbers that a page's bitmap stands for, in order.
#[inline]
pub(crate) fn members(page: u64, mut bits: u64) -> impl Iterator<Item = Seq> {
    std::iter::from_fn(move || {
        if bits == 0 {
            return None;
        }
        let seq = Seq(page << 6 | u64::from(bits.trailing_zeros()));
        // Clears the lowest bit.
        bits &= bits - 1;
        Some(seq)
    })
}

/// The bits of a page that stand for `start` and later numbers. It must not be an earlier page.
#[inline(always)]
pub(crate) fn mask_from(page: u64, start: Seq) -> u64 {
    let (first_page, bit) = locate(start);
    if page == first_page {
        !(bit - 1)
    } else {
        u64::MAX
    }
}

/// The bits of a page that stand for `seqs`, of which it must have some.
#[inline(always)]
pub(super) fn range_mask(page: u64, seqs: &Range<Seq>) -> u64 {
    let (end_page, end_bit) = locate(seqs.end);
    let before_end = if page == end_page {
        end_bit - 1
    } else {
        u64::MAX
    };
    mask_from(page, seqs.start) & before_end
}

/// Each page that has some of `seqs`, with the bits that stand for those.
#[inline(always)]
pub(crate) fn page_masks(seqs: Range<Seq>) -> impl Iterator<Item = (u64, u64)> {
    let (first, _) = locate(seqs.start);
    let end = if seqs.is_empty() {
        first
    } else {
        seqs.end.0.div_ceil(PAGE_LEN)
    };
    (first..end).map(move |page| (page, range_mask(page, &seqs)))
}

/// The numbers of two rising sequences, in order and each once.
pub(crate) fn union<T: Copy + Ord>(
    left: impl Iterator<Item = T>,
    right: impl Iterator<Item = T>,
) -> impl Iterator<Item = T> {
    let mut left = left.peekable();
    let mut right = right.peekable();
    std::iter::from_fn(move || {
        let next = *left.peek().into_iter().chain(right.peek()).min()?;
        left.next_if_eq(&next);
        right.next_if_eq(&next);
        Some(next)
    })
}
