//! Where each body of one segment is. Bodies are numbered from zero in the order they were written.
//!
//! A *span* is bodies that directly follow each other. One whose bodies all have one size takes no
//! memory for each. The sizes in the other spans take two bytes each. They can be evicted, because
//! the segment's index has them too.

use std::cell::Cell;
use std::ops::Range;

use crate::storage::format::frame::{self, CHECKSUM_BYTES};

/// A span of varying sizes is no longer than this.
const MAX_VARYING_BYTES: usize = u16::MAX as usize;
/// So many bodies of one size take less memory as a span of their own.
const MIN_UNIFORM_BODIES: usize = 32;

#[derive(Default)]
pub(in crate::storage::log) struct BodyTable {
    spans: Vec<Span>,
    /// For each body in a span of varying sizes, where it ends, counted from the start of the span.
    ends: Vec<u16>,
    is_evicted: bool,
    body_count: u32,
    /// The span that was last looked up, which is nearly always the next one wanted.
    hint: Cell<usize>,
}

/// Here and below, a body's size includes its checksum.
#[derive(Clone, Copy)]
struct Span {
    first_body: u32,
    end_body: u32,
    offset: u32,
    bytes: u32,
    sizes: Sizes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sizes {
    Uniform {
        bytes: u32,
    },
    /// `first_end` is an index into [`BodyTable::ends`].
    Varying {
        first_end: u32,
    },
}

/// A span whose sizes are lost if they are evicted.
pub(in crate::storage::log) struct VaryingSpan {
    pub(in crate::storage::log) range: Range<usize>,
    body_count: usize,
}

impl BodyTable {
    pub(super) fn body_count(&self) -> u32 {
        self.body_count
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.is_evicted
    }

    /// The memory that [`evict`](Self::evict) would free.
    pub(super) fn evictable_bytes(&self) -> usize {
        size_of_val(&self.ends[..])
    }

    /// Adds `count` bodies of `body_bytes` each, without their checksums, from `offset` on.
    pub(super) fn add_uniform(&mut self, offset: usize, body_bytes: usize, count: usize) {
        debug_assert!(!self.is_evicted);
        let bytes = body_bytes + CHECKSUM_BYTES;
        let sizes = Sizes::Uniform {
            bytes: bytes as u32,
        };
        let adjoining = self.spans.last().filter(|last| last.end() == offset);
        match adjoining {
            Some(last) if last.sizes == sizes => {}
            Some(last)
                if count < MIN_UNIFORM_BODIES
                    && last.bytes as usize + count * bytes <= MAX_VARYING_BYTES =>
            {
                let start = last.bytes as usize;
                self.let_last_span_vary();
                let ends = (1..=count).map(|number| (start + number * bytes) as u16);
                self.ends.extend(ends);
            }
            _ => self.spans.push(Span {
                first_body: self.body_count,
                end_body: self.body_count,
                offset: offset as u32,
                bytes: 0,
                sizes,
            }),
        }
        self.lengthen_last_span(count, count * bytes);
    }

    /// Adds bodies of the given sizes, without their checksums, from `offset` on.
    pub(super) fn add_each(&mut self, mut offset: usize, mut body_sizes: &[usize]) {
        while let Some(&body_bytes) = body_sizes.first() {
            let same_sizes = body_sizes.iter().take_while(|&&bytes| bytes == body_bytes);
            let count = same_sizes.count();
            self.add_uniform(offset, body_bytes, count);
            let more_count = self.fill_varying_span(&body_sizes[count..]);
            body_sizes = &body_sizes[count + more_count..];
            offset = self.last_span().end();
        }
    }

    /// Where a body and its checksum are in the file. `None` if its size is evicted.
    #[inline]
    pub(super) fn record(&self, body: u32) -> Option<Range<usize>> {
        let span = self.span_of(body);
        Some(self.offset_in(span, body)?..self.offset_in(span, body + 1)?)
    }

    /// The size of some bodies with their checksums. `None` if a size that this needs is evicted.
    #[inline]
    pub(super) fn total_bytes(&self, mut bodies: Range<u32>) -> Option<usize> {
        let mut bytes = 0;
        while !bodies.is_empty() {
            let span = self.span_of(bodies.start);
            let end = span.end_body.min(bodies.end);
            bytes += self.offset_in(span, end)? - self.offset_in(span, bodies.start)?;
            bodies.start = end;
        }
        Some(bytes)
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.spans.shrink_to_fit();
        self.ends.shrink_to_fit();
    }

    pub(super) fn evict(&mut self) {
        self.ends = Vec::new();
        self.is_evicted = true;
    }

    /// A copy of an evicted table, which is whole once [`find_sizes`](Self::find_sizes) has been
    /// called for each of the returned spans, in order.
    pub(in crate::storage::log) fn without_sizes(&self) -> (Self, Vec<VaryingSpan>) {
        let table = Self {
            spans: self.spans.clone(),
            body_count: self.body_count,
            ..Self::default()
        };
        let varying = self
            .spans
            .iter()
            .filter(|span| matches!(span.sizes, Sizes::Varying { .. }))
            .map(|span| VaryingSpan {
                range: span.offset as usize..span.end(),
                body_count: (span.end_body - span.first_body) as usize,
            });
        (table, varying.collect())
    }

    /// Finds the sizes in a span from its `bytes` alone, by where their checksums match.
    ///
    /// The search cannot pass a damaged body. That one and those after it get sizes with which they
    /// fail their checksums, so that they are reported as damage when they are read.
    pub(in crate::storage::log) fn find_sizes(
        &mut self,
        span: &VaryingSpan,
        salt: u64,
        bytes: &[u8],
    ) {
        let mut ends = Vec::new();
        let mut end = 0;
        while ends.len() < span.body_count {
            let offset = (span.range.start + end) as u64;
            let reserved_bytes = (span.body_count - ends.len() - 1) * CHECKSUM_BYTES;
            let rest = &bytes[end..bytes.len() - reserved_bytes];
            let Some(body_bytes) = frame::find_body_size(salt, offset, rest) else {
                break;
            };
            end += body_bytes + CHECKSUM_BYTES;
            ends.push(end as u16);
        }
        if end < bytes.len() {
            // The last match may have been by chance, since no other follows it.
            ends.pop();
            while ends.len() + 1 < span.body_count {
                ends.push(ends.last().unwrap_or(&0) + CHECKSUM_BYTES as u16);
            }
            ends.push(bytes.len() as u16);
        }
        self.ends.extend(ends);
    }

    #[inline]
    fn span_of(&self, body: u32) -> &Span {
        let hinted = &self.spans[self.hint.get()];
        if (hinted.first_body..hinted.end_body).contains(&body) {
            return hinted;
        }
        let index = self.spans.partition_point(|span| span.end_body <= body);
        self.hint.set(index);
        &self.spans[index]
    }

    /// Where `body` starts. It may be the one after the span's last, for where the span ends.
    #[inline]
    fn offset_in(&self, span: &Span, body: u32) -> Option<usize> {
        let index = (body - span.first_body) as usize;
        let start = match span.sizes {
            Sizes::Uniform { bytes } => index * bytes as usize,
            Sizes::Varying { .. } if index == 0 => 0,
            Sizes::Varying { .. } if body == span.end_body => span.bytes as usize,
            Sizes::Varying { first_end } => {
                (*self.ends.get(first_end as usize + index - 1)?).into()
            }
        };
        Some(span.offset as usize + start)
    }

    /// Adds as many of the bodies as fit, if the last span's sizes vary. Returns how many.
    fn fill_varying_span(&mut self, body_sizes: &[usize]) -> usize {
        let last = self.last_span();
        if matches!(last.sizes, Sizes::Uniform { .. }) {
            return 0;
        }
        let mut room_bytes = MAX_VARYING_BYTES - last.bytes as usize;
        let mut count = 0;
        for body_bytes in body_sizes {
            let Some(left_bytes) = room_bytes.checked_sub(body_bytes + CHECKSUM_BYTES) else {
                break;
            };
            room_bytes = left_bytes;
            count += 1;
        }
        let mut end = last.bytes as usize;
        self.ends
            .extend(body_sizes[..count].iter().map(move |body_bytes| {
                end += body_bytes + CHECKSUM_BYTES;
                end as u16
            }));
        self.lengthen_last_span(count, MAX_VARYING_BYTES - room_bytes - last.bytes as usize);
        count
    }

    fn let_last_span_vary(&mut self) {
        let last = self.spans.last_mut().expect("there is a span");
        if let Sizes::Uniform { bytes } = last.sizes {
            last.sizes = Sizes::Varying {
                first_end: self.ends.len() as u32,
            };
            let numbers = 1..=last.end_body - last.first_body;
            self.ends
                .extend(numbers.map(|number| (number * bytes) as u16));
        }
    }

    fn last_span(&self) -> Span {
        *self.spans.last().expect("there is a span")
    }

    fn lengthen_last_span(&mut self, count: usize, bytes: usize) {
        self.body_count += count as u32;
        let last = self.spans.last_mut().expect("there is a span");
        last.end_body = self.body_count;
        last.bytes += bytes as u32;
    }
}

impl Span {
    fn end(&self) -> usize {
        self.offset as usize + self.bytes as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Stretches of one size, and of sizes that vary little or much.
    fn any_sizes() -> impl Strategy<Value = Vec<usize>> {
        prop_oneof![
            (0..3000usize, 1..80usize).prop_map(|(bytes, count)| vec![bytes; count]),
            vec(0..4usize, 1..80),
            vec(0..70_000usize, 1..8),
        ]
    }

    proptest! {
        #[test]
        fn agrees_with_a_plain_list(
            runs in vec((any_sizes(), prop_oneof![3 => Just(0), 1 => 1..5000usize]), 1..12),
            from: prop::sample::Index,
        ) {
            let mut table = BodyTable::default();
            let mut records = Vec::new();
            let mut offset = 0;
            for (sizes, gap_bytes) in runs {
                offset += gap_bytes;
                table.add_each(offset, &sizes);
                for bytes in sizes {
                    records.push(offset..offset + bytes + CHECKSUM_BYTES);
                    offset += bytes + CHECKSUM_BYTES;
                }
            }
            let from = from.index(records.len());
            let bodies = from as u32..table.body_count();
            let total_bytes = records[from..].iter().map(|record| record.len()).sum();
            prop_assert_eq!(table.total_bytes(bodies.clone()), Some(total_bytes));
            for (body, record) in (0..).zip(&records) {
                prop_assert_eq!(table.record(body), Some(record.clone()));
            }

            table.evict();
            prop_assert!(table.total_bytes(bodies).is_none_or(|bytes| bytes == total_bytes));
            for (body, record) in (0..).zip(records) {
                prop_assert!(table.record(body).is_none_or(|found| found == record));
            }
        }
    }
}
