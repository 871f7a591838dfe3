//! Health checks. One that passes responds with 200, and one that fails with 503 and a reason.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::catalog::{Pattern, QueueDef};
use crate::cluster::Member;
use crate::cluster::links::LinkListener;
use crate::definitions::commands::one_of;
use crate::management::access::lease::has_lease;
use crate::management::cluster::nodes::{Availability, Nodes, majority_of};
use crate::management::format::counted;
use crate::management::operations::{queues, replicas};
use crate::management::{ManagementState, Result};
use crate::shard::Listener;

const DISK_IO: &str = "disk I/O";
const NO_LISTENER: &str = "No active listener";

/// Looks for one fault of this node, and describes it if it is there.
type FaultCheck = fn(&ManagementState) -> Option<&'static str>;

/// Also serves RabbitMQ's checks of a vhost. A vhost cannot fail by itself in Lepus.
pub(super) async fn definitions_current(request: ApiRequest) -> Reply {
    // Without the lease, the node cannot tell whether the vhost exists.
    if let Some(fault) = stale_definitions(&request.state) {
        return failed(fault, json!({}));
    }
    if let Some(vhost) = request.optional_param("vhost") {
        request.vhost(vhost)?;
    }
    passed(json!({}))
}

pub(super) async fn node_running(request: ApiRequest) -> Reply {
    let mut running = request.nodes.running();
    if running.any(|node| *node.name == *request.param("name")) {
        return passed(json!({}));
    }
    failed("no node of that name is within reach", json!({}))
}

pub(super) fn in_service(state: &ManagementState) -> Reply {
    check_all(state, &[drained, disk_stalled, stale_definitions])
}

pub(super) async fn below_connection_limit(request: ApiRequest) -> Reply {
    check_all(&request.state, &[at_connection_limit])
}

pub(super) fn ready(state: &ManagementState) -> Reply {
    let checks: [FaultCheck; 5] = [
        drained,
        disk_stalled,
        stale_definitions,
        at_connection_limit,
        no_amqp_listener,
    ];
    check_all(state, &checks)
}

pub(super) fn target_cluster_size(state: &ManagementState) -> Reply {
    check_all(state, &[too_few_nodes])
}

pub(super) async fn leaders_elected(request: ApiRequest) -> Reply {
    let pattern = Pattern::new(request.optional_param("pattern").unwrap_or_default())?;
    let mut leaderless = queues::list(&request, request.optional_param("vhost"))?;
    leaderless.retain(|queue| {
        request.nodes.availability(queue) == Availability::Minority
            && pattern.matches(queue.name.as_bytes())
    });
    if leaderless.is_empty() {
        return passed(json!({}));
    }
    let named = leaderless.iter().map(|queue| describe_quorum_queue(queue));
    failed(
        "some quorum queues have no leader",
        json!({ "queues": Value::from_iter(named) }),
    )
}

pub(super) async fn cluster_alarms(request: ApiRequest) -> Reply {
    check_alarms(request.nodes.running())
}

pub(super) async fn local_alarms(request: ApiRequest) -> Reply {
    check_alarms([request.nodes.me()])
}

/// Fails if stopping this node would take the majority from a quorum queue or from the catalog.
pub(super) async fn quorum_critical(request: ApiRequest) -> Reply {
    let nodes = &request.nodes;
    if nodes.is_lone() {
        return passed(json!({}));
    }
    let critical = replicas::at_minimum_quorum(&request).await;
    let reason = if !critical.is_empty() {
        let queues = counted(critical.len() as u64, "quorum queue");
        format!("without this node, {queues} would have no majority")
    } else if nodes.running().count() <= majority_of(nodes.all().len()) {
        "without this node, the cluster would have no majority".into()
    } else {
        return passed(json!({}));
    };
    // All critical queues are counted, but only those in the caller's vhosts are named.
    let visible = critical
        .iter()
        .filter(|queue| request.caller.may_view_vhost(&queue.vhost))
        .map(|queue| describe_quorum_queue(queue));
    failed(&reason, json!({ "queues": Value::from_iter(visible) }))
}

fn describe_quorum_queue(queue: &QueueDef) -> Value {
    json!({
        "name": queue.name,
        "virtual_host": queue.vhost,
        "readable_name": format!("queue '{}' in vhost '{}'", queue.name, queue.vhost),
        "type": "quorum",
    })
}

pub(super) async fn port_listener(request: ApiRequest) -> Reply {
    let text = request.param("port");
    let port: u16 = text
        .parse()
        .map_err(|_| one_of("port", "a number up to 65535", text))?;
    let listeners = open_listeners(&request.state);
    let ports: Vec<_> = listeners.map(|listener| listener.address.port()).collect();
    if ports.contains(&port) {
        passed(json!({ "port": port }))
    } else {
        failed(NO_LISTENER, json!({ "missing": port, "ports": ports }))
    }
}

pub(super) async fn protocol_listener(request: ApiRequest) -> Reply {
    let listeners = open_listeners(&request.state);
    let active: Vec<_> = listeners.map(|listener| listener.protocol).collect();
    let asked = request.param("protocols").to_ascii_lowercase();
    let missing: Vec<_> = asked
        .split(',')
        .map(canonical_protocol)
        .filter(|protocol| !active.contains(protocol))
        .collect();
    if missing.is_empty() {
        passed(json!({ "protocols": active }))
    } else {
        let details = json!({ "missing": missing, "protocols": active });
        failed(NO_LISTENER, details)
    }
}

/// Fails if a listener's certificate expires within the period that the path gives.
pub(super) async fn certificates(request: ApiRequest) -> Reply {
    let period = parse_period(request.param("count"), request.param("unit"))?;
    let mut expiring = Vec::new();
    for listener in request.state.listeners() {
        let Some(certificates) = &listener.certificates else {
            continue;
        };
        for expiry in certificates.expiries() {
            if Timestamp::now().duration_until(expiry.expires_on) < period {
                expiring.push(json!({
                    "node": request.config().node_name,
                    "protocol": listener.protocol,
                    "interface": listener.address.ip(),
                    "port": listener.address.port(),
                    expiry.setting: expiry.file.to_string_lossy(),
                    format!("{}_expires_on", expiry.setting): [expiry.expires_on.to_string()],
                }));
            }
        }
    }
    if expiring.is_empty() {
        passed(json!({}))
    } else {
        let details = json!({ "expired": expiring });
        failed("a certificate expires within that time", details)
    }
}

fn parse_period(count: &str, unit: &str) -> Result<SignedDuration> {
    let count: u32 = count
        .parse()
        .map_err(|_| one_of("within", "a whole number", count))?;
    let unit_days = match unit.to_ascii_lowercase().as_str() {
        "days" => 1,
        "weeks" => 7,
        "months" => 30,
        "years" => 365,
        other => return Err(one_of("unit", "days, weeks, months or years", other).into()),
    };
    let days = i64::from(count) * unit_days;
    Ok(SignedDuration::from_hours(days * 24))
}

/// Maps the aliases that RabbitMQ accepts to the names that listeners have.
fn canonical_protocol(alias: &str) -> &str {
    match alias.trim() {
        "amqp091" | "amqp0-9-1" | "amqp0.9.1" | "amqp0_9_1" => "amqp",
        "amqps" => "amqp/ssl",
        "management" | "management_ui" | "ui" | "http_api" => "http",
        "prometheus" => "http/prometheus",
        name => name,
    }
}

fn check_alarms<'a>(nodes: impl IntoIterator<Item = &'a Member>) -> Reply {
    let mut raised = Vec::new();
    for node in nodes {
        let alarms = [
            ("memory", node.stats.memory_alarm),
            ("disk space", node.stats.disk_alarm),
            (DISK_IO, node.stats.disk_stalled_millis > 0),
        ];
        for (resource, is_raised) in alarms {
            if is_raised {
                raised.push(json!({ "node": node.name, "resource": resource }));
            }
        }
    }
    if raised.is_empty() {
        return passed(json!({}));
    }
    let reason = if raised.iter().all(|alarm| alarm["resource"] == DISK_IO) {
        "a disk is not answering"
    } else {
        "a resource alarm is blocking publishers"
    };
    failed(reason, json!({ "alarms": raised }))
}

/// Fails with the first fault that is found.
fn check_all(state: &ManagementState, checks: &[FaultCheck]) -> Reply {
    match checks.iter().find_map(|check| check(state)) {
        Some(fault) => failed(fault, json!({})),
        None => passed(json!({})),
    }
}

fn drained(state: &ManagementState) -> Option<&'static str> {
    let is_drained = state.node_state.is_drained();
    is_drained.then_some("the node is under maintenance")
}

fn disk_stalled(state: &ManagementState) -> Option<&'static str> {
    let is_stalled = state.node_state.stats().disk_stalled_millis > 0;
    is_stalled.then_some("the node's disk is not answering")
}

fn stale_definitions(state: &ManagementState) -> Option<&'static str> {
    let is_stale = !has_lease(&state.node_state);
    is_stale.then_some(
        "the node cannot reach a majority of the cluster, or lags behind it: its definitions may \
         be out of date",
    )
}

fn at_connection_limit(state: &ManagementState) -> Option<&'static str> {
    let limit = state.config().amqp.connection_max?;
    let is_at_limit = state.node_state.server.connections.taken() >= limit;
    is_at_limit.then_some("the node has reached connection_max")
}

fn no_amqp_listener(state: &ManagementState) -> Option<&'static str> {
    let has_none = !open_listeners(state).any(|listener| listener.protocol.starts_with("amqp"));
    has_none.then_some("the node has no AMQP listener")
}

fn too_few_nodes(state: &ManagementState) -> Option<&'static str> {
    let running_count = Nodes::of(&state.node_state).running().count();
    let is_complete = state.config().clustering.is_complete(running_count);
    (!is_complete).then_some("fewer nodes are running than target_cluster_size_hint says")
}

fn open_listeners(state: &ManagementState) -> impl Iterator<Item = &Listener> {
    state
        .listeners()
        .iter()
        .filter(|listener| listener.is_open())
}

fn passed(mut details: Value) -> Reply {
    details["status"] = "ok".into();
    response::json(details)
}

fn failed(reason: &str, mut details: Value) -> Reply {
    details["status"] = "failed".into();
    details["reason"] = reason.into();
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(details)).into_response())
}
