//! The queues, exchange and bindings of a load, and the routing keys that reach them. It removes
//! only what it made.

use anyhow::{Context, Result};
use lepus::message::{Table, TableView, Value};
use lepus::protocols::amqp091::codec::{Method, MethodId, ReplyCode};

use crate::client::{CHANNEL, Connection, Refusal};
use crate::scenario::{Load, Routing};

pub struct Topology {
    pub load: Load,
    pub queues: Vec<Queue>,
    /// What the exchange is called, and the stem of made-up queue names.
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
        check_interrupt: impl Fn() -> Result<()>,
    ) -> Result<()> {
        for index in 0..self.load.queues {
            check_interrupt()?;
            let name = match &self.load.queue_name {
                Some(name) if self.load.queues == 1 => name.clone(),
                stem => format!("{}-{}", stem.as_ref().unwrap_or(&self.name), index + 1),
            };
            let queue = self
                .declare_queue(connection, &name)
                .with_context(|| format!("cannot declare the queue '{name}'"))?;
            self.queues.push(queue);
        }
        let (kind, binding_count) = match self.load.routing {
            Routing::Direct => return Ok(()),
            Routing::Fanout => ("fanout", self.queues.len()),
            Routing::Topic { bindings, .. } => ("topic", bindings),
        };
        let exchange = self.name.as_str();
        let nowait = false;
        let arguments = TableView::EMPTY;
        let passive = false;
        let durable = true;
        let auto_delete = false;
        let internal = false;
        let declare = Method::ExchangeDeclare {
            exchange,
            kind,
            passive,
            durable,
            auto_delete,
            internal,
            nowait,
            arguments,
        };
        connection
            .call(declare, MethodId::EXCHANGE_DECLARE_OK)
            .context("cannot declare an exchange")?;
        self.made_exchange = true;
        for (index, queue) in self.queues.iter().cycle().take(binding_count).enumerate() {
            check_interrupt()?;
            let pattern = if kind == "topic" {
                TopicKeys::pattern(index)
            } else {
                String::new()
            };
            let bind = Method::QueueBind {
                queue: &queue.name,
                exchange,
                routing_key: pattern.as_bytes(),
                nowait,
                arguments,
            };
            connection
                .call(bind, MethodId::QUEUE_BIND_OK)
                .with_context(|| format!("cannot bind the queue '{}'", queue.name))?;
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
        let mut arguments = Table::new();
        if self.load.quorum {
            arguments.insert("x-queue-type", "quorum".into());
        } else if self.load.priorities > 1 {
            arguments.insert(
                "x-max-priority",
                Value::I32(i32::from(self.load.priorities) - 1),
            );
        }
        for (key, text) in &self.load.queue_arguments {
            let value = text
                .parse()
                .map(Value::I64)
                .or_else(|_| text.parse().map(Value::Bool));
            arguments.insert(key, value.unwrap_or_else(|_| text.as_str().into()));
        }
        arguments
    }

    /// A publisher's exchange and routing key, and for a topic exchange the keys to put in that
    /// one's place.
    pub fn route(&self, publisher: usize) -> (&str, &[u8], Option<TopicKeys>) {
        let queue = self.load.queues_of(publisher).start;
        match self.load.routing {
            Routing::Direct => ("", self.queues[queue].name.as_bytes(), None),
            Routing::Fanout => (&self.name, b"", None),
            Routing::Topic {
                bindings,
                distinct_keys,
            } => {
                let own_bindings = (queue..bindings).step_by(self.load.queues);
                (
                    &self.name,
                    TopicKeys::BLANK,
                    Some(TopicKeys::new(own_bindings, publisher, distinct_keys)),
                )
            }
        }
    }

    pub fn has_made_anything(&self) -> bool {
        self.made_exchange || self.queues.iter().any(|queue| queue.is_ours)
    }

    pub fn remove(&self, connection: &mut Connection, keep_queues: bool) -> Result<()> {
        if self.made_exchange {
            let delete = Method::ExchangeDelete {
                exchange: &self.name,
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
            let delete = Method::QueueDelete {
                queue: &queue.name,
                if_unused: false,
                if_empty: false,
                nowait: false,
            };
            connection.call(delete, MethodId::QUEUE_DELETE_OK)?;
        }
        Ok(())
    }
}

/// How full a queue is, or `None` if it does not exist.
pub fn depth(connection: &mut Connection, queue: &str) -> Result<Option<Depth>> {
    match declare(connection, queue, None) {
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

/// Routing keys of one length, `app.sBINDING.ID.done`, each of which matches exactly one binding.
pub struct TopicKeys {
    bindings: Vec<[u8; 5]>,
    next_binding: usize,
    first_id: u64,
    count: u64,
    distinct: u64,
}

impl TopicKeys {
    const BLANK: &[u8] = b"app.s00000.000000000000.done";

    fn pattern(binding: usize) -> String {
        let (before, after) = [
            ("app", "*.done"),
            ("*", "#"),
            ("app", "#"),
            ("*", "*.*"),
            ("app", "#.done"),
        ][binding % 5];
        format!("{before}.s{binding:05}.{after}")
    }

    fn new(bindings: impl Iterator<Item = usize>, publisher: usize, distinct: Option<u64>) -> Self {
        let digits = |binding: usize| {
            [10_000, 1000, 100, 10, 1].map(|unit| b'0' + (binding / unit % 10) as u8)
        };
        let first_id = (publisher as u64) << 32;
        let distinct = distinct.unwrap_or(u64::MAX);
        Self {
            bindings: bindings.map(digits).collect(),
            next_binding: 0,
            first_id,
            count: 0,
            distinct,
        }
    }

    /// Turns the key at the start of `key` into the next one.
    #[inline]
    pub fn write_next(&mut self, key: &mut [u8]) {
        let id = self.first_id + self.count;
        key[5..10].copy_from_slice(&self.bindings[self.next_binding]);
        for (place, digit) in key[11..23].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(id >> (4 * place)) as usize % 16];
        }
        self.count += 1;
        self.next_binding += 1;
        if self.count == self.distinct {
            self.count = 0;
        }
        if self.count == 0 || self.next_binding == self.bindings.len() {
            self.next_binding = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_keys(distinct: Option<u64>) -> [String; 3] {
        let mut keys = TopicKeys::new([3, 107].into_iter(), 1, distinct);
        let mut key = TopicKeys::BLANK.to_vec();
        std::array::from_fn(|_| {
            keys.write_next(&mut key);
            String::from_utf8(key.clone()).unwrap()
        })
    }

    #[test]
    fn topic_keys_take_the_bindings_in_turn_and_repeat_only_if_asked() {
        let expected = [
            "app.s00003.000100000000.done",
            "app.s00107.000100000001.done",
            "app.s00003.000100000002.done",
        ];
        assert_eq!(first_keys(None), expected);
        assert_eq!(first_keys(Some(1)), [expected[0]; 3]);
    }
}
