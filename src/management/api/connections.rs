//! Handlers for connections, channels and consumers.

use std::borrow::Cow;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::operations::connections::{self, Filter};

pub(super) async fn list(request: ApiRequest) -> Reply {
    request.list(connections::list(&request, filter(&request)).await?)
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    request.show(connections::find(&request, request.param("name")).await?)
}

pub(super) async fn close(request: ApiRequest) -> Reply {
    let reason = close_reason(&request);
    connections::close(&request, request.param("name"), reason.as_deref()).await?;
    response::no_content()
}

pub(super) async fn close_all_of_user(request: ApiRequest) -> Reply {
    let reason = close_reason(&request);
    connections::close_all_of_user(&request, request.param("user"), reason.as_deref()).await?;
    response::no_content()
}

pub(super) async fn channels(request: ApiRequest) -> Reply {
    request.list(connections::channels(&request, filter(&request)).await?)
}

pub(super) async fn channels_of_connection(request: ApiRequest) -> Reply {
    let connection = connections::find(&request, request.param("name")).await?;
    request.list(connection.channels())
}

pub(super) async fn show_channel(request: ApiRequest) -> Reply {
    request.show(connections::find_channel(&request, request.param("name")).await?)
}

pub(super) async fn consumers(request: ApiRequest) -> Reply {
    request.list(connections::consumers(&request, request.optional_param("vhost")).await?)
}

fn filter(request: &ApiRequest) -> Filter<'_> {
    Filter {
        vhost: request.optional_param("vhost"),
        user: request.optional_param("user"),
    }
}

fn close_reason(request: &ApiRequest) -> Option<Cow<'_, str>> {
    let reason = request.headers.get("x-reason")?;
    Some(String::from_utf8_lossy(reason.as_bytes()))
}
