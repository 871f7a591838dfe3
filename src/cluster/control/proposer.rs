//! This node's commands, from when they are submitted until they are answered. One batch is on its way at a time, and is
//! sent again until it has been applied or its time is up.

use std::collections::VecDeque;
use std::time::Duration;

use super::machine::{Mark, Outcomes, Proposal};
use crate::amqp::{Error, ReplyCode};
use crate::catalog::{Command, Origin, Reply};
use crate::cluster::link::Run;

/// Long enough for an election or two.
const PATIENCE: Duration = Duration::from_secs(5);
const RESEND_INTERVAL: Duration = Duration::from_millis(1500);
/// How long an answer waits for the other nodes to have applied its change too.
const COURTESY: Duration = Duration::from_millis(500);
const BATCH_COMMANDS: usize = 512;

const REFUSED: &str =
    "the change was not made, because this node cannot reach a majority of the cluster";
const IN_DOUBT: &str =
    "a majority of the cluster did not confirm the change in time; it may yet take effect";

pub struct Proposer {
    last: Mark,
    waiting: VecDeque<Call>,
    flight: Option<Flight>,
    applied: VecDeque<Applied>,
}

struct Call {
    command: Command,
    reply: Reply,
    deadline: Duration,
}

struct Flight {
    calls: Vec<Call>,
    data: Vec<u8>,
    /// When it was last sent, and in which term.
    sent: (Duration, u64),
}

/// Answers are held back, so that a client who declares on one node can at once use another.
struct Applied {
    index: u64,
    deadline: Duration,
    calls: Vec<Call>,
    outcomes: Outcomes,
}

impl Proposer {
    pub fn new(run: Run) -> Self {
        Self {
            last: Mark { run, serial: 0 },
            waiting: VecDeque::new(),
            flight: None,
            applied: VecDeque::new(),
        }
    }

    pub fn submit(&mut self, command: Command, reply: Reply, now: Duration) {
        self.waiting.push_back(Call {
            command,
            reply,
            deadline: now + PATIENCE,
        });
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.flight.is_none() && self.applied.is_empty()
    }

    /// What to propose to the leader of `term`, if anything.
    pub fn poll(
        &mut self,
        term: u64,
        now: Duration,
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
        self.flight = Some(Flight {
            calls,
            data: data.clone(),
            sent: (now, term),
        });
        Some(data)
    }

    pub fn handle_applied(&mut self, mark: Mark, outcomes: Outcomes, index: u64, now: Duration) {
        if let Some(Flight { calls, .. }) = self.flight.take_if(|_| mark == self.last) {
            self.applied.push_back(Applied {
                index,
                deadline: now + COURTESY,
                calls,
                outcomes,
            });
        }
    }

    /// Gives the answers that are due. Every other node that serves clients has applied up to `known_index`.
    pub fn answer(&mut self, known_index: u64, now: Duration) {
        while let Some(due) = self
            .applied
            .pop_front_if(|it| it.index <= known_index || it.deadline <= now)
        {
            due.calls
                .into_iter()
                .zip(due.outcomes)
                .for_each(|(call, outcome)| (call.reply)(outcome));
        }
        let is_late = |flight: &mut Flight| flight.calls.iter().all(|call| call.deadline <= now);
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

    fn fail(&mut self, call: Call, why: &str, now: Duration) {
        (call.reply)(Err(Error::new(ReplyCode::ResourceError, why)));
        // The connection is gone, so nobody else will ask again.
        if matches!(call.command, Command::ReleaseOwner(_)) {
            self.submit(call.command, Box::new(drop), now);
        }
    }
}
