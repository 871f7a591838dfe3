//! The first page: what is wrong, how much is going on, and what resources the node has left.

use std::time::Duration;

use maud::{Markup, html};
use serde_json::Value;

use super::findings;
use crate::base::{Alarm, Timestamp};
use crate::catalog::Vhost;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::chart::{RATES, charts};
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, rows};
use crate::management::console::view::widgets::{card, count, facts, gauge, live, plain, tiles};
use crate::management::diagnostics::FindingScope;
use crate::management::documents::projection::Document;
use crate::management::format::{amount, counted, size, span};
use crate::management::operations::nodes;
use crate::management::{Result, UserTag};

const MAX_FINDINGS_SHOWN: usize = 5;
/// A gauge turns to a warning above this share of its resource.
const RESOURCE_WARNING_SHARE: f64 = 0.8;
const SHARD_WARNING_LOAD: f64 = 0.9;

const NODE_COLUMNS: [Column; 7] = [
    Column::text("Name", "", |_, row| plain(&row["name"])),
    Column::text("State", "", |_, row| node_state_badges(row)),
    Column::text("Version", "", |_, row| plain(&row["lepus_version"])).minor(),
    Column::number("Connections", "", |_, row| {
        figure_if_up(&row["sockets_used"], amount)
    })
    .minor(),
    Column::number("Memory", "", |_, row| figure_if_up(&row["mem_used"], size)).minor(),
    Column::number("Free disk", "", |_, row| {
        figure_if_up(&row["disk_free"], size)
    })
    .minor(),
    Column::number("Up for", "", |_, row| {
        figure_if_up(&row["uptime"], |millis| span(Duration::from_millis(millis)))
    })
    .minor(),
];

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let overview = nodes::overview(request).await?.to_full_json(request);
    let is_monitor = request.caller.is(UserTag::Monitoring);
    let mut cluster = None;
    if is_monitor && !request.nodes.is_lone() {
        cluster = Some(cluster_card(request).await?);
    }
    let body = html! {
        (top_findings(request))
        (totals(&overview))
        @if let Some(cluster) = cluster { (cluster) }
        (history(request, request.monitored_vhosts()))
        @if is_monitor { .columns { (node_card(request)) (shards_card(request)) } }
    };
    Ok(Page::new("Overview", live("overview", body)))
}

/// The charts for the sum of some vhosts.
pub(super) fn history<'a>(
    request: &PageRequest,
    vhosts: impl Iterator<Item = &'a Vhost>,
) -> Markup {
    let node_state = request.node_state();
    let now = node_state.now().wall;
    let started_at = Timestamp(now.0.saturating_sub(node_state.uptime().as_millis() as u64));
    let traces = request.state.diagnostics.traces_of_vhosts(vhosts, now);
    charts(request, &traces, &RATES, started_at, now)
}

fn top_findings(request: &PageRequest) -> Markup {
    let all = request.findings(FindingScope::Everything);
    let shown = &all[..all.len().min(MAX_FINDINGS_SHOWN)];
    html! {
        (findings::cards(request, shown))
        @if all.is_empty() { p.notice { "Nothing looks wrong." } }
        @if all.len() > shown.len() {
            p { a href="findings" { "All " (amount(all.len() as u64)) " findings" } }
        }
    }
}

/// Each total links to the list of what it counts.
fn totals(overview: &Value) -> Markup {
    let depth = |field: &str| {
        let deepest_first = Link::to("queues").with("sort", format!("-{field}"));
        html! { a href=(deepest_first) { (count(&overview["queue_totals"][field])) } }
    };
    let objects = |kind: &str| {
        html! { a href=(Link::to(kind)) { (count(&overview["object_totals"][kind])) } }
    };
    tiles(&[
        ("Ready", depth("messages_ready")),
        ("Unacked", depth("messages_unacknowledged")),
        ("Queues", objects("queues")),
        ("Consumers", objects("consumers")),
        ("Connections", objects("connections")),
        ("Channels", objects("channels")),
    ])
}

async fn cluster_card(request: &PageRequest) -> Result<Markup> {
    let nodes = nodes::list(&request.admit().await?);
    let nodes: Vec<_> = nodes
        .iter()
        .map(|node| node.to_full_json(request))
        .collect();
    Ok(card("Nodes", rows(request, &NODE_COLUMNS, &nodes)))
}

fn node_state_badges(node: &Value) -> Markup {
    html! {
        @if node["running"] == true {
            span.badge.good { "running" } " "
        } @else {
            span.badge.bad { "down" }
        }
        @if node["mem_alarm"] == true { span.badge.bad { "memory alarm" } " " }
        @if node["disk_stalled"] == true { span.badge.bad { "hung disk" } " " }
        @if node["disk_free_alarm"] == true { span.badge.bad { "disk alarm" } " " }
        @if node["being_drained"] == true { span.badge.warn { "under maintenance" } }
    }
}

/// Empty for a node that is down, whose document has no figures.
fn figure_if_up(value: &Value, show: fn(u64) -> String) -> Markup {
    html! { @if let Some(value) = value.as_u64() { (show(value)) } }
}

fn node_card(request: &PageRequest) -> Markup {
    let node_state = request.node_state();
    let resources = &node_state.resources;
    let used_bytes = resources.memory_used_bytes.get();
    let memory_limit_bytes = resources.memory_limit_bytes.get();
    let free_bytes = resources.disk_free_bytes.get();
    let disk_limit_bytes = resources.disk_limit_bytes.get();
    // Each bar is full at the point where its alarm is raised.
    let memory_share = used_bytes as f64 / memory_limit_bytes.max(1) as f64;
    let disk_share = disk_limit_bytes as f64 / free_bytes.max(1) as f64;
    let tone = |alarm, share: f64| {
        if resources.is_raised(alarm) {
            "bad"
        } else if share > RESOURCE_WARNING_SHARE {
            "warn"
        } else {
            "calm"
        }
    };
    let alarms = html! {
        @if resources.is_raised(Alarm::Memory) { span.badge.bad { "memory alarm" } " " }
        @if resources.is_raised(Alarm::Disk) { span.badge.bad { "disk alarm" } " " }
        @if resources.alarm().is_none() { span.badge.good { "none" } " " }
        @if node_state.is_drained() { span.badge.warn { "under maintenance" } }
    };
    let memory = format!(
        "{} used, alarm at {}",
        size(used_bytes),
        size(memory_limit_bytes)
    );
    let disk = format!(
        "{} free, alarm at {}",
        size(free_bytes),
        size(disk_limit_bytes)
    );
    let body = html! {
        (gauge("Memory", memory_share, &memory, tone(Alarm::Memory, memory_share)))
        (gauge("Disk", disk_share, &disk, tone(Alarm::Disk, disk_share)))
        (facts(&[
            ("Alarms", alarms),
            ("Name", html! { (node_state.config.node_name) }),
            ("Version", html! { "Lepus " (env!("CARGO_PKG_VERSION")) }),
            ("Up for", html! { (span(node_state.uptime())) }),
        ]))
    };
    card("Node", body)
}

fn shards_card(request: &PageRequest) -> Markup {
    let loads = request.state.diagnostics.shard_loads();
    let shards = request.node_state().shard_metrics.iter().zip(loads);
    let body = html! {
        @for (index, (metrics, load)) in shards.enumerate() {
            @let queues = counted(metrics.queues.get(), "queue");
            @let connections = counted(metrics.connections.get(), "connection");
            @let reading = format!("{:.0}% busy · {queues} · {connections}", load * 100.0);
            @let tone = if load > SHARD_WARNING_LOAD { "warn" } else { "calm" };
            (gauge(&format!("Shard {index}"), load, &reading, tone))
        }
    };
    card("Shards", body)
}
