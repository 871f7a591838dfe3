//! A member's copy of the catalog's Raft log, in memory and in the journal that a lone node keeps its records in.
//!
//! The commit index is synced before an entry is applied. A restart drops the messages of any queue that the catalog
//! does not know, so the catalog must never come back older than it was.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Context;
use protobuf::Message;
use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};
use serde::{Deserialize, Serialize};

use super::offline::Predecessor;
use super::state_machine::{self, StateMachine};
use crate::base::{BootEpoch, Name, NodeId};
use crate::catalog::{Catalog, Defaults, Members};
use crate::cluster::links::{ClusterId, Expulsion};
use crate::cluster::progress::JournalPosition;
use crate::storage::{self, Journal};

/// Opens each of a member's records. No record of a lone node starts with it.
const TAG: u8 = 0x7f;
/// Applied entries that are kept in memory, so that a follower a little behind needs no snapshot.
const SPARE_ENTRIES: u64 = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) id: NodeId,
    pub(crate) cluster: Option<ClusterId>,
    /// The entries were applied with this many, and must be again for each queue to get the same log.
    pub(crate) shard_count: u16,
    /// The member that an operator told it to join.
    pub(crate) seed_node: Option<Name>,
    pub(crate) expulsion: Option<Expulsion>,
}

/// This is a released format: add a variant at the end, and change none. Raft's own types are in its protobuf.
#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    Identity(Identity),
    Snapshot(Vec<u8>),
    /// Replaces the entries from its index on.
    Entry(Vec<u8>),
    HardState {
        term: u64,
        vote: u64,
        commit: u64,
    },
    /// What follows may have joint configurations and the members' defaults. The first release would
    /// misread those, and refuses a journal with this record.
    SecondRevision,
    /// The clusters that this node has left by going on alone, and whose members must stop.
    Superseded(Vec<ClusterId>),
    /// The node is to rejoin in this member's place. A snapshot ends that.
    Predecessor(Predecessor),
}

pub(crate) struct RaftStorage {
    journal: Journal,
    identity: Identity,
    pub(crate) machine: StateMachine,
    hard_state: HardState,
    /// The index and term of the entry before `entries`.
    base: (u64, u64),
    entries: VecDeque<Entry>,
    unsaved: Vec<Vec<u8>>,
    needs_rewrite: bool,
    has_revision_record: bool,
    saved_position: JournalPosition,
    superseded: Vec<ClusterId>,
    predecessor: Option<Predecessor>,
}

/// Whether these records of a journal are those of a cluster's member.
pub(crate) fn is_member(records: &[Vec<u8>]) -> bool {
    records
        .first()
        .is_some_and(|record| record.first() == Some(&TAG))
}

impl RaftStorage {
    /// One with nothing in it, which replaces all that is in `journal` when it is saved.
    pub(crate) fn blank(journal: Journal, identity: Identity) -> Self {
        let catalog = Catalog::new(
            BootEpoch::default(),
            identity.shard_count,
            Defaults::default(),
        );
        let machine = StateMachine::new(identity.id, catalog);
        let (hard_state, base, entries, unsaved) = Default::default();
        Self {
            journal,
            identity,
            machine,
            hard_state,
            base,
            entries,
            unsaved,
            needs_rewrite: true,
            has_revision_record: false,
            saved_position: JournalPosition::default(),
            superseded: Vec::new(),
            predecessor: None,
        }
    }

    pub(crate) fn load(journal: Journal, records: &[Vec<u8>]) -> anyhow::Result<Self> {
        let mut records = records.iter().map(|bytes| Record::decode(bytes));
        let Some(Record::Identity(identity)) = records.next().transpose()? else {
            anyhow::bail!("it names no node")
        };
        let mut storage = Self::blank(journal, identity);
        for record in records {
            match record? {
                Record::Identity(identity) => storage.identity = identity,
                Record::Snapshot(bytes) => storage.install(&Snapshot::parse_from_bytes(&bytes)?)?,
                Record::Entry(bytes) => storage
                    .put(Entry::parse_from_bytes(&bytes)?)
                    .context("it lacks an entry")?,
                Record::SecondRevision => storage.has_revision_record = true,
                Record::Superseded(clusters) => storage.superseded = clusters,
                Record::Predecessor(predecessor) => {
                    // The cluster's snapshot leaves each queue in the log that it has here.
                    storage.machine.catalog = predecessor.catalog(storage.identity.shard_count)?;
                    storage.predecessor = Some(predecessor);
                }
                Record::HardState { term, vote, commit } => {
                    storage.hard_state = HardState {
                        term,
                        vote,
                        commit,
                        ..HardState::default()
                    };
                }
            }
        }
        Ok(Self {
            needs_rewrite: false,
            saved_position: storage.journal_position(),
            ..storage
        })
    }

    /// Begins a cluster of `roster`, with what this node has as a lone one.
    pub(crate) fn found(
        &mut self,
        cluster: ClusterId,
        catalog: &Catalog,
        roster: Members,
    ) -> anyhow::Result<()> {
        let voters = ConfState::from((roster.ids().map(|id| id.0).collect::<Vec<_>>(), []));
        self.identity.cluster = Some(cluster);
        self.install(&state_machine::snapshot(
            &catalog.to_snapshot_by(self.identity.id, roster),
            &BTreeMap::new(),
            voters,
            1,
            1,
        ))
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Whether the node has never voted, nor been sent any of the catalog.
    pub(crate) fn is_blank(&self) -> bool {
        self.hard_state == HardState::default() && self.entries.is_empty()
    }

    /// The clusters that this node has left by going on alone, each with the node's id.
    pub(crate) fn superseded(&self) -> BTreeMap<ClusterId, NodeId> {
        let clusters = self.superseded.iter();
        clusters.map(|&it| (it, self.identity.id)).collect()
    }

    /// The member whose data this node has, until the cluster has given it that member's place.
    pub(crate) fn predecessor(&self) -> Option<NodeId> {
        self.predecessor.as_ref().map(|predecessor| predecessor.id)
    }

    pub(crate) fn edit_identity(&mut self, edit: impl FnOnce(&mut Identity)) {
        edit(&mut self.identity);
        self.unsaved
            .push(Record::Identity(self.identity.clone()).encode());
    }

    /// To be called only when all that is known to be committed has been applied.
    pub(crate) fn set_shard_count(&mut self, shard_count: u16) {
        self.needs_rewrite |= shard_count != self.identity.shard_count;
        self.identity.shard_count = shard_count;
        self.machine.catalog.set_shard_count(shard_count);
    }

    pub(crate) fn install(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        self.machine.install(snapshot)?;
        self.predecessor = None;
        self.base = (self.machine.applied_index, self.machine.applied_term);
        self.entries.clear();
        self.hard_state.commit = self.base.0;
        self.hard_state.term = self.hard_state.term.max(self.base.1);
        self.needs_rewrite = true;
        Ok(())
    }

    pub(crate) fn append(&mut self, entries: &[Entry]) {
        if !entries.is_empty() && !self.has_revision_record {
            self.has_revision_record = true;
            self.unsaved.push(Record::SecondRevision.encode());
        }
        for entry in entries {
            self.unsaved.push(Record::Entry(encode(entry)).encode());
            self.put(entry.clone()).expect("Raft leaves no gap");
        }
    }

    pub(crate) fn set_hard_state(&mut self, hard_state: HardState) {
        self.hard_state = hard_state;
        self.unsaved.push(self.hard_state_record().encode());
    }

    /// How far the journal has synced. The other members hold the node to that.
    pub(crate) fn saved_position(&self) -> JournalPosition {
        self.saved_position
    }

    /// A node without a catalog has promised nothing, whatever term it has heard of.
    fn journal_position(&self) -> JournalPosition {
        let HardState { term, commit, .. } = self.hard_state;
        JournalPosition {
            term: if commit > 0 { term } else { 0 },
            commit_index: commit,
        }
    }

    pub(crate) fn saved_term(&self) -> u64 {
        self.hard_state.term
    }

    /// Syncs all changes. After an error that is not fatal, they are still there to be saved.
    pub(crate) fn save(&mut self) -> Result<(), storage::Error> {
        if self.needs_rewrite {
            self.rewrite()?;
        } else if let Err(error) = self.journal.commit(&self.unsaved) {
            // On a full disk, the shorter journal may still fit.
            if error.is_fatal() || self.rewrite().is_err() {
                return Err(error);
            }
        }
        self.unsaved.clear();
        self.saved_position = self.journal_position();
        Ok(())
    }

    /// Drops what is no longer needed. To be called when all is saved.
    pub(crate) fn compact(&mut self) -> Result<(), storage::Error> {
        let needed_from = self.machine.applied_index.saturating_sub(SPARE_ENTRIES);
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.index < needed_from) {
            self.base = (entry.index, entry.term);
        }
        if self.journal.wants_rewrite() {
            self.rewrite()
        } else {
            Ok(())
        }
    }

    fn rewrite(&mut self) -> Result<(), storage::Error> {
        let applied_index = self.machine.applied_index;
        let mut records = vec![
            Record::Identity(self.identity.clone()),
            Record::SecondRevision,
        ];
        records.push(Record::Superseded(self.superseded.clone()));
        records.extend(self.predecessor.clone().map(Record::Predecessor));
        records.extend(
            (applied_index > 0).then(|| Record::Snapshot(encode(&self.machine.snapshot()))),
        );
        let unapplied = self
            .entries
            .iter()
            .filter(|entry| entry.index > applied_index);
        records.extend(
            unapplied
                .map(|entry| Record::Entry(encode(entry)))
                .chain([self.hard_state_record()]),
        );
        self.journal.rewrite(records.iter().map(Record::encode))?;
        self.needs_rewrite = false;
        self.has_revision_record = true;
        Ok(())
    }

    fn put(&mut self, entry: Entry) -> Option<()> {
        self.entries.truncate(
            self.position(entry.index)
                .filter(|&position| position <= self.entries.len())?,
        );
        self.entries.push_back(entry);
        Some(())
    }

    fn position(&self, index: u64) -> Option<usize> {
        index
            .checked_sub(self.base.0 + 1)
            .map(|position| position as usize)
    }

    fn hard_state_record(&self) -> Record {
        let HardState {
            term, vote, commit, ..
        } = self.hard_state;
        Record::HardState { term, vote, commit }
    }
}

impl Storage for RaftStorage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(
            self.hard_state.clone(),
            self.machine.voters.clone(),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let start = self.position(low).ok_or(StorageError::Compacted)?;
        let mut entries = self
            .entries
            .range(start..)
            .take((high - low) as usize)
            .cloned()
            .collect();
        raft::util::limit_size(&mut entries, max_bytes.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.base.0 {
            return Ok(self.base.1);
        }
        let entry = self
            .entries
            .get(self.position(index).ok_or(StorageError::Compacted)?);
        Ok(entry.ok_or(StorageError::Unavailable)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(self.machine.snapshot())
    }
}

impl Record {
    pub(super) fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        postcard::from_bytes::<(u8, Self)>(bytes).map(|(_, record)| record)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&(TAG, self)).expect("records have known lengths")
    }
}

pub(crate) fn encode(message: &impl Message) -> Vec<u8> {
    message
        .write_to_bytes()
        .expect("Raft's messages have no required field")
}
