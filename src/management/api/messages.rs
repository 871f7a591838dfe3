//! Handlers for the messages in queues. RabbitMQ has only the first two.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Leased, Management, Migrator};
use crate::management::direct_client::Fetched;
use crate::management::documents::message::{Outgoing, PayloadFormat};
use crate::management::http::body;
use crate::management::operations::messages::{self, GetOptions, PeekRange};
use crate::management::operations::search::{self, Query};
use crate::management::operations::{append, key_backlogs, transfers};

pub(super) async fn publish(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let outgoing = Outgoing::parse(&request.fields()?)?;
    let is_routed = messages::publish(&request, vhost, request.exchange_param(), &outgoing).await?;
    response::json(json!({ "routed": is_routed }))
}

pub(super) async fn get(request: ApiRequest) -> Reply {
    let vhost = request.vhost_param()?;
    let fields = request.fields()?;
    let options = GetOptions::parse(&fields)?;
    // A bad format must fail the request before any message has been taken.
    let format = PayloadFormat::parse(&fields)?;
    let fetched = messages::get(&request, vhost, request.param("name"), options).await?;
    list(fetched, format)
}

pub(super) async fn peek(request: ApiRequest) -> Reply {
    let query = request.query_fields();
    let offset = query.integer("offset")?.unwrap_or(0);
    let range = PeekRange::new(offset, query.integer("count")?)?;
    let format = PayloadFormat::parse(&query)?;
    let vhost = request.param("vhost");
    let fetched = messages::peek(&request, vhost, request.param("name"), range).await?;
    list(fetched, format)
}

pub(super) async fn search(request: ApiRequest) -> Reply {
    let vhost = request.vhost_param()?;
    let fields = request.query_fields();
    let format = PayloadFormat::parse(&fields)?;
    let found = search::search(
        &request,
        vhost,
        request.param("name"),
        &Query::parse(&fields)?,
    )
    .await?;
    let messages = found
        .messages
        .iter()
        .map(|message| format.describe(message));
    response::json(json!({
        "messages": Value::from_iter(messages),
        "searched": found.searched_count,
        "next": found.next.map(|id| id.to_string()),
    }))
}

pub(super) async fn key_backlogs(request: ApiRequest) -> Reply {
    let rows = key_backlogs::list(&request, request.param("vhost"), request.param("name")).await?;
    response::json(Value::from(rows))
}

pub(super) async fn body(request: ApiRequest) -> Reply {
    let id = request.query("id").unwrap_or_default();
    let found = search::find(&request, request.param("vhost"), request.param("name"), id).await?;
    Ok(body::download(
        &format!("{}.bin", found.id),
        found.message().body.to_vec(),
    ))
}

pub(super) async fn move_messages(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let moved =
        transfers::move_messages(&request, vhost, request.param("name"), &request.fields()?)
            .await?;
    response::json(json!({ "moved": moved.done }))
}

pub(super) async fn remove(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let removed =
        transfers::remove(&request, vhost, request.param("name"), &request.fields()?).await?;
    response::json(json!({ "removed": removed.done }))
}

pub(super) async fn replay(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let replayed =
        transfers::replay(&request, vhost, request.param("name"), &request.fields()?).await?;
    response::json(json!({ "replayed": replayed.done, "skipped": replayed.skipped }))
}

pub(super) async fn replay_progress(request: ApiRequest) -> Reply {
    let vhost = request.param("vhost");
    let progress = transfers::replay_progress(&request, vhost, request.param("name")).await?;
    let mut document = json!({
        "replayed": progress.counts.done,
        "skipped": progress.counts.skipped,
        "total": progress.counts.total,
        "running": progress.ended_at.is_none(),
    });
    if let Some(reason) = progress.failure {
        document["error"] = reason.into();
    }
    request.show(document)
}

fn list(messages: Vec<Fetched>, format: PayloadFormat) -> Reply {
    let messages = messages.into_iter();
    response::array(messages.map(move |message| format.describe(&message)))
}

pub(super) async fn append(request: ApiRequest<Leased<Migrator>>) -> Reply {
    let appended = append::append(
        &request,
        request.param("vhost"),
        request.param("name"),
        &request.body,
    )
    .await?;
    response::json(json!(appended))
}
