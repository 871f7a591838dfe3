//! Gives a queue another kind of slot when a conversion has changed its placement. Its proxy, and
//! at the serving node its sessions and its messages, pass from the old slot to the new.

use super::Partition;
use crate::base::{Now, QueueId, Seq};
use crate::catalog::{Placement, QueueDef};
use crate::message::{Event, Outbox};
use crate::queues::classic::ClassicQueue;
use crate::queues::cluster_resources::ClusterResources;
use crate::queues::conversion::{ProxiedClassic, is_proxied_client};
use crate::queues::proxy::{ProxySessions, ProxyTarget, QueueProxy};
use crate::queues::quorum::{QuorumQueue, raft_log_queue_id};
use crate::queues::slot::{QueueSlot, expect_cluster};
use crate::runtime::disk::Disk;
use crate::storage::{Recovered, Store};

const ALL_SEQS: std::ops::Range<Seq> = Seq(0)..Seq(u64::MAX);

/// What the change of one slot works with.
struct SlotChange<'a, D: Disk> {
    def: &'a QueueDef,
    cluster: &'a mut ClusterResources<D>,
    first_seq: Seq,
    now: Now,
    outbox: &'a mut Outbox,
}

impl<D: Disk> Partition<D> {
    /// Call it after a queue's definition has changed, and when its handover is done.
    pub(super) fn fit_slot_to_placement(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        if self.cluster.is_none() {
            return;
        }
        self.queues.replace_slot(id, |def, slot| {
            let mut change = SlotChange {
                def,
                cluster: expect_cluster(&mut self.cluster),
                first_seq: self.first_seq,
                now,
                outbox,
            };
            change.fit(slot)
        });
    }

    /// For a queue that is being deleted, and whose proxy has been closed.
    pub(super) fn drop_proxy_of_classic(&mut self, id: QueueId) {
        self.queues.replace_slot(id, |_, slot| match slot {
            QueueSlot::ProxiedClassic(proxied) => QueueSlot::Classic(Box::new(proxied.classic)),
            other => other,
        });
    }
}

impl<D: Disk> SlotChange<'_, D> {
    fn fit(&mut self, slot: QueueSlot) -> QueueSlot {
        let is_replicated = matches!(self.def.placement, Placement::Replicas { .. });
        let is_deleted = self.def.is_draining();
        match slot {
            QueueSlot::Quorum(quorum) if !is_replicated => self.make_classic(*quorum),
            QueueSlot::RemoteClassic(proxy) if is_replicated => {
                let sessions = ProxySessions::new(self.def.queue);
                self.make_quorum(*proxy, sessions, Recovered::default(), self.first_seq)
            }
            QueueSlot::Classic(classic) if is_replicated && !is_deleted => {
                let proxied = self.put_behind_proxy(*classic);
                self.fit(QueueSlot::ProxiedClassic(Box::new(proxied)))
            }
            QueueSlot::ProxiedClassic(mut proxied) if is_replicated && !is_deleted => {
                proxied.begin_handover(self.now.steady);
                if proxied.is_handed_over() {
                    self.take_over_from(*proxied)
                } else {
                    QueueSlot::ProxiedClassic(proxied)
                }
            }
            fitting => fitting,
        }
    }

    /// The proxy will subscribe this node's consumers to the next server.
    fn put_behind_proxy(&mut self, classic: ClassicQueue) -> ProxiedClassic {
        let id = self.def.queue.id;
        let mut proxy = QueueProxy::new(id, ProxyTarget::Leader, self.first_seq.0, self.now.steady);
        for (client, options) in classic.queue().consumers() {
            if !is_proxied_client(client) {
                proxy.adopt_consumer(client, options, self.outbox);
            }
        }
        ProxiedClassic::new(proxy, classic)
    }

    fn take_over_from(&mut self, proxied: ProxiedClassic) -> QueueSlot {
        let ProxiedClassic { proxy, classic, .. } = proxied;
        for client in classic.queue().clients_with_unacked() {
            if !is_proxied_client(client) {
                self.outbox.send_event(client, Event::DeliveriesRequeued);
            }
        }
        let next_seq = classic.queue().next_seq();
        let (messages, mut sessions) = classic.into_parts();
        sessions.hand_over(&self.def.metrics, self.now.steady, &mut self.cluster.peers);
        self.def.metrics.next_seq_under_lease.set(0);
        self.make_quorum(proxy, sessions, messages, next_seq)
    }

    fn make_quorum(
        &mut self,
        mut proxy: QueueProxy,
        sessions: ProxySessions,
        messages: Recovered,
        next_seq: Seq,
    ) -> QueueSlot {
        proxy.set_target(ProxyTarget::Leader, self.now.steady);
        let store = &self.cluster.store;
        let quorum = QuorumQueue::from_parts(
            self.def,
            proxy,
            sessions,
            messages,
            self.first_seq,
            next_seq,
            store,
        );
        QueueSlot::Quorum(Box::new(quorum))
    }

    fn make_classic(&mut self, quorum: QuorumQueue) -> QueueSlot {
        let def = self.def;
        let Placement::Home(home) = def.placement else {
            unreachable!("a queue of a cluster has a home or replicas");
        };
        let (mut proxy, mut sessions, stored) = quorum.into_parts(def, self.cluster);
        proxy.set_target(ProxyTarget::Home(home), self.now.steady);
        sessions.hand_over(&def.metrics, self.now.steady, &mut self.cluster.peers);
        let is_home = home == self.cluster.peers.me();
        remove_former_replica(def.queue.id, is_home, &self.cluster.store);
        if !is_home {
            return QueueSlot::RemoteClassic(Box::new(proxy));
        }
        let first_seq = self.first_seq.max(stored.maybe_delivered_below);
        let mut classic = ClassicQueue::new(def, stored, first_seq, self.now);
        classic.serve_proxies(sessions);
        QueueSlot::ProxiedClassic(Box::new(ProxiedClassic::new(proxy, classic)))
    }
}

/// Removes what a classic queue does not need of the replica that this node had. The home keeps
/// the messages. Any other node keeps the Raft log, which must never be found with gaps if the
/// queue gets replicas again: it is then erased as one of an earlier generation.
pub(super) fn remove_former_replica<D: Disk>(id: QueueId, is_home: bool, store: &Store<D>) {
    let unneeded = if is_home { raft_log_queue_id(id) } else { id };
    store.remove_range(unneeded, ALL_SEQS);
}
