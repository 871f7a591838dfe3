//! The queues of one log, and which of them need attention.
//!
//! A flush looks only at the dirty queues, so its cost never grows with the idle ones. A queue
//! becomes dirty when it gets input, when its deadline comes, or when the disk that it waits for
//! makes progress.
//!
//! A queue gets any new policies as it becomes dirty. So a dirty queue always has the current ones,
//! and no queue acts on old settings while a sweep is on its way to it.

mod pending_policies;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use self::pending_policies::PendingPolicies;
use super::timers::{QueueTimers, TimerSet};
use crate::base::{Deadline, LastKeyMap, Now, QueueId, TimerHandle};
use crate::catalog::{PolicyChange, QueueDef};
use crate::queues::slot::{QueueSlot, Wakeup};
use crate::storage::Lsn;

#[derive(Default)]
pub(super) struct QueueTable {
    /// Its order depends only on what was added and removed, so a simulation replays exactly.
    entries: LastKeyMap<QueueId, QueueEntry>,
    /// Each dirty queue once. It may also name queues that have since been removed.
    dirty: Vec<QueueId>,
    timers: QueueTimers,
    /// The queues that wait for `disk_state` to change.
    disk_waiters: BTreeSet<QueueId>,
    disk_state: DiskState,
    classic_count: usize,
    policies: PendingPolicies,
}

pub(super) struct QueueEntry {
    pub(super) def: Arc<QueueDef>,
    pub(super) slot: QueueSlot,
    is_dirty: bool,
    /// It has taken its parts of the wide jobs with numbers below this.
    next_job: u64,
    timer: TimerHandle,
    /// The count of changes of policy that `def` is known to reflect.
    policy_change_count: u64,
}

/// What a queue can wait for in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct DiskState {
    pub(super) synced: Lsn,
    pub(super) is_congested: bool,
    pub(super) is_full: bool,
}

/// What becomes of a dirty queue that has been visited.
pub(super) enum AfterVisit {
    StayDirty,
    Sleep(Wakeup),
    Remove,
}

impl QueueTable {
    /// A new queue is dirty.
    pub(super) fn insert(&mut self, def: Arc<QueueDef>, slot: QueueSlot) {
        let id = def.queue.id;
        let entry = QueueEntry {
            def,
            slot,
            is_dirty: false,
            next_job: 0,
            timer: TimerHandle::default(),
            policy_change_count: self.policies.change_count(),
        };
        self.classic_count += usize::from(entry.is_classic());
        let replaced = self.entries.insert(id, entry);
        debug_assert!(replaced.is_none(), "a queue's id is never used again");
        self.mark_dirty(id);
    }

    pub(super) fn remove(&mut self, id: QueueId) {
        self.take(id);
    }

    /// Gives a queue the slot that `change` makes of its present one, and marks it as dirty.
    pub(super) fn replace_slot(
        &mut self,
        id: QueueId,
        change: impl FnOnce(&QueueDef, QueueSlot) -> QueueSlot,
    ) {
        self.mark_dirty(id);
        if let Some(mut entry) = self.take(id) {
            entry.slot = change(&entry.def, entry.slot);
            self.classic_count += usize::from(entry.is_classic());
            self.entries.insert(id, entry);
        }
    }

    fn take(&mut self, id: QueueId) -> Option<QueueEntry> {
        let mut entry = self.entries.remove(&id)?;
        let timers = self.timers.of(entry.timer_set());
        timers.cancel(id, &mut entry.timer);
        self.classic_count -= usize::from(entry.is_classic());
        Some(entry)
    }

    pub(super) fn get(&self, id: QueueId) -> Option<&QueueEntry> {
        self.entries.get(&id)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &QueueEntry> {
        self.entries.values()
    }

    pub(super) fn classic_count(&self) -> usize {
        self.classic_count
    }

    #[inline]
    pub(super) fn dirty_count(&self) -> usize {
        self.dirty.len()
    }

    /// Notes that a queue has had its parts of the jobs below `job_number`, and returns the previous
    /// such number. That is 0 for a queue that is gone.
    pub(super) fn replace_next_job(&mut self, id: QueueId, job_number: u64) -> u64 {
        let entry = self.entries.get_mut(&id);
        entry.map_or(0, |entry| mem::replace(&mut entry.next_job, job_number))
    }

    pub(super) fn next_timeout(&self) -> Deadline {
        self.timers.next()
    }

    /// The only way to change a queue, so that no change can miss the next flush.
    #[inline]
    pub(super) fn mark_dirty(&mut self, id: QueueId) -> Option<&mut QueueEntry> {
        let entry = self.entries.get_mut(&id)?;
        entry.mark_dirty(&mut self.dirty, &self.policies);
        Some(entry)
    }

    /// Marks every queue as dirty, and returns them all.
    pub(super) fn mark_all_dirty(&mut self) -> impl Iterator<Item = &mut QueueEntry> {
        for entry in self.entries.values_mut() {
            entry.mark_dirty(&mut self.dirty, &self.policies);
        }
        self.entries.values_mut()
    }

    pub(super) fn add_policy_change(&mut self, change: Arc<PolicyChange>) {
        self.policies.add(change);
        for id in &self.dirty {
            if let Some(entry) = self.entries.get_mut(id) {
                entry.apply_policies(&self.policies);
            }
        }
    }

    /// Gives a queue the current policies, and marks it as dirty only if they change its settings.
    pub(super) fn apply_policies(&mut self, id: QueueId) {
        if let Some(entry) = self.entries.get_mut(&id)
            && entry.is_behind(&self.policies)
            && entry.apply_policies(&self.policies)
        {
            entry.mark_dirty(&mut self.dirty, &self.policies);
        }
    }

    pub(super) fn complete_policy_change(&mut self, change: &Arc<PolicyChange>) {
        self.policies.complete(change);
    }

    /// Marks as dirty the queues whose deadlines have come, as many as one turn can afford.
    pub(super) fn wake_due(&mut self, now: Now) {
        self.timers.for_each_due(now, |id, timers| {
            let entry = self.entries.get_mut(&id);
            let entry = entry.expect("a removed queue has no deadline");
            timers.cancel(id, &mut entry.timer);
            entry.mark_dirty(&mut self.dirty, &self.policies);
        });
    }

    /// Marks as dirty the queues that wait for the disk, if its state has changed.
    pub(super) fn wake_disk_waiters(&mut self, state: DiskState) {
        if self.disk_state != state {
            self.disk_state = state;
            for id in mem::take(&mut self.disk_waiters) {
                self.mark_dirty(id);
            }
        }
    }

    /// Visits the dirty queues, in the order in which they became so.
    #[inline]
    pub(super) fn visit_dirty(&mut self, mut visit: impl FnMut(&mut QueueEntry) -> AfterVisit) {
        let mut still_dirty_count = 0;
        for index in 0..self.dirty.len() {
            let id = self.dirty[index];
            let Some(entry) = self.entries.get_mut(&id) else {
                continue;
            };
            match visit(entry) {
                AfterVisit::StayDirty => {
                    self.dirty[still_dirty_count] = id;
                    still_dirty_count += 1;
                }
                AfterVisit::Sleep(wakeup) => {
                    entry.is_dirty = false;
                    let timers = self.timers.of(entry.timer_set());
                    timers.schedule(id, &mut entry.timer, wakeup.deadline);
                    if wakeup.awaits_disk {
                        self.disk_waiters.insert(id);
                    }
                }
                AfterVisit::Remove => self.remove(id),
            }
        }
        self.dirty.truncate(still_dirty_count);
    }

    pub(super) fn check_invariants(&self) {
        let classic_count = self.entries().filter(|entry| entry.is_classic()).count();
        assert_eq!(self.classic_count, classic_count);
        for (id, entry) in self.entries.iter() {
            debug_assert_eq!(entry.is_dirty, self.dirty.contains(id));
            entry.slot.check_invariants();
        }
    }
}

impl QueueEntry {
    pub(super) fn is_classic(&self) -> bool {
        matches!(self.slot, QueueSlot::Classic(_))
    }

    fn timer_set(&self) -> TimerSet {
        if self.is_classic() {
            TimerSet::Classic
        } else {
            TimerSet::Cluster
        }
    }

    #[inline]
    fn mark_dirty(&mut self, dirty: &mut Vec<QueueId>, policies: &PendingPolicies) {
        if !self.is_dirty {
            self.is_dirty = true;
            dirty.push(self.def.queue.id);
            if self.is_behind(policies) {
                self.apply_policies(policies);
            }
        }
    }

    #[inline]
    fn is_behind(&self, policies: &PendingPolicies) -> bool {
        self.policy_change_count != policies.change_count()
    }

    /// Returns whether the queue's settings have changed.
    #[cold]
    fn apply_policies(&mut self, policies: &PendingPolicies) -> bool {
        self.policy_change_count = policies.change_count();
        let Some(def) = policies.apply_to(&self.def) else {
            return false;
        };
        self.slot.change_settings(&def);
        self.def = def;
        true
    }
}
