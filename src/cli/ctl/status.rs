//! The reports of `status` and `cluster_status`, with rabbitmqctl's headings and JSON keys.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::failure::Result;
use super::health;
use super::output::{Output, Style, items, text};
use super::session::Session;

pub(super) fn node_status(session: &Session) -> Result<Output> {
    let node = match session.node() {
        Err(failure) if failure.is_starting => return startup_status(session),
        node => node?,
    };
    let overview = session.get(&["overview"])?;
    session.banner(format!("Status of node {}", text(&node["name"])));
    let alarms = health::alarms(&node);
    let listeners = health::listeners(&overview);
    let totals = &overview["object_totals"];
    let json = json!({
        "pid": Style::Plain.text(&node["os_pid"]).parse::<u64>().ok(),
        "os": "Linux",
        "is_booting": false,
        "uptime": node["uptime"].as_u64().unwrap_or(0) / 1000,
        "is_under_maintenance": node["being_drained"] == true,
        "lepus_version": overview["lepus_version"],
        "rabbitmq_version": overview["rabbitmq_version"],
        "data_directory": node["db_dir"],
        "alarms": alarms,
        "memory": { "total": { "rss": node["mem_used"] } },
        "vm_memory_high_watermark_limit": node["mem_limit"],
        "file_descriptors": { "total_used": node["fd_used"], "total_limit": node["fd_total"] },
        "disk_free": node["disk_free"],
        "disk_free_limit": node["disk_free_limit"],
        "totals": {
            "connection_count": totals["connections"],
            "queue_count": totals["queues"],
            "virtual_host_count": items(&session.get(&["vhosts"])?).len(),
        },
        "listeners": listeners,
    });

    let fact = |label: &str, value: &Value| format!("{label}: {}", Style::Plain.text(value));
    let size = |label: &str, bytes: &Value| {
        format!("{label}: {:.4} gb", bytes.as_f64().unwrap_or(0.0) / 1e9)
    };
    let runtime = vec![
        fact("OS PID", &json["pid"]),
        fact("Uptime (seconds)", &json["uptime"]),
        fact("Is under maintenance?", &json["is_under_maintenance"]),
        fact("Lepus version", &json["lepus_version"]),
        fact("RabbitMQ version", &json["rabbitmq_version"]),
        fact("Node name", &node["name"]),
        fact("Node data directory", &json["data_directory"]),
    ];
    let memory = vec![
        size("Total memory used", &node["mem_used"]),
        size("Memory high watermark", &node["mem_limit"]),
    ];
    let disk = vec![
        size("Low free disk space watermark", &node["disk_free_limit"]),
        size("Free disk space", &node["disk_free"]),
    ];
    let totals = vec![
        fact("Connection count", &totals["connections"]),
        fact("Queue count", &totals["queues"]),
        fact("Virtual host count", &json["totals"]["virtual_host_count"]),
    ];
    let lines = sections([
        ("Runtime", runtime),
        ("Alarms", alarms.iter().map(health::alarm_line).collect()),
        ("Memory", memory),
        ("Free Disk Space", disk),
        ("Totals", totals),
        (
            "Listeners",
            listeners.iter().map(health::listener_line).collect(),
        ),
    ]);
    Ok(Output::Report { lines, json })
}

fn startup_status(session: &Session) -> Result<Output> {
    let startup = session.startup()?;
    if startup["is_booting"] == false {
        return node_status(session);
    }
    let name = startup["name"].as_str().unwrap_or("at that URL");
    session.banner(format!("Status of node {name}"));
    let activity = text(&startup["activity"]);
    let lines = sections([("Startup", vec![format!("The node is {activity}")])]);
    let json = json!({
        "pid": startup["os_pid"],
        "os": "Linux",
        "is_booting": true,
        "activity": activity,
    });
    Ok(Output::Report { lines, json })
}

/// The parts of the node's memory, the largest first.
pub(super) fn memory_breakdown(session: &Session, unit: &str) -> Result<Output> {
    let name = session.node_name()?;
    session.banner(format!("Reporting memory breakdown on node {name}"));
    let memory = session.get(&["nodes", &name, "memory"])?["memory"].take();
    let total_bytes = memory["total"]["rss"].as_f64().unwrap_or(0.0).max(1.0);
    let fields = memory.as_object().into_iter().flatten();
    let mut parts: Vec<_> = fields
        .filter_map(|(part, bytes)| Some((part, bytes.as_u64()?)))
        .collect();
    parts.sort_by_key(|&(_, bytes)| Reverse(bytes));

    let mut lines = Vec::new();
    let mut json = json!({});
    for (part, bytes) in parts {
        let percentage = (bytes as f64 / total_bytes * 10_000.0).round() / 100.0;
        let amount = match unit {
            "bytes" => bytes.to_string(),
            "mb" | "megabytes" => format!("{:.4}", bytes as f64 / 1e6),
            _ => format!("{:.4}", bytes as f64 / 1e9),
        };
        lines.push(format!("{part}: {amount} {unit} ({percentage}%)"));
        json[part] = json!({ "bytes": bytes, "percentage": percentage });
    }
    Ok(Output::Report { lines, json })
}

pub(super) fn cluster_status(session: &Session) -> Result<Output> {
    let nodes = session.get(&["nodes"])?;
    let overview = session.get(&["overview"])?;
    session.banner(format!(
        "Cluster status of node {}",
        text(&overview["node"])
    ));
    let nodes = items(&nodes);
    let all = names_where(nodes, |_| true);
    let running = names_where(nodes, |node| node["running"] == true);
    let down = names_where(nodes, |node| node["running"] != true);
    let drained = names_where(nodes, |node| node["being_drained"] == true);
    let alarms: Vec<Value> = nodes.iter().flat_map(health::alarms).collect();
    let json = json!({
        "cluster_name": overview["cluster_name"],
        "disk_nodes": all,
        "running_nodes": running,
        "alarms": alarms,
        "partitions": {},
        "drained_nodes": drained,
    });
    let lines = sections([
        (
            "Basics",
            vec![format!("Cluster name: {}", text(&overview["cluster_name"]))],
        ),
        ("Disk Nodes", all),
        ("Running Nodes", running),
        ("Nodes Out of Reach", down),
        ("Nodes Under Maintenance", drained),
        ("Alarms", alarms.iter().map(health::alarm_line).collect()),
    ]);
    Ok(Output::Report { lines, json })
}

fn names_where(nodes: &[Value], is_wanted: fn(&Value) -> bool) -> Vec<String> {
    let wanted = nodes.iter().filter(|node| is_wanted(node));
    wanted.map(|node| text(&node["name"]).to_owned()).collect()
}

/// Lays out titled sections, with a blank line before and after each title.
fn sections<const N: usize>(sections: [(&str, Vec<String>); N]) -> Vec<String> {
    let mut lines = Vec::new();
    for (title, body) in sections {
        if !lines.is_empty() {
            lines.push(String::new());
        }
        lines.push(title.to_owned());
        lines.push(String::new());
        if body.is_empty() {
            lines.push("(none)".to_owned());
        }
        lines.extend(body);
    }
    lines
}
