//! The serving end of a queue's proxies.
//!
//! To the queue, the clients of one session are consumers on one channel of
//! [`Address::ProxiedClient`]. Each session gets a new channel, so an event for an earlier session
//! can never reach a later one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::SessionId;
use crate::base::{Address, ChannelId, ClientAddress, ConsumerId, NodeId, QueueRef, SteadyTime};
use crate::message::{Event, EventGroup, QueueMetrics, QueueRequest, TransitCharge};
use crate::queues::confirms::{PublishOutcome, try_merge_confirms};
use crate::queues::peer_outbox::PeerOutbox;
use crate::queues::wire::{
    self, PeerMessage, ProxyRequest, ProxyResponse, PublishHeader, QueueStatus,
};

/// A proxy that is sent nothing else is sent the queue's counts at most this often.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);
/// For how long after asking for a deletion a proxy is sent each change of the counts at once. It
/// answers its client with the last counts that it had.
const EAGER_STATUS_PERIOD: Duration = Duration::from_secs(1);
/// The handle for what concerns a whole session.
const NO_CLIENT: u32 = 0;

/// Pass it each proxy's requests, and the queue's events for those proxies. While the queue is
/// served here, and only then, end each batch with [`flush`](Self::flush), which opens sessions.
pub(crate) struct ProxySessions {
    queue: QueueRef,
    open: BTreeMap<NodeId, Session>,
    /// The nodes whose proxies have asked for a session, each with its number.
    requested: BTreeMap<NodeId, u32>,
    /// For each node, the number of the last session that was closed from this end.
    closed: BTreeMap<NodeId, u32>,
    last_channel: u32,
    /// When a change of the counts that was held back is to be sent.
    status_due: Option<SteadyTime>,
}

struct Session {
    number: u32,
    /// The id of the made-up channel on which the queue sees this session's clients. It is not an
    /// AMQP channel.
    channel: u32,
    unsent_confirms: Vec<Event>,
    /// One for each large message that the proxy has yet to take. They count against the shard's
    /// delivery budget, which so bounds what waits in the link and on the proxy's node.
    in_transit: VecDeque<Option<Arc<TransitCharge>>>,
    last_status: Option<QueueStatus>,
    /// Until then a change of the counts alone is not worth a message.
    next_status_at: SteadyTime,
    eager_status_until: SteadyTime,
}

/// What a proxy's request means for the queue.
pub(crate) enum ClientInput {
    Request {
        from: ClientAddress,
        request: QueueRequest,
    },
    /// The request's payload is a `PackedRun` of the messages.
    Publish {
        from: ClientAddress,
        header: PublishHeader,
    },
}

/// A client, as its proxy knows it.
#[derive(Clone, Copy)]
pub(crate) struct Recipient {
    pub(crate) session: SessionId,
    pub(super) handle: u32,
}

/// Once a partition has used up its early credit, a publisher's credit returns only with the
/// confirm. So withholding confirms slows every publisher that goes through a proxy, on this node
/// too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConfirmGate {
    Send,
    Withhold,
}

impl ProxySessions {
    pub(crate) fn new(queue: QueueRef) -> Self {
        Self {
            queue,
            open: BTreeMap::new(),
            requested: BTreeMap::new(),
            closed: BTreeMap::new(),
            last_channel: 0,
            status_due: None,
        }
    }

    /// Takes a proxy's request, and returns what the queue must be given for it. A request from a
    /// session that is not open is dropped.
    #[inline]
    pub(crate) fn handle_request(
        &mut self,
        id: SessionId,
        request: ProxyRequest,
        now: SteadyTime,
    ) -> Option<ClientInput> {
        let queue = self.queue;
        match request {
            ProxyRequest::Open => {
                let previous_channel = self.request_session(id)?;
                Some(ClientInput::Request {
                    from: previous_channel,
                    request: QueueRequest::Leave,
                })
            }
            ProxyRequest::Publish(header) => {
                let from = self.session(id)?.client_address(queue, NO_CLIENT);
                Some(ClientInput::Publish { from, header })
            }
            ProxyRequest::Request { handle, request } => {
                let session = self.session(id)?;
                if let QueueRequest::Delete { .. } = request {
                    session.eager_status_until = now + EAGER_STATUS_PERIOD;
                }
                let from = session.client_address(queue, handle);
                Some(ClientInput::Request { from, request })
            }
            ProxyRequest::Received { count } => {
                let in_transit = &mut self.session(id)?.in_transit;
                in_transit.drain(..in_transit.len().min(count as usize));
                None
            }
        }
    }

    /// Forgets a node. If it had a session, this returns that session's channel, which must now
    /// leave the queue.
    pub(crate) fn end(&mut self, node: NodeId) -> Option<ClientAddress> {
        self.requested.remove(&node);
        self.closed.remove(&node);
        let session = self.open.remove(&node)?;
        Some(session.client_address(self.queue, NO_CLIENT))
    }

    /// Closes every session and drops its unsent confirms. Each proxy then asks for a new one.
    pub(crate) fn close_all(&mut self, peers: &mut PeerOutbox) {
        for (node, session) in std::mem::take(&mut self.open) {
            self.closed.insert(node, session.number);
            let closed = session.response(ProxyResponse::Closed);
            peers.send(node, self.queue.id, closed, &[]);
        }
        self.status_due = None;
    }

    /// Sends the confirms that are left, and closes every session, for a change of the queue's type.
    /// A proxy then knows that the queue has taken none of its other publishes.
    pub(crate) fn hand_over(
        &mut self,
        metrics: &QueueMetrics,
        now: SteadyTime,
        peers: &mut PeerOutbox,
    ) {
        if !self.open.is_empty() {
            self.flush(metrics, ConfirmGate::Send, now, peers);
            self.close_all(peers);
        }
    }

    /// Confirms the publishes that the proxy on `node` gave these numbers.
    #[inline]
    pub(crate) fn buffer_confirms(
        &mut self,
        node: NodeId,
        numbers: Range<u64>,
        outcome: PublishOutcome,
    ) {
        let Some(session) = self.open.get_mut(&node) else {
            return;
        };
        let confirm = outcome.to_event(numbers.start, (numbers.end - numbers.start) as u32);
        if let Some(last) = session.unsent_confirms.last_mut()
            && try_merge_confirms(last, confirm)
        {
            return;
        }
        session.unsent_confirms.push(confirm);
    }

    /// Takes account of the queue's events for a proxy's client. If they are to be passed on now,
    /// this returns to whom, and the caller must do that.
    #[inline]
    pub(crate) fn account_for_events(
        &mut self,
        to: ClientAddress,
        events: EventGroup,
    ) -> Option<Recipient> {
        let channel = to.consumer.channel.opening;
        let mut open = self.open.iter_mut();
        let (&node, session) = open.find(|(_, session)| session.channel == channel)?;
        // A client that hears from the queue may look at its counts next.
        session.next_status_at = SteadyTime(0);
        match events {
            EventGroup::Single(event @ Event::Confirmed { .. }, _) => {
                session.unsent_confirms.push(event);
                None
            }
            // The proxy's node returns credit itself.
            EventGroup::Single(Event::Credit { .. }, _) => None,
            // A proxy tells its clients of a deletion itself, once its own catalog shows that.
            EventGroup::Single(Event::ConsumerCancelled, _) => None,
            _ => {
                for shared in events.iter().filter_map(|(_, payload)| payload.shared) {
                    session.in_transit.push_back(shared.transit_charge());
                }
                let number = session.number;
                Some(Recipient {
                    session: SessionId { node, number },
                    handle: to.consumer.serial,
                })
            }
        }
    }

    /// Sends events to a proxy on another node.
    #[inline]
    pub(crate) fn send_events(&self, to: Recipient, events: EventGroup, peers: &mut PeerOutbox) {
        let Recipient { session, handle } = to;
        let message = |response| PeerMessage::ProxyResponse(session.number, response);
        match events {
            EventGroup::Single(event, payload) => {
                let message = message(ProxyResponse::Event { handle, event });
                peers.send(session.node, self.queue.id, message, payload.bytes);
            }
            EventGroup::Deliveries(deliveries) => {
                let message = message(ProxyResponse::Deliveries { handle });
                peers.send_with(session.node, self.queue.id, message, |buffer| {
                    let sizes = deliveries.iter().map(|(_, payload)| payload.bytes.len());
                    wire::reserve(buffer, deliveries.iter().count() + 1, sizes.sum());
                    for (delivery, payload) in deliveries.iter() {
                        wire::put(buffer, &delivery, payload.bytes);
                    }
                });
            }
        }
    }

    /// Opens the sessions that are wanted, and sends the queue's counts and the confirms.
    pub(crate) fn flush(
        &mut self,
        metrics: &QueueMetrics,
        gate: ConfirmGate,
        now: SteadyTime,
        peers: &mut PeerOutbox,
    ) {
        self.open_requested(now, peers);
        let queue = self.queue.id;
        let status = QueueStatus::of(metrics);
        self.status_due = None;
        for (&node, session) in &mut self.open {
            // This node's own proxy shares the queue's metrics. The counts go ahead of the
            // confirms, so that a publisher who has its confirm finds its message counted.
            if node != peers.me() && session.last_status.as_ref() != Some(&status) {
                if session.is_status_due(now) {
                    let response = session.response(ProxyResponse::Status);
                    peers.send_with(node, queue, response, |bytes| wire::encode(bytes, &status));
                    session.last_status = Some(status.clone());
                    session.next_status_at = now + STATUS_INTERVAL;
                } else {
                    self.status_due = Some(session.next_status_at.or_sooner(self.status_due));
                }
            }
            if gate == ConfirmGate::Send {
                for &event in &session.unsent_confirms {
                    let handle = NO_CLIENT;
                    let response = session.response(ProxyResponse::Event { handle, event });
                    peers.send(node, queue, response, &[]);
                }
                session.unsent_confirms.clear();
            }
        }
    }

    pub(crate) fn has_unsent_confirms(&self) -> bool {
        self.open
            .values()
            .any(|session| !session.unsent_confirms.is_empty())
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.status_due
    }

    /// The session, if it is open.
    #[inline]
    fn session(&mut self, id: SessionId) -> Option<&mut Session> {
        let session = self.open.get_mut(&id.node)?;
        (session.number == id.number).then_some(session)
    }

    /// Notes that a proxy wants a session. Returns the channel of its previous one, which must now
    /// leave the queue.
    fn request_session(&mut self, id: SessionId) -> Option<ClientAddress> {
        // A proxy repeats its request until the answer arrives, so on a slow link a request can
        // outlive its session. Reopening it would accept later publishes after earlier ones were
        // dropped. Deduplication treats every lower number as applied, so the dropped ones would be
        // acked when resent.
        let is_over = self.closed.get(&id.node) == Some(&id.number);
        if is_over || self.session(id).is_some() {
            return None;
        }
        let previous_channel = self.end(id.node);
        self.requested.insert(id.node, id.number);
        previous_channel
    }

    fn open_requested(&mut self, now: SteadyTime, peers: &mut PeerOutbox) {
        while let Some((node, number)) = self.requested.pop_first() {
            // A request can arrive before the news that its link is up. The answer would then be
            // dropped, and the proxy's later requests taken for repeats. So let it ask again.
            if !peers.reaches(node) {
                continue;
            }
            self.last_channel = self.last_channel.wrapping_add(1);
            let session = Session {
                number,
                channel: self.last_channel,
                unsent_confirms: Vec::new(),
                in_transit: VecDeque::new(),
                last_status: None,
                next_status_at: now,
                eager_status_until: now,
            };
            let opened = session.response(ProxyResponse::Opened);
            peers.send(node, self.queue.id, opened, &[]);
            self.open.insert(node, session);
        }
    }
}

impl Session {
    #[inline]
    fn response(&self, response: ProxyResponse) -> PeerMessage {
        PeerMessage::ProxyResponse(self.number, response)
    }

    fn is_status_due(&self, now: SteadyTime) -> bool {
        self.next_status_at <= now
            || now < self.eager_status_until
            || !self.unsent_confirms.is_empty()
    }

    /// Who the proxy's client with this handle is to the queue.
    #[inline]
    fn client_address(&self, queue: QueueRef, handle: u32) -> ClientAddress {
        let channel = ChannelId {
            number: 0,
            opening: self.channel,
        };
        ClientAddress {
            owner: Address::ProxiedClient {
                log: queue.log,
                queue: queue.id,
            },
            consumer: ConsumerId {
                channel,
                serial: handle,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{LogId, QueueId};

    const PROXY_NODE: NodeId = NodeId(2);
    const QUEUE: QueueRef = QueueRef {
        log: LogId(0),
        id: QueueId(1),
    };

    fn session_id(number: u32) -> SessionId {
        SessionId {
            node: PROXY_NODE,
            number,
        }
    }

    fn request_and_flush(sessions: &mut ProxySessions, number: u32, peers: &mut PeerOutbox) {
        let now = SteadyTime(0);
        sessions.handle_request(session_id(number), ProxyRequest::Open, now);
        sessions.flush(&QueueMetrics::default(), ConfirmGate::Send, now, peers);
    }

    #[test]
    fn late_request_does_not_reopen_a_closed_session() {
        let mut peers = PeerOutbox::new(NodeId(1));
        peers.set_reachable(PROXY_NODE, true);
        let mut sessions = ProxySessions::new(QUEUE);
        request_and_flush(&mut sessions, 4, &mut peers);
        sessions.close_all(&mut peers);

        request_and_flush(&mut sessions, 4, &mut peers);
        assert!(sessions.session(session_id(4)).is_none());
        request_and_flush(&mut sessions, 5, &mut peers);
        assert!(sessions.session(session_id(5)).is_some());
    }

    #[test]
    fn proxy_that_asked_before_its_link_was_seen_is_answered_when_it_asks_again() {
        let mut peers = PeerOutbox::new(NodeId(1));
        let mut sessions = ProxySessions::new(QUEUE);
        request_and_flush(&mut sessions, 0, &mut peers);

        peers.set_reachable(PROXY_NODE, true);
        request_and_flush(&mut sessions, 0, &mut peers);
        let (_, batch) = peers.take_batches().next().unwrap();
        let (message, _) = wire::peer_messages(batch.bytes).next().unwrap();
        assert!(matches!(
            message,
            PeerMessage::ProxyResponse(0, ProxyResponse::Opened)
        ));
    }
}
