//! The list of queues, and the page of one.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::{Page, bindings, clients, findings};
use crate::management::Result;
use crate::management::console::actions::{BIND, DECLARE_QUEUE, DELETE_QUEUE, PURGE};
use crate::management::console::chart::{RATES, charts};
use crate::management::console::field::Field;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table, rows};
use crate::management::console::widgets::{
    badges, card, count, facts, items, live, moment, pairs, plain, rate, state, tabs, text, tiles,
    whole,
};
use crate::management::diagnostics::Subject;
use crate::management::format::size;
use crate::management::projection::{Columns, Document};

const COLUMNS: [Column; 11] = [
    Column::text("Name", "name", |_, row| {
        Link::queue(text(&row["vhost"]), text(&row["name"])).labelled(text(&row["name"]))
    }),
    Column::VHOST,
    Column::text(
        "Type",
        "type",
        |_, row| html! { (text(&row["type"])) " " (features(row)) },
    )
    .minor(),
    Column::NODE,
    Column::text(
        "State",
        "state",
        |visit, row| html! { @if !visit.nodes.is_lone() { (availability(row)) } },
    )
    .minor(),
    Column::number("Ready", "messages_ready", |_, row| {
        count(&row["messages_ready"])
    }),
    Column::number("Unacked", "messages_unacknowledged", |_, row| {
        count(&row["messages_unacknowledged"])
    }),
    Column::number("Consumers", "consumers", |_, row| count(&row["consumers"])).minor(),
    Column::number("In/s", "message_stats.publish_details.rate", |_, row| {
        rate(&row["message_stats"]["publish_details"])
    })
    .minor(),
    Column::number(
        "Out/s",
        "message_stats.deliver_get_details.rate",
        |_, row| rate(&row["message_stats"]["deliver_get_details"]),
    )
    .minor(),
    Column::number("Ack/s", "message_stats.ack_details.rate", |_, row| {
        rate(&row["message_stats"]["ack_details"])
    })
    .minor(),
];

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "queues",
        source: Link::to("queues"),
        columns: &COLUMNS,
    };
    let table = table.searchable(visit, Some("queues/{}")).await?;
    let fields = [
        Field::text("name", "Name").required(),
        visit.vhost_field(),
        Field::labelled_choice(
            "x-queue-type",
            "Type",
            [
                ("", "the vhost's default"),
                ("classic", "classic"),
                ("quorum", "quorum"),
            ],
        ),
        Field::text("x-dead-letter-exchange", "Dead-letter exchange")
            .hint("amq.default routes by queue name"),
        Field::text("x-dead-letter-routing-key", "Dead-letter routing key"),
        Field::number("x-message-ttl", "Message TTL, in ms"),
        Field::number("x-max-length", "Maximum length"),
        Field::number("x-max-priority", "Maximum priority"),
        Field::table("arguments", "Other arguments"),
        Field::tick("durable", "Durable", true),
        Field::tick("auto_delete", "Auto-delete", false),
    ];
    Ok(Page::new(
        "Queues",
        html! { (visit.folded_form("New queue", &DECLARE_QUEUE, &fields)) (table) },
    ))
}

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let (vhost, name) = (visit.query("vhost"), visit.query("name"));
    let queue = visit
        .fetch("queue", "queues/{}/{}", &["vhost", "name"])
        .await?;
    let source = Link::api("queues/{}/{}/bindings", &[vhost, name]);
    let inbound = Table {
        noun: "bindings",
        source,
        columns: &bindings::INBOUND,
    }
    .embedded(visit)
    .await?;
    let (home, now) = (visit.vhost(vhost)?, visit.context.node_state.now().wall);
    let definition = home.find_queue(name)?;
    let found = visit.findings(Subject::Queue(home, definition));
    let found: Vec<_> = found
        .iter()
        .map(|finding| finding.to_json(visit, Columns::ALL, true))
        .collect();
    let trace = visit.context.diagnostics.trace_of_queue(definition, now);
    let (since, consumers) = (trace.starts_at(), items(&queue["consumer_details"]));
    let summary = html! {
        (findings::cards(visit, &found))
        (tiles(&[
            ("Ready", count(&queue["messages_ready"])),
            ("Unacked", count(&queue["messages_unacknowledged"])),
            ("Delayed", count(&queue["messages_delayed"])),
            ("Consumers", count(&queue["consumers"])),
            ("Redelivered/s", rate(&queue["message_stats"]["redeliver_details"])),
            ("Size", size(whole(&queue["message_bytes"])).render()),
        ]))
        (charts(visit, &[trace], &RATES[..3], since, now))
        (card("Consumers", rows(visit, &clients::CONSUMERS, consumers)))
        .columns { (card("Settings", settings(visit, &queue))) (card("Bindings", inbound)) }
    };
    let ends = [
        Field::text("source", "From exchange").required(),
        Field::hidden("kind", "q"),
        Field::hidden("destination", name),
    ];
    let bind = bindings::fields(Field::hidden("vhost", vhost), ends);
    Ok(page(
        visit,
        "Summary",
        html! { (live("queue", summary)) (visit.folded_form("New binding", &BIND, &bind)) },
    ))
}

/// What the views of one queue share.
pub(crate) fn page(visit: &PageRequest, current: &str, body: Markup) -> Page {
    let (vhost, name) = (visit.query("vhost"), visit.query("name"));
    let views = [
        ("Summary", Link::queue(vhost, name)),
        ("Messages", Link::within("messages", vhost, name)),
        (
            "Routes",
            Link::to("topology")
                .with("vhost", vhost)
                .with("queue", name),
        ),
    ];
    let fields = [("vhost", vhost), ("name", name)];
    Page::new(
        name,
        html! { (tabs("Views of this queue", &views, current)) (body) },
    )
    .about("Queue", vhost)
    .with_tools(html! { (visit.button(&PURGE, &fields)) (visit.button(&DELETE_QUEUE, &fields)) })
}

fn features(queue: &Value) -> Markup {
    let has = |setting: &str| {
        !queue["arguments"][format!("x-{setting}")].is_null()
            || !queue["effective_policy_definition"][setting].is_null()
    };
    badges(&[
        (queue["durable"] == false, "transient"),
        (queue["exclusive"] == true, "exclusive"),
        (queue["auto_delete"] == true, "auto-delete"),
        (has("message-ttl"), "TTL"),
        (has("dead-letter-exchange"), "dead-letters"),
        (has("max-length") || has("max-length-bytes"), "bounded"),
        (has("max-priority"), "priorities"),
    ])
}

fn availability(queue: &Value) -> Markup {
    let (online, replicas) = (
        items(&queue["online"]).len(),
        items(&queue["members"]).len(),
    );
    html! { (state(&queue["state"])) @if replicas > 0 { " " span.badge.warn[online < replicas] { (online) " of " (replicas) } } }
}

fn replicas(queue: &Value) -> Markup {
    html! {
        @for node in items(&queue["members"]) {
            div {
                (text(node)) " "
                @if *node == queue["leader"] { span.badge.good { "leader" } }
                @if !items(&queue["online"]).contains(node) { span.badge.bad { "down" } }
            }
        }
    }
}

fn settings(visit: &PageRequest, queue: &Value) -> Markup {
    let in_cluster = |shown: Markup| {
        if visit.nodes.is_lone() {
            Markup::default()
        } else {
            shown
        }
    };
    let oldest = queue["head_message_timestamp"]
        .as_u64()
        .map(|seconds| moment(seconds.saturating_mul(1000)));
    facts(&[
        (
            "Type",
            html! { (text(&queue["type"])) " " (features(queue)) },
        ),
        ("State", in_cluster(availability(queue))),
        ("Node", in_cluster(plain(&queue["node"]))),
        ("Replicas", in_cluster(replicas(queue))),
        ("Durable", plain(&queue["durable"])),
        ("Arguments", pairs(&queue["arguments"])),
        ("Policy", plain(&queue["policy"])),
        ("Operator policy", plain(&queue["operator_policy"])),
        (
            "Set by policy",
            pairs(&queue["effective_policy_definition"]),
        ),
        ("Delivery limit", plain(&queue["delivery_limit"])),
        ("Oldest message", oldest.unwrap_or_default()),
    ])
}
