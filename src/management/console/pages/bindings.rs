//! The list of bindings, the page of one, and the columns and fields that other pages show them with.

use axum::http::StatusCode;
use maud::{Markup, html};
use serde_json::Value;

use super::Page;
use crate::management::Result;
use crate::management::console::actions::{BIND, UNBIND};
use crate::management::console::field::Field;
use crate::management::console::link::{Link, exchange_name};
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::{card, facts, literal, pairs, text};

const SOURCE: Column = Column::text("From", "source", |_, row| source(row));
pub(crate) const DESTINATION: Column = Column::text("To", "destination", |_, row| destination(row));
pub(crate) const KEY: Column = Column::text("Routing key", "routing_key", |_, row| {
    let key = literal(text(&row["routing_key"]));
    html! { @if row["properties_key"].is_string() { a href=(link(row)) { (key) } } @else { (key) } }
});
pub(crate) const ARGUMENTS: Column =
    Column::text("Arguments", "", |_, row| pairs(&row["arguments"])).minor();
const REMOVE: Column = Column::number("", "", unbind);

pub(crate) const INBOUND: [Column; 4] = [SOURCE, KEY, ARGUMENTS, REMOVE];
pub(crate) const OUTBOUND: [Column; 4] = [DESTINATION, KEY, ARGUMENTS, REMOVE];

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let columns = [
        SOURCE,
        Column::VHOST,
        KEY,
        ARGUMENTS,
        DESTINATION,
        REMOVE.minor(),
    ];
    let table = Table {
        noun: "bindings",
        source: Link::to("bindings"),
        columns: &columns,
    };
    let table = table.searchable(visit, Some("bindings/{}")).await?;
    let [kind, destination] = destination_fields();
    let fields = fields(
        visit.vhost_field(),
        [
            Field::text("source", "From exchange").required(),
            kind,
            destination,
        ],
    );
    Ok(Page::new(
        "Bindings",
        html! { (visit.folded_form("New binding", &BIND, &fields)) (table) },
    ))
}

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let names = ["vhost", "source", "kind", "destination", "key"];
    let title = format!("{} → {}", visit.query("source"), visit.query("destination"));
    let binding = match visit
        .fetch("binding", "bindings/{}/e/{}/{}/{}/{}", &names)
        .await
    {
        // Unbinding comes back here.
        Err(error) if error.status == StatusCode::NOT_FOUND => {
            let body = html! { .card { p.empty { "There is no such binding now." } } };
            return Ok(Page::new(&title, body).about("Binding", visit.query("vhost")));
        }
        binding => binding?,
    };
    let facts = facts(&[
        ("From", source(&binding)),
        ("To", destination(&binding)),
        ("Routing key", literal(text(&binding["routing_key"]))),
        ("Arguments", pairs(&binding["arguments"])),
    ]);
    Ok(Page::new(&title, card("Settings", facts))
        .about("Binding", visit.query("vhost"))
        .with_tools(unbind(visit, &binding)))
}

/// `ends` has the fields `source`, `kind` and `destination`.
pub(crate) fn fields(vhost: Field, ends: [Field; 3]) -> Vec<Field> {
    let rule = [
        Field::text("routing_key", "Binding key"),
        Field::table("arguments", "Arguments"),
    ];
    [vhost].into_iter().chain(ends).chain(rule).collect()
}

pub(crate) fn destination_fields() -> [Field; 2] {
    [
        Field::labelled_choice("kind", "To", [("q", "a queue"), ("e", "an exchange")]),
        Field::text("destination", "Named").required(),
    ]
}

fn source(binding: &Value) -> Markup {
    let name = text(&binding["source"]);
    Link::exchange(text(&binding["vhost"]), name).labelled(exchange_name(name))
}

fn destination(binding: &Value) -> Markup {
    let (kind, name) = (
        text(&binding["destination_type"]),
        text(&binding["destination"]),
    );
    let link = Link::within(kind, text(&binding["vhost"]), name);
    html! { (link.labelled(name)) @if kind != "queue" { " " span.badge { (kind) } } }
}

fn identity(binding: &Value) -> [(&'static str, &str); 5] {
    [
        ("vhost", text(&binding["vhost"])),
        ("source", exchange_name(text(&binding["source"]))),
        (
            "kind",
            if binding["destination_type"] == "queue" {
                "q"
            } else {
                "e"
            },
        ),
        ("destination", text(&binding["destination"])),
        ("key", text(&binding["properties_key"])),
    ]
}

fn link(binding: &Value) -> Link {
    identity(binding)
        .into_iter()
        .fold(Link::to("binding"), |link, (name, value)| {
            link.with(name, value)
        })
}

fn unbind(visit: &PageRequest, binding: &Value) -> Markup {
    let fields = [
        &identity(binding)[..],
        &[("routing_key", text(&binding["routing_key"]))],
    ]
    .concat();
    html! { @if binding["source"] != "" { (visit.button(&UNBIND, &fields)) } }
}
