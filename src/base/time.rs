//! Time as a value. State machines are told the time and never read it.
//!
//! There are two clocks. The system clock gives the time of day, which an operator or NTP may step
//! in either direction. It is used for what must hold across a restart or a failover: when a
//! message was enqueued, expires or is released. The steady clock only moves forward, and is used
//! for every timeout.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::clock::Clock;

/// A reading of the system clock, in milliseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub u64);

/// A reading of the steady clock, in milliseconds. All threads of a node share that clock. It means
/// nothing to another node or after a restart, so it is never stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SteadyTime(pub u64);

/// The arithmetic that both kinds of reading share.
macro_rules! millisecond_arithmetic {
    ($time:ty) => {
        impl $time {
            /// The time from `earlier` until this, or zero if it is not earlier.
            pub fn since(self, earlier: Self) -> Duration {
                Duration::from_millis(self.0.saturating_sub(earlier.0))
            }

            /// This, or `other` if there is one and it is sooner.
            #[must_use]
            pub fn or_sooner(self, other: Option<Self>) -> Self {
                other.map_or(self, |other| self.min(other))
            }

            /// The first time at which `delay` has surely passed, given that this one was rounded
            /// down.
            #[must_use]
            pub fn at_least(self, delay: Duration) -> Self {
                if delay.is_zero() {
                    self
                } else {
                    self + delay + Duration::from_millis(1)
                }
            }
        }

        impl Add<Duration> for $time {
            type Output = Self;

            fn add(self, duration: Duration) -> Self {
                let millis = duration.as_millis().try_into().unwrap_or(u64::MAX);
                Self(self.0.saturating_add(millis))
            }
        }
    };
}

millisecond_arithmetic!(Timestamp);
millisecond_arithmetic!(SteadyTime);

/// The present, by both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub steady: SteadyTime,
    pub(crate) wall: Timestamp,
}

impl Now {
    pub fn read(clock: &dyn Clock) -> Self {
        Self {
            steady: SteadyTime(clock.steady().as_millis() as u64),
            wall: Timestamp(clock.since_epoch().as_millis() as u64),
        }
    }

    /// Both clocks at the same reading.
    pub const fn from_millis(millis: u64) -> Self {
        Self {
            steady: SteadyTime(millis),
            wall: Timestamp(millis),
        }
    }
}

impl Add<Duration> for Now {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self {
            steady: self.steady + duration,
            wall: self.wall + duration,
        }
    }
}

/// When something next needs attention: as soon as either clock reaches its time. The default is
/// never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deadline {
    pub(crate) steady: Option<SteadyTime>,
    pub(crate) wall: Option<Timestamp>,
}

impl Deadline {
    pub const NEVER: Self = Self::steady(None);
    pub(crate) const AT_ONCE: Self = Self::steady(Some(SteadyTime(0)));

    pub(crate) const fn steady(time: Option<SteadyTime>) -> Self {
        Self {
            steady: time,
            wall: None,
        }
    }

    /// The deadline that comes when this or `other` does.
    #[must_use]
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            steady: earlier(self.steady, other.steady),
            wall: earlier(self.wall, other.wall),
        }
    }

    pub(crate) fn is_due(self, now: Now) -> bool {
        self.steady.is_some_and(|time| time <= now.steady)
            || self.wall.is_some_and(|time| time <= now.wall)
    }

    /// When to wake up and look at the deadline again. The system clock may be stepped forward
    /// during a sleep, so a time of day is approached in short steps.
    pub(crate) fn wake_at(self, now: Now) -> Option<SteadyTime> {
        const LONGEST_STEP: Duration = Duration::from_secs(1);
        let by_wall = self
            .wall
            .map(|time| now.steady + time.since(now.wall).min(LONGEST_STEP));
        earlier(self.steady, by_wall)
    }
}

fn earlier<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}
