//! The management thread: its sockets, and the tasks that serve them.

use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context as _, anyhow};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::middleware;
use super::server::{self, CONTROL_SOCKET};
use super::startup::{self, Routers, Service, Stage};
use crate::bridges::Bridges;
use crate::config::{Certificates, Config, Http};
use crate::management::cluster::rpc;
use crate::management::cluster::traffic;
use crate::management::direct_client::DirectClient;
use crate::management::rates::{Rates, sample_period};
use crate::management::{ManagementState, api, console, diagnostics, prometheus};
use crate::runtime;
use crate::shard::{Listener, NodeState};

const BACKLOG: u32 = 128;

/// The handle of the management thread.
///
/// A node [starts](Self::start) it before all else, so that probes get an answer while the node
/// waits. It calls [`serve`](Self::serve) when its shards are running.
pub(crate) struct ManagementThread {
    listeners: Vec<Listener>,
    stage: watch::Sender<Stage>,
    runtime: Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

struct BoundSocket {
    socket: TcpListener,
    listener: Listener,
}

impl ManagementThread {
    /// The data directory must be locked.
    pub(crate) fn start(config: &Config) -> anyhow::Result<Self> {
        let management = bind_service(&config.management, "management", ["http", "https"])?;
        let protocols = ["http/prometheus", "https/prometheus"];
        let prometheus = bind_service(&config.prometheus, "prometheus", protocols)?;
        let control_path = config.data_dir.join(CONTROL_SOCKET);
        let control = server::bind_control(&config.data_dir)
            .with_context(|| format!("cannot listen on {}", control_path.display()))?;

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let stage = watch::Sender::new(Stage::Recovering);
        let front = |service| startup::front(service, stage.subscribe(), config);
        let mut listeners = Vec::new();
        // The tasks are spawned on this thread so that an error can be returned. They run on the
        // new one.
        let entered = runtime.enter();
        for (sockets, service) in [
            (management, Service::Management),
            (prometheus, Service::Prometheus),
        ] {
            for BoundSocket { socket, listener } in sockets {
                let certificates = listener.certificates.clone();
                tokio::spawn(server::serve(
                    socket.try_into()?,
                    certificates,
                    front(service),
                ));
                listeners.push(listener);
            }
        }
        tokio::spawn(server::serve_control(
            control.try_into()?,
            front(Service::Control),
        ));
        drop(entered);

        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("management".into())
            .spawn(move || {
                _ = runtime.block_on(stopped);
                _ = fs::remove_file(control_path);
            })?;
        Ok(Self {
            listeners,
            stage,
            runtime: handle,
            stop,
            thread,
        })
    }

    pub(crate) fn listeners(&self) -> &[Listener] {
        &self.listeners
    }

    /// Says what a member is doing while it cannot serve, as in "the node is `activity`".
    pub(crate) fn report_wait(&self, activity: String) {
        self.stage.send_replace(Stage::Waiting(activity.into()));
    }

    pub(crate) fn serve(&self, node_state: Arc<NodeState>, bridges: Bridges) {
        let _entered = self.runtime.enter();
        let state = Arc::new(ManagementState {
            direct_client: DirectClient::start(node_state.clone()),
            rates: Rates::new(&node_state),
            node_state,
            bridges,
            listings: Default::default(),
            diagnostics: Default::default(),
            remote_traffic: Default::default(),
            dead_letter_holds: Default::default(),
        });
        rpc::serve(&state);
        let api = api::router(&state);
        let with_console = api.clone().merge(console::router(&state));
        self.stage.send_replace(Stage::Serving(Routers {
            management: middleware::for_management_port(with_console, &state.config().api),
            prometheus: prometheus::router(&state),
            control: middleware::with_lenient_paths(api),
        }));
        tokio::spawn(diagnostics::keep_sampling(state.clone()));
        tokio::spawn(sample_rates(state));
    }

    /// Drops the requests that are under way, which gives back any messages that they hold.
    pub(crate) fn stop(self) {
        drop(self.stop);
        self.thread.join().expect("a panic ends the process");
    }
}

async fn sample_rates(context: Arc<ManagementState>) {
    loop {
        tokio::time::sleep(sample_period(context.config())).await;
        traffic::refresh(&context).await;
        context.rates.sample(&context.node_state);
        context.listings.forget_old();
    }
}

/// Binds a service's plain and TLS listeners. `name` is the prefix of its settings, and the array
/// has the protocol names under which the two are listed.
fn bind_service(
    http: &Http,
    name: &str,
    [plain, secure]: [&'static str; 2],
) -> anyhow::Result<Vec<BoundSocket>> {
    let mut sockets = Vec::new();
    if let Some(address) = http.tcp_listener {
        let setting = format!("--{name} or {name}.tcp.port");
        sockets.push(bind(address, plain, None, &setting)?);
    }
    if let Some((address, tls)) = &http.tls_listener {
        let certificates = Certificates::load(tls)?;
        let setting = format!("{name}.ssl.port");
        sockets.push(bind(*address, secure, Some(certificates), &setting)?);
    }
    Ok(sockets)
}

fn bind(
    address: SocketAddr,
    protocol: &'static str,
    certificates: Option<Certificates>,
    setting: &str,
) -> anyhow::Result<BoundSocket> {
    let socket = runtime::listen(address, BACKLOG).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is in use: stop what listens there, or change {setting}")
        }
        _ => anyhow!("cannot listen on {address}: {error}. Change {setting}"),
    })?;
    socket.set_nonblocking(true)?;
    let listener = Listener {
        protocol,
        address: socket.local_addr()?,
        certificates,
        client_port: None,
    };
    Ok(BoundSocket { socket, listener })
}
