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

pub(crate) struct ClusteredQueue {
    pub(crate) def: Arc<QueueDef>,
    /// `None` at a classic queue's home, where clients reach the queue as on a lone node.
    pub(crate) proxy: Option<QueueProxy>,
    pub(crate) sessions: ProxySessions,
    /// `None` for a classic queue.
    pub(crate) group: Option<QuorumQueue>,
    pub(crate) is_dirty: bool,
    pub(crate) timer: TimerHandle,
    /// What its replica held in memory at the last flush.
    pub(crate) held_bytes: usize,
}

impl ClusteredQueue {
    pub(crate) fn handle_peer_batch<D: Disk>(
        &mut self,
        from: NodeId,
        batch: &Bytes,
        cx: &mut ReplicaContext<D>,
        (outbox, pending_publishes): (&mut Outbox, &mut PendingPublishes),
    ) {
        self.group
            .iter_mut()
            .for_each(|group| group.open(&self.def, cx));
        for (note, payload) in wire::frames(batch) {
            match (note, &mut self.proxy, &mut self.group) {
                (PeerMessage::ProxyRequest(session, ask), ..) => {
                    self.handle_ask((from, session), ask, payload, cx.now, outbox)
                }
                (PeerMessage::ProxyResponse(session, answer), Some(proxy), _) => {
                    let mut out = ProxyContext {
                        peers: cx.peers,
                        outbox,
                        pending_publishes,
                        now: cx.now.steady,
                    };
                    proxy.handle_response(
                        (from, session),
                        answer,
                        payload,
                        &self.def.metrics,
                        &mut out,
                    );
                }
                (PeerMessage::Replica(generation, note), _, Some(group))
                    if generation == cx.generation.number =>
                {
                    group.handle_replica_message(from, note, batch.slice_ref(payload), cx);
                }
                _ => {}
            }
        }
    }

    pub(crate) fn handle_peer<D: Disk>(
        &mut self,
        (node, is_up): (NodeId, bool),
        cx: &mut ReplicaContext<D>,
        (outbox, pending_publishes): (&mut Outbox, &mut PendingPublishes),
    ) {
        if !is_up && let Some(guest) = self.sessions.end(node) {
            self.serve(guest, QueueRequest::Leave, cx.now, outbox);
        }
        if let Some(proxy) = &mut self.proxy {
            proxy.handle_peer(
                node,
                is_up,
                &mut ProxyContext {
                    peers: cx.peers,
                    outbox,
                    pending_publishes,
                    now: cx.now.steady,
                },
            );
        }
        if let Some(replica) = self.group.as_mut().and_then(|group| group.replica.as_mut()) {
            replica.handle_peer(node, is_up, cx);
        }
    }

    pub(crate) fn advance<D: Disk>(
        &mut self,
        cx: &mut ReplicaContext<D>,
        pending_publishes: &mut PendingPublishes,
        services: &mut EffectContext<D>,
    ) {
        let metrics = &self.def.metrics;
        let (outbox, now) = (&mut *services.context.outbox, cx.now.steady);
        if let (Placement::Home(home), Some(proxy)) = (&self.def.placement, &mut self.proxy) {
            proxy.set_home(*home, now);
        }
        if let Some(proxy) = &mut self.proxy
            && proxy.advance(&mut ProxyContext {
                peers: cx.peers,
                outbox,
                pending_publishes,
                now,
            })
        {
            services.context.submit(self.def.deletion());
        }
        if let Some(group) = &mut self.group {
            group.advance(&self.def, &mut self.sessions, cx, services);
            metrics.in_sync.set(
                group
                    .replica
                    .as_ref()
                    .map_or(0, |replica| replica.in_sync_count(cx)) as u64,
            );
        }
        let server = if self.is_serving() {
            Some(cx.peers.me())
        } else {
            self.proxy.as_ref().and_then(QueueProxy::server)
        };
        // While a leader is in touch, its word counts. This node's own replica may be behind.
        if let Some(replica) = self.group.as_ref().and_then(|group| group.replica.as_ref())
            && server.is_none_or(|node| node == cx.peers.me())
            && !replica.members().voters.is_empty()
            && metrics.members.load().as_deref() != Some(replica.members())
        {
            metrics
                .members
                .store(Some(Arc::new(replica.members().clone())));
        }
        if let Some(group) = &mut self.group
            && let Some(command) =
                group
                    .survey
                    .advance(&self.def, server.is_some(), group.replica.as_deref(), cx)
        {
            services.context.submit(command);
        }
        metrics.leader.set(server.map_or(0, |node| node.0));
        metrics.online.set(
            cx.wanted
                .iter()
                .filter(|&&node| cx.peers.reaches(node))
                .count() as u64,
        );
    }

    pub(crate) fn is_serving(&self) -> bool {
        match &self.group {
            Some(group) => group
                .leader
                .as_ref()
                .is_some_and(|leader| leader.is_ready()),
            None => self.proxy.is_none(),
        }
    }

    pub(crate) fn next_timeout(&self, peers: &PeerOutbox) -> Deadline {
        let of_proxy = self
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.next_timeout(peers));
        let of_group = self.group.as_ref().map(QuorumQueue::next_timeout);
        Deadline::steady(of_proxy)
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
