//! The links' thread. It gives the [`Endpoint`] sockets, DNS, TLS, proof of the secret and the
//! time, and decides nothing about the links themselves.

mod guesses;
mod proof;
mod pump;
#[cfg(test)]
mod tests;
mod tls;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use self::guesses::GuessLimiter;
use self::tls::{Stream, Tls};
use super::{
    Action, Endpoint, EndpointConfig, LinkError, LinkEvent, Links, MembershipView, NodeStatus,
    Protocols, StreamId,
};
use crate::base::{Name, Now, SystemClock};
use crate::config::{NodeName, Secret};

/// How long a caller has to prove that it knows the secret.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3);
/// How long each address of a host but the last gets to answer.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(1);
/// How many callers may be proving that they know the secret at one time.
const MAX_UNPROVEN_CALLERS: usize = 64;
/// The pause after each accept. A caller costs a key exchange, and a flood of callers must leave
/// time for the links.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(2);
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Options {
    pub(crate) listener: std::net::TcpListener,
    pub(crate) secret: Secret,
    pub(crate) own: NodeStatus,
    pub(crate) membership: MembershipView,
    /// Whom to dial besides the members.
    pub(crate) seeds: Vec<Name>,
    pub(crate) on_event: Box<dyn Fn(LinkEvent) + Send>,
}

impl Links {
    /// Starts an endpoint on a thread of its own, which lasts as long as the process.
    pub(crate) fn start(options: Options) -> io::Result<Self> {
        let tls = Tls::new().map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let interface = options.listener.local_addr()?.ip();
        options.listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { TcpListener::from_std(options.listener) })?;
        let config = EndpointConfig {
            own: options.own,
            membership: options.membership,
            seeds: options.seeds,
            protocols: Protocols::SUPPORTED,
            on_event: options.on_event,
        };
        let (endpoint, links) = Endpoint::new(config, now());
        let secret = options.secret;
        let run = move || {
            let driver = Rc::new(LinkDriver {
                endpoint: RefCell::new(endpoint),
                sockets: RefCell::default(),
                guesses: RefCell::default(),
                tls,
                secret,
                interface,
            });
            LocalSet::new().block_on(&runtime, driver.run(listener));
        };
        std::thread::Builder::new()
            .name("links".into())
            .spawn(run)?;
        Ok(links)
    }
}

struct LinkDriver {
    endpoint: RefCell<Endpoint>,
    sockets: RefCell<BTreeMap<StreamId, SocketTask>>,
    guesses: RefCell<GuessLimiter>,
    tls: Tls,
    secret: Secret,
    interface: IpAddr,
}

/// The task that owns a stream's socket.
struct SocketTask {
    task: AbortHandle,
    has_output: Rc<Notify>,
}

/// A caller that has yet to prove that it knows the secret.
struct Caller {
    from: IpAddr,
    task: AbortHandle,
}

impl LinkDriver {
    async fn run(self: Rc<Self>, listener: TcpListener) {
        spawn_local(self.clone().listen(listener));
        spawn_local(self.clone().run_timer());
        loop {
            poll_fn(|context| self.update(|endpoint, now| endpoint.poll_commands(context, now)))
                .await;
        }
    }

    async fn run_timer(self: Rc<Self>) {
        loop {
            self.update(Endpoint::handle_timeout);
            let next = self.endpoint.borrow().poll_timeout();
            sleep(next.since(now().steady)).await;
        }
    }

    /// Makes a call to the endpoint, and then carries out the actions that follow from it.
    fn update<T>(self: &Rc<Self>, handle: impl FnOnce(&mut Endpoint, Now) -> T) -> T {
        let result = handle(&mut self.endpoint.borrow_mut(), now());
        self.carry_out_actions();
        result
    }

    fn carry_out_actions(self: &Rc<Self>) {
        let mut endpoint = self.endpoint.borrow_mut();
        while let Some(action) = endpoint.poll_action() {
            match action {
                Action::Dial { stream, name } => {
                    let driver = self.clone();
                    self.spawn_socket(stream, async move { driver.dial(stream, &name).await });
                }
                Action::Close(stream) => {
                    if let Some(socket) = self.sockets.borrow_mut().remove(&stream) {
                        socket.task.abort();
                    }
                }
            }
        }
        for (&stream, socket) in self.sockets.borrow().iter() {
            if endpoint.has_output(stream) {
                socket.has_output.notify_one();
            }
        }
    }

    /// Starts the task that moves a stream's bytes once `connect` has made its socket.
    fn spawn_socket(
        self: &Rc<Self>,
        stream: StreamId,
        connect: impl Future<Output = Result<Stream, LinkError>> + 'static,
    ) {
        let has_output = Rc::new(Notify::new());
        let driver = self.clone();
        let wakeups = has_output.clone();
        let task = spawn_local(async move {
            let why = match connect.await {
                Ok(socket) => pump::run(&driver, stream, socket, &wakeups).await,
                Err(why) => why,
            };
            driver.sockets.borrow_mut().remove(&stream);
            driver.update(|endpoint, now| endpoint.handle_closed(stream, why, now));
        });
        let task = task.abort_handle();
        let socket = SocketTask { task, has_output };
        self.sockets.borrow_mut().insert(stream, socket);
    }

    async fn dial(self: &Rc<Self>, stream: StreamId, name: &str) -> Result<Stream, LinkError> {
        let name = name.parse().map_err(io::Error::other)?;
        let socket = connect(&name, self.interface).await?;
        let mut socket = self.tls.connect(socket).await?;
        proof::as_dialer(&mut socket, &self.secret).await?;
        self.update(|endpoint, now| endpoint.handle_connected(stream, now));
        Ok(socket)
    }

    async fn listen(self: Rc<Self>, listener: TcpListener) {
        let mut callers: Vec<Caller> = Vec::new();
        loop {
            let Ok((socket, from)) = listener.accept().await else {
                sleep(ACCEPT_ERROR_PAUSE).await;
                continue;
            };
            callers.retain(|caller| !caller.task.is_finished());
            if callers.len() >= MAX_UNPROVEN_CALLERS {
                evict_one(&mut callers);
            }
            let from = from.ip().to_canonical();
            let task = spawn_local(self.clone().authenticate_caller(socket, from)).abort_handle();
            callers.push(Caller { from, task });
            sleep(ACCEPT_INTERVAL).await;
        }
    }

    async fn authenticate_caller(self: Rc<Self>, socket: TcpStream, from: IpAddr) {
        let authenticate = async {
            let mut socket = self.tls.accept(socket).await?;
            let judge = |is_right| {
                self.guesses
                    .borrow_mut()
                    .judge(from, is_right, now().steady)
            };
            proof::as_listener(&mut socket, &self.secret, judge).await?;
            Ok::<_, LinkError>(socket)
        };
        match timeout(PROOF_TIMEOUT, authenticate).await {
            Ok(Ok(socket)) => {
                let stream = self.update(|endpoint, now| endpoint.handle_accepted(from, now));
                self.spawn_socket(stream, async { Ok(socket) });
            }
            Ok(Err(why)) => self.update(|endpoint, now| endpoint.handle_rejected(from, &why, now)),
            Err(_elapsed) => {}
        }
    }
}

/// Hangs up on the oldest caller of the address that has the most. Turning away the newest instead
/// would let idle strangers keep members out.
fn evict_one(callers: &mut Vec<Caller>) {
    let count_from = |from| callers.iter().filter(|each| each.from == from).count();
    let rank = |index: &usize| std::cmp::Reverse(count_from(callers[*index].from));
    if let Some(index) = (0..callers.len()).min_by_key(rank) {
        callers.remove(index).task.abort();
    }
}

async fn connect(to: &NodeName, interface: IpAddr) -> io::Result<TcpStream> {
    let addresses: Vec<_> = lookup_host((to.host.as_str(), to.port)).await?.collect();
    connect_to_any(&addresses, interface).await
}

/// Tries the addresses in order. Each but the last has a timeout, so that one which drops packets
/// leaves time for the others.
async fn connect_to_any(addresses: &[SocketAddr], interface: IpAddr) -> io::Result<TcpStream> {
    let Some((&last, earlier)) = addresses.split_last() else {
        return Err(io::Error::other("its host has no address"));
    };
    for &address in earlier {
        if let Ok(Ok(socket)) = timeout(ADDRESS_TIMEOUT, connect_from(interface, address)).await {
            return Ok(socket);
        }
    }
    connect_from(interface, last).await
}

/// Connects from `interface` if that is one address, so that the cluster's traffic keeps to the
/// network meant for it.
async fn connect_from(interface: IpAddr, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    if !interface.is_unspecified() && interface.is_ipv4() == address.is_ipv4() {
        socket.bind(SocketAddr::new(interface, 0))?;
    }
    socket.connect(address).await
}

fn now() -> Now {
    Now::read(&SystemClock)
}
