//! Finds the log of the queue that a parcel is for. Another node may hear of a new queue first, so a parcel for one that
//! this node has yet to create is kept until it has.

use foldhash::HashMap;

use super::{Parcel, Tenant};
use crate::catalog::Catalog;
use crate::message::{LogId, NodeId, QueueId, QueueRef};

/// Reached only while the catalog is stuck. The link is then reset, which tells the senders.
const MAX_EARLY_BYTES: usize = 64 << 20;

pub struct Sorter {
    logs: HashMap<QueueId, LogId>,
    /// An unknown id below this is of a deleted queue.
    horizon: QueueId,
    early: Vec<(NodeId, Parcel)>,
    early_bytes: usize,
}

/// What one step of the catalog did to the set of queues.
pub struct Routes {
    pub created: Vec<QueueRef>,
    pub deleted: Vec<QueueId>,
    pub horizon: QueueId,
}

impl Sorter {
    pub fn new(catalog: &Catalog) -> Self {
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

    pub fn sort(&mut self, from: NodeId, parcel: Parcel, tenant: &dyn Tenant) {
        if let Some(&log) = self.logs.get(&parcel.queue) {
            tenant.deliver(from, log, parcel);
        } else if parcel.queue >= self.horizon {
            self.early_bytes += parcel.weight();
            self.early.push((from, parcel));
        }
    }

    pub fn is_overfull(&self) -> bool {
        self.early_bytes > MAX_EARLY_BYTES && self.early.len() > 1
    }

    pub fn update(&mut self, routes: Routes, tenant: &dyn Tenant) {
        self.logs
            .extend(routes.created.iter().map(|queue| (queue.id, queue.log)));
        routes
            .deleted
            .iter()
            .for_each(|id| _ = self.logs.remove(id));
        (self.horizon, self.early_bytes) = (routes.horizon, 0);
        std::mem::take(&mut self.early)
            .into_iter()
            .for_each(|(from, parcel)| self.sort(from, parcel, tenant));
    }

    pub fn forget(&mut self, node: NodeId) {
        self.early.retain(|(from, _)| *from != node);
        self.early_bytes = self.early.iter().map(|(_, parcel)| parcel.weight()).sum();
    }
}
