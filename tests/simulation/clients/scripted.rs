//! The clients of a scenario: one quorum queue, used only when the script says so.

use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Table, Value};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Failure, Reply, persist, persist_on};
use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::publisher::{self, Address, Confirm, Publisher};
use super::{Environment, Phase, inspector};
use crate::audit::{Observer, Promise};

pub const QUEUE: &str = "orders";
const DEAD_LETTER_EXCHANGE: &str = "dead";

/// Declares the queue with a replica on every node, and drains it in the end.
pub(super) async fn direct(env: Rc<Environment>) {
    let arguments = Table::from([
        ("x-queue-type", "quorum".into()),
        (
            "x-quorum-initial-group-size",
            Value::I32(env.plan.node_count as i32),
        ),
        ("x-delivery-limit", Value::I32(-1)),
    ]);
    let placement = Placement {
        is_quorum: true,
        node: None,
        arguments,
    };
    placement.declare(&env, QUEUE).await;
    env.spawn(consumer(Habit::WorkLater).run(env.clone()));
    env.phase.set(Phase::Faults);

    env.until(|| env.has_reached(Phase::Drain)).await;
    inspector::await_drained(&env, &[QUEUE.into()]).await;
    env.phase.set(Phase::Leave);
}

/// Publishes `count` messages through `node`, each again and again until it is confirmed.
pub fn publish(env: &Rc<Environment>, node: usize, count: usize) {
    for _ in 0..count {
        let shared = env.clone();
        env.spawn_publisher(async move {
            publish_one(&shared, node, &Address::of_queue("", QUEUE, QUEUE)).await;
        });
    }
}

async fn publish_one(env: &Rc<Environment>, node: usize, address: &Address) {
    let publish = async |connection: &mut Connection| {
        let mut publisher = Publisher::new(env, connection, address);
        match publisher.publish_one().await? {
            Confirm::Routed => Ok(()),
            Confirm::Returned | Confirm::Nacked => Err(Failure::Lost),
        }
    };
    persist_on(env, Some(node), publish).await;
}

/// Leaves a dead letter in a deleted queue of two replicas. It waits for [`route_dead_letters`].
pub async fn delete_pair_with_dead_letter(env: Rc<Environment>) {
    let arguments = Table::from([
        ("x-queue-type", "quorum".into()),
        ("x-quorum-initial-group-size", Value::I32(2)),
        ("x-message-ttl", Value::I32(0)),
        ("x-dead-letter-exchange", DEAD_LETTER_EXCHANGE.into()),
        ("x-dead-letter-strategy", "at-least-once".into()),
    ]);
    let placement = Placement {
        is_quorum: true,
        node: None,
        arguments,
    };
    placement.declare(&env, "pair").await;
    let promise = Promise {
        destinations: vec![QUEUE.into()],
        ..Promise::default()
    };
    let mut address = Address::new("", "pair");
    address.promise = promise.into();
    publish_one(&env, 0, &address).await;
    let delete = Method::QueueDelete {
        queue: "pair",
        if_unused: false,
        if_empty: false,
        nowait: false,
    };
    persist(&env, async |connection| connection.call(delete).await).await;
}

pub async fn route_dead_letters(env: Rc<Environment>) {
    let none = Table::new();
    let route = async |connection: &mut Connection| {
        let exchange = DEAD_LETTER_EXCHANGE;
        connection
            .declare_exchange(exchange, "fanout", &none)
            .await?;
        connection.bind(QUEUE, exchange, "", &none).await
    };
    persist(&env, route).await;
}

/// Has a client of node 1 take a message from a classic queue of node 0, and never acknowledge it.
pub async fn hold_message_of_another_node(env: Rc<Environment>) {
    let queue = declare_classic(&env).await;
    publish_one(&env, 0, &Address::of_queue("", queue, queue)).await;

    let mut connection = Connection::open(&env, 1).await.unwrap();
    let get = Method::BasicGet {
        queue,
        no_ack: false,
    };
    let Ok(Reply::Got(delivery)) = connection.call(get).await else {
        panic!("the message is not in its queue");
    };
    let observer = &mut Observer::new(queue, env.now());
    env.audit()
        .observe(observer, &delivery.body, false, env.now());

    env.clone().spawn(async move {
        while !env.has_reached(Phase::Drain) {
            connection.idle(Duration::from_millis(100)).await.unwrap();
        }
    });
}

/// Publishes a message that must reach the queue only when its TTL has passed in another.
pub async fn publish_with_ttl(env: Rc<Environment>) {
    let ttl = Duration::from_secs(10);
    let arguments = Table::from([
        ("x-message-ttl", Value::I64(ttl.as_millis() as i64)),
        ("x-dead-letter-exchange", "".into()),
        ("x-dead-letter-routing-key", QUEUE.into()),
    ]);
    let placement = Placement {
        is_quorum: false,
        node: Some(0),
        arguments,
    };
    placement.declare(&env, "waiting").await;
    let promise = Promise {
        destinations: vec![QUEUE.into()],
        delay: ttl,
        ..Promise::default()
    };
    let mut address = Address::new("", "waiting");
    address.promise = promise.into();
    publish_one(&env, 0, &address).await;
}

/// Has a consumer with automatic acks hang up during a get, and then publishes to its queue.
pub async fn hang_up_during_get(env: Rc<Environment>) {
    let queue = declare_classic(&env).await;
    let mut victim = Connection::open(&env, 0).await.unwrap();
    victim.consume(queue, true, &Table::new()).await.unwrap();
    victim.send(Method::BasicGet {
        queue: QUEUE,
        no_ack: false,
    });
    victim.idle(Duration::from_millis(100)).await.unwrap();
    drop(victim);
    env.sleep(Duration::from_secs(1)).await;
    publish_one(&env, 0, &Address::of_queue("", queue, queue)).await;

    let describe = async |connection: &mut Connection| connection.describe_queue(queue).await;
    let reply = persist_on(&env, Some(0), describe).await;
    let is_kept = matches!(reply, Reply::Declared { ready: 1, .. });
    assert!(is_kept, "the message went to a dead client: {reply:?}");
}

/// Declares a classic queue on node 0, which is drained in the end. Returns its name.
async fn declare_classic(env: &Rc<Environment>) -> &'static str {
    let queue = "reports";
    let placement = Placement {
        is_quorum: false,
        node: Some(0),
        arguments: Table::new(),
    };
    placement.declare(env, queue).await;
    let consumer = Consumer {
        queue: queue.into(),
        destination: queue.into(),
        habit: Habit::WorkLater,
    };
    env.spawn(consumer.run(env.clone()));
    queue
}

/// Publishes through random nodes until the run ends.
pub fn keep_publishing(env: &Rc<Environment>) {
    let address = Rc::new(Address::of_queue("", QUEUE, QUEUE));
    for _ in 0..env.plan.node_count {
        env.spawn_publisher(publisher::run(env.clone(), address.clone()));
    }
}

pub fn keep_consuming(env: &Rc<Environment>) {
    env.spawn(consumer(Habit::Work).run(env.clone()));
}

fn consumer(habit: Habit) -> Consumer {
    Consumer {
        queue: QUEUE.into(),
        destination: QUEUE.into(),
        habit,
    }
}
