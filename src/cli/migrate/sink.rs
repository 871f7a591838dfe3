//! Puts messages into one queue of the new broker, and never more than its length limits allow.

use std::rc::Rc;
use std::time::Duration;

use hyper::Method;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::broker::Broker;
use super::survey::{Queue, QueueKey};
use crate::base::Error;
use crate::base::ErrorKind;
use crate::bridges::end::End;
use crate::bridges::fit_name;
use crate::catalog::IfUnroutable;
use crate::cli::ctl::client::Request;
use crate::cli::ctl::failure::{Failure, Result, Status};
use crate::client::{Appended, Call, ExchangeDeclaration, Room};
use crate::message::{Message, TableView};
use crate::protocols::amqp091::write_publish;

/// Of the exchanges that lead to single queues on a RabbitMQ.
pub(super) const EXCHANGE_PREFIX: &str = "lepus.migrate.";

const CONFIRM_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) enum Sink {
    /// Lepus takes messages over HTTP, with the exchange and the key that they had.
    Lepus(QueueKey),
    RabbitMq(Box<AmqpSink>),
}

/// RabbitMQ takes a message only through an exchange. A fanout of the queue's own keeps its key.
pub(super) struct AmqpSink {
    end: End,
    wake: Rc<Notify>,
    queue: String,
    exchange: String,
    limits: Room,
    /// The most bytes that can be ready. RabbitMQ tells only the count at once.
    ready_bytes_bound: u64,
    published_count: u64,
}

impl Sink {
    pub(super) async fn open(new: &Broker, queue: &Queue) -> Result<Self> {
        if new.is_lepus() {
            return Ok(Self::Lepus(queue.key.clone()));
        }
        Ok(Self::RabbitMq(Box::new(AmqpSink::open(new, queue).await?)))
    }

    /// With no messages it only asks for the room. After an error, open the sink again.
    pub(super) async fn append(
        &mut self,
        new: &Broker,
        messages: &[Message<'_>],
    ) -> Result<Appended> {
        let key = match self {
            Self::Lepus(key) => key,
            Self::RabbitMq(sink) => return sink.append(messages).await.map_err(on_new_broker),
        };
        let mut frames = Vec::new();
        for message in messages {
            write_publish(message, &mut frames);
        }
        let request = Request::new(Method::POST, &["queues", &key.vhost, &key.name, "append"]);
        let answer = new.post(request.body(frames)).await?;
        serde_json::from_value(answer)
            .map_err(|_| Status::Other.because("the new broker's answer makes no sense"))
    }

    /// Uses the queue, if it can be reached, so that its time without use starts again.
    pub(super) async fn touch(new: &Broker, key: &QueueKey) {
        if new.is_lepus() {
            _ = Self::Lepus(key.clone()).append(new, &[]).await;
        } else if let Ok(end) = new.connect(&key.vhost, Rc::default()).await {
            _ = end.count_ready(&key.name).await;
            end.close().await;
        }
    }

    pub(super) async fn close(self) {
        if let Self::RabbitMq(sink) = self {
            _ = sink.end.delete_exchange(&sink.exchange).await;
            sink.end.close().await;
        }
    }
}

impl AmqpSink {
    async fn open(new: &Broker, queue: &Queue) -> Result<Self> {
        let QueueKey { vhost, name } = &queue.key;
        // RabbitMQ shows a new queue's policy late, so the old broker's limits count too.
        let own = Queue::read(&new.get(&["queues", vhost, name]).await?).limits;
        let lower = |one: Option<u64>, other| one.into_iter().chain(other).min();
        let wake = Rc::<Notify>::default();
        let sink = Self {
            end: new.connect(vhost, wake.clone()).await?,
            wake,
            queue: name.clone(),
            exchange: fit_name(format!("{EXCHANGE_PREFIX}{name}")),
            limits: Room {
                count: lower(own.count, queue.limits.count),
                bytes: lower(own.bytes, queue.limits.bytes),
            },
            ready_bytes_bound: u64::MAX,
            published_count: 0,
        };
        sink.declare_exchange().await.map_err(on_new_broker)?;
        Ok(sink)
    }

    async fn declare_exchange(&self) -> std::result::Result<(), Error> {
        let declaration = ExchangeDeclaration {
            name: &self.exchange,
            kind: "fanout",
            durable: false,
            auto_delete: true,
            internal: false,
            arguments: TableView::EMPTY,
        };
        self.end.call(Call::DeclareExchange(declaration)).await?;
        self.end.bind_queue(&self.queue, &self.exchange, "").await?;
        self.end.select_confirms().await
    }

    async fn append(&mut self, messages: &[Message<'_>]) -> std::result::Result<Appended, Error> {
        let ready_count = self.end.count_ready(&self.queue).await?;
        if ready_count == 0 {
            self.ready_bytes_bound = 0;
        }
        let mut room = Room {
            count: self
                .limits
                .count
                .map(|max| max.saturating_sub(ready_count.into())),
            bytes: self
                .limits
                .bytes
                .map(|max| max.saturating_sub(self.ready_bytes_bound)),
        };
        let mut outcomes = Vec::new();
        for message in messages
            .iter()
            .take_while(|message| room.take(message.body.len()))
        {
            self.end
                .publish(&self.addressed(*message), IfUnroutable::Return);
            self.ready_bytes_bound = self
                .ready_bytes_bound
                .saturating_add(message.body.len() as u64);
            outcomes.push(None);
        }
        self.end.flush();
        self.await_confirms(&mut outcomes).await?;
        self.published_count += outcomes.len() as u64;
        Ok(Appended {
            accepted: outcomes.into_iter().flatten().collect(),
            room,
            was_empty: ready_count == 0,
        })
    }

    fn addressed<'a>(&'a self, message: Message<'a>) -> Message<'a> {
        let has_cc = message
            .decoded_properties()
            .headers
            .is_some_and(|it| it.get("CC").is_some());
        let names_only_this_queue =
            message.exchange.is_empty() && message.routing_key == self.queue.as_bytes() && !has_cc;
        if names_only_this_queue {
            return message;
        }
        Message {
            exchange: &self.exchange,
            ..message
        }
    }

    async fn await_confirms(
        &self,
        outcomes: &mut [Option<bool>],
    ) -> std::result::Result<(), Error> {
        loop {
            while let Some(confirm) = self.end.next_confirm() {
                let end = (confirm.number.saturating_sub(self.published_count) as usize)
                    .min(outcomes.len());
                let start = if confirm.is_cumulative {
                    0
                } else {
                    end.saturating_sub(1)
                };
                for outcome in &mut outcomes[start..end] {
                    outcome.get_or_insert(confirm.is_accepted);
                }
            }
            if outcomes.iter().all(Option::is_some) {
                return Ok(());
            }
            self.end.check()?;
            // A broker with an alarm will take what has been sent, so to send it again would repeat it.
            if timeout(CONFIRM_TIMEOUT, self.wake.notified())
                .await
                .is_err()
                && !self.end.is_blocked()
            {
                return Err(Error::new(ErrorKind::Unavailable, "it does not confirm"));
            }
        }
    }
}

fn on_new_broker(error: Error) -> Failure {
    Status::Unavailable.because(format!("the new broker: {error}"))
}
