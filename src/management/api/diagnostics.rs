//! Handlers that explain a route, map a vhost's topology and list findings. RabbitMQ lacks them.

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::diagnostics::{FindingScope, Topology};
use crate::management::documents::routing::describe_topology;
use crate::management::operations::exchanges;

const MAX_TOPOLOGY_NODES: usize = 500;

pub(super) async fn explain(request: ApiRequest) -> Reply {
    let vhost = request.vhost_param()?;
    let fields = request.fields()?;
    let route = exchanges::explain(&request, vhost, request.exchange_param(), &fields)?;
    response::json(route)
}

pub(super) async fn topology(request: ApiRequest) -> Reply {
    let vhost = request.vhost(request.param("vhost"))?;
    let topology = match Topology::focus(vhost, request.query("queue"), request.query("exchange"))?
    {
        Some(focus) => Topology::around(vhost, focus, MAX_TOPOLOGY_NODES),
        None => Topology::of_vhost(vhost, MAX_TOPOLOGY_NODES),
    };
    response::json(describe_topology(vhost, &topology))
}

pub(super) async fn findings(request: ApiRequest) -> Reply {
    request.list(request.findings(FindingScope::Everything).await)
}
