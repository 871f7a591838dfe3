//! Actions on queues, exchanges and bindings.

use crate::catalog::QueueDef;
use crate::definitions::json::Object;
use crate::management::console::action::Next::GoTo;
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::Form;
use crate::management::diagnostics::BrokenRoute;
use crate::management::format::counted;
use crate::management::operations::bindings::{self, Ends};
use crate::management::operations::conversion;
use crate::management::operations::exchanges::{self, DEFAULT_EXCHANGE_ALIAS, resolve_alias};
use crate::management::operations::queues::{self, DeleteConditions};
use crate::management::{RequestContext, Result};

pub(super) static ALL: &[&Action] = &[
    &DECLARE_QUEUE,
    &PURGE_QUEUE,
    &DELETE_QUEUE,
    &PAUSE_QUEUE,
    &RESUME_QUEUE,
    &CONVERT_QUEUE,
    &DECLARE_EXCHANGE,
    &DELETE_EXCHANGE,
    &BIND,
    &UNBIND,
];

pub(crate) static DECLARE_QUEUE: Action = Action::new("Declare queue", |context, form| {
    Box::pin(declare_queue(context, form))
})
.reviewed_by(|context, form| Box::pin(review_declaration(context, form)))
.with_notice("Declared queue '{name}'.")
.then(GoTo("queue?vhost={vhost}&name={name}"));

async fn declare_queue(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    queues::declare(&context.admit().await?, vhost, name, &queue_fields(form)?).await?;
    Ok(Answer::Done)
}

async fn review_declaration(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let vhost = context.vhost(form.required("vhost")?)?;
    let arguments = queue_fields(form)?.object("arguments")?;
    let Some(exchange) = arguments.text("x-dead-letter-exchange")? else {
        return Ok(None);
    };
    let broken = BrokenRoute::to(
        vhost,
        exchange,
        arguments.text("x-dead-letter-routing-key")?,
    );
    let question = form.fill_text("Declare queue '{name}' all the same?");
    Ok(broken.map(|route| format!("{} {question}", route.warning()).into()))
}

fn queue_fields(form: &Form) -> Result<Object> {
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
    Ok(fields)
}

pub(crate) static PURGE_QUEUE: Action = Action::new("Purge queue", |context, form| {
    Box::pin(purge_queue(context, form))
})
.reviewed_by(|context, form| Box::pin(review_purge(context, form)))
.destructive()
.with_notice("Purged queue '{name}'.");

async fn review_purge(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = named_queue(context, form)?;
    let messages = counted(queue.metrics.ready.get(), "ready message");
    let text = format!(
        "Purge queue '{}' in vhost '{}', and lose its {messages}?",
        queue.name, queue.vhost
    );
    Ok(Some(text.into()))
}

fn named_queue<'a>(context: &'a RequestContext, form: &Form) -> Result<&'a QueueDef> {
    Ok(queues::find(
        context,
        form.required("vhost")?,
        form.required("name")?,
    )?)
}

async fn purge_queue(context: &RequestContext, form: &Form) -> Result<Answer> {
    queues::purge(context, form.required("vhost")?, form.required("name")?).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_QUEUE: Action = Action::new("Delete queue", |context, form| {
    Box::pin(delete_queue(context, form))
})
.reviewed_by(|context, form| Box::pin(review_deletion(context, form)))
.destructive()
.with_notice("Deleted queue '{name}'.")
.then(GoTo("queues"));

async fn review_deletion(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = named_queue(context, form)?;
    let text = format!(
        "Delete queue '{}' in vhost '{}', with its {} and its bindings? That cancels {}.",
        queue.name,
        queue.vhost,
        counted(queue.metrics.message_count(), "message"),
        counted(queue.metrics.consumers.get(), "consumer")
    );
    Ok(Some(text.into()))
}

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

pub(crate) static PAUSE_QUEUE: Action = Action::new("Pause queue", |context, form| {
    Box::pin(set_paused(context, form, true))
})
.with_notice("Paused queue '{name}'. It takes messages, and delivers none.");

pub(crate) static RESUME_QUEUE: Action = Action::new("Resume queue", |context, form| {
    Box::pin(set_paused(context, form, false))
})
.with_notice("Resumed queue '{name}'.");

async fn set_paused(context: &RequestContext, form: &Form, is_paused: bool) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    queues::set_paused(&context.admit().await?, vhost, name, is_paused).await?;
    Ok(Answer::Done)
}

pub(crate) static CONVERT_QUEUE: Action = Action::new("Convert queue", |context, form| {
    Box::pin(convert(context, form))
})
.reviewed_by(|context, form| Box::pin(review_conversion(context, form)))
.with_notice("Queue '{name}' is now a {type} queue.");

async fn review_conversion(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = named_queue(context, form)?;
    let consequence = match form.required("type")? {
        "classic" => "It then has no replicas, and a restart keeps only its persistent messages.",
        _ => {
            "It then stores every message, delivers by priority, and \
             has a delivery limit of 20 unless one is set."
        }
    };
    let text = format!(
        "Convert queue '{}' in vhost '{}', with its {}, to a {} queue? {consequence}",
        queue.name,
        queue.vhost,
        counted(queue.metrics.message_count(), "message"),
        form.get("type")
    );
    Ok(Some(text.into()))
}

async fn convert(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    conversion::convert(&context.admit().await?, vhost, name, &form.pick(&["type"])).await?;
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
