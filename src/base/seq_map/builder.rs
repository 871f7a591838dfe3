//! Fills a [`SeqMap`] with millions of entries at once, as a restart does.

use super::block::{Block, FULL, Run};
use super::{Columnar, SeqMap};
use crate::base::Seq;
use crate::base::pages::BLOCK_LEN;

/// Runs are kept as such while they have about this many values each. Shorter ones take more
/// memory and time than their values.
const MIN_MEAN_RUN_LEN: usize = 8;
/// This many runs are kept whatever their lengths, since a block's start cuts one short.
const FREE_RUN_COUNT: usize = 3;

/// Give it the entries with [`push_slice`](Self::push_slice) and [`push_run`](Self::push_run), and
/// then call [`finish`](Self::finish).
///
/// They may come in any order, but consecutive numbers are much the quickest: a block that they
/// fill is packed directly, and a block of long runs without a look at each value. A number must be
/// below `u64::MAX`.
pub struct SeqMapBuilder<T: Columnar> {
    map: SeqMap<T>,
    /// The pending entries have the numbers from `start` up to `end`, which are all in one block.
    start: u64,
    end: u64,
    /// The pending entries are in one of these two. All the runs have the same step.
    runs: Vec<Run<T>>,
    values: Vec<T>,
    /// How many entries have been given to `map`.
    flushed_count: usize,
}

/// A [`SeqMapBuilder`] was given a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DuplicateSeq;

impl<T: Columnar> Default for SeqMapBuilder<T> {
    fn default() -> Self {
        Self {
            map: SeqMap::default(),
            start: 0,
            end: 0,
            runs: Vec::new(),
            values: Vec::new(),
            flushed_count: 0,
        }
    }
}

impl<T: Columnar> SeqMapBuilder<T> {
    /// Adds an entry for each of `values`, from `first_seq` on. Long stretches of one value are
    /// added as runs.
    pub fn push_slice(&mut self, first_seq: Seq, mut values: &[T])
    where
        T: PartialEq,
    {
        let mut seq = first_seq.0;
        let stretches = values.chunk_by(T::eq);
        let max_count = values.len().div_ceil(MIN_MEAN_RUN_LEN);
        if stretches.clone().nth(max_count).is_none() {
            for stretch in stretches {
                self.push_run(Seq(seq), stretch.len(), stretch[0], T::Columns::default());
                seq += stretch.len() as u64;
            }
            return;
        }
        while !values.is_empty() {
            self.continue_at(seq);
            self.expand_runs();
            let room = BLOCK_LEN - self.end as usize % BLOCK_LEN;
            let (part, rest) = values.split_at(room.min(values.len()));
            self.values.extend_from_slice(part);
            self.advance(part.len());
            seq += part.len() as u64;
            values = rest;
        }
    }

    /// Adds `count` entries from `first_seq` on. The first has the value `first`, and the columns
    /// of each later one are greater by `step`.
    pub fn push_run(&mut self, first_seq: Seq, count: usize, first: T, step: T::Columns) {
        let whole = Run { first, step, count };
        let mut done_count = 0;
        while done_count < count {
            self.continue_at(first_seq.0 + done_count as u64);
            let room = BLOCK_LEN - self.end as usize % BLOCK_LEN;
            let part = Run {
                first: whole.value(done_count),
                step,
                count: room.min(count - done_count),
            };
            if self.can_keep(&part) {
                self.runs.push(part);
            } else {
                self.expand_runs();
                expand(&part, &mut self.values);
            }
            self.advance(part.count);
            done_count += part.count;
        }
    }

    pub fn finish(mut self) -> Result<SeqMap<T>, DuplicateSeq> {
        self.flush();
        if self.map.len() == self.flushed_count {
            Ok(self.map)
        } else {
            Err(DuplicateSeq)
        }
    }

    fn can_keep(&self, run: &Run<T>) -> bool {
        let pending_count = (self.end - self.start) as usize;
        let has_same_step = self.runs.first().is_none_or(|first| first.step == run.step);
        let has_few_runs = self.runs.len() < FREE_RUN_COUNT + pending_count / MIN_MEAN_RUN_LEN;
        self.values.is_empty() && has_same_step && has_few_runs
    }

    #[inline(always)]
    fn continue_at(&mut self, seq: u64) {
        if seq != self.end {
            self.flush();
            self.start = seq;
            self.end = seq;
        }
    }

    #[inline(always)]
    fn advance(&mut self, count: usize) {
        self.end += count as u64;
        if self.end.is_multiple_of(BLOCK_LEN as u64) {
            self.flush();
        }
    }

    fn expand_runs(&mut self) {
        for run in self.runs.drain(..) {
            expand(&run, &mut self.values);
        }
    }

    #[inline(never)]
    fn flush(&mut self) {
        let count = (self.end - self.start) as usize;
        if count == BLOCK_LEN {
            let block = if self.runs.is_empty() {
                Block::pack(&FULL, &self.values)
            } else {
                Block::pack_runs(&self.runs)
            };
            self.map.put_block(self.start / BLOCK_LEN as u64, block);
        } else {
            self.expand_runs();
            let value_of = |seq: Seq| self.values[(seq.0 - self.start) as usize];
            self.map
                .insert_range(Seq(self.start)..Seq(self.end), value_of);
        }
        self.runs.clear();
        self.values.clear();
        self.flushed_count += count;
        self.start = self.end;
    }
}

fn expand<T: Columnar>(run: &Run<T>, values: &mut Vec<T>) {
    if run.step == T::Columns::default() {
        values.resize(values.len() + run.count, run.first);
    } else {
        values.extend((0..run.count).map(|index| run.value(index)));
    }
}
