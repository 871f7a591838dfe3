//! The node as a whole: who it is, what it uses, and how quickly clients and queues come and go.

use std::fs;

use rustix::process::{Resource, getrlimit};

use super::page::{Endpoint, Page, counter, gauge};
use super::scrape::Scrape;
use super::traffic::PROTOCOL;
use crate::base::Alarm;
use crate::client::RABBITMQ_VERSION;
use crate::definitions::parameters;

/// Every panel of RabbitMQ's dashboards joins on these.
pub(crate) fn identity(scrape: &Scrape, page: &mut Page) {
    let config = &scrape.node_state.config;
    let versions = [
        ("rabbitmq_version", RABBITMQ_VERSION),
        ("prometheus_plugin_version", RABBITMQ_VERSION),
        ("lepus_version", env!("CARGO_PKG_VERSION")),
    ];
    page.metric(gauge(
        "rabbitmq_build_info",
        "This release, and the RabbitMQ that it follows",
    ))
    .add(&versions, 1);
    let endpoint = match page.endpoint {
        Endpoint::Aggregated => "aggregated",
        Endpoint::PerObject => "per-object",
        Endpoint::Detailed => "detailed",
    };
    let cluster = parameters::cluster_name(&scrape.catalog, config);
    let names = [
        ("rabbitmq_node", &*config.node_name),
        ("rabbitmq_cluster", &cluster),
        ("rabbitmq_endpoint", endpoint),
    ];
    page.metric(gauge(
        "rabbitmq_identity_info",
        "The names of the node and its cluster",
    ))
    .add(&names, 1);
}

pub(crate) fn churn(scrape: &Scrape, page: &mut Page) {
    let node_state = scrape.node_state;
    let churn = &node_state.server.churn;
    for (name, help, count) in [
        (
            "rabbitmq_connections_opened_total",
            "Connections opened",
            &churn.connections_opened,
        ),
        (
            "rabbitmq_connections_closed_total",
            "Connections closed or lost",
            &churn.connections_closed,
        ),
        (
            "rabbitmq_channels_opened_total",
            "Channels opened",
            &churn.channels_opened,
        ),
        (
            "rabbitmq_channels_closed_total",
            "Channels closed",
            &churn.channels_closed,
        ),
        (
            "rabbitmq_queues_declared_total",
            "Declares of queues, new or not",
            &churn.queues_declared,
        ),
        (
            "rabbitmq_queues_created_total",
            "Queues created",
            &node_state.queues_created,
        ),
        (
            "rabbitmq_queues_deleted_total",
            "Queues deleted",
            &node_state.queues_deleted,
        ),
    ] {
        page.single(counter(name, help), count.get());
    }
}

pub(crate) fn usage(scrape: &Scrape, page: &mut Page) {
    let resources = &scrape.node_state.resources;
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        page.single(
            gauge("rabbitmq_process_open_fds", "Open file descriptors"),
            descriptors.count(),
        );
    }
    let used_bytes = resources.memory_used_bytes.get();
    let free_bytes = resources.disk_free_bytes.get();
    page.single(
        gauge("rabbitmq_process_resident_memory_bytes", "Resident memory"),
        used_bytes,
    );
    page.single(
        gauge(
            "rabbitmq_disk_space_available_bytes",
            "Free space for the data directory",
        ),
        free_bytes,
    );
}

pub(crate) fn limits(scrape: &Scrape, page: &mut Page) {
    let resources = &scrape.node_state.resources;
    if let Some(max_fds) = getrlimit(Resource::Nofile).current {
        page.single(
            gauge("rabbitmq_process_max_fds", "The limit on file descriptors"),
            max_fds,
        );
    }
    let memory_bytes = resources.memory_limit_bytes.get();
    let disk_bytes = resources.disk_limit_bytes.get();
    page.single(
        gauge(
            "rabbitmq_resident_memory_limit_bytes",
            "Memory above which there is an alarm",
        ),
        memory_bytes,
    );
    page.single(
        gauge(
            "rabbitmq_disk_space_available_limit_bytes",
            "Space below which there is an alarm",
        ),
        disk_bytes,
    );
    let uptime = scrape.node_state.uptime();
    page.single(
        gauge(
            "rabbitmq_erlang_uptime_seconds",
            "Time since the broker started",
        ),
        uptime.as_secs_f64(),
    );
}

pub(crate) fn logins(scrape: &Scrape, page: &mut Page) {
    let churn = &scrape.node_state.server.churn;
    let accepted = churn.logins_accepted.get();
    let refused = churn.logins_refused.get();
    for (name, help, count) in [
        (
            "rabbitmq_auth_attempts_total",
            "Logins tried",
            accepted + refused,
        ),
        (
            "rabbitmq_auth_attempts_succeeded_total",
            "Logins accepted",
            accepted,
        ),
        (
            "rabbitmq_auth_attempts_failed_total",
            "Logins refused",
            refused,
        ),
    ] {
        page.metric(counter(name, help)).add(&[PROTOCOL], count);
    }
}

pub(crate) fn health(scrape: &Scrape, page: &mut Page) {
    let node_state = scrape.node_state;
    let is_raised = |alarm| u64::from(node_state.resources.is_raised(alarm));
    for (name, help, level) in [
        (
            "rabbitmq_alarms_memory_used_watermark",
            "1 during a memory alarm",
            is_raised(Alarm::Memory),
        ),
        (
            "rabbitmq_alarms_free_disk_space_watermark",
            "1 during a disk alarm",
            is_raised(Alarm::Disk),
        ),
        (
            "rabbitmq_unreachable_cluster_peers_count",
            "Nodes out of reach",
            scrape.nodes.down().count() as u64,
        ),
        (
            "rabbitmq_connections",
            "Open connections",
            node_state.server.connections.taken(),
        ),
        (
            "rabbitmq_channels",
            "Open channels",
            node_state.server.channels.taken(),
        ),
        ("rabbitmq_queues", "Queues", scrape.queues().len() as u64),
        (
            "lepus_maintenance",
            "1 while the node is drained and refuses connections",
            node_state.is_drained().into(),
        ),
    ] {
        page.single(gauge(name, help), level);
    }
}
