//! Handlers for queues.

use std::sync::Arc;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Leased, Management};
use crate::management::operations::queues::{self, DeleteConditions};

pub(super) async fn list(request: ApiRequest) -> Reply {
    let queues = queues::list(&request, request.optional_param("vhost"))?;
    request.list_borrowed(queues, Arc::clone)
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    let queue = queues::details(&request, request.param("vhost"), request.param("name")).await?;
    request.show(queue)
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
