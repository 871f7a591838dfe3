//! Findings, each with a link to where its next step is taken.

use maud::{Markup, html};
use serde_json::Value;

use super::Page;
use crate::management::Result;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::text;

const COLUMNS: [Column; 3] = [
    Column::text("Finding", "kind", |_, row| {
        let advice = Advice::on(row);
        html! { b.(advice.tone) { (advice.title) } span.prose { (text(&row["message"])) } }
    }),
    Column::VHOST,
    Column::number("", "", |_, row| Advice::on(row).button()),
];

struct Advice {
    title: &'static str,
    tone: &'static str,
    step: &'static str,
    link: Link,
}

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "findings",
        source: Link::to("findings"),
        columns: &COLUMNS,
    };
    Ok(Page::new("Findings", table.searchable(visit, None).await?))
}

pub(crate) fn cards(visit: &PageRequest, findings: &[Value]) -> Markup {
    html! {
        ul.findings aria-label="Findings" hidden[findings.is_empty()] {
            @for finding in findings {
                @let (advice, vhost) = (Advice::on(finding), text(&finding["vhost"]));
                li.(advice.tone) {
                    b { (advice.title) }
                    p {
                        (text(&finding["message"]))
                        @if !["", "/", visit.query("vhost")].contains(&vhost) { " " small { "In vhost " (vhost) } }
                    }
                    @if advice.link.path() != visit.route.path { (advice.button()) }
                }
            }
        }
    }
}

pub(crate) fn all_clear() -> Markup {
    html! { p.notice { "Nothing looks wrong." } }
}

impl Advice {
    fn on(finding: &Value) -> Self {
        let at = |path| Link::within(path, text(&finding["vhost"]), text(&finding["name"]));
        let (title, tone, step, link) = match text(&finding["kind"]) {
            "node_down" => (
                "Node down",
                "bad",
                "See queues",
                Link::to("queues").with("sort", "state"),
            ),
            "definitions_stale" => ("Definitions out of date", "bad", "See nodes", Link::to("")),
            "empty_node_waiting" => ("Empty node waiting", "bad", "See nodes", Link::to("")),
            "defaults_differ" => ("Defaults differ", "warn", "See nodes", Link::to("")),
            "link_relayed" => ("Link relayed", "warn", "See nodes", Link::to("")),
            "clocks_disagree" => ("Clocks disagree", "warn", "See nodes", Link::to("")),
            "no_majority" => ("No majority", "bad", "Open queue", at("queue")),
            "disk_stalled" => ("Hung disk", "bad", "See nodes", Link::to("")),
            "disk_damage" => ("Damage on disk", "bad", "See nodes", Link::to("")),
            "messages_lost" => ("Messages lost", "bad", "Open queue", at("queue")),
            "queue_down" => ("Queue down", "bad", "Open queue", at("queue")),
            "publishers_blocked" => (
                "Publishers blocked",
                "bad",
                "See queues",
                Link::to("queues").with("sort", "-messages_ready"),
            ),
            "redelivery_loop" => ("Redelivery loop", "bad", "Open queue", at("queue")),
            "unacked_stuck" => ("Unacked and stuck", "bad", "Open queue", at("queue")),
            "backlog_growing" => ("Backlog growing", "warn", "Open queue", at("queue")),
            "no_consumers" => ("No consumers", "warn", "Open queue", at("queue")),
            "unroutable_messages" => ("Unroutable", "warn", "Explain", at("explain")),
            "dead_letters_dropped" => ("Dead letters dropped", "bad", "Open queue", at("queue")),
            "delayed_messages_dropped" => (
                "Delayed messages dropped",
                "bad",
                "Open exchange",
                at("exchange"),
            ),
            "delayed_exchange_down" => (
                "Delayed exchange down",
                "bad",
                "Open exchange",
                at("exchange"),
            ),
            "deleted_queue_draining" => (
                "Deleted queue draining",
                "warn",
                "See queues",
                Link::to("queues").with("sort", "state"),
            ),
            "dead_letters_waiting" => ("Dead letters", "warn", "Peek", at("messages")),
            "policy_passed_over" => (
                "Policy passed over",
                "warn",
                "See policies",
                Link::to("policies").with("vhost", text(&finding["vhost"])),
            ),
            "priority_defeated_by_prefetch" => {
                ("Prefetch too large", "warn", "Open queue", at("queue"))
            }
            _ => (
                "Connection churn",
                "warn",
                "See connections",
                Link::to("connections").with("sort", "-connected_at"),
            ),
        };
        Self {
            title,
            tone,
            step,
            link,
        }
    }

    fn button(&self) -> Markup {
        html! { a.button href=(self.link) { (self.step) } }
    }
}
