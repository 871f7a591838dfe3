//! The changes of policy that a partition has heard of, and that may not have reached all its
//! queues.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::Name;
use crate::catalog::{PolicyChange, QueueDef};

#[derive(Default)]
pub(super) struct PendingPolicies {
    /// The latest change in each vhost, until its sweep ends. It has all of the vhost's policies.
    latest: BTreeMap<Name, Arc<PolicyChange>>,
    change_count: u64,
}

impl PendingPolicies {
    /// How many changes have ever been added. A queue that was last compared with the policies at
    /// this count is up to date.
    #[inline]
    pub(super) fn change_count(&self) -> u64 {
        self.change_count
    }

    pub(super) fn add(&mut self, change: Arc<PolicyChange>) {
        self.latest.insert(change.vhost_name().clone(), change);
        self.change_count += 1;
    }

    /// To be called once this change, and all before it, have reached their queues.
    pub(super) fn complete(&mut self, change: &Arc<PolicyChange>) {
        let latest = self.latest.get(change.vhost_name());
        if latest.is_some_and(|latest| Arc::ptr_eq(latest, change)) {
            self.latest.remove(change.vhost_name());
        }
    }

    /// The definition that must replace `held`, if its settings have changed.
    pub(super) fn apply_to(&self, held: &QueueDef) -> Option<Arc<QueueDef>> {
        self.latest.get(&held.vhost)?.apply_to(held)
    }
}
