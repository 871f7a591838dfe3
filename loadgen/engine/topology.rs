//! The queues, exchange and bindings of a load, and the routing keys that reach them. It removes
//! only what it made.

use anyhow::{Context, Result, ensure};
use lepus::message::{Table, TableView, Value};
use lepus::protocols::amqp091::codec::{Method, MethodId, ReplyCode};

use super::keys::{Keys, TopicKeys};
use super::spacing::ShardSpacing;
use crate::client::{CHANNEL, Connection, Refusal};
use crate::scenario::{Load, Routing, Settlement, table_of};

pub struct Topology {
    pub load: Load,
    pub queues: Vec<Queue>,
    /// The made-up name of the exchange, and the stem of made-up queue names.
    name: String,
    made_exchange: bool,
}

pub struct Queue {
    pub name: String,
    /// What it held before the run.
    pub initial_messages: u64,
    pub has_other_consumers: bool,
    is_ours: bool,
}

/// Where a publisher sends its messages.
pub struct Route<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    /// Keys to put in the place of `key`.
    pub varying_keys: Option<Keys>,
}

/// What `queue.declare-ok` reports.
#[derive(Clone, Copy, Default)]
pub struct Depth {
    pub messages: u64,
    pub consumers: u32,
}

impl Topology {
    pub fn new(load: Load, name: String) -> Self {
        Self {
            load,
            queues: Vec::new(),
            name,
            made_exchange: false,
        }
    }

    /// After an error or a call of `check_interrupt` that fails, `remove` still knows what was
    /// made.
    pub fn declare(
        &mut self,
        connection: &mut Connection,
        spacing: Option<ShardSpacing>,
        check_interrupt: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let mut spares = Vec::new();
        for index in 0..self.load.queues {
            check_interrupt()?;
            for _ in 0..spacing.map_or(0, |spacing| spacing.spares_before(index)) {
                let name = format!("{}-spare-{}", self.name, spares.len());
                declare(connection, &name, Some(&Table::new()))?;
                spares.push(name);
            }
            let name = self.load.name_of_queue(index, &self.name);
            let queue = self
                .declare_queue(connection, &name)
                .with_context(|| format!("cannot declare the queue '{name}'"))?;
            self.queues.push(queue);
        }
        for name in &spares {
            delete_queue(connection, name)?;
        }
        if self.exchange().is_empty() {
            return Ok(());
        }
        self.declare_exchange(connection)
            .with_context(|| format!("cannot declare the exchange '{}'", self.exchange()))?;
        let binding_count = match self.load.routing {
            _ if self.load.exchange.skip_binding => 0,
            Routing::Topic { bindings, .. } => bindings,
            _ => self.queues.len(),
        };
        for (index, queue) in self.queues.iter().cycle().take(binding_count).enumerate() {
            check_interrupt()?;
            let key = match self.load.routing {
                Routing::Topic { .. } => TopicKeys::pattern(index),
                _ => self.fixed_key(index).into(),
            };
            let bind = Method::QueueBind {
                queue: &queue.name,
                exchange: self.exchange(),
                routing_key: key.as_bytes(),
                nowait: false,
                arguments: TableView::EMPTY,
            };
            connection
                .call(bind, MethodId::QUEUE_BIND_OK)
                .with_context(|| format!("cannot bind the queue '{}'", queue.name))?;
        }
        Ok(())
    }

    /// Empty for the default exchange.
    fn exchange(&self) -> &str {
        match &self.load.exchange.name {
            Some(name) => name,
            None if self.load.routing == Routing::Direct => "",
            None => &self.name,
        }
    }

    /// The key to bind the queue at `index` with, and to publish to it with.
    fn fixed_key(&self, index: usize) -> &str {
        match &self.load.exchange.routing_key {
            Some(key) => key,
            None if self.load.routing == Routing::Fanout || self.queues.is_empty() => "",
            None => &self.queues[index % self.queues.len()].name,
        }
    }

    fn declare_exchange(&mut self, connection: &mut Connection) -> Result<()> {
        let settings = &self.load.exchange;
        let declare = |passive| Method::ExchangeDeclare {
            exchange: self.exchange(),
            kind: (settings.kind.as_deref()).unwrap_or(self.load.routing.exchange_type()),
            passive,
            durable: true,
            auto_delete: false,
            internal: false,
            nowait: false,
            arguments: TableView::EMPTY,
        };
        let exists = settings.name.is_some() && {
            let answer = connection.call(declare(true), MethodId::EXCHANGE_DECLARE_OK);
            unless_not_found(connection, answer)?.is_some()
        };
        if !exists {
            ensure!(
                !settings.skip_binding && !self.queues.is_empty(),
                "it does not exist, and the run would bind nothing to it"
            );
            connection.call(declare(false), MethodId::EXCHANGE_DECLARE_OK)?;
            self.made_exchange = true;
        } else if !settings.predeclared {
            connection
                .call(declare(false), MethodId::EXCHANGE_DECLARE_OK)
                .context("it exists, and only --predeclared uses it as it is")?;
        }
        Ok(())
    }

    fn declare_queue(&self, connection: &mut Connection, name: &str) -> Result<Queue> {
        let existing = if self.load.queue_name.is_some() {
            depth(connection, name)?
        } else {
            None
        };
        if existing.is_none() {
            declare(connection, name, Some(&self.queue_arguments()))?;
        } else if self.load.quorum {
            ensure!(
                may_be_quorum_queue(connection, name)?,
                "it exists, and is not a quorum queue"
            );
        }
        let Depth {
            messages,
            consumers,
        } = existing.unwrap_or_default();
        let has_other_consumers = consumers > 0;
        let is_ours = existing.is_none();
        Ok(Queue {
            name: name.into(),
            initial_messages: messages,
            has_other_consumers,
            is_ours,
        })
    }

    fn queue_arguments(&self) -> Table {
        let load = &self.load;
        let mut arguments = table_of(&load.queue_arguments);
        let mut set_default = |key: &str, value: Value| {
            if !load.queue_arguments.iter().any(|(given, _)| given == key) {
                arguments.insert(key, value);
            }
        };
        if load.quorum {
            set_default("x-queue-type", "quorum".into());
            if load.settlement == Settlement::Requeue {
                set_default("x-delivery-limit", Value::I32(-1));
            }
        } else if load.priorities > 1 {
            set_default("x-max-priority", Value::I32(i32::from(load.priorities) - 1));
        }
        arguments
    }

    /// `publisher` counts channels, across all publishing connections.
    pub fn route(&self, connection: usize, publisher: usize) -> Route<'_> {
        let mut route = Route {
            exchange: self.exchange(),
            key: self.fixed_key(connection).as_bytes(),
            varying_keys: None,
        };
        if let Some(distinct) = self.load.exchange.random_keys {
            route.key = Keys::RANDOM_BLANK;
            route.varying_keys = Some(Keys::Random { distinct });
        } else if let Routing::Topic {
            bindings,
            distinct_keys,
        } = self.load.routing
        {
            let queue = self.load.queues_of(connection).start;
            let own_bindings = (queue..bindings).step_by(self.load.queues);
            let keys = TopicKeys::new(own_bindings, publisher, distinct_keys);
            route.key = TopicKeys::BLANK;
            route.varying_keys = Some(Keys::Topic(keys));
        }
        route
    }

    pub fn has_made_anything(&self) -> bool {
        self.made_exchange || self.queues.iter().any(|queue| queue.is_ours)
    }

    pub fn remove(&self, connection: &mut Connection, keep_queues: bool) -> Result<()> {
        let keeps_exchange = keep_queues && self.load.exchange.name.is_some();
        if self.made_exchange && !keeps_exchange {
            let delete = Method::ExchangeDelete {
                exchange: self.exchange(),
                if_unused: false,
                nowait: false,
            };
            connection.call(delete, MethodId::EXCHANGE_DELETE_OK)?;
        }
        for queue in self
            .queues
            .iter()
            .filter(|queue| queue.is_ours && !keep_queues)
        {
            delete_queue(connection, &queue.name)?;
        }
        Ok(())
    }
}

fn delete_queue(connection: &mut Connection, queue: &str) -> Result<()> {
    let delete = Method::QueueDelete {
        queue,
        if_unused: false,
        if_empty: false,
        nowait: false,
    };
    connection.call(delete, MethodId::QUEUE_DELETE_OK)
}

/// How full a queue is, or `None` if it does not exist.
pub fn depth(connection: &mut Connection, queue: &str) -> Result<Option<Depth>> {
    let answer = declare(connection, queue, None);
    unless_not_found(connection, answer)
}

/// AMQP cannot ask for a queue's type, but a broker that refuses a declare names what differs.
fn may_be_quorum_queue(connection: &mut Connection, queue: &str) -> Result<bool> {
    const SAME_IN_ALL_QUORUM_QUEUES: [&str; 3] = ["'x-queue-type'", "'durable'", "'auto_delete'"];
    let mut arguments = Table::new();
    arguments.insert("x-queue-type", "quorum".into());
    match declare(connection, queue, Some(&arguments)) {
        Err(error) if error.is::<Refusal>() => {
            connection.call(Method::ChannelOpen, MethodId::CHANNEL_OPEN_OK)?;
            let text = error.to_string();
            Ok(!SAME_IN_ALL_QUORUM_QUEUES
                .iter()
                .any(|name| text.contains(name)))
        }
        result => result.map(|_| true),
    }
}

/// Turns a 404 into `None`, and opens the channel that it closed.
fn unless_not_found<T>(connection: &mut Connection, answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if Refusal::is(&error, ReplyCode::NotFound) => connection
            .call(Method::ChannelOpen, MethodId::CHANNEL_OPEN_OK)
            .map(|()| None),
        result => result.map(Some),
    }
}

/// Without arguments, the declare is passive.
fn declare(connection: &mut Connection, queue: &str, arguments: Option<&Table>) -> Result<Depth> {
    Method::QueueDeclare {
        queue,
        passive: arguments.is_none(),
        durable: true,
        exclusive: false,
        auto_delete: false,
        nowait: false,
        arguments: arguments.map(Table::encoded).unwrap_or_default().view(),
    }
    .write(CHANNEL, &mut connection.out);
    connection.wait_for(|reply| match reply {
        Method::QueueDeclareOk {
            message_count,
            consumer_count,
            ..
        } => Some(Depth {
            messages: message_count.into(),
            consumers: consumer_count,
        }),
        _ => None,
    })
}
