//! Clients that change definitions on one node and rely on the change on another. Whatever a node
//! has answered with ok must be in force on every node from then on.

use std::rc::Rc;

use lepus::message::{Properties, Table, TableView};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Failure, NOT_FOUND, Reply, Result, persist};
use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::publisher::{Address, Confirm, Publisher};
use super::{Environment, Phase};
use crate::audit::{Observer, Promise, Status};

const EXCHANGE: &str = "changing";
const DEAD_LETTERS: &str = "dead-letters";

/// Returns the name of the queue that gets the others' dead letters.
pub async fn start(env: &Rc<Environment>) -> String {
    Placement::choose(env).declare(env, DEAD_LETTERS).await;
    let consumer = Consumer {
        queue: DEAD_LETTERS.into(),
        destination: DEAD_LETTERS.into(),
        habit: Habit::Work,
    };
    env.spawn(consumer.run(env.clone()));
    let declare = async |connection: &mut Connection| {
        connection
            .declare_exchange(EXCHANGE, "direct", &Table::new())
            .await
    };
    persist(env, declare).await;
    for client in 0..3 {
        env.spawn_publisher(run(env.clone(), client));
    }
    DEAD_LETTERS.into()
}

async fn run(env: Rc<Environment>, client: usize) {
    env.until(|| env.has_reached(Phase::Faults)).await;
    let mut round = 0;
    while !env.has_reached(Phase::Drain) {
        round += 1;
        let queue = format!("changing-{client}-{round}");
        let life = QueueLife {
            env: &env,
            address: Address::of_queue(EXCHANGE, &queue, &queue),
            queue,
        };
        life.run().await;
    }
}

/// One queue, from its declaration to its deletion. Each step is taken on a random node.
struct QueueLife<'a> {
    env: &'a Rc<Environment>,
    queue: String,
    address: Address,
}

impl QueueLife<'_> {
    async fn run(&self) {
        let env = self.env;
        let queue = &self.queue;
        let mut placement = Placement::choose(env);
        let has_dead_letters = env.chance(0.5);
        if has_dead_letters {
            placement
                .arguments
                .insert("x-dead-letter-exchange", "".into());
            placement
                .arguments
                .insert("x-dead-letter-routing-key", DEAD_LETTERS.into());
        }
        placement.declare(env, queue).await;
        // A change that failed may yet take effect, and undo a later one. So the first failure ends
        // the changes of the binding.
        let mut is_bound = false;
        for _ in 0..env.number(1..5) {
            if self.set_binding(!is_bound).await.is_err() {
                break;
            }
            is_bound = !is_bound;
            self.check_routing(is_bound).await;
            env.sleep(env.millis(0..2_000)).await;
        }
        self.take_all().await;
        if env.chance(0.3) {
            self.check_purge().await;
        }
        if has_dead_letters {
            _ = self.reject_one().await;
        }
        self.delete().await;
    }

    async fn set_binding(&self, is_bound: bool) -> Result {
        let mut connection = loop {
            match Connection::open(self.env, self.env.any_node()).await {
                Ok(connection) => break connection,
                Err(_) => self.env.sleep(self.env.millis(20..200)).await,
            }
        };
        let queue = &self.queue;
        if is_bound {
            return connection.bind(queue, EXCHANGE, queue, &Table::new()).await;
        }
        let unbind = Method::QueueUnbind {
            queue,
            exchange: EXCHANGE,
            routing_key: queue.as_bytes(),
            arguments: TableView::EMPTY,
        };
        connection.call(unbind).await.map(drop)
    }

    async fn check_routing(&self, is_bound: bool) {
        let env = self.env;
        let Ok(mut connection) = Connection::open(env, env.any_node()).await else {
            return;
        };
        let wrong = if is_bound {
            Confirm::Returned
        } else {
            Confirm::Routed
        };
        let confirm = Publisher::new(env, &mut connection, &self.address)
            .publish_one()
            .await;
        assert!(
            confirm.ok() != Some(wrong),
            "node {} routed by stale definitions: a message for {} was {wrong:?}",
            connection.node,
            self.queue
        );
    }

    /// Gets messages until every confirmed one has come.
    async fn take_all(&self) {
        let env = self.env;
        let queue = &self.queue;
        let take = async |connection: &mut Connection| {
            let mut observer = Observer::new(queue, env.now());
            while env.audit().outstanding().contains_key(queue.as_str()) {
                let get = Method::BasicGet {
                    queue,
                    no_ack: false,
                };
                let Reply::Got(delivery) = connection.call(get).await? else {
                    return Err(Failure::OutOfPatience);
                };
                let id = env.audit().observe(
                    &mut observer,
                    &delivery.body,
                    delivery.is_redelivered,
                    env.now(),
                );
                env.audit().ack(id, queue);
                connection.send(Method::BasicAck {
                    delivery_tag: delivery.tag,
                    multiple: false,
                });
            }
            Ok(())
        };
        persist(env, take).await;
    }

    /// A message that is published after a purge must outlive it, however often it was repeated.
    async fn check_purge(&self) {
        let env = self.env;
        let queue = &self.queue;
        let Ok(mut connection) = Connection::open(env, env.any_node()).await else {
            return;
        };
        let purge = Method::QueuePurge {
            queue,
            nowait: false,
        };
        if let Ok(Reply::Purged) = connection.call(purge).await {
            let address = Address::of_queue("", queue, queue);
            let confirm = Publisher::new(env, &mut connection, &address)
                .publish_one()
                .await;
            assert!(confirm.ok() != Some(Confirm::Returned), "{queue} is gone");
            self.take_all().await;
        }
    }

    /// A rejection that was committed must reach the dead-letter queue, although its own queue is
    /// deleted right afterwards.
    async fn reject_one(&self) -> Result {
        let env = self.env;
        let queue = &self.queue;
        let mut connection = Connection::open(env, env.any_node()).await?;
        let promise = Rc::new(Promise {
            destinations: vec![DEAD_LETTERS.into()],
            ..Promise::default()
        });
        let id = env.audit().new_message(&promise, 0, 100, false, env.now());
        let body = env.audit().body(id);
        let properties = Properties {
            delivery_mode: Some(2),
            ..Properties::default()
        };
        connection.call(Method::TxSelect).await?;
        connection.publish("", queue, &properties, &body);
        connection.call(Method::TxCommit).await?;
        // Messages that were never confirmed may come first.
        while let Reply::Got(delivery) = connection
            .call(Method::BasicGet {
                queue,
                no_ack: false,
            })
            .await?
        {
            if delivery.body == body {
                connection.send(Method::BasicReject {
                    delivery_tag: delivery.tag,
                    requeue: false,
                });
                connection.call(Method::TxCommit).await?;
                env.audit().set_status(id, Status::Confirmed);
                break;
            }
        }
        Ok(())
    }

    async fn delete(&self) {
        let env = self.env;
        let queue = &self.queue;
        let delete = Method::QueueDelete {
            queue,
            if_unused: false,
            if_empty: false,
            nowait: false,
        };
        persist(env, async |connection| connection.call(delete).await).await;
        let is_gone =
            async |connection: &mut Connection| match connection.describe_queue(queue).await {
                Ok(_) => panic!(
                    "{queue} was deleted, and node {} still has it",
                    connection.node
                ),
                Err(Failure::Closed(NOT_FOUND)) => Ok(()),
                Err(failure) => Err(failure),
            };
        persist(env, is_gone).await;
    }
}
