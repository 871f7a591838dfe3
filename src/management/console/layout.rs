//! What surrounds every page, and the pages that stand in for another: login, confirmation and failure.

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

use super::action::Action;
use super::assets;
use super::form::Form;
use super::link::Link;
use super::page_request::PageRequest;
use super::pages::{Page, ROUTES};
use super::widgets::problem;
use crate::definitions::parameters;
use crate::management::Error;

pub(crate) const LOG_IN: &str = "Log in";
pub(crate) const LOG_OUT: &str = "Log out";

pub(crate) fn page(visit: &PageRequest, page: &Page, notice: Option<String>) -> Html<String> {
    let config = visit.context.config();
    let body = html! {
        a.skip href={ (visit.here()) "#main" } { "Skip to the content" }
        header.side {
            a.brand href="./" { img src=(assets::link("icon.svg")) alt="" width="28" height="28"; "Lepus" }
            p.cluster { (parameters::cluster_name(&visit.catalog, config)) }
            (navigation(visit))
            .account {
                span.user { (visit.caller.name()) }
                button #theme type="button" hidden { "Theme" }
                form.inline method="post" action="./" {
                    input type="hidden" name="token" value=(visit.form_token);
                    button name="action" value=(LOG_OUT) { (LOG_OUT) }
                }
            }
        }
        main #main tabindex="-1" {
            header.title {
                div { @if !page.context.0.is_empty() { p.context { (page.context) } } h1 { (page.title) } }
                .tools { button #live type="button" hidden { "Live" } (page.tools) }
            }
            @if let Some(notice) = notice { p.notice role="status" { (notice) } }
            @if let Some(error) = visit.take_failure() { (problem(&error.reason)) }
            (page.body)
        }
    };
    document(&config.api.path_prefix, &page.title, "console", &body)
}

pub(crate) fn login(prefix: &str, user: &str, error: Option<&Error>) -> Html<String> {
    let body = html! {
        main.card {
            h1.brand { img src=(assets::link("icon.svg")) alt="" width="36" height="36"; "Lepus" }
            form.fields method="post" {
                @if let Some(error) = error { p.problem.whole role="alert" { (error.reason) "." } }
                label.whole {
                    span { "User" }
                    input name="user" value=(user) autocomplete="username" autocapitalize="off"
                        required autofocus[user.is_empty()];
                }
                label.whole {
                    span { "Password" }
                    input type="password" name="password" autocomplete="current-password" autofocus[!user.is_empty()];
                }
                button.primary.whole name="action" value=(LOG_IN) { (LOG_IN) }
            }
        }
    };
    document(prefix, LOG_IN, "login", &body)
}

/// Sends the same form again, with the answer.
pub(crate) fn confirmation(
    visit: &PageRequest,
    action: &Action,
    question: &str,
    form: &Form,
) -> Response {
    let body = html! {
        form.card.question method="post" action=(visit.here()) {
            p { (question) }
            @for (name, value) in form.fields() { input type="hidden" name=(name) value=(value); }
            .tools {
                a.button href=(visit.here()) autofocus { "Cancel" }
                button.primary.danger name="confirmed" value="yes" { (action.label) }
            }
        }
    };
    page(visit, &Page::new("Are you sure?", body), None).into_response()
}

pub(crate) fn failure(visit: &PageRequest, error: &Error) -> Response {
    let title = match error.status {
        StatusCode::NOT_FOUND => "Not found",
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "Not allowed",
        _ => "That did not work",
    };
    let body =
        html! { (problem(&error.reason)) p { (Link::to("").labelled("Go to the overview")) } };
    (status_of(error), page(visit, &Page::new(title, body), None)).into_response()
}

/// A 401 would have to offer the browser a way to log in.
pub(crate) fn status_of(error: &Error) -> StatusCode {
    if error.status == StatusCode::UNAUTHORIZED {
        StatusCode::FORBIDDEN
    } else {
        error.status
    }
}

fn navigation(visit: &PageRequest) -> Markup {
    let listed: Vec<_> = ROUTES
        .iter()
        .filter(|route| !route.group.is_empty() && visit.caller.is(route.rank))
        .collect();
    html! {
        nav aria-label="Sections" {
            @for group in listed.chunk_by(|a, b| a.group == b.group) {
                h2 { (group[0].group) }
                @for route in group {
                    @let is_current = route.section == visit.route.section;
                    a href=(Link::to(route.path)) aria-current=[is_current.then_some("page")] { (route.section) }
                }
            }
        }
    }
}

fn document(prefix: &str, title: &str, class: &str, body: &Markup) -> Html<String> {
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                base href={ (prefix) "/" };
                title { (title) " · Lepus" }
                link rel="icon" href=(assets::link("icon.svg"));
                link rel="stylesheet" href=(assets::link("console.css"));
                script src=(assets::link("console.js")) {}
            }
            body class=(class) { (body) }
        }
    };
    Html(markup.into_string())
}
