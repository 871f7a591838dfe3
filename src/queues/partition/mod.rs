//! One log and the queues that belong to it.
//!
//! Input only changes state and marks queues as dirty. The work that follows from it is done once
//! for a whole batch, by the flush, so a busy queue pays for it once for many messages.

mod conversion;
mod deferred_publishes;
mod lifecycle;
mod publish;
mod table;
mod timers;
mod wide_publish;
mod wide_work;

use std::collections::BTreeMap;
use std::mem;

use self::publish::{DeadLetterConfirm, RunAdmission};
use self::table::{AfterVisit, DiskState, QueueTable};
use self::wide_work::{ListedRequest, WideWork};
use super::QueueContext;
use super::cluster_resources::{ClusterResources, ClusterSetup};
use super::confirms::ConfirmsAndCredit;
use super::dead_letter::{DeadLetterPublisher, Notice};
use super::driver::EffectContext;
use super::engine::WorkBudget;
use super::proxy::PublishesAwaitingProxies;
use super::quorum::owner_of;
use super::slot::{QueueSlot, reply_that_queue_is_gone};
use crate::base::{Address, Deadline, LogId, NodeId, Now, QueueId, Seq};
use crate::catalog::Catalog;
use crate::cluster::links::PeerBatch;
use crate::message::{EventRun, Outbox, Request, Requests};
use crate::runtime::disk::Disk;
use crate::storage::{self, Options, Store};

/// The shard [opens](Self::open) it, and gives it to `ShardQueues`, whose calling contract holds
/// for each partition too.
pub(crate) struct Partition<D: Disk> {
    log: LogId,
    store: Store<D>,
    queues: QueueTable,
    /// `None` on a lone node.
    cluster: Option<ClusterResources<D>>,
    confirms: ConfirmsAndCredit,
    dead_letter_confirms: Vec<DeadLetterConfirm>,
    /// Where this boot starts to number classic queues' messages, proxies' publishes and Raft log
    /// records.
    first_seq: Seq,
    /// What is left of this turn's work on queues.
    budget: WorkBudget,
    admission: RunAdmission,
    wide_work: WideWork,
    /// The classic queues that the last flush found ready to become replicas.
    handed_over: Vec<QueueId>,
    /// The classic queues that the last flush found ready for the input that they have deferred.
    with_due_input: Vec<QueueId>,
    /// On a lone node, the runs that classic queues have deferred. In a cluster they are among those that wait
    /// for proxies.
    deferred_runs: PublishesAwaitingProxies,
}

/// What is needed to open one log.
pub(crate) struct PartitionSetup {
    pub(crate) log: LogId,
    pub(crate) store_options: Options,
    /// Where this boot starts to number classic queues' messages, proxies' publishes and Raft log
    /// records.
    pub(crate) first_seq: Seq,
    /// Messages below this were there during a crash, so they may have been delivered.
    pub(crate) maybe_delivered_below: Seq,
    /// `None` on a lone node.
    pub(crate) cluster: Option<ClusterSetup>,
}

impl<D: Disk> Partition<D> {
    /// Reads the log, and gives each of its queues in `catalog` the stored messages. The caller
    /// must then run the task of the [`store`](Self::store).
    pub(crate) async fn open(
        disk: D,
        setup: PartitionSetup,
        catalog: &Catalog,
        read_clock: impl Fn() -> Now,
    ) -> Result<Self, storage::Error> {
        let defs: BTreeMap<_, _> = catalog
            .all_queues()
            .filter(|def| def.queue.log == setup.log)
            .map(|def| (def.queue.id, def))
            .collect();
        let is_live = |id| defs.contains_key(&owner_of(id));
        let (store, mut recovered) = Store::open(disk, setup.store_options, is_live).await?;
        let cluster = setup
            .cluster
            .map(|cluster| ClusterResources::new(cluster, store.clone()));
        let mut partition = Self {
            log: setup.log,
            store,
            queues: QueueTable::default(),
            cluster,
            confirms: ConfirmsAndCredit::default(),
            dead_letter_confirms: Vec::new(),
            first_seq: setup.first_seq,
            budget: WorkBudget::for_turn(),
            admission: RunAdmission::default(),
            wide_work: WideWork::default(),
            handed_over: Vec::new(),
            with_due_input: Vec::new(),
            deferred_runs: PublishesAwaitingProxies::default(),
        };
        for def in defs.into_values() {
            let take_recovered = |id| recovered.remove(&id).unwrap_or_default();
            // Indexing a deep queue takes long, and must not count as the next one's idle time.
            let now = read_clock();
            partition.add_queue(
                catalog.def_in_effect(def),
                take_recovered,
                setup.maybe_delivered_below,
                now,
            );
        }
        Ok(partition)
    }

    pub(crate) fn store(&self) -> &Store<D> {
        &self.store
    }

    /// How many queues run here without replication.
    pub(super) fn classic_queue_count(&self) -> usize {
        self.queues.classic_count()
    }

    /// Whether work for many queues waits for further turns.
    pub(super) fn has_wide_work(&self) -> bool {
        !self.wide_work.is_empty()
    }

    pub(super) fn next_timeout(&self) -> Deadline {
        self.queues.next_timeout()
    }

    /// Renews the work budget, and marks as dirty the queues whose deadlines have come or whose
    /// bodies have been loaded.
    pub(super) fn begin_turn(&mut self, now: Now) {
        self.budget = WorkBudget::for_turn();
        self.wide_work.begin_turn();
        self.queues.wake_due(now);
        let mut loaded = Vec::new();
        self.store.take_loaded(&mut loaded);
        for id in loaded {
            // A replica keeps its Raft log in the store under an id of its own.
            self.queues.mark_dirty(owner_of(id));
        }
    }

    /// Has the next flush go on with a queue that waited for room in the delivery budget.
    pub(super) fn resume_deliveries(&mut self, id: QueueId) {
        self.queues.mark_dirty(id);
    }

    pub(super) fn wake_all(&mut self) {
        _ = self.queues.mark_all_dirty();
    }

    pub(super) fn handle_requests(&mut self, requests: &Requests, now: Now, outbox: &mut Outbox) {
        // Consecutive requests of one client that came after the batch had reached many queues.
        let mut late_requests: Vec<ListedRequest> = Vec::new();
        for (from, request) in requests.iter() {
            if let Some(last) = late_requests.last()
                && (last.from.owner != from.owner || matches!(request, Request::Publish(_)))
            {
                self.handle_or_put_off_requests(mem::take(&mut late_requests), now, outbox);
            }
            match request {
                Request::Publish(run) => self.handle_run(from, run, now, outbox),
                Request::Queue(queue, request) => {
                    let listed = ListedRequest {
                        from,
                        queue,
                        request,
                    };
                    if self.is_batch_full() {
                        late_requests.push(listed);
                    } else {
                        self.do_parts_for(queue, now, outbox);
                        self.handle_request(listed, now, outbox);
                    }
                }
            }
        }
        if !late_requests.is_empty() {
            self.handle_or_put_off_requests(late_requests, now, outbox);
        }
    }

    #[inline]
    fn handle_request(&mut self, listed: ListedRequest, now: Now, outbox: &mut Outbox) {
        let ListedRequest {
            from,
            queue,
            request,
        } = listed;
        let Some(entry) = self.queues.mark_dirty(queue) else {
            return reply_that_queue_is_gone(from, request, outbox);
        };
        let slot = &mut entry.slot;
        slot.handle_request(&entry.def, from, request, &mut self.cluster, now, outbox);
    }

    pub(super) fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(entry) = self.queues.mark_dirty(notice.source.id) {
            entry.slot.handle_notice(notice, now);
        }
    }

    pub(super) fn handle_peer_batch(
        &mut self,
        from: NodeId,
        batch: PeerBatch,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if let Some(cluster) = &mut self.cluster
            && let Some(entry) = self.queues.mark_dirty(batch.queue)
        {
            let slot = &mut entry.slot;
            slot.handle_peer_batch(&entry.def, from, batch, cluster, now, outbox);
        }
    }

    pub(super) fn handle_link_change(
        &mut self,
        node: NodeId,
        is_up: bool,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let Some(cluster) = &mut self.cluster else {
            return;
        };
        cluster.peers.set_reachable(node, is_up);
        for entry in self.queues.mark_all_dirty() {
            let slot = &mut entry.slot;
            slot.handle_link_change(&entry.def, node, is_up, cluster, now, outbox);
        }
    }

    /// Passes the lead of a quorum queue to `to`, or with `None`, away from this node.
    pub(super) fn transfer_leadership(&mut self, id: QueueId, to: Option<NodeId>, now: Now) {
        if let Some(cluster) = &mut self.cluster
            && let Some(entry) = self.queues.mark_dirty(id)
            && let QueueSlot::Quorum(quorum) = &mut entry.slot
        {
            quorum.transfer_leadership(to, &mut cluster.replica_context(&entry.def, now));
        }
    }

    pub(super) fn transfer_all_leaderships(&mut self, now: Now) {
        let mut served_here = Vec::new();
        for entry in self.queues.entries() {
            if let QueueSlot::Quorum(quorum) = &entry.slot
                && quorum.is_serving()
            {
                served_here.push(entry.def.queue.id);
            }
        }
        for id in served_here {
            self.transfer_leadership(id, None, now);
        }
    }

    /// Finishes a batch. Each queue's counts are current before the shard sends any of its events.
    pub(super) fn flush(
        &mut self,
        dead_letter_publisher: Option<&mut DeadLetterPublisher>,
        context: &mut QueueContext,
    ) {
        self.advance_wide_work(context.now, context.outbox);
        while let Some(id) = self.handed_over.pop() {
            self.fit_slot_to_placement(id, context.now, context.outbox);
        }
        while let Some(id) = self.with_due_input.pop() {
            self.release_deferred_input(id, context.now, context.outbox);
        }
        let disk_state = DiskState {
            synced: self.store.synced(),
            is_congested: self.store.is_congested(),
            is_full: self.store.is_full(),
        };
        self.queues.wake_disk_waiters(disk_state);
        if let Some(cluster) = &mut self.cluster {
            cluster.begin_flush(context);
        }
        self.advance_dirty_queues(dead_letter_publisher, context);

        self.confirm_proxied_publishes(context.outbox);
        self.confirm_dead_letters();
        self.confirms.send(&self.store, context.outbox);

        // This comes last, because `confirms.send` may have put a classic queue's confirms for
        // other nodes' proxies in the outbox.
        self.flush_to_proxies(disk_state, context);
    }

    /// Gives `send` each batch that waits for a node.
    pub(super) fn send_peer_batches(&mut self, mut send: impl FnMut(NodeId, LogId, PeerBatch)) {
        if let Some(cluster) = &mut self.cluster {
            for (to, batch) in cluster.peers.take_batches() {
                send(to, self.log, batch);
            }
        }
    }

    /// Records all that has been settled, and tells the store to flush and end its task.
    pub(super) fn close(&mut self, context: &mut QueueContext) {
        self.finish_wide_work(context.now, context.outbox);
        self.keep_deferred_publishes(context.now, context.outbox);
        // A quorum queue needs nothing: its next leader takes every message as maybe delivered.
        for entry in self.queues.mark_all_dirty() {
            if let Some(classic) = entry.slot.classic() {
                classic.prepare_to_stop(&entry.def, &self.store, &mut self.confirms, context);
            }
        }
        self.store.close();
    }

    pub(super) fn check_invariants(&self) {
        self.queues.check_invariants();
        let Some(cluster) = &self.cluster else {
            return;
        };
        let mut raft_log_memory_bytes = 0;
        for entry in self.queues.entries() {
            if let QueueSlot::Quorum(quorum) = &entry.slot {
                raft_log_memory_bytes += quorum.raft_log_memory_bytes();
            }
        }
        assert_eq!(
            cluster.raft_log_memory_bytes, raft_log_memory_bytes,
            "the replicas' memory is miscounted"
        );
    }

    /// Runs Raft and carries out effects. It leaves dirty only the queues that `flush_to_proxies`
    /// must see, which on a lone node is none.
    fn advance_dirty_queues(
        &mut self,
        dead_letter_publisher: Option<&mut DeadLetterPublisher>,
        context: &mut QueueContext,
    ) {
        let mut context = EffectContext {
            shard: context.reborrow(),
            dead_letter_publisher,
            budget: &mut self.budget,
        };
        self.queues.visit_dirty(|entry| {
            entry.slot.advance(
                &entry.def,
                &self.store,
                &mut self.confirms,
                &mut self.cluster,
                &mut context,
            );
            if entry.slot.classic().is_some_and(|it| it.has_due_input()) {
                self.with_due_input.push(entry.def.queue.id);
            }
            match &entry.slot {
                QueueSlot::Classic(classic) if classic.is_finished(&entry.def) => {
                    self.store.drop_queue(entry.def.queue.id);
                    AfterVisit::Remove
                }
                QueueSlot::Classic(classic) if !classic.serves_proxies() => {
                    AfterVisit::Sleep(classic.wakeup())
                }
                _ => AfterVisit::StayDirty,
            }
        });
    }

    /// Passes the events for proxies' clients from the outbox on to their proxies, and adds each
    /// session's confirms and its queue's counts.
    fn flush_to_proxies(&mut self, disk_state: DiskState, context: &mut QueueContext) {
        let Some(cluster) = &mut self.cluster else {
            return;
        };
        if let Some(events) = context.outbox.take_proxy_events(self.log) {
            for (to, group) in events.runs().flat_map(EventRun::groups) {
                if let Address::ProxiedClient { queue, .. } = to.owner
                    && let Some(entry) = self.queues.mark_dirty(queue)
                {
                    let slot = &mut entry.slot;
                    slot.send_to_proxy(&entry.def, to, group, cluster, context.now, context.outbox);
                }
            }
            context.outbox.recycle_proxy_events(events);
        }
        self.queues.visit_dirty(|entry| {
            let slot = &mut entry.slot;
            let wakeup =
                slot.flush_sessions(&entry.def, disk_state.is_congested, cluster, context.now);
            if matches!(slot, QueueSlot::ProxiedClassic(it) if it.is_handed_over()) {
                self.handed_over.push(entry.def.queue.id);
            }
            AfterVisit::Sleep(wakeup)
        });
    }
}
