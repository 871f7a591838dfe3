//! When to show the client that the broker is alive, and when to conclude that the client is not.

use std::time::Duration;

use crate::base::SteadyTime;

/// A client that is not read gets a heartbeat this often, whatever was agreed. Its FIN may be stuck
/// behind its unread data, and then only a write makes its host say that it has gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// For how long the host of a client without heartbeats may leave data unacknowledged.
const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Heartbeat {
    /// The agreed timeout, if there is one.
    pub(crate) timeout: Option<Duration>,
    pub(crate) heard_at: SteadyTime,
    pub(crate) spoke_at: SteadyTime,
}

impl Heartbeat {
    pub(crate) fn new(now: SteadyTime) -> Self {
        Self {
            timeout: None,
            heard_at: now,
            spoke_at: now,
        }
    }

    pub(crate) fn speak_at(&self) -> Option<SteadyTime> {
        self.timeout.map(|timeout| self.spoke_at + timeout / 2)
    }

    pub(crate) fn probe_at(&self) -> SteadyTime {
        self.spoke_at + PROBE_INTERVAL
    }

    pub(crate) fn give_up_at(&self) -> Option<SteadyTime> {
        self.timeout.map(|_| self.heard_at + self.silence_limit())
    }

    /// A client may wait a whole timeout between beats and be late besides. RabbitMQ too allows it up to three.
    pub(crate) fn silence_limit(&self) -> Duration {
        self.timeout
            .map_or(DEFAULT_SILENCE_LIMIT, |timeout| timeout * 3)
    }
}
