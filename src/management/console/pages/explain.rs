//! Shows where a message would go from an exchange, hop by hop. Nothing is published.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::{bindings, exchanges};
use crate::definitions::json::Object;
use crate::management::Result;
use crate::management::console::form::parse_table;
use crate::management::console::link::{Link, exchange_label};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, rows};
use crate::management::console::view::widgets::{card, error_alert, integer, items, text};
use crate::management::format::counted;
use crate::management::operations::exchanges::{explain, resolve_alias};

const COLUMNS: [Column; 3] = [bindings::KEY, bindings::ARGUMENTS, bindings::DESTINATION];
const MAX_QUEUES_SHOWN: usize = 50;

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let exchange = exchanges::find(request).await?;
    // An empty routing key is a valid question, so the form also sends `asked`.
    let is_asked = !request.query("asked").is_empty() || !request.query("key").is_empty();
    let fields = [
        Field::hidden("vhost", request.query("vhost")),
        Field::hidden("name", request.query("name")),
        Field::hidden("asked", "yes"),
        Field::text("key", "Routing key").value(request.query("key")),
        Field::table("headers", "Headers").value(request.query("headers")),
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
            (exchanges::unroutable_card(request, &exchange))
        }
        @if is_asked {
            @match find_route(request) {
                Ok(route) => {
                    (summary(request, &route))
                    @for hop in items(&route["path"]) { (hop_card(request, hop)) }
                }
                Err(error) => (error_alert(&error.reason)),
            }
        }
    };
    Ok(exchanges::tabbed_page(request, "Explain", body))
}

fn find_route(request: &PageRequest) -> Result<Value> {
    let headers = parse_table(request.query("headers")).map_err(|error| error.within("headers"))?;
    let fields = Object::new(json!({ "routing_key": request.query("key"), "headers": headers }))?;
    let exchange = resolve_alias(request.query("name"));
    explain(request, request.query("vhost"), exchange, &fields)
}

fn summary(request: &PageRequest, route: &Value) -> Markup {
    let queues = items(&route["queues"]);
    let is_delayed = items(&route["path"])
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
                    (Link::queue(request.query("vhost"), queue).labelled(queue))
                }
                @if queues.len() > MAX_QUEUES_SHOWN { ", and more" }
            }
        }
    }
}

/// What one exchange does with the message.
fn hop_card(request: &PageRequest, hop: &Value) -> Markup {
    let vhost = request.query("vhost");
    let name = text(&hop["exchange"]);
    let binding_count = integer(&hop["matched_count"]) + integer(&hop["unmatched_count"]);
    html! {
        section.card {
            h2 {
                "Exchange " (Link::exchange(vhost, name).labelled(exchange_label(name)))
                " " span.badge { (text(&hop["type"])) }
            }
            @if hop["delayed"] == true {
                p { "It holds the message for its x-delay, and looks at its bindings only then." }
            } @else if name.is_empty() {
                p { "The default exchange delivers to the queue whose name is the routing key." }
            } @else if binding_count == 0 {
                p { "It has no bindings." }
            }
            (bindings_of_hop(request, hop, "matched", "good", "matched"))
            (bindings_of_hop(request, hop, "unmatched", "plain", "did not match"))
            @if let Some(alternate) = hop["alternate_exchange"].as_str() {
                (alternate_note(request, alternate))
            }
        }
    }
}

/// Lists the bindings in the hop's `field`, if there are any.
fn bindings_of_hop(
    request: &PageRequest,
    hop: &Value,
    field: &str,
    tone: &str,
    verb: &str,
) -> Markup {
    let count = integer(&hop[format!("{field}_count")]);
    html! {
        @if count > 0 {
            .outcome.(field) {
                h3 { span.badge.(tone) { (counted(count, "binding")) " " (verb) } }
                (rows(request, &COLUMNS, items(&hop[field])))
            }
        }
    }
}

fn alternate_note(request: &PageRequest, alternate: &str) -> Markup {
    let vhost = request.query("vhost");
    let is_missing = request
        .vhost(vhost)
        .is_ok_and(|vhost| vhost.exchange(alternate).is_none());
    html! {
        p {
            "Nothing matched, so it goes to the alternate exchange "
            (Link::exchange(vhost, alternate).labelled(exchange_label(alternate)))
            @if is_missing { ", which does not exist" }
            "."
        }
    }
}
