//! The numbers that index records are made of.

use super::Malformed;

/// LEB128: seven bits to a byte, lowest first, with the top bit set in all bytes but the last.
pub(super) fn put_varint(output: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        output.push(number as u8 | 0x80);
        number >>= 7;
    }
    output.push(number as u8);
}

pub(super) fn get_varint(input: &mut &[u8]) -> Result<u64, Malformed> {
    let mut number = 0;
    let mut shift = 0;
    while shift < u64::BITS
        && let [byte, rest @ ..] = *input
    {
        *input = rest;
        number |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Ok(number);
        }
        shift += 7;
    }
    Err(Malformed)
}

/// Reads a varint that must be less than `limit`.
pub(super) fn get_below(input: &mut &[u8], limit: usize) -> Result<usize, Malformed> {
    let number = get_varint(input)?;
    if number < limit as u64 {
        Ok(number as usize)
    } else {
        Err(Malformed)
    }
}

/// Writes the difference from `previous` in zigzag form (0, -1, 1, -2 become 0, 1, 2, 3), so that a
/// small difference of either sign is a short varint.
pub(super) fn put_delta(output: &mut Vec<u8>, previous: &mut u64, number: u64) {
    let delta = number.wrapping_sub(*previous) as i64;
    *previous = number;
    let zigzag = (delta << 1) ^ (delta >> 63);
    put_varint(output, zigzag as u64);
}

pub(super) fn get_delta(input: &mut &[u8], previous: &mut u64) -> Result<u64, Malformed> {
    let zigzag = get_varint(input)?;
    let delta = (zigzag >> 1) ^ (zigzag & 1).wrapping_neg();
    *previous = previous.wrapping_add(delta);
    Ok(*previous)
}
