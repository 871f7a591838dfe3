//! Something that was done, and who did it.

use serde::{Deserialize, Serialize};

use crate::base::Name;
use crate::catalog::QueueDef;
use crate::message::{Table, Value};

/// The header of an event that names its user.
pub(crate) const ACTOR_HEADER: &str = "user_who_performed_action";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Actor {
    pub(crate) user: Name,
    /// The name of an AMQP connection, or the address of an HTTP client.
    pub(crate) peer: Name,
}

#[derive(Debug)]
pub struct Fact {
    /// The routing key of its event, such as `queue.deleted`. It is RabbitMQ's where that has one.
    pub(crate) action: &'static str,
    pub(crate) vhost: Option<Name>,
    /// What it was done to, and then the other objects on whose pages it belongs.
    pub(crate) objects: Vec<(ObjectKind, Name)>,
    /// The headers of its event, apart from the vhost, the user and the count.
    pub(crate) fields: Table,
    /// How many messages it has affected, if it is of a kind that can.
    pub(crate) message_count: Option<u64>,
    pub(crate) weight: Weight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ObjectKind {
    Queue,
    Exchange,
    Policy,
    Vhost,
    User,
    Parameter,
    Connection,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weight {
    Notable,
    /// Applications do this all the time. It never pushes a notable entry out of the trail.
    Routine,
    /// It follows from another fact, and is neither logged nor kept.
    EventOnly,
}

impl Actor {
    /// The broker itself, by RabbitMQ's name for that.
    pub(crate) fn broker() -> Self {
        Self {
            user: "rmq-internal".into(),
            peer: "broker".into(),
        }
    }
}

impl Fact {
    /// A notable fact about one object, which has no vhost and whose event has only its `name`.
    pub(crate) fn new(action: &'static str, kind: ObjectKind, name: &str) -> Self {
        Self {
            action,
            vhost: None,
            objects: vec![(kind, name.into())],
            fields: Table::from([("name", name.into())]),
            message_count: None,
            weight: Weight::Notable,
        }
    }

    pub(crate) fn of_queue(action: &'static str, queue: &QueueDef) -> Self {
        Self::new(action, ObjectKind::Queue, &queue.name).in_vhost(&queue.vhost)
    }

    pub(crate) fn queue_deleted(queue: &QueueDef, message_count: u64) -> Self {
        let is_temporary = queue.owner.is_some() || queue.settings.auto_delete;
        let fact = Self::of_queue("queue.deleted", queue).affecting(message_count);
        fact.weighing(if is_temporary {
            Weight::Routine
        } else {
            Weight::Notable
        })
    }

    #[must_use]
    pub(crate) fn in_vhost(mut self, vhost: &str) -> Self {
        self.vhost = Some(vhost.into());
        self
    }

    #[must_use]
    pub(crate) fn also_about(mut self, kind: ObjectKind, name: &str) -> Self {
        self.objects.push((kind, name.into()));
        self
    }

    #[must_use]
    pub(crate) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(name, value.into());
        self
    }

    #[must_use]
    pub(crate) fn affecting(mut self, message_count: u64) -> Self {
        self.message_count = Some(message_count);
        self
    }

    #[must_use]
    pub(crate) fn weighing(mut self, weight: Weight) -> Self {
        self.weight = weight;
        self
    }
}
