//! The cluster's nodes as this one sees them at one moment, and which of them hold a queue.

use crate::base::{Name, NodeId};
use crate::catalog::{Placement, QueueDef};
use crate::cluster::Member;
use crate::cluster::links::LinkListener;
use crate::shard::NodeState;

/// The id that a node outside any cluster gives itself.
const LONE_ID: NodeId = NodeId(1);

pub(crate) struct Nodes {
    /// In the order of their names. This node is always among them.
    members: Vec<Member>,
    own_index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Availability {
    Running,
    /// Too few of a quorum queue's voters are up, or they elect no leader.
    Minority,
    /// A classic queue's node is down.
    Down,
}

impl Nodes {
    pub(crate) fn of(node_state: &NodeState) -> Self {
        let (id, mut members) = match &node_state.cluster {
            Some(cluster) => (cluster.me(), cluster.members()),
            None => (LONE_ID, Vec::new()),
        };
        // This node's entry is made afresh, with its statistics as they are now.
        members.retain(|member| member.id != id);
        let name: Name = node_state.config.node_name.as_str().into();
        let own_index = members.partition_point(|member| member.name < name);
        let me = Member {
            id,
            name,
            is_up: true,
            stats: node_state.stats(),
        };
        members.insert(own_index, me);
        Self { members, own_index }
    }

    pub(crate) fn me(&self) -> &Member {
        &self.members[self.own_index]
    }

    pub(crate) fn all(&self) -> &[Member] {
        &self.members
    }

    pub(crate) fn get(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub(crate) fn is_lone(&self) -> bool {
        self.members.len() == 1
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_up)
    }

    pub(crate) fn running_others(&self) -> impl Iterator<Item = &Member> {
        self.running().filter(|member| member.id != self.me().id)
    }

    pub(crate) fn down(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_up)
    }

    /// The nodes where the catalog places the queue's messages: a classic queue's home, or a quorum
    /// queue's replicas.
    pub(crate) fn holders<'a>(&'a self, queue: &'a QueueDef) -> impl Iterator<Item = &'a Member> {
        let is_local = queue.placement == Placement::Local;
        self.members
            .iter()
            .filter(move |member| is_local || queue.placement.nodes().contains(&member.id))
    }

    pub(crate) fn online_holders<'a>(
        &'a self,
        queue: &'a QueueDef,
    ) -> impl Iterator<Item = &'a Member> {
        self.holders(queue).filter(|member| member.is_up)
    }

    /// The node that runs the queue: a classic queue's home, up or not, or a quorum queue's leader
    /// if it has one.
    pub(crate) fn server<'a>(&'a self, queue: &'a QueueDef) -> Option<&'a Member> {
        match queue.placement {
            Placement::Local | Placement::Home(_) => self.holders(queue).next(),
            Placement::Replicas { .. } if self.availability(queue) != Availability::Running => None,
            Placement::Replicas { .. } => self
                .running()
                .find(|member| member.id.0 == queue.metrics.leader.get()),
        }
    }

    pub(crate) fn runs_here(&self, queue: &QueueDef) -> bool {
        self.server(queue)
            .is_some_and(|server| server.id == self.me().id)
    }

    pub(crate) fn is_held_here(&self, queue: &QueueDef) -> bool {
        self.holders(queue).any(|holder| holder.id == self.me().id)
    }

    /// The voters of the queue's Raft group. They differ from the [`holders`](Self::holders) until
    /// the group has carried out a change that the catalog asks for.
    pub(crate) fn voters<'a>(&'a self, queue: &'a QueueDef) -> impl Iterator<Item = &'a Member> {
        let group = queue.metrics.members.load_full();
        let is_local = queue.placement == Placement::Local;
        let votes = move |node: NodeId| match &group {
            Some(group) => group.is_voter(node),
            None => queue.placement.nodes().contains(&node),
        };
        self.members
            .iter()
            .filter(move |member| is_local || votes(member.id))
    }

    pub(crate) fn is_voter(&self, node: NodeId, queue: &QueueDef) -> bool {
        self.voters(queue).any(|voter| voter.id == node)
    }

    pub(crate) fn availability(&self, queue: &QueueDef) -> Availability {
        let is_up = |node: NodeId| self.running().any(|member| member.id == node);
        let has_quorum = match &*queue.metrics.members.load() {
            Some(group) => group.has_quorum(is_up),
            None => self.online_holders(queue).count() >= majority_of(self.holders(queue).count()),
        };
        let is_leaderless =
            queue.metrics.is_leaderless.get() > 0 || queue.placement.generation().is_sealed;
        if has_quorum && !is_leaderless {
            return Availability::Running;
        }
        match queue.placement {
            Placement::Replicas { .. } => Availability::Minority,
            Placement::Local | Placement::Home(_) => Availability::Down,
        }
    }
}

impl Availability {
    /// RabbitMQ's word for this state of a queue.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Minority => "minority",
            Self::Down => "down",
        }
    }
}

pub(crate) fn majority_of(count: usize) -> usize {
    count / 2 + 1
}
