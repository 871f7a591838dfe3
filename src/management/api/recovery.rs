//! Handlers that recover quorum queues which have lost their majority. A GET tells what that may
//! lose, and a POST does it.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::access::rule::{Admin, Leased, Rule};
use crate::management::cluster::nodes::Nodes;
use crate::management::operations::recovery::{self, Recovery, Target, expects_replica_on};

const NOTHING_LOST: &str = "Nothing is lost: the remaining replicas have every confirmed message.";
const MAY_BE_LOST: &str = "Confirmed messages that reached only the missing replicas are lost, \
                           and acknowledged ones may be delivered again. Those replicas are \
                           erased if their nodes return.";

pub(super) async fn preview(request: ApiRequest<Admin>) -> Reply {
    let recoveries = recovery::preview(&request, target(&request)).await?;
    list(&request.nodes, &recoveries, "ready")
}

pub(super) async fn recover(request: ApiRequest<Leased<Admin>>) -> Reply {
    let recoveries = recovery::recover(&request, target(&request), &request.fields()?).await?;
    list(&request.nodes, &recoveries, "ok")
}

fn target<R: Rule>(request: &ApiRequest<R>) -> Target<'_> {
    match request.optional_param("name") {
        Some(name) => Target::Named {
            vhost: request.param("vhost"),
            name,
        },
        None => Target::AllLeaderless,
    }
}

/// `success` is the `result` of a queue that has a plan.
fn list(nodes: &Nodes, recoveries: &[Recovery], success: &str) -> Reply {
    let rows = recoveries
        .iter()
        .map(|recovery| describe(nodes, recovery, success));
    response::json(rows.collect())
}

fn describe(nodes: &Nodes, recovery: &Recovery, success: &str) -> Value {
    let queue = recovery.queue;
    let missing: Vec<_> = nodes
        .down()
        .filter(|node| expects_replica_on(nodes, queue, node.id))
        .map(|node| &*node.name)
        .collect();
    let mut row = json!({ "vhost": queue.vhost, "name": queue.name, "missing": missing });
    match &recovery.plan {
        Ok(plan) => {
            let consequence = if plan.is_lossless {
                NOTHING_LOST
            } else {
                MAY_BE_LOST
            };
            row["survivor"] = nodes.get(plan.founder.node).map(|node| &*node.name).into();
            row["messages"] = plan.founder.message_count.into();
            row["lossless"] = plan.is_lossless.into();
            row["consequence"] = consequence.into();
            row["result"] = success.into();
        }
        Err(why) => row["result"] = why.as_str().into(),
    }
    row
}
