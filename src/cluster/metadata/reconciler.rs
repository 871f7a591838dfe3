//! What the catalog's leader does unasked: it brings Raft's membership to the roster, and clears up after dead nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use raft::eraftpb::{
    ConfChangeSingle, ConfChangeTransition, ConfChangeType, ConfChangeV2, ConfState,
};
use raft::{Raft, Storage};

use crate::base::{NodeId, SteadyTime};
use crate::catalog::Members;

/// How long a node may be down before its exclusive and transient queues go.
const GRACE: Duration = Duration::from_secs(5);
/// A newcomer gets its vote when it lacks no more entries than this, so that no commit has to wait for it.
const CAUGHT_UP_ENTRIES: u64 = 16;

#[derive(Default)]
pub(crate) struct MembershipReconciler {
    outages: BTreeMap<NodeId, Outage>,
}

struct Outage {
    since: SteadyTime,
    /// The term in which this node asked for the eviction.
    evicted_in: Option<u64>,
}

impl MembershipReconciler {
    pub(crate) fn watch(&mut self, down: Vec<NodeId>, now: SteadyTime) {
        self.outages.retain(|node, _| down.contains(node));
        down.into_iter().for_each(|node| {
            _ = self.outages.entry(node).or_insert(Outage {
                since: now,
                evicted_in: None,
            })
        });
    }

    /// A node to evict. Each is named once in a term.
    pub(crate) fn next_eviction(&mut self, term: u64, now: SteadyTime) -> Option<NodeId> {
        let is_due =
            |outage: &Outage| now >= outage.since + GRACE && outage.evicted_in != Some(term);
        let (node, outage) = self.outages.iter_mut().find(|(_, outage)| is_due(outage))?;
        outage.evicted_in = Some(term);
        Some(*node)
    }
}

/// The next step from `applied`, the configuration that the leader has applied, towards the roster.
///
/// A newcomer is a learner until it has caught up. Voters change only by joint consensus, even one
/// at a time, because leases rely on the overlap that this gives.
pub(crate) fn next_change(
    raft: &Raft<impl Storage>,
    applied: &ConfState,
    roster: &Members,
    is_up: impl Fn(NodeId) -> bool,
) -> Option<ConfChangeV2> {
    if raft.has_pending_conf() {
        return None;
    }
    if !applied.voters_outgoing.is_empty() {
        // An empty change leaves the joint configuration.
        return Some(ConfChangeV2::default());
    }
    let has_left = |id: &&u64| roster.name(NodeId(**id)).is_none();
    if let Some(&id) = applied.learners.iter().filter(has_left).min() {
        let removal = step(ConfChangeType::RemoveNode, id);
        return Some(change(ConfChangeTransition::Auto, vec![removal]));
    }
    if let Some(node) = roster.ids().find(|node| raft.prs().get(node.0).is_none()) {
        let addition = step(ConfChangeType::AddLearnerNode, node.0);
        return Some(change(ConfChangeTransition::Auto, vec![addition]));
    }

    let is_caught_up = |id: u64| {
        raft.prs().get(id).is_some_and(|peer| {
            peer.matched > 0 && peer.matched + CAUGHT_UP_ENTRIES >= raft.raft_log.committed
        })
    };
    let mut steps = Vec::new();
    let mut awaits_learner = false;
    for node in roster.ids() {
        if applied.learners.contains(&node.0) && is_up(node) {
            if is_caught_up(node.0) {
                steps.push(step(ConfChangeType::AddNode, node.0));
            } else {
                awaits_learner = true;
            }
        }
    }
    // A voter that is being replaced leaves in the same change that promotes its successor.
    if steps.is_empty() && awaits_learner {
        return None;
    }
    for &id in applied.voters.iter().filter(has_left) {
        steps.push(step(ConfChangeType::RemoveNode, id));
    }
    (!steps.is_empty()).then(|| change(ConfChangeTransition::Explicit, steps))
}

fn step(change_type: ConfChangeType, node_id: u64) -> ConfChangeSingle {
    ConfChangeSingle {
        change_type,
        node_id,
        ..ConfChangeSingle::default()
    }
}

fn change(transition: ConfChangeTransition, steps: Vec<ConfChangeSingle>) -> ConfChangeV2 {
    ConfChangeV2 {
        transition,
        changes: steps.into(),
        ..ConfChangeV2::default()
    }
}
