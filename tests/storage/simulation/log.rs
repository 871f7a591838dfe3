//! The store against a plain model of it: runs, fan-out, transient messages, stragglers, delivery
//! states and dropped queues.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::pending;
use lepus::base::{QueueId, Seq};
use lepus::message::{DeliveryState, Meta};
use lepus::runtime::disk::Disk;
use lepus::storage::{Lsn, Recovered, ScrubOptions, Store, Target};

use super::World;
use super::rot::Rot;
use crate::client::{body, publish, sync, try_read, until};
use crate::fake_disk::FakeDisk;
use crate::scheduler::{self, until_idle};

type Log = Store<FakeDisk>;

/// Every action has a step number. An action is confirmed once an LSN that was taken after it is
/// synced.
#[derive(Default)]
struct Model {
    step: u64,
    /// The last step that is confirmed.
    confirmed: u64,
    /// Each with the step at which it was taken.
    unsynced_lsns: VecDeque<(Lsn, u64)>,
    queues: [u64; 4],
    live: BTreeMap<Key, Message>,
    /// The messages removed in this run, each with the step of its removal.
    removed: BTreeMap<Key, (u64, Message)>,
    /// `None` on a disk that does not rot.
    rot: Option<Rot>,
    /// On a full disk a replaced body waits for room, and this model's reads would wait with it.
    has_room_to_repair: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    queue: u64,
    /// The step at which the message was appended.
    seq: u64,
}

#[derive(Clone)]
struct Message {
    bytes: usize,
    durable: bool,
    /// The steps at which its delivery state was set. Each state has its step as its count.
    requeue_steps: Vec<u64>,
}

pub fn simulate(world: World) {
    simulate_runs(world, None);
}

pub fn simulate_with_rot(mut world: World) {
    world.options.scrub = Some(ScrubOptions {
        bytes_per_second: 4 << 20,
        interval: Duration::from_millis(700),
        start_count: world.random.u32(..),
    });
    simulate_runs(world, Some(Rot::default()));
}

fn simulate_runs(mut world: World, rot: Option<Rot>) {
    let mut model = Model {
        rot,
        has_room_to_repair: !world.has_small_disk(),
        queues: [0, 1, 2, 3],
        step: 4,
        ..Model::default()
    };
    for _ in 0..world.random.u8(3..7) {
        world.begin_run();
        let mut random = world.random.fork();
        let disk = world.disk.clone();
        run_once(&mut world, &mut model, async |store, model| {
            model.work(store, &disk, &mut random).await
        });
    }
    world.begin_last_run();
    // The scrub's timer would keep the store from ever being idle.
    world.options.scrub = None;
    let disk = world.disk.clone();
    let has_small_disk = world.has_small_disk();
    let segment_bytes = world.options.segment_bytes;
    let mut has_finished = false;
    run_once(&mut world, &mut model, async |store, model| {
        if !has_small_disk {
            until_idle().await;
            while model.resolve_damage(store) {
                until_idle().await;
            }
            let live_bytes: BTreeMap<_, _> = model
                .live
                .iter()
                .map(|(key, message)| (key.seq, message.bytes + 32))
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
        until_idle().await;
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

/// One run of the store, from recovery to whatever ends it.
fn run_once(world: &mut World, model: &mut Model, work: impl AsyncFnOnce(&Log, &mut Model)) {
    let disk = world.disk.clone();
    let queues = model.queues;
    let open = Store::open(disk.clone(), world.options.clone(), |queue| {
        queues.contains(&queue.0)
    });
    let (store, recovered) = match scheduler::run(&disk, open, pending()) {
        Some(Ok(opened)) => opened,
        ended => return world.end_run(ended.and_then(Result::err)),
    };
    model.check(recovered);
    let client = async {
        work(&store, model).await;
        store.close();
        pending().await
    };
    let ended = scheduler::run(&disk, store.run(), client);
    model.confirm(&store);
    // A clean stop syncs everything, unless the disk is full.
    if matches!(ended, Some(Ok(()))) && !world.has_small_disk() {
        model.confirmed = model.step;
    }
    world.end_run(ended.and_then(Result::err));
}

impl Model {
    /// Compares what came back with what was promised, and from then on holds the store to what
    /// came back.
    fn check(&mut self, recovered: HashMap<QueueId, Recovered>) {
        let mut found = BTreeMap::new();
        for (queue, recovered) in &recovered {
            for (seq, meta) in recovered.messages.iter() {
                let key = Key {
                    queue: queue.0,
                    seq: seq.0,
                };
                let unconfirmed_removal = self
                    .removed
                    .get(&key)
                    .filter(|(step, _)| *step > self.confirmed)
                    .map(|(_, message)| message);
                let message = self
                    .live
                    .get(&key)
                    .or(unconfirmed_removal)
                    .unwrap_or_else(|| panic!("{key:?} must not be here"));
                assert!(
                    message.durable
                        && self.queues.contains(&queue.0)
                        && meta == Meta::new(message.bytes, 0)
                );
                let found_step = recovered
                    .delivery_states
                    .get(seq)
                    .map(|state| u64::from(state.count));
                let mut steps = message.requeue_steps.iter().copied();
                let last_confirmed_step = steps.rfind(|&step| step <= self.confirmed);
                assert!(found_step >= last_confirmed_step);
                assert!(found_step.is_none_or(|step| message.requeue_steps.contains(&step)));
                found.insert(
                    key,
                    Message {
                        requeue_steps: found_step.into_iter().collect(),
                        ..*message
                    },
                );
            }
        }
        for (key, message) in &self.live {
            assert!(
                !message.durable || key.seq > self.confirmed || found.contains_key(key),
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
        let append_share = random.u8(25..60);
        let max_bytes = [40, 3000, 9000][random.usize(..3)];
        for _ in 0..random.u32(50..700) {
            self.step += 1;
            let queue = self.queues[random.usize(..4)];
            let from = if random.bool() {
                0
            } else {
                random.u64(..self.step)
            };
            let candidates = Key { queue, seq: from }..=Key {
                queue,
                seq: u64::MAX,
            };
            let message = self.live.range(candidates).next().map(|(&key, _)| key);
            match (random.u8(..100), message) {
                (share, _) if share < append_share && !store.is_congested() => {
                    let bytes = if random.u8(..150) == 0 {
                        random.usize(..150_000)
                    } else {
                        random.usize(..max_bytes)
                    };
                    let sizes = match random.u8(..24) {
                        0 => vec![random.usize(..100); random.usize(2..150)],
                        1 => (0..random.u8(2..80)).map(|_| random.usize(..200)).collect(),
                        _ => vec![bytes],
                    };
                    self.append(store, &sizes, random);
                }
                (..68, Some(key)) => self.remove(store, key),
                (68..72, Some(key)) => self.remove_range(store, key, random.u64(..120)),
                (72..78, Some(key)) => self.read(store, key).await,
                (78..81, Some(key)) => self.requeue(store, key),
                (81..83, Some(key)) => {
                    let keys = self.live_keys_from(key, random.u64(..200));
                    for key in keys.into_iter().step_by(random.usize(1..3)) {
                        self.requeue(store, key);
                    }
                }
                (83..90, _) => self
                    .unsynced_lsns
                    .push_back((store.request_sync(), self.step)),
                (91..94, _) if let Some(rot) = &mut self.rot => {
                    rot.damage_one_frame(&mut disk.device(), random);
                }
                (94, _) if self.rot.is_some() => {
                    self.resolve_damage(store);
                }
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
                self.live.retain(|key, _| key.queue != queue);
                self.queues = self
                    .queues
                    .map(|other| if other == queue { self.step } else { other });
            }
            1 | 2 => {
                let all_but_stragglers = self
                    .live
                    .keys()
                    .filter(|key| key.seq % 7 != 0)
                    .copied()
                    .collect::<Vec<_>>();
                for key in all_but_stragglers {
                    self.remove(store, key);
                }
            }
            3 => store.shrink_cache(),
            _ => disk.sleep(Duration::from_millis(1200)).await,
        }
    }

    /// Appends a run with a message of each size. Each message takes a step.
    fn append(&mut self, store: &Log, sizes: &[usize], random: &mut Rng) {
        let first = random.usize(..4);
        let count = if random.u8(..4) == 0 {
            random.usize(2..=4)
        } else {
            1
        };
        let queues = self.queues.into_iter().cycle().skip(first).take(count);
        let target = |queue| Target {
            queue: QueueId(queue),
            seq: Seq(self.step),
            durable: random.u8(..4) != 0,
        };
        let targets: Vec<_> = queues.map(target).collect();
        let bodies: Vec<_> = (self.step..)
            .zip(sizes)
            .map(|(seq, &bytes)| body(seq, bytes))
            .collect();
        let messages = bodies
            .iter()
            .map(|body| (&body[..], Meta::new(body.len(), 0)));
        if random.bool() {
            store.append_run(messages, &targets);
        } else {
            for (index, (body, meta)) in messages.enumerate() {
                let own: Vec<_> = targets.iter().map(|target| target.after(index)).collect();
                store.append(body, meta, &own);
            }
        }
        for (seq, &bytes) in (self.step..).zip(sizes) {
            for target in &targets {
                let queue = target.queue.0;
                let message = Message {
                    bytes,
                    durable: target.durable,
                    requeue_steps: Vec::new(),
                };
                self.live.insert(Key { queue, seq }, message);
            }
            self.step = seq;
        }
    }

    /// The live messages among `count` sequence numbers of a queue.
    fn live_keys_from(&self, first: Key, count: u64) -> Vec<Key> {
        let end = Key {
            seq: first.seq + count,
            ..first
        };
        self.live.range(first..end).map(|(&key, _)| key).collect()
    }

    fn requeue(&mut self, store: &Log, key: Key) {
        let state = DeliveryState {
            count: self.step as u32,
            ..DeliveryState::default()
        };
        store.save_delivery_state(QueueId(key.queue), Seq(key.seq), state);
        let message = self.live.get_mut(&key).unwrap();
        message.requeue_steps.push(self.step);
    }

    async fn read(&self, store: &Log, key: Key) {
        match try_read(store, key.queue, key.seq).await {
            Some(read) => assert!(
                read == body(key.seq, self.live[&key].bytes),
                "{key:?} has changed"
            ),
            None => self.assert_rotten(key),
        }
    }

    fn assert_rotten(&self, key: Key) {
        let is_rotten = |rot: &Rot| rot.seqs.contains(&key.seq);
        assert!(self.rot.as_ref().is_some_and(is_rotten), "{key:?} is whole");
    }

    /// Replaces or removes each damaged message, and returns whether there were any.
    fn resolve_damage(&mut self, store: &Log) -> bool {
        let mut found_any = false;
        for queue in self.queues {
            for seq in store.damaged(QueueId(queue), usize::MAX) {
                let key = Key { queue, seq: seq.0 };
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

    fn remove(&mut self, store: &Log, key: Key) {
        store.remove(QueueId(key.queue), Seq(key.seq));
        self.record_removal(key);
    }

    fn remove_range(&mut self, store: &Log, first: Key, count: u64) {
        let seqs = Seq(first.seq)..Seq(first.seq + count);
        store.remove_range(QueueId(first.queue), seqs);
        for key in self.live_keys_from(first, count) {
            self.record_removal(key);
        }
    }

    fn record_removal(&mut self, key: Key) {
        self.removed
            .insert(key, (self.step, self.live.remove(&key).unwrap()));
    }

    fn confirm(&mut self, store: &Log) {
        while let Some((_, step)) = self
            .unsynced_lsns
            .pop_front_if(|(lsn, _)| *lsn <= store.synced())
        {
            self.confirmed = step;
        }
    }
}
