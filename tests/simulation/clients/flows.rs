//! The standing traffic of a run. A flow is an address, the queues behind it, and their publishers
//! and consumers. The seed picks its kind, the type of each queue and their arguments.

use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Table, TableView, Value};
use lepus::protocols::amqp091::codec::Method;

use super::Environment;
use super::connection::{Connection, Result, persist, persist_on};
use super::consumer::{Consumer, Habit};
use super::publisher::{self, Address};
use crate::audit::Promise;

const DELAY: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Straight to a queue, through the default exchange.
    Work,
    /// Through an alternate exchange, a binding between exchanges, and a topic exchange.
    Chain,
    Headers,
    Fanout,
    ConsistentHash,
    /// Nobody consumes until the faults are over.
    Backlog,
    AutomaticAcks,
    Delayed,
    DeadLetters(Death),
}

#[derive(Clone, Copy, Debug)]
enum Death {
    QueueTtl,
    MessageTtl,
    Rejection,
    DeliveryLimit,
    Overflow,
}

const KINDS: [Kind; 15] = [
    Kind::Work,
    Kind::Work,
    Kind::Chain,
    Kind::Headers,
    Kind::Fanout,
    Kind::ConsistentHash,
    Kind::Backlog,
    Kind::AutomaticAcks,
    Kind::Delayed,
    Kind::Delayed,
    Kind::DeadLetters(Death::QueueTtl),
    Kind::DeadLetters(Death::MessageTtl),
    Kind::DeadLetters(Death::Rejection),
    Kind::DeadLetters(Death::DeliveryLimit),
    Kind::DeadLetters(Death::Overflow),
];

/// A flow while it is being set up.
struct Flow<'a> {
    env: &'a Rc<Environment>,
    name: String,
    address: Address,
    promise: Promise,
    consumers: Vec<Consumer>,
    queues: Vec<String>,
}

/// Declares a flow, starts its clients, and returns the names of its queues.
pub async fn start(env: &Rc<Environment>, number: usize) -> Vec<String> {
    let kind = env.pick(&KINDS);
    let name = format!("flow-{number}");
    tracing::info!(name, ?kind, "declaring");
    let mut flow = Flow {
        env,
        address: Address::new(&name, "key"),
        promise: Promise {
            flags_duplicates: true,
            keeps_order: true,
            ..Promise::default()
        },
        name,
        consumers: Vec::new(),
        queues: Vec::new(),
    };
    flow.declare(kind).await;

    flow.address.promise = Rc::new(flow.promise);
    let address = Rc::new(flow.address);
    for _ in 0..env.number(1..3) {
        env.spawn_publisher(publisher::run(env.clone(), address.clone()));
    }
    for consumer in flow.consumers {
        env.spawn(consumer.run(env.clone()));
    }
    flow.queues
}

/// The type of a queue, and the node to declare it on.
pub struct Placement {
    pub is_quorum: bool,
    pub node: Option<usize>,
    pub arguments: Table,
}

impl Placement {
    pub fn choose(env: &Environment) -> Self {
        if !env.chance(env.plan.quorum_share) {
            // The other nodes hold nothing of their own, so they can be replaced.
            let node = env.number(0..env.plan.classic_node_count);
            return Self {
                is_quorum: false,
                node: Some(node),
                arguments: Table::new(),
            };
        }
        let sizes: &[i32] = match env.plan.has_rot {
            true => &[3, 5],
            false => &[1, 2, 2, 3, 3, 3, 5],
        };
        let arguments = Table::from([
            ("x-queue-type", "quorum".into()),
            ("x-quorum-initial-group-size", Value::I32(env.pick(sizes))),
            ("x-delivery-limit", Value::I32(-1)),
        ]);
        Self {
            is_quorum: true,
            node: None,
            arguments,
        }
    }

    pub async fn declare(&self, env: &Rc<Environment>, queue: &str) {
        tracing::info!(queue, ?self.node, ?self.arguments, "declaring");
        let declare = async |connection: &mut Connection| {
            connection.declare_queue(queue, &self.arguments).await
        };
        persist_on(env, self.node, declare).await;
    }
}

impl Flow<'_> {
    async fn declare(&mut self, kind: Kind) {
        let none = Table::new();
        let exchange = self.name.clone();
        let mut habit = Habit::Work;
        match kind {
            Kind::Backlog => habit = Habit::WorkLater,
            Kind::AutomaticAcks => {
                habit = Habit::AckAutomatically;
                self.promise.is_best_effort = true;
                // What was never written to a consumer that has gone is enqueued again, at the
                // tail.
                self.promise.keeps_order = false;
            }
            _ => {}
        }
        let queue = self.add_destination("a", habit).await;
        match kind {
            Kind::Work | Kind::Backlog | Kind::AutomaticAcks => {
                self.address.exchange.clear();
                self.address.key = queue;
            }
            Kind::Chain => self.declare_chain(&queue).await,
            Kind::Headers => {
                self.address.headers = Table::from([("kind", "order".into())]);
                let headers = self.address.headers.clone();
                self.add_exchange(&exchange, "headers", &none).await;
                self.bind(&queue, &exchange, "", &headers).await;
            }
            Kind::Fanout => {
                let second = self.add_destination("b", Habit::Work).await;
                self.add_exchange(&exchange, "fanout", &none).await;
                self.bind(&queue, &exchange, "", &none).await;
                self.bind(&second, &exchange, "", &none).await;
            }
            Kind::ConsistentHash => {
                let second = self.add_queue("b", Placement::choose(self.env)).await;
                self.add_consumers(&second, &queue, Habit::Work);
                self.address.varies_key = true;
                self.add_exchange(&exchange, "x-consistent-hash", &none)
                    .await;
                self.bind(&queue, &exchange, "1", &none).await;
                self.bind(&second, &exchange, "1", &none).await;
            }
            Kind::Delayed => {
                self.pass_through_another_queue();
                self.promise.delay = DELAY;
                self.address.headers = Table::from([("x-delay", millis(DELAY))]);
                let arguments = Table::from([("x-delayed-type", "direct".into())]);
                self.add_exchange(&exchange, "x-delayed-message", &arguments)
                    .await;
                self.bind(&queue, &exchange, "key", &none).await;
            }
            Kind::DeadLetters(death) => self.declare_source(death, &queue).await,
        }
    }

    async fn declare_chain(&mut self, queue: &str) {
        let none = Table::new();
        let [first, second, third] =
            ["", "-alternate", "-topic"].map(|end| self.name.clone() + end);
        let alternate = Table::from([("alternate-exchange", second.as_str().into())]);
        self.add_exchange(&first, "direct", &alternate).await;
        self.add_exchange(&second, "fanout", &none).await;
        self.add_exchange(&third, "topic", &none).await;
        let bind = Method::ExchangeBind {
            destination: &third,
            source: &second,
            routing_key: b"",
            nowait: false,
            arguments: TableView::EMPTY,
        };
        persist(self.env, async |connection| connection.call(bind).await).await;
        self.bind(queue, &third, "#.key", &none).await;
    }

    /// Declares a queue whose messages die, and so reach `target`.
    async fn declare_source(&mut self, death: Death, target: &str) {
        self.pass_through_another_queue();
        let mut placement = Placement::choose(self.env);
        let arguments = &mut placement.arguments;
        arguments.insert("x-dead-letter-exchange", "".into());
        arguments.insert("x-dead-letter-routing-key", target.into());
        // A full target may refuse a dead letter, which only this strategy keeps.
        if self.address.may_be_refused || self.env.chance(0.3) {
            arguments.insert("x-dead-letter-strategy", "at-least-once".into());
        }
        let habit = match death {
            Death::QueueTtl => {
                arguments.insert("x-message-ttl", millis(DELAY));
                self.promise.delay = DELAY;
                None
            }
            Death::MessageTtl => {
                self.address.expiration = Some(DELAY.as_millis().to_string());
                self.promise.delay = DELAY;
                None
            }
            Death::Rejection => Some(Habit::Reject),
            Death::DeliveryLimit => {
                arguments.insert("x-delivery-limit", Value::I32(2));
                Some(Habit::Requeue)
            }
            Death::Overflow => {
                arguments.insert("x-max-length", Value::I32(5));
                Some(Habit::WorkLater)
            }
        };
        let source = self.add_queue("source", placement).await;
        if let Some(habit) = habit {
            self.add_consumers(&source, target, habit);
        }
        self.address.exchange.clear();
        self.address.key = source;
    }

    /// A message that moves between queues may be duplicated by a crash, and loses its place.
    fn pass_through_another_queue(&mut self) {
        self.promise.flags_duplicates = false;
        self.promise.keeps_order = false;
    }

    /// Declares a queue that must get every message, with some of the optional features.
    async fn add_destination(&mut self, suffix: &str, habit: Habit) -> String {
        let env = self.env;
        let mut placement = Placement::choose(env);
        let arguments = &mut placement.arguments;
        if env.chance(0.2) {
            arguments.insert("x-max-priority", Value::I32(9));
            self.address.varies_priority = true;
            self.promise.keeps_order = false;
        }
        if env.chance(0.2) {
            arguments.insert("x-single-active-consumer", Value::Bool(true));
        }
        if env.chance(0.2) {
            arguments.insert("x-delayed-retry-type", "all".into());
            arguments.insert("x-delayed-retry-min", Value::I32(100));
            arguments.insert("x-delayed-retry-max", Value::I32(800));
        }
        if env.chance(0.2) {
            arguments.insert("x-max-length", Value::I32(15));
            arguments.insert("x-overflow", "reject-publish".into());
            self.address.may_be_refused = true;
        }
        let queue = self.add_queue(suffix, placement).await;
        self.promise.destinations.push(queue.clone());
        self.add_consumers(&queue, &queue, habit);
        queue
    }

    async fn add_queue(&mut self, suffix: &str, placement: Placement) -> String {
        let kind = if placement.is_quorum {
            "quorum"
        } else {
            "classic"
        };
        let queue = format!("{}-{suffix}-{kind}", self.name);
        placement.declare(self.env, &queue).await;
        self.queues.push(queue.clone());
        queue
    }

    fn add_consumers(&mut self, queue: &str, destination: &str, habit: Habit) {
        for _ in 0..self.env.number(1..4) {
            self.consumers.push(Consumer {
                queue: queue.into(),
                destination: destination.into(),
                habit,
            });
        }
    }

    async fn add_exchange(&self, exchange: &str, kind: &str, arguments: &Table) {
        let declare = async |connection: &mut Connection| -> Result {
            connection.declare_exchange(exchange, kind, arguments).await
        };
        persist(self.env, declare).await;
    }

    async fn bind(&self, queue: &str, exchange: &str, key: &str, arguments: &Table) {
        let bind = async |connection: &mut Connection| -> Result {
            connection.bind(queue, exchange, key, arguments).await
        };
        persist(self.env, bind).await;
    }
}

fn millis(duration: Duration) -> Value {
    Value::I64(duration.as_millis() as i64)
}
