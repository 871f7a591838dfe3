//! Downloading definitions, and uploading them: first as a dry run, and only then for real.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, html};
use serde_json::Value;

use super::Page;
use crate::management::Result;
use crate::management::console::actions::{IMPORT, PREVIEW};
use crate::management::console::field::Field;
use crate::management::console::form::Form;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::widgets::{card, items, text};
use crate::management::format::{amount, counted};

const MAX_LINES_SHOWN: usize = 1000;

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let scope = |name, label| {
        let vhosts = visit.vhosts().map(|vhost| (&*vhost.name, &*vhost.name));
        Field::labelled_choice(
            name,
            label,
            [("", "the whole broker")].into_iter().chain(vhosts),
        )
    };
    let download = html! {
        p { "Vhosts, policies, exchanges, queues, bindings, and users with their password hashes. No messages." }
        form.fields action="download" { (scope("vhost", "From").render(None)) .whole { button.primary { "Download" } } }
    };
    let upload = html! {
        p { "An import adds and updates, and never removes. You see what it would change before anything does." }
        (visit.form(&PREVIEW, &[Field::file("File"), scope("into", "Into")]))
    };
    let body = html! {
        @if let Some((sent, report)) = visit.submission(&PREVIEW).zip(visit.answer(&PREVIEW)) {
            (preview(visit, &sent.form, report))
        }
        .columns { (card("Download", download)) (card("Upload", upload)) }
    };
    Ok(Page::new("Definitions", body))
}

pub(crate) async fn download(visit: &PageRequest) -> Result<Response> {
    let source = match visit.query("vhost") {
        "" => Link::to("definitions"),
        vhost => Link::api("definitions/{}", &[vhost]),
    };
    visit
        .api
        .send(
            "GET",
            &source.with("download", "yes").to_string(),
            Vec::new(),
        )
        .await
}

/// The file goes back to the browser inside the form, so what is imported is what was previewed.
fn preview(visit: &PageRequest, form: &Form, report: &Value) -> Markup {
    let (changes, warnings) = (items(&report["changes"]), items(&report["warnings"]));
    let fields = [
        Field::hidden("previewed", &BASE64_STANDARD.encode(&form.file)),
        Field::hidden("into", form.get("into")),
    ];
    let body = html! {
        @for warning in warnings.iter().take(MAX_LINES_SHOWN) { p.notice.warn { (text(warning)) } }
        @if changes.is_empty() {
            p { "The broker already has everything that is in this file." }
        } @else {
            p { "Nothing has changed yet. Importing would make " (counted(changes.len() as u64, "change")) ":" }
            ul.changes tabindex="0" {
                @for change in changes.iter().take(MAX_LINES_SHOWN) { li { (text(change)) } }
                @if changes.len() > MAX_LINES_SHOWN {
                    li { "and " (amount((changes.len() - MAX_LINES_SHOWN) as u64)) " more" }
                }
            }
            (visit.form(&IMPORT, &fields))
        }
    };
    card("Dry run", body)
}
