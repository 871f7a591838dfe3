//! Finds the log of the queue that an incoming batch is for. Another node may hear of a new queue
//! before this one does, so a batch for a queue that does not exist yet is kept until it does.

use foldhash::HashMap;

use super::{LinkListener, PeerBatch};
use crate::base::{LogId, NodeId, QueueId, QueueRef};
use crate::catalog::Catalog;

/// Reached only while the catalog is stuck. The link is then reset, which tells the senders.
const MAX_EARLY_BYTES: usize = 64 << 20;

pub(crate) struct BatchRouter {
    logs: HashMap<QueueId, LogId>,
    /// The catalog's next queue id. An unknown id below it is that of a deleted queue, whose
    /// batches are dropped.
    next_queue_id: QueueId,
    early: Vec<EarlyBatch>,
    early_bytes: usize,
}

struct EarlyBatch {
    from: NodeId,
    batch: PeerBatch,
}

impl EarlyBatch {
    fn cost(&self) -> usize {
        self.batch.bytes.len() + size_of::<Self>()
    }
}

/// How an update of the catalog changed the set of queues.
pub(crate) struct QueueChanges {
    pub(crate) created: Vec<QueueRef>,
    pub(crate) deleted: Vec<QueueId>,
    /// The catalog's next queue id, after the update.
    pub(crate) next_queue_id: QueueId,
}

impl BatchRouter {
    pub(crate) fn new(catalog: &Catalog) -> Self {
        let logs = catalog
            .all_queues()
            .map(|def| (def.queue.id, def.queue.log))
            .collect();
        Self {
            logs,
            next_queue_id: catalog.next_queue_id(),
            early: Vec::new(),
            early_bytes: 0,
        }
    }

    pub(crate) fn route(&mut self, from: NodeId, batch: PeerBatch, listener: &dyn LinkListener) {
        if let Some(&log) = self.logs.get(&batch.queue) {
            listener.deliver(from, log, batch);
        } else if batch.queue >= self.next_queue_id {
            let early = EarlyBatch { from, batch };
            self.early_bytes += early.cost();
            self.early.push(early);
        }
    }

    /// One batch alone is never too much, or a very large one could never get through.
    pub(crate) fn is_overfull(&self) -> bool {
        self.early_bytes > MAX_EARLY_BYTES && self.early.len() > 1
    }

    pub(crate) fn update(&mut self, routes: QueueChanges, listener: &dyn LinkListener) {
        for queue in &routes.created {
            self.logs.insert(queue.id, queue.log);
        }
        for id in &routes.deleted {
            self.logs.remove(id);
        }
        self.next_queue_id = routes.next_queue_id;
        self.early_bytes = 0;
        for early in std::mem::take(&mut self.early) {
            self.route(early.from, early.batch, listener);
        }
    }

    /// Drops what came on a link that has gone down.
    pub(crate) fn forget(&mut self, node: NodeId) {
        self.early.retain(|early| early.from != node);
        self.early_bytes = self.early.iter().map(EarlyBatch::cost).sum();
    }
}
