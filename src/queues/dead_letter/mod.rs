//! Publishes a shard's dead letters and delayed messages, like a client that waits for its confirms.
//! Both are called *letters* here. A queue keeps each one until it is told the result.
//!
//! The letters on their way share one [`MemoryBudget`], whatever the number of queues. A queue
//! reserves a letter's memory before it reads the body, and the memory returns when the targets have
//! answered. A log that is behind holds its answers back, and so slows the queues down.
//!
//! Nothing is routed while the node's definitions may be out of date.

mod drops;
mod memory;
mod routing;
mod source;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use self::drops::DropLog;
use self::memory::{MemoryBudget, Reservation};
use self::routing::Routed;
pub(crate) use self::source::{DeadLetterContext, DeadLetterSource};
use super::engine::{Blockage, DeadLetterResult, Reason};
use crate::base::{
    Address, ConsumerAddress, Deadline, QueueId, QueueRef, Seq, ShardId, SteadyTime,
};
use crate::catalog::QueueDef;
use crate::message::{DropReason, Event, Message};
use crate::queues::QueueContext;

/// A target that takes longer than this to answer is sent nothing more until it does, and what it has
/// been sent makes way for other letters.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// A queue's turn at the budget is for at least this much, which spares small letters a turn each.
const TURN_BYTES: u64 = 64 << 10;

/// In each round the shard passes its events to [`handle_event`](Self::handle_event), calls
/// [`take_notices`](Self::take_notices), and gives each notice to its queue's [`DeadLetterSource`].
#[derive(Debug)]
pub(crate) struct DeadLetterPublisher {
    address: ConsumerAddress,
    memory: MemoryBudget,
    /// The queues that wait for memory or for the lease, in the order in which they asked.
    waiting: VecDeque<MemoryRequest>,
    letters: HashMap<u64, PendingLetter>,
    /// The letters that have targets left to be sent to. They go before any that is not yet read.
    unsent: VecDeque<UnsentLetter>,
    /// By the receipt of their first target. Each target has a receipt of its own.
    publishes: BTreeMap<u64, PendingPublish>,
    next_publish_seq: u64,
    /// The publishes below this receipt are overdue.
    first_timely_publish_seq: u64,
    /// How many overdue publishes each target has.
    overdue_targets: HashMap<QueueId, u32>,
    /// Numbers letters and sources.
    last_serial: u64,
    notices: Vec<Notice>,
    drops: DropLog,
}

/// What the forwarder tells a queue.
#[derive(Debug)]
pub(crate) struct Notice {
    pub(crate) source: QueueRef,
    /// A quorum queue's next leader has another, and ignores what was meant for the last.
    source_serial: u64,
    kind: NoticeKind,
}

#[derive(Debug)]
enum NoticeKind {
    Granted(Reservation),
    /// A letter is overdue, and no longer counts against its queue's window.
    Overdue {
        window_bytes: u64,
    },
    Answered {
        seq: Seq,
        reason: Reason,
        result: DeadLetterResult,
        window_bytes: u64,
    },
}

#[derive(Debug)]
struct MemoryRequest {
    source: QueueRef,
    source_serial: u64,
    bytes: u64,
}

#[derive(Debug)]
struct PendingLetter {
    source: Arc<QueueDef>,
    source_serial: u64,
    seq: Seq,
    reason: Reason,
    /// Whether a target's refusal means to try again. If not, that target goes without.
    keeps_refused: bool,
    /// What it takes from its queue's window.
    window_bytes: u64,
    unanswered_count: usize,
    taken_by: SmallVec<[QueueId; 2]>,
    blocked_by: Vec<QueueId>,
}

#[derive(Debug)]
struct UnsentLetter {
    serial: u64,
    routed: Routed,
    /// For the copy in `routed`. The last publish takes it over.
    reservation: Reservation,
}

/// One copy of a letter, for some queues of one log.
#[derive(Debug)]
struct PendingPublish {
    letter: u64,
    targets: SmallVec<[Target; 1]>,
    unanswered_count: usize,
    sent_at: SteadyTime,
    reservation: Reservation,
}

#[derive(Clone, Copy, Debug)]
struct Target {
    id: QueueId,
    is_unreachable: bool,
}

#[derive(Clone, Copy, Debug)]
enum Status {
    Confirmed,
    Nacked,
    Unreachable,
}

impl DeadLetterPublisher {
    pub(crate) fn new(shard: ShardId) -> Self {
        Self {
            address: Address::DeadLetters(shard).into(),
            memory: MemoryBudget::default(),
            waiting: VecDeque::new(),
            letters: HashMap::default(),
            unsent: VecDeque::new(),
            publishes: BTreeMap::new(),
            next_publish_seq: 1,
            first_timely_publish_seq: 1,
            overdue_targets: HashMap::default(),
            last_serial: 0,
            notices: Vec::new(),
            drops: DropLog::default(),
        }
    }

    /// Whether no answer is expected soon. A clean stop waits for that, so as not to duplicate letters.
    pub(crate) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.oldest_timely().is_none() && self.notices.is_empty()
    }

    /// Whether [`take_notices`](Self::take_notices) has something to do now.
    pub(crate) fn has_work(&self, context: &QueueContext) -> bool {
        !self.notices.is_empty() || self.can_send() || self.can_grant_next(context)
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        let overdue_at = self
            .oldest_timely()
            .map(|publish| publish.sent_at + OVERDUE_AFTER);
        Deadline::steady(overdue_at).or(Deadline::steady(self.drops.next_timeout()))
    }

    pub(crate) fn handle_event(&mut self, event: Event, context: &QueueContext) {
        match event {
            Event::TargetUnreachable { publish_seq } => {
                let (first, publish) = self.publish_with(publish_seq);
                publish.targets[(publish_seq - first) as usize].is_unreachable = true;
            }
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                for publish_seq in first..first + u64::from(count) {
                    self.handle_confirm(publish_seq, accepted, context);
                }
            }
            _ => {}
        }
    }

    /// Sends what there is memory for, and returns what the queues must hear.
    pub(crate) fn take_notices(&mut self, context: &mut QueueContext) -> Vec<Notice> {
        self.mark_overdue(context.now.steady);
        self.send_unsent(context);
        while self.can_grant_next(context)
            && let Some(request) = self.waiting.pop_front()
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

    /// Counts and logs letters that will never reach a target.
    pub(crate) fn count_dropped(
        &mut self,
        source: &Arc<QueueDef>,
        reason: DropReason,
        count: u64,
        context: &QueueContext,
    ) {
        self.drops.count(source, reason, count, context);
    }

    fn new_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Returns `None` if the queue must wait for a notice.
    fn request_memory(
        &mut self,
        mut request: MemoryRequest,
        context: &QueueContext,
    ) -> Option<Reservation> {
        request.bytes = request.bytes.max(TURN_BYTES);
        if self.waiting.is_empty() && self.can_grant(request.bytes, context) {
            return Some(self.memory.reserve(request.bytes));
        }
        self.waiting.push_back(request);
        None
    }

    fn can_grant(&self, bytes: u64, context: &QueueContext) -> bool {
        context.has_lease && self.unsent.is_empty() && self.memory.has_room(bytes)
    }

    fn can_grant_next(&self, context: &QueueContext) -> bool {
        let next = self.waiting.front();
        next.is_some_and(|request| self.can_grant(request.bytes, context))
    }

    /// Takes on a letter that has at least one target.
    fn forward(
        &mut self,
        letter: PendingLetter,
        routed: Routed,
        reservation: Reservation,
        context: &mut QueueContext,
    ) {
        let serial = self.new_serial();
        self.letters.insert(serial, letter);
        self.unsent.push_back(UnsentLetter {
            serial,
            routed,
            reservation,
        });
        self.send_unsent(context);
    }

    fn can_send(&self) -> bool {
        let Some(next) = self.unsent.front() else {
            return false;
        };
        // One publish may always be under way, or a letter larger than the budget would never leave.
        next.routed.is_last_copy()
            || self.memory.has_room(next.reservation.bytes())
            || self.oldest_timely().is_none()
    }

    fn send_unsent(&mut self, context: &mut QueueContext) {
        while self.can_send()
            && let Some(mut letter) = self.unsent.pop_front()
        {
            if letter.routed.is_last_copy() {
                self.send_copy(
                    letter.serial,
                    &mut letter.routed,
                    letter.reservation,
                    context,
                );
            } else {
                let reservation = self.memory.reserve(letter.reservation.bytes());
                self.send_copy(letter.serial, &mut letter.routed, reservation, context);
                self.unsent.push_front(letter);
            }
        }
    }

    fn send_copy(
        &mut self,
        letter: u64,
        routed: &mut Routed,
        mut reservation: Reservation,
        context: &mut QueueContext,
    ) {
        let mut queues = SmallVec::<[QueueRef; 1]>::new();
        for queue in routed.take_next_targets() {
            if self.overdue_targets.contains_key(&queue.id) {
                self.answer(letter, queue.id, Status::Unreachable, context);
            } else {
                queues.push(queue);
            }
        }
        if queues.is_empty() {
            return;
        }
        reservation.add_targets(queues.len());
        let publish_seq = self.next_publish_seq;
        self.next_publish_seq += queues.len() as u64;
        let message = Message::read(&routed.message);
        context
            .outbox
            .publish(self.address, &message, routed.meta, &queues, publish_seq);
        let targets = queues.iter().map(|queue| Target {
            id: queue.id,
            is_unreachable: false,
        });
        let publish = PendingPublish {
            letter,
            targets: targets.collect(),
            unanswered_count: queues.len(),
            sent_at: context.now.steady,
            reservation,
        };
        self.publishes.insert(publish_seq, publish);
    }

    /// The publish that a receipt belongs to, and that publish's first receipt.
    fn publish_with(&mut self, publish_seq: u64) -> (u64, &mut PendingPublish) {
        let found = self.publishes.range_mut(..=publish_seq).next_back();
        let (&first, publish) = found.expect("a log answers each receipt once");
        (first, publish)
    }

    fn handle_confirm(&mut self, publish_seq: u64, accepted: bool, context: &QueueContext) {
        let (first, publish) = self.publish_with(publish_seq);
        let target = publish.targets[(publish_seq - first) as usize];
        let letter = publish.letter;
        publish.unanswered_count -= 1;
        if publish.unanswered_count == 0 {
            self.end_publish(first);
        }
        let status = if accepted {
            Status::Confirmed
        } else if target.is_unreachable {
            Status::Unreachable
        } else {
            Status::Nacked
        };
        self.answer(letter, target.id, status, context);
    }

    fn end_publish(&mut self, first_publish_seq: u64) {
        let publish = self.publishes.remove(&first_publish_seq);
        let Some(publish) = publish.filter(|_| first_publish_seq < self.first_timely_publish_seq)
        else {
            return;
        };
        for target in &publish.targets {
            let count = self.overdue_targets.entry(target.id).or_default();
            *count -= 1;
            if *count == 0 {
                self.overdue_targets.remove(&target.id);
            }
        }
    }

    /// Takes one target's answer, and reports the letter once it has them all.
    fn answer(&mut self, serial: u64, target: QueueId, status: Status, context: &QueueContext) {
        let letter = self.letters.get_mut(&serial);
        let letter = letter.expect("a letter stays until all its targets have answered");
        match status {
            Status::Confirmed => letter.taken_by.push(target),
            Status::Nacked if !letter.keeps_refused => {
                self.drops
                    .count(&letter.source, DropReason::Refused, 1, context);
                // If another target blocks the letter, this one is not asked again.
                letter.taken_by.push(target);
            }
            Status::Nacked | Status::Unreachable => letter.blocked_by.push(target),
        }
        letter.unanswered_count -= 1;
        if letter.unanswered_count == 0
            && let Some(letter) = self.letters.remove(&serial)
        {
            self.notices.push(letter.into_notice());
        }
    }

    fn oldest_timely(&self) -> Option<&PendingPublish> {
        let mut timely = self.publishes.range(self.first_timely_publish_seq..);
        timely.next().map(|(_, publish)| publish)
    }

    fn mark_overdue(&mut self, now: SteadyTime) {
        for (&publish_seq, publish) in self.publishes.range_mut(self.first_timely_publish_seq..) {
            if now < publish.sent_at + OVERDUE_AFTER {
                return;
            }
            self.first_timely_publish_seq = publish_seq + 1;
            publish.reservation.mark_overdue();
            for target in &publish.targets {
                *self.overdue_targets.entry(target.id).or_default() += 1;
            }
            if let Some(letter) = self.letters.get_mut(&publish.letter) {
                self.notices.push(Notice {
                    source: letter.source.queue,
                    source_serial: letter.source_serial,
                    kind: NoticeKind::Overdue {
                        window_bytes: mem::take(&mut letter.window_bytes),
                    },
                });
            }
        }
    }
}

impl PendingLetter {
    fn into_notice(mut self) -> Notice {
        let result = if self.blocked_by.is_empty() {
            DeadLetterResult::Finished
        } else {
            self.blocked_by.sort_unstable();
            self.taken_by.sort_unstable();
            DeadLetterResult::Blocked(Blockage {
                blocked_by: self.blocked_by,
                taken_by: self.taken_by.into_vec(),
            })
        };
        Notice {
            source: self.source.queue,
            source_serial: self.source_serial,
            kind: NoticeKind::Answered {
                seq: self.seq,
                reason: self.reason,
                result,
                window_bytes: self.window_bytes,
            },
        }
    }
}
