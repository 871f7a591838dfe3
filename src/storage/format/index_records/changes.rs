//! Writes and reads the changes section.

use std::num::NonZeroU8;

use bytes::{Buf, BufMut};

use super::varint::{get_below, get_varint, put_varint};
use super::{ENTRIES_PER_WORD, MAX_ENTRIES, Malformed};
use crate::base::Timestamp;
use crate::message::DeliveryState;
use crate::storage::format::segment::{MAX_SLOTS, Slot};

/// An upper bound on the size of an encoded [`Change`].
pub(crate) const MAX_CHANGE_BYTES: usize = 38;

const TAG_TOMBSTONES: u8 = 1;
/// The shorter form of [`TAG_DELIVERY_STATES`] for a single entry.
const TAG_DELIVERY_STATE: u8 = 2;
const TAG_RETIRED: u8 = 3;
const TAG_DELIVERY_STATES: u8 = 4;

/// A change to earlier entries, or to the set of segments. `segment` is a segment's number, and
/// `bits` are a bitmap of its 64 entries from `64 * word` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The entries have been removed.
    Tombstones { segment: u64, word: u32, bits: u64 },
    /// The entries' messages have been requeued or dead-lettered. This replaces their earlier
    /// states.
    DeliveryStates {
        segment: u64,
        word: u32,
        bits: u64,
        state: DeliveryState,
    },
    /// The segment that was in this slot when this record's own segment began is no longer needed.
    Retired { slot: Slot },
}

impl Change {
    pub(crate) fn write(self, output: &mut Vec<u8>) {
        match self {
            Self::Tombstones {
                segment,
                word,
                bits,
            } => {
                output.push(TAG_TOMBSTONES);
                put_varint(output, segment);
                put_varint(output, word.into());
                output.put_u64_le(bits);
            }
            Self::DeliveryStates {
                segment,
                word,
                bits,
                state,
            } => {
                if bits.is_power_of_two() {
                    let entry = word * ENTRIES_PER_WORD + bits.trailing_zeros();
                    output.push(TAG_DELIVERY_STATE);
                    put_varint(output, segment);
                    put_varint(output, entry.into());
                } else {
                    output.push(TAG_DELIVERY_STATES);
                    put_varint(output, segment);
                    put_varint(output, word.into());
                    output.put_u64_le(bits);
                }
                put_varint(output, state.count.into());
                put_varint(output, state.not_before.0);
                output.push(state.death.map_or(0, NonZeroU8::get));
            }
            Self::Retired { slot } => {
                output.push(TAG_RETIRED);
                put_varint(output, slot.into());
            }
        }
    }

    /// Takes the next change from `input`.
    pub(crate) fn read(input: &mut &[u8]) -> Result<Option<Self>, Malformed> {
        let Ok(tag) = input.try_get_u8() else {
            return Ok(None);
        };
        Ok(Some(match tag {
            TAG_TOMBSTONES => Self::Tombstones {
                segment: get_varint(input)?,
                word: get_word(input)?,
                bits: input.try_get_u64_le().or(Err(Malformed))?,
            },
            TAG_DELIVERY_STATE => {
                let segment = get_varint(input)?;
                let entry = get_below(input, MAX_ENTRIES as usize)? as u32;
                Self::DeliveryStates {
                    segment,
                    word: entry / ENTRIES_PER_WORD,
                    bits: 1 << (entry % ENTRIES_PER_WORD),
                    state: get_delivery_state(input)?,
                }
            }
            TAG_DELIVERY_STATES => Self::DeliveryStates {
                segment: get_varint(input)?,
                word: get_word(input)?,
                bits: input.try_get_u64_le().or(Err(Malformed))?,
                state: get_delivery_state(input)?,
            },
            TAG_RETIRED => Self::Retired {
                slot: get_below(input, MAX_SLOTS as usize)? as Slot,
            },
            _ => return Err(Malformed),
        }))
    }
}

fn get_word(input: &mut &[u8]) -> Result<u32, Malformed> {
    Ok(get_below(input, (MAX_ENTRIES / ENTRIES_PER_WORD) as usize)? as u32)
}

fn get_delivery_state(input: &mut &[u8]) -> Result<DeliveryState, Malformed> {
    Ok(DeliveryState {
        count: get_varint(input)?.try_into().or(Err(Malformed))?,
        not_before: Timestamp(get_varint(input)?),
        death: NonZeroU8::new(input.try_get_u8().or(Err(Malformed))?),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn changes_read_back(
            segment: u64, entry in 0..MAX_ENTRIES, bits: u64, count: u32, death: u8,
        ) {
            let death = NonZeroU8::new(death);
            let state = DeliveryState { count, not_before: Timestamp(bits), death };
            let word = entry / ENTRIES_PER_WORD;
            let one_bit = 1 << (entry % ENTRIES_PER_WORD);
            for change in [
                Change::Tombstones { segment, word, bits },
                Change::DeliveryStates { segment, word, bits, state },
                Change::DeliveryStates { segment, word, bits: one_bit, state },
                Change::Retired { slot: entry / 2 },
            ] {
                let mut bytes = Vec::new();
                change.write(&mut bytes);
                prop_assert!(bytes.len() <= MAX_CHANGE_BYTES);
                prop_assert_eq!(Change::read(&mut &bytes[..]).unwrap(), Some(change));
            }
        }
    }
}
