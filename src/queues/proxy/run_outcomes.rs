//! What has become of each publish of a run.

use std::iter;
use std::ops::Range;

use crate::queues::confirms::PublishOutcome;
use crate::queues::packed_run::RunMask;

/// Each publish counts as acked until a worse outcome is recorded for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RunOutcomes {
    nacked: RunMask,
    unreachable: RunMask,
}

impl RunOutcomes {
    /// The publishes with these indexes are nacked.
    pub(crate) fn with_nacks<'a>(indexes: impl IntoIterator<Item = &'a usize>) -> Self {
        let mut outcomes = Self::default();
        for &index in indexes {
            outcomes.record(RunMask::of(index..index + 1), PublishOutcome::Nack);
        }
        outcomes
    }

    #[inline]
    pub(super) fn record(&mut self, publishes: RunMask, outcome: PublishOutcome) {
        match outcome {
            PublishOutcome::Ack => {}
            PublishOutcome::Nack => self.nacked.add(publishes),
            PublishOutcome::Unreachable => self.unreachable.add(publishes),
        }
    }

    /// Keeps the worse outcome of each publish.
    #[inline]
    pub(super) fn merge(&mut self, other: Self) {
        self.nacked.add(other.nacked);
        self.unreachable.add(other.unreachable);
    }

    /// Cuts the first `count` publishes into the longest spans that have one outcome.
    pub(crate) fn spans(
        self,
        count: usize,
    ) -> impl Iterator<Item = (Range<usize>, PublishOutcome)> {
        let mut rest = 0..count;
        iter::from_fn(move || {
            let start = rest.clone().next()?;
            let outcome = self.of(start);
            rest.start = if self == Self::default() {
                count
            } else {
                let next_start = rest.clone().find(|&index| self.of(index) != outcome);
                next_start.unwrap_or(count)
            };
            Some((start..rest.start, outcome))
        })
    }

    #[inline]
    fn of(self, index: usize) -> PublishOutcome {
        if self.unreachable.contains(index) {
            PublishOutcome::Unreachable
        } else {
            PublishOutcome::from_accepted(!self.nacked.contains(index))
        }
    }
}
