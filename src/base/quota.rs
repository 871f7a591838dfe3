//! Limits on how many connections or channels are open, which all shards share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts what is open across all shards, such as a user's connections, and holds it to a limit.
#[derive(Clone, Debug, Default)]
pub struct Quota(Arc<AtomicU64>);

/// Counts as one against its [`Quota`] until it is dropped.
#[derive(Debug)]
pub(crate) struct Permit(Arc<AtomicU64>);

impl Quota {
    /// Returns `None` if `limit` permits are already out.
    pub(crate) fn take(&self, limit: Option<u64>) -> Option<Permit> {
        let one_more = |taken| limit.is_none_or(|limit| taken < limit).then_some(taken + 1);
        self.0
            .fetch_update(Ordering::AcqRel, Ordering::Relaxed, one_more)
            .ok()?;
        Some(Permit(self.0.clone()))
    }

    pub fn taken(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}
