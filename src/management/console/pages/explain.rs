//! Where a message would go from an exchange, hop by hop. Nothing is published.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::{Page, bindings, exchanges};
use crate::management::Result;
use crate::management::console::field::Field;
use crate::management::console::form::parse_table;
use crate::management::console::link::{Link, exchange_name};
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, rows};
use crate::management::console::widgets::{card, items, problem, text, whole};
use crate::management::format::counted;

const COLUMNS: [Column; 3] = [bindings::KEY, bindings::ARGUMENTS, bindings::DESTINATION];
const MAX_QUEUES_SHOWN: usize = 50;

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let exchange = visit
        .fetch("exchange", "exchanges/{}/{}", &["vhost", "name"])
        .await?;
    let is_asked = !visit.query("asked").is_empty() || !visit.query("key").is_empty();
    let answer = if is_asked {
        Some(ask(visit).await)
    } else {
        None
    };
    let fields = [
        Field::hidden("vhost", visit.query("vhost")),
        Field::hidden("name", visit.query("name")),
        Field::hidden("asked", "yes"),
        Field::text("key", "Routing key").value(visit.query("key")),
        Field::table("headers", "Headers").value(visit.query("headers")),
    ];
    let form = html! {
        form.fields action="explain" {
            @for field in &fields { (field.render(None)) }
            .whole { button.primary { "Explain" } " " small { "Nothing is published." } }
        }
    };
    let body = html! {
        .columns {
            (card("Where would it go?", form))
            (card("Unroutable messages", exchanges::unroutable(visit, &exchange)))
        }
        @match answer {
            Some(Ok(answer)) => { (verdict(visit, &answer)) @for each in items(&answer["path"]) { (hop(visit, each)) } }
            Some(Err(error)) => (problem(&error.reason)),
            None => {}
        }
    };
    Ok(exchanges::page(visit, "Explain", body))
}

async fn ask(visit: &PageRequest) -> Result<Value> {
    let headers = parse_table(visit.query("headers")).map_err(|error| error.within("headers"))?;
    let body = json!({ "routing_key": visit.query("key"), "headers": headers });
    let route = Link::api(
        "exchanges/{}/{}/explain",
        &[visit.query("vhost"), visit.query("name")],
    );
    visit
        .api
        .call("POST", &route.to_string(), body.to_string().into())
        .await
}

fn verdict(visit: &PageRequest, answer: &Value) -> Markup {
    let queues = items(&answer["queues"]);
    let is_delayed = items(&answer["path"])
        .iter()
        .any(|hop| hop["delayed"] == true);
    html! {
        p.notice.warn[queues.is_empty() && !is_delayed] role="status" {
            @if queues.is_empty() && is_delayed {
                "It waits in a delayed exchange."
            } @else if queues.is_empty() {
                "It reaches no queue, so it is dropped, or returned if it is mandatory."
            } @else {
                "It reaches " (counted(queues.len() as u64, "queue")) ": "
                @for (index, queue) in queues.iter().map(text).take(MAX_QUEUES_SHOWN).enumerate() {
                    @if index > 0 { ", " }
                    (Link::queue(visit.query("vhost"), queue).labelled(queue))
                }
                @if queues.len() > MAX_QUEUES_SHOWN { ", and more" }
            }
        }
    }
}

fn hop(visit: &PageRequest, hop: &Value) -> Markup {
    let (vhost, name) = (visit.query("vhost"), text(&hop["exchange"]));
    let sides = [
        ("matched", "matched_count", "good", "matched"),
        ("unmatched", "unmatched_count", "plain", "did not match"),
    ];
    html! {
        section.card {
            h2 {
                "Exchange " (Link::exchange(vhost, name).labelled(exchange_name(name))) " " span.badge {
                    (text(&hop["type"]))
                }
            }
            @if hop["delayed"] == true {
                p { "It holds the message for its x-delay, and looks at its bindings only then." }
            } @else if name.is_empty() {
                p { "The default exchange delivers to the queue whose name is the routing key." }
            } @else if whole(&hop["matched_count"]) + whole(&hop["unmatched_count"]) == 0 {
                p { "It has no bindings." }
            }
            @for (list, count, tone, verb) in sides.into_iter().filter(|(_, count, ..)| whole(&hop[count]) > 0) {
                .outcome.(list) {
                    h3 { span.badge.(tone) { (counted(whole(&hop[count]), "binding")) " " (verb) } }
                    (rows(visit, &COLUMNS, items(&hop[list])))
                }
            }
            @if let Some(alternate) = hop["alternate_exchange"].as_str() {
                p {
                    "Nothing matched, so it goes to the alternate exchange "
                    (Link::exchange(vhost, alternate).labelled(exchange_name(alternate)))
                    @if visit.vhost(vhost).is_ok_and(|vhost| vhost.exchange(alternate).is_none()) {
                        ", which does not exist"
                    }
                    "."
                }
            }
        }
    }
}
