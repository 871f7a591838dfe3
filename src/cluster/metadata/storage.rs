//! A member's copy of the catalog's Raft log. It is in memory, and in the journal that a lone node
//! keeps its own records in.
//!
//! The commit index is synced before an entry is applied. A restart drops the messages of any queue
//! that the catalog does not know, so the catalog must never come back older than it was.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::offline::Predecessor;
use super::state::{self, CatalogState};
use crate::base::{BootEpoch, Name, NodeId};
use crate::catalog::{Catalog, Defaults, Members};
use crate::cluster::links::{ClusterId, Expulsion, MembershipView};
use crate::cluster::progress::JournalPosition;
use crate::message::LogPosition;
use crate::raft::{Entry, HardState, InitialState, Log, Snapshot};
use crate::storage::{self, Journal};

/// The first byte of each of a member's records. No record of a lone node starts with it.
const MEMBER_TAG: u8 = 0x7f;
/// Applied entries that are kept in memory, so that a follower a little behind needs no snapshot.
const SPARE_ENTRIES: u64 = 256;

/// Who a data directory is in its cluster. This is part of the data format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) id: NodeId,
    /// `None` until the node has founded a cluster or found one to join.
    pub(crate) cluster: Option<ClusterId>,
    /// The entries were applied with this many shards, and must be again, so that each queue gets
    /// the same log.
    pub(crate) shard_count: u16,
    /// The member that an operator told the node to join.
    pub(crate) seed_node: Option<Name>,
    /// Why the node may never take part again.
    pub(crate) expulsion: Option<Expulsion>,
}

/// This is a released format: add a variant at the end, and change none.
#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    /// A journal begins with one. A later one replaces it.
    Identity(Identity),
    /// An encoded [`Snapshot`]. It replaces all earlier entries.
    Snapshot(Vec<u8>),
    /// An encoded [`Entry`]. It replaces the entries from its index on.
    Entry(Vec<u8>),
    HardState {
        term: u64,
        vote: u64,
        commit: u64,
    },
    /// What follows may have joint configurations and the members' defaults. The first release
    /// would misread those, and refuses a journal with this record.
    SecondRevision,
    /// The clusters that this node has left by going on alone, and whose members must stop.
    Superseded(Vec<ClusterId>),
    /// The node is to rejoin in this member's place. A snapshot ends that.
    Predecessor(Predecessor),
}

/// Start with [`load`](Self::load) or [`blank`](Self::blank). A change takes effect in memory at
/// once, and reaches the disk with the next [`save`](Self::save).
pub(crate) struct RaftStorage {
    journal: Journal,
    identity: Identity,
    /// It is kept here because it is also the log's snapshot.
    pub(super) state: CatalogState,
    hard_state: HardState,
    /// The entry before the first of `entries`.
    base: LogPosition,
    entries: VecDeque<Entry>,
    /// The encoded records that the next save appends.
    unsaved: Vec<Vec<u8>>,
    /// Whether the next save must replace the whole journal.
    needs_rewrite: bool,
    has_revision_record: bool,
    saved_position: JournalPosition,
    superseded: Vec<ClusterId>,
    predecessor: Option<Predecessor>,
}

/// Whether these records of a journal are those of a cluster's member.
pub(crate) fn is_member(records: &[Vec<u8>]) -> bool {
    let first_byte = records.first().and_then(|record| record.first());
    first_byte == Some(&MEMBER_TAG)
}

pub(super) fn empty_catalog(shard_count: u16) -> Catalog {
    Catalog::new(BootEpoch::default(), shard_count, Defaults::default())
}

impl RaftStorage {
    /// One with nothing in it, which replaces all that is in `journal` when it is saved.
    pub(crate) fn blank(journal: Journal, identity: Identity) -> Self {
        Self {
            journal,
            state: CatalogState::new(identity.id, empty_catalog(identity.shard_count)),
            identity,
            hard_state: HardState::default(),
            base: LogPosition::default(),
            entries: VecDeque::new(),
            unsaved: Vec::new(),
            needs_rewrite: true,
            has_revision_record: false,
            saved_position: JournalPosition::default(),
            superseded: Vec::new(),
            predecessor: None,
        }
    }

    /// `records` are those that `journal` holds. The entries among them are not yet applied.
    pub(crate) fn load(journal: Journal, records: &[Vec<u8>]) -> anyhow::Result<Self> {
        let mut records = records.iter().map(|bytes| Record::decode(bytes));
        let Some(Record::Identity(identity)) = records.next().transpose()? else {
            anyhow::bail!("it names no node")
        };
        let mut storage = Self::blank(journal, identity);
        for record in records {
            storage.load_record(record?)?;
        }
        storage.needs_rewrite = false;
        storage.saved_position = storage.position();
        Ok(storage)
    }

    fn load_record(&mut self, record: Record) -> anyhow::Result<()> {
        match record {
            Record::Identity(identity) => self.identity = identity,
            Record::Snapshot(bytes) => self.install(&Snapshot::decode(&bytes)?)?,
            Record::Entry(bytes) => {
                let entry = Entry::decode(&bytes)?;
                anyhow::ensure!(self.follows_on(&entry), "it lacks an entry");
                self.hold(entry);
            }
            Record::HardState { term, vote, commit } => {
                self.hard_state = HardState { term, vote, commit };
            }
            Record::SecondRevision => self.has_revision_record = true,
            Record::Superseded(clusters) => self.superseded = clusters,
            Record::Predecessor(predecessor) => {
                // The cluster's snapshot leaves each queue in the log that it has here.
                self.state.catalog = predecessor.catalog(self.identity.shard_count)?;
                self.predecessor = Some(predecessor);
            }
        }
        Ok(())
    }

    /// Begins a cluster of `members`, from the catalog that this node has as a lone one.
    pub(crate) fn found(
        &mut self,
        cluster: ClusterId,
        catalog: &Catalog,
        members: Members,
    ) -> anyhow::Result<()> {
        let voters = members.ids().collect();
        let catalog = catalog.to_snapshot_as(self.identity.id, members);
        self.identity.cluster = Some(cluster);
        self.install(&state::founding_snapshot(&catalog, voters))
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

    /// How far the journal has synced. The other members hold the node to that.
    pub(crate) fn saved_position(&self) -> JournalPosition {
        self.saved_position
    }

    pub(super) fn term(&self) -> u64 {
        self.hard_state.term
    }

    /// What the links need to know in order to accept or refuse a node.
    pub(super) fn membership_view(&self) -> MembershipView {
        let members = self.state.catalog.members().cloned().unwrap_or_default();
        let last_proposals = self.state.last_proposals.iter();
        MembershipView {
            cluster: self.identity.cluster,
            members: members.members().map(|(_, name)| name.clone()).collect(),
            retired: members.retired().clone(),
            superseded: self.superseded(),
            incarnations: last_proposals
                .map(|(&node, proposal)| (node, proposal.incarnation))
                .collect(),
        }
    }

    pub(crate) fn edit_identity(&mut self, edit: impl FnOnce(&mut Identity)) {
        edit(&mut self.identity);
        self.push_record(&Record::Identity(self.identity.clone()));
    }

    /// Saves that this node must never take part again, and returns the error to stop with.
    pub(super) fn record_expulsion(&mut self, expulsion: Expulsion) -> anyhow::Error {
        self.edit_identity(|identity| identity.expulsion = Some(expulsion));
        match self.save() {
            Ok(()) => expulsion.into(),
            Err(error) => error.into(),
        }
    }

    /// To be called only when all that is known to be committed has been applied. The journal is
    /// rewritten, so that no entry is applied again with another count.
    pub(super) fn set_shard_count(&mut self, shard_count: u16) {
        self.needs_rewrite |= shard_count != self.identity.shard_count;
        self.identity.shard_count = shard_count;
        self.state.catalog.set_shard_count(shard_count);
    }

    pub(super) fn install(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        self.state.install(snapshot)?;
        self.predecessor = None;
        self.base = snapshot.position;
        self.entries.clear();
        self.hard_state.commit = self.base.index;
        self.hard_state.term = self.hard_state.term.max(self.base.term);
        self.needs_rewrite = true;
        Ok(())
    }

    /// Replaces any entries at and after the index of `entry`.
    pub(super) fn append(&mut self, entry: Entry) {
        assert!(self.follows_on(&entry), "Raft leaves no gap");
        if !self.has_revision_record {
            self.has_revision_record = true;
            self.push_record(&Record::SecondRevision);
        }
        self.push_record(&Record::Entry(entry.encode()));
        self.hold(entry);
    }

    pub(super) fn set_hard_state(&mut self, hard_state: HardState) {
        self.hard_state = hard_state;
        self.push_record(&self.hard_state_record());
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
        self.saved_position = self.position();
        Ok(())
    }

    /// Drops what is no longer needed. To be called when all is saved.
    pub(super) fn compact(&mut self) -> Result<(), storage::Error> {
        let needed_from = self.state.applied.index.saturating_sub(SPARE_ENTRIES);
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.index < needed_from) {
            self.base = entry.position();
        }
        if self.journal.wants_rewrite() {
            self.rewrite()?;
        }
        Ok(())
    }

    /// Replaces the journal with a snapshot and the entries after it.
    fn rewrite(&mut self) -> Result<(), storage::Error> {
        let applied_index = self.state.applied.index;
        let mut records = vec![
            Record::Identity(self.identity.clone()),
            Record::SecondRevision,
            Record::Superseded(self.superseded.clone()),
        ];
        if let Some(predecessor) = &self.predecessor {
            records.push(Record::Predecessor(predecessor.clone()));
        }
        if applied_index > 0 {
            records.push(Record::Snapshot(self.state.snapshot().encode()));
        }
        for entry in &self.entries {
            if entry.index > applied_index {
                records.push(Record::Entry(entry.encode()));
            }
        }
        records.push(self.hard_state_record());
        self.journal.rewrite(records.iter().map(Record::encode))?;
        self.needs_rewrite = false;
        self.has_revision_record = true;
        Ok(())
    }

    /// A node without a catalog has promised nothing, whatever term it has heard of.
    fn position(&self) -> JournalPosition {
        let HardState { term, commit, .. } = self.hard_state;
        JournalPosition {
            term: if commit > 0 { term } else { 0 },
            commit_index: commit,
        }
    }

    fn follows_on(&self, entry: &Entry) -> bool {
        self.base.index < entry.index && entry.index <= self.last_index() + 1
    }

    fn hold(&mut self, entry: Entry) {
        self.entries.truncate(self.offset_of(entry.index));
        self.entries.push_back(entry);
    }

    /// Where the entry at `index` is, or would be, in `entries`.
    fn offset_of(&self, index: u64) -> usize {
        (index - self.base.index - 1) as usize
    }

    fn push_record(&mut self, record: &Record) {
        self.unsaved.push(record.encode());
    }

    fn hard_state_record(&self) -> Record {
        let HardState { term, vote, commit } = self.hard_state;
        Record::HardState { term, vote, commit }
    }
}

impl Log for RaftStorage {
    /// A save syncs everything, so there are no points to tell apart.
    type SyncPoint = ();

    fn initial_state(&self) -> InitialState {
        InitialState {
            hard_state: self.hard_state,
            applied_index: self.state.applied.index,
            members: self.state.raft_members.clone(),
        }
    }

    fn base(&self) -> LogPosition {
        self.base
    }

    fn last_index(&self) -> u64 {
        self.base.index + self.entries.len() as u64
    }

    fn entry(&self, index: u64) -> &Entry {
        &self.entries[self.offset_of(index)]
    }

    fn snapshot(&self) -> Snapshot {
        self.state.snapshot()
    }
}

impl Record {
    pub(super) fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        let (_tag, record): (u8, Self) = postcard::from_bytes(bytes)?;
        Ok(record)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&(MEMBER_TAG, self)).expect("records have known lengths")
    }
}
