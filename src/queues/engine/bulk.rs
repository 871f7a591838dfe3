//! Work on so many messages that it is done in slices.
//!
//! A queue carries out its bulk operations one after the other. It delivers nothing meanwhile, so
//! that the order of its messages holds.

use std::ops::Range;

use super::index::Detached;
use super::levels::Position;
use super::states::MessageStates;
use super::{Dispatch, Effect, Effects, Queue, WorkBudget, reply};
use crate::base::{ConsumerAddress, Now, Seq, SeqSet};
use crate::message::{Reply, Settlement};

/// A peek stops after the message that takes it past this.
const MAX_PEEK_BYTES: u64 = 32 << 20;
/// Passing over a message only reads a bit, so a step covers this many.
const SKIPS_PER_STEP: u64 = 64;

#[derive(Debug)]
pub(crate) enum BulkOp {
    /// Settles what a client held when it left.
    Release(SeqSet, Settlement),
    /// Settles those in a range that the client holds.
    Settle(ConsumerAddress, Range<u64>, Settlement),
    Discard(Detached),
    /// Indexes the waiting messages under new settings.
    Reindex,
    Peek(Peek),
    /// Follows the operations before it.
    Then(Effect),
}

#[derive(Debug)]
pub(crate) struct Peek {
    pub(crate) client: ConsumerAddress,
    next: Position,
    to_skip: u64,
    to_show: u32,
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
        let Some(op) = self.bulk_ops.front_mut() else {
            return false;
        };
        let mut progress = Progress::Unfinished;
        match op {
            BulkOp::Release(seqs, settlement) => match seqs.pop_first() {
                Some(seq) => self.states.settle(seq, *settlement, now, effects),
                None => progress = Progress::Finished,
            },
            BulkOp::Settle(client, seqs, settlement) => {
                match (self.consumers.held_by(*client), seqs.next().map(Seq)) {
                    (Some(held), Some(seq)) => {
                        if held.remove(seq) {
                            self.states.settle(seq, *settlement, now, effects);
                        }
                    }
                    _ => {
                        self.consumers.reconsider(*client, effects);
                        progress = Progress::Finished;
                    }
                }
            }
            BulkOp::Discard(messages) => match messages.pop() {
                Some(seq) => _ = self.states.discard(seq, effects),
                None => progress = Progress::Finished,
            },
            BulkOp::Reindex => {
                if !self.states.index.reindex_one(now) {
                    progress = Progress::Finished;
                }
            }
            BulkOp::Peek(peek) => progress = peek.step(&self.states, effects),
            BulkOp::Then(effect) => {
                effects.push_back(*effect);
                progress = Progress::Finished;
            }
        }
        if progress == Progress::Finished {
            self.bulk_ops.pop_front();
        }
        true
    }
}

impl Peek {
    pub(crate) fn new(client: ConsumerAddress, offset: u64, count: u32, ready_count: u64) -> Self {
        Self {
            client,
            next: Position::HEAD,
            to_skip: offset,
            to_show: count,
            remaining: ready_count.saturating_sub(offset),
            shown_bytes: 0,
        }
    }

    /// Shows one message, or passes over a few.
    fn step(&mut self, states: &MessageStates, effects: &mut Effects) -> Progress {
        let skip_count = self.to_skip.min(SKIPS_PER_STEP);
        let found = states.index.ready_from(self.next).nth(skip_count as usize);
        let wants_more = self.to_show > 0 && self.shown_bytes <= MAX_PEEK_BYTES;
        let Some(position) = found.filter(|_| wants_more) else {
            effects.push_back(reply(self.client, Reply::Done));
            return Progress::Finished;
        };
        if skip_count > 0 {
            self.to_skip -= skip_count;
            self.next = position;
            return Progress::Unfinished;
        }
        let meta = states.index.meta(position.seq);
        self.next = position.successor();
        self.to_show -= 1;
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
