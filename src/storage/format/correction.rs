//! Corrects one flipped bit in a frame's header or index records.
//!
//! The newest segment has only one copy of each, and without them its log's state is unknown. A CRC
//! is linear, so the difference between the stored and the computed checksum tells which single bit
//! changed. Bodies are never corrected: a wrong guess there would reach a consumer.

use super::frame::{HEADER_BYTES, Header, Kind};

/// CRC-32's polynomial, in the bit order of its checksums.
const POLYNOMIAL: u32 = 0xedb8_8320;
/// Worse damage looks like one flipped bit with a probability of (number of bits) / 2³². This bound
/// keeps that at one in 8,192 for the largest index records, and far less for usual ones.
const MAX_CORRECTED_BYTES: usize = 64 << 10;

/// Corrects the start frame that `file` begins with. Returns whether it changed a bit.
pub(crate) fn correct_start(file: &mut [u8]) -> bool {
    let corrected_header = correct_header(file, 0);
    let corrected_records = correct_records(file, 0);
    corrected_header || corrected_records
}

/// Corrects the commits from `offset` on, and returns the offsets of those that it changed.
pub(crate) fn correct_commits(file: &mut [u8], salt: u64, mut offset: usize) -> Vec<usize> {
    let mut corrected = Vec::new();
    while offset < file.len() {
        let mut is_corrected = correct_header(file, offset);
        let Some(header) =
            Header::at(file, offset, salt).filter(|header| header.kind == Kind::Commit)
        else {
            break;
        };
        // Without a later frame, the commit may be a torn write, which must not be made valid.
        if header.index_records(&file[offset..]).is_none()
            && Header::after(file, offset, salt).is_some()
        {
            is_corrected |= correct_records(file, offset);
        }
        if is_corrected {
            corrected.push(offset);
        }
        offset += header.frame_bytes();
    }
    corrected
}

/// Tries each bit in turn, since a header is small. Returns whether it changed one.
fn correct_header(file: &mut [u8], offset: usize) -> bool {
    let Some(stored) = file.get_mut(offset..offset + HEADER_BYTES) else {
        return false;
    };
    if Header::parse(stored, offset as u64).is_some() {
        return false;
    }
    let mut header = stored.to_vec();
    for bit in 0..8 * HEADER_BYTES {
        header[bit / 8] ^= 1 << (bit % 8);
        if Header::parse(&header, offset as u64).is_some() {
            stored.copy_from_slice(&header);
            return true;
        }
        header[bit / 8] ^= 1 << (bit % 8);
    }
    false
}

/// Returns whether it changed a bit.
fn correct_records(file: &mut [u8], offset: usize) -> bool {
    let frame = &mut file[offset..];
    let Some(header) = Header::parse(frame, offset as u64) else {
        return false;
    };
    match frame.get_mut(header.records_range()) {
        Some(records) if records.len() <= MAX_CORRECTED_BYTES => {
            correct_bit(records, header.records_checksum)
        }
        _ => false,
    }
}

/// Flips the one bit that makes `bytes` match `checksum`. Returns whether there is such a bit.
fn correct_bit(bytes: &mut [u8], checksum: u32) -> bool {
    let difference = crc32fast::hash(bytes) ^ checksum;
    // `effect` is what flipping `bit` does to the checksum. For the last bit that is the
    // polynomial. For each earlier bit it is the same, run through one more round of the CRC.
    let mut effect = POLYNOMIAL;
    for bit in (0..8 * bytes.len()).rev() {
        if effect == difference {
            bytes[bit / 8] ^= 1 << (bit % 8);
            return true;
        }
        effect = (effect >> 1) ^ if effect & 1 == 1 { POLYNOMIAL } else { 0 };
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn one_flipped_bit_is_found_and_two_are_left_alone(
            whole in proptest::collection::vec(any::<u8>(), 1..300),
            first: prop::sample::Index,
            second: prop::sample::Index,
        ) {
            let checksum = crc32fast::hash(&whole);
            let flip = |bytes: &mut [u8], bit: usize| bytes[bit / 8] ^= 1 << (bit % 8);
            let mut bytes = whole.clone();
            flip(&mut bytes, first.index(8 * whole.len()));
            prop_assert!(correct_bit(&mut bytes, checksum));
            prop_assert_eq!(&bytes, &whole);

            flip(&mut bytes, first.index(8 * whole.len()));
            flip(&mut bytes, second.index(8 * whole.len()));
            prop_assert!(!correct_bit(&mut bytes, checksum));
        }
    }
}
