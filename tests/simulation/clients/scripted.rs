//! The clients of a scenario: one quorum queue, used only when the script says so.

use std::rc::Rc;

use lepus::amqp::{Table, Value};

use super::connection::{Connection, Failure, persist_on};
use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::publisher::{self, Address, Confirm, Publisher};
use super::{Environment, Phase, inspector};

pub const QUEUE: &str = "orders";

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
            let address = Address::of_queue("", QUEUE, QUEUE);
            let publish = async |connection: &mut Connection| match Publisher::new(
                &shared, connection, &address,
            )
            .publish_one()
            .await?
            {
                Confirm::Routed => Ok(()),
                Confirm::Returned | Confirm::Nacked => Err(Failure::Lost),
            };
            persist_on(&shared, Some(node), publish).await;
        });
    }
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
