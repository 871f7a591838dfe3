//! The values of up to 1,024 neighbouring sequence numbers, stored by column.
//!
//! A block's values never change. A removal only clears a bit.

use super::Columnar;
use super::column::{Column, RunsBuilder};
use crate::base::Seq;
use crate::base::pages::{BLOCK_LEN, BLOCK_PAGES, Bitmap, locate, members, pages_of};

pub(super) const FULL: Bitmap = [u64::MAX; BLOCK_PAGES];

/// Its methods take whole sequence numbers and page numbers, which must lie in the block.
#[derive(Clone, Debug)]
pub(super) struct Block<T> {
    /// It stands for the columns in which all values are equal.
    first: T,
    /// The other columns, in order.
    varying: Box<[Column]>,
    /// A bit for each column that is in `varying`.
    varying_mask: u8,
    /// The numbers that the columns have a value for. `None` if that is all of them.
    stored: Option<Box<Stored>>,
    /// Those of them that have not been removed. `None` until the first is.
    live: Option<Box<Bitmap>>,
    stored_count: u16,
    live_count: u16,
}

#[derive(Clone, Debug)]
struct Stored {
    bits: Bitmap,
    /// For each page, how many bits the earlier pages have.
    counts_before: [u16; BLOCK_PAGES],
}

/// Values that each differ from the one before by `step`.
#[derive(Clone, Copy)]
pub(super) struct Run<T: Columnar> {
    pub(super) first: T,
    pub(super) step: T::Columns,
    pub(super) count: usize,
}

impl<T: Columnar> Block<T> {
    /// `values` has one value for each of the `bits`, and is not empty.
    pub(super) fn pack(bits: &Bitmap, values: &[T]) -> Self {
        let count = values.len();
        let mut by_column = vec![0; column_count::<T>() * count];
        for (index, value) in values.iter().enumerate() {
            for (column, &number) in value.to_columns().as_ref().iter().enumerate() {
                by_column[column * count + index] = number;
            }
        }
        let mut block = Self::full(values[0], by_column.chunks_exact(count).map(Column::encode));
        if count < BLOCK_LEN {
            block.stored = Some(Box::new(Stored::new(bits)));
            block.stored_count = count as u16;
            block.live_count = count as u16;
        }
        block
    }

    /// Packs a full block in a time that depends only on the number of runs, which must all have
    /// the same step.
    pub(super) fn pack_runs(runs: &[Run<T>]) -> Self {
        let Run { first, step, .. } = runs[0];
        let columns = step.as_ref().iter().enumerate().map(|(column, &stride)| {
            let mut builder = RunsBuilder::new(stride, first.to_columns().as_ref()[column]);
            let mut index = 0;
            for run in runs {
                builder.push(index, run.first.to_columns().as_ref()[column]);
                index += run.count;
            }
            debug_assert_eq!(index, BLOCK_LEN);
            builder.finish()
        });
        Self::full(first, columns)
    }

    pub(super) fn len(&self) -> usize {
        self.live_count.into()
    }

    /// How many values it was packed with.
    pub(super) fn stored_count(&self) -> usize {
        self.stored_count.into()
    }

    /// Whether packing fewer values would free a useful amount of memory.
    pub(super) fn is_large(&self) -> bool {
        self.column_bytes() > 2 * size_of::<Stored>()
    }

    /// The live numbers of a page.
    #[inline]
    pub(super) fn bits(&self, page: u64) -> u64 {
        self.bitmap()[page as usize % BLOCK_PAGES]
    }

    #[inline]
    pub(super) fn bitmap(&self) -> &Bitmap {
        match (&self.live, &self.stored) {
            (Some(live), _) => live,
            (None, Some(stored)) => &stored.bits,
            (None, None) => &FULL,
        }
    }

    /// The value of a number that is live.
    #[inline]
    pub(super) fn value(&self, seq: Seq) -> T {
        if self.varying_mask == 0 {
            return self.first;
        }
        let index = self.index(seq);
        let mut columns = self.first.to_columns();
        let mut mask = self.varying_mask;
        for column in &self.varying {
            columns.as_mut()[mask.trailing_zeros() as usize] = column.get(index);
            mask &= mask - 1;
        }
        T::from_columns(columns)
    }

    /// Where the columns have a number that is live.
    #[inline]
    pub(super) fn index(&self, seq: Seq) -> usize {
        match &self.stored {
            Some(stored) => stored.index(seq),
            None => seq.0 as usize % BLOCK_LEN,
        }
    }

    /// `None` if all values have the [first number](Self::first_number) in this column.
    pub(super) fn varying_column(&self, column: usize) -> Option<&Column> {
        let bit = 1 << column;
        let index = (self.varying_mask & (bit - 1)).count_ones() as usize;
        (self.varying_mask & bit != 0).then(|| &self.varying[index])
    }

    pub(super) fn first_number(&self, column: usize) -> u64 {
        self.first.to_columns().as_ref()[column]
    }

    /// `number` is this block's own.
    pub(super) fn entries(&self, number: u64) -> impl Iterator<Item = (Seq, T)> {
        pages_of(number)
            .flat_map(|page| members(page, self.bits(page)))
            .map(|seq| (seq, self.value(seq)))
    }

    /// Removes `count` numbers of a page, which must be live.
    #[inline]
    pub(super) fn clear(&mut self, page: u64, bits: u64, count: usize) {
        debug_assert!(self.bits(page) & bits == bits && bits.count_ones() as usize == count);
        let live = match &mut self.live {
            Some(live) => live,
            None => {
                let live = Box::new(*self.bitmap());
                self.live.insert(live)
            }
        };
        live[page as usize % BLOCK_PAGES] &= !bits;
        self.live_count -= count as u16;
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let stored_bytes = self.stored.as_deref().map_or(0, size_of_val);
        let live_bytes = self.live.as_deref().map_or(0, size_of_val);
        size_of_val(&*self.varying) + self.column_bytes() + stored_bytes + live_bytes
    }

    fn column_bytes(&self) -> usize {
        self.varying.iter().map(Column::heap_bytes).sum()
    }

    /// `columns` has `None` for each in which all values are equal.
    fn full(first: T, columns: impl Iterator<Item = Option<Column>>) -> Self {
        let mut varying = Vec::new();
        let mut varying_mask = 0;
        for (index, column) in columns.enumerate() {
            if let Some(column) = column {
                varying.reserve_exact(1);
                varying.push(column);
                varying_mask |= 1 << index;
            }
        }
        Self {
            first,
            varying: varying.into(),
            varying_mask,
            stored: None,
            live: None,
            stored_count: BLOCK_LEN as u16,
            live_count: BLOCK_LEN as u16,
        }
    }
}

impl Stored {
    fn new(bits: &Bitmap) -> Self {
        let mut counts_before = [0; BLOCK_PAGES];
        for page in 1..BLOCK_PAGES {
            counts_before[page] = counts_before[page - 1] + bits[page - 1].count_ones() as u16;
        }
        Self {
            bits: *bits,
            counts_before,
        }
    }

    #[inline]
    fn index(&self, seq: Seq) -> usize {
        let (page, bit) = locate(seq);
        let page = page as usize % BLOCK_PAGES;
        usize::from(self.counts_before[page]) + (self.bits[page] & (bit - 1)).count_ones() as usize
    }
}

impl<T: Columnar> Run<T> {
    #[inline]
    pub(super) fn value(&self, index: usize) -> T {
        let mut columns = self.first.to_columns();
        for (number, stride) in columns.as_mut().iter_mut().zip(self.step.as_ref()) {
            *number = number.wrapping_add(stride.wrapping_mul(index as u64));
        }
        T::from_columns(columns)
    }
}

fn column_count<T: Columnar>() -> usize {
    const {
        let count = size_of::<T::Columns>() / size_of::<u64>();
        assert!(
            count <= u8::BITS as usize,
            "a mask has a bit for each column"
        );
        count
    }
}
