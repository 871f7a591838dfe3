//! A replica's Raft log.
//!
//! Its entries are in memory. On disk they are records in the partition's store, under a queue id
//! of their own, so one sync covers every group of that partition. That relies on durable appends
//! reaching the disk in order.
//!
//! A record must stay on disk until a checkpoint that makes it obsolete is synced.

mod applied_state;
mod loader;
mod record;

use std::collections::VecDeque;

use bytes::Bytes;

pub(super) use self::applied_state::AppliedState;
pub(crate) use self::loader::Loader;
pub(super) use self::loader::{LoadedLog, StoredLog};
pub(super) use self::record::Checkpoint;
use self::record::{Record, SavedState};
use crate::base::{NodeId, QueueId, Seq, SeqSet};
use crate::message::{LogPosition, Meta};
use crate::queues::wire;
use crate::raft::{Entry, HardState, InitialState, Log, RaftGroup, Snapshot};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Store, Target};

/// Marks the id under which the store keeps a queue's Raft log.
const RAFT_LOG_BIT: u64 = 1 << 63;
/// What an entry costs in memory and on disk beside its data.
const ENTRY_OVERHEAD_BYTES: usize = 256;

pub(super) type QueueRaft = RaftGroup<RaftLog>;

/// The id under which the store keeps a queue's Raft log.
pub(crate) fn raft_log_queue_id(queue: QueueId) -> QueueId {
    QueueId(queue.0 | RAFT_LOG_BIT)
}

/// The queue that the store's records under `id` belong to.
pub(crate) fn owner_of(id: QueueId) -> QueueId {
    QueueId(id.0 & !RAFT_LOG_BIT)
}

/// What an entry counts for against the bounds on memory.
pub(super) fn cost_bytes(entry: &Entry) -> usize {
    entry.data.len() + ENTRY_OVERHEAD_BYTES
}

/// Every method that takes the store hands its change to the store, and none waits for a sync.
pub(crate) struct RaftLog {
    /// The id under which the store keeps the records.
    id: QueueId,
    hard_state: HardState,
    /// The last one that was saved.
    checkpoint: Checkpoint,
    /// How far the replica is known to have acknowledged entries that it has since lost.
    acknowledged_before_loss: LogPosition,
    /// The entry before the first of `entries`. It is never later than the checkpoint.
    base: LogPosition,
    entries: VecDeque<HeldEntry>,
    /// The cost of `entries`.
    held_bytes: usize,
    /// The records that the store has.
    records: SeqSet,
    next_record: Seq,
    /// Once this is synced, the records before the checkpoint can go. `None` when they are gone.
    remove_after: Option<Lsn>,
}

struct HeldEntry {
    entry: Entry,
    record: Seq,
}

impl RaftLog {
    /// A log that ends at `checkpoint`, which counts as synced.
    fn new(id: QueueId, checkpoint: Checkpoint, next_record: Seq) -> Self {
        let base = checkpoint.applied_state.position();
        Self {
            id,
            hard_state: HardState {
                term: base.term,
                vote: 0,
                commit: base.index,
            },
            checkpoint,
            acknowledged_before_loss: LogPosition::default(),
            base,
            entries: VecDeque::new(),
            held_bytes: 0,
            records: SeqSet::default(),
            next_record,
            remove_after: Some(Lsn::default()),
        }
    }

    /// The replica's state as of the last checkpoint.
    pub(super) fn applied_state(&self) -> &AppliedState {
        &self.checkpoint.applied_state
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub(super) fn acknowledged_before_loss(&self) -> LogPosition {
        self.acknowledged_before_loss
    }

    pub(super) fn entries_after(&self, index: u64) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter().map(|held| &held.entry);
        entries.skip_while(move |entry| entry.index <= index)
    }

    /// The data of the entries after `index` that hold commands for the queue.
    pub(super) fn proposals_after(&self, index: u64) -> impl Iterator<Item = &Bytes> {
        self.entries_after(index).filter_map(Entry::proposal)
    }

    /// Whether the store has found damage in a record that a checkpoint at `index` would make
    /// obsolete.
    pub(super) fn has_damage_up_to<D: Disk>(&self, index: u64, store: &Store<D>) -> bool {
        let first_damaged = store.damaged(self.id, 1).pop();
        first_damaged.is_some_and(|record| record < self.first_record_after(index))
    }

    /// Returns whether the position is new, and so has to be synced.
    pub(super) fn raise_acknowledged<D: Disk>(
        &mut self,
        position: LogPosition,
        store: &Store<D>,
    ) -> bool {
        let is_new = position > self.acknowledged_before_loss;
        if is_new {
            self.acknowledged_before_loss = position;
            self.write_state(store);
        }
        is_new
    }

    /// Returns whether the term or the vote is new, and so has to be synced. A new commit index is
    /// stored only with the next entry.
    pub(super) fn set_hard_state<D: Disk>(
        &mut self,
        hard_state: HardState,
        store: &Store<D>,
    ) -> bool {
        let old = std::mem::replace(&mut self.hard_state, hard_state);
        let is_new = old.term != hard_state.term || old.vote != hard_state.vote;
        if is_new {
            self.write_state(store);
        }
        is_new
    }

    /// Replaces any entries at and after the index of `entry`.
    pub(super) fn append<D: Disk>(&mut self, entry: Entry, store: &Store<D>) {
        let trailer = Record::Entry {
            term: entry.term,
            index: entry.index,
            // With the commit index on disk, a restart never leaves a replica two changes of
            // members behind its log.
            commit: self.hard_state.commit.min(entry.index),
            kind: entry.kind,
        };
        let record = self.write(&trailer, &entry.data, store);
        self.hold(entry, record);
    }

    /// The checkpoint for what has been applied. Pass it to
    /// [`save_checkpoint`](Self::save_checkpoint) once the store has synced its messages.
    pub(super) fn plan_checkpoint(&self, applied_state: AppliedState) -> Checkpoint {
        Checkpoint {
            first_record: self.first_record_after(applied_state.index),
            applied_state,
        }
    }

    pub(super) fn save_checkpoint<D: Disk>(&mut self, checkpoint: Checkpoint, store: &Store<D>) {
        self.checkpoint = checkpoint;
        self.write_state(store);
        self.remove_after = Some(store.request_sync());
    }

    /// Drops every entry, and starts again after `applied_state`.
    pub(super) fn reset<D: Disk>(&mut self, applied_state: AppliedState, store: &Store<D>) {
        self.base = applied_state.position();
        self.hard_state.commit = applied_state.index;
        self.entries = VecDeque::new();
        self.held_bytes = 0;
        let checkpoint = Checkpoint {
            applied_state,
            first_record: self.next_record,
        };
        self.save_checkpoint(checkpoint, store);
    }

    /// As [`reset`](Self::reset), and forgets the term, the vote and the acknowledgements of the
    /// generation before.
    pub(super) fn begin_generation<D: Disk>(
        &mut self,
        applied_state: AppliedState,
        store: &Store<D>,
    ) {
        self.hard_state = HardState {
            term: applied_state.term,
            ..HardState::default()
        };
        self.acknowledged_before_loss = LogPosition::default();
        self.reset(applied_state, store);
    }

    /// As [`reset`](Self::reset), for a log that is damaged. The replica votes for itself in
    /// `term`, so that it can vote for no other.
    pub(super) fn reset_after_damage<D: Disk>(
        &mut self,
        applied_state: AppliedState,
        term: u64,
        me: NodeId,
        acknowledged: LogPosition,
        store: &Store<D>,
    ) {
        self.hard_state.term = term.max(applied_state.term);
        self.hard_state.vote = me.0;
        self.acknowledged_before_loss = acknowledged;
        self.reset(applied_state, store);
    }

    /// Takes the log out of a Raft group that is about to be replaced.
    pub(super) fn take(&mut self) -> Self {
        let blank = Self::new(self.id, Checkpoint::default(), self.next_record);
        std::mem::replace(self, blank)
    }

    /// Removes the records before the checkpoint from the store, if that checkpoint is synced.
    pub(super) fn remove_obsolete_records<D: Disk>(&mut self, store: &Store<D>) {
        if self.remove_after.is_none_or(|lsn| lsn > store.synced()) {
            return;
        }
        self.remove_after = None;
        while let Some(record) = self.records.first()
            && record < self.checkpoint.first_record
        {
            store.remove(self.id, record);
            self.records.pop_first();
        }
    }

    /// Whether the records before the last checkpoint have yet to be removed. That waits for its
    /// sync.
    pub(super) fn has_obsolete_records(&self) -> bool {
        self.remove_after.is_some()
    }

    /// Frees the entries up to `index`, as far as the checkpoint covers them. A follower that lacks
    /// them then needs a snapshot.
    pub(super) fn trim(&mut self, index: u64) {
        let last = index.min(self.checkpoint.applied_state.index);
        while let Some(held) = self.entries.pop_front_if(|held| held.entry.index <= last) {
            self.base = held.entry.position();
            self.held_bytes -= cost_bytes(&held.entry);
        }
        if self.entries.is_empty() {
            self.entries.shrink_to_fit();
        }
    }

    fn first_record_after(&self, index: u64) -> Seq {
        let next = self.entries.get((index - self.base.index) as usize);
        next.map_or(self.next_record, |held| held.record)
    }

    fn hold(&mut self, entry: Entry, record: Seq) {
        let is_replaced = |held: &mut HeldEntry| held.entry.index >= entry.index;
        while let Some(replaced) = self.entries.pop_back_if(is_replaced) {
            self.held_bytes -= cost_bytes(&replaced.entry);
        }
        assert_eq!(entry.index, self.last_index() + 1, "a Raft log has no gaps");
        self.held_bytes += cost_bytes(&entry);
        self.entries.push_back(HeldEntry { entry, record });
    }

    fn write_state<D: Disk>(&mut self, store: &Store<D>) {
        let state = SavedState {
            term: self.hard_state.term,
            vote: self.hard_state.vote,
            checkpoint: self.checkpoint.clone(),
            acknowledged: self.acknowledged_before_loss,
        };
        self.write(&Record::State(state), &[], store);
    }

    /// Returns the record's number.
    fn write<D: Disk>(&mut self, trailer: &Record, payload: &[u8], store: &Store<D>) -> Seq {
        let seq = self.next_record;
        let target = Target {
            queue: self.id,
            seq,
            durable: true,
        };
        wire::in_parts(trailer, payload, |parts| {
            let bytes = parts.iter().map(|part| part.len()).sum();
            let meta = Meta::new(bytes, 0).with_persistent(true);
            store.append_parts(parts, meta, &[target]);
        });
        self.records.insert(seq);
        self.next_record = seq.next();
        seq
    }
}

impl Log for RaftLog {
    type SyncPoint = Lsn;

    fn initial_state(&self) -> InitialState {
        InitialState {
            hard_state: self.hard_state,
            applied_index: self.applied_state().index,
            members: self.applied_state().members.clone(),
        }
    }

    #[inline]
    fn base(&self) -> LogPosition {
        self.base
    }

    #[inline]
    fn last_index(&self) -> u64 {
        self.base.index + self.entries.len() as u64
    }

    #[inline]
    fn entry(&self, index: u64) -> &Entry {
        &self.entries[(index - self.base.index - 1) as usize].entry
    }

    fn snapshot(&self) -> Snapshot {
        self.applied_state().to_raft_snapshot()
    }
}
