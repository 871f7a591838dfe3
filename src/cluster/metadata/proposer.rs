//! This node's commands, from when they are submitted until they are answered. One batch is on its way at a time, and is
//! sent again until it has been applied or its time is up.

use std::collections::VecDeque;
use std::time::Duration;

use super::state_machine::{Outcomes, Proposal, ProposalId};
use crate::base::{Error, ErrorKind, SteadyTime};
use crate::catalog::{Command, Origin, Reply};
use crate::cluster::links::Incarnation;

/// Long enough for an election or two.
const PATIENCE: Duration = Duration::from_secs(5);
const RESEND_INTERVAL: Duration = Duration::from_millis(1500);
/// How long an applied change may wait to be acknowledged. A lagging node gets its last grant within
/// 2 s and a lease lasts 3 s, so this runs out only if the majority is lost meanwhile.
pub(crate) const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(6);
const BATCH_COMMANDS: usize = 512;

const REFUSED: &str =
    "the change was not made, because this node cannot reach a majority of the cluster";
const IN_DOUBT: &str =
    "a majority of the cluster did not confirm the change in time; it may yet take effect";

pub(crate) struct Proposer {
    last: ProposalId,
    waiting: VecDeque<Call>,
    flight: Option<PendingProposal>,
    applied: VecDeque<Applied>,
}

struct Call {
    command: Command,
    reply: Reply,
    deadline: SteadyTime,
}

struct PendingProposal {
    calls: Vec<Call>,
    data: Vec<u8>,
    /// When it was last sent, and in which term.
    sent: (SteadyTime, u64),
}

/// Answers that wait until no node can serve a catalog without the change. Refusals and no-ops wait
/// too, since they may reveal an earlier change that has not been acknowledged.
struct Applied {
    index: u64,
    deadline: SteadyTime,
    calls: Vec<Call>,
    outcomes: Outcomes,
}

impl Proposer {
    pub(crate) fn new(run: Incarnation) -> Self {
        Self {
            last: ProposalId { run, serial: 0 },
            waiting: VecDeque::new(),
            flight: None,
            applied: VecDeque::new(),
        }
    }

    pub(crate) fn submit(&mut self, command: Command, reply: Reply, now: SteadyTime) {
        self.waiting.push_back(Call {
            command: command.for_cluster(),
            reply,
            deadline: now + PATIENCE,
        });
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.flight.is_none() && self.applied.is_empty()
    }

    /// What to propose to the leader of `term`, if anything.
    pub(crate) fn poll(
        &mut self,
        term: u64,
        now: SteadyTime,
        origin: impl FnOnce() -> Origin,
    ) -> Option<Vec<u8>> {
        if let Some(flight) = &mut self.flight {
            let is_due = flight.sent.1 != term || now >= flight.sent.0 + RESEND_INTERVAL;
            return is_due.then(|| {
                flight.sent = (now, term);
                flight.data.clone()
            });
        }
        self.waiting.front()?;
        let calls: Vec<_> = self
            .waiting
            .drain(..self.waiting.len().min(BATCH_COMMANDS))
            .collect();
        self.last.serial += 1;
        let commands = calls.iter().map(|call| call.command.clone()).collect();
        let data = postcard::to_stdvec(&Proposal {
            origin: origin(),
            mark: self.last,
            commands,
        });
        let data = data.expect("commands have known lengths");
        self.flight = Some(PendingProposal {
            calls,
            data: data.clone(),
            sent: (now, term),
        });
        Some(data)
    }

    pub(crate) fn handle_applied(
        &mut self,
        mark: ProposalId,
        outcomes: Outcomes,
        index: u64,
        now: SteadyTime,
    ) {
        if let Some(PendingProposal { calls, .. }) = self.flight.take_if(|_| mark == self.last) {
            self.applied.push_back(Applied {
                index,
                deadline: now + ACKNOWLEDGEMENT_TIMEOUT,
                calls,
                outcomes,
            });
        }
    }

    /// Gives the answers that are due.
    pub(crate) fn answer(&mut self, acknowledged_index: u64, now: SteadyTime) {
        while let Some(due) = self
            .applied
            .pop_front_if(|it| it.index <= acknowledged_index)
        {
            for (call, outcome) in due.calls.into_iter().zip(due.outcomes) {
                (call.reply)(outcome);
            }
        }
        while let Some(late) = self.applied.pop_front_if(|it| it.deadline <= now) {
            for call in late.calls {
                self.fail(call, IN_DOUBT, now);
            }
        }
        let is_late =
            |flight: &mut PendingProposal| flight.calls.iter().all(|call| call.deadline <= now);
        for call in self
            .flight
            .take_if(is_late)
            .into_iter()
            .flat_map(|flight| flight.calls)
        {
            self.fail(call, IN_DOUBT, now);
        }
        while let Some(call) = self.waiting.pop_front_if(|call| call.deadline <= now) {
            self.fail(call, REFUSED, now);
        }
    }

    fn fail(&mut self, call: Call, why: &str, now: SteadyTime) {
        (call.reply)(Err(Error::new(ErrorKind::Unavailable, why)));
        // The connection is gone, so nobody else will ask again.
        if matches!(call.command, Command::ReleaseOwner(_)) {
            self.submit(call.command, Box::new(drop), now);
        }
    }
}
