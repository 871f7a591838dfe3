//! The pages of shovels and of federation. Monitors see how each bridge is doing, and policymakers
//! its definition. No URI is shown with its login.

use maud::{Markup, html};
use serde_json::Value;

use crate::catalog::Component;
use crate::definitions::bridges::without_logins;
use crate::management::Result;
use crate::management::access::UserTag;
use crate::management::console::actions::bridges::{
    ADD_SHOVEL, ADD_UPSTREAM, DELETE, PAUSE, RESTART, RESUME,
};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{
    badges, card, count, live, pairs, plain, state, text,
};
use crate::management::operations::{bridges, parameters};

const URI_HINT: &str = "amqp://USER:PASSWORD@HOST/VHOST, or amqp:///VHOST for this broker";
const ACK_MODES: [&str; 3] = ["on-confirm", "on-publish", "no-ack"];

const FORWARDED: Column =
    Column::number("Forwarded", "forwarded", |_, row| count(&row["forwarded"])).minor();

const SHOVEL_COLUMNS: [Column; 8] = [
    Column::text("Name", "name", |_, row| plain(&row["name"])),
    Column::VHOST,
    Column::text("State", "state", |_, row| {
        state_with_reason(&row["state"], &row["reason"])
    })
    .also_showing("reason"),
    Column::text("From", "src_uri", |_, row| {
        end(row, "src_uri", ["src_queue", "src_exchange"])
    })
    .also_showing("src_queue,src_exchange")
    .minor(),
    Column::text("To", "dest_uri", |_, row| {
        end(row, "dest_uri", ["dest_queue", "dest_exchange"])
    })
    .also_showing("dest_queue,dest_exchange")
    .minor(),
    Column::NODE,
    FORWARDED,
    Column::number("", "", |request, row| {
        restart_button(request, Component::Shovel, row, "name")
    }),
];

const LINK_COLUMNS: [Column; 8] = [
    Column::text(
        "Here",
        "",
        |_, row| html! { (text(&row["type"])) " " b { (text(&row[text(&row["type"])])) } },
    )
    .also_showing("exchange,queue"),
    Column::VHOST,
    Column::text("State", "status", |_, row| {
        state_with_reason(&row["status"], &row["error"])
    })
    .also_showing("error"),
    Column::text("Upstream", "upstream", |_, row| plain(&row["upstream"])),
    Column::text("From", "uri", |_, row| {
        end(row, "uri", ["upstream_queue", "upstream_exchange"])
    })
    .minor(),
    Column::NODE,
    FORWARDED,
    Column::number("", "", |request, row| {
        restart_button(request, Component::Upstream, row, "id")
    }),
];

const DEFINITION_COLUMNS: [Column; 4] = [
    Column::text(
        "Name",
        "name",
        |_, row| html! { (text(&row["name"])) " " (badges(&[(row["paused"] == true, "paused")])) },
    ),
    Column::VHOST,
    Column::text("Settings", "", |_, row| match row["value"].as_array() {
        Some(members) => html! { @for member in members { div { (pairs(member)) } } },
        None => pairs(&row["value"]),
    })
    .minor(),
    Column::number("", "", definition_buttons),
];

pub(crate) async fn shovels(request: &PageRequest) -> Result<Page> {
    require_either_tag(request)?;
    let mut parts = Vec::new();
    if request.caller.is(UserTag::Policymaker) {
        parts.push(request.folded_form("New shovel", &ADD_SHOVEL, &shovel_fields(request)));
    }
    if request.caller.is(UserTag::Monitoring) {
        let shovels =
            bridges::shovels(&request.admit().await?, request.optional_query("vhost")).await?;
        parts.push(
            Table::new("shovels", &SHOVEL_COLUMNS)
                .with_vhost_choice()
                .searchable(request, &shovels)?,
        );
    }
    parts.push(definitions(request, Component::Shovel, "Definitions", "definitions").await?);
    Ok(Page::new(
        "Shovels",
        html! { @for part in parts { (part) } },
    ))
}

pub(crate) async fn federation(request: &PageRequest) -> Result<Page> {
    require_either_tag(request)?;
    let mut parts = Vec::new();
    if request.caller.is(UserTag::Policymaker) {
        parts.push(request.folded_form("New upstream", &ADD_UPSTREAM, &upstream_fields(request)));
    }
    if request.caller.is(UserTag::Monitoring) {
        let links =
            bridges::links(&request.admit().await?, request.optional_query("vhost")).await?;
        parts.push(
            Table::new("links", &LINK_COLUMNS)
                .with_vhost_choice()
                .searchable(request, &links)?,
        );
    }
    parts.push(definitions(request, Component::Upstream, "Upstreams", "upstreams").await?);
    parts.push(definitions(request, Component::UpstreamSet, "Upstream sets", "sets").await?);
    Ok(Page::new(
        "Federation",
        html! { @for part in parts { (part) } },
    ))
}

fn require_either_tag(request: &PageRequest) -> Result<()> {
    request
        .caller
        .require(UserTag::Policymaker)
        .or_else(|_| request.caller.require(UserTag::Monitoring))
}

/// Empty unless the caller is a policymaker.
async fn definitions(
    request: &PageRequest,
    component: Component,
    title: &str,
    noun: &str,
) -> Result<Markup> {
    if !request.caller.is(UserTag::Policymaker) {
        return Ok(Markup::default());
    }
    let mut entries = parameters::list(
        &request.admit().await?,
        Some(component.name()),
        request.optional_query("vhost"),
    )?;
    for entry in &mut entries {
        entry["value"] = without_logins(entry["value"].take());
    }
    let table = Table::new(noun, &DEFINITION_COLUMNS).embedded(request, &entries)?;
    Ok(live(noun, card(title, table)))
}

fn shovel_fields(request: &PageRequest) -> Vec<Field> {
    vec![
        Field::hidden("component", Component::Shovel.name()),
        Field::text("name", "Name").required(),
        request.vhost_field(),
        Field::text("src-uri", "Source URI")
            .required()
            .hint(URI_HINT),
        Field::text("src-queue", "Source queue"),
        Field::text("src-exchange", "Source exchange").hint("In place of a queue"),
        Field::text("src-exchange-key", "Source binding key"),
        Field::text("dest-uri", "Destination URI")
            .required()
            .hint(URI_HINT),
        Field::text("dest-queue", "Destination queue"),
        Field::text("dest-exchange", "Destination exchange").hint("In place of a queue"),
        Field::text("dest-exchange-key", "Destination routing key")
            .hint("Blank keeps each message's own"),
        Field::choice("ack-mode", "Ack mode", ACK_MODES).hint("Only on-confirm loses nothing"),
        Field::table("other", "Other keys"),
    ]
}

fn upstream_fields(request: &PageRequest) -> Vec<Field> {
    vec![
        Field::hidden("component", Component::Upstream.name()),
        Field::text("name", "Name").required(),
        request.vhost_field(),
        Field::text("uri", "URI").required().hint(URI_HINT),
        Field::text("exchange", "Upstream exchange").hint("Blank for the same name as here"),
        Field::text("queue", "Upstream queue").hint("Blank for the same name as here"),
        Field::choice("ack-mode", "Ack mode", ACK_MODES).hint("Only on-confirm loses nothing"),
        Field::table("other", "Other keys"),
    ]
}

fn state_with_reason(name: &Value, reason: &Value) -> Markup {
    html! { (state(name)) @if reason.is_string() { span.prose { (text(reason)) } } }
}

fn end(row: &Value, uri: &str, [queue, exchange]: [&str; 2]) -> Markup {
    html! {
        @if let Some(name) = row[queue].as_str() { "queue " b { (name) } }
        @if let Some(name) = row[exchange].as_str() { "exchange " b { (name) } }
        span.prose { (text(&row[uri])) }
    }
}

/// `key` is the field that identifies the bridge.
fn restart_button(request: &PageRequest, component: Component, row: &Value, key: &str) -> Markup {
    request.button(
        &RESTART,
        &[
            ("component", component.name()),
            ("vhost", text(&row["vhost"])),
            ("name", text(&row[key])),
        ],
    )
}

fn definition_buttons(request: &PageRequest, row: &Value) -> Markup {
    let fields = ["component", "vhost", "name"].map(|name| (name, text(&row[name])));
    let pause_or_resume = if row["paused"] == true {
        &RESUME
    } else {
        &PAUSE
    };
    html! {
        @if row["component"] != Component::UpstreamSet.name() { (request.button(pause_or_resume, &fields)) " " }
        (request.button(&DELETE, &fields))
    }
}
