//! Describes the route of one message, and the topology of a vhost. RabbitMQ has neither.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::base::Name;
use crate::catalog::{BindingDef, Exchange, Hop, QueueDef, Vhost};
use crate::definitions::definition_json;
use crate::management::diagnostics::{BrokenRoute, GraphNode, Topology, Via};
use crate::management::rates::Reading;

/// For each exchange, of the bindings that matched and also of those that did not.
const MAX_BINDINGS_SHOWN: usize = 1000;

/// The queues that a message reaches, and what each exchange on its way does with it.
pub(crate) fn describe_route(vhost: &Vhost, queues: &[Name], hops: &[Hop]) -> Value {
    let path: Vec<_> = hops.iter().map(|hop| describe_hop(vhost, hop)).collect();
    json!({ "queues": queues, "path": path })
}

fn describe_hop(vhost: &Vhost, hop: &Hop) -> Value {
    let describe_bindings = |bindings: &[Arc<BindingDef>]| -> Value {
        bindings
            .iter()
            .take(MAX_BINDINGS_SHOWN)
            .map(|binding| definition_json::binding(&vhost.name, binding))
            .collect()
    };
    json!({
        "exchange": hop.exchange,
        "type": vhost.exchange(&hop.exchange).map(|exchange| &exchange.kind),
        "matched": describe_bindings(&hop.matched),
        "matched_count": hop.matched.len(),
        "unmatched": describe_bindings(&hop.unmatched),
        "unmatched_count": hop.unmatched.len(),
        "alternate_exchange": hop.alternate,
        "delayed": hop.delayed,
    })
}

pub(crate) fn describe_topology(vhost: &Vhost, topology: &Topology) -> Value {
    let mut exchanges = Vec::new();
    let mut queues = Vec::new();
    for node in &topology.nodes {
        match node {
            GraphNode::Exchange(name) => {
                if let Some(exchange) = vhost.exchange(name) {
                    exchanges.push(describe_exchange(vhost, exchange));
                }
            }
            GraphNode::Queue(name) => {
                if let Some(queue) = vhost.queue(name) {
                    queues.push(describe_queue(vhost, queue));
                }
            }
        }
    }
    // Alternate exchanges and dead-letter routes are fields of the nodes that they leave from.
    let mut bindings = Vec::new();
    for link in &topology.links {
        if let Via::Binding(binding) = &link.via {
            bindings.push(definition_json::binding(&vhost.name, binding));
        }
    }
    json!({
        "exchanges": exchanges,
        "queues": queues,
        "bindings": bindings,
        "truncated": topology.truncated,
    })
}

fn describe_exchange(vhost: &Vhost, exchange: &Exchange) -> Value {
    json!({
        "name": exchange.name,
        "type": exchange.kind,
        "alternate_exchange": vhost.alternate_of(exchange),
    })
}

fn describe_queue(vhost: &Vhost, queue: &QueueDef) -> Value {
    let reading = Reading::of_queue(queue);
    let settings = vhost.settings_of(queue);
    let dead_letter = settings.dead_letter.as_ref();
    json!({
        "name": queue.name,
        "messages": reading.messages(),
        "messages_ready": reading.ready,
        "messages_unacknowledged": reading.unacked,
        "consumers": queue.metrics.consumers.get(),
        "dead_letter_exchange": dead_letter.map(|route| &route.exchange),
        "dead_letter_route_broken": BrokenRoute::of(vhost, &settings).is_some(),
        "dead_letter_routing_key": dead_letter.and_then(|route| route.routing_key.as_ref()),
    })
}
