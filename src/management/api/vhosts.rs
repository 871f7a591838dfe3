//! Handlers for vhosts and their limits.

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Admin, Leased};
use crate::management::cluster::traffic;
use crate::management::operations::vhosts;

pub(super) async fn list(request: ApiRequest) -> Reply {
    traffic::refresh(&request.state).await;
    request.list(vhosts::list(&request))
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    traffic::refresh(&request.state).await;
    request.show(vhosts::find(&request, request.param("name"))?)
}

pub(super) async fn put(request: ApiRequest<Leased<Admin>>) -> Reply {
    response::changed(vhosts::put(&request, request.param("name"), &request.fields()?).await?)
}

pub(super) async fn delete(request: ApiRequest<Leased<Admin>>) -> Reply {
    response::changed(vhosts::delete(&request, request.param("name")).await?)
}

pub(super) async fn protect(request: ApiRequest<Leased<Admin>>) -> Reply {
    let name = request.param("name");
    response::changed(vhosts::set_deletion_protection(&request, name, true).await?)
}

pub(super) async fn unprotect(request: ApiRequest<Leased<Admin>>) -> Reply {
    let name = request.param("name");
    response::changed(vhosts::set_deletion_protection(&request, name, false).await?)
}

pub(super) async fn limits(request: ApiRequest) -> Reply {
    request.list(vhosts::limits(&request, request.optional_param("vhost"))?)
}

/// Responds with 204 even for a new limit.
pub(super) async fn set_limit(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    vhosts::set_limit(&request, vhost, request.param("limit"), &request.fields()?).await?;
    response::no_content()
}

pub(super) async fn lift_limit(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    response::changed(vhosts::lift_limit(&request, vhost, request.param("limit")).await?)
}
