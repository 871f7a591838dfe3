//! The small pieces that pages are made of. Those that take a `Value` show part of an answer of the API.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::link::Link;
use crate::management::format::{amount, rounded};

/// Empty unless it is a string.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn whole(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

/// A list of strings, with commas.
pub(crate) fn words(value: &Value) -> String {
    items(value).iter().map(text).collect::<Vec<_>>().join(", ")
}

pub(crate) fn count(value: &Value) -> Markup {
    html! { span.zero[whole(value) == 0] { (amount(whole(value))) } }
}

/// From a field such as `publish_details`.
pub(crate) fn rate(details: &Value) -> Markup {
    let rate = details["rate"].as_f64().unwrap_or_default();
    html! { span.zero[rate == 0.0] { (rounded(rate)) } }
}

/// A count in which zero means that there is no limit.
pub(crate) fn limit(value: &Value) -> Markup {
    if whole(value) == 0 {
        "unlimited".render()
    } else {
        count(value)
    }
}

/// A routing key or a pattern, which may be empty.
pub(crate) fn literal(text: &str) -> Markup {
    html! { @if text.is_empty() { span.zero { "empty" } } @else { code { (text) } } }
}

/// Any value, as text.
pub(crate) fn plain(value: &Value) -> Markup {
    match value {
        Value::Null => Markup::default(),
        Value::String(text) => text.render(),
        Value::Bool(truth) => if *truth { "yes" } else { "no" }.render(),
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

/// Those of the labels whose condition holds.
pub(crate) fn badges(labels: &[(bool, &str)]) -> Markup {
    html! { @for (_, label) in labels.iter().filter(|(holds, _)| *holds) { span.badge { (label) } " " } }
}

pub(crate) fn state(value: &Value) -> Markup {
    let tone = match text(value) {
        "running" | "up" | "single_active" => "good",
        "blocked" | "closing" | "down" | "minority" => "bad",
        _ => "warn",
    };
    html! { span.badge.(tone) { (text(value).replace('_', " ")) } }
}

/// The script shows it in the reader's time zone.
pub(crate) fn moment(unix_millis: u64) -> Markup {
    let time = i64::try_from(unix_millis / 1000)
        .ok()
        .and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    html! { @if let Some(time) = time { time datetime=(time.to_string()) { (time.to_string()) } } }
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

/// The few figures that matter most.
pub(crate) fn tiles(tiles: &[(&str, Markup)]) -> Markup {
    html! { dl.tiles { @for (label, value) in tiles { div { dt { (label) } dd { (value) } } } } }
}

pub(crate) fn card(title: &str, body: Markup) -> Markup {
    html! { section.card { h2 { (title) } (body) } }
}

/// `share` runs from 0 to 1.
pub(crate) fn gauge(label: &str, share: f64, reading: &str, tone: &str) -> Markup {
    html! {
        .gauge.(tone) {
            span { (label) }
            span.reading { (reading) }
            progress max="1" value=(format!("{:.3}", share.clamp(0.0, 1.0))) aria-label=(label) {}
        }
    }
}

/// Views of one thing, each with a URL. The one whose title is `current` is marked.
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

/// It takes the focus, which also scrolls to it.
pub(crate) fn problem(reason: &str) -> Markup {
    html! { p.problem.whole role="alert" tabindex="-1" autofocus { (reason) } }
}
