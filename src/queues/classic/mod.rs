//! A queue on its shard: the state machine, and the effects that it has asked for. They are carried out in order, and
//! stop at one whose body must first come from the disk.

use std::sync::Arc;
use std::time::Duration;

use super::dead_letter::{DeadLetterContext, DeadLetterPublisher, DeadLetterSource, Notice};
use super::engine::{Admission, Dispatch, Effect, Effects, Queue, WorkBudget};
use super::pending_confirms::PendingConfirms;
use crate::base::{Now, QueueRef, Seq, SteadyTime, TimerHandle};
use crate::catalog::QueueDef;
use crate::message::{Delivery, Event, Message, Meta, Outbox, Reply, Value};
use crate::queues::QueueContext;
use crate::runtime::disk::Disk;
use crate::storage::format::notes::Target;
use crate::storage::{Lsn, Store};

/// A full or hung disk puts a deletion off for no longer than this.
const DELETION_SYNC_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct LocalQueue {
    pub(crate) queue: Queue,
    pub(crate) def: Arc<QueueDef>,
    pub(crate) effects: Effects,
    pub(crate) is_dirty: bool,
    pub(crate) timer: TimerHandle,
    dead_letters: DeadLetterSource,
    deletion: Option<UnsyncedDeletion>,
    /// Whether the catalog no longer has the queue, even as one that drains.
    pub(crate) is_removed: bool,
}

/// A queue with dead letters is deleted only once the disk knows which messages those are.
#[derive(Debug)]
struct UnsyncedDeletion {
    lsn: Lsn,
    give_up_at: SteadyTime,
}

/// What effects are carried out on.
pub(crate) struct EffectContext<'a, D: Disk> {
    pub(crate) store: &'a Store<D>,
    pub(crate) confirms: &'a mut PendingConfirms,
    /// `None` once the shard is stopping. Dead letters then stay in their queues for the next start.
    pub(crate) dead_letter_publisher: Option<&'a mut DeadLetterPublisher>,
    pub(crate) context: QueueContext<'a>,
    pub(crate) budget: &'a mut WorkBudget,
}

impl<D: Disk> EffectContext<'_, D> {
    /// What a queue's dead letters are sent with, unless the shard is stopping.
    pub(crate) fn dead_letter_context<'a>(
        &'a mut self,
        def: &'a Arc<QueueDef>,
    ) -> Option<DeadLetterContext<'a>> {
        Some(DeadLetterContext {
            def,
            dead_letter_publisher: self.dead_letter_publisher.as_deref_mut()?,
            context: self.context.reborrow(),
            budget: self.budget,
        })
    }
}

impl LocalQueue {
    pub(crate) fn new(queue: Queue, def: Arc<QueueDef>) -> Self {
        Self {
            queue,
            def,
            effects: Effects::new(),
            is_dirty: false,
            timer: TimerHandle::default(),
            dead_letters: DeadLetterSource::default(),
            deletion: None,
            is_removed: false,
        }
    }

    /// Returns whether the queue accepted the message, and where to store it, if it must be. A fan-out must have begun.
    #[inline(always)]
    pub(crate) fn enqueue(
        &mut self,
        message: &[u8],
        meta: Meta,
        now: Now,
        outbox: &mut Outbox,
    ) -> (bool, Option<Target>) {
        let settings = &self.def.settings;
        let durable = settings.survives_restart
            && (meta.is_persistent() || settings.kind.persists_everything());
        let queue = self.def.queue.id;
        let target = |seq| Target {
            queue,
            seq,
            durable,
        };
        // A message that goes straight to a consumer is sent from the bytes at hand, unless it would
        // overtake an earlier effect.
        if self.effects.is_empty()
            && let Some(dispatch) = self.queue.try_deliver_directly(meta, now)
        {
            let Dispatch { to, seq, .. } = dispatch;
            if !outbox.can_fan_out(to, message) {
                self.effects.push_back(Effect::Deliver(dispatch));
                return (true, Some(target(seq)));
            }
            let delivery = Delivery {
                seq,
                message_bytes: message.len() as u32,
                weight_bytes: dispatch.weight_bytes,
                redelivered: false,
            };
            outbox.fan_out(to, Event::Deliver(delivery), message);
            if dispatch.settled && durable {
                self.effects.push_back(Effect::Remove(seq));
            }
            let must_be_stored = durable || !dispatch.settled;
            return (true, must_be_stored.then(|| target(seq)));
        }
        let Admission { accepted, seq } = self.queue.enqueue(meta, now, &mut self.effects);
        (accepted, seq.map(target))
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        self.dead_letters
            .handle_notice(notice, &mut self.queue, now, &mut self.effects);
    }

    /// Does a slice of the queue's work, and carries out the effects.
    pub(crate) fn advance<D: Disk>(&mut self, services: &mut EffectContext<D>) {
        self.queue
            .advance(services.context.now, services.budget, &mut self.effects);
        if self.dead_letters.has_work(&self.queue) {
            self.send_dead_letters(services);
        }
        self.apply_effects(services);
        let damaged = services.store.damaged(self.def.queue.id, usize::MAX);
        if !damaged.is_empty() {
            let now = services.context.now;
            drop_lost(&mut self.queue, &self.def, &damaged, now, &mut self.effects);
        }
        let (synced, now) = (services.store.synced(), services.context.now.steady);
        let may_go = |it: &mut UnsyncedDeletion| it.lsn <= synced || it.give_up_at <= now;
        if self.deletion.take_if(may_go).is_some() {
            services.context.submit(self.def.deletion());
        }
    }

    /// Whether it must be advanced again when the store has synced more.
    pub(crate) fn awaits_sync(&self) -> bool {
        self.deletion.is_some()
    }

    /// Whether the queue can be dropped with all that the store has of it. If the catalog kept it to
    /// drain and has now let it go, the dead letters that are left go too.
    pub(crate) fn is_finished(&self) -> bool {
        self.is_removed && (self.queue.is_drained() || self.def.settings.deleted_at.is_some())
    }

    fn send_dead_letters<D: Disk>(&mut self, services: &mut EffectContext<D>) {
        let (store, id) = (services.store, self.def.queue.id);
        let Some(mut outlet) = services.dead_letter_context(&self.def) else {
            return;
        };
        let report = self.dead_letters.send(
            &mut self.queue,
            &mut self.effects,
            &mut outlet,
            |seq, look| store.read(id, seq, look),
        );
        if report.awaits_body {
            store.prefetch(id, self.queue.upcoming_dead_letters());
        }
    }

    fn apply_effects<D: Disk>(&mut self, services: &mut EffectContext<D>) {
        while let Some(&effect) = self.effects.front() {
            if self.try_effect(effect, services).is_none() {
                let wanted = self
                    .effects
                    .iter()
                    .filter_map(needed_body)
                    .chain(self.queue.upcoming());
                return services.store.prefetch(self.def.queue.id, wanted);
            }
            self.effects.pop_front();
        }
        self.effects = Effects::new();
    }

    /// Carries out all that needs no body, because the shard is stopping.
    pub(crate) fn prepare_to_stop<D: Disk>(&mut self, services: &mut EffectContext<D>) {
        // The clients of this node have left by now, but those of other nodes have not.
        self.queue.release_all();
        loop {
            self.effects.retain(|effect| needed_body(effect).is_none());
            self.apply_effects(services);
            if !self.queue.has_bulk_work() {
                return;
            }
            let budget = &mut WorkBudget::for_turn();
            self.queue
                .advance(services.context.now, budget, &mut self.effects);
        }
    }

    /// Answers everyone who waits for the queue, which the catalog has deleted. Only its dead letters are left to send.
    pub(crate) fn close(&mut self, now: Now, outbox: &mut Outbox) {
        self.deletion = None;
        self.queue.close(now, &mut self.effects);
        self.effects.retain(|&effect| {
            match effect {
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    outbox.send_event(to, event)
                }
                Effect::Deliver(Dispatch {
                    to,
                    remaining: Some(_),
                    ..
                }) => outbox.send_event(to, Event::Reply(Reply::Gone)),
                _ => {}
            }
            matches!(effect, Effect::Remove(_) | Effect::SaveDeliveryState(..))
        });
    }

    /// Returns `None` if the effect must wait for a body.
    #[inline]
    fn try_effect<D: Disk>(
        &mut self,
        effect: Effect,
        services: &mut EffectContext<D>,
    ) -> Option<()> {
        let EffectContext {
            store,
            confirms,
            context,
            ..
        } = services;
        let id = self.def.queue.id;
        match effect {
            Effect::Deliver(dispatch) => {
                deliver_within_budget(self.def.queue, dispatch, context, |outbox| {
                    store.read(id, dispatch.seq, |stored| {
                        send_delivery(dispatch, stored, outbox)
                    })
                })?;
                if dispatch.settled {
                    store.remove(id, dispatch.seq);
                }
            }
            Effect::Remove(seq) => store.remove(id, seq),
            Effect::SaveDeliveryState(seq, returns) => store.set_returns(id, seq, returns),
            Effect::Notify(to, event) => context.outbox.send_event(to, event),
            // A queue that ends with the process has nothing to sync, and need not wait for the disk.
            Effect::NotifyWhenSynced(to, event) if !self.def.settings.survives_restart => {
                context.outbox.send_event(to, event)
            }
            Effect::NotifyWhenSynced(to, event) => confirms.send_when_synced(to, event),
            Effect::Delete if self.queue.dead_letter_count() > 0 => {
                self.deletion.get_or_insert_with(|| UnsyncedDeletion {
                    lsn: store.lsn(),
                    give_up_at: context.now.steady + DELETION_SYNC_TIMEOUT,
                });
            }
            Effect::Delete => context.submit(self.def.deletion()),
            Effect::Drained => context.submit(self.def.removal()),
        }
        Some(())
    }
}

/// Has a queue drop the messages whose bodies are `lost` for good, and logs that.
#[cold]
pub(crate) fn drop_lost(
    queue: &mut Queue,
    def: &QueueDef,
    lost: &[Seq],
    now: Now,
    effects: &mut Effects,
) {
    let count = queue.drop_lost(lost, now, effects);
    if count > 0 {
        tracing::error!(
            vhost = &*def.vhost,
            queue = &*def.name,
            count,
            "dropped damaged messages, of which there is no whole copy"
        );
    }
}

pub(crate) fn needed_body(effect: &Effect) -> Option<Seq> {
    match *effect {
        Effect::Deliver(Dispatch { seq, .. }) => Some(seq),
        _ => None,
    }
}

/// Runs `read_and_send` once the shard's budget has room for the message, so that a message that
/// must wait is not even loaded. Returns `None` if it must wait, for room or for the disk.
#[inline(always)]
pub(crate) fn deliver_within_budget(
    queue: QueueRef,
    dispatch: Dispatch,
    context: &mut QueueContext,
    read_and_send: impl FnOnce(&mut Outbox) -> Option<()>,
) -> Option<()> {
    let outbox = &mut *context.outbox;
    if !outbox
        .budget
        .reserve(queue, dispatch.weight_bytes, context.now.steady)
    {
        return None;
    }
    read_and_send(outbox)?;
    outbox.budget.release(queue.id, dispatch.weight_bytes);
    Some(())
}

#[inline(always)]
pub(crate) fn send_delivery(dispatch: Dispatch, stored: &[u8], outbox: &mut Outbox) {
    let Dispatch {
        to,
        seq,
        weight_bytes,
        redelivered,
        delivery_count,
        remaining,
        ..
    } = dispatch;
    let describe = |message_bytes| {
        let delivery = Delivery {
            seq,
            message_bytes,
            weight_bytes,
            redelivered,
        };
        match remaining {
            Some(remaining) => Event::GetOk(delivery, remaining),
            None => Event::Deliver(delivery),
        }
    };
    if delivery_count == 0 {
        return outbox.deliver_stored(to, describe(stored.len() as u32), stored);
    }
    let mut properties = Vec::new();
    let mut message = Message::read(stored);
    let count = Value::I64(delivery_count.into());
    message.set_header("x-delivery-count", count, &mut properties);
    outbox.deliver(to, |bytes| describe(message.write(bytes)));
}
