//! The bindings of a direct exchange, by their keys.

use std::sync::Arc;

use super::target::{Matches, Targets};
use super::{Progress, SmallMap, Target};

#[derive(Clone, Debug, Default)]
pub(super) struct DirectIndex(SmallMap<Arc<[u8]>, Targets>);

impl DirectIndex {
    pub(super) fn add(&mut self, key: &[u8], target: &Target) {
        let targets = self.0.get_or_insert(key.into(), Targets::default);
        targets.add(target);
    }

    pub(super) fn remove(&mut self, key: &[u8], target: &Target) {
        self.0.update_or_remove(key, |targets| {
            targets.remove(target);
            !targets.is_empty()
        });
    }
}

pub(super) struct DirectSearch<'a> {
    index: &'a DirectIndex,
    /// How many of the message's keys have been looked up.
    done_count: usize,
}

impl<'a> DirectSearch<'a> {
    #[inline(always)]
    pub(super) fn new(index: &'a DirectIndex) -> Self {
        Self {
            index,
            done_count: 0,
        }
    }

    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        keys: &[&[u8]],
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) -> Progress {
        while let Some(&key) = keys.get(self.done_count) {
            if matches.steps.are_spent() {
                return Progress::Paused;
            }
            matches.steps.spend_on(key);
            self.done_count += 1;
            if let Some(targets) = self.index.0.get(key) {
                matches.add(targets);
            }
        }
        Progress::Done
    }
}
