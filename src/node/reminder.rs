//! Paces a log line that is repeated for as long as its cause lasts.

use std::time::Duration;

use crate::base::SteadyTime;

/// A cause that is over sooner than this is not logged.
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
