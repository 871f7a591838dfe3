//! The storage behind `SeqMap` and `SeqSet`: numbered pages, each for 64 neighbouring sequence
//! numbers.
//!
//! The newest pages, for as long as they lie close together, form a window in which a page is found
//! by a subtraction. Older ones move to a tree, so that one old entry does not keep all the empty
//! pages after it.

use std::collections::{BTreeMap, VecDeque};

use super::Seq;

/// The window may always span this many pages.
pub(super) const MIN_SPAN: u64 = 128;
/// The window may span more while at least one page in this many is not empty.
const SPARSENESS: u64 = 4;
/// A window that has emptied keeps no more room than this.
const IDLE_PAGES: usize = 4;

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

    pub(crate) fn remove(&mut self, number: u64) {
        match self.window.get_mut(self.window_index(number)) {
            Some(page) => {
                *page = P::default();
                self.filled_count -= 1;
            }
            None => {
                self.older.remove(&number);
            }
        }
        self.narrow_to(self.end());
        if self.window.capacity() > 4 * self.window.len() {
            self.window.shrink_to(IDLE_PAGES.max(2 * self.window.len()));
        }
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(u64, &P)> {
        match self.older.first_key_value() {
            Some((&number, page)) => Some((number, page)),
            None => Some((self.start, self.window.front()?)),
        }
    }

    /// The pages at and after `first`, some of which may be empty.
    pub(crate) fn iter_from(&self, first: u64) -> impl Iterator<Item = (u64, &P)> {
        let skipped = first
            .saturating_sub(self.start)
            .min(self.window.len() as u64);
        let window = (self.start + skipped..).zip(self.window.range(skipped as usize..));
        self.older
            .range(first..)
            .map(|(&number, page)| (number, page))
            .chain(window)
    }

    /// The index is out of bounds if the page lies on either side of the window.
    #[inline(always)]
    fn window_index(&self, number: u64) -> usize {
        number.wrapping_sub(self.start) as usize
    }

    #[inline(never)]
    fn insert(&mut self, number: u64) -> &mut P {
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
