//! The messages of a queue: peek, replay, get and publish.

use maud::{Markup, html};
use serde_json::Value;

use super::{Page, queues};
use crate::management::Result;
use crate::management::console::actions::{GET, PUBLISH, REPLAY};
use crate::management::console::field::Field;
use crate::management::console::link::{DEFAULT_EXCHANGE, Link};
use crate::management::console::message_view::{SHOWN_BYTES, letter};
use crate::management::console::page_request::PageRequest;
use crate::management::console::widgets::{gauge, items, whole};
use crate::management::format::{amount, counted};

const PAGE_SIZE: u64 = 20;
const MAX_GOT_SHOWN: usize = 100;
const ACK_MODES: [(&str, &str); 4] = [
    ("ack_requeue_true", "Nack, and requeue"),
    ("reject_requeue_true", "Reject, and requeue"),
    ("ack_requeue_false", "Ack: remove"),
    ("reject_requeue_false", "Reject: dead-letter or drop"),
];

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let (vhost, name) = (visit.query("vhost"), visit.query("name"));
    let ready = whole(
        &visit
            .fetch("queue", "queues/{}/{}", &["vhost", "name"])
            .await?["messages_ready"],
    );
    let offset = visit
        .query("offset")
        .parse()
        .ok()
        .filter(|&offset| offset < ready)
        .unwrap_or(0);
    let peek = Link::api("queues/{}/{}/peek", &[vhost, name])
        .with("offset", offset)
        .with("count", PAGE_SIZE);
    let peeked = visit
        .api
        .get(
            &peek
                .with("encoding", "base64")
                .with("truncate", SHOWN_BYTES),
        )
        .await;
    let replay = visit
        .api
        .get(&Link::api("queues/{}/{}/replay", &[vhost, name]))
        .await
        .ok();

    let this = [Field::hidden("vhost", vhost), Field::hidden("name", name)];
    let how_many = Field::number("count", "How many")
        .hint("All if blank. Each goes back to the queue that it last died in.");
    let get = [
        Field::number("count", "At most").value("1").required(),
        Field::labelled_choice("ackmode", "Then", ACK_MODES),
    ];
    let body = html! {
        .folds {
            (visit.folded_form("Replay dead letters", &REPLAY, &[&this[..], &[how_many]].concat()))
            (publishing(visit, DEFAULT_EXCHANGE, Field::hidden("routing_key", name)))
            (visit.folded_form("Get, as a consumer would", &GET, &[this, get].concat()))
        }
        @if let Some(got) = visit.answer(&GET).map(items) {
            p.notice role="status" { "Got " (counted(got.len() as u64, "message")) "." }
            @for (position, message) in (1..).zip(got).take(MAX_GOT_SHOWN) { (letter(vhost, position, message)) }
        } @else {
            .stack #messages data-live[replay.as_ref().is_some_and(|replay| replay["running"] == true)] {
                @if let Some(replay) = &replay { (progress(replay)) }
                @match &peeked {
                    Ok(peeked) => (waiting(visit, items(peeked), offset, ready)),
                    Err(error) => p.problem { (error.reason) },
                }
            }
        }
    };
    Ok(queues::page(visit, "Messages", body))
}

/// The form that publishes to an exchange, and what came of it.
pub(crate) fn publishing(visit: &PageRequest, exchange: &str, routing_key: Field) -> Markup {
    let vhost = visit.query("vhost");
    let fields = [
        Field::hidden("vhost", vhost),
        Field::hidden("exchange", exchange),
        routing_key,
        Field::labelled_choice(
            "payload_encoding",
            "Encoding",
            [("string", "text"), ("base64", "base64")],
        ),
        Field::area("payload", "Body"),
        Field::table("headers", "Headers"),
        Field::table("properties", "Properties")
            .hint("Such as content_type = application/json, or priority = 5"),
        Field::tick("persistent", "Persistent", true),
    ];
    let sent = visit.submission(&PUBLISH).zip(visit.answer(&PUBLISH));
    html! {
        details.fold open[visit.submission(&PUBLISH).is_some()] {
            summary { "Publish a message" }
            @if let Some((sent, answer)) = sent {
                @if answer["routed"] == true {
                    p.notice role="status" tabindex="-1" autofocus { "Published, and it reached a queue." }
                } @else {
                    @let why = Link::within("explain", vhost, exchange).with("key", sent.form.get("routing_key"));
                    p.notice.warn role="status" tabindex="-1" autofocus {
                        "Published, but it reached no queue. "
                        (why.with("headers", sent.form.get("headers")).with("asked", "yes").labelled("See why"))
                    }
                }
            }
            (visit.form(&PUBLISH, &fields))
        }
    }
}

fn progress(replay: &Value) -> Markup {
    let (replayed, skipped, total) = (
        whole(&replay["replayed"]),
        whole(&replay["skipped"]),
        whole(&replay["total"]),
    );
    let reading = format!("{} of {}", amount(replayed + skipped), amount(total));
    html! {
        @if replay["running"] == true {
            .card { (gauge("Replaying", (replayed + skipped) as f64 / total.max(1) as f64, &reading, "calm")) }
        } @else {
            p.notice.warn[skipped > 0] role="status" {
                "Replayed " (counted(replayed, "message")) "."
                @if skipped > 0 {
                    " " (amount(skipped)) " stayed here: not a dead letter, or its queue is gone or full."
                }
            }
        }
    }
}

fn waiting(visit: &PageRequest, messages: &[Value], offset: u64, ready: u64) -> Markup {
    let end = offset + messages.len() as u64;
    html! {
        @if messages.is_empty() {
            .card { p.empty { "No messages are waiting." } }
        } @else {
            nav.pager aria-label="Pages" {
                span {
                    (amount(offset + 1)) "–" (amount(end)) " of " (amount(ready.max(end)))
                    " in delivery order. Looking changes nothing."
                }
                a.button href=(visit.here()) { "Refresh" }
                @if offset > 0 {
                    a.button href=(visit.here().with("offset", offset.saturating_sub(PAGE_SIZE))) { "Previous" }
                }
                @if end < ready { a.button href=(visit.here().with("offset", end)) { "Next" } }
            }
            @for (position, message) in (offset + 1..).zip(messages) {
                (letter(visit.query("vhost"), position, message))
            }
        }
    }
}
