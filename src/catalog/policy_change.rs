//! How policies reach the shards.
//!
//! A shard runs a queue by a copy of its definition that has the settings in effect. When a vhost's
//! policies change, each shard gets one [`PolicyChange`], and works out its own queues' settings.
//! Nothing here may cost the catalog's thread any work for each queue.

use std::sync::Arc;

use super::policy_index::PolicyIndex;
use super::{Catalog, CatalogChange, Policy, PolicyKind, QueueDef, Vhost};
use crate::base::{Name, QueueRef};
use crate::message::QueueKind;

/// The work of one slice of a sweep. A step is about the work of trying one pattern on one name.
const SLICE_STEPS: usize = 4096;
/// What a queue that a sweep finds will cost its shard.
const STEPS_PER_QUEUE: usize = 16;

/// Tells the shards that some policies of a vhost have been set, changed or deleted.
#[derive(Debug)]
pub struct PolicyChange {
    /// As it is after the change.
    vhost: Arc<Vhost>,
    /// Those policies, in their old and their new forms. A queue that none of them matches keeps
    /// its settings.
    changed: Vec<Arc<Policy>>,
}

impl PolicyChange {
    /// `None` if no queue can be affected.
    fn between(before: &Vhost, after: &Arc<Vhost>) -> Option<Self> {
        let mut changed = Vec::new();
        for kind in [PolicyKind::Ordinary, PolicyKind::Operator] {
            let old = before.policies.of(kind);
            let new = after.policies.of(kind);
            changed.extend(old.differing_from(new).cloned());
            changed.extend(new.differing_from(old).cloned());
        }
        changed.retain(|policy| {
            policy.suits_queues(QueueKind::Classic) || policy.suits_queues(QueueKind::Quorum)
        });
        let has_queues = after.queues().len() > 0;
        (has_queues && !changed.is_empty()).then(|| Self {
            vhost: after.clone(),
            changed,
        })
    }

    pub(crate) fn vhost_name(&self) -> &Name {
        &self.vhost.name
    }

    /// The definition that a shard must hold in place of `held`, or `None` if its settings stay.
    /// That includes a queue which was deleted before the change.
    pub(crate) fn apply_to(&self, held: &QueueDef) -> Option<Arc<QueueDef>> {
        let declared = self.vhost.queue(&held.name)?;
        if declared.queue.id != held.queue.id || held.is_draining() {
            return None;
        }
        held.with_settings(self.vhost.settings_of(declared))
    }
}

impl Vhost {
    /// The definition by which a shard must run one of this vhost's queues.
    fn def_in_effect(&self, declared: &Arc<QueueDef>) -> Arc<QueueDef> {
        let changed = declared.with_settings(self.settings_of(declared));
        changed.unwrap_or_else(|| declared.clone())
    }
}

impl Catalog {
    /// The definition by which a shard must run one of this catalog's queues.
    pub(crate) fn def_in_effect(&self, declared: &Arc<QueueDef>) -> Arc<QueueDef> {
        match self.vhost(&declared.vhost) {
            Some(vhost) => vhost.def_in_effect(declared),
            None => declared.clone(),
        }
    }

    /// Completes the changes that led from `before` to this catalog. It puts the policies into
    /// their definitions, and adds a change for each of `vhosts` whose policies differ.
    pub(super) fn add_policies_to<'a>(
        &self,
        changes: &mut Vec<CatalogChange>,
        before: &Self,
        vhosts: impl IntoIterator<Item = &'a Name>,
    ) {
        for change in changes.iter_mut() {
            if let CatalogChange::QueueCreated(def) | CatalogChange::QueueChanged(def) = change {
                *def = self.def_in_effect(def);
            }
        }
        for name in vhosts {
            if let Some(old) = before.vhost(name)
                && let Some(new) = self.vhosts.get(name)
                && let Some(change) = PolicyChange::between(old, new)
            {
                changes.push(CatalogChange::PoliciesChanged(Arc::new(change)));
            }
        }
    }
}

/// A search for the queues that a [`PolicyChange`] may affect. It looks only at the names that
/// start with a changed pattern's literal prefix, and tries only the changed patterns.
///
/// Call [`next_slice`](Self::next_slice) until the sweep [is finished](Self::is_finished).
#[derive(Debug)]
pub(crate) struct PolicySweep {
    latest: Arc<PolicyChange>,
    /// The policies of `latest`, and of the changes before it that this sweep has taken on. The
    /// first slice moves them into `progress`.
    changed: Vec<Arc<Policy>>,
    progress: Option<Progress>,
}

#[derive(Debug)]
struct Progress {
    changed: PolicyIndex,
    /// The prefixes that are left to search, with the next one last. None starts with another.
    prefixes: Vec<Name>,
    /// No name below this is left to look at.
    next_name: Name,
}

impl PolicySweep {
    pub(crate) fn new(change: Arc<PolicyChange>) -> Self {
        Self {
            changed: change.changed.clone(),
            latest: change,
            progress: None,
        }
    }

    /// The last change that this sweep covers.
    pub(crate) fn latest(&self) -> &Arc<PolicyChange> {
        &self.latest
    }

    /// Whether it can [merge](Self::merge) this change.
    pub(crate) fn can_merge(&self, later: &PolicyChange) -> bool {
        self.progress.is_none() && self.latest.vhost_name() == later.vhost_name()
    }

    pub(crate) fn merge(&mut self, later: Arc<PolicyChange>) {
        debug_assert!(self.can_merge(&later));
        self.changed.extend(later.changed.iter().cloned());
        self.latest = later;
    }

    pub(crate) fn is_finished(&self) -> bool {
        let progress = self.progress.as_ref();
        progress.is_some_and(|progress| progress.prefixes.is_empty())
    }

    /// Does a bounded amount of work, and returns the queues that it has found. It passes over the
    /// queues that are not wanted.
    pub(crate) fn next_slice(&mut self, is_wanted: impl Fn(QueueRef) -> bool) -> Vec<QueueRef> {
        let vhost = &self.latest.vhost;
        let progress = self
            .progress
            .get_or_insert_with(|| Progress::new(std::mem::take(&mut self.changed)));
        let steps_per_name = 1 + progress.changed.unindexed_count();
        let steps_per_queue = STEPS_PER_QUEUE + vhost.policies.unindexed_count();
        let mut steps = 0;
        let mut found = Vec::new();
        while let Some(prefix) = progress.prefixes.last() {
            let first = prefix.max(&progress.next_name).clone();
            for def in vhost.queues_from(first) {
                if !def.name.starts_with(&**prefix) {
                    break;
                }
                if steps >= SLICE_STEPS {
                    progress.next_name = def.name.clone();
                    return found;
                }
                steps += steps_per_name;
                let is_eligible = |policy: &Policy| policy.suits_queues(def.settings.kind);
                if is_wanted(def.queue) && progress.changed.find(&def.name, is_eligible).is_some() {
                    steps += steps_per_queue;
                    found.push(def.queue);
                }
            }
            progress.prefixes.pop();
        }
        found
    }
}

impl Progress {
    fn new(changed: Vec<Arc<Policy>>) -> Self {
        let mut prefixes: Vec<_> = changed
            .iter()
            .map(|policy| policy.required_text.prefix())
            .collect();
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(&**shorter));
        prefixes.reverse();
        Self {
            changed: PolicyIndex::new(changed),
            prefixes,
            next_name: Name::default(),
        }
    }
}
