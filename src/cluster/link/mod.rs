//! One encrypted connection to each other node, on a thread of their own. A link keeps the order of what it carries,
//! and loses something only by going down, which both ends are told.

mod handshake;
mod hub;
mod sorter;
mod status;
mod switchboard;
#[cfg(test)]
mod tests;
mod tls;
mod wire;

use std::io;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use hub::Hub;
pub use sorter::Routes;
pub use status::{Banishment, ClusterId, Refusal, Run, Standing, Status, Vitals};
use switchboard::Switchboard;
use tokio::sync::{mpsc, oneshot};
use wire::Signal;

use crate::catalog::Catalog;
use crate::config::{NodeName, Secret};
use crate::connection::Alarm;
use crate::message::{LogId, Name, NodeId, QueueId};

/// One queue's batch for its counterpart on another node. The link does not look inside.
#[derive(Clone, Debug)]
pub struct Parcel {
    pub queue: QueueId,
    pub priority: Priority,
    pub bytes: Vec<u8>,
}

/// Parcels of one queue and one priority arrive in the order they were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    /// Votes, heartbeats and the like: small, and free to overtake any bulk parcel.
    Control,
    Bulk,
}

/// Holds back the next link to a peer for as long as a clone of it lives.
pub type Fence = Arc<()>;

/// The running broker, as the links see it. Its methods run on their thread, and must not block.
pub trait Tenant: Send + Sync {
    fn deliver(&self, from: NodeId, log: LogId, parcel: Parcel);
    fn peer_up(&self, node: NodeId);
    fn peer_down(&self, node: NodeId, fence: Fence);
    fn alarm_changed(&self);
    fn vitals(&self) -> Vitals;
}

/// What the catalog's thread hears from the links.
pub enum Event {
    /// All that there is a link to.
    Peers(Arc<Vec<Status>>),
    Note(NodeId, Vec<u8>),
    Banished(Banishment),
}

/// Takes another node's question, and what sends the answer. It must not block.
pub type Answerer = Box<dyn Fn(Vec<u8>, Box<dyn FnOnce(Vec<u8>) + Send>) + Send + Sync>;

pub struct Options {
    pub listener: TcpListener,
    pub secret: Secret,
    pub own: Status,
    pub standing: Standing,
    /// Whom to dial besides the members.
    pub seeds: Vec<Name>,
    pub on_event: Box<dyn Fn(Event) + Send>,
}

/// How other threads reach the links. No method waits for them.
#[derive(Clone)]
pub struct Links {
    orders: mpsc::UnboundedSender<Order>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    peers: ArcSwap<Vec<Status>>,
    memory_alarm: AtomicBool,
    disk_alarm: AtomicBool,
    answerer: OnceLock<Answerer>,
}

enum Order {
    Send(NodeId, Parcel),
    Standing(Standing),
    Open(Arc<dyn Tenant>, Arc<Catalog>),
    Routes(Routes),
    Announce,
    Ask(NodeId, Vec<u8>, oneshot::Sender<Vec<u8>>),
    Probe(NodeName, oneshot::Sender<Result<Status, String>>),
}

impl Links {
    /// Starts the thread, which lasts as long as the process.
    pub fn start(options: Options) -> io::Result<Self> {
        let Options {
            listener,
            secret,
            own,
            standing,
            seeds,
            on_event,
        } = options;
        let keys = tls::Keys::derive(&secret).map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let interface = listener.local_addr()?.ip();
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let (orders, inbox) = mpsc::unbounded_channel();
        let links = Self {
            orders,
            shared: Arc::default(),
        };
        let handle = links.clone();
        std::thread::Builder::new()
            .name("links".into())
            .spawn(move || {
                let board = Switchboard::new(
                    Hub::new(own, standing, handle, on_event),
                    keys,
                    seeds,
                    interface,
                );
                tokio::task::LocalSet::new().block_on(&runtime, board.run(listener, inbox));
            })?;
        Ok(links)
    }

    /// The parcel is dropped if the link is down.
    pub fn send(&self, to: NodeId, parcel: Parcel) {
        self.order(Order::Send(to, parcel));
    }

    /// Sends something to the catalog's thread on another node.
    pub fn send_note(&self, to: NodeId, note: Vec<u8>) {
        self.send(to, wire::encode(&Signal::Note(note)));
    }

    pub fn set_standing(&self, standing: Standing) {
        self.order(Order::Standing(standing));
    }

    /// Lets parcels through, now that the shards have the queues of `catalog`.
    pub fn open(&self, tenant: Arc<dyn Tenant>, catalog: Arc<Catalog>) {
        self.order(Order::Open(tenant, catalog));
    }

    /// To be called once the shards have been sent the same news.
    pub fn reroute(&self, routes: Routes) {
        self.order(Order::Routes(routes));
    }

    /// Sends this node's vitals now, without waiting for the next heartbeat.
    pub fn announce(&self) {
        self.order(Order::Announce);
    }

    pub fn peers(&self) -> Arc<Vec<Status>> {
        self.shared.peers.load_full()
    }

    /// The alarm of another node. That of one which is down does not count.
    pub fn alarm(&self) -> Option<Alarm> {
        let Shared {
            memory_alarm,
            disk_alarm,
            ..
        } = &*self.shared;
        let alarms = [(Alarm::Memory, memory_alarm), (Alarm::Disk, disk_alarm)];
        alarms
            .into_iter()
            .find(|(_, flag)| flag.load(Ordering::Acquire))
            .map(|(alarm, _)| alarm)
    }

    /// Puts a question to another node's [`Answerer`]. The receiver fails if the link is or goes down.
    pub fn ask(&self, node: NodeId, question: Vec<u8>) -> oneshot::Receiver<Vec<u8>> {
        let (asker, answer) = oneshot::channel();
        self.order(Order::Ask(node, question, asker));
        answer
    }

    /// Only the first call counts.
    pub fn answer_with(&self, answerer: Answerer) {
        _ = self.shared.answerer.set(answerer);
    }

    /// Finds out who has this name, whatever its cluster, without linking to it.
    pub async fn probe(&self, name: NodeName) -> Result<Status, String> {
        let (asker, answer) = oneshot::channel();
        self.order(Order::Probe(name, asker));
        answer.await.map_err(|error| error.to_string())?
    }

    fn order(&self, order: Order) {
        // The thread outlives all who give orders.
        _ = self.orders.send(order);
    }
}

impl Parcel {
    /// What it costs to keep.
    fn weight(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }
}
