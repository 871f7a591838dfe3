//! The list of nodes, and the page of one.

use std::time::Duration;

use maud::{Markup, Render, html};
use serde_json::Value;

use super::{activity, queues};
use crate::audit::ObjectKind;
use crate::cluster::Member;
use crate::management::console::actions::nodes::{REBALANCE, SET_LOG_LEVEL};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table, rows};
use crate::management::console::view::widgets::{
    card, count, facts, gauge, live, plain, text, tiles,
};
use crate::management::documents::projection::Document;
use crate::management::format::{amount, counted, size, span};
use crate::management::operations::{self, nodes};
use crate::management::{Result, UserTag};
use crate::message::QueueKind;

/// A gauge turns to a warning above this share of its resource.
const RESOURCE_WARNING_SHARE: f64 = 0.8;
const SHARD_WARNING_LOAD: f64 = 0.9;
const LOG_LEVELS: [&str; 4] = ["info", "debug", "warning", "error"];

const COLUMNS: [Column; 8] = [
    Column::text("Name", "", |_, row| {
        Link::named("node", text(&row["name"])).labelled(text(&row["name"]))
    }),
    Column::text("State", "", |_, row| node_state_badges(row)),
    Column::text("Version", "", |_, row| plain(&row["lepus_version"])).minor(),
    Column::number("Leads", "", |_, row| count(&row["led_count"])).only_in_cluster(),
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

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let table = table(request).await?;
    Ok(
        Page::new("Nodes", live("nodes", html! { .card { (table) } }))
            .with_tools(rebalance_button(request)),
    )
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let name = request.query("name");
    let lookup = async { nodes::find(&request.admit().await?, name) };
    let node = request.find("node", &["name"], lookup).await?;
    let is_this_node = node.id == request.nodes.me().id;
    let mut served = operations::queues::list(request, None)?;
    served.retain(|queue| {
        request
            .nodes
            .server(queue)
            .is_some_and(|server| server.id == node.id)
    });
    let totals = tiles(&[
        ("State", node_state_badges(&node.to_full_json(request))),
        ("Queues served", amount(served.len() as u64).render()),
        (
            "Connections",
            html! { @if node.is_up { (amount(node.stats.connection_count)) } },
        ),
        (
            "Channels",
            html! { @if node.is_up { (amount(node.stats.channel_count)) } },
        ),
    ]);
    let served = Table::new("queues", &queues::COLUMNS).embedded(request, served)?;
    let activity = activity::card(request, ObjectKind::Node, None, name).await?;
    let summary = html! {
        (totals)
        @if node.is_up {
            .columns { (resources_card(&node)) @if is_this_node { (shards_card(request)) } }
        }
        (card("Queues served here", served))
        (activity)
    };
    let body = html! {
        (live("node", summary))
        @if is_this_node && request.caller.is(UserTag::Administrator) {
            (request.folded_form("Change the log level", &SET_LOG_LEVEL, &[Field::choice("level", "Level", LOG_LEVELS)]))
        }
    };
    Ok(Page::new(name, body)
        .about("Node", "")
        .with_tools(rebalance_button(request)))
}

fn rebalance_button(request: &PageRequest) -> Markup {
    let is_offered = !request.nodes.is_lone() && request.caller.is(UserTag::Administrator);
    html! { @if is_offered { (request.button(&REBALANCE, &[])) } }
}

/// A row for each node, with the number of quorum queues that it leads.
pub(super) async fn table(request: &PageRequest) -> Result<Markup> {
    let quorum_queues = request
        .catalog
        .all_queues()
        .filter(|queue| queue.settings.kind == QueueKind::Quorum);
    let leaders: Vec<_> = quorum_queues
        .filter_map(|queue| request.nodes.server(queue))
        .collect();
    let describe = |node: &Member| {
        let mut row = node.to_full_json(request);
        row["led_count"] = leaders
            .iter()
            .filter(|leader| leader.id == node.id)
            .count()
            .into();
        row
    };
    let nodes: Vec<_> = nodes::list(&request.admit().await?)
        .iter()
        .map(describe)
        .collect();
    Ok(rows(request, &COLUMNS, &nodes))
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

pub(super) fn resources_card(node: &Member) -> Markup {
    let stats = &node.stats;
    // Each bar is full at the point where its alarm is raised.
    let memory_share = stats.memory_used_bytes as f64 / stats.memory_limit_bytes.max(1) as f64;
    let disk_share = stats.disk_limit_bytes as f64 / stats.disk_free_bytes.max(1) as f64;
    let tone = |is_raised: bool, share: f64| {
        if is_raised {
            "bad"
        } else if share > RESOURCE_WARNING_SHARE {
            "warn"
        } else {
            "calm"
        }
    };
    let alarms = html! {
        @if stats.memory_alarm { span.badge.bad { "memory alarm" } " " }
        @if stats.disk_alarm { span.badge.bad { "disk alarm" } " " }
        @if !stats.memory_alarm && !stats.disk_alarm { span.badge.good { "none" } " " }
        @if stats.is_drained { span.badge.warn { "under maintenance" } }
    };
    let memory = format!(
        "{} used, alarm at {}",
        size(stats.memory_used_bytes),
        size(stats.memory_limit_bytes)
    );
    let disk = format!(
        "{} free, alarm at {}",
        size(stats.disk_free_bytes),
        size(stats.disk_limit_bytes)
    );
    let body = html! {
        (gauge("Memory", memory_share, &memory, tone(stats.memory_alarm, memory_share)))
        (gauge("Disk", disk_share, &disk, tone(stats.disk_alarm, disk_share)))
        (facts(&[
            ("Alarms", alarms),
            ("Name", Link::named("node", &node.name).labelled(&node.name)),
            ("Version", html! { "Lepus " (stats.version) }),
            ("Up for", span(Duration::from_millis(stats.uptime_millis)).render()),
        ]))
    };
    card("Node", body)
}

/// Those of this node.
pub(super) fn shards_card(request: &PageRequest) -> Markup {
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
