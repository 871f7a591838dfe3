//! Numbered pages in order, each for 64 neighbouring sequence numbers. The newest, and as many before them as lie close
//! together, are found by a subtraction. The rest are in a tree, so a straggler costs only itself.

use std::collections::{BTreeMap, VecDeque};

use super::Seq;

/// The window may always span this many pages. A test's few numbers must reach past it too.
const MIN_SPAN: u64 = if cfg!(test) { 3 } else { 128 };
/// It may span more while one in this many is not blank.
const SPARSENESS: u64 = if cfg!(test) { 2 } else { 4 };
/// A window that has emptied keeps no more room than this.
const IDLE_PAGES: usize = 4;

/// The default is blank.
pub(super) trait Page: Default {
    fn is_blank(&self) -> bool;
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pages<P> {
    /// Each is numbered below the whole window.
    older: BTreeMap<u64, P>,
    /// The pages from `start` on. The first is never blank.
    window: VecDeque<P>,
    start: u64,
    /// How many pages of the window are not blank.
    filled_count: u64,
}

impl<P: Page> Pages<P> {
    /// The page may be blank.
    #[inline(always)]
    pub(crate) fn get(&self, number: u64) -> Option<&P> {
        self.window
            .get(self.place(number))
            .or_else(|| self.older.get(&number))
    }

    /// The page may be blank, and must then stay so. Whoever makes it blank must [`remove`](Self::remove) it.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, number: u64) -> Option<&mut P> {
        self.window
            .get_mut(self.place(number))
            .or_else(|| self.older.get_mut(&number))
    }

    /// The caller must not leave the page blank.
    #[inline(always)]
    pub(crate) fn get_or_insert(&mut self, number: u64) -> &mut P {
        let place = self.place(number);
        if self.window.get(place).is_some_and(|page| !page.is_blank()) {
            &mut self.window[place]
        } else {
            self.insert(number)
        }
    }

    pub(crate) fn remove(&mut self, number: u64) {
        match self.window.get_mut(self.place(number)) {
            Some(page) => (*page, self.filled_count) = (P::default(), self.filled_count - 1),
            None => drop(self.older.remove(&number)),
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

    /// The pages at and after `first`, some of which may be blank.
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

    /// Past the window's end if the page is on either side of it.
    #[inline(always)]
    fn place(&self, number: u64) -> usize {
        number.wrapping_sub(self.start) as usize
    }

    #[inline(never)]
    fn insert(&mut self, number: u64) -> &mut P {
        let is_far_behind = !self.window.is_empty() && number + MIN_SPAN < self.start;
        if is_far_behind
            || self
                .older
                .last_key_value()
                .is_some_and(|(&last, _)| number <= last)
        {
            return self.older.entry(number).or_default();
        }
        self.narrow_to(number + 1);
        if self.window.is_empty() {
            self.start = number;
        }
        (number..self.start).for_each(|_| self.window.push_front(P::default()));
        self.start = self.start.min(number);
        let place = self.place(number);
        self.window
            .resize_with(self.window.len().max(place + 1), P::default);
        self.filled_count += 1;
        &mut self.window[place]
    }

    /// Takes pages off the front until the first is not blank, and the window may reach as far as `end`.
    fn narrow_to(&mut self, end: u64) {
        while self
            .window
            .front()
            .is_some_and(|page| page.is_blank() || self.start + self.max_span() < end)
        {
            if let Some(page) = self.window.pop_front().filter(|page| !page.is_blank()) {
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
        (bits != 0).then(|| {
            let seq = Seq(page << 6 | u64::from(bits.trailing_zeros()));
            bits &= bits - 1;
            seq
        })
    })
}
