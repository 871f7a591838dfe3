//! A run of published messages in one shared buffer. A proxy keeps and sends it in this form, and a
//! Raft entry stores it so, which makes the layout part of the data format.
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | The number of messages |
//! | 20 for each message | Its `Meta` as two words, and where in the buffer it ends |
//! | The rest | The messages in their stored form, one after the other |
//!
//! Numbers are little-endian.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::message::{MAX_RUN_MESSAGES, Meta};

const COUNT_BYTES: usize = 1;
const META_BYTES: usize = 16;
const ROW_BYTES: usize = META_BYTES + 4;
const _: () = assert!(MAX_RUN_MESSAGES <= PackedRun::MAX_COUNT);

/// It has at least one message, and at most [`MAX_COUNT`](Self::MAX_COUNT). A clone shares the
/// buffer.
#[derive(Clone, Debug)]
pub(crate) struct PackedRun(Bytes);

impl PackedRun {
    /// A [`RunMask`] has a bit for each message.
    pub(crate) const MAX_COUNT: usize = u64::BITS as usize;

    /// Copies the messages into a buffer of the right size.
    pub(crate) fn pack<'a>(
        messages: impl ExactSizeIterator<Item = (Meta, &'a [u8])> + Clone,
    ) -> Self {
        let count = messages.len();
        assert!(
            (1..=Self::MAX_COUNT).contains(&count),
            "a run has 1 to 64 messages"
        );
        let message_bytes: usize = messages.clone().map(|(_, message)| message.len()).sum();
        let mut end = row_start(count);
        let mut buffer = Vec::with_capacity(end + message_bytes);
        buffer.put_u8(count as u8);
        for (meta, message) in messages.clone() {
            end += message.len();
            for word in meta.to_words() {
                buffer.put_u64_le(word);
            }
            buffer.put_u32_le(end as u32);
        }
        for (_, message) in messages {
            buffer.extend_from_slice(message);
        }
        Self(buffer.into())
    }

    /// `bytes` must be those of a packed run, and have passed the store's checksums or a link's
    /// authentication. Reading the run panics otherwise.
    #[inline]
    pub(crate) fn from_bytes(bytes: Bytes) -> Self {
        Self(bytes)
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &Bytes {
        &self.0
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.0[0].into()
    }

    #[inline]
    pub(crate) fn meta(&self, index: usize) -> Meta {
        debug_assert!(index < self.count());
        let mut row = &self.0[row_start(index)..][..META_BYTES];
        Meta::from_words([row.get_u64_le(), row.get_u64_le()])
    }

    #[inline]
    pub(crate) fn message(&self, index: usize) -> &[u8] {
        let start = match index.checked_sub(1) {
            Some(previous) => self.end_of(previous),
            None => row_start(self.count()),
        };
        &self.0[start..self.end_of(index)]
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (Meta, &[u8])> + Clone {
        (0..self.count()).map(|index| (self.meta(index), self.message(index)))
    }

    /// The run of the messages with these indexes. They are copied, unless they are all.
    pub(crate) fn slice(&self, indexes: Range<usize>) -> Self {
        if indexes.len() == self.count() {
            return self.clone();
        }
        Self::pack(indexes.map(|index| (self.meta(index), self.message(index))))
    }

    #[inline]
    fn end_of(&self, index: usize) -> usize {
        debug_assert!(index < self.count());
        let mut end = &self.0[row_start(index) + META_BYTES..];
        end.get_u32_le() as usize
    }
}

#[inline]
fn row_start(index: usize) -> usize {
    COUNT_BYTES + index * ROW_BYTES
}

/// A set of the indexes of one run's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RunMask(u64);

impl RunMask {
    #[inline]
    pub(crate) fn of(indexes: Range<usize>) -> Self {
        debug_assert!(indexes.end <= PackedRun::MAX_COUNT);
        let below = |index: usize| !u64::MAX.unbounded_shl(index as u32);
        Self(below(indexes.end) & !below(indexes.start))
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(crate) fn contains(self, index: usize) -> bool {
        self.0 & (1 << index) != 0
    }

    #[inline]
    pub(crate) fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// Removes the indexes of `other`, and returns those of them that were in the set.
    #[inline]
    pub(crate) fn take(&mut self, other: Self) -> Self {
        let taken = Self(self.0 & other.0);
        self.0 &= !other.0;
        taken
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stored_layout_does_not_change() {
        let run = PackedRun::pack([(Meta::from_words([1, 2]), &b"ab"[..])].into_iter());
        let mut expected = vec![1];
        expected.extend(1u64.to_le_bytes());
        expected.extend(2u64.to_le_bytes());
        expected.extend(23u32.to_le_bytes());
        expected.extend(b"ab");
        assert_eq!(run.as_bytes(), &expected);
    }

    proptest! {
        #[test]
        fn any_slice_of_a_run_has_its_messages(
            messages in vec((any::<[u64; 2]>(), vec(any::<u8>(), 0..9)), 1..=PackedRun::MAX_COUNT),
            bounds: [prop::sample::Index; 2],
        ) {
            let model: Vec<_> = messages
                .iter()
                .map(|(words, message)| (Meta::from_words(*words), &message[..]))
                .collect();
            let run = PackedRun::pack(model.iter().copied());
            let [one, other] = bounds.map(|bound| bound.index(model.len()));
            let indexes = one.min(other)..one.max(other) + 1;
            let slice = run.slice(indexes.clone());
            prop_assert_eq!(&slice.iter().collect::<Vec<_>>()[..], &model[indexes.clone()]);

            let mask = RunMask::of(indexes.clone());
            for index in 0..PackedRun::MAX_COUNT {
                prop_assert_eq!(mask.contains(index), indexes.contains(&index));
            }
        }
    }
}
