//! The changes of the catalog that concern too many queues for one turn of a shard.
//!
//! Only work that no client can overtake is put off. A queue gets new policies before its next
//! input even if the sweep has not reached it, and no snapshot of the catalog leads to a deleted
//! queue.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::QueueRef;
use crate::catalog::{PolicyChange, PolicySweep, QueueDef};

/// How many deleted queues a turn removes as it hears of them, and how many more from the backlog.
const REMOVALS_PER_TURN: usize = 128;
/// How far back a change of policy looks for a sweep that can take it on.
const MERGE_DISTANCE: usize = 1024;

/// Add to it at any time. Call [`next_slice`](Self::next_slice) once in each turn, before the
/// flush, and keep taking turns until it [is empty](Self::is_empty).
#[derive(Default)]
pub(super) struct CatalogBacklog {
    jobs: VecDeque<Job>,
    /// How many queues this turn has removed as it heard of them.
    prompt_removal_count: usize,
}

enum Job {
    Sweep(Box<PolicySweep>),
    Remove(Arc<QueueDef>),
    /// Drops a waiter, which tells it that the jobs before have been done and flushed.
    Release {
        _waiter: Box<dyn Send>,
    },
}

/// What a turn must do for the backlog.
pub(super) enum Slice {
    ApplyPolicies {
        queues: Vec<QueueRef>,
        /// The change that has reached all its queues once it has reached these.
        completes: Option<Arc<PolicyChange>>,
    },
    Remove(Vec<Arc<QueueDef>>),
}

impl CatalogBacklog {
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Changes that come faster than they can be swept share a sweep.
    pub(super) fn add_policy_change(&mut self, change: Arc<PolicyChange>) {
        for job in self.jobs.iter_mut().rev().take(MERGE_DISTANCE) {
            if let Job::Sweep(sweep) = job
                && sweep.can_merge(&change)
            {
                sweep.merge(change);
                return;
            }
        }
        let sweep = PolicySweep::new(change);
        self.jobs.push_back(Job::Sweep(Box::new(sweep)));
    }

    /// Returns the queue if it must be removed now. The first few of each turn are, so that a
    /// client's `queue.delete` does not wait for the backlog.
    pub(super) fn add_removal(&mut self, def: Arc<QueueDef>) -> Option<Arc<QueueDef>> {
        if self.prompt_removal_count < REMOVALS_PER_TURN {
            self.prompt_removal_count += 1;
            return Some(def);
        }
        self.jobs.push_back(Job::Remove(def));
        None
    }

    /// `waiter` is dropped once all that has been added so far is done.
    pub(super) fn add_waiter(&mut self, waiter: Box<dyn Send>) {
        self.jobs.push_back(Job::Release { _waiter: waiter });
    }

    /// `is_here` tells whether a queue belongs to this shard.
    pub(super) fn next_slice(&mut self, is_here: impl Fn(QueueRef) -> bool) -> Option<Slice> {
        self.prompt_removal_count = 0;
        while let Some(Job::Release { .. }) = self.jobs.front() {
            self.jobs.pop_front();
        }
        if self.jobs.is_empty() {
            self.jobs.shrink_to_fit();
        }
        if let Job::Sweep(sweep) = self.jobs.front_mut()? {
            let queues = sweep.next_slice(is_here);
            let completes = sweep.is_finished().then(|| sweep.latest().clone());
            if completes.is_some() {
                self.jobs.pop_front();
            }
            return Some(Slice::ApplyPolicies { queues, completes });
        }
        let mut defs = Vec::new();
        while defs.len() < REMOVALS_PER_TURN
            && let Some(Job::Remove(def)) =
                self.jobs.pop_front_if(|job| matches!(job, Job::Remove(_)))
        {
            defs.push(def);
        }
        Some(Slice::Remove(defs))
    }
}
