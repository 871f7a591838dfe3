//! Handlers that publish, get, peek at and replay messages. RabbitMQ lacks the last two.

use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Leased, Management};
use crate::management::direct_client::Fetched;
use crate::management::documents::message::{Outgoing, PayloadFormat};
use crate::management::operations::messages::{self, GetOptions, PeekRange};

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

pub(super) async fn replay(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let done = messages::replay(&request, vhost, request.param("name"), &request.fields()?).await?;
    response::json(json!({ "replayed": done.replayed, "skipped": done.skipped }))
}

pub(super) async fn replay_progress(request: ApiRequest) -> Reply {
    let vhost = request.param("vhost");
    let progress = messages::replay_progress(&request, vhost, request.param("name")).await?;
    request.show(json!({
        "replayed": progress.done.replayed,
        "skipped": progress.done.skipped,
        "total": progress.done.total,
        "running": progress.ended_at.is_none(),
    }))
}

fn list(messages: Vec<Fetched>, format: PayloadFormat) -> Reply {
    let messages = messages.into_iter();
    response::array(messages.map(move |message| format.describe(&message)))
}
