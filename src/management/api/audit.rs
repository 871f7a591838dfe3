//! Handlers for the audit trail, for follows and for backups. RabbitMQ has none of them.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::audit::TrailFilter;
use crate::definitions::commands::one_of;
use crate::management::access::rule::{Admin, Leased, Management};
use crate::management::documents::audit::describe_sighted;
use crate::management::http::body;
use crate::management::operations::{audit, backup, follows};

const KINDS: &str = "queue, exchange, policy, vhost, user, parameter, connection or node";

pub(super) async fn list(request: ApiRequest) -> Reply {
    let parse_kind =
        |text: &str| serde_json::from_value(text.into()).map_err(|_| one_of("kind", KINDS, text));
    let filter = TrailFilter {
        vhost: request.optional_param("vhost").map(Into::into),
        kind: request.query("kind").map(parse_kind).transpose()?,
        name: request.query("object").map(Into::into),
    };
    request.list(audit::list(&request, filter).await?)
}

pub(super) async fn start_follow(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let id = follows::start(&request, vhost, &request.fields()?).await?;
    response::json(json!({ "id": id }))
}

pub(super) async fn read_follow(request: ApiRequest) -> Reply {
    let sightings = follows::read(&request, request.param("vhost"), request.param("id")).await?;
    let messages = sightings
        .latest
        .iter()
        .map(|(node, sighted)| describe_sighted(node, sighted));
    response::json(json!({
        "running": sightings.is_running,
        "matched": sightings.matched_count,
        "messages": Value::from_iter(messages),
    }))
}

pub(super) async fn stop_follow(request: ApiRequest) -> Reply {
    follows::stop(&request, request.param("vhost"), request.param("id")).await?;
    response::no_content()
}

pub(super) async fn backup(request: ApiRequest<Leased<Admin>>) -> Reply {
    Ok(body::streamed_bytes(backup::start(&request)))
}
