//! The page of a queue's messages, from which one can peek, search, move, replay, get and publish.

use axum::response::Response;
use maud::{Markup, html};

use super::queues::tabbed_page;
use crate::definitions::json::Object;
use crate::management::Result;
use crate::management::console::ANSWER;
use crate::management::console::action::{Answer, reword_not_found};
use crate::management::console::actions::messages::{GET, PUBLISH};
use crate::management::console::actions::transfers::{
    MOVE, MOVE_ONE, REMOVE_ONE, REPLAY, REPLAY_ONE,
};
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::submissions::Submission;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::message::{Frame, message_card};
use crate::management::console::view::widgets::gauge;
use crate::management::diagnostics::Progress;
use crate::management::direct_client::Fetched;
use crate::management::format::{amount, counted};
use crate::management::http::body;
use crate::management::operations::exchanges::DEFAULT_EXCHANGE_ALIAS;
use crate::management::operations::messages::{self, PeekRange};
use crate::management::operations::search::{self, Query};
use crate::management::operations::{queues, transfers};

const PAGE_SIZE: u32 = 20;
const ACK_MODES: [(&str, &str); 4] = [
    ("ack_requeue_true", "Nack, and requeue"),
    ("reject_requeue_true", "Reject, and requeue"),
    ("ack_requeue_false", "Ack: remove"),
    ("reject_requeue_false", "Reject: dead-letter or drop"),
];

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let lookup = async { queues::find(request, vhost, name) };
    let queue = request.find("queue", &["vhost", "name"], lookup).await?;
    let is_search = request
        .optional_query("text")
        .or(request.optional_query("header"))
        .is_some();
    let content = match taken(request) {
        Some((submission_id, taken)) => taken_messages(request, submission_id, taken),
        None if is_search => found_messages(request).await,
        None => ready_messages(request, queue.metrics.ready.get()).await?,
    };

    let replay_fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("name", name),
        Field::number("count", "How many")
            .hint("All if blank. Each goes back to the queue that it last died in."),
    ];
    let move_fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("name", name),
        Field::number("count", "At most")
            .required()
            .hint("From the head of the queue"),
        Field::text("to", "To queue").required(),
    ];
    let get_fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("name", name),
        Field::number("count", "At most").value("1").required(),
        Field::labelled_choice("ackmode", "Then", ACK_MODES),
    ];
    let body = html! {
        .folds {
            (request.folded_form("Replay dead letters", &REPLAY, &replay_fields))
            (request.folded_form("Move to another queue", &MOVE, &move_fields))
            (publish_form(request, DEFAULT_EXCHANGE_ALIAS, Field::hidden("routing_key", name)))
            (request.folded_form("Get, as a consumer would", &GET, &get_fields))
        }
        (search_form(request))
        (content)
    };
    Ok(tabbed_page(request, queue, "Messages", body))
}

/// The whole body of the message `id`, which is in the queue or among those that a get has just taken.
pub(crate) async fn download(request: &PageRequest) -> Result<Response> {
    let id = request.query("id");
    let file = |fetched: &Fetched| {
        body::download(
            &format!("{}.bin", fetched.id),
            fetched.message().body.to_vec(),
        )
    };
    let mut taken = taken(request)
        .into_iter()
        .flat_map(|(_, messages)| messages);
    if let Some(fetched) = taken.find(|fetched| fetched.id.to_string() == id) {
        return Ok(file(fetched));
    }
    let found = search::find(request, request.query("vhost"), request.query("name"), id).await;
    Ok(file(&found.map_err(reword_not_found)?))
}

/// The id of the get that has led to this page, and its messages.
fn taken(request: &PageRequest) -> Option<(u64, &[Fetched])> {
    let submission = request.submission(&GET)?;
    match &submission.result {
        Ok(Answer::Messages(messages)) => Some((submission.id, messages)),
        _ => None,
    }
}

fn search_form(request: &PageRequest) -> Markup {
    html! {
        form.finder role="search" action="messages" {
            @for name in ["vhost", "name"] { input type="hidden" name=(name) value=(request.query(name)); }
            @for (name, prompt) in [("text", "Text in a message"), ("header", "Header, or header=value")] {
                input type="search" name=(name) value=(request.query(name)) placeholder=(prompt)
                    aria-label=(prompt) autocapitalize="off" spellcheck="false";
            }
            button { "Find" }
        }
    }
}

async fn found_messages(request: &PageRequest) -> Markup {
    let fields = ["text", "header", "from"].map(|name| (name.into(), request.query(name).into()));
    let searched = async {
        let query = Query::parse(&Object(fields.into_iter().collect()))?;
        search::search(
            request,
            request.query("vhost"),
            request.query("name"),
            &query,
        )
        .await
    };
    let found = match searched.await {
        Ok(found) => found,
        Err(error) => return html! { p.problem { (error.reason) } },
    };
    html! {
        nav.pager aria-label="Pages" {
            span {
                "Found " (amount(found.messages.len() as u64)) " among "
                (counted(found.searched_count, "waiting message")) "."
            }
            @if let Some(next) = found.next { a.button href=(request.here().with("from", next)) { "Search on" } }
        }
        @for message in &found.messages { (waiting_card(request, "Message".into(), message)) }
    }
}

fn waiting_card(request: &PageRequest, title: String, fetched: &Fetched) -> Markup {
    let id = fetched.id.to_string();
    let fields = [
        ("vhost", request.query("vhost")),
        ("name", request.query("name")),
        ("ids", &id),
    ];
    let headers = fetched.message().decoded_properties().headers;
    let target = html! { input name="to" required placeholder="Queue" aria-label="Target queue" autocapitalize="off"; };
    let tools = html! {
        a.button href=(body_link(request, fetched)) { "Download" }
        @if headers.is_some_and(|headers| headers.get("x-death").is_some()) { (request.button(&REPLAY_ONE, &fields)) }
        (request.button_after(&target, &MOVE_ONE, &fields))
        (request.button(&REMOVE_ONE, &fields))
    };
    fetched_card(request, title, fetched, tools)
}

fn fetched_card(request: &PageRequest, title: String, fetched: &Fetched, tools: Markup) -> Markup {
    let message = fetched.message();
    let frame = Frame {
        title,
        is_redelivered: fetched.redelivered,
        body_bytes: message.body.len(),
        facts: vec![("Id", html! { span.name { (fetched.id) } })],
        tools,
    };
    message_card(request.query("vhost"), &message, frame)
}

fn body_link(request: &PageRequest, fetched: &Fetched) -> Link {
    Link::within("body", request.query("vhost"), request.query("name")).with("id", fetched.id)
}

/// The form that publishes to an exchange, and the result if it has just been posted.
pub(super) fn publish_form(request: &PageRequest, exchange: &str, routing_key: Field) -> Markup {
    let vhost = request.query("vhost");
    let fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("exchange", exchange),
        routing_key,
        Field::labelled_choice(
            "payload_encoding",
            "Encoding",
            [("string", "text"), ("base64", "base64")],
        ),
        Field::text_area("payload", "Body"),
        Field::table("headers", "Headers"),
        Field::table("properties", "Properties")
            .hint("Such as content_type = application/json, or priority = 5"),
        Field::checkbox("persistent", "Persistent", true),
    ];
    let submission = request.submission(&PUBLISH);
    html! {
        details.fold open[submission.is_some()] {
            summary { "Publish a message" }
            @if let Some(submission) = submission {
                (publish_result(submission, Link::within("explain", vhost, exchange)))
            }
            (request.form(&PUBLISH, &fields))
        }
    }
}

/// Empty after a failure, which the form itself shows. `explain` is the exchange's Explain page.
fn publish_result(submission: &Submission, explain: Link) -> Markup {
    let Ok(Answer::Published { is_routed }) = submission.result else {
        return Markup::default();
    };
    let explain = explain
        .with("key", submission.form.get("routing_key"))
        .with("headers", submission.form.get("headers"))
        .with("asked", "yes");
    html! {
        @if is_routed {
            p.notice role="status" tabindex="-1" autofocus { "Published, and it reached a queue." }
        } @else {
            p.notice.warn role="status" tabindex="-1" autofocus {
                "Published, but it reached no queue. " (explain.labelled("See why"))
            }
        }
    }
}

fn taken_messages(request: &PageRequest, submission_id: u64, taken: &[Fetched]) -> Markup {
    html! {
        p.notice role="status" {
            "Got " (counted(taken.len() as u64, "message")) ". This page keeps them until your next action."
        }
        @for (position, message) in (1..).zip(taken) {
            @let link = body_link(request, message).with(ANSWER, submission_id);
            (fetched_card(request, numbered(position), message, html! { a.button href=(link) { "Download" } }))
        }
    }
}

fn numbered(position: u64) -> String {
    format!("Message {}", amount(position))
}

/// One page of the queue's ready messages, under the progress of a replay if there is one.
async fn ready_messages(request: &PageRequest, ready_count: u64) -> Result<Markup> {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let offset = match request.query("offset").parse() {
        Ok(offset) if offset < ready_count => offset,
        _ => 0,
    };
    let range = PeekRange::new(offset, Some(PAGE_SIZE))?;
    // A user who may not read the queue still gets the page, since it may be allowed to publish.
    let peeked = messages::peek(request, vhost, name, range).await;
    let replay = transfers::replay_progress(request, vhost, name).await.ok();
    // Messages must hold still while they are read, so this part refreshes only during a replay.
    let is_replaying = replay
        .as_ref()
        .is_some_and(|replay| replay.ended_at.is_none());
    Ok(html! {
        .stack #messages data-live[is_replaying] {
            @if let Some(replay) = &replay { (replay_progress(replay)) }
            @match &peeked {
                Ok(peeked) => (peeked_messages(request, peeked, offset, ready_count)),
                Err(error) => p.problem { (error.reason) },
            }
        }
    })
}

fn replay_progress(replay: &Progress) -> Markup {
    let counts = replay.counts;
    if let Some(reason) = &replay.failure {
        return html! { p.problem role="status" { "The replay " (reason) } };
    }
    if replay.ended_at.is_none() {
        let handled_count = counts.done + counts.skipped;
        let share = handled_count as f64 / counts.total.max(1) as f64;
        let reading = format!("{} of {}", amount(handled_count), amount(counts.total));
        return html! { .card { (gauge("Replaying", share, &reading, "calm")) } };
    }
    html! {
        p.notice.warn[counts.skipped > 0] role="status" {
            "Replayed " (counted(counts.done, "message")) "."
            @if counts.skipped > 0 {
                " " (amount(counts.skipped))
                " stayed here: not a dead letter, or its queue is gone or full."
            }
        }
    }
}

fn peeked_messages(
    request: &PageRequest,
    messages: &[Fetched],
    offset: u64,
    ready_count: u64,
) -> Markup {
    if messages.is_empty() {
        return html! { .card { p.empty { "No messages are waiting." } } };
    }
    let end = offset + messages.len() as u64;
    let previous = offset.saturating_sub(PAGE_SIZE.into());
    html! {
        nav.pager aria-label="Pages" {
            span {
                (amount(offset + 1)) "–" (amount(end)) " of " (amount(ready_count.max(end)))
                " in delivery order. Looking changes nothing."
            }
            a.button href=(request.here()) { "Refresh" }
            @if offset > 0 {
                a.button href=(request.here().with("offset", previous)) { "Previous" }
            }
            @if end < ready_count { a.button href=(request.here().with("offset", end)) { "Next" } }
        }
        @for (position, message) in (offset + 1..).zip(messages) {
            (waiting_card(request, numbered(position), message))
        }
    }
}
