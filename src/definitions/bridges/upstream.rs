//! Federation upstreams and their sets, and which of them a policy chooses.

use std::time::Duration;

use serde_json::Value;

use super::{AmqpUri, Forwarding, check_keys, name, object, uris, value_of};
use crate::base::Name;
use crate::catalog::{Component, Pattern, Policy, Vhost};
use crate::definitions::commands::one_of;
use crate::definitions::json::Object;
use crate::definitions::{Error, Result};
use crate::message::Table;

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "uri", "exchange", "queue", "max-hops", "prefetch-count", "reconnect-delay", "ack-mode",
    "trust-user-id", "expires", "message-ttl", "queue-type", "consumer-tag",
    "resource-cleanup-mode",
    // These tune RabbitMQ's links, and have no effect.
    "bind-nowait", "channel-use-mode", "ha-policy",
];

/// A link always tries again. This is its pause if `reconnect-delay` is 0.
const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(200);

/// An upstream, with the overrides of the set through which it was chosen.
#[derive(Debug)]
pub(crate) struct Upstream {
    pub(crate) name: Name,
    /// The JSON that all the rest was read from. A link restarts when this changes.
    pub(crate) json: String,
    pub(crate) uris: Vec<AmqpUri>,
    /// The upstream's exchange or queue, if its name differs from the local one.
    pub(crate) exchange: Option<String>,
    pub(crate) queue: Option<String>,
    pub(crate) max_hops: u32,
    pub(crate) forwarding: Forwarding,
    pub(crate) trusts_user_id: bool,
    /// For the queue that an exchange link declares upstream.
    pub(crate) queue_arguments: Table,
    pub(crate) consumer_tag: String,
    /// Whether that queue is deleted when the link is.
    pub(crate) cleans_up: bool,
}

impl Upstream {
    pub(super) fn parse(upstream_name: &Name, fields: &Object) -> Result<Self> {
        check_keys(fields, KEYS)?;
        let mut forwarding = Forwarding::parse(fields, "prefetch-count")?;
        forwarding
            .reconnect_delay
            .get_or_insert(MIN_RECONNECT_DELAY);
        let cleans_up = match fields.keyword("resource-cleanup-mode")?.as_deref() {
            None | Some("default") => true,
            Some("never") => false,
            Some(other) => return Err(one_of("resource-cleanup-mode", "default or never", other)),
        };
        let max_hops = fields.integer("max-hops")?.unwrap_or(1);
        if max_hops == 0 {
            return Err(Error::new("'max-hops' must be at least 1"));
        }
        Ok(Self {
            name: upstream_name.clone(),
            json: Value::from(fields.0.clone()).to_string(),
            uris: uris(fields, "uri")?,
            exchange: name(fields, "exchange")?,
            queue: name(fields, "queue")?,
            max_hops,
            forwarding,
            trusts_user_id: fields.flag("trust-user-id")?.unwrap_or(false),
            queue_arguments: queue_arguments(fields)?,
            consumer_tag: name(fields, "consumer-tag")?
                .unwrap_or_else(|| format!("federation-link-{upstream_name}")),
            cleans_up,
        })
    }
}

fn queue_arguments(fields: &Object) -> Result<Table> {
    let mut arguments = Table::from([("x-internal-purpose", "federation".into())]);
    for (key, argument) in [("expires", "x-expires"), ("message-ttl", "x-message-ttl")] {
        if let Some(millis) = fields.integer::<u64>(key)? {
            arguments.insert(argument, millis.cast_signed().into());
        }
    }
    match fields.keyword("queue-type")?.as_deref() {
        None | Some("classic") => {}
        Some("quorum") => arguments.insert("x-queue-type", "quorum".into()),
        Some(other) => return Err(one_of("queue-type", "classic or quorum", other)),
    }
    Ok(arguments)
}

/// Returns the URIs that the set gives itself. Its upstreams need not exist yet.
pub(super) fn check_set(value: &Value) -> Result<Vec<AmqpUri>> {
    let mut own_uris = Vec::new();
    for (name, mut overrides) in members(value)? {
        let has_uri = overrides.get("uri").is_some();
        if !has_uri {
            overrides.0.insert("uri".into(), "amqp://".into());
        }
        let upstream = Upstream::parse(&name, &overrides)?;
        if has_uri {
            own_uris.extend(upstream.uris);
        }
    }
    Ok(own_uris)
}

/// The upstreams that a set names, each with the keys that the set overrides.
fn members(set: &Value) -> Result<Vec<(Name, Object)>> {
    let member = |value| {
        let mut fields = object(value)?;
        let name = fields.required_text("upstream")?.into();
        fields.0.remove("upstream");
        Ok((name, fields))
    };
    let list = set
        .as_array()
        .ok_or_else(|| Error::new("'value' must be a list such as [{\"upstream\": \"NAME\"}]"))?;
    list.iter().map(member).collect()
}

/// The upstreams that a policy federates with. One that does not exist is left out.
pub(crate) fn upstreams_of(policy: &Policy, vhost: &Vhost) -> Vec<Upstream> {
    let text = |key| policy.spec.definition.get(key)?.as_str();
    let all = vhost
        .bridge_parameters()
        .filter(|parameter| parameter.key.component == Component::Upstream);
    let all_names = all.map(|parameter| parameter.key.name.clone());
    let as_it_is = |name| (name, Object::default());

    let chosen: Vec<(Name, Object)> = if let Some(name) = text("federation-upstream") {
        vec![as_it_is(name.into())]
    } else if let Some(Ok(pattern)) = text("federation-upstream-pattern").map(Pattern::new) {
        all_names
            .filter(|name| pattern.matches(name.as_bytes()))
            .map(as_it_is)
            .collect()
    } else if text("federation-upstream-set") == Some("all") {
        all_names.map(as_it_is).collect()
    } else {
        let set = text("federation-upstream-set")
            .and_then(|name| vhost.bridge_parameter(Component::UpstreamSet, name));
        set.and_then(|set| members(&value_of(set)).ok())
            .unwrap_or_default()
    };

    let read = |(name, overrides): (Name, Object)| {
        let parameter = vhost.bridge_parameter(Component::Upstream, &name)?;
        let mut fields = object(&value_of(parameter)).ok()?;
        fields.0.extend(overrides.0);
        Upstream::parse(&name, &fields).ok()
    };
    chosen.into_iter().filter_map(read).collect()
}
