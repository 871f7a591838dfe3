//! An ordered set of sequence numbers. Each costs a few bits while they lie close together.

use super::Seq;
use super::pages::{Page, Pages, locate, members};

/// Sequence numbers as bitmaps of 64 neighbours.
#[derive(Clone, Debug, Default)]
pub(crate) struct SeqSet {
    pages: Pages<u64>,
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
        self.pages.get(page).is_some_and(|bits| bits & bit != 0)
    }

    /// Returns whether `seq` is new to the set.
    #[inline]
    pub(crate) fn insert(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        let bits = self.pages.get_or_insert(page);
        let is_new = *bits & bit == 0;
        *bits |= bit;
        self.len += usize::from(is_new);
        is_new
    }

    /// Returns whether `seq` was in the set.
    #[inline]
    pub(crate) fn remove(&mut self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        let Some(bits) = self.pages.get_mut(page).filter(|bits| **bits & bit != 0) else {
            return false;
        };
        *bits &= !bit;
        if *bits == 0 {
            self.pages.remove(page);
        }
        self.len -= 1;
        true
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
        self.pages
            .iter_from(0)
            .flat_map(|(page, &bits)| members(page, bits))
    }

    /// The members at and after `start`, in order.
    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = Seq> + '_ {
        let (first_page, first_bit) = locate(start);
        self.pages
            .iter_from(first_page)
            .flat_map(move |(page, &bits)| {
                let before_start = if page == first_page { first_bit - 1 } else { 0 };
                members(page, bits & !before_start)
            })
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
}
