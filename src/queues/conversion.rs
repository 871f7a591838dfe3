//! What the node that serves a queue does for its conversion in a cluster. `catalog::conversion`
//! has the steps.
//!
//! The messages are not copied, since a classic queue and a checkpointed replica keep them in the
//! store alike. To clients the change looks like a change of leader. The old server takes nothing
//! new, confirms all that it has taken, and closes its sessions. The proxies then repeat whatever is
//! unanswered to the new server, so no publish is lost or stored twice.

use std::time::Duration;

use super::classic::ClassicQueue;
use super::cluster_resources::ClusterResources;
use super::context::QueueContext;
use super::proxy::{QueueProxy, SessionId};
use super::slot::Wakeup;
use super::wire::{self, PeerMessage, ProxyRequest};
use crate::base::{Address, ClientAddress, Deadline, NodeId, Now, QueueRef, SteadyTime};
use crate::catalog::QueueDef;
use crate::cluster::links::ByteChain;
use crate::message::{Event, Outbox, QueueRequest, Reply};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Store};

/// How long consumers get to settle what they hold. What is left then is delivered again.
pub(super) const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
const CATALOG_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Asks the catalog to finish a conversion, once all that the store had at first is synced.
#[derive(Debug)]
pub(super) struct FinishRequest {
    lsn: Lsn,
    /// `None` until it has been submitted once.
    retry_at: Option<SteadyTime>,
}

/// A classic queue at its home, which this node's clients reach through a proxy as those of other
/// nodes do. That is so while it is handed over to a replica, and from when it has taken over from
/// one until the next start.
pub(crate) struct ProxiedClassic {
    pub(super) proxy: QueueProxy,
    pub(super) classic: ClassicQueue,
    handover: Option<Handover>,
}

/// The steps in which a classic queue comes to rest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Handover {
    /// It takes only settlements, and delivers nothing.
    Settling {
        until: SteadyTime,
    },
    /// It takes nothing, and waits for a `Sync` that follows the input which was still in the
    /// shard's inbox.
    FlushingInbox,
    /// It does the work that is left.
    Working,
    /// It waits for a second `Sync`, which follows the confirms and replies of that work.
    Syncing,
    Done,
}

impl FinishRequest {
    pub(super) fn new<D: Disk>(store: &Store<D>) -> Self {
        Self {
            lsn: store.request_sync(),
            retry_at: None,
        }
    }

    pub(super) fn advance<D: Disk>(
        &mut self,
        def: &QueueDef,
        store: &Store<D>,
        context: &mut QueueContext,
    ) {
        let now = context.now.steady;
        if self.lsn <= store.synced() && self.retry_at.is_none_or(|time| time <= now) {
            self.retry_at = Some(now + CATALOG_RETRY_INTERVAL);
            context.submit(def.finish_conversion_command());
        }
    }

    pub(super) fn add_to(&self, wakeup: &mut Wakeup) {
        wakeup.add_deadline(Deadline::steady(self.retry_at));
        wakeup.awaits_disk |= self.retry_at.is_none();
    }
}

impl ProxiedClassic {
    pub(super) fn new(proxy: QueueProxy, classic: ClassicQueue) -> Self {
        Self {
            proxy,
            classic,
            handover: None,
        }
    }

    /// Does nothing if it has begun already.
    pub(super) fn begin_handover(&mut self, now: SteadyTime) {
        self.classic.hold_deliveries();
        let until = now + SETTLE_TIMEOUT;
        self.handover.get_or_insert(Handover::Settling { until });
    }

    /// Whether the queue is at rest, and the store has just what it has.
    pub(super) fn is_handed_over(&self) -> bool {
        self.handover == Some(Handover::Done) && self.classic.is_at_rest()
    }

    /// Takes a request from this node. Those of proxies' clients come this way too.
    pub(super) fn handle_request<D: Disk>(
        &mut self,
        from: ClientAddress,
        request: QueueRequest,
        cluster: &mut ClusterResources<D>,
        now: Now,
    ) {
        if is_proxied_client(from) {
            return self.classic.handle_request(from, request, now);
        }
        // It may be for a message that was delivered before there was a proxy.
        if self.is_settling() && is_settlement(request) {
            self.classic.handle_request(from, request, now);
        }
        self.proxy.handle_request(from, request, &mut cluster.peers);
    }

    pub(super) fn handle_peer_batch<D: Disk>(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        batch: ByteChain,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        for (message, payload) in wire::peer_messages(batch) {
            match message {
                PeerMessage::ProxyRequest(number, request) if self.takes(request) => {
                    let session = SessionId { node, number };
                    self.classic
                        .handle_proxy_request(def, session, request, payload, now.steady, outbox);
                }
                PeerMessage::ProxyResponse(number, response) => {
                    let session = SessionId { node, number };
                    let context = &mut cluster.proxy_context(now, outbox);
                    self.proxy
                        .handle_response(session, response, &payload, &def.metrics, context);
                }
                PeerMessage::ProxyRequest(..) | PeerMessage::Replica(..) => {}
            }
        }
    }

    /// Takes an event for a proxy's client. Returns whether it was the reply to its own `Sync`.
    pub(super) fn take_own_reply(
        &mut self,
        queue: QueueRef,
        to: ClientAddress,
        event: Event,
    ) -> bool {
        if to != own_address(queue) || event != Event::Reply(Reply::Done) {
            return false;
        }
        self.handover = match self.handover {
            Some(Handover::FlushingInbox) => Some(Handover::Working),
            Some(Handover::Syncing) => Some(Handover::Done),
            other => other,
        };
        true
    }

    /// Takes the next step of the handover, if it is due. Call it after the queue has advanced.
    pub(super) fn advance_handover(
        &mut self,
        queue: QueueRef,
        now: SteadyTime,
        outbox: &mut Outbox,
    ) {
        let next = match self.handover {
            Some(Handover::Settling { until })
                if until <= now || !self.classic.queue().has_unacked() =>
            {
                Handover::FlushingInbox
            }
            Some(Handover::Working) if self.classic.is_at_rest() => Handover::Syncing,
            _ => return,
        };
        self.handover = Some(next);
        outbox.send_request(own_address(queue), queue, QueueRequest::Sync);
    }

    pub(super) fn handover_deadline(&self) -> Deadline {
        match self.handover {
            Some(Handover::Settling { until }) => Deadline::steady(Some(until)),
            Some(Handover::Working | Handover::Done) if self.classic.is_at_rest() => {
                Deadline::AT_ONCE
            }
            _ => Deadline::NEVER,
        }
    }

    fn is_settling(&self) -> bool {
        matches!(self.handover, Some(Handover::Settling { .. }))
    }

    fn takes(&self, request: ProxyRequest) -> bool {
        self.handover.is_none() || (self.is_settling() && is_taken_while_settling(request))
    }
}

/// A proxy repeats any other request to the next server, or has no need to.
pub(super) fn is_taken_while_settling(request: ProxyRequest) -> bool {
    match request {
        ProxyRequest::Request { request, .. } => is_settlement(request),
        ProxyRequest::Received { .. } => true,
        ProxyRequest::Open | ProxyRequest::Publish(_) => false,
    }
}

#[inline]
pub(super) fn is_proxied_client(address: ClientAddress) -> bool {
    matches!(address.owner, Address::ProxiedClient { .. })
}

fn is_settlement(request: QueueRequest) -> bool {
    matches!(request, QueueRequest::Settle { .. })
}

/// No session has this address, since their channels are numbered from 1.
fn own_address(QueueRef { log, id }: QueueRef) -> ClientAddress {
    Address::ProxiedClient { log, queue: id }.into()
}
