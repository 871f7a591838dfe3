//! Finds out about a client that reading and writing say nothing about.
//!
//! A socket that is not read never shows its end of file, and its missed heartbeats do not count.
//! A socket that is full shows nothing of a slow reader's progress for a long time. So while either
//! lasts, the kernel is asked at intervals.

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
pub(crate) struct Probe {
    due_at: Option<SteadyTime>,
    /// Since when the socket has not been read, if it is not.
    paused_at: Option<SteadyTime>,
    /// The reader's last progress, while large messages wait for it.
    progress: Option<Progress>,
}

#[derive(Clone, Copy, Debug)]
struct Progress {
    at: SteadyTime,
    acked_bytes: u64,
}

impl Probe {
    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.due_at
    }

    pub(crate) fn set_paused(&mut self, is_paused: bool, now: SteadyTime) {
        if is_paused {
            self.paused_at.get_or_insert(now);
            self.due_at.get_or_insert(now + INTERVAL);
        } else {
            self.paused_at = None;
        }
    }

    pub(crate) fn set_sending_large(&mut self, is_sending: bool, now: SteadyTime) {
        if is_sending {
            self.due_at.get_or_insert(now + INTERVAL);
        } else {
            self.progress = None;
        }
    }

    /// Returns whether it is time to ask the kernel. The setters schedule the next time.
    pub(crate) fn take_due(&mut self, now: SteadyTime) -> bool {
        self.due_at.take_if(|due_at| *due_at <= now).is_some()
    }

    pub(crate) fn is_long_pause(&self, now: SteadyTime) -> bool {
        self.paused_at
            .is_some_and(|paused_at| now.since(paused_at) >= LONG_PAUSE)
    }

    pub(crate) fn note_progress(&mut self, peer: PeerState, now: SteadyTime) {
        let acked_bytes = peer.acked_bytes;
        let has_progressed = |last: Progress| acked_bytes >= last.acked_bytes + PROGRESS_BYTES;
        if self.progress.is_none_or(has_progressed) {
            self.progress = Some(Progress {
                at: now,
                acked_bytes,
            });
        }
    }

    pub(crate) fn has_stalled(&self, now: SteadyTime) -> bool {
        self.progress
            .is_some_and(|last| now.since(last.at) >= STALL_TIMEOUT)
    }
}
