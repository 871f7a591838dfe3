//! Consumers. During the faults they requeue, dawdle, cancel and die. Afterwards they stay
//! subscribed and take everything.

use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Table, Value};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Delivery, Event, Failure, Reply, Result};
use super::{Environment, Phase};
use crate::audit::{MessageId, Observer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    /// Acknowledges each message, sooner or later.
    Work,
    /// The same, but only once the faults are over.
    WorkLater,
    AckAutomatically,
    /// Sends each message to the dead-letter exchange.
    Reject,
    /// Requeues each message, until it is over the delivery limit.
    Requeue,
}

#[derive(Clone, Debug)]
pub struct Consumer {
    pub queue: String,
    /// What the audit calls the place that it consumes for.
    pub destination: String,
    pub habit: Habit,
}

/// One channel's consuming.
struct Session<'a> {
    env: &'a Environment,
    consumer: &'a Consumer,
    connection: &'a mut Connection,
    observer: Observer,
    prefetch: u16,
    is_transactional: bool,
    /// The unacknowledged deliveries with their tags, oldest first.
    held: Vec<(u64, MessageId)>,
    last_tag: u64,
}

/// Counts a consumer in the audit for as long as its client believes that it is subscribed.
struct Subscription<'a> {
    env: &'a Environment,
    queue: &'a str,
}

impl Consumer {
    pub async fn run(self, env: Rc<Environment>) {
        let first_phase = match self.habit {
            Habit::WorkLater => Phase::Drain,
            _ => Phase::Faults,
        };
        env.until(|| env.has_reached(first_phase)).await;
        while !env.has_reached(Phase::Leave) {
            if let Ok(mut connection) = Connection::open(&env, env.any_node()).await {
                let result = Session::new(&env, &self, &mut connection).run().await;
                match env.number(0..4) {
                    _ if result.is_err() => {}
                    0 => drop(connection),
                    1 if connection.has_heartbeats() => connection.vanish(),
                    _ => _ = connection.close().await,
                }
            }
            env.sleep(env.millis(20..1_000)).await;
        }
    }
}

impl<'a> Session<'a> {
    fn new(env: &'a Environment, consumer: &'a Consumer, connection: &'a mut Connection) -> Self {
        let has_faults = !env.has_reached(Phase::Drain);
        Self {
            env,
            consumer,
            connection,
            observer: Observer::new(&consumer.destination, env.now()),
            prefetch: env.pick(if has_faults { &[0, 1, 3, 20] } else { &[0, 20] }),
            is_transactional: has_faults && consumer.habit == Habit::Work && env.chance(0.2),
            held: Vec::new(),
            last_tag: 0,
        }
    }

    async fn run(mut self) -> Result {
        // Some consumers last to the end, so that one which the broker has forgotten is noticed.
        let lifetime = self.env.millis(1_000..30_000) * self.env.pick(&[1, 1, 100]);
        let end = self.env.now() + lifetime;
        if self.is_transactional {
            self.connection.call(Method::TxSelect).await?;
        }
        match self.env.chance(0.15) {
            true => self.poll(end).await,
            false => self.subscribe(end).await,
        }
    }

    async fn poll(&mut self, end: Duration) -> Result {
        self.prefetch = 0;
        while self.env.now() < end && !self.env.has_reached(Phase::Drain) {
            let get = Method::BasicGet {
                queue: &self.consumer.queue,
                no_ack: self.no_ack(),
            };
            match self.connection.call(get).await? {
                Reply::Got(delivery) => self.receive(delivery),
                _ => self.connection.idle(self.env.millis(50..500)).await?,
            }
            self.settle().await?;
        }
        Ok(())
    }

    async fn subscribe(&mut self, end: Duration) -> Result {
        let env = self.env;
        let queue = &self.consumer.queue;
        let qos = Method::BasicQos {
            prefetch_size: 0,
            prefetch_count: self.prefetch,
            // A quorum queue refuses a prefetch for the whole channel.
            global: queue.ends_with("classic") && env.chance(0.3),
        };
        self.connection.call(qos).await?;
        let arguments = Table::from([("x-priority", Value::I32(env.pick(&[0, 0, 5])))]);
        self.connection
            .consume(queue, self.no_ack(), &arguments)
            .await?;
        let subscription = Subscription::new(env, queue);

        while !env.has_reached(Phase::Leave) && (env.now() < end || env.has_reached(Phase::Drain)) {
            let first = self.connection.next_event(env.millis(50..300)).await?;
            for event in first.into_iter().chain(self.connection.take_events()) {
                match event {
                    Event::Deliver(delivery) => self.receive(delivery),
                    Event::Cancel => return Err(Failure::Lost),
                    _ => panic!("a consumer got {event:?}"),
                }
            }
            if !env.has_reached(Phase::Drain) && env.chance(0.02) {
                // It does not even read its socket.
                env.sleep(env.millis(100..3_000)).await;
            }
            if env.has_reached(Phase::Drain) || env.chance(0.7) {
                self.settle().await?;
            }
        }
        drop(subscription);
        if env.chance(0.5) {
            let cancel = Method::BasicCancel {
                consumer_tag: queue.as_bytes(),
                nowait: false,
            };
            self.connection.call(cancel).await?;
        }
        Ok(())
    }

    fn no_ack(&self) -> bool {
        self.consumer.habit == Habit::AckAutomatically
    }

    fn receive(&mut self, delivery: Delivery) {
        assert_eq!(delivery.tag, self.last_tag + 1, "delivery tags count up");
        self.last_tag = delivery.tag;
        let mut audit = self.env.audit();
        let id = match self.consumer.habit {
            Habit::Reject | Habit::Requeue => audit.identify(&delivery.body),
            _ => audit.observe(
                &mut self.observer,
                &delivery.body,
                delivery.is_redelivered,
                self.env.now(),
            ),
        };
        if !self.no_ack() {
            self.held.push((delivery.tag, id));
        }
        // After a failover the new leader knows nothing of what the consumer still holds.
        let may_fail_over = self.env.plan.node_count > 1;
        assert!(
            may_fail_over || self.prefetch == 0 || self.held.len() <= self.prefetch.into(),
            "a consumer of {} holds more than its prefetch",
            self.consumer.queue
        );
    }

    async fn settle(&mut self) -> Result {
        let env = self.env;
        let held = std::mem::take(&mut self.held);
        let Some(&(last_tag, _)) = held.last() else {
            return Ok(());
        };
        let is_fickle = !env.has_reached(Phase::Drain) && env.chance(0.15);
        let requeue = self.consumer.habit != Habit::Reject;
        if is_fickle || matches!(self.consumer.habit, Habit::Reject | Habit::Requeue) {
            self.refuse(&held, requeue).await?;
            return self.commit().await;
        }

        if env.chance(0.5) {
            self.connection.send(Method::BasicAck {
                delivery_tag: last_tag,
                multiple: true,
            });
        } else {
            for &(delivery_tag, _) in held.iter().rev() {
                self.connection.send(Method::BasicAck {
                    delivery_tag,
                    multiple: false,
                });
            }
        }
        for &(_, id) in &held {
            env.audit().ack(id, &self.consumer.destination);
        }
        self.commit().await?;
        if self.is_transactional {
            for &(_, id) in &held {
                env.audit()
                    .commit_ack(id, &self.consumer.destination, env.now());
            }
        }
        Ok(())
    }

    async fn refuse(&mut self, held: &[(u64, MessageId)], requeue: bool) -> Result {
        for &(delivery_tag, _) in held {
            self.connection.send(match self.env.chance(0.5) {
                true => Method::BasicReject {
                    delivery_tag,
                    requeue,
                },
                false => Method::BasicNack {
                    delivery_tag,
                    multiple: false,
                    requeue,
                },
            });
        }
        let pause_ms = match self.env.has_reached(Phase::Drain) {
            true => 2..10,
            false => 10..100,
        };
        self.connection.idle(self.env.millis(pause_ms)).await
    }

    async fn commit(&mut self) -> Result {
        if self.is_transactional {
            self.connection.call(Method::TxCommit).await?;
        }
        Ok(())
    }
}

impl<'a> Subscription<'a> {
    fn new(env: &'a Environment, queue: &'a str) -> Self {
        *env.audit().consumer_counts.entry(queue.into()).or_default() += 1;
        Self { env, queue }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        if let Some(count) = self.env.audit().consumer_counts.get_mut(self.queue) {
            *count -= 1;
        }
    }
}
