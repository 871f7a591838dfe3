//! Copies and compares short byte strings without a call into the C library.
//!
//! A `Vec` checks its capacity, stores its length and calls `memcpy` for each piece that is
//! appended. For a small message that takes longer than all the rest of its encoding.

use std::mem::{self, MaybeUninit};

/// Writes into the room that [`append`] has reserved.
pub(crate) struct Appender<'a> {
    /// All of the room before this has been written.
    rest: &'a mut [MaybeUninit<u8>],
}

/// Appends what `write` puts, and panics if that is more than `max_bytes`.
#[inline(always)]
pub(crate) fn append(buffer: &mut Vec<u8>, max_bytes: usize, write: impl FnOnce(&mut Appender)) {
    buffer.reserve(max_bytes);
    let mut appender = Appender {
        rest: &mut buffer.spare_capacity_mut()[..max_bytes],
    };
    write(&mut appender);
    let written_bytes = max_bytes - appender.rest.len();
    // SAFETY: `rest` began as the spare capacity, and shrinks only in `put`, which writes all that
    // it takes off the front. `write` cannot swap it for another appender's, since it must accept
    // any lifetime.
    unsafe { buffer.set_len(buffer.len() + written_bytes) };
}

impl Appender<'_> {
    #[inline(always)]
    pub(crate) fn put(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.rest.len(), "more than was reserved");
        let (room, rest) = mem::take(&mut self.rest).split_at_mut(bytes.len());
        match bytes.len() {
            0 => {}
            1 => _ = room[0].write(bytes[0]),
            2..4 => copy_ends::<2>(bytes, room),
            4..8 => copy_ends::<4>(bytes, room),
            8..16 => copy_ends::<8>(bytes, room),
            16..=32 => copy_ends::<16>(bytes, room),
            _ => _ = room.write_copy_of_slice(bytes),
        }
        self.rest = rest;
    }
}

/// Copies the first and the last `N` bytes, which may overlap. That is all of up to `2 * N`.
#[inline(always)]
fn copy_ends<const N: usize>(bytes: &[u8], room: &mut [MaybeUninit<u8>]) {
    let last = bytes.len() - N;
    room[..N].write_copy_of_slice(&bytes[..N]);
    room[last..][..N].write_copy_of_slice(&bytes[last..][..N]);
}

/// `a == b`, but with no call of `memcmp` for the short names that are compared for each message.
#[inline(always)]
pub(crate) fn is_same(a: &[u8], b: &[u8]) -> bool {
    if a.len() != b.len() {
        return false;
    }
    match a.len() {
        0 => true,
        4..8 => has_same_ends::<4>(a, b),
        8..16 => has_same_ends::<8>(a, b),
        16..=32 => has_same_ends::<16>(a, b),
        _ => a == b,
    }
}

#[inline(always)]
fn has_same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
    a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_every_length_are_appended_whole() {
        let source: Vec<u8> = (1..=80).collect();
        for length in 0..=source.len() {
            let piece = &source[..length];
            let mut buffer = vec![0];
            append(&mut buffer, 200, |output| {
                output.put(piece);
                output.put(piece);
            });
            assert_eq!(buffer, [&[0], piece, piece].concat());
        }
    }

    #[test]
    fn difference_in_any_byte_or_in_length_is_found() {
        for length in 0..80 {
            let zeros = vec![0; length];
            assert!(is_same(&zeros, &zeros) && !is_same(&zeros, &vec![0; length + 1]));
            for index in 0..length {
                let mut other = zeros.clone();
                other[index] = 1;
                assert!(!is_same(&zeros, &other));
            }
        }
    }
}
