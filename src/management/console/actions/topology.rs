//! Actions on queues, exchanges and bindings.

use crate::management::console::action::Next::GoTo;
use crate::management::console::action::{Action, Answer};
use crate::management::console::form::Form;
use crate::management::operations::bindings::{self, Ends};
use crate::management::operations::exchanges::{self, DEFAULT_EXCHANGE_ALIAS, resolve_alias};
use crate::management::operations::queues::{self, DeleteConditions};
use crate::management::{RequestContext, Result};

pub(super) static ALL: &[&Action] = &[
    &DECLARE_QUEUE,
    &PURGE_QUEUE,
    &DELETE_QUEUE,
    &DECLARE_EXCHANGE,
    &DELETE_EXCHANGE,
    &BIND,
    &UNBIND,
];

pub(crate) static DECLARE_QUEUE: Action = Action::new("Declare queue", |cx, form| {
    Box::pin(declare_queue(cx, form))
})
.with_notice("Declared queue '{name}'.")
.then(GoTo("queue?vhost={vhost}&name={name}"));

async fn declare_queue(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    let mut arguments = form.table("arguments")?;
    let texts = form.pick_filled(&[
        "x-queue-type",
        "x-dead-letter-exchange",
        "x-dead-letter-routing-key",
    ]);
    arguments.extend(texts.0);
    // A blank field means no dead-letter exchange, so the form names the default one by its alias.
    if let Some(exchange) = arguments.get_mut("x-dead-letter-exchange")
        && *exchange == DEFAULT_EXCHANGE_ALIAS
    {
        *exchange = "".into();
    }
    let numbers = form.pick_filled(&["x-message-ttl", "x-max-length", "x-max-priority"]);
    for name in numbers.0.keys() {
        arguments.insert(name.clone(), numbers.integer::<i64>(name)?.into());
    }
    let mut fields = form.pick_checkboxes(&["durable", "auto_delete"]);
    fields.0.insert("arguments".into(), arguments.into());
    queues::declare(&cx.admit().await?, vhost, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static PURGE_QUEUE: Action =
    Action::new("Purge queue", |cx, form| Box::pin(purge_queue(cx, form)))
        .asking("Purge queue '{name}' in vhost '{vhost}'? Every ready message in it is lost.")
        .with_notice("Purged queue '{name}'.");

async fn purge_queue(cx: &RequestContext, form: &Form) -> Result<Answer> {
    queues::purge(cx, form.required("vhost")?, form.required("name")?).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_QUEUE: Action =
    Action::new("Delete queue", |cx, form| Box::pin(delete_queue(cx, form)))
        .asking(
            "Delete queue '{name}' in vhost '{vhost}'? Its messages and bindings are lost, and its \
             consumers are cancelled.",
        )
        .with_notice("Deleted queue '{name}'.")
        .then(GoTo("queues"));

async fn delete_queue(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    queues::delete(&cx.admit().await?, vhost, name, DeleteConditions::default()).await?;
    Ok(Answer::Done)
}

pub(crate) static DECLARE_EXCHANGE: Action = Action::new("Declare exchange", |cx, form| {
    Box::pin(declare_exchange(cx, form))
})
.with_notice("Declared exchange '{name}'.")
.then(GoTo("exchange?vhost={vhost}&name={name}"));

async fn declare_exchange(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = resolve_alias(form.required("name")?);
    let mut arguments = form.table("arguments")?;
    arguments.extend(form.pick_filled(&["alternate-exchange"]).0);
    let mut fields = form.pick_checkboxes(&["durable", "auto_delete", "internal"]);
    fields.0.insert("type".into(), form.get("type").into());
    fields.0.insert("arguments".into(), arguments.into());
    exchanges::declare(&cx.admit().await?, vhost, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_EXCHANGE: Action = Action::new("Delete exchange", |cx, form| {
    Box::pin(delete_exchange(cx, form))
})
.asking(
    "Delete exchange '{name}' in vhost '{vhost}'? Its bindings are lost, and publishing to \
             it will fail.",
)
.with_notice("Deleted exchange '{name}'.")
.then(GoTo("exchanges"));

async fn delete_exchange(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = resolve_alias(form.required("name")?);
    let if_unused = false;
    exchanges::delete(&cx.admit().await?, vhost, name, if_unused).await?;
    Ok(Answer::Done)
}

pub(crate) static BIND: Action = Action::new("Bind", |cx, form| Box::pin(bind(cx, form)))
    .with_notice("Bound '{destination}' to '{source}'.");

async fn bind(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let ends = binding_ends(form)?;
    let mut fields = form.pick(&["routing_key"]);
    let arguments = form.table("arguments")?;
    fields.0.insert("arguments".into(), arguments.into());
    bindings::bind(&cx.admit().await?, ends, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static UNBIND: Action = Action::new("Unbind", |cx, form| Box::pin(unbind(cx, form)))
    .asking(
        "Unbind '{destination}' from '{source}'? Messages that only the key '{routing_key}' routes \
         there no longer arrive.",
    )
    .with_notice("Unbound '{destination}' from '{source}'.");

async fn unbind(cx: &RequestContext, form: &Form) -> Result<Answer> {
    let ends = binding_ends(form)?;
    let key = form.required("key")?;
    bindings::unbind(&cx.admit().await?, &ends, key).await?;
    Ok(Answer::Done)
}

fn binding_ends(form: &Form) -> Result<Ends<'_>> {
    Ends::parse(
        form.required("vhost")?,
        form.required("source")?,
        form.required("kind")?,
        form.required("destination")?,
    )
}
