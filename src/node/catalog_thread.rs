//! Runs the [`CatalogService`] with real time, real links and a real data directory: on the main
//! thread until it is ready, and on a thread of its own from then on.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::catalog_lifecycle::{Boot, LinkSetup, Phase};
use super::catalog_service::CatalogService;
use super::dns_discovery;
use super::reminder::Reminder;
use crate::base::{Now, SteadyTime, SystemClock};
use crate::catalog::CatalogHandle;
use crate::cluster::Cluster;
use crate::cluster::links::{self, LinkEvent, Links};
use crate::config::Config;
use crate::management::ManagementThread;
use crate::runtime;
use crate::shard::NodeState;
use crate::storage::{DataDir, Journal};

const LINK_LISTEN_BACKLOG: u32 = 128;

/// A signal arrived while the node was waiting for its cluster.
#[derive(Debug, thiserror::Error)]
#[error("stopped before it had joined its cluster")]
pub(super) struct Interrupted;

pub(super) struct CatalogThread {
    pub(super) handle: CatalogHandle,
    /// `None` on a lone node.
    pub(super) cluster: Option<Arc<Cluster>>,
    serve_sender: Sender<ServeRequest>,
    thread: JoinHandle<()>,
}

/// Tells the thread that the shards are ready, and asks for an answer on `done`.
struct ServeRequest {
    node_state: Arc<NodeState>,
    done: Sender<()>,
}

impl CatalogThread {
    /// In a cluster this waits for a majority, or until `is_interrupted`, and tells `management`
    /// what it waits for. The snapshot then stays as it is until [`serve`](Self::serve).
    pub(super) fn start(
        config: &Config,
        data_dir: &DataDir,
        shard_count: u16,
        management: &ManagementThread,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> anyhow::Result<Self> {
        let (journal, records) = Journal::open(data_dir)?;
        let boot = Boot::of(data_dir, shard_count, getrandom::u64()?);
        let mut service =
            CatalogService::open(config, boot, journal, &records, now(), |mut setup| {
                let own = &mut setup.own;
                own.progress.read_directory(own.id, own.cluster, data_dir);
                start_links(config, setup)
            })?;
        if service.phase() == Phase::Starting {
            await_cluster(&mut service, config, management, is_interrupted)?;
        }

        let handle = service.handle();
        let cluster = service.cluster();
        let (serve_sender, serve_requests) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("catalog".into())
            .spawn(move || {
                if let Err(error) = run(service, &serve_requests) {
                    tracing::error!("stopping: {error:#}");
                    std::process::exit(1);
                }
            })?;
        Ok(Self {
            handle,
            cluster,
            serve_sender,
            thread,
        })
    }

    /// To be called once the shards have restored their queues. Returns once the snapshot is
    /// current and a member's lease is in effect.
    pub(super) fn serve(&self, node_state: Arc<NodeState>) {
        let (done, answer) = mpsc::channel();
        // The thread ends only after `stop`, or with the process.
        _ = self.serve_sender.send(ServeRequest { node_state, done });
        self.handle.wake();
        _ = answer.recv();
    }

    /// Returns once all that was submitted before has been answered, or has been given up on.
    pub(super) fn stop(self) {
        self.handle.stop();
        self.thread.join().expect("a panic ends the process");
    }
}

fn await_cluster(
    service: &mut CatalogService,
    config: &Config,
    management: &ManagementThread,
    is_interrupted: &mut dyn FnMut() -> bool,
) -> anyhow::Result<()> {
    let discovered = dns_discovery::start(&config.clustering)?;
    let mut reminder = Reminder::new(now());
    loop {
        service.step(now())?;
        let Some(reason) = service.wait_reason() else {
            management.report_wait("restoring its queues".into());
            return Ok(());
        };
        if reminder.take_if_due(now()) {
            if reason.needs_operator {
                tracing::warn!("{}", reason.text);
            } else {
                tracing::info!("{}", reason.text);
            }
        }
        management.report_wait(reason.text);
        if is_interrupted() {
            return Err(Interrupted.into());
        }
        wait(service);
        if let Some(nodes) = discovered.try_iter().last() {
            service.set_discovered(&nodes);
        }
    }
}

fn run(mut service: CatalogService, serve_requests: &Receiver<ServeRequest>) -> anyhow::Result<()> {
    while service.step(now())? != Phase::Stopped {
        // This comes after the step, which may have taken the wake-up that announces it.
        if let Ok(request) = serve_requests.try_recv() {
            service.serve(request.node_state);
            _ = request.done.send(());
        }
        wait(&mut service);
    }
    Ok(())
}

fn wait(service: &mut CatalogService) {
    let timeout = service.next_timeout();
    service.wait_for_message(timeout.map_or(Duration::MAX, |due| due.since(now())));
}

fn now() -> SteadyTime {
    Now::read(&SystemClock).steady
}

fn start_links(config: &Config, setup: LinkSetup) -> anyhow::Result<(Links, Receiver<LinkEvent>)> {
    let clustering = &config.clustering;
    let secret = clustering.secret.clone().context(
        "this data directory belongs to a cluster: pass --cluster-secret-file, or set \
         RABBITMQ_ERLANG_COOKIE",
    )?;
    let address = clustering.listener;
    let listener = runtime::listen(address, LINK_LISTEN_BACKLOG).map_err(|error| {
        anyhow!(
            "cannot listen for other nodes on {address}: {error}. Change the port in --node-name, \
             or distribution.listener.interface"
        )
    })?;
    tracing::info!(protocol = %"clustering", address = %listener.local_addr()?, "listening");
    let (sender, events) = mpsc::channel();
    let catalog = setup.catalog;
    let on_event = Box::new(move |event| {
        if sender.send(event).is_ok() {
            catalog.wake();
        }
    });
    let options = links::Options {
        listener,
        secret,
        own: setup.own,
        membership: setup.membership,
        seeds: setup.seeds,
        on_event,
    };
    Ok((Links::start(options)?, events))
}
