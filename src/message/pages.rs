//! Numbered pages in order, each for 64 neighbouring sequence numbers. The newest are found by a subtraction, since
//! nearly all that happens in a queue happens there. The rest are in a tree, so a straggler costs only itself.

use std::collections::{BTreeMap, VecDeque};

use super::Seq;

/// The most pages that the window spans, blank ones included. A test's few numbers must reach past it too.
const WINDOW_PAGES: u64 = if cfg!(test) { 3 } else { 128 };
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
}

impl<P: Page> Pages<P> {
    /// The page may be blank.
    #[inline(always)]
    pub fn get(&self, number: u64) -> Option<&P> {
        self.window.get(self.place(number)).or_else(|| self.older.get(&number))
    }

    /// The page may be blank, and must then stay so. Whoever makes it blank must [`remove`](Self::remove) it.
    #[inline(always)]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut P> {
        self.window.get_mut(self.place(number)).or_else(|| self.older.get_mut(&number))
    }

    /// The caller must not leave the page blank.
    #[inline(always)]
    pub fn get_or_insert(&mut self, number: u64) -> &mut P {
        let place = self.place(number);
        if place < self.window.len() { &mut self.window[place] } else { self.insert(number) }
    }

    pub fn remove(&mut self, number: u64) {
        match self.window.get_mut(self.place(number)) {
            Some(page) => *page = P::default(),
            None => drop(self.older.remove(&number)),
        }
        self.trim();
        if self.window.is_empty() {
            self.window.shrink_to(IDLE_PAGES);
        }
    }

    #[inline]
    pub fn first(&self) -> Option<(u64, &P)> {
        match self.older.first_key_value() {
            Some((&number, page)) => Some((number, page)),
            None => Some((self.start, self.window.front()?)),
        }
    }

    /// The pages at and after `first`, some of which may be blank.
    pub fn iter_from(&self, first: u64) -> impl Iterator<Item = (u64, &P)> {
        let skipped = first.saturating_sub(self.start).min(self.window.len() as u64);
        let window = (self.start + skipped..).zip(self.window.range(skipped as usize..));
        self.older.range(first..).map(|(&number, page)| (number, page)).chain(window)
    }

    /// Past the window's end if the page is on either side of it.
    #[inline(always)]
    fn place(&self, number: u64) -> usize {
        number.wrapping_sub(self.start) as usize
    }

    #[inline(never)]
    fn insert(&mut self, number: u64) -> &mut P {
        let is_far_behind = !self.window.is_empty() && number + WINDOW_PAGES < self.start + self.window.len() as u64;
        if is_far_behind || self.older.last_key_value().is_some_and(|(&last, _)| number <= last) {
            return self.older.entry(number).or_default();
        }
        while let Some(page) = self.window.pop_front_if(|_| self.start + WINDOW_PAGES <= number) {
            self.older.insert(self.start, page);
            self.start += 1;
            self.trim();
        }
        if self.window.is_empty() {
            self.start = number;
        }
        (number..self.start).for_each(|_| self.window.push_front(P::default()));
        self.start = self.start.min(number);
        let place = self.place(number);
        self.window.resize_with(self.window.len().max(place + 1), P::default);
        &mut self.window[place]
    }

    fn trim(&mut self) {
        while self.window.pop_front_if(|page| page.is_blank()).is_some() {
            self.start += 1;
        }
    }
}

/// The page that holds `seq`, and its bit there.
#[inline(always)]
pub fn locate(seq: Seq) -> (u64, u64) {
    (seq.0 >> 6, 1 << (seq.0 & 63))
}

/// The sequence numbers that a page's bitmap stands for, in order.
#[inline]
pub fn members(page: u64, mut bits: u64) -> impl Iterator<Item = Seq> {
    std::iter::from_fn(move || {
        (bits != 0).then(|| {
            let seq = Seq(page << 6 | u64::from(bits.trailing_zeros()));
            bits &= bits - 1;
            seq
        })
    })
}
