//! One machine and the broker that runs on it. The threads of a real node take turns here, in a
//! random order, and start and stop in the order that `lepus serve` has.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;
use lepus::base::{BootEpoch, Now, Seq};
use lepus::config::{Config, Discovery, NodeName};
use lepus::node::{Boot, CatalogService, Phase};
use lepus::shard::{LogSetup, NodeState, ResourceMonitor, ShardMessage};
use lepus::storage::Journal;

use crate::fake_disk::FakeDisk;
use crate::network::Network;
use crate::plan::Plan;
use crate::runtime::{FakeClock, ShardThread};

const MAX_SHARDS: u16 = 3;
const ALARM_INTERVAL_MS: u128 = 100;
/// How long clients get to answer `connection.close` at a clean stop.
const GRACE: Duration = Duration::from_secs(2);

/// A data directory: the journal's disk, a disk for each log, and what the boot file says.
pub struct Storage {
    pub journal: FakeDisk,
    pub logs: Vec<FakeDisk>,
    epoch: BootEpoch,
    after_last_crash: BootEpoch,
    log_count: u16,
    shard_count: Option<u16>,
    is_running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Kill,
    PowerCut,
}

pub struct Node {
    pub number: usize,
    pub clock: Arc<FakeClock>,
    pub storage: Storage,
    /// A directory that is not mounted.
    pub other_storage: Option<Storage>,
    /// Whether it has taken connections since its directory was last swapped.
    pub has_served: bool,
    /// How much slower than usual its disks are.
    pub disk_slowdown: u32,
    pub is_frozen: bool,
    /// Why its last process ended by itself.
    pub exit_reason: Option<String>,
    config: Config,
    process: Option<Process>,
    random: Rng,
}

struct Process {
    stage: Stage,
    shard_count: u16,
    catalog: CatalogService,
    node_state: Option<Arc<NodeState>>,
    shards: Vec<ShardThread>,
    /// For each thread, the time until which the kernel does not run it.
    descheduled_until: Vec<Duration>,
}

enum Stage {
    Joining,
    Restoring,
    Serving,
    Quiescing {
        answers: mpsc::Receiver<()>,
        awaited: usize,
        deadline: Duration,
    },
    StoppingCatalog,
    ClosingLogs,
    Stopped,
}

pub fn node_name(number: usize) -> String {
    format!("lepus@node{number}")
}

/// Shows plenty of memory and disk, whatever the real machine has.
pub fn make_room(resources: &ResourceMonitor) {
    resources.memory_used_bytes.set(0);
    resources.disk_free_bytes.set(1 << 40);
}

impl Storage {
    pub fn empty(random: &mut Rng) -> Self {
        let mut new_disk = || {
            let disk = FakeDisk::new(random.u64(..));
            disk.device().faults.short_chance = 0.05;
            disk
        };
        let journal = new_disk();
        Journal::create_in(&journal).expect("a journal can be made");
        Self {
            journal,
            logs: (0..MAX_SHARDS).map(|_| new_disk()).collect(),
            epoch: BootEpoch(0),
            after_last_crash: BootEpoch(0),
            log_count: 0,
            shard_count: None,
            is_running: false,
        }
    }

    pub fn disks(&self) -> impl Iterator<Item = &FakeDisk> {
        self.logs.iter().chain([&self.journal])
    }

    pub fn mend(&self) {
        for disk in self.disks() {
            let mut device = disk.device();
            device.release();
            device.faults.capacity_bytes = None;
            device.operations_left = u64::MAX;
        }
    }

    fn has_lost_power(&self) -> bool {
        self.disks().any(|disk| disk.device().operations_left == 0)
    }

    fn begin_epoch(&mut self, shard_count: u16) {
        self.epoch.0 += 1;
        if self.is_running {
            self.after_last_crash = self.epoch;
        }
        self.is_running = true;
        self.log_count = self.log_count.max(shard_count);
        self.shard_count = Some(shard_count);
    }
}

impl Node {
    pub fn new(number: usize, plan: &Plan, mut random: Rng) -> Self {
        let name = |number| node_name(number).parse::<NodeName>().unwrap();
        let mut config = Config {
            node_name: node_name(number),
            ..Config::default()
        };
        config.alarms.total_memory_bytes = Some(1 << 30);
        config.clustering.node_name = name(number);
        if plan.node_count > 1 {
            config.clustering.is_wanted = true;
            config.clustering.discovery =
                Discovery::Listed((0..plan.node_count).map(name).collect());
        }
        Self {
            number,
            clock: FakeClock::new(Duration::from_secs(random.u64(1..1_000_000))).into(),
            storage: Storage::empty(&mut random),
            other_storage: None,
            has_served: false,
            disk_slowdown: 1,
            is_frozen: false,
            exit_reason: None,
            config,
            process: None,
            random,
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.process.as_ref().is_some_and(|process| {
            !matches!(
                process.stage,
                Stage::Joining | Stage::Restoring | Stage::Serving
            )
        })
    }

    /// The broker, while it takes connections.
    pub fn serving_broker(&self) -> Option<&Arc<NodeState>> {
        let process = self.process.as_ref()?;
        process
            .node_state
            .as_ref()
            .filter(|_| matches!(process.stage, Stage::Serving))
    }

    /// The number of shards may differ from one start to the next. That rewrites the journal, so
    /// it stays the same while the disk is full.
    pub fn start(&mut self, network: &mut Network) {
        assert!(self.process.is_none());
        let is_full = self
            .storage
            .journal
            .device()
            .faults
            .capacity_bytes
            .is_some();
        let any_count = self.random.u16(1..=MAX_SHARDS);
        let shard_count = self
            .storage
            .shard_count
            .filter(|_| is_full)
            .unwrap_or(any_count);
        self.storage.begin_epoch(shard_count);
        tracing::info!(node = self.number, shard_count, "starting");
        let journal = Journal::open_in(Box::new(self.storage.journal.clone()));
        let (journal, records) = match journal {
            Ok(opened) => opened,
            Err(error) => return self.exit(&error.into(), network),
        };
        let boot = Boot {
            epoch: self.storage.epoch,
            is_new: records.is_empty(),
            emptied_log: None,
            shard_count,
            seed: self.random.u64(..),
        };
        let now = Now::read(&*self.clock).steady;
        let start_links = |setup| Ok(network.start_links(self.number, setup, self.clock.clone()));
        match CatalogService::open(&self.config, boot, journal, &records, now, start_links) {
            Ok(catalog) => {
                self.process = Some(Process {
                    stage: Stage::Joining,
                    shard_count,
                    catalog,
                    node_state: None,
                    shards: Vec::new(),
                    descheduled_until: vec![Duration::ZERO; usize::from(shard_count) + 1],
                });
            }
            Err(error) => self.exit(&error, network),
        }
    }

    pub fn hang_logs(&self) {
        for disk in &self.storage.logs {
            disk.device().hang();
        }
    }

    /// Begins a clean stop, as SIGTERM does.
    pub fn stop(&mut self, now: Duration) {
        let Some(node_state) = self.serving_broker().cloned() else {
            return;
        };
        let (waiter, answers) = mpsc::channel();
        node_state
            .inboxes
            .broadcast(|| ShardMessage::Quiesce(waiter.clone()));
        let process = self.process.as_mut().expect("it serves");
        process.stage = Stage::Quiescing {
            answers,
            awaited: process.shards.len(),
            deadline: now + GRACE,
        };
    }

    pub fn crash(&mut self, crash: Crash, network: &mut Network) {
        if let Some(node_state) = self.process.take().and_then(|process| process.node_state) {
            // Unread mail holds sockets, which end with the process.
            for shard in node_state.inboxes.shards() {
                node_state.inboxes.inbox(shard).take().for_each(drop);
            }
        }
        self.is_frozen = false;
        network.end_links(self.number, crash);
        for disk in self.storage.disks() {
            match crash {
                Crash::Kill => disk.device().kill(),
                Crash::PowerCut => disk.device().cut_power(),
            }
        }
    }

    pub fn step(&mut self, now: Duration, step: Duration, plan: &Plan, network: &mut Network) {
        self.clock.set(now);
        if self.is_frozen {
            return;
        }
        let Some(mut process) = self.process.take() else {
            return;
        };
        let _span = tracing::error_span!("node", number = self.number).entered();
        network.run_links(self.number);
        if let Some(node_state) = &process.node_state
            && now.as_millis().is_multiple_of(ALARM_INTERVAL_MS)
        {
            node_state.review_alarms();
        }
        let result = self.run_threads(&mut process, now, step);
        if let Some(error) = process.shards.iter().find_map(ShardThread::take_failure) {
            // A stop that finds no room for the last acks says so, and counts as a crash.
            let is_stopping = matches!(process.stage, Stage::ClosingLogs);
            let is_full = matches!(error, lepus::storage::Error::Full { .. });
            assert!(is_stopping && is_full, "a log has failed: {error}");
            self.process = Some(process);
            return self.crash(Crash::Kill, network);
        }
        self.advance_stage(&mut process, now, plan);
        let has_stopped = matches!(process.stage, Stage::Stopped);
        self.process = Some(process);
        if self.storage.has_lost_power() {
            return self.crash(Crash::PowerCut, network);
        }
        network.run_links(self.number);

        if let Err(error) = result {
            self.exit(&error, network);
        } else if has_stopped {
            tracing::info!("stopped cleanly");
            self.storage.is_running = false;
            self.crash(Crash::Kill, network);
        }
    }

    fn run_threads(
        &mut self,
        process: &mut Process,
        now: Duration,
        step: Duration,
    ) -> anyhow::Result<()> {
        let thread_count = process.descheduled_until.len();
        let first = self.random.usize(..thread_count);
        for thread in (first..thread_count).chain(0..first) {
            if self.random.u32(..500) == 0 {
                let pause = Duration::from_millis(self.random.u64(1..60));
                process.descheduled_until[thread] = now + pause;
            }
            if now < process.descheduled_until[thread] {
                continue;
            }
            if thread + 1 == thread_count {
                self.run_catalog(&mut process.catalog)?;
            } else if let Some(shard) = process.shards.get_mut(thread) {
                shard.step(step / self.disk_slowdown);
            }
        }
        Ok(())
    }

    fn run_catalog(&self, catalog: &mut CatalogService) -> anyhow::Result<()> {
        if catalog.phase() == Phase::Stopped {
            return Ok(());
        }
        let now = Now::read(&*self.clock).steady;
        let is_due = catalog.next_timeout().is_some_and(|time| time <= now);
        if catalog.wait_for_message(Duration::ZERO) || is_due {
            catalog.step(now)?;
        }
        Ok(())
    }

    fn advance_stage(&mut self, process: &mut Process, now: Duration, plan: &Plan) {
        let phase = process.catalog.phase();
        let node_state = || process.node_state.clone().expect("the shards have started");
        match &mut process.stage {
            Stage::Joining if phase == Phase::Ready => {
                self.start_shards(process, plan);
                process.stage = Stage::Restoring;
            }
            Stage::Restoring if process.shards.iter().all(ShardThread::has_opened) => {
                tracing::info!("ready");
                self.has_served = true;
                process.catalog.serve(node_state());
                process.stage = Stage::Serving;
            }
            Stage::Quiescing {
                answers,
                awaited,
                deadline,
            } => {
                *awaited -= answers.try_iter().count();
                if *awaited == 0 || now >= *deadline {
                    process.catalog.handle().stop();
                    process.stage = Stage::StoppingCatalog;
                }
            }
            Stage::StoppingCatalog if phase == Phase::Stopped => {
                node_state().inboxes.broadcast(|| ShardMessage::Stop);
                process.stage = Stage::ClosingLogs;
            }
            Stage::ClosingLogs if process.shards.iter().all(ShardThread::has_ended) => {
                process.stage = Stage::Stopped;
            }
            _ => {}
        }
    }

    fn start_shards(&mut self, process: &mut Process, plan: &Plan) {
        let storage = &self.storage;
        let mut resources = ResourceMonitor::new(&self.config.alarms, Path::new(""));
        resources.process_id = 1;
        make_room(&resources);
        let mut node_state = NodeState::new(
            self.config.clone(),
            self.clock.clone(),
            process.catalog.handle(),
            resources,
            process.shard_count,
            storage.log_count,
        );
        node_state.cluster = process.catalog.cluster();
        let node_state = Arc::new(node_state);
        let setup = LogSetup {
            paths: (0..storage.log_count)
                .map(|log| log.to_string().into())
                .collect(),
            epoch: storage.epoch,
            maybe_delivered_below: Seq(storage.after_last_crash.first_id()),
            store_options: plan.store_options.clone(),
            replica_limits: plan.replica_limits,
        };
        for id in node_state.inboxes.shards() {
            process.shards.push(ShardThread::start(
                id,
                node_state.clone(),
                setup.clone(),
                self.clock.clone(),
                storage.logs.clone(),
                self.random.fork(),
            ));
        }
        process.node_state = Some(node_state);
    }

    fn exit(&mut self, error: &anyhow::Error, network: &mut Network) {
        if self.storage.has_lost_power() {
            return self.crash(Crash::PowerCut, network);
        }
        tracing::error!(node = self.number, "exiting: {error:#}");
        self.exit_reason = Some(format!("{error:#}"));
        self.crash(Crash::Kill, network);
    }
}
