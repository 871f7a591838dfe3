//! What the catalog's Raft log amounts to: the catalog, and how far each member's proposals have been applied.

use std::collections::BTreeMap;

use anyhow::Context;
use raft::eraftpb::{ConfState, Snapshot};
use serde::{Deserialize, Serialize};

use crate::base::{Error, NodeId};
use crate::catalog::{Catalog, CatalogSnapshot, Change, Command, Effects, Origin, Outcome};
use crate::cluster::links::Incarnation;

pub(crate) struct StateMachine {
    pub(crate) me: NodeId,
    pub(crate) catalog: Catalog,
    pub(crate) marks: BTreeMap<NodeId, ProposalId>,
    pub(crate) voters: ConfState,
    pub(crate) applied_index: u64,
    pub(crate) applied_term: u64,
    /// What the shards have yet to hear.
    pub(crate) changes: Vec<Change>,
}

/// The data of one entry.
#[derive(Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) origin: Origin,
    pub(crate) mark: ProposalId,
    pub(crate) commands: Vec<Command>,
}

/// A proposal's place among those of its node. One that is not past the last applied is a repeat, or was given up on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProposalId {
    pub(crate) run: Incarnation,
    pub(crate) serial: u64,
}

pub(crate) type Outcomes = Vec<Result<Outcome, Error>>;

impl StateMachine {
    /// `catalog` is empty, and there for its shard count.
    pub(crate) fn new(me: NodeId, catalog: Catalog) -> Self {
        let (marks, voters, changes) = Default::default();
        Self {
            me,
            catalog,
            marks,
            voters,
            applied_index: 0,
            applied_term: 0,
            changes,
        }
    }

    /// Returns the mark and the outcomes, if the proposal was this node's own.
    pub(crate) fn apply(&mut self, data: &[u8]) -> anyhow::Result<Option<(ProposalId, Outcomes)>> {
        let Proposal {
            origin,
            mark,
            commands,
        } = postcard::from_bytes(data).context("cannot read a command")?;
        let place = |mark: &ProposalId| (mark.run.epoch, mark.serial);
        let is_member = self
            .catalog
            .roster()
            .is_some_and(|roster| roster.name(origin.node).is_some());
        if !is_member
            || self
                .marks
                .get(&origin.node)
                .is_some_and(|last| place(&mark) <= place(last))
        {
            return Ok(None);
        }
        self.marks.insert(origin.node, mark);
        let mut effects = Effects::default();
        let outcomes = commands
            .into_iter()
            .map(|command| self.catalog.apply_from(&origin, command, &mut effects))
            .collect();
        self.changes.append(&mut effects.changes);
        Ok((origin.node == self.me).then_some((mark, outcomes)))
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut snapshot = snapshot(
            &self.catalog.to_snapshot(),
            &self.marks,
            self.voters.clone(),
            self.applied_index,
            self.applied_term,
        );
        let data = postcard::to_extend(&self.catalog.configured_defaults(), snapshot.data.to_vec());
        snapshot.set_data(data.expect("a map has a known length").into());
        snapshot
    }

    pub(crate) fn install(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        let ((image, marks), rest) = postcard::take_from_bytes(&snapshot.data)
            .context("cannot read a snapshot of the catalog")?;
        self.catalog.install(image, self.me, &mut self.changes)?;
        // A founder's snapshot ends before this part, as do those of the first release.
        if !rest.is_empty() {
            let configured =
                postcard::from_bytes(rest).context("cannot read the members' defaults")?;
            self.catalog.restore_configured_defaults(configured);
        }
        let metadata = snapshot.get_metadata();
        (self.marks, self.voters) = (marks, metadata.get_conf_state().clone());
        (self.applied_index, self.applied_term) = (metadata.index, metadata.term);
        Ok(())
    }
}

pub(crate) fn snapshot(
    image: &CatalogSnapshot,
    marks: &BTreeMap<NodeId, ProposalId>,
    voters: ConfState,
    index: u64,
    term: u64,
) -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.set_data(
        postcard::to_stdvec(&(image, marks))
            .expect("an image has known lengths")
            .into(),
    );
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (index, term);
    metadata.set_conf_state(voters);
    snapshot
}
