//! Bounds the memory of half-received messages and open transactions on one shard.
//!
//! Within the budget, every connection is read. Over it, only those that hold less than a fair
//! share are, and also the one that holds the most, so that one message can always be completed.
//! A connection that holds more than a share and has stalled is closed.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;

use crate::base::SteadyTime;

const MIN_BUDGET_BYTES: usize = 64 << 20;
const MIN_SHARE_BYTES: usize = 128 << 10;
/// A connection has stalled if its usage changes by less than this within [`STALL_TIMEOUT`].
const PROGRESS_BYTES: usize = 64 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct ReassemblyBudget {
    budget_bytes: usize,
    total_bytes: usize,
    /// The connections that hold anything, by their serial.
    by_serial: HashMap<u64, Usage>,
    /// The same connections, as `(bytes, serial)`.
    by_size: BTreeSet<(usize, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    bytes: usize,
    last_progress: Progress,
}

/// When a connection last made progress, and how much it held then.
#[derive(Clone, Copy, Debug)]
struct Progress {
    at: SteadyTime,
    bytes: usize,
}

impl ReassemblyBudget {
    pub(super) fn new(max_message_bytes: u64) -> Self {
        let budget_bytes = MIN_BUDGET_BYTES.max(2 * max_message_bytes as usize);
        Self {
            budget_bytes,
            total_bytes: 0,
            by_serial: HashMap::default(),
            by_size: BTreeSet::new(),
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        self.total_bytes > self.budget_bytes
    }

    /// The most that one connection may hold, over all its channels.
    pub(super) fn connection_limit_bytes(&self) -> usize {
        2 * self.budget_bytes
    }

    pub(super) fn set_usage(&mut self, serial: u64, bytes: usize, now: SteadyTime) {
        let before = self.by_serial.remove(&serial);
        if let Some(before) = before {
            self.by_size.remove(&(before.bytes, serial));
            self.total_bytes -= before.bytes;
        }
        if bytes == 0 {
            return;
        }
        let last_progress = match before.map(|before| before.last_progress) {
            Some(last) if bytes.abs_diff(last.bytes) < PROGRESS_BYTES => last,
            _ => Progress { at: now, bytes },
        };
        self.by_serial.insert(
            serial,
            Usage {
                bytes,
                last_progress,
            },
        );
        self.by_size.insert((bytes, serial));
        self.total_bytes += bytes;
    }

    /// Whether the connection may be read.
    pub(super) fn admits(&self, serial: u64) -> bool {
        if !self.is_over_budget() {
            return true;
        }
        let Some(usage) = self.by_serial.get(&serial) else {
            return true;
        };
        let is_largest = self.by_size.last() == Some(&(usage.bytes, serial));
        usage.bytes < self.share_bytes() || is_largest
    }

    /// Admits a connection that was kept waiting, if it can. The wait was not the client's doing,
    /// so its stall timeout starts again.
    pub(super) fn try_readmit(&mut self, serial: u64, now: SteadyTime) -> bool {
        if !self.admits(serial) {
            return false;
        }
        if let Some(usage) = self.by_serial.get_mut(&serial) {
            usage.last_progress.at = now;
        }
        true
    }

    /// The stalled connections that hold more than a fair share, if the budget is exceeded.
    pub(super) fn stalled_connections(&self, now: SteadyTime) -> Vec<u64> {
        if !self.is_over_budget() {
            return Vec::new();
        }
        self.by_size
            .range((self.share_bytes(), 0)..)
            .map(|&(_, serial)| serial)
            .filter(|serial| now.since(self.by_serial[serial].last_progress.at) >= STALL_TIMEOUT)
            .collect()
    }

    fn share_bytes(&self) -> usize {
        MIN_SHARE_BYTES.max(self.budget_bytes / self.by_serial.len().max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_spent_waiting_for_room_is_no_stall() {
        let mut reassembly = ReassemblyBudget::new(0);
        reassembly.set_usage(1, 40 << 20, SteadyTime(0));
        reassembly.set_usage(2, 41 << 20, SteadyTime(0));
        assert!(!reassembly.try_readmit(1, SteadyTime(5000)));
        assert!(reassembly.try_readmit(2, SteadyTime(5000)));
        assert_eq!(reassembly.stalled_connections(SteadyTime(5999)), [1]);
        assert_eq!(reassembly.stalled_connections(SteadyTime(6000)), [1, 2]);
    }

    #[test]
    fn over_budget_only_the_largest_and_the_small_are_read() {
        let mut reassembly = ReassemblyBudget::new(0);
        for serial in 1..=8 {
            reassembly.set_usage(serial, (8 << 20) - serial as usize, SteadyTime(0));
        }
        assert!((1..=9).all(|serial| reassembly.admits(serial)));

        reassembly.set_usage(9, 1 << 20, SteadyTime(0));
        assert_eq!(
            (1..=10)
                .filter(|&serial| reassembly.admits(serial))
                .collect::<Vec<_>>(),
            [1, 9, 10]
        );
        reassembly.set_usage(7, (8 << 20) - 100, SteadyTime(900));
        reassembly.set_usage(8, (8 << 20) - PROGRESS_BYTES * 2, SteadyTime(900));
        assert_eq!(
            reassembly.stalled_connections(SteadyTime(1000)),
            [7, 6, 5, 4, 3, 2, 1]
        );

        reassembly.set_usage(1, 0, SteadyTime(1000));
        assert!(reassembly.admits(2) && reassembly.admits(8));
    }
}
