//! Findings, each with a link to the page where an operator can act on it.

use maud::{Markup, html};
use serde_json::Value;

use crate::management::Result;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::text;
use crate::management::diagnostics::FindingScope;
use crate::management::documents::projection::Document;

const COLUMNS: [Column; 3] = [
    Column::text("Finding", "kind", |_, row| {
        let advice = Advice::on(row);
        html! { b.(advice.tone) { (advice.title) } span.prose { (text(&row["message"])) } }
    })
    .also_showing("name,message"),
    Column::VHOST,
    Column::number("", "", |_, row| Advice::on(row).button()),
];

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let findings = request.findings(FindingScope::Everything).await;
    let table = Table::new("findings", &COLUMNS).searchable(request, &findings)?;
    Ok(Page::new("Findings", table))
}

/// A few findings, for the top of another page.
pub(super) fn cards(request: &PageRequest, findings: &[impl Document]) -> Markup {
    html! {
        ul.findings aria-label="Findings" hidden[findings.is_empty()] {
            @for finding in findings { (finding_card(request, &finding.to_full_json(request))) }
        }
    }
}

fn finding_card(request: &PageRequest, finding: &Value) -> Markup {
    let advice = Advice::on(finding);
    let vhost = text(&finding["vhost"]);
    let is_vhost_obvious = ["", "/", request.query("vhost")].contains(&vhost);
    html! {
        li.(advice.tone) {
            b { (advice.title) }
            p {
                (text(&finding["message"]))
                @if !is_vhost_obvious { " " small { "In vhost " (vhost) } }
            }
            @if advice.link.path() != request.path() { (advice.button()) }
        }
    }
}

/// How a finding is presented.
struct Advice {
    title: &'static str,
    /// The CSS class that colours it.
    tone: &'static str,
    link_label: &'static str,
    link: Link,
}

/// The page that a finding links to.
enum Target {
    Nodes,
    Queue,
    Messages,
    Exchange,
    Explain,
    Policies,
    Bridges,
    /// The list of queues, in this order.
    Queues(&'static str),
    Connections,
}

impl Advice {
    fn on(finding: &Value) -> Self {
        use Target::*;
        let (title, tone, target) = match text(&finding["kind"]) {
            "node_down" => ("Node down", "bad", Queues("state")),
            "definitions_stale" => ("Definitions out of date", "bad", Nodes),
            "empty_node_waiting" => ("Empty node waiting", "bad", Nodes),
            "defaults_differ" => ("Defaults differ", "warn", Nodes),
            "link_relayed" => ("Link relayed", "warn", Nodes),
            "clocks_disagree" => ("Clocks disagree", "warn", Nodes),
            "no_majority" => ("No majority", "bad", Queue),
            "disk_stalled" => ("Hung disk", "bad", Nodes),
            "disk_damage" => ("Damage on disk", "bad", Nodes),
            "messages_lost" => ("Messages lost", "bad", Queue),
            "queue_down" => ("Queue down", "bad", Queue),
            "publishers_blocked" => ("Publishers blocked", "bad", Queues("-messages_ready")),
            "redelivery_loop" => ("Redelivery loop", "bad", Queue),
            "unacked_stuck" => ("Unacked and stuck", "bad", Queue),
            "backlog_growing" => ("Backlog growing", "warn", Queue),
            "no_consumers" => ("No consumers", "warn", Queue),
            "bridge_down" => ("Bridge down", "bad", Bridges),
            "bridge_blocked" => ("Bridge blocked", "warn", Bridges),
            "bridge_paused" => ("Bridge paused", "warn", Bridges),
            "deduplication_cache_full" if finding["component"] == "exchange" => {
                ("Keys forgotten early", "bad", Exchange)
            }
            "deduplication_cache_full" => ("Keys forgotten early", "bad", Queue),
            "queue_paused" => ("Paused", "warn", Queue),
            "unroutable_messages" => ("Unroutable", "warn", Explain),
            "dead_letters_dropped" => ("Dead letters dropped", "bad", Queue),
            "delayed_messages_dropped" => ("Delayed messages dropped", "bad", Exchange),
            "delayed_exchange_down" => ("Delayed exchange down", "bad", Exchange),
            "deleted_queue_draining" => ("Deleted queue draining", "warn", Queues("state")),
            "dead_letters_waiting" => ("Dead letters", "warn", Messages),
            "policy_passed_over" => ("Policy passed over", "warn", Policies),
            "priority_defeated_by_prefetch" => ("Prefetch too large", "warn", Queue),
            _ => ("Connection churn", "warn", Connections),
        };
        let vhost = text(&finding["vhost"]);
        let name = text(&finding["name"]);
        let (link_label, link) = match target {
            Nodes => ("Open node", Link::named("node", name)),
            Queue => ("Open queue", Link::within("queue", vhost, name)),
            Messages => ("Peek", Link::within("messages", vhost, name)),
            Exchange => ("Open exchange", Link::within("exchange", vhost, name)),
            Explain => ("Explain", Link::within("explain", vhost, name)),
            Policies => ("See policies", Link::to("policies").with("vhost", vhost)),
            Bridges if finding["component"] == "shovel" => {
                ("See shovels", Link::to("shovels").with("vhost", vhost))
            }
            Bridges => ("See links", Link::to("federation").with("vhost", vhost)),
            Queues(order) => ("See queues", Link::to("queues").with("sort", order)),
            Connections => (
                "See connections",
                Link::to("connections").with("sort", "-connected_at"),
            ),
        };
        Self {
            title,
            tone,
            link_label,
            link,
        }
    }

    fn button(&self) -> Markup {
        html! { a.button href=(self.link) { (self.link_label) } }
    }
}
