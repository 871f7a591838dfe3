//! Who did what: the whole list, and a card for the page of one object.

use maud::{Markup, html};
use serde_json::Value;

use crate::audit::{ObjectKind, TrailFilter};
use crate::management::Result;
use crate::management::console::action::reword_not_found;
use crate::management::console::link::{Link, exchange_label};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table, rows};
use crate::management::console::view::widgets::{self, date_time, integer, pairs, plain, text};
use crate::management::documents::projection::Document;
use crate::management::format::counted;
use crate::management::operations::audit;

const MAX_ON_CARD: usize = 10;

/// The row says these already.
const REPEATED_DETAILS: [&str; 3] = ["destination_kind", "destination_name", "source_kind"];

const COLUMNS: [Column; 6] = [
    Column::text("When", "time", |_, row| date_time(integer(&row["time"]))),
    Column::text("Who", "user", |_, row| {
        let client_end = text(&row["peer"]).split(" -> ").next().unwrap_or_default();
        html! { (text(&row["user"])) small { (client_end) } }
    })
    .also_showing("peer"),
    Column::text("What", "action", |_, row| {
        html! {
            (text(&row["action"]).replace('.', " ")) " " (object(row))
            @if let Some(count) = row["messages"].as_u64() { small { (counted(count, "message")) } }
        }
    })
    .also_showing("name"),
    Column::VHOST,
    Column::NODE,
    Column::text("Details", "", |_, row| details(&row["detail"]))
        .also_showing("detail")
        .minor(),
];

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let filter = TrailFilter {
        vhost: request.optional_query("vhost").map(Into::into),
        ..TrailFilter::default()
    };
    let entries = audit::list(request, filter)
        .await
        .map_err(reword_not_found)?;
    let table = Table::new("actions", &COLUMNS)
        .with_vhost_choice()
        .searchable(request, &entries)?;
    let body = html! {
        p.context { "The latest that each running node remembers since its start. Its log has them all." }
        (table)
    };
    Ok(Page::new("Activity", body))
}

/// What has lately been done to one object. `vhost` is `None` for a kind that is in no vhost.
pub(super) async fn card(
    request: &PageRequest,
    kind: ObjectKind,
    vhost: Option<&str>,
    name: &str,
) -> Result<Markup> {
    let filter = TrailFilter {
        vhost: vhost.map(Into::into),
        kind: Some(kind),
        name: Some(name.into()),
    };
    let entries = audit::list(request, filter).await?;
    let shown: Vec<_> = entries
        .iter()
        .take(MAX_ON_CARD)
        .map(|entry| entry.to_full_json(request))
        .collect();
    let body = html! {
        (rows(request, &COLUMNS, &shown))
        @if entries.len() > shown.len() { p { (Link::to("activity").with("q", name).labelled("See more")) } }
    };
    Ok(widgets::card("Recent activity", body))
}

fn object(entry: &Value) -> Markup {
    let name = text(&entry["name"]);
    let vhost = text(&entry["vhost"]);
    match text(&entry["kind"]) {
        _ if text(&entry["action"]).ends_with("deleted") => html! { span.name { (name) } },
        "queue" => Link::queue(vhost, name).labelled(name),
        "exchange" => Link::exchange(vhost, name).labelled(exchange_label(name)),
        kind @ ("vhost" | "user" | "node") => Link::named(kind, name).labelled(name),
        _ => html! { span.name { (name) } },
    }
}

/// Settings that are off or empty are left out.
fn details(detail: &Value) -> Markup {
    let Some(mut fields) = detail.as_object().cloned() else {
        return plain(detail);
    };
    fields.retain(|name, value| {
        name == "tracing" || (*value != false && value.as_object().is_none_or(|it| !it.is_empty()))
    });
    fields.retain(|name, _| !REPEATED_DETAILS.contains(&name.as_str()));
    pairs(&fields.into())
}
