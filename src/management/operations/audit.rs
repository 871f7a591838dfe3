//! Lists who did what, through any node. A caller sees what was done to the objects that it may see.

use std::cmp::Reverse;

use crate::audit::{Entry, ObjectKind, TrailFilter};
use crate::management::cluster::rpc::{self, Request, Response};
use crate::management::{Caller, RequestContext, Result, UserTag};

/// The newest come first.
pub(crate) async fn list(context: &RequestContext, filter: TrailFilter) -> Result<Vec<Entry>> {
    // A vhost that has been deleted still has a history.
    if let Some(vhost) = &filter.vhost
        && !context.caller.may_view_vhost(vhost)
    {
        context.vhost(vhost)?;
    }
    let mut entries = Vec::new();
    for (_, response) in rpc::ask_all(context, Request::ReadTrail(filter)).await {
        if let Response::Trail(of_node) = response {
            entries.extend(of_node);
        }
    }
    entries.retain(|entry| may_see(&context.caller, entry));
    for entry in &mut entries {
        if !context.caller.may_view_connections_of(&entry.actor.user) {
            entry.actor.peer = "".into();
        }
    }
    entries.sort_unstable_by_key(|entry| Reverse((entry.time, entry.number)));
    Ok(entries)
}

fn may_see(caller: &Caller, entry: &Entry) -> bool {
    match entry.object() {
        (ObjectKind::Queue | ObjectKind::Exchange | ObjectKind::Policy, _) => entry
            .vhost
            .as_ref()
            .is_some_and(|vhost| caller.may_view_vhost(vhost)),
        (ObjectKind::Vhost, name) => caller.may_view_vhost(name),
        (ObjectKind::Connection | ObjectKind::Node, _) => caller.is(UserTag::Monitoring),
        (ObjectKind::User | ObjectKind::Parameter, _) => caller.is(UserTag::Administrator),
    }
}
