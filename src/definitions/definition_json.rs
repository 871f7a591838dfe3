//! Writes RabbitMQ's JSON for the objects that have no statistics, and so look the same in the API
//! and in a definitions file.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::bridges;
use super::json::from_table;
use super::parameters;
use crate::catalog::BridgeParameter;
use crate::catalog::{BindingDef, Catalog, Policy, PolicyKind, User, Vhost, queue_type_name};

pub(crate) fn user(user: &User) -> Value {
    json!({
        "name": user.name,
        "password_hash": BASE64_STANDARD.encode(&user.password.hash),
        "hashing_algorithm": user.password.hashing.name(),
        "tags": user.tags,
        "limits": user_limits(user).unwrap_or(json!({})),
    })
}

pub(crate) fn user_limits(user: &User) -> Option<Value> {
    limits([
        ("max-connections", user.max_connections),
        ("max-channels", user.max_channels),
    ])
}

pub(crate) fn vhost_limits(vhost: &Vhost) -> Option<Value> {
    limits([
        ("max-connections", vhost.max_connections),
        ("max-queues", vhost.max_queues),
    ])
}

/// An object of the limits that are set, or `None` if none is.
fn limits(limits: [(&str, Option<u64>); 2]) -> Option<Value> {
    let mut fields = Map::new();
    for (name, limit) in limits {
        if let Some(limit) = limit {
            fields.insert(name.into(), limit.into());
        }
    }
    if fields.is_empty() {
        None
    } else {
        Some(fields.into())
    }
}

pub(crate) fn vhost_metadata(vhost: &Vhost) -> Value {
    let mut metadata = json!({
        "description": vhost.description,
        "tags": vhost.tags,
        "default_queue_type": queue_type_name(vhost.default_queue_type),
    });
    if vhost.protected {
        metadata["protected_from_deletion"] = true.into();
    }
    metadata
}

/// A user's permissions in one vhost, or in all.
pub(crate) fn permissions(user: &User, only_vhost: Option<&str>) -> Vec<Value> {
    let mut entries = Vec::new();
    for (vhost, patterns) in user.permissions.iter() {
        if is_selected(vhost, only_vhost) {
            entries.push(json!({
                "user": user.name,
                "vhost": vhost,
                "configure": patterns.configure.as_str(),
                "write": patterns.write.as_str(),
                "read": patterns.read.as_str(),
            }));
        }
    }
    entries
}

/// A user's topic permissions in one vhost, or in all.
pub(crate) fn topic_permissions(user: &User, only_vhost: Option<&str>) -> Vec<Value> {
    let mut entries = Vec::new();
    for (vhost, exchanges) in user.topic_permissions.iter() {
        if !is_selected(vhost, only_vhost) {
            continue;
        }
        for (exchange, patterns) in exchanges.iter() {
            entries.push(json!({
                "user": user.name,
                "vhost": vhost,
                "exchange": exchange,
                "write": patterns.write.as_str(),
                "read": patterns.read.as_str(),
            }));
        }
    }
    entries
}

fn is_selected(vhost: &str, only_vhost: Option<&str>) -> bool {
    only_vhost.is_none_or(|only| vhost == only)
}

pub(crate) fn policy(vhost: &Vhost, policy: &Policy) -> Value {
    let mut entry = policy_value(policy);
    entry["vhost"] = json!(vhost.name);
    entry["name"] = json!(policy.spec.name);
    entry
}

fn policy_value(policy: &Policy) -> Value {
    let spec = &policy.spec;
    json!({
        "pattern": spec.pattern,
        "apply-to": spec.apply_to.name(),
        "definition": from_table(&spec.definition),
        "priority": spec.priority,
    })
}

/// Beside the bridges, these are a vhost's limits and its operator policies, as in RabbitMQ.
pub(crate) fn parameters(vhost: &Vhost) -> impl Iterator<Item = Value> {
    let entry = |component, name: &str, value: Value| {
        let vhost = &vhost.name;
        json!({ "vhost": vhost, "component": component, "name": name, "value": value })
    };
    let operator_policies = vhost
        .policies(PolicyKind::Operator)
        .map(move |policy| entry("operator_policy", &policy.spec.name, policy_value(policy)));
    let limits = vhost_limits(vhost).map(|limits| entry("vhost-limits", "limits", limits));
    operator_policies
        .chain(limits)
        .chain(vhost.bridge_parameters().map(bridge_parameter))
}

/// RabbitMQ ignores the field `paused`.
fn bridge_parameter(parameter: &BridgeParameter) -> Value {
    let key = &parameter.key;
    let mut entry = json!({
        "vhost": key.vhost,
        "component": key.component.name(),
        "name": key.name,
        "value": bridges::value_of(parameter),
    });
    if parameter.is_paused {
        entry["paused"] = true.into();
    }
    entry
}

/// All but the private ones.
pub(crate) fn global_parameters(catalog: &Catalog) -> impl Iterator<Item = Value> {
    let public = catalog
        .parameters()
        .filter(|(name, _)| !parameters::is_private(name));
    public.map(|(name, _)| json!({ "name": name, "value": parameters::get(catalog, name) }))
}

pub(crate) fn binding(vhost: &str, binding: &BindingDef) -> Value {
    json!({
        "source": binding.source,
        "vhost": vhost,
        "destination": binding.destination.name(),
        "destination_type": binding.destination.kind(),
        "routing_key": String::from_utf8_lossy(&binding.routing_key),
        "arguments": from_table(&binding.arguments.to_table()),
    })
}
