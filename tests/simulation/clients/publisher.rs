//! Publishers: with confirms, in transactions, or with neither.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Properties, Table};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Event, Failure, Result};
use super::{Environment, Phase};
use crate::audit::{MessageId, Promise, Status};

const MAX_UNCONFIRMED: usize = 40;

/// Where a flow's messages are sent, and what they are like.
#[derive(Debug, Default)]
pub struct Address {
    pub exchange: String,
    pub key: String,
    pub headers: Table,
    pub expiration: Option<String>,
    pub varies_key: bool,
    pub varies_priority: bool,
    /// Whether a queue behind it refuses messages when it is full.
    pub may_be_refused: bool,
    pub promise: Rc<Promise>,
}

/// What the broker said of one publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    Routed,
    Returned,
    Nacked,
}

/// One channel's publishing.
pub struct Publisher<'a> {
    env: &'a Environment,
    connection: &'a mut Connection,
    address: &'a Address,
    session: u64,
    published_count: u64,
    /// By delivery tag, each with the time it was sent.
    unconfirmed: BTreeMap<u64, (MessageId, Duration)>,
}

impl Address {
    pub fn new(exchange: &str, key: &str) -> Self {
        Self {
            exchange: exchange.into(),
            key: key.into(),
            ..Self::default()
        }
    }

    /// An address whose messages must all reach one queue, once.
    pub fn of_queue(exchange: &str, key: &str, queue: &str) -> Self {
        let promise = Promise {
            destinations: vec![queue.into()],
            flags_duplicates: true,
            ..Promise::default()
        };
        Self {
            promise: promise.into(),
            ..Self::new(exchange, key)
        }
    }
}

/// Publishes until the faults are over, and then until one more message has been confirmed.
pub async fn run(env: Rc<Environment>, address: Rc<Address>) {
    env.until(|| env.has_reached(Phase::Faults)).await;
    loop {
        if let Ok(mut connection) = Connection::open(&env, env.any_node()).await {
            let mut publisher = Publisher::new(&env, &mut connection, &address);
            if env.has_reached(Phase::Drain) {
                if let Ok(Confirm::Routed) = publisher.publish_one().await {
                    return;
                }
            } else if publisher.publish_for_a_while().await.is_ok() && env.chance(0.7) {
                _ = connection.close().await;
            }
        }
        env.sleep(env.millis(20..400)).await;
    }
}

impl<'a> Publisher<'a> {
    pub fn new(env: &'a Environment, connection: &'a mut Connection, address: &'a Address) -> Self {
        Self {
            env,
            connection,
            address,
            session: env.audit().new_session(),
            published_count: 0,
            unconfirmed: BTreeMap::new(),
        }
    }

    /// Publishes one persistent message on a new channel, and waits for its confirm.
    pub async fn publish_one(&mut self) -> Result<Confirm> {
        self.connection
            .call(Method::ConfirmSelect { nowait: false })
            .await?;
        let id = self.publish(true);
        let sent_at = self.env.now();
        let mut confirm = Confirm::Routed;
        while self.env.now() < sent_at + self.connection.patience {
            match self.connection.next_event(Duration::from_secs(1)).await? {
                Some(Event::Return) => confirm = Confirm::Returned,
                Some(Event::Confirm { is_ack: false, .. }) => return Ok(Confirm::Nacked),
                Some(Event::Confirm { .. }) => {
                    if confirm == Confirm::Routed {
                        self.env.audit().set_status(id, Status::Confirmed);
                    }
                    return Ok(confirm);
                }
                Some(event) => panic!("a publisher got {event:?}"),
                None => self.connection.check_wait(sent_at, id),
            }
        }
        Err(Failure::OutOfPatience)
    }

    async fn publish_for_a_while(&mut self) -> Result {
        let end = self.env.now() + self.env.millis(2_000..60_000);
        match self.env.number(0..10) {
            0 => self.publish_without_confirms(end).await,
            1 | 2 => self.publish_in_transactions(end).await,
            _ => self.publish_with_confirms(end).await,
        }
    }

    async fn publish_without_confirms(&mut self, end: Duration) -> Result {
        while self.goes_on(end) {
            self.publish(self.env.chance(0.8));
            self.connection.idle(self.pause()).await?;
        }
        Ok(())
    }

    async fn publish_in_transactions(&mut self, end: Duration) -> Result {
        self.connection.call(Method::TxSelect).await?;
        while self.goes_on(end) {
            let count = self.env.number(1..5);
            let ids: Vec<_> = (0..count).map(|_| self.publish(true)).collect();
            let (method, status) = match self.env.chance(0.2) {
                true => (Method::TxRollback, Status::RolledBack),
                false => (Method::TxCommit, Status::Confirmed),
            };
            self.connection.call(method).await?;
            for event in self.connection.take_events() {
                self.handle(event);
            }
            for id in ids {
                self.env.audit().set_status(id, status);
            }
            self.connection.idle(self.pause()).await?;
        }
        Ok(())
    }

    async fn publish_with_confirms(&mut self, end: Duration) -> Result {
        self.connection
            .call(Method::ConfirmSelect { nowait: false })
            .await?;
        while self.goes_on(end) || !self.unconfirmed.is_empty() {
            if self.goes_on(end) && self.unconfirmed.len() < MAX_UNCONFIRMED {
                for _ in 0..self.env.pick(&[1, 1, 1, 2, 3, 12]) {
                    let id = self.publish(self.env.chance(0.9));
                    self.unconfirmed
                        .insert(self.published_count, (id, self.env.now()));
                }
            }
            self.connection.idle(self.pause()).await?;
            for event in self.connection.take_events() {
                self.handle(event);
            }
            if let Some(&(id, sent_at)) = self.unconfirmed.values().next() {
                self.connection.check_wait(sent_at, id);
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        let Event::Confirm {
            tag,
            multiple,
            is_ack,
        } = event
        else {
            panic!("a publisher to {:?} got {event:?}", self.address);
        };
        assert!(
            self.unconfirmed.contains_key(&tag),
            "publish {tag} was answered twice, or before it was sent"
        );
        let first = if multiple { 0 } else { tag };
        for (_, (id, _)) in self.unconfirmed.extract_if(first..=tag, |_, _| true) {
            tracing::trace!(?id, is_ack, "answered");
            if is_ack {
                self.env.audit().set_status(id, Status::Confirmed);
            }
        }
    }

    fn publish(&mut self, is_persistent: bool) -> MessageId {
        let env = self.env;
        let address = self.address;
        let body_bytes = match env.number(0..100) {
            0 => env.number(0..env.plan.largest_body_bytes),
            1..10 => env.number(0..8_000),
            _ => env.number(0..400),
        };
        let id = env.audit().new_message(
            &address.promise,
            self.session,
            body_bytes,
            !is_persistent,
            env.now(),
        );
        let key = match address.varies_key {
            true => id.marker(),
            false => address.key.clone(),
        };
        tracing::trace!(
            ?id,
            node = self.connection.node,
            address.exchange,
            key,
            "publishing"
        );
        let headers = address.headers.encoded();
        let properties = Properties {
            headers: (!address.headers.is_empty()).then(|| headers.view()),
            delivery_mode: Some(if is_persistent { 2 } else { 1 }),
            priority: address.varies_priority.then(|| env.number(0..12) as u8),
            expiration: address.expiration.as_deref().map(str::as_bytes),
            ..Properties::default()
        };
        let body = env.audit().body(id);
        self.connection
            .publish(&address.exchange, &key, &properties, &body);
        self.published_count += 1;
        id
    }

    fn goes_on(&self, end: Duration) -> bool {
        self.env.now() < end && !self.env.has_reached(Phase::Drain)
    }

    /// Now and then it is long enough for a quorum queue to go idle.
    fn pause(&self) -> Duration {
        match self.env.chance(0.02) {
            true => self.env.millis(2_000..6_000),
            false => self.env.millis(2..self.env.plan.longest_pause_ms),
        }
    }
}
