//! How a partition follows the catalog: it adds, changes, closes and removes queues, and never
//! decides any of that itself.

use std::sync::Arc;

use super::Partition;
use super::conversion::remove_former_replica;
use crate::base::{Now, QueueId, Seq};
use crate::catalog::{Placement, PolicyChange, QueueDef};
use crate::message::{Outbox, QueueKind};
use crate::queues::classic::ClassicQueue;
use crate::queues::engine::Stored;
use crate::queues::proxy::{ProxySessions, ProxyTarget, QueueProxy};
use crate::queues::quorum::{QuorumQueue, raft_log_queue_id};
use crate::queues::slot::{QueueSlot, expect_cluster};
use crate::runtime::disk::Disk;
use crate::storage::Recovered;

impl<D: Disk> Partition<D> {
    pub(crate) fn create_queue(&mut self, def: Arc<QueueDef>, now: Now) {
        self.add_queue(def, |_| Recovered::default(), Seq(0), now);
    }

    /// `take_recovered` gives what the store has under an id.
    pub(super) fn add_queue(
        &mut self,
        def: Arc<QueueDef>,
        mut take_recovered: impl FnMut(QueueId) -> Recovered,
        maybe_delivered_below: Seq,
        now: Now,
    ) {
        let id = def.queue.id;
        let first_seq = self.first_seq;
        let me = self.cluster.as_ref().map(|cluster| cluster.peers.me());
        let is_deleted = def.settings.deleted_at.is_some();
        if let Placement::Home(home) = def.placement
            && def.conversions.has_any
        {
            remove_former_replica(id, Some(home) == me, &self.store);
        }
        let slot = match (&def.placement, me) {
            (Placement::Replicas { .. }, Some(_)) => {
                let messages = take_recovered(id);
                let quorum = QuorumQueue::new(&def, messages, first_seq, now, &self.store);
                QueueSlot::Quorum(Box::new(quorum))
            }
            (&Placement::Home(home), Some(me)) if home != me => {
                // A deleted classic queue drains at its home, and serves no other node.
                if is_deleted {
                    return;
                }
                let proxy = QueueProxy::new(id, ProxyTarget::Home(home), first_seq.0, now.steady);
                QueueSlot::RemoteClassic(Box::new(proxy))
            }
            (placement, _) => {
                let Recovered {
                    messages,
                    delivery_states: returns,
                } = take_recovered(id);
                let mut stored = Stored {
                    messages,
                    delivery_states: returns,
                    maybe_delivered_below,
                };
                let first_seq = stored.first_free_seq(first_seq);
                let mut classic = ClassicQueue::new(&def, stored, first_seq, now);
                let is_in_cluster = me.is_some() && *placement != Placement::Local;
                if is_in_cluster && !is_deleted {
                    classic.serve_proxies(ProxySessions::new(def.queue));
                }
                QueueSlot::Classic(Box::new(classic))
            }
        };
        self.queues.insert(def, slot);
    }

    pub(crate) fn change_queue(&mut self, def: Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        let id = def.queue.id;
        self.do_parts_for(id, now, outbox);
        if let Some(entry) = self.queues.mark_dirty(id) {
            entry
                .slot
                .reconfigure(&entry.def, &def, &mut self.cluster, now);
            entry.def = def;
        }
        self.fit_slot_to_placement(id, now, outbox);
    }

    /// From now on each queue gets these policies before its next input. The caller must also
    /// [apply](Self::apply_policies) them to every queue that they may affect, and then
    /// [complete](Self::complete_policy_change) the change.
    pub(crate) fn add_policy_change(&mut self, change: Arc<PolicyChange>) {
        self.queues.add_policy_change(change);
    }

    pub(crate) fn apply_policies(&mut self, id: QueueId) {
        self.queues.apply_policies(id);
    }

    pub(crate) fn complete_policy_change(&mut self, change: &Arc<PolicyChange>) {
        self.queues.complete_policy_change(change);
    }

    /// Ends a deleted queue's service to clients. The catalog keeps the queue, hidden, until its
    /// dead letters have left.
    pub(crate) fn close_queue(&mut self, def: Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        let id = def.queue.id;
        self.change_queue(def, now, outbox);
        self.close_proxy(id, now, outbox);
        let Some(entry) = self.queues.mark_dirty(id) else {
            return;
        };
        match &mut entry.slot {
            QueueSlot::Classic(classic) => classic.close(now, outbox),
            // The group lives on to send the dead letters. Its proxy keeps its session, by which
            // this node knows the group's leader and voters.
            QueueSlot::Quorum(_) => {}
            QueueSlot::RemoteClassic(_) => self.remove_remote_queue(id),
            QueueSlot::ProxiedClassic(_) => unreachable!("its proxy has been dropped"),
        }
    }

    /// Lets go of a queue that the catalog no longer has. Returns how many dead letters or delayed
    /// messages are dropped with it. Only the node that serves the queue counts them.
    pub(crate) fn remove_queue(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) -> u64 {
        self.do_parts_for(id, now, outbox);
        self.close_proxy(id, now, outbox);
        let Some(entry) = self.queues.mark_dirty(id) else {
            return 0;
        };
        let def = &entry.def;
        match &mut entry.slot {
            // It leaves the table in the flush that finds it finished.
            QueueSlot::Classic(classic) => {
                classic.remove(now, outbox);
                if def.settings.kind == QueueKind::Holding {
                    unsent_count(def)
                } else if classic.is_finished(def) {
                    classic.queue().dead_letter_count()
                } else {
                    0
                }
            }
            QueueSlot::Quorum(quorum) => {
                let dropped_count = if quorum.is_serving() {
                    unsent_count(def)
                } else {
                    0
                };
                quorum.discard(def, expect_cluster(&mut self.cluster));
                self.queues.remove(id);
                dropped_count
            }
            QueueSlot::RemoteClassic(_) => {
                self.remove_remote_queue(id);
                0
            }
            QueueSlot::ProxiedClassic(_) => unreachable!("its proxy has been dropped"),
        }
    }

    /// Answers the clients of a deleted queue's proxy, if it has one.
    fn close_proxy(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        if let Some(entry) = self.queues.mark_dirty(id)
            && let Some(proxy) = entry.slot.proxy()
        {
            let context = &mut expect_cluster(&mut self.cluster).proxy_context(now, outbox);
            proxy.close(&entry.def.metrics, context);
            self.drop_proxy_of_classic(id);
        }
    }

    fn remove_remote_queue(&mut self, id: QueueId) {
        // A conversion may have left the Raft log of a former replica.
        self.store.drop_queue(raft_log_queue_id(id));
        self.queues.remove(id);
    }
}

/// The dead letters of a queue, or the messages in a delayed exchange, as of the last flush.
fn unsent_count(def: &QueueDef) -> u64 {
    if def.settings.kind == QueueKind::Holding {
        def.metrics.delayed.get()
    } else {
        def.metrics.pending_dead_letters.get()
    }
}
