//! Where bindings lead, and how a search reports the targets of those that match.

use std::ptr;

use super::sorted_map::{self, SortedMap};
use super::{Progress, Seen, Steps};
use crate::base::{Name, QueueRef};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Target {
    Queue(QueueRef),
    Exchange(Name),
}

/// Targets, each with the number of bindings that lead to it. They are in order, so a fan-out names
/// a log's queues in the order in which the log keeps them.
#[derive(Clone, Debug, Default)]
pub(super) struct Targets(SortedMap<Target, u32>);

impl Targets {
    pub(super) fn add(&mut self, target: &Target) {
        *self.0.get_or_insert(target.clone(), || 0) += 1;
    }

    /// Removes one binding to `target`, and the target with its last binding.
    pub(super) fn remove(&mut self, target: &Target) {
        self.0.update_or_remove(target, |bindings| {
            *bindings -= 1;
            *bindings > 0
        });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Where a search reports what it finds, and the steps that it may take.
pub(super) struct Matches<'a, 'm, F> {
    pub(super) found: &'m mut F,
    pub(super) steps: &'m mut Steps,
    pub(super) long_lists: &'m mut Option<Box<LongLists<'a>>>,
}

impl<'a, F: FnMut(&'a Target)> Matches<'a, '_, F> {
    /// Reports a few targets at once, and leaves many for [`LongLists::advance`].
    #[inline(always)]
    pub(super) fn add(&mut self, targets: &'a Targets) {
        let Some(few) = targets.0.as_few() else {
            return self.add_long_list(targets);
        };
        self.steps.spend(few.len());
        for (target, _) in few {
            (self.found)(target);
        }
    }

    #[inline(never)]
    fn add_long_list(&mut self, targets: &'a Targets) {
        let lists = self.long_lists.get_or_insert_default();
        if lists.added.insert(&ptr::from_ref(targets).addr()) {
            lists.waiting.push(targets);
        }
    }
}

/// The matches that have too many targets to be reported without a pause.
#[derive(Default)]
pub(super) struct LongLists<'a> {
    /// The address of each list, so that it is reported once however many keys match it.
    added: Seen<usize>,
    waiting: Vec<&'a Targets>,
    current: Option<sorted_map::Iter<'a, Target, u32>>,
}

impl<'a> LongLists<'a> {
    pub(super) fn advance(
        &mut self,
        steps: &mut Steps,
        found: &mut impl FnMut(&'a Target),
    ) -> Progress {
        while !steps.are_spent() {
            if let Some((target, _)) = self.current.as_mut().and_then(Iterator::next) {
                steps.spend(1);
                found(target);
            } else if let Some(targets) = self.waiting.pop() {
                self.current = Some(targets.0.iter());
            } else {
                return Progress::Done;
            }
        }
        Progress::Paused
    }
}
