//! Shows one message to a person. A JSON body is indented, a binary one is shown in hex, and the
//! header `x-death` becomes a history.

use maud::{Markup, html};
use serde_json::{Map, Value};

use super::widgets::{
    badges, comma_separated, date_time, facts, integer, items, literal, pairs, text,
};
use crate::management::console::link::{Link, exchange_label};
use crate::management::documents::message::describe_properties;
use crate::management::format::{amount, size};
use crate::message::{Message, Properties, ValueView};

const MAX_TEXT_BYTES: usize = 32 * 1024;
const MAX_HEX_BYTES: usize = 1024;
const HEX_BYTES_PER_LINE: usize = 16;
/// As seconds, this is in the year 5138.
const FIRST_MILLIS_TIMESTAMP: u64 = 100_000_000_000;
/// Headers that start like this only repeat what `x-death` says.
const DEATH_SUMMARY_PREFIXES: [&str; 2] = ["x-first-death-", "x-last-death-"];

/// What a card has besides the message itself.
pub(crate) struct Frame {
    pub(crate) title: String,
    pub(crate) is_redelivered: bool,
    /// Of the whole body, of which the message may have only the start.
    pub(crate) body_bytes: usize,
    pub(crate) facts: Vec<(&'static str, Markup)>,
    pub(crate) tools: Markup,
}

pub(crate) fn message_card(vhost: &str, message: &Message, frame: Frame) -> Markup {
    let decoded = message.decoded_properties();
    let mut properties = describe_properties(&decoded);
    let mut headers = match properties.remove("headers") {
        Some(Value::Object(headers)) => headers,
        _ => Map::new(),
    };
    let deaths = take_deaths(&mut headers);
    let exchange = message.exchange;
    let header_dates = take_dates(&decoded, &mut headers);
    let timestamp = decoded
        .timestamp
        .map(date_of)
        .filter(|date| !date.0.is_empty());
    if timestamp.is_some() {
        properties.remove("timestamp");
    }
    let mut details = frame.facts;
    details.extend([
        (
            "Exchange",
            Link::exchange(vhost, exchange).labelled(exchange_label(exchange)),
        ),
        (
            "Routing key",
            literal(&String::from_utf8_lossy(message.routing_key)),
        ),
        ("Timestamp", timestamp.unwrap_or_default()),
        ("Properties", pairs(&properties.into())),
        ("Headers", html! { (pairs(&headers.into())) (header_dates) }),
    ]);

    let body_bytes = frame.body_bytes;
    let start = &message.body[..message.body.len().min(MAX_TEXT_BYTES)];
    let shown = readable(start, start.len() < body_bytes);
    let labels = badges(&[
        (true, &size(body_bytes as u64)),
        (body_bytes > 0, shown.format),
        (frame.is_redelivered, "redelivered"),
    ]);
    html! {
        article.card.letter {
            .heading { h2 { (frame.title) " " (labels) } .tools { (frame.tools) } }
            .columns {
                div {
                    (facts(&details))
                    @if let Some(deaths) = deaths {
                        ol.deaths aria-label="History" {
                            // `x-death` has the latest death first.
                            @for entry in items(&deaths).iter().rev() { (death(vhost, entry)) }
                        }
                    }
                }
                div {
                    @if body_bytes == 0 {
                        p.empty { "The body is empty." }
                    } @else {
                        pre.(shown.format) tabindex="0" { code { (shown.text) } }
                    }
                    @if shown.covered_bytes < body_bytes {
                        small { "These are the first " (size(shown.covered_bytes as u64)) "." }
                    }
                }
            }
        }
    }
}

/// Takes the headers that are timestamps out of `headers`, and shows them as dates.
fn take_dates(properties: &Properties, headers: &mut Map<String, Value>) -> Markup {
    let mut dates = Vec::new();
    for (name, value) in properties.headers.iter().flat_map(|table| table.iter()) {
        let date = match (name, value) {
            (_, ValueView::Timestamp(time)) => date_of(time),
            (b"timestamp_in_ms", ValueView::I64(millis)) => date_time(millis.cast_unsigned()),
            _ => continue,
        };
        let name = String::from_utf8_lossy(name);
        if !date.0.is_empty() && headers.remove(&*name).is_some() {
            dates.push(html! { code.pair { b { (name) } " " (date) } " " });
        }
    }
    html! { @for date in dates { (date) } }
}

/// AMQP's timestamps are in seconds, but many clients send milliseconds.
fn date_of(timestamp: u64) -> Markup {
    date_time(if timestamp < FIRST_MILLIS_TIMESTAMP {
        timestamp * 1000
    } else {
        timestamp
    })
}

/// Takes `x-death` out of the headers, and drops those that summarise it. If a publisher has put
/// something else under that name, the headers stay as they are.
fn take_deaths(headers: &mut Map<String, Value>) -> Option<Value> {
    if !items(headers.get("x-death")?).iter().any(Value::is_object) {
        return None;
    }
    let is_summary = |name: &str| {
        DEATH_SUMMARY_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    headers.retain(|name, _| !is_summary(name));
    headers.remove("x-death")
}

fn death(vhost: &str, entry: &Value) -> Markup {
    let reason = match text(&entry["reason"]) {
        "rejected" => "Rejected",
        "expired" => "Expired",
        "maxlen" => "Pushed out by the length limit",
        "delivery_limit" => "Passed the delivery limit",
        other => other,
    };
    let queue = text(&entry["queue"]);
    let count = integer(&entry["count"]);
    html! {
        li {
            b { (reason) } " in " (Link::queue(vhost, queue).labelled(queue))
            @if count > 1 { ", " (amount(count)) " times" }
            small {
                @if count > 1 { "First at " }
                (date_time(integer(&entry["time"]).saturating_mul(1000)))
                " · from " (exchange_label(text(&entry["exchange"])))
                " with " (literal(&comma_separated(&entry["routing-keys"])))
            }
        }
    }
}

/// A body in the form in which it is shown.
struct ShownBody {
    /// `json`, `text` or `binary`.
    format: &'static str,
    text: String,
    /// How many bytes of the body the text stands for.
    covered_bytes: usize,
}

/// `is_truncated` says that `body` is only the start of a longer one.
fn readable(body: &[u8], is_truncated: bool) -> ShownBody {
    match printable_text(body, is_truncated) {
        Some(text) if is_json_collection(text) => ShownBody {
            format: "json",
            text: indented(text),
            covered_bytes: body.len(),
        },
        Some(text) => ShownBody {
            format: "text",
            text: text.into(),
            covered_bytes: text.len(),
        },
        None => {
            let start = &body[..body.len().min(MAX_HEX_BYTES)];
            ShownBody {
                format: "binary",
                text: hex_dump(start),
                covered_bytes: start.len(),
            }
        }
    }
}

fn printable_text(body: &[u8], is_truncated: bool) -> Option<&str> {
    let text = match str::from_utf8(body) {
        Ok(text) => text,
        // The cut may have fallen inside a character.
        Err(error) if is_truncated && error.error_len().is_none() => {
            str::from_utf8(&body[..error.valid_up_to()]).ok()?
        }
        Err(_) => return None,
    };
    let is_printable = |ch: char| !ch.is_control() || ch.is_ascii_whitespace();
    text.chars().all(is_printable).then_some(text)
}

fn is_json_collection(text: &str) -> bool {
    serde_json::from_str::<Value>(text).is_ok_and(|value| value.is_object() || value.is_array())
}

/// Indents valid JSON by changing only its whitespace. Parsing and printing it would reorder keys
/// and round long numbers.
fn indented(json: &str) -> String {
    let mut indented = String::new();
    let mut depth = 0;
    let mut previous = ' ';
    let mut chars = json.chars();
    while let Some(ch) = chars.next() {
        if ch.is_ascii_whitespace() {
            continue;
        }
        let follows_opening = matches!(previous, '{' | '[');
        let is_closing = matches!(ch, '}' | ']');
        if follows_opening {
            depth += 1;
        }
        if is_closing {
            depth -= 1;
        }
        // If both hold, the object or array is empty, and stays on one line.
        if follows_opening != is_closing || previous == ',' {
            indented.push('\n');
            indented += &"  ".repeat(depth);
        }
        indented.push(ch);
        match ch {
            ':' => indented.push(' '),
            '"' => copy_rest_of_string(&mut chars, &mut indented),
            _ => {}
        }
        previous = ch;
    }
    indented
}

/// Copies up to and including the closing quote of a JSON string.
fn copy_rest_of_string(chars: &mut impl Iterator<Item = char>, copy: &mut String) {
    let mut is_escaped = false;
    for ch in chars {
        copy.push(ch);
        if ch == '"' && !is_escaped {
            return;
        }
        is_escaped = ch == '\\' && !is_escaped;
    }
}

/// Lines of an offset, the bytes in hex, and those of them that are printable ASCII.
fn hex_dump(bytes: &[u8]) -> String {
    let printable = |&byte: &u8| match byte {
        b' '..=b'~' => char::from(byte),
        _ => '.',
    };
    let mut dump = String::new();
    for (index, line) in bytes.chunks(HEX_BYTES_PER_LINE).enumerate() {
        let offset = index * HEX_BYTES_PER_LINE;
        let digits: Vec<_> = line.iter().map(|byte| format!("{byte:02x}")).collect();
        let text: String = line.iter().map(printable).collect();
        dump += &format!("{offset:04x}  {:47}  {text}\n", digits.join(" "));
    }
    dump
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indenting_keeps_the_order_of_keys_and_every_digit() {
        let shown = readable(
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
        assert_eq!((shown.format, shown.text.as_str()), ("json", expected));
    }

    #[test]
    fn text_that_was_cut_inside_a_character_is_still_text() {
        let shown = readable(&"aé".as_bytes()[..2], true);
        assert_eq!(
            (shown.format, shown.text.as_str(), shown.covered_bytes),
            ("text", "a", 1)
        );
        assert_eq!(readable(&"aé".as_bytes()[..2], false).format, "binary");
    }
}
