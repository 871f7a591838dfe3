//! Turns the catalog's edits into facts, with the keys and the headers of RabbitMQ's events.

use super::{Fact, ObjectKind, Weight};
use crate::base::Name;
use crate::catalog::ParameterKey;
use crate::catalog::{
    BindingChange, BindingDef, Destination, Edit, ExchangeRecord, QueueDef, Record, UserRecord,
    VhostRecord, queue_type_name,
};
use crate::message::{QueueKind, Table, Value};

pub(crate) fn facts_of(edit: Edit) -> Vec<Fact> {
    let fact = match edit {
        // A channel's queue for direct replies is no definition.
        Edit::QueueCreated(def) | Edit::QueueDeleted(def)
            if def.settings.kind == QueueKind::Reply =>
        {
            return Vec::new();
        }
        Edit::QueueCreated(def) => queue_created(&def),
        Edit::QueueDeleted(def) => Fact::queue_deleted(&def, def.metrics.message_count()),
        Edit::QueueConverted(def) => Fact::of_queue("queue.converted", &def)
            .with("type", queue_type_name(def.settings.kind))
            .affecting(def.metrics.message_count()),
        Edit::QueuePausedOrResumed(def) if def.settings.is_paused => {
            Fact::of_queue("queue.paused", &def)
        }
        Edit::QueuePausedOrResumed(def) => Fact::of_queue("queue.resumed", &def),
        Edit::ExchangeCreated { exchange, durable } => exchange_created(exchange, durable),
        Edit::ExchangeDeleted {
            vhost,
            name,
            message_count,
        } => {
            let fact = Fact::new("exchange.deleted", ObjectKind::Exchange, &name);
            fact.in_vhost(&vhost).affecting(message_count)
        }
        Edit::Binding {
            vhost,
            binding,
            change,
        } => binding_changed(&binding, change).in_vhost(&vhost),
        Edit::VhostDeleted {
            name,
            message_count,
        } => Fact::new("vhost.deleted", ObjectKind::Vhost, &name).affecting(message_count),
        Edit::Recorded { old, new } => return recorded(old.map(|old| *old), *new),
    };
    vec![fact]
}

fn queue_created(def: &QueueDef) -> Fact {
    Fact::of_queue("queue.created", def)
        .with("type", queue_type_name(def.settings.kind))
        .with("durable", def.durable)
        .with("auto_delete", def.settings.auto_delete)
        .with("exclusive", def.owner.is_some())
        .with("arguments", Table::clone(&def.arguments))
        .weighing(Weight::Routine)
}

fn exchange_created(exchange: ExchangeRecord, durable: bool) -> Fact {
    Fact::new("exchange.created", ObjectKind::Exchange, &exchange.name)
        .in_vhost(&exchange.vhost)
        .with("type", &*exchange.kind)
        .with("durable", durable)
        .with("auto_delete", exchange.auto_delete)
        .with("internal", exchange.internal)
        .with("arguments", exchange.arguments)
        .weighing(Weight::Routine)
}

fn binding_changed(binding: &BindingDef, change: BindingChange) -> Fact {
    let (action, weight) = match change {
        BindingChange::Created => ("binding.created", Weight::Routine),
        BindingChange::Deleted => ("binding.deleted", Weight::Notable),
        BindingChange::DeletedWithEnd => ("binding.deleted", Weight::EventOnly),
    };
    let (kind, name) = match &binding.destination {
        Destination::Queue(name) => (ObjectKind::Queue, name),
        Destination::Exchange(name) => (ObjectKind::Exchange, name),
    };
    named_by_fields(action, kind, name)
        .also_about(ObjectKind::Exchange, &binding.source)
        .with("source_name", &*binding.source)
        .with("source_kind", "exchange")
        .with("destination_name", &**name)
        .with("destination_kind", binding.destination.kind())
        .with("routing_key", &*binding.routing_key)
        .with("arguments", binding.arguments.to_table())
        .weighing(weight)
}

fn recorded(old: Option<Record>, new: Record) -> Vec<Fact> {
    let fact = match (new, old) {
        (Record::User(new), Some(Record::User(old))) => return user_changed(&old, &new),
        (Record::User(user), _) => {
            Fact::new("user.created", ObjectKind::User, &user.name).with("tags", list(&user.tags))
        }
        (Record::UserDeleted { name }, _) => Fact::new("user.deleted", ObjectKind::User, &name),
        (Record::Vhost(vhost), None) => vhost_put("vhost.created", &vhost),
        (Record::Vhost(vhost), Some(_)) => vhost_put("vhost.updated", &vhost),
        (Record::Tracing { vhost, is_on }, _) => {
            Fact::new("vhost.updated", ObjectKind::Vhost, &vhost).with("tracing", is_on)
        }
        (
            Record::Permissions {
                vhost,
                user,
                configure,
                write,
                read,
            },
            _,
        ) => of_permission("permission.created", &vhost, &user)
            .with("configure", configure)
            .with("write", write)
            .with("read", read),
        (Record::PermissionsCleared { vhost, user }, _) => {
            of_permission("permission.deleted", &vhost, &user)
        }
        (
            Record::TopicPermissions {
                vhost,
                user,
                exchange,
                write,
                read,
            },
            _,
        ) => of_permission("topic.permission.created", &vhost, &user)
            .with("exchange", &*exchange)
            .with("write", write)
            .with("read", read),
        (
            Record::TopicPermissionsCleared {
                vhost,
                user,
                exchange,
            },
            _,
        ) => {
            let fact = of_permission("topic.permission.deleted", &vhost, &user);
            exchange
                .iter()
                .fold(fact, |fact, name| fact.with("exchange", &**name))
        }
        (Record::Policy(policy), _) => {
            let action = if policy.operator {
                "operator_policy.set"
            } else {
                "policy.set"
            };
            Fact::new(action, ObjectKind::Policy, &policy.name)
                .in_vhost(&policy.vhost)
                .with("pattern", policy.pattern)
                .with("definition", policy.definition)
                .with("priority", policy.priority)
                .with("apply-to", policy.apply_to)
        }
        (
            Record::PolicyDeleted {
                vhost,
                operator,
                name,
            },
            _,
        ) => {
            let action = if operator {
                "operator_policy.cleared"
            } else {
                "policy.cleared"
            };
            Fact::new(action, ObjectKind::Policy, &name).in_vhost(&vhost)
        }
        (Record::Parameter { name, .. }, _) => {
            Fact::new("parameter.set", ObjectKind::Parameter, &name)
        }
        (Record::ParameterCleared { name }, _) => {
            Fact::new("parameter.cleared", ObjectKind::Parameter, &name)
        }
        (Record::BridgeParameter(parameter), _) => {
            of_bridge("parameter.set", &parameter.key).with("paused", parameter.is_paused)
        }
        (Record::BridgeParameterCleared(key), _) => of_bridge("parameter.cleared", &key),
        // The other records have edits of their own.
        _ => return Vec::new(),
    };
    vec![fact]
}

fn of_bridge(action: &'static str, key: &ParameterKey) -> Fact {
    Fact::new(action, ObjectKind::Parameter, &key.name)
        .in_vhost(&key.vhost)
        .with("component", key.component.name())
}

fn user_changed(old: &UserRecord, new: &UserRecord) -> Vec<Fact> {
    let fact = |action| Fact::new(action, ObjectKind::User, &new.name);
    let mut facts = Vec::new();
    if (&old.password_hash, &old.hashing) != (&new.password_hash, &new.hashing) {
        let is_cleared = new.password_hash.is_empty();
        facts.push(fact(if is_cleared {
            "user.password.cleared"
        } else {
            "user.password.changed"
        }));
    }
    if old.tags != new.tags {
        facts.push(fact("user.tags.set").with("tags", list(&new.tags)));
    }
    if (old.max_connections, old.max_channels) != (new.max_connections, new.max_channels) {
        facts.push(
            fact("user.limits.set")
                .with("max-connections", limit(new.max_connections))
                .with("max-channels", limit(new.max_channels)),
        );
    }
    facts
}

fn vhost_put(action: &'static str, vhost: &VhostRecord) -> Fact {
    Fact::new(action, ObjectKind::Vhost, &vhost.name)
        .with("description", vhost.description.as_str())
        .with("tags", list(&vhost.tags))
        .with(
            "default_queue_type",
            vhost.default_queue_type.as_deref().unwrap_or("undefined"),
        )
        .with("protected_from_deletion", vhost.protected)
        .with("max-connections", limit(vhost.max_connections))
        .with("max-queues", limit(vhost.max_queues))
}

fn of_permission(action: &'static str, vhost: &Name, user: &Name) -> Fact {
    named_by_fields(action, ObjectKind::User, user)
        .also_about(ObjectKind::Vhost, vhost)
        .in_vhost(vhost)
        .with("user", &**user)
}

/// For a fact whose event has no header `name`.
fn named_by_fields(action: &'static str, kind: ObjectKind, name: &str) -> Fact {
    Fact {
        fields: Table::new(),
        ..Fact::new(action, kind, name)
    }
}

fn list(items: &[String]) -> Value {
    Value::Array(items.iter().map(|item| item.as_str().into()).collect())
}

/// As in the API, -1 stands for no limit.
fn limit(value: Option<u64>) -> i64 {
    value.map_or(-1, u64::cast_signed)
}
