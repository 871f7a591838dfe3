//! Where bindings lead.

use super::SmallMap;
use crate::base::{Name, QueueRef};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Target {
    Queue(QueueRef),
    Exchange(Name),
}

/// Targets, each with the number of bindings that lead to it.
#[derive(Clone, Debug, Default)]
pub(super) struct Targets(SmallMap<Target, u32>);

impl Targets {
    pub(crate) fn add(&mut self, target: &Target) {
        *self.0.get_or_insert(target.clone(), || 0) += 1;
    }

    /// Removes one binding to `target`, and the target with its last binding.
    pub(crate) fn remove(&mut self, target: &Target) {
        self.0.update_or_remove(target, |bindings| {
            *bindings -= 1;
            *bindings > 0
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn for_each<'a>(&'a self, found: &mut impl FnMut(&'a Target)) {
        self.0.for_each(|target, _| found(target));
    }
}
