//! The list of exchanges, and the page of one.

use maud::{Markup, html};
use serde_json::Value;

use super::{activity, bindings, messages};
use crate::audit::ObjectKind;
use crate::catalog::Exchange;
use crate::management::console::action::reword_not_found;
use crate::management::console::actions::topology::{BIND, DECLARE_EXCHANGE, DELETE_EXCHANGE};
use crate::management::console::link::{Link, exchange_label};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{
    badges, card, count, count_if_any, facts, integer, items, literal, live, pairs, plain, rate,
    tabs, text, tiles,
};
use crate::management::documents::projection::Document;
use crate::management::operations::exchanges::{self, DEFAULT_EXCHANGE_ALIAS, resolve_alias};
use crate::management::{Result, operations};

const COLUMNS: [Column; 6] = [
    Column::text("Name", "name", |_, row| {
        Link::exchange(text(&row["vhost"]), text(&row["name"]))
            .labelled(exchange_label(text(&row["name"])))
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

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let exchanges =
        exchanges::list(request, request.optional_query("vhost")).map_err(reword_not_found)?;
    let table = Table::new("exchanges", &COLUMNS)
        .with_vhost_choice()
        .searchable(request, &exchanges)?;
    let fields = [
        Field::text("name", "Name").required(),
        request.vhost_field(),
        Field::choice("type", "Type", Exchange::TYPES),
        Field::text("alternate-exchange", "Alternate exchange")
            .hint("Takes what matches no binding"),
        Field::table("arguments", "Other arguments"),
        Field::checkbox("durable", "Durable", true),
        Field::checkbox("auto_delete", "Auto-delete", false),
        Field::checkbox("internal", "Internal", false),
    ];
    let form = request.folded_form("New exchange", &DECLARE_EXCHANGE, &fields);
    Ok(Page::new("Exchanges", html! { (form) (table) }))
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let exchange = find(request).await?;
    let outbound = operations::bindings::from_exchange(request, vhost, resolve_alias(name))?;
    let outbound = Table::new("bindings", &bindings::OUTBOUND).embedded(request, &outbound)?;
    let inbound = operations::bindings::to_exchange(request, vhost, resolve_alias(name))?;
    let inbound = Table::new("inbound bindings", &bindings::INBOUND).embedded(request, &inbound)?;
    let stats = &exchange["message_stats"];
    let settings = facts(&[
        (
            "Type",
            html! { (text(&exchange["type"])) " " (features(&exchange)) },
        ),
        ("Durable", plain(&exchange["durable"])),
        ("Arguments", pairs(&exchange["arguments"])),
        ("Policy", plain(&exchange["policy"])),
        ("Delayed messages", plain(&exchange["messages_delayed"])),
        (
            "Duplicates dropped",
            count_if_any(&exchange["duplicates_dropped"]),
        ),
        (
            "Keys remembered",
            count_if_any(&exchange["keys_remembered"]),
        ),
    ]);
    let activity = activity::card(
        request,
        ObjectKind::Exchange,
        Some(vhost),
        resolve_alias(name),
    )
    .await?;
    let summary = html! {
        (tiles(&[
            ("In/s", rate(&stats["publish_in_details"])),
            ("Out/s", rate(&stats["publish_out_details"])),
            ("Published", count(&stats["publish_in"])),
            ("Unroutable", count(&exchange["unroutable"])),
        ]))
        .columns { (card("Settings", settings)) (unroutable_card(request, &exchange)) }
        (card("Bindings from here", outbound))
        (card("Bindings to here", inbound))
        (activity)
    };
    let binding_fields = bindings::form_fields([
        Field::hidden("vhost", vhost),
        Field::hidden("source", name),
        bindings::kind_field(),
        bindings::destination_field(),
    ]);
    let body = html! {
        .folds {
            (messages::publish_form(request, name, Field::text("routing_key", "Routing key")))
            @if name != DEFAULT_EXCHANGE_ALIAS {
                (request.folded_form("New binding", &BIND, &binding_fields))
            }
        }
        (live("exchange", summary))
    };
    Ok(tabbed_page(request, "Summary", body))
}

/// The document of the exchange that the query names.
pub(super) async fn find(request: &PageRequest) -> Result<Value> {
    let name = resolve_alias(request.query("name"));
    let lookup = async { exchanges::find(request, request.query("vhost"), name) };
    let exchange = request.find("exchange", &["vhost", "name"], lookup).await?;
    Ok(exchange.to_full_json(request))
}

/// Puts `body` under the title, button and tabs that the pages about one exchange share.
pub(super) fn tabbed_page(request: &PageRequest, current_tab: &str, body: Markup) -> Page {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let views = [
        ("Summary", Link::exchange(vhost, name)),
        ("Explain", Link::within("explain", vhost, name)),
        ("Follow", Link::within("follow-exchange", vhost, name)),
        (
            "Routes",
            Link::to("topology")
                .with("vhost", vhost)
                .with("exchange", name),
        ),
    ];
    let is_predeclared = name.starts_with("amq.");
    let tools = html! {
        @if !is_predeclared {
            (request.button(&DELETE_EXCHANGE, &[("vhost", vhost), ("name", name)]))
        }
    };
    let body = html! { (tabs("Views of this exchange", &views, current_tab)) (body) };
    Page::new(name, body)
        .about("Exchange", vhost)
        .with_tools(tools)
}

/// Counts the exchange's unroutable messages, and links their last routing keys to an explanation.
pub(super) fn unroutable_card(request: &PageRequest, exchange: &Value) -> Markup {
    let title = "Unroutable messages";
    if integer(&exchange["unroutable"]) == 0 {
        return card(
            title,
            html! { p.empty { "None since the broker started." } },
        );
    }
    let explain =
        Link::within("explain", request.query("vhost"), request.query("name")).with("asked", "yes");
    let keys = html! {
        @for key in items(&exchange["unroutable_keys"]) {
            a href=(explain.clone().with("key", text(key))) { (literal(text(key))) } " "
        }
    };
    let stats = &exchange["message_stats"];
    let body = facts(&[
        ("Dropped", count(&stats["drop_unroutable"])),
        ("Returned", count(&stats["return_unroutable"])),
        ("Last keys", keys),
    ]);
    card(title, body)
}

fn features(exchange: &Value) -> Markup {
    badges(&[
        (exchange["durable"] == false, "transient"),
        (exchange["auto_delete"] == true, "auto-delete"),
        (exchange["internal"] == true, "internal"),
    ])
}
