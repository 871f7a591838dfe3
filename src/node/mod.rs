//! One broker process. It opens the data directory, starts the threads and wires them together,
//! answers signals, and stops cleanly. It does no work on messages.

mod acceptor;
mod catalog_lifecycle;
mod catalog_output;
mod catalog_service;
mod catalog_thread;
mod catalog_writer;
mod dns_discovery;
mod joining;
mod progress_threads;
mod reminder;
mod replicated_catalog;
mod resource_threads;
mod shards;
mod start_over;

use std::process;
use std::sync::Arc;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::acceptor::Acceptor;
pub use self::catalog_lifecycle::{Boot, LinkSetup, Phase};
pub use self::catalog_service::CatalogService;
use self::catalog_thread::{CatalogThread, Interrupted};
use self::progress_threads::ProgressThreads;
use self::shards::Shards;
use crate::auth::BackendService;
use crate::base::SystemClock;
use crate::bridges::BridgeThread;
use crate::config::{Config, logger};
use crate::management::ManagementThread;
use crate::runtime::machine::{self, Cpus};
use crate::shard::{Listener, NodeState, ResourceMonitor};
use crate::storage::DataDir;

/// Runs a broker until SIGTERM or SIGINT. SIGHUP makes it reload its certificates and open
/// its log file again.
pub(crate) fn serve(config: Config) -> anyhow::Result<()> {
    abort_on_panic();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    raise_file_limit()?;

    let cpus = Cpus::of_this_process().context("cannot tell which CPUs to use")?;
    let shard_count = config.shards.unwrap_or(cpus.usable_count as u16);
    let version = env!("CARGO_PKG_VERSION");
    let path = config.data_dir.display();
    tracing::info!(shards = shard_count, data_dir = %path, "Lepus {version} is starting");
    let backends = BackendService::start(&config.auth)?;
    let data_dir = Arc::new(DataDir::open(&config.data_dir, shard_count)?);
    if machine::is_in_memory(data_dir.path()) {
        tracing::warn!(
            "{path} is on a tmpfs or a ramfs, so a reboot loses every message and definition, \
             confirmed or not"
        );
    }

    // Binding now reports a port that is in use before a wait or a recovery that may be long.
    let acceptors = Acceptor::bind_all(&config)?;
    let management = ManagementThread::start(&config)?;
    log_listeners(management.listeners());

    // The catalog comes first, because it says which queues the shards are to restore.
    let mut is_interrupted = || signals.pending().any(|signal| signal != SIGHUP);
    let started = CatalogThread::start(
        &config,
        &data_dir,
        shard_count,
        &management,
        &mut is_interrupted,
    );
    let catalog = match started {
        Err(error) if error.is::<Interrupted>() => {
            management.stop();
            return Ok(data_dir.mark_clean_stop()?);
        }
        started => started?,
    };

    let resources = ResourceMonitor::new(&config.alarms, data_dir.path());
    let mut node_state = NodeState::new(
        config,
        Arc::new(SystemClock),
        catalog.handle.clone(),
        resources,
        shard_count,
        data_dir.log_count(),
    );
    node_state.cluster = catalog.cluster.clone();
    node_state.backends = backends;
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
    resource_threads::start(&node_state)?;

    let client_listeners: Vec<_> = acceptors.iter().map(|it| it.listener.clone()).collect();
    node_state
        .listeners
        .get_or_init(|| [&client_listeners, management.listeners()].concat());
    node_state.open_client_ports()?;
    log_listeners(&client_listeners);
    for acceptor in acceptors {
        acceptor.spawn(node_state.clone())?;
    }
    let bridges = BridgeThread::start(node_state.clone())?;
    management.serve(node_state.clone(), bridges.handle.clone());
    tracing::info!("ready");
    notify(NotifyState::Ready);

    for signal in signals.forever() {
        if signal != SIGHUP {
            break;
        }
        if let Err(error) = logger::reopen_file() {
            tracing::error!("{error}");
        }
        reload_certificates(&node_state);
    }

    tracing::info!("stopping");
    // A node that stops in order to join another cluster comes back as the same process.
    let seed_node = || node_state.cluster.as_ref()?.seed_node();
    if seed_node().is_none() {
        notify(NotifyState::Stopping);
    }
    node_state.close_client_ports();
    management.stop();
    bridges.stop();
    // Closing connections still need the catalog, which in turn needs the shards.
    shards.quiesce();
    catalog.stop();
    shards.stop();
    if let Some(progress) = progress {
        progress.stop();
    }
    data_dir.mark_clean_stop()?;
    tracing::info!("stopped");
    match seed_node() {
        Some(seed_node) => start_over::start_over(&data_dir, seed_node),
        None => Ok(()),
    }
}

fn log_listeners(listeners: &[Listener]) {
    for listener in listeners {
        tracing::info!(protocol = %listener.protocol, address = %listener.address, "listening");
    }
}

fn raise_file_limit() -> anyhow::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: limit.maximum,
        ..limit
    };
    setrlimit(Resource::Nofile, raised).context("cannot raise the file limit")
}

/// A broken invariant on one thread must not leave the others serving.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

fn reload_certificates(node_state: &NodeState) {
    for listener in node_state.listeners.get().into_iter().flatten() {
        let Some(certificates) = &listener.certificates else {
            continue;
        };
        let protocol = listener.protocol;
        let address = listener.address;
        match certificates.reload() {
            Ok(()) => tracing::info!(%protocol, %address, "reloaded the certificates"),
            Err(error) => {
                tracing::error!(%protocol, %address, "keeping the old certificates: {error}");
            }
        }
    }
}

/// Tells systemd, if that is what started the broker.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
