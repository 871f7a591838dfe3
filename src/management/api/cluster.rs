//! Handlers that change a cluster's members, and the replicas and leaders of its quorum queues.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Admin, Leased};
use crate::management::operations::membership::{self, Joined};
use crate::management::operations::replicas::{self, ReplicaChange};

pub(super) async fn join(request: ApiRequest<Admin>) -> Reply {
    let fields = request.fields()?;
    match membership::join(&request, &fields).await? {
        Joined::AlreadyMember => response::no_content(),
        Joined::Restarting => Ok(StatusCode::ACCEPTED.into_response()),
    }
}

pub(super) async fn forget(request: ApiRequest<Leased<Admin>>) -> Reply {
    response::changed(membership::forget(&request, request.param("name")).await?)
}

/// Lists what is given up with the member's data.
pub(super) async fn replace(request: ApiRequest<Leased<Admin>>) -> Reply {
    let name = request.param("name");
    let losses = if request.query_flag("dry_run")? {
        membership::preview_replacement(&request, name)?
    } else {
        membership::replace(&request, name).await?
    };
    let rows = losses.iter().map(|loss| {
        json!({
            "vhost": loss.queue.vhost,
            "name": loss.queue.name,
            "kind": loss.kind(),
            "given_up": loss.extent(),
        })
    });
    response::json(rows.collect())
}

pub(super) async fn add_replica(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    replicas::add(&request, vhost, request.param("name"), &request.fields()?).await?;
    response::no_content()
}

pub(super) async fn remove_replica(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    replicas::remove(&request, vhost, request.param("name"), &request.fields()?).await?;
    response::no_content()
}

pub(super) async fn grow(request: ApiRequest<Leased<Admin>>) -> Reply {
    let changes = replicas::grow(&request, request.param("node"), &request.fields()?).await?;
    list_changes(&changes)
}

pub(super) async fn shrink(request: ApiRequest<Leased<Admin>>) -> Reply {
    list_changes(&replicas::shrink(&request, request.param("node")).await?)
}

pub(super) async fn rebalance(request: ApiRequest<Leased<Admin>>) -> Reply {
    replicas::rebalance(&request, &request.fields()?).await?;
    response::no_content()
}

fn list_changes(changes: &[ReplicaChange]) -> Reply {
    let rows = changes.iter().map(|change| {
        json!({
            "vhost": change.queue.vhost,
            "name": change.queue.name,
            "size": change.replica_count,
            "result": change.failure.as_deref().unwrap_or("ok"),
        })
    });
    response::json(rows.collect())
}
