//! Downloads and uploads definitions. An upload is always shown as a dry run first.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, html};

use crate::management::Result;
use crate::management::console::action::{Answer, reword_not_found};
use crate::management::console::actions::admin::{IMPORT, PREVIEW_IMPORT};
use crate::management::console::form::{Form, PREVIEWED_FILE};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::widgets::card;
use crate::management::format::{amount, counted};
use crate::management::http::body;
use crate::management::operations::definitions::{self, ImportReport};

const MAX_LINES_SHOWN: usize = 1000;

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let scope = |name, label| {
        let vhosts = request.vhosts().map(|vhost| (&*vhost.name, &*vhost.name));
        Field::labelled_choice(
            name,
            label,
            [("", "the whole broker")].into_iter().chain(vhosts),
        )
    };
    let download = html! {
        p {
            "Vhosts, policies, exchanges, queues, bindings, and users with their password hashes. "
            "No messages."
        }
        form.fields action="download" {
            (scope("vhost", "From").render(None))
            .whole { button.primary { "Download" } }
        }
    };
    let faults = [("", "import nothing"), ("skip", "skip them")];
    let faults = Field::labelled_choice("faults", "If entries are faulty", faults);
    let upload = html! {
        p {
            "An import adds and updates, and never removes. "
            "You see what it would change before anything does."
        }
        (request.form(&PREVIEW_IMPORT, &[Field::file("File"), scope("into", "Into"), faults]))
    };
    let backup = html! {
        p {
            "A backup is a data directory, so the command line writes it, here or on another host: "
            code { "lepus ctl backup DIR" } ". "
            (Link::to("activity").with("q", "backup.taken").labelled("See the recent backups"))
        }
    };
    let mut dry_run = Markup::default();
    if let Some(submission) = request.submission(&PREVIEW_IMPORT)
        && let Ok(Answer::ImportPreview(report)) = &submission.result
    {
        dry_run = preview(request, &submission.form, report);
    }
    let body = html! {
        (dry_run)
        .columns { (card("Download", download)) (card("Upload", upload)) }
        (card("Backup with messages", backup))
    };
    Ok(Page::new("Definitions", body))
}

pub(crate) async fn download(request: &PageRequest) -> Result<Response> {
    let admitted = request.admit().await?;
    let file = definitions::export(&admitted, request.optional_query("vhost"))
        .map_err(reword_not_found)?;
    let mut response = body::streamed_json(file);
    body::mark_as_definitions_download(&mut response);
    Ok(response)
}

/// The file goes back to the browser inside the form, so what is imported is what was previewed.
fn preview(request: &PageRequest, form: &Form, report: &ImportReport) -> Markup {
    let ImportReport {
        changes, warnings, ..
    } = report;
    let fields = [
        Field::hidden(PREVIEWED_FILE, &BASE64_STANDARD.encode(&form.file)),
        Field::hidden("into", form.get("into")),
        Field::hidden("faults", form.get("faults")),
    ];
    let body = html! {
        @for warning in warnings.iter().take(MAX_LINES_SHOWN) { p.notice.warn { (warning) } }
        @if changes.is_empty() {
            p { "The broker already has everything that is in this file." }
        } @else {
            p {
                "Nothing has changed yet. Importing would make "
                (counted(changes.len() as u64, "change")) ":"
            }
            ul.changes tabindex="0" {
                @for change in changes.iter().take(MAX_LINES_SHOWN) { li { (change) } }
                @if changes.len() > MAX_LINES_SHOWN {
                    li { "and " (amount((changes.len() - MAX_LINES_SHOWN) as u64)) " more" }
                }
            }
            (request.form(&IMPORT, &fields))
        }
    };
    card("Dry run", body)
}
