//! The nodes as this one sees them at one moment, and where among them a queue is. A lone node is a cluster of one, so
//! that what is built on this has no second case.

use crate::base::NodeId;
use crate::catalog::{Placement, QueueDef};
use crate::cluster::Member;
use crate::cluster::links::LinkListener;
use crate::shard::NodeState;

const LONE_ID: NodeId = NodeId(1);

pub(crate) struct Nodes {
    /// In the order of their names.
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
        let id = node_state
            .cluster
            .as_ref()
            .map_or(LONE_ID, |cluster| cluster.me());
        let name = node_state.config.node_name.as_str().into();
        let mut members = node_state
            .cluster
            .as_ref()
            .map(|cluster| cluster.members())
            .unwrap_or_default();
        members.retain(|member| member.id != id);
        let own_index = members.partition_point(|member| member.name < name);
        members.insert(
            own_index,
            Member {
                id,
                name,
                is_up: true,
                stats: node_state.stats(),
            },
        );
        Self { members, own_index }
    }

    pub(crate) fn me(&self) -> &Member {
        &self.members[self.own_index]
    }

    pub(crate) fn all(&self) -> &[Member] {
        &self.members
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

    /// Those that keep the queue's messages: its home, or its replicas.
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

    /// The node that runs the queue: its home, up or not, or its leader if it has one.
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

    /// Those whose word counts, which for a while after a change are not the [`holders`](Self::holders).
    pub(crate) fn voters<'a>(&'a self, queue: &'a QueueDef) -> impl Iterator<Item = &'a Member> {
        let known = queue.metrics.members.load_full();
        let is_local = queue.placement == Placement::Local;
        let votes = move |node: &NodeId| match &known {
            Some(members) => members.is_voter(*node),
            None => queue.placement.nodes().contains(node),
        };
        self.members
            .iter()
            .filter(move |member| is_local || votes(&member.id))
    }

    pub(crate) fn is_voter(&self, node: NodeId, queue: &QueueDef) -> bool {
        self.voters(queue).any(|voter| voter.id == node)
    }

    pub(crate) fn availability(&self, queue: &QueueDef) -> Availability {
        let has_quorum = match &*queue.metrics.members.load() {
            Some(members) => {
                members.has_quorum(|node| self.running().any(|member| member.id == node))
            }
            None => self.online_holders(queue).count() >= majority_of(self.holders(queue).count()),
        };
        let is_leaderless =
            queue.metrics.is_leaderless.get() > 0 || queue.placement.generation().is_sealed;
        match queue.placement {
            _ if has_quorum && !is_leaderless => Availability::Running,
            Placement::Replicas { .. } => Availability::Minority,
            Placement::Local | Placement::Home(_) => Availability::Down,
        }
    }
}

impl Availability {
    /// RabbitMQ's word for it.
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
