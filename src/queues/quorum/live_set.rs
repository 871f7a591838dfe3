//! A replica's list of its live messages. A leader has each one's [`Meta`] in its queue as well, so all but the newest
//! are packed here, to a few bytes each.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::base::pages::{locate, members};
use crate::base::{Seq, SeqMap};
use crate::message::Meta;
use crate::queues::wire;

/// A queue whose consumers keep up packs nothing.
const MAX_LOOSE: usize = if cfg!(test) { 70 } else { 2048 };

#[derive(Default)]
pub(crate) struct LiveSet {
    /// Each page is before all that is loose.
    packed: BTreeMap<u64, Packed>,
    loose: SeqMap<Meta>,
}

/// For each `stored` bit, how the two words of its entry differ from the one before, as varints.
struct Packed {
    stored: u64,
    live: u64,
    bytes: Box<[u8]>,
}

impl LiveSet {
    pub(crate) fn is_empty(&self) -> bool {
        self.packed.is_empty() && self.loose.is_empty()
    }

    /// Takes time in proportion to the number of pages.
    pub(crate) fn len(&self) -> usize {
        let packed = self
            .packed
            .values()
            .map(|page| page.live.count_ones() as usize);
        packed.sum::<usize>() + self.loose.len()
    }

    pub(crate) fn contains(&self, seq: Seq) -> bool {
        let (page, bit) = locate(seq);
        self.loose.get(seq).is_some()
            || self
                .packed
                .get(&page)
                .is_some_and(|packed| packed.live & bit != 0)
    }

    /// Returns whether the message is new.
    #[inline]
    pub(crate) fn insert(&mut self, seq: Seq, meta: Meta) -> bool {
        let (page, _) = locate(seq);
        if self
            .packed
            .last_key_value()
            .is_some_and(|(&last, _)| page <= last)
        {
            let is_new = !self.contains(seq);
            let mut entries: BTreeMap<_, _> = self
                .packed
                .get(&page)
                .iter()
                .flat_map(|it| it.entries(page))
                .collect();
            entries.insert(seq, meta);
            self.packed.insert(page, Packed::of(entries));
            return is_new;
        }
        let is_new = self.loose.insert(seq, meta).is_none();
        if self.loose.len() > MAX_LOOSE {
            self.pack_oldest();
        }
        is_new
    }

    #[inline]
    pub(crate) fn remove(&mut self, seq: Seq) {
        let (page, bit) = locate(seq);
        if self.loose.remove(seq).is_none()
            && let Entry::Occupied(mut packed) = self.packed.entry(page)
        {
            packed.get_mut().live &= !bit;
            if packed.get().live == 0 {
                packed.remove();
            }
        }
    }

    /// The first message at or after `start`.
    pub(crate) fn next_from(&self, start: Seq) -> Option<Seq> {
        let packed = self
            .packed
            .range(locate(start).0..)
            .flat_map(|(&page, packed)| members(page, packed.live));
        packed
            .chain(self.loose.iter_from(start).map(|(seq, _)| seq))
            .find(|&seq| seq >= start)
    }

    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = (Seq, Meta)> {
        let packed = self
            .packed
            .range(locate(start).0..)
            .flat_map(|(&page, packed)| packed.entries(page));
        packed
            .skip_while(move |&(seq, _)| seq < start)
            .chain(self.loose.iter_from(start))
    }

    fn pack_oldest(&mut self) {
        let Some((page, _)) = self.loose.first().map(|(seq, _)| locate(seq)) else {
            return;
        };
        let packed = Packed::of(
            self.loose
                .iter()
                .take_while(|&(seq, _)| locate(seq).0 == page),
        );
        members(page, packed.live).for_each(|seq| _ = self.loose.remove(seq));
        self.packed.insert(page, packed);
    }
}

impl FromIterator<(Seq, Meta)> for LiveSet {
    fn from_iter<I: IntoIterator<Item = (Seq, Meta)>>(entries: I) -> Self {
        let mut live_set = Self::default();
        entries
            .into_iter()
            .for_each(|(seq, meta)| _ = live_set.insert(seq, meta));
        live_set
    }
}

impl Packed {
    /// `entries` are of one page, and in order.
    fn of(entries: impl IntoIterator<Item = (Seq, Meta)>) -> Self {
        let (mut stored, mut bytes, mut before) = (0, Vec::with_capacity(1024), [0; 2]);
        for (seq, meta) in entries {
            stored |= locate(seq).1;
            let words = meta.to_words();
            wire::encode(&mut bytes, &[words[0] ^ before[0], words[1] ^ before[1]]);
            before = words;
        }
        Self {
            stored,
            live: stored,
            bytes: bytes[..].into(),
        }
    }

    fn entries(&self, page: u64) -> impl Iterator<Item = (Seq, Meta)> {
        let (mut rest, mut words) = (&self.bytes[..], [0; 2]);
        members(page, self.stored).filter_map(move |seq| {
            let change: [u64; 2];
            (change, rest) =
                postcard::take_from_bytes(rest).expect("each stored bit has its entry");
            words = [words[0] ^ change[0], words[1] ^ change[1]];
            (self.live & locate(seq).1 != 0).then(|| (seq, Meta::from_words(words)))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn agrees_with_a_plain_map(steps in proptest::collection::vec((0..4u8, 0..400u64, any::<[u64; 2]>()), 0..500)) {
            let (mut live_set, mut plain) = (LiveSet::default(), BTreeMap::new());
            for (step, seq, words) in steps {
                let (seq, meta) = (Seq(seq), Meta::from_words(words));
                if step == 0 {
                    live_set.remove(seq);
                    plain.remove(&seq);
                } else {
                    prop_assert_eq!(live_set.insert(seq, meta), plain.insert(seq, meta).is_none());
                }
                prop_assert_eq!((live_set.contains(seq), live_set.is_empty()), (step != 0, plain.is_empty()));
                prop_assert_eq!(live_set.next_from(seq), plain.range(seq..).next().map(|(&seq, _)| seq));
                prop_assert!(live_set.iter_from(seq).eq(plain.range(seq..).map(|(&seq, &meta)| (seq, meta))));
            }
        }
    }
}
