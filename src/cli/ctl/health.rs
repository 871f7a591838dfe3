//! The checks of `rabbitmq-diagnostics`. One that fails exits with 69, which is what container probes read.

use std::io;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{Result, Status};
use super::output::{Output, Style, items, text};
use super::session::Session;

const QUEUES_NAMED: usize = 10;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Check that the broker answers
    Ping,
    /// Check that the broker has finished starting, and that its definitions are current
    #[command(aliases = ["is_running", "node_health_check"])]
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
    /// List the alarms in effect
    Alarms,
    /// List the listeners
    Listeners,
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        let passed = |sentence: String| Ok(Output::sentence(sentence));
        match self {
            // The cheapest request there is, since a probe may ask every second.
            Verb::Ping => ctl
                .get(&["whoami"])
                .map(|_| Output::sentence("Ping succeeded")),
            Verb::CheckRunning => {
                ctl.require_current_definitions()?;
                let name = ctl.node_name()?;
                passed(format!("Node {name} is fully booted and running"))
            }
            Verb::CheckAlarms => {
                refuse_alarms(&all_alarms(ctl)?)?;
                passed(format!(
                    "Node {} reported no alarms, local or clusterwide",
                    ctl.node_name()?
                ))
            }
            Verb::CheckLocalAlarms => {
                let node = ctl.node()?;
                refuse_alarms(&alarms(&node))?;
                passed(format!(
                    "Node {} reported no local alarms",
                    text(&node["name"])
                ))
            }
            Verb::CheckPortConnectivity { address } => {
                let ports = connect_to_all(
                    &listeners(&ctl.get(&["overview"])?),
                    address.or(ctl.client.remote_host()),
                )?;
                passed(format!("Successfully connected to ports {ports}"))
            }
            Verb::CheckPortListener { port } => find_listener(ctl, "port", port.into()),
            Verb::CheckProtocolListener { protocol } => {
                find_listener(ctl, "protocol", protocol_name(&protocol).into())
            }
            Verb::CheckVirtualHosts => {
                ctl.get(&["health", "checks", "virtual-hosts"])?;
                passed(format!(
                    "Node {} reported all vhosts as running",
                    ctl.node_name()?
                ))
            }
            Verb::CheckCertificateExpiration { within, unit } => {
                passed(check_certificates(ctl, within, &unit)?)
            }
            Verb::CheckIfNodeIsQuorumCritical => passed(check_quorums(ctl)?),
            Verb::AwaitOnlineQuorumPlusOne => {
                passed(ctl.persist(Duration::from_secs(120), || check_quorums(ctl))?)
            }
            Verb::Alarms => {
                let (name, alarms) = (ctl.node_name()?, all_alarms(ctl)?);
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
                let overview = ctl.get(&["overview"])?;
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

pub(crate) fn alarms(node: &Value) -> Vec<Value> {
    let flags = [
        ("mem_alarm", "memory"),
        ("disk_free_alarm", "disk"),
        ("disk_stalled", "disk_io"),
    ];
    let raised = flags.into_iter().filter(|(flag, _)| node[flag] == true);
    raised
        .map(|(_, resource)| json!({ "type": "resource_limit", "resource": resource, "node": node["name"] }))
        .collect()
}

fn all_alarms(ctl: &Session) -> Result<Vec<Value>> {
    Ok(items(&ctl.get(&["nodes"])?)
        .iter()
        .flat_map(alarms)
        .collect())
}

fn refuse_alarms(alarms: &[Value]) -> Result<()> {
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

/// Those of the node that answered.
pub(crate) fn listeners(overview: &Value) -> Vec<Value> {
    let describe = |listener: &Value| {
        let (address, protocol) = (text(&listener["ip_address"]), text(&listener["protocol"]));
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
        let (node, port) = (&listener["node"], &listener["port"]);
        json!({ "node": node, "interface": interface, "port": port, "protocol": protocol, "purpose": purpose })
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

fn find_listener(ctl: &Session, field: &str, wanted: Value) -> Result<Output> {
    let overview = ctl.get(&["overview"])?;
    let listeners = listeners(&overview);
    if listeners.iter().any(|listener| listener[field] == wanted) {
        let (wanted, node) = (Style::Plain.text(&wanted), text(&overview["node"]));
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

/// Returns the ports, as a list for a sentence.
fn connect_to_all(listeners: &[Value], host: Option<String>) -> Result<String> {
    let mut ports = Vec::new();
    for listener in listeners {
        let own = text(&listener["interface"]).trim_matches(['[', ']']);
        let own = if own.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
            "localhost"
        } else {
            own
        };
        let (host, port) = (
            host.as_deref().unwrap_or(own),
            listener["port"].as_u64().unwrap_or(0) as u16,
        );
        connect(host, port).map_err(|error| {
            Status::Unavailable.because(format!("cannot connect to port {port} of {host}: {error}"))
        })?;
        ports.push(port.to_string());
    }
    Ok(ports.join(", "))
}

fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in (host, port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, Duration::from_secs(5)));
    }
    outcome
}

fn check_quorums(ctl: &Session) -> Result<String> {
    let response = ctl.send_raw(Request::new(
        Method::GET,
        &["health", "checks", "node-is-quorum-critical"],
    ))?;
    let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    let named = items(&answer["queues"])
        .iter()
        .take(QUEUES_NAMED)
        .map(|queue| text(&queue["readable_name"]));
    match (response.json(), named.collect::<Vec<_>>()) {
        (Ok(_), _) => Ok(format!(
            "Node {} reported no queues with minimum quorum",
            ctl.node_name()?
        )),
        (Err(failure), named) if named.is_empty() => Err(failure),
        (Err(failure), named) => {
            Err(failure
                .status
                .because(format!("{}, such as {}", failure.text, named.join(", "))))
        }
    }
}

fn check_certificates(ctl: &Session, within: u32, unit: &str) -> Result<String> {
    let path = [
        "health",
        "checks",
        "certificate-expiration",
        &within.to_string(),
        unit,
    ];
    let response = ctl.send_raw(Request::new(Method::GET, &path))?;
    if response.status != StatusCode::SERVICE_UNAVAILABLE {
        return response
            .json()
            .map(|_| format!("No certificates are expiring within {within} {unit}."));
    }
    let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    let mut expiring = Vec::new();
    for listener in items(&answer["expired"]) {
        for setting in ["certfile", "cacertfile"] {
            let dates = &listener[format!("{setting}_expires_on")];
            let date = items(dates).first().unwrap_or(dates).as_str();
            expiring.extend(date.map(|date| {
                format!(
                    "{} (port {}) on {date}",
                    text(&listener[setting]),
                    listener["port"]
                )
            }));
        }
    }
    Err(Status::Unavailable.because(format!(
        "certificates expire within {within} {unit}: {}",
        expiring.join("; ")
    )))
}
