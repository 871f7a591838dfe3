//! What the catalog's leader does unasked: it brings Raft's members in line with the catalog's, and
//! clears up after dead nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::CatalogRaft;
use crate::base::{NodeId, SteadyTime};
use crate::raft::MembershipChange;

/// How long a node may be down before its exclusive and transient queues go.
const EVICTION_GRACE: Duration = Duration::from_secs(5);
/// A learner gets its vote when it lacks no more entries than this, so that no commit has to wait
/// for it.
const CAUGHT_UP_ENTRIES: u64 = 16;

/// Tracks the members that are down. Every node does so, so that a new leader need not start the
/// grace period again.
#[derive(Default)]
pub(super) struct Evictions {
    outages: BTreeMap<NodeId, Outage>,
}

struct Outage {
    since: SteadyTime,
    /// The term in which this node asked for the eviction.
    evicted_in: Option<u64>,
}

impl Evictions {
    /// `down` is all the members that are down now.
    pub(super) fn set_down(&mut self, down: &[NodeId], now: SteadyTime) {
        self.outages.retain(|node, _| down.contains(node));
        for &node in down {
            self.outages.entry(node).or_insert(Outage {
                since: now,
                evicted_in: None,
            });
        }
    }

    /// A node to evict. Each is named once in a term.
    pub(super) fn take_due(&mut self, term: u64, now: SteadyTime) -> Option<NodeId> {
        for (&node, outage) in &mut self.outages {
            if now >= outage.since + EVICTION_GRACE && outage.evicted_in != Some(term) {
                outage.evicted_in = Some(term);
                return Some(node);
            }
        }
        None
    }
}

/// At the leader, the next step from Raft's members towards the catalog's.
///
/// A newcomer is a learner until it has caught up. Leases rely on the overlap between quorums that
/// joint consensus gives, so even a single voter changes that way.
pub(super) fn next_change(
    raft: &CatalogRaft,
    is_up: impl Fn(NodeId) -> bool,
) -> Option<MembershipChange> {
    if raft.is_changing_members() {
        return None;
    }
    let state = &raft.log().state;
    let members = &state.raft_members;
    let wanted: Vec<NodeId> = state.catalog.members()?.ids().collect();
    if let Some(change) = MembershipChange::next_immediate(members, &wanted) {
        return Some(change);
    }

    let has_caught_up = |&node: &NodeId| {
        raft.progress(node).is_some_and(|progress| {
            progress.matched > 0 && progress.matched + CAUGHT_UP_ENTRIES >= raft.commit_index()
        })
    };
    let running_learners = members.learners.iter().copied().filter(|&node| is_up(node));
    let (promote, catching_up): (Vec<_>, Vec<_>) = running_learners.partition(has_caught_up);
    let mut remove = members.voters.clone();
    remove.retain(|voter| !wanted.contains(voter));

    // A voter that is being replaced leaves in the same change that promotes its successor.
    let can_remove_now = !remove.is_empty() && catching_up.is_empty();
    if promote.is_empty() && !can_remove_now {
        return None;
    }
    Some(MembershipChange::EnterJoint {
        promote,
        demote: Vec::new(),
        remove,
    })
}
