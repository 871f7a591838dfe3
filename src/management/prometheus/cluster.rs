//! The other nodes and the replicas of quorum queues, as this node sees them.

use std::sync::Arc;

use super::page::{Page, gauge};
use super::scrape::Scrape;
use crate::catalog::Placement;
use crate::management::lease::has_lease;
use crate::management::nodes::Availability;

pub fn all(scrape: &Scrape, page: &mut Page) {
    let nodes = &scrape.nodes;
    let mut series = page.metric(gauge(
        "lepus_cluster_node_up",
        "1 for each member that this node reaches",
    ));
    for node in nodes.all() {
        series.add(&[("node", &node.name)], u8::from(node.is_up));
    }
    let lease = gauge(
        "lepus_definitions_current",
        "1 while this node knows that it has every acknowledged change to the definitions",
    );
    page.single(lease, u8::from(has_lease(scrape.broker)));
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

    let held = scrape
        .all_queues()
        .filter(|queue| nodes.is_held_here(queue));
    let queues: Arc<[_]> = held
        .filter(|queue| matches!(queue.placement, Placement::Replicas { .. }))
        .cloned()
        .collect();
    page.each(
        gauge("lepus_queue_replicas", "Replicas"),
        &queues,
        |queue| Some(queue.placement.nodes().len()),
    );
    let nodes = nodes.clone();
    page.each(
        gauge("lepus_queue_replicas_online", "Replicas within reach"),
        &queues,
        move |queue| Some(nodes.online_holders(queue).count()),
    );
}
