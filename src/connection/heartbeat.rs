//! When to show the client that the broker is alive, and when to conclude that the client is not.

use std::time::Duration;

use crate::message::SteadyTime;

/// A blocked client is not read, so only a write shows that it has gone. It gets one this often, whatever was agreed.
const BLOCKED_PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Heartbeat {
    /// The agreed timeout, if there is one.
    pub timeout: Option<Duration>,
    pub heard_at: SteadyTime,
    pub spoke_at: SteadyTime,
}

impl Heartbeat {
    pub fn new(now: SteadyTime) -> Self {
        Self {
            timeout: None,
            heard_at: now,
            spoke_at: now,
        }
    }

    pub fn speak_at(&self, is_blocked: bool) -> Option<SteadyTime> {
        let intervals = self.timeout.map(|timeout| timeout / 2).into_iter();
        intervals
            .chain(is_blocked.then_some(BLOCKED_PROBE_INTERVAL))
            .min()
            .map(|interval| self.spoke_at + interval)
    }

    /// A client may wait a whole timeout between beats and be late besides. RabbitMQ too allows it up to three.
    pub fn give_up_at(&self) -> Option<SteadyTime> {
        self.timeout.map(|timeout| self.heard_at + timeout * 3)
    }
}
