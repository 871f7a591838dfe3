//! Makes expiry safe from enqueue times that lie in the future.
//!
//! A message's stored enqueue time is a time of day. It lies in the future after the system clock
//! has been stepped back, or if a node with a fast clock set it. So the queue also keeps, by the
//! steady clock, a time by which each message had certainly arrived. A TTL has run out once it has
//! passed since either of the two.
//!
//! Enqueue times are never rewritten. If it is this node's clock that is slow, they are right, and
//! the messages must not all expire when the clock is corrected.

use std::time::Duration;

use crate::base::{Deadline, Seq, SteadyTime, Timestamp};
use crate::message::Meta;

/// Further runs are merged. A message in a merged run may expire late, but is never delivered
/// expired.
const MAX_RUNS: usize = 16;

/// Divides a queue's messages into *runs*, within which enqueue times rise with sequence numbers. A
/// new run begins whenever the time goes back. One steady time for each run, that of its last
/// arrival, stands for all its messages.
#[derive(Debug, Default)]
pub(super) struct Arrivals {
    /// All runs but the current one, oldest first. It is empty while the clocks behave.
    ended_runs: Vec<Run>,
    last_enqueued_at: Timestamp,
    last_arrival: SteadyTime,
}

#[derive(Debug)]
struct Run {
    /// The first message of the next run.
    end: Seq,
    last_arrival: SteadyTime,
}

impl Arrivals {
    /// Call it for each message, in the order of their sequence numbers.
    #[inline]
    pub(super) fn record(&mut self, seq: Seq, meta: Meta, now: SteadyTime) {
        if meta.enqueued_at() < self.last_enqueued_at {
            self.end_run(seq);
        }
        self.last_enqueued_at = meta.enqueued_at();
        self.last_arrival = now;
    }

    /// When a message will have been in the queue for `ttl`, by each clock.
    #[inline]
    pub(super) fn deadline(&self, seq: Seq, meta: Meta, ttl: Duration) -> Deadline {
        let run = self.ended_runs.iter().find(|run| seq < run.end);
        let arrived_by = run.map_or(self.last_arrival, |run| run.last_arrival);
        Deadline {
            steady: Some(arrived_by.at_least(ttl)),
            wall: Some(meta.enqueued_at().at_least(ttl)),
        }
    }

    pub(super) fn is_one_run(&self) -> bool {
        self.ended_runs.is_empty()
    }

    /// Where each run but the first starts.
    pub(super) fn later_run_starts(&self) -> impl Iterator<Item = Seq> {
        self.ended_runs.iter().map(|run| run.end)
    }

    /// Forgets the runs that have no message left. `oldest` is the queue's oldest, if it has any.
    pub(super) fn forget_before(&mut self, oldest: Option<Seq>) {
        self.ended_runs
            .retain(|run| oldest.is_some_and(|oldest| oldest < run.end));
    }

    #[cold]
    fn end_run(&mut self, end: Seq) {
        self.ended_runs.truncate(MAX_RUNS - 1);
        self.ended_runs.push(Run {
            end,
            last_arrival: self.last_arrival,
        });
    }
}
