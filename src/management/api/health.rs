//! Health checks. One that passes answers 200, and one that fails answers 503 with a reason.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::cluster::Member;
use crate::definitions::commands::one_of;
use crate::management::format::counted;
use crate::management::lease::has_lease;
use crate::management::nodes::majority_of;

const DISK_IO: &str = "disk I/O";

/// Also stands for the checks of a vhost, with which nothing else can be wrong on a node that answers.
pub(crate) async fn definitions_current(call: ApiRequest) -> Reply {
    let fault = stale(&call);
    if fault.is_none() {
        call.scope()?;
    }
    verdict(fault, json!({}))
}

pub(crate) async fn cluster_alarms(call: ApiRequest) -> Reply {
    alarms(call.nodes.running())
}

pub(crate) async fn local_alarms(call: ApiRequest) -> Reply {
    alarms([call.nodes.me()].into_iter())
}

/// Whether stopping this node would take the majority from a quorum queue, or from the cluster's definitions.
pub(crate) async fn quorum_critical(call: ApiRequest) -> Reply {
    let nodes = &call.nodes;
    if nodes.is_lone() {
        return verdict(None, json!({}));
    }
    let critical = call.queues_at_minimum_quorum().await;
    let is_needed = nodes.running().count() <= majority_of(nodes.all().len());
    let visible = critical.iter().filter(|queue| call.caller.may_enter(&queue.vhost)).map(|queue| {
        let readable = format!("queue '{}' in vhost '{}'", queue.name, queue.vhost);
        json!({ "name": queue.name, "virtual_host": queue.vhost, "readable_name": readable, "type": "quorum" })
    });
    let reason = match (critical.len() as u64, is_needed) {
        (0, false) => return verdict(None, json!({})),
        (0, true) => "without this node, the cluster would have no majority".into(),
        (count, _) => format!(
            "without this node, {} would have no majority",
            counted(count, "quorum queue")
        ),
    };
    verdict(
        Some(&reason),
        json!({ "queues": Value::from_iter(visible) }),
    )
}

fn alarms<'a>(nodes: impl Iterator<Item = &'a Member>) -> Reply {
    let of_node = |Member { name, stats, .. }: &'a Member| {
        let alarms = [
            (stats.memory_alarm, "memory"),
            (stats.disk_alarm, "disk space"),
            (stats.disk_stalled_millis > 0, DISK_IO),
        ]
        .into_iter();
        alarms
            .filter(|&(is_raised, _)| is_raised)
            .map(move |(_, resource)| json!({ "node": name, "resource": resource }))
    };
    let raised: Vec<_> = nodes.flat_map(of_node).collect();
    if raised.is_empty() {
        return verdict(None, json!({}));
    }
    let reason = if raised.iter().all(|alarm| alarm["resource"] == DISK_IO) {
        "a disk is not answering"
    } else {
        "a resource alarm is blocking publishers"
    };
    verdict(Some(reason), json!({ "alarms": raised }))
}

pub(crate) async fn in_service(call: ApiRequest) -> Reply {
    let fault = drained(&call).or(disk_stalled(&call)).or(stale(&call));
    verdict(fault, json!({}))
}

pub(crate) async fn below_connection_limit(call: ApiRequest) -> Reply {
    verdict(at_limit(&call), json!({}))
}

pub(crate) async fn ready(call: ApiRequest) -> Reply {
    let is_deaf = !call
        .context
        .listeners()
        .iter()
        .any(|listener| listener.protocol.starts_with("amqp"));
    verdict(
        drained(&call)
            .or(disk_stalled(&call))
            .or(stale(&call))
            .or(at_limit(&call))
            .or(is_deaf.then_some("the node has no AMQP listener")),
        json!({}),
    )
}

pub(crate) async fn port_listener(call: ApiRequest) -> Reply {
    let port: u16 = call
        .part("port")
        .parse()
        .map_err(|_| one_of("port", "a number up to 65535", call.part("port")))?;
    let ports: Vec<_> = call
        .context
        .listeners()
        .iter()
        .map(|listener| listener.address.port())
        .collect();
    match ports.contains(&port) {
        true => verdict(None, json!({ "port": port })),
        false => verdict(
            Some("No active listener"),
            json!({ "missing": port, "ports": ports }),
        ),
    }
}

pub(crate) async fn protocol_listener(call: ApiRequest) -> Reply {
    let active: Vec<_> = call
        .context
        .listeners()
        .iter()
        .map(|listener| listener.protocol)
        .collect();
    let asked = call.part("protocols").to_ascii_lowercase();
    let missing: Vec<_> = asked
        .split(',')
        .map(protocol_name)
        .filter(|protocol| !active.contains(protocol))
        .collect();
    match missing.is_empty() {
        true => verdict(None, json!({ "protocols": active })),
        false => verdict(
            Some("No active listener"),
            json!({ "missing": missing, "protocols": active }),
        ),
    }
}

pub(crate) async fn certificate_expiration(call: ApiRequest) -> Reply {
    let count: u32 = call
        .part("count")
        .parse()
        .map_err(|_| one_of("within", "a whole number", call.part("count")))?;
    let unit_days = match call.part("unit").to_ascii_lowercase().as_str() {
        "days" => 1,
        "weeks" => 7,
        "months" => 30,
        "years" => 365,
        other => return Err(one_of("unit", "days, weeks, months or years", other).into()),
    };
    let within = SignedDuration::from_hours(i64::from(count) * unit_days * 24);
    let mut expiring = Vec::new();
    for listener in call.context.listeners() {
        let expiries = listener
            .certificates
            .iter()
            .flat_map(|certificates| certificates.expiries());
        for expiry in
            expiries.filter(|expiry| Timestamp::now().duration_until(expiry.expires_on) < within)
        {
            expiring.push(json!({
                "node": call.context.config().node_name,
                "protocol": listener.protocol,
                "interface": listener.address.ip(),
                "port": listener.address.port(),
                expiry.setting: expiry.file.to_string_lossy(),
                format!("{}_expires_on", expiry.setting): [expiry.expires_on.to_string()],
            }));
        }
    }
    match expiring.is_empty() {
        true => verdict(None, json!({})),
        false => verdict(
            Some("a certificate expires within that time"),
            json!({ "expired": expiring }),
        ),
    }
}

fn drained(call: &ApiRequest) -> Option<&'static str> {
    call.context
        .node_state
        .is_drained()
        .then_some("the node is under maintenance")
}

fn disk_stalled(call: &ApiRequest) -> Option<&'static str> {
    let is_stalled = call.nodes.me().stats.disk_stalled_millis > 0;
    is_stalled.then_some("the node's disk is not answering")
}

fn stale(call: &ApiRequest) -> Option<&'static str> {
    (!has_lease(&call.context.node_state)).then_some(
        "the node cannot reach a majority of the cluster, or lags behind it: its definitions may be out of date",
    )
}

fn at_limit(call: &ApiRequest) -> Option<&'static str> {
    let open = call.context.node_state.server.connections.taken();
    call.context
        .config()
        .amqp
        .connection_max
        .filter(|&limit| open >= limit)
        .map(|_| "the node has reached connection_max")
}

fn protocol_name(alias: &str) -> &str {
    match alias.trim() {
        "amqp091" | "amqp0-9-1" | "amqp0.9.1" | "amqp0_9_1" => "amqp",
        "amqps" => "amqp/ssl",
        "management" | "management_ui" | "ui" | "http_api" => "http",
        "prometheus" => "http/prometheus",
        name => name,
    }
}

fn verdict(fault: Option<&str>, mut details: Value) -> Reply {
    details["status"] = if fault.is_some() { "failed" } else { "ok" }.into();
    let Some(reason) = fault else {
        return request::json(details);
    };
    details["reason"] = reason.into();
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(details)).into_response())
}
