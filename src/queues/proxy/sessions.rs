//! The serving end of a queue's proxies. To the queue, all the clients of one session are consumers
//! on one channel of [`Address::Proxy`].

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::base::{
    Address, ChannelId, ConsumerAddress, ConsumerId, LogId, NodeId, QueueId, QueueRef, SteadyTime,
};
use crate::message::{Event, Payload, QueueMetrics, TransitCharge};
use crate::queues::peer_outbox::PeerOutbox;
use crate::queues::wire::{self, PeerMessage, ProxyResponse, QueueStatus};

/// A relay that is told nothing else is told the counts at most this often.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);
/// How long after asking for a deletion a relay is told each change at once. It answers with the last counts it had.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct ProxySessions {
    queue: QueueId,
    log: LogId,
    open: BTreeMap<NodeId, Session>,
    /// The relays that have asked for a session, with its number.
    knocks: BTreeMap<NodeId, u32>,
    /// For each node, the number of the last session that was closed from this end.
    closed: BTreeMap<NodeId, u32>,
    last_opening: u32,
    status_due: Option<SteadyTime>,
}

struct Session {
    number: u32,
    opening: u32,
    /// They stand for credit too, so they wait while the disk is behind.
    verdicts: Vec<Event>,
    /// One for each large message that the relay has yet to take. They count against the shard's
    /// delivery budget, which so bounds what waits in the link and on the relay's node.
    in_transit: VecDeque<Option<Arc<TransitCharge>>>,
    told: Option<QueueStatus>,
    quiet_until: SteadyTime,
    eager_until: SteadyTime,
}

impl ProxySessions {
    pub(crate) fn new(queue: QueueRef) -> Self {
        Self {
            queue: queue.id,
            log: queue.log,
            open: BTreeMap::new(),
            knocks: BTreeMap::new(),
            closed: BTreeMap::new(),
            last_opening: 0,
            status_due: None,
        }
    }

    /// Notes that a relay wants a session. Returns a guest of its previous one, which must now leave.
    pub(crate) fn request_session(&mut self, from: NodeId, number: u32) -> Option<ConsumerAddress> {
        // A relay repeats its request until the answer arrives, so on a slow link one can outlive its session. To open
        // that again would take in publishes whose predecessors were dropped, and those would then pass for stored.
        let is_over = self.closed.get(&from) == Some(&number);
        if is_over || self.local_address(from, number, 0).is_some() {
            return None;
        }
        let previous = self.end(from);
        self.knocks.insert(from, number);
        previous
    }

    /// Returns a guest of the node's session, which must now leave.
    pub(crate) fn end(&mut self, node: NodeId) -> Option<ConsumerAddress> {
        self.knocks.remove(&node);
        self.closed.remove(&node);
        self.open
            .remove(&node)
            .map(|session| self.client(&session, 0))
    }

    /// Sends every relay to look for the queue elsewhere.
    pub(crate) fn close_all(&mut self, peers: &mut PeerOutbox) {
        for (node, session) in std::mem::take(&mut self.open) {
            self.closed.insert(node, session.number);
            peers.send(
                node,
                self.queue,
                PeerMessage::ProxyResponse(session.number, ProxyResponse::Closed),
                &[],
            );
        }
        self.status_due = None;
    }

    /// Who a relay's client is to the queue, if the session is open.
    #[inline]
    pub(crate) fn local_address(
        &self,
        from: NodeId,
        number: u32,
        handle: u32,
    ) -> Option<ConsumerAddress> {
        self.open
            .get(&from)
            .filter(|session| session.number == number)
            .map(|session| self.client(session, handle))
    }

    pub(crate) fn handle_received(&mut self, from: NodeId, number: u32, count: u32) {
        if let Some(session) = self.open.get_mut(&from)
            && session.number == number
        {
            let count = session.in_transit.len().min(count as usize);
            session.in_transit.drain(..count);
        }
    }

    pub(crate) fn expect_deletion(&mut self, node: NodeId, now: SteadyTime) {
        self.open
            .entry(node)
            .and_modify(|session| session.eager_until = now + FAREWELL);
    }

    #[inline]
    pub(crate) fn confirm(&mut self, node: NodeId, number: u64, is_accepted: bool) {
        let Some(Session { verdicts, .. }) = self.open.get_mut(&node) else {
            return;
        };
        match verdicts.last_mut() {
            Some(Event::Confirmed {
                first,
                count,
                accepted,
            }) if (*first + u64::from(*count), *accepted) == (number, is_accepted) => {
                *count += 1;
            }
            _ => verdicts.push(Event::Confirmed {
                first: number,
                count: 1,
                accepted: is_accepted,
            }),
        }
    }

    /// Passes on what the queue tells a guest.
    #[inline]
    pub(crate) fn send_event(
        &mut self,
        to: ConsumerAddress,
        event: Event,
        payload: Payload,
        peers: &mut PeerOutbox,
    ) {
        let is_addressee =
            |(_, session): &(_, &mut Session)| session.opening == to.consumer.channel.opening;
        let Some((&node, session)) = self.open.iter_mut().find(is_addressee) else {
            return;
        };
        session.quiet_until = SteadyTime(0);
        match event {
            Event::Confirmed { .. } => session.verdicts.push(event),
            // A relay tells its clients of a deletion itself, once its own catalog shows that.
            Event::Credit { .. } | Event::ConsumerCancelled => {}
            _ => {
                if let Some(shared) = payload.shared {
                    session.in_transit.push_back(shared.transit_charge());
                }
                let answer = ProxyResponse::Event {
                    handle: to.consumer.serial,
                    event,
                };
                peers.send(
                    node,
                    self.queue,
                    PeerMessage::ProxyResponse(session.number, answer),
                    payload.bytes,
                );
            }
        }
    }

    /// Opens the sessions that are wanted, and sends verdicts and counts. Call it only while the queue is served here.
    pub(crate) fn flush(
        &mut self,
        metrics: &QueueMetrics,
        is_congested: bool,
        now: SteadyTime,
        peers: &mut PeerOutbox,
    ) {
        while let Some((node, number)) = self.knocks.pop_first() {
            // The answer would be dropped, and the relay's later requests taken for repeats. It asks again.
            if !peers.reaches(node) {
                continue;
            }
            self.last_opening = self.last_opening.wrapping_add(1);
            let (opening, verdicts) = (self.last_opening, Vec::new());
            self.open.insert(
                node,
                Session {
                    number,
                    opening,
                    verdicts,
                    in_transit: VecDeque::new(),
                    told: None,
                    quiet_until: now,
                    eager_until: now,
                },
            );
            peers.send(
                node,
                self.queue,
                PeerMessage::ProxyResponse(number, ProxyResponse::Opened),
                &[],
            );
        }
        let status = QueueStatus::of(metrics);
        self.status_due = None;
        for (&node, session) in &mut self.open {
            let note = |answer| PeerMessage::ProxyResponse(session.number, answer);
            if node != peers.me() && session.told.as_ref() != Some(&status) {
                if session.quiet_until <= now
                    || now < session.eager_until
                    || !session.verdicts.is_empty()
                {
                    peers.send_with(node, self.queue, note(ProxyResponse::Status), |out| {
                        wire::encode(out, &status)
                    });
                    (session.told, session.quiet_until) =
                        (Some(status.clone()), now + STATUS_INTERVAL);
                } else {
                    self.status_due = Some(session.quiet_until.or_sooner(self.status_due));
                }
            }
            if !is_congested {
                for event in session.verdicts.drain(..) {
                    peers.send(
                        node,
                        self.queue,
                        note(ProxyResponse::Event { handle: 0, event }),
                        &[],
                    );
                }
            }
        }
    }

    pub(crate) fn withholds_confirms(&self) -> bool {
        self.open
            .values()
            .any(|session| !session.verdicts.is_empty())
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.status_due
    }

    fn client(&self, session: &Session, handle: u32) -> ConsumerAddress {
        let channel = ChannelId {
            number: 0,
            opening: session.opening,
        };
        ConsumerAddress {
            owner: Address::Proxy {
                log: self.log,
                queue: self.queue,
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

    const RELAY: NodeId = NodeId(2);
    const QUEUE: QueueRef = QueueRef {
        log: LogId(0),
        id: QueueId(1),
    };

    fn flush(sessions: &mut ProxySessions, peers: &mut PeerOutbox) {
        sessions.flush(&QueueMetrics::default(), false, SteadyTime(0), peers);
    }

    #[test]
    fn late_request_does_not_reopen_a_closed_session() {
        let mut peers = PeerOutbox::new(NodeId(1));
        peers.set_reachable(RELAY, true);
        let mut sessions = ProxySessions::new(QUEUE);
        sessions.request_session(RELAY, 4);
        flush(&mut sessions, &mut peers);
        sessions.close_all(&mut peers);

        sessions.request_session(RELAY, 4);
        flush(&mut sessions, &mut peers);
        assert!(sessions.local_address(RELAY, 4, 0).is_none());
        sessions.request_session(RELAY, 5);
        flush(&mut sessions, &mut peers);
        assert!(sessions.local_address(RELAY, 5, 0).is_some());
    }

    #[test]
    fn proxy_that_asked_before_its_link_was_seen_is_answered_when_it_asks_again() {
        let mut peers = PeerOutbox::new(NodeId(1));
        let mut sessions = ProxySessions::new(QUEUE);
        sessions.request_session(RELAY, 0);
        flush(&mut sessions, &mut peers);

        peers.set_reachable(RELAY, true);
        sessions.request_session(RELAY, 0);
        flush(&mut sessions, &mut peers);
        let (_, batch) = peers.take_batches().next().unwrap();
        let (note, _) = wire::frames(&batch.bytes).next().unwrap();
        assert!(matches!(
            note,
            PeerMessage::ProxyResponse(0, ProxyResponse::Opened)
        ));
    }
}
