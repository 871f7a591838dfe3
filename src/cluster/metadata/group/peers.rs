//! The other nodes of this cluster that there is a link to.

use std::collections::BTreeMap;

use crate::base::NodeId;
use crate::catalog::Origin;
use crate::cluster::links::{ClusterId, Incarnation, NodeStatus};
use crate::message::GroupMembers;

pub(super) struct Peers {
    me: NodeId,
    /// It includes nodes that have yet to be admitted.
    linked: BTreeMap<NodeId, NodeStatus>,
}

impl Peers {
    pub(super) fn new(me: NodeId) -> Self {
        Self {
            me,
            linked: BTreeMap::new(),
        }
    }

    pub(super) fn set_linked(&mut self, linked: &[NodeStatus], cluster: Option<ClusterId>) {
        let of_cluster = linked.iter().filter(|peer| peer.cluster == cluster);
        self.linked = of_cluster.map(|peer| (peer.id, peer.clone())).collect();
    }

    pub(super) fn linked(&self) -> impl Iterator<Item = NodeId> {
        self.linked.keys().copied()
    }

    pub(super) fn incarnations(&self) -> impl Iterator<Item = (NodeId, Incarnation)> {
        self.linked.values().map(|peer| (peer.id, peer.incarnation))
    }

    pub(super) fn status(&self, node: NodeId) -> Option<&NodeStatus> {
        self.linked.get(&node)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.linked.is_empty()
    }

    pub(super) fn is_linked(&self, node: NodeId) -> bool {
        self.linked.contains_key(&node)
    }

    /// Whether `node` is linked, or is this node.
    pub(super) fn is_up(&self, node: NodeId) -> bool {
        node == self.me || self.is_linked(node)
    }

    pub(super) fn sees_quorum(&self, members: &GroupMembers) -> bool {
        members.has_quorum(|node| self.is_up(node))
    }

    /// This node's view of the cluster. It travels with a proposal, so that every node places the
    /// proposal's queues alike.
    pub(super) fn origin(&self) -> Origin {
        let drained = self.linked.values().filter(|peer| peer.is_drained());
        Origin {
            node: self.me,
            up: self.linked().chain([self.me]).collect(),
            drained: drained.map(|peer| peer.id).collect(),
        }
    }
}
