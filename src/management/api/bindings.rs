//! Handlers for bindings.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::Result;
use crate::management::access::rule::{Leased, Management, Rule};
use crate::management::documents::binding::percent_encoded;
use crate::management::operations::bindings::{self, Ends};

pub(super) async fn list(request: ApiRequest) -> Reply {
    request.list(bindings::list(&request, request.optional_param("vhost"))?)
}

pub(super) async fn from_exchange(request: ApiRequest) -> Reply {
    let vhost = request.param("vhost");
    let exchange = request.exchange_param();
    request.list(bindings::from_exchange(&request, vhost, exchange)?)
}

pub(super) async fn to_exchange(request: ApiRequest) -> Reply {
    let vhost = request.param("vhost");
    let exchange = request.exchange_param();
    request.list(bindings::to_exchange(&request, vhost, exchange)?)
}

pub(super) async fn to_queue(request: ApiRequest) -> Reply {
    let vhost = request.param("vhost");
    request.list(bindings::to_queue(&request, vhost, request.param("name"))?)
}

pub(super) async fn between(request: ApiRequest) -> Reply {
    request.list(bindings::between(&request, &ends(&request)?)?)
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    let ends = ends(&request)?;
    request.show(bindings::find(&request, &ends, request.param("key"))?)
}

/// `Location` is the URL of the new binding, relative to that of the request.
pub(super) async fn bind(request: ApiRequest<Leased<Management>>) -> Reply {
    let key = bindings::bind(&request, ends(&request)?, &request.fields()?).await?;
    let location = format!(
        "{}/{}",
        percent_encoded(request.param("name").as_bytes()),
        percent_encoded(key.as_bytes())
    );
    Ok((StatusCode::CREATED, [(header::LOCATION, location)]).into_response())
}

pub(super) async fn unbind(request: ApiRequest<Leased<Management>>) -> Reply {
    let ends = ends(&request)?;
    response::changed(bindings::unbind(&request, &ends, request.param("key")).await?)
}

fn ends<R: Rule>(request: &ApiRequest<R>) -> Result<Ends<'_>> {
    Ends::parse(
        request.vhost_param()?,
        request.param("source"),
        request.param("kind"),
        request.param("name"),
    )
}
