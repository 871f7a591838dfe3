//! The other nodes and the replicas of quorum queues, as this node sees them.

use std::sync::Arc;

use super::page::{Metric, Page, gauge};
use super::scrape::Scrape;
use crate::base::Gauge;
use crate::catalog::Placement;
use crate::cluster::links::LinkReport;
use crate::management::access::lease::has_lease;
use crate::management::cluster::nodes::Availability;
use crate::message::RaftMetrics;

type ReadGauge = fn(&RaftMetrics) -> &Gauge;

const RAFT: [(Metric, ReadGauge); 6] = [
    (
        gauge("rabbitmq_raft_term", "The term, which each election raises"),
        |raft| &raft.term,
    ),
    (
        gauge("rabbitmq_raft_last_index", "The last entry"),
        |raft| &raft.last,
    ),
    (
        gauge(
            "rabbitmq_raft_last_written_index",
            "The last entry that is synced",
        ),
        |raft| &raft.synced,
    ),
    (
        gauge(
            "rabbitmq_raft_commit_index",
            "The last entry known to be committed",
        ),
        |raft| &raft.committed,
    ),
    (
        gauge(
            "rabbitmq_raft_last_applied",
            "The last entry that is applied",
        ),
        |raft| &raft.applied,
    ),
    (
        gauge(
            "rabbitmq_raft_snapshot_index",
            "The last entry in a checkpoint",
        ),
        |raft| &raft.checkpointed,
    ),
];

pub(crate) fn all(scrape: &Scrape, page: &mut Page) {
    let nodes = &scrape.nodes;
    let mut series = page.metric(gauge(
        "lepus_cluster_node_up",
        "1 for each member that this node reaches",
    ));
    for node in nodes.all() {
        series.add(&[("node", &node.name)], u8::from(node.is_up));
    }
    if let Some(cluster) = &scrape.node_state.cluster {
        links(&cluster.links.reports(), page);
    }
    let lease = gauge(
        "lepus_definitions_current",
        "1 while this node knows that it has every acknowledged change to the definitions",
    );
    page.single(lease, u8::from(has_lease(scrape.node_state)));
    let count = |wanted| {
        scrape
            .all_queues()
            .filter(|queue| nodes.availability(queue) == wanted)
            .count()
    };
    let minority = gauge(
        "lepus_queues_without_majority",
        "Quorum queues with too few replicas within reach",
    );
    page.single(minority, count(Availability::Minority));
    page.single(
        gauge(
            "lepus_queues_down",
            "Classic queues whose node is out of reach",
        ),
        count(Availability::Down),
    );

    replicas(scrape, page);
}

fn replicas(scrape: &Scrape, page: &mut Page) {
    let nodes = &scrape.nodes;
    let held = scrape
        .all_queues()
        .filter(|queue| nodes.is_held_here(queue));
    let queues: Arc<[_]> = held
        .filter(|queue| matches!(queue.placement, Placement::Replicas { .. }))
        .cloned()
        .collect();
    page.per_object(
        gauge("lepus_queue_replicas", "Replicas"),
        &queues,
        |queue| Some(queue.placement.nodes().len()),
    );
    let nodes = nodes.clone();
    page.per_object(
        gauge("lepus_queue_replicas_online", "Replicas within reach"),
        &queues,
        move |queue| Some(nodes.online_holders(queue).count()),
    );
}

/// How far each replica on this node has got, under the names that RabbitMQ's Raft dashboard reads.
pub(crate) fn raft(scrape: &Scrape, page: &mut Page) {
    let held = scrape
        .all_queues()
        .filter(|queue| scrape.nodes.is_held_here(queue));
    let queues: Arc<[_]> = held
        .filter(|queue| queue.metrics.raft.get().is_some())
        .cloned()
        .collect();
    for (metric, read) in RAFT {
        page.per_object(metric, &queues, move |queue| {
            Some(read(queue.metrics.raft.get()?).get())
        });
    }
}

fn links(links: &[LinkReport], page: &mut Page) {
    let mut series = page.metric(gauge(
        "lepus_cluster_link_relayed",
        "1 for each node that this one reaches only through a third",
    ));
    for link in links {
        series.add(&[("node", &link.peer)], u8::from(link.relayed_by.is_some()));
    }
    let mut series = page.metric(gauge(
        "lepus_cluster_clock_offset_seconds",
        "How far another node's clock is ahead of this one's, or behind it if negative",
    ));
    for link in links {
        let seconds = link.clock_offset_millis as f64 / 1000.0;
        series.add(&[("node", &link.peer)], seconds);
    }
    let mut series = page.metric(gauge(
        "lepus_cluster_link_protocol",
        "The version of the cluster protocol that this node speaks with another",
    ));
    for link in links {
        series.add(&[("node", &link.peer)], link.protocol);
    }
}
