//! The publisher between real queues and a real catalog. The test plays the targets' logs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::memory::BUDGET_BYTES;
use super::*;
use crate::base::{BootEpoch, Now, QueueId, ShardId};
use crate::catalog::{Binding, Catalog, Command, Defaults, Destination, QueueDef, Routes};
use crate::message::{Event, Message, Meta, Outbox, Request, ShardCounters, Table, Value};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::engine::{Effects, Queue, Stored, WorkBudget};
use crate::routing::RoutingBudget;

const BODY_BYTES: usize = 100_000;

struct Source {
    def: Arc<QueueDef>,
    queue: Queue,
    dead_letters: DeadLetterSource,
}

/// Every message has these bytes, and is always in memory.
struct SameBody(Vec<u8>);

impl BodySource for SameBody {
    fn read<R>(&self, _: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        Some(visit(&self.0))
    }

    fn prefetch(&self, _: impl Iterator<Item = Seq>) {}
}

/// A copy of a dead letter for one target, which has not confirmed it yet.
struct Unconfirmed {
    confirm_number: u64,
    target: QueueId,
}

/// What a shard would lend to its queues.
struct ShardState {
    now: Now,
    catalog: Catalog,
    has_lease: bool,
    outbox: Outbox,
    commands: Vec<crate::queues::Submission>,
    facts: Vec<crate::audit::Fact>,
    routes: Routes,
    routing_budget: RoutingBudget,
    counters: ShardCounters,
}

impl ShardState {
    fn new(shard_count: u16) -> Self {
        Self {
            now: Now::from_millis(1000),
            catalog: Catalog::new(BootEpoch(1), shard_count, Defaults::default()),
            has_lease: true,
            outbox: Outbox::default(),
            commands: Vec::new(),
            facts: Vec::new(),
            routes: Routes::default(),
            routing_budget: RoutingBudget::default(),
            counters: ShardCounters::default(),
        }
    }

    fn context(&mut self) -> QueueContext<'_> {
        QueueContext {
            now: self.now,
            catalog: &self.catalog,
            has_lease: self.has_lease,
            outbox: &mut self.outbox,
            commands: &mut self.commands,
            facts: &mut self.facts,
            routes: &mut self.routes,
            routing_budget: &mut self.routing_budget,
            counters: &self.counters,
        }
    }
}

struct Rig {
    publisher: DeadLetterPublisher,
    shard: ShardState,
    sources: Vec<Source>,
    bodies: SameBody,
    unconfirmed: Vec<Unconfirmed>,
    /// How many copies the last turn put into the outbox.
    copy_count: usize,
}

impl Rig {
    fn new(shard_count: u16) -> Self {
        let mut stored = Vec::new();
        let message = Message {
            properties: &[0, 0],
            body: &[0; BODY_BYTES],
            ..Message::default()
        };
        message.write(&mut stored);
        let mut rig = Self {
            publisher: DeadLetterPublisher::new(ShardId(0)),
            shard: ShardState::new(shard_count),
            sources: Vec::new(),
            bodies: SameBody(stored),
            unconfirmed: Vec::new(),
            copy_count: 0,
        };
        rig.apply(Command::PutVhost {
            name: "/".into(),
            description: None,
            tags: None,
            default_queue_type: None,
            protected: None,
            creator: None,
        });
        rig
    }

    fn apply(&mut self, command: Command) {
        let catalog = &mut self.shard.catalog;
        catalog.apply(&command, &mut Default::default()).unwrap();
    }

    fn declare(&mut self, name: &str, arguments: Table) -> Arc<QueueDef> {
        self.apply(Command::DeclareQueue {
            vhost: "/".into(),
            name: name.into(),
            durable: true,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments,
        });
        let vhost = self.shard.catalog.vhost("/").unwrap();
        vhost.queue(name).unwrap().clone()
    }

    /// Adds a queue in which `count` messages have died.
    fn add_source(&mut self, exchange: &str, key: &str, count: usize) {
        let arguments = Table::from([
            ("x-dead-letter-exchange", Value::from(exchange)),
            ("x-dead-letter-routing-key", Value::from(key)),
            ("x-max-length", Value::I64(0)),
        ]);
        let def = self.declare(&format!("source-{}", self.sources.len()), arguments);
        let now = self.shard.now;
        let mut queue = Queue::new(def.settings.clone(), Stored::default(), Seq(0), now);
        for _ in 0..count {
            queue.enqueue(Meta::new(BODY_BYTES, 16), now, &mut Effects::new());
        }
        let dead_letters = DeadLetterSource::default();
        self.sources.push(Source {
            def,
            queue,
            dead_letters,
        });
    }

    fn turn(&mut self) {
        self.shard.routing_budget.renew();
        let now = self.shard.now;
        let effects = &mut Effects::new();
        for notice in self.publisher.take_notices(&mut self.shard.context()) {
            let mut sources = self.sources.iter_mut();
            let source = sources
                .find(|source| source.def.queue == notice.source)
                .unwrap();
            source
                .dead_letters
                .handle_notice(notice, &mut source.queue, now, effects);
        }
        for source in &mut self.sources {
            let budget = &mut WorkBudget::for_turn();
            source.queue.advance(now, budget, effects);
            let mut context = DeadLetterContext {
                def: &source.def,
                publisher: &mut self.publisher,
                shard: self.shard.context(),
                budget,
            };
            source
                .dead_letters
                .send(&mut source.queue, effects, &self.bodies, &mut context);
        }
        self.copy_count = 0;
        for (_, requests) in self.shard.outbox.take_requests() {
            for (_, request) in requests.iter() {
                let Request::Publish(run) = request else {
                    panic!("dead letters are only published");
                };
                self.copy_count += run.messages.count();
                let targets = run.messages.iter().flat_map(|_| run.targets);
                for (confirm_number, &target) in
                    (run.first_confirm_number.unwrap().get()..).zip(targets)
                {
                    self.unconfirmed.push(Unconfirmed {
                        confirm_number,
                        target,
                    });
                }
            }
        }
    }

    /// Has the targets for which `is_up` holds confirm all that they have been sent. Returns how
    /// many copies that is.
    fn confirm(&mut self, is_up: impl Fn(QueueId) -> bool) -> usize {
        let confirmed = self.unconfirmed.extract_if(.., |copy| is_up(copy.target));
        let mut count = 0;
        for Unconfirmed { confirm_number, .. } in confirmed {
            let event = Event::Confirmed {
                first: confirm_number,
                count: 1,
                accepted: true,
            };
            self.publisher.handle_event(event, &self.shard.context());
            count += 1;
        }
        count
    }

    fn left_in(&self, source: usize) -> u64 {
        self.sources[source].queue.dead_letter_count()
    }
}

#[test]
fn many_queues_with_a_fan_out_stay_within_one_budget_and_take_turns() {
    let mut rig = Rig::new(4);
    for number in 0..4 {
        let name = format!("dead-{number}");
        rig.declare(&name, Table::new());
        rig.apply(Command::Bind(Binding {
            vhost: "/".into(),
            source: "amq.fanout".into(),
            destination: Destination::Queue(name.into()),
            routing_key: Default::default(),
            arguments: Table::new(),
        }));
    }
    for _ in 0..200 {
        rig.add_source("amq.fanout", "", 10);
    }
    let mut confirmed_count = 0;
    for _ in 0..1000 {
        rig.turn();
        assert!((rig.copy_count * BODY_BYTES) as u64 <= BUDGET_BYTES + BODY_BYTES as u64);
        confirmed_count += rig.confirm(|_| true);
        // The first few queues found the budget free, and so had a head start.
        let left: BTreeSet<_> = (10..200).map(|source| rig.left_in(source)).collect();
        let has_starved_one = left.contains(&0) && left.contains(&10);
        assert!(!has_starved_one);
    }
    assert_eq!(confirmed_count, 200 * 10 * 4);
    assert!(rig.publisher.is_idle());
}

#[test]
fn a_target_that_never_confirms_is_sent_a_bounded_amount_and_holds_up_no_other() {
    let mut rig = Rig::new(1);
    let hung = rig.declare("hung", Table::new()).queue.id;
    rig.declare("well", Table::new());
    for _ in 0..50 {
        rig.add_source("", "hung", 20);
    }
    rig.add_source("", "well", 20);
    for _ in 0..200 {
        rig.turn();
        rig.confirm(|target| target != hung);
        rig.shard.now = rig.shard.now + Duration::from_millis(100);
    }
    assert_eq!(rig.left_in(50), 0);
    assert!((rig.unconfirmed.len() * BODY_BYTES) as u64 <= BUDGET_BYTES);

    let mut confirmed_count = 0;
    for _ in 0..200 {
        confirmed_count += rig.confirm(|_| true);
        rig.turn();
        rig.shard.now = rig.shard.now + Duration::from_millis(100);
    }
    assert_eq!(confirmed_count, 50 * 20);
}

#[test]
fn without_a_lease_a_dead_letter_is_neither_routed_nor_dropped() {
    let mut rig = Rig::new(1);
    rig.shard.has_lease = false;
    rig.add_source("", "declared-elsewhere", 3);
    for _ in 0..3 {
        rig.turn();
    }
    assert_eq!((rig.left_in(0), rig.unconfirmed.len()), (3, 0));
    assert!(!rig.publisher.has_work(&rig.shard.context()));

    rig.declare("declared-elsewhere", Table::new());
    rig.shard.has_lease = true;
    assert!(rig.publisher.has_work(&rig.shard.context()));
    for _ in 0..3 {
        rig.turn();
    }
    assert_eq!(rig.unconfirmed.len(), 3);
}

#[test]
fn dead_letters_that_are_expensive_to_route_take_many_turns_and_hold_up_no_others() {
    let mut rig = Rig::new(1);
    let slow = rig.declare("slow", Table::new()).queue.id;
    rig.declare("quick", Table::new());
    for number in 0..256 {
        let words = (0..8).map(|bit| ["#.a.", "#.*."][(number >> bit) & 1]);
        rig.apply(Command::Bind(Binding {
            vhost: "/".into(),
            source: "amq.topic".into(),
            destination: Destination::Queue("slow".into()),
            routing_key: (words.collect::<String>() + "a").into(),
            arguments: Table::new(),
        }));
    }
    rig.add_source("amq.topic", &["a"; 128].join("."), 2);
    rig.add_source("", "quick", 2);
    for _ in 0..5 {
        rig.turn();
    }
    assert_eq!(rig.confirm(|target| target == slow), 0);
    assert_eq!(rig.confirm(|_| true), 2);

    for _ in 0..100 {
        rig.turn();
    }
    assert_eq!(rig.confirm(|target| target == slow), 2);
    rig.turn();
    assert_eq!(rig.left_in(0), 0);
}
