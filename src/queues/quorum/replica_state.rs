//! What a quorum queue's committed entries add up to on one replica: the live messages, and what each node has published.
//!
//! A young message lies only in its entry. It becomes a record of the store at the next checkpoint, if it lives that
//! long. After a crash the store may be ahead of the checkpoint, so applying an entry again must do no harm.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::LiveSet;
use crate::base::{NodeId, QueueId, Seq, SeqMap};
use crate::message::{DeliveryState, GroupMembers, Meta};
use crate::queues::wire;
use crate::runtime::disk::Disk;
use crate::storage::format::notes::Target;
use crate::storage::{Recovered, Store};

/// One frame of an entry. This is part of the data format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LogCommand {
    /// The leader's verdict on a relay's publish. The payload is the message, or empty if the queue does not keep it.
    Publish {
        node: NodeId,
        number: u64,
        open_count: u32,
        meta: Meta,
        accepted: bool,
    },
    Remove {
        first: Seq,
        count: u32,
    },
    SaveDeliveryState {
        seq: Seq,
        returns: DeliveryState,
    },
}

/// What the leader is told of its entries as they are applied.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Applied {
    Publish {
        node: NodeId,
        number: u64,
        kept: Option<Meta>,
        accepted: bool,
    },
    EndOfEntry,
}

/// A replica's state as of one entry, without its messages. This is part of the data format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SnapshotMeta {
    /// 0 for a replica that has nothing yet.
    pub(crate) index: u64,
    pub(crate) term: u64,
    pub(crate) members: GroupMembers,
    pub(crate) next_seq: Seq,
    publishers: BTreeMap<NodeId, DedupState>,
    /// The number of the [`Generation`](crate::catalog::Generation) that this data belongs to.
    pub(crate) generation: u64,
    /// The last term in which the voters may have changed without joint consensus, as they did in data format 1.
    pub(crate) unjoint_term: u64,
}

/// A [`Summary`] as data format 1 stored it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotMetaV1 {
    index: u64,
    term: u64,
    voters: Vec<NodeId>,
    learners: Vec<NodeId>,
    next_seq: Seq,
    publishers: BTreeMap<NodeId, DedupState>,
}

impl From<SnapshotMetaV1> for SnapshotMeta {
    fn from(mut old: SnapshotMetaV1) -> Self {
        old.voters.sort_unstable();
        old.learners.sort_unstable();
        Self {
            index: old.index,
            term: old.term,
            members: GroupMembers {
                voters: old.voters,
                learners: old.learners,
                ..GroupMembers::default()
            },
            next_seq: old.next_seq,
            publishers: old.publishers,
            generation: 0,
            unjoint_term: old.term,
        }
    }
}

/// Enough to give a resent publish the verdict that it had the first time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct DedupState {
    next_number: u64,
    refused: VecDeque<Range<u64>>,
}

/// All of a snapshot but its bodies.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotIndex {
    pub(crate) meta: SnapshotMeta,
    live: Vec<Range<u64>>,
    returns: Vec<(Seq, DeliveryState)>,
}

pub(crate) struct ReplicaState {
    queue: QueueId,
    pub(super) meta: SnapshotMeta,
    messages: LiveSet,
    returns: SeqMap<DeliveryState>,
    /// One place for each of the last sequence numbers.
    unflushed: VecDeque<Option<(Bytes, Meta)>>,
    leader_low_water_mark: Seq,
}

impl SnapshotMeta {
    /// The state that a new queue's first members agree on without a word.
    pub(crate) fn founding(members: &[NodeId], next_seq: Seq) -> Self {
        let mut voters = members.to_vec();
        voters.sort_unstable();
        Self {
            index: 1,
            term: 1,
            members: GroupMembers {
                voters,
                ..GroupMembers::default()
            },
            next_seq,
            ..Self::default()
        }
    }

    /// That of a replica which waits for its first snapshot.
    pub(crate) fn empty(generation: u64) -> Self {
        Self {
            generation,
            ..Self::default()
        }
    }
}

impl ReplicaState {
    pub(super) fn new(
        queue: QueueId,
        snapshot_meta: SnapshotMeta,
        Recovered { messages, returns }: Recovered,
    ) -> Self {
        Self {
            queue,
            meta: snapshot_meta,
            messages: messages.iter().collect(),
            returns,
            unflushed: VecDeque::new(),
            leader_low_water_mark: Seq(0),
        }
    }

    pub(crate) fn messages(&self) -> &LiveSet {
        &self.messages
    }

    /// The sequence number of the next message to be committed.
    pub(crate) fn next_seq(&self) -> Seq {
        self.meta.next_seq
    }

    /// The live messages at and after `start`, as a new leader's queue takes them over.
    pub(crate) fn stored_from(
        &self,
        start: Seq,
    ) -> impl Iterator<Item = (Seq, Meta, Option<DeliveryState>)> {
        let messages = self.messages.iter_from(start);
        messages.map(|(seq, meta)| (seq, meta, self.returns.get(seq)))
    }

    /// Whether a publish was accepted, if it has been applied.
    pub(crate) fn verdict(&self, node: NodeId, number: u64) -> Option<bool> {
        let publisher = self
            .meta
            .publishers
            .get(&node)
            .filter(|publisher| number < publisher.next_number)?;
        let run = publisher.refused.partition_point(|run| run.end <= number);
        Some(
            publisher
                .refused
                .get(run)
                .is_none_or(|run| number < run.start),
        )
    }

    /// As `Store::read`.
    #[inline]
    pub(crate) fn read<D: Disk, R>(
        &self,
        store: &Store<D>,
        seq: Seq,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        match self
            .young_index(seq)
            .and_then(|index| self.unflushed[index].as_ref())
        {
            Some((message, _)) => Some(look(message)),
            None => store.read(self.queue, seq, look),
        }
    }

    pub(super) fn apply<D: Disk>(
        &mut self,
        entry: &Bytes,
        store: &Store<D>,
        mut tell: impl FnMut(Applied),
    ) {
        for (change, payload) in wire::frames(entry) {
            match change {
                LogCommand::Publish {
                    node,
                    number,
                    open_count,
                    meta,
                    accepted,
                } => {
                    self.meta
                        .publishers
                        .entry(node)
                        .or_default()
                        .note(number, open_count, accepted);
                    let kept = (!payload.is_empty()).then_some(meta);
                    if kept.is_some() {
                        let seq = self.meta.next_seq;
                        let is_new =
                            seq >= self.leader_low_water_mark && self.messages.insert(seq, meta);
                        self.unflushed
                            .push_back(is_new.then(|| (entry.slice_ref(payload), meta)));
                        self.meta.next_seq = seq.next();
                    }
                    tell(Applied::Publish {
                        node,
                        number,
                        kept,
                        accepted,
                    });
                }
                LogCommand::Remove { first, count } => {
                    (first.0..first.0 + u64::from(count))
                        .for_each(|seq| self.remove(Seq(seq), store));
                }
                LogCommand::SaveDeliveryState { seq, returns } => {
                    self.set_returns(seq, returns, store)
                }
            }
        }
        tell(Applied::EndOfEntry);
    }

    /// Applies the end of a log that is about to be given up, and hands all messages to the store. The summary's index
    /// stays as it is.
    pub(super) fn apply_uncommitted<'a, D: Disk>(
        &mut self,
        entries: impl Iterator<Item = &'a Bytes>,
        store: &Store<D>,
    ) {
        // A part of a snapshot may have put other messages under the numbers that these entries take. Those were
        // committed and these cannot have been, so the stored ones stay.
        let stored: Vec<_> = self.messages.iter_from(self.meta.next_seq).collect();
        for entry in entries {
            self.apply(entry, store, |_| {});
        }
        for (seq, meta) in stored
            .into_iter()
            .take_while(|&(seq, _)| seq < self.meta.next_seq)
        {
            if self.messages.contains(seq) {
                self.messages.insert(seq, meta);
            }
        }
        self.save(Seq(u64::MAX), store);
    }

    /// No message has this number or a higher one.
    pub(super) fn end(&self) -> Seq {
        let last_unapplied = self.messages.iter_from(self.meta.next_seq).last();
        last_unapplied.map_or(self.meta.next_seq, |(seq, _)| seq.next())
    }

    /// Goes on from `summary`, which need not follow from the present one. The store must have every message.
    pub(super) fn restart(&mut self, snapshot_meta: SnapshotMeta) {
        debug_assert!(self.unflushed.is_empty());
        self.meta = snapshot_meta;
        self.leader_low_water_mark = Seq(0);
    }

    /// Hands the young messages before `end` to the store.
    pub(super) fn save<D: Disk>(&mut self, end: Seq, store: &Store<D>) {
        let first = self.meta.next_seq.0 - self.unflushed.len() as u64;
        let count = end.0.min(self.meta.next_seq.0).saturating_sub(first) as usize;
        for (seq, message) in (first..).map(Seq).zip(self.unflushed.drain(..count)) {
            let Some((message, meta)) = message else {
                continue;
            };
            store.append(
                &message,
                meta,
                &[Target {
                    queue: self.queue,
                    seq,
                    durable: true,
                }],
            );
            self.returns
                .get(seq)
                .into_iter()
                .for_each(|returns| store.set_returns(self.queue, seq, returns));
        }
        self.unflushed.shrink_to(4 * self.unflushed.len());
    }

    /// No message before this is live.
    pub(super) fn floor(&self) -> Seq {
        self.messages
            .next_from(Seq(0))
            .map_or(self.meta.next_seq, |seq| seq.min(self.meta.next_seq))
    }

    /// Drops the messages before a leader's floor, ahead of the entries that say so. They are never taken in again.
    pub(super) fn raise_floor<D: Disk>(&mut self, floor: Seq, store: &Store<D>) {
        self.remove_all(Seq(0)..floor, store);
        self.leader_low_water_mark = self.leader_low_water_mark.max(floor);
    }

    pub(super) fn add_copy<D: Disk>(
        &mut self,
        seq: Seq,
        meta: Meta,
        message: &[u8],
        store: &Store<D>,
    ) {
        if seq >= self.leader_low_water_mark && self.messages.insert(seq, meta) {
            store.append(
                message,
                meta,
                &[Target {
                    queue: self.queue,
                    seq,
                    durable: true,
                }],
            );
        }
    }

    /// The live messages at and after `from`, without any that the store has from entries still to be applied.
    pub(super) fn applied_from(&self, from: Seq) -> impl Iterator<Item = (Seq, Meta)> {
        self.messages
            .iter_from(from)
            .take_while(|&(seq, _)| seq < self.meta.next_seq)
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
            meta: self.meta.clone(),
            live,
            returns: self.returns.iter().collect(),
        }
    }

    pub(super) fn first_missing(&self, snapshot_index: &SnapshotIndex) -> Option<Seq> {
        snapshot_index
            .live
            .iter()
            .cloned()
            .flatten()
            .map(Seq)
            .find(|&seq| seq >= self.leader_low_water_mark && !self.messages.contains(seq))
    }

    /// Makes the store hold just what the inventory lists. None of that may be missing.
    pub(super) fn conform<D: Disk>(&mut self, snapshot_index: &SnapshotIndex, store: &Store<D>) {
        let mut from = Seq(0);
        for run in snapshot_index.live.iter().chain([&(u64::MAX..u64::MAX)]) {
            self.remove_all(from..Seq(run.start), store);
            from = Seq(run.end);
        }
        snapshot_index
            .returns
            .iter()
            .for_each(|&(seq, returns)| self.set_returns(seq, returns, store));
        self.save(Seq(u64::MAX), store);
    }

    pub(super) fn remove_all<D: Disk>(&mut self, seqs: Range<Seq>, store: &Store<D>) {
        while let Some(seq) = self
            .messages
            .next_from(seqs.start)
            .filter(|&seq| seq < seqs.end)
        {
            self.remove(seq, store);
        }
    }

    #[inline]
    fn remove<D: Disk>(&mut self, seq: Seq, store: &Store<D>) {
        self.messages.remove(seq);
        if !self.returns.is_empty() {
            self.returns.remove(seq);
        }
        if self
            .young_index(seq)
            .and_then(|index| self.unflushed[index].take())
            .is_none()
        {
            store.remove(self.queue, seq);
        }
    }

    fn set_returns<D: Disk>(&mut self, seq: Seq, returns: DeliveryState, store: &Store<D>) {
        if self.messages.contains(seq) && self.returns.insert(seq, returns) != Some(returns) {
            store.set_returns(self.queue, seq, returns);
        }
    }

    #[inline]
    fn young_index(&self, seq: Seq) -> Option<usize> {
        let age = self
            .meta
            .next_seq
            .0
            .checked_sub(seq.0)
            .filter(|&age| age > 0)?;
        self.unflushed.len().checked_sub(age as usize)
    }
}

impl DedupState {
    #[inline]
    fn note(&mut self, number: u64, open_count: u32, accepted: bool) {
        self.next_number = number + 1;
        let oldest_open = self.next_number - u64::from(open_count);
        while self
            .refused
            .pop_front_if(|run| run.end <= oldest_open)
            .is_some()
        {}
        match self.refused.back_mut() {
            _ if accepted => {}
            Some(run) if run.end == number => run.end += 1,
            _ => self.refused.push_back(number..number + 1),
        }
    }
}
