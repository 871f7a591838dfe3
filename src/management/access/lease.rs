//! Tells whether this node's copy of the catalog is current.
//!
//! Without a lease, management still shows what the node knows. It must never base a change or a
//! publish on that.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::catalog::Catalog;
use crate::management::{Error, ManagementState, Result};
use crate::shard::NodeState;

/// As long as a change to the catalog waits for a majority.
const LEASE_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Always true on a lone node.
pub(crate) fn has_lease(node_state: &NodeState) -> bool {
    node_state.now().steady < node_state.catalog.lease_until()
}

impl ManagementState {
    /// A snapshot with every change that any node had acknowledged when this was called. Fails at
    /// once without a lease.
    pub(crate) fn current_catalog(&self) -> Result<Arc<Catalog>> {
        // The order matters: a lease covers only a snapshot that is taken after the lease is read.
        if has_lease(&self.node_state) {
            return Ok(self.node_state.catalog.snapshot());
        }
        Err(Error::unavailable(
            "the change was not made, because this node cannot reach a majority of the cluster, \
             or lags behind it: its definitions may be out of date",
        ))
    }

    /// Like [`current_catalog`](Self::current_catalog), but first waits a while for a lease.
    pub(super) async fn await_current_catalog(&self) -> Result<Arc<Catalog>> {
        let deadline = Instant::now() + LEASE_TIMEOUT;
        while !has_lease(&self.node_state) && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
        self.current_catalog()
    }
}
