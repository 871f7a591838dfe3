//! What one node has of one queue, and the dispatch of each call to the queue's type.
//!
//! A new type of queue is a new variant of [`QueueSlot`]. Besides the methods here, the partition
//! looks at the variant to create, publish to and remove a queue.

use std::sync::Arc;

use super::classic::ClassicQueue;
use super::cluster_resources::ClusterResources;
use super::confirms::ConfirmsAndCredit;
use super::conversion::ProxiedClassic;
use super::dead_letter::Notice;
use super::driver::EffectContext;
use super::proxy::ProxyTarget;
use super::proxy::{CatalogAction, QueueProxy, SessionId};
use super::quorum::QuorumQueue;
use super::wire::{self, PeerMessage};
use crate::base::{ClientAddress, Deadline, NodeId, Now};
use crate::catalog::{Placement, QueueDef};
use crate::cluster::links::PeerBatch;
use crate::message::{EventGroup, Outbox, QueueRequest};
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// Every node has a slot for every queue, so a connection never needs to know where a queue runs.
/// Only a conversion changes the variant. A lone node has only `Classic` ones.
pub(crate) enum QueueSlot {
    /// The queue runs here, without replication.
    Classic(Box<ClassicQueue>),
    /// A replicated queue, whether or not this node has a replica of it.
    Quorum(Box<QuorumQueue>),
    /// A classic queue whose home is another node.
    RemoteClassic(Box<QueueProxy>),
    /// A classic queue at its home, before or after a conversion.
    ProxiedClassic(Box<ProxiedClassic>),
}

/// When a queue must next be advanced, if no input comes first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wakeup {
    pub(super) deadline: Deadline,
    /// Whether also when the store has synced more, or its congestion has begun or ended.
    pub(super) awaits_disk: bool,
}

impl Wakeup {
    pub(super) fn add_deadline(&mut self, deadline: Deadline) {
        self.deadline = self.deadline.or(deadline);
    }
}

/// The resources for a slot that exists only in a cluster.
#[inline]
pub(super) fn expect_cluster<D: Disk>(
    cluster: &mut Option<ClusterResources<D>>,
) -> &mut ClusterResources<D> {
    cluster
        .as_mut()
        .expect("only a node of a cluster has proxies and replicas")
}

impl QueueSlot {
    /// The proxy that this node's clients go through, unless they reach the queue directly.
    #[inline]
    pub(super) fn proxy(&mut self) -> Option<&mut QueueProxy> {
        match self {
            Self::Classic(_) => None,
            Self::Quorum(quorum) => Some(quorum.proxy_mut()),
            Self::RemoteClassic(proxy) => Some(proxy),
            Self::ProxiedClassic(proxied) => Some(&mut proxied.proxy),
        }
    }

    /// The queue itself, if it runs here without replication.
    pub(super) fn classic(&mut self) -> Option<&mut ClassicQueue> {
        match self {
            Self::Classic(classic) => Some(classic),
            Self::ProxiedClassic(proxied) => Some(&mut proxied.classic),
            Self::Quorum(_) | Self::RemoteClassic(_) => None,
        }
    }

    /// Passes on the queue's events for a client that reaches it through a proxy.
    #[inline]
    pub(super) fn send_to_proxy<D: Disk>(
        &mut self,
        def: &QueueDef,
        to: ClientAddress,
        events: EventGroup,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        match self {
            Self::Classic(classic) => classic.send_to_proxy(to, events, &mut cluster.peers),
            Self::Quorum(quorum) => {
                quorum.send_to_proxy(to, events, &mut cluster.proxy_context(now, outbox));
            }
            Self::RemoteClassic(_) => {}
            Self::ProxiedClassic(proxied) => {
                let is_own = matches!(
                    events,
                    EventGroup::Single(event, _) if proxied.take_own_reply(def.queue, to, event)
                );
                if !is_own {
                    proxied
                        .classic
                        .send_to_proxy(to, events, &mut cluster.peers);
                }
            }
        }
    }

    /// Whether a dead letter would reach the queue without waiting in this node's memory. If not,
    /// it had better wait in the queue that it comes from, and be routed again.
    pub(super) fn can_take_dead_letter(&self) -> bool {
        match self {
            Self::Classic(classic) => !classic.queue().is_ending(),
            Self::Quorum(quorum) => quorum.proxy().serving_node().is_some(),
            Self::RemoteClassic(proxy) => proxy.serving_node().is_some(),
            Self::ProxiedClassic(proxied) => proxied.proxy.serving_node().is_some(),
        }
    }

    /// Takes a request from a client on this node.
    #[inline]
    pub(super) fn handle_request<D: Disk>(
        &mut self,
        def: &QueueDef,
        from: ClientAddress,
        request: QueueRequest,
        cluster: &mut Option<ClusterResources<D>>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let proxy = match self {
            Self::Classic(classic) => return classic.handle_request(from, request, now),
            Self::Quorum(quorum) => quorum.proxy_mut(),
            Self::RemoteClassic(proxy) => &mut **proxy,
            Self::ProxiedClassic(proxied) => {
                return proxied.handle_request(from, request, expect_cluster(cluster), now);
            }
        };
        if def.settings.deleted_at.is_some() {
            reply_that_queue_is_gone(from, request, outbox);
        } else {
            proxy.handle_request(from, request, &mut expect_cluster(cluster).peers);
        }
    }

    pub(super) fn handle_notice(&mut self, notice: Notice, now: Now) {
        match self {
            Self::Classic(classic) => classic.handle_notice(notice, now),
            Self::Quorum(quorum) => quorum.handle_notice(notice, now),
            Self::ProxiedClassic(proxied) => proxied.classic.handle_notice(notice, now),
            Self::RemoteClassic(_) => {}
        }
    }

    /// Takes what the queue's slot on `node` has sent.
    pub(super) fn handle_peer_batch<D: Disk>(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        batch: PeerBatch,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        match self {
            Self::Classic(classic) => {
                classic.handle_peer_batch(def, node, batch.bytes, now.steady, outbox);
            }
            Self::Quorum(quorum) => {
                quorum.handle_peer_batch(def, node, batch.bytes, cluster, now, outbox);
            }
            Self::ProxiedClassic(proxied) => {
                proxied.handle_peer_batch(def, node, batch.bytes, cluster, now, outbox);
            }
            Self::RemoteClassic(proxy) => {
                let context = &mut cluster.proxy_context(now, outbox);
                for (message, payload) in wire::peer_messages(batch.bytes) {
                    if let PeerMessage::ProxyResponse(number, response) = message {
                        let session = SessionId { node, number };
                        proxy.handle_response(session, response, &payload, &def.metrics, context);
                    }
                }
            }
        }
    }

    pub(super) fn handle_link_change<D: Disk>(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        is_up: bool,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        match self {
            Self::Classic(_) | Self::ProxiedClassic(_) if is_up => {}
            Self::Classic(classic) => classic.handle_link_down(def, node, outbox),
            Self::ProxiedClassic(proxied) => proxied.classic.handle_link_down(def, node, outbox),
            Self::Quorum(quorum) => {
                quorum.handle_link_change(def, node, is_up, cluster, now, outbox);
            }
            Self::RemoteClassic(proxy) => {
                proxy.handle_link_change(node, is_up, &mut cluster.proxy_context(now, outbox));
            }
        }
    }

    /// Follows a change of the queue's definition from `old` to `new`.
    pub(super) fn reconfigure<D: Disk>(
        &mut self,
        old: &QueueDef,
        new: &QueueDef,
        cluster: &mut Option<ClusterResources<D>>,
        now: Now,
    ) {
        match self {
            Self::Classic(classic) => classic.reconfigure(new),
            Self::ProxiedClassic(proxied) => proxied.classic.reconfigure(new),
            Self::Quorum(quorum) => quorum.reconfigure(old, new, expect_cluster(cluster), now),
            Self::RemoteClassic(proxy) => {
                if let Placement::Home(home) = new.placement {
                    proxy.set_target(ProxyTarget::Home(home), now.steady);
                }
            }
        }
    }

    /// Follows a change of policy, which changes nothing in a definition but its settings.
    pub(super) fn change_settings(&mut self, def: &QueueDef) {
        match self {
            Self::Classic(classic) => classic.reconfigure(def),
            Self::ProxiedClassic(proxied) => proxied.classic.reconfigure(def),
            Self::Quorum(quorum) => quorum.change_settings(def),
            Self::RemoteClassic(_) => {}
        }
    }

    /// The first half of a flush: does all that is due, and updates the queue's metrics.
    pub(super) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        store: &Store<D>,
        confirms: &mut ConfirmsAndCredit,
        cluster: &mut Option<ClusterResources<D>>,
        context: &mut EffectContext,
    ) {
        match self {
            Self::Classic(classic) => {
                classic.advance(def, store, confirms, context);
                if classic.serves_proxies() {
                    let cluster = expect_cluster(cluster);
                    cluster.report_availability(def, Some(cluster.peers.me()));
                }
            }
            Self::Quorum(quorum) => {
                let cluster = expect_cluster(cluster);
                advance_proxy(quorum.proxy_mut(), def, cluster, context);
                quorum.advance(def, cluster, context);
            }
            Self::RemoteClassic(proxy) => {
                let cluster = expect_cluster(cluster);
                advance_proxy(proxy, def, cluster, context);
                cluster.report_availability(def, proxy.serving_node());
            }
            Self::ProxiedClassic(proxied) => {
                let cluster = expect_cluster(cluster);
                advance_proxy(&mut proxied.proxy, def, cluster, context);
                proxied.classic.advance(def, store, confirms, context);
                let shard = &mut context.shard;
                proxied.advance_handover(def.queue, shard.now.steady, shard.outbox);
                cluster.report_availability(def, Some(cluster.peers.me()));
            }
        }
    }

    /// The second half, in a cluster: opens the sessions that proxies have asked for, and sends the
    /// proxies their confirms and the queue's counts.
    pub(super) fn flush_sessions<D: Disk>(
        &mut self,
        def: &QueueDef,
        is_congested: bool,
        cluster: &mut ClusterResources<D>,
        now: Now,
    ) -> Wakeup {
        match self {
            Self::Classic(classic) => {
                classic.flush_sessions(def, is_congested, cluster, now.steady);
                classic.wakeup()
            }
            Self::Quorum(quorum) => {
                quorum.flush_sessions(def, is_congested, cluster, now.steady);
                quorum.wakeup(&cluster.peers, now.steady)
            }
            Self::RemoteClassic(proxy) => Wakeup {
                deadline: Deadline::steady(proxy.next_timeout(&cluster.peers)),
                awaits_disk: false,
            },
            Self::ProxiedClassic(proxied) => {
                proxied
                    .classic
                    .flush_sessions(def, is_congested, cluster, now.steady);
                let mut wakeup = proxied.classic.wakeup();
                wakeup.add_deadline(Deadline::steady(proxied.proxy.next_timeout(&cluster.peers)));
                wakeup.add_deadline(proxied.handover_deadline());
                wakeup
            }
        }
    }

    pub(super) fn check_invariants(&self) {
        match self {
            Self::Classic(classic) => classic.queue().check_invariants(),
            Self::Quorum(quorum) => quorum.check_invariants(),
            Self::RemoteClassic(proxy) => proxy.check_invariants(),
            Self::ProxiedClassic(proxied) => {
                proxied.proxy.check_invariants();
                proxied.classic.queue().check_invariants();
            }
        }
    }
}

pub(super) fn reply_that_queue_is_gone(
    to: ClientAddress,
    request: QueueRequest,
    outbox: &mut Outbox,
) {
    if let Some(reply) = request.reply_if_gone() {
        outbox.send_event(to, reply);
    }
}

fn advance_proxy<D: Disk>(
    proxy: &mut QueueProxy,
    def: &QueueDef,
    cluster: &mut ClusterResources<D>,
    context: &mut EffectContext,
) {
    let shard = &mut context.shard;
    match proxy.advance(&mut cluster.proxy_context(shard.now, shard.outbox)) {
        CatalogAction::None => {}
        CatalogAction::DeleteQueue => shard.submit(def.delete_command()),
    }
}
