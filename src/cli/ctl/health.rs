//! The checks of `rabbitmq-diagnostics`. One that fails exits with 69, which is what container
//! probes read.

use std::io;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{Result, Status};
use super::output::{Output, Style, items, text};
use super::session::Session;

/// How many queues a failed quorum check names.
const MAX_QUEUES_NAMED: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Check that the broker answers, even if it still waits for its cluster
    Ping,
    /// Say whether the broker is still starting, and what it waits for
    IsBooting,
    /// Check that the broker has finished starting, and that its definitions are current
    #[command(aliases = ["is_running", "node_health_check", "check_if_metadata_store_is_initialized", "check_if_metadata_store_is_initialized_with_data"])]
    CheckRunning,
    /// Check that no node has a memory or disk alarm, or a hung disk
    CheckAlarms,
    /// Check that this node has no memory or disk alarm, and no hung disk
    CheckLocalAlarms,
    /// Check that every listener accepts a connection
    CheckPortConnectivity {
        /// Connect to this host in place of each listener's own address
        #[arg(long)]
        address: Option<String>,
    },
    /// Check that there is a listener on a port
    CheckPortListener { port: u16 },
    /// Check that there is a listener for a protocol, such as amqp, amqps, http or prometheus
    CheckProtocolListener { protocol: String },
    /// Check that every virtual host is running
    CheckVirtualHosts,
    /// Check that no listener's certificate is about to expire
    #[command(
        after_help = "Example:\n  lepus ctl check_certificate_expiration --within 1 --unit months"
    )]
    CheckCertificateExpiration {
        #[arg(long, default_value_t = 4)]
        within: u32,
        #[arg(long, default_value = "weeks", value_parser = ["days", "weeks", "months", "years"])]
        unit: String,
    },
    /// Check that stopping this node would cost no quorum queue its majority
    CheckIfNodeIsQuorumCritical,
    /// Wait until that is so, by default for 120 seconds
    AwaitOnlineQuorumPlusOne,
    /// Wait until this many nodes are running, by default for 300 seconds
    AwaitOnlineNodes { count: usize },
    /// Check that as many nodes are running as target_cluster_size_hint says
    HasReachedTargetClusterSize,
    /// Check that every quorum queue of the vhost has a leader
    CheckForQuorumQueuesWithoutAnElectedLeader {
        /// Only the queues that match this regular expression
        #[arg(default_value = ".*")]
        pattern: String,
        /// In every vhost
        #[arg(long = "across-all-vhosts")]
        across_all_vhosts: bool,
    },
    /// Succeed, since no classic queue has mirrors
    #[command(hide = true, alias = "await_online_synchronized_mirror")]
    CheckIfNodeIsMirrorSyncCritical,
    /// List the alarms in effect
    Alarms,
    /// List the listeners
    Listeners,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        let passed = |sentence: String| Ok(Output::sentence(sentence));
        match self {
            // The cheapest request there is, since a probe may ask every second.
            Verb::Ping => match session.get(&["whoami"]) {
                Err(failure) if !failure.is_starting => Err(failure),
                _ => Ok(Output::sentence("Ping succeeded")),
            },
            Verb::IsBooting => is_booting(session),
            Verb::AwaitOnlineNodes { count } => session
                .retry_while_unavailable(Duration::from_secs(300), || {
                    require_running(session, count)
                }),
            Verb::HasReachedTargetClusterSize => {
                session.get(&["health", "checks", "reached-target-cluster-size"])?;
                passed("Target cluster size has been reached".into())
            }
            Verb::CheckForQuorumQueuesWithoutAnElectedLeader {
                pattern,
                across_all_vhosts,
            } => {
                let mut path = vec!["health", "checks", "quorum-queues-without-elected-leaders"];
                if across_all_vhosts {
                    path.push("all-vhosts");
                } else {
                    path.extend(["vhost", session.vhost()]);
                }
                path.extend(["pattern", &pattern]);
                check_queues(session, &path)?;
                passed("All those quorum queues have an elected leader".into())
            }
            Verb::CheckIfNodeIsMirrorSyncCritical => passed("ok".into()),
            Verb::CheckRunning => {
                session.require_current_definitions()?;
                let name = session.node_name()?;
                passed(format!("Node {name} is fully booted and running"))
            }
            Verb::CheckAlarms => {
                require_no_alarms(&all_alarms(session)?)?;
                passed(format!(
                    "Node {} reported no alarms, local or clusterwide",
                    session.node_name()?
                ))
            }
            Verb::CheckLocalAlarms => {
                let node = match session.node() {
                    Err(failure) if failure.is_starting => return passed(failure.text),
                    node => node?,
                };
                require_no_alarms(&alarms(&node))?;
                passed(format!(
                    "Node {} reported no local alarms",
                    text(&node["name"])
                ))
            }
            Verb::CheckPortConnectivity { address } => {
                let overview = session.get(&["overview"])?;
                let host = address.or(session.client.remote_host());
                let ports = connect_to_all(&listeners(&overview), host.as_deref())?;
                passed(format!("Successfully connected to ports {ports}"))
            }
            Verb::CheckPortListener { port } => find_listener(session, "port", port.into()),
            Verb::CheckProtocolListener { protocol } => {
                find_listener(session, "protocol", protocol_name(&protocol).into())
            }
            Verb::CheckVirtualHosts => {
                session.get(&["health", "checks", "virtual-hosts"])?;
                passed(format!(
                    "Node {} reported all vhosts as running",
                    session.node_name()?
                ))
            }
            Verb::CheckCertificateExpiration { within, unit } => {
                passed(check_certificates(session, within, &unit)?)
            }
            Verb::CheckIfNodeIsQuorumCritical => passed(check_quorums(session)?),
            Verb::AwaitOnlineQuorumPlusOne => passed(
                session
                    .retry_while_unavailable(Duration::from_secs(120), || check_quorums(session))?,
            ),
            Verb::Alarms => {
                let name = session.node_name()?;
                let alarms = all_alarms(session)?;
                let none = format!("Node {name} reported no alarms, local or clusterwide");
                let lines = if alarms.is_empty() {
                    vec![none]
                } else {
                    alarms.iter().map(alarm_line).collect()
                };
                Ok(Output::Report {
                    lines,
                    json: json!({ "result": "ok", "node": name, "alarms": alarms }),
                })
            }
            Verb::Listeners => {
                let overview = session.get(&["overview"])?;
                let listeners = listeners(&overview);
                let json =
                    json!({ "result": "ok", "node": overview["node"], "listeners": listeners });
                Ok(Output::Report {
                    lines: listeners.iter().map(listener_line).collect(),
                    json,
                })
            }
        }
    }
}

/// A node's alarms, in the form that `rabbitmq-diagnostics` gives them.
pub(crate) fn alarms(node: &Value) -> Vec<Value> {
    let flags = [
        ("mem_alarm", "memory"),
        ("disk_free_alarm", "disk"),
        ("disk_stalled", "disk_io"),
    ];
    let mut alarms = Vec::new();
    for (flag, resource) in flags {
        if node[flag] == true {
            alarms.push(json!({
                "type": "resource_limit",
                "resource": resource,
                "node": node["name"],
            }));
        }
    }
    alarms
}

fn all_alarms(session: &Session) -> Result<Vec<Value>> {
    Ok(items(&session.get(&["nodes"])?)
        .iter()
        .flat_map(alarms)
        .collect())
}

fn require_no_alarms(alarms: &[Value]) -> Result<()> {
    let lines: Vec<_> = alarms.iter().map(alarm_line).collect();
    if lines.is_empty() {
        Ok(())
    } else {
        Err(Status::Unavailable.because(lines.join("; ")))
    }
}

pub(crate) fn alarm_line(alarm: &Value) -> String {
    let resource = match text(&alarm["resource"]) {
        "memory" => "Memory",
        "disk_io" => "Hung disk",
        _ => "Free disk space",
    };
    format!("{resource} alarm on node {}", text(&alarm["node"]))
}

/// The listeners of the node that answered, in the form that `rabbitmq-diagnostics` gives them.
pub(crate) fn listeners(overview: &Value) -> Vec<Value> {
    let describe = |listener: &Value| {
        let address = text(&listener["ip_address"]);
        let protocol = text(&listener["protocol"]);
        let purpose = match protocol {
            "amqp" => "AMQP 0-9-1",
            "amqp/ssl" => "AMQP 0-9-1 over TLS",
            "http" => "HTTP API",
            "https" => "HTTP API over TLS (HTTPS)",
            "http/prometheus" => "Prometheus exporter API over HTTP",
            "https/prometheus" => "Prometheus exporter API over TLS (HTTPS)",
            other => other,
        };
        let interface = if address.contains(':') {
            format!("[{address}]")
        } else {
            address.to_owned()
        };
        json!({
            "node": listener["node"],
            "interface": interface,
            "port": listener["port"],
            "protocol": protocol,
            "purpose": purpose,
        })
    };
    items(&overview["listeners"])
        .iter()
        .filter(|listener| listener["node"] == overview["node"])
        .map(describe)
        .collect()
}

pub(crate) fn listener_line(listener: &Value) -> String {
    let [interface, port, protocol, purpose] = ["interface", "port", "protocol", "purpose"]
        .map(|field| Style::Plain.text(&listener[field]));
    format!("Interface: {interface}, port: {port}, protocol: {protocol}, purpose: {purpose}")
}

/// The API's name for a protocol that may have been given by an alias.
fn protocol_name(given: &str) -> String {
    match given.to_ascii_lowercase().as_str() {
        "amqp091" | "amqp0-9-1" | "amqp0_9_1" => "amqp",
        "amqps" => "amqp/ssl",
        "management" | "http_api" | "ui" => "http",
        "prometheus" => "http/prometheus",
        other => other,
    }
    .to_owned()
}

fn find_listener(session: &Session, field: &str, wanted: Value) -> Result<Output> {
    let overview = session.get(&["overview"])?;
    let listeners = listeners(&overview);
    if listeners.iter().any(|listener| listener[field] == wanted) {
        let wanted = Style::Plain.text(&wanted);
        let node = text(&overview["node"]);
        return Ok(Output::sentence(format!(
            "A listener for {field} {wanted} is running on node {node}."
        )));
    }
    let present: Vec<String> = listeners
        .iter()
        .map(|listener| listener[field].to_string())
        .collect();
    Err(Status::Unavailable.because(format!(
        "no listener for {field} {wanted}; there are {}",
        present.join(", ")
    )))
}

/// Connects to each listener, on `host` or else on its own address. Returns the ports as text.
fn connect_to_all(listeners: &[Value], host: Option<&str>) -> Result<String> {
    let mut ports = Vec::new();
    for listener in listeners {
        let host = host.unwrap_or_else(|| own_host(listener));
        let port = listener["port"].as_u64().unwrap_or(0) as u16;
        connect(host, port).map_err(|error| {
            Status::Unavailable.because(format!("cannot connect to port {port} of {host}: {error}"))
        })?;
        ports.push(port.to_string());
    }
    Ok(ports.join(", "))
}

/// Where a listener can be reached from its own machine.
fn own_host(listener: &Value) -> &str {
    let interface = text(&listener["interface"]).trim_matches(['[', ']']);
    let is_wildcard = interface
        .parse()
        .is_ok_and(|ip: IpAddr| ip.is_unspecified());
    if is_wildcard { "localhost" } else { interface }
}

/// Tries each of the host's addresses until one accepts.
fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

fn is_booting(session: &Session) -> Result<Output> {
    let startup = session.startup()?;
    let message = match startup["activity"].as_str() {
        Some(activity) => format!("The node is booting: it is {activity}"),
        None => "The node is fully booted".to_owned(),
    };
    Ok(Output::Report {
        json: json!({ "result": startup["is_booting"], "message": message }),
        lines: vec![message],
    })
}

fn require_running(session: &Session, count: usize) -> Result<Output> {
    let nodes = session.get(&["nodes"])?;
    let running = items(&nodes).iter().filter(|node| node["running"] == true);
    match running.count() {
        found if found >= count => Ok(Output::Nothing),
        found => Err(Status::Unavailable.because(format!("{found} of {count} nodes are running"))),
    }
}

fn check_quorums(session: &Session) -> Result<String> {
    check_queues(session, &["health", "checks", "node-is-quorum-critical"])?;
    let node = session.node_name()?;
    Ok(format!(
        "Node {node} reported no queues with minimum quorum"
    ))
}

/// Runs a check of the API whose failure lists queues.
fn check_queues(session: &Session, path: &[&str]) -> Result<()> {
    let response = session.send_raw(Request::new(Method::GET, path))?;
    let answer = response.body_or_null();
    let Err(failure) = response.json() else {
        return Ok(());
    };
    let named_queues: Vec<&str> = items(&answer["queues"])
        .iter()
        .take(MAX_QUEUES_NAMED)
        .map(|queue| text(&queue["readable_name"]))
        .collect();
    if named_queues.is_empty() {
        return Err(failure);
    }
    let reason = format!("{}, such as {}", failure.text, named_queues.join(", "));
    Err(failure.status.because(reason))
}

fn check_certificates(session: &Session, within: u32, unit: &str) -> Result<String> {
    let path = [
        "health",
        "checks",
        "certificate-expiration",
        &within.to_string(),
        unit,
    ];
    let response = session.send_raw(Request::new(Method::GET, &path))?;
    if response.status != StatusCode::SERVICE_UNAVAILABLE {
        response.json()?;
        return Ok(format!(
            "No certificates are expiring within {within} {unit}."
        ));
    }
    let answer = response.body_or_null();
    let mut expiring = Vec::new();
    for listener in items(&answer["expired"]) {
        for setting in ["certfile", "cacertfile"] {
            let dates = &listener[format!("{setting}_expires_on")];
            // The field is one date, or a list of them.
            if let Some(date) = items(dates).first().unwrap_or(dates).as_str() {
                let file = text(&listener[setting]);
                expiring.push(format!("{file} (port {}) on {date}", listener["port"]));
            }
        }
    }
    Err(Status::Unavailable.because(format!(
        "certificates expire within {within} {unit}: {}",
        expiring.join("; ")
    )))
}
