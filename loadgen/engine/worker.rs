//! A thread that drives many connections. It gives each a turn, over and over, and sleeps only when
//! none has anything to do and no paced message is nearly due.

use std::io::{self, ErrorKind};
use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use mio::{Events, Poll, Token, Waker};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::Plan;
use super::client::Client;
use super::delivery_tracker::DeliveryTracker;
use super::process::thread_cpu;
use super::recorder::Recorder;
use super::recovery::Recovery;
use super::shared::{NEVER, Nanos, Shared, nanos};
use super::turn::{QueueTracker, Report, Turn};
use crate::client::Broker;

const WAKE: Token = Token(usize::MAX);

/// A worker, as other threads see it.
pub struct Peer {
    pub waker: Arc<Waker>,
    pub has_publishers: bool,
}

/// How a thread has spent its time up to some moment, or between two.
#[derive(Clone, Copy, Default)]
pub struct ThreadTime {
    pub wall: Nanos,
    pub cpu: Nanos,
    /// Asleep, or spinning with nothing to do.
    pub idle: Nanos,
}

/// Give it its trackers and clients, and then `run` it on a thread of its own.
pub struct Worker<'a> {
    poll: Poll,
    events: Events,
    clients: Vec<Client<'a>>,
    turn: Turn<'a>,
    recovery: Recovery,
    /// The counts in `Shared`, as of when the worker last acted on them.
    outage_events: u64,
    excuses_posted: u64,
    heartbeat_period: Nanos,
    next_heartbeat: Nanos,
    spin: Nanos,
    idle: Nanos,
    time_at_start: Option<ThreadTime>,
    time_at_stop: Option<ThreadTime>,
}

impl<'a> Worker<'a> {
    pub fn new(
        shared: &'a Shared,
        plan: &Plan,
        broker: &Broker,
        reports: Sender<Report>,
    ) -> io::Result<(Self, Peer)> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKE)?);
        let recorder = Recorder::new(
            plan.scenario.loads().map(|load| load.priorities),
            shared.measure_from,
            shared.stop_at(),
            nanos(plan.interval),
        );
        let heartbeat_period = nanos(broker.heartbeat_tick());
        let worker = Self {
            poll,
            events: Events::with_capacity(1024),
            clients: Vec::new(),
            turn: Turn::new(shared, recorder, reports),
            recovery: Recovery::new(plan.recovery_interval.clone(), waker.clone()),
            outage_events: 0,
            excuses_posted: 0,
            heartbeat_period,
            next_heartbeat: if heartbeat_period == 0 { NEVER } else { 0 },
            spin: nanos(plan.spin),
            idle: 0,
            time_at_start: None,
            time_at_stop: None,
        };
        let peer = Peer {
            waker,
            has_publishers: false,
        };
        Ok((worker, peer))
    }

    pub fn client_count(&self) -> usize {
        self.clients.len()
    }

    pub fn add_tracker(&mut self, load: usize, queue: usize) -> usize {
        self.turn.trackers.push(QueueTracker {
            load,
            queue,
            tracker: DeliveryTracker::default(),
        });
        self.turn.trackers.len() - 1
    }

    pub fn add(&mut self, mut client: Client<'a>) -> io::Result<()> {
        let token = Token(self.clients.len());
        client.connection.register(self.poll.registry(), token)?;
        client.start();
        self.clients.push(client);
        Ok(())
    }

    /// Runs until the supervisor ends the run. `index` is its own place among the `peers`.
    pub fn run(mut self, index: usize, peers: &[Peer]) -> (ThreadTime, Vec<QueueTracker>) {
        if let Err(error) = self.drive(index, peers) {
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

    fn drive(&mut self, own_index: usize, peers: &[Peer]) -> Result<()> {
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
            self.follow_news();
            if now >= self.next_heartbeat {
                self.tick_heartbeats()?;
            }

            let mut has_worked = false;
            for index in (first..self.clients.len()).chain(0..first) {
                let client = &mut self.clients[index];
                match client.take_turn(&mut self.turn) {
                    Ok(worked) => has_worked |= worked,
                    Err(error) => self
                        .recovery
                        .on_error(index, client, error, &mut self.turn)?,
                }
            }
            first = (first + 1) % self.clients.len();
            self.recovery
                .poll(&mut self.clients, self.poll.registry(), &mut self.turn)?;
            self.wake_peers(own_index, peers)?;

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
        self.turn.next_timeout = NEVER;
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

    fn follow_news(&mut self) {
        let shared = self.turn.shared;
        let outage_events = shared.outage_events.get();
        if mem::replace(&mut self.outage_events, outage_events) != outage_events {
            for client in &mut self.clients {
                client.on_outage(&mut self.turn);
            }
        }
        let excuses_posted = shared.excuses_posted.get();
        if mem::replace(&mut self.excuses_posted, excuses_posted) != excuses_posted {
            for tracker in &mut self.turn.trackers {
                tracker.take_excuses(shared);
            }
            self.turn.has_made_room = true;
        }
    }

    fn tick_heartbeats(&mut self) -> Result<()> {
        self.next_heartbeat = self.turn.now + self.heartbeat_period;
        for (index, client) in self.clients.iter_mut().enumerate() {
            if let Err(error) = client.on_heartbeat_tick() {
                self.recovery
                    .on_error(index, client, error, &mut self.turn)?;
            }
        }
        Ok(())
    }

    fn wake_peers(&mut self, own_index: usize, peers: &[Peer]) -> io::Result<()> {
        let has_news = mem::take(&mut self.turn.has_news);
        let has_made_room = mem::take(&mut self.turn.has_made_room);
        for (index, peer) in peers.iter().enumerate() {
            if has_news || (has_made_room && peer.has_publishers && index != own_index) {
                peer.waker.wake()?;
            }
        }
        Ok(())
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
            .min(self.next_heartbeat)
            .min(self.turn.next_timeout)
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
