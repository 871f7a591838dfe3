//! The two clocks of a node. Every thread reads them through [`Clock`], so that a simulation can
//! bring its own.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

pub trait Clock: Send + Sync {
    /// The time since some fixed moment. It never steps and never goes back.
    fn steady(&self) -> Duration;

    /// The time of day, which may be stepped in either direction at any moment.
    fn since_epoch(&self) -> Duration;
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SystemClock;

impl Clock for SystemClock {
    /// Unlike the monotonic clock, this one counts the time for which the machine was suspended.
    /// A lease must run out during that time too.
    fn steady(&self) -> Duration {
        let time = clock_gettime(ClockId::Boottime);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn since_epoch(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}
