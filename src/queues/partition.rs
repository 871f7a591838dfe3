//! One log and the queues that belong to it. It joins each queue's index to the bodies in the store.

use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::classic::{EffectContext, LocalQueue};
use super::cluster_queues::ClusterQueues;
use super::dead_letter::{DeadLetterPublisher, Notice};
use super::engine::{Queue, Stored, WorkBudget};
use super::pending_confirms::{PendingConfirms, depth_bytes, is_held_back};
use super::proxy::PendingPublish;
use crate::base::{ConsumerAddress, Counter, Deadline, LastKeyMap, Now, QueueId, Seq, Timers};
use crate::catalog::{QueueDef, delay_of};
use crate::client::ShardContext;
use crate::message::{
    Event, Message, Meta, Outbox, Publish, PublishPayload, QueueKind, Request, Requests,
};
use crate::runtime::disk::Disk;
use crate::storage::format::notes::Target;
use crate::storage::{Recovered, Store};

/// How many queues' deadlines one turn attends to.
const TIMEOUTS_PER_TURN: usize = 64;

pub struct Partition<D: Disk> {
    pub store: Store<D>,
    /// `None` on a lone node.
    pub sites: Option<Box<ClusterQueues<D>>>,
    residents: QueueTable,
    answers: PendingConfirms,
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

struct DeadLetterConfirm {
    to: ConsumerAddress,
    receipt: u64,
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
    touched: Vec<QueueId>,
}

impl QueueTable {
    #[inline]
    fn mark_dirty(&mut self, id: QueueId) -> Option<&mut LocalQueue> {
        let resident = self.all.get_mut(&id)?;
        if !mem::replace(&mut resident.is_touched, true) {
            self.touched.push(id);
        }
        Some(resident)
    }
}

impl<D: Disk> Partition<D> {
    pub fn new(store: Store<D>, first_seq: Seq) -> Self {
        let (residents, answers, timers) = (
            QueueTable::default(),
            PendingConfirms::default(),
            Timers::default(),
        );
        Self {
            store,
            sites: None,
            residents,
            answers,
            timers,
            first_seq,
            targets: Vec::new(),
            budget: WorkBudget::for_turn(),
            letter_confirms: Vec::new(),
            sync_waiters: Vec::new(),
        }
    }

    pub fn queue_count(&self) -> usize {
        self.residents.all.len()
    }

    pub fn check_invariants(&self) {
        for resident in self.residents.all.values() {
            resident.queue.check_invariants();
        }
        if let Some(sites) = &self.sites {
            sites.check_invariants();
        }
    }

    pub fn next_timeout(&self) -> Deadline {
        let of_sites = self.sites.as_ref().map(|sites| sites.next_timeout());
        self.timers.next().or(of_sites.unwrap_or_default())
    }

    /// Takes on a queue. `found` gives what the store has under an id.
    pub fn add_queue(
        &mut self,
        def: Arc<QueueDef>,
        mut found: impl FnMut(QueueId) -> Recovered,
        maybe_delivered_below: Seq,
        now: Now,
    ) {
        if self
            .sites
            .as_mut()
            .is_some_and(|sites| !sites.add(def.clone(), &mut found, now))
        {
            return;
        }
        // What was stored is older than the lease that the node must get before it admits clients.
        def.meters.next_seq_under_lease.set(self.first_seq.0);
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
        self.residents
            .all
            .insert(id, LocalQueue::new(queue, def).into());
        self.residents.mark_dirty(id);
    }

    pub fn change_queue(&mut self, def: Arc<QueueDef>, now: Now) {
        self.sites
            .iter_mut()
            .for_each(|sites| sites.change(&def, now));
        if let Some(resident) = self.residents.mark_dirty(def.queue.id) {
            resident
                .queue
                .reconfigure(def.settings.clone(), &mut resident.effects);
            resident.def = def;
        }
    }

    /// Ends a deleted queue's service to clients. The catalog keeps it until its dead letters have left.
    pub fn close_queue(&mut self, def: Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        if let Some(sites) = &mut self.sites {
            sites.close(&def, now, outbox);
        }
        if let Some(resident) = self.residents.mark_dirty(def.queue.id) {
            resident
                .queue
                .reconfigure(def.settings.clone(), &mut resident.effects);
            resident.def = def;
            resident.close(now, outbox);
        }
    }

    /// Lets go of a queue that the catalog no longer has. Returns how many dead letters or delayed
    /// messages are dropped with it here.
    pub fn remove_queue(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) -> u64 {
        let mut dropped_count = 0;
        if let Some(sites) = &mut self.sites {
            if let Some(site) = sites.mark_dirty(id)
                && site.group.is_some()
                && site.is_serving()
            {
                dropped_count = undelivered_count(&site.def);
            }
            sites.remove(id, now, outbox);
        }
        if let Some(resident) = self.residents.mark_dirty(id) {
            resident.close(now, outbox);
            resident.is_removed = true;
            if resident.def.settings.kind == QueueKind::Delay {
                dropped_count = undelivered_count(&resident.def);
            } else if resident.is_finished() {
                dropped_count = resident.queue.dead_letter_count();
            }
        }
        dropped_count
    }

    pub fn handle_requests(&mut self, requests: &Requests, now: Now, outbox: &mut Outbox) {
        for (from, request, cargo) in requests.iter() {
            match request {
                Request::Publish(publish)
                    if from.connection.serial == DeadLetterPublisher::SERIAL =>
                {
                    self.publish_dead_letter(from, publish, cargo, now, outbox)
                }
                Request::Publish(publish) => self.publish(from, publish, cargo, now, outbox),
                Request::Queue(id, op) => match self.residents.mark_dirty(id) {
                    Some(resident) => resident.queue.handle(from, op, now, &mut resident.effects),
                    None if self
                        .sites
                        .as_mut()
                        .is_some_and(|sites| sites.handle_request(from, id, op)) => {}
                    None => op
                        .reply_if_gone()
                        .into_iter()
                        .for_each(|answer| outbox.send_event(from, answer)),
                },
            }
        }
    }

    pub fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(resident) = self.residents.mark_dirty(notice.source.id) {
            resident.handle_notice(notice, now);
        } else if let Some(sites) = &mut self.sites {
            sites.handle_notice(notice, now);
        }
    }

    /// Begins a turn. Notes the queues whose deadlines have come, or whose bodies have been loaded, for the next flush.
    pub fn wake(&mut self, now: Now) {
        self.budget = WorkBudget::for_turn();
        for id in self.sync_waiters.drain(..) {
            self.residents.mark_dirty(id);
        }
        for _ in 0..TIMEOUTS_PER_TURN {
            let Some(id) = self.timers.due(now) else {
                break;
            };
            let resident = self
                .residents
                .mark_dirty(id)
                .expect("a deleted queue has no deadline");
            self.timers.cancel(id, &mut resident.timer);
        }
        let mut loaded = Vec::new();
        self.store.take_loaded(&mut loaded);
        self.sites
            .iter_mut()
            .for_each(|sites| sites.wake(&loaded, now));
        loaded
            .into_iter()
            .for_each(|id| _ = self.residents.mark_dirty(id));
    }

    /// Has the next flush go on with a queue that waited for room in the delivery budget.
    pub fn resume_deliveries(&mut self, id: QueueId) {
        self.residents.mark_dirty(id);
        if let Some(sites) = &mut self.sites {
            sites.mark_dirty(id);
        }
    }

    /// Finishes a batch. Each queue's counts are current before anything that it says is sent.
    pub fn flush(
        &mut self,
        forwarder: Option<&mut DeadLetterPublisher>,
        context: &mut ShardContext,
    ) {
        let now = context.now;
        let earlier_command_count = context.commands.len();
        let mut services = EffectContext {
            store: &self.store,
            answers: &mut self.answers,
            forwarder,
            context,
            budget: &mut self.budget,
        };
        for id in self.residents.touched.drain(..) {
            let Some(resident) = self.residents.all.get_mut(&id) else {
                continue;
            };
            resident.is_touched = false;
            resident.advance(&mut services);
            if services.context.has_lease {
                let next_seq = resident.queue.next_seq();
                resident.def.meters.next_seq_under_lease.set(next_seq.0);
            }
            if resident.awaits_sync() {
                self.sync_waiters.push(id);
            }
            resident
                .queue
                .report(&resident.def.meters, &services.context.counters);
            self.timers
                .schedule(id, &mut resident.timer, resident.queue.next_timeout());
            self.sites
                .iter_mut()
                .for_each(|sites| _ = sites.mark_dirty(id));
            if resident.is_finished() {
                self.timers.cancel(id, &mut resident.timer);
                self.residents.all.remove(&id);
                self.store.drop_queue(id);
            }
        }
        self.sites
            .iter_mut()
            .for_each(|sites| sites.advance(&mut services));
        // Whether a queue, its leader or a relay asked for a deletion, it keeps the dead letters.
        for (_, command) in &mut context.commands[earlier_command_count..] {
            command.keep_dead_letters(now.wall);
        }
        self.confirm_dead_letters();
        self.answers.send(&self.store, &mut context.outbox);
        self.sites
            .iter_mut()
            .for_each(|sites| sites.flush(now, &mut context.outbox));
    }

    /// Records all that has been settled, and has the store flush and end.
    pub fn close(&mut self, context: &mut ShardContext) {
        let mut services = EffectContext {
            store: &self.store,
            answers: &mut self.answers,
            forwarder: None,
            context,
            budget: &mut self.budget,
        };
        self.residents
            .all
            .values_mut()
            .for_each(|resident| resident.prepare_to_stop(&mut services));
        self.store.close();
    }

    #[inline]
    fn publish(
        &mut self,
        from: ConsumerAddress,
        publish: Publish,
        cargo: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let (mut accepted, mut needs_sync) = (true, false);
        let meta = publish.meta.with_enqueued_at(now.wall);
        outbox.begin_fan_out();
        for &id in cargo.targets {
            if let Some(enqueued) = self.enqueue(id, cargo.message, meta, now, outbox) {
                accepted &= enqueued.accepted;
                needs_sync |= enqueued.needs_sync;
            } else if let Some(sites) = &mut self.sites {
                sites.add_target(id);
            }
        }
        self.store_for_targets(cargo.message, meta);
        if let Some(sites) = &mut self.sites {
            let (receipt, cost_bytes) = (publish.publish_seq, publish.cost_bytes());
            let join = PendingPublish {
                from,
                publish_seq: receipt,
                cost_bytes,
                accepted,
                needs_sync,
                is_target_unreachable: false,
            };
            if let Some(advanced_bytes) = sites.publish(join, meta, cargo.message, now) {
                return self.return_credit(from, advanced_bytes, needs_sync, cargo.targets);
            }
        }
        if let Some(receipt) = publish.publish_seq {
            self.answers
                .confirm(from, receipt.get(), accepted, needs_sync);
        }
        self.return_credit(from, publish.cost_bytes(), needs_sync, cargo.targets);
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
            return self.answers.return_credit(to.connection, bytes);
        }
        self.answers
            .return_transient_credit(to.connection, bytes, || {
                let residents = targets.iter().filter_map(|id| self.residents.all.get(id));
                let defs = residents.map(|resident| &resident.def);
                defs.max_by_key(|def| depth_bytes(def)).cloned()
            });
    }

    /// Takes a dead letter or a released message from the forwarder. Each target answers under a
    /// receipt of its own, so that only those that could not take it are asked again.
    fn publish_dead_letter(
        &mut self,
        from: ConsumerAddress,
        publish: Publish,
        cargo: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let meta = publish.meta.with_enqueued_at(now.wall);
        let first_receipt = publish
            .publish_seq
            .expect("the forwarder asks for confirms");
        outbox.begin_fan_out();
        for (receipt, &id) in (first_receipt.get()..).zip(cargo.targets) {
            let is_open_here = self
                .residents
                .all
                .get(&id)
                .is_some_and(|it| !it.queue.is_ending());
            if is_open_here
                && let Some(enqueued) = self.enqueue(id, cargo.message, meta, now, outbox)
            {
                self.letter_confirms.push(DeadLetterConfirm {
                    to: from,
                    receipt,
                    target: id,
                    enqueued,
                });
            } else if let Some(sites) = &mut self.sites
                && sites.can_relay_now(id)
            {
                let join = PendingPublish {
                    from,
                    publish_seq: NonZeroU64::new(receipt),
                    cost_bytes: 0,
                    accepted: true,
                    needs_sync: false,
                    is_target_unreachable: false,
                };
                sites.add_target(id);
                sites.publish(join, meta, cargo.message, now);
            } else {
                // The target is out of reach, or has been deleted since the letter was routed. The
                // letter waits in its own queue, where it takes no memory, and is routed again.
                outbox.send_event(from, Event::TargetUnreachable { receipt });
                self.answers.confirm(from, receipt, false, false);
            }
        }
        self.store_for_targets(cargo.message, meta);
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
            let target = self.residents.all.get(&confirm.target);
            !is_held_back(target.map(|resident| &*resident.def), room)
        };
        for DeadLetterConfirm {
            to,
            receipt,
            enqueued,
            ..
        } in self.letter_confirms.extract_if(.., is_due)
        {
            // A full queue that dead-letters a letter has taken charge of it. Sending it again would only copy it.
            let is_taken = enqueued.accepted || enqueued.is_stored;
            self.answers
                .confirm(to, receipt, is_taken, enqueued.needs_sync);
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
        let resident = self.residents.mark_dirty(id)?;
        // In a delayed exchange's queue the delay stands in for the TTL, so that copy has an entry of its own.
        let delayed = (resident.def.settings.kind == QueueKind::Delay)
            .then(|| meta.with_ttl(delay_of(&Message::read(message).decoded_properties())));
        let (accepted, target) = resident.enqueue(message, delayed.unwrap_or(meta), now, outbox);
        if accepted && Message::is_dead_letter(message) {
            let counters = &resident.def.meters.counters;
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
        def.meters.delayed.get()
    } else {
        def.meters.pending_dead_letters.get()
    }
}
