//! The deliveries that wait in a slow consumer. It takes one at a time, as an application's handler
//! does, but keeps times instead of sleeping, so that its thread can serve other connections.

use std::collections::VecDeque;

use super::consumer::Delivery;
use super::shared::{NEVER, Nanos};
use crate::scenario::Load;

/// Beyond this the connection is not read, so that the broker feels the consumer's slowness even
/// with no prefetch.
const MOST_WAITING: usize = 10_000;

/// `push` each delivery, and then call `next` until it says to wait.
pub struct Backlog<'a> {
    load: &'a Load,
    waiting: VecDeque<Waiting>,
    in_hand: Option<InHand>,
    /// When the next delivery may be taken. It follows the schedule and not the clock, so that a
    /// late wake-up does not lower the rate.
    free_at: Nanos,
    is_committing: bool,
}

struct Waiting {
    delivery: Delivery,
    arrived_at: Nanos,
}

struct InHand {
    tag: u64,
    done_at: Nanos,
}

pub enum Step {
    Take(Delivery),
    Settle { tag: u64 },
    WaitUntil(Nanos),
}

impl<'a> Backlog<'a> {
    pub fn new(load: &'a Load) -> Self {
        Self {
            load,
            waiting: VecDeque::new(),
            in_hand: None,
            free_at: 0,
            is_committing: false,
        }
    }

    pub fn push(&mut self, delivery: Delivery, now: Nanos) {
        self.waiting.push_back(Waiting {
            delivery,
            arrived_at: now,
        });
    }

    /// A commit's answer may be behind any number of deliveries.
    pub fn is_full(&self) -> bool {
        self.waiting.len() > MOST_WAITING && !self.is_committing
    }

    /// With a `now` of `NEVER`, only a commit is waited for.
    pub fn next(&mut self, now: Nanos) -> Step {
        if let Some(InHand { tag, done_at }) = self.in_hand {
            if now < done_at {
                return Step::WaitUntil(done_at);
            }
            self.in_hand = None;
            return Step::Settle { tag };
        }
        let Some(first) = self.waiting.front().filter(|_| !self.is_committing) else {
            return Step::WaitUntil(NEVER);
        };
        let start = self.free_at.max(first.arrived_at);
        if now < start {
            return Step::WaitUntil(start);
        }
        let delivery = first.delivery;
        self.waiting.pop_front();
        let latencies = self.load.consumer_latency_us.as_ref();
        let latency = latencies.map_or(0.0, |latencies| latencies.at(start).value * 1e3);
        let period = self.load.consumer_rate.map_or(0.0, |rate| 1e9 / rate);
        self.free_at = start.saturating_add(latency.max(period) as Nanos);
        self.in_hand = Some(InHand {
            tag: delivery.tag,
            done_at: start.saturating_add(latency as Nanos),
        });
        Step::Take(delivery)
    }

    pub fn on_commit(&mut self) {
        self.is_committing = true;
    }

    pub fn on_commit_ok(&mut self, now: Nanos) {
        self.is_committing = false;
        self.free_at = self.free_at.max(now);
    }

    /// The tag of the delivery that has been taken and not settled.
    pub fn tag_in_hand(&self) -> Option<u64> {
        self.in_hand.as_ref().map(|in_hand| in_hand.tag)
    }

    pub fn into_waiting(self) -> impl Iterator<Item = Delivery> {
        self.waiting.into_iter().map(|waiting| waiting.delivery)
    }
}
