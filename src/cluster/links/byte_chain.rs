//! Bytes that are gathered from several buffers without copying the long ones. It lets a proxy, a
//! Raft log and the links to several nodes share one copy of a message.

use std::{mem, vec};

use bytes::{Buf, Bytes};

/// A shorter part costs less to copy than to share, and might keep a much larger buffer alive.
const MIN_SHARED_BYTES: usize = 4 << 10;

/// Write to its [`tail`](Self::tail) and [`push`](Self::push) shared parts, in any order. Then turn
/// it into a [`ChainReader`] or into one buffer.
#[derive(Clone, Debug, Default)]
pub struct ByteChain {
    /// None of them is empty.
    sealed: Vec<Bytes>,
    sealed_bytes: usize,
    /// Comes after all of `sealed`.
    tail: Vec<u8>,
}

impl ByteChain {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.sealed_bytes + self.tail.len()
    }

    /// The buffer at the end of the chain. Bytes that are appended to it between two calls of
    /// [`push`](Self::push) stay in one part.
    #[inline]
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.tail
    }

    /// Appends `part`, which is shared if it is long and copied otherwise.
    #[inline]
    pub(crate) fn push(&mut self, part: &Bytes) {
        if part.len() < MIN_SHARED_BYTES {
            self.tail.extend_from_slice(part);
            return;
        }
        self.seal_tail();
        self.sealed_bytes += part.len();
        self.sealed.push(part.clone());
    }

    /// Copies the parts into a buffer of the right size, unless the tail is the only one.
    pub(crate) fn into_vec(self) -> Vec<u8> {
        if self.sealed.is_empty() {
            return self.tail;
        }
        let mut whole = Vec::with_capacity(self.len());
        for part in &self.sealed {
            whole.extend_from_slice(part);
        }
        whole.extend_from_slice(&self.tail);
        whole
    }

    pub(crate) fn into_reader(mut self) -> ChainReader {
        let remaining_bytes = self.len();
        if !self.sealed.is_empty() {
            self.seal_tail();
        }
        let mut later = self.sealed.into_iter();
        ChainReader {
            current: later.next().unwrap_or_else(|| self.tail.into()),
            later,
            remaining_bytes,
        }
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.sealed_bytes += self.tail.len();
            self.sealed.push(mem::take(&mut self.tail).into());
        }
    }
}

impl From<Vec<u8>> for ByteChain {
    fn from(tail: Vec<u8>) -> Self {
        Self {
            tail,
            ..Self::default()
        }
    }
}

/// Reads a chain from its front, and lets go of each part that it has passed. `copy_to_bytes`
/// copies only bytes that lie in more than one part.
#[derive(Debug)]
pub(crate) struct ChainReader {
    /// Empty only at the end.
    current: Bytes,
    later: vec::IntoIter<Bytes>,
    remaining_bytes: usize,
}

impl ChainReader {
    /// Takes up to `max_bytes`, as far as they lie in one part.
    #[inline]
    pub(crate) fn take_part(&mut self, max_bytes: usize) -> Bytes {
        let part = self.current.slice(..max_bytes.min(self.current.len()));
        self.advance(part.len());
        part
    }
}

impl Buf for ChainReader {
    #[inline]
    fn remaining(&self) -> usize {
        self.remaining_bytes
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.current
    }

    #[inline]
    fn advance(&mut self, mut byte_count: usize) {
        assert!(byte_count <= self.remaining_bytes, "the chain has ended");
        self.remaining_bytes -= byte_count;
        while byte_count > 0 && byte_count >= self.current.len() {
            byte_count -= self.current.len();
            self.current = self.later.next().unwrap_or_default();
        }
        self.current.advance(byte_count);
    }

    #[inline]
    fn copy_to_bytes(&mut self, byte_count: usize) -> Bytes {
        if byte_count <= self.current.len() {
            return self.take_part(byte_count);
        }
        let mut whole = vec![0; byte_count];
        self.copy_to_slice(&mut whole);
        whole.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn long_part_is_read_back_without_a_copy() {
        let long = Bytes::from(vec![7; MIN_SHARED_BYTES]);
        let mut chain = ByteChain::from(vec![1, 2]);
        chain.push(&long);
        chain.tail().push(3);

        let mut reader = chain.into_reader();
        reader.advance(2);
        assert_eq!(reader.copy_to_bytes(long.len()).as_ptr(), long.as_ptr());
        assert_eq!(reader.chunk(), [3]);
    }

    proptest! {
        #[test]
        fn chain_reads_as_one_buffer_wherever_it_is_cut(
            part_sizes in vec(0..2 * MIN_SHARED_BYTES, 0..8),
            read_bytes in 1..3 * MIN_SHARED_BYTES,
        ) {
            let mut chain = ByteChain::default();
            let mut model = Vec::new();
            for size in part_sizes {
                let part: Bytes = (model.len()..).take(size).map(|at| (at % 251) as u8).collect();
                chain.push(&part);
                model.extend_from_slice(&part);
            }
            prop_assert_eq!(chain.len(), model.len());
            prop_assert_eq!(&chain.clone().into_vec(), &model);

            let mut reader = chain.into_reader();
            for expected in model.chunks(read_bytes) {
                prop_assert_eq!(&reader.copy_to_bytes(expected.len())[..], expected);
            }
            prop_assert!(!reader.has_remaining());
        }
    }
}
