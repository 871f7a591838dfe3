//! Turns RabbitMQ's JSON for one thing into a command for the catalog. A request's body and an entry of a definitions
//! file have the same fields, so both come here.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json::{Object, missing};
use super::{Error, Result};
use crate::base::Name;
use crate::catalog::{
    ApplyTo, Binding, Catalog, Command, Destination, Hashing, Limit, Password, PolicyKind,
    PolicySpec,
};
use crate::message::QueueKind;

pub(crate) const VHOST_LIMITS: [(&str, Limit); 2] = [
    ("max-connections", Limit::VhostConnections),
    ("max-queues", Limit::VhostQueues),
];
pub(crate) const USER_LIMITS: [(&str, Limit); 2] = [
    ("max-connections", Limit::UserConnections),
    ("max-channels", Limit::UserChannels),
];

/// An export has some fields twice, once under `metadata`.
pub(crate) fn vhost(name: &str, fields: &Object, creator: Option<Name>) -> Result<Command> {
    if fields.flag("tracing")? == Some(true) {
        return Err(Error::new(
            "Lepus has no message tracing; bind a queue to the exchange instead",
        ));
    }
    let metadata = fields.object("metadata")?;
    let stated = |word: Option<String>| word.filter(|word| word != "undefined");
    let queue_type =
        stated(fields.word("default_queue_type")?).or(stated(metadata.word("default_queue_type")?));
    Ok(Command::PutVhost {
        name: name.into(),
        description: fields
            .text("description")?
            .or(metadata.text("description")?)
            .map(String::from),
        tags: fields.list("tags")?.or(metadata.list("tags")?),
        default_queue_type: match queue_type.as_deref() {
            None => None,
            Some("classic" | "rabbit_classic_queue") => Some(QueueKind::Classic),
            Some("quorum" | "rabbit_quorum_queue") => Some(QueueKind::Quorum),
            Some(other) => return Err(one_of("default_queue_type", "classic or quorum", other)),
        },
        protected: fields
            .flag("protected_from_deletion")?
            .or(metadata.flag("protected_from_deletion")?),
        creator,
    })
}

/// As in RabbitMQ, giving neither a password nor a hash leaves the user without one.
pub(crate) fn user(name: &str, fields: &Object, catalog: &Catalog) -> Result<Command> {
    let tags = fields.list("tags")?.ok_or_else(|| missing("tags"))?;
    let known = |name: String| {
        Hashing::from_name(&name)
            .ok_or_else(|| one_of("hashing_algorithm", "sha256, sha512 or md5", &name))
    };
    let stated = fields.word("hashing_algorithm")?.map(known).transpose()?;
    let hashing = stated.unwrap_or(catalog.defaults().hashing);
    let password = match (
        fields.text("password")?.unwrap_or_default(),
        fields.text("password_hash")?.unwrap_or_default(),
    ) {
        ("", hash) => {
            let hash = BASE64_STANDARD
                .decode(hash.trim())
                .map_err(|_| Error::new("'password_hash' is not base64"))?;
            Password {
                hashing: stated.or(Hashing::of_hash(&hash)).unwrap_or(hashing),
                hash,
            }
        }
        // Keeping the salt lets the same file be imported again without a change.
        (password, "") => match catalog.user(name).map(|user| &user.password) {
            Some(current) if current.hashing == hashing && current.admits(password.as_bytes()) => {
                current.clone()
            }
            _ => Password::new(hashing, password.as_bytes()),
        },
        _ => {
            return Err(Error::new(
                "give either 'password' or 'password_hash', not both",
            ));
        }
    };
    Ok(Command::PutUser {
        name: name.into(),
        password: Some(password),
        tags: Some(tags),
    })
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

/// A negative value, like none, lifts the limit.
pub(crate) fn limit(
    known: [(&str, Limit); 2],
    of: &str,
    name: &str,
    value: Option<i64>,
) -> Result<Command> {
    let unknown = || {
        Error::new(format!(
            "there is no limit '{name}', only {} and {}",
            known[0].0, known[1].0
        ))
    };
    let &(_, limit) = known
        .iter()
        .find(|(known, _)| *known == name)
        .ok_or_else(unknown)?;
    Ok(Command::SetLimit {
        limit,
        of: of.into(),
        value: value.and_then(|value| value.try_into().ok()),
    })
}

/// Sets those that `values` names.
pub(crate) fn limits(known: [(&str, Limit); 2], of: &str, values: &Object) -> Result<Vec<Command>> {
    values
        .0
        .keys()
        .map(|name| limit(known, of, name, values.integer(name)?))
        .collect()
}

pub(crate) fn policy(
    vhost: &str,
    kind: PolicyKind,
    name: &str,
    fields: &Object,
) -> Result<Command> {
    let scope = fields.word("apply-to")?.unwrap_or_else(|| "all".into());
    let scopes = || ApplyTo::ALL.map(ApplyTo::name).join(", ");
    let policy = PolicySpec {
        name: name.into(),
        pattern: fields.required_text("pattern")?.into(),
        apply_to: ApplyTo::from_name(&scope)
            .ok_or_else(|| one_of("apply-to", &scopes(), &scope))?,
        priority: fields.integer("priority")?.unwrap_or(0),
        definition: fields.settings("definition")?,
    };
    Ok(Command::PutPolicy {
        vhost: vhost.into(),
        kind,
        policy,
    })
}

pub(crate) fn exchange(vhost: &str, name: &str, fields: &Object) -> Result<Command> {
    Ok(Command::DeclareExchange {
        vhost: vhost.into(),
        name: name.into(),
        kind: fields.word("type")?.ok_or_else(|| missing("type"))?,
        durable: fields.flag("durable")?.unwrap_or(true),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        internal: fields.flag("internal")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    })
}

pub(crate) fn queue(vhost: &str, name: &str, fields: &Object) -> Result<Command> {
    let mut arguments = fields.settings("arguments")?;
    if let Some(kind) = fields
        .word("type")?
        .filter(|_| arguments.get("x-queue-type").is_none())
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

pub(crate) fn one_of(field: &str, allowed: &str, found: &str) -> Error {
    Error::new(format!("'{field}' must be {allowed}, not '{found:.60}'"))
}

pub(crate) fn unknown_component(component: &str) -> Error {
    Error::new(format!(
        "Lepus has no parameters of the component '{component}', only vhost-limits and operator_policy"
    ))
}
