//! Verbs about the broker's process: its start and stop, its limits and its maintenance.

use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::PidfdFlags;
use serde_json::{Value, json};

use super::failure::{Result, Status};
use super::output::{Output, items, text};
use super::session::Session;
use super::status::{cluster_status, memory_breakdown, node_status};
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
    /// Show what the broker's memory is used for
    MemoryBreakdown {
        #[arg(long, default_value = "gb", value_parser = ["bytes", "mb", "megabytes", "gb", "gigabytes"])]
        unit: String,
    },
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
    /// Close the AMQP ports and all their connections, and pass on the lead of quorum queues, for
    /// maintenance
    Drain,
    /// Take connections again after a drain
    Revive,
    /// Close the AMQP ports, and keep the clients that are connected
    SuspendListeners,
    /// Open the AMQP ports again
    ResumeListeners,
    /// Set the level of the log, until the next start
    SetLogLevel {
        /// debug, info, warning, error, critical or none
        level: String,
    },
    /// Open the log file again, after another program has renamed it
    RotateLogs,
    /// Forget the logins and permissions that this node's cache backend has remembered
    ClearAuthBackendCache,
    /// List the features that RabbitMQ has deprecated, and whether Lepus permits them
    ListDeprecatedFeatures,
    /// Succeed, since nothing that a client uses is about to be removed from Lepus
    #[command(hide = true)]
    CheckIfAnyDeprecatedFeaturesAreUsed,
    /// Print the path of the log file
    LogLocation,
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
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::Status => node_status(session),
            Verb::ClusterStatus => cluster_status(session),
            Verb::MemoryBreakdown { unit } => memory_breakdown(session, &unit),
            Verb::Version => Ok(Output::sentence(RABBITMQ_VERSION)),
            Verb::ServerVersion => {
                let overview = session.get(&["overview"])?;
                Ok(Output::sentence(text(&overview["rabbitmq_version"])))
            }
            Verb::AwaitStartup { .. } => {
                session.retry_while_unavailable(Duration::from_secs(10), || {
                    session.get(&["whoami"])
                })?;
                Ok(Output::Nothing)
            }
            Verb::Stop { .. } => stop(session),
            Verb::Drain => {
                session.put(&["node", "maintenance"], json!({}))?;
                Ok(Output::sentence(format!(
                    "Node {} is in maintenance mode, and takes no clients",
                    session.node_name()?
                )))
            }
            Verb::Revive => {
                session.delete(&["node", "maintenance"])?;
                Ok(Output::sentence(format!(
                    "Node {} is back in regular operating mode",
                    session.node_name()?
                )))
            }
            Verb::SuspendListeners => {
                session.banner("Suspending the client listeners");
                session.delete(&["node", "listeners"])?;
                Ok(Output::Nothing)
            }
            Verb::ResumeListeners => {
                session.banner("Resuming the client listeners");
                session.put(&["node", "listeners"], json!({}))?;
                Ok(Output::Nothing)
            }
            Verb::SetLogLevel { level } => {
                session.banner(format!("Setting log level to \"{level}\""));
                session.put(&["node", "log-level"], json!({ "level": level }))?;
                Ok(Output::Nothing)
            }
            Verb::RotateLogs => {
                session.banner("Opening the log file again");
                session.post(&["node", "reopen-log"], json!({}))?;
                Ok(Output::Nothing)
            }
            Verb::ClearAuthBackendCache => {
                session.delete(&["node", "auth-cache"])?;
                Ok(Output::Nothing)
            }
            Verb::ListDeprecatedFeatures => {
                session.banner("Listing deprecated features");
                let columns = ["name", "deprecation_phase"].map(super::output::column);
                Ok(Output::table(
                    &session.get(&["deprecated-features"])?,
                    &columns,
                ))
            }
            Verb::CheckIfAnyDeprecatedFeaturesAreUsed => {
                session.get(&["deprecated-features", "used"])?;
                Ok(Output::sentence(
                    "Cluster reported no deprecated features in use",
                ))
            }
            Verb::LogLocation => Ok(Output::sentence(text(&session.node()?["log_files"][0]))),
            Verb::SetClusterName { name } => {
                session.banner(format!("Setting cluster name to {name}"));
                session.put(&["cluster-name"], json!({ "name": name }))?;
                Ok(Output::Nothing)
            }
            Verb::SetVmMemoryHighWatermark { limit } => {
                let body = match limit.as_slice() {
                    [kind, size] if kind == "absolute" => absolute_limit(size),
                    [share] => relative_limit(share, 1.0),
                    _ => Err(Status::Usage.because("expected FRACTION, or absolute SIZE")),
                }?;
                session.banner(format!("Setting memory threshold to {}", limit.join(" ")));
                session.put(&["node", "memory-watermark"], body)?;
                Ok(Output::Nothing)
            }
            Verb::SetDiskFreeLimit { limit } => {
                let body = match limit.as_slice() {
                    [kind, multiple] if kind == "mem_relative" => relative_limit(multiple, 1000.0),
                    [size] => absolute_limit(size),
                    _ => Err(Status::Usage.because("expected SIZE, or mem_relative MULTIPLE")),
                }?;
                session.banner(format!("Setting disk free limit to {}", limit.join(" ")));
                session.put(&["node", "disk-limit"], body)?;
                Ok(Output::Nothing)
            }
            Verb::EnableFeatureFlag { name } => {
                let flags = session.get(&["feature-flags"])?;
                let is_on = items(&flags)
                    .iter()
                    .any(|flag| flag["name"] == name && flag["state"] == "enabled");
                if is_on || name == "all" {
                    Ok(Output::Nothing)
                } else {
                    Err(Status::Usage.because(format!("this broker lacks the feature flag {name}")))
                }
            }
        }
    }
}

fn absolute_limit(size: &str) -> Result<Value> {
    let bytes = parse_size(size)
        .ok_or_else(|| Status::BadData.because(format!("{size} is not a size, such as 2GB")))?;
    Ok(json!({ "absolute": bytes }))
}

fn relative_limit(number: &str, max: f64) -> Result<Value> {
    match number.parse::<f64>() {
        Ok(factor) if (0.0..=max).contains(&factor) => Ok(json!({ "relative": factor })),
        _ => Err(Status::BadData.because(format!("{number} is not from 0 to {max}"))),
    }
}

/// Returns once the data directory is free, so that a script can copy it or start another broker on
/// it.
fn stop(session: &Session) -> Result<Output> {
    if !session.client.is_local() {
        return Err(
            Status::Usage.because("stop works only on the broker's own host, without --url")
        );
    }
    session.banner(format!(
        "Stopping and halting node {}",
        session.node_name()?
    ));
    // Opened before the stop, while the process id is certain to be the broker's.
    let process = session
        .client
        .local_process()
        .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
    session.post(&["node", "stop"], json!({}))?;

    // A broker in another container's PID namespace cannot be watched.
    let Some(process) = process else {
        return Ok(Output::Nothing);
    };
    let timeout = Timespec::try_from(session.timeout_or(Duration::from_secs(60))).ok();
    let mut exit = [PollFd::new(&process, PollFlags::IN)];
    match rustix::event::poll(&mut exit, timeout.as_ref()) {
        Ok(1) => Ok(Output::Nothing),
        _ => Err(Status::Unavailable.because("the broker is stopping, but has not yet exited")),
    }
}
