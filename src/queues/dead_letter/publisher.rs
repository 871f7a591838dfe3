//! The shard's side of dead-lettering: it shares out the memory, sends each dead letter to its
//! targets, and collects their confirms. One target that hangs must never hold up the others.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::drops::DropLog;
use super::memory::{MemoryBudget, Reservation};
use super::routing::Routed;
use super::{Notice, NoticeKind, SourceSerial};
use crate::base::{Address, ClientAddress, Deadline, QueueId, QueueRef, Seq, ShardId, SteadyTime};
use crate::catalog::QueueDef;
use crate::message::{DropReason, Event, Message};
use crate::queues::QueueContext;
use crate::queues::confirms::PublishOutcome;
use crate::queues::engine::{Blockage, DeadLetterResult, Reason};

/// A target that takes longer than this to confirm is sent nothing more until it does, and what it
/// has been sent makes way for other dead letters.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// A queue is granted at least this much memory at a time, so that it need not wait in line again
/// for each small dead letter.
const MIN_GRANT_BYTES: u64 = 64 << 10;

/// Pass it its events with [`handle_event`](Self::handle_event). Before each flush, call
/// [`take_notices`](Self::take_notices), and give each notice to its queue.
#[derive(Debug)]
pub(crate) struct DeadLetterPublisher {
    address: ClientAddress,
    memory: MemoryBudget,
    /// The queues that wait for memory or for the lease, in the order in which they asked.
    memory_requests: VecDeque<MemoryRequest>,
    /// Those that some target has yet to confirm.
    dead_letters: HashMap<DeadLetterId, PendingDeadLetter>,
    /// Those that some target has yet to be sent. They go before any that is not yet read.
    unsent: VecDeque<UnsentDeadLetter>,
    /// By the `confirm_number` of the first target. Each target has a number of its own.
    copies: BTreeMap<u64, SentCopy>,
    next_confirm_number: u64,
    /// The copies below this number are overdue.
    first_timely_publish_seq: u64,
    /// How many overdue copies each target has.
    overdue_targets: HashMap<QueueId, u32>,
    /// Numbers dead letters and sources.
    last_serial: u64,
    notices: Vec<Notice>,
    drops: DropLog,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct DeadLetterId(u64);

#[derive(Debug)]
pub(super) struct MemoryRequest {
    pub(super) source: QueueRef,
    pub(super) source_serial: SourceSerial,
    pub(super) bytes: u64,
}

#[derive(Debug)]
pub(super) struct PendingDeadLetter {
    pub(super) source: Arc<QueueDef>,
    pub(super) source_serial: SourceSerial,
    pub(super) seq: Seq,
    pub(super) reason: Reason,
    /// Whether a target's nack means to try again. If not, that target goes without.
    pub(super) retries_after_nack: bool,
    /// What it takes from its queue's window.
    pub(super) window_bytes: u64,
    pub(super) unconfirmed_count: usize,
    /// The targets that are not to be sent it again, including those of earlier tries.
    pub(super) taken_by: SmallVec<[QueueId; 2]>,
    /// The targets to retry: they nacked or were unreachable.
    pub(super) blocked_by: Vec<QueueId>,
}

#[derive(Debug)]
struct UnsentDeadLetter {
    id: DeadLetterId,
    routed: Routed,
    /// For the message in `routed`. The last copy takes it over.
    reservation: Reservation,
}

/// One publish of a dead letter, to some queues of one log.
#[derive(Debug)]
struct SentCopy {
    dead_letter: DeadLetterId,
    targets: SmallVec<[Target; 1]>,
    unconfirmed_count: usize,
    sent_at: SteadyTime,
    reservation: Reservation,
}

#[derive(Clone, Copy, Debug)]
struct Target {
    id: QueueId,
    /// Set by the event that comes ahead of such a nack.
    is_unreachable: bool,
}

impl DeadLetterPublisher {
    pub(crate) fn new(shard: ShardId) -> Self {
        Self {
            address: Address::DeadLetters(shard).into(),
            memory: MemoryBudget::default(),
            memory_requests: VecDeque::new(),
            dead_letters: HashMap::default(),
            unsent: VecDeque::new(),
            copies: BTreeMap::new(),
            next_confirm_number: 1,
            first_timely_publish_seq: 1,
            overdue_targets: HashMap::default(),
            last_serial: 0,
            notices: Vec::new(),
            drops: DropLog::default(),
        }
    }

    /// Whether no confirm is expected soon.
    pub(crate) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.oldest_timely_copy().is_none() && self.notices.is_empty()
    }

    /// Whether [`take_notices`](Self::take_notices) has something to do now.
    pub(crate) fn has_work(&self, context: &QueueContext) -> bool {
        !self.notices.is_empty() || self.can_send_next() || self.can_grant_next(context)
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        let oldest = self.oldest_timely_copy();
        let overdue_at = oldest.map(|copy| copy.sent_at + OVERDUE_AFTER);
        Deadline::steady(overdue_at).or(Deadline::steady(self.drops.next_timeout()))
    }

    pub(crate) fn handle_event(&mut self, event: Event, context: &QueueContext) {
        match event {
            Event::TargetUnreachable { confirm_number } => {
                let (first, copy) = self.copy_with(confirm_number);
                copy.targets[(confirm_number - first) as usize].is_unreachable = true;
            }
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                for confirm_number in first..first + u64::from(count) {
                    self.handle_confirm(
                        confirm_number,
                        PublishOutcome::from_accepted(accepted),
                        context,
                    );
                }
            }
            _ => {}
        }
    }

    /// Sends what there is memory for, and returns what the queues must be told.
    pub(crate) fn take_notices(&mut self, context: &mut QueueContext) -> Vec<Notice> {
        self.mark_overdue(context.now.steady);
        self.send_unsent(context);
        while self.can_grant_next(context)
            && let Some(request) = self.memory_requests.pop_front()
        {
            self.notices.push(Notice {
                source: request.source,
                source_serial: request.source_serial,
                kind: NoticeKind::Granted(self.memory.reserve(request.bytes)),
            });
        }
        self.drops.log_if_due(context.now.steady);
        mem::take(&mut self.notices)
    }

    /// Counts and logs dead letters that will never reach a target.
    pub(crate) fn count_dropped(
        &mut self,
        source: &Arc<QueueDef>,
        reason: DropReason,
        count: u64,
        context: &QueueContext,
    ) {
        self.drops.count(source, reason, count, context);
    }

    pub(super) fn new_source_serial(&mut self) -> SourceSerial {
        SourceSerial(self.new_serial())
    }

    /// Returns `None` if the queue must wait for a notice that grants the memory.
    pub(super) fn request_memory(
        &mut self,
        mut request: MemoryRequest,
        context: &QueueContext,
    ) -> Option<Reservation> {
        request.bytes = request.bytes.max(MIN_GRANT_BYTES);
        if self.memory_requests.is_empty() && self.can_grant(request.bytes, context) {
            return Some(self.memory.reserve(request.bytes));
        }
        self.memory_requests.push_back(request);
        None
    }

    /// Takes on a dead letter that has at least one target.
    pub(super) fn publish(
        &mut self,
        dead_letter: PendingDeadLetter,
        routed: Routed,
        reservation: Reservation,
        context: &mut QueueContext,
    ) {
        debug_assert!(dead_letter.unconfirmed_count > 0);
        let id = DeadLetterId(self.new_serial());
        self.dead_letters.insert(id, dead_letter);
        self.unsent.push_back(UnsentDeadLetter {
            id,
            routed,
            reservation,
        });
        self.send_unsent(context);
    }

    fn new_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    fn can_grant(&self, bytes: u64, context: &QueueContext) -> bool {
        context.has_lease && self.unsent.is_empty() && self.memory.has_room(bytes)
    }

    fn can_grant_next(&self, context: &QueueContext) -> bool {
        let next = self.memory_requests.front();
        next.is_some_and(|request| self.can_grant(request.bytes, context))
    }

    fn can_send_next(&self) -> bool {
        let Some(next) = self.unsent.front() else {
            return false;
        };
        // One copy may always be under way, or a message larger than the budget would never leave.
        next.routed.is_last_copy()
            || self.memory.has_room(next.reservation.bytes())
            || self.oldest_timely_copy().is_none()
    }

    fn send_unsent(&mut self, context: &mut QueueContext) {
        while self.can_send_next()
            && let Some(mut next) = self.unsent.pop_front()
        {
            if next.routed.is_last_copy() {
                self.send_copy(next.id, &mut next.routed, next.reservation, context);
            } else {
                let reservation = self.memory.reserve(next.reservation.bytes());
                self.send_copy(next.id, &mut next.routed, reservation, context);
                self.unsent.push_front(next);
            }
        }
    }

    /// Sends a dead letter to its next targets.
    fn send_copy(
        &mut self,
        dead_letter: DeadLetterId,
        routed: &mut Routed,
        mut reservation: Reservation,
        context: &mut QueueContext,
    ) {
        let mut queues = SmallVec::<[QueueRef; 1]>::new();
        for queue in routed.take_next_targets() {
            if self.overdue_targets.contains_key(&queue.id) {
                self.record_confirm(dead_letter, queue.id, PublishOutcome::Unreachable, context);
            } else {
                queues.push(queue);
            }
        }
        if queues.is_empty() {
            return;
        }
        reservation.add_targets(queues.len());
        let confirm_number = self.next_confirm_number;
        self.next_confirm_number += queues.len() as u64;
        let message = Message::read(&routed.message);
        context
            .outbox
            .publish(self.address, &message, routed.meta, &queues, confirm_number);
        let targets = queues.iter().map(|queue| Target {
            id: queue.id,
            is_unreachable: false,
        });
        let copy = SentCopy {
            dead_letter,
            targets: targets.collect(),
            unconfirmed_count: queues.len(),
            sent_at: context.now.steady,
            reservation,
        };
        self.copies.insert(confirm_number, copy);
    }

    /// The copy that has a target with this number, and the number of that copy's first target.
    fn copy_with(&mut self, confirm_number: u64) -> (u64, &mut SentCopy) {
        let found = self.copies.range_mut(..=confirm_number).next_back();
        let (&first, copy) = found.expect("a log confirms each number once");
        (first, copy)
    }

    fn handle_confirm(
        &mut self,
        confirm_number: u64,
        mut confirm: PublishOutcome,
        context: &QueueContext,
    ) {
        let (first, copy) = self.copy_with(confirm_number);
        let target = copy.targets[(confirm_number - first) as usize];
        let dead_letter = copy.dead_letter;
        copy.unconfirmed_count -= 1;
        if copy.unconfirmed_count == 0 {
            self.forget_copy(first);
        }
        if confirm == PublishOutcome::Nack && target.is_unreachable {
            confirm = PublishOutcome::Unreachable;
        }
        self.record_confirm(dead_letter, target.id, confirm, context);
    }

    /// Frees a copy's memory, and if it was overdue, lets its targets be sent more.
    fn forget_copy(&mut self, first_confirm_number: u64) {
        let Some(copy) = self.copies.remove(&first_confirm_number) else {
            return;
        };
        let was_overdue = first_confirm_number < self.first_timely_publish_seq;
        if !was_overdue {
            return;
        }
        for target in &copy.targets {
            let count = self.overdue_targets.entry(target.id).or_default();
            *count -= 1;
            if *count == 0 {
                self.overdue_targets.remove(&target.id);
            }
        }
    }

    /// Takes one target's confirm, and after the last, tells the dead letter's queue.
    fn record_confirm(
        &mut self,
        id: DeadLetterId,
        target: QueueId,
        confirm: PublishOutcome,
        context: &QueueContext,
    ) {
        let dead_letter = self.dead_letters.get_mut(&id);
        let dead_letter = dead_letter.expect("a dead letter stays until its last confirm");
        match confirm {
            PublishOutcome::Ack => dead_letter.taken_by.push(target),
            PublishOutcome::Nack if !dead_letter.retries_after_nack => {
                self.drops
                    .count(&dead_letter.source, DropReason::Refused, 1, context);
                // If the dead letter is tried again for another target, this one is left out.
                dead_letter.taken_by.push(target);
            }
            PublishOutcome::Nack | PublishOutcome::Unreachable => {
                dead_letter.blocked_by.push(target)
            }
        }
        dead_letter.unconfirmed_count -= 1;
        if dead_letter.unconfirmed_count == 0
            && let Some(dead_letter) = self.dead_letters.remove(&id)
        {
            self.notices.push(dead_letter.into_notice());
        }
    }

    fn oldest_timely_copy(&self) -> Option<&SentCopy> {
        let mut timely = self.copies.range(self.first_timely_publish_seq..);
        timely.next().map(|(_, copy)| copy)
    }

    fn mark_overdue(&mut self, now: SteadyTime) {
        for (&confirm_number, copy) in self.copies.range_mut(self.first_timely_publish_seq..) {
            if now < copy.sent_at + OVERDUE_AFTER {
                return;
            }
            self.first_timely_publish_seq = confirm_number + 1;
            copy.reservation.mark_overdue();
            for target in &copy.targets {
                *self.overdue_targets.entry(target.id).or_default() += 1;
            }
            if let Some(dead_letter) = self.dead_letters.get_mut(&copy.dead_letter) {
                // Taking the bytes makes sure that they return to the window only once.
                let window_bytes = mem::take(&mut dead_letter.window_bytes);
                self.notices.push(Notice {
                    source: dead_letter.source.queue,
                    source_serial: dead_letter.source_serial,
                    kind: NoticeKind::Overdue { window_bytes },
                });
            }
        }
    }
}

impl PendingDeadLetter {
    fn into_notice(mut self) -> Notice {
        let result = if self.blocked_by.is_empty() {
            DeadLetterResult::Finished
        } else {
            self.blocked_by.sort_unstable();
            self.taken_by.sort_unstable();
            DeadLetterResult::Blocked(Blockage {
                blocked_by: self.blocked_by,
                accepted_by: self.taken_by.into_vec(),
            })
        };
        Notice {
            source: self.source.queue,
            source_serial: self.source_serial,
            kind: NoticeKind::Confirmed {
                seq: self.seq,
                reason: self.reason,
                result,
                window_bytes: self.window_bytes,
            },
        }
    }
}
