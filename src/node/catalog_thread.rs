//! Runs the [`CatalogService`] with real time, real links and a real data directory: on the main
//! thread until it is ready, and on a thread of its own from then on.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::{Boot, CatalogService, LinkSetup, Phase};
use crate::base::{Now, SteadyTime, SystemClock};
use crate::catalog::CatalogHandle;
use crate::cluster::Cluster;
use crate::cluster::links::{self, Event, Links};
use crate::config::Config;
use crate::runtime;
use crate::shard::NodeState;
use crate::storage::{DataDir, Journal};

/// A signal came while the node was waiting for others.
#[derive(Debug, thiserror::Error)]
#[error("stopped before it had joined its cluster")]
pub(crate) struct Interrupted;

pub(crate) struct CatalogThread {
    pub(crate) handle: CatalogHandle,
    /// `None` on a lone node.
    pub(crate) cluster: Option<Arc<Cluster>>,
    hand_over: Sender<HandOver>,
    thread: JoinHandle<()>,
}

struct HandOver {
    node_state: Arc<NodeState>,
    done: Sender<()>,
}

impl CatalogThread {
    /// In a cluster this waits for a majority, or until `is_interrupted`. The snapshot then stays
    /// as it is until [`serve`](Self::serve).
    pub(crate) fn start(
        config: &Config,
        data_dir: &DataDir,
        shard_count: u16,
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
        while service.step(now())? == Phase::Starting {
            if is_interrupted() {
                return Err(Interrupted.into());
            }
            wait(&mut service);
        }

        let handle = service.handle();
        let cluster = service.cluster();
        let (hand_over, hand_overs) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("catalog".into())
            .spawn(move || {
                if let Err(error) = run(service, &hand_overs) {
                    tracing::error!("stopping: {error:#}");
                    std::process::exit(1);
                }
            })?;
        Ok(Self {
            handle,
            cluster,
            hand_over,
            thread,
        })
    }

    /// To be called once the shards have restored their queues. Returns once the snapshot is
    /// current and a member's lease is in effect.
    pub(crate) fn serve(&self, node_state: Arc<NodeState>) {
        let (done, is_done) = mpsc::channel();
        // The thread ends only after `stop`, or with the process.
        _ = self.hand_over.send(HandOver { node_state, done });
        self.handle.wake();
        _ = is_done.recv();
    }

    /// Returns once all that was submitted before has been answered, or has been given up on.
    pub(crate) fn stop(self) {
        self.handle.stop();
        self.thread.join().expect("a panic ends the process");
    }
}

fn run(mut service: CatalogService, hand_overs: &Receiver<HandOver>) -> anyhow::Result<()> {
    while service.step(now())? != Phase::Stopped {
        // This comes after the step, which may have taken the wake-up that announces it.
        if let Ok(hand_over) = hand_overs.try_recv() {
            service.serve(hand_over.node_state);
            _ = hand_over.done.send(());
        }
        wait(&mut service);
    }
    Ok(())
}

fn wait(service: &mut CatalogService) {
    let timeout = service.next_timeout();
    service.wait_for_mail(timeout.map_or(Duration::MAX, |due| due.since(now())));
}

fn now() -> SteadyTime {
    Now::read(&SystemClock).steady
}

fn start_links(config: &Config, setup: LinkSetup) -> anyhow::Result<(Links, Receiver<Event>)> {
    let clustering = &config.clustering;
    let secret = clustering.secret.clone().context(
        "this data directory belongs to a cluster: pass --cluster-secret-file, or set RABBITMQ_ERLANG_COOKIE",
    )?;
    let address = clustering.listener;
    let listener = runtime::listen(address, 128).map_err(|error| {
        anyhow!("cannot listen for other nodes on {address}: {error}. Change the port in --node-name, or distribution.listener.interface")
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
