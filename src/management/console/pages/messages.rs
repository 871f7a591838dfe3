//! The page of a queue's messages, from which one can peek, replay, get and publish.

use maud::{Markup, html};

use super::queues::tabbed_page;
use crate::management::Result;
use crate::management::console::action::Answer;
use crate::management::console::actions::messages::{GET, PUBLISH, REPLAY};
use crate::management::console::link::Link;
use crate::management::console::page_request::{PageRequest, Submission};
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::message::message_card;
use crate::management::console::view::widgets::gauge;
use crate::management::diagnostics::Progress;
use crate::management::direct_client::Fetched;
use crate::management::format::{amount, counted};
use crate::management::operations::exchanges::DEFAULT_EXCHANGE_ALIAS;
use crate::management::operations::messages::{self, PeekRange};
use crate::management::operations::queues;

const PAGE_SIZE: u32 = 20;
/// Of the messages that a get has taken.
const MAX_TAKEN_SHOWN: usize = 100;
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
    let content = match request.submission(&GET).map(|get| &get.result) {
        Some(Ok(Answer::Messages(taken))) => taken_messages(vhost, taken),
        _ => ready_messages(request, queue.metrics.ready.get()).await?,
    };

    let replay_fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("name", name),
        Field::number("count", "How many")
            .hint("All if blank. Each goes back to the queue that it last died in."),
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
            (publish_form(request, DEFAULT_EXCHANGE_ALIAS, Field::hidden("routing_key", name)))
            (request.folded_form("Get, as a consumer would", &GET, &get_fields))
        }
        (content)
    };
    Ok(tabbed_page(request, "Messages", body))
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

fn taken_messages(vhost: &str, taken: &[Fetched]) -> Markup {
    html! {
        p.notice role="status" { "Got " (counted(taken.len() as u64, "message")) "." }
        @for (position, message) in (1..).zip(taken).take(MAX_TAKEN_SHOWN) {
            (message_card(vhost, position, message))
        }
    }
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
    let replay = messages::replay_progress(request, vhost, name).await.ok();
    // Messages must hold still while they are read, so this part refreshes only during a replay.
    let is_replaying = replay.is_some_and(|replay| replay.ended_at.is_none());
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
    let done = replay.done;
    if replay.ended_at.is_none() {
        let handled_count = done.replayed + done.skipped;
        let share = handled_count as f64 / done.total.max(1) as f64;
        let reading = format!("{} of {}", amount(handled_count), amount(done.total));
        return html! { .card { (gauge("Replaying", share, &reading, "calm")) } };
    }
    html! {
        p.notice.warn[done.skipped > 0] role="status" {
            "Replayed " (counted(done.replayed, "message")) "."
            @if done.skipped > 0 {
                " " (amount(done.skipped))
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
            (message_card(request.query("vhost"), position, message))
        }
    }
}
