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

pub(crate) static DECLARE_QUEUE: Action = Action::new("Declare queue", |context, form| {
    Box::pin(declare_queue(context, form))
})
.with_notice("Declared queue '{name}'.")
.then(GoTo("queue?vhost={vhost}&name={name}"));

async fn declare_queue(context: &RequestContext, form: &Form) -> Result<Answer> {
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
    queues::declare(&context.admit().await?, vhost, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static PURGE_QUEUE: Action = Action::new("Purge queue", |context, form| {
    Box::pin(purge_queue(context, form))
})
.asking("Purge queue '{name}' in vhost '{vhost}'? Every ready message in it is lost.")
.with_notice("Purged queue '{name}'.");

async fn purge_queue(context: &RequestContext, form: &Form) -> Result<Answer> {
    queues::purge(context, form.required("vhost")?, form.required("name")?).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_QUEUE: Action = Action::new("Delete queue", |context, form| {
    Box::pin(delete_queue(context, form))
})
.asking(
    "Delete queue '{name}' in vhost '{vhost}'? Its messages and bindings are lost, and its \
             consumers are cancelled.",
)
.with_notice("Deleted queue '{name}'.")
.then(GoTo("queues"));

async fn delete_queue(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    queues::delete(
        &context.admit().await?,
        vhost,
        name,
        DeleteConditions::default(),
    )
    .await?;
    Ok(Answer::Done)
}

pub(crate) static DECLARE_EXCHANGE: Action = Action::new("Declare exchange", |context, form| {
    Box::pin(declare_exchange(context, form))
})
.with_notice("Declared exchange '{name}'.")
.then(GoTo("exchange?vhost={vhost}&name={name}"));

async fn declare_exchange(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = resolve_alias(form.required("name")?);
    let mut arguments = form.table("arguments")?;
    arguments.extend(form.pick_filled(&["alternate-exchange"]).0);
    let mut fields = form.pick_checkboxes(&["durable", "auto_delete", "internal"]);
    fields.0.insert("type".into(), form.get("type").into());
    fields.0.insert("arguments".into(), arguments.into());
    exchanges::declare(&context.admit().await?, vhost, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_EXCHANGE: Action = Action::new("Delete exchange", |context, form| {
    Box::pin(delete_exchange(context, form))
})
.asking(
    "Delete exchange '{name}' in vhost '{vhost}'? Its bindings are lost, and publishing to \
             it will fail.",
)
.with_notice("Deleted exchange '{name}'.")
.then(GoTo("exchanges"));

async fn delete_exchange(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = resolve_alias(form.required("name")?);
    let if_unused = false;
    exchanges::delete(&context.admit().await?, vhost, name, if_unused).await?;
    Ok(Answer::Done)
}

pub(crate) static BIND: Action = Action::new("Bind", |context, form| Box::pin(bind(context, form)))
    .with_notice("Bound '{destination}' to '{source}'.");

async fn bind(context: &RequestContext, form: &Form) -> Result<Answer> {
    let ends = binding_ends(form)?;
    let mut fields = form.pick(&["routing_key"]);
    let arguments = form.table("arguments")?;
    fields.0.insert("arguments".into(), arguments.into());
    bindings::bind(&context.admit().await?, ends, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static UNBIND: Action = Action::new("Unbind", |context, form| {
    Box::pin(unbind(context, form))
})
.asking(
    "Unbind '{destination}' from '{source}'? Messages that only the key '{routing_key}' routes \
         there no longer arrive.",
)
.with_notice("Unbound '{destination}' from '{source}'.");

async fn unbind(context: &RequestContext, form: &Form) -> Result<Answer> {
    let ends = binding_ends(form)?;
    let key = form.required("key")?;
    bindings::unbind(&context.admit().await?, &ends, key).await?;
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
