//! Opens a run's connections, shares them among its workers, and runs those on their threads.

use std::sync::Arc;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};

use super::client::{Client, Role};
use super::consumer::{Consumer, ConsumerPosition};
use super::dialer::Dialer;
use super::process::Process;
use super::publisher::{Publisher, PublisherPosition};
use super::shared::Shared;
use super::supervisor::{Ending, Supervisor};
use super::topology::Topology;
use super::turn::{QueueTracker, Report};
use super::worker::{Peer, ThreadTime, Worker};
use super::{Observer, Plan};
use crate::client::{Broker, Connection};

/// Call `connect` for each load, and then `run`.
pub struct WorkerPool<'a> {
    plan: &'a Plan,
    shared: &'a Shared,
    broker: &'a Broker,
    /// The nodes that take the connections in turn.
    nodes: &'a [usize],
    connection_count: usize,
    workers: Vec<Worker<'a>>,
    peers: Vec<Peer>,
    reports: mpsc::Receiver<Report>,
}

/// What the workers have measured by the end of a run.
pub struct WorkerResults {
    pub ending: Ending,
    pub thread_times: Vec<ThreadTime>,
    pub trackers: Vec<QueueTracker>,
}

impl<'a> WorkerPool<'a> {
    pub fn new(
        plan: &'a Plan,
        shared: &'a Shared,
        broker: &'a Broker,
        nodes: &'a [usize],
    ) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let units: usize = plan
            .scenario
            .loads()
            .map(|load| load.publishers + load.consumers.min(load.queues))
            .sum();
        let (workers, peers) = (0..plan.threads.min(units))
            .map(|_| Worker::new(shared, plan, broker, sender.clone()))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            plan,
            shared,
            broker,
            nodes,
            connection_count: 0,
            workers,
            peers,
            reports,
        })
    }

    pub fn connect(
        &mut self,
        index: usize,
        topology: &'a Topology,
        check_interrupt: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let load = &topology.load;
        let shared = &self.shared.loads[index];
        let mut publishers = Vec::new();
        for connection in 0..load.publishers {
            check_interrupt()?;
            let publisher = |channel| {
                let position = PublisherPosition {
                    load: index,
                    connection,
                    channel,
                };
                Publisher::new(topology, position, shared)
            };
            let role = Role::Publishers((1..=load.publisher_channels).map(publisher).collect());
            let dialer = Dialer::for_publishers(self.broker, load, connection);
            publishers.push(Client::new(self.dial(&dialer)?, Arc::new(dialer), role));
        }
        for queue in 0..load.queues.min(load.consumers) {
            let worker = self.least_loaded();
            let tracker = self.workers[worker].add_tracker(index, queue);
            let channels = load.consumer_channels;
            for (ordinal, connection) in load.consumers_of(queue).enumerate() {
                check_interrupt()?;
                let consumer = |channel: u16| {
                    let position = ConsumerPosition {
                        load: index,
                        queue,
                        tracker,
                        place: ordinal * usize::from(channels) + usize::from(channel - 1),
                        channel,
                    };
                    Consumer::new(topology, position, shared)
                };
                let role = Role::Consumers((1..=channels).map(consumer).collect());
                let dialer = Dialer::for_consumers(self.broker, load, connection);
                let client = Client::new(self.dial(&dialer)?, Arc::new(dialer), role);
                self.workers[worker].add(client)?;
            }
        }
        // Publishers come last, since each can go wherever there is least to do.
        for client in publishers {
            let worker = self.least_loaded();
            self.peers[worker].has_publishers = true;
            self.workers[worker].add(client)?;
        }
        Ok(())
    }

    fn dial(&mut self, dialer: &Dialer) -> Result<Connection> {
        let node = self.nodes[self.connection_count % self.nodes.len()];
        self.connection_count += 1;
        if let Some(spacing) = self.plan.shard_spacing {
            // The connection that declared the queues was the first.
            for _ in 0..spacing.spares_before(self.connection_count) {
                Connection::open_plain(self.broker, node, "spare", self.broker.timeout)?.close()?;
            }
        }
        dialer.dial(node, self.broker.timeout)
    }

    fn least_loaded(&self) -> usize {
        (0..self.workers.len())
            .min_by_key(|&index| self.workers[index].client_count())
            .unwrap_or(0)
    }

    pub fn run(
        self,
        process: Option<Process>,
        observer: &mut dyn Observer,
    ) -> Result<WorkerResults> {
        let Self {
            plan,
            shared,
            broker,
            workers,
            peers,
            reports,
            ..
        } = self;
        let peers = &peers;
        shared.start_clock();
        thread::scope(|scope| {
            let spawn = |(index, worker): (usize, Worker<'a>)| {
                thread::Builder::new()
                    .name(format!("worker-{index}"))
                    .spawn_scoped(scope, move || worker.run(index, peers))
            };
            let threads = workers
                .into_iter()
                .enumerate()
                .map(spawn)
                .collect::<Result<Vec<_>, _>>();
            let threads = threads
                .inspect_err(|_| shared.abort())
                .context("cannot start a worker thread")?;
            let ending = Supervisor::new(plan, shared, peers, reports, observer, process)
                .supervise(broker.timeout);
            let (thread_times, trackers): (_, Vec<_>) = threads
                .into_iter()
                .map(|thread| thread.join().expect("a worker panicked"))
                .unzip();
            let mut trackers: Vec<_> = trackers.into_iter().flatten().collect();
            // A worker may have ended before the publishers of its queues.
            for tracker in &mut trackers {
                tracker.take_excuses(shared);
            }
            Ok(WorkerResults {
                ending,
                thread_times,
                trackers,
            })
        })
    }
}
