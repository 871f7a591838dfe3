//! Handlers for queues.

use std::sync::Arc;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::catalog::QueueDef;
use crate::management::access::rule::{Leased, Management};
use crate::management::documents::queue::describe_replicas;
use crate::management::operations::conversion;
use crate::management::operations::queues::{self, DeleteConditions};
use crate::management::{Error, Result};
use crate::message::QueueKind;

pub(super) async fn list(request: ApiRequest) -> Reply {
    let queues = queues::list(&request, request.optional_param("vhost"))?;
    read_heads(&request, &queues).await?;
    request.list_borrowed(queues, Arc::clone)
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    let queue = queues::details(&request, request.param("vhost"), request.param("name")).await?;
    read_heads(&request, &[&queue.queue]).await?;
    request.show(queue)
}

async fn read_heads(request: &ApiRequest, queues: &[&Arc<QueueDef>]) -> Result<()> {
    if request.wants_statistic("head_message_timestamp")? {
        let client = &request.state.direct_client;
        client.read_head_timestamps(queues.iter().copied()).await;
    }
    Ok(())
}

/// The replicas of a quorum queue. Only this node's own row has the indexes of its Raft log.
pub(super) async fn quorum_status(request: ApiRequest) -> Reply {
    let queue = queues::find(&request, request.param("vhost"), request.param("name"))?;
    if queue.settings.kind != QueueKind::Quorum {
        return Err(Error::bad_request("it is not a quorum queue"));
    }
    response::json(describe_replicas(queue, &request.nodes))
}

pub(super) async fn declare(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let fields = request.fields()?;
    response::changed(queues::declare(&request, vhost, request.param("name"), &fields).await?)
}

pub(super) async fn delete(request: ApiRequest<Leased<Management>>) -> Reply {
    let conditions = DeleteConditions {
        if_unused: request.query_flag("if-unused")?,
        if_empty: request.query_flag("if-empty")?,
    };
    let vhost = request.param("vhost");
    queues::delete(&request, vhost, request.param("name"), conditions).await?;
    response::no_content()
}

pub(super) async fn purge(request: ApiRequest) -> Reply {
    queues::purge(&request, request.param("vhost"), request.param("name")).await?;
    response::no_content()
}

pub(super) async fn discard_draining(request: ApiRequest<Leased<Management>>) -> Reply {
    queues::discard_draining(&request, request.param("vhost"), request.param("name")).await?;
    response::no_content()
}

pub(super) async fn pause(request: ApiRequest<Leased<Management>>) -> Reply {
    queues::set_paused(
        &request,
        request.param("vhost"),
        request.param("name"),
        true,
    )
    .await?;
    response::no_content()
}

pub(super) async fn resume(request: ApiRequest<Leased<Management>>) -> Reply {
    queues::set_paused(
        &request,
        request.param("vhost"),
        request.param("name"),
        false,
    )
    .await?;
    response::no_content()
}

pub(super) async fn convert(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    request.show(
        conversion::convert(&request, vhost, request.param("name"), &request.fields()?).await?,
    )
}
