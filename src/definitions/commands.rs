//! Turns RabbitMQ's JSON for one object into a catalog command. The body of an API request and an
//! entry of a definitions file have the same fields, so both are read here.
//!
//! These functions check only the shape of the JSON. The catalog decides whether a command is
//! valid.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json::{Object, missing};
use super::{Error, Result};
use crate::base::Name;
use crate::catalog::{
    ApplyTo, Binding, Catalog, Command, Destination, Hashing, Limit, Password, PolicyKind,
    PolicySpec,
};
use crate::message::QueueKind;

/// The limits that a vhost or a user can have, each with its name in JSON.
pub(crate) type LimitNames = [(&'static str, Limit); 2];

pub(crate) const VHOST_LIMITS: LimitNames = [
    ("max-connections", Limit::VhostConnections),
    ("max-queues", Limit::VhostQueues),
];
pub(crate) const USER_LIMITS: LimitNames = [
    ("max-connections", Limit::UserConnections),
    ("max-channels", Limit::UserChannels),
];

/// An export has some fields twice, at the top and under `metadata`. The one at the top wins.
pub(crate) fn vhost(name: &str, fields: &Object, creator: Option<Name>) -> Result<Command> {
    let metadata = fields.object("metadata")?;
    let queue_type = stated_queue_type(fields)?.or(stated_queue_type(&metadata)?);
    let description = fields
        .text("description")?
        .or(metadata.text("description")?);
    let tags = fields.list("tags")?.or(metadata.list("tags")?);
    let default_queue_type = match queue_type.as_deref() {
        None => None,
        Some("classic" | "rabbit_classic_queue") => Some(QueueKind::Classic),
        Some("quorum" | "rabbit_quorum_queue") => Some(QueueKind::Quorum),
        Some(other) => return Err(one_of("default_queue_type", "classic or quorum", other)),
    };
    let protected = fields
        .flag("protected_from_deletion")?
        .or(metadata.flag("protected_from_deletion")?);
    Ok(Command::PutVhost {
        name: name.into(),
        description: description.map(String::from),
        tags,
        default_queue_type,
        protected,
        creator,
    })
}

/// RabbitMQ writes `undefined` for a vhost that has no default queue type.
fn stated_queue_type(fields: &Object) -> Result<Option<String>> {
    let queue_type = fields.keyword("default_queue_type")?;
    Ok(queue_type.filter(|name| name != "undefined"))
}

pub(crate) fn user(name: &str, fields: &Object, catalog: &Catalog) -> Result<Command> {
    let tags = fields.list("tags")?.ok_or_else(|| missing("tags"))?;
    Ok(Command::PutUser {
        name: name.into(),
        password: Some(user_password(name, fields, catalog)?),
        tags: Some(tags),
    })
}

/// As in RabbitMQ, giving neither a password nor a hash leaves the user without a password: the
/// hash is then empty.
fn user_password(user: &str, fields: &Object, catalog: &Catalog) -> Result<Password> {
    let stated_hashing = stated_hashing(fields)?;
    let hashing = stated_hashing.unwrap_or(catalog.defaults().hashing);
    let password = fields.text("password")?.unwrap_or_default();
    let encoded_hash = fields.text("password_hash")?.unwrap_or_default();

    if password.is_empty() {
        let hash = BASE64_STANDARD
            .decode(encoded_hash.trim())
            .map_err(|_| Error::new("'password_hash' is not base64"))?;
        let hashing = stated_hashing
            .or(Hashing::of_hash(&hash))
            .unwrap_or(hashing);
        return Ok(Password { hashing, hash });
    }
    if !encoded_hash.is_empty() {
        return Err(Error::new(
            "give either 'password' or 'password_hash', not both",
        ));
    }
    // Keeping the current salt lets the same file be imported again without a change.
    if let Some(existing) = catalog.user(user)
        && existing.password.hashing == hashing
        && existing.password.matches(password.as_bytes())
    {
        return Ok(existing.password.clone());
    }
    Ok(Password::new(hashing, password.as_bytes()))
}

fn stated_hashing(fields: &Object) -> Result<Option<Hashing>> {
    let Some(name) = fields.keyword("hashing_algorithm")? else {
        return Ok(None);
    };
    match Hashing::from_name(&name) {
        Some(hashing) => Ok(Some(hashing)),
        None => Err(one_of("hashing_algorithm", "sha256, sha512 or md5", &name)),
    }
}

pub(crate) fn permissions(vhost: &str, user: &str, fields: &Object) -> Result<Command> {
    Ok(Command::SetPermissions {
        vhost: vhost.into(),
        user: user.into(),
        configure: fields.required_text("configure")?.into(),
        write: fields.required_text("write")?.into(),
        read: fields.required_text("read")?.into(),
    })
}

pub(crate) fn topic_permissions(vhost: &str, user: &str, fields: &Object) -> Result<Command> {
    Ok(Command::SetTopicPermissions {
        vhost: vhost.into(),
        user: user.into(),
        exchange: fields.required_text("exchange")?.into(),
        write: fields.required_text("write")?.into(),
        read: fields.required_text("read")?.into(),
    })
}

/// Sets the limit `name` of `owner`, which is a vhost or a user. A negative value, like none, lifts
/// the limit.
pub(crate) fn limit(
    known: LimitNames,
    owner: &str,
    name: &str,
    value: Option<i64>,
) -> Result<Command> {
    let Some(&(_, limit)) = known.iter().find(|(known_name, _)| *known_name == name) else {
        let [(first, _), (second, _)] = known;
        return Err(Error::new(format!(
            "there is no limit '{name}', only {first} and {second}"
        )));
    };
    Ok(Command::SetLimit {
        limit,
        of: owner.into(),
        value: value.and_then(|value| u64::try_from(value).ok()),
    })
}

/// Sets each limit that `values` names, and leaves the others as they are.
pub(crate) fn limits(known: LimitNames, owner: &str, values: &Object) -> Result<Vec<Command>> {
    let names = values.0.keys();
    names
        .map(|name| limit(known, owner, name, values.integer(name)?))
        .collect()
}

pub(crate) fn policy(
    vhost: &str,
    kind: PolicyKind,
    name: &str,
    fields: &Object,
) -> Result<Command> {
    let apply_to = fields.keyword("apply-to")?.unwrap_or_else(|| "all".into());
    let policy = PolicySpec {
        name: name.into(),
        pattern: fields.required_text("pattern")?.into(),
        apply_to: parse_apply_to("apply-to", &apply_to)?,
        priority: priority(fields)?,
        definition: fields.settings("definition")?,
    };
    Ok(Command::PutPolicy {
        vhost: vhost.into(),
        kind,
        policy,
    })
}

/// RabbitMQ also takes a fraction, which is rounded here.
fn priority(fields: &Object) -> Result<i64> {
    match fields.get("priority") {
        Some(number) if number.is_f64() => Ok(number.as_f64().unwrap_or_default().round() as i64),
        _ => Ok(fields.integer("priority")?.unwrap_or(0)),
    }
}

/// `field` is what the input calls this setting, for the error.
pub(super) fn parse_apply_to(field: &str, name: &str) -> Result<ApplyTo> {
    ApplyTo::from_name(name).ok_or_else(|| {
        let allowed = ApplyTo::ALL.map(ApplyTo::name).join(", ");
        one_of(field, &allowed, name)
    })
}

pub(crate) fn exchange(vhost: &str, name: &str, fields: &Object) -> Result<Command> {
    Ok(Command::DeclareExchange {
        vhost: vhost.into(),
        name: name.into(),
        kind: fields.keyword("type")?.ok_or_else(|| missing("type"))?,
        durable: fields.flag("durable")?.unwrap_or(true),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        internal: fields.flag("internal")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    })
}

/// The field `type` stands for the argument `x-queue-type`, which wins if both are given.
pub(crate) fn queue(vhost: &str, name: &str, fields: &Object) -> Result<Command> {
    let mut arguments = fields.settings("arguments")?;
    if let Some(kind) = fields.keyword("type")?
        && arguments.get("x-queue-type").is_none()
    {
        arguments.insert("x-queue-type", kind.as_str().into());
    }
    Ok(Command::DeclareQueue {
        vhost: vhost.into(),
        name: name.into(),
        durable: fields.flag("durable")?.unwrap_or(true),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        owner: None,
        server_named: false,
        arguments,
    })
}

pub(crate) fn binding(
    vhost: &str,
    source: &str,
    destination: Destination,
    fields: &Object,
) -> Result<Binding> {
    Ok(Binding {
        vhost: vhost.into(),
        source: source.into(),
        destination,
        routing_key: fields.text("routing_key")?.unwrap_or_default().into(),
        arguments: fields.table("arguments")?,
    })
}

/// The error for a field whose value is not among those allowed.
pub(crate) fn one_of(field: &str, allowed: &str, found: &str) -> Error {
    Error::new(format!("'{field}' must be {allowed}, not '{found:.60}'"))
}

pub(crate) fn unknown_component(component: &str) -> Error {
    Error::new(format!(
        "Lepus has no parameters of the component '{component}', only shovel, \
         federation-upstream, federation-upstream-set, vhost-limits and operator_policy"
    ))
}
