//! This node's commands, from when they are submitted until they are answered.
//!
//! One batch is on its way at a time, and is sent again until it has been applied or its time is
//! up. Each command is answered exactly once. A timeout says that the change was not made only if
//! the command was never proposed.

use std::collections::VecDeque;
use std::time::Duration;

use super::state::{AppliedProposal, Proposal, ProposalId};
use crate::base::{Error, ErrorKind, SteadyTime};
use crate::catalog::Answer;
use crate::catalog::{Command, Origin, Reply};
use crate::cluster::links::Incarnation;

/// How long a command may take to be applied. It is long enough for an election or two.
const APPLY_TIMEOUT: Duration = Duration::from_secs(5);
const RESEND_INTERVAL: Duration = Duration::from_millis(1500);
/// How long an applied change may wait to be acknowledged. A lagging node gets its last grant
/// within 2 s and a lease lasts 3 s, so this runs out only if the majority is lost meanwhile.
pub(crate) const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_BATCH_COMMANDS: usize = 512;

const NEVER_PROPOSED: &str =
    "the change was not made, because this node cannot reach a majority of the cluster";
const IN_DOUBT: &str =
    "a majority of the cluster did not confirm the change in time; it may yet take effect";

/// A command moves from `waiting` to `in_flight` to `applied`.
pub(super) struct Proposer {
    /// That of the latest batch.
    last_id: ProposalId,
    waiting: VecDeque<Request>,
    in_flight: Option<ProposedBatch>,
    applied: VecDeque<AppliedBatch>,
}

struct Request {
    command: Command,
    reply: Reply,
    deadline: SteadyTime,
}

struct ProposedBatch {
    requests: Vec<Request>,
    /// The encoded [`Proposal`].
    data: Vec<u8>,
    sent_at: SteadyTime,
    sent_in_term: u64,
}

/// Answers that wait until no node can serve a catalog without the change. Errors and no-ops wait
/// too, since they may reveal an earlier change that has not been acknowledged.
struct AppliedBatch {
    index: u64,
    deadline: SteadyTime,
    requests: Vec<Request>,
    answers: Vec<Answer>,
}

impl Proposer {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        Self {
            last_id: ProposalId {
                incarnation,
                serial: 0,
            },
            waiting: VecDeque::new(),
            in_flight: None,
            applied: VecDeque::new(),
        }
    }

    pub(super) fn submit(&mut self, command: Command, reply: Reply, now: SteadyTime) {
        self.waiting.push_back(Request {
            command: command.for_cluster(),
            reply,
            deadline: now + APPLY_TIMEOUT,
        });
    }

    /// Submits a command whose outcome nobody waits for.
    pub(super) fn submit_unanswered(&mut self, command: Command, now: SteadyTime) {
        self.submit(command, Box::new(drop), now);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_none() && self.applied.is_empty()
    }

    /// Returns what to propose to the leader of `term`, if anything is due, and counts it as sent.
    pub(super) fn poll(
        &mut self,
        term: u64,
        now: SteadyTime,
        origin: impl FnOnce() -> Origin,
    ) -> Option<Vec<u8>> {
        if let Some(batch) = &mut self.in_flight {
            let has_new_leader = batch.sent_in_term != term;
            if !has_new_leader && now < batch.sent_at + RESEND_INTERVAL {
                return None;
            }
            batch.sent_at = now;
            batch.sent_in_term = term;
            return Some(batch.data.clone());
        }
        if self.waiting.is_empty() {
            return None;
        }
        let count = self.waiting.len().min(MAX_BATCH_COMMANDS);
        let requests: Vec<_> = self.waiting.drain(..count).collect();
        self.last_id.serial += 1;
        let proposal = Proposal {
            origin: origin(),
            id: self.last_id,
            commands: requests.iter().map(|it| it.command.clone()).collect(),
        };
        let data = proposal.encode();
        self.in_flight = Some(ProposedBatch {
            requests,
            data: data.clone(),
            sent_at: now,
            sent_in_term: term,
        });
        Some(data)
    }

    /// The entry at `index` held a proposal of this node. It may be one that has timed out.
    pub(super) fn handle_applied(
        &mut self,
        proposal: AppliedProposal,
        index: u64,
        now: SteadyTime,
    ) {
        if proposal.id == self.last_id
            && let Some(batch) = self.in_flight.take()
        {
            self.applied.push_back(AppliedBatch {
                index,
                deadline: now + ACKNOWLEDGEMENT_TIMEOUT,
                requests: batch.requests,
                answers: proposal.answers,
            });
        }
    }

    /// Answers the commands that are acknowledged, and fails those whose time is up.
    pub(super) fn answer(&mut self, acknowledged_index: u64, now: SteadyTime) {
        let is_acknowledged = |batch: &mut AppliedBatch| batch.index <= acknowledged_index;
        while let Some(batch) = self.applied.pop_front_if(is_acknowledged) {
            for (request, answer) in batch.requests.into_iter().zip(batch.answers) {
                (request.reply)(answer);
            }
        }
        while let Some(batch) = self.applied.pop_front_if(|batch| batch.deadline <= now) {
            for (request, answer) in batch.requests.into_iter().zip(batch.answers) {
                let result = Err(Error::new(ErrorKind::Unavailable, IN_DOUBT));
                (request.reply)(Answer { result, ..answer });
            }
        }
        let is_late =
            |batch: &mut ProposedBatch| batch.requests.iter().all(|it| it.deadline <= now);
        if let Some(batch) = self.in_flight.take_if(is_late) {
            for request in batch.requests {
                self.fail(request, IN_DOUBT, now);
            }
        }
        while let Some(request) = self.waiting.pop_front_if(|it| it.deadline <= now) {
            self.fail(request, NEVER_PROPOSED, now);
        }
    }

    fn fail(&mut self, request: Request, reason: &str, now: SteadyTime) {
        (request.reply)(Error::new(ErrorKind::Unavailable, reason).into());
        // The owner's connection is gone, so nobody else will ask again.
        if matches!(request.command, Command::ReleaseOwner(_)) {
            self.submit_unanswered(request.command, now);
        }
    }
}
