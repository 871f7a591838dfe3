//! Handlers for the status of shovels and federation links.

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::bridges::State;
use crate::catalog::Component;
use crate::definitions::bridges::without_logins;
use crate::management::access::UserTag;
use crate::management::access::rule::{Leased, Monitoring, Policymaker};
use crate::management::operations::bridges;
use crate::management::operations::parameters::{self, ParameterId};

pub(super) async fn list_shovels(request: ApiRequest<Monitoring>) -> Reply {
    request.list(bridges::shovels(&request, request.optional_param("vhost")).await?)
}

/// As in RabbitMQ, this gives the parameter. Only those who may set it see its passwords.
pub(super) async fn show_shovel(request: ApiRequest<Monitoring>) -> Reply {
    let mut parameter = parameters::entry_of(
        &request,
        shovel_id(request.param("vhost"), request.param("name")),
    )?;
    if !request.caller.is(UserTag::Policymaker) {
        parameter["value"] = without_logins(parameter["value"].take());
    }
    request.show(parameter)
}

pub(super) async fn delete_shovel(request: ApiRequest<Leased<Policymaker>>) -> Reply {
    let id = shovel_id(request.param("vhost"), request.param("name"));
    response::changed(parameters::delete(&request, id).await?)
}

pub(super) async fn restart_shovel(request: ApiRequest<Monitoring>) -> Reply {
    bridges::restart_shovel(&request, request.param("vhost"), request.param("name")).await?;
    response::no_content()
}

pub(super) async fn list_links(request: ApiRequest<Monitoring>) -> Reply {
    request.list(bridges::links(&request, request.optional_param("vhost")).await?)
}

pub(super) async fn list_links_down(request: ApiRequest<Monitoring>) -> Reply {
    let mut links = bridges::links(&request, request.optional_param("vhost")).await?;
    links.retain(|link| !matches!(link.report.state, State::Running | State::Blocked(_)));
    request.list(links)
}

/// The id is the same on every node, so the node in the path is not needed.
pub(super) async fn restart_link(request: ApiRequest<Monitoring>) -> Reply {
    bridges::restart_link(&request, request.param("vhost"), request.param("id")).await?;
    response::no_content()
}

fn shovel_id<'a>(vhost: &'a str, name: &'a str) -> ParameterId<'a> {
    ParameterId {
        component: Component::Shovel.name(),
        vhost,
        name,
    }
}
