//! How other threads reach the links. Nothing here waits for them, or needs a runtime.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use tokio::sync::{mpsc, oneshot};

use super::{
    LinkListener, MAX_CLOCK_OFFSET, MembershipView, NodeStatus, PeerBatch, Protocols, QueueChanges,
    RequestHandler,
};
use crate::base::{Alarm, Name, NodeId};
use crate::catalog::Catalog;
use crate::cluster::progress::ProgressTracker;
use crate::config::NodeName;

/// A handle to a node's [`Endpoint`](super::Endpoint), which carries out the calls in order.
#[derive(Clone)]
pub struct Links {
    commands: mpsc::UnboundedSender<LinkCommand>,
    pub(super) shared: Arc<Shared>,
}

/// What the endpoint shows to other threads.
#[derive(Default)]
pub(super) struct Shared {
    pub(crate) peers: ArcSwap<Vec<NodeStatus>>,
    pub(crate) reports: ArcSwap<Vec<LinkReport>>,
    pub(crate) lowest_protocol: AtomicU32,
    pub(crate) memory_alarm: AtomicBool,
    pub(crate) disk_alarm: AtomicBool,
    pub(crate) answerer: OnceLock<RequestHandler>,
    pub(crate) progress: ProgressTracker,
}

/// What an operator may want to know about a link that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LinkReport {
    pub(crate) peer: Name,
    /// The third node that carries the link, if it is not direct.
    pub(crate) relayed_by: Option<Name>,
    /// By how much the peer's time of day is ahead of this node's, at the least.
    pub(crate) clock_offset_millis: i64,
    /// The version of the cluster protocol that the two nodes agreed on.
    pub(crate) protocol: u32,
}

impl LinkReport {
    pub(crate) fn clocks_disagree(&self) -> bool {
        u128::from(self.clock_offset_millis.unsigned_abs()) > MAX_CLOCK_OFFSET.as_millis()
    }
}

pub(super) type ProbeReply = oneshot::Sender<Result<NodeStatus, String>>;

pub(super) enum LinkCommand {
    SendBatch(NodeId, PeerBatch),
    SendMetadata(NodeId, Vec<u8>),
    SetMembership(MembershipView),
    SetCandidates(Vec<Name>),
    Open(Arc<dyn LinkListener>, Arc<Catalog>),
    Reroute(QueueChanges),
    Announce,
    Request {
        to: NodeId,
        request: Vec<u8>,
        reply: oneshot::Sender<Vec<u8>>,
    },
    Response {
        to: NodeId,
        /// The link on which the request came. A later one may lead to a restarted node, which
        /// numbers its requests from the start.
        link_serial: u64,
        number: u64,
        response: Vec<u8>,
    },
    Probe(Name, ProbeReply),
}

impl Links {
    pub(super) fn new(protocols: Protocols) -> (Self, mpsc::UnboundedReceiver<LinkCommand>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            lowest_protocol: AtomicU32::new(protocols.oldest),
            ..Shared::default()
        });
        (Self { commands, shared }, receiver)
    }

    /// The batch is dropped if the link is down.
    pub(crate) fn send(&self, to: NodeId, batch: PeerBatch) {
        self.command(LinkCommand::SendBatch(to, batch));
    }

    /// Sends something to the catalog's thread on another node. Such messages keep their order.
    pub(crate) fn send_metadata(&self, to: NodeId, message: Vec<u8>) {
        self.command(LinkCommand::SendMetadata(to, message));
    }

    pub(crate) fn set_membership(&self, membership: MembershipView) {
        self.command(LinkCommand::SetMembership(membership));
    }

    /// Sets the nodes to dial for as long as no member is known. They need not exist.
    pub(crate) fn set_candidates(&self, names: Vec<Name>) {
        self.command(LinkCommand::SetCandidates(names));
    }

    /// Lets batches through, now that the shards have the queues of `catalog`.
    pub(crate) fn open(&self, listener: Arc<dyn LinkListener>, catalog: Arc<Catalog>) {
        self.command(LinkCommand::Open(listener, catalog));
    }

    /// Tells the links which queues exist. Call it only after sending the same changes to the
    /// shards, so that a shard knows of a queue before any batch for it arrives.
    pub(crate) fn update_queues(&self, routes: QueueChanges) {
        self.command(LinkCommand::Reroute(routes));
    }

    /// Sends this node's status now, without waiting for the next heartbeat.
    pub(crate) fn announce(&self) {
        self.command(LinkCommand::Announce);
    }

    pub(crate) fn peers(&self) -> Arc<Vec<NodeStatus>> {
        self.shared.peers.load_full()
    }

    pub(crate) fn progress(&self) -> &ProgressTracker {
        &self.shared.progress
    }

    pub(crate) fn reports(&self) -> Arc<Vec<LinkReport>> {
        self.shared.reports.load_full()
    }

    /// The highest version of the cluster protocol that every member is known to speak.
    ///
    /// A member that is down may come back with any release, so it counts as the oldest version
    /// that this node accepts. The value can therefore fall, and a feature that must not stop again
    /// records in the catalog that it has started.
    #[cfg_attr(
        not(test),
        expect(
            dead_code,
            reason = "no feature needs more than the oldest version yet"
        )
    )]
    pub(crate) fn lowest_protocol(&self) -> u32 {
        self.shared.lowest_protocol.load(Ordering::Acquire)
    }

    /// An alarm that another node has raised. Nodes that are down do not count.
    pub(crate) fn alarm(&self) -> Option<Alarm> {
        if self.shared.memory_alarm.load(Ordering::Acquire) {
            Some(Alarm::Memory)
        } else if self.shared.disk_alarm.load(Ordering::Acquire) {
            Some(Alarm::Disk)
        } else {
            None
        }
    }

    /// Sends a request to another node's [`RequestHandler`]. The receiver fails if the link is or
    /// goes down.
    pub(crate) fn ask(&self, node: NodeId, request: Vec<u8>) -> oneshot::Receiver<Vec<u8>> {
        let (reply, response) = oneshot::channel();
        self.command(LinkCommand::Request {
            to: node,
            request,
            reply,
        });
        response
    }

    /// Sets what serves other nodes' requests. Only the first call has an effect.
    pub(crate) fn set_request_handler(&self, answerer: RequestHandler) {
        _ = self.shared.answerer.set(answerer);
    }

    /// Gets the status of the node that has this name, whatever its cluster, without linking to it.
    pub(crate) async fn probe(&self, name: NodeName) -> Result<NodeStatus, String> {
        let (reply, response) = oneshot::channel();
        self.command(LinkCommand::Probe(name.to_string().into(), reply));
        response.await.map_err(|error| error.to_string())?
    }

    pub(super) fn command(&self, command: LinkCommand) {
        // This fails only once the endpoint is gone, and then every link is down.
        _ = self.commands.send(command);
    }
}
