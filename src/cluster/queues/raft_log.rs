//! A replica's Raft log. Its entries are in memory, and on disk as the records of a hidden queue in the shard's own log,
//! so one sync covers every group. That relies on durable appends reaching the disk in order.

use std::collections::VecDeque;

use bytes::Bytes;
use raft::eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::contents::Summary;
use super::wire;
use crate::message::{Meta, QueueId, Seq, SeqSet};
use crate::runtime::disk::Disk;
use crate::store::{Recovered, Store, Target, Ticket};

const HIDDEN: u64 = 1 << 63;
/// What an entry costs in memory and on disk beside its data.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The hidden queue that holds a queue's Raft log.
pub fn log_id(queue: QueueId) -> QueueId {
    QueueId(queue.0 | HIDDEN)
}

/// The queue that the store's records under `id` belong to.
pub fn owner_of(id: QueueId) -> QueueId {
    QueueId(id.0 & !HIDDEN)
}

/// The head of a record. This is part of the data format.
#[derive(Debug, Serialize, Deserialize)]
enum Record {
    /// The payload is the entry's data. It replaces any earlier entries at and after its index.
    Entry {
        term: u64,
        index: u64,
        commit: u64,
        changes_members: bool,
    },
    /// The last of these counts.
    State {
        term: u64,
        vote: u64,
        checkpoint: Checkpoint,
    },
}

/// The store has all that the entries up to `summary.index` did, so the records before `first_record` are void.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub summary: Summary,
    first_record: Seq,
}

pub struct RaftLog {
    id: QueueId,
    hard_state: HardState,
    checkpoint: Checkpoint,
    /// The index and term of the entry before the first.
    before: (u64, u64),
    /// Each with the number of its record.
    entries: VecDeque<(Entry, Seq)>,
    held_bytes: usize,
    records: SeqSet,
    next_record: Seq,
    /// The records that can go once a checkpoint is synced.
    void: Option<(Ticket, Seq)>,
}

/// Reads a log back, as fast as the store loads its records.
pub struct Loader {
    id: QueueId,
    unread: SeqSet,
    read: Vec<(Seq, Bytes)>,
    first_record: Seq,
}

impl Loader {
    /// New records will be numbered from `first_record`.
    pub fn new(queue: QueueId, found: &Recovered, first_record: Seq) -> Self {
        let unread = found.messages.iter().map(|(seq, _)| seq).collect();
        Self {
            id: log_id(queue),
            unread,
            read: Vec::new(),
            first_record,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.read.is_empty()
    }

    /// Returns whether all has been read. If not, call it again when the store has loaded more.
    pub fn advance<D: Disk>(&mut self, store: &Store<D>) -> bool {
        while let Some(seq) = self.unread.first() {
            let Some(record) = store.read(self.id, seq, Bytes::copy_from_slice) else {
                store.prefetch(self.id, self.unread.iter());
                return false;
            };
            self.read.push((seq, record));
            self.unread.pop_first();
        }
        true
    }

    /// A log that has never saved its state starts from `initial`.
    pub(super) fn finish(self, initial: Summary) -> RaftLog {
        let (mut hard_state, mut saved) = (
            HardState {
                term: initial.term,
                ..HardState::default()
            },
            None,
        );
        let mut entries = Vec::new();
        for (seq, bytes) in &self.read {
            match wire::frames(bytes).next().expect("a record is one frame") {
                (
                    Record::State {
                        term,
                        vote,
                        checkpoint,
                    },
                    _,
                ) => {
                    (hard_state.term, hard_state.vote, saved) = (term, vote, Some(checkpoint));
                }
                (
                    Record::Entry {
                        term,
                        index,
                        commit,
                        changes_members,
                    },
                    data,
                ) => {
                    let entry_type = if changes_members {
                        EntryType::EntryConfChange
                    } else {
                        EntryType::EntryNormal
                    };
                    let entry = Entry {
                        entry_type,
                        term,
                        index,
                        data: bytes.slice_ref(data),
                        ..Entry::default()
                    };
                    entries.push((entry, *seq, commit));
                }
            }
        }
        let checkpoint = saved.unwrap_or(Checkpoint {
            summary: initial,
            first_record: Seq(0),
        });
        hard_state.commit = checkpoint.summary.index;
        entries.retain(|&(_, seq, _)| seq >= checkpoint.first_record);
        let mut log = RaftLog {
            id: self.id,
            hard_state,
            before: (checkpoint.summary.index, checkpoint.summary.term),
            void: Some((Ticket::default(), checkpoint.first_record)),
            checkpoint,
            entries: VecDeque::new(),
            held_bytes: 0,
            records: self.read.iter().map(|&(seq, _)| seq).collect(),
            next_record: self.first_record,
        };
        for (entry, seq, commit) in entries {
            log.hard_state.commit = log.hard_state.commit.max(commit);
            log.hold(entry, seq);
        }
        log
    }
}

impl RaftLog {
    pub fn summary(&self) -> &Summary {
        &self.checkpoint.summary
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn entries_after(&self, index: u64) -> impl Iterator<Item = &Entry> {
        self.entries
            .iter()
            .map(|(entry, _)| entry)
            .skip_while(move |entry| entry.index <= index)
    }

    pub fn weight_bytes(entry: &Entry) -> usize {
        entry.data.len() + ENTRY_OVERHEAD_BYTES
    }

    /// Returns whether the term or the vote is new, and so has to be synced.
    pub fn set_hard_state<D: Disk>(&mut self, hard_state: HardState, store: &Store<D>) -> bool {
        let old = std::mem::replace(&mut self.hard_state, hard_state);
        let is_new = (old.term, old.vote) != (self.hard_state.term, self.hard_state.vote);
        if is_new {
            self.write_state(store);
        }
        is_new
    }

    pub fn append<D: Disk>(&mut self, entry: Entry, store: &Store<D>) {
        // With the commit index on disk, a restart never leaves a replica two changes of membership behind its log.
        let (term, index, commit) = (
            entry.term,
            entry.index,
            self.hard_state.commit.min(entry.index),
        );
        let changes_members = entry.entry_type == EntryType::EntryConfChange;
        let seq = self.write(
            &Record::Entry {
                term,
                index,
                commit,
                changes_members,
            },
            &entry.data,
            store,
        );
        self.hold(entry, seq);
    }

    /// The checkpoint for what has been applied, to [`save`](Self::save) once the store has synced that.
    pub fn plan_checkpoint(&self, summary: Summary) -> Checkpoint {
        let next = self.entries.get((summary.index - self.before.0) as usize);
        Checkpoint {
            summary,
            first_record: next.map_or(self.next_record, |&(_, seq)| seq),
        }
    }

    pub fn save<D: Disk>(&mut self, checkpoint: Checkpoint, store: &Store<D>) {
        self.checkpoint = checkpoint;
        self.write_state(store);
        self.void = Some((store.ticket(), self.checkpoint.first_record));
    }

    /// Starts again after `summary`, with no entries.
    pub fn reset<D: Disk>(&mut self, summary: Summary, store: &Store<D>) {
        (self.before, self.hard_state.commit) = ((summary.index, summary.term), summary.index);
        (self.entries, self.held_bytes) = (VecDeque::new(), 0);
        self.save(
            Checkpoint {
                summary,
                first_record: self.next_record,
            },
            store,
        );
    }

    /// Takes the log out of a Raft node that is about to be replaced.
    pub fn take(&mut self) -> Self {
        let blank = Loader::new(self.id, &Recovered::default(), self.next_record)
            .finish(Summary::default());
        std::mem::replace(self, blank)
    }

    /// Drops the records that a synced checkpoint has made void. Returns whether any still wait for that.
    pub fn sweep<D: Disk>(&mut self, store: &Store<D>) -> bool {
        if let Some((_, first_kept)) = self.void.take_if(|(ticket, _)| *ticket <= store.synced()) {
            while let Some(seq) = self.records.first().filter(|&seq| seq < first_kept) {
                store.remove(self.id, seq);
                self.records.pop_first();
            }
        }
        self.void.is_some()
    }

    /// Frees the entries up to `index` that the checkpoint covers. Whoever lacks them then needs a snapshot.
    pub fn trim(&mut self, index: u64) {
        let last = index.min(self.checkpoint.summary.index);
        while let Some((entry, _)) = self.entries.pop_front_if(|(entry, _)| entry.index <= last) {
            self.before = (entry.index, entry.term);
            self.held_bytes -= Self::weight_bytes(&entry);
        }
        if self.entries.is_empty() {
            self.entries.shrink_to_fit();
        }
    }

    fn hold(&mut self, entry: Entry, record: Seq) {
        while let Some((replaced, _)) = self
            .entries
            .pop_back_if(|(last, _)| last.index >= entry.index)
        {
            self.held_bytes -= Self::weight_bytes(&replaced);
        }
        assert_eq!(
            entry.index,
            self.before.0 + self.entries.len() as u64 + 1,
            "a Raft log has no gaps"
        );
        self.held_bytes += Self::weight_bytes(&entry);
        self.entries.push_back((entry, record));
    }

    fn write_state<D: Disk>(&mut self, store: &Store<D>) {
        let HardState { term, vote, .. } = self.hard_state;
        self.write(
            &Record::State {
                term,
                vote,
                checkpoint: self.checkpoint.clone(),
            },
            &[],
            store,
        );
    }

    fn write<D: Disk>(&mut self, record: &Record, payload: &[u8], store: &Store<D>) -> Seq {
        let seq = self.next_record;
        wire::in_parts(record, payload, |parts| {
            let meta =
                Meta::new(parts.iter().map(|part| part.len()).sum(), 0).with_persistent(true);
            store.append_parts(
                parts,
                meta,
                &[Target {
                    queue: self.id,
                    seq,
                    durable: true,
                }],
            );
        });
        self.records.insert(seq);
        self.next_record = seq.next();
        seq
    }
}

/// A snapshot as Raft sees it. Its messages travel apart.
pub fn snapshot_of(summary: &Summary) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (summary.index, summary.term);
    metadata.set_conf_state(members_of(summary));
    snapshot
}

fn members_of(summary: &Summary) -> ConfState {
    ConfState::from((summary.voters.clone(), summary.learners.clone()))
}

impl raft::Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(
            self.hard_state.clone(),
            members_of(self.summary()),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let start = low
            .checked_sub(self.before.0 + 1)
            .ok_or(StorageError::Compacted)? as usize;
        let (mut entries, mut room_bytes) = (Vec::new(), max_bytes.into().unwrap_or(u64::MAX));
        for (entry, _) in self.entries.range(start..start + (high - low) as usize) {
            let bytes = entry.data.len() as u64;
            if bytes > room_bytes && !entries.is_empty() {
                break;
            }
            room_bytes = room_bytes.saturating_sub(bytes);
            entries.push(entry.clone());
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index
            .checked_sub(self.before.0)
            .ok_or(StorageError::Compacted)? as usize
        {
            0 => Ok(self.before.1),
            place => Ok(self
                .entries
                .get(place - 1)
                .ok_or(StorageError::Unavailable)?
                .0
                .term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(snapshot_of(self.summary()))
    }
}
