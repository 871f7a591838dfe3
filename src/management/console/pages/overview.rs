//! The first page: what is wrong, how much is going on, and what resources the node has left.

use maud::{Markup, html};
use serde_json::Value;

use super::{findings, nodes};
use crate::base::Timestamp;
use crate::catalog::Vhost;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::chart::{RATES, charts};
use crate::management::console::view::layout::Page;
use crate::management::console::view::widgets::{card, count, live, tiles};
use crate::management::diagnostics::FindingScope;
use crate::management::documents::projection::Document;
use crate::management::format::amount;
use crate::management::{Result, UserTag, operations};

const MAX_FINDINGS_SHOWN: usize = 5;

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let overview = operations::nodes::overview(request)
        .await?
        .to_full_json(request);
    let is_monitor = request.caller.is(UserTag::Monitoring);
    let mut cluster = None;
    if is_monitor && !request.nodes.is_lone() {
        cluster = Some(card("Nodes", nodes::table(request).await?));
    }
    let body = html! {
        (top_findings(request).await)
        (totals(&overview))
        @if let Some(cluster) = cluster { (cluster) }
        (history(request, request.monitored_vhosts()))
        @if is_monitor { .columns { (nodes::resources_card(request.nodes.me())) (nodes::shards_card(request)) } }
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

async fn top_findings(request: &PageRequest) -> Markup {
    let all = request.findings(FindingScope::Everything).await;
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
