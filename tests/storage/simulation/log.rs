//! The store against a plain model of it: fan-out, transient messages, stragglers, returns and dropped queues.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::pending;
use lepus::base::{QueueId, Seq};
use lepus::message::{DeliveryState, Meta};
use lepus::runtime::disk::Disk;
use lepus::storage::format::notes::Target;
use lepus::storage::{Lsn, Recovered, ScrubOptions, Store};

use super::World;
use super::rot::Rot;
use crate::client::{body, publish, sync, try_read, until};
use crate::fake_disk::FakeDisk;
use crate::scheduler::{self, stillness};

type Log = Store<FakeDisk>;

/// Every action has a step number. An action is confirmed once a ticket that was taken after it is synced.
#[derive(Default)]
struct Model {
    step: u64,
    confirmed: u64,
    tickets: VecDeque<(Lsn, u64)>,
    queues: [u64; 4],
    /// By queue and sequence number. A message's sequence number in every queue is the step of its append.
    live: BTreeMap<(u64, u64), Message>,
    removed: BTreeMap<(u64, u64), (u64, Message)>,
    /// `None` on a disk that does not rot.
    rot: Option<Rot>,
    /// On a full disk a replaced body waits for room, and this model's reads would wait with it.
    has_room_to_repair: bool,
}

#[derive(Clone)]
struct Message {
    bytes: usize,
    durable: bool,
    /// The steps of its returns. Each return's count is its step.
    returned: Vec<u64>,
}

pub fn simulate(world: World) {
    live_all_lives(world, None);
}

pub fn simulate_with_rot(mut world: World) {
    world.options.scrub = Some(ScrubOptions {
        bytes_per_second: 4 << 20,
        interval: Duration::from_millis(700),
        start_count: world.random.u32(..),
    });
    live_all_lives(world, Some(Rot::default()));
}

fn live_all_lives(mut world: World, rot: Option<Rot>) {
    let mut model = Model {
        rot,
        has_room_to_repair: !world.is_small(),
        queues: [0, 1, 2, 3],
        step: 4,
        ..Model::default()
    };
    for _ in 0..world.random.u8(3..7) {
        world.begin_life();
        let mut random = world.random.fork();
        let disk = world.disk.clone();
        live(&mut world, &mut model, async |store, model| {
            model.work(store, &disk, &mut random).await
        });
    }
    world.begin_last_life();
    // The scrub's timer would keep the store from ever being still.
    world.options.scrub = None;
    let (disk, is_small, segment_bytes) = (
        world.disk.clone(),
        world.is_small(),
        world.options.segment_bytes,
    );
    let mut has_finished = false;
    live(&mut world, &mut model, async |store, model| {
        if !is_small {
            stillness().await;
            while model.resolve_damage(store) {
                stillness().await;
            }
            let live_bytes: BTreeMap<_, _> = model
                .live
                .iter()
                .map(|(&(_, seq), it)| (seq, it.bytes + 32))
                .collect();
            assert!(
                segments_bytes(&disk) <= 2 * live_bytes.values().sum::<usize>() + 8 * segment_bytes
            );
        }
        while let Some((&key, _)) = model.live.first_key_value() {
            model.read(store, key).await;
            model.remove(store, key);
        }
        until(store, || !store.is_congested()).await;
        publish(store, 0, u64::MAX - 1000, 100, true).await;
        sync(store).await;
        stillness().await;
        assert!(
            segments_bytes(&disk) <= 4 * segment_bytes,
            "a drained log gives its space back"
        );
        has_finished = true;
    });
    assert!(has_finished);
}

fn segments_bytes(disk: &FakeDisk) -> usize {
    let files = disk.device().files().into_iter();
    let segments = files.filter(|(name, _)| name.ends_with(".segment"));
    segments.map(|(_, bytes)| bytes as usize).sum()
}

/// One life of the store, from recovery to whatever ends it.
fn live(world: &mut World, model: &mut Model, work: impl AsyncFnOnce(&Log, &mut Model)) {
    let (disk, queues) = (world.disk.clone(), model.queues);
    let open = Store::open(disk.clone(), world.options.clone(), |queue| {
        queues.contains(&queue.0)
    });
    let (store, recovered) = match scheduler::run(&disk, open, pending()) {
        Some(Ok(opened)) => opened,
        ended => return world.end_life(ended.and_then(Result::err)),
    };
    model.check(recovered);
    let client = async {
        work(&store, model).await;
        store.close();
        pending().await
    };
    let ended = scheduler::run(&disk, store.run(), client);
    model.confirm(&store);
    if let (Some(Ok(())), false) = (&ended, world.is_small()) {
        model.confirmed = model.step;
    }
    world.end_life(ended.and_then(Result::err));
}

impl Model {
    /// Compares what came back with what was promised, and from then on holds the store to what came back.
    fn check(&mut self, recovered: HashMap<QueueId, Recovered>) {
        let mut found = BTreeMap::new();
        for (queue, recovered) in &recovered {
            for (seq, meta) in recovered.messages.iter() {
                let key = (queue.0, seq.0);
                let unsure = self
                    .removed
                    .get(&key)
                    .filter(|(step, _)| *step > self.confirmed)
                    .map(|(_, it)| it);
                let message = self
                    .live
                    .get(&key)
                    .or(unsure)
                    .unwrap_or_else(|| panic!("{key:?} must not be here"));
                assert!(
                    message.durable
                        && self.queues.contains(&queue.0)
                        && meta == Meta::new(message.bytes, 0)
                );
                let returned = recovered
                    .returns
                    .get(seq)
                    .map(|returns| u64::from(returns.count));
                assert!(
                    returned
                        >= message
                            .returned
                            .iter()
                            .copied()
                            .rfind(|&step| step <= self.confirmed)
                );
                assert!(returned.is_none_or(|step| message.returned.contains(&step)));
                found.insert(
                    key,
                    Message {
                        returned: returned.into_iter().collect(),
                        ..*message
                    },
                );
            }
        }
        for (key, message) in &self.live {
            assert!(
                !message.durable || key.1 > self.confirmed || found.contains_key(key),
                "{key:?} is lost"
            );
        }
        *self = Self {
            step: self.step,
            confirmed: self.step,
            queues: self.queues,
            live: found,
            rot: self.rot.take(),
            has_room_to_repair: self.has_room_to_repair,
            ..Self::default()
        };
    }

    async fn work(&mut self, store: &Log, disk: &FakeDisk, random: &mut Rng) {
        let (append_share, max_bytes) = (random.u8(25..60), [40, 3000, 9000][random.usize(..3)]);
        for _ in 0..random.u32(50..700) {
            self.step += 1;
            let queue = self.queues[random.usize(..4)];
            let from = if random.bool() {
                0
            } else {
                random.u64(..self.step)
            };
            let message = self
                .live
                .range((queue, from)..(queue + 1, 0))
                .next()
                .map(|(&key, _)| key);
            match (random.u8(..100), message) {
                (share, _) if share < append_share && !store.is_congested() => {
                    let bytes = if random.u8(..150) == 0 {
                        random.usize(..150_000)
                    } else {
                        random.usize(..max_bytes)
                    };
                    self.append(store, bytes, random);
                }
                (..72, Some(key)) => self.remove(store, key),
                (72..78, Some(key)) => self.read(store, key).await,
                (78..83, Some(key)) => {
                    store.set_returns(
                        QueueId(key.0),
                        Seq(key.1),
                        DeliveryState {
                            count: self.step as u32,
                            ..DeliveryState::default()
                        },
                    );
                    self.live.get_mut(&key).unwrap().returned.push(self.step);
                }
                (83..90, _) => self.tickets.push_back((store.lsn(), self.step)),
                (91..94, _) if let Some(rot) = &mut self.rot => {
                    rot.strike(&mut disk.device(), random);
                }
                (94, _) if self.rot.is_some() => _ = self.resolve_damage(store),
                (90, _) => self.do_something_rare(store, queue, disk, random).await,
                _ => disk.sleep(Duration::from_micros(random.u64(..2000))).await,
            }
        }
    }

    async fn do_something_rare(
        &mut self,
        store: &Log,
        queue: u64,
        disk: &FakeDisk,
        random: &mut Rng,
    ) {
        match random.u8(..6) {
            0 => {
                store.drop_queue(QueueId(queue));
                self.live.retain(|key, _| key.0 != queue);
                self.queues = self
                    .queues
                    .map(|other| if other == queue { self.step } else { other });
            }
            1 | 2 => {
                let all_but_stragglers = self
                    .live
                    .keys()
                    .filter(|key| key.1 % 7 != 0)
                    .copied()
                    .collect::<Vec<_>>();
                all_but_stragglers
                    .into_iter()
                    .for_each(|key| self.remove(store, key));
            }
            3 => store.shrink_cache(),
            _ => disk.sleep(Duration::from_millis(1200)).await,
        }
    }

    fn append(&mut self, store: &Log, bytes: usize, random: &mut Rng) {
        let (first, count) = (
            random.usize(..4),
            if random.u8(..4) == 0 {
                random.usize(2..=4)
            } else {
                1
            },
        );
        let queues = self.queues.into_iter().cycle().skip(first).take(count);
        let target = |queue| Target {
            queue: QueueId(queue),
            seq: Seq(self.step),
            durable: random.u8(..4) != 0,
        };
        let targets: Vec<_> = queues.map(target).collect();
        store.append(&body(self.step, bytes), Meta::new(bytes, 0), &targets);
        for Target {
            queue,
            seq,
            durable,
        } in targets
        {
            self.live.insert(
                (queue.0, seq.0),
                Message {
                    bytes,
                    durable,
                    returned: Vec::new(),
                },
            );
        }
    }

    async fn read(&self, store: &Log, key: (u64, u64)) {
        match try_read(store, key.0, key.1).await {
            Some(read) => assert!(
                read == body(key.1, self.live[&key].bytes),
                "{key:?} has changed"
            ),
            None => self.assert_rotten(key),
        }
    }

    fn assert_rotten(&self, key: (u64, u64)) {
        let is_rotten = |rot: &Rot| rot.seqs.contains(&key.1);
        assert!(self.rot.as_ref().is_some_and(is_rotten), "{key:?} is whole");
    }

    /// Replaces or removes each damaged message, and returns whether there were any.
    fn resolve_damage(&mut self, store: &Log) -> bool {
        let mut found_any = false;
        for queue in self.queues {
            for seq in store.damaged(QueueId(queue), usize::MAX) {
                let key = (queue, seq.0);
                self.assert_rotten(key);
                found_any = true;
                let bytes = self.live[&key].bytes;
                if seq.0 % 2 == 0 && self.has_room_to_repair {
                    let meta = Meta::new(bytes, 0);
                    store.replace(QueueId(queue), seq, &body(seq.0, bytes), meta);
                } else {
                    self.remove(store, key);
                }
            }
        }
        found_any
    }

    fn remove(&mut self, store: &Log, key: (u64, u64)) {
        store.remove(QueueId(key.0), Seq(key.1));
        self.removed
            .insert(key, (self.step, self.live.remove(&key).unwrap()));
    }

    fn confirm(&mut self, store: &Log) {
        while let Some((_, step)) = self.tickets.pop_front_if(|(lsn, _)| *lsn <= store.synced()) {
            self.confirmed = step;
        }
    }
}
