//! One message, for reading: JSON is indented, what is not text is shown in hex, and `x-death` becomes a history.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, html};
use serde_json::Value;

use super::link::{Link, exchange_name};
use super::widgets::{badges, facts, items, literal, moment, pairs, text, whole, words};
use crate::management::format::{amount, size};

/// How much of a body a page shows.
pub(crate) const SHOWN_BYTES: usize = 32 * 1024;
const HEX_BYTES: usize = 1024;
const DEATH_SUMMARIES: [&str; 2] = ["x-first-death-", "x-last-death-"];

/// `message` is from a get or a peek, in base64, and `position` counts from 1.
pub(crate) fn letter(vhost: &str, position: u64, message: &Value) -> Markup {
    let mut properties = message["properties"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    let mut headers = properties
        .remove("headers")
        .and_then(|headers| headers.as_object().cloned())
        .unwrap_or_default();
    let deaths = match headers
        .get("x-death")
        .is_some_and(|deaths| items(deaths).iter().any(Value::is_object))
    {
        true => headers.remove("x-death").unwrap_or_default(),
        false => Value::Null,
    };
    headers.retain(|name, _| {
        deaths.is_null() || !DEATH_SUMMARIES.iter().any(|start| name.starts_with(start))
    });
    let (body, whole_bytes) = (
        BASE64_STANDARD
            .decode(text(&message["payload"]))
            .unwrap_or_default(),
        whole(&message["payload_bytes"]),
    );
    let (format, shown, shown_bytes) = readable(&body, (body.len() as u64) < whole_bytes);
    let (exchange, is_redelivered) = (text(&message["exchange"]), message["redelivered"] == true);
    html! {
        article.card.letter {
            h2 {
                "Message " (amount(position)) " "
                (badges(&[(true, &size(whole_bytes)), (whole_bytes > 0, format), (is_redelivered, "redelivered")]))
            }
            .columns {
                div {
                    (facts(&[
                        ("Exchange", Link::exchange(vhost, exchange).labelled(exchange_name(exchange))),
                        ("Routing key", literal(text(&message["routing_key"]))),
                        ("Properties", pairs(&properties.into())),
                        ("Headers", pairs(&headers.into())),
                    ]))
                    @if !deaths.is_null() {
                        ol.deaths aria-label="History" {
                            @for each in items(&deaths).iter().rev() { (death(vhost, each)) }
                        }
                    }
                }
                div {
                    @if whole_bytes == 0 { p.empty { "The body is empty." } } @else {
                        pre.(format) tabindex="0" { code { (shown) } }
                    }
                    @if (shown_bytes as u64) < whole_bytes {
                        small { "These are the first " (size(shown_bytes as u64)) "." }
                    }
                }
            }
        }
    }
}

fn death(vhost: &str, entry: &Value) -> Markup {
    let fate = match text(&entry["reason"]) {
        "rejected" => "Rejected",
        "expired" => "Expired",
        "maxlen" => "Pushed out by the length limit",
        "delivery_limit" => "Passed the delivery limit",
        other => other,
    };
    let (queue, count) = (text(&entry["queue"]), whole(&entry["count"]));
    html! {
        li {
            b { (fate) } " in " (Link::queue(vhost, queue).labelled(queue))
            @if count > 1 { ", " (amount(count)) " times" }
            small {
                @if count > 1 { "First at " }
                (moment(whole(&entry["time"]).saturating_mul(1000)))
                " · from " (exchange_name(text(&entry["exchange"]))) " with " (literal(&words(&entry["routing-keys"])))
            }
        }
    }
}

/// The body's format, its text, and how many of its bytes that covers.
fn readable(body: &[u8], is_cut: bool) -> (&'static str, String, usize) {
    let text = match str::from_utf8(body) {
        Err(error) if is_cut && error.error_len().is_none() => {
            str::from_utf8(&body[..error.valid_up_to()]).ok()
        }
        text => text.ok(),
    };
    let is_json = |text: &str| {
        serde_json::from_str::<Value>(text).is_ok_and(|value| value.is_object() || value.is_array())
    };
    match text.filter(|text| {
        text.chars()
            .all(|each| !each.is_control() || each.is_ascii_whitespace())
    }) {
        Some(text) if is_json(text) => ("json", indented(text), body.len()),
        Some(text) => ("text", text.into(), text.len()),
        None => (
            "binary",
            hex(&body[..body.len().min(HEX_BYTES)]),
            body.len().min(HEX_BYTES),
        ),
    }
}

/// Only the spaces change. Parsing and printing it would reorder keys and round long numbers.
fn indented(json: &str) -> String {
    let (mut out, mut depth, mut in_string, mut is_escaped) = (String::new(), 0, false, false);
    let mut last = ' ';
    for each in json.chars() {
        if in_string {
            (in_string, is_escaped) = (is_escaped || each != '"', !is_escaped && each == '\\');
            out.push(each);
            continue;
        }
        if each.is_ascii_whitespace() {
            continue;
        }
        let (opened, closes) = (matches!(last, '{' | '['), matches!(each, '}' | ']'));
        depth = depth + usize::from(opened) - usize::from(closes);
        if opened != closes || last == ',' {
            _ = write!(out, "\n{:width$}", "", width = 2 * depth);
        }
        out.push(each);
        out.extend((each == ':').then_some(' '));
        (last, in_string) = (each, each == '"');
    }
    out
}

fn hex(bytes: &[u8]) -> String {
    let line = |(index, row): (usize, &[u8])| {
        let digits: Vec<_> = row.iter().map(|byte| format!("{byte:02x}")).collect();
        let text: String = row
            .iter()
            .map(|&byte| {
                if (b' '..=b'~').contains(&byte) {
                    byte.into()
                } else {
                    '.'
                }
            })
            .collect();
        format!("{:04x}  {:47}  {text}\n", index * 16, digits.join(" "))
    };
    bytes.chunks(16).enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indenting_keeps_the_order_of_keys_and_every_digit() {
        let (format, shown, _) = readable(
            br#"{"z":[ ],"a":[12345678901234567890123,{"\"{,":"\\"}]}"#,
            false,
        );
        let expected = r#"{
  "z": [],
  "a": [
    12345678901234567890123,
    {
      "\"{,": "\\"
    }
  ]
}"#;
        assert_eq!((format, shown.as_str()), ("json", expected));
    }

    #[test]
    fn text_that_was_cut_inside_a_character_is_still_text() {
        assert_eq!(
            readable(&"aé".as_bytes()[..2], true),
            ("text", "a".into(), 1)
        );
        assert_eq!(readable(&"aé".as_bytes()[..2], false).0, "binary");
    }
}
