//! An ordered set of sequence numbers that costs a few bits for each while they lie close together.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::Seq;

/// Sequence numbers as bitmaps of 64 neighbours.
#[derive(Clone, Debug, Default)]
pub struct SeqSet {
    pages: BTreeMap<u64, u64>,
    len: usize,
}

impl SeqSet {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.pages.get(&page).is_some_and(|bits| bits & bit != 0)
    }

    /// Returns whether `seq` is new to the set.
    pub fn insert(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        let bits = match self.pages.last_entry() {
            Some(last) if *last.key() == page => last.into_mut(),
            _ => self.pages.entry(page).or_default(),
        };
        let new = *bits & bit == 0;
        *bits |= bit;
        self.len += usize::from(new);
        new
    }

    /// Returns whether `seq` was in the set.
    pub fn remove(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        let Entry::Occupied(mut bits) = self.pages.entry(page) else { return false };
        if bits.get() & bit == 0 {
            return false;
        }
        *bits.get_mut() &= !bit;
        if *bits.get() == 0 {
            bits.remove();
        }
        self.len -= 1;
        true
    }

    pub fn first(&self) -> Option<Seq> {
        self.pages.first_key_value().map(|(page, bits)| Seq(page << 6 | u64::from(bits.trailing_zeros())))
    }

    pub fn pop_first(&mut self) -> Option<Seq> {
        let mut first = self.pages.first_entry()?;
        let bits = *first.get();
        let seq = Seq(first.key() << 6 | u64::from(bits.trailing_zeros()));
        match bits & (bits - 1) {
            0 => drop(first.remove()),
            rest => *first.get_mut() = rest,
        }
        self.len -= 1;
        Some(seq)
    }

    pub fn iter(&self) -> impl Iterator<Item = Seq> + '_ {
        self.pages.iter().flat_map(|(&page, &bits)| members(page, bits))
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

/// The page that holds `seq`, and its bit there.
pub(super) fn locate(seq: Seq) -> (u64, u64) {
    (seq.0 >> 6, 1 << (seq.0 & 63))
}

/// The sequence numbers that a page's bitmap stands for, in order.
pub(super) fn members(page: u64, mut bits: u64) -> impl Iterator<Item = Seq> {
    std::iter::from_fn(move || {
        (bits != 0).then(|| {
            let seq = Seq(page << 6 | u64::from(bits.trailing_zeros()));
            bits &= bits - 1;
            seq
        })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_a_plain_set(steps in proptest::collection::vec((0..4u8, 0..300u64), 0..600)) {
            let (mut set, mut plain) = (SeqSet::default(), BTreeSet::new());
            for (step, seq) in steps {
                match step {
                    0 => prop_assert_eq!(set.remove(Seq(seq)), plain.remove(&Seq(seq))),
                    1 => prop_assert_eq!(set.pop_first(), plain.pop_first()),
                    _ => prop_assert_eq!(set.insert(Seq(seq)), plain.insert(Seq(seq))),
                }
                prop_assert_eq!((set.len(), set.first()), (plain.len(), plain.first().copied()));
                prop_assert_eq!(set.contains(Seq(seq)), plain.contains(&Seq(seq)));
            }
            prop_assert!(set.iter().eq(plain));
        }
    }
}
