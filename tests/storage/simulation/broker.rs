//! The real catalog, journal, queues and store together, joined as a shard joins them.
//!
//! Clients declare and delete queues, publish, get, ack, requeue and reject; what they reject is dead-lettered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::pending;
use lepus::amqp::{Table, Value};
use lepus::catalog::{self, Catalog, Command, Defaults, Record};
use lepus::message::{
    BootEpoch, Client, ConnectionId, Meta, Now, Op, Outcome, QueueId, Seq, ShardId,
};
use lepus::queue::{DeadMessage, Effect, Effects, Forwarded, Queue, Reason, Stored, WorkBudget};
use lepus::runtime::disk::Disk;
use lepus::store::{Error, Journal, Store, Target, Ticket};

use super::World;
use crate::client::{body, read};
use crate::fake_disk::FakeDisk;
use crate::scheduler;

const NOW: Now = Now::from_millis(1);
const DEAD_LETTERS: &str = "dead";

/// What clients have been told, which holds across lives.
#[derive(Default)]
struct Promises {
    epoch: u32,
    last_number: u64,
    /// `None` while a declare or a delete is unanswered.
    queues: BTreeMap<String, Option<bool>>,
    messages: BTreeMap<u64, Fate>,
}

#[derive(Clone, Default)]
struct Fate {
    queue: String,
    is_confirmed: bool,
    was_rejected: bool,
    was_acked: bool,
    is_ack_synced: bool,
}

/// What happens once a ticket is synced.
enum Sequel {
    Confirm(u64),
    AckSynced(u64),
    Forwarded(QueueId, Seq, Reason),
}

struct Broker {
    catalog: Catalog,
    journal: Journal,
    store: Store<FakeDisk>,
    queues: BTreeMap<QueueId, (String, Queue)>,
    /// Each delivery's queue, sequence number and message.
    unacked: Vec<(QueueId, Seq, u64)>,
    sequels: VecDeque<(Ticket, Sequel)>,
}

pub fn simulate(mut world: World) {
    Journal::create_in(&world.disk).unwrap();
    let journal_bytes = world.disk.device().used_bytes();
    world
        .faults
        .capacity_bytes
        .iter_mut()
        .for_each(|bytes| *bytes += journal_bytes);
    let mut promises = Promises::default();
    for _ in 0..world.random.u8(3..7) {
        world.begin_life();
        let ended = live(&mut world, &mut promises);
        world.end_life(ended.and_then(Result::err));
    }
    world.begin_last_life();
    live(&mut world, &mut promises)
        .expect("nothing stops the last life")
        .unwrap_or_else(|error| world.end_life(Some(error)));
}

fn live(world: &mut World, promises: &mut Promises) -> Option<Result<(), Error>> {
    let (disk, mut random) = (world.disk.clone(), world.random.fork());
    let mut broker = match scheduler::run(&disk, Broker::start(world, promises), pending())? {
        Ok(broker) => broker,
        Err(error) => return Some(Err(error)),
    };
    let store = broker.store.clone();
    let clients = async {
        broker.check(promises).await;
        for _ in 0..random.u32(50..400) {
            broker.act(promises, &disk, &mut random).await?;
        }
        broker.store.close();
        pending().await
    };
    scheduler::run(&disk, store.run(), clients)
}

impl Broker {
    async fn start(world: &World, promises: &mut Promises) -> Result<Self, Error> {
        promises.epoch += 1;
        let epoch = BootEpoch(promises.epoch);
        let (journal, records) = Journal::open_in(Box::new(world.disk.clone()))?;
        let catalog = Catalog::new(epoch, 1, Defaults::default())
            .load(&records)
            .unwrap();
        let is_live = |id| catalog.all_queues().any(|def| def.queue.id == id);
        let (store, mut recovered) =
            Store::open(world.disk.clone(), world.options.clone(), is_live).await?;
        let mut queues = BTreeMap::new();
        for def in catalog.all_queues() {
            let found = recovered.remove(&def.queue.id).unwrap_or_default();
            let stored = Stored {
                messages: found.messages,
                returns: found.returns,
                maybe_delivered_below: Seq(0),
            };
            let queue = Queue::new(def.settings.clone(), stored, Seq(epoch.first_id()), NOW);
            queues.insert(def.queue.id, (def.name.to_string(), queue));
        }
        for (name, exists) in &mut promises.queues {
            let is_here = queues.values().any(|(other, _)| other == name);
            assert_eq!(*exists.get_or_insert(is_here), is_here, "queue {name}");
        }
        Ok(Self {
            catalog,
            journal,
            store,
            queues,
            unacked: Vec::new(),
            sequels: VecDeque::new(),
        })
    }

    /// Looks at every message, in the order in which it would be delivered.
    async fn check(&mut self, promises: &mut Promises) {
        let mut found = BTreeSet::new();
        for (id, (name, queue)) in &mut self.queues {
            let (mut effects, mut last_number) = (Effects::new(), 0);
            queue.handle(
                client(),
                Op::Peek {
                    offset: 0,
                    count: u32::MAX,
                },
                NOW,
                &mut effects,
            );
            while queue.has_bulk_work() {
                queue.advance(NOW, &mut WorkBudget::for_turn(), &mut effects);
            }
            let ready: Vec<_> = effects
                .iter()
                .filter_map(|it| {
                    if let Effect::Hand(it) = it {
                        Some(it.seq)
                    } else {
                        None
                    }
                })
                .collect();
            for seq in queue
                .upcoming_dead_letters()
                .chain(ready.clone())
                .collect::<BTreeSet<_>>()
            {
                let number = number_of(&read(&self.store, id.0, seq.0).await);
                let fate = promises.messages.get(&number).expect("nothing is invented");
                if name == DEAD_LETTERS {
                    assert!(fate.was_rejected, "message {number} never died");
                } else {
                    assert!(
                        fate.queue == *name && !fate.is_ack_synced,
                        "message {number} must not be in {name}"
                    );
                    assert!(
                        std::mem::replace(&mut last_number, number) < number,
                        "message {number} is out of order"
                    );
                }
                found.insert(number);
            }
            assert!(ready.is_sorted());
        }
        for (number, fate) in &promises.messages {
            let is_owed =
                fate.is_confirmed && !fate.was_acked && promises.queues[&fate.queue] == Some(true);
            assert!(
                !is_owed || found.contains(number),
                "message {number} is lost"
            );
        }
        promises.messages.retain(|number, _| found.contains(number));
        promises
            .messages
            .values_mut()
            .for_each(|fate| (fate.is_confirmed, fate.was_acked) = (true, false));
    }

    async fn act(
        &mut self,
        promises: &mut Promises,
        disk: &FakeDisk,
        random: &mut Rng,
    ) -> Result<(), Error> {
        promises.last_number += 1;
        let number = promises.last_number;
        let work_queues: Vec<_> = self
            .queues
            .iter()
            .filter(|(_, it)| it.0 != DEAD_LETTERS)
            .map(|(&id, _)| id)
            .collect();
        match (random.u8(..100), random.choice(work_queues)) {
            _ if self.queues.is_empty() => self.declare(DEAD_LETTERS.into(), promises)?,
            (_, None) | (0, _) => self.declare(format!("work-{number}"), promises)?,
            (1, Some(id)) if random.bool() => {
                let name = self.queues[&id].0.clone();
                let delete = Command::DeleteQueue {
                    vhost: "/".into(),
                    name: name.as_str().into(),
                    id,
                };
                if self.commit(&name, false, &[delete], promises)? {
                    self.queues.remove(&id);
                    self.unacked.retain(|delivery| delivery.0 != id);
                    self.store.drop_queue(id);
                }
            }
            (2, _) => match self
                .journal
                .rewrite(self.catalog.records().iter().map(Record::encode))
            {
                Err(error) if error.is_fatal() => return Err(error),
                _ => {}
            },
            (..40, Some(id)) if !self.store.is_congested() => {
                promises.messages.insert(
                    number,
                    Fate {
                        queue: self.queues[&id].0.clone(),
                        ..Fate::default()
                    },
                );
                self.enqueue(id, number, Sequel::Confirm(number));
            }
            (..65, Some(id)) => self.ask(id, Op::Get { no_ack: false }).await,
            (..90, _) if !self.unacked.is_empty() => {
                let (id, first, number) =
                    self.unacked.swap_remove(random.usize(..self.unacked.len()));
                let outcome = [
                    Outcome::Acked,
                    Outcome::Acked,
                    Outcome::Rejected,
                    Outcome::Returned,
                ][random.usize(..4)];
                let fate = promises.messages.get_mut(&number).unwrap();
                fate.was_acked |= outcome == Outcome::Acked;
                fate.was_rejected |= outcome == Outcome::Rejected;
                self.ask(
                    id,
                    Op::Settle {
                        first,
                        count: 1,
                        outcome,
                    },
                )
                .await;
                if outcome == Outcome::Acked {
                    self.sequels
                        .push_back((self.store.ticket(), Sequel::AckSynced(number)));
                }
            }
            _ => disk.sleep(Duration::from_micros(random.u64(..3000))).await,
        }
        while let Some((_, sequel)) = self
            .sequels
            .pop_front_if(|(ticket, _)| *ticket <= self.store.synced())
        {
            match sequel {
                Sequel::Confirm(number) => {
                    promises.messages.get_mut(&number).unwrap().is_confirmed = true
                }
                Sequel::AckSynced(number) => {
                    promises.messages.get_mut(&number).unwrap().is_ack_synced = true
                }
                Sequel::Forwarded(id, seq, reason) => {
                    self.drive(id, |queue, effects| {
                        queue.handle_forwarded(seq, reason, Forwarded::Finished, NOW, effects)
                    })
                    .await;
                }
            }
        }
        Ok(())
    }

    fn declare(&mut self, name: String, promises: &mut Promises) -> Result<(), Error> {
        let mut arguments = Table::new();
        arguments.insert("x-dead-letter-exchange", Value::String(Vec::new()));
        arguments.insert(
            "x-dead-letter-routing-key",
            Value::String(DEAD_LETTERS.into()),
        );
        let (description, tags, default_queue_type, protected, creator) = Default::default();
        let (durable, auto_delete, owner, server_named) = (true, false, None, false);
        let commands = [
            Command::PutVhost {
                name: "/".into(),
                description,
                tags,
                default_queue_type,
                protected,
                creator,
            },
            Command::DeclareQueue {
                vhost: "/".into(),
                name: name.as_str().into(),
                durable,
                auto_delete,
                owner,
                server_named,
                arguments,
            },
        ];
        if self.commit(&name, true, &commands, promises)? {
            let def = self.catalog.vhost("/").unwrap().queue(&name).unwrap();
            let queue = Queue::new(
                def.settings.clone(),
                Stored::default(),
                Seq(BootEpoch(promises.epoch).first_id()),
                NOW,
            );
            self.queues.insert(def.queue.id, (name, queue));
        }
        Ok(())
    }

    /// Carries out commands after which a queue exists or does not. Returns false if the disk refuses them.
    fn commit(
        &mut self,
        queue: &str,
        exists: bool,
        commands: &[Command],
        promises: &mut Promises,
    ) -> Result<bool, Error> {
        let (mut next, mut effects) = (self.catalog.clone(), catalog::Effects::default());
        commands
            .iter()
            .for_each(|command| _ = next.apply(command, &mut effects).unwrap());
        promises.queues.insert(queue.into(), None);
        let is_done = match self
            .journal
            .commit(effects.records.iter().map(Record::encode))
        {
            Err(error) if error.is_fatal() => return Err(error),
            result => result.is_ok(),
        };
        promises
            .queues
            .insert(queue.into(), Some(exists == is_done));
        if is_done {
            self.catalog = next;
        }
        Ok(is_done)
    }

    fn enqueue(&mut self, id: QueueId, number: u64, sequel: Sequel) {
        let (message, queue) = (message(number), &mut self.queues.get_mut(&id).unwrap().1);
        let meta = Meta::new(message.len(), 0)
            .with_persistent(true)
            .with_enqueued_at(NOW.wall);
        let seq = queue.enqueue(meta, NOW, &mut Effects::new()).seq.unwrap();
        self.store.append(
            &message,
            meta,
            &[Target {
                queue: id,
                seq,
                durable: true,
            }],
        );
        self.sequels.push_back((self.store.ticket(), sequel));
    }

    async fn ask(&mut self, id: QueueId, op: Op) {
        self.drive(id, |queue, effects| {
            queue.handle(client(), op, NOW, effects)
        })
        .await;
    }

    async fn drive(&mut self, id: QueueId, input: impl FnOnce(&mut Queue, &mut Effects)) {
        let (Some((_, queue)), mut effects) = (self.queues.get_mut(&id), Effects::new()) else {
            return;
        };
        input(queue, &mut effects);
        queue.advance(NOW, &mut WorkBudget::for_turn(), &mut effects);
        let mut dead_letters = Vec::new();
        while let Some(DeadMessage { seq, reason, .. }) = queue.next_dead_letter() {
            queue.mark_dead_letter_sent();
            dead_letters.push((seq, reason));
        }
        for effect in effects {
            match effect {
                Effect::Hand(it) => self.unacked.push((
                    id,
                    it.seq,
                    number_of(&read(&self.store, id.0, it.seq.0).await),
                )),
                Effect::Remove(seq) => self.store.remove(id, seq),
                Effect::Record(seq, returns) => self.store.set_returns(id, seq, returns),
                Effect::Tell(..)
                | Effect::TellWhenSynced(..)
                | Effect::Delete
                | Effect::Drained => {}
            }
        }
        for (seq, reason) in dead_letters {
            let number = number_of(&read(&self.store, id.0, seq.0).await);
            let vhost = self.catalog.vhost("/").unwrap();
            let target = vhost.queue(DEAD_LETTERS).unwrap().queue.id;
            self.enqueue(target, number, Sequel::Forwarded(id, seq, reason));
        }
    }
}

fn client() -> Client {
    ConnectionId {
        shard: ShardId(0),
        serial: 1,
    }
    .into()
}

fn message(number: u64) -> Vec<u8> {
    [
        &number.to_le_bytes()[..],
        &body(number, (number * 997 % 4000) as usize),
    ]
    .concat()
}

fn number_of(bytes: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == message(number), "message {number} is not whole");
    number
}
