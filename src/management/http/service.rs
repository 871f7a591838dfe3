//! The management thread: its sockets, and the tasks that serve them.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, io};

use anyhow::{Context as _, anyhow};
use tokio::sync::oneshot;

use super::middleware;
use super::server::{self, CONTROL_SOCKET};
use crate::config::{Certificates, Config, Http};
use crate::management::cluster::rpc;
use crate::management::direct_client::DirectClient;
use crate::management::rates::{Rates, sample_period};
use crate::management::{ManagementState, api, console, diagnostics, prometheus};
use crate::runtime;
use crate::shard::{Listener, NodeState};

const BACKLOG: u32 = 128;

/// The HTTP sockets. A node calls [`bind`](Self::bind) early, so that a port in use stops the start
/// at once, and [`serve`](Self::serve) when its shards are running.
pub(crate) struct HttpSockets {
    management: Vec<BoundSocket>,
    prometheus: Vec<BoundSocket>,
    control: UnixListener,
}

struct BoundSocket {
    socket: TcpListener,
    listener: Listener,
}

/// The handle of the management thread.
pub(crate) struct Running {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl HttpSockets {
    /// The data directory must be locked.
    pub(crate) fn bind(config: &Config) -> anyhow::Result<Self> {
        let cannot_listen = || {
            format!(
                "cannot listen on {}",
                config.data_dir.join(CONTROL_SOCKET).display()
            )
        };
        Ok(Self {
            management: bind_service(&config.management, "management", ["http", "https"])?,
            prometheus: bind_service(
                &config.prometheus,
                "prometheus",
                ["http/prometheus", "https/prometheus"],
            )?,
            control: server::bind_control(&config.data_dir).with_context(cannot_listen)?,
        })
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = Listener> {
        self.management
            .iter()
            .chain(&self.prometheus)
            .map(|bound| bound.listener.clone())
    }

    pub(crate) fn serve(self, node_state: Arc<NodeState>) -> io::Result<Running> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let control_path = node_state.config.data_dir.join(CONTROL_SOCKET);
        // The tasks are spawned on this thread so that an error can be returned. They run on the
        // new one.
        runtime.block_on(async { self.spawn_tasks(node_state) })?;
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("management".into())
            .spawn(move || {
                _ = runtime.block_on(stopped);
                _ = fs::remove_file(control_path);
            })?;
        Ok(Running { stop, thread })
    }

    fn spawn_tasks(self, node_state: Arc<NodeState>) -> io::Result<()> {
        let direct_client = DirectClient::start(node_state.clone());
        let rates = Rates::new(&node_state);
        let context = Arc::new(ManagementState {
            node_state,
            direct_client,
            rates,
            listings: Default::default(),
            diagnostics: Default::default(),
        });
        rpc::serve(&context);
        let api = api::router(&context);
        let management = middleware::for_management_port(
            api.clone().merge(console::router(&context)),
            &context.config().api,
        );
        let prometheus =
            prometheus::router(context.node_state.clone(), context.direct_client.clone());
        for (sockets, app) in [(self.management, management), (self.prometheus, prometheus)] {
            for BoundSocket { socket, listener } in sockets {
                tokio::spawn(server::serve(
                    socket.try_into()?,
                    listener.certificates,
                    app.clone(),
                ));
            }
        }
        tokio::spawn(server::serve_control(
            self.control.try_into()?,
            middleware::with_lenient_paths(api),
        ));
        tokio::spawn(diagnostics::keep_sampling(context.clone()));
        tokio::spawn(sample_rates(context));
        Ok(())
    }
}

impl Running {
    /// Drops the requests that are under way, which gives back any messages that they hold.
    pub(crate) fn stop(self) {
        drop(self.stop);
        self.thread.join().expect("a panic ends the process");
    }
}

async fn sample_rates(context: Arc<ManagementState>) {
    loop {
        tokio::time::sleep(sample_period(context.config())).await;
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
    };
    Ok(BoundSocket { socket, listener })
}
