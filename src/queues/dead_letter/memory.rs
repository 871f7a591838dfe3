//! The bound on the memory that one shard's dead letters take on their way.
//!
//! A copy is *timely* until its confirm is overdue. Overdue copies are counted apart, so that a
//! target which hangs does not use up the budget of all the others.

use std::cell::Cell;
use std::rc::Rc;

/// A single dead letter may be larger. It then has the budget to itself.
pub(super) const BUDGET_BYTES: u64 = 8 << 20;
/// This much may wait for targets that do not confirm without taking from the budget.
const OVERDUE_ALLOWANCE_BYTES: u64 = 32 << 20;
/// The headers that a dead letter gains, and the bookkeeping for it.
const COPY_OVERHEAD_BYTES: u64 = 512;
/// The bookkeeping for one target, here and in its log.
const TARGET_BYTES: u64 = 128;

#[derive(Debug, Default)]
pub(super) struct MemoryBudget {
    usage: Rc<Usage>,
}

#[derive(Debug, Default)]
struct Usage {
    timely_bytes: Cell<u64>,
    overdue_bytes: Cell<u64>,
}

/// A part of the budget. It returns when it is dropped, so a queue that goes away leaks none.
#[derive(Debug)]
pub(super) struct Reservation {
    usage: Rc<Usage>,
    bytes: u64,
    is_overdue: bool,
}

/// What one copy of a dead letter takes.
pub(super) fn copy_bytes(weight_bytes: u32) -> u64 {
    u64::from(weight_bytes) + COPY_OVERHEAD_BYTES
}

impl MemoryBudget {
    /// There is always room while nothing timely is under way, so any size can leave in the end.
    pub(super) fn has_room(&self, bytes: u64) -> bool {
        let timely_bytes = self.usage.timely_bytes.get();
        let overdue_bytes = self.usage.overdue_bytes.get();
        let used_bytes = timely_bytes + overdue_bytes.saturating_sub(OVERDUE_ALLOWANCE_BYTES);
        timely_bytes == 0 || used_bytes + bytes <= BUDGET_BYTES
    }

    /// It does not check for room.
    pub(super) fn reserve(&self, bytes: u64) -> Reservation {
        self.usage.timely_bytes.update(|used| used + bytes);
        Reservation {
            usage: self.usage.clone(),
            bytes,
            is_overdue: false,
        }
    }
}

impl Reservation {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn split_off(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self {
            usage: self.usage.clone(),
            bytes,
            is_overdue: self.is_overdue,
        }
    }

    /// Grows by the cost of a fan-out, which is known only after routing. That may overdraw the
    /// budget.
    pub(super) fn add_targets(&mut self, count: usize) {
        let bytes = count as u64 * TARGET_BYTES;
        self.bytes += bytes;
        self.counter().update(|used| used + bytes);
    }

    pub(super) fn mark_overdue(&mut self) {
        self.counter().update(|used| used - self.bytes);
        self.is_overdue = true;
        self.counter().update(|used| used + self.bytes);
    }

    fn counter(&self) -> &Cell<u64> {
        if self.is_overdue {
            &self.usage.overdue_bytes
        } else {
            &self.usage.timely_bytes
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.counter().update(|used| used - self.bytes);
    }
}
