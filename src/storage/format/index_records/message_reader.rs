//! Reads the entries section a message at a time, whatever records it is made of.

use std::ops::Range;

use super::{Malformed, RunReader, Target};
use crate::message::Meta;
use crate::storage::format::frame::CHECKSUM_BYTES;

/// Describes one stored body. It has one entry for each target, numbered from `first_entry`.
pub struct MessageRecord<'a> {
    pub(crate) offset: usize,
    pub(crate) body_bytes: usize,
    pub(crate) meta: Meta,
    pub(crate) first_entry: u32,
    pub targets: &'a [Target],
}

impl MessageRecord<'_> {
    /// Where the body and its checksum are in the file.
    pub fn record(&self) -> Range<usize> {
        self.offset..self.offset + self.body_bytes + CHECKSUM_BYTES
    }

    /// Each target with the number of its entry.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, Target)> {
        (self.first_entry..).zip(self.targets.iter().copied())
    }
}

/// Reads the entries of one commit, or of several joined together.
pub struct EntryReader<'a> {
    runs: RunReader<'a>,
    /// Where the next message is in the current run, and where its body is in the file.
    index: usize,
    offset: usize,
    targets: Vec<Target>,
}

impl<'a> EntryReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            runs: RunReader::new(bytes),
            index: 0,
            offset: 0,
            targets: Vec::new(),
        }
    }

    pub fn next_message(&mut self) -> Result<Option<MessageRecord<'_>>, Malformed> {
        if self.index >= self.runs.current().count {
            let Some(run) = self.runs.next_run()? else {
                return Ok(None);
            };
            self.index = 0;
            self.offset = run.offset;
        }
        let run = self.runs.current();
        let index = self.index;
        self.targets.clear();
        self.targets
            .extend(run.targets.iter().map(|target| target.after(index)));
        let message = MessageRecord {
            offset: self.offset,
            body_bytes: run.body_sizes.get(index),
            meta: run.metas.get(index),
            first_entry: run.entry(index, 0),
            targets: &self.targets,
        };
        self.index += 1;
        self.offset = message.record().end;
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::base::{QueueId, Seq};
    use crate::storage::format::index_records::{
        EntryWriter, MAX_MESSAGES_PER_RECORD, Run, Values,
    };

    fn any_target() -> impl Strategy<Value = Target> {
        any::<(u64, u64, bool)>().prop_map(|(queue, seq, durable)| Target {
            queue: QueueId(queue),
            seq: Seq(seq),
            durable,
        })
    }

    /// Numbers that differ in some range of their bits, which may be empty.
    fn similar_numbers(count: usize, random: &mut fastrand::Rng) -> Vec<u64> {
        let base = random.u64(..);
        let mask = if random.bool() {
            0
        } else {
            u64::MAX >> random.u8(..64) << random.u8(..64)
        };
        (0..count).map(|_| base ^ (random.u64(..) & mask)).collect()
    }

    proptest! {
        #[test]
        fn entries_read_back(
            runs in vec((prop_oneof![1..4usize, 1..=MAX_MESSAGES_PER_RECORD], vec(any_target(), 1..4)), 0..9),
            seed: u64,
        ) {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut writer = EntryWriter::default();
            let mut offset = 44;
            let mut entry = 0;
            let mut written = Vec::new();
            for (count, mut targets) in runs {
                targets.sort_by_key(|target| !target.durable);
                let [first_words, second_words, sizes] =
                    [(); 3].map(|()| similar_numbers(count, random));
                let words = first_words.into_iter().zip(second_words);
                let metas: Vec<_> = words.map(|words| Meta::from_words(words.into())).collect();
                let sizes: Vec<_> = sizes.iter().map(|size| *size as usize % 2048).collect();
                let before = writer.bytes().len();
                writer.push(&Run {
                    offset,
                    first_entry: entry,
                    count,
                    targets: &targets,
                    metas: Values::Each(&metas),
                    body_sizes: Values::Each(&sizes),
                });
                let added_bytes = writer.bytes().len() - before;
                prop_assert!(added_bytes <= count * EntryWriter::max_bytes(targets.len()));
                for index in 0..count {
                    let own: Vec<_> = targets.iter().map(|target| target.after(index)).collect();
                    written.push((offset, entry, sizes[index], metas[index], own));
                    offset += sizes[index] + CHECKSUM_BYTES;
                    entry += targets.len() as u32;
                }
            }
            let mut reader = EntryReader::new(writer.bytes());
            for expected in written {
                let read = reader.next_message().unwrap().unwrap();
                let MessageRecord { offset, first_entry, body_bytes, meta, targets } = read;
                prop_assert_eq!((offset, first_entry, body_bytes, meta, targets.to_vec()), expected);
            }
            prop_assert!(reader.next_message().unwrap().is_none());
        }
    }
}
