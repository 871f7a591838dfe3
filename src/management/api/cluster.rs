//! Changes to a cluster: its members, and the replicas and leaders of its quorum queues.

use std::collections::HashSet;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::catalog::{Command, Membership, Outcome, Pattern, QueueDef};
use crate::config::NodeName;
use crate::management::call::{self, Call, Reply};
use crate::management::commands::one_of;
use crate::management::json::Object;
use crate::management::{Caller, Error, Result};
use crate::message::Name;

/// A stop drops the requests that are under way, so the answer gets a head start.
const ANSWER_TIME: Duration = Duration::from_millis(100);
const STILL_NEEDED: &str =
    "the replica is to go, but is needed until the others have caught up: keep its node running, and ask again";

/// Answers 202 if the node is about to erase itself and start again, and 204 if it is a member as it is.
pub async fn join(call: Call) -> Reply {
    if !matches!(call.caller, Caller::Owner) {
        return Err(Error::forbidden("only the control socket can make a node join: run lepus ctl on its host"));
    }
    let broker = call.context.broker.clone();
    let cluster = broker.cluster.as_ref().ok_or_else(|| {
        Error::bad_request("this node has no cluster port: start it with --node-name and --cluster-secret-file")
    })?;
    let sponsor = parse_node(call.fields()?.required_text("node")?)?;
    if !cluster.prepare_to_join(sponsor).await.map_err(Error::bad_request)? {
        return call::no_content();
    }
    tokio::spawn(async move {
        tokio::time::sleep(ANSWER_TIME).await;
        broker.request_stop()
    });
    Ok(StatusCode::ACCEPTED.into_response())
}

pub async fn forget(call: Call) -> Reply {
    let name = node_name(call.part("name"))?;
    let stopped = call.nodes.down().find(|node| node.name == name);
    if let Some(queue) = stopped.and_then(|node| call.queue_that_depends_on(node.id)) {
        return Err(Error::bad_request(format!(
            "queue '{}' in vhost '{}' may never have a majority without node '{name}': \
             start the node and let the other replicas catch up, or delete the queue",
            queue.name, queue.vhost
        )));
    }
    call.answer(Command::Membership(Membership::Forget { name })).await
}

pub async fn set_replica(call: Call, is_wanted: bool) -> Reply {
    let queue = call.own_vhost()?.find_queue(call.part("name"))?;
    let name = node_name(call.fields()?.required_text("node")?)?;
    let outcome = call.run(replica_command(queue, &name, is_wanted)).await.map_err(Error::blaming_body)?;
    let Some(node) = call.catalog.roster().and_then(|roster| roster.id(&name)).filter(|_| !is_wanted) else {
        return call::no_content();
    };
    if matches!(outcome, Outcome::Absent) && !call.nodes.is_voter(node, queue) {
        return Err(Error::bad_request(format!("node '{name}' has no replica of queue '{}'", queue.name)));
    }
    match call.await_departure(node, vec![queue]).await[..] {
        [] => call::no_content(),
        _ => Err(Error::bad_request(STILL_NEEDED)),
    }
}

pub async fn grow(call: Call) -> Reply {
    let fields = call.fields()?;
    let only_even = match fields.text("strategy")?.unwrap_or("all") {
        "all" => false,
        "even" => true,
        other => return Err(one_of("strategy", "all or even", other)),
    };
    let matches = chooser(&fields)?;
    resize(&call, true, |queue| matches(queue) && (!only_even || queue.placement.nodes().len().is_multiple_of(2))).await
}

pub async fn shrink(call: Call) -> Reply {
    resize(&call, false, |_| true).await
}

pub async fn rebalance(call: Call) -> Reply {
    let fields = if call.body.is_empty() { Object::new(json!({})) } else { call.fields() }?;
    call.rebalance(chooser(&fields)?).await;
    call::no_content()
}

/// Adds or removes the replicas on the node in the path, and lists what became of each queue.
async fn resize(call: &Call, is_wanted: bool, is_chosen: impl Fn(&QueueDef) -> bool) -> Reply {
    let roster = call.catalog.roster().ok_or_else(|| Error::bad_request("this node is not part of a cluster"))?;
    let name = node_name(call.part("node"))?;
    let (node, mut results) = (roster.find(&name)?, Vec::new());
    for queue in call.replicated_queues().into_iter().filter(|queue| is_chosen(queue)) {
        let replicas = queue.placement.nodes();
        if replicas.contains(&node) == is_wanted {
            let is_leaving = !is_wanted && call.nodes.is_voter(node, queue);
            results.extend(is_leaving.then_some((&**queue, replicas.len(), None)));
            continue;
        }
        results.push(match call.run(replica_command(queue, &name, is_wanted)).await {
            Ok(_) => (queue, if is_wanted { replicas.len() + 1 } else { replicas.len() - 1 }, None),
            // Without a majority, each of the rest would take as long to fail.
            Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => return Err(error),
            Err(error) => (queue, replicas.len(), Some(error.reason)),
        });
    }
    let leaving = results.iter().filter(|(.., failure)| !is_wanted && failure.is_none()).map(|&(queue, ..)| queue);
    let stuck: HashSet<_> = call.await_departure(node, leaving.collect()).await.iter().map(|it| it.queue).collect();
    let describe = |(queue, size, failure): (&QueueDef, usize, Option<String>)| {
        let result = failure.unwrap_or_else(|| if stuck.contains(&queue.queue) { STILL_NEEDED } else { "ok" }.into());
        json!({ "vhost": queue.vhost, "name": queue.name, "size": size, "result": result })
    };
    call::json(Value::from_iter(results.into_iter().map(describe)))
}

fn chooser(fields: &Object) -> Result<impl Fn(&QueueDef) -> bool + use<>> {
    let pattern = |name| Ok::<_, Error>(Pattern::new(fields.text(name)?.unwrap_or(".*"))?);
    let (vhosts, queues) = (pattern("vhost_pattern")?, pattern("queue_pattern")?);
    Ok(move |queue: &QueueDef| vhosts.matches(queue.vhost.as_bytes()) && queues.matches(queue.name.as_bytes()))
}

fn replica_command(queue: &QueueDef, node: &Name, is_wanted: bool) -> Command {
    let (vhost, queue, node) = (queue.vhost.clone(), queue.name.clone(), node.clone());
    Command::Membership(match is_wanted {
        true => Membership::AddReplica { vhost, queue, node },
        false => Membership::DeleteReplica { vhost, queue, node },
    })
}

/// In the one spelling that the catalog knows.
fn node_name(text: &str) -> Result<Name> {
    Ok(parse_node(text)?.to_string().into())
}

fn parse_node(text: &str) -> Result<NodeName> {
    text.parse().map_err(|why| Error::bad_request(format!("'{text}' is no node's name: {why}")))
}
