//! The time of day as of start-up, carried forward steadily. Setting the system's clock fires no deadline early.

use std::time::{Duration, Instant, SystemTime};

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    started_since_epoch: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            started_since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn since_epoch(&self) -> Duration {
        self.started_since_epoch + self.uptime()
    }
}
