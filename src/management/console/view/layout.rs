//! The frame around every page, and the pages that stand in for another: login, confirmation and
//! failure.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

use super::widgets::error_alert;
use crate::config::{Api, Flow};
use crate::definitions::parameters;
use crate::management::Error;
use crate::management::console::action::{Action, Question};
use crate::management::console::assets;
use crate::management::console::form::{Form, ONCE};
use crate::management::console::link::Link;
use crate::management::console::menu::MENU;
use crate::management::console::page_request::PageRequest;
use crate::management::console::sign_in;

pub(crate) const LOG_IN: &str = "Log in";
pub(crate) const LOG_OUT: &str = "Log out";

/// The content of a page, without the frame.
#[derive(Default)]
pub(crate) struct Page {
    title: String,
    /// Above the title: what kind of object this is, and in which vhost.
    caption: Markup,
    /// The buttons beside the title.
    tools: Markup,
    body: Markup,
}

impl Page {
    pub(crate) fn new(title: &str, body: Markup) -> Self {
        Self {
            title: title.into(),
            body,
            ..Self::default()
        }
    }

    /// Marks the page as being about one object of this kind. `vhost` is empty if it is in none.
    pub(crate) fn about(self, kind: &str, vhost: &str) -> Self {
        let caption = html! {
            (kind)
            @if !vhost.is_empty() { " in vhost " (Link::named("vhost", vhost).labelled(vhost)) }
        };
        Self { caption, ..self }
    }

    pub(crate) fn with_tools(self, tools: Markup) -> Self {
        Self { tools, ..self }
    }
}

/// Puts a page in its frame. `notice` says what the last action did.
pub(crate) fn page(request: &PageRequest, page: &Page, notice: Option<String>) -> Html<String> {
    let body = html! {
        a.skip href={ (request.here()) "#main" } { "Skip to the content" }
        (sidebar(request))
        main #main tabindex="-1" {
            header.title {
                div {
                    @if !page.caption.0.is_empty() { p.context { (page.caption) } }
                    h1 { (page.title) }
                }
                .tools { button #live type="button" hidden { "Live" } (page.tools) }
            }
            @if let Some(notice) = notice { p.notice role="status" { (notice) } }
            @if let Some(error) = request.take_failure() { (error_alert(&error.reason)) }
            (page.body)
        }
    };
    let prefix = &request.config().api.path_prefix;
    document(prefix, &page.title, "console", &body)
}

/// `here` is the page that a login leads to.
pub(crate) fn login(settings: &Api, here: &str, user: &str, error: Option<&Error>) -> Html<String> {
    let sign_in = &settings.sign_in;
    let body = html! {
        main.card {
            h1.brand { img src=(assets::link("icon.svg")) alt="" width="36" height="36"; "Lepus" }
            form.fields method="post" action={ "./" (here) } {
                @if let Some(error) = error {
                    p.problem.whole role="alert" { (error.reason) "." }
                }
                @for (position, client) in sign_in.clients.iter().enumerate() {
                    a.button.primary.whole href=(sign_in_link(position, &client.flow, here)) {
                        "Sign in"
                        @if sign_in.clients.len() > 1 { " to " (client.label) }
                    }
                }
                @if sign_in.console_takes_passwords {
                    (password_fields(user))
                } @else if sign_in.clients.is_empty() {
                    p.whole { "Login with a password is disabled." }
                }
            }
        }
    };
    document(&settings.path_prefix, LOG_IN, "login", &body)
}

fn sign_in_link(position: usize, flow: &Flow, here: &str) -> String {
    match flow {
        Flow::ProviderInitiated(portal) => portal.to_string(),
        Flow::AuthorizationCode(_) => {
            let link = Link::to(sign_in::START).with("client", position.to_string());
            link.with("to", here).to_string()
        }
    }
}

fn password_fields(user: &str) -> Markup {
    html! {
        label.whole {
            span { "User" }
            input name="user" value=(user) autocomplete="username" autocapitalize="off"
                required autofocus[user.is_empty()];
        }
        label.whole {
            span { "Password" }
            input type="password" name="password" autocomplete="current-password"
                autofocus[!user.is_empty()];
        }
        button.primary.whole name="action" value=(LOG_IN) { (LOG_IN) }
    }
}

/// Asks `question`. Its button posts the same form again, with the field `confirmed` added.
pub(crate) fn confirmation(
    request: &PageRequest,
    action: &Action,
    question: &Question,
    form: &Form,
) -> Response {
    let mut fields: BTreeMap<&str, &str> = form
        .fields()
        .map(|(name, value)| (&**name, &**value))
        .collect();
    fields.extend(
        question
            .agreed
            .iter()
            .map(|(name, value)| (*name, &**value)),
    );
    let once = fastrand::u64(..).to_string();
    fields.insert(ONCE, &once);
    let body = html! {
        form.card.question method="post" action=(request.here()) {
            p { (question.text) }
            (question.details)
            @for (name, value) in fields {
                input type="hidden" name=(name) value=(value);
            }
            .tools {
                a.button href=(request.here()) autofocus { "Cancel" }
                button.primary.danger name="confirmed" value="yes" { (action.label) }
            }
        }
    };
    page(request, &Page::new("Are you sure?", body), None).into_response()
}

pub(crate) fn failure(request: &PageRequest, error: &Error) -> Response {
    let title = match error.status {
        StatusCode::NOT_FOUND => "Not found",
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "Not allowed",
        _ => "That did not work",
    };
    let body = html! {
        (error_alert(&error.reason))
        p { (Link::to("").labelled("Go to the overview")) }
    };
    let page = page(request, &Page::new(title, body), None);
    (status_of(error), page).into_response()
}

/// A page never has the status 401, since HTTP requires a Basic challenge or the like with it.
pub(crate) fn status_of(error: &Error) -> StatusCode {
    if error.status == StatusCode::UNAUTHORIZED {
        StatusCode::FORBIDDEN
    } else {
        error.status
    }
}

fn sidebar(request: &PageRequest) -> Markup {
    html! {
        header.side {
            a.brand href="./" {
                img src=(assets::link("icon.svg")) alt="" width="28" height="28";
                "Lepus"
            }
            p.cluster { (parameters::cluster_name(&request.catalog, request.config())) }
            (navigation(request))
            .account {
                span.user { (request.caller.name()) }
                button #theme type="button" hidden { "Theme" }
                form.inline method="post" action="./" {
                    input type="hidden" name="token" value=(request.form_token);
                    button name="action" value=(LOG_OUT) { (LOG_OUT) }
                }
            }
        }
    }
}

fn navigation(request: &PageRequest) -> Markup {
    let allowed: Vec<_> = MENU
        .iter()
        .filter(|section| request.caller.is(section.tag))
        .collect();
    html! {
        nav aria-label="Sections" {
            @for sections in allowed.chunk_by(|a, b| a.group == b.group) {
                h2 { (sections[0].group) }
                @for section in sections {
                    @let is_current = section.title == request.section.title;
                    a href=(Link::to(section.path)) aria-current=[is_current.then_some("page")] {
                        (section.title)
                    }
                }
            }
        }
    }
}

/// All links are relative, and the `base` element resolves them under the configured `prefix`.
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
