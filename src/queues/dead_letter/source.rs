//! One queue's side of dead-lettering, the same for every type of queue. It reads no body before it
//! has reserved the memory for it.

use std::sync::Arc;

use super::memory::{Reservation, copy_bytes};
use super::publisher::{MemoryRequest, PendingDeadLetter};
use super::routing::route;
use super::{DeadLetterPublisher, Notice, NoticeKind, SourceSerial};
use crate::base::Now;
use crate::catalog::QueueDef;
use crate::message::{DropReason, QueueKind};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::engine::{Blockage, DeadLetterResult, Effects, Queue, WorkBudget};

/// How much of the shard's memory budget one queue may have on its way.
const WINDOW_BYTES: u64 = 1 << 20;
/// Rewriting a dead letter's headers and routing it is the work of this many steps.
const STEPS_PER_DEAD_LETTER: u32 = 8;

/// Give it the publisher's notices. Whenever the queue has been advanced and this
/// [has work](Self::has_work), call [`send`](Self::send).
#[derive(Debug, Default)]
pub(crate) struct DeadLetterSource {
    /// Given by the publisher when the queue first has a dead letter.
    serial: Option<SourceSerial>,
    /// Between flushes it is held only while the next dead letter's body is being loaded.
    reservation: Option<Reservation>,
    awaits_grant: bool,
    in_flight_bytes: u64,
}

/// What a queue's dead letters are sent with.
pub(crate) struct DeadLetterContext<'a> {
    pub(crate) def: &'a Arc<QueueDef>,
    pub(crate) publisher: &'a mut DeadLetterPublisher,
    pub(crate) shard: QueueContext<'a>,
    pub(crate) budget: &'a mut WorkBudget,
}

impl DeadLetterContext<'_> {
    fn count_dropped(&mut self, reason: DropReason, count: u64) {
        self.publisher
            .count_dropped(self.def, reason, count, &self.shard);
    }
}

impl DeadLetterSource {
    /// Whether [`send`](Self::send) must be called. That also frees the memory which was reserved
    /// for a dead letter that has since turned out to be damaged.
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
            NoticeKind::Confirmed {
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

    /// Publishes the queue's dead letters, as far as its window and the shard's budgets go and
    /// their bodies are in memory. Returns how many it sent.
    pub(crate) fn send(
        &mut self,
        queue: &mut Queue,
        effects: &mut Effects,
        bodies: &impl BodySource,
        context: &mut DeadLetterContext,
    ) -> usize {
        context.count_dropped(DropReason::DeliveryLimit, queue.take_over_limit_count());
        let mut sent_count = 0;
        let mut awaits_body = false;
        let mut slice = context.budget.take_slice();
        while self.in_flight_bytes < WINDOW_BYTES
            && !queue.is_drained()
            && let Some(dead) = queue.next_dead_letter()
        {
            let seq = dead.seq;
            if !self.try_reserve(copy_bytes(dead.weight_bytes), context) {
                break;
            }
            if !slice.has_steps() {
                queue.pause(context.shard.now);
                break;
            }
            let sent = bodies.read(seq, |stored| {
                self.send_next(stored, queue, effects, context)
            });
            if sent.is_none() {
                awaits_body = true;
                break;
            }
            slice.spend(STEPS_PER_DEAD_LETTER);
            sent_count += 1;
        }
        context.budget.give_back(slice);
        if awaits_body {
            bodies.prefetch(queue.upcoming_dead_letters());
        } else {
            self.reservation = None;
        }
        sent_count
    }

    /// Returns whether the queue may now read and route a dead letter of this size. If not, a
    /// notice will grant the memory.
    fn try_reserve(&mut self, bytes: u64, context: &mut DeadLetterContext) -> bool {
        let held_bytes = self.reservation.as_ref().map_or(0, Reservation::bytes);
        if held_bytes >= bytes && context.shard.has_lease {
            return true;
        }
        // Without the lease the queue also gets in line, since only a grant will wake it.
        self.reservation = None;
        if !self.awaits_grant {
            let publisher = &mut *context.publisher;
            let source_serial = *self
                .serial
                .get_or_insert_with(|| publisher.new_source_serial());
            let request = MemoryRequest {
                source: context.def.queue,
                source_serial,
                bytes,
            };
            self.reservation = publisher.request_memory(request, &context.shard);
            self.awaits_grant = self.reservation.is_none();
        }
        self.reservation.is_some()
    }

    /// Routes the queue's next dead letter, which is `stored`, and publishes it if it has targets.
    fn send_next(
        &mut self,
        stored: &[u8],
        queue: &mut Queue,
        effects: &mut Effects,
        context: &mut DeadLetterContext,
    ) {
        let settings = queue.settings();
        let route_settings = settings.dead_letter.as_ref();
        let is_at_least_once = route_settings.is_some_and(|route| route.at_least_once);
        // A delayed message has had its confirm, so a nack cannot be passed on to its publisher.
        let retries_after_nack = is_at_least_once || settings.kind == QueueKind::Delay;
        let dead = queue.next_dead_letter().expect("its body has been read");
        let seq = dead.seq;
        let reason = dead.reason;

        let result = match route(context.def, dead, stored, &mut context.shard) {
            Ok(routed) if routed.target_count() > 0 => {
                let bytes = copy_bytes(dead.weight_bytes);
                let dead_letter = PendingDeadLetter {
                    source: context.def.clone(),
                    source_serial: self.serial.expect("the queue has asked for memory"),
                    seq,
                    reason,
                    retries_after_nack,
                    window_bytes: bytes,
                    unconfirmed_count: routed.target_count(),
                    taken_by: dead.taken_by.into(),
                    blocked_by: Vec::new(),
                };
                let held = self.reservation.as_mut().expect("memory is reserved");
                let reservation = held.split_off(bytes);
                self.in_flight_bytes += bytes;
                context
                    .publisher
                    .publish(dead_letter, routed, reservation, &mut context.shard);
                queue.mark_dead_letter_sent();
                return;
            }
            // Every target has it from an earlier try.
            Ok(_) => DeadLetterResult::Finished,
            // The targets that it waited for are gone, and the others have it.
            Err(_) if !dead.taken_by.is_empty() => DeadLetterResult::Finished,
            // It waits for a route.
            Err(why) if is_at_least_once && why != DropReason::Deleted => {
                DeadLetterResult::Blocked(Blockage::default())
            }
            Err(why) => {
                context.count_dropped(why, 1);
                DeadLetterResult::Finished
            }
        };
        queue.mark_dead_letter_sent();
        queue.handle_dead_letter_result(seq, reason, result, context.shard.now, effects);
    }
}
