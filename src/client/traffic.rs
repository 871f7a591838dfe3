//! Counts the bytes of one connection, for itself and for its vhost.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{Counter, SharedCounters, SteadyTime};

/// All shards write to a vhost's counters, so a connection does that only this often.
const SHARE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TrafficCounts {
    pub(crate) received_bytes: u64,
    pub(crate) sent_bytes: u64,
    pub(crate) read_count: u64,
    pub(crate) write_count: u64,
}

/// When it is dropped, the vhost gets the bytes that it still lacks.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) counts: TrafficCounts,
    vhost: Option<Box<VhostShare>>,
}

#[derive(Debug)]
struct VhostShare {
    counters: Arc<SharedCounters>,
    /// What the vhost has been given.
    shared: TrafficCounts,
    due_at: SteadyTime,
}

impl Traffic {
    #[inline]
    pub(crate) fn count_read(&mut self, bytes: usize) {
        self.counts.received_bytes += bytes as u64;
        self.counts.read_count += 1;
    }

    #[inline]
    pub(crate) fn count_write(&mut self, bytes: usize) {
        self.counts.sent_bytes += bytes as u64;
        self.counts.write_count += 1;
    }

    /// Adds the latest bytes to the vhost's counters, if that is due. `find_vhost` is called until
    /// it has returned those.
    #[inline]
    pub(crate) fn share(
        &mut self,
        now: SteadyTime,
        find_vhost: impl FnOnce() -> Option<Arc<SharedCounters>>,
    ) {
        match &mut self.vhost {
            Some(vhost) if now < vhost.due_at => {}
            Some(vhost) => {
                vhost.due_at = now + SHARE_INTERVAL;
                vhost.catch_up(self.counts);
            }
            None => {
                self.vhost = find_vhost().map(|counters| {
                    Box::new(VhostShare {
                        counters,
                        shared: TrafficCounts::default(),
                        due_at: now,
                    })
                });
            }
        }
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        if let Some(vhost) = &mut self.vhost {
            vhost.catch_up(self.counts);
        }
    }
}

impl VhostShare {
    fn catch_up(&mut self, counts: TrafficCounts) {
        let received_bytes = counts.received_bytes - self.shared.received_bytes;
        let sent_bytes = counts.sent_bytes - self.shared.sent_bytes;
        self.counters.add(Counter::ReceivedBytes, received_bytes);
        self.counters.add(Counter::SentBytes, sent_bytes);
        self.shared = counts;
    }
}
