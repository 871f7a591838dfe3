//! An ordered set of sequence numbers. Each costs a few bits while they lie close together, and
//! next to nothing in a long run.

use std::ops::Range;

use super::Seq;
use super::pages::{
    Bitmap, LAST_PAGE, Page, Pages, locate, mask_from, members, page_masks, pages_of, union,
};

/// A set with no more members than this keeps a bitmap even for a page that is full.
const MAX_SHORT_LEN: usize = 2048;

/// Sequence numbers as bitmaps of 64 neighbours.
#[derive(Clone, Debug, Default)]
pub struct SeqSet {
    /// The set's first page is always here.
    pages: Pages<u64>,
    /// The numbers of further pages, which are full. `None` if it would be empty.
    full_pages: Option<Box<SeqSet>>,
    len: usize,
}

impl Page for u64 {
    fn is_empty(&self) -> bool {
        *self == 0
    }
}

impl SeqSet {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn contains(&self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.bits(page) & bit != 0
    }

    /// The members in one page.
    #[inline]
    pub(crate) fn bits(&self, page: u64) -> u64 {
        match self.pages.get(page) {
            Some(&bits) if bits != 0 => bits,
            _ if self.is_full_page(page) => u64::MAX,
            _ => 0,
        }
    }

    /// Returns whether `seq` is new to the set.
    #[inline]
    pub(crate) fn insert(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.insert_bits(page, bit) != 0
    }

    pub fn insert_range(&mut self, seqs: Range<Seq>) {
        for (page, mask) in page_masks(seqs) {
            self.insert_bits(page, mask);
        }
    }

    pub(crate) fn insert_block(&mut self, block: u64, bitmap: &Bitmap) {
        for (page, &bits) in pages_of(block).zip(bitmap) {
            if bits != 0 {
                self.insert_bits(page, bits);
            }
        }
    }

    /// Adds members of one page, and returns those that are new. `mask` must not be 0.
    #[inline(always)]
    fn insert_bits(&mut self, page: u64, mask: u64) -> u64 {
        let Some(bits) = self.pages.get_filled_mut(page) else {
            return self.add_page(page, mask);
        };
        let added = mask & !*bits;
        *bits |= mask;
        self.len += count(added);
        if *bits == u64::MAX && self.can_drop_bitmap(page) {
            self.drop_bitmap(page);
        }
        added
    }

    /// Returns whether `seq` was in the set.
    #[inline]
    pub(crate) fn remove(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.remove_bits(page, bit) != 0
    }

    /// Removes the members among `seqs`, and shows them to `visit` as runs, in order. Its time
    /// depends on the width of the range.
    #[inline]
    pub fn remove_range(&mut self, seqs: Range<Seq>, mut visit: impl FnMut(Range<Seq>)) {
        let mut run = seqs.start..seqs.start;
        for (page, mask) in page_masks(seqs) {
            let mut removed = self.remove_bits(page, mask);
            while let Some(start) = members(page, removed).next() {
                if start != run.end {
                    if !run.is_empty() {
                        visit(run);
                    }
                    run = start..start;
                }
                run.end.0 += u64::from((removed >> removed.trailing_zeros()).trailing_ones());
                // Clears the lowest run of bits.
                removed &= removed.wrapping_add(locate(start).1);
            }
        }
        if !run.is_empty() {
            visit(run);
        }
    }

    /// Removes members of one page, and returns those that were in the set.
    #[inline(always)]
    pub(crate) fn remove_bits(&mut self, page: u64, mask: u64) -> u64 {
        let Some(bits) = self.pages.get_filled_mut(page) else {
            return self.remove_from_full_page(page, mask);
        };
        let removed = *bits & mask;
        *bits &= !mask;
        self.len -= count(removed);
        if *bits == 0 {
            self.remove_page(page);
        }
        removed
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<Seq> {
        self.pages
            .first()
            .and_then(|(page, &bits)| members(page, bits).next())
    }

    #[inline]
    pub(crate) fn pop_first(&mut self) -> Option<Seq> {
        let seq = self.first()?;
        self.remove(seq);
        Some(seq)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Seq> + '_ {
        self.iter_from(Seq(0))
    }

    /// The members at and after `start`, in order.
    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = Seq> + '_ {
        let (first, _) = locate(start);
        let with_bitmap = self.pages.filled(first, LAST_PAGE).map(|(page, _)| page);
        let full = self
            .full_pages
            .iter()
            .flat_map(move |full| full.boxed_iter_from(Seq(first)));
        union(with_bitmap, full.map(|Seq(page)| page))
            .flat_map(move |page| members(page, self.bits(page) & mask_from(page, start)))
    }

    /// The memory that the set has allocated.
    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        let full = self.full_pages.as_ref();
        self.pages.heap_bytes(|_| 0) + full.map_or(0, |full| size_of::<Self>() + full.heap_bytes())
    }

    /// An iterator cannot contain its own type, as that of `full_pages` would be.
    fn boxed_iter_from(&self, start: Seq) -> Box<dyn Iterator<Item = Seq> + '_> {
        Box::new(self.iter_from(start))
    }

    #[inline]
    fn is_full_page(&self, page: u64) -> bool {
        let full = self.full_pages.as_ref();
        full.is_some_and(|full| full.contains(Seq(page)))
    }

    fn can_drop_bitmap(&self, page: u64) -> bool {
        self.len > MAX_SHORT_LEN && self.pages.first().is_some_and(|(first, _)| first < page)
    }

    #[inline(never)]
    fn drop_bitmap(&mut self, page: u64) {
        self.pages.remove(page);
        self.full_pages.get_or_insert_default().insert(Seq(page));
    }

    /// Inserts in a page that has no bitmap.
    #[inline(never)]
    fn add_page(&mut self, page: u64, mask: u64) -> u64 {
        debug_assert!(mask != 0);
        if self.is_full_page(page) {
            return 0;
        }
        self.len += count(mask);
        if mask == u64::MAX && self.can_drop_bitmap(page) {
            self.full_pages.get_or_insert_default().insert(Seq(page));
        } else {
            *self.pages.get_or_insert(page) = mask;
        }
        mask
    }

    #[inline(never)]
    fn remove_page(&mut self, page: u64) {
        self.pages.remove(page);
        if let Some(Seq(full)) = self.full_pages.as_ref().and_then(|full| full.first())
            && self.pages.first().is_none_or(|(first, _)| full < first)
        {
            self.take_full_page(full);
            *self.pages.get_or_insert(full) = u64::MAX;
        }
    }

    /// Removes from a page that has no bitmap.
    #[inline(never)]
    fn remove_from_full_page(&mut self, page: u64, mask: u64) -> u64 {
        if !self.take_full_page(page) {
            return 0;
        }
        if mask != u64::MAX {
            *self.pages.get_or_insert(page) = !mask;
        }
        self.len -= count(mask);
        mask
    }

    /// Returns whether the page was in `full_pages`.
    fn take_full_page(&mut self, page: u64) -> bool {
        let full = self.full_pages.as_mut();
        let was_full = full.is_some_and(|full| full.remove(Seq(page)));
        self.full_pages.take_if(|full| full.is_empty());
        was_full
    }
}

/// The oldest x86-64 has no instruction that counts bits, so the usual cases are taken first.
#[inline(always)]
fn count(bits: u64) -> usize {
    if bits & bits.wrapping_sub(1) == 0 {
        usize::from(bits != 0)
    } else {
        bits.count_ones() as usize
    }
}

impl FromIterator<Seq> for SeqSet {
    fn from_iter<I: IntoIterator<Item = Seq>>(seqs: I) -> Self {
        let mut set = Self::default();
        for seq in seqs {
            set.insert(seq);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::base::pages::MIN_SPAN;

    /// Numbers that lie close together, and numbers on pages far apart.
    fn seqs() -> impl Strategy<Value = u64> {
        prop_oneof![
            0..500u64,
            (0..12u64).prop_map(|step| step * MIN_SPAN / 3 * 64)
        ]
    }

    proptest! {
        #[test]
        fn agrees_with_a_plain_set(steps in vec((0..4u8, seqs()), 0..600)) {
            let mut set = SeqSet::default();
            let mut plain = BTreeSet::new();
            for (step, seq) in steps {
                match step {
                    0 => prop_assert_eq!(set.remove(Seq(seq)), plain.remove(&Seq(seq))),
                    1 => prop_assert_eq!(set.pop_first(), plain.pop_first()),
                    _ => prop_assert_eq!(set.insert(Seq(seq)), plain.insert(Seq(seq))),
                }
                prop_assert_eq!((set.len(), set.first()), (plain.len(), plain.first().copied()));
                prop_assert_eq!(set.contains(Seq(seq)), plain.contains(&Seq(seq)));
                prop_assert!(set.iter_from(Seq(seq)).eq(plain.range(Seq(seq)..).copied()));
            }
            prop_assert!(set.iter().eq(plain));
        }
    }

    #[test]
    fn long_runs_agree_with_a_plain_set() {
        for seed in 0..12 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut set = SeqSet::default();
            let mut plain = BTreeSet::new();
            for _ in 0..100 {
                let start = rng.u64(..20_000);
                let longest = [3, 200, 6000][rng.usize(..3)];
                let range = start..start + rng.u64(..longest);
                let seqs = Seq(range.start)..Seq(range.end);
                let each = range.map(Seq);
                match rng.u8(..6) {
                    0 | 1 => {
                        set.insert_range(seqs.clone());
                        plain.extend(each);
                    }
                    2 => each.for_each(|seq| assert_eq!(set.insert(seq), plain.insert(seq))),
                    3 => each.for_each(|seq| assert_eq!(set.remove(seq), plain.remove(&seq))),
                    4 => each.for_each(|_| assert_eq!(set.pop_first(), plain.pop_first())),
                    _ => {
                        let mut runs = Vec::new();
                        set.remove_range(seqs.clone(), |run| runs.push(run.start.0..run.end.0));
                        assert!(runs.windows(2).all(|pair| pair[0].end < pair[1].start));
                        let expected = plain.extract_if(seqs.clone(), |_| true);
                        assert!(runs.into_iter().flatten().map(Seq).eq(expected));
                    }
                }
                assert_eq!(
                    (set.len(), set.first()),
                    (plain.len(), plain.first().copied())
                );
                let expected = plain.range(seqs.start..).copied().take(200);
                assert!(
                    set.iter_from(seqs.start).take(200).eq(expected),
                    "seed {seed}"
                );
            }
            assert!(set.iter().eq(plain), "seed {seed}");
        }
    }

    #[test]
    fn long_run_takes_next_to_no_memory() {
        let mut set = SeqSet::default();
        set.insert_range(Seq(7)..Seq(5_000_000));
        assert!(set.heap_bytes() < 4096, "{} bytes", set.heap_bytes());
    }
}
