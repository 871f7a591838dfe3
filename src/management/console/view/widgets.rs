//! The small pieces that pages are made of.
//!
//! Those that take a `Value` show one field of a JSON document. A field that is absent, or of
//! another type, is shown as empty or zero.

use maud::{Markup, Render, html};
use serde_json::Value;

use crate::management::console::link::Link;
use crate::management::format::{amount, rounded};

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn integer(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

/// Joins a list of strings.
pub(crate) fn comma_separated(value: &Value) -> String {
    items(value).iter().map(text).collect::<Vec<_>>().join(", ")
}

pub(crate) fn count(value: &Value) -> Markup {
    html! { span.zero[integer(value) == 0] { (amount(integer(value))) } }
}

/// Empty for a field that the document lacks.
pub(crate) fn count_if_any(value: &Value) -> Markup {
    html! { @if !value.is_null() { (count(value)) } }
}

/// The rate in a field such as `publish_details`.
pub(crate) fn rate(details: &Value) -> Markup {
    let rate = details["rate"].as_f64().unwrap_or_default();
    html! { span.zero[rate == 0.0] { (rounded(rate)) } }
}

/// A count in which zero means that there is no limit.
pub(crate) fn limit(value: &Value) -> Markup {
    if integer(value) == 0 {
        "unlimited".render()
    } else {
        count(value)
    }
}

/// A routing key or a pattern, which may be empty.
pub(crate) fn literal(text: &str) -> Markup {
    html! { @if text.is_empty() { span.zero { "empty" } } @else { code { (text) } } }
}

/// Any value as text, with `yes` and `no` for booleans.
pub(crate) fn plain(value: &Value) -> Markup {
    match value {
        Value::Null => Markup::default(),
        Value::String(text) => text.render(),
        Value::Bool(true) => "yes".render(),
        Value::Bool(false) => "no".render(),
        other => other.to_string().render(),
    }
}

/// Arguments, headers and the like. Strings keep their quotes, since `"1"` is not `1` to a broker.
pub(crate) fn pairs(value: &Value) -> Markup {
    html! {
        @for (name, value) in value.as_object().into_iter().flatten() {
            code.pair { b { (name) } " " (value.to_string()) } " "
        }
    }
}

/// A badge for each label whose condition holds.
pub(crate) fn badges(labels: &[(bool, &str)]) -> Markup {
    html! {
        @for &(holds, label) in labels {
            @if holds { span.badge { (label) } " " }
        }
    }
}

/// The state of a queue, connection, channel or consumer, as a coloured badge.
pub(crate) fn state(value: &Value) -> Markup {
    let tone = match text(value) {
        "running" | "up" | "single_active" => "good",
        "blocked" | "closing" | "down" | "minority" | "terminated" | "error" => "bad",
        _ => "warn",
    };
    html! { span.badge.(tone) { (text(value).replace('_', " ")) } }
}

/// A time in UTC, which the script converts to the reader's time zone.
pub(crate) fn date_time(unix_millis: u64) -> Markup {
    html! {
        @if let Some(time) = whole_second(unix_millis) { time datetime=(time) { (time) } }
    }
}

/// As [`date_time`], without the date.
pub(crate) fn clock_time(unix_millis: u64) -> Markup {
    html! {
        @if let Some(time) = whole_second(unix_millis) { time.clock datetime=(time) { (time.strftime("%T")) } }
    }
}

fn whole_second(unix_millis: u64) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(i64::try_from(unix_millis / 1000).ok()?).ok()
}

/// Labels with their values. Those without a value are left out.
pub(crate) fn facts(facts: &[(&str, Markup)]) -> Markup {
    html! {
        dl.facts {
            @for (label, value) in facts.iter().filter(|(_, value)| !value.0.is_empty()) {
                dt { (label) } dd { (value) }
            }
        }
    }
}

/// A row of large figures, for the top of a page.
pub(crate) fn tiles(tiles: &[(&str, Markup)]) -> Markup {
    html! { dl.tiles { @for (label, value) in tiles { div { dt { (label) } dd { (value) } } } } }
}

pub(crate) fn card(title: &str, body: Markup) -> Markup {
    html! { section.card { h2 { (title) } (body) } }
}

/// A bar that is filled to `share`, from 0 to 1. `tone` is the CSS class that colours it.
pub(crate) fn gauge(label: &str, share: f64, reading: &str, tone: &str) -> Markup {
    html! {
        .gauge.(tone) {
            span { (label) }
            span.reading { (reading) }
            progress max="1" value=(format!("{:.3}", share.clamp(0.0, 1.0)))
                aria-label=(label) {}
        }
    }
}

/// Links to the views of one object. The one whose title is `current` is marked.
pub(crate) fn tabs(label: &str, tabs: &[(&str, Link)], current: &str) -> Markup {
    html! {
        nav.tabs aria-label=(label) {
            @for (title, link) in tabs {
                a href=(link) aria-current=[(*title == current).then_some("page")] { (title) }
            }
        }
    }
}

/// A part of the page that the script keeps current.
pub(crate) fn live(id: &str, body: Markup) -> Markup {
    html! { .stack id=(id) data-live { (body) } }
}

/// An error message. It takes the focus, so the browser scrolls to it.
pub(crate) fn error_alert(reason: &str) -> Markup {
    html! { p.problem.whole role="alert" tabindex="-1" autofocus { (reason) } }
}
