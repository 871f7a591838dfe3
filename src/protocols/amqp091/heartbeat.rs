//! When to send the peer a heartbeat, and when to conclude from its silence that it is dead.

use std::time::Duration;

use crate::base::SteadyTime;

/// A client that is not read gets a heartbeat this often, whatever was agreed. Its FIN may be stuck
/// behind its unread data, and then only a write makes its host say that it has gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// For how long the host of a client without heartbeats may leave data unacknowledged.
const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// Any traffic counts as a heartbeat, in either direction.
#[derive(Debug)]
pub(super) struct Heartbeat {
    /// `None` until the connection is open, and if the client has turned heartbeats off.
    timeout: Option<Duration>,
    last_received_at: SteadyTime,
    last_sent_at: SteadyTime,
}

impl Heartbeat {
    pub(super) fn new(now: SteadyTime) -> Self {
        Self {
            timeout: None,
            last_received_at: now,
            last_sent_at: now,
        }
    }

    /// Takes the timeout from `connection.tune-ok`, where 0 turns heartbeats off.
    pub(super) fn set_timeout(&mut self, seconds: u16) {
        self.timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
    }

    /// Starts the silence limit again.
    pub(super) fn mark_peer_alive(&mut self, now: SteadyTime) {
        self.last_received_at = now;
    }

    pub(super) fn mark_sent(&mut self, now: SteadyTime) {
        self.last_sent_at = now;
    }

    pub(super) fn is_send_due(&self, now: SteadyTime) -> bool {
        self.send_at().is_some_and(|time| time <= now)
    }

    pub(super) fn is_probe_due(&self, now: SteadyTime) -> bool {
        self.last_sent_at + PROBE_INTERVAL <= now
    }

    pub(super) fn is_peer_dead(&self, now: SteadyTime) -> bool {
        self.give_up_at().is_some_and(|time| time <= now)
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        Some(self.send_at()?.min(self.give_up_at()?))
    }

    /// A client may wait a whole timeout between heartbeats and be late besides. RabbitMQ too
    /// allows it up to three.
    #[inline]
    pub(super) fn silence_limit(&self) -> Duration {
        self.timeout
            .map_or(DEFAULT_SILENCE_LIMIT, |timeout| timeout.saturating_mul(3))
    }

    fn send_at(&self) -> Option<SteadyTime> {
        self.timeout.map(|timeout| self.last_sent_at + timeout / 2)
    }

    fn give_up_at(&self) -> Option<SteadyTime> {
        self.timeout
            .map(|_| self.last_received_at + self.silence_limit())
    }
}
