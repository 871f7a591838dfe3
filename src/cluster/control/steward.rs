//! What the catalog's leader does unasked: it brings Raft's membership to the roster, and clears up after dead nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use raft::eraftpb::{ConfChange, ConfChangeType};
use raft::{Raft, Storage};

use crate::catalog::Roster;
use crate::message::NodeId;

/// How long a node may be down before its exclusive and transient queues go.
const GRACE: Duration = Duration::from_secs(5);
/// A newcomer gets its vote when it lacks no more entries than this, so that no commit has to wait for it.
const CAUGHT_UP_ENTRIES: u64 = 16;

#[derive(Default)]
pub struct Steward {
    outages: BTreeMap<NodeId, Outage>,
}

struct Outage {
    since: Duration,
    /// The term in which this node asked for the eviction.
    evicted_in: Option<u64>,
}

impl Steward {
    pub fn watch(&mut self, down: Vec<NodeId>, now: Duration) {
        self.outages.retain(|node, _| down.contains(node));
        down.into_iter().for_each(|node| {
            _ = self.outages.entry(node).or_insert(Outage {
                since: now,
                evicted_in: None,
            })
        });
    }

    /// A node to evict. Each is named once in a term.
    pub fn next_eviction(&mut self, term: u64, now: Duration) -> Option<NodeId> {
        let is_due =
            |outage: &Outage| now >= outage.since + GRACE && outage.evicted_in != Some(term);
        let (node, outage) = self.outages.iter_mut().find(|(_, outage)| is_due(outage))?;
        outage.evicted_in = Some(term);
        Some(*node)
    }
}

/// The one change that comes next. The dead go first, so that a majority never needs more nodes than it did.
pub fn next_change(raft: &Raft<impl Storage>, roster: &Roster) -> Option<ConfChange> {
    let (progress, conf) = (raft.prs(), raft.prs().conf());
    let stranger = progress
        .iter()
        .map(|(&id, _)| id)
        .filter(|&id| roster.name(NodeId(id)).is_none())
        .min();
    let (change_type, node_id) = stranger
        .map(|id| (ConfChangeType::RemoveNode, id))
        .or_else(|| {
            roster.ids().find_map(|NodeId(id)| match progress.get(id) {
                None => Some((ConfChangeType::AddLearnerNode, id)),
                Some(peer) => {
                    let is_caught_up = peer.matched > 0
                        && peer.matched + CAUGHT_UP_ENTRIES >= raft.raft_log.committed;
                    (is_caught_up && conf.learners().contains(&id))
                        .then_some((ConfChangeType::AddNode, id))
                }
            })
        })?;
    (!raft.has_pending_conf()).then(|| ConfChange {
        change_type,
        node_id,
        ..ConfChange::default()
    })
}
