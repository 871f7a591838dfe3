//! The bound on the routing that a shard does in one turn.
//!
//! An ordinary message is routed within its [`FREE_STEPS`], and never touches the budget. So those
//! who route cheaply are never held up by those who do not.

use super::{Progress, Steps};

/// What any message may take. It is of the order of the work of parsing and queueing one.
pub(crate) const FREE_STEPS: Steps = Steps(32);
/// What all publishers of a shard share in one turn.
const TURN_STEPS: u64 = 16_384;
/// What a publisher gets in each turn, even from an empty budget.
const MINIMUM_STEPS: u64 = 256;

/// A shard has one, and [renews](Self::renew) it at the start of each turn.
#[derive(Debug)]
pub struct RoutingBudget {
    turn: u64,
    steps_left: u64,
}

/// What one publisher has taken from the [`RoutingBudget`].
#[derive(Debug, Default)]
pub(crate) struct RoutingShare {
    turn: u64,
    /// In that turn.
    steps_used: u64,
}

/// One publisher's access to the budget.
pub(crate) struct Allowance<'a> {
    pub(crate) budget: &'a mut RoutingBudget,
    pub(crate) share: &'a mut RoutingShare,
}

impl Default for RoutingBudget {
    fn default() -> Self {
        Self {
            turn: 0,
            steps_left: TURN_STEPS,
        }
    }
}

impl RoutingBudget {
    #[inline]
    pub fn renew(&mut self) {
        self.turn += 1;
        self.steps_left = TURN_STEPS;
    }
}

impl Allowance<'_> {
    /// Gives `work` the steps that the publisher may still take in this turn, and charges those
    /// that it uses. A publisher gets half of what the others have left, so that later ones get
    /// some too.
    pub(crate) fn spend(self, work: impl FnOnce(&mut Steps) -> Progress) -> Progress {
        let Self { budget, share } = self;
        if share.turn != budget.turn {
            share.turn = budget.turn;
            share.steps_used = 0;
        }
        let half = (budget.steps_left + share.steps_used) / 2;
        let granted = half.max(MINIMUM_STEPS).saturating_sub(share.steps_used);
        if granted == 0 {
            return Progress::Paused;
        }
        let mut steps = Steps(granted);
        let progress = work(&mut steps);
        let used = granted - steps.0;
        share.steps_used += used;
        budget.steps_left = budget.steps_left.saturating_sub(used);
        progress
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spends `count` steps at a time until none are left, and returns how many it got.
    fn take_all(budget: &mut RoutingBudget, share: &mut RoutingShare, count: u64) -> u64 {
        let mut taken = 0;
        loop {
            let progress = Allowance { budget, share }.spend(|steps| {
                taken += steps.0.min(count);
                steps.spend(count as usize);
                Progress::Done
            });
            if progress == Progress::Paused {
                return taken;
            }
        }
    }

    #[test]
    fn each_publisher_gets_half_of_what_is_left_and_at_least_the_minimum() {
        let mut budget = RoutingBudget::default();
        let mut shares: Vec<_> = (0..20).map(|_| RoutingShare::default()).collect();
        for count in [100, TURN_STEPS] {
            budget.renew();
            let taken: Vec<_> = shares
                .iter_mut()
                .map(|share| take_all(&mut budget, share, count))
                .collect();
            assert_eq!(taken[..2], [TURN_STEPS / 2, TURN_STEPS / 4]);
            assert_eq!(taken[19], MINIMUM_STEPS);
        }
    }
}
