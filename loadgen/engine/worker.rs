//! A thread that drives many connections. It gives each a turn, over and over, and sleeps only when
//! none has anything to do and no paced message is nearly due.

use std::io::{self, ErrorKind};
use std::num::NonZeroU64;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use mio::{Events, Poll, Token, Waker};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::Plan;
use super::client::{Client, Role};
use super::delivery_tracker::DeliveryTracker;
use super::process::thread_cpu;
use super::recorder::{Recorder, Sample};
use super::shared::{NEVER, Nanos, Shared, nanos};
use crate::client::Connection;

const WAKE: Token = Token(usize::MAX);

/// What a worker tells the supervisor while it runs.
pub enum Report {
    Sample(Box<Sample>),
    Blocked(String),
    Unblocked,
    Failed(anyhow::Error),
}

/// What a connection may use and change during its turn.
pub struct Turn<'a> {
    pub shared: &'a Shared,
    /// As of the last read or batch.
    pub now: Nanos,
    pub is_closing: bool,
    pub recorder: Recorder,
    /// One for each queue that this worker consumes. All of a queue's consumers are on one worker.
    pub trackers: Vec<DeliveryTracker>,
    /// When the next paced message can go.
    pub next_due: Nanos,
    /// Whether messages were consumed, which a publisher on another worker may be waiting for.
    pub has_made_room: bool,
    reports: Sender<Report>,
}

impl Turn<'_> {
    #[inline]
    pub fn read_clock(&mut self) -> Nanos {
        self.now = self.shared.now();
        self.now
    }

    pub fn report(&self, report: Report) {
        // The supervisor is gone only if the run failed to start.
        self.reports.send(report).ok();
    }

    fn report_samples(&mut self) {
        for sample in self.recorder.cut(self.now).collect::<Vec<_>>() {
            self.report(Report::Sample(Box::new(sample)));
        }
    }
}

/// How a thread has spent its time up to some moment, or between two.
#[derive(Clone, Copy, Default)]
pub struct ThreadTime {
    pub wall: Nanos,
    pub cpu: Nanos,
    /// Asleep, or spinning with nothing to do.
    pub idle: Nanos,
}

pub struct Worker<'a> {
    poll: Poll,
    events: Events,
    clients: Vec<Client<'a>>,
    turn: Turn<'a>,
    spin: Nanos,
    idle: Nanos,
    time_at_start: Option<ThreadTime>,
    time_at_stop: Option<ThreadTime>,
}

impl<'a> Worker<'a> {
    pub fn new(
        shared: &'a Shared,
        plan: &Plan,
        reports: Sender<Report>,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKE)?;
        let priorities = plan.scenario.loads().map(|load| load.priorities);
        let turn = Turn {
            shared,
            now: 0,
            is_closing: false,
            recorder: Recorder::new(
                priorities,
                shared.measure_from,
                shared.stop_at(),
                nanos(plan.interval),
            ),
            trackers: Vec::new(),
            next_due: NEVER,
            has_made_room: false,
            reports,
        };
        let events = Events::with_capacity(1024);
        let clients = Vec::new();
        let spin = nanos(plan.spin);
        Ok((
            Self {
                poll,
                events,
                clients,
                turn,
                spin,
                idle: 0,
                time_at_start: None,
                time_at_stop: None,
            },
            waker,
        ))
    }

    pub fn client_count(&self) -> usize {
        self.clients.len()
    }

    pub fn add_tracker(&mut self) -> usize {
        self.turn.trackers.push(DeliveryTracker::default());
        self.turn.trackers.len() - 1
    }

    pub fn add(&mut self, mut connection: Connection, role: Role<'a>) -> io::Result<()> {
        connection.register(self.poll.registry(), Token(self.clients.len()))?;
        self.clients.push(Client::new(connection, role));
        Ok(())
    }

    /// Runs until the supervisor ends the run. `peers` wake the other workers that have publishers.
    pub fn run(mut self, peers: &[&Waker]) -> (ThreadTime, Vec<DeliveryTracker>) {
        if let Err(error) = self.drive(peers) {
            self.turn.report(Report::Failed(error));
        }
        self.turn.read_clock();
        self.turn.report_samples();
        let stop = self.time_at_stop.unwrap_or_else(|| self.thread_time());
        let start = self.time_at_start.unwrap_or(stop);
        let thread_time = ThreadTime {
            wall: stop.wall - start.wall,
            cpu: stop.cpu - start.cpu,
            idle: stop.idle - start.idle,
        };
        (thread_time, self.turn.trackers)
    }

    fn drive(&mut self, peers: &[&Waker]) -> Result<()> {
        // By default the kernel may let a sleep run 50 µs over, which would show as latency.
        rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN))?;
        let shared = self.turn.shared;
        shared.wait_for_start();
        let mut first = 0;
        let mut idle_since = None;
        while !shared.is_aborted() && !self.clients.iter().all(Client::is_closed) {
            let now = self.turn.read_clock();
            self.idle += idle_since.map_or(0, |since| now - since);
            self.follow_schedule();

            let mut has_worked = false;
            let (behind, ahead) = self.clients.split_at_mut(first);
            for client in ahead.iter_mut().chain(behind) {
                has_worked |= client.take_turn(&mut self.turn)?;
            }
            first = (first + 1) % self.clients.len();
            if std::mem::take(&mut self.turn.has_made_room) {
                peers.iter().try_for_each(|peer| peer.wake())?;
            }

            idle_since = (!has_worked).then_some(now);
            self.wait(if has_worked {
                0
            } else {
                self.wake_at().saturating_sub(now)
            })?;
        }
        Ok(())
    }

    fn follow_schedule(&mut self) {
        let Turn { shared, now, .. } = self.turn;
        self.turn.is_closing = shared.is_closing();
        self.turn.recorder.stop_at = shared.stop_at();
        self.turn.next_due = NEVER;
        if self.time_at_start.is_none() && now >= shared.measure_from {
            self.time_at_start = Some(self.thread_time());
        }
        if self.time_at_stop.is_none() && now >= self.turn.recorder.stop_at {
            self.time_at_stop = Some(self.thread_time());
        }
        if now >= self.turn.recorder.interval_end() {
            self.turn.report_samples();
        }
    }

    fn thread_time(&self) -> ThreadTime {
        ThreadTime {
            wall: self.turn.now,
            cpu: thread_cpu(),
            idle: self.idle,
        }
    }

    fn wake_at(&self) -> Nanos {
        let recorder = &self.turn.recorder;
        let start = if self.time_at_start.is_none() {
            recorder.measure_from
        } else {
            NEVER
        };
        let stop = if self.time_at_stop.is_none() {
            recorder.stop_at
        } else {
            NEVER
        };
        start
            .min(stop)
            .min(recorder.interval_end())
            .min(self.turn.next_due.saturating_sub(self.spin))
    }

    /// Collects readiness, after sleeping up to `timeout` for some.
    fn wait(&mut self, timeout: Nanos) -> io::Result<()> {
        const MILLISECOND: Nanos = 1_000_000;
        // epoll's timeout is in milliseconds. ppoll's is exact, but it costs a second call, so it
        // takes only the rest.
        let whole_milliseconds = Duration::from_millis(timeout / MILLISECOND);
        if (1..MILLISECOND).contains(&timeout) {
            let timeout = Timespec {
                tv_sec: 0,
                tv_nsec: timeout as _,
            };
            let mut epoll = [PollFd::new(self.poll.registry(), PollFlags::IN)];
            ignore_signal(
                rustix::event::poll(&mut epoll, Some(&timeout))
                    .map(drop)
                    .map_err(Into::into),
            )?;
        }
        ignore_signal(self.poll.poll(&mut self.events, Some(whole_milliseconds)))?;
        for event in &self.events {
            if let Some(client) = self.clients.get_mut(event.token().0) {
                client.connection.note(event);
            }
        }
        Ok(())
    }
}

fn ignore_signal(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == ErrorKind::Interrupted {
            Ok(())
        } else {
            Err(error)
        }
    })
}
