//! Handlers for runtime parameters, global parameters and the cluster's name.

use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::definitions;
use crate::definitions::json::missing;
use crate::management::Result;
use crate::management::access::rule::{Admin, Leased, Policymaker, Rule};
use crate::management::operations::parameters::{self, ParameterId};

pub(super) async fn list(request: ApiRequest<Policymaker>) -> Reply {
    let component = request.optional_param("component");
    let vhost = request.optional_param("vhost");
    request.list(parameters::list(&request, component, vhost)?)
}

pub(super) async fn show(request: ApiRequest<Policymaker>) -> Reply {
    request.show(parameters::find(&request, parameter_id(&request)?)?)
}

pub(super) async fn put(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    let id = parameter_id(&request)?;
    response::changed(parameters::put(&request, id, &request.fields()?).await?)
}

pub(super) async fn pause(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    response::changed(parameters::set_paused(&request, parameter_id(&request)?, true).await?)
}

pub(super) async fn resume(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    response::changed(parameters::set_paused(&request, parameter_id(&request)?, false).await?)
}

pub(super) async fn delete(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    response::changed(parameters::delete(&request, parameter_id(&request)?).await?)
}

pub(super) async fn list_global(request: ApiRequest<Policymaker>) -> Reply {
    request.list(parameters::list_global(&request))
}

pub(super) async fn show_global(request: ApiRequest<Policymaker>) -> Reply {
    request.show(parameters::find_global(&request, request.param("name"))?)
}

pub(super) async fn put_global(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    let fields = request.fields()?;
    let value = fields.get("value").ok_or_else(|| missing("value"))?;
    response::changed(parameters::put_global(&request, request.param("name"), value).await?)
}

pub(super) async fn delete_global(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    response::changed(parameters::delete_global(&request, request.param("name")).await?)
}

pub(super) async fn cluster_name(request: ApiRequest) -> Reply {
    let name = definitions::parameters::cluster_name(&request.catalog, request.config());
    response::json(json!({ "name": name }))
}

pub(super) async fn rename_cluster(request: ApiRequest<Leased<Admin>>) -> Reply {
    let fields = request.fields()?;
    let name = fields.required_text("name")?;
    parameters::rename_cluster(&request, name).await?;
    response::no_content()
}

fn parameter_id<R: Rule>(request: &ApiRequest<R>) -> Result<ParameterId<'_>> {
    Ok(ParameterId {
        component: request.param("component"),
        vhost: request.vhost_param()?,
        name: request.param("name"),
    })
}
