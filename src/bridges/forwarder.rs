//! Moves messages from a source to a destination, in order, and acks each as its mode says.
//!
//! A message that the destination refuses, or that was unconfirmed when it failed, is published again
//! from memory. It never goes back to its queue for that.

use std::collections::VecDeque;
use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::bridge::Bridge;
use super::end::{Delivery, End};
use super::worker::Failure;
use crate::definitions::bridges::AckMode;
use crate::protocols::amqp091::outgoing::Confirm;

/// No more is taken from the source while the messages in hand have this many bytes.
const MAX_HELD_BYTES: usize = 16 << 20;

const MIN_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// For this long after a refusal, only one message is unconfirmed at a time. A later one could
/// otherwise find room before a refused one.
const CAUTION: Duration = Duration::from_secs(10);

/// A destination that has taken nothing for this long counts as stalled.
const STALL_TIME: Duration = Duration::from_secs(2);

pub(super) struct Forwarder {
    ack_mode: AckMode,
    /// The messages in hand, oldest first. A *position* counts all that were ever in hand.
    held: VecDeque<Held>,
    held_bytes: usize,
    first_position: u64,
    /// The position that is next to be published.
    next_position: u64,
    /// The publishes that await a confirm, oldest first.
    unconfirmed: VecDeque<Publish>,
    last_publish_number: u64,
    /// How many may be unconfirmed. It starts at one, and doubles with each round trip.
    window: usize,
    refusal: Option<Refusal>,
    /// When a message was last done with, or came into empty hands.
    progressed_at: Instant,
    has_lost_destination: bool,
    limit: Limit,
    is_winding_down: bool,
    forwarded_count: u64,
    scratch: Vec<u8>,
}

struct Held {
    delivery: Delivery,
    is_done: bool,
}

struct Publish {
    number: u64,
    position: u64,
}

/// The latest refusal, while it is recent.
struct Refusal {
    at: Instant,
    /// The wait after the next one.
    backoff: Duration,
    /// When to publish the refused messages again. `None` once that has begun.
    retry_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Limit {
    Unknown,
    Unlimited,
    Remaining(u64),
}

impl Forwarder {
    pub(super) fn new(ack_mode: AckMode) -> Self {
        Self {
            ack_mode,
            held: VecDeque::new(),
            held_bytes: 0,
            first_position: 0,
            next_position: 0,
            unconfirmed: VecDeque::new(),
            last_publish_number: 0,
            window: 1,
            refusal: None,
            progressed_at: Instant::now(),
            has_lost_destination: false,
            limit: Limit::Unknown,
            is_winding_down: false,
            forwarded_count: 0,
            scratch: Vec::new(),
        }
    }

    /// Does all that can be done now. Call it again when an end has news, or after
    /// [`await_timeout`](Self::await_timeout).
    pub(super) fn advance(
        &mut self,
        source: Option<&End>,
        destination: &End,
        bridge: &impl Bridge,
    ) -> Result<(), Failure> {
        let now = Instant::now();
        while let Some(confirm) = destination.next_confirm() {
            self.handle_confirm(confirm, now);
        }
        self.ack_done(source, now);
        destination.check().map_err(Failure::Destination)?;
        if let Some(source) = source {
            source.check().map_err(Failure::Source)?;
        }
        loop {
            if let Some(source) = source {
                self.take_from(source, now);
            }
            self.publish(destination, bridge, now);
            if !self.ack_done(source, now) {
                break;
            }
        }
        destination.flush();
        if let Some(source) = source {
            source.flush();
        }
        Ok(())
    }

    pub(super) async fn await_timeout(&self) {
        let Some(refusal) = &self.refusal else {
            return pending().await;
        };
        match refusal.retry_at {
            Some(_) if !self.unconfirmed.is_empty() => pending().await,
            Some(time) => sleep_until(time).await,
            None => sleep_until(refusal.at + CAUTION).await,
        }
    }

    /// Only the first call counts, so a reconnection does not start the count again.
    pub(super) fn limit_once(&mut self, count: Option<u64>) {
        if self.limit == Limit::Unknown {
            self.limit = count.map_or(Limit::Unlimited, Limit::Remaining);
        }
    }

    /// From now on it publishes only what its source has no copy of.
    pub(super) fn wind_down(&mut self) {
        self.is_winding_down = true;
        self.limit = Limit::Unlimited;
    }

    pub(super) fn handle_destination_lost(&mut self) {
        self.unconfirmed.clear();
        self.last_publish_number = 0;
        self.next_position = self.first_position;
        self.window = 1;
        self.has_lost_destination = true;
    }

    /// Forgets the messages that the source will deliver again. If the destination is stalled, one
    /// is kept. The next source is opened only once that has been taken, and so is not lost in turn.
    pub(super) fn handle_source_lost(&mut self, source: &End) {
        if self.ack_mode == AckMode::NoAck {
            while let Some(delivery) = source.next_delivery() {
                self.hold(delivery);
            }
            return;
        }
        let is_stalled = self.progressed_at.elapsed() >= STALL_TIME;
        let kept_count = if is_stalled && !self.is_empty() { 1 } else { 0 };
        for forgotten in self.held.drain(kept_count..) {
            self.held_bytes -= forgotten.delivery.bytes();
        }
        let end = self.first_position + kept_count as u64;
        self.unconfirmed.retain(|publish| publish.position < end);
        self.next_position = self.next_position.min(end);
    }

    pub(super) fn forget_stall(&mut self) {
        self.progressed_at = Instant::now();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn has_reached_limit(&self) -> bool {
        self.limit == Limit::Remaining(0)
    }

    /// Whether closing the ends now would neither lose nor repeat a message.
    pub(super) fn is_settled(&self) -> bool {
        self.unconfirmed.is_empty() && (self.ack_mode != AckMode::NoAck || self.is_empty())
    }

    /// Whether the destination has failed, and has taken none of the messages in hand since.
    pub(super) fn is_repeating_after_failure(&self) -> bool {
        self.has_lost_destination && !self.is_empty()
    }

    /// Why the destination takes nothing, although it is open.
    pub(super) fn hindrance(&self, destination: &End) -> Option<&'static str> {
        if self.is_empty() {
            None
        } else if destination.is_blocked() {
            Some("the destination has a memory or disk alarm")
        } else if self.refusal.is_some() && self.progressed_at.elapsed() >= STALL_TIME {
            Some("the destination refuses messages, since a queue there is full or down")
        } else {
            None
        }
    }

    pub(super) fn forwarded_count(&self) -> u64 {
        self.forwarded_count
    }

    pub(super) fn pending_count(&self) -> u64 {
        self.held.len() as u64
    }

    fn handle_confirm(&mut self, confirm: Confirm, now: Instant) {
        let end = self
            .unconfirmed
            .partition_point(|publish| publish.number <= confirm.number);
        let start = if confirm.is_cumulative {
            0
        } else {
            self.unconfirmed
                .partition_point(|publish| publish.number < confirm.number)
        };
        for publish in self.unconfirmed.drain(start..end) {
            self.held[(publish.position - self.first_position) as usize].is_done =
                confirm.is_accepted;
        }
        match &mut self.refusal {
            _ if start == end => {}
            None if confirm.is_accepted => self.window = self.window.saturating_add(end - start),
            Some(refusal) if confirm.is_accepted => refusal.backoff = MIN_BACKOFF,
            Some(refusal) if refusal.retry_at.is_some() => {}
            earlier => {
                let backoff = earlier.as_ref().map_or(MIN_BACKOFF, |it| it.backoff);
                *earlier = Some(Refusal {
                    at: now,
                    backoff: (2 * backoff).min(MAX_BACKOFF),
                    retry_at: Some(now + backoff),
                });
                self.window = 1;
            }
        }
    }

    /// Lets go of the oldest messages as far as they are done, and returns whether there were any.
    fn ack_done(&mut self, source: Option<&End>, now: Instant) -> bool {
        let mut last_tag = None;
        while let Some(Held { delivery, .. }) = self.held.pop_front_if(|held| held.is_done) {
            self.held_bytes -= delivery.bytes();
            self.first_position += 1;
            last_tag = Some(delivery.tag);
            if let (Limit::Remaining(count), Some(_)) = (&mut self.limit, source) {
                *count -= 1;
            }
        }
        let Some(tag) = last_tag else {
            return false;
        };
        self.next_position = self.next_position.max(self.first_position);
        self.progressed_at = now;
        self.has_lost_destination = false;
        if let Some(source) = source.filter(|_| self.ack_mode != AckMode::NoAck) {
            source.ack_up_to(tag);
            source.flush();
        }
        true
    }

    fn take_from(&mut self, source: &End, now: Instant) {
        if self.is_empty() {
            self.progressed_at = now;
            self.has_lost_destination = false;
        }
        while self.held_bytes < MAX_HELD_BYTES
            && self.limit != Limit::Remaining(self.held.len() as u64)
            && let Some(delivery) = source.next_delivery()
        {
            self.hold(delivery);
        }
    }

    fn hold(&mut self, delivery: Delivery) {
        self.held_bytes += delivery.bytes();
        self.held.push_back(Held {
            delivery,
            is_done: false,
        });
    }

    fn publish(&mut self, destination: &End, bridge: &impl Bridge, now: Instant) {
        if !self.resume_after_refusal(now)
            || (self.is_winding_down && self.ack_mode != AckMode::NoAck)
        {
            return;
        }
        while self.unconfirmed.len() < self.window
            && destination.can_publish()
            && let Some(held) = self
                .held
                .get_mut((self.next_position - self.first_position) as usize)
        {
            let position = self.next_position;
            self.next_position += 1;
            if held.is_done {
                continue;
            }
            self.scratch.clear();
            let Some((message, if_unroutable)) = bridge.address(&held.delivery, &mut self.scratch)
            else {
                held.is_done = true;
                continue;
            };
            destination.publish(&message, if_unroutable);
            self.forwarded_count += 1;
            if self.ack_mode == AckMode::OnConfirm {
                self.last_publish_number += 1;
                let number = self.last_publish_number;
                self.unconfirmed.push_back(Publish { number, position });
            } else {
                held.is_done = true;
            }
        }
    }

    /// Goes back to the first refused message if the wait is over. Returns whether to publish.
    fn resume_after_refusal(&mut self, now: Instant) -> bool {
        let Some(refusal) = &mut self.refusal else {
            return true;
        };
        match refusal.retry_at {
            Some(time) if now < time || !self.unconfirmed.is_empty() => return false,
            Some(_) => {
                refusal.retry_at = None;
                self.next_position = self.first_position;
            }
            None if now >= refusal.at + CAUTION => self.refusal = None,
            None => {}
        }
        true
    }
}
