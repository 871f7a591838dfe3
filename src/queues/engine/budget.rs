//! The bound on the work that queues do in one turn of their shard.
//!
//! Every loop over many messages spends from a [`WorkBudget`], and stops when that is empty. So a
//! mass expiry, a purge or a new length limit never keeps the shard from its other clients.

/// What all queues share in one turn. A step is about the work of moving one index entry.
pub(crate) const TURN_STEPS: u32 = 4096;
/// What a request or a queue may always do, so that small jobs never wait for large ones.
pub(crate) const MINIMUM_STEPS: u32 = 32;

/// A count of steps. A shard makes one for each turn, and passes it to each queue that it advances.
#[derive(Debug)]
pub struct WorkBudget {
    steps: u32,
}

impl WorkBudget {
    pub fn for_turn() -> Self {
        Self { steps: TURN_STEPS }
    }

    /// What one request may do as it is handled. The rest is left for `Queue::advance`.
    pub(super) fn for_request() -> Self {
        Self {
            steps: MINIMUM_STEPS,
        }
    }

    /// Splits off one queue's share: half of what is left, so that later queues get some too. Every
    /// queue gets [`MINIMUM_STEPS`], even from an empty budget.
    pub(crate) fn take_slice(&mut self) -> Self {
        let steps = MINIMUM_STEPS.max(self.steps / 2);
        self.spend(steps);
        Self { steps }
    }

    /// Returns the unused part of a slice.
    pub(crate) fn give_back(&mut self, slice: Self) {
        self.steps += slice.steps;
    }

    #[inline]
    pub(crate) fn has_steps(&self) -> bool {
        self.steps > 0
    }

    #[inline]
    pub(crate) fn spend(&mut self, steps: u32) {
        self.steps = self.steps.saturating_sub(steps);
    }

    /// Calls `step` until it returns false, which means that it found no work, or the budget is
    /// spent.
    #[inline]
    pub(crate) fn repeat(&mut self, mut step: impl FnMut() -> bool) {
        while self.has_steps() && step() {
            self.steps -= 1;
        }
    }
}
