//! The live messages of a replica that are stored only in their Raft entries. They are held as the
//! runs that they came in, each a slice of its entry.

use std::cell::Cell;
use std::collections::VecDeque;

use super::log_command::KeptMessages;
use crate::base::Seq;
use crate::message::Meta;
use crate::queues::packed_run::RunMask;

/// [`push`](Self::push) runs in the order of their sequence numbers. A message leaves when it is
/// [removed](Self::remove) or [drained](Self::drain_before).
#[derive(Default)]
pub(super) struct EntryOnlyMessages {
    runs: VecDeque<Run>,
    /// Where in `runs` the last search ended. The next message is usually in the same run.
    last_found: Cell<usize>,
}

struct Run {
    first: Seq,
    messages: KeptMessages,
    held: RunMask,
}

impl Run {
    #[inline]
    fn end(&self) -> Seq {
        Seq(self.first.0 + self.messages.run.count() as u64)
    }
}

/// Where a message is.
struct Place {
    position: usize,
    index_in_run: usize,
}

impl EntryOnlyMessages {
    pub(super) fn is_empty(&self) -> bool {
        self.runs.iter().all(|run| run.held.is_empty())
    }

    /// Adds the `held` ones among `messages`, which are numbered from `first`.
    pub(super) fn push(&mut self, first: Seq, messages: KeptMessages, held: RunMask) {
        debug_assert!(self.runs.back().is_none_or(|last| last.end() <= first));
        if !held.is_empty() {
            self.runs.push_back(Run {
                first,
                messages,
                held,
            });
        }
    }

    #[inline]
    pub(super) fn get(&self, seq: Seq) -> Option<&[u8]> {
        let place = self.find(seq)?;
        let run = &self.runs[place.position].messages.run;
        Some(run.message(place.index_in_run))
    }

    /// Returns whether the message was here.
    #[inline]
    pub(super) fn remove(&mut self, seq: Seq) -> bool {
        let Some(place) = self.find(seq) else {
            return false;
        };
        let index = place.index_in_run;
        let held = &mut self.runs[place.position].held;
        held.take(RunMask::of(index..index + 1));
        while self.runs.pop_front_if(|run| run.held.is_empty()).is_some() {}
        true
    }

    /// Removes the messages before `end`, and shows each to `take`, in order.
    pub(super) fn drain_before(&mut self, end: Seq, mut take: impl FnMut(Seq, Meta, &[u8])) {
        while let Some(run) = self.runs.front_mut()
            && run.first < end
        {
            let count = (end.min(run.end()).0 - run.first.0) as usize;
            let drained = run.held.take(RunMask::of(0..count));
            for index in (0..count).filter(|&index| drained.contains(index)) {
                let seq = Seq(run.first.0 + index as u64);
                let messages = &run.messages;
                take(seq, messages.meta(index), messages.run.message(index));
            }
            if !run.held.is_empty() {
                break;
            }
            self.runs.pop_front();
        }
        self.runs.shrink_to(4 * self.runs.len());
    }

    #[inline]
    fn find(&self, seq: Seq) -> Option<Place> {
        let covers = |run: &&Run| (run.first..run.end()).contains(&seq);
        let mut position = self.last_found.get();
        if self.runs.get(position).filter(covers).is_none() {
            // The messages of a backlog are older than all runs, and need no search.
            if seq < self.runs.front()?.first {
                return None;
            }
            position = self.runs.partition_point(|run| run.first <= seq) - 1;
            self.last_found.set(position);
        }
        let run = self.runs.get(position).filter(covers)?;
        let index_in_run = (seq.0 - run.first.0) as usize;
        run.held.contains(index_in_run).then_some(Place {
            position,
            index_in_run,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::base::Timestamp;
    use crate::queues::packed_run::PackedRun;

    /// Each message is its own sequence number.
    fn kept(first: u64, count: usize) -> KeptMessages {
        let messages: Vec<_> = (first..).take(count).map(u64::to_le_bytes).collect();
        let with_metas = messages.iter().map(|it| (Meta::default(), &it[..]));
        KeptMessages {
            run: PackedRun::pack(with_metas),
            enqueued_at: Timestamp(0),
        }
    }

    #[test]
    fn holds_what_a_plain_set_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut messages = EntryOnlyMessages::default();
        let mut model = BTreeSet::new();
        let mut next: u64 = 1;
        for _ in 0..20_000 {
            let seq = random.u64(next.saturating_sub(200)..next + 2);
            match random.u8(..100) {
                0..4 => {
                    let count = random.usize(1..=PackedRun::MAX_COUNT);
                    let skipped = random.usize(..=count) / 2;
                    messages.push(Seq(next), kept(next, count), RunMask::of(skipped..count));
                    model.extend(next + skipped as u64..next + count as u64);
                    next += count as u64 + random.u64(..2);
                }
                4 => {
                    messages.drain_before(Seq(seq), |drained, _, message| {
                        assert!(drained.0 < seq);
                        assert_eq!(model.pop_first(), Some(drained.0));
                        assert_eq!(message, drained.0.to_le_bytes());
                    });
                    assert!(model.first().is_none_or(|&first| first >= seq));
                }
                5..60 => assert_eq!(messages.remove(Seq(seq)), model.remove(&seq)),
                _ => {
                    let expected = model.contains(&seq).then_some(seq.to_le_bytes());
                    assert_eq!(messages.get(Seq(seq)), expected.as_ref().map(|it| &it[..]));
                }
            }
            assert_eq!(messages.is_empty(), model.is_empty());
        }
    }
}
