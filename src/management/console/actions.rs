//! Everything that the console can change, each as the request to the API that does it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::action::Action;
use super::action::Next::{Go, Show};
use super::form::Form;
use crate::catalog::Catalog;
use crate::definitions::definition_json;
use crate::definitions::json::Object;
use crate::management::{Error, RequestContext, Result, UserTag};

#[rustfmt::skip]
const ALL: [&Action; 31] = [
    &DECLARE_QUEUE, &PURGE, &DELETE_QUEUE, &DECLARE_EXCHANGE, &DELETE_EXCHANGE, &BIND, &UNBIND,
    &PUBLISH, &GET, &REPLAY, &CLOSE,
    &ADD_USER, &UPDATE_USER, &DELETE_USER, &PERMIT, &REVOKE, &PERMIT_TOPICS, &REVOKE_TOPICS,
    &ADD_VHOST, &UPDATE_VHOST, &DELETE_VHOST, &LIMIT_VHOST, &UNLIMIT_VHOST, &LIMIT_USER, &UNLIMIT_USER,
    &PUT_POLICY, &DELETE_POLICY, &PUT_OPERATOR_POLICY, &DELETE_OPERATOR_POLICY, &PREVIEW, &IMPORT,
];

pub(crate) fn named(label: &str) -> Result<&'static Action> {
    let unknown = || Error::bad_request(format!("There is no action '{label:.60}'"));
    ALL.into_iter()
        .find(|action| action.label == label)
        .ok_or_else(unknown)
}

pub(crate) static DECLARE_QUEUE: Action = Action::new(
    "Declare queue",
    "PUT queues/{vhost}/{name}",
    "Declared queue '{name}'.",
)
.sending(queue)
.then(Go("queue?vhost={vhost}&name={name}"));

pub(crate) static PURGE: Action = Action::new(
    "Purge queue",
    "DELETE queues/{vhost}/{name}/contents",
    "Purged queue '{name}'.",
)
.asking("Purge queue '{name}' in vhost '{vhost}'? Every ready message in it is lost.");

pub(crate) static DELETE_QUEUE: Action = Action::new(
    "Delete queue",
    "DELETE queues/{vhost}/{name}",
    "Deleted queue '{name}'.",
)
.asking(
    "Delete queue '{name}' in vhost '{vhost}'? Its messages and bindings are lost, and its consumers are cancelled.",
)
.then(Go("queues"));

pub(crate) static DECLARE_EXCHANGE: Action = Action::new(
    "Declare exchange",
    "PUT exchanges/{vhost}/{name}",
    "Declared exchange '{name}'.",
)
.sending(exchange)
.then(Go("exchange?vhost={vhost}&name={name}"));

pub(crate) static DELETE_EXCHANGE: Action =
    Action::new("Delete exchange", "DELETE exchanges/{vhost}/{name}", "Deleted exchange '{name}'.")
        .asking("Delete exchange '{name}' in vhost '{vhost}'? Its bindings are lost, and publishing to it will fail.")
        .then(Go("exchanges"));

pub(crate) static BIND: Action = Action::new(
    "Bind",
    "POST bindings/{vhost}/e/{source}/{kind}/{destination}",
    "Bound '{destination}' to '{source}'.",
)
.sending(|form, _| {
    body(json!({ "routing_key": form.get("routing_key"), "arguments": form.table("arguments")? }))
});

pub(crate) static UNBIND: Action = Action::new(
    "Unbind",
    "DELETE bindings/{vhost}/e/{source}/{kind}/{destination}/{key}",
    "Unbound '{destination}' from '{source}'.",
)
.asking(
    "Unbind '{destination}' from '{source}'? Messages that only the key '{routing_key}' routes there no longer arrive.",
);

pub(crate) static PUBLISH: Action =
    Action::new("Publish", "POST exchanges/{vhost}/{exchange}/publish", "")
        .sending(message)
        .then(Show);

pub(crate) static GET: Action = Action::new("Get messages", "POST queues/{vhost}/{name}/get", "")
    .sending(|form, _| {
        let (count, mode) = (form.get("count"), form.get("ackmode"));
        body(json!({ "count": count, "ackmode": mode, "encoding": "base64", "truncate": super::message_view::SHOWN_BYTES }))
    })
    .asking("Take up to {count} from queue '{name}' in vhost '{vhost}'? They are not put back.")
    .unless(|form| form.get("ackmode").ends_with("requeue_true"))
    .then(Show);

pub(crate) static REPLAY: Action = Action::new("Replay", "POST queues/{vhost}/{name}/replay", "")
    .sending(|form, _| body(form.pick_given(&["count"])))
    .running_long();

pub(crate) static CLOSE: Action = Action::new("Close connection", "DELETE connections/{name}", "Closed connection {name}.")
    .asking("Close connection {name}? Its unacked messages are requeued, and its exclusive queues are deleted.")
    .then(Go("connections"));

pub(crate) static ADD_USER: Action =
    Action::new("Add user", "PUT users/{name}", "Added user '{name}'.")
        .sending(
            |form, actor| match administered(actor)?.user(form.get("name")) {
                Some(user) => Err(Error::bad_request(format!(
                    "There already is a user '{}'",
                    user.name
                ))),
                None => body(form.pick(&["password", "tags"])),
            },
        )
        .then(Go("user?name={name}"));

pub(crate) static UPDATE_USER: Action =
    Action::new("Update user", "PUT users/{name}", "Updated user '{name}'.").sending(user);

pub(crate) static DELETE_USER: Action = Action::new(
    "Delete user",
    "DELETE users/{name}",
    "Deleted user '{name}'.",
)
.asking("Delete user '{name}'? Its permissions are lost, and its connections are closed.")
.then(Go("users"));

pub(crate) static PERMIT: Action = Action::new(
    "Set permissions",
    "PUT permissions/{vhost}/{user}",
    "Set the permissions of '{user}' in '{vhost}'.",
)
.sending(|form, _| body(form.pick(&["configure", "write", "read"])));

pub(crate) static REVOKE: Action = Action::new(
    "Revoke",
    "DELETE permissions/{vhost}/{user}",
    "Revoked the permissions of '{user}' in '{vhost}'.",
)
.asking(
    "Revoke the permissions of user '{user}' in vhost '{vhost}'? It can no longer connect there.",
);

pub(crate) static PERMIT_TOPICS: Action = Action::new(
    "Set topic permissions",
    "PUT topic-permissions/{vhost}/{user}",
    "Restricted '{user}' on '{exchange}'.",
)
.sending(|form, _| body(form.pick(&["exchange", "write", "read"])));

pub(crate) static REVOKE_TOPICS: Action = Action::new(
    "Clear",
    "DELETE topic-permissions/{vhost}/{user}/{exchange}",
    "Cleared the topic permissions of '{user}' on '{exchange}'.",
)
.asking(
    "Clear the topic permissions of user '{user}' on exchange '{exchange}'? It may then use any routing key there.",
);

pub(crate) static ADD_VHOST: Action =
    Action::new("Add vhost", "PUT vhosts/{name}", "Added vhost '{name}'.")
        .sending(
            |form, actor| match administered(actor)?.vhost(form.get("name")) {
                Some(vhost) => Err(Error::bad_request(format!(
                    "There already is a vhost '{}'",
                    vhost.name
                ))),
                None => vhost(form, actor),
            },
        )
        .then(Go("vhost?name={name}"));

pub(crate) static UPDATE_VHOST: Action = Action::new(
    "Update vhost",
    "PUT vhosts/{name}",
    "Updated vhost '{name}'.",
)
.sending(vhost);

pub(crate) static DELETE_VHOST: Action = Action::new("Delete vhost", "DELETE vhosts/{name}", "Deleted vhost '{name}'.")
    .asking("Delete vhost '{name}'? All its messages and definitions are lost, and its connections are closed.")
    .then(Go("vhosts"));

pub(crate) static LIMIT_VHOST: Action = Action::new(
    "Set vhost limit",
    "PUT vhost-limits/{name}/{limit}",
    "Set {limit} of '{name}' to {value}.",
)
.sending(|form, _| body(form.pick(&["value"])));

pub(crate) static UNLIMIT_VHOST: Action = Action::new(
    "Lift vhost limit",
    "DELETE vhost-limits/{name}/{limit}",
    "Lifted {limit} of '{name}'.",
)
.asking("Lift the limit {limit} of vhost '{name}'?");

pub(crate) static LIMIT_USER: Action = Action::new(
    "Set user limit",
    "PUT user-limits/{name}/{limit}",
    "Set {limit} of '{name}' to {value}.",
)
.sending(|form, _| body(form.pick(&["value"])));

pub(crate) static UNLIMIT_USER: Action = Action::new(
    "Lift user limit",
    "DELETE user-limits/{name}/{limit}",
    "Lifted {limit} of '{name}'.",
)
.asking("Lift the limit {limit} of user '{name}'?");

pub(crate) static PUT_POLICY: Action = Action::new(
    "Save policy",
    "PUT policies/{vhost}/{name}",
    "Saved policy '{name}'.",
)
.sending(policy);

pub(crate) static DELETE_POLICY: Action = Action::new(
    "Delete policy",
    "DELETE policies/{vhost}/{name}",
    "Deleted policy '{name}'.",
)
.asking("Delete policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.")
.then(Go("policies"));

pub(crate) static PUT_OPERATOR_POLICY: Action = Action::new(
    "Save operator policy",
    "PUT operator-policies/{vhost}/{name}",
    "Saved operator policy '{name}'.",
)
.sending(policy);

pub(crate) static DELETE_OPERATOR_POLICY: Action = Action::new(
    "Delete operator policy",
    "DELETE operator-policies/{vhost}/{name}",
    "Deleted operator policy '{name}'.",
)
.asking("Delete operator policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.")
.then(Go("operator-policies"));

pub(crate) static PREVIEW: Action = Action::new(
    "Preview changes",
    "POST definitions{/into}?dry_run=true",
    "",
)
.sending(|form, _| Ok(form.file.to_vec()))
.then(Show);

pub(crate) static IMPORT: Action = Action::new(
    "Import",
    "POST definitions{/into}",
    "Imported the definitions.",
)
.sending(|form, _| {
    BASE64_STANDARD
        .decode(form.get("previewed"))
        .map_err(|why| Error::bad_request(why.to_string()))
});

fn queue(form: &Form, _: &RequestContext) -> Result<Vec<u8>> {
    let mut arguments = form.table("arguments")?;
    arguments.extend(form.pick_given(&[
        "x-queue-type",
        "x-dead-letter-exchange",
        "x-dead-letter-routing-key",
    ]));
    if arguments
        .get("x-dead-letter-exchange")
        .is_some_and(|name| name == super::link::DEFAULT_EXCHANGE)
    {
        arguments["x-dead-letter-exchange"] = "".into();
    }
    let numbers = Object(form.pick_given(&["x-message-ttl", "x-max-length", "x-max-priority"]));
    for name in numbers.0.keys() {
        arguments.insert(name.clone(), numbers.integer::<i64>(name)?.into());
    }
    body(
        json!({ "durable": form.has("durable"), "auto_delete": form.has("auto_delete"), "arguments": arguments }),
    )
}

fn exchange(form: &Form, _: &RequestContext) -> Result<Vec<u8>> {
    let mut arguments = form.table("arguments")?;
    arguments.extend(form.pick_given(&["alternate-exchange"]));
    let mut fields: Map<_, _> = ["durable", "auto_delete", "internal"]
        .into_iter()
        .map(|flag| (flag.into(), form.has(flag).into()))
        .collect();
    fields.extend([
        ("type".into(), form.get("type").into()),
        ("arguments".into(), arguments.into()),
    ]);
    body(fields)
}

fn message(form: &Form, _: &RequestContext) -> Result<Vec<u8>> {
    let mut properties = form.table("properties")?;
    properties
        .entry("delivery_mode")
        .or_insert((1 + u8::from(form.has("persistent"))).into());
    properties.extend(
        Some(form.table("headers")?)
            .filter(|all| !all.is_empty())
            .map(|all| ("headers".into(), all.into())),
    );
    let mut fields = form.pick(&["routing_key", "payload", "payload_encoding"]);
    fields.insert("properties".into(), properties.into());
    body(fields)
}

/// The API takes a user without a password to have none, and here a blank one means that it stays.
fn user(form: &Form, actor: &RequestContext) -> Result<Vec<u8>> {
    match administered(actor)?
        .user(form.get("name"))
        .filter(|_| !form.has("password"))
    {
        Some(user) => {
            let mut fields = definition_json::user(user);
            fields["tags"] = form.get("tags").into();
            body(fields)
        }
        None => body(form.pick(&["password", "tags"])),
    }
}

fn vhost(form: &Form, _: &RequestContext) -> Result<Vec<u8>> {
    let mut fields = form.pick(&["description", "tags", "default_queue_type"]);
    fields.insert(
        "protected_from_deletion".into(),
        form.has("protected").into(),
    );
    body(fields)
}

fn policy(form: &Form, _: &RequestContext) -> Result<Vec<u8>> {
    let mut fields = form.pick(&["pattern", "apply-to"]);
    fields.extend(form.pick_given(&["priority"]));
    fields.insert("definition".into(), form.table("definition")?.into());
    body(fields)
}

/// What is read here does not pass through the API, so it needs the same check.
/// What a form builds on must be current, or it could write back an old password.
fn administered(actor: &RequestContext) -> Result<Arc<Catalog>> {
    actor.caller.require(UserTag::Administrator)?;
    actor.context.current_catalog()
}

fn body(fields: impl Into<Value>) -> Result<Vec<u8>> {
    Ok(fields.into().to_string().into())
}
