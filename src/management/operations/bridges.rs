//! Lists and restarts the shovels and federation links of all nodes.

use crate::audit::{Fact, ObjectKind};
use crate::bridges::{BridgeId, BridgeKind};
use crate::catalog::Catalog;
use crate::management::access::RequestContext;
use crate::management::access::rule::{Admitted, Monitoring};
use crate::management::cluster::rpc::{self, Request, Response};
use crate::management::documents::bridge::BridgeOnNode;
use crate::management::{Error, Result};

pub(crate) async fn shovels(
    context: &Admitted<Monitoring>,
    vhost: Option<&str>,
) -> Result<Vec<BridgeOnNode>> {
    let mut bridges = in_scope(context, vhost).await?;
    bridges.retain(|bridge| bridge.report.id.kind == BridgeKind::Shovel);
    Ok(bridges)
}

pub(crate) async fn links(
    context: &Admitted<Monitoring>,
    vhost: Option<&str>,
) -> Result<Vec<BridgeOnNode>> {
    let mut bridges = in_scope(context, vhost).await?;
    bridges.retain(|bridge| bridge.report.id.kind != BridgeKind::Shovel);
    Ok(bridges)
}

pub(crate) async fn restart_shovel(
    context: &Admitted<Monitoring>,
    vhost: &str,
    name: &str,
) -> Result<()> {
    let shovels = shovels(context, Some(vhost)).await?;
    restart(
        context,
        shovels
            .into_iter()
            .find(|shovel| *shovel.report.id.name == *name),
    )
    .await
}

pub(crate) async fn restart_link(
    context: &Admitted<Monitoring>,
    vhost: &str,
    id: &str,
) -> Result<()> {
    let links = links(context, Some(vhost)).await?;
    restart(context, links.into_iter().find(|link| link.link_id() == id)).await
}

/// The bridges of every vhost, in the order of their ids. It checks no permission.
pub(crate) async fn all(context: &RequestContext) -> Vec<BridgeOnNode> {
    let mut bridges = Vec::new();
    if !context.catalog.has_had_bridges() {
        return bridges;
    }
    for (node, response) in rpc::ask_all(context, Request::ListBridges).await {
        if let Response::Bridges(reports) = response {
            bridges.extend(reports.into_iter().map(|report| BridgeOnNode {
                node: node.id,
                node_name: node.name.clone(),
                report,
            }));
        }
    }
    // A deleted bridge is still on its node's board while it settles what it has published.
    bridges.retain(|bridge| is_defined(&bridge.report.id, &context.catalog));
    bridges.sort_by(|one, other| one.report.id.cmp(&other.report.id));
    bridges
}

fn is_defined(id: &BridgeId, catalog: &Catalog) -> bool {
    let vhost = catalog.vhost(&id.vhost);
    vhost.is_some_and(|it| it.bridge_parameter(id.kind.component(), &id.name).is_some())
}

async fn in_scope(context: &RequestContext, only: Option<&str>) -> Result<Vec<BridgeOnNode>> {
    if let Some(name) = only {
        context.vhost(name)?;
    }
    let mut bridges = all(context).await;
    bridges.retain(|bridge| {
        let vhost = &*bridge.report.id.vhost;
        only.is_none_or(|only| only == vhost) && context.caller.may_view_vhost(vhost)
    });
    Ok(bridges)
}

async fn restart(context: &RequestContext, bridge: Option<BridgeOnNode>) -> Result<()> {
    let BridgeOnNode { node, report, .. } = bridge.ok_or_else(Error::not_found)?;
    let id = report.id;
    let fact = Fact::new("bridge.restarted", ObjectKind::Parameter, &id.name).in_vhost(&id.vhost);
    let response = rpc::ask(&context.state, node, Request::RestartBridge(id)).await;
    response.ok_or_else(|| Error::unavailable("the node that runs it did not answer"))?;
    context.record(fact);
    Ok(())
}
