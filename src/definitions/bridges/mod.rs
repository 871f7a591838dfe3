//! Reads the parameters of shovels and federation upstreams, as RabbitMQ has them.
//!
//! A value is checked when it is set, and read again by the node that runs it. An error names the
//! key, and must never quote a URI, which may hold a password.

mod shovel;
mod upstream;
mod uri;

use std::time::Duration;

use serde_json::Value;

pub(crate) use self::shovel::{DeleteAfter, ShovelSpec, SourceKind};
pub(crate) use self::upstream::{Upstream, upstreams_of};
pub(crate) use self::uri::{AmqpUri, RemoteAddress};
use super::commands::one_of;
use super::json::{Object, missing};
use super::properties::short_string;
use super::{Error, Result};
use crate::base::Name;
use crate::catalog::{BridgeChange, BridgeParameter, Command, Component, ParameterKey};

const DEFAULT_PREFETCH_COUNT: u16 = 1000;
const DEFAULT_RECONNECT_SECONDS: u32 = 5;

/// When a bridge acks a message at its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckMode {
    OnConfirm,
    OnPublish,
    NoAck,
}

/// The settings that shovels and federation links share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forwarding {
    pub(crate) ack_mode: AckMode,
    /// 0 is no limit.
    pub(crate) prefetch_count: u16,
    /// `None` if it is not to try again.
    pub(crate) reconnect_delay: Option<Duration>,
}

/// A parameter whose value has been checked.
pub(crate) struct Checked {
    pub(crate) command: Command,
    /// The vhosts that it reaches without a login, which its author must have access to.
    pub(crate) local_vhosts: Vec<Name>,
}

impl Checked {
    /// Reads the fields `value` and `paused`.
    pub(crate) fn read(key: ParameterKey, fields: &Object) -> Result<Self> {
        let value = &match (
            fields.get("value").ok_or_else(|| missing("value"))?,
            key.component,
        ) {
            (Value::Array(members), Component::UpstreamSet) => members
                .iter()
                .map(|member| Ok(Value::from(object(member)?.0)))
                .collect::<Result<_>>()?,
            (value, _) => Value::from(object(value)?.0),
        };
        let uris = match key.component {
            Component::Shovel => {
                let spec = ShovelSpec::parse(value)?;
                [spec.source.uris, spec.destination.uris].concat()
            }
            Component::Upstream => Upstream::parse(&key.name, &object(value)?)?.uris,
            Component::UpstreamSet => upstream::check_set(value)?,
        };
        let local_uris = uris.into_iter().filter(|uri| uri.remote.is_none());
        let change = BridgeChange::Set {
            json: value.to_string().into(),
            is_paused: fields.flag("paused")?,
        };
        Ok(Self {
            command: Command::ChangeBridge(key, change),
            local_vhosts: local_uris.map(|uri| uri.vhost).collect(),
        })
    }
}

impl Forwarding {
    fn parse(fields: &Object, prefetch_key: &str) -> Result<Self> {
        let ack_mode = match fields.keyword("ack-mode")?.as_deref() {
            None | Some("on-confirm") => AckMode::OnConfirm,
            Some("on-publish") => AckMode::OnPublish,
            Some("no-ack") => AckMode::NoAck,
            Some(other) => {
                return Err(one_of(
                    "ack-mode",
                    "on-confirm, on-publish or no-ack",
                    other,
                ));
            }
        };
        let prefetch_count = fields.integer::<u64>(prefetch_key)?;
        let seconds = fields
            .integer("reconnect-delay")?
            .unwrap_or(DEFAULT_RECONNECT_SECONDS);
        Ok(Self {
            ack_mode,
            prefetch_count: prefetch_count.map_or(DEFAULT_PREFETCH_COUNT, |count| {
                count.try_into().unwrap_or(u16::MAX)
            }),
            reconnect_delay: (seconds > 0).then(|| Duration::from_secs(seconds.into())),
        })
    }
}

pub(crate) fn value_of(parameter: &BridgeParameter) -> Value {
    serde_json::from_str(&parameter.json).unwrap_or_default()
}

/// The value as it may be shown to somebody who is not to see its passwords.
pub(crate) fn without_logins(mut value: Value) -> Value {
    let hide = |text: &mut Value| {
        let uri = text.as_str().and_then(|text| AmqpUri::parse(text).ok());
        *text = uri.map(|uri| uri.shown).into();
    };
    match &mut value {
        Value::Array(members) => {
            for member in members {
                *member = without_logins(member.take());
            }
        }
        Value::Object(fields) => {
            for (_, uris) in fields.iter_mut().filter(|(key, _)| key.ends_with("uri")) {
                match uris {
                    Value::Array(list) => list.iter_mut().for_each(hide),
                    one => hide(one),
                }
            }
        }
        _ => {}
    }
    value
}

fn object(value: &Value) -> Result<Object> {
    Object::new(value.clone()).map_err(|_| Error::new("'value' must be a JSON object"))
}

fn check_keys(fields: &Object, known: &[&str]) -> Result<()> {
    let Some(unknown) = fields.0.keys().find(|key| !known.contains(&key.as_str())) else {
        return Ok(());
    };
    let nearest = known
        .iter()
        .find(|key| strsim::levenshtein(key, unknown) <= 2);
    let hint = nearest
        .map(|key| format!("; did you mean '{key}'?"))
        .unwrap_or_default();
    Err(Error::new(format!("there is no key '{unknown:.60}'{hint}")))
}

/// A field that AMQP carries as a short string.
fn short_text(fields: &Object, key: &str) -> Result<Option<String>> {
    let text = fields.text(key)?.map(|text| short_string(key, text));
    Ok(text.transpose()?.map(String::from))
}

/// As [`short_text`], but forms send an empty one for none.
fn name(fields: &Object, key: &str) -> Result<Option<String>> {
    Ok(short_text(fields, key)?.filter(|name| !name.is_empty()))
}

/// One URI, or a list of at least one.
fn uris(fields: &Object, key: &str) -> Result<Vec<AmqpUri>> {
    let items = match fields.get(key).ok_or_else(|| missing(key))? {
        Value::Array(items) if items.is_empty() => return Err(missing(key)),
        Value::Array(items) => items.as_slice(),
        one => std::slice::from_ref(one),
    };
    let parse = |item: &Value| AmqpUri::parse(item.as_str().unwrap_or_default());
    let parsed: std::result::Result<_, _> = items.iter().map(parse).collect();
    parsed.map_err(|why| Error::new(format!("'{key}': {why}")))
}
