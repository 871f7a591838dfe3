//! The list of bindings and the page of one. Other pages show bindings with these columns and
//! fields too.

use axum::http::StatusCode;
use maud::{Markup, html};
use serde_json::Value;

use crate::management::Result;
use crate::management::console::action::reword_not_found;
use crate::management::console::actions::topology::{BIND, UNBIND};
use crate::management::console::link::{Link, exchange_label};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{card, facts, literal, pairs, text};
use crate::management::documents::projection::Document;
use crate::management::operations::bindings::{self, Ends};

/// The parameters of a link, or the fields of a form, that identify one binding.
const IDENTITY: [&str; 5] = ["vhost", "source", "kind", "destination", "key"];

const SOURCE: Column = Column::text("From", "source", |_, row| source(row));
pub(crate) const DESTINATION: Column = Column::text("To", "destination", |_, row| destination(row));
pub(crate) const KEY: Column = Column::text("Routing key", "routing_key", |_, row| {
    let key = literal(text(&row["routing_key"]));
    // A binding in the explanation of a route lacks the key that a link to its page needs.
    let is_linkable = row["properties_key"].is_string();
    html! { @if is_linkable { a href=(link(row)) { (key) } } @else { (key) } }
});
pub(crate) const ARGUMENTS: Column =
    Column::text("Arguments", "", |_, row| pairs(&row["arguments"]))
        .also_showing("arguments")
        .minor();
const REMOVE: Column = Column::number("", "", unbind_button);

pub(crate) const INBOUND: [Column; 4] = [SOURCE, KEY, ARGUMENTS, REMOVE];
pub(crate) const OUTBOUND: [Column; 4] = [DESTINATION, KEY, ARGUMENTS, REMOVE];

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let columns = [
        SOURCE,
        Column::VHOST,
        KEY,
        ARGUMENTS,
        DESTINATION,
        REMOVE.minor(),
    ];
    let bindings =
        bindings::list(request, request.optional_query("vhost")).map_err(reword_not_found)?;
    let table = Table::new("bindings", &columns)
        .with_vhost_choice()
        .searchable(request, &bindings)?;
    let fields = form_fields([
        request.vhost_field(),
        Field::text("source", "From exchange").required(),
        kind_field(),
        destination_field(),
    ]);
    let form = request.folded_form("New binding", &BIND, &fields);
    Ok(Page::new("Bindings", html! { (form) (table) }))
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let source_name = request.query("source");
    let destination_name = request.query("destination");
    let title = format!("{source_name} → {destination_name}");
    let lookup = async {
        let vhost = &request.vhost(vhost)?.name;
        let ends = Ends::parse(vhost, source_name, request.query("kind"), destination_name)?;
        bindings::find(request, &ends, request.query("key"))
    };
    let binding = match request.find("binding", &IDENTITY, lookup).await {
        // This is no error, since the button that unbinds leads back to this page.
        Err(error) if error.status == StatusCode::NOT_FOUND => {
            let body = html! { .card { p.empty { "There is no such binding now." } } };
            return Ok(Page::new(&title, body).about("Binding", vhost));
        }
        result => result?.to_full_json(request),
    };
    let settings = facts(&[
        ("From", source(&binding)),
        ("To", destination(&binding)),
        ("Routing key", literal(text(&binding["routing_key"]))),
        ("Arguments", pairs(&binding["arguments"])),
    ]);
    Ok(Page::new(&title, card("Settings", settings))
        .about("Binding", vhost)
        .with_tools(unbind_button(request, &binding)))
}

/// The fields of the form that binds. `ends` are `vhost`, `source`, `kind` and `destination`.
pub(super) fn form_fields(ends: [Field; 4]) -> Vec<Field> {
    let mut fields = Vec::from(ends);
    fields.push(Field::text("routing_key", "Binding key"));
    fields.push(Field::table("arguments", "Arguments"));
    fields
}

pub(super) fn kind_field() -> Field {
    Field::labelled_choice("kind", "To", [("q", "a queue"), ("e", "an exchange")])
}

pub(super) fn destination_field() -> Field {
    Field::text("destination", "Named").required()
}

fn source(binding: &Value) -> Markup {
    let name = text(&binding["source"]);
    Link::exchange(text(&binding["vhost"]), name).labelled(exchange_label(name))
}

fn destination(binding: &Value) -> Markup {
    let kind = text(&binding["destination_type"]);
    let name = text(&binding["destination"]);
    let link = Link::within(kind, text(&binding["vhost"]), name);
    html! { (link.labelled(name)) @if kind != "queue" { " " span.badge { (kind) } } }
}

/// Each name in [`IDENTITY`], with its value for this binding.
fn identity(binding: &Value) -> Vec<(&'static str, &str)> {
    let is_to_queue = binding["destination_type"] == "queue";
    let values = [
        text(&binding["vhost"]),
        exchange_label(text(&binding["source"])),
        if is_to_queue { "q" } else { "e" },
        text(&binding["destination"]),
        text(&binding["properties_key"]),
    ];
    IDENTITY.into_iter().zip(values).collect()
}

fn link(binding: &Value) -> Link {
    let mut link = Link::to("binding");
    for (name, value) in identity(binding) {
        link = link.with(name, value);
    }
    link
}

fn unbind_button(request: &PageRequest, binding: &Value) -> Markup {
    if binding["source"] == "" {
        // The bindings of the default exchange cannot be removed.
        return Markup::default();
    }
    let mut fields = identity(binding);
    // The question that the action asks quotes the routing key.
    fields.push(("routing_key", text(&binding["routing_key"])));
    request.button(&UNBIND, &fields)
}
