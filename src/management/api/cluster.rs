//! Changes to a cluster: its members, and the replicas and leaders of its quorum queues.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::base::{Name, NodeId};
use crate::catalog::{Command, HiddenReplica, Membership, Outcome, Pattern, Placement, QueueDef};
use crate::config::NodeName;
use crate::definitions::commands::one_of;
use crate::definitions::json::Object;
use crate::management::{Caller, Error, Result};

/// A stop drops the requests that are under way, so the answer gets a head start.
const ANSWER_TIME: Duration = Duration::from_millis(100);
const NO_SUCCESSOR: &str =
    "no other replica has caught up yet: keep this one's node running, and ask again";
const STILL_NEEDED: &str = "the replica is to go, but is needed until the others have caught up: keep its node running, and ask again";

/// What became of the request to add or remove one queue's replica.
struct Change<'a> {
    queue: &'a QueueDef,
    size: usize,
    failure: Option<String>,
}

/// Answers 202 if the node is about to erase itself and start again, and 204 if it is a member as it is.
pub(crate) async fn join(call: ApiRequest) -> Reply {
    if !matches!(call.caller, Caller::Owner) {
        return Err(Error::forbidden(
            "only the control socket can make a node join: run lepus ctl on its host",
        ));
    }
    let node_state = call.context.node_state.clone();
    let cluster = node_state.cluster.as_ref().ok_or_else(|| {
        Error::bad_request(
            "this node has no cluster port: start it with --node-name and --cluster-secret-file",
        )
    })?;
    let seed_node = parse_node(call.fields()?.required_text("node")?)?;
    if !cluster
        .prepare_to_join(seed_node)
        .await
        .map_err(Error::bad_request)?
    {
        return request::no_content();
    }
    tokio::spawn(async move {
        tokio::time::sleep(ANSWER_TIME).await;
        node_state.request_stop()
    });
    Ok(StatusCode::ACCEPTED.into_response())
}

pub(crate) async fn forget(call: ApiRequest) -> Reply {
    // The node's replicas go with it.
    call.require_replica_operations()?;
    let name = node_name(call.part("name"))?;
    let stopped = call.nodes.down().find(|node| node.name == name);
    if let Some(queue) = stopped.and_then(|node| call.queue_that_depends_on(node.id)) {
        return Err(Error::bad_request(format!(
            "queue '{}' in vhost '{}' may never have a majority without node '{name}': \
             start the node and let the other replicas catch up, or use recover_queue, or delete the queue",
            queue.name, queue.vhost
        )));
    }
    call.answer(Command::Membership(Membership::Forget { name }))
        .await
}

pub(crate) async fn set_replica(call: ApiRequest, is_wanted: bool) -> Reply {
    call.require_replica_operations()?;
    let queue = call.own_vhost()?.find_queue(call.part("name"))?;
    let name = node_name(call.fields()?.required_text("node")?)?;
    if is_wanted {
        call.run(replica_command(queue, &name, true))
            .await
            .map_err(Error::blaming_body)?;
        return request::no_content();
    }
    let node = find_node(&call, &name).map_err(Error::blaming_body)?;
    if matches!(queue.placement, Placement::Replicas { .. }) && !is_on(node, queue) {
        return Err(Error::bad_request(format!(
            "node '{name}' has no replica of queue '{}'",
            queue.name
        )));
    }
    match remove_replicas(&call, (node, &name), vec![queue])
        .await?
        .pop()
        .and_then(|change| change.failure)
    {
        Some(why) => Err(Error::bad_request(why)),
        None => request::no_content(),
    }
}

pub(crate) async fn grow(call: ApiRequest) -> Reply {
    call.require_replica_operations()?;
    let fields = call.fields()?;
    let only_even = match fields.text("strategy")?.unwrap_or("all") {
        "all" => false,
        "even" => true,
        other => return Err(one_of("strategy", "all or even", other).into()),
    };
    let matches = chooser(&fields)?;
    let name = node_name(call.part("node"))?;
    let (node, mut changes) = (find_node(&call, &name)?, Vec::new());
    for queue in call.replicated_queues() {
        let replicas = queue.placement.nodes();
        if matches(queue)
            && !replicas.contains(&node)
            && (!only_even || replicas.len().is_multiple_of(2))
        {
            changes.push(change_replica(&call, queue, &name, true).await?);
        }
    }
    list(changes)
}

pub(crate) async fn shrink(call: ApiRequest) -> Reply {
    call.require_replica_operations()?;
    let name = node_name(call.part("node"))?;
    let node = find_node(&call, &name)?;
    let queues = call
        .replicated_queues()
        .into_iter()
        .map(Arc::as_ref)
        .filter(|queue| is_on(node, queue));
    list(remove_replicas(&call, (node, &name), queues.collect()).await?)
}

pub(crate) async fn rebalance(call: ApiRequest) -> Reply {
    let fields = if call.body.is_empty() {
        Object::new(json!({}))?
    } else {
        call.fields()?
    };
    call.rebalance(chooser(&fields)?).await;
    request::no_content()
}

/// The catalog must always name a replica that has the messages, since a queue is deleted with the last that it names.
async fn remove_replicas<'a>(
    call: &ApiRequest,
    (node, name): (NodeId, &Name),
    queues: Vec<&'a QueueDef>,
) -> Result<Vec<Change<'a>>> {
    let ids = |queues: Vec<&QueueDef>| {
        queues
            .iter()
            .map(|queue| queue.queue.id)
            .collect::<HashSet<_>>()
    };
    let shared = queues
        .iter()
        .copied()
        .filter(|queue| queue.placement.nodes().len() > 1);
    let (unready, mut changes) = (
        ids(call.await_successors(node, shared.collect()).await),
        Vec::new(),
    );
    for queue in queues {
        changes.push(match unready.contains(&queue.queue.id) {
            true => Change {
                queue,
                size: queue.placement.nodes().len(),
                failure: Some(NO_SUCCESSOR.into()),
            },
            false => change_replica(call, queue, name, false).await?,
        });
    }
    let leaving = changes
        .iter()
        .filter(|change| change.failure.is_none())
        .map(|change| change.queue);
    let stuck = ids(call.await_departure(node, leaving.collect()).await);
    for change in changes
        .iter_mut()
        .filter(|change| stuck.contains(&change.queue.queue.id))
    {
        change.failure = Some(STILL_NEEDED.into());
    }
    Ok(changes)
}

async fn change_replica<'a>(
    call: &ApiRequest,
    queue: &'a QueueDef,
    node: &Name,
    is_wanted: bool,
) -> Result<Change<'a>> {
    let size = queue.placement.nodes().len();
    match call.run(replica_command(queue, node, is_wanted)).await {
        Ok(Outcome::Created) => Ok(Change {
            queue,
            size: size + 1,
            failure: None,
        }),
        Ok(Outcome::Deleted) => Ok(Change {
            queue,
            size: size.saturating_sub(1),
            failure: None,
        }),
        Ok(_) => Ok(Change {
            queue,
            size,
            failure: None,
        }),
        // Without a majority, each of the rest would take as long to fail.
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => Err(error),
        Err(error) => Ok(Change {
            queue,
            size,
            failure: Some(error.reason),
        }),
    }
}

fn list(changes: Vec<Change>) -> Reply {
    let describe = |Change {
                        queue,
                        size,
                        failure,
                    }| {
        let result = failure.unwrap_or_else(|| "ok".into());
        json!({ "vhost": queue.vhost, "name": queue.name, "size": size, "result": result })
    };
    request::json(Value::from_iter(changes.into_iter().map(describe)))
}

/// Whether a node has a replica, or one that is on its way in or out.
fn is_on(node: NodeId, queue: &QueueDef) -> bool {
    let members = queue.metrics.members.load();
    queue.placement.nodes().contains(&node)
        || members
            .as_ref()
            .is_some_and(|members| members.contains(node))
}

fn find_node(call: &ApiRequest, name: &str) -> Result<NodeId> {
    let roster = call
        .catalog
        .roster()
        .ok_or_else(|| Error::bad_request("this node is not part of a cluster"))?;
    Ok(roster.find(name)?)
}

fn chooser(fields: &Object) -> Result<impl Fn(&QueueDef) -> bool + use<>> {
    let pattern = |name| Ok::<_, Error>(Pattern::new(fields.text(name)?.unwrap_or(".*"))?);
    let (vhosts, queues) = (pattern("vhost_pattern")?, pattern("queue_pattern")?);
    Ok(move |queue: &QueueDef| {
        vhosts.matches(queue.vhost.as_bytes()) && queues.matches(queue.name.as_bytes())
    })
}

fn replica_command(queue: &QueueDef, node: &Name, is_wanted: bool) -> Command {
    if queue.is_hidden() {
        return Command::SetHiddenReplica(HiddenReplica {
            vhost: queue.vhost.clone(),
            name: queue.name.clone(),
            id: queue.queue.id,
            node: node.clone(),
            is_wanted,
        });
    }
    let (vhost, queue, node) = (queue.vhost.clone(), queue.name.clone(), node.clone());
    Command::Membership(match is_wanted {
        true => Membership::AddReplica { vhost, queue, node },
        false => Membership::DeleteReplica { vhost, queue, node },
    })
}

/// In the one spelling that the catalog knows.
pub(super) fn node_name(text: &str) -> Result<Name> {
    Ok(parse_node(text)?.to_string().into())
}

fn parse_node(text: &str) -> Result<NodeName> {
    text.parse()
        .map_err(|why| Error::bad_request(format!("'{text}' is no node's name: {why}")))
}
