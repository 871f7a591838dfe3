//! Shows live the messages that are published to an exchange or delivered from a queue.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::{exchanges, queues};
use crate::audit::{Followed, Sighted};
use crate::management::console::actions::messages::{FOLLOW, STOP_FOLLOWING};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::message::{Frame, message_card};
use crate::management::console::view::widgets::{card, date_time};
use crate::management::format::counted;
use crate::management::operations::follows::{self, Sightings};
use crate::management::{Result, operations};

const MAX_SHOWN: usize = 50;
const DURATIONS: [(&str, &str); 3] = [
    ("60", "1 minute"),
    ("300", "5 minutes"),
    ("900", "15 minutes"),
];

pub(crate) async fn of_queue(request: &PageRequest) -> Result<Page> {
    let lookup =
        async { operations::queues::find(request, request.query("vhost"), request.query("name")) };
    let queue = request.find("queue", &["vhost", "name"], lookup).await?;
    let body = content(request, "queue", "Follow what is delivered from here").await?;
    Ok(queues::tabbed_page(request, queue, "Follow", body))
}

pub(crate) async fn of_exchange(request: &PageRequest) -> Result<Page> {
    exchanges::find(request).await?;
    let body = content(request, "exchange", "Follow what is published here").await?;
    Ok(exchanges::tabbed_page(request, "Follow", body))
}

/// What the follow in the query has seen, or else the form that starts one.
async fn content(request: &PageRequest, kind: &'static str, title: &str) -> Result<Markup> {
    let vhost = request.query("vhost");
    match follows::read(request, vhost, request.query("id")).await {
        Ok(sightings) => return Ok(seen(request, &sightings)),
        Err(error) if error.status == StatusCode::NOT_FOUND => {}
        Err(error) => return Err(error),
    }
    let fields = [
        Field::hidden("vhost", vhost),
        Field::hidden(kind, request.query("name")),
        Field::text("routing_key", "Routing key").hint("Any if blank; * stands for any text"),
        Field::text("header", "Header").hint("Any if blank; a name, or name=value"),
        Field::labelled_choice("seconds", "For", DURATIONS),
    ];
    Ok(card(title, request.form(&FOLLOW, &fields)))
}

fn seen(request: &PageRequest, sightings: &Sightings) -> Markup {
    let fields = ["vhost", "id"].map(|name| (name, request.query(name)));
    let matched = counted(sightings.matched_count, "message");
    html! {
        .stack #sightings data-live[sightings.is_running] {
            .heading {
                p role="status" {
                    @if sightings.is_running { "Following: " (matched) " so far." }
                    @else { "The time is up, after " (matched) "." }
                    " The newest come first."
                }
                @if sightings.is_running { (request.button(&STOP_FOLLOWING, &fields)) }
                @else { a.button href=(request.here().with("id", "")) { "Follow again" } }
            }
            @for (_, sighted) in sightings.latest.iter().rev().take(MAX_SHOWN) {
                (sighted_card(request.query("vhost"), &sightings.watch.followed, sighted))
            }
        }
    }
}

fn sighted_card(vhost: &str, followed: &Followed, sighted: &Sighted) -> Markup {
    let peer = &sighted.client.peer;
    let client =
        html! { (sighted.client.user) @if !peer.is_empty() { " at " span.name { (peer) } } };
    let queues = html! {
        @for name in &sighted.queues { (Link::queue(vhost, name).labelled(name)) " " }
        @if sighted.queues.is_empty() { span.badge.warn { "no queue" } }
    };
    let (title, mut facts) = match followed {
        Followed::Exchange(_) => ("Published", vec![("By", client), ("Went to", queues)]),
        Followed::Queue(_) => ("Delivered", vec![("To", client)]),
    };
    facts.insert(0, ("At", date_time(sighted.time.0)));
    let frame = Frame {
        title: title.into(),
        is_redelivered: sighted.redelivered,
        body_bytes: sighted.body_bytes as usize,
        facts,
        tools: Markup::default(),
    };
    message_card(vhost, &sighted.message(), frame)
}
