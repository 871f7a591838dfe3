//! Reads a [`SeqMap`] one column at a time, which is much quicker than reading whole values.

use super::{Columnar, SeqMap};
use crate::base::Seq;
use crate::base::pages::{Bitmap, LAST_PAGE, block_of, locate, members, pages_of};

/// The entries of a map that are in one block.
#[derive(Clone, Copy)]
pub(crate) struct BlockView<'a, T> {
    map: &'a SeqMap<T>,
    number: u64,
}

/// One column of a block's entries.
#[derive(Clone, Copy)]
pub(crate) enum Numbers<'a> {
    /// Every entry has this number.
    Equal(u64),
    /// The number of each entry, in order. They may still be equal.
    Each(&'a [u64]),
}

impl<T: Columnar> SeqMap<T> {
    /// The blocks that have entries, in order.
    pub(crate) fn block_views(&self) -> impl Iterator<Item = BlockView<'_, T>> {
        let mut loose = self.loose.pages(0, LAST_PAGE).map(block_of).peekable();
        let mut packed = self
            .packed
            .iter()
            .flat_map(|packed| packed.numbers())
            .peekable();
        std::iter::from_fn(move || {
            let number = *loose.peek().into_iter().chain(packed.peek()).min()?;
            while loose.next_if_eq(&number).is_some() {}
            packed.next_if_eq(&number);
            Some(self.block_view(number))
        })
    }

    pub(crate) fn block_view(&self, number: u64) -> BlockView<'_, T> {
        BlockView { map: self, number }
    }

    /// Those of a page's entries in `mask` that have a wanted number in `column`.
    #[inline]
    pub(crate) fn select(
        &self,
        page: u64,
        mask: u64,
        column: usize,
        is_wanted: impl Fn(u64) -> bool,
    ) -> u64 {
        let view = self.page(page);
        let mut selected = 0;
        let mut packed_bits = 0;
        if let Some(block) = view.block {
            packed_bits = block.bits(page) & mask;
            match block.varying_column(column) {
                Some(numbers) => {
                    for seq in members(page, packed_bits) {
                        let number = numbers.get(block.index(seq));
                        selected |= locate(seq).1 * u64::from(is_wanted(number));
                    }
                }
                None if is_wanted(block.first_number(column)) => selected = packed_bits,
                None => {}
            }
        }
        view.for_each(mask & !packed_bits, |seq, value| {
            let number = value.to_columns().as_ref()[column];
            selected |= locate(seq).1 * u64::from(is_wanted(number));
        });
        selected
    }
}

impl<T: Columnar> BlockView<'_, T> {
    pub(crate) fn number(self) -> u64 {
        self.number
    }

    pub(crate) fn bitmap(self) -> Bitmap {
        let first_page = pages_of(self.number).start;
        std::array::from_fn(|index| self.map.page(first_page + index as u64).bits())
    }

    pub(crate) fn entries(self) -> impl Iterator<Item = (Seq, T)> {
        pages_of(self.number).flat_map(move |page| self.map.page(page).entries(u64::MAX))
    }

    /// `buffer` is only for the result to borrow.
    pub(crate) fn column(self, column: usize, buffer: &mut Vec<u64>) -> Numbers<'_> {
        buffer.clear();
        let pages = pages_of(self.number);
        let has_loose = self
            .map
            .next_loose_page(pages.start, pages.end - 1)
            .is_some();
        if !has_loose && let Some(block) = self.map.block(self.number) {
            let Some(numbers) = block.varying_column(column) else {
                return Numbers::Equal(block.first_number(column));
            };
            if block.len() == block.stored_count() {
                numbers.decode(block.len(), buffer);
                return Numbers::Each(buffer);
            }
        }
        for page in pages {
            self.map.page(page).for_each(u64::MAX, |_, value| {
                buffer.push(value.to_columns().as_ref()[column]);
            });
        }
        Numbers::Each(buffer)
    }
}

impl Numbers<'_> {
    pub(crate) fn all(self, is_wanted: impl Fn(u64) -> bool) -> bool {
        match self {
            Self::Equal(number) => is_wanted(number),
            Self::Each(numbers) => numbers.iter().all(|&number| is_wanted(number)),
        }
    }
}
