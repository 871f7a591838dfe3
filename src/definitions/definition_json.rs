//! RabbitMQ's JSON for the things that have no statistics, which the API and a definitions file show alike.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::json::from_table;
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

fn limits(limits: [(&str, Option<u64>); 2]) -> Option<Value> {
    let set: Vec<_> = limits
        .into_iter()
        .filter_map(|(name, limit)| Some((name, limit?)))
        .collect();
    (!set.is_empty()).then(|| Value::from_iter(set))
}

pub(crate) fn vhost_metadata(vhost: &Vhost) -> Value {
    let queue_type = queue_type_name(vhost.default_queue_type);
    let mut metadata = json!({ "description": vhost.description, "tags": vhost.tags, "default_queue_type": queue_type });
    if vhost.protected {
        metadata["protected_from_deletion"] = true.into();
    }
    metadata
}

/// All of a user's, or those in one vhost.
pub(crate) fn permissions(user: &User, only: Option<&str>) -> Vec<Value> {
    let held = user
        .permissions
        .iter()
        .filter(|(vhost, _)| only.is_none_or(|only| ***vhost == *only));
    held.map(|(vhost, held)| {
        let (configure, write, read) = (held.configure.as_str(), held.write.as_str(), held.read.as_str());
        json!({ "user": user.name, "vhost": vhost, "configure": configure, "write": write, "read": read })
    })
    .collect()
}

/// All of a user's, or those in one vhost.
pub(crate) fn topic_permissions(user: &User, only: Option<&str>) -> Vec<Value> {
    let held = user
        .topic_permissions
        .iter()
        .filter(|(vhost, _)| only.is_none_or(|only| ***vhost == *only));
    held.flat_map(|(vhost, exchanges)| {
        exchanges.iter().map(move |(exchange, held)| {
            let (write, read) = (held.write.as_str(), held.read.as_str());
            json!({ "user": user.name, "vhost": vhost, "exchange": exchange, "write": write, "read": read })
        })
    })
    .collect()
}

pub(crate) fn policy(vhost: &Vhost, policy: &Policy) -> Value {
    let mut entry = policy_value(policy);
    entry["vhost"] = json!(vhost.name);
    entry["name"] = json!(policy.spec.name);
    entry
}

fn policy_value(Policy { spec, .. }: &Policy) -> Value {
    let (apply_to, definition) = (spec.apply_to.name(), from_table(&spec.definition));
    json!({ "pattern": spec.pattern, "apply-to": apply_to, "definition": definition, "priority": spec.priority })
}

/// RabbitMQ keeps a vhost's limits and its operator policies as runtime parameters.
pub(crate) fn parameters(vhost: &Vhost) -> impl Iterator<Item = Value> {
    let entry = |component, name: &str, value: Value| {
        let vhost = &vhost.name;
        json!({ "vhost": vhost, "component": component, "name": name, "value": value })
    };
    let policies = vhost.policies(PolicyKind::Operator);
    let policies = policies
        .map(move |policy| entry("operator_policy", &policy.spec.name, policy_value(policy)));
    policies.chain(vhost_limits(vhost).map(|limits| entry("vhost-limits", "limits", limits)))
}

pub(crate) fn global_parameters(catalog: &Catalog) -> impl Iterator<Item = Value> {
    let public = catalog
        .parameters()
        .filter(|(name, _)| !super::parameters::is_private(name));
    public.map(|(name, _)| json!({ "name": name, "value": super::parameters::get(catalog, name) }))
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
