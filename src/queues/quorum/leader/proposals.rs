//! Packs a leader's changes into Raft entries, many to an entry.

use std::collections::VecDeque;

use crate::base::Seq;
use crate::queues::quorum::LogCommand;
use crate::queues::wire;

/// An entry takes no more changes once it is this large.
const ENTRY_BYTES: usize = 256 << 10;
/// With this many entries proposed but not applied, the next one waits and gathers more changes,
/// unless it is full.
const PIPELINE_ENTRIES: u64 = 3;

/// Counts the entries of one leader from 1, and is no Raft index. Zero comes before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryNumber(pub(super) u64);

/// The entries that are still to be proposed. Call [`pack_removals`](Self::pack_removals) before
/// taking any.
#[derive(Default)]
pub(super) struct ProposalBuffer {
    entries: VecDeque<Vec<u8>>,
    last_entry: EntryNumber,
    /// The latest removals, which are in no entry yet because the run may still grow.
    removals: Option<RemovalRun>,
}

#[derive(Clone, Copy)]
struct RemovalRun {
    first: Seq,
    count: u32,
}

impl ProposalBuffer {
    /// The entry with the latest change, whether or not it has been proposed.
    #[inline]
    pub(super) fn last_entry(&self) -> EntryNumber {
        self.last_entry
    }

    #[inline]
    pub(super) fn add(&mut self, command: LogCommand, payload: &[u8]) {
        let has_room = |entry: &Vec<u8>| entry.len() < ENTRY_BYTES;
        if !self.entries.back().is_some_and(has_room) {
            self.entries.push_back(Vec::new());
            self.last_entry.0 += 1;
        }
        let entry = self.entries.back_mut().expect("an entry has been begun");
        wire::put(entry, &command, payload);
    }

    #[inline]
    pub(super) fn add_removal(&mut self, seq: Seq) {
        match &mut self.removals {
            Some(run) if run.first.0 + u64::from(run.count) == seq.0 => run.count += 1,
            _ => {
                self.pack_removals();
                self.removals = Some(RemovalRun {
                    first: seq,
                    count: 1,
                });
            }
        }
    }

    /// Puts the latest removals into an entry.
    pub(super) fn pack_removals(&mut self) {
        if let Some(RemovalRun { first, count }) = self.removals.take() {
            self.add(LogCommand::Remove { first, count }, &[]);
        }
    }

    /// Returns an entry that follows every change so far and has not been proposed yet, even if it
    /// must change nothing. Its commit therefore proves that this leader still has a majority.
    pub(super) fn barrier(&mut self) -> EntryNumber {
        self.pack_removals();
        if self.entries.is_empty() {
            let nothing = LogCommand::Remove {
                first: Seq(0),
                count: 0,
            };
            self.add(nothing, &[]);
        }
        self.last_entry
    }

    pub(super) fn take_next(&mut self) -> Option<Vec<u8>> {
        self.entries.pop_front()
    }

    /// The next entry, unless the pipeline is full and the entry can still grow.
    pub(super) fn take_due(&mut self, unapplied_count: u64) -> Option<Vec<u8>> {
        let has_room = unapplied_count < PIPELINE_ENTRIES;
        self.entries
            .pop_front_if(|entry| has_room || entry.len() >= ENTRY_BYTES)
    }
}
