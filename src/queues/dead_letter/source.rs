//! One queue's side of forwarding. It is the same for a classic queue and a quorum queue's leader.

use std::sync::Arc;

use super::memory::{Reservation, letter_bytes};
use super::routing::route;
use super::{DeadLetterPublisher, MemoryRequest, Notice, NoticeKind, PendingLetter};
use crate::base::{Now, Seq};
use crate::catalog::QueueDef;
use crate::message::{DropReason, QueueKind};
use crate::queues::QueueContext;
use crate::queues::engine::{Blockage, DeadLetterResult, Effects, Queue, WorkBudget};

/// How much of the shard's budget one queue may have on its way.
const WINDOW_BYTES: u64 = 1 << 20;
/// Rewriting a letter's headers and routing it is the work of this many steps.
const STEPS_PER_LETTER: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct DeadLetterSource {
    /// Given by the forwarder when the queue first has a letter.
    serial: Option<u64>,
    /// Between turns it is held only while the next letter's body is being read.
    reservation: Option<Reservation>,
    awaits_grant: bool,
    in_flight_bytes: u64,
}

/// What a queue's letters are sent with.
pub(crate) struct DeadLetterContext<'a> {
    pub(crate) def: &'a Arc<QueueDef>,
    pub(crate) dead_letter_publisher: &'a mut DeadLetterPublisher,
    pub(crate) context: QueueContext<'a>,
    pub(crate) budget: &'a mut WorkBudget,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendReport {
    pub(crate) sent_count: usize,
    /// The next letter's body is not in memory. Call `send` again once it has been loaded.
    pub(crate) awaits_body: bool,
}

impl DeadLetterSource {
    /// Whether [`send`](Self::send) must be called. It also frees the memory that was reserved for
    /// a letter which has since turned out to be damaged.
    #[inline]
    pub(crate) fn has_work(&self, queue: &Queue) -> bool {
        queue.dead_letter_count() > 0
            || queue.has_discarded_over_limit()
            || self.reservation.is_some()
    }

    pub(crate) fn handle_notice(
        &mut self,
        notice: Notice,
        queue: &mut Queue,
        now: Now,
        effects: &mut Effects,
    ) {
        if self.serial != Some(notice.source_serial) {
            return;
        }
        match notice.kind {
            NoticeKind::Granted(reservation) => {
                self.reservation = Some(reservation);
                self.awaits_grant = false;
            }
            NoticeKind::Overdue { window_bytes } => self.in_flight_bytes -= window_bytes,
            NoticeKind::Answered {
                seq,
                reason,
                result,
                window_bytes,
            } => {
                self.in_flight_bytes -= window_bytes;
                queue.handle_dead_letter_result(seq, reason, result, now, effects);
            }
        }
    }

    /// Publishes the queue's letters as far as its window and the shard's budgets go. `read` shows a
    /// message's bytes to the function that it is given, or returns `None` and has them loaded.
    pub(crate) fn send(
        &mut self,
        queue: &mut Queue,
        effects: &mut Effects,
        outlet: &mut DeadLetterContext,
        read: impl Fn(Seq, &mut dyn FnMut(&[u8])) -> Option<()>,
    ) -> SendReport {
        let given_up_count = queue.take_over_limit_count();
        outlet.dead_letter_publisher.count_dropped(
            outlet.def,
            DropReason::DeliveryLimit,
            given_up_count,
            &outlet.context,
        );
        let mut report = SendReport::default();
        let mut slice = outlet.budget.take_slice();
        while self.in_flight_bytes < WINDOW_BYTES
            && !queue.is_drained()
            && let Some(dead) = queue.next_dead_letter()
        {
            let seq = dead.seq;
            if !self.reserve(letter_bytes(dead.weight_bytes), outlet) {
                break;
            }
            if !slice.has_steps() {
                queue.pause(outlet.context.now);
                break;
            }
            let mut send_one = |stored: &[u8]| self.send_one(stored, queue, effects, outlet);
            if read(seq, &mut send_one).is_none() {
                report.awaits_body = true;
                break;
            }
            slice.spend(STEPS_PER_LETTER);
            report.sent_count += 1;
        }
        outlet.budget.give_back(slice);
        if !report.awaits_body {
            self.reservation = None;
        }
        report
    }

    /// Returns whether the queue may now read and route a letter of this size.
    fn reserve(&mut self, bytes: u64, outlet: &mut DeadLetterContext) -> bool {
        let held_bytes = self.reservation.as_ref().map_or(0, Reservation::bytes);
        if held_bytes >= bytes && outlet.context.has_lease {
            return true;
        }
        self.reservation = None;
        if !self.awaits_grant {
            let serial = self
                .serial
                .unwrap_or_else(|| outlet.dead_letter_publisher.new_serial());
            self.serial = Some(serial);
            let request = MemoryRequest {
                source: outlet.def.queue,
                source_serial: serial,
                bytes,
            };
            self.reservation = outlet
                .dead_letter_publisher
                .request_memory(request, &outlet.context);
            self.awaits_grant = self.reservation.is_none();
        }
        self.reservation.is_some()
    }

    fn send_one(
        &mut self,
        stored: &[u8],
        queue: &mut Queue,
        effects: &mut Effects,
        outlet: &mut DeadLetterContext,
    ) {
        let settings = queue.settings();
        let route_settings = settings.dead_letter.as_ref();
        let is_at_least_once = route_settings.is_some_and(|route| route.at_least_once);
        // A delayed message has had its confirm, so a refusal cannot be passed on to its publisher.
        let keeps_refused = is_at_least_once || settings.kind == QueueKind::Delay;
        let dead = queue.next_dead_letter().expect("its body has been read");
        let (seq, reason) = (dead.seq, dead.reason);

        let result = match route(outlet.def, dead, stored, &mut outlet.context) {
            Ok(routed) if routed.target_count() > 0 => {
                let bytes = letter_bytes(dead.weight_bytes);
                let letter = PendingLetter {
                    source: outlet.def.clone(),
                    source_serial: self.serial.expect("the queue has asked for memory"),
                    seq,
                    reason,
                    keeps_refused,
                    window_bytes: bytes,
                    unanswered_count: routed.target_count(),
                    taken_by: dead.taken_by.into(),
                    blocked_by: Vec::new(),
                };
                let held = self.reservation.as_mut().expect("memory is reserved");
                let reservation = held.split_off(bytes);
                self.in_flight_bytes += bytes;
                outlet.dead_letter_publisher.forward(
                    letter,
                    routed,
                    reservation,
                    &mut outlet.context,
                );
                return queue.mark_dead_letter_sent();
            }
            Ok(_) => DeadLetterResult::Finished,
            // The targets that it waited for are gone, and the others have it.
            Err(_) if !dead.taken_by.is_empty() => DeadLetterResult::Finished,
            Err(why) if is_at_least_once && why != DropReason::Deleted => {
                DeadLetterResult::Blocked(Blockage::default())
            }
            Err(why) => {
                outlet
                    .dead_letter_publisher
                    .count_dropped(outlet.def, why, 1, &outlet.context);
                DeadLetterResult::Finished
            }
        };
        queue.mark_dead_letter_sent();
        queue.handle_dead_letter_result(seq, reason, result, outlet.context.now, effects);
    }
}
