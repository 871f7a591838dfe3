//! A consumer with automatic acks that hangs up while its channel waits for another queue. What is
//! published after that must not go to it.

use std::rc::Rc;
use std::time::Duration;

use lepus::message::Table;
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Event, Failure, Result};
use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::publisher::{Address, Publisher};
use super::{Environment, Phase};
use crate::audit::Observer;

const QUEUE: &str = "abandoned";
/// How long a running node may take to notice a hang-up.
const GRACE: Duration = Duration::from_secs(1);

/// Returns the name of its queue. `others` are the queues that the channel may wait for.
pub async fn start(env: &Rc<Environment>, others: &[String]) -> String {
    Placement::choose(env).declare(env, QUEUE).await;
    let consumer = Consumer {
        queue: QUEUE.into(),
        destination: QUEUE.into(),
        habit: Habit::WorkLater,
    };
    env.spawn(consumer.run(env.clone()));
    env.spawn_publisher(run(env.clone(), others.to_vec()));
    QUEUE.into()
}

async fn run(env: Rc<Environment>, others: Vec<String>) {
    env.until(|| env.has_reached(Phase::Faults)).await;
    // Deliveries with automatic acks may be lost with a link or a node. So the queue must be empty
    // whenever this client subscribes, and no earlier subscription may be left anywhere.
    let node = env.any_node();
    while !env.has_reached(Phase::Drain) {
        _ = die_and_publish(&env, node, &others).await;
        env.sleep(env.millis(100..1_000)).await;
    }
}

async fn die_and_publish(env: &Rc<Environment>, node: usize, others: &[String]) -> Result {
    let mut survivor = Connection::open(env, node).await?;
    let mut victim = Connection::open(env, node).await?;
    take_all(env, &mut victim).await?;
    victim.consume(QUEUE, true, &Table::new()).await?;
    victim.idle(env.millis(0..3_000)).await?;
    victim.send(Method::BasicGet {
        queue: &env.pick(others),
        no_ack: false,
    });
    victim.idle(env.millis(2..50)).await?;
    drop(victim);

    let running_time = || env.endpoints.borrow()[node].running_time;
    let noticed_at = running_time() + GRACE;
    while running_time() < noticed_at {
        survivor.idle(Duration::from_millis(100)).await?;
    }
    let address = Address::of_queue("", QUEUE, QUEUE);
    Publisher::new(env, &mut survivor, &address)
        .publish_one()
        .await?;
    Ok(())
}

/// Consumes with acks until every confirmed message of the queue has come.
async fn take_all(env: &Environment, connection: &mut Connection) -> Result {
    let mut observer = Observer::new(QUEUE, env.now());
    connection.consume(QUEUE, false, &Table::new()).await?;
    while env.audit().outstanding().contains_key(QUEUE) {
        match connection.next_event(Duration::from_secs(1)).await? {
            Some(Event::Deliver(delivery)) => {
                let mut audit = env.audit();
                let id = audit.observe(
                    &mut observer,
                    &delivery.body,
                    delivery.is_redelivered,
                    env.now(),
                );
                audit.ack(id, QUEUE);
                connection.send(Method::BasicAck {
                    delivery_tag: delivery.tag,
                    multiple: false,
                });
            }
            None if !env.has_reached(Phase::Drain) => {}
            _ => return Err(Failure::Lost),
        }
    }
    let cancel = Method::BasicCancel {
        consumer_tag: QUEUE.as_bytes(),
        nowait: false,
    };
    connection.call(cancel).await.map(drop)
}
