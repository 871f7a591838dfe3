//! The first page: what is wrong, then how much is going on, then what the node has left.

use maud::{Markup, html};

use super::{Page, findings};
use crate::catalog::Vhost;
use crate::connection::Alarm;
use crate::management::console::chart::{RATES, charts};
use crate::management::console::link::Link;
use crate::management::console::visit::Visit;
use crate::management::console::widgets::{card, count, facts, gauge, items, live, tiles, whole};
use crate::management::figures::{amount, counted, size, span};
use crate::management::{Rank, Result};
use crate::message::Timestamp;

const FINDINGS_SHOWN: u64 = 5;

pub async fn show(visit: &Visit) -> Result<Page> {
    let overview = visit.api.get(&Link::to("overview")).await?;
    let found = visit.api.get(&Link::to("findings").with("page", 1).with("page_size", FINDINGS_SHOWN)).await?;
    let (depths, totals, found_count) =
        (&overview["queue_totals"], &overview["object_totals"], whole(&found["total_count"]));
    let linked = |link: Link, value| html! { a href=(link) { (count(value)) } };
    let depth = |field| linked(Link::to("queues").with("sort", format!("-{field}")), &depths[field]);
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
        (history(visit, visit.monitored_vhosts()))
        @if visit.caller.is(Rank::Monitoring) { .columns { (node(visit)) (shards(visit)) } }
    };
    Ok(Page::new("Overview", live("overview", body)))
}

pub fn history<'a>(visit: &Visit, vhosts: impl Iterator<Item = &'a Vhost>) -> Markup {
    let broker = &visit.context.broker;
    let now = broker.now();
    let started_at = Timestamp(now.0.saturating_sub(broker.clock.uptime().as_millis() as u64));
    charts(visit, &visit.context.insight.traces_of_vhosts(vhosts, now), &RATES, started_at, now)
}

/// Each bar is full when its alarm goes off.
fn node(visit: &Visit) -> Markup {
    let broker = &visit.context.broker;
    let resources = &broker.resources;
    let (used, watermark) = (resources.memory_used_bytes.get(), resources.memory_limit_bytes.get());
    let (free, least) = (resources.disk_free_bytes.get(), resources.disk_limit_bytes.get());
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
        @if broker.is_drained() { span.badge.warn { "under maintenance" } }
    };
    let memory = format!("{} used, alarm at {}", size(used), size(watermark));
    let disk = format!("{} free, alarm at {}", size(free), size(least));
    let body = html! {
        (resource("Memory", Alarm::Memory, used, watermark, memory))
        (resource("Disk", Alarm::Disk, least, free, disk))
        (facts(&[
            ("Alarms", alarms),
            ("Name", html! { (broker.config.node_name) }),
            ("Version", html! { "Lepus " (env!("CARGO_PKG_VERSION")) }),
            ("Up for", html! { (span(broker.clock.uptime())) }),
        ]))
    };
    card("Node", body)
}

fn shards(visit: &Visit) -> Markup {
    let loads = visit.context.insight.shard_loads();
    let body = html! {
        @for (index, (meters, load)) in visit.context.broker.shard_meters.iter().zip(loads).enumerate() {
            @let queues = counted(meters.queues.get(), "queue");
            @let connections = counted(meters.connections.get(), "connection");
            @let reading = format!("{:.0}% busy · {queues} · {connections}", load * 100.0);
            (gauge(&format!("Shard {index}"), load, &reading, if load > 0.9 { "warn" } else { "calm" }))
        }
    };
    card("Shards", body)
}
