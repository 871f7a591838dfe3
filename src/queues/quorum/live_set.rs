//! A replica's list of its live messages, each with its [`Meta`].
//!
//! A leader has each `Meta` in its queue as well. So that a backlog does not cost twice the memory,
//! all but the newest are packed here, to a few bytes each.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::base::pages::{locate, members};
use crate::base::{Seq, SeqMap};
use crate::message::Meta;
use crate::queues::wire;

/// Large enough that a queue whose consumers keep up packs nothing.
const MAX_UNPACKED: usize = 2048;

#[derive(Default)]
pub(crate) struct LiveSet<const UNPACKED_LIMIT: usize = MAX_UNPACKED> {
    /// By page number. Every message here is before all the unpacked ones.
    packed: BTreeMap<u64, PackedPage>,
    unpacked: SeqMap<Meta>,
}

/// The messages among 64 neighbouring sequence numbers, with one bit for each in a mask.
struct PackedPage {
    /// The messages that `bytes` has.
    stored: u64,
    /// Those of them that have not been removed.
    live: u64,
    /// For each stored message, the XOR of the two words of its `Meta` with those of the message
    /// before, as varints. Neighbours differ little, so these are short.
    bytes: Box<[u8]>,
}

impl<const UNPACKED_LIMIT: usize> LiveSet<UNPACKED_LIMIT> {
    pub(crate) fn is_empty(&self) -> bool {
        self.packed.is_empty() && self.unpacked.is_empty()
    }

    /// Takes time in proportion to the number of pages.
    pub(crate) fn len(&self) -> usize {
        let pages = self.packed.values();
        let packed_count: usize = pages.map(|page| page.live.count_ones() as usize).sum();
        packed_count + self.unpacked.len()
    }

    pub(crate) fn contains(&self, seq: Seq) -> bool {
        if self.unpacked.get(seq).is_some() {
            return true;
        }
        let (number, bit) = locate(seq);
        let page = self.packed.get(&number);
        page.is_some_and(|page| page.live & bit != 0)
    }

    /// Returns whether the message is new. If it is not, its `Meta` is replaced.
    #[inline]
    pub(crate) fn insert(&mut self, seq: Seq, meta: Meta) -> bool {
        let (number, _) = locate(seq);
        let last_packed = self.packed.last_key_value();
        if last_packed.is_some_and(|(&last, _)| number <= last) {
            return self.insert_packed(number, seq, meta);
        }
        let is_new = self.unpacked.insert(seq, meta).is_none();
        if self.unpacked.len() > UNPACKED_LIMIT {
            self.pack_oldest_page();
        }
        is_new
    }

    #[inline]
    pub(crate) fn remove(&mut self, seq: Seq) {
        if self.unpacked.remove(seq).is_some() {
            return;
        }
        let (number, bit) = locate(seq);
        if let Entry::Occupied(mut page) = self.packed.entry(number) {
            page.get_mut().live &= !bit;
            if page.get().live == 0 {
                page.remove();
            }
        }
    }

    /// The first message at or after `start`. This unpacks nothing.
    pub(crate) fn next_from(&self, start: Seq) -> Option<Seq> {
        let (first_page, _) = locate(start);
        let pages = self.packed.range(first_page..);
        let packed = pages.flat_map(|(&number, page)| members(number, page.live));
        let unpacked = self.unpacked.iter_from(start).map(|(seq, _)| seq);
        packed.chain(unpacked).find(|&seq| seq >= start)
    }

    pub(crate) fn iter_from(&self, start: Seq) -> impl Iterator<Item = (Seq, Meta)> {
        let (first_page, _) = locate(start);
        self.packed
            .range(first_page..)
            .flat_map(|(&number, page)| page.live_messages(number))
            .skip_while(move |&(seq, _)| seq < start)
            .chain(self.unpacked.iter_from(start))
    }

    /// Packs the whole page again. That is slow, but messages seldom arrive out of order.
    fn insert_packed(&mut self, number: u64, seq: Seq, meta: Meta) -> bool {
        let mut messages = BTreeMap::new();
        if let Some(page) = self.packed.get(&number) {
            messages.extend(page.live_messages(number));
        }
        let is_new = messages.insert(seq, meta).is_none();
        self.packed.insert(number, PackedPage::pack(messages));
        is_new
    }

    fn pack_oldest_page(&mut self) {
        let Some((oldest, _)) = self.unpacked.first() else {
            return;
        };
        let (number, _) = locate(oldest);
        let messages = self.unpacked.iter();
        let page = PackedPage::pack(messages.take_while(|&(seq, _)| locate(seq).0 == number));
        for seq in members(number, page.live) {
            self.unpacked.remove(seq);
        }
        self.packed.insert(number, page);
    }
}

impl FromIterator<(Seq, Meta)> for LiveSet {
    fn from_iter<I: IntoIterator<Item = (Seq, Meta)>>(messages: I) -> Self {
        let mut live_set = Self::default();
        for (seq, meta) in messages {
            live_set.insert(seq, meta);
        }
        live_set
    }
}

impl PackedPage {
    /// `messages` are of one page, and in order.
    fn pack(messages: impl IntoIterator<Item = (Seq, Meta)>) -> Self {
        let mut stored = 0;
        let mut bytes = Vec::with_capacity(1024);
        let mut previous = [0; 2];
        for (seq, meta) in messages {
            let (_, bit) = locate(seq);
            stored |= bit;
            let words = meta.to_words();
            wire::encode(&mut bytes, &xor(words, previous));
            previous = words;
        }
        Self {
            stored,
            live: stored,
            bytes: bytes[..].into(),
        }
    }

    /// `number` is this page's own.
    fn live_messages(&self, number: u64) -> impl Iterator<Item = (Seq, Meta)> {
        let mut unread = &self.bytes[..];
        let mut words = [0; 2];
        members(number, self.stored).filter_map(move |seq| {
            let (difference, rest) =
                postcard::take_from_bytes(unread).expect("each stored bit has its entry");
            unread = rest;
            words = xor(words, difference);
            let (_, bit) = locate(seq);
            (self.live & bit != 0).then(|| (seq, Meta::from_words(words)))
        })
    }
}

fn xor(left: [u64; 2], right: [u64; 2]) -> [u64; 2] {
    [left[0] ^ right[0], left[1] ^ right[1]]
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Low enough that a few hundred messages fill several packed pages.
    const UNPACKED_LIMIT: usize = 70;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn agrees_with_a_plain_map(steps in vec((0..4u8, 0..400u64, any::<[u64; 2]>()), 0..500)) {
            let mut live_set = LiveSet::<UNPACKED_LIMIT>::default();
            let mut plain = BTreeMap::new();
            for (action, seq, words) in steps {
                let seq = Seq(seq);
                let meta = Meta::from_words(words);
                let is_removal = action == 0;
                if is_removal {
                    live_set.remove(seq);
                    plain.remove(&seq);
                } else {
                    prop_assert_eq!(live_set.insert(seq, meta), plain.insert(seq, meta).is_none());
                }
                prop_assert_eq!(live_set.contains(seq), !is_removal);
                prop_assert_eq!(live_set.is_empty(), plain.is_empty());
                let expected = || plain.range(seq..).map(|(&seq, &meta)| (seq, meta));
                prop_assert_eq!(live_set.next_from(seq), expected().next().map(|(seq, _)| seq));
                prop_assert!(live_set.iter_from(seq).eq(expected()));
            }
        }
    }
}
