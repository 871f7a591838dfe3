//! The list of exchanges, and the page of one.

use maud::{Markup, html};
use serde_json::Value;

use super::{Page, bindings, messages};
use crate::catalog::Exchange;
use crate::management::Result;
use crate::management::console::actions::{BIND, DECLARE_EXCHANGE, DELETE_EXCHANGE};
use crate::management::console::field::Field;
use crate::management::console::link::{DEFAULT_EXCHANGE, Link, exchange_name};
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::{
    badges, card, count, facts, items, literal, live, pairs, plain, rate, tabs, text, tiles, whole,
};

const COLUMNS: [Column; 6] = [
    Column::text("Name", "name", |_, row| {
        Link::exchange(text(&row["vhost"]), text(&row["name"]))
            .labelled(exchange_name(text(&row["name"])))
    }),
    Column::VHOST,
    Column::text(
        "Type",
        "type",
        |_, row| html! { (text(&row["type"])) " " (features(row)) },
    )
    .minor(),
    Column::number("In/s", "message_stats.publish_in_details.rate", |_, row| {
        rate(&row["message_stats"]["publish_in_details"])
    }),
    Column::number(
        "Out/s",
        "message_stats.publish_out_details.rate",
        |_, row| rate(&row["message_stats"]["publish_out_details"]),
    )
    .minor(),
    Column::number("Unroutable", "unroutable", |_, row| {
        count(&row["unroutable"])
    }),
];

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "exchanges",
        source: Link::to("exchanges"),
        columns: &COLUMNS,
    };
    let table = table.searchable(visit, Some("exchanges/{}")).await?;
    let fields = [
        Field::text("name", "Name").required(),
        visit.vhost_field(),
        Field::choice("type", "Type", Exchange::TYPES),
        Field::text("alternate-exchange", "Alternate exchange")
            .hint("Takes what matches no binding"),
        Field::table("arguments", "Other arguments"),
        Field::tick("durable", "Durable", true),
        Field::tick("auto_delete", "Auto-delete", false),
        Field::tick("internal", "Internal", false),
    ];
    Ok(Page::new(
        "Exchanges",
        html! { (visit.folded_form("New exchange", &DECLARE_EXCHANGE, &fields)) (table) },
    ))
}

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let (vhost, name) = (visit.query("vhost"), visit.query("name"));
    let exchange = visit
        .fetch("exchange", "exchanges/{}/{}", &["vhost", "name"])
        .await?;
    let source = |end| Link::api("exchanges/{}/{}/bindings/{}", &[vhost, name, end]);
    let outbound = Table {
        noun: "bindings",
        source: source("source"),
        columns: &bindings::OUTBOUND,
    }
    .embedded(visit)
    .await?;
    let inbound = Table {
        noun: "inbound bindings",
        source: source("destination"),
        columns: &bindings::INBOUND,
    };
    let (inbound, stats) = (inbound.embedded(visit).await?, &exchange["message_stats"]);
    let settings = facts(&[
        (
            "Type",
            html! { (text(&exchange["type"])) " " (features(&exchange)) },
        ),
        ("Durable", plain(&exchange["durable"])),
        ("Arguments", pairs(&exchange["arguments"])),
        ("Policy", plain(&exchange["policy"])),
        ("Delayed messages", plain(&exchange["messages_delayed"])),
    ]);
    let summary = html! {
        (tiles(&[
            ("In/s", rate(&stats["publish_in_details"])),
            ("Out/s", rate(&stats["publish_out_details"])),
            ("Published", count(&stats["publish_in"])),
            ("Unroutable", count(&exchange["unroutable"])),
        ]))
        .columns { (card("Settings", settings)) (card("Unroutable messages", unroutable(visit, &exchange))) }
        (card("Bindings from here", outbound))
        (card("Bindings to here", inbound))
    };
    let [kind, destination] = bindings::destination_fields();
    let bind = bindings::fields(
        Field::hidden("vhost", vhost),
        [Field::hidden("source", name), kind, destination],
    );
    let body = html! {
        .folds {
            (messages::publishing(visit, name, Field::text("routing_key", "Routing key")))
            @if name != DEFAULT_EXCHANGE { (visit.folded_form("New binding", &BIND, &bind)) }
        }
        (live("exchange", summary))
    };
    Ok(page(visit, "Summary", body))
}

/// What the views of one exchange share.
pub(crate) fn page(visit: &PageRequest, current: &str, body: Markup) -> Page {
    let (vhost, name) = (visit.query("vhost"), visit.query("name"));
    let views = [
        ("Summary", Link::exchange(vhost, name)),
        ("Explain", Link::within("explain", vhost, name)),
        (
            "Routes",
            Link::to("topology")
                .with("vhost", vhost)
                .with("exchange", name),
        ),
    ];
    let tools = html! {
        @if !name.starts_with("amq.") { (visit.button(&DELETE_EXCHANGE, &[("vhost", vhost), ("name", name)])) }
    };
    Page::new(
        name,
        html! { (tabs("Views of this exchange", &views, current)) (body) },
    )
    .about("Exchange", vhost)
    .with_tools(tools)
}

/// How many there were, and their last keys, each a link to its explanation.
pub(crate) fn unroutable(visit: &PageRequest, exchange: &Value) -> Markup {
    let explain =
        Link::within("explain", visit.query("vhost"), visit.query("name")).with("asked", "yes");
    let keys = html! {
        @for key in items(&exchange["unroutable_keys"]) {
            a href=(explain.clone().with("key", text(key))) { (literal(text(key))) } " "
        }
    };
    if whole(&exchange["unroutable"]) == 0 {
        return html! { p.empty { "None since the broker started." } };
    }
    let stats = &exchange["message_stats"];
    facts(&[
        ("Dropped", count(&stats["drop_unroutable"])),
        ("Returned", count(&stats["return_unroutable"])),
        ("Last keys", keys),
    ])
}

fn features(exchange: &Value) -> Markup {
    badges(&[
        (exchange["durable"] == false, "transient"),
        (exchange["auto_delete"] == true, "auto-delete"),
        (exchange["internal"] == true, "internal"),
    ])
}
