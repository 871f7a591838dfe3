//! One broker process: opens the data directory, wires the threads together, answers signals, and stops cleanly.

mod acceptor;
mod catalog_output;
mod catalog_service;
mod catalog_thread;
mod catalog_writer;
mod joining;
mod progress_threads;
mod replicated_catalog;
mod shards;
mod start_over;

use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::acceptor::Acceptor;
pub use self::catalog_service::{Boot, CatalogService, LinkSetup, Phase};
use self::catalog_thread::{CatalogThread, Interrupted};
use self::progress_threads::ProgressThreads;
use self::shards::Shards;
use crate::config::{Certificates, Config};
use crate::shard::{NodeState, ResourceMonitor};
use crate::storage::DataDir;
use crate::{management, runtime};

/// How often memory and disk are measured.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Runs a broker until SIGTERM or SIGINT.
pub(crate) fn serve(config: Config) -> anyhow::Result<()> {
    abort_on_panic();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .context("cannot raise the file limit")?;

    let cpus = runtime::usable_cpus().context("cannot tell which CPUs to use")?;
    let shard_count = config.shards.unwrap_or(cpus.len() as u16);
    let (version, path) = (env!("CARGO_PKG_VERSION"), config.data_dir.display());
    tracing::info!(shards = shard_count, data_dir = %path, "Lepus {version} is starting");
    let data_dir = Arc::new(DataDir::open(&config.data_dir, shard_count)?);
    let mut is_interrupted = || signals.pending().any(|signal| signal != SIGHUP);
    let catalog = match CatalogThread::start(&config, &data_dir, shard_count, &mut is_interrupted) {
        Err(error) if error.is::<Interrupted>() => return Ok(data_dir.mark_clean_stop()?),
        opened => opened?,
    };
    let (acceptors, http) = (bind(&config)?, management::Sockets::bind(&config)?);

    let resources = ResourceMonitor::new(&config.alarms, data_dir.path());
    let mut node_state = NodeState::new(
        config,
        Arc::new(crate::base::SystemClock),
        catalog.handle.clone(),
        resources,
        shard_count,
        data_dir.log_count(),
    );
    node_state.cluster = catalog.cluster.clone();
    let node_state = Arc::new(node_state);
    let shards = Shards::start(&node_state, &data_dir, &cpus)?;
    data_dir.mark_logs_begun(node_state.cluster.is_some())?;
    let progress = match node_state.cluster.clone() {
        Some(cluster) => Some(ProgressThreads::start(
            cluster,
            node_state.log_metrics.to_vec(),
            &data_dir,
        )?),
        None => None,
    };
    catalog.serve(node_state.clone());
    watch_resources(node_state.clone())?;

    let listeners = acceptors
        .iter()
        .map(|each| each.listener.clone())
        .chain(http.listeners());
    for listener in node_state.listeners.get_or_init(|| listeners.collect()) {
        tracing::info!(protocol = %listener.protocol, address = %listener.address, "listening");
    }
    acceptors
        .into_iter()
        .try_for_each(|acceptor| acceptor.spawn(node_state.clone()))?;
    let management = http.serve(node_state.clone())?;
    tracing::info!("ready");
    notify(NotifyState::Ready);

    for _ in signals.forever().take_while(|&signal| signal == SIGHUP) {
        reload_certificates(&node_state);
    }

    tracing::info!("stopping");
    if node_state
        .cluster
        .as_ref()
        .is_none_or(|cluster| cluster.seed_node().is_none())
    {
        notify(NotifyState::Stopping);
    }
    management.stop();
    shards.quiesce();
    catalog.stop();
    shards.stop();
    if let Some(progress) = progress {
        progress.stop();
    }
    data_dir.mark_clean_stop()?;
    tracing::info!("stopped");
    match node_state
        .cluster
        .as_ref()
        .and_then(|cluster| cluster.seed_node())
    {
        Some(seed_node) => start_over::start_over(&data_dir, seed_node),
        None => Ok(()),
    }
}

/// A broken invariant on one thread must not leave the others serving.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

fn bind(config: &Config) -> anyhow::Result<Vec<Acceptor>> {
    let certificates = config.tls.as_ref().map(Certificates::load).transpose()?;
    let plain = config
        .amqp
        .tcp_listeners
        .iter()
        .map(|&address| (address, None));
    let secure = config
        .amqp
        .tls_listeners
        .iter()
        .map(|&address| (address, certificates.clone()));
    plain
        .chain(secure)
        .map(|(address, tls)| Acceptor::bind(address, tls, config.amqp.backlog))
        .collect()
}

fn watch_resources(node_state: Arc<NodeState>) -> std::io::Result<()> {
    node_state.check_resources();
    let measured = node_state.clone();
    let measure = move || {
        loop {
            thread::sleep(WATCH_INTERVAL);
            measured.resources.measure_free_space();
        }
    };
    thread::Builder::new()
        .name("free-space".into())
        .spawn(measure)?;
    let watch = move || {
        loop {
            thread::sleep(WATCH_INTERVAL);
            node_state.check_resources();
        }
    };
    thread::Builder::new()
        .name("resources".into())
        .spawn(watch)
        .map(drop)
}

fn reload_certificates(node_state: &NodeState) {
    for listener in node_state.listeners.get().into_iter().flatten() {
        let (protocol, address) = (listener.protocol, listener.address);
        match listener.certificates.as_ref().map(Certificates::reload) {
            Some(Ok(())) => tracing::info!(%protocol, %address, "reloaded the certificates"),
            Some(Err(error)) => {
                tracing::error!(%protocol, %address, "keeping the old certificates: {error}")
            }
            None => {}
        }
    }
}

/// Tells systemd, if that is what started the broker.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
