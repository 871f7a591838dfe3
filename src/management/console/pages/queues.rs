//! The list of queues, and the page of one.

use std::time::Duration;

use maud::{Markup, Render, html};
use serde_json::Value;
use tokio::time::timeout;

use super::{activity, bindings, clients, findings};
use crate::audit::ObjectKind;
use crate::catalog::QueueDef;
use crate::management::Result;
use crate::management::console::action::reword_not_found;
use crate::management::console::actions::topology::{
    BIND, CONVERT_QUEUE, DECLARE_QUEUE, DELETE_QUEUE, PAUSE_QUEUE, PURGE_QUEUE, RESUME_QUEUE,
};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::chart::{RATES, charts};
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table, rows};
use crate::management::console::view::widgets::{
    badges, card, count, count_if_any, date_time, error_alert, facts, integer, items, literal,
    live, pairs, plain, rate, state, tabs, text, tiles,
};
use crate::management::diagnostics::FindingScope;
use crate::management::documents::projection::Document;
use crate::management::format::size;
use crate::management::operations::{self, key_backlogs, queues};
use crate::message::QueueKind;

pub(super) const COLUMNS: [Column; 11] = [
    Column::text("Name", "name", |_, row| {
        let link = Link::queue(text(&row["vhost"]), text(&row["name"]));
        html! {
            (link.labelled(text(&row["name"])))
            @if row["paused"] == true { " " span.badge.warn { "paused" } }
            @else if row["state"] != "running" { " " (state(&row["state"])) }
        }
    }),
    Column::VHOST,
    Column::text(
        "Type",
        "type",
        |_, row| html! { (text(&row["type"])) " " (features(row)) },
    )
    .minor(),
    Column::NODE,
    Column::text("State", "state", |_, row| availability(row))
        .minor()
        .only_in_cluster(),
    Column::number("Ready", "messages_ready", |_, row| {
        count(&row["messages_ready"])
    }),
    Column::number("Unacked", "messages_unacknowledged", |_, row| {
        count(&row["messages_unacknowledged"])
    }),
    Column::number("Consumers", "consumers", |_, row| count(&row["consumers"])),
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

const KEY_BACKLOGS: [Column; 2] = [
    Column::text("Key", "key", |_, row| {
        let key = row["key"]
            .as_str()
            .map_or_else(|| row["key"].to_string(), String::from);
        let shown = &key[..key.floor_char_boundary(SHOWN_KEY_BYTES)];
        html! { (literal(shown)) @if shown.len() < key.len() { "…" } }
    }),
    Column::number("Held back", "messages_held_back", |_, row| {
        count(&row["messages_held_back"])
    }),
];
const SHOWN_KEY_BYTES: usize = 255;
const KEY_BACKLOG_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let queues =
        queues::list(request, request.optional_query("vhost")).map_err(reword_not_found)?;
    let table = Table::new("queues", &COLUMNS)
        .with_vhost_choice()
        .searchable(request, queues)?;
    let fields = [
        Field::text("name", "Name").required(),
        request.vhost_field(),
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
        Field::checkbox("durable", "Durable", true),
        Field::checkbox("auto_delete", "Auto-delete", false),
    ];
    let form = request.folded_form("New queue", &DECLARE_QUEUE, &fields);
    Ok(Page::new("Queues", html! { (form) (table) }))
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let lookup = queues::details(request, vhost, name);
    let details = request.find("queue", &["vhost", "name"], lookup).await?;
    let queue = details.to_full_json(request);

    let inbound = operations::bindings::to_queue(request, vhost, name)?;
    let inbound = Table::new("bindings", &bindings::INBOUND).embedded(request, &inbound)?;
    let found = request
        .findings(FindingScope::Queue(request.vhost(vhost)?, &details.queue))
        .await;
    let now = request.node_state().now().wall;
    let trace = request
        .state
        .diagnostics
        .trace_of_queue(&details.queue, now);
    let since = trace.starts_at();
    // The last of the rates is that of confirms, which are not counted by queue.
    let rates = &RATES[..3];
    let consumers = items(&queue["consumer_details"]);
    let activity = activity::card(request, ObjectKind::Queue, Some(vhost), name).await?;
    let key_backlogs = key_backlog_card(request, &queue).await;
    let summary = html! {
        (findings::cards(request, &found))
        (tiles(&[
            ("Ready", count(&queue["messages_ready"])),
            ("Unacked", count(&queue["messages_unacknowledged"])),
            ("Delayed", count(&queue["messages_delayed"])),
            ("Consumers", count(&queue["consumers"])),
            ("Redelivered/s", rate(&queue["message_stats"]["redeliver_details"])),
            ("Size", size(integer(&queue["message_bytes"])).render()),
        ]))
        (charts(request, &[trace], rates, since, now))
        (key_backlogs)
        (card("Consumers", rows(request, &clients::CONSUMERS, consumers)))
        .columns { (card("Settings", settings(request, &queue))) (card("Bindings", inbound)) }
        (activity)
    };
    let binding_fields = bindings::form_fields([
        Field::hidden("vhost", vhost),
        Field::text("source", "From exchange").required(),
        Field::hidden("kind", "q"),
        Field::hidden("destination", name),
    ]);
    let body = html! {
        (live("queue", summary))
        .folds {
            (request.folded_form("New binding", &BIND, &binding_fields))
            (conversion_form(request, &details.queue))
        }
    };
    Ok(tabbed_page(request, &details.queue, "Summary", body))
}

/// Empty unless keys hold messages back. The rest of the page is shown even if the queue does not
/// answer, or the user may not read it.
async fn key_backlog_card(request: &PageRequest, queue: &Value) -> Markup {
    let held_back_count = integer(&queue["messages_held_back"]);
    if held_back_count == 0 {
        return Markup::default();
    }
    let listed = key_backlogs::list(request, text(&queue["vhost"]), text(&queue["name"]));
    let body = match timeout(KEY_BACKLOG_TIMEOUT, listed).await {
        Ok(Ok(backlogs)) => rows(request, &KEY_BACKLOGS, &backlogs),
        Ok(Err(error)) => error_alert(&error.reason),
        Err(_) => error_alert("The queue has not answered."),
    };
    card("Keys that hold back the most", body)
}

/// Empty for a queue that cannot be a quorum queue.
fn conversion_form(request: &PageRequest, queue: &QueueDef) -> Markup {
    let other_type = if queue.settings.kind == QueueKind::Quorum {
        "classic"
    } else {
        "quorum"
    };
    let fields = [
        Field::hidden("vhost", &queue.vhost),
        Field::hidden("name", &queue.name),
        Field::choice("type", "New type", [other_type])
            .hint("It keeps its messages and bindings, and clients go on"),
    ];
    html! {
        @if queue.settings.survives_restart && !queue.settings.auto_delete {
            (request.folded_form("Change the type", &CONVERT_QUEUE, &fields))
        }
    }
}

/// Puts `body` under the title, buttons and tabs that the pages about one queue share.
pub(super) fn tabbed_page(
    request: &PageRequest,
    queue: &QueueDef,
    current_tab: &str,
    body: Markup,
) -> Page {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let views = [
        ("Summary", Link::queue(vhost, name)),
        ("Messages", Link::within("messages", vhost, name)),
        ("Follow", Link::within("follow-queue", vhost, name)),
        (
            "Routes",
            Link::to("topology")
                .with("vhost", vhost)
                .with("queue", name),
        ),
    ];
    let fields = [("vhost", vhost), ("name", name)];
    let tools = html! {
        (request.button(if queue.settings.is_paused { &RESUME_QUEUE } else { &PAUSE_QUEUE }, &fields))
        (request.button(&PURGE_QUEUE, &fields))
        (request.button(&DELETE_QUEUE, &fields))
    };
    let body = html! { (tabs("Views of this queue", &views, current_tab)) (body) };
    Page::new(name, body)
        .about("Queue", vhost)
        .with_tools(tools)
}

/// Badges for the settings that matter most, whether they come from arguments or from a policy.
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
        (!queue["duplicates_dropped"].is_null(), "deduplicates"),
        (!queue["messages_held_back"].is_null(), "ordered by key"),
    ])
}

fn availability(queue: &Value) -> Markup {
    let online_count = items(&queue["online"]).len();
    let replica_count = items(&queue["members"]).len();
    html! {
        (state(&queue["state"]))
        @if replica_count > 0 {
            " "
            span.badge.warn[online_count < replica_count] { (online_count) " of " (replica_count) }
        }
    }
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

fn settings(request: &PageRequest, queue: &Value) -> Markup {
    let in_cluster = |shown: Markup| {
        if request.nodes.is_lone() {
            Markup::default()
        } else {
            shown
        }
    };
    let oldest = queue["oldest_message_enqueued_at"]
        .as_u64()
        .map(|seconds| date_time(seconds.saturating_mul(1000)));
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
        (
            "Duplicates dropped",
            count_if_any(&queue["duplicates_dropped"]),
        ),
        ("Keys remembered", count_if_any(&queue["keys_remembered"])),
        (
            "Held back by keys",
            count_if_any(&queue["messages_held_back"]),
        ),
        ("Oldest message", oldest.unwrap_or_default()),
    ])
}
