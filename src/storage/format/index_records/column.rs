//! One field of all the messages of a run. It is stored as its least value and each message's excess
//! over that, so a field that is the same throughout takes no room for each message.

use bytes::Buf;

use super::Malformed;
use super::varint::{get_delta, put_delta};

pub(super) struct Column<'a> {
    least: u64,
    /// The size of each excess in bytes: 0, 1, 2, 4 or 8.
    width: u8,
    /// The low bits that are zero in every excess, and are left out.
    shift: u8,
    excesses: &'a [u8],
}

impl<'a> Column<'a> {
    /// `previous` is the least value of the same field in the run before.
    pub(super) fn write(
        output: &mut Vec<u8>,
        previous: &mut u64,
        values: impl Iterator<Item = u64> + Clone,
    ) {
        let least = values.clone().min().expect("a run is not empty");
        let used_bits = values.clone().fold(0, |bits, value| bits | (value - least));
        put_delta(output, previous, least);
        if used_bits == 0 {
            output.push(0);
            return;
        }
        let shift = used_bits.trailing_zeros();
        let width = ((used_bits >> shift).ilog2() / 8 + 1).next_power_of_two();
        output.extend([width as u8, shift as u8]);
        for value in values {
            let excess = (value - least) >> shift;
            output.extend(excess.to_le_bytes().into_iter().take(width as usize));
        }
    }

    pub(super) fn read(
        input: &mut &'a [u8],
        previous: &mut u64,
        count: usize,
    ) -> Result<Self, Malformed> {
        let least = get_delta(input, previous)?;
        let width = input.try_get_u8().or(Err(Malformed))?;
        let shift = match width {
            0 => 0,
            1 | 2 | 4 | 8 => input.try_get_u8().or(Err(Malformed))?,
            _ => return Err(Malformed),
        };
        if u32::from(shift) >= u64::BITS {
            return Err(Malformed);
        }
        let excesses = input.split_off(..count * usize::from(width));
        Ok(Self {
            least,
            width,
            shift,
            excesses: excesses.ok_or(Malformed)?,
        })
    }

    pub(super) fn least(&self) -> u64 {
        self.least
    }

    /// Whether every message has the least value.
    pub(super) fn is_uniform(&self) -> bool {
        self.width == 0
    }

    /// Calls `add` with each of `items` and its message's excess, unless all excesses are zero.
    #[inline]
    pub(super) fn add_excesses<T>(&self, items: &mut [T], add: impl Fn(&mut T, u64)) {
        match self.width {
            0 => {}
            1 => self.add_excesses_of_width::<1, T>(items, add),
            2 => self.add_excesses_of_width::<2, T>(items, add),
            4 => self.add_excesses_of_width::<4, T>(items, add),
            _ => self.add_excesses_of_width::<8, T>(items, add),
        }
    }

    fn add_excesses_of_width<const WIDTH: usize, T>(
        &self,
        items: &mut [T],
        add: impl Fn(&mut T, u64),
    ) {
        let (excesses, _) = self.excesses.as_chunks::<WIDTH>();
        for (item, stored) in items.iter_mut().zip(excesses) {
            let mut bytes = [0; 8];
            bytes[..WIDTH].copy_from_slice(stored);
            add(item, u64::from_le_bytes(bytes) << self.shift);
        }
    }
}
