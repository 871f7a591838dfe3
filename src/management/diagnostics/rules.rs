//! The rules that tell a symptom from healthy traffic. They see only the numbers that they are
//! given, and must stay silent about what is normal: a burst, a consumer's restart, or a queue that
//! is busy.

use std::time::Duration;

use super::recent::{Counts, LATEST, LONG_STEPS, PRESENT, STEPS, Window};
use super::symptom::Symptom;

/// Fewer messages than this make no trend.
const MIN_MESSAGES: u64 = 10;
const MIN_CLOSED_CONNECTIONS: u64 = 30;

/// What a queue is for, as far as can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Work,
    /// Messages are meant to wait in it until they expire into another queue.
    Retry,
    DeadLetters,
}

/// All that a queue is judged on.
pub(crate) struct Evidence {
    pub(crate) window: Window<Counts>,
    /// The time between samples.
    pub(crate) interval: Duration,
    pub(crate) role: Role,
    pub(crate) consumers: u64,
    /// How many messages wait for a retry.
    pub(crate) delayed: u64,
    /// How long consumers have held messages and settled none.
    pub(crate) unsettled_for: Duration,
    pub(crate) uses_priorities: bool,
}

impl Evidence {
    pub(crate) fn symptoms(&self) -> Vec<Symptom> {
        let results = [
            self.redelivery_loop(),
            self.unacked_stuck(),
            self.backlog_growing(),
            self.no_consumers(),
            self.priority_defeated(),
        ];
        results.into_iter().flatten().collect()
    }

    /// A consumer that dies has its messages requeued once. In a loop, requeues go on, or far
    /// outnumber the messages.
    fn redelivery_loop(&self) -> Option<Symptom> {
        let depth = self.present().ready + self.present().unacked + self.delayed;
        let acked = self.rise(|counts| counts.acked);
        let redelivered = self.rise(|counts| counts.redelivered);
        let requeued = self.rise(Counts::requeued);
        let is_significant = redelivered.min(requeued) >= MIN_MESSAGES.max(acked / 2);
        if depth == 0 || !is_significant {
            return None;
        }
        let goes_on = self.rising_steps(|counts| counts.redelivered) >= 3
            && self.rising_steps(Counts::requeued) >= 3;
        let outnumbers_messages = redelivered >= 5 * (depth + acked);
        (goes_on || outnumbers_messages).then_some(Symptom::RedeliveryLoop {
            redelivered,
            within: self.window_length(),
        })
    }

    fn unacked_stuck(&self) -> Option<Symptom> {
        let is_stuck = self.unsettled_for >= self.interval * LONG_STEPS;
        is_stuck.then_some(Symptom::UnackedStuck {
            unacked: self.present().unacked,
            held_for: self.unsettled_for,
        })
    }

    /// A burst raises the depth once. A queue that keeps up varies in depth too, but by little of
    /// what passes through it.
    fn backlog_growing(&self) -> Option<Symptom> {
        if self.role != Role::Work {
            return None;
        }
        let ready = self.present().ready;
        let growth = self.rise(|counts| counts.ready);
        let arrived = self.rise(|counts| counts.published);

        let rose_steadily = self.rising_steps(|counts| counts.ready) >= 4;
        let is_still_rising = ready > self.window[LATEST - 2].ready;
        let never_emptied = self.window[LATEST - 3..]
            .iter()
            .all(|counts| counts.ready > 0);
        let is_significant = growth >= MIN_MESSAGES.max(arrived / 20);
        let is_growing = rose_steadily && is_still_rising && never_emptied && is_significant;
        is_growing.then_some(Symptom::BacklogGrowing {
            growth,
            arrived: arrived.max(growth),
            ready,
            within: self.window_length(),
        })
    }

    fn no_consumers(&self) -> Option<Symptom> {
        let ready = self.present().ready;
        if ready == 0 || self.consumers > 0 {
            return None;
        }
        // A client that keeps calling `basic.get` is as good as a consumer.
        let is_polled = self.rising_steps(|counts| counts.polls) >= 2;
        match self.role {
            Role::DeadLetters => Some(Symptom::DeadLettersWaiting { ready }),
            Role::Work if !is_polled => Some(Symptom::NoConsumers { ready }),
            Role::Work | Role::Retry => None,
        }
    }

    /// A large prefetch does no harm if the consumers get through it within a second.
    fn priority_defeated(&self) -> Option<Symptom> {
        if !self.uses_priorities || self.consumers == 0 {
            return None;
        }
        let acked = self.rise(|counts| counts.acked);
        let acks_per_second = acked as f64 / self.window_length().as_secs_f64();
        let holds_too_many = |counts: &Counts| {
            counts.unacked > MIN_MESSAGES * self.consumers
                && counts.unacked as f64 > acks_per_second
        };
        let is_lasting = self.window[LATEST - 1..].iter().all(holds_too_many);
        is_lasting.then_some(Symptom::PriorityDefeatedByPrefetch {
            unacked: self.present().unacked,
            consumers: self.consumers,
        })
    }

    fn present(&self) -> &Counts {
        &self.window[PRESENT]
    }

    fn window_length(&self) -> Duration {
        self.interval * STEPS as u32
    }

    /// How much a value has risen over the window.
    fn rise(&self, read: impl Fn(&Counts) -> u64) -> u64 {
        read(self.present()).saturating_sub(read(&self.window[0]))
    }

    fn rising_steps(&self, read: impl Fn(&Counts) -> u64) -> usize {
        count_rises(self.window.each_ref().map(read))
    }
}

/// A restart of some clients closes their connections once. Churn goes on, or the connections that
/// it closes far outnumber those that are open.
pub(crate) fn connection_churn(
    closed_totals: Window<u64>,
    open: u64,
    interval: Duration,
) -> Option<Symptom> {
    let closed = closed_totals[PRESENT] - closed_totals[0];
    let goes_on = count_rises(closed_totals) >= 4;
    let tolerated = if goes_on { open / 10 } else { open * 2 };
    let is_churn = closed >= MIN_CLOSED_CONNECTIONS && closed > tolerated;
    is_churn.then_some(Symptom::ConnectionChurn {
        closed,
        within: interval * STEPS as u32,
    })
}

/// In how many of the window's steps the value rose.
fn count_rises(values: Window<u64>) -> usize {
    values.windows(2).filter(|pair| pair[1] > pair[0]).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(counts_at: impl Fn(u64) -> Counts) -> Vec<&'static str> {
        let evidence = Evidence {
            window: std::array::from_fn(|step| counts_at(step as u64)),
            interval: Duration::from_secs(5),
            role: Role::Work,
            consumers: 1,
            delayed: 0,
            unsettled_for: Duration::ZERO,
            uses_priorities: true,
        };
        evidence
            .symptoms()
            .into_iter()
            .map(|symptom| symptom.kind().name)
            .collect()
    }

    #[test]
    fn a_fast_queue_that_wavers_is_healthy() {
        let busy = |step| Counts {
            published: step * 50_000,
            delivered: step * 50_000,
            acked: step * 50_000,
            ..Counts::default()
        };
        assert_eq!(
            kinds(|step| Counts {
                ready: 100 + step * 30,
                unacked: 200,
                ..busy(step)
            }),
            [""; 0]
        );
        assert_eq!(
            kinds(|step| Counts {
                ready: 100 + step * 5000,
                ..busy(step)
            }),
            ["backlog_growing"]
        );
    }

    #[test]
    fn working_off_what_a_dead_consumer_returned_is_no_loop() {
        let recovering = |step: u64| match step {
            0 => Counts {
                delivered: 1000,
                unacked: 1000,
                ..Counts::default()
            },
            _ => Counts {
                delivered: 1001 + step * 50,
                redelivered: 1 + step * 50,
                acked: step * 50,
                unacked: 1,
                ready: 999 - step * 50,
                ..Counts::default()
            },
        };
        assert_eq!(kinds(recovering), [""; 0]);
    }

    #[test]
    fn a_fleet_that_reconnects_once_is_no_churn() {
        let interval = Duration::from_secs(5);
        assert_eq!(
            connection_churn([0, 0, 0, 500, 500, 500, 500, 500], 500, interval),
            None
        );
        assert!(connection_churn([0, 70, 140, 210, 280, 350, 420, 500], 500, interval).is_some());
    }
}
