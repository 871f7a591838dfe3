//! Actions on messages and on the connections that carry them.

use std::time::Duration;

use crate::management::console::action::Next::{GoTo, ShowAnswer};
use crate::management::console::action::{Action, Answer};
use crate::management::console::form::Form;
use crate::management::documents::message::Outgoing;
use crate::management::operations::connections;
use crate::management::operations::exchanges::resolve_alias;
use crate::management::operations::messages::{self, GetOptions};
use crate::management::{Error, RequestContext, Result};

/// How long a page waits for a replay to end or fail. After that the page shows its progress.
const REPLAY_WAIT: Duration = Duration::from_millis(500);

pub(super) static ALL: &[&Action] = &[&PUBLISH, &GET, &REPLAY, &CLOSE_CONNECTION];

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
        .asking("Take up to {count} from queue '{name}' in vhost '{vhost}'? They are not put back.")
        .unless(|form| form.get("ackmode").ends_with("requeue_true"))
        .then(ShowAnswer);

async fn get(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let queue = form.required("name")?;
    // As in the API, a refusal of the vhost comes before a fault in the fields.
    context.vhost(vhost)?;
    let options = GetOptions::parse(&form.pick(&["count", "ackmode"]))?;
    let fetched = messages::get(context, vhost, queue, options).await?;
    Ok(Answer::Messages(fetched))
}

pub(crate) static REPLAY: Action =
    Action::new("Replay", |context, form| Box::pin(replay(context, form)));

async fn replay(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?.to_owned();
    let queue = form.required("name")?.to_owned();
    let fields = form.pick_filled(&["count"]);
    let context = context.clone();
    // A task of its own, so that the replay goes on after the page has been sent.
    let task = tokio::spawn(async move {
        let context = context.admit().await?;
        messages::replay(&context, &vhost, &queue, &fields).await
    });
    let Ok(ended) = tokio::time::timeout(REPLAY_WAIT, task).await else {
        return Ok(Answer::Done);
    };
    match ended {
        Ok(result) => result.map(|_| Answer::Done),
        Err(_cancelled) => Err(Error::unavailable("the broker is shutting down")),
    }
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
