//! One queue's side of dead-lettering, the same for every type of queue. It reads no body before it
//! has reserved the memory for it.

use std::sync::Arc;

use super::memory::{Reservation, copy_bytes};
use super::publisher::{MemoryRequest, PendingDeadLetter};
use super::routing::{NotRouted, route};
use super::{DeadLetterPublisher, Notice, NoticeKind, SourceSerial};
use crate::base::{Now, Seq};
use crate::catalog::{QueueDef, SlicedRoute};
use crate::message::{DropReason, QueueKind};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::engine::{Blockage, DeadLetterResult, Effects, Queue, WorkBudget};
use crate::routing::{Allowance, Progress, RoutingShare};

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
    sliced: Option<Box<SlicedLetter>>,
}

/// A dead letter that is being routed over several turns. It stays in its queue meanwhile.
#[derive(Debug)]
struct SlicedLetter {
    seq: Seq,
    /// The definition by which it began to be routed.
    def: Arc<QueueDef>,
    route: Box<SlicedRoute>,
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
            || self.sliced.is_some()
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
        let share = &mut RoutingShare::default();
        self.drop_outdated_route(queue, context.def);
        while self.in_flight_bytes < WINDOW_BYTES
            && !queue.is_drained()
            && let Some(dead) = queue.next_dead_letter()
        {
            let seq = dead.seq;
            if let Some(sliced) = &mut self.sliced {
                let budget = &mut *context.shard.routing_budget;
                if sliced.route.advance(Allowance { budget, share }) == Progress::Paused {
                    queue.pause(context.shard.now);
                    break;
                }
            }
            if !self.try_reserve(copy_bytes(dead.weight_bytes), context) {
                break;
            }
            if !slice.has_steps() {
                queue.pause(context.shard.now);
                break;
            }
            let sent = bodies.read(seq, |stored| {
                self.send_next(stored, queue, effects, share, context)
            });
            if sent.is_none() {
                awaits_body = true;
                break;
            }
            if self.sliced.is_some() {
                queue.pause(context.shard.now);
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

    /// Gives up a sliced route unless it is still that of the queue's next dead letter.
    fn drop_outdated_route(&mut self, queue: &mut Queue, def: &Arc<QueueDef>) {
        self.sliced.take_if(|sliced| {
            let is_next = queue
                .next_dead_letter()
                .is_some_and(|dead| dead.seq == sliced.seq);
            !is_next || queue.is_drained() || !Arc::ptr_eq(&sliced.def, def)
        });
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
    /// If the routing budget runs out first, it leaves the route in `self.sliced`.
    fn send_next(
        &mut self,
        stored: &[u8],
        queue: &mut Queue,
        effects: &mut Effects,
        share: &mut RoutingShare,
        context: &mut DeadLetterContext,
    ) {
        let settings = queue.settings();
        let route_settings = settings.dead_letter.as_ref();
        let is_at_least_once = route_settings.is_some_and(|route| route.at_least_once);
        // A delayed message has had its confirm, so a nack cannot be passed on to its publisher.
        let retries_after_nack = is_at_least_once || settings.kind == QueueKind::Holding;
        let dead = queue.next_dead_letter().expect("its body has been read");
        let seq = dead.seq;
        let reason = dead.reason;

        let sliced = self.sliced.take().map(|sliced| sliced.route);
        let result = match route(context.def, dead, stored, sliced, share, &mut context.shard) {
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
            Err(NotRouted::Sliced(route)) => {
                let def = context.def.clone();
                self.sliced = Some(Box::new(SlicedLetter { seq, def, route }));
                return;
            }
            // Every target has it from an earlier try.
            Ok(_) => DeadLetterResult::Finished,
            // The targets that it waited for are gone, and the others have it.
            Err(_) if !dead.taken_by.is_empty() => DeadLetterResult::Finished,
            // It waits for a route.
            Err(NotRouted::Dropped(why)) if is_at_least_once && why != DropReason::Deleted => {
                DeadLetterResult::Blocked(Blockage::default())
            }
            Err(NotRouted::Dropped(why)) => {
                context.count_dropped(why, 1);
                DeadLetterResult::Finished
            }
        };
        queue.mark_dead_letter_sent();
        queue.handle_dead_letter_result(seq, reason, result, context.shard.now, effects);
    }
}
