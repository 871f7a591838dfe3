//! Decides when to ask the kernel about a client's socket, because reads and writes reveal nothing.
//!
//! That happens in two cases. While a socket is not read, its end of file is not seen and missed
//! heartbeats do not count. While a socket is full, a slow reader looks like one that has stopped.

use std::time::Duration;

use crate::base::SteadyTime;
use crate::runtime::PeerState;

const INTERVAL: Duration = Duration::from_millis(500);
/// A pause shorter than this is ordinary flow control, and sends the client nothing.
const LONG_PAUSE: Duration = Duration::from_secs(1);
/// A reader has stalled if it takes less than this within [`STALL_TIMEOUT`].
const PROGRESS_BYTES: u64 = 64 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Probe {
    due_at: Option<SteadyTime>,
    /// When the broker stopped reading the socket. `None` while it reads.
    paused_at: Option<SteadyTime>,
    /// The client's last progress in reading. It is tracked while large messages wait for it.
    progress: Option<Progress>,
}

#[derive(Clone, Copy, Debug)]
struct Progress {
    at: SteadyTime,
    acked_bytes: u64,
}

impl Probe {
    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.due_at
    }

    pub(super) fn set_paused(&mut self, is_paused: bool, now: SteadyTime) {
        if is_paused {
            self.paused_at.get_or_insert(now);
            self.due_at.get_or_insert(now + INTERVAL);
        } else {
            self.paused_at = None;
        }
    }

    pub(super) fn set_sending_large(&mut self, is_sending: bool, now: SteadyTime) {
        if is_sending {
            self.due_at.get_or_insert(now + INTERVAL);
        } else {
            self.progress = None;
        }
    }

    /// Clears the timer if it is due, and returns whether it was. The setters start it again.
    pub(super) fn take_due(&mut self, now: SteadyTime) -> bool {
        self.due_at.take_if(|due_at| *due_at <= now).is_some()
    }

    pub(super) fn is_long_pause(&self, now: SteadyTime) -> bool {
        self.paused_at
            .is_some_and(|paused_at| now.since(paused_at) >= LONG_PAUSE)
    }

    pub(super) fn record_progress(&mut self, peer: PeerState, now: SteadyTime) {
        let acked_bytes = peer.acked_bytes;
        let has_progressed = |last: Progress| acked_bytes >= last.acked_bytes + PROGRESS_BYTES;
        if self.progress.is_none_or(has_progressed) {
            self.progress = Some(Progress {
                at: now,
                acked_bytes,
            });
        }
    }

    pub(super) fn has_stalled(&self, now: SteadyTime) -> bool {
        self.progress
            .is_some_and(|last| now.since(last.at) >= STALL_TIMEOUT)
    }
}
