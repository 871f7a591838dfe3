//! The messages that one proxy has taken and that its queue has not confirmed.
//!
//! Each has a number, by which a quorum queue knows a repeat. Numbers are consecutive, and must
//! never be used again for another message, so each boot starts above those of the one before.
//!
//! Messages are kept, sent and repeated as the runs that they came in. A run is finished once the
//! queue has answered all of it.

use std::collections::VecDeque;
use std::ops::Range;

use super::awaiting_proxies::{PendingId, PublishesAwaitingProxies};
use super::run_outcomes::RunOutcomes;
use crate::queues::confirms::PublishOutcome;
use crate::queues::packed_run::{PackedRun, RunMask};
use crate::queues::wire::PublishHeader;

pub(crate) struct ProxiedPublish {
    pub(crate) pending_id: PendingId,
    pub(crate) messages: PackedRun,
    /// Set for a dead letter whose target dead-letters what it refuses. That queue has then taken
    /// charge of the message, and a nack would only have it sent, and so copied, again.
    pub(crate) nack_counts_as_ack: bool,
}

pub(super) struct UnconfirmedPublishes {
    /// From the oldest that is unfinished.
    runs: VecDeque<NumberedRun>,
    next_number: u64,
    bytes: u64,
}

struct NumberedRun {
    numbers: Range<u64>,
    /// `None` once the run is finished.
    publish: Option<ProxiedPublish>,
    unanswered: RunMask,
    outcomes: RunOutcomes,
}

impl ProxiedPublish {
    /// About how much memory it takes while it is unconfirmed.
    fn held_bytes(&self) -> u64 {
        (self.messages.as_bytes().len() + size_of::<NumberedRun>()) as u64
    }

    /// Answers all of its messages without sending them.
    pub(super) fn refuse(self, awaiting_proxies: &mut PublishesAwaitingProxies) {
        let mut outcomes = RunOutcomes::default();
        let all = RunMask::of(0..self.messages.count());
        outcomes.record(all, PublishOutcome::Unreachable);
        awaiting_proxies.confirm(self.pending_id, outcomes);
    }
}

impl UnconfirmedPublishes {
    pub(super) fn new(first_number: u64) -> Self {
        Self {
            runs: VecDeque::new(),
            next_number: first_number,
            bytes: 0,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Covers every unfinished run.
    pub(super) fn numbers(&self) -> Range<u64> {
        let oldest = self.runs.front();
        oldest.map_or(self.next_number, |run| run.numbers.start)..self.next_number
    }

    #[inline]
    pub(super) fn push(&mut self, publish: ProxiedPublish) {
        let count = publish.messages.count();
        let numbers = self.next_number..self.next_number + count as u64;
        self.next_number = numbers.end;
        self.bytes += publish.held_bytes();
        self.runs.push_back(NumberedRun {
            numbers,
            publish: Some(publish),
            unanswered: RunMask::of(0..count),
            outcomes: RunOutcomes::default(),
        });
    }

    /// What to send for each unfinished run, oldest first.
    #[inline]
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (PublishHeader, &PackedRun)> {
        let oldest_number = self.numbers().start;
        self.runs.iter().filter_map(move |run| {
            let header = PublishHeader {
                first_number: run.numbers.start,
                unconfirmed_span: (run.numbers.start - oldest_number) as u32 + 1,
            };
            Some((header, &run.publish.as_ref()?.messages))
        })
    }

    /// Records the queue's answer, and passes on the outcomes of each run that it finishes. A
    /// publish that was repeated may be answered twice, and only the first time counts.
    pub(super) fn confirm(
        &mut self,
        numbers: Range<u64>,
        outcome: PublishOutcome,
        awaiting_proxies: &mut PublishesAwaitingProxies,
    ) {
        let first_position = self
            .runs
            .partition_point(|run| run.numbers.end <= numbers.start);
        for run in self.runs.range_mut(first_position..) {
            if run.numbers.start >= numbers.end {
                break;
            }
            if let Some(finished) = run.answer(&numbers, outcome) {
                self.bytes -= finished.held_bytes();
                awaiting_proxies.confirm(finished.pending_id, run.outcomes);
            }
        }
        while self
            .runs
            .pop_front_if(|run| run.publish.is_none())
            .is_some()
        {}
    }

    pub(super) fn check_invariants(&self) {
        let publishes = self.runs.iter().filter_map(|run| run.publish.as_ref());
        let bytes: u64 = publishes.map(ProxiedPublish::held_bytes).sum();
        assert_eq!(self.bytes, bytes, "unconfirmed publishes are miscounted");
    }
}

impl NumberedRun {
    /// `numbers` must overlap the run's. Returns the publish if that finishes the run.
    fn answer(&mut self, numbers: &Range<u64>, outcome: PublishOutcome) -> Option<ProxiedPublish> {
        let publish = self.publish.as_ref()?;
        let Range { start, end } = self.numbers;
        let index_of = |number: u64| (number.clamp(start, end) - start) as usize;
        let indexes = index_of(numbers.start)..index_of(numbers.end);
        let answered = self.unanswered.take(RunMask::of(indexes));
        if outcome != PublishOutcome::Nack || !publish.nack_counts_as_ack {
            self.outcomes.record(answered, outcome);
        }
        self.publish.take_if(|_| self.unanswered.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{ClientAddress, ConnectionId, ShardId};
    use crate::message::Meta;
    use crate::queues::confirms::PublishOutcome::{Ack, Nack, Unreachable};
    use crate::queues::proxy::OwedConfirm;

    /// A proxy's publishes 10 to 13 in one run, and 14 to 17 in another.
    fn two_runs(awaiting: &mut PublishesAwaitingProxies) -> UnconfirmedPublishes {
        let connection = ConnectionId {
            shard: ShardId(0),
            serial: 1,
        };
        let owed = OwedConfirm {
            publisher: ClientAddress::from(connection),
            first_confirm_number: None,
            count: 4,
            credit_bytes: 0,
            outcomes: RunOutcomes::default(),
            needs_classic_sync: false,
        };
        let mut unconfirmed = UnconfirmedPublishes::new(10);
        for _ in 0..2 {
            unconfirmed.push(ProxiedPublish {
                pending_id: awaiting.add(owed, 1).id,
                messages: PackedRun::pack([(Meta::default(), &b"m"[..]); 4].into_iter()),
                nack_counts_as_ack: false,
            });
        }
        unconfirmed
    }

    #[test]
    fn each_publish_of_a_run_keeps_its_first_answer() {
        let awaiting = &mut PublishesAwaitingProxies::default();
        let mut unconfirmed = two_runs(awaiting);
        unconfirmed.confirm(8..11, Ack, awaiting);
        unconfirmed.confirm(13..16, Nack, awaiting);
        assert_eq!(awaiting.take_finished().count(), 0);

        unconfirmed.confirm(unconfirmed.numbers(), Unreachable, awaiting);
        let finished = awaiting.take_finished();
        let spans: Vec<_> = finished.flat_map(|run| run.outcomes.spans(4)).collect();
        let first_run = [(0..1, Ack), (1..3, Unreachable), (3..4, Nack)];
        assert_eq!(spans[..3], first_run);
        assert_eq!(spans[3..], [(0..2, Nack), (2..4, Unreachable)]);
        assert_eq!(unconfirmed.bytes(), 0);
    }

    #[test]
    fn replicas_are_told_to_remember_all_of_a_run_that_is_partly_answered() {
        let awaiting = &mut PublishesAwaitingProxies::default();
        let mut unconfirmed = two_runs(awaiting);
        unconfirmed.confirm(10..13, Nack, awaiting);
        let (last, _) = unconfirmed.iter().next_back().unwrap();
        assert_eq!(last.first_number + 1 - u64::from(last.unconfirmed_span), 10);
    }
}
