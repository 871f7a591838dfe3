//! The time limits on a busy channel whose client has closed it, or has gone.
//!
//! Its consumers are paused at once. They are not released yet, because acks may be among the
//! frames that wait, and the wait is usually a matter of milliseconds.

use std::time::Duration;

use crate::base::SteadyTime;

/// After this, other consumers get the channel's messages.
const RELEASE_AFTER: Duration = Duration::from_secs(2);
/// It outlasts the wait for a lease, so publishes that wait for one are settled first.
pub(super) const ABANDON_AFTER: Duration = Duration::from_secs(12);

/// Both limits count from the channel's last progress, so a long backlog of frames is carried out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Departure {
    progress_at: SteadyTime,
    next_step: Option<DepartureStep>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DepartureStep {
    /// Give the channel's messages back to their queues, and withdraw its request.
    Release,
    /// Stop waiting, and drop the frames that are left.
    Abandon,
}

impl Departure {
    pub(super) fn new(now: SteadyTime) -> Self {
        Self {
            progress_at: now,
            next_step: Some(DepartureStep::Release),
        }
    }

    /// The channel has gone on to later frames. What it waits for next gets the same treatment.
    pub(super) fn note_progress(&mut self, now: SteadyTime) {
        *self = Self::new(now);
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        let limit = match self.next_step? {
            DepartureStep::Release => RELEASE_AFTER,
            DepartureStep::Abandon => ABANDON_AFTER,
        };
        Some(self.progress_at + limit)
    }

    /// Returns each step once, when its time has come.
    pub(super) fn take_due_step(&mut self, now: SteadyTime) -> Option<DepartureStep> {
        if now < self.next_timeout()? {
            return None;
        }
        let step = self.next_step.take();
        if step == Some(DepartureStep::Release) {
            self.next_step = Some(DepartureStep::Abandon);
        }
        step
    }
}
