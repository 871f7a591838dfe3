//! Handlers for exchanges.

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Leased, Management};
use crate::management::cluster::traffic;
use crate::management::operations::exchanges;

pub(super) async fn list(request: ApiRequest) -> Reply {
    traffic::refresh(&request.state).await;
    request.list(exchanges::list(&request, request.optional_param("vhost"))?)
}

pub(super) async fn show(request: ApiRequest) -> Reply {
    traffic::refresh(&request.state).await;
    let vhost = request.param("vhost");
    request.show(exchanges::find(&request, vhost, request.exchange_param())?)
}

pub(super) async fn declare(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let name = request.exchange_param();
    response::changed(exchanges::declare(&request, vhost, name, &request.fields()?).await?)
}

pub(super) async fn delete(request: ApiRequest<Leased<Management>>) -> Reply {
    let vhost = request.vhost_param()?;
    let name = request.exchange_param();
    let if_unused = request.query_flag("if-unused")?;
    response::changed(exchanges::delete(&request, vhost, name, if_unused).await?)
}
