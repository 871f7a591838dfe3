//! Work on so many messages that it is done in slices.
//!
//! A queue carries out its bulk operations one after the other. It delivers nothing meanwhile, so
//! that the order of its messages holds.

use std::ops::Range;

use super::index::Detached;
use super::levels::Position;
use super::states::MessageStates;
use super::{Dispatch, Effect, Effects, Queue, WorkBudget};
use crate::base::{ClientAddress, Now, Seq, SeqSet};
use crate::message::{Reply, Settlement};

/// A peek stops after the message that takes its total size past this.
pub(super) const MAX_PEEK_BYTES: u64 = 32 << 20;
/// Skipping a message only reads one bit, so a step skips up to this many.
const SKIPS_PER_STEP: u64 = 64;

#[derive(Debug)]
pub(super) enum BulkOp {
    /// Settles the messages that a client had not settled when it left.
    Release(SeqSet, Settlement),
    /// Settles the client's unacked messages in a range of sequence numbers.
    Settle(ClientAddress, Range<u64>, Settlement),
    /// Removes messages for a purge or a deletion.
    Discard(Detached),
    /// Indexes the waiting messages under new settings.
    Reindex,
    Peek(Peek),
    /// Has the messages with these numbers stored durably, as the queue has become a quorum queue.
    MakeDurable(Range<Seq>),
    /// Emits an effect, once the operations before it are done.
    Emit(Effect),
}

/// Shows a client some of the ready messages, and leaves them in the queue.
#[derive(Debug)]
pub(super) struct Peek {
    pub(super) client: ClientAddress,
    next: Position,
    left_to_skip: u64,
    left_to_show: u32,
    /// How many ready messages follow the ones that have been shown.
    remaining: u64,
    shown_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unfinished,
    Finished,
}

impl Queue {
    /// Adds an operation, and does a little bulk work at once. A small operation is finished on
    /// return, unless others are ahead of it.
    pub(super) fn start_bulk_op(&mut self, operation: BulkOp, now: Now, effects: &mut Effects) {
        self.bulk_ops.push_back(operation);
        self.run_bulk_ops(now, &mut WorkBudget::for_request(), effects);
    }

    pub(super) fn emit_after_bulk_ops(&mut self, effect: Effect, effects: &mut Effects) {
        if self.bulk_ops.is_empty() {
            effects.push_back(effect);
        } else {
            self.bulk_ops.push_back(BulkOp::Emit(effect));
        }
    }

    pub(super) fn run_bulk_ops(
        &mut self,
        now: Now,
        budget: &mut WorkBudget,
        effects: &mut Effects,
    ) {
        budget.repeat(|| self.step_bulk_op(now, effects));
    }

    /// Takes one step of the first operation. Returns whether there is one.
    fn step_bulk_op(&mut self, now: Now, effects: &mut Effects) -> bool {
        let Some(operation) = self.bulk_ops.front_mut() else {
            return false;
        };
        let progress = match operation {
            BulkOp::Release(seqs, settlement) => match seqs.pop_first() {
                Some(seq) => {
                    self.states.settle(seq, *settlement, now, effects);
                    Progress::Unfinished
                }
                None => Progress::Finished,
            },
            BulkOp::Settle(client, seqs, settlement) => {
                if let Some(unacked) = self.consumers.unacked_mut(*client)
                    && let Some(seq) = seqs.next().map(Seq)
                {
                    if unacked.remove(seq) {
                        self.states.settle(seq, *settlement, now, effects);
                    }
                    Progress::Unfinished
                } else {
                    self.consumers.refresh(*client, effects);
                    Progress::Finished
                }
            }
            BulkOp::Discard(messages) => match messages.pop() {
                Some(seq) => {
                    self.states.discard(seq, effects);
                    Progress::Unfinished
                }
                None => Progress::Finished,
            },
            BulkOp::Reindex => {
                if self.states.index.reindex_one(now) {
                    Progress::Unfinished
                } else {
                    Progress::Finished
                }
            }
            BulkOp::Peek(peek) => peek.step(&self.states, effects),
            BulkOp::MakeDurable(seqs) => {
                match self.states.index.metas().iter_from(seqs.start).next() {
                    Some((seq, _)) if seq < seqs.end => {
                        seqs.start = seq.next();
                        effects.push_back(Effect::MakeDurable(seq));
                        Progress::Unfinished
                    }
                    _ => Progress::Finished,
                }
            }
            BulkOp::Emit(effect) => {
                effects.push_back(*effect);
                Progress::Finished
            }
        };
        if progress == Progress::Finished {
            self.bulk_ops.pop_front();
        }
        true
    }
}

impl Peek {
    pub(super) fn new(client: ClientAddress, offset: u64, count: u32, ready_count: u64) -> Self {
        Self {
            client,
            next: Position::HEAD,
            left_to_skip: offset,
            left_to_show: count,
            remaining: ready_count.saturating_sub(offset),
            shown_bytes: 0,
        }
    }

    /// Shows one message, or skips a few.
    fn step(&mut self, states: &MessageStates, effects: &mut Effects) -> Progress {
        let most_skips = SKIPS_PER_STEP.div_ceil(states.index.iteration_cost());
        let skip_count = self.left_to_skip.min(most_skips);
        let found = states.index.ready_from(self.next).nth(skip_count as usize);
        let wants_more = self.left_to_show > 0 && self.shown_bytes <= MAX_PEEK_BYTES;
        let Some(position) = found.filter(|_| wants_more) else {
            effects.push_back(Effect::reply(self.client, Reply::Done));
            return Progress::Finished;
        };
        if skip_count > 0 {
            self.left_to_skip -= skip_count;
            self.next = position;
            return Progress::Unfinished;
        }
        let meta = states.index.meta(position.seq);
        self.next = position.successor();
        self.left_to_show -= 1;
        self.remaining = self.remaining.saturating_sub(1);
        self.shown_bytes += u64::from(meta.weight_bytes());
        effects.push_back(Effect::Deliver(Dispatch {
            remaining: Some(self.remaining.try_into().unwrap_or(u32::MAX)),
            is_peek: true,
            ..states.describe_delivery(self.client, position.seq, meta)
        }));
        Progress::Unfinished
    }
}
