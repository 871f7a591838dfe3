//! One field of a block's values, compressed so that any of them can be read without the others.
//!
//! All arithmetic wraps. So every encoding holds any numbers exactly, and a poor fit only costs
//! memory.

/// A line's slope has this many binary places, which is exact enough over the length of a block.
const SLOPE_FRACTION_BITS: u32 = 10;
/// With no more runs than this, no other encoding is tried.
const FEW_RUNS: usize = 16;
const MAX_DICTIONARY_LEN: usize = 16;

#[derive(Clone, Debug)]
pub(super) enum Column {
    /// For numbers that lie close together or rise steadily, such as sizes.
    Line(Line),
    /// For numbers that mostly differ from the one before by `stride`, such as the times of
    /// messages that came in batches.
    Runs {
        stride: u64,
        /// The index at which each run but the first starts.
        starts: Box<[u16]>,
        /// For each run, what its numbers exceed `stride * index` by.
        offsets: Line,
    },
    /// For a few different numbers in any order, such as TTLs.
    Dictionary { numbers: Box<[u64]>, codes: Line },
}

/// Numbers as their distances above a straight line, each in the same number of bits.
#[derive(Clone, Debug)]
pub(super) struct Line {
    fit: Fit,
    residuals: Box<[u64]>,
}

#[derive(Clone, Copy, Debug)]
struct Fit {
    base: u64,
    slope: i64,
    /// The bits of each residual. It is 0 if all numbers are on the line.
    width: u8,
}

/// Collects the runs of a [`Column::Runs`].
pub(super) struct RunsBuilder {
    stride: u64,
    starts: Vec<u16>,
    offsets: Vec<u64>,
}

impl Column {
    /// Chooses the smallest encoding. Returns `None` if all the numbers are equal.
    pub(super) fn encode(numbers: &[u64]) -> Option<Self> {
        let first = numbers[0];
        if numbers
            .iter()
            .fold(0, |bits, number| bits | (number ^ first))
            == 0
        {
            return None;
        }
        let stride = usual_stride(numbers);
        let neighbours = numbers.iter().zip(&numbers[1..]);
        let break_count = neighbours
            .filter(|&(&before, &after)| after.wrapping_sub(before) != stride)
            .count();
        if break_count < FEW_RUNS {
            return Self::encode_runs(numbers, stride);
        }

        let fit = Fit::best(numbers);
        let line_bytes = numbers.len() * usize::from(fit.width) / 8;
        let mut best = None;
        if break_count * size_of::<u16>() < line_bytes && break_count < numbers.len() / 2 {
            best = Self::encode_runs(numbers, stride).filter(|runs| runs.heap_bytes() < line_bytes);
        }
        let best_bytes = best.as_ref().map_or(line_bytes, Self::heap_bytes);
        if best_bytes > numbers.len() / 8 {
            let dictionary = Self::encode_dictionary(numbers);
            best = dictionary
                .filter(|dictionary| dictionary.heap_bytes() < best_bytes)
                .or(best);
        }
        Some(best.unwrap_or_else(|| Self::Line(Line::with_fit(numbers, fit))))
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> u64 {
        match self {
            Self::Line(line) => line.get(index),
            Self::Runs {
                stride,
                starts,
                offsets,
            } => {
                let run = starts.partition_point(|&start| usize::from(start) <= index);
                let rise = stride.wrapping_mul(index as u64);
                offsets.get(run).wrapping_add(rise)
            }
            Self::Dictionary { numbers, codes } => numbers[codes.get(index) as usize],
        }
    }

    /// Appends all its numbers, of which there are `count`.
    pub(super) fn decode(&self, count: usize, output: &mut Vec<u64>) {
        match self {
            Self::Line(line) => output.extend((0..count).map(|index| line.get(index))),
            Self::Runs {
                stride,
                starts,
                offsets,
            } => {
                let ends = starts.iter().map(|&start| start.into()).chain([count]);
                let mut start = 0;
                for (run, end) in ends.enumerate() {
                    let offset = offsets.get(run);
                    let rises = (start..end).map(|index| stride.wrapping_mul(index as u64));
                    output.extend(rises.map(|rise| offset.wrapping_add(rise)));
                    start = end;
                }
            }
            Self::Dictionary { .. } => output.extend((0..count).map(|index| self.get(index))),
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Line(line) => line.heap_bytes(),
            Self::Runs {
                starts, offsets, ..
            } => size_of_val(&**starts) + offsets.heap_bytes(),
            Self::Dictionary { numbers, codes } => size_of_val(&**numbers) + codes.heap_bytes(),
        }
    }

    fn encode_runs(numbers: &[u64], stride: u64) -> Option<Self> {
        let mut runs = RunsBuilder::new(stride, numbers[0]);
        for (before, pair) in numbers.windows(2).enumerate() {
            if pair[1].wrapping_sub(pair[0]) != stride {
                runs.push(before + 1, pair[1]);
            }
        }
        runs.finish()
    }

    /// Returns `None` if there are too many different numbers.
    fn encode_dictionary(numbers: &[u64]) -> Option<Self> {
        let mut distinct = Vec::with_capacity(MAX_DICTIONARY_LEN);
        let mut codes = Vec::with_capacity(numbers.len());
        for number in numbers {
            let known = distinct.iter().position(|other| other == number);
            codes.push(known.unwrap_or(distinct.len()) as u64);
            if known.is_none() {
                if distinct.len() == MAX_DICTIONARY_LEN {
                    return None;
                }
                distinct.push(*number);
            }
        }
        Some(Self::Dictionary {
            numbers: distinct[..].into(),
            codes: Line::with_fit(&codes, Fit::with_slope(&codes, 0)),
        })
    }
}

impl RunsBuilder {
    pub(super) fn new(stride: u64, first_number: u64) -> Self {
        Self {
            stride,
            starts: Vec::new(),
            offsets: vec![first_number],
        }
    }

    /// Starts a run at `index`, unless `number` continues the last one.
    pub(super) fn push(&mut self, index: usize, number: u64) {
        let offset = number.wrapping_sub(self.stride.wrapping_mul(index as u64));
        if self.offsets.last() != Some(&offset) {
            self.starts.push(index as u16);
            self.offsets.push(offset);
        }
    }

    /// Returns `None` if all the numbers are equal.
    pub(super) fn finish(self) -> Option<Column> {
        if self.stride == 0 && self.starts.is_empty() {
            return None;
        }
        Some(Column::Runs {
            stride: self.stride,
            starts: self.starts[..].into(),
            offsets: Line::with_fit(&self.offsets, Fit::best(&self.offsets)),
        })
    }
}

impl Line {
    fn with_fit(numbers: &[u64], fit: Fit) -> Self {
        let width = u32::from(fit.width);
        let mut words = Vec::with_capacity((numbers.len() * width as usize).div_ceil(64));
        if width > 0 {
            let mut word = 0;
            let mut used_bits = 0;
            for (index, number) in numbers.iter().enumerate() {
                let residual = number.wrapping_sub(fit.at(index));
                word |= residual << used_bits;
                used_bits += width;
                if used_bits >= 64 {
                    words.push(word);
                    used_bits -= 64;
                    word = residual.unbounded_shr(width - used_bits);
                }
            }
            if used_bits > 0 {
                words.push(word);
            }
        }
        Self {
            fit,
            residuals: words.into(),
        }
    }

    #[inline]
    fn get(&self, index: usize) -> u64 {
        let width = u32::from(self.fit.width);
        if width == 0 {
            return self.fit.at(index);
        }
        let position = index * width as usize;
        let low = self.residuals[position / 64];
        let high = self.residuals.get(position / 64 + 1).copied().unwrap_or(0);
        let both = (u128::from(high) << 64) | u128::from(low);
        let residual = (both >> (position % 64)) as u64 & (u64::MAX >> (64 - width));
        self.fit.at(index).wrapping_add(residual)
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&*self.residuals)
    }
}

impl Fit {
    /// The better of a level line and one through the first and the last number.
    fn best(numbers: &[u64]) -> Self {
        let level = Self::with_slope(numbers, 0);
        let last_index = numbers.len() - 1;
        let rise = numbers[last_index].wrapping_sub(numbers[0]) as i64;
        // A slope saves nothing unless the rise is a good part of the whole range.
        let is_steep = rise
            .unsigned_abs()
            .unbounded_shr(u32::from(level.width.max(2)) - 2)
            > 0;
        if !is_steep {
            return level;
        }
        let sloped = Self::with_slope(numbers, (rise << SLOPE_FRACTION_BITS) / last_index as i64);
        if sloped.width < level.width {
            sloped
        } else {
            level
        }
    }

    #[inline(always)]
    fn with_slope(numbers: &[u64], slope: i64) -> Self {
        let mut fit = Self {
            base: numbers[0],
            slope,
            width: 0,
        };
        let mut lowest = 0;
        let mut highest = 0;
        for (index, number) in numbers.iter().enumerate() {
            let distance = number.wrapping_sub(fit.at(index)) as i64;
            lowest = distance.min(lowest);
            highest = distance.max(highest);
        }
        fit.base = fit.base.wrapping_add_signed(lowest);
        fit.width = (u64::BITS - highest.abs_diff(lowest).leading_zeros()) as u8;
        fit
    }

    #[inline(always)]
    fn at(self, index: usize) -> u64 {
        let rise = self.slope.wrapping_mul(index as i64) >> SLOPE_FRACTION_BITS;
        self.base.wrapping_add_signed(rise)
    }
}

/// A guess at the commonest difference between neighbours: the median of a few. There must be at
/// least two numbers.
fn usual_stride(numbers: &[u64]) -> u64 {
    const SAMPLE_COUNT: usize = 7;
    let mut samples: [u64; SAMPLE_COUNT] = std::array::from_fn(|sample| {
        let index = sample * (numbers.len() - 1) / SAMPLE_COUNT;
        numbers[index + 1].wrapping_sub(numbers[index])
    });
    samples.sort_unstable();
    samples[SAMPLE_COUNT / 2]
}
