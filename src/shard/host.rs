//! One log and the queues that belong to it. It joins each queue's index to the bodies in the store.

use std::mem;
use std::sync::Arc;

use super::answers::{Answers, depth_bytes};
use super::forwarder::{Forwarder, Letter};
use super::resident::{Resident, Services};
use super::sites::Sites;
use super::timers::Timers;
use crate::catalog::{QueueDef, delay_of};
use crate::cluster::queues::Join;
use crate::connection::Context;
use crate::message::{
    Cargo, Client, Counter, Deadline, HintMap, Message, Now, Outbox, Publish, QueueId, QueueKind,
    Request, Requests, Seq,
};
use crate::queue::{Queue, Stored};
use crate::runtime::disk::Disk;
use crate::store::{Recovered, Store, Target};

/// How many queues' deadlines one turn attends to.
const TIMEOUTS_PER_TURN: usize = 64;

pub struct Host<D: Disk> {
    pub store: Store<D>,
    /// `None` on a lone node.
    pub sites: Option<Box<Sites<D>>>,
    residents: Residents,
    answers: Answers,
    timers: Timers<QueueId>,
    /// Where the sequence numbers of this boot start.
    first_seq: Seq,
    targets: Vec<Target>,
}

#[derive(Default)]
struct Residents {
    all: HintMap<QueueId, Box<Resident>>,
    /// Those that have been asked something since the last flush.
    touched: Vec<QueueId>,
}

impl Residents {
    #[inline]
    fn touch(&mut self, id: QueueId) -> Option<&mut Resident> {
        let resident = self.all.get_mut(&id)?;
        if !mem::replace(&mut resident.is_touched, true) {
            self.touched.push(id);
        }
        Some(resident)
    }
}

impl<D: Disk> Host<D> {
    pub fn new(store: Store<D>, first_seq: Seq) -> Self {
        let (residents, answers, timers) =
            (Residents::default(), Answers::default(), Timers::default());
        Self {
            store,
            sites: None,
            residents,
            answers,
            timers,
            first_seq,
            targets: Vec::new(),
        }
    }

    pub fn queue_count(&self) -> usize {
        self.residents.all.len()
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
            .insert(id, Resident::new(queue, def).into());
        self.residents.touch(id);
    }

    pub fn change_queue(&mut self, def: Arc<QueueDef>, now: Now) {
        self.sites
            .iter_mut()
            .for_each(|sites| sites.change(&def, now));
        if let Some(resident) = self.residents.touch(def.queue.id) {
            resident
                .queue
                .reconfigure(def.settings.clone(), &mut resident.effects);
            resident.def = def;
        }
    }

    pub fn remove_queue(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        self.sites
            .iter_mut()
            .for_each(|sites| sites.remove(id, now, outbox));
        self.residents
            .touch(id)
            .into_iter()
            .for_each(|resident| resident.close(outbox));
    }

    pub fn handle_requests(&mut self, requests: &Requests, now: Now, outbox: &mut Outbox) {
        for (from, request, cargo) in requests.iter() {
            match request {
                Request::Publish(publish) => self.publish(from, publish, cargo, now, outbox),
                Request::Queue(id, op) => match self.residents.touch(id) {
                    Some(resident) => resident.queue.handle(from, op, now, &mut resident.effects),
                    None if self
                        .sites
                        .as_mut()
                        .is_some_and(|sites| sites.ask(from, id, op)) => {}
                    None => op
                        .answer_if_gone()
                        .into_iter()
                        .for_each(|answer| outbox.tell(from, answer)),
                },
            }
        }
    }

    pub fn handle_forwarded(&mut self, letter: Letter, now: Now) {
        if let Some(Resident { queue, effects, .. }) = self.residents.touch(letter.source.id) {
            letter.report(queue, now, effects);
        } else if let Some(sites) = &mut self.sites {
            sites.handle_forwarded(letter, now);
        }
    }

    /// Notes the queues whose deadlines have come, or whose bodies have been loaded, for the next flush.
    pub fn wake(&mut self, now: Now) {
        for _ in 0..TIMEOUTS_PER_TURN {
            let Some(id) = self.timers.due(now) else {
                break;
            };
            let resident = self
                .residents
                .touch(id)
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
            .for_each(|id| _ = self.residents.touch(id));
    }

    /// Has the next flush go on with a queue that waited for room in the delivery budget.
    pub fn resume_deliveries(&mut self, id: QueueId) {
        self.residents.touch(id);
        if let Some(sites) = &mut self.sites {
            sites.touch(id);
        }
    }

    /// Finishes a batch. Each queue's counts are current before anything that it says is sent.
    pub fn flush(&mut self, forwarder: Option<&mut Forwarder>, context: &mut Context) {
        let now = context.now;
        let mut services = Services {
            store: &self.store,
            answers: &mut self.answers,
            forwarder,
            context,
        };
        for id in self.residents.touched.drain(..) {
            let Some(resident) = self.residents.all.get_mut(&id) else {
                continue;
            };
            resident.is_touched = false;
            resident.queue.advance(now, &mut resident.effects);
            resident.carry_out(&mut services);
            resident
                .queue
                .report(&resident.def.meters, &services.context.totals);
            self.timers
                .schedule(id, &mut resident.timer, resident.queue.next_timeout());
            self.sites.iter_mut().for_each(|sites| _ = sites.touch(id));
            if resident.queue.is_spent() && resident.effects.is_empty() {
                self.timers.cancel(id, &mut resident.timer);
                self.residents.all.remove(&id);
                self.store.drop_queue(id);
            }
        }
        self.sites
            .iter_mut()
            .for_each(|sites| sites.advance(&mut services));
        self.answers.send(&self.store, &mut context.outbox);
        self.sites
            .iter_mut()
            .for_each(|sites| sites.flush(now, &mut context.outbox));
    }

    /// Records all that has been settled, and has the store flush and end.
    pub fn close(&mut self, context: &mut Context) {
        let mut services = Services {
            store: &self.store,
            answers: &mut self.answers,
            forwarder: None,
            context,
        };
        self.residents
            .all
            .values_mut()
            .for_each(|resident| resident.wind_down(&mut services));
        self.store.close();
    }

    #[inline]
    fn publish(
        &mut self,
        from: Client,
        publish: Publish,
        cargo: Cargo,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let (mut accepted, mut needs_sync) = (true, false);
        let meta = publish.meta.with_enqueued_at(now.wall);
        let is_forwarded = from.connection.serial == Forwarder::SERIAL;
        outbox.begin_fan_out();
        for &id in cargo.targets {
            let Some(resident) = self.residents.touch(id) else {
                self.sites.iter_mut().for_each(|sites| sites.add_target(id));
                continue;
            };
            if is_forwarded && Message::read(cargo.message).has_died {
                resident
                    .def
                    .meters
                    .counters
                    .add(Counter::DeadLettersReceived, 1);
            }
            // In a delayed exchange's queue the delay stands in for the TTL, so that copy has an entry of its own.
            let delayed = (resident.def.settings.kind == QueueKind::Delay).then(|| {
                meta.with_ttl(delay_of(&Message::read(cargo.message).decoded_properties()))
            });
            let (is_accepted, target) =
                resident.enqueue(cargo.message, delayed.unwrap_or(meta), now, outbox);
            // A full queue that dead-letters a dead letter has taken charge of it. Sending it again would only copy it.
            accepted &= is_accepted || is_forwarded && target.is_some();
            needs_sync |= target.is_some_and(|target| target.durable);
            match (target, delayed) {
                (Some(target), Some(delayed)) => {
                    self.store.append(cargo.message, delayed, &[target])
                }
                _ => self.targets.extend(target),
            }
        }
        if !self.targets.is_empty() {
            self.store.append(cargo.message, meta, &self.targets);
            self.targets.clear();
        }
        if let Some(sites) = &mut self.sites {
            let (receipt, cost_bytes) = (publish.receipt, publish.cost_bytes());
            let join = Join {
                from,
                receipt,
                cost_bytes,
                accepted,
                needs_sync,
                is_stranded: false,
            };
            if let Some(advanced_bytes) = sites.publish(join, meta, cargo.message, now) {
                return self.owe(from, advanced_bytes, needs_sync, cargo.targets);
            }
        }
        if let Some(receipt) = publish.receipt {
            self.answers
                .confirm(from, receipt.get(), accepted, needs_sync);
        }
        self.owe(from, publish.cost_bytes(), needs_sync, cargo.targets);
    }

    #[inline]
    fn owe(&mut self, to: Client, bytes: u64, needs_sync: bool, targets: &[QueueId]) {
        if needs_sync {
            return self.answers.owe(to.connection, bytes);
        }
        self.answers.owe_transient(to.connection, bytes, || {
            let residents = targets.iter().filter_map(|id| self.residents.all.get(id));
            let defs = residents.map(|resident| &resident.def);
            defs.max_by_key(|def| depth_bytes(def)).cloned()
        });
    }
}
