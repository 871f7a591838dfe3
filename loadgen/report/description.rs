//! What was run, in words.

use super::units::{bytes, count, digits, microseconds, plural};
use crate::engine::Plan;
use crate::scenario::{Load, Phases, Routing, Settlement};

/// What each figure is a median of.
pub fn describe_rounds(rounds: u16, plan: &Plan) -> String {
    let timing = plan.describe_timing();
    match rounds {
        1 => format!("one run for each figure, {timing}"),
        _ => format!("medians of {rounds} runs, each {timing}"),
    }
}

pub fn describe(load: &Load) -> String {
    let with_channels = |connections: usize, noun: &str, channels: u16| match channels {
        1 => plural(connections, noun),
        _ => format!("{} of {channels} channels", plural(connections, noun)),
    };
    let mut parts = vec![
        with_channels(load.publishers, "publisher", load.publisher_channels),
        with_channels(load.consumers, "consumer", load.consumer_channels),
        plural(
            load.queues,
            if load.quorum { "quorum queue" } else { "queue" },
        ),
    ];
    let exchange = load.exchange.name.as_ref();
    parts.extend(exchange.map(|name| format!("exchange '{name}'")));
    match load.routing {
        Routing::Direct => {}
        Routing::Fanout => parts.push("fanout".into()),
        Routing::SharedKey => parts.push("one key for all queues".into()),
        Routing::Topic { bindings, .. } => parts.push(plural(bindings, "topic binding")),
        Routing::Unknown => parts.push("routing not known to the run".into()),
    }
    if load.publishers > 0 {
        describe_publishers(load, &mut parts);
    }
    if load.consumers > 0 {
        describe_consumers(load, &mut parts);
    }
    parts.join(", ")
}

fn describe_publishers(load: &Load, parts: &mut Vec<String>) {
    let size = match &load.variable_size {
        Some(sizes) => in_turn(sizes, bytes),
        None => bytes(load.body_bytes as f64),
    };
    let persistence = if load.persistent {
        "persistent"
    } else {
        "transient"
    };
    parts.push(format!("{size} {persistence}"));
    if load.priorities > 1 {
        parts.push(format!("{} priorities", load.priorities));
    }
    let rate = |rate| format!("{}/s each", count(rate));
    parts.extend(load.rate.map(rate));
    parts.extend(
        load.variable_rate
            .as_ref()
            .map(|rates| in_turn(rates, rate)),
    );
    parts.extend(
        load.confirm_window
            .map(|window| format!("{window} unconfirmed")),
    );
    parts.extend(
        load.publish_tx_size
            .map(|size| format!("a commit per {size} publishes")),
    );
    let is_limited = load.consumers > 0
        && load.routing != Routing::Unknown
        && load.settlement != Settlement::Requeue;
    let in_flight = load.in_flight.filter(|_| is_limited);
    parts.extend(in_flight.map(|limit| format!("{limit} in flight")));
}

fn describe_consumers(load: &Load, parts: &mut Vec<String>) {
    if load.prefetch > 0 {
        parts.push(format!("prefetch {}", load.prefetch));
    }
    if load.channel_prefetch > 0 {
        parts.push(format!("channel prefetch {}", load.channel_prefetch));
    }
    parts.push(match (load.ack_every, load.settlement) {
        (None, _) => "automatic acks".into(),
        (Some(every), Settlement::Ack) => format!("an ack per {every}"),
        (Some(every), Settlement::Reject) => format!("a nack per {every}"),
        (Some(every), Settlement::Requeue) => format!("a nack with requeue per {every}"),
    });
    parts.extend(
        load.consume_tx_size
            .map(|size| format!("a commit per {size} deliveries")),
    );
    parts.extend(
        load.consumer_rate
            .map(|rate| format!("taking {}/s each", count(rate))),
    );
    if let Some(latencies) = &load.consumer_latency_us {
        parts.push(format!(
            "working on each {}",
            in_turn(latencies, microseconds)
        ));
    }
}

fn in_turn(phases: &Phases, format: impl Fn(f64) -> String) -> String {
    if let [only] = phases.all() {
        return format(only.value);
    }
    let phases = phases.all().iter();
    let phases =
        phases.map(|phase| format!("{} for {} s", format(phase.value), digits(phase.seconds)));
    phases.collect::<Vec<_>>().join(" then ")
}
