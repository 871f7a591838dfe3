//! Reads the words of a routing key or a pattern, eight bytes at a time.
//!
//! A word is named by the offset at which it starts. An offset beyond the key's length means that
//! no word is left. An empty key has no words, but `.` has two empty ones.

use std::iter;

const DOT: u64 = b'.' as u64;
/// A 1 in each byte.
const ONES: u64 = u64::MAX / 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word<'a> {
    /// Up to seven bytes and then a dot, little-endian. One instruction compares two such words.
    Short(u64),
    Long(&'a [u8]),
}

impl Word<'_> {
    pub(super) const STAR: Self = Self::Short(b'*' as u64 | (DOT << 8));
    pub(super) const HASH: Self = Self::Short(b'#' as u64 | (DOT << 8));
}

/// The offset of a key's first word.
#[inline(always)]
pub(super) fn first_offset(key: &[u8]) -> usize {
    usize::from(key.is_empty())
}

/// The word at `offset` and the offset of the next one, unless no word is left.
#[inline(always)]
pub(super) fn word_at(key: &[u8], offset: usize) -> Option<(Word<'_>, usize)> {
    let rest = key.get(offset..)?;
    // The next eight bytes, as if the key ended with a dot.
    let chunk = if let Some(bytes) = rest.first_chunk() {
        u64::from_le_bytes(*bytes)
    } else if let Some(last_bytes) = key.last_chunk() {
        let last_with_dot = (u64::from_le_bytes(*last_bytes) >> 8) | (DOT << 56);
        last_with_dot >> (8 * (7 - rest.len()))
    } else {
        let prepend = |chunk: u64, &byte| (chunk << 8) | u64::from(byte);
        rest.iter().rev().fold(DOT, prepend)
    };

    // The lowest bit that is set in `marks` is the high bit of the first dot.
    let dots_as_zeros = chunk ^ (DOT * ONES);
    let marks = dots_as_zeros.wrapping_sub(ONES) & !dots_as_zeros & (0x80 * ONES);
    if marks != 0 {
        let length = marks.trailing_zeros() as usize / 8;
        let up_to_dot = marks ^ (marks - 1);
        return Some((Word::Short(chunk & up_to_dot), offset + length + 1));
    }
    let length = memchr::memchr(b'.', rest).unwrap_or(rest.len());
    Some((Word::Long(&rest[..length]), offset + length + 1))
}

pub(super) fn words(key: &[u8]) -> impl Iterator<Item = Word<'_>> {
    let mut offset = first_offset(key);
    iter::from_fn(move || {
        let word;
        (word, offset) = word_at(key, offset)?;
        Some(word)
    })
}
