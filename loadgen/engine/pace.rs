//! When each message of a paced publisher is due.

use super::shared::Nanos;
use crate::scenario::{Load, Phases};

/// A schedule that is even within each phase. The publishers of a load are spread across one
/// period, so together they are even too.
#[derive(Clone, Copy)]
pub struct Pace<'a> {
    rate: Rate<'a>,
    /// A part of one period.
    offset: f64,
}

#[derive(Clone, Copy)]
enum Rate<'a> {
    Steady { period: f64 },
    Variable(&'a Phases),
}

impl<'a> Pace<'a> {
    /// `publisher` counts channels.
    pub fn of(load: &'a Load, publisher: usize) -> Option<Self> {
        let steady = load.rate.map(|rate| Rate::Steady { period: 1e9 / rate });
        let variable = load.variable_rate.as_ref().map(Rate::Variable);
        Some(Self {
            rate: steady.or(variable)?,
            offset: publisher as f64 / load.publishing_channels() as f64,
        })
    }

    #[inline]
    pub fn due(self, index: u64) -> Nanos {
        let position = index as f64 + self.offset;
        match self.rate {
            Rate::Steady { period } => (position * period) as Nanos,
            Rate::Variable(rates) => (seconds_until(rates, position) * 1e9).round() as Nanos,
        }
    }

    /// How many messages are due before `time`.
    pub fn due_before(self, time: Nanos) -> u64 {
        match self.rate {
            Rate::Steady { period } => (time as f64 / period - self.offset).ceil() as u64,
            // A search cannot disagree with `due` at the edge of a pause, as a second formula
            // might.
            Rate::Variable(rates) => {
                let cycles = (time as f64 / 1e9 / rates.cycle_seconds()).floor();
                let mut low = ((cycles - 1.0) * rates.integral() - 1.0) as u64;
                let mut high = ((cycles + 2.0) * rates.integral() + 1.0) as u64;
                while low < high {
                    let middle = low.midpoint(high);
                    if self.due(middle) < time {
                        low = middle + 1;
                    } else {
                        high = middle;
                    }
                }
                low
            }
        }
    }
}

/// When the rates have added up to `messages`.
fn seconds_until(rates: &Phases, messages: f64) -> f64 {
    let cycles = (messages / rates.integral()).floor();
    let mut left = (messages - cycles * rates.integral()).max(0.0);
    let mut seconds = cycles * rates.cycle_seconds();
    for phase in rates.all() {
        let in_phase = phase.value * phase.seconds;
        if left < in_phase {
            return seconds + left / phase.value;
        }
        left -= in_phase;
        seconds += phase.seconds;
    }
    seconds
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Phase;

    #[test]
    fn a_variable_pace_agrees_with_counting_its_messages_one_by_one() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let phases = [0, 0, 1, 0].map(|least| Phase {
                value: f64::from(random.u8(least..4) * 7),
                seconds: f64::from(random.u8(1..20)) / 10.0,
            });
            let rates = Phases::new(&phases).unwrap();
            let pace = Pace {
                rate: Rate::Variable(&rates),
                offset: random.f64(),
            };
            let due_times: Vec<_> = (0..300).map(|index| pace.due(index)).collect();
            assert!(due_times.is_sorted(), "seed {seed}");
            for (index, &due) in due_times.iter().enumerate() {
                assert!(rates.at(due).value > 0.0, "seed {seed}");
                assert_eq!(pace.due_before(due), index as u64, "seed {seed}");
                assert_eq!(pace.due_before(due + 1), index as u64 + 1, "seed {seed}");
            }
        }
    }
}
