//! What the entries of the catalog's Raft log add up to: the catalog, and how far each member's
//! proposals have been applied. Applying an entry must have the same result on every node.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::base::NodeId;
use crate::catalog::{
    Answer, Catalog, CatalogChange, CatalogEffects, CatalogSnapshot, Command, Members, Origin,
};
use crate::cluster::links::Incarnation;
use crate::message::{GroupMembers, LogPosition};
use crate::raft::Snapshot;

/// Where a new cluster's log begins. Its founder makes a snapshot here.
pub(super) const FIRST_POSITION: LogPosition = LogPosition { term: 1, index: 1 };

pub(super) struct CatalogState {
    pub(super) me: NodeId,
    pub(super) catalog: Catalog,
    /// The last proposal of each node that was applied.
    pub(super) last_proposals: BTreeMap<NodeId, ProposalId>,
    /// Raft's voters and learners. The leader has them follow the catalog's members.
    pub(super) raft_members: GroupMembers,
    /// The last applied entry. Its index is 0 on a node that has no catalog yet.
    pub(super) applied: LogPosition,
    /// What the shards have yet to hear.
    pub(super) unpublished_changes: Vec<CatalogChange>,
}

/// Follows a proposal in its entry, and says by which rules its commands are judged. An entry
/// without it is judged by those of format 1.
const RULES: u8 = 2;

/// The data of one entry. This is part of the data format.
#[derive(Serialize, Deserialize)]
pub(super) struct Proposal {
    pub(super) origin: Origin,
    pub(super) id: ProposalId,
    pub(super) commands: Vec<Command>,
}

/// A proposal's place among those of its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ProposalId {
    pub(super) incarnation: Incarnation,
    pub(super) serial: u64,
}

/// What came of one of this node's own proposals.
pub(super) struct AppliedProposal {
    pub(super) id: ProposalId,
    /// One for each command.
    pub(super) answers: Vec<Answer>,
}

impl Proposal {
    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&(self, RULES)).expect("commands have known lengths")
    }
}

impl ProposalId {
    fn is_after(&self, other: &Self) -> bool {
        (self.incarnation.epoch, self.serial) > (other.incarnation.epoch, other.serial)
    }
}

impl CatalogState {
    /// The state before any entry or snapshot.
    pub(super) fn new(me: NodeId, catalog: Catalog) -> Self {
        Self {
            me,
            catalog,
            last_proposals: BTreeMap::new(),
            raft_members: GroupMembers::default(),
            applied: LogPosition::default(),
            unpublished_changes: Vec::new(),
        }
    }

    /// The catalog's members. There are none before the first snapshot.
    pub(super) fn member_ids(&self) -> impl Iterator<Item = NodeId> {
        self.catalog.members().into_iter().flat_map(Members::ids)
    }

    pub(super) fn is_member(&self, node: NodeId) -> bool {
        let members = self.catalog.members();
        members.is_some_and(|members| members.name(node).is_some())
    }

    /// Applies an entry's data, and returns the outcomes if this node proposed it. The caller moves
    /// `applied` on.
    pub(super) fn apply(&mut self, data: &[u8]) -> anyhow::Result<Option<AppliedProposal>> {
        let (proposal, rules) = postcard::take_from_bytes(data).context("cannot read a command")?;
        let Proposal {
            origin,
            id,
            mut commands,
        } = proposal;
        // Whoever proposed such an entry has stopped since, so nobody waits for its outcomes.
        if rules.is_empty() {
            commands.retain(|command| !command.breaks_format_1_rules());
            commands
                .iter_mut()
                .for_each(Command::drop_unchecked_arguments);
        }
        // A proposal that is not after the last is a repeat, or one that its node has given up on.
        let last = self.last_proposals.get(&origin.node);
        let is_new = last.is_none_or(|last| id.is_after(last));
        if !is_new || !self.is_member(origin.node) {
            return Ok(None);
        }
        self.last_proposals.insert(origin.node, id);
        let mut effects = CatalogEffects::default();
        let mut answers = Vec::with_capacity(commands.len());
        for command in commands {
            let result = self.catalog.apply_from(&origin, command, &mut effects);
            answers.push(effects.answer(result));
        }
        self.unpublished_changes.append(&mut effects.changes);
        let is_own = origin.node == self.me;
        Ok(is_own.then_some(AppliedProposal { id, answers }))
    }

    /// The data is the catalog, the last proposals, and the members' configured defaults.
    pub(super) fn snapshot(&self) -> Snapshot {
        let data = encode_snapshot(&self.catalog.to_snapshot(), &self.last_proposals);
        let data = postcard::to_extend(&self.catalog.configured_defaults(), data);
        Snapshot {
            position: self.applied,
            members: self.raft_members.clone(),
            data: data.expect("a map has a known length").into(),
        }
    }

    pub(super) fn install(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        let ((catalog, last_proposals), rest) = postcard::take_from_bytes(&snapshot.data)
            .context("cannot read a snapshot of the catalog")?;
        self.catalog
            .install(catalog, self.me, &mut self.unpublished_changes)?;
        // A founder's snapshot ends before this part, as do those of the first release.
        if !rest.is_empty() {
            let configured =
                postcard::from_bytes(rest).context("cannot read the members' defaults")?;
            self.catalog.restore_configured_defaults(configured);
        }
        self.last_proposals = last_proposals;
        self.raft_members = snapshot.members.clone();
        self.applied = snapshot.position;
        Ok(())
    }
}

/// The snapshot that a new cluster's log begins with. `voters` are sorted.
pub(super) fn founding_snapshot(catalog: &CatalogSnapshot, voters: Vec<NodeId>) -> Snapshot {
    debug_assert!(voters.is_sorted());
    Snapshot {
        position: FIRST_POSITION,
        members: GroupMembers {
            voters,
            ..GroupMembers::default()
        },
        data: encode_snapshot(catalog, &BTreeMap::new()).into(),
    }
}

fn encode_snapshot(
    catalog: &CatalogSnapshot,
    last_proposals: &BTreeMap<NodeId, ProposalId>,
) -> Vec<u8> {
    postcard::to_stdvec(&(catalog, last_proposals)).expect("a snapshot has known lengths")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::BootEpoch;
    use crate::catalog::Defaults;
    use crate::message::{Table, Value};

    fn declare(name: &str, arguments: Table) -> Command {
        Command::DeclareQueue {
            vhost: "/".into(),
            name: name.into(),
            durable: true,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments,
        }
    }

    #[test]
    fn command_that_the_first_release_refused_is_refused_again_at_a_replay() {
        let me = NodeId(1);
        let lone = Catalog::new(BootEpoch(1), 1, Defaults::default());
        let founded = lone.to_snapshot_as(me, Members::new([(me, "a".into())]));
        let odd = Table::from([("x-max-in-memory-length", Value::I32(1))]);
        let proposal = Proposal {
            origin: Origin {
                node: me,
                up: [me].into(),
                drained: Default::default(),
            },
            id: ProposalId {
                incarnation: Incarnation {
                    epoch: BootEpoch(1),
                    nonce: 0,
                },
                serial: 1,
            },
            commands: vec![
                Command::ensure_vhost("/".into()),
                declare("odd", odd),
                declare("plain", Table::default()),
            ],
        };
        let queue_count_after = |entry: Vec<u8>| {
            let mut state = CatalogState::new(me, lone.clone());
            state
                .install(&founding_snapshot(&founded, vec![me]))
                .unwrap();
            state.apply(&entry).unwrap();
            state.catalog.vhost("/").unwrap().queues().len()
        };
        assert_eq!(
            queue_count_after(postcard::to_stdvec(&proposal).unwrap()),
            1
        );
        assert_eq!(queue_count_after(proposal.encode()), 2);
    }
}
