//! Carries out the output of a member's metadata Raft group: messages go to the links, and
//! snapshots, changes and the lease go to the shards.
//!
//! It must never let the shards see a lease while it holds back a newer snapshot.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use crate::base::{NodeId, QueueId, SteadyTime};
use crate::catalog::{self, Catalog, CatalogChange, SnapshotWriter};
use crate::cluster::links::{Links, QueueChanges};
use crate::cluster::metadata::{ACKNOWLEDGEMENT_TIMEOUT, MetadataMessage, RaftOutput};
use crate::shard::{NodeState, ShardMessage};

pub(super) struct CatalogOutput {
    pub(super) links: Links,
    snapshots: SnapshotWriter,
    shards: Shards,
    /// The time of the present step.
    now: SteadyTime,
    /// The group's lease. It is in effect only while the shards serve.
    lease_until: SteadyTime,
    /// If the lease was extended during the last step, the earliest time at which it would
    /// otherwise have ended.
    extended_from: Option<SteadyTime>,
    acknowledged_version: u64,
    deletions: VecDeque<Deletion>,
    next_queue_id: QueueId,
}

/// How far the node's shards have got with their start.
enum Shards {
    /// They will find their queues in the snapshot.
    NotStarted,
    /// They are restoring their logs by the last snapshot, so it must stay as it is.
    Restoring {
        /// The newest catalog that has been held back, and the changes that led to it.
        latest: Option<Box<Catalog>>,
        changes: Vec<CatalogChange>,
    },
    Serving(Arc<NodeState>),
}

/// A shard answers `queue.delete` when it hears of the deletion, so it must not hear of that until
/// the change is acknowledged.
struct Deletion {
    change: CatalogChange,
    /// The first version of the catalog without the queue.
    version: u64,
    /// The deletion is committed, so without a majority it is announced in the end all the same.
    deadline: SteadyTime,
}

impl CatalogOutput {
    pub(super) fn new(links: Links, snapshots: SnapshotWriter, now: SteadyTime) -> Self {
        snapshots.set_lease(SteadyTime(0));
        snapshots.set_acknowledged(0);
        Self {
            links,
            snapshots,
            shards: Shards::NotStarted,
            now,
            lease_until: SteadyTime(0),
            extended_from: None,
            acknowledged_version: 0,
            deletions: VecDeque::new(),
            next_queue_id: QueueId(0),
        }
    }

    pub(super) fn inbox(&self) -> &Receiver<catalog::CatalogMessage> {
        &self.snapshots.inbox
    }

    pub(super) fn begin_step(&mut self, now: SteadyTime) {
        self.now = now;
        // The last step may have run for long after its time was read, and the shards may have
        // seen the lease end just before it was extended.
        if self.extended_from.take().is_some_and(|end| end <= now) {
            self.announce_lease();
        }
        self.announce_deletions();
    }

    /// Keeps the snapshot as it is until [`serve`](Self::serve).
    pub(super) fn hold_snapshot(&mut self) {
        self.shards = Shards::Restoring {
            latest: None,
            changes: Vec::new(),
        };
    }

    /// Gives the shards what was held back, and only then the lease and the links.
    pub(super) fn serve(&mut self, node_state: Arc<NodeState>) {
        let before = mem::replace(&mut self.shards, Shards::Serving(node_state.clone()));
        if let Shards::Restoring {
            latest: Some(catalog),
            changes,
        } = before
        {
            self.publish(&catalog, changes);
        }
        self.snapshots.set_lease(self.lease_until);
        self.announce_lease();
        self.links
            .open(node_state.clone(), node_state.catalog.snapshot());
    }

    fn announce_lease(&self) {
        if let Shards::Serving(node_state) = &self.shards {
            node_state.inboxes.broadcast(|| ShardMessage::LeaseChanged);
        }
    }

    fn announce_deletions(&mut self) {
        let Shards::Serving(node_state) = &self.shards else {
            return;
        };
        let mut deleted = Vec::new();
        let is_due = |deletion: &mut Deletion| {
            deletion.version <= self.acknowledged_version || deletion.deadline <= self.now
        };
        while let Some(deletion) = self.deletions.pop_front_if(is_due) {
            if let CatalogChange::QueueDeleted(def) = &deletion.change {
                deleted.push(def.queue.id);
            }
            node_state.announce(deletion.change);
        }
        if !deleted.is_empty() {
            self.links.update_queues(QueueChanges {
                created: Vec::new(),
                deleted,
                next_queue_id: self.next_queue_id,
            });
        }
    }
}

impl RaftOutput for CatalogOutput {
    fn send(&mut self, to: NodeId, message: &MetadataMessage) {
        let bytes = postcard::to_stdvec(message).expect("a message can always be encoded");
        self.links.send_metadata(to, bytes);
    }

    /// Shards hear of a new queue before any snapshot shows it, and of a deleted queue only once no
    /// snapshot does. So a request never reaches a shard that does not know its queue yet.
    fn publish(&mut self, catalog: &Catalog, mut new_changes: Vec<CatalogChange>) {
        let node_state = match &mut self.shards {
            Shards::NotStarted => {
                self.snapshots.publish(catalog);
                return;
            }
            Shards::Restoring { latest, changes } => {
                *latest = Some(Box::new(catalog.clone()));
                changes.append(&mut new_changes);
                return;
            }
            Shards::Serving(node_state) => node_state,
        };
        let mut created = Vec::new();
        let mut after_snapshot = Vec::new();
        for change in new_changes {
            match change {
                CatalogChange::QueueCreated(ref def) => {
                    created.push(def.queue);
                    node_state.announce(change);
                }
                CatalogChange::QueueChanged(_) if !change.ends_a_queue() => {
                    node_state.announce(change)
                }
                CatalogChange::QueueChanged(_) | CatalogChange::QueueDeleted(_) => {
                    self.deletions.push_back(Deletion {
                        change,
                        version: catalog.version(),
                        deadline: self.now + ACKNOWLEDGEMENT_TIMEOUT,
                    })
                }
                CatalogChange::PoliciesChanged(_) => node_state.announce(change),
                CatalogChange::AccessChanged | CatalogChange::BoundToHistory { .. } => {
                    after_snapshot.push(change)
                }
            }
        }
        self.snapshots.publish(catalog);
        for change in after_snapshot {
            node_state.announce(change);
        }
        self.next_queue_id = catalog.next_queue_id();
        self.links.update_queues(QueueChanges {
            created,
            deleted: Vec::new(),
            next_queue_id: self.next_queue_id,
        });
    }

    fn set_lease(&mut self, until: SteadyTime) {
        let before = mem::replace(&mut self.lease_until, until);
        if until == before || !matches!(self.shards, Shards::Serving(_)) {
            return;
        }
        self.snapshots.set_lease(until);
        if until > before {
            // Shards need waking only if the lease had run out, so that work may be waiting for it.
            if before <= self.now {
                self.announce_lease();
            } else {
                self.extended_from = Some(before.or_sooner(self.extended_from));
            }
        }
    }

    fn acknowledge(&mut self, version: u64) {
        self.acknowledged_version = version;
        self.snapshots.set_acknowledged(version);
        self.announce_deletions();
    }
}
