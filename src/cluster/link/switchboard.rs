//! The links' thread: it listens, dials whoever is missing, and moves each link's bytes.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::spawn_local;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::handshake::{self, Failure, Stream};
use super::hub::{Hub, Pipe};
use super::tls::Keys;
use super::{Event, Order, Parcel, Refusal, Status, wire};
use crate::config::NodeName;
use crate::message::{Name, NodeId};

const BEAT: Duration = Duration::from_millis(200);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// Before a node that was reached, and would not link, is dialled again.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds what callers who have proved nothing can cost: handshakes at a time, and distinct warnings in an interval.
const MAX_STRANGERS: usize = 64;
const WRITE_BUFFER_BYTES: usize = 64 << 10;

pub struct Switchboard {
    hub: RefCell<Hub>,
    keys: Keys,
    seeds: Vec<Name>,
    interface: IpAddr,
    dialling: RefCell<HashSet<Name>>,
    caller_count: Cell<usize>,
    warned_at: RefCell<HashMap<String, Instant>>,
}

impl Switchboard {
    pub fn new(hub: Hub, keys: Keys, seeds: Vec<Name>, interface: IpAddr) -> Rc<Self> {
        let (dialling, caller_count, warned_at) = Default::default();
        Rc::new(Self {
            hub: hub.into(),
            keys,
            seeds,
            interface,
            dialling,
            caller_count,
            warned_at,
        })
    }

    pub async fn run(self: Rc<Self>, listener: TcpListener, mut orders: UnboundedReceiver<Order>) {
        spawn_local(self.clone().listen(listener));
        spawn_local(self.clone().beat());
        while let Some(order) = orders.recv().await {
            match order {
                Order::Probe(name, asker) => {
                    let board = self.clone();
                    spawn_local(async move {
                        asker.send(board.probe(&name).await.map_err(|why| why.to_string()))
                    });
                }
                order => self.hub.borrow_mut().obey(order),
            }
        }
    }

    async fn beat(self: Rc<Self>) {
        let mut beats = interval(BEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            beats.tick().await;
            self.hub.borrow_mut().beat();
            for name in self.hub.borrow().missing(&self.seeds) {
                if self.dialling.borrow_mut().insert(name.clone()) {
                    spawn_local(self.clone().dial(name.clone()));
                }
            }
        }
    }

    async fn listen(self: Rc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, from)) if self.caller_count.get() < MAX_STRANGERS => {
                    self.caller_count.update(|count| count + 1);
                    spawn_local(self.clone().answer(socket, from.ip().to_canonical()));
                }
                Ok(_) => {}
                Err(_) => sleep(BEAT).await,
            }
        }
    }

    async fn answer(self: Rc<Self>, socket: TcpStream, from: IpAddr) {
        match self.link(handshake::accept(&self.keys, socket), None).await {
            Ok(()) | Err(Failure::Unreachable(_)) => {}
            Err(failure) => self.warn(format!("refused a node calling from {from}: {failure}")),
        }
        self.caller_count.update(|count| count - 1);
    }

    async fn dial(self: Rc<Self>, name: Name) {
        let connect = async {
            let to = name.parse().map_err(io::Error::other)?;
            handshake::dial(&self.keys, &to, self.interface).await
        };
        match self.link(connect, Some(&name)).await {
            Ok(()) => {}
            Err(Failure::Unreachable(error)) => {
                self.warn(format!("cannot reach node {name}: {error}"))
            }
            Err(failure) => {
                self.warn(format!("refused to link with node {name}: {failure}"));
                sleep(REFUSAL_PAUSE).await;
            }
        }
        self.dialling.borrow_mut().remove(&name);
    }

    async fn probe(&self, name: &NodeName) -> Result<Status, Failure> {
        let greet = async {
            handshake::greet(
                &mut handshake::dial(&self.keys, name, self.interface).await?,
                None,
            )
            .await
        };
        let status = timeout(HANDSHAKE_TIMEOUT, greet)
            .await
            .map_err(io::Error::from)??;
        Ok(status.ok_or_else(|| io::Error::other("it does not say who it is"))?)
    }

    async fn link(
        self: &Rc<Self>,
        connect: impl Future<Output = io::Result<Stream>>,
        expected: Option<&str>,
    ) -> Result<(), Failure> {
        let shake = async {
            let mut stream = connect.await?;
            if let Some(peer) = handshake::negotiate(&mut stream, &self.hub, expected).await? {
                let node = peer.id;
                self.hub
                    .borrow_mut()
                    .add(peer, || self.clone().start_pipe(node, stream));
            }
            Ok(())
        };
        let result = timeout(HANDSHAKE_TIMEOUT, shake)
            .await
            .map_err(io::Error::from)?;
        if let Err(Failure::Rebuffed(Refusal::Banished(banishment))) = result {
            self.hub.borrow().tell(Event::Banished(banishment));
        }
        result
    }

    fn start_pipe(self: Rc<Self>, node: NodeId, stream: Stream) -> Pipe {
        let (output, frames) = mpsc::unbounded_channel();
        let (queued_bytes, silent_beats) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
        let (queued, silence) = (queued_bytes.clone(), silent_beats.clone());
        let task = spawn_local(async move {
            let (mut input, output) = tokio::io::split(stream);
            let read = async {
                loop {
                    let frame = wire::read(&mut input, &silence).await?;
                    // The hub has dropped this link if nobody else holds its counter.
                    if Rc::strong_count(&silence) == 1 {
                        return Ok(());
                    }
                    self.hub.borrow_mut().receive(node, frame)?;
                }
            };
            let write = write_all(
                BufWriter::with_capacity(WRITE_BUFFER_BYTES, output),
                frames,
                &queued,
            );
            let result: io::Result<()> =
                tokio::select! { result = read => result, result = write => result };
            match result {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.hub.borrow_mut().remove(node, "it closed the link");
                }
                Err(error) => self.hub.borrow_mut().remove(node, &error.to_string()),
                Ok(()) => {}
            }
        });
        Pipe {
            output,
            queued_bytes,
            silent_beats,
            task: task.abort_handle(),
        }
    }

    /// A node that cannot link keeps trying, so the same warning is given only now and then.
    fn warn(&self, text: String) {
        let mut warned_at = self.warned_at.borrow_mut();
        warned_at.retain(|_, time| time.elapsed() < WARNING_INTERVAL);
        if warned_at.len() < MAX_STRANGERS && !warned_at.contains_key(&text) {
            tracing::warn!("{text}");
            warned_at.insert(text, Instant::now());
        }
    }
}

/// Writes whatever has gathered, and flushes when no more has.
async fn write_all(
    mut output: impl AsyncWriteExt + Unpin,
    mut frames: UnboundedReceiver<Parcel>,
    queued_bytes: &Cell<usize>,
) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        wire::write(&mut output, &frame).await?;
        queued_bytes.update(|bytes| bytes - frame.weight());
        if frames.is_empty() {
            output.flush().await?;
        }
    }
    Ok(())
}
