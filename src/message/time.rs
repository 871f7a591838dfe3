//! Wall-clock time as a value. State machines are told the time and never read it.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch. Deadlines use it so that they hold across a restart.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The time from `earlier` until this, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// This, or `other` if there is one and it is sooner.
    #[must_use]
    pub fn or_sooner(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| self.min(other))
    }

    /// The first time at which `delay` has surely passed, given that this one was rounded down.
    #[must_use]
    pub fn at_least(self, delay: Duration) -> Self {
        if delay.is_zero() {
            self
        } else {
            self + delay + Duration::from_millis(1)
        }
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(
            self.0
                .saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)),
        )
    }
}
