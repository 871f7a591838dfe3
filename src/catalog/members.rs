//! The members of a cluster, which are part of its catalog, and how each of them applies a command
//! that one of them proposed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::owner::Owner;
use super::shared_defaults::ConfiguredDefaults;
use super::{Catalog, CatalogEffects, Command, Outcome};
use crate::base::{ConnectionId, Error, ErrorKind, Name, NodeId};

/// The nodes of a cluster. Snapshots store this, so never change a field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub(super) names: BTreeMap<NodeId, Name>,
    /// The nodes that were forgotten or replaced. They must never come back.
    pub(super) retired: BTreeSet<NodeId>,
}

/// The node that proposed a command, and how it saw the others. It travels with the command, so
/// that all nodes place a queue alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) node: NodeId,
    /// The nodes that the proposer saw as up, itself included.
    pub(crate) up: Vec<NodeId>,
    /// The nodes that are in maintenance, and so should lead no queue.
    pub(crate) drained: Vec<NodeId>,
}

/// What a catalog has only in a cluster.
#[derive(Clone, Debug)]
pub(super) struct ClusterState {
    pub(crate) me: NodeId,
    pub(crate) members: Members,
    /// For each node, the number of replicated queues of which it was chosen as the first leader.
    pub(crate) leader_counts: BTreeMap<NodeId, i64>,
    pub(crate) configured: ConfiguredDefaults,
    /// The origin of the command being applied.
    pub(crate) origin: Origin,
}

impl Members {
    pub(crate) fn new(members: impl IntoIterator<Item = (NodeId, Name)>) -> Self {
        Self {
            names: members.into_iter().collect(),
            ..Self::default()
        }
    }

    pub(crate) fn members(&self) -> impl ExactSizeIterator<Item = (NodeId, &Name)> {
        self.names.iter().map(|(id, name)| (*id, name))
    }

    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.names.keys().copied()
    }

    pub(crate) fn name(&self, node: NodeId) -> Option<&Name> {
        self.names.get(&node)
    }

    pub fn id(&self, name: &str) -> Option<NodeId> {
        self.members()
            .find(|(_, member_name)| member_name.as_ref() == name)
            .map(|(id, _)| id)
    }

    pub(crate) fn find(&self, name: &str) -> Result<NodeId, Error> {
        self.id(name).ok_or_else(|| {
            let members = self
                .names
                .values()
                .map(Name::as_ref)
                .collect::<Vec<_>>()
                .join(", ");
            Error::new(
                ErrorKind::NotFound,
                format!("no node '{name}' in this cluster, whose members are {members}"),
            )
        })
    }

    /// Whether the node is a member, or was one.
    pub(super) fn has_ever_included(&self, node: NodeId) -> bool {
        self.names.contains_key(&node) || self.retired.contains(&node)
    }

    pub(crate) fn retired(&self) -> &BTreeSet<NodeId> {
        &self.retired
    }
}

impl Origin {
    pub(super) fn can_lead(&self, node: NodeId) -> bool {
        self.up.contains(&node) && !self.drained.contains(&node)
    }
}

impl ClusterState {
    pub(crate) fn new(me: NodeId, members: Members) -> Arc<Self> {
        let origin = Origin {
            node: me,
            up: vec![me],
            drained: Vec::new(),
        };
        Arc::new(Self {
            me,
            members,
            leader_counts: BTreeMap::new(),
            configured: BTreeMap::new(),
            origin,
        })
    }

    pub(super) fn leader_count(&self, node: NodeId) -> i64 {
        self.leader_counts.get(&node).copied().unwrap_or(0)
    }
}

impl Catalog {
    /// `None` on a lone node.
    pub fn members(&self) -> Option<&Members> {
        self.cluster.as_ref().map(|cluster| &cluster.members)
    }

    /// Like [`apply`](Self::apply), for a command that the cluster has agreed on.
    pub(crate) fn apply_from(
        &mut self,
        origin: &Origin,
        mut command: Command,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        let cluster = Arc::make_mut(
            self.cluster
                .as_mut()
                .expect("only a cluster agrees on commands"),
        );
        cluster.origin = origin.clone();
        if let Some(id) = command.owner_mut() {
            let owner = Owner {
                node: origin.node,
                connection: *id,
            };
            *id = owner.id_at(cluster.me);
        }
        self.apply(&command, effects)
    }
}

impl Command {
    /// The connection that this command names as the owner of exclusive queues.
    fn owner_mut(&mut self) -> Option<&mut ConnectionId> {
        match self {
            Self::DeclareUnder { declare, .. } => declare.owner_mut(),
            Self::DeclareQueue { owner, .. } => owner.as_mut(),
            Self::DeclareReplyQueue { owner, .. } | Self::ReleaseOwner(owner) => Some(owner),
            _ => None,
        }
    }
}
