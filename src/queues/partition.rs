//! One log and the queues that belong to it. It joins each queue's index to the bodies in the store.

use std::collections::BTreeMap;
use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::classic::{EffectContext, LocalQueue};
use super::cluster_queues::ClusterQueues;
use super::dead_letter::{DeadLetterPublisher, Notice};
use super::engine::{Queue, Stored, WorkBudget};
use super::pending_confirms::{PendingConfirms, depth_bytes, is_held_back};
use super::proxy::PendingPublish;
use super::quorum::{ReplicaLimits, owner_of};
use crate::base::{
    Address, ConsumerAddress, Counter, Deadline, LastKeyMap, LogId, NodeId, Now, QueueId, Seq,
    Timers,
};
use crate::catalog::{Catalog, QueueDef, delay_of};
use crate::cluster::links::PeerBatch;
use crate::message::{
    Event, Message, Meta, Outbox, Publish, PublishPayload, QueueKind, Request, Requests,
};
use crate::queues::QueueContext;
use crate::runtime::disk::Disk;
use crate::storage::format::notes::Target;
use crate::storage::{self, Options, Recovered, Store};

/// How many queues' deadlines one turn attends to.
const TIMEOUTS_PER_TURN: usize = 64;

pub(crate) struct Partition<D: Disk> {
    store: Store<D>,
    /// `None` on a lone node.
    cluster_queues: Option<Box<ClusterQueues<D>>>,
    local_queues: QueueTable,
    confirms: PendingConfirms,
    timers: Timers<QueueId>,
    /// Where the sequence numbers of this boot start.
    first_seq: Seq,
    targets: Vec<Target>,
    /// What is left of this turn's work on queues.
    budget: WorkBudget,
    /// Confirms for the forwarder. They free its memory, so they wait while the disk is behind.
    letter_confirms: Vec<DeadLetterConfirm>,
    /// The queues whose deletion waits for a sync.
    sync_waiters: Vec<QueueId>,
}

/// What is needed to open one log.
pub(crate) struct PartitionSetup {
    pub(crate) log: LogId,
    pub(crate) store_options: Options,
    /// Where the sequence numbers of this boot start.
    pub(crate) first_seq: Seq,
    /// Messages below this were there during a crash, so they may have been delivered.
    pub(crate) maybe_delivered_below: Seq,
    /// `None` on a lone node.
    pub(crate) cluster: Option<ClusterSetup>,
}

pub(crate) struct ClusterSetup {
    pub(crate) me: NodeId,
    pub(crate) replica_limits: ReplicaLimits,
    /// Spreads the election timeouts.
    pub(crate) seed: u64,
}

struct DeadLetterConfirm {
    to: ConsumerAddress,
    publish_seq: u64,
    target: QueueId,
    enqueued: Enqueued,
}

#[derive(Clone, Copy)]
struct Enqueued {
    accepted: bool,
    /// A message that was not accepted is stored too, if it is to be dead-lettered.
    is_stored: bool,
    needs_sync: bool,
}

#[derive(Default)]
struct QueueTable {
    all: LastKeyMap<QueueId, Box<LocalQueue>>,
    /// Those that have been asked something since the last flush.
    dirty: Vec<QueueId>,
}

impl QueueTable {
    #[inline]
    fn mark_dirty(&mut self, id: QueueId) -> Option<&mut LocalQueue> {
        let local_queue = self.all.get_mut(&id)?;
        if !mem::replace(&mut local_queue.is_dirty, true) {
            self.dirty.push(id);
        }
        Some(local_queue)
    }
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
        let mut partition = Self::new(store.clone(), setup.first_seq);
        if let Some(cluster) = setup.cluster {
            let cluster_queues = ClusterQueues::new(
                cluster.me,
                setup.log,
                store,
                setup.first_seq,
                cluster.replica_limits,
                cluster.seed,
            );
            partition.cluster_queues = Some(cluster_queues.into());
        }
        for def in defs.into_values() {
            let found = |id| recovered.remove(&id).unwrap_or_default();
            partition.add_queue(
                def.clone(),
                found,
                setup.maybe_delivered_below,
                read_clock(),
            );
        }
        Ok(partition)
    }

    pub(crate) fn store(&self) -> &Store<D> {
        &self.store
    }

    pub(crate) fn create_queue(&mut self, def: Arc<QueueDef>, now: Now) {
        self.add_queue(def, |_| Recovered::default(), Seq(0), now);
    }

    pub(crate) fn handle_peer_batch(
        &mut self,
        from: NodeId,
        batch: PeerBatch,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.handle_batch(from, batch, now, outbox);
        }
    }

    pub(crate) fn handle_link_change(
        &mut self,
        node: NodeId,
        is_up: bool,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.handle_peer(node, is_up, now, outbox);
        }
    }

    pub(crate) fn transfer_leadership(&mut self, id: QueueId, to: Option<NodeId>, now: Now) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.transfer_leadership(id, to, now);
        }
    }

    pub(crate) fn transfer_all_leaderships(&mut self, now: Now) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.transfer_all_leaderships(now);
        }
    }

    pub(crate) fn send_peer_batches(&mut self, mut send: impl FnMut(NodeId, LogId, PeerBatch)) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            let log = cluster_queues.log();
            for (to, batch) in cluster_queues.take_batches() {
                send(to, log, batch);
            }
        }
    }

    fn new(store: Store<D>, first_seq: Seq) -> Self {
        let (local_queues, confirms, timers) = (
            QueueTable::default(),
            PendingConfirms::default(),
            Timers::default(),
        );
        Self {
            store,
            cluster_queues: None,
            local_queues,
            confirms,
            timers,
            first_seq,
            targets: Vec::new(),
            budget: WorkBudget::for_turn(),
            letter_confirms: Vec::new(),
            sync_waiters: Vec::new(),
        }
    }

    pub(crate) fn queue_count(&self) -> usize {
        self.local_queues.all.len()
    }

    pub(crate) fn check_invariants(&self) {
        for local_queue in self.local_queues.all.values() {
            local_queue.queue.check_invariants();
        }
        if let Some(cluster_queues) = &self.cluster_queues {
            cluster_queues.check_invariants();
        }
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        let of_cluster_queues = self
            .cluster_queues
            .as_ref()
            .map(|cluster_queues| cluster_queues.next_timeout());
        self.timers.next().or(of_cluster_queues.unwrap_or_default())
    }

    /// Takes on a queue. `found` gives what the store has under an id.
    fn add_queue(
        &mut self,
        def: Arc<QueueDef>,
        mut found: impl FnMut(QueueId) -> Recovered,
        maybe_delivered_below: Seq,
        now: Now,
    ) {
        if self
            .cluster_queues
            .as_mut()
            .is_some_and(|cluster_queues| !cluster_queues.add(def.clone(), &mut found, now))
        {
            return;
        }
        // What was stored is older than the lease that the node must get before it admits clients.
        def.metrics.next_seq_under_lease.set(self.first_seq.0);
        let Recovered { messages, returns } = found(def.queue.id);
        let stored = Stored {
            messages,
            returns,
            maybe_delivered_below,
        };
        let (id, queue) = (
            def.queue.id,
            Queue::new(def.settings.clone(), stored, self.first_seq, now),
        );
        self.local_queues
            .all
            .insert(id, LocalQueue::new(queue, def).into());
        self.local_queues.mark_dirty(id);
    }

    pub(crate) fn change_queue(&mut self, def: Arc<QueueDef>, now: Now) {
        self.cluster_queues
            .iter_mut()
            .for_each(|cluster_queues| cluster_queues.change(&def, now));
        if let Some(local_queue) = self.local_queues.mark_dirty(def.queue.id) {
            local_queue
                .queue
                .reconfigure(def.settings.clone(), &mut local_queue.effects);
            local_queue.def = def;
        }
    }

    /// Ends a deleted queue's service to clients. The catalog keeps it until its dead letters have left.
    pub(crate) fn close_queue(&mut self, def: Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.close(&def, now, outbox);
        }
        if let Some(local_queue) = self.local_queues.mark_dirty(def.queue.id) {
            local_queue
                .queue
                .reconfigure(def.settings.clone(), &mut local_queue.effects);
            local_queue.def = def;
            local_queue.close(now, outbox);
        }
    }

    /// Lets go of a queue that the catalog no longer has. Returns how many dead letters or delayed
    /// messages are dropped with it here.
    pub(crate) fn remove_queue(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) -> u64 {
        let mut dropped_count = 0;
        if let Some(cluster_queues) = &mut self.cluster_queues {
            if let Some(clustered_queue) = cluster_queues.mark_dirty(id)
                && clustered_queue.group.is_some()
                && clustered_queue.is_serving()
            {
                dropped_count = undelivered_count(&clustered_queue.def);
            }
            cluster_queues.remove(id, now, outbox);
        }
        if let Some(local_queue) = self.local_queues.mark_dirty(id) {
            local_queue.close(now, outbox);
            local_queue.is_removed = true;
            if local_queue.def.settings.kind == QueueKind::Delay {
                dropped_count = undelivered_count(&local_queue.def);
            } else if local_queue.is_finished() {
                dropped_count = local_queue.queue.dead_letter_count();
            }
        }
        dropped_count
    }

    pub(crate) fn handle_requests(&mut self, requests: &Requests, now: Now, outbox: &mut Outbox) {
        for (from, request, payload) in requests.iter() {
            match request {
                Request::Publish(publish) if matches!(from.owner, Address::DeadLetters(_)) => {
                    self.publish_dead_letter(from, publish, payload, now, outbox)
                }
                Request::Publish(publish) => self.publish(from, publish, payload, now, outbox),
                Request::Queue(id, op) => match self.local_queues.mark_dirty(id) {
                    Some(local_queue) => {
                        local_queue
                            .queue
                            .handle(from, op, now, &mut local_queue.effects)
                    }
                    None if self.cluster_queues.as_mut().is_some_and(|cluster_queues| {
                        cluster_queues.handle_request(from, id, op)
                    }) => {}
                    None => op
                        .reply_if_gone()
                        .into_iter()
                        .for_each(|answer| outbox.send_event(from, answer)),
                },
            }
        }
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(local_queue) = self.local_queues.mark_dirty(notice.source.id) {
            local_queue.handle_notice(notice, now);
        } else if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.handle_notice(notice, now);
        }
    }

    /// Begins a turn. Notes the queues whose deadlines have come, or whose bodies have been loaded, for the next flush.
    pub(crate) fn begin_turn(&mut self, now: Now) {
        self.budget = WorkBudget::for_turn();
        for id in self.sync_waiters.drain(..) {
            self.local_queues.mark_dirty(id);
        }
        for _ in 0..TIMEOUTS_PER_TURN {
            let Some(id) = self.timers.due(now) else {
                break;
            };
            let local_queue = self
                .local_queues
                .mark_dirty(id)
                .expect("a deleted queue has no deadline");
            self.timers.cancel(id, &mut local_queue.timer);
        }
        let mut loaded = Vec::new();
        self.store.take_loaded(&mut loaded);
        self.cluster_queues
            .iter_mut()
            .for_each(|cluster_queues| cluster_queues.wake(&loaded, now));
        loaded
            .into_iter()
            .for_each(|id| _ = self.local_queues.mark_dirty(id));
    }

    /// Has the next flush go on with a queue that waited for room in the delivery budget.
    pub(crate) fn resume_deliveries(&mut self, id: QueueId) {
        self.local_queues.mark_dirty(id);
        if let Some(cluster_queues) = &mut self.cluster_queues {
            cluster_queues.mark_dirty(id);
        }
    }

    /// Finishes a batch. Each queue's counts are current before anything that it says is sent.
    pub(crate) fn flush(
        &mut self,
        dead_letter_publisher: Option<&mut DeadLetterPublisher>,
        context: &mut QueueContext,
    ) {
        let now = context.now;
        let mut services = EffectContext {
            store: &self.store,
            confirms: &mut self.confirms,
            dead_letter_publisher,
            context: context.reborrow(),
            budget: &mut self.budget,
        };
        for id in self.local_queues.dirty.drain(..) {
            let Some(local_queue) = self.local_queues.all.get_mut(&id) else {
                continue;
            };
            local_queue.is_dirty = false;
            local_queue.advance(&mut services);
            if services.context.has_lease {
                let next_seq = local_queue.queue.next_seq();
                local_queue.def.metrics.next_seq_under_lease.set(next_seq.0);
            }
            if local_queue.awaits_sync() {
                self.sync_waiters.push(id);
            }
            local_queue
                .queue
                .report(&local_queue.def.metrics, services.context.counters);
            self.timers
                .schedule(id, &mut local_queue.timer, local_queue.queue.next_timeout());
            self.cluster_queues
                .iter_mut()
                .for_each(|cluster_queues| _ = cluster_queues.mark_dirty(id));
            if local_queue.is_finished() {
                self.timers.cancel(id, &mut local_queue.timer);
                self.local_queues.all.remove(&id);
                self.store.drop_queue(id);
            }
        }
        self.cluster_queues
            .iter_mut()
            .for_each(|cluster_queues| cluster_queues.advance(&mut services));
        self.confirm_dead_letters();
        self.confirms.send(&self.store, context.outbox);
        self.cluster_queues
            .iter_mut()
            .for_each(|cluster_queues| cluster_queues.flush(now, context.outbox));
    }

    /// Records all that has been settled, and has the store flush and end.
    pub(crate) fn close(&mut self, context: &mut QueueContext) {
        let mut services = EffectContext {
            store: &self.store,
            confirms: &mut self.confirms,
            dead_letter_publisher: None,
            context: context.reborrow(),
            budget: &mut self.budget,
        };
        self.local_queues
            .all
            .values_mut()
            .for_each(|local_queue| local_queue.prepare_to_stop(&mut services));
        self.store.close();
    }

    #[inline]
    fn publish(
        &mut self,
        from: ConsumerAddress,
        publish: Publish,
        payload: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let (mut accepted, mut needs_sync) = (true, false);
        let meta = publish.meta.with_enqueued_at(now.wall);
        outbox.begin_fan_out();
        for &id in payload.targets {
            if let Some(enqueued) = self.enqueue(id, payload.message, meta, now, outbox) {
                accepted &= enqueued.accepted;
                needs_sync |= enqueued.needs_sync;
            } else if let Some(cluster_queues) = &mut self.cluster_queues {
                cluster_queues.add_target(id);
            }
        }
        self.store_for_targets(payload.message, meta);
        if let Some(cluster_queues) = &mut self.cluster_queues {
            let (publish_seq, cost_bytes) = (publish.publish_seq, publish.cost_bytes());
            let pending = PendingPublish {
                from,
                publish_seq,
                cost_bytes,
                accepted,
                needs_sync,
                is_target_unreachable: false,
            };
            if let Some(advanced_bytes) =
                cluster_queues.publish(pending, meta, payload.message, now)
            {
                return self.return_credit(from, advanced_bytes, needs_sync, payload.targets);
            }
        }
        if let Some(publish_seq) = publish.publish_seq {
            self.confirms
                .confirm(from, publish_seq.get(), accepted, needs_sync);
        }
        self.return_credit(from, publish.cost_bytes(), needs_sync, payload.targets);
    }

    #[inline(always)]
    fn return_credit(
        &mut self,
        to: ConsumerAddress,
        bytes: u64,
        needs_sync: bool,
        targets: &[QueueId],
    ) {
        if needs_sync {
            return self.confirms.return_credit(to.owner, bytes);
        }
        self.confirms.return_transient_credit(to.owner, bytes, || {
            let local_queues = targets
                .iter()
                .filter_map(|id| self.local_queues.all.get(id));
            let defs = local_queues.map(|local_queue| &local_queue.def);
            defs.max_by_key(|def| depth_bytes(def)).cloned()
        });
    }

    /// Takes a dead letter or a released message from the forwarder. Each target answers under a
    /// receipt of its own, so that only those that could not take it are asked again.
    fn publish_dead_letter(
        &mut self,
        from: ConsumerAddress,
        publish: Publish,
        payload: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let meta = publish.meta.with_enqueued_at(now.wall);
        let first_publish_seq = publish
            .publish_seq
            .expect("the forwarder asks for confirms");
        outbox.begin_fan_out();
        for (publish_seq, &id) in (first_publish_seq.get()..).zip(payload.targets) {
            let is_open_here = self
                .local_queues
                .all
                .get(&id)
                .is_some_and(|it| !it.queue.is_ending());
            if is_open_here
                && let Some(enqueued) = self.enqueue(id, payload.message, meta, now, outbox)
            {
                self.letter_confirms.push(DeadLetterConfirm {
                    to: from,
                    publish_seq,
                    target: id,
                    enqueued,
                });
            } else if let Some(cluster_queues) = &mut self.cluster_queues
                && cluster_queues.can_proxy_now(id)
            {
                let pending = PendingPublish {
                    from,
                    publish_seq: NonZeroU64::new(publish_seq),
                    cost_bytes: 0,
                    accepted: true,
                    needs_sync: false,
                    is_target_unreachable: false,
                };
                cluster_queues.add_target(id);
                cluster_queues.publish(pending, meta, payload.message, now);
            } else {
                // The target is out of reach, or has been deleted since the letter was routed. The
                // letter waits in its own queue, where it takes no memory, and is routed again.
                outbox.send_event(from, Event::TargetUnreachable { publish_seq });
                self.confirms.confirm(from, publish_seq, false, false);
            }
        }
        self.store_for_targets(payload.message, meta);
    }

    fn confirm_dead_letters(&mut self) {
        if self.letter_confirms.is_empty() {
            return;
        }
        let (is_congested, room) = (self.store.is_congested(), self.store.transient_room());
        let is_due = |confirm: &mut DeadLetterConfirm| {
            if confirm.enqueued.needs_sync {
                return !is_congested;
            }
            let target = self.local_queues.all.get(&confirm.target);
            !is_held_back(target.map(|local_queue| &*local_queue.def), room)
        };
        for DeadLetterConfirm {
            to,
            publish_seq,
            enqueued,
            ..
        } in self.letter_confirms.extract_if(.., is_due)
        {
            // A full queue that dead-letters a letter has taken charge of it. Sending it again would only copy it.
            let is_taken = enqueued.accepted || enqueued.is_stored;
            self.confirms
                .confirm(to, publish_seq, is_taken, enqueued.needs_sync);
        }
    }

    /// Gives a message to one queue, if that lives here. Call `store_for_targets` after the last queue.
    #[inline(always)]
    fn enqueue(
        &mut self,
        id: QueueId,
        message: &[u8],
        meta: Meta,
        now: Now,
        outbox: &mut Outbox,
    ) -> Option<Enqueued> {
        let local_queue = self.local_queues.mark_dirty(id)?;
        // In a delayed exchange's queue the delay stands in for the TTL, so that copy has an entry of its own.
        let delayed = (local_queue.def.settings.kind == QueueKind::Delay)
            .then(|| meta.with_ttl(delay_of(&Message::read(message).decoded_properties())));
        let (accepted, target) = local_queue.enqueue(message, delayed.unwrap_or(meta), now, outbox);
        if accepted && Message::is_dead_letter(message) {
            let counters = &local_queue.def.metrics.counters;
            counters.add(Counter::DeadLettersReceived, 1);
        }
        match (target, delayed) {
            (Some(target), Some(delayed)) => self.store.append(message, delayed, &[target]),
            _ => self.targets.extend(target),
        }
        Some(Enqueued {
            accepted,
            is_stored: target.is_some(),
            needs_sync: target.is_some_and(|target| target.durable),
        })
    }

    #[inline(always)]
    fn store_for_targets(&mut self, message: &[u8], meta: Meta) {
        if !self.targets.is_empty() {
            self.store.append(message, meta, &self.targets);
            self.targets.clear();
        }
    }
}

/// The dead letters of a queue, or the messages in a delayed exchange, as of the last flush.
fn undelivered_count(def: &QueueDef) -> u64 {
    if def.settings.kind == QueueKind::Delay {
        def.metrics.delayed.get()
    } else {
        def.metrics.pending_dead_letters.get()
    }
}
