//! The members of a cluster, which are part of its catalog, and how a command of one is applied on all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::placement::translate;
use super::shared_defaults::ConfiguredDefaults;
use super::{Catalog, Command, Effects, Outcome};
use crate::base::{Error, ErrorKind, Name, NodeId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub(super) members: BTreeMap<NodeId, Name>,
    /// Those that were forgotten or replaced. They must never come back.
    pub(super) retired: BTreeSet<NodeId>,
}

/// The node that proposed a command, and how it saw the others. It travels with the command, so that all nodes place a
/// queue alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) node: NodeId,
    /// Itself among them.
    pub(crate) up: Vec<NodeId>,
    pub(crate) drained: Vec<NodeId>,
}

/// What a catalog has only in a cluster.
#[derive(Clone, Debug)]
pub(super) struct ClusterState {
    pub(crate) me: NodeId,
    pub(crate) roster: Members,
    /// How many of the quorum queues each node was to lead at first.
    pub(crate) lead_counts: BTreeMap<NodeId, i64>,
    pub(crate) configured: ConfiguredDefaults,
    /// Of the command being applied.
    pub(crate) origin: Origin,
}

impl Members {
    pub(crate) fn new(members: impl IntoIterator<Item = (NodeId, Name)>) -> Self {
        Self {
            members: members.into_iter().collect(),
            ..Self::default()
        }
    }

    pub(crate) fn members(&self) -> impl ExactSizeIterator<Item = (NodeId, &Name)> {
        self.members.iter().map(|(id, name)| (*id, name))
    }

    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.members.keys().copied()
    }

    pub(crate) fn name(&self, node: NodeId) -> Option<&Name> {
        self.members.get(&node)
    }

    pub fn id(&self, name: &str) -> Option<NodeId> {
        self.members()
            .find(|(_, known)| ***known == *name)
            .map(|(id, _)| id)
    }

    pub(crate) fn find(&self, name: &str) -> Result<NodeId, Error> {
        self.id(name).ok_or_else(|| {
            let members = self
                .members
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
    pub(crate) fn new(me: NodeId, roster: Members) -> Arc<Self> {
        let origin = Origin {
            node: me,
            up: vec![me],
            drained: Vec::new(),
        };
        Arc::new(Self {
            me,
            roster,
            lead_counts: BTreeMap::new(),
            configured: BTreeMap::new(),
            origin,
        })
    }
}

impl Catalog {
    /// `None` on a lone node.
    pub fn roster(&self) -> Option<&Members> {
        self.cluster.as_ref().map(|site| &site.roster)
    }

    /// Like [`apply`](Self::apply), for a command that the cluster has agreed on.
    pub(crate) fn apply_from(
        &mut self,
        origin: &Origin,
        mut command: Command,
        effects: &mut Effects,
    ) -> Result<Outcome, Error> {
        let site = Arc::make_mut(
            self.cluster
                .as_mut()
                .expect("only a cluster agrees on commands"),
        );
        site.origin = origin.clone();
        let inner = match &mut command {
            Command::DeclareUnder { declare, .. } => &mut **declare,
            command => command,
        };
        if let Command::DeclareQueue {
            owner: Some(owner), ..
        }
        | Command::DeclareReplyQueue { owner, .. }
        | Command::ReleaseOwner(owner) = inner
        {
            *owner = translate(*owner, origin.node, site.me);
        }
        self.apply(&command, effects)
    }
}
