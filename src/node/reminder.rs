//! Paces the log lines that say what a starting node is waiting for.

use std::time::Duration;

use crate::base::SteadyTime;

/// A start that is quicker than this logs no reminder.
const FIRST_DELAY: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Reminder {
    due_at: SteadyTime,
}

impl Reminder {
    pub(super) fn new(now: SteadyTime) -> Self {
        Self {
            due_at: now + FIRST_DELAY,
        }
    }

    /// Returns whether a line is due, and if so schedules the next.
    pub(super) fn take_if_due(&mut self, now: SteadyTime) -> bool {
        let is_due = now >= self.due_at;
        if is_due {
            self.due_at = now + INTERVAL;
        }
        is_due
    }
}
