//! Verbs about the broker's process: its status, its start and stop, its limits and its maintenance.

use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::PidfdFlags;
use serde_json::{Value, json};

use super::client::Client;
use super::failure::{Result, Status};
use super::output::{Output, Style, items, text};
use super::session::Session;
use super::{done, health};
use crate::client::RABBITMQ_VERSION;
use crate::config::parse_size;

const WATERMARK_EXAMPLES: &str = "\
Examples:
  lepus ctl set_vm_memory_high_watermark 0.5
  lepus ctl set_vm_memory_high_watermark absolute 4GiB";

const DISK_EXAMPLES: &str = "\
Examples:
  lepus ctl set_disk_free_limit 2GB
  lepus ctl set_disk_free_limit mem_relative 1.5";

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Show the broker's version, alarms, memory, disk, totals and listeners
    Status,
    /// Show the cluster's name and nodes
    ClusterStatus,
    /// Print the version of RabbitMQ that Lepus is compatible with
    Version,
    /// Print that version as the running broker gives it
    ServerVersion,
    /// Wait until the broker serves, by default for 10 seconds
    #[command(alias = "wait")]
    AwaitStartup {
        #[arg(hide = true)]
        pid_file: Option<PathBuf>,
        #[arg(long, short = 'P', hide = true)]
        pid: Option<u32>,
    },
    /// Stop the local broker cleanly, and wait until it has exited
    #[command(alias = "shutdown")]
    Stop {
        #[arg(hide = true)]
        pid_file: Option<PathBuf>,
    },
    /// Close all AMQP connections, refuse new ones and pass on the lead of quorum queues, for maintenance
    Drain,
    /// Take connections again after a drain
    Revive,
    /// Rename the cluster
    SetClusterName { name: String },
    /// Set the memory use at which publishers are blocked, until the next start
    #[command(after_help = WATERMARK_EXAMPLES, allow_negative_numbers = true)]
    SetVmMemoryHighWatermark {
        /// FRACTION, or absolute SIZE
        #[arg(required = true, num_args = 1..=2)]
        limit: Vec<String>,
    },
    /// Set the free disk space at which publishers are blocked, until the next start
    #[command(after_help = DISK_EXAMPLES, allow_negative_numbers = true)]
    SetDiskFreeLimit {
        /// SIZE, or mem_relative MULTIPLE
        #[arg(required = true, num_args = 1..=2)]
        limit: Vec<String>,
    },
    /// Confirm that a feature flag, or `all`, is on; in Lepus they always are
    EnableFeatureFlag { name: String },
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        match self {
            Verb::Status => status(ctl),
            Verb::ClusterStatus => cluster_status(ctl),
            Verb::Version => Ok(Output::sentence(RABBITMQ_VERSION)),
            Verb::ServerVersion => Ok(Output::sentence(text(
                &ctl.get(&["overview"])?["rabbitmq_version"],
            ))),
            Verb::AwaitStartup { .. } => ctl
                .persist(Duration::from_secs(10), || ctl.get(&["whoami"]))
                .map(done),
            Verb::Stop { .. } => stop(ctl),
            Verb::Drain => {
                ctl.put(&["node", "maintenance"], json!({}))?;
                Ok(Output::sentence(format!(
                    "Node {} is in maintenance mode, and takes no clients",
                    ctl.node_name()?
                )))
            }
            Verb::Revive => {
                ctl.delete(&["node", "maintenance"])?;
                Ok(Output::sentence(format!(
                    "Node {} is back in regular operating mode",
                    ctl.node_name()?
                )))
            }
            Verb::SetClusterName { name } => {
                ctl.banner(format!("Setting cluster name to {name}"));
                ctl.put(&["cluster-name"], json!({ "name": name }))
                    .map(done)
            }
            Verb::SetVmMemoryHighWatermark { limit } => {
                let body = match limit.as_slice() {
                    [kind, size] if kind == "absolute" => absolute(size),
                    [share] => relative(share, 1.0),
                    _ => Err(Status::Usage.because("expected FRACTION, or absolute SIZE")),
                }?;
                ctl.banner(format!("Setting memory threshold to {}", limit.join(" ")));
                ctl.put(&["node", "memory-watermark"], body).map(done)
            }
            Verb::SetDiskFreeLimit { limit } => {
                let body = match limit.as_slice() {
                    [kind, multiple] if kind == "mem_relative" => relative(multiple, 1000.0),
                    [size] => absolute(size),
                    _ => Err(Status::Usage.because("expected SIZE, or mem_relative MULTIPLE")),
                }?;
                ctl.banner(format!("Setting disk free limit to {}", limit.join(" ")));
                ctl.put(&["node", "disk-limit"], body).map(done)
            }
            Verb::EnableFeatureFlag { name } => {
                let flags = ctl.get(&["feature-flags"])?;
                let is_on = items(&flags)
                    .iter()
                    .any(|flag| flag["name"] == name && flag["state"] == "enabled");
                let lacking =
                    || Status::Usage.because(format!("this broker lacks the feature flag {name}"));
                (is_on || name == "all")
                    .then_some(Output::Nothing)
                    .ok_or_else(lacking)
            }
        }
    }
}

fn absolute(size: &str) -> Result<Value> {
    let bytes = parse_size(size)
        .ok_or_else(|| Status::BadData.because(format!("{size} is not a size, such as 2GB")))?;
    Ok(json!({ "absolute": bytes }))
}

fn relative(number: &str, most: f64) -> Result<Value> {
    let factor = number
        .parse()
        .ok()
        .filter(|factor| (0.0..=most).contains(factor));
    let factor: f64 = factor
        .ok_or_else(|| Status::BadData.because(format!("{number} is not from 0 to {most}")))?;
    Ok(json!({ "relative": factor }))
}

/// Returns once the data directory is free, so that a script can copy it or start another broker on it.
fn stop(ctl: &Session) -> Result<Output> {
    if !matches!(ctl.client, Client::Local { .. }) {
        return Err(
            Status::Usage.because("stop works only on the broker's own host, without --url")
        );
    }
    ctl.banner(format!("Stopping and halting node {}", ctl.node_name()?));
    let process = ctl
        .client
        .local_process()
        .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
    ctl.post(&["node", "stop"], json!({}))?;

    // A broker in another container's PID namespace cannot be watched.
    let Some(process) = process else {
        return Ok(Output::Nothing);
    };
    let timeout = Timespec::try_from(ctl.timeout_or(Duration::from_secs(60))).ok();
    match rustix::event::poll(
        &mut [PollFd::new(&process, PollFlags::IN)],
        timeout.as_ref(),
    ) {
        Ok(1) => Ok(Output::Nothing),
        _ => Err(Status::Unavailable.because("the broker is stopping, but has not yet exited")),
    }
}

fn status(ctl: &Session) -> Result<Output> {
    let (node, overview) = (ctl.node()?, ctl.get(&["overview"])?);
    ctl.banner(format!("Status of node {}", text(&node["name"])));
    let (alarms, listeners) = (health::alarms(&node), health::listeners(&overview));
    let totals = &overview["object_totals"];
    let json = json!({
        "pid": Style::Plain.text(&node["os_pid"]).parse::<u64>().ok(),
        "os": "Linux",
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
            "virtual_host_count": items(&ctl.get(&["vhosts"])?).len(),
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

fn cluster_status(ctl: &Session) -> Result<Output> {
    let (nodes, overview) = (ctl.get(&["nodes"])?, ctl.get(&["overview"])?);
    ctl.banner(format!(
        "Cluster status of node {}",
        text(&overview["node"])
    ));
    let name = |node: &Value| text(&node["name"]).to_owned();
    let all: Vec<String> = items(&nodes).iter().map(name).collect();
    let running: Vec<String> = items(&nodes)
        .iter()
        .filter(|node| node["running"] == true)
        .map(name)
        .collect();
    let alarms: Vec<Value> = items(&nodes).iter().flat_map(health::alarms).collect();
    let drained: Vec<String> = items(&nodes)
        .iter()
        .filter(|node| node["being_drained"] == true)
        .map(name)
        .collect();
    let down: Vec<String> = all
        .iter()
        .filter(|node| !running.contains(node))
        .cloned()
        .collect();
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

fn sections<const N: usize>(sections: [(&str, Vec<String>); N]) -> Vec<String> {
    let section = |(title, lines): (&str, Vec<String>)| {
        let lines = if lines.is_empty() {
            vec!["(none)".to_owned()]
        } else {
            lines
        };
        [String::new(), title.to_owned(), String::new()]
            .into_iter()
            .chain(lines)
    };
    sections.into_iter().flat_map(section).skip(1).collect()
}
