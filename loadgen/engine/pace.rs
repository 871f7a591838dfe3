//! When each message of a paced publisher is due.

use super::shared::Nanos;
use crate::scenario::Load;

/// An even schedule. The publishers of a load are spread across one period, so together they are
/// even too.
#[derive(Clone, Copy)]
pub struct Pace {
    period: f64,
    phase: f64,
}

impl Pace {
    pub fn of(load: &Load, publisher: usize) -> Option<Self> {
        load.rate.map(|rate| Self {
            period: 1e9 / rate,
            phase: publisher as f64 / load.publishers as f64,
        })
    }

    pub fn due(self, index: u64) -> Nanos {
        ((index as f64 + self.phase) * self.period) as Nanos
    }

    /// How many messages are due before `time`.
    pub fn due_before(self, time: Nanos) -> u64 {
        (time as f64 / self.period - self.phase).ceil() as u64
    }
}
