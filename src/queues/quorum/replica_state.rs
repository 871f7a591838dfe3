//! What a quorum queue's committed entries add up to on one replica: the live messages, and what
//! each node has published.
//!
//! A new message is *entry-only*: it is stored only in its Raft entry, which is already synced. At
//! the next checkpoint, if it is still live, it is copied into a store record of its own, under the
//! queue's id. After a crash the store may be ahead of the checkpoint, so applying an entry again
//! must do no harm.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::entry_only::EntryOnlyMessages;
use super::log_command::{self, Change, KeptMessages, PublishDecision};
use super::raft_log::AppliedState;
use crate::base::{NodeId, QueueId, Seq, SeqMap};
use crate::message::{DeliveryState, Meta};
use crate::queues::engine::Stored;
use crate::queues::packed_run::RunMask;
use crate::runtime::disk::Disk;
use crate::storage::{Recovered, Store, Target};

/// What the leader is told of its entries as they are applied.
#[derive(Clone, Debug)]
pub(crate) enum Applied {
    /// With `None` if the queue does not keep the messages.
    Publish(PublishDecision, Option<KeptMessages>),
    KeyRecord(Meta),
    EndOfEntry,
}

/// All of a snapshot but the messages themselves.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SnapshotIndex {
    pub(super) meta: AppliedState,
    /// The sequence numbers of the live messages, in order.
    live: Vec<Range<u64>>,
    delivery_states: Vec<(Seq, DeliveryState)>,
}

/// Only its [`Replica`](super::Replica) changes it. The leader's queue reads its messages from it.
pub(crate) struct ReplicaState {
    queue: QueueId,
    pub(super) applied: AppliedState,
    /// It may go past `applied.next_seq`, after a crash or while a snapshot comes in.
    messages: SeqMap<Meta>,
    delivery_states: SeqMap<DeliveryState>,
    entry_only: EntryOnlyMessages,
    /// The leader has said that the removal of every message before this is committed.
    leader_low_water_mark: Seq,
}

impl ReplicaState {
    /// `found` is what the store has of the queue's messages.
    pub(super) fn new(queue: QueueId, applied_state: AppliedState, found: Recovered) -> Self {
        Self {
            queue,
            applied: applied_state,
            messages: found.messages,
            delivery_states: found.delivery_states,
            entry_only: EntryOnlyMessages::default(),
            leader_low_water_mark: Seq(0),
        }
    }

    pub(crate) fn messages(&self) -> &SeqMap<Meta> {
        &self.messages
    }

    /// The sequence number that the next kept message gets when its entry is applied.
    pub(crate) fn next_seq(&self) -> Seq {
        self.applied.next_seq
    }

    /// The live messages at and after `start`, as a new leader's queue takes them over.
    pub(crate) fn stored_from(
        &self,
        start: Seq,
    ) -> impl Iterator<Item = (Seq, Meta, Option<DeliveryState>)> {
        let messages = self.messages.iter_from(start);
        messages.map(|(seq, meta)| (seq, meta, self.delivery_states.get(seq)))
    }

    pub(super) fn into_stored(self) -> Stored {
        Stored {
            maybe_delivered_below: self.end(),
            messages: self.messages,
            delivery_states: self.delivery_states,
        }
    }

    /// Whether a publish from the proxy on `node` was accepted. `None` if it has not been applied.
    pub(crate) fn outcome_if_applied(&self, node: NodeId, number: u64) -> Option<bool> {
        self.applied
            .dedup_by_node
            .get(&node)?
            .outcome_if_applied(number)
    }

    /// As [`Store::read`], whether the message has its own record or is still only in its Raft
    /// entry.
    #[inline]
    pub(crate) fn read<D: Disk, R>(
        &self,
        store: &Store<D>,
        seq: Seq,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        match self.entry_only.get(seq) {
            Some(message) => Some(look(message)),
            None => store.read(self.queue, seq, look),
        }
    }

    /// Applies the commands in an entry's data. The caller moves `applied.index` on.
    pub(super) fn apply<D: Disk>(
        &mut self,
        entry: &Bytes,
        store: &Store<D>,
        mut on_applied: impl FnMut(Applied),
    ) {
        for change in log_command::changes(entry) {
            match change {
                Change::Publish(decision, kept) => {
                    let dedup = self.applied.dedup_by_node.entry(decision.node).or_default();
                    dedup.record(decision);
                    if let Some(messages) = &kept {
                        self.add_published(messages.clone());
                    }
                    on_applied(Applied::Publish(decision, kept));
                }
                Change::SaveKeyRecord(record) => {
                    on_applied(Applied::KeyRecord(record.meta(0)));
                    self.add_published(record);
                }
                Change::Remove(seqs) => self.remove_range(seqs, store),
                Change::SaveDeliveryState(seq, state) => self.set_delivery_state(seq, state, store),
            }
        }
        on_applied(Applied::EndOfEntry);
    }

    #[inline]
    fn add_published(&mut self, messages: KeptMessages) {
        let first = self.applied.next_seq;
        let mut new = RunMask::default();
        for (index, meta) in messages.metas().enumerate() {
            if self.insert_unless_removed(self.applied.next_seq, meta) {
                new.add(RunMask::of(index..index + 1));
            }
            self.applied.next_seq = self.applied.next_seq.next();
        }
        self.entry_only.push(first, messages, new);
    }

    /// Returns whether the message is new to this replica, and so has to be kept.
    #[inline]
    fn insert_unless_removed(&mut self, seq: Seq, meta: Meta) -> bool {
        seq >= self.leader_low_water_mark && self.messages.insert(seq, meta).is_none()
    }

    /// Applies the end of a log that is about to be given up, and flushes every message.
    /// `applied.index` stays as it is.
    pub(super) fn apply_uncommitted<'a, D: Disk>(
        &mut self,
        entries: impl Iterator<Item = &'a Bytes>,
        store: &Store<D>,
    ) {
        // A part of a snapshot may have put other messages under the numbers that these entries
        // take. Those were committed and these cannot have been, so the stored ones stay.
        let stored: Vec<_> = self.messages.iter_from(self.applied.next_seq).collect();
        for entry in entries {
            self.apply(entry, store, |_| {});
        }
        for (seq, meta) in stored {
            if seq < self.applied.next_seq && self.messages.contains(seq) {
                self.messages.insert(seq, meta);
            }
        }
        self.copy_all_to_store(store);
    }

    /// No message has this number or a higher one.
    pub(super) fn end(&self) -> Seq {
        let last_unapplied = self.messages.iter_from(self.applied.next_seq).last();
        last_unapplied.map_or(self.applied.next_seq, |(seq, _)| seq.next())
    }

    /// Goes on from `applied_state`, which need not follow from the present state. Every message
    /// must have been copied to the store.
    pub(super) fn restart(&mut self, applied_state: AppliedState) {
        debug_assert!(self.entry_only.is_empty());
        self.applied = applied_state;
        self.leader_low_water_mark = Seq(0);
    }

    pub(super) fn copy_all_to_store<D: Disk>(&mut self, store: &Store<D>) {
        self.copy_to_store_before(Seq(u64::MAX), store);
    }

    /// Hands the entry-only messages before `end` to the store.
    pub(super) fn copy_to_store_before<D: Disk>(&mut self, end: Seq, store: &Store<D>) {
        self.entry_only.drain_before(end, |seq, meta, message| {
            append(store, self.queue, seq, message, meta);
            if let Some(delivery_state) = self.delivery_states.get(seq) {
                store.save_delivery_state(self.queue, seq, delivery_state);
            }
        });
    }

    /// No message before this is live.
    pub(super) fn low_water_mark(&self) -> Seq {
        let first = self.messages.first();
        first.map_or(self.applied.next_seq, |(seq, _)| {
            seq.min(self.applied.next_seq)
        })
    }

    /// Drops the messages before the leader's low-water mark, ahead of the entries that remove
    /// them. They are never taken in again.
    pub(super) fn raise_low_water_mark<D: Disk>(&mut self, mark: Seq, store: &Store<D>) {
        self.remove_range(Seq(0)..mark, store);
        self.leader_low_water_mark = self.leader_low_water_mark.max(mark);
    }

    /// Stores one message of a snapshot that is coming in.
    pub(super) fn add_from_snapshot<D: Disk>(
        &mut self,
        seq: Seq,
        meta: Meta,
        message: &[u8],
        store: &Store<D>,
    ) {
        if self.insert_unless_removed(seq, meta) {
            append(store, self.queue, seq, message, meta);
        }
    }

    /// The live messages at and after `start`, without any that the store has from entries that are
    /// still to be applied.
    pub(super) fn applied_from(&self, start: Seq) -> impl Iterator<Item = (Seq, Meta)> {
        let messages = self.messages.iter_from(start);
        messages.take_while(|&(seq, _)| seq < self.applied.next_seq)
    }

    pub(super) fn snapshot_index(&self) -> SnapshotIndex {
        let mut live: Vec<Range<u64>> = Vec::new();
        for (Seq(seq), _) in self.applied_from(Seq(0)) {
            match live.last_mut() {
                Some(run) if run.end == seq => run.end += 1,
                _ => live.push(seq..seq + 1),
            }
        }
        SnapshotIndex {
            meta: self.applied.clone(),
            live,
            delivery_states: self.delivery_states.iter().collect(),
        }
    }

    /// The first message of the snapshot that this replica needs and lacks.
    pub(super) fn first_missing(&self, snapshot: &SnapshotIndex) -> Option<Seq> {
        let mut live = snapshot.live.iter().cloned().flatten().map(Seq);
        live.find(|&seq| seq >= self.leader_low_water_mark && !self.messages.contains(seq))
    }

    /// Makes the store hold just the messages of the snapshot. None of them may be missing.
    pub(super) fn match_snapshot<D: Disk>(&mut self, snapshot: &SnapshotIndex, store: &Store<D>) {
        let mut gap_start = Seq(0);
        for run in &snapshot.live {
            self.remove_range(gap_start..Seq(run.start), store);
            gap_start = Seq(run.end);
        }
        self.remove_range(gap_start..Seq(u64::MAX), store);
        for &(seq, delivery_state) in &snapshot.delivery_states {
            self.set_delivery_state(seq, delivery_state, store);
        }
        self.copy_all_to_store(store);
    }

    pub(super) fn remove_all<D: Disk>(&mut self, store: &Store<D>) {
        self.remove_range(Seq(0)..Seq(u64::MAX), store);
    }

    fn remove_range<D: Disk>(&mut self, seqs: Range<Seq>, store: &Store<D>) {
        if !self.delivery_states.is_empty() {
            self.delivery_states.remove_range(seqs.clone(), |_, _| {});
        }
        self.messages.remove_range(seqs, |seq, _| {
            if !self.entry_only.remove(seq) {
                store.remove(self.queue, seq);
            }
        });
    }

    fn set_delivery_state<D: Disk>(&mut self, seq: Seq, state: DeliveryState, store: &Store<D>) {
        if !self.messages.contains(seq) {
            return;
        }
        let previous = self.delivery_states.insert(seq, state);
        if previous != Some(state) {
            store.save_delivery_state(self.queue, seq, state);
        }
    }
}

#[inline]
fn append<D: Disk>(store: &Store<D>, queue: QueueId, seq: Seq, message: &[u8], meta: Meta) {
    let target = Target {
        queue,
        seq,
        durable: true,
    };
    store.append(message, meta, &[target]);
}
