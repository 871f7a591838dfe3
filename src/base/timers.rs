//! When each of a shard's connections or queues next needs attention.
//!
//! A deadline that moves later is left where it is. Waking early does no harm, and a busy
//! owner then seldom touches the sets.

use std::collections::BTreeSet;

use super::{Deadline, Now, SteadyTime, Timestamp};

#[derive(Debug)]
pub(crate) struct Timers<K> {
    steady: BTreeSet<(SteadyTime, K)>,
    wall: BTreeSet<(Timestamp, K)>,
}

/// The deadline that is scheduled for one owner. The owner keeps it.
#[derive(Debug, Default)]
pub(crate) struct TimerHandle(Deadline);

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self {
            steady: BTreeSet::new(),
            wall: BTreeSet::new(),
        }
    }
}

impl<K: Copy + Ord> Timers<K> {
    pub(crate) fn next(&self) -> Deadline {
        Deadline {
            steady: self.steady.first().map(|&(time, _)| time),
            wall: self.wall.first().map(|&(time, _)| time),
        }
    }

    /// Makes `key` due at `deadline`, unless it is due sooner already.
    pub(crate) fn schedule(&mut self, key: K, handle: &mut TimerHandle, deadline: Deadline) {
        let sooner = handle.0.or(deadline);
        if sooner == handle.0 {
            return;
        }
        self.cancel(key, handle);
        handle.0 = sooner;
        if let Some(time) = sooner.steady {
            self.steady.insert((time, key));
        }
        if let Some(time) = sooner.wall {
            self.wall.insert((time, key));
        }
    }

    pub(crate) fn cancel(&mut self, key: K, handle: &mut TimerHandle) {
        if let Some(time) = handle.0.steady.take() {
            self.steady.remove(&(time, key));
        }
        if let Some(time) = handle.0.wall.take() {
            self.wall.remove(&(time, key));
        }
    }

    /// An owner whose time has come. It stays until its timer is cancelled. Timeouts come before
    /// times of day, so that a mass expiry cannot put off a heartbeat.
    pub(crate) fn due(&self, now: Now) -> Option<K> {
        match (self.steady.first(), self.wall.first()) {
            (Some(&(time, key)), _) if time <= now.steady => Some(key),
            (_, Some(&(time, key))) if time <= now.wall => Some(key),
            _ => None,
        }
    }
}
