//! An ordered map from sequence numbers. It stores no keys, so an entry costs its value and about
//! one byte.

use super::Seq;
use super::pages::{self, Pages, locate, members};

/// Values in pages of 64 neighbouring sequence numbers. A page shrinks when most of its entries are
/// removed, so that a few old ones do not hold on to the memory of their neighbours.
#[derive(Clone, Debug)]
pub struct SeqMap<T> {
    pages: Pages<Page<T>>,
    len: usize,
}

#[derive(Clone, Debug)]
struct Page<T> {
    /// A bit for each number that has a slot in `values`. The slots are in the order of the bits.
    stored: u64,
    /// The stored numbers that have not been removed. A removal only clears a bit here.
    live: u64,
    values: Vec<T>,
}

impl<T> Default for SeqMap<T> {
    fn default() -> Self {
        Self {
            pages: Pages::default(),
            len: 0,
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

impl<T: Copy> SeqMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn get(&self, seq: Seq) -> Option<T> {
        let (number, bit) = locate(seq);
        self.pages
            .get(number)
            .filter(|page| page.live & bit != 0)
            .map(|page| page.values[page.index(bit)])
    }

    /// Returns the value that `seq` had before.
    #[inline]
    pub(crate) fn insert(&mut self, seq: Seq, value: T) -> Option<T> {
        let (number, bit) = locate(seq);
        // A page that follows a well-filled one will probably fill too.
        let will_fill = bit == 1
            && self
                .pages
                .get(number.wrapping_sub(1))
                .is_some_and(|page| page.values.len() > 32);
        let page = self.pages.get_or_insert(number);
        if will_fill && page.values.is_empty() {
            page.values.reserve_exact(64);
        }
        let previous = page.insert(bit, value);
        self.len += usize::from(previous.is_none());
        previous
    }

    #[inline]
    pub(crate) fn remove(&mut self, seq: Seq) -> Option<T> {
        let (number, bit) = locate(seq);
        let page = self.pages.get_mut(number)?;
        let value = page.remove(bit)?;
        if page.live == 0 {
            self.pages.remove(number);
        }
        self.len -= 1;
        Some(value)
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(Seq, T)> {
        let (number, page) = self.pages.first()?;
        page.entries(number, page.live).next()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seq, T)> + '_ {
        self.iter_from(Seq(0))
    }

    /// The entries at and after `start`, in order.
    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = (Seq, T)> + '_ {
        let (first, bit) = locate(start);
        self.pages.iter_from(first).flat_map(move |(number, page)| {
            let before_start = if number == first { bit - 1 } else { 0 };
            page.entries(number, page.live & !before_start)
        })
    }
}

impl<T: Copy> Page<T> {
    /// The slot of `bit`, which is the number of stored bits below it.
    #[inline(always)]
    fn index(&self, bit: u64) -> usize {
        let below = self.stored & (bit - 1);
        // Most pages have no gaps. That spares counting bits, for which the oldest x86-64 has no
        // instruction.
        if below == bit - 1 {
            bit.trailing_zeros() as usize
        } else {
            below.count_ones() as usize
        }
    }

    fn entries(&self, number: u64, bits: u64) -> impl Iterator<Item = (Seq, T)> + '_ {
        members(number, bits).map(|seq| {
            let (_, bit) = locate(seq);
            (seq, self.values[self.index(bit)])
        })
    }

    #[inline(always)]
    fn insert(&mut self, bit: u64, value: T) -> Option<T> {
        let mut previous = None;
        let is_past_last_slot = bit > self.stored;
        if is_past_last_slot {
            self.values.push(value);
        } else if self.stored & bit == 0 {
            self.values.insert(self.index(bit), value);
        } else {
            let index = self.index(bit);
            let old = std::mem::replace(&mut self.values[index], value);
            if self.live & bit != 0 {
                previous = Some(old);
            }
        }
        self.stored |= bit;
        self.live |= bit;
        previous
    }

    #[inline(always)]
    fn remove(&mut self, bit: u64) -> Option<T> {
        if self.live & bit == 0 {
            return None;
        }
        let value = self.values[self.index(bit)];
        self.live &= !bit;
        // A page that drains from its front will soon be freed whole. So it is worth shrinking only
        // if it still has entries before the one removed.
        let has_earlier_entries = self.live & (bit - 1) != 0;
        if has_earlier_entries
            && self.live.count_ones() as usize * 4 <= self.values.len()
            && self.values.len() > 4
        {
            self.shrink();
        }
        Some(value)
    }

    #[inline(never)]
    fn shrink(&mut self) {
        let mut kept = Vec::with_capacity(self.live.count_ones() as usize);
        kept.extend(self.entries(0, self.live).map(|(_, value)| value));
        self.values = kept;
        self.stored = self.live;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::base::pages::MIN_SPAN;

    /// Numbers that lie close together, and numbers on pages far apart.
    fn seqs() -> impl Strategy<Value = u64> {
        prop_oneof![
            0..150u64,
            (0..12u64).prop_map(|step| step * MIN_SPAN / 3 * 64)
        ]
    }

    proptest! {
        #[test]
        fn agrees_with_a_plain_map(steps in vec((0..5u8, seqs(), any::<u16>()), 0..900)) {
            let mut map = SeqMap::default();
            let mut plain = BTreeMap::new();
            // The first third of the steps mostly insert, and the rest mostly remove.
            let filling_steps = steps.len() / 3;
            for (index, (step, seq, value)) in steps.into_iter().enumerate() {
                let seq = Seq(seq);
                if (step == 0) == (index < filling_steps) {
                    prop_assert_eq!(map.remove(seq), plain.remove(&seq));
                } else {
                    prop_assert_eq!(map.insert(seq, value), plain.insert(seq, value));
                }
                prop_assert_eq!(map.len(), plain.len());
                prop_assert_eq!(map.get(seq), plain.get(&seq).copied());
                let copied = |(&seq, &value): (&Seq, &u16)| (seq, value);
                prop_assert_eq!(map.first(), plain.first_key_value().map(copied));
                prop_assert!(map.iter_from(seq).eq(plain.range(seq..).map(copied)));
            }
        }
    }
}
