//! Stands between this node's clients and a quorum queue, even one that is led here, or a classic
//! queue on another node.
//!
//! A proxy talks to the serving node in a *session*, which ends when the link goes down or the
//! lead moves. It remembers all that its clients still wait for. So it can repeat that to a quorum
//! queue's next leader, or tell the clients that a classic queue's node is down.
//!
//! It never repeats what could be carried out twice. A classic queue cannot tell a repeated publish
//! from a new one, and a second purge would remove messages that were published after the first.
//! A client withdraws the requests that have not reached the queue with `QueueRequest::Release`.

mod awaiting_proxies;
mod clients;
mod run_outcomes;
mod sessions;
mod unconfirmed;

use std::slice;
use std::time::Duration;

pub use self::awaiting_proxies::PublishesAwaitingProxies;
pub(crate) use self::awaiting_proxies::{OwedConfirm, PendingId};
use self::clients::{FORCED_DELETE, ProxiedClients, Reaction, reply_without_queue};
pub(crate) use self::run_outcomes::RunOutcomes;
use self::sessions::Recipient;
pub(crate) use self::sessions::{ClientInput, ConfirmGate, ProxySessions};
pub(crate) use self::unconfirmed::ProxiedPublish;
use self::unconfirmed::UnconfirmedPublishes;
use super::confirms::PublishOutcome;
use super::packed_run::PackedRun;
use super::peer_outbox::PeerOutbox;
use super::wire::{self, PeerMessage, ProxyRequest, ProxyResponse, PublishHeader, QueueStatus};
use crate::base::{ClientAddress, NodeId, QueueId, SteadyTime};
use crate::message::ConsumerOptions;
use crate::message::{
    BUDGET_POLL_INTERVAL, Event, EventGroup, LARGE_MESSAGE_BYTES, Outbox, QueueMetrics,
    QueueRequest, Refusal, Reply,
};

/// How often a proxy without a session asks for one. A node remembers who has asked, so this only
/// covers its restart.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a client's delete waits for a session. The catalog is then asked directly.
const DELETE_TIMEOUT: Duration = Duration::from_secs(5);
/// Credit bounds each connection's unconfirmed publishes, but they stay here after it closes, so
/// reconnecting clients could add to them without limit. So a proxy that has lacked a session for
/// this long nacks new publishes once it has `MAX_UNCONFIRMED_BYTES`.
const NO_SESSION_GRACE: Duration = Duration::from_secs(10);
const MAX_UNCONFIRMED_BYTES: u64 = 64 << 20;

/// Give it its clients' publishes and requests, and the serving node's responses. After those, and
/// at its [`next_timeout`](Self::next_timeout), call [`advance`](Self::advance). When the catalog
/// has deleted the queue, call [`close`](Self::close).
pub struct QueueProxy {
    queue: QueueId,
    target: ProxyTarget,
    /// The number of the open session, or of the one that is being asked for.
    session_number: u32,
    /// The node that serves the queue and has accepted this session. `None` without a session.
    serving_node: Option<NodeId>,
    session_lost_at: SteadyTime,
    /// Without a session: when to ask for one again. With one: when to check the delivery budget
    /// again.
    retry_at: SteadyTime,
    unconfirmed: UnconfirmedPublishes,
    clients: ProxiedClients,
    /// The last that the server has sent in this session.
    status: Option<Box<QueueStatus>>,
    /// The large messages that have come in this session, and that the server has not been told of.
    received_large_count: u32,
    /// Whether the session began with a classic queue, whose consumers may share a prefetch.
    has_classic_consumers: bool,
}

/// Where a proxy finds its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyTarget {
    /// A classic queue is always on one node.
    Home(NodeId),
    /// A quorum queue's leader may be any node, including this one.
    Leader,
}

/// A session as one of its ends sees it: the node at the other end, and the proxy's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId {
    pub node: NodeId,
    pub number: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionEnd {
    /// By the serving node.
    Closed,
    LinkLost,
}

/// Where a proxy's output goes.
pub struct ProxyContext<'a> {
    pub peers: &'a mut PeerOutbox,
    pub outbox: &'a mut Outbox,
    pub awaiting_proxies: &'a mut PublishesAwaitingProxies,
    pub now: SteadyTime,
}

/// What a proxy needs from the catalog.
#[must_use]
pub(crate) enum CatalogAction {
    None,
    /// A client wants the queue deleted whatever its state, and the queue cannot be asked.
    DeleteQueue,
}

impl QueueProxy {
    /// `first_publish_number` must be above the number of every publish that this node has ever
    /// sent.
    pub fn new(
        queue: QueueId,
        target: ProxyTarget,
        first_publish_number: u64,
        now: SteadyTime,
    ) -> Self {
        Self {
            queue,
            target,
            session_number: 0,
            serving_node: None,
            session_lost_at: now,
            retry_at: now,
            unconfirmed: UnconfirmedPublishes::new(first_publish_number),
            clients: ProxiedClients::default(),
            status: None,
            received_large_count: 0,
            has_classic_consumers: false,
        }
    }

    /// The node that serves the queue, while there is a session with it.
    pub(crate) fn serving_node(&self) -> Option<NodeId> {
        self.serving_node
    }

    /// Follows a conversion, or a classic queue whose node has rejoined under a new id.
    pub(crate) fn set_target(&mut self, target: ProxyTarget, now: SteadyTime) {
        if self.target != target {
            self.target = target;
            self.retry_at = now;
        }
    }

    /// Takes on a consumer that has reached the queue directly so far.
    pub(crate) fn adopt_consumer(
        &mut self,
        address: ClientAddress,
        options: ConsumerOptions,
        outbox: &mut Outbox,
    ) {
        if options.uses_global_prefetch {
            return outbox.send_event(address, Event::ConsumerCancelled);
        }
        let (_, client) = self.clients.get_or_add(address);
        client.set_subscription(options);
    }

    /// Keeps a run until it is confirmed, and sends it now if there is a session. It is nacked if
    /// there has long been none and too much waits already. Its confirms go to
    /// `awaiting_proxies`.
    pub(crate) fn publish(
        &mut self,
        publish: ProxiedPublish,
        now: SteadyTime,
        peers: &mut PeerOutbox,
        awaiting_proxies: &mut PublishesAwaitingProxies,
    ) {
        let has_long_lacked_session =
            self.serving_node.is_none() && self.session_lost_at + NO_SESSION_GRACE <= now;
        if has_long_lacked_session && self.unconfirmed.bytes() > MAX_UNCONFIRMED_BYTES {
            return publish.refuse(awaiting_proxies);
        }
        self.unconfirmed.push(publish);
        if let Some((header, messages)) = self.unconfirmed.iter().next_back() {
            self.send_publish(header, messages, peers);
        }
    }

    /// Sends a client's request. Without a session, one that expects a reply is kept for the next,
    /// and any other is dropped, since it concerns deliveries that the queue has taken back.
    pub fn handle_request(
        &mut self,
        from: ClientAddress,
        request: QueueRequest,
        peers: &mut PeerOutbox,
    ) {
        let has_session = self.serving_node.is_some();
        let (handle, client) = self.clients.get_or_add(from);
        let request = client.handle_request(request, self.target, has_session);
        if client.is_idle() {
            self.clients.forget(handle);
        }
        self.send_request(handle, request, peers);
    }

    pub fn handle_response(
        &mut self,
        session: SessionId,
        response: ProxyResponse,
        payload: &[u8],
        metrics: &QueueMetrics,
        context: &mut ProxyContext,
    ) {
        if session.number != self.session_number {
            return;
        }
        // Two nodes may each think that they lead, and both open the session. The first wins.
        let is_from_server = self.serving_node == Some(session.node);
        match response {
            ProxyResponse::Opened if self.serving_node.is_none() => {
                self.begin_session(session.node, context);
            }
            ProxyResponse::Opened => {}
            _ if !is_from_server => {}
            ProxyResponse::Closed => self.end_session(SessionEnd::Closed, context),
            ProxyResponse::Event { handle, event } => {
                self.handle_event(handle, event, payload, context);
            }
            ProxyResponse::Deliveries { handle } => {
                for (delivery, message) in wire::frames(payload) {
                    self.handle_event(handle, Event::Deliver(delivery), message, context);
                }
            }
            ProxyResponse::Status => {
                let status: QueueStatus = wire::decode(payload);
                status.update_metrics(self.status.as_deref(), metrics);
                **self.status.get_or_insert_default() = status;
            }
        }
    }

    /// Takes events straight from a leader on this node. It needs no
    /// [`advance`](Self::advance) before its [`next_timeout`](Self::next_timeout).
    #[inline]
    pub(crate) fn handle_local_events(
        &mut self,
        to: Recipient,
        events: EventGroup,
        context: &mut ProxyContext,
    ) {
        let is_current_session =
            to.session.number == self.session_number && self.serving_node == Some(to.session.node);
        if !is_current_session {
            return;
        }
        for (event, payload) in events.iter() {
            self.handle_event(to.handle, event, payload.bytes, context);
        }
        self.report_received(context);
    }

    pub(crate) fn handle_link_change(
        &mut self,
        node: NodeId,
        is_up: bool,
        context: &mut ProxyContext,
    ) {
        match self.serving_node {
            Some(server) if server == node && !is_up => {
                self.end_session(SessionEnd::LinkLost, context)
            }
            Some(_) => {}
            None => self.retry_at = context.now,
        }
    }

    /// Asks for a session if there is none, and answers what need not wait for one.
    pub(crate) fn advance(&mut self, context: &mut ProxyContext) -> CatalogAction {
        if self.serving_node.is_some() {
            self.report_received(context);
            return CatalogAction::None;
        }
        let is_home_down = self.is_home_down(context.peers);
        if is_home_down {
            let reply_to = |request: QueueRequest| match request {
                FORCED_DELETE => None,
                request => reply_without_queue(request, Refusal::Unreachable),
            };
            self.abandon(PublishOutcome::Unreachable, reply_to, context);
        }
        self.clients.release_leaving(self.target, context.outbox);
        if context.now < self.retry_at {
            return CatalogAction::None;
        }
        self.retry_at = context.now + RETRY_INTERVAL;
        self.request_session(context.peers);

        let has_waited = self.session_lost_at + DELETE_TIMEOUT <= context.now;
        if (is_home_down || has_waited) && self.clients.any_awaits_forced_delete() {
            self.clients.mark_forced_deletes_sent();
            return CatalogAction::DeleteQueue;
        }
        CatalogAction::None
    }

    pub(crate) fn next_timeout(&self, peers: &PeerOutbox) -> Option<SteadyTime> {
        let has_work = match self.serving_node {
            Some(_) => self.received_large_count > 0,
            // The return of a link is input, so a proxy whose home is down need not poll.
            None => !self.is_home_down(peers) || self.clients.any_awaits_forced_delete(),
        };
        has_work.then_some(self.retry_at)
    }

    /// Answers everyone who waits for the queue, which the catalog has deleted.
    pub(crate) fn close(&mut self, metrics: &QueueMetrics, context: &mut ProxyContext) {
        // A message that reached the queue was deleted with it. One that never did must not pass
        // for stored, since a queue whose node is lost may be replaced by an empty one.
        let outcome = if self.serving_node.is_some() {
            PublishOutcome::Ack
        } else {
            PublishOutcome::Unreachable
        };
        let message_count = (metrics.ready.get() + metrics.delayed.get()) as u32;
        let reply_to = |request: QueueRequest| match request {
            QueueRequest::Delete { .. } => Some(Event::Reply(Reply::Removed(message_count))),
            request => request.reply_if_gone(),
        };
        self.abandon(outcome, reply_to, context);
    }

    pub(crate) fn check_invariants(&self) {
        self.unconfirmed.check_invariants();
        self.clients.check_invariants();
    }

    fn is_home_down(&self, peers: &PeerOutbox) -> bool {
        match self.target {
            ProxyTarget::Home(home) => !peers.reaches(home),
            ProxyTarget::Leader => false,
        }
    }

    fn request_session(&self, peers: &mut PeerOutbox) {
        let open = PeerMessage::ProxyRequest(self.session_number, ProxyRequest::Open);
        match self.target {
            ProxyTarget::Home(home) => peers.send(home, self.queue, open, &[]),
            ProxyTarget::Leader => peers.broadcast(self.queue, open),
        }
    }

    fn begin_session(&mut self, server: NodeId, context: &mut ProxyContext) {
        self.clients.release_leaving(self.target, context.outbox);
        self.serving_node = Some(server);
        self.has_classic_consumers = self.target != ProxyTarget::Leader;
        let mut subscriptions = Vec::new();
        let mut requests = Vec::new();
        for (handle, client) in self.clients.iter_mut() {
            if let Some(consume) = client.resubscribe() {
                subscriptions.push((handle, consume));
            }
            for request in client.repeat_requests() {
                requests.push((handle, request));
            }
        }
        // The consumers were there before the messages, and a request must see the messages that
        // were published before it.
        for (handle, consume) in subscriptions {
            self.send_request(handle, consume, context.peers);
        }
        for (header, messages) in self.unconfirmed.iter() {
            self.send_publish(header, messages, context.peers);
        }
        for (handle, request) in requests {
            self.send_request(handle, request, context.peers);
        }
    }

    fn end_session(&mut self, end: SessionEnd, context: &mut ProxyContext) {
        self.serving_node = None;
        self.status = None;
        self.received_large_count = 0;
        self.session_number = self.session_number.wrapping_add(1);
        self.session_lost_at = context.now;
        self.retry_at = context.now;
        self.clients.report_requeues(context.outbox);
        // A classic queue cannot tell a repeat from a new message. So nothing is repeated to it,
        // unless a conversion has closed the session and answered all that was carried out.
        if end == SessionEnd::LinkLost && self.target != ProxyTarget::Leader {
            let reply_to =
                |request: QueueRequest| reply_without_queue(request, Refusal::Unreachable);
            self.abandon(PublishOutcome::Unreachable, reply_to, context);
        }
        if self.has_classic_consumers {
            self.clients
                .cancel_those_with_global_prefetch(context.outbox);
        }
        self.clients.refuse_purges(context.outbox);
    }

    /// Answers every unconfirmed publish with `outcome`, cancels the consumers, and ends each
    /// request for which `reply_to` has a reply.
    fn abandon(
        &mut self,
        outcome: PublishOutcome,
        reply_to: impl Fn(QueueRequest) -> Option<Event>,
        context: &mut ProxyContext,
    ) {
        let numbers = self.unconfirmed.numbers();
        self.unconfirmed
            .confirm(numbers, outcome, context.awaiting_proxies);
        self.clients.abandon(reply_to, context.outbox);
    }

    #[inline]
    fn handle_event(
        &mut self,
        handle: u32,
        event: Event,
        message: &[u8],
        context: &mut ProxyContext,
    ) {
        if let Event::Confirmed {
            first,
            count,
            accepted,
        } = event
        {
            let numbers = first..first + u64::from(count);
            let outcome = PublishOutcome::from_accepted(accepted);
            self.unconfirmed
                .confirm(numbers, outcome, context.awaiting_proxies);
            return;
        }
        // The server has charged the message to its budget, even if the client is gone.
        if message.len() >= LARGE_MESSAGE_BYTES {
            self.received_large_count += 1;
        }
        let Some(client) = self.clients.get_mut(handle) else {
            return;
        };
        let address = client.address();
        let reaction = client.handle_event(event);
        if client.is_idle() {
            self.clients.forget(handle);
        }
        match reaction {
            Reaction::TellClient(event) => context.outbox.deliver_stored(address, event, message),
            Reaction::AskQueue(request) => self.send_request(handle, request, context.peers),
            Reaction::Nothing => {}
        }
    }

    /// Tells the server of the large messages that have come, once this shard has room for more.
    fn report_received(&mut self, context: &mut ProxyContext) {
        if self.received_large_count == 0 {
            return;
        }
        if context.outbox.budget.admit_proxy(context.now) {
            let count = std::mem::take(&mut self.received_large_count);
            self.send(ProxyRequest::Received { count }, context.peers);
        } else {
            self.retry_at = context.now + BUDGET_POLL_INTERVAL;
        }
    }

    /// Does nothing without a session.
    fn send_publish(&self, header: PublishHeader, messages: &PackedRun, peers: &mut PeerOutbox) {
        if let Some(server) = self.serving_node {
            let request = ProxyRequest::Publish(header);
            let message = PeerMessage::ProxyRequest(self.session_number, request);
            let payload = slice::from_ref(messages.as_bytes());
            peers.send_shared(server, self.queue, message, payload);
        }
    }

    fn send_request(&self, handle: u32, request: QueueRequest, peers: &mut PeerOutbox) {
        self.send(ProxyRequest::Request { handle, request }, peers);
    }

    /// Does nothing without a session.
    fn send(&self, request: ProxyRequest, peers: &mut PeerOutbox) {
        if let Some(server) = self.serving_node {
            let message = PeerMessage::ProxyRequest(self.session_number, request);
            peers.send(server, self.queue, message, &[]);
        }
    }
}
