//! The deadlines of one log's queues.
//!
//! Classic queues have their own set, and their own share of each turn. Otherwise thousands of them
//! in the middle of a purge or a mass expiry would delay the ticks of Raft groups.

use crate::base::{Deadline, Now, QueueId, Timers};

/// A classic queue's deadline usually starts a slice of bulk work.
const CLASSIC_TIMEOUTS_PER_TURN: usize = 64;
/// The deadlines of proxies and quorum queues are mostly cheap.
const CLUSTER_TIMEOUTS_PER_TURN: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) enum TimerSet {
    Classic,
    Cluster,
}

#[derive(Default)]
pub(super) struct QueueTimers {
    classic: Timers<QueueId>,
    cluster: Timers<QueueId>,
}

impl QueueTimers {
    #[inline]
    pub(super) fn of(&mut self, set: TimerSet) -> &mut Timers<QueueId> {
        match set {
            TimerSet::Classic => &mut self.classic,
            TimerSet::Cluster => &mut self.cluster,
        }
    }

    pub(super) fn next(&self) -> Deadline {
        self.classic.next().or(self.cluster.next())
    }

    /// Calls `wake` for as many due queues as one turn can afford. It must cancel the queue's
    /// timer.
    pub(super) fn for_each_due(
        &mut self,
        now: Now,
        mut wake: impl FnMut(QueueId, &mut Timers<QueueId>),
    ) {
        for (timers, limit) in [
            (&mut self.classic, CLASSIC_TIMEOUTS_PER_TURN),
            (&mut self.cluster, CLUSTER_TIMEOUTS_PER_TURN),
        ] {
            for _ in 0..limit {
                let Some(id) = timers.due(now) else {
                    break;
                };
                wake(id, timers);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{SteadyTime, TimerHandle};

    #[test]
    fn raft_tick_does_not_wait_behind_busy_classic_queues() {
        let mut timers = QueueTimers::default();
        let mut handles: Vec<_> = (0..=1000).map(|_| TimerHandle::default()).collect();
        for (number, handle) in (0..).zip(&mut handles) {
            let set = if number < 1000 {
                TimerSet::Classic
            } else {
                TimerSet::Cluster
            };
            let deadline = Deadline::steady(Some(SteadyTime(number)));
            timers.of(set).schedule(QueueId(number), handle, deadline);
        }

        let mut woken = Vec::new();
        timers.for_each_due(Now::from_millis(2000), |id, timers| {
            timers.cancel(id, &mut handles[id.0 as usize]);
            woken.push(id);
        });
        assert!(woken.contains(&QueueId(1000)));
        assert_eq!(woken.len(), CLASSIC_TIMEOUTS_PER_TURN + 1);
    }
}
