//! Bounds the memory of half-received messages and open transactions on one shard.
//!
//! Within the budget everyone is read. Over it, only those below a fair share are, and the one that holds the most, so
//! that it can finish. Those that hold more than a share and have stalled are closed.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;

use crate::base::SteadyTime;

const MIN_BUDGET_BYTES: usize = 64 << 20;
const MIN_SHARE_BYTES: usize = 128 << 10;
/// A connection has stalled if what it holds has changed by less than this within [`PATIENCE`].
const PROGRESS_BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct ReassemblyBudget {
    budget_bytes: usize,
    total_bytes: usize,
    by_serial: HashMap<u64, Usage>,
    by_size: BTreeSet<(usize, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    bytes: usize,
    /// When it last made progress, and what it held then.
    last_progress: (SteadyTime, usize),
}

impl ReassemblyBudget {
    pub(crate) fn new(max_message_bytes: u64) -> Self {
        let budget_bytes = MIN_BUDGET_BYTES.max(2 * max_message_bytes as usize);
        Self {
            budget_bytes,
            total_bytes: 0,
            by_serial: HashMap::default(),
            by_size: BTreeSet::new(),
        }
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.total_bytes > self.budget_bytes
    }

    /// The most that one connection may hold, over all its channels.
    pub(crate) fn limit_bytes(&self) -> usize {
        2 * self.budget_bytes
    }

    pub(crate) fn set(&mut self, serial: u64, bytes: usize, now: SteadyTime) {
        let before = self.by_serial.remove(&serial);
        if let Some(before) = before {
            self.by_size.remove(&(before.bytes, serial));
            self.total_bytes -= before.bytes;
        }
        if bytes != 0 {
            let last = before
                .map(|before| before.last_progress)
                .filter(|(_, then)| bytes.abs_diff(*then) < PROGRESS_BYTES);
            self.by_serial.insert(
                serial,
                Usage {
                    bytes,
                    last_progress: last.unwrap_or((now, bytes)),
                },
            );
            self.by_size.insert((bytes, serial));
            self.total_bytes += bytes;
        }
    }

    pub(crate) fn admits(&self, serial: u64) -> bool {
        !self.is_over_budget()
            || self
                .by_serial
                .get(&serial)
                .is_none_or(|holding| holding.bytes < self.share_bytes())
            || self
                .by_size
                .last()
                .is_some_and(|&(_, leader)| leader == serial)
    }

    /// Admits a connection that was kept waiting, if it can. That wait was no stall of its own, so its time starts again.
    pub(crate) fn readmit(&mut self, serial: u64, now: SteadyTime) -> bool {
        let is_admitted = self.admits(serial);
        if let Some(holding) = self.by_serial.get_mut(&serial).filter(|_| is_admitted) {
            holding.last_progress.0 = now;
        }
        is_admitted
    }

    /// The connections that hold more than a fair share while the shard is over its budget, and have stalled.
    pub(crate) fn stalled_connections(&self, now: SteadyTime) -> Vec<u64> {
        let large = self
            .by_size
            .range((self.share_bytes(), 0)..)
            .map(|&(_, serial)| serial);
        large
            .filter(|serial| {
                self.is_over_budget()
                    && now.since(self.by_serial[serial].last_progress.0) >= PATIENCE
            })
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
        reassembly.set(1, 40 << 20, SteadyTime(0));
        reassembly.set(2, 41 << 20, SteadyTime(0));
        assert!(!reassembly.readmit(1, SteadyTime(5000)));
        assert!(reassembly.readmit(2, SteadyTime(5000)));
        assert_eq!(reassembly.stalled_connections(SteadyTime(5999)), [1]);
        assert_eq!(reassembly.stalled_connections(SteadyTime(6000)), [1, 2]);
    }

    #[test]
    fn over_budget_only_the_leader_and_the_small_are_read() {
        let mut reassembly = ReassemblyBudget::new(0);
        (1..=8)
            .for_each(|serial| reassembly.set(serial, (8 << 20) - serial as usize, SteadyTime(0)));
        assert!((1..=9).all(|serial| reassembly.admits(serial)));

        reassembly.set(9, 1 << 20, SteadyTime(0));
        assert_eq!(
            (1..=10)
                .filter(|&serial| reassembly.admits(serial))
                .collect::<Vec<_>>(),
            [1, 9, 10]
        );
        reassembly.set(7, (8 << 20) - 100, SteadyTime(900));
        reassembly.set(8, (8 << 20) - PROGRESS_BYTES * 2, SteadyTime(900));
        assert_eq!(
            reassembly.stalled_connections(SteadyTime(1000)),
            [7, 6, 5, 4, 3, 2, 1]
        );

        reassembly.set(1, 0, SteadyTime(1000));
        assert!(reassembly.admits(2) && reassembly.admits(8));
    }
}
