//! Writes and reads the entries section, a run at a time.
//!
//! A *run* is messages whose bodies follow each other, and that went to the same queues with
//! consecutive sequence numbers. A run of one is a message record, and a longer one a run record.

use bytes::Buf;

use super::column::Column;
use super::varint::{get_below, get_delta, put_delta, put_varint};
use super::{MAX_BODY_BYTES, MAX_BODY_OFFSET, MAX_ENTRIES, MAX_TARGETS, Malformed, Target};
use crate::base::{QueueId, Seq, Timestamp};
use crate::message::Meta;
use crate::storage::format::frame::CHECKSUM_BYTES;

/// So few messages mostly share one enqueue time, which their record then holds only once. So many
/// make the record's own bytes negligible.
pub(crate) const MAX_MESSAGES_PER_RECORD: usize = 256;

// A base record opens each commit. It gives the offset of the next body and the number of the next
// entry, and resets the deltas.
const TAG_BASE: u8 = 1;
const TAG_MESSAGE: u8 = 2;
const TAG_RUN: u8 = 3;

/// Each message has one entry for each target. They are numbered from `first_entry`, and all of a
/// message's entries come before those of the next.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    /// Where the first body is.
    pub(crate) offset: usize,
    pub(crate) first_entry: u32,
    pub(crate) count: usize,
    /// Those of the first message, with the durable ones first.
    pub(crate) targets: &'a [Target],
    pub(crate) metas: Values<'a, Meta>,
    pub(crate) body_sizes: Values<'a, usize>,
}

/// A value for each message of a run.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a, T> {
    Same(T),
    Each(&'a [T]),
}

impl<'a, T: Copy> Values<'a, T> {
    #[inline]
    pub(crate) fn get(self, index: usize) -> T {
        match self {
            Self::Same(value) => value,
            Self::Each(values) => values[index],
        }
    }

    /// A single value stands for all.
    fn from_slice(values: &'a [T]) -> Self {
        match *values {
            [value] => Self::Same(value),
            _ => Self::Each(values),
        }
    }
}

impl Run<'_> {
    /// The number of the entry of the message at `index`, for the target at `position`.
    pub(crate) fn entry(&self, index: usize, position: usize) -> u32 {
        self.first_entry + (index * self.targets.len() + position) as u32
    }

    /// The number of the entry that follows the run's.
    pub(crate) fn end_entry(&self) -> u32 {
        self.entry(self.count, 0)
    }
}

/// The last value of each field that is stored as a difference from the one before.
#[derive(Default)]
struct DeltaBase {
    queue: u64,
    seq: u64,
    /// In message records.
    meta: [u64; 2],
    /// In run records, the least value of each column.
    time: u64,
    rest_of_meta: [u64; 2],
    envelope_bytes: u64,
}

/// Writes the entries of one commit.
#[derive(Default)]
pub(crate) struct EntryWriter {
    bytes: Vec<u8>,
    previous: DeltaBase,
}

impl EntryWriter {
    /// An upper bound on what [`push`](Self::push) adds for each message.
    pub(crate) fn max_bytes(target_count: usize) -> usize {
        56 + 20 * target_count
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Adds a run whose first body directly follows the last one.
    pub(crate) fn push(&mut self, run: &Run) {
        debug_assert!((1..=MAX_MESSAGES_PER_RECORD).contains(&run.count));
        if self.bytes.is_empty() {
            self.bytes.push(TAG_BASE);
            put_varint(&mut self.bytes, run.offset as u64);
            put_varint(&mut self.bytes, run.first_entry.into());
        }
        if run.count == 1 {
            self.put_message(run.body_sizes.get(0), run.metas.get(0));
        } else {
            self.put_columns(run);
        }
        self.put_targets(run.targets);
    }

    fn put_message(&mut self, body_bytes: usize, meta: Meta) {
        self.bytes.push(TAG_MESSAGE);
        put_varint(&mut self.bytes, body_bytes as u64);
        for (previous, word) in self.previous.meta.iter_mut().zip(meta.to_words()) {
            put_delta(&mut self.bytes, previous, word);
        }
    }

    /// The fields are cut so that those which vary for different reasons are in different columns.
    fn put_columns(&mut self, run: &Run) {
        let Self { bytes, previous } = self;
        bytes.push(TAG_RUN);
        put_varint(bytes, run.count as u64);
        let metas = (0..run.count).map(|index| run.metas.get(index));
        let times = metas.clone().map(|meta| meta.enqueued_at().0);
        Column::write(bytes, &mut previous.time, times);
        let timeless = metas.map(|meta| meta.with_enqueued_at(Timestamp(0)));
        for (word, previous) in previous.rest_of_meta.iter_mut().enumerate() {
            let words = timeless.clone().map(|meta| meta.to_words()[word]);
            Column::write(bytes, previous, words);
        }
        let envelope_sizes = (0..run.count).map(|index| {
            (run.body_sizes.get(index) as u64).wrapping_sub(run.metas.get(index).body_bytes())
        });
        Column::write(bytes, &mut previous.envelope_bytes, envelope_sizes);
    }

    fn put_targets(&mut self, targets: &[Target]) {
        debug_assert!(targets.is_sorted_by_key(|target| !target.durable));
        let Self { bytes, previous } = self;
        let durable_count = targets.partition_point(|target| target.durable);
        put_varint(bytes, durable_count as u64);
        put_varint(bytes, (targets.len() - durable_count) as u64);
        for target in targets {
            put_delta(bytes, &mut previous.queue, target.queue.0);
            put_delta(bytes, &mut previous.seq, target.seq.0);
        }
    }
}

/// Reads the entries of one commit, or of several joined together.
#[derive(Default)]
pub(crate) struct RunReader<'a> {
    bytes: &'a [u8],
    previous: DeltaBase,
    /// Where the bodies and the entries that have been read end.
    end_offset: usize,
    end_entry: u32,
    // The fields of the current run.
    offset: usize,
    first_entry: u32,
    count: usize,
    targets: Vec<Target>,
    metas: Vec<Meta>,
    body_sizes: Vec<usize>,
}

impl<'a> RunReader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }

    pub(crate) fn next_run(&mut self) -> Result<Option<Run<'_>>, Malformed> {
        self.metas.clear();
        self.body_sizes.clear();
        self.count = 0;
        let count = loop {
            match self.bytes.try_get_u8() {
                Err(_) => return Ok(None),
                Ok(TAG_BASE) => self.read_base()?,
                Ok(TAG_MESSAGE) => break self.read_message()?,
                Ok(TAG_RUN) => break self.read_columns()?,
                Ok(_) => return Err(Malformed),
            }
        };
        self.read_targets()?;
        self.advance(count)?;
        Ok(Some(self.current()))
    }

    /// The run that [`next_run`](Self::next_run) last returned. Otherwise it has no messages.
    pub(super) fn current(&self) -> Run<'_> {
        Run {
            offset: self.offset,
            first_entry: self.first_entry,
            count: self.count,
            targets: &self.targets,
            metas: Values::from_slice(&self.metas),
            body_sizes: Values::from_slice(&self.body_sizes),
        }
    }

    /// Where the last body that has been read ends, with its checksum.
    pub(crate) fn end_offset(&self) -> usize {
        self.end_offset
    }

    fn read_base(&mut self) -> Result<(), Malformed> {
        self.end_offset = get_below(&mut self.bytes, MAX_BODY_OFFSET)?;
        self.end_entry = get_below(&mut self.bytes, MAX_ENTRIES as usize)? as u32;
        self.previous = DeltaBase::default();
        Ok(())
    }

    /// Returns the number of messages, which is one.
    fn read_message(&mut self) -> Result<usize, Malformed> {
        let input = &mut self.bytes;
        self.body_sizes.push(get_below(input, MAX_BODY_BYTES)?);
        self.metas.push(Meta::from_words([
            get_delta(input, &mut self.previous.meta[0])?,
            get_delta(input, &mut self.previous.meta[1])?,
        ]));
        Ok(1)
    }

    /// Returns the number of messages.
    fn read_columns(&mut self) -> Result<usize, Malformed> {
        let Self {
            bytes: input,
            previous,
            metas,
            body_sizes,
            ..
        } = self;
        let count = get_below(input, MAX_MESSAGES_PER_RECORD + 1)?;
        if count == 0 {
            return Err(Malformed);
        }
        let times = Column::read(input, &mut previous.time, count)?;
        let first_words = Column::read(input, &mut previous.rest_of_meta[0], count)?;
        let second_words = Column::read(input, &mut previous.rest_of_meta[1], count)?;
        let envelopes = Column::read(input, &mut previous.envelope_bytes, count)?;

        let is_one_meta =
            times.is_uniform() && first_words.is_uniform() && second_words.is_uniform();
        let least = Meta::from_words([first_words.least(), second_words.least()]);
        metas.resize(
            if is_one_meta { 1 } else { count },
            add_to_word(least, 0, times.least()),
        );
        times.add_excesses(metas, |meta, excess| *meta = add_to_word(*meta, 0, excess));
        first_words.add_excesses(metas, |meta, excess| *meta = add_to_word(*meta, 0, excess));
        second_words.add_excesses(metas, |meta, excess| *meta = add_to_word(*meta, 1, excess));

        let least_size = |meta: &Meta| meta.body_bytes().wrapping_add(envelopes.least()) as usize;
        if second_words.is_uniform() {
            let size_count = if envelopes.is_uniform() { 1 } else { count };
            body_sizes.resize(size_count, least_size(&least));
        } else {
            body_sizes.extend(metas.iter().map(least_size));
        }
        envelopes.add_excesses(body_sizes, |size, excess| {
            *size = size.wrapping_add(excess as usize);
        });
        // The limit is a power of two, so this tests all the sizes at once.
        if body_sizes.iter().fold(0, |bits, size| bits | size) >= MAX_BODY_BYTES {
            return Err(Malformed);
        }
        Ok(count)
    }

    fn read_targets(&mut self) -> Result<(), Malformed> {
        let input = &mut self.bytes;
        let durable_count = get_below(input, MAX_TARGETS + 1)?;
        let target_count = durable_count + get_below(input, MAX_TARGETS + 1)?;
        self.targets.clear();
        for index in 0..target_count {
            self.targets.push(Target {
                queue: QueueId(get_delta(input, &mut self.previous.queue)?),
                seq: Seq(get_delta(input, &mut self.previous.seq)?),
                durable: index < durable_count,
            });
        }
        Ok(())
    }

    /// Moves past the bodies and entries of `count` messages, if the format can address them all.
    fn advance(&mut self, count: usize) -> Result<(), Malformed> {
        let sizes = Values::from_slice(&self.body_sizes);
        let bodies_bytes = match sizes {
            Values::Same(bytes) => count * bytes,
            Values::Each(sizes) => sizes.iter().sum(),
        };
        let end_offset = self.end_offset + bodies_bytes + count * CHECKSUM_BYTES;
        let last_offset = end_offset - sizes.get(count - 1) - CHECKSUM_BYTES;
        let end_entry = self.end_entry as usize + count * self.targets.len();
        if self.targets.is_empty()
            || last_offset >= MAX_BODY_OFFSET
            || end_entry > MAX_ENTRIES as usize
        {
            return Err(Malformed);
        }
        self.offset = self.end_offset;
        self.first_entry = self.end_entry;
        self.count = count;
        self.end_offset = end_offset;
        self.end_entry = end_entry as u32;
        Ok(())
    }
}

#[inline(always)]
fn add_to_word(meta: Meta, word: usize, number: u64) -> Meta {
    let mut words = meta.to_words();
    words[word] = words[word].wrapping_add(number);
    Meta::from_words(words)
}
