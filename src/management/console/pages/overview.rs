//! The first page: what is wrong, then how much is going on, then what the node has left.

use std::time::Duration;

use maud::{Markup, html};
use serde_json::Value;

use super::{Page, findings};
use crate::base::Timestamp;
use crate::catalog::Vhost;
use crate::client::Alarm;
use crate::management::console::chart::{RATES, charts};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, rows};
use crate::management::console::widgets::{
    card, count, facts, gauge, items, live, plain, tiles, whole,
};
use crate::management::format::{amount, counted, size, span};
use crate::management::{Result, UserTag};

const FINDINGS_SHOWN: u64 = 5;

const NODES: [Column; 7] = [
    Column::text("Name", "", |_, row| plain(&row["name"])),
    Column::text("State", "", |_, row| condition(row)),
    Column::text("Version", "", |_, row| plain(&row["lepus_version"])).minor(),
    Column::number("Connections", "", |_, row| {
        figure(&row["sockets_used"], amount)
    })
    .minor(),
    Column::number("Memory", "", |_, row| figure(&row["mem_used"], size)).minor(),
    Column::number("Free disk", "", |_, row| figure(&row["disk_free"], size)).minor(),
    Column::number("Up for", "", |_, row| {
        figure(&row["uptime"], |millis| span(Duration::from_millis(millis)))
    })
    .minor(),
];

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let overview = visit.api.get(&Link::to("overview")).await?;
    let found = visit
        .api
        .get(
            &Link::to("findings")
                .with("page", 1)
                .with("page_size", FINDINGS_SHOWN),
        )
        .await?;
    let (depths, totals, found_count) = (
        &overview["queue_totals"],
        &overview["object_totals"],
        whole(&found["total_count"]),
    );
    let linked = |link: Link, value| html! { a href=(link) { (count(value)) } };
    let depth = |field| {
        linked(
            Link::to("queues").with("sort", format!("-{field}")),
            &depths[field],
        )
    };
    let body = html! {
        (findings::cards(visit, items(&found["items"])))
        @if found_count == 0 { (findings::all_clear()) }
        @if found_count > FINDINGS_SHOWN { p { a href="findings" { "All " (amount(found_count)) " findings" } } }
        (tiles(&[
            ("Ready", depth("messages_ready")),
            ("Unacked", depth("messages_unacknowledged")),
            ("Queues", linked(Link::to("queues"), &totals["queues"])),
            ("Consumers", linked(Link::to("consumers"), &totals["consumers"])),
            ("Connections", linked(Link::to("connections"), &totals["connections"])),
            ("Channels", linked(Link::to("channels"), &totals["channels"])),
        ]))
        @if visit.caller.is(UserTag::Monitoring) && !visit.nodes.is_lone() { (cluster(visit).await?) }
        (history(visit, visit.monitored_vhosts()))
        @if visit.caller.is(UserTag::Monitoring) { .columns { (node(visit)) (shards(visit)) } }
    };
    Ok(Page::new("Overview", live("overview", body)))
}

pub(crate) fn history<'a>(visit: &PageRequest, vhosts: impl Iterator<Item = &'a Vhost>) -> Markup {
    let node_state = &visit.context.node_state;
    let now = node_state.now().wall;
    let started_at = Timestamp(now.0.saturating_sub(node_state.uptime().as_millis() as u64));
    charts(
        visit,
        &visit.context.diagnostics.traces_of_vhosts(vhosts, now),
        &RATES,
        started_at,
        now,
    )
}

async fn cluster(visit: &PageRequest) -> Result<Markup> {
    Ok(card(
        "Nodes",
        rows(
            visit,
            &NODES,
            items(&visit.api.get(&Link::to("nodes")).await?),
        ),
    ))
}

fn condition(node: &Value) -> Markup {
    html! {
        @if node["running"] == true { span.badge.good { "running" } " " } @else { span.badge.bad { "down" } }
        @if node["mem_alarm"] == true { span.badge.bad { "memory alarm" } " " }
        @if node["disk_stalled"] == true { span.badge.bad { "hung disk" } " " }
        @if node["disk_free_alarm"] == true { span.badge.bad { "disk alarm" } " " }
        @if node["being_drained"] == true { span.badge.warn { "under maintenance" } }
    }
}

/// A node that is down has none.
fn figure(value: &Value, show: fn(u64) -> String) -> Markup {
    html! { @if let Some(value) = value.as_u64() { (show(value)) } }
}

/// Each bar is full when its alarm goes off.
fn node(visit: &PageRequest) -> Markup {
    let node_state = &visit.context.node_state;
    let resources = &node_state.resources;
    let (used, watermark) = (
        resources.memory_used_bytes.get(),
        resources.memory_limit_bytes.get(),
    );
    let (free, least) = (
        resources.disk_free_bytes.get(),
        resources.disk_limit_bytes.get(),
    );
    let resource = |label, alarm, part: u64, of: u64, reading: String| {
        let share = part as f64 / of.max(1) as f64;
        let tone = if resources.is_raised(alarm) {
            "bad"
        } else if share > 0.8 {
            "warn"
        } else {
            "calm"
        };
        gauge(label, share, &reading, tone)
    };
    let alarms = html! {
        @if resources.is_raised(Alarm::Memory) { span.badge.bad { "memory alarm" } " " }
        @if resources.is_raised(Alarm::Disk) { span.badge.bad { "disk alarm" } " " }
        @if resources.alarm().is_none() { span.badge.good { "none" } " " }
        @if node_state.is_drained() { span.badge.warn { "under maintenance" } }
    };
    let memory = format!("{} used, alarm at {}", size(used), size(watermark));
    let disk = format!("{} free, alarm at {}", size(free), size(least));
    let body = html! {
        (resource("Memory", Alarm::Memory, used, watermark, memory))
        (resource("Disk", Alarm::Disk, least, free, disk))
        (facts(&[
            ("Alarms", alarms),
            ("Name", html! { (node_state.config.node_name) }),
            ("Version", html! { "Lepus " (env!("CARGO_PKG_VERSION")) }),
            ("Up for", html! { (span(node_state.uptime())) }),
        ]))
    };
    card("Node", body)
}

fn shards(visit: &PageRequest) -> Markup {
    let loads = visit.context.diagnostics.shard_loads();
    let body = html! {
        @for (index, (metrics, load)) in visit.context.node_state.shard_metrics.iter().zip(loads).enumerate() {
            @let queues = counted(metrics.queues.get(), "queue");
            @let connections = counted(metrics.connections.get(), "connection");
            @let reading = format!("{:.0}% busy · {queues} · {connections}", load * 100.0);
            (gauge(&format!("Shard {index}"), load, &reading, if load > 0.9 { "warn" } else { "calm" }))
        }
    };
    card("Shards", body)
}
