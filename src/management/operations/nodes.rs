//! Shows the cluster's nodes, and controls this one.
//!
//! Nothing here needs the lease: an operator must be able to drain or stop a node that is cut off.

use super::connections;
use crate::audit::{Fact, ObjectKind};
use crate::cluster::Member;
use crate::config::{DiskLimit, MemoryWatermark, logger};
use crate::management::access::rule::{Admin, Admitted, Monitoring};
use crate::management::cluster::leadership;
use crate::management::documents::node::Overview;
use crate::management::{Caller, Error, RequestContext, Result, UserTag};
use crate::shard::NodeState;

/// A monitor's overview counts all connections, and any other user's counts only its own.
pub(crate) async fn overview(context: &RequestContext) -> Result<Overview> {
    let mut overview = Overview {
        connection_count: 0,
        channel_count: 0,
    };
    if context.caller.is(UserTag::Monitoring) {
        for node in context.nodes.running() {
            overview.connection_count += node.stats.connection_count;
            overview.channel_count += node.stats.channel_count;
        }
    } else if let Some(user) = context.caller.user()
        && context.nodes.is_lone()
    {
        // A user's quotas count only this node, but reading them asks no shard.
        overview.connection_count = user.connections.taken();
        overview.channel_count = user.channels.taken();
    } else {
        for connection in connections::list(context, connections::Filter::default()).await? {
            overview.connection_count += 1;
            overview.channel_count += connection.report.channels.len() as u64;
        }
    }
    Ok(overview)
}

pub(crate) fn list(context: &Admitted<Monitoring>) -> Vec<Member> {
    context.nodes.all().to_vec()
}

pub(crate) fn find(context: &Admitted<Monitoring>, name: &str) -> Result<Member> {
    let node = context.nodes.all().iter().find(|node| *node.name == *name);
    node.cloned().ok_or_else(Error::not_found)
}

/// Guards the figures that nodes do not tell each other.
pub(crate) fn require_this_node(context: &Admitted<Monitoring>, name: &str) -> Result<()> {
    if find(context, name)?.id == context.nodes.me().id {
        return Ok(());
    }
    Err(Error::bad_request(format!(
        "only node '{name}' itself knows that: ask its own API"
    )))
}

pub(crate) fn set_memory_watermark(context: &Admitted<Admin>, watermark: MemoryWatermark) {
    context
        .node_state()
        .resources
        .set_memory_watermark(watermark);
    context.node_state().check_resources();
}

pub(crate) fn set_disk_limit(context: &Admitted<Admin>, limit: DiskLimit) {
    context.node_state().resources.set_disk_limit(limit);
    context.node_state().check_resources();
}

/// Puts this node under maintenance, and waits a while for other nodes to lead its queues.
pub(crate) async fn drain(context: &Admitted<Admin>) {
    let closed_count = context.nodes.me().stats.connection_count;
    context
        .record(node_fact(context, "node.drained").with("connections", closed_count.cast_signed()));
    context.node_state().close_client_ports();
    context.node_state().set_drained(true);
    leadership::transfer_all_from_this_node(context).await;
}

/// Ends the maintenance of this node.
pub(crate) fn revive(context: &Admitted<Admin>) -> Result<()> {
    context.record(node_fact(context, "node.revived"));
    context.node_state().set_drained(false);
    resume_listeners(context)
}

/// Refuses new clients, and keeps those that are connected.
pub(crate) fn suspend_listeners(context: &Admitted<Admin>) {
    context.node_state().close_client_ports();
}

pub(crate) fn resume_listeners(context: &Admitted<Admin>) -> Result<()> {
    if context.node_state().is_drained() {
        return Err(Error::bad_request(
            "the node is under maintenance: revive it",
        ));
    }
    let opened = context.node_state().open_client_ports();
    opened.map_err(|error| Error::unavailable(error.to_string()))
}

pub(crate) fn set_log_level(context: &Admitted<Admin>, level: &str) -> Result<()> {
    // A higher level hides the audit's lines, so the change is logged under the level `info`.
    let set = |level| {
        logger::set_level(level)
            .map_err(|expected| Error::bad_request(format!("'level' must be {expected}")))
    };
    set(level)?;
    set("info")?;
    context.record(node_fact(context, "node.log_level.set").with("level", level));
    set(level)
}

pub(crate) fn reopen_log(_: &Admitted<Admin>) -> Result<()> {
    logger::reopen_file().map_err(|error| Error::unavailable(error.to_string()))
}

pub(crate) fn clear_auth_cache(context: &Admitted<Admin>) {
    if let Some(backends) = &context.node_state().backends {
        backends.clear_cache();
    }
}

pub(crate) fn stop(context: &Admitted<Admin>) -> Result<()> {
    if !matches!(context.caller, Caller::Owner) {
        return Err(Error::forbidden(
            "only the control socket can stop the broker: run lepus ctl on its host",
        ));
    }
    context.record(node_fact(context, "node.stopped"));
    NodeState::request_stop().map_err(|error| Error::unavailable(error.to_string()))
}

pub(super) fn node_fact(context: &RequestContext, action: &'static str) -> Fact {
    Fact::new(action, ObjectKind::Node, &context.nodes.me().name)
}
