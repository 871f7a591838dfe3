//! One queue of a cluster, as one node has it: a relay to wherever it is served, and the relays' sessions if that is here.

use std::sync::Arc;

use bytes::Bytes;

use super::classic::EffectContext;
use super::peer_outbox::PeerOutbox;
use super::proxy::{PendingPublishes, ProxyContext, ProxySessions, QueueProxy};
use super::quorum::{QuorumQueue, RelayedPublish, ReplicaContext};
use super::wire::{self, PeerMessage, ProxyRequest};
use crate::base::{ConsumerAddress, Deadline, NodeId, Now, TimerHandle};
use crate::catalog::{Placement, QueueDef};
use crate::message::{Message, Outbox, QueueRequest};
use crate::runtime::disk::Disk;

pub struct ClusteredQueue {
    pub def: Arc<QueueDef>,
    /// `None` at a classic queue's home, where clients reach the queue as on a lone node.
    pub relay: Option<QueueProxy>,
    pub sessions: ProxySessions,
    /// `None` for a classic queue.
    pub group: Option<QuorumQueue>,
    pub is_touched: bool,
    pub timer: TimerHandle,
    /// What its replica held in memory at the last flush.
    pub held_bytes: usize,
}

impl ClusteredQueue {
    pub fn handle_peer_batch<D: Disk>(
        &mut self,
        from: NodeId,
        parcel: &Bytes,
        around: &mut ReplicaContext<D>,
        (outbox, joins): (&mut Outbox, &mut PendingPublishes),
    ) {
        self.group
            .iter_mut()
            .for_each(|group| group.open(&self.def, around));
        for (note, payload) in wire::frames(parcel) {
            match (note, &mut self.relay, &mut self.group) {
                (PeerMessage::ProxyRequest(session, ask), ..) => {
                    self.handle_ask((from, session), ask, payload, around.now, outbox)
                }
                (PeerMessage::ProxyResponse(session, answer), Some(relay), _) => {
                    let mut out = ProxyContext {
                        peers: around.peers,
                        outbox,
                        pending_publishes: joins,
                        now: around.now.steady,
                    };
                    relay.handle_response(
                        (from, session),
                        answer,
                        payload,
                        &self.def.meters,
                        &mut out,
                    );
                }
                (PeerMessage::Replica(generation, note), _, Some(group))
                    if generation == around.generation.number =>
                {
                    group.handle_replica_message(from, note, parcel.slice_ref(payload), around);
                }
                _ => {}
            }
        }
    }

    pub fn handle_peer<D: Disk>(
        &mut self,
        (node, is_up): (NodeId, bool),
        around: &mut ReplicaContext<D>,
        (outbox, joins): (&mut Outbox, &mut PendingPublishes),
    ) {
        if !is_up && let Some(guest) = self.sessions.end(node) {
            self.serve(guest, QueueRequest::Leave, around.now, outbox);
        }
        if let Some(relay) = &mut self.relay {
            relay.handle_peer(
                node,
                is_up,
                &mut ProxyContext {
                    peers: around.peers,
                    outbox,
                    pending_publishes: joins,
                    now: around.now.steady,
                },
            );
        }
        if let Some(replica) = self.group.as_mut().and_then(|group| group.replica.as_mut()) {
            replica.handle_peer(node, is_up, around);
        }
    }

    pub fn advance<D: Disk>(
        &mut self,
        around: &mut ReplicaContext<D>,
        joins: &mut PendingPublishes,
        services: &mut EffectContext<D>,
    ) {
        let meters = &self.def.meters;
        let (outbox, now) = (&mut services.context.outbox, around.now.steady);
        if let (Placement::Home(home), Some(relay)) = (&self.def.placement, &mut self.relay) {
            relay.set_home(*home, now);
        }
        if let Some(relay) = &mut self.relay
            && relay.advance(&mut ProxyContext {
                peers: around.peers,
                outbox,
                pending_publishes: joins,
                now,
            })
        {
            services.context.commands.push((None, self.def.deletion()));
        }
        if let Some(group) = &mut self.group {
            group.advance(&self.def, &mut self.sessions, around, services);
            meters.in_sync.set(
                group
                    .replica
                    .as_ref()
                    .map_or(0, |replica| replica.in_sync_count(around)) as u64,
            );
        }
        let server = if self.is_serving() {
            Some(around.peers.me())
        } else {
            self.relay.as_ref().and_then(QueueProxy::server)
        };
        // While a leader is in touch, its word counts. This node's own replica may be behind.
        if let Some(replica) = self.group.as_ref().and_then(|group| group.replica.as_ref())
            && server.is_none_or(|node| node == around.peers.me())
            && !replica.members().voters.is_empty()
            && meters.members.load().as_deref() != Some(replica.members())
        {
            meters
                .members
                .store(Some(Arc::new(replica.members().clone())));
        }
        if let Some(group) = &mut self.group
            && let Some(command) = group.survey.advance(
                &self.def,
                server.is_some(),
                group.replica.as_deref(),
                around,
            )
        {
            services.context.commands.push((None, command));
        }
        meters.leader.set(server.map_or(0, |node| node.0));
        meters.online.set(
            around
                .wanted
                .iter()
                .filter(|&&node| around.peers.reaches(node))
                .count() as u64,
        );
    }

    pub fn is_serving(&self) -> bool {
        match &self.group {
            Some(group) => group
                .leader
                .as_ref()
                .is_some_and(|leader| leader.is_ready()),
            None => self.relay.is_none(),
        }
    }

    pub fn next_timeout(&self, network: &PeerOutbox) -> Deadline {
        let of_relay = self
            .relay
            .as_ref()
            .and_then(|relay| relay.next_timeout(network));
        let of_group = self.group.as_ref().map(QuorumQueue::next_timeout);
        Deadline::steady(of_relay)
            .or(Deadline::steady(self.sessions.next_timeout()))
            .or(of_group.unwrap_or_default())
    }

    #[inline]
    fn handle_ask(
        &mut self,
        (node, session): (NodeId, u32),
        ask: ProxyRequest,
        message: &[u8],
        now: Now,
        outbox: &mut Outbox,
    ) {
        match ask {
            ProxyRequest::Open => {
                if let Some(guest) = self.sessions.request_session(node, session) {
                    self.serve(guest, QueueRequest::Leave, now, outbox);
                }
            }
            ProxyRequest::Received { count } => self.sessions.handle_received(node, session, count),
            ProxyRequest::Request { handle, op } => {
                let Some(guest) = self.sessions.local_address(node, session, handle) else {
                    return;
                };
                if matches!(op, QueueRequest::Delete { .. }) {
                    self.sessions.expect_deletion(node, now.steady);
                }
                self.serve(guest, op, now, outbox);
            }
            ProxyRequest::Publish {
                number,
                open_count,
                meta,
            } => {
                let Some(guest) = self.sessions.local_address(node, session, 0) else {
                    return;
                };
                match &mut self.group {
                    Some(QuorumQueue {
                        replica: Some(replica),
                        leader: Some(leader),
                        ..
                    }) => match replica.state().verdict(node, number) {
                        Some(accepted) => self.sessions.confirm(node, number, accepted),
                        None => leader.publish(
                            RelayedPublish {
                                node,
                                number,
                                open_count,
                                meta,
                                message,
                            },
                            &self.def,
                            now,
                        ),
                    },
                    Some(_) => {}
                    None => {
                        _ = outbox.publish(
                            guest,
                            &Message::read(message),
                            meta,
                            &[self.def.queue],
                            number,
                        )
                    }
                }
            }
        }
    }

    #[inline]
    fn serve(&mut self, guest: ConsumerAddress, op: QueueRequest, now: Now, outbox: &mut Outbox) {
        match &mut self.group {
            Some(group) => group
                .leader
                .iter_mut()
                .for_each(|leader| leader.handle_request(guest, op, now)),
            None => outbox.send_request(guest, self.def.queue, op),
        }
    }
}
