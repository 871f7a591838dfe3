//! A queue on its shard: the state machine, and the effects that it has asked for. They are carried out in order, and
//! stop at one whose body must first come from the disk.

use std::sync::Arc;

use super::answers::Answers;
use super::forwarder::Forwarder;
use super::timers::TimerHandle;
use crate::amqp::Value;
use crate::catalog::QueueDef;
use crate::connection::Context;
use crate::message::{Delivery, Event, Message, Meta, Now, Outbox, QueueRef, Reply, Seq};
use crate::queue::{Admission, Effect, Effects, Handover, Queue};
use crate::runtime::disk::Disk;
use crate::store::{Store, Target};

#[derive(Debug)]
pub struct Resident {
    pub queue: Queue,
    pub def: Arc<QueueDef>,
    pub effects: Effects,
    pub is_touched: bool,
    pub timer: TimerHandle,
}

/// What effects are carried out on.
pub struct Services<'a, D: Disk> {
    pub store: &'a Store<D>,
    pub answers: &'a mut Answers,
    /// `None` once the shard is stopping. Dead letters then stay in their queues for the next start.
    pub forwarder: Option<&'a mut Forwarder>,
    pub context: &'a mut Context,
}

impl Resident {
    pub fn new(queue: Queue, def: Arc<QueueDef>) -> Self {
        Self {
            queue,
            def,
            effects: Effects::new(),
            is_touched: false,
            timer: TimerHandle::default(),
        }
    }

    /// Returns whether the queue accepted the message, and where to store it, if it must be. A fan-out must have begun.
    #[inline]
    pub fn enqueue(
        &mut self,
        message: &[u8],
        meta: Meta,
        now: Now,
        outbox: &mut Outbox,
    ) -> (bool, Option<Target>) {
        let settings = &self.def.settings;
        let durable = settings.survives_restart
            && (meta.is_persistent() || settings.kind.persists_everything());
        let Admission { accepted, seq } = self.queue.enqueue(meta, now, &mut self.effects);
        // A message that goes straight to a consumer is sent from the bytes at hand.
        if let Some(&Effect::Hand(Handover {
            to,
            seq: handed,
            weight_bytes,
            settled,
            ..
        })) = self.effects.front()
            && Some(handed) == seq
            && outbox.can_fan_out(to, message)
        {
            let delivery = Delivery {
                seq: handed,
                message_bytes: message.len() as u32,
                weight_bytes,
                redelivered: false,
            };
            outbox.fan_out(to, Event::Deliver(delivery), message);
            self.effects.pop_front();
            match (settled, durable) {
                (true, false) => return (accepted, None),
                (true, true) => self.effects.push_back(Effect::Remove(handed)),
                (false, _) => {}
            }
        }
        (
            accepted,
            seq.map(|seq| Target {
                queue: self.def.queue.id,
                seq,
                durable,
            }),
        )
    }

    pub fn carry_out<D: Disk>(&mut self, services: &mut Services<D>) {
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
    pub fn wind_down<D: Disk>(&mut self, services: &mut Services<D>) {
        loop {
            self.effects.retain(|effect| needed_body(effect).is_none());
            self.carry_out(services);
            if !self.queue.has_chores() {
                return;
            }
            self.queue.advance(services.context.now, &mut self.effects);
        }
    }

    /// Answers everyone who waits for the queue, which the catalog has deleted. Only its dead letters are left to send.
    pub fn close(&mut self, outbox: &mut Outbox) {
        self.queue.close(&mut self.effects);
        self.effects.retain(|&effect| {
            match effect {
                Effect::Tell(to, event) | Effect::TellWhenSynced(to, event) => {
                    outbox.tell(to, event)
                }
                Effect::Hand(Handover {
                    to,
                    remaining: Some(_),
                    ..
                }) => outbox.tell(to, Event::Reply(Reply::Gone)),
                _ => {}
            }
            matches!(effect, Effect::Forward(..))
        });
    }

    /// Returns `None` if the effect must wait for a body.
    #[inline]
    fn try_effect<D: Disk>(&self, effect: Effect, services: &mut Services<D>) -> Option<()> {
        let (
            Services {
                store,
                answers,
                forwarder,
                context,
            },
            id,
        ) = (services, self.def.queue.id);
        match effect {
            Effect::Hand(handover) => {
                deliver_within_budget(self.def.queue, handover, context, |outbox| {
                    store.read(id, handover.seq, |stored| {
                        hand_over(handover, stored, outbox)
                    })
                })?;
                if handover.settled {
                    store.remove(id, handover.seq);
                }
            }
            Effect::Forward(seq, reason) => {
                if let Some(forwarder) = forwarder {
                    store.read(id, seq, |stored| {
                        forwarder.forward(&self.def, seq, reason, stored, context)
                    })?;
                }
            }
            Effect::Remove(seq) => store.remove(id, seq),
            Effect::Record(seq, returns) => store.set_returns(id, seq, returns),
            Effect::Tell(to, event) => context.outbox.tell(to, event),
            // A queue that ends with the process has nothing to sync, and need not wait for the disk.
            Effect::TellWhenSynced(to, event) if !self.def.settings.survives_restart => {
                context.outbox.tell(to, event)
            }
            Effect::TellWhenSynced(to, event) => answers.tell_when_synced(to, event),
            Effect::Delete => context.commands.push((None, self.def.deletion())),
        }
        Some(())
    }
}

pub fn needed_body(effect: &Effect) -> Option<Seq> {
    match *effect {
        Effect::Hand(Handover { seq, .. }) | Effect::Forward(seq, _) => Some(seq),
        _ => None,
    }
}

/// Runs `read_and_send` once the shard's budget has room for the message, so that a message that
/// must wait is not even loaded. Returns `None` if it must wait, for room or for the disk.
#[inline(always)]
pub fn deliver_within_budget(
    queue: QueueRef,
    handover: Handover,
    context: &mut Context,
    read_and_send: impl FnOnce(&mut Outbox) -> Option<()>,
) -> Option<()> {
    let outbox = &mut context.outbox;
    if !outbox
        .budget
        .reserve(queue, handover.weight_bytes, context.now.steady)
    {
        return None;
    }
    read_and_send(outbox)?;
    outbox.budget.release(queue.id, handover.weight_bytes);
    Some(())
}

#[inline(always)]
pub fn hand_over(handover: Handover, stored: &[u8], outbox: &mut Outbox) {
    let Handover {
        to,
        seq,
        weight_bytes,
        redelivered,
        delivery_count,
        remaining,
        ..
    } = handover;
    let describe = |message_bytes| {
        let delivery = Delivery {
            seq,
            message_bytes,
            weight_bytes,
            redelivered,
        };
        match remaining {
            Some(remaining) => Event::Got(delivery, remaining),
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
