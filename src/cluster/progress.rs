//! Tracks how far each member's disk is known to be synced. A member that starts from an old copy
//! of its data directory has forgotten votes and entries that it acknowledged, and must be
//! recognised before it takes part in Raft again.
//!
//! Every status carries all that its sender knows, of itself and of the others. Only synced
//! positions are passed on, so a node that has merely crashed is never behind what is known of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::links::{ClusterId, Incarnation};
use crate::base::{LogId, NodeId};
use crate::storage::{DataDir, LogEnd, LogMetrics, PeersFile};

/// The end of a node's journal and of each of its logs. No part of it ever falls, for as long as
/// the node keeps its id in one cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskPosition {
    pub(crate) journal: JournalPosition,
    pub(crate) logs: Vec<LogEnd>,
}

/// How far a node's journal has got in the catalog's Raft group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JournalPosition {
    pub(crate) term: u64,
    pub(crate) commit_index: u64,
}

/// What is known of one run of a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) run: Incarnation,
    /// What the node found on its disk when it started. It may not be synced, so it is only
    /// compared with what earlier runs synced, and later runs are never held to it.
    pub(crate) at_start: DiskPosition,
    pub(crate) synced: DiskPosition,
}

/// The progress of each node. This is stored, so neither it nor the types in it may change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KnownProgress(BTreeMap<NodeId, Progress>);

/// What a member keeps in its [`PeersFile`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedProgress {
    pub(crate) node: NodeId,
    pub(crate) cluster: ClusterId,
    pub(crate) of_others: KnownProgress,
}

/// What this node knows of all members' progress, shared by its threads.
#[derive(Default)]
pub(crate) struct ProgressTracker(Mutex<Tracked>);

#[derive(Default)]
struct Tracked {
    own: Option<OwnProgress>,
    logs: Vec<Arc<LogMetrics>>,
    cluster: Option<ClusterId>,
    of_others: KnownProgress,
}

#[derive(Clone)]
struct OwnProgress {
    node: NodeId,
    progress: Progress,
}

impl DiskPosition {
    /// Whether a disk at this position has all that one at `other` had.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let mut highest = self.clone();
        highest.raise_to(other);
        highest == *self
    }

    fn raise_to(&mut self, other: &Self) {
        let journal = &mut self.journal;
        journal.term = journal.term.max(other.journal.term);
        journal.commit_index = journal.commit_index.max(other.journal.commit_index);
        let log_count = self.logs.len().max(other.logs.len());
        self.logs.resize(log_count, LogEnd::default());
        for (end, other_end) in self.logs.iter_mut().zip(&other.logs) {
            *end = (*end).max(*other_end);
        }
    }
}

impl Progress {
    /// Whether this run began with less than `other`, another run of the same node, had synced.
    fn has_lost(&self, other: &Self) -> bool {
        self.run != other.run && !self.at_start.covers(&other.synced)
    }

    /// Keeps the later of the two runs. If that one began from an old copy, keeps the earlier
    /// instead, since its position is the proof.
    fn merge(&mut self, other: &Self) {
        let is_other_later = other.run.epoch > self.run.epoch;
        let (earlier, later) = if is_other_later {
            (&*self, other)
        } else {
            (other, &*self)
        };
        if !later.has_lost(earlier) {
            let mut merged = later.clone();
            merged.synced.raise_to(&earlier.synced);
            *self = merged;
        } else if other.run.epoch < self.run.epoch {
            *self = other.clone();
        }
    }
}

impl KnownProgress {
    /// What a starting node knows from its journal.
    pub(crate) fn at_start(node: NodeId, run: Incarnation, journal: JournalPosition) -> Self {
        let progress = Progress {
            run,
            at_start: DiskPosition {
                journal,
                logs: Vec::new(),
            },
            synced: DiskPosition::default(),
        };
        Self(BTreeMap::from([(node, progress)]))
    }

    /// Adds the ends of the node's logs, and what it saved about the others. This blocks on the
    /// disk.
    pub(crate) fn read_directory(
        &mut self,
        node: NodeId,
        cluster: Option<ClusterId>,
        data_dir: &DataDir,
    ) {
        if let Some(own) = self.0.get_mut(&node) {
            let paths = (0..data_dir.log_count()).map(|log| data_dir.log_path(LogId(log)));
            own.at_start.logs = paths.map(|path| LogEnd::of_files(&path)).collect();
        }
        // What a node knew under an earlier id in the same cluster is still true.
        for mut saved in SavedProgress::read(data_dir.path()) {
            if Some(saved.cluster) == cluster {
                saved.of_others.0.remove(&node);
                self.merge(&saved.of_others);
            }
        }
    }

    pub(crate) fn of(&self, node: NodeId) -> Option<&Progress> {
        self.0.get(&node)
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (&node, progress) in &other.0 {
            match self.0.get_mut(&node) {
                Some(known) => known.merge(progress),
                None => {
                    self.0.insert(node, progress.clone());
                }
            }
        }
    }
}

impl SavedProgress {
    /// The saved copies that can be read. They may be from an earlier id or cluster of the
    /// directory.
    pub(crate) fn read(data_dir: &Path) -> impl Iterator<Item = Self> + use<> {
        let copies = PeersFile::read(data_dir).into_iter();
        copies.filter_map(|bytes| postcard::from_bytes(&bytes).ok())
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("positions have known lengths")
    }
}

impl ProgressTracker {
    /// Must be called before `node` connects to any other, with all that it knows at its start.
    pub(crate) fn begin(&self, node: NodeId, mut known: KnownProgress) {
        let mut tracked = self.lock();
        tracked.own = known
            .0
            .remove(&node)
            .map(|progress| OwnProgress { node, progress });
        tracked.of_others = known;
    }

    pub(crate) fn set_cluster(&self, cluster: Option<ClusterId>) {
        self.lock().cluster = cluster;
    }

    pub(crate) fn set_journal(&self, synced: JournalPosition) {
        if let Some(own) = &mut self.lock().own {
            own.progress.synced.journal = synced;
        }
    }

    /// Sets where the synced ends of this node's logs are read from.
    pub(crate) fn follow_logs(&self, logs: Vec<Arc<LogMetrics>>) {
        self.lock().logs = logs;
    }

    /// What to tell the others.
    pub(crate) fn report(&self) -> KnownProgress {
        let tracked = self.lock();
        let mut known = tracked.of_others.clone();
        if let Some(OwnProgress { node, mut progress }) = tracked.own.clone() {
            progress.synced.logs = tracked.logs.iter().map(|log| log.end.get()).collect();
            known.0.insert(node, progress);
        }
        known
    }

    /// Takes in the report of a peer that has not been refused.
    pub(crate) fn learn(
        &self,
        cluster: Option<ClusterId>,
        report: &KnownProgress,
        retired: &BTreeSet<NodeId>,
    ) {
        let tracked = &mut *self.lock();
        if cluster.is_some() && cluster == tracked.cluster {
            let me = tracked.own.as_ref().map(|own| own.node);
            tracked.of_others.merge(report);
            let others = &mut tracked.of_others.0;
            others.retain(|node, _| Some(*node) != me && !retired.contains(node));
        }
    }

    /// Whether `node`, by its own report, has started with less than it once had.
    pub(crate) fn is_old_copy(&self, node: NodeId, report: &KnownProgress) -> bool {
        let tracked = self.lock();
        match (report.of(node), tracked.of_others.of(node)) {
            (Some(now), Some(known)) => now.has_lost(known),
            _ => false,
        }
    }

    /// `None` until the node has a cluster.
    pub(crate) fn to_save(&self) -> Option<SavedProgress> {
        let tracked = self.lock();
        Some(SavedProgress {
            node: tracked.own.as_ref()?.node,
            cluster: tracked.cluster?,
            of_others: tracked.of_others.clone(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Tracked> {
        self.0.lock().expect("a panic ends the process")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::BootEpoch;

    const NODE: NodeId = NodeId(1);
    const CLUSTER: Option<ClusterId> = Some(ClusterId(7));

    fn position(commit_index: u64) -> DiskPosition {
        DiskPosition {
            journal: JournalPosition {
                term: 1,
                commit_index,
            },
            logs: Vec::new(),
        }
    }

    fn run(epoch: u32) -> Incarnation {
        Incarnation {
            epoch: BootEpoch(epoch),
            nonce: epoch.into(),
        }
    }

    fn report(epoch: u32, at_start: u64, synced: u64) -> KnownProgress {
        let progress = Progress {
            run: run(epoch),
            at_start: position(at_start),
            synced: position(synced),
        };
        KnownProgress(BTreeMap::from([(NODE, progress)]))
    }

    fn peer_that_heard(reports: &[KnownProgress]) -> ProgressTracker {
        let peer = ProgressTracker::default();
        peer.set_cluster(CLUSTER);
        for report in reports {
            peer.learn(CLUSTER, report, &BTreeSet::new());
        }
        peer
    }

    #[test]
    fn evidence_of_an_old_copy_outlasts_what_that_copy_has_told_others() {
        let original = report(1, 0, 9);
        let copy = report(2, 5, 20);
        for heard in [[original.clone(), copy.clone()], [copy.clone(), original]] {
            assert!(peer_that_heard(&heard).is_old_copy(NODE, &copy));
        }
    }

    #[test]
    fn position_that_was_found_but_never_synced_is_not_held_against_a_node() {
        let peer = peer_that_heard(&[report(1, 0, 5), report(2, 9, 0)]);
        assert!(!peer.is_old_copy(NODE, &report(3, 5, 0)));
        assert!(peer.is_old_copy(NODE, &report(3, 4, 0)));
    }

    proptest! {
        #[test]
        fn node_that_only_crashes_is_never_refused(
            runs in proptest::collection::vec((0..3u64, 0..3u64), 1..8),
            heard in proptest::collection::vec(any::<proptest::sample::Index>(), 0..20),
        ) {
            let mut reports = Vec::new();
            let mut durable = 0;
            for (epoch, (unsynced, written)) in (1..).zip(runs) {
                reports.push(report(epoch, durable + unsynced, 0));
                reports.push(report(epoch, durable + unsynced, durable + written));
                durable += written;
            }
            let heard: Vec<_> = heard.iter().map(|index| index.get(&reports).clone()).collect();
            let peer = peer_that_heard(&heard);
            prop_assert!(!peer.is_old_copy(NODE, reports.last().unwrap()));
            prop_assert!(!peer.is_old_copy(NODE, &report(100, durable, 0)));
        }
    }
}
