//! Handlers for policies and operator policies.

use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::Leased;
use crate::management::operations::policies::{self, Kind};
use crate::management::operations::policy_preview;

pub(super) async fn list<K: Kind>(request: ApiRequest) -> Reply {
    let vhost = request.optional_param("vhost");
    request.list(policies::list::<K>(&request, vhost)?)
}

pub(super) async fn show<K: Kind>(request: ApiRequest<K::Editor>) -> Reply {
    let vhost = request.param("vhost");
    request.show(policies::find::<K>(&request, vhost, request.param("name"))?)
}

pub(super) async fn put<K: Kind>(request: ApiRequest<Leased<K::Editor>>) -> Reply {
    let vhost = request.vhost_param()?;
    let fields = request.fields()?;
    let name = request.param("name");
    if request.query_flag("dry_run")? {
        return response::json(json!(policy_preview::preview::<K>(
            &request, vhost, name, &fields
        )?));
    }
    response::changed(policies::put::<K>(&request, vhost, name, &fields).await?)
}

pub(super) async fn delete<K: Kind>(request: ApiRequest<Leased<K::Editor>>) -> Reply {
    let vhost = request.param("vhost");
    response::changed(policies::delete::<K>(&request, vhost, request.param("name")).await?)
}
