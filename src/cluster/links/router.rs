//! Finds the log of the queue that a parcel is for. Another node may hear of a new queue first, so
//! a parcel for one that this node has yet to create is kept until it has.

use foldhash::HashMap;

use super::{LinkListener, PeerBatch};
use crate::base::{LogId, NodeId, QueueId, QueueRef};
use crate::catalog::Catalog;

/// Reached only while the catalog is stuck. The link is then reset, which tells the senders.
const MAX_EARLY_BYTES: usize = 64 << 20;

pub(crate) struct BatchRouter {
    logs: HashMap<QueueId, LogId>,
    /// An unknown id below this is of a deleted queue.
    horizon: QueueId,
    early: Vec<EarlyParcel>,
    early_bytes: usize,
}

struct EarlyParcel {
    from: NodeId,
    batch: PeerBatch,
}

impl EarlyParcel {
    fn cost(&self) -> usize {
        self.batch.bytes.len() + size_of::<Self>()
    }
}

/// What one step of the catalog did to the set of queues.
pub(crate) struct Routes {
    pub(crate) created: Vec<QueueRef>,
    pub(crate) deleted: Vec<QueueId>,
    pub(crate) horizon: QueueId,
}

impl BatchRouter {
    pub(crate) fn new(catalog: &Catalog) -> Self {
        let logs = catalog
            .all_queues()
            .map(|def| (def.queue.id, def.queue.log))
            .collect();
        Self {
            logs,
            horizon: catalog.next_queue_id(),
            early: Vec::new(),
            early_bytes: 0,
        }
    }

    pub(crate) fn route(
        &mut self,
        from: NodeId,
        batch: PeerBatch,
        link_listener: &dyn LinkListener,
    ) {
        if let Some(&log) = self.logs.get(&batch.queue) {
            link_listener.deliver(from, log, batch);
        } else if batch.queue >= self.horizon {
            let early = EarlyParcel { from, batch };
            self.early_bytes += early.cost();
            self.early.push(early);
        }
    }

    /// One parcel alone is never too much, or a very large one could never get through.
    pub(crate) fn is_overfull(&self) -> bool {
        self.early_bytes > MAX_EARLY_BYTES && self.early.len() > 1
    }

    pub(crate) fn update(&mut self, routes: Routes, link_listener: &dyn LinkListener) {
        for queue in &routes.created {
            self.logs.insert(queue.id, queue.log);
        }
        for id in &routes.deleted {
            self.logs.remove(id);
        }
        self.horizon = routes.horizon;
        self.early_bytes = 0;
        for early in std::mem::take(&mut self.early) {
            self.route(early.from, early.batch, link_listener);
        }
    }

    /// Drops what came on a link that has gone down.
    pub(crate) fn forget(&mut self, node: NodeId) {
        self.early.retain(|early| early.from != node);
        self.early_bytes = self.early.iter().map(EarlyParcel::cost).sum();
    }
}
