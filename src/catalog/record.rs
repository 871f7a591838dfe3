//! The stored form of the catalog. A record states a fact, such as "this queue exists and has this
//! id", and never repeats a request, so what an old journal means does not depend on today's rules.
//!
//! This is a released format (see `docs/storage.md`). Never reorder, remove or change a variant or
//! a field: add a variant at the end.

use serde::{Deserialize, Serialize};

use super::exchange::ExchangeDeclare;
use super::queue::QueueDeclare;
use super::{
    BindingDef, BridgeParameter, Destination, Exchange, ParameterKey, Permissions, Placement,
    PolicyKind, PolicySpec, QueueDef, TopicPermissions, User, Vhost, queue_type_name,
};
use crate::base::{Error, LogId, Name, QueueId, QueueRef};
use crate::message::{QueueKind, Table};
use crate::routing::BindingArguments;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Vhost(VhostRecord),
    /// Also deletes all that is in the vhost, and the permissions for it.
    VhostDeleted {
        name: Name,
    },
    User(UserRecord),
    /// Also deletes the user's permissions.
    UserDeleted {
        name: Name,
    },
    Permissions {
        vhost: Name,
        user: Name,
        configure: String,
        write: String,
        read: String,
    },
    PermissionsCleared {
        vhost: Name,
        user: Name,
    },
    TopicPermissions {
        vhost: Name,
        user: Name,
        exchange: Name,
        write: String,
        read: String,
    },
    TopicPermissionsCleared {
        vhost: Name,
        user: Name,
        exchange: Option<Name>,
    },
    Policy(PolicyRecord),
    PolicyDeleted {
        vhost: Name,
        operator: bool,
        name: Name,
    },
    Parameter {
        name: Name,
        json: Name,
    },
    ParameterCleared {
        name: Name,
    },
    Exchange(ExchangeRecord),
    /// Also deletes the bindings from and to the exchange.
    ExchangeDeleted {
        vhost: Name,
        name: Name,
    },
    Queue(QueueRecord),
    /// Also deletes the bindings to the queue.
    QueueDeleted {
        vhost: Name,
        name: Name,
    },
    Bound(BindingRecord),
    Unbound(BindingRecord),
    /// A queue was deleted, and stays until its dead letters have left. Its bindings are deleted.
    DrainingQueue(DrainingQueueRecord),
    DrainingQueueRemoved {
        vhost: Name,
        id: u64,
    },
    /// It holds until the next [`Record::Queue`] of that name.
    QueueState(QueueStateRecord),
    Tracing {
        vhost: Name,
        is_on: bool,
    },
    /// The vhost has the event exchange.
    EventExchange {
        vhost: Name,
    },
    BridgeParameter(BridgeParameter),
    BridgeParameterCleared(ParameterKey),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueStateRecord {
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    pub(crate) is_paused: bool,
    pub(crate) was_converted: bool,
    pub(crate) last_generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VhostRecord {
    pub(crate) name: Name,
    pub(crate) description: String,
    pub(crate) tags: Vec<String>,
    /// `classic` or `quorum`; without it, the node's default.
    pub(crate) default_queue_type: Option<String>,
    pub(crate) protected: bool,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_queues: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UserRecord {
    pub(crate) name: Name,
    /// RabbitMQ's name for the hash function.
    pub(crate) hashing: String,
    pub(crate) password_hash: Vec<u8>,
    pub(crate) tags: Vec<String>,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_channels: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyRecord {
    pub(crate) vhost: Name,
    pub(crate) operator: bool,
    pub(crate) name: Name,
    pub(crate) pattern: String,
    pub(crate) apply_to: String,
    pub(crate) priority: i64,
    pub(crate) definition: Table,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExchangeRecord {
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    pub(crate) kind: Name,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: Table,
    /// The log and id of its holding queue.
    pub(crate) holding_queue: Option<(u16, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    pub(crate) log: u16,
    pub(crate) id: u64,
    pub(crate) auto_delete: bool,
    /// Always with `x-queue-type`.
    pub(crate) arguments: Table,
}

/// The settings are those that the queue had when it was deleted. No policy applies to it any more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrainingQueueRecord {
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    pub(crate) log: u16,
    pub(crate) id: u64,
    pub(crate) placement: Placement,
    pub(crate) is_quorum: bool,
    /// The messages that had expired by then are dead letters.
    pub(crate) deleted_at_ms: u64,
    pub(crate) message_ttl_ms: Option<u64>,
    pub(crate) max_priority: u8,
    pub(crate) dead_letter_exchange: Name,
    pub(crate) dead_letter_routing_key: Option<Name>,
    pub(crate) at_least_once: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BindingRecord {
    pub(crate) vhost: Name,
    pub(crate) source: Name,
    pub(crate) to_exchange: bool,
    pub(crate) destination: Name,
    pub(crate) routing_key: Vec<u8>,
    pub(crate) arguments: Table,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("records have known lengths")
    }

    pub(crate) fn decode(entry: &[u8]) -> postcard::Result<Self> {
        postcard::from_bytes(entry)
    }

    pub(super) fn permissions(vhost: &Name, user: &Name, permissions: &Permissions) -> Self {
        Self::Permissions {
            vhost: vhost.clone(),
            user: user.clone(),
            configure: permissions.configure.as_str().into(),
            write: permissions.write.as_str().into(),
            read: permissions.read.as_str().into(),
        }
    }

    pub(super) fn topic_permissions(
        vhost: &Name,
        user: &Name,
        exchange: &Name,
        topics: &TopicPermissions,
    ) -> Self {
        Self::TopicPermissions {
            vhost: vhost.clone(),
            user: user.clone(),
            exchange: exchange.clone(),
            write: topics.write.as_str().into(),
            read: topics.read.as_str().into(),
        }
    }

    pub(super) fn policy(vhost: &Name, kind: PolicyKind, policy: &PolicySpec) -> Self {
        Self::Policy(PolicyRecord {
            vhost: vhost.clone(),
            operator: kind == PolicyKind::Operator,
            name: policy.name.clone(),
            pattern: policy.pattern.clone(),
            apply_to: policy.apply_to.name().into(),
            priority: policy.priority,
            definition: policy.definition.sorted(),
        })
    }

    pub(super) fn exchange(vhost: &Name, exchange: &Exchange) -> Self {
        Self::Exchange(ExchangeRecord::new(vhost, exchange))
    }

    pub(super) fn queue(def: &QueueDef) -> Self {
        Self::Queue(QueueRecord::of(def))
    }

    /// `None` unless the queue is draining.
    pub(super) fn draining_queue(def: &QueueDef) -> Option<Self> {
        DrainingQueueRecord::of(def, def.settings.deleted_at?).map(Self::DrainingQueue)
    }
}

impl ExchangeRecord {
    pub(super) fn new(vhost: &Name, exchange: &Exchange) -> Self {
        let holding_queue = exchange.holding_queue.as_ref();
        Self {
            vhost: vhost.clone(),
            name: exchange.name.clone(),
            kind: exchange.kind.clone(),
            auto_delete: exchange.auto_delete,
            internal: exchange.internal,
            arguments: Table::clone(&exchange.arguments),
            holding_queue: holding_queue.map(|def| (def.queue.log.0, def.queue.id.0)),
        }
    }

    /// Rebuilds the exchange, without bindings. The record does not say whether it is durable,
    /// because a journal holds only durable exchanges.
    pub(super) fn define(&self, durable: bool) -> Result<Exchange, Error> {
        let declare = ExchangeDeclare {
            vhost: &self.vhost,
            name: &self.name,
            kind: &self.kind,
            durable,
            auto_delete: self.auto_delete,
            internal: self.internal,
            arguments: &self.arguments,
        };
        let mut exchange = declare.define()?;
        if let Some((log, id)) = self.holding_queue {
            let queue = QueueRef {
                log: LogId(log),
                id: QueueId(id),
            };
            exchange.attach_holding_queue(&self.vhost, queue, Placement::Local);
        }
        Ok(exchange)
    }
}

impl QueueRecord {
    fn of(def: &QueueDef) -> Self {
        Self {
            vhost: def.vhost.clone(),
            name: def.name.clone(),
            log: def.queue.log.0,
            id: def.queue.id.0,
            auto_delete: def.settings.auto_delete,
            arguments: Table::clone(&def.arguments),
        }
    }

    /// Rebuilds the queue's definition.
    pub(super) fn define(&self, vhost: &Vhost) -> Result<QueueDef, Error> {
        let declare = QueueDeclare {
            auto_delete: self.auto_delete,
            ..QueueDeclare::durable(&vhost.name, &self.name, &self.arguments)
        };
        let kind = declare.kind(QueueKind::Classic)?;
        let queue = QueueRef {
            log: LogId(self.log),
            id: QueueId(self.id),
        };
        Ok(declare.define(kind, queue))
    }
}

impl BindingRecord {
    pub(super) fn new(vhost: &Name, binding: &BindingDef) -> Self {
        Self {
            vhost: vhost.clone(),
            source: binding.source.clone(),
            to_exchange: matches!(binding.destination, Destination::Exchange(_)),
            destination: binding.destination.name().clone(),
            routing_key: binding.routing_key.to_vec(),
            arguments: binding.arguments.to_table(),
        }
    }
}

impl From<&BindingRecord> for BindingDef {
    fn from(record: &BindingRecord) -> Self {
        let name = record.destination.clone();
        Self {
            source: record.source.clone(),
            destination: if record.to_exchange {
                Destination::Exchange(name)
            } else {
                Destination::Queue(name)
            },
            routing_key: record.routing_key.as_slice().into(),
            arguments: BindingArguments::new(&record.arguments),
        }
    }
}

impl From<&Vhost> for VhostRecord {
    fn from(vhost: &Vhost) -> Self {
        Self {
            name: vhost.name.clone(),
            description: vhost.description.to_string(),
            tags: vhost.tags.to_vec(),
            default_queue_type: vhost
                .has_own_queue_type
                .then(|| queue_type_name(vhost.default_queue_type).into()),
            protected: vhost.protected,
            max_connections: vhost.max_connections,
            max_queues: vhost.max_queues,
        }
    }
}

impl From<&User> for UserRecord {
    fn from(user: &User) -> Self {
        Self {
            name: user.name.clone(),
            hashing: user.password.hashing.name().into(),
            password_hash: user.password.hash.clone(),
            tags: user.tags.clone(),
            max_connections: user.max_connections,
            max_channels: user.max_channels,
        }
    }
}
