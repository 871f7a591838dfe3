//! A stopped member's journal, as `lepus recover` and `lepus repair` read and replace it. It makes
//! the most of a damaged journal, and does no I/O.

use anyhow::Context;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::Identity;
use super::state::{CatalogState, FIRST_POSITION};
use super::storage::{Record, empty_catalog};
use crate::base::{NodeId, QueueId};
use crate::catalog::Catalog;
use crate::cluster::links::{ClusterId, Expulsion};
use crate::raft::{Entry, Snapshot};

/// The member that a directory was, kept until the cluster has given its place to the directory's
/// new id. This is part of the data format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Predecessor {
    pub(super) id: NodeId,
    was_refused: bool,
    /// Its catalog, which tells the log that each queue's messages are in.
    snapshot: Vec<u8>,
}

/// What a stopped member's journal says.
pub(crate) struct StoredMember {
    /// The member whose data the directory has.
    pub(crate) id: NodeId,
    /// `None` if the journal has lost it, or the node never found a cluster.
    pub(crate) cluster: Option<ClusterId>,
    /// With every entry applied, since the others may have committed those that this node had not.
    /// An entry that retires this member is left out, with all after it.
    pub(crate) catalog: Catalog,
    /// Whether the journal had a catalog at all.
    pub(crate) has_catalog: bool,
    /// Its cluster has refused the directory, and so was still running without it.
    pub(crate) was_refused: bool,
    /// With only the entries that this node knew to be committed.
    committed: Catalog,
    /// The id under which it is already asking to rejoin.
    successor: Option<NodeId>,
    superseded: Vec<ClusterId>,
    log_count: u16,
}

/// The records of a journal, sorted by kind.
#[derive(Default)]
struct SortedRecords {
    identity: Option<Identity>,
    snapshot: Option<Snapshot>,
    entries: Vec<Entry>,
    commit_index: u64,
    predecessor: Option<Predecessor>,
    superseded: Vec<ClusterId>,
}

impl StoredMember {
    /// `known_as` has the ids of the node and its cluster from elsewhere, for a journal that has
    /// lost them.
    pub(crate) fn read(
        records: &[Vec<u8>],
        known_as: Option<(NodeId, ClusterId)>,
        log_count: u16,
        random: &mut Rng,
    ) -> anyhow::Result<Self> {
        let mut journal = SortedRecords::of(records)?;
        let identity = journal.identity.as_ref();
        let (mut id, cluster) = match (identity, known_as) {
            (Some(identity), _) => (Some(identity.id), identity.cluster),
            (None, Some((id, cluster))) => (Some(id), Some(cluster)),
            (None, None) => (None, None),
        };
        let expulsion = identity.and_then(|identity| identity.expulsion);
        let mut was_refused = matches!(expulsion, Some(Expulsion::Retired | Expulsion::RolledBack));
        let mut successor = None;
        // Until the cluster has sent a snapshot, a rejoining directory's data is its predecessor's.
        if journal.snapshot.is_none()
            && let Some(predecessor) = journal.predecessor
        {
            successor = id;
            id = Some(predecessor.id);
            was_refused |= predecessor.was_refused;
            journal.snapshot = Some(Snapshot::decode(&predecessor.snapshot)?);
        }
        let id = id
            .or(journal.snapshot.as_ref().and_then(author_of))
            .unwrap_or_else(|| new_node_id(random));

        let shard_count = identity.map_or(log_count, |it| it.shard_count);
        let mut state = CatalogState::new(id, empty_catalog(shard_count).for_unknown_cluster(id));
        if let Some(snapshot) = &journal.snapshot {
            state.install(snapshot)?;
        }
        let committed = replay(&mut state, &journal.entries, journal.commit_index)?;
        Ok(Self {
            id,
            cluster,
            catalog: state.catalog,
            has_catalog: journal.snapshot.is_some(),
            was_refused,
            committed,
            successor,
            superseded: journal.superseded,
            log_count,
        })
    }

    /// Tells whether a queue is known to have been deleted on purpose, so that messages which are
    /// still on disk under its id are not to be kept.
    pub(crate) fn deleted_queues(&self) -> impl Fn(QueueId) -> bool + use<> {
        let members = self.committed.members();
        let is_member = members.is_some_and(|members| members.name(self.id).is_some());
        let next_id = self.committed.next_queue_id();
        let queues = self.committed.all_queues();
        let existing: foldhash::HashSet<_> = queues.map(|def| def.queue.id).collect();
        move |queue| is_member && queue < next_id && !existing.contains(&queue)
    }

    /// Whether the directory is waiting to be given its former place.
    pub(crate) fn is_rejoining(&self) -> bool {
        self.successor.is_some()
    }

    /// Whether the old members will stop when they meet this node, once it goes on alone.
    pub(crate) fn would_supersede(&self) -> bool {
        self.cluster.is_some() && !self.was_refused
    }

    /// The journal of a new cluster in which this node is the only member.
    pub(crate) fn records_alone(&self, random: &mut Rng) -> anyhow::Result<Vec<Vec<u8>>> {
        let mut catalog = self.catalog.clone();
        catalog.continue_alone(self.id)?;
        let mut superseded = self.superseded.clone();
        if let Some(cluster) = self.cluster
            && self.would_supersede()
        {
            superseded.push(cluster);
        }
        let identity = self.identity(self.id, Some(ClusterId(random.u64(..))));
        let records = [
            Record::Identity(identity),
            Record::SecondRevision,
            Record::Superseded(superseded),
            Record::Snapshot(self.first_snapshot(catalog)),
        ];
        Ok(records.iter().map(Record::encode).collect())
    }

    /// The journal of a node that has promised nothing to anyone, and asks for this member's place.
    pub(crate) fn records_to_rejoin(&self, random: &mut Rng) -> Vec<Vec<u8>> {
        // The cluster may already have admitted the successor, and would refuse a second one.
        let id = self.successor.unwrap_or_else(|| new_node_id(random));
        let mut identity = self.identity(id, self.cluster);
        if self.cluster.is_none() {
            identity.expulsion = Some(Expulsion::Unidentified);
        }
        let predecessor = Predecessor {
            id: self.id,
            was_refused: self.was_refused,
            snapshot: self.first_snapshot(self.catalog.clone()),
        };
        let records = [
            Record::Identity(identity),
            Record::Superseded(self.superseded.clone()),
            Record::Predecessor(predecessor),
        ];
        records.iter().map(Record::encode).collect()
    }

    fn identity(&self, id: NodeId, cluster: Option<ClusterId>) -> Identity {
        Identity {
            id,
            cluster,
            shard_count: self.log_count,
            seed_node: None,
            expulsion: None,
        }
    }

    /// A snapshot that begins a Raft log, with this member as its only voter.
    fn first_snapshot(&self, catalog: Catalog) -> Vec<u8> {
        let mut state = CatalogState::new(self.id, catalog);
        state.raft_members.voters = vec![self.id];
        state.applied = FIRST_POSITION;
        state.snapshot().encode()
    }
}

impl Predecessor {
    pub(super) fn catalog(&self, shard_count: u16) -> anyhow::Result<Catalog> {
        let mut state = CatalogState::new(self.id, empty_catalog(shard_count));
        state.install(&Snapshot::decode(&self.snapshot)?)?;
        Ok(state.catalog)
    }
}

impl SortedRecords {
    fn of(records: &[Vec<u8>]) -> anyhow::Result<Self> {
        let mut journal = Self::default();
        for bytes in records {
            let record = Record::decode(bytes)
                .context("cannot read the catalog's journal. Was it written by a newer Lepus?")?;
            match record {
                Record::Identity(identity) => journal.identity = Some(identity),
                Record::Snapshot(bytes) => {
                    journal.snapshot = Some(Snapshot::decode(&bytes)?);
                    journal.entries.clear();
                }
                Record::Entry(bytes) => {
                    let entry = Entry::decode(&bytes)?;
                    let kept_count = journal.entries.partition_point(|it| it.index < entry.index);
                    journal.entries.truncate(kept_count);
                    journal.entries.push(entry);
                }
                Record::HardState { commit, .. } => journal.commit_index = commit,
                Record::Predecessor(predecessor) => journal.predecessor = Some(predecessor),
                Record::Superseded(clusters) => journal.superseded = clusters,
                Record::SecondRevision => {}
            }
        }
        Ok(journal)
    }
}

/// Applies the entries, and returns the catalog as of the last that is known to be committed.
fn replay(
    state: &mut CatalogState,
    entries: &[Entry],
    commit_index: u64,
) -> anyhow::Result<Catalog> {
    let mut committed = state.catalog.clone();
    for entry in entries {
        // Commands give out queue ids in order, so after a lost one the rest would give wrong ids.
        if state.applied.index == 0 || entry.index != state.applied.index + 1 {
            break;
        }
        let before = state.catalog.clone();
        if let Some(proposal) = entry.proposal() {
            state.apply(proposal)?;
        }
        let members = state.catalog.members();
        if members.is_some_and(|members| members.retired().contains(&state.me)) {
            state.catalog = before;
            break;
        }
        state.applied.index = entry.index;
        if entry.index <= commit_index {
            committed = state.catalog.clone();
        }
    }
    Ok(committed)
}

/// A member stores only snapshots that it made itself, and a snapshot begins with its author.
fn author_of(snapshot: &Snapshot) -> Option<NodeId> {
    postcard::from_bytes(&snapshot.data).ok()
}

pub(crate) fn new_node_id(random: &mut Rng) -> NodeId {
    // Raft takes 0 for nobody, and JSON's readers keep 53 bits of a number.
    NodeId(random.u64(1..1 << 53))
}
