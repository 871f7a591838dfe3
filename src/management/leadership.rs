//! Moves the lead of quorum queues between nodes, and tells which queues could not do without this one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::RequestContext;
use super::nodes::{Nodes, majority_of};
use super::rpc::{Answer, Question};
use crate::base::NodeId;
use crate::catalog::{Placement, QueueDef};
use crate::cluster::Member;
use crate::message::{GroupMembers, is_majority};

/// A replica that is further behind than this stays a follower.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

struct LeadershipTransfer<'a> {
    queue: &'a QueueDef,
    from: NodeId,
    to: NodeId,
}

impl RequestContext {
    /// Passes on the lead of each queue that has a replica on a node which is up and not drained.
    pub(crate) async fn give_up_leads(&self) {
        let nodes = Nodes::of(&self.context.node_state);
        self.transfer_leadership(plan(&nodes, self.replicated_queues(), |queue| {
            nodes.runs_here(queue)
        }))
        .await;
    }

    /// Evens out how many queues each node leads, moving only those that are chosen.
    pub(crate) async fn rebalance(&self, is_chosen: impl Fn(&QueueDef) -> bool) {
        let handovers = plan(&self.nodes, self.replicated_queues(), is_chosen);
        self.transfer_leadership(handovers).await;
    }

    /// The queues with a replica here that have no replica to spare. One that is still catching up does not count.
    pub(crate) async fn queues_at_minimum_quorum(&self) -> Vec<&Arc<QueueDef>> {
        let mut in_sync = HashMap::default();
        for (_, answer) in self.ask_all(Question::ReplicasInSync).await {
            if let Answer::ReplicasInSync(counts) = answer {
                in_sync.extend(counts);
            }
        }
        let has_none_to_spare = |queue: &&Arc<QueueDef>| {
            let sound = self
                .nodes
                .online_holders(queue)
                .count()
                .min(*in_sync.get(&queue.queue.id).unwrap_or(&0) as usize);
            match self.nodes.is_held_here(queue) {
                true => sound <= majority_of(queue.placement.nodes().len()),
                false => self.nodes.is_voter(self.nodes.me().id, queue),
            }
        };
        self.replicated_queues()
            .into_iter()
            .filter(has_none_to_spare)
            .collect()
    }

    /// Waits a while for each queue to have a voter, other than `node`, that is to stay. Returns those that still have none.
    pub(crate) async fn await_successors<'a>(
        &self,
        node: NodeId,
        queues: Vec<&'a QueueDef>,
    ) -> Vec<&'a QueueDef> {
        let is_ready =
            |queue: &QueueDef, members: &GroupMembers| {
                queue.placement.nodes().iter().any(|member| {
                    *member != node && !members.is_joint() && members.is_voter(*member)
                })
            };
        await_members(queues, is_ready).await
    }

    /// Waits a while for queues to do without a node that is no longer to hold them. Returns those that still cannot.
    pub(crate) async fn await_departure<'a>(
        &self,
        node: NodeId,
        queues: Vec<&'a QueueDef>,
    ) -> Vec<&'a QueueDef> {
        // A replica that no longer votes is still needed until the others are sure to remember that.
        await_members(queues, |_, members| !members.contains(node)).await
    }

    /// A queue that has replicas elsewhere, and without `node` could neither have a majority nor recover by itself.
    pub(crate) fn queue_that_depends_on(&self, node: NodeId) -> Option<&Arc<QueueDef>> {
        let is_gone = |voter: NodeId| {
            voter == node || self.nodes.all().iter().all(|member| member.id != voter)
        };
        let depends = |queue: &&Arc<QueueDef>| {
            let known = queue.metrics.members.load();
            if queue.placement.nodes() == [node] {
                return self.nodes.voters(queue).any(|voter| voter.id != node);
            }
            // Unless a majority is gone, each committed entry is on a replica that remains.
            match known.as_deref() {
                Some(members) => {
                    members.is_voter(node)
                        && (is_majority(&members.voters, is_gone)
                            || is_majority(&members.outgoing, is_gone))
                }
                None => true,
            }
        };
        self.replicated_queues().into_iter().find(depends)
    }

    pub(crate) fn replicated_queues(&self) -> Vec<&Arc<QueueDef>> {
        self.catalog
            .all_queues()
            .filter(|queue| matches!(queue.placement, Placement::Replicas { .. }))
            .collect()
    }

    /// Returns once this node knows the new leaders, or has waited long enough.
    async fn transfer_leadership(&self, mut handovers: Vec<LeadershipTransfer<'_>>) {
        let (started, mut ask_at) = (Instant::now(), Instant::now());
        while !handovers.is_empty() && started.elapsed() < HANDOVER_TIMEOUT {
            if Instant::now() >= ask_at {
                for &LeadershipTransfer { queue, from, to } in handovers
                    .iter()
                    .take_while(|_| started.elapsed() < HANDOVER_TIMEOUT)
                {
                    self.ask(
                        from,
                        Question::PassLead {
                            vhost: queue.vhost.clone(),
                            queue: queue.name.clone(),
                            id: queue.queue.id,
                            transferee: to,
                        },
                    )
                    .await;
                }
                ask_at = Instant::now() + ASK_AGAIN_AFTER;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            handovers.retain(|handover| {
                [0, handover.from.0].contains(&handover.queue.metrics.leader.get())
            });
        }
    }
}

async fn await_members(
    mut queues: Vec<&QueueDef>,
    is_ready: impl Fn(&QueueDef, &GroupMembers) -> bool,
) -> Vec<&QueueDef> {
    let started = Instant::now();
    loop {
        queues.retain(|queue| {
            queue
                .metrics
                .members
                .load()
                .as_ref()
                .is_none_or(|members| !is_ready(queue, members))
        });
        if queues.is_empty() || started.elapsed() >= CHANGE_TIMEOUT {
            return queues;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Gives each chosen queue to its replica that leads the fewest, if that narrows a gap or its leader is drained.
fn plan<'a>(
    nodes: &Nodes,
    queues: Vec<&'a Arc<QueueDef>>,
    is_chosen: impl Fn(&QueueDef) -> bool,
) -> Vec<LeadershipTransfer<'a>> {
    let led: Vec<_> = queues
        .into_iter()
        .filter_map(|queue| Some((queue, nodes.server(queue)?)))
        .collect();
    let mut counts: HashMap<NodeId, usize> = nodes.all().iter().map(|node| (node.id, 0)).collect();
    led.iter()
        .for_each(|(_, leader)| *counts.entry(leader.id).or_default() += 1);
    let mut handovers = Vec::new();
    for (queue, leader) in led.into_iter().filter(|(queue, _)| is_chosen(queue)) {
        let can_lead = |node: &&Member| !node.stats.is_drained;
        let Some(transferee) = nodes
            .online_holders(queue)
            .filter(can_lead)
            .min_by_key(|node| counts[&node.id])
        else {
            continue;
        };
        if leader.stats.is_drained || counts[&transferee.id] + 1 < counts[&leader.id] {
            *counts.entry(leader.id).or_default() -= 1;
            *counts.entry(transferee.id).or_default() += 1;
            handovers.push(LeadershipTransfer {
                queue,
                from: leader.id,
                to: transferee.id,
            });
        }
    }
    handovers
}
