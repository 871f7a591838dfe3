//! What each entry of one segment is: which body it has, and where that is.

use std::ops::Range;

use super::body_table::BodyTable;
use super::tombstones::Tombstones;
use super::words::{self, EntryBits};
use crate::storage::format::index_records::{Run, Values};

#[derive(Default)]
pub(in crate::storage::log) struct Entries {
    pub(in crate::storage::log) bodies: BodyTable,
    count: u32,
    /// Indexed by word. It ends at the last fan-out, so a segment without any needs no memory here.
    sharing: Vec<Sharing>,
}

#[derive(Clone, Copy)]
struct Sharing {
    /// The entries that have the same body as the entry before them.
    bits: u64,
    /// How many such entries the words before this one have.
    earlier_count: u32,
}

impl Entries {
    pub(in crate::storage::log) fn count(&self) -> u32 {
        self.count
    }

    /// Adds the entries and bodies of the run that follows those so far.
    pub(in crate::storage::log) fn add(&mut self, run: &Run) {
        debug_assert_eq!(run.first_entry, self.count);
        let target_count = run.targets.len() as u32;
        if target_count > 1 {
            for first in (run.first_entry..run.end_entry()).step_by(run.targets.len()) {
                self.share(first + 1..first + target_count);
            }
        }
        self.count = run.end_entry();
        match run.body_sizes {
            Values::Same(bytes) => self.bodies.add_uniform(run.offset, bytes, run.count),
            Values::Each(sizes) => self.bodies.add_each(run.offset, sizes),
        }
    }

    /// Where an entry's body and its checksum are in the file. `None` if its size is evicted.
    #[inline]
    pub(super) fn record(&self, entry: u32) -> Option<Range<usize>> {
        self.bodies.record(self.body_of(entry))
    }

    /// The size of the bodies that have a live entry. `None` if a size that this needs is evicted.
    pub(super) fn live_bytes(&self, tombstones: &Tombstones) -> Option<usize> {
        let mut bytes = 0;
        let mut counted_end = 0;
        for live in tombstones.live_ranges(0..self.count) {
            let start = self.body_of(live.start).max(counted_end);
            counted_end = self.body_of(live.end - 1) + 1;
            bytes += self.bodies.total_bytes(start..counted_end)?;
        }
        Some(bytes)
    }

    /// The size of the bodies that have died with `removed`, which were all live until now. `None`
    /// if a size that this needs is evicted.
    #[inline]
    pub(super) fn freed_bytes(
        &self,
        removed: Range<u32>,
        tombstones: &Tombstones,
    ) -> Option<usize> {
        if self.sharing.is_empty() {
            return self.bodies.total_bytes(removed);
        }
        // Only the first and the last body can have entries outside the range.
        let last = removed.end - 1;
        let is_first_live = self.has_live_sibling(removed.start, tombstones);
        let is_last_live = self.has_live_sibling(last, tombstones);
        let start = self.body_of(removed.start) + u32::from(is_first_live);
        let end = self.body_of(last) + u32::from(!is_last_live);
        self.bodies.total_bytes(start..end)
    }

    pub(in crate::storage::log) fn shrink_to_fit(&mut self) {
        self.bodies.shrink_to_fit();
        self.sharing.shrink_to_fit();
    }

    #[inline]
    fn body_of(&self, entry: u32) -> u32 {
        let EntryBits { word, bits: bit } = EntryBits::of_entry(entry);
        let shared_count = match self.sharing.get(word as usize) {
            Some(word) => word.earlier_count + (word.bits & (bit | (bit - 1))).count_ones(),
            None => self.count - self.bodies.body_count(),
        };
        entry - shared_count
    }

    /// Whether a live entry shares the body of this dead one.
    ///
    /// A body's entries are consecutive. The search goes both ways to the nearest *stop*, which is
    /// an entry that is live or is the first of its body. It passes over a word at a time, since a
    /// fan-out can have thousands of entries.
    fn has_live_sibling(&self, entry: u32, tombstones: &Tombstones) -> bool {
        debug_assert!(tombstones.is_dead(entry));
        let stops = |word| !tombstones.dead_bits(word) | !self.shared_bits(word);
        // A later stop belongs to this body only if it is not a first entry, and then it is live.
        let later = EntryBits::of_entry(words::first_set(entry + 1..self.count, stops));
        if self.shared_bits(later.word) & later.bits != 0 {
            return true;
        }
        // An earlier stop always belongs to this body. There is one, since entry 0 is a first entry.
        !tombstones.is_dead(words::last_set(entry, stops))
    }

    fn shared_bits(&self, word: u32) -> u64 {
        self.sharing.get(word as usize).map_or(0, |word| word.bits)
    }

    fn share(&mut self, entries: Range<u32>) {
        for EntryBits { word, bits } in EntryBits::of_range(entries) {
            if self.sharing.len() <= word as usize {
                let last = self.sharing.last();
                let empty = Sharing {
                    bits: 0,
                    earlier_count: last
                        .map_or(0, |last| last.earlier_count + last.bits.count_ones()),
                };
                self.sharing.resize(word as usize + 1, empty);
            }
            self.sharing[word as usize].bits |= bits;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::base::{QueueId, Seq};
    use crate::message::Meta;
    use crate::storage::Target;
    use crate::storage::format::frame::CHECKSUM_BYTES;

    const TARGET: Target = Target {
        queue: QueueId(0),
        seq: Seq(0),
        durable: true,
    };

    proptest! {
        #[test]
        fn body_dies_with_its_last_entry(
            runs in vec((prop_oneof![1..4usize, 60..200usize], vec(0..99usize, 1..5)), 1..6),
            seed: u64,
        ) {
            let mut entries = Entries::default();
            let mut records = Vec::new();
            let mut offset = 0;
            for (target_count, sizes) in runs {
                entries.add(&Run {
                    offset,
                    first_entry: entries.count(),
                    count: sizes.len(),
                    targets: &vec![TARGET; target_count],
                    metas: Values::Same(Meta::default()),
                    body_sizes: Values::Each(&sizes),
                });
                for bytes in sizes {
                    let record = offset..offset + bytes + CHECKSUM_BYTES;
                    offset = record.end;
                    records.extend(vec![record; target_count]);
                }
            }
            for (entry, record) in (0..).zip(&records) {
                prop_assert_eq!(entries.record(entry), Some(record.clone()));
            }

            let mut random = fastrand::Rng::with_seed(seed);
            let mut tombstones = Tombstones::default();
            let mut live_bytes = offset;
            while let Some(live) =
                random.choice(Vec::from_iter(tombstones.live_ranges(0..entries.count())))
            {
                let start = random.u32(live.clone());
                let removed = start..random.u32(start..live.end) + 1;
                for bits in EntryBits::of_range(removed.clone()) {
                    tombstones.mark_dead(bits);
                }
                live_bytes -= entries.freed_bytes(removed, &tombstones).unwrap();

                let live = (0..).zip(&records).filter(|(entry, _)| !tombstones.is_dead(*entry));
                let mut live: Vec<_> = live.map(|(_, record)| record).collect();
                live.dedup();
                prop_assert_eq!(live_bytes, live.iter().map(|record| record.len()).sum::<usize>());
                prop_assert_eq!(entries.live_bytes(&tombstones), Some(live_bytes));
            }
            prop_assert_eq!(live_bytes, 0);
        }
    }
}
