//! A shard's counts for the metrics that all shards share: the node's, a vhost's and an exchange's.
//!
//! If each connection added its own, a busy node's cores would all contend for the same few cache
//! lines, once for each message where clients send one at a time.

use std::sync::Arc;

use crate::base::{LocalCounters, SharedCounters};

/// The counts are flushed early once they are for this many metrics, which keeps the search short.
const MAX_METRICS: usize = 16;

/// The shard calls [`flush`](Self::flush) before it writes to any socket. So a client that has seen
/// the result of a message finds it counted.
#[derive(Debug, Default)]
pub(crate) struct PendingCounts {
    by_metrics: Vec<Pending>,
}

#[derive(Debug)]
struct Pending {
    metrics: Arc<SharedCounters>,
    counts: LocalCounters,
}

impl PendingCounts {
    #[inline]
    pub(super) fn add(&mut self, metrics: &Arc<SharedCounters>, counts: &LocalCounters) {
        let mut all = self.by_metrics.iter_mut();
        if let Some(pending) = all.find(|pending| Arc::ptr_eq(&pending.metrics, metrics)) {
            pending.counts.absorb(counts);
            return;
        }
        if self.by_metrics.len() == MAX_METRICS {
            self.flush();
        }
        self.by_metrics.push(Pending {
            metrics: metrics.clone(),
            counts: *counts,
        });
    }

    pub(crate) fn flush(&mut self) {
        for Pending { metrics, counts } in self.by_metrics.drain(..) {
            metrics.absorb(&counts);
        }
    }
}
