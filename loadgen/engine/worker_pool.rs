//! Opens a run's connections, shares them among its workers, and runs those on their threads.

use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Context, Result};
use lepus::protocols::amqp091::codec::{Method, MethodId};
use mio::Waker;

use super::client::Role;
use super::consumer::{Consumer, ConsumerPosition};
use super::delivery_tracker::DeliveryTracker;
use super::process::Process;
use super::publisher::Publisher;
use super::shared::Shared;
use super::supervisor::{Ending, Supervisor};
use super::topology::Topology;
use super::worker::{Report, ThreadTime, Worker};
use super::{Observer, Plan};
use crate::client::{Broker, Connection};
use crate::scenario::Load;

/// The open connections of one load.
pub struct LoadConnections {
    publishers: Vec<Connection>,
    /// By queue.
    consumers: Vec<Vec<Connection>>,
}

impl LoadConnections {
    pub fn open(
        broker: &Broker,
        load: &Load,
        check_interrupt: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let publisher = |index: usize| {
            check_interrupt()?;
            let mut connection = Connection::open(broker, &format!("publisher {}", index + 1))?;
            if load.confirm_window.is_some() {
                connection.call(
                    Method::ConfirmSelect { nowait: false },
                    MethodId::CONFIRM_SELECT_OK,
                )?;
            }
            Ok(connection)
        };
        let consumer = |index: usize| {
            check_interrupt()?;
            let mut connection = Connection::open(broker, &format!("consumer {}", index + 1))?;
            if load.prefetch > 0 {
                let qos = Method::BasicQos {
                    prefetch_size: 0,
                    prefetch_count: load.prefetch,
                    global: false,
                };
                connection.call(qos, MethodId::BASIC_QOS_OK)?;
            }
            Ok(connection)
        };
        let consumers_of = |queue| {
            load.consumers_of(queue)
                .map(consumer)
                .collect::<Result<_>>()
        };
        Ok(Self {
            publishers: (0..load.publishers).map(publisher).collect::<Result<_>>()?,
            consumers: (0..load.queues).map(consumers_of).collect::<Result<_>>()?,
        })
    }
}

pub struct WorkerPool<'a> {
    plan: &'a Plan,
    shared: &'a Shared,
    workers: Vec<Worker<'a>>,
    wakers: Vec<Waker>,
    has_publishers: Vec<bool>,
    /// For each worker, the load of each of its trackers.
    tracker_loads: Vec<Vec<usize>>,
    reports: mpsc::Receiver<Report>,
}

/// What the workers have measured by the end of a run.
pub struct WorkerResults {
    pub ending: Ending,
    pub thread_times: Vec<ThreadTime>,
    /// Each with its load.
    pub trackers: Vec<(usize, DeliveryTracker)>,
}

impl<'a> WorkerPool<'a> {
    pub fn new(plan: &'a Plan, shared: &'a Shared) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let units: usize = plan
            .scenario
            .loads()
            .map(|load| load.publishers + load.consumers.min(load.queues))
            .sum();
        let count = plan.threads.min(units);
        let worker = |sender: Sender<Report>| Worker::new(shared, plan, sender);
        let (workers, wakers) = vec![sender; count]
            .into_iter()
            .map(worker)
            .collect::<Result<_, _>>()?;
        let has_publishers = vec![false; count];
        let tracker_loads = vec![Vec::new(); count];
        Ok(Self {
            plan,
            shared,
            workers,
            wakers,
            has_publishers,
            tracker_loads,
            reports,
        })
    }

    pub fn assign(
        &mut self,
        load: usize,
        topology: &'a Topology,
        connections: LoadConnections,
    ) -> Result<()> {
        let shared = &self.shared.loads[load];
        for (queue, connections) in connections
            .consumers
            .into_iter()
            .enumerate()
            .filter(|(_, connections)| !connections.is_empty())
        {
            let worker = self.least_loaded();
            let tracker = self.workers[worker].add_tracker();
            self.tracker_loads[worker].push(load);
            for (place, mut connection) in connections.into_iter().enumerate() {
                let consumer = Consumer::new(
                    topology,
                    ConsumerPosition {
                        load,
                        queue,
                        tracker,
                        place,
                    },
                    shared,
                    &mut connection.out,
                );
                self.workers[worker].add(connection, Role::Consumer(consumer))?;
            }
        }
        for (id, connection) in connections.publishers.into_iter().enumerate() {
            let worker = self.least_loaded();
            self.has_publishers[worker] = true;
            let publisher = Publisher::new(topology, load, id, shared, connection.frame_max);
            self.workers[worker].add(connection, Role::Publisher(publisher))?;
        }
        Ok(())
    }

    fn least_loaded(&self) -> usize {
        (0..self.workers.len())
            .min_by_key(|&index| self.workers[index].client_count())
            .unwrap_or(0)
    }

    pub fn run(
        self,
        broker: &Broker,
        process: Option<Process>,
        observer: &mut dyn Observer,
    ) -> Result<WorkerResults> {
        let Self {
            plan,
            shared,
            workers,
            wakers,
            has_publishers,
            tracker_loads,
            reports,
        } = self;
        shared.start_clock();
        thread::scope(|scope| {
            let spawn = |(index, worker): (usize, Worker<'a>)| {
                let peers = (0..wakers.len()).filter(|&peer| peer != index && has_publishers[peer]);
                let peers: Vec<_> = peers.map(|peer| &wakers[peer]).collect();
                thread::Builder::new()
                    .name(format!("worker-{index}"))
                    .spawn_scoped(scope, move || worker.run(&peers))
            };
            let threads = workers
                .into_iter()
                .enumerate()
                .map(spawn)
                .collect::<Result<Vec<_>, _>>();
            let threads = threads
                .inspect_err(|_| shared.abort())
                .context("cannot start a worker thread")?;
            let ending = Supervisor::new(plan, shared, &wakers, reports, observer, process)
                .supervise(broker.timeout);
            let (thread_times, trackers): (_, Vec<_>) = threads
                .into_iter()
                .map(|thread| thread.join().expect("a worker panicked"))
                .unzip();
            let trackers = tracker_loads
                .into_iter()
                .flatten()
                .zip(trackers.into_iter().flatten())
                .collect();
            Ok(WorkerResults {
                ending,
                thread_times,
                trackers,
            })
        })
    }
}
