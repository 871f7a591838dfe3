//! Actions on messages and on the connections that carry them.

use crate::auth::Permission;
use crate::management::console::action::Next::{GoTo, ShowAnswer};
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::Form;
use crate::management::console::link::Link;
use crate::management::documents::message::Outgoing;
use crate::management::format::counted;
use crate::management::operations::connections;
use crate::management::operations::exchanges::resolve_alias;
use crate::management::operations::follows;
use crate::management::operations::messages::{self, GetOptions};
use crate::management::{Error, RequestContext, Result};

const MAX_GET_COUNT: u64 = 100;

pub(super) static ALL: &[&Action] = &[&PUBLISH, &GET, &FOLLOW, &STOP_FOLLOWING, &CLOSE_CONNECTION];

pub(crate) static PUBLISH: Action =
    Action::new("Publish", |context, form| Box::pin(publish(context, form))).then(ShowAnswer);

async fn publish(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let exchange = resolve_alias(form.required("exchange")?);
    let mut properties = form.table("properties")?;
    let delivery_mode = if form.has("persistent") { 2 } else { 1 };
    properties
        .entry("delivery_mode")
        .or_insert(delivery_mode.into());
    let headers = form.table("headers")?;
    if !headers.is_empty() {
        properties.insert("headers".into(), headers.into());
    }
    let mut fields = form.pick(&["routing_key", "payload", "payload_encoding"]);
    fields.0.insert("properties".into(), properties.into());

    let admitted = context.admit().await?;

    // As in the API, a refusal of the vhost comes before a fault in the fields.
    admitted.vhost(vhost)?;
    let outgoing = Outgoing::parse(&fields)?;
    let is_routed = messages::publish(&admitted, vhost, exchange, &outgoing).await?;
    Ok(Answer::Published { is_routed })
}

pub(crate) static GET: Action =
    Action::new("Get messages", |context, form| Box::pin(get(context, form)))
        .reviewed_by(|context, form| Box::pin(review_get(context, form)))
        .then(ShowAnswer);

async fn review_get(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = context
        .queue(
            form.required("vhost")?,
            form.required("name")?,
            Permission::Read,
        )
        .await?;
    let options = get_options(form)?;
    let text = format!(
        "Take up to {} from queue '{}' in vhost '{}'? They are not put back.",
        counted(options.count, "message"),
        queue.name,
        queue.vhost
    );
    Ok(options.removes().then(|| text.into()))
}

fn get_options(form: &Form) -> Result<GetOptions> {
    let options = GetOptions::parse(&form.pick(&["count", "ackmode"]))?;
    if options.count > MAX_GET_COUNT {
        return Err(Error::bad_request(format!(
            "A page shows at most {MAX_GET_COUNT} messages, so no more are taken at once"
        )));
    }
    Ok(options)
}

async fn get(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let queue = form.required("name")?;
    // As in the API, a refusal of the vhost comes before a fault in the fields.
    context.vhost(vhost)?;
    let fetched = messages::get(context, vhost, queue, get_options(form)?).await?;
    Ok(Answer::Messages(fetched))
}

pub(crate) static FOLLOW: Action = Action::new("Start following", |context, form| {
    Box::pin(follow(context, form))
});

async fn follow(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let fields = form.pick_filled(&["queue", "exchange", "routing_key", "header", "seconds"]);
    let id = follows::start(&context.admit().await?, vhost, &fields).await?;
    let page = match form.optional("queue") {
        Some(queue) => Link::within("follow-queue", vhost, queue),
        None => Link::within("follow-exchange", vhost, form.get("exchange")),
    };
    Ok(Answer::GoTo(page.with("id", id)))
}

pub(crate) static STOP_FOLLOWING: Action = Action::new("Stop following", |context, form| {
    Box::pin(stop_following(context, form))
});

async fn stop_following(context: &RequestContext, form: &Form) -> Result<Answer> {
    follows::stop(context, form.required("vhost")?, form.required("id")?).await?;
    Ok(Answer::Done)
}

pub(crate) static CLOSE_CONNECTION: Action = Action::new("Close connection", |context, form| {
    Box::pin(close(context, form))
})
.asking(
    "Close connection {name}? Its unacked messages are requeued, and its exclusive queues \
             are deleted.",
)
.with_notice("Closed connection {name}.")
.then(GoTo("connections"));

async fn close(context: &RequestContext, form: &Form) -> Result<Answer> {
    connections::close(context, form.required("name")?, None).await?;
    Ok(Answer::Done)
}
