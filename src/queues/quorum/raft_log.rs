//! A replica's Raft log. Its entries are in memory, and on disk as the records of a hidden queue in the shard's own log,
//! so one sync covers every group. That relies on durable appends reaching the disk in order.

use std::collections::VecDeque;

use bytes::Bytes;
use raft::eraftpb::{Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::membership;
use super::replica_state::{SnapshotMeta, SnapshotMetaV1};
use crate::base::{NodeId, QueueId, Seq, SeqSet};
use crate::message::{LogPosition, Meta};
use crate::queues::wire;
use crate::runtime::disk::Disk;
use crate::storage::format::notes::Target;
use crate::storage::{Lsn, Recovered, Store};

const HIDDEN: u64 = 1 << 63;
/// What an entry costs in memory and on disk beside its data.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The hidden queue that holds a queue's Raft log.
pub(crate) fn log_id(queue: QueueId) -> QueueId {
    QueueId(queue.0 | HIDDEN)
}

/// The queue that the store's records under `id` belong to.
pub(crate) fn owner_of(id: QueueId) -> QueueId {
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
        kind: EntryKind,
    },
    /// What data format 1 wrote in place of `State`.
    StateV1 {
        term: u64,
        vote: u64,
        snapshot_meta: SnapshotMetaV1,
        first_record: Seq,
    },
    /// The last of these counts.
    State {
        term: u64,
        vote: u64,
        checkpoint: Checkpoint,
        acknowledged: LogPosition,
    },
}

/// Data format 1 had a `bool` here, which is encoded as the first two are.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum EntryKind {
    Normal,
    ConfChange,
    ConfChangeV2,
}

/// The store has all that the entries up to `summary.index` did, so the records before `first_record` are void.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) snapshot_meta: SnapshotMeta,
    first_record: Seq,
}

pub(crate) struct RaftLog {
    id: QueueId,
    hard_state: HardState,
    checkpoint: Checkpoint,
    /// How far the replica is known to have acknowledged entries that it has since lost.
    acknowledged: LogPosition,
    /// The index and term of the entry before the first.
    before: (u64, u64),
    /// Each with the number of its record.
    entries: VecDeque<(Entry, Seq)>,
    held_bytes: usize,
    records: SeqSet,
    next_record: Seq,
    /// The records that can go once a checkpoint is synced.
    truncated: Option<(Lsn, Seq)>,
    /// If a record that was needed is damaged, the whole entries that follow it.
    entries_after_damage: Option<Vec<Entry>>,
}

/// Reads a log back, as fast as the store loads its records.
pub(crate) struct Loader {
    id: QueueId,
    unread: SeqSet,
    read: Vec<(Seq, Bytes)>,
    damaged: Vec<Seq>,
    first_record: Seq,
}

/// Whatever can be read of a stopped replica's log. Unlike a [`RaftLog`], it may have gaps.
pub(super) struct StoredLog {
    /// The last checkpoint's.
    pub(crate) snapshot_meta: Option<SnapshotMeta>,
    /// The entries after that, with no more than their index, type and data.
    pub(crate) entries: Vec<Entry>,
}

impl StoredLog {
    pub(crate) fn read(records: &[(Seq, Bytes)]) -> Self {
        let mut checkpoint = None;
        let mut entries: Vec<(Entry, Seq)> = Vec::new();
        for (seq, bytes) in records {
            let (record, data) = wire::frames(bytes).next().expect("a record is one frame");
            match record {
                Record::StateV1 {
                    snapshot_meta,
                    first_record,
                    ..
                } => {
                    checkpoint = Some(Checkpoint {
                        snapshot_meta: snapshot_meta.into(),
                        first_record,
                    });
                }
                Record::State {
                    checkpoint: saved, ..
                } => checkpoint = Some(saved),
                Record::Entry { index, kind, .. } => {
                    while entries.pop_if(|(last, _)| last.index >= index).is_some() {}
                    let entry = Entry {
                        entry_type: kind.into(),
                        index,
                        data: bytes.slice_ref(data),
                        ..Entry::default()
                    };
                    entries.push((entry, *seq));
                }
            }
        }
        let first_record = checkpoint.as_ref().map_or(Seq(0), |it| it.first_record);
        entries.retain(|&(_, seq)| seq >= first_record);
        Self {
            snapshot_meta: checkpoint.map(|it| it.snapshot_meta),
            entries: entries.into_iter().map(|(entry, _)| entry).collect(),
        }
    }
}

impl From<EntryKind> for EntryType {
    fn from(kind: EntryKind) -> Self {
        match kind {
            EntryKind::Normal => Self::EntryNormal,
            EntryKind::ConfChange => Self::EntryConfChange,
            EntryKind::ConfChangeV2 => Self::EntryConfChangeV2,
        }
    }
}

impl Loader {
    /// New records will be numbered from `first_record`.
    pub(crate) fn new(queue: QueueId, found: &Recovered, first_record: Seq) -> Self {
        let unread = found.messages.iter().map(|(seq, _)| seq).collect();
        Self {
            id: log_id(queue),
            unread,
            read: Vec::new(),
            damaged: Vec::new(),
            first_record,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.read.is_empty() && self.damaged.is_empty()
    }

    pub(crate) fn has_damage(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// Returns whether all has been read. If not, call it again when the store has loaded more.
    pub(crate) fn advance<D: Disk>(&mut self, store: &Store<D>) -> bool {
        while let Some(seq) = self.unread.first() {
            match store.read(self.id, seq, Bytes::copy_from_slice) {
                Some(record) => self.read.push((seq, record)),
                None if store.is_damaged(self.id, seq) => self.damaged.push(seq),
                None => {
                    store.prefetch(self.id, self.unread.iter());
                    return false;
                }
            }
            self.unread.pop_first();
        }
        true
    }

    /// A log that has never saved its state starts from `initial`. A damaged one ends at the damage.
    pub(super) fn finish(self, initial: SnapshotMeta) -> RaftLog {
        let (mut hard_state, mut saved) = (
            HardState {
                term: initial.term,
                ..HardState::default()
            },
            None,
        );
        let mut acknowledged = LogPosition::default();
        let mut entries = Vec::new();
        for (seq, bytes) in &self.read {
            let (record, data) = wire::frames(bytes).next().expect("a record is one frame");
            match record {
                Record::StateV1 {
                    term,
                    vote,
                    snapshot_meta,
                    first_record,
                } => {
                    (hard_state.term, hard_state.vote) = (term, vote);
                    saved = Some(Checkpoint {
                        snapshot_meta: snapshot_meta.into(),
                        first_record,
                    });
                }
                Record::State {
                    term,
                    vote,
                    checkpoint,
                    acknowledged: position,
                } => {
                    (hard_state.term, hard_state.vote) = (term, vote);
                    saved = Some(checkpoint);
                    acknowledged = position;
                }
                Record::Entry {
                    term,
                    index,
                    commit,
                    kind,
                } => {
                    let entry = Entry {
                        entry_type: kind.into(),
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
            snapshot_meta: initial,
            first_record: Seq(0),
        });
        hard_state.commit = checkpoint.snapshot_meta.index;
        entries.retain(|&(_, seq, _)| seq >= checkpoint.first_record);
        let mut damaged = self.damaged.iter().copied();
        let first_damaged = damaged.find(|&seq| seq >= checkpoint.first_record);
        let whole = self.read.iter().map(|&(seq, _)| seq);
        let mut log = RaftLog {
            id: self.id,
            hard_state,
            before: (
                checkpoint.snapshot_meta.index,
                checkpoint.snapshot_meta.term,
            ),
            truncated: Some((Lsn::default(), checkpoint.first_record)),
            checkpoint,
            acknowledged,
            entries: VecDeque::new(),
            held_bytes: 0,
            records: whole.chain(self.damaged.iter().copied()).collect(),
            next_record: self.first_record,
            entries_after_damage: None,
        };
        let mut later: Vec<Entry> = Vec::new();
        for (entry, seq, commit) in entries {
            if let Some(first_damaged) = first_damaged {
                // If the last checkpoint is lost, the one before may lack entries, which were void.
                let next_index = log.before.0 + log.entries.len() as u64 + 1;
                let follows_on =
                    log.before.0 > 0 && (log.before.0 + 1..=next_index).contains(&entry.index);
                if seq > first_damaged || !follows_on || !later.is_empty() {
                    while later.pop_if(|last| last.index >= entry.index).is_some() {}
                    later.push(entry);
                    continue;
                }
            }
            log.hard_state.commit = log.hard_state.commit.max(commit);
            log.hold(entry, seq);
        }
        log.entries_after_damage = first_damaged.map(|_| later);
        log
    }
}

impl RaftLog {
    pub(crate) fn snapshot_meta(&self) -> &SnapshotMeta {
        &self.checkpoint.snapshot_meta
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// `None` unless the log was damaged when it was read.
    pub(crate) fn take_entries_after_damage(&mut self) -> Option<Vec<Entry>> {
        self.entries_after_damage.take()
    }

    /// Whether the store has found damage in a record that a checkpoint at `index` would make void.
    pub(crate) fn has_damage_up_to<D: Disk>(&self, index: u64, store: &Store<D>) -> bool {
        let first_damaged = store.damaged(self.id, 1).pop();
        first_damaged.is_some_and(|seq| seq < self.first_record_after(index))
    }

    pub(crate) fn acknowledged(&self) -> LogPosition {
        self.acknowledged
    }

    /// Returns whether the position is new, and so has to be synced.
    pub(crate) fn raise_acknowledged<D: Disk>(
        &mut self,
        position: LogPosition,
        store: &Store<D>,
    ) -> bool {
        let is_new = position > self.acknowledged;
        if is_new {
            self.acknowledged = position;
            self.write_state(store);
        }
        is_new
    }

    pub(crate) fn entries_after(&self, index: u64) -> impl Iterator<Item = &Entry> {
        self.entries
            .iter()
            .map(|(entry, _)| entry)
            .skip_while(move |entry| entry.index <= index)
    }

    pub(crate) fn weight_bytes(entry: &Entry) -> usize {
        entry.data.len() + ENTRY_OVERHEAD_BYTES
    }

    /// Returns whether the term or the vote is new, and so has to be synced.
    pub(crate) fn set_hard_state<D: Disk>(
        &mut self,
        hard_state: HardState,
        store: &Store<D>,
    ) -> bool {
        let old = std::mem::replace(&mut self.hard_state, hard_state);
        let is_new = (old.term, old.vote) != (self.hard_state.term, self.hard_state.vote);
        if is_new {
            self.write_state(store);
        }
        is_new
    }

    pub(crate) fn append<D: Disk>(&mut self, entry: Entry, store: &Store<D>) {
        // With the commit index on disk, a restart never leaves a replica two changes of membership behind its log.
        let (term, index, commit) = (
            entry.term,
            entry.index,
            self.hard_state.commit.min(entry.index),
        );
        let kind = match entry.entry_type {
            EntryType::EntryNormal => EntryKind::Normal,
            EntryType::EntryConfChange => EntryKind::ConfChange,
            EntryType::EntryConfChangeV2 => EntryKind::ConfChangeV2,
        };
        let seq = self.write(
            &Record::Entry {
                term,
                index,
                commit,
                kind,
            },
            &entry.data,
            store,
        );
        self.hold(entry, seq);
    }

    /// The checkpoint for what has been applied, to [`save`](Self::save) once the store has synced that.
    pub(crate) fn plan_checkpoint(&self, snapshot_meta: SnapshotMeta) -> Checkpoint {
        Checkpoint {
            first_record: self.first_record_after(snapshot_meta.index),
            snapshot_meta,
        }
    }

    fn first_record_after(&self, index: u64) -> Seq {
        let next = self.entries.get((index - self.before.0) as usize);
        next.map_or(self.next_record, |&(_, seq)| seq)
    }

    pub(crate) fn save<D: Disk>(&mut self, checkpoint: Checkpoint, store: &Store<D>) {
        self.checkpoint = checkpoint;
        self.write_state(store);
        self.truncated = Some((store.lsn(), self.checkpoint.first_record));
    }

    /// Starts again after `summary`, with no entries.
    pub(crate) fn reset<D: Disk>(&mut self, snapshot_meta: SnapshotMeta, store: &Store<D>) {
        (self.before, self.hard_state.commit) = (
            (snapshot_meta.index, snapshot_meta.term),
            snapshot_meta.index,
        );
        (self.entries, self.held_bytes) = (VecDeque::new(), 0);
        self.save(
            Checkpoint {
                snapshot_meta,
                first_record: self.next_record,
            },
            store,
        );
    }

    /// As [`reset`](Self::reset), and forgets the terms, votes and promises of the generation before.
    pub(crate) fn begin_generation<D: Disk>(
        &mut self,
        snapshot_meta: SnapshotMeta,
        store: &Store<D>,
    ) {
        self.hard_state = HardState {
            term: snapshot_meta.term,
            ..HardState::default()
        };
        self.acknowledged = LogPosition::default();
        self.reset(snapshot_meta, store);
    }

    /// As [`reset`](Self::reset), for a log that is damaged. It votes for itself in `term`, so that
    /// it can vote for no other.
    pub(crate) fn start_over<D: Disk>(
        &mut self,
        snapshot_meta: SnapshotMeta,
        term: u64,
        me: NodeId,
        acknowledged: LogPosition,
        store: &Store<D>,
    ) {
        self.hard_state.term = term.max(snapshot_meta.term);
        self.hard_state.vote = me.0;
        self.acknowledged = acknowledged;
        self.reset(snapshot_meta, store);
    }

    /// Takes the log out of a Raft node that is about to be replaced.
    pub(crate) fn take(&mut self) -> Self {
        let blank = Loader::new(self.id, &Recovered::default(), self.next_record)
            .finish(SnapshotMeta::default());
        std::mem::replace(self, blank)
    }

    /// Drops the records that a synced checkpoint has made void. Returns whether any still wait for that.
    pub(crate) fn purge_truncated<D: Disk>(&mut self, store: &Store<D>) -> bool {
        if let Some((_, first_kept)) = self.truncated.take_if(|(lsn, _)| *lsn <= store.synced()) {
            while let Some(seq) = self.records.first().filter(|&seq| seq < first_kept) {
                store.remove(self.id, seq);
                self.records.pop_first();
            }
        }
        self.truncated.is_some()
    }

    /// Frees the entries up to `index` that the checkpoint covers. Whoever lacks them then needs a snapshot.
    pub(crate) fn trim(&mut self, index: u64) {
        let last = index.min(self.checkpoint.snapshot_meta.index);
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
                acknowledged: self.acknowledged,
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
pub(crate) fn snapshot_of(snapshot_meta: &SnapshotMeta) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (snapshot_meta.index, snapshot_meta.term);
    metadata.set_conf_state(membership::to_conf_state(&snapshot_meta.members));
    snapshot
}

impl raft::Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(
            self.hard_state.clone(),
            membership::to_conf_state(&self.snapshot_meta().members),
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
        Ok(snapshot_of(self.snapshot_meta()))
    }
}

#[cfg(test)]
mod tests {
    use raft::Storage as _;

    use super::*;
    use crate::base::NodeId;
    use crate::message::GroupMembers;

    fn load(records: Vec<Vec<u8>>) -> RaftLog {
        let mut loader = Loader::new(QueueId(1), &Recovered::default(), Seq(100));
        loader.read = (1..)
            .map(Seq)
            .zip(records.into_iter().map(Bytes::from))
            .collect();
        loader.finish(SnapshotMeta::default())
    }

    #[test]
    fn records_of_data_format_1_open() {
        // Term 3, a vote for node 8, and a checkpoint at entry 5 of term 2 with voters 8 and 7 and learner 9.
        let state = vec![0, 0, 0, 0, 1, 3, 8, 5, 2, 2, 8, 7, 1, 9, 40, 0, 1];
        // Entry 6 of term 3, which changes the members.
        let entry = vec![0, 0, 0, 0, 0, 3, 6, 5, 1];
        let log = load(vec![state, entry]);

        let RaftState {
            hard_state,
            conf_state,
        } = log.initial_state().unwrap();
        assert_eq!(
            (hard_state.term, hard_state.vote, hard_state.commit),
            (3, 8, 5)
        );
        assert_eq!(
            (conf_state.voters, conf_state.learners),
            (vec![7, 8], vec![9])
        );
        assert_eq!(log.snapshot_meta().next_seq, Seq(40));
        let kinds: Vec<_> = log.entries_after(5).map(|entry| entry.entry_type).collect();
        assert_eq!(kinds, [EntryType::EntryConfChange]);
    }

    #[test]
    fn joint_configuration_survives_a_restart_and_a_snapshot() {
        let mut snapshot_meta = SnapshotMeta::founding(&[], Seq(1));
        snapshot_meta.members = GroupMembers {
            voters: vec![NodeId(1), NodeId(2)],
            outgoing: vec![NodeId(1), NodeId(3)],
            learners: vec![NodeId(4)],
            learners_next: vec![NodeId(3)],
        };
        let checkpoint = Checkpoint {
            snapshot_meta: snapshot_meta.clone(),
            first_record: Seq(0),
        };
        let mut record = Vec::new();
        wire::put(
            &mut record,
            &Record::State {
                term: 1,
                vote: 0,
                checkpoint,
                acknowledged: LogPosition::default(),
            },
            &[],
        );
        let log = load(vec![record]);

        let restarted = log.initial_state().unwrap().conf_state;
        assert_eq!(
            membership::from_conf_state(&restarted),
            snapshot_meta.members
        );
        assert_eq!(
            log.snapshot(0, 0).unwrap().get_metadata().get_conf_state(),
            &restarted
        );
    }
}
