//! The routes that RabbitMQ lacks: peek, replay, explain, topology and findings.

use std::sync::Arc;

use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::auth::{Permission, Resource};
use crate::catalog::{BindingDef, Hop, QueueDef, Vhost};
use crate::definitions::definition_json;
use crate::definitions::json::{Object, joined};
use crate::management::diagnostics::{Node, Subject, Topology, Via};
use crate::management::messages::{Outgoing, Presentation};
use crate::management::rates::Reading;
use crate::management::{Error, Result};
use crate::message::{Message, Properties};

const DEFAULT_PEEK_COUNT: u32 = 20;
const MAX_PEEK_COUNT: u32 = 1000;
const MAX_TOPOLOGY_NODES: usize = 500;
/// Of each exchange's bindings that matched, and of those that did not.
const MAX_EXPLAINED_BINDINGS: usize = 1000;

pub(crate) async fn peek(call: ApiRequest) -> Reply {
    let given = |name| Some((String::from(name), call.query(name)?.into()));
    let fields = Object(
        ["offset", "count", "encoding", "truncate"]
            .into_iter()
            .filter_map(given)
            .collect(),
    );
    let (offset, count) = (
        fields.integer("offset")?.unwrap_or(0),
        fields.integer("count")?,
    );
    let count = count.unwrap_or(DEFAULT_PEEK_COUNT);
    if count > MAX_PEEK_COUNT {
        return Err(Error::bad_request(format!(
            "'count' may be at most {MAX_PEEK_COUNT}"
        )));
    }
    let presentation = Presentation::parse(&fields)?;
    let messages = call
        .context
        .direct_client
        .peek(readable_queue(&call)?, offset, count)
        .await?;
    let shown = joined(
        messages
            .into_iter()
            .map(move |fetched| presentation.show(&fetched)),
    );
    Ok(request::streamed(
        [b"[".into()].into_iter().chain(shown).chain([b"]".into()]),
    ))
}

pub(crate) async fn replay(call: ApiRequest) -> Reply {
    let (queue, fields) = (readable_queue(&call)?, call.fields()?);
    // A misspelt `count` must not replay everything.
    if let Some(unknown) = fields.0.keys().find(|name| *name != "count") {
        return Err(Error::bad_request(format!(
            "a replay takes only 'count', not '{unknown:.60}'"
        )));
    }
    let (access, count) = (call.access(&queue.vhost)?, fields.integer("count")?);
    access.check(Permission::Write, Resource::Exchange(""))?;
    let running = call.context.diagnostics.replays.begin(queue.queue.id)?;
    let done = call
        .context
        .direct_client
        .replay(&access, queue, count, |done| running.report(done))
        .await?;
    request::json(json!({ "replayed": done.replayed, "skipped": done.skipped }))
}

pub(crate) async fn replay_progress(call: ApiRequest) -> Reply {
    let progress = call
        .context
        .diagnostics
        .replays
        .progress(readable_queue(&call)?.queue.id);
    call.show(progress.map(|progress| {
        let (done, running) = (progress.done, progress.ended_at.is_none());
        json!({ "replayed": done.replayed, "skipped": done.skipped, "total": done.total, "running": running })
    }))
}

pub(crate) async fn explain(call: ApiRequest) -> Reply {
    let (vhost, fields) = (call.own_vhost()?, call.fields()?);
    let exchange = vhost.find_exchange(call.exchange_part("name"))?;
    let mut properties = fields.object("properties")?;
    properties.0.extend(
        fields
            .get("headers")
            .map(|headers| ("headers".into(), headers.clone())),
    );
    let key = fields.text("routing_key")?.unwrap_or_default();
    let outgoing = Outgoing::parse(&Object::new(
        json!({ "routing_key": key, "properties": properties.0, "payload": "" }),
    )?)?;

    let (properties, mut without_bcc) = (Properties::parse(&outgoing.properties)?, Vec::new());
    let mut message = Message {
        routing_key: key.as_bytes(),
        properties: &outgoing.properties,
        ..Message::default()
    };
    message.hide_bcc(&mut without_bcc)?;
    let explanation = vhost.explain(exchange, &message.routing_keys(&properties)?, &properties);
    let path: Vec<_> = explanation
        .hops
        .iter()
        .map(|each| hop(vhost, each))
        .collect();
    request::json(json!({ "queues": explanation.queues, "path": path }))
}

pub(crate) async fn topology(call: ApiRequest) -> Reply {
    let vhost = call.own_vhost()?;
    let topology = match Topology::focus(vhost, call.query("queue"), call.query("exchange"))? {
        Some(focus) => Topology::around(vhost, focus, MAX_TOPOLOGY_NODES),
        None => Topology::of_vhost(vhost, MAX_TOPOLOGY_NODES),
    };
    let (mut exchanges, mut queues) = (Vec::new(), Vec::new());
    for node in &topology.nodes {
        match node {
            Node::Exchange(name) => exchanges.extend(vhost.exchange(name).map(
                |exchange| json!({ "name": name, "type": exchange.kind, "alternate_exchange": exchange.alternate }),
            )),
            Node::Queue(name) => queues.extend(vhost.queue(name).map(|queue| queue_in_topology(queue))),
        }
    }
    let bindings = topology.links.iter().filter_map(|link| match &link.via {
        Via::Binding(binding) => Some(definition_json::binding(&vhost.name, binding)),
        _ => None,
    });
    let bindings: Vec<_> = bindings.collect();
    request::json(
        json!({ "exchanges": exchanges, "queues": queues, "bindings": bindings, "truncated": topology.truncated }),
    )
}

pub(crate) async fn findings(call: ApiRequest) -> Reply {
    call.list(call.findings(Subject::Everything))
}

fn readable_queue(call: &ApiRequest) -> Result<&Arc<QueueDef>> {
    call.queue(call.part("vhost"), call.part("name"), Permission::Read)
}

fn hop(vhost: &Vhost, hop: &Hop) -> Value {
    let shown = |bindings: &[Arc<BindingDef>]| -> Value {
        bindings
            .iter()
            .take(MAX_EXPLAINED_BINDINGS)
            .map(|binding| definition_json::binding(&vhost.name, binding))
            .collect()
    };
    json!({
        "exchange": hop.exchange,
        "type": vhost.exchange(&hop.exchange).map(|exchange| &exchange.kind),
        "matched": shown(&hop.matched),
        "matched_count": hop.matched.len(),
        "unmatched": shown(&hop.unmatched),
        "unmatched_count": hop.unmatched.len(),
        "alternate_exchange": hop.alternate,
        "delayed": hop.delayed,
    })
}

fn queue_in_topology(queue: &QueueDef) -> Value {
    let (reading, route) = (
        Reading::of_queue(queue),
        queue.settings.dead_letter.as_ref(),
    );
    json!({
        "name": queue.name,
        "messages": reading.messages(),
        "messages_ready": reading.ready,
        "messages_unacknowledged": reading.unacked,
        "consumers": queue.metrics.consumers.get(),
        "dead_letter_exchange": route.map(|route| &route.exchange),
        "dead_letter_routing_key": route.and_then(|route| route.routing_key.as_ref()),
    })
}
