//! An operator's word that an empty node may take a member's place, and what that gives up.

use serde_json::{Value, json};

use super::cluster::node_name;
use super::request::{self, ApiRequest, Reply};
use crate::catalog::{Command, Membership};
use crate::cluster::metadata::replacement::Loss;
use crate::management::Error;

/// Lists what is given up. With `dry_run` it changes nothing, and needs no node to be waiting.
pub(crate) async fn replace(call: ApiRequest) -> Reply {
    let is_dry_run = call.query_flag("dry_run")?;
    if !is_dry_run {
        call.require_replica_operations()?;
    }
    let name = node_name(call.part("name"))?;
    let (Some(cluster), Some(roster)) = (&call.context.node_state.cluster, call.catalog.roster())
    else {
        return Err(Error::bad_request("this node is not part of a cluster"));
    };
    let member = roster.find(&name)?;
    if call.nodes.running().any(|node| node.id == member) {
        return Err(Error::bad_request(format!(
            "node '{name}' is running as a member, and needs no replacement"
        )));
    }
    let losses = cluster.losses_without(member, &call.catalog);
    if !is_dry_run {
        // The word is for this very node, so it cannot be taken up by an empty one at a later time.
        let node = cluster.waiting_successor(member, &call.catalog).ok_or_else(|| {
            Error::bad_request(format!(
                "no empty node named '{name}' is waiting: start one with the list of members, and ask again"
            ))
        })?;
        let admit = Membership::Admit {
            node,
            name: name.clone(),
        };
        call.run(Command::Membership(admit)).await?;
        tracing::warn!(
            node = %name,
            queue_count = losses.len(),
            "an operator let an empty node take a member's place, and gave up the member's data"
        );
    }
    request::json(Value::from_iter(losses.iter().map(describe)))
}

fn describe(loss: &Loss) -> Value {
    json!({
        "vhost": loss.queue.vhost,
        "name": loss.queue.name,
        "kind": loss.kind(),
        "given_up": loss.extent(),
    })
}
