//! One run of `lepus ctl`: the broker it talks to, and the flags that every verb obeys.

use std::str::FromStr;
use std::time::{Duration, Instant};

use hyper::Method;
use serde_json::Value;

use super::Flags;
use super::client::{Client, Request, Response};
use super::failure::{NotFound, Result, Status};
use super::output::{Column, Formatter, Output, items, one_line, text};
use crate::config::NodeName;

/// Long enough to be for ever, and short enough to add to a clock.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(crate) struct Timeout(Duration);

impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Timeout, Self::Err> {
        if text == "infinity" {
            return Ok(Timeout(FOR_EVER));
        }
        let seconds = text.parse().map_err(|_| "expected seconds")?;
        Ok(Timeout(Duration::from_secs(seconds).min(FOR_EVER)))
    }
}

/// What a verb works with. A `path` is what follows `/api/`, with one name to a segment and nothing
/// escaped. Each request makes a connection of its own.
pub(crate) struct Session {
    pub(crate) client: Client,
    flags: Flags,
}

impl Session {
    pub(super) fn new(mut flags: Flags) -> Session {
        let client = Client::new(
            flags.url.take(),
            flags.cacert.take(),
            flags.data_dir.as_deref(),
        );
        Session { client, flags }
    }

    /// A session with the same broker, for another vhost, that prints no banners.
    pub(crate) fn quietly_in(&self, vhost: &str) -> Session {
        Session {
            client: self.client.clone(),
            flags: Flags {
                vhost: vhost.into(),
                quiet: true,
                ..self.flags.clone()
            },
        }
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.flags.vhost
    }

    pub(crate) fn timeout_or(&self, default: Duration) -> Duration {
        self.flags
            .timeout
            .map_or(default, |Timeout(timeout)| timeout)
    }

    /// Tries again for as long as the broker is unavailable, until the timeout.
    pub(crate) fn retry_while_unavailable<T>(
        &self,
        default_timeout: Duration,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + self.timeout_or(default_timeout);
        loop {
            match attempt() {
                Err(failure)
                    if failure.status == Status::Unavailable && Instant::now() < deadline =>
                {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// Says what is about to be done, unless a script is reading.
    pub(crate) fn banner(&self, what: impl AsRef<str>) {
        if !self.is_quiet() && self.flags.formatter.is_for_people() {
            crate::cli::print(format!("{} ...\n", one_line(what.as_ref())));
        }
    }

    pub(crate) fn render(&self, output: Output) -> Vec<u8> {
        let with_header = !self.flags.silent && !self.flags.no_table_headers;
        output.render(self.flags.formatter, with_header)
    }

    /// For a list whose JSON is to have more than the table's columns.
    pub(crate) fn table_or_whole_json(&self, list: Value, columns: &[Column]) -> Output {
        if self.wants_json() {
            return Output::Report {
                lines: Vec::new(),
                json: list,
            };
        }
        Output::table(&list, columns)
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.flags.quiet || self.flags.silent
    }

    /// Posts to `action` of a queue. The answer comes when that is over, which takes long for a deep queue.
    pub(crate) fn act_on_queue(&self, queue: &str, action: &str, body: &Value) -> Result<Value> {
        let request = Request::new(Method::POST, &["queues", self.vhost(), queue, action])
            .body(body.to_string());
        let response = self
            .client
            .send(request, self.timeout_or(Duration::from_hours(24)))?;
        response
            .json()
            .or_missing(Status::BadData, self.describe_queue(queue))
    }

    pub(crate) fn wants_json(&self) -> bool {
        self.flags.formatter == Formatter::Json
    }

    /// Fails if `--node` names another node than the one that answers. `rabbitmqctl -n
    /// rabbit@elsewhere stop` must not stop the broker here.
    pub(crate) fn check_node_flag(&self) -> Result<()> {
        let Some(meant) = &self.flags.node else {
            return Ok(());
        };
        self.refuse_other_member(meant)?;
        self.refuse_other_host(meant)
    }

    /// The members of a cluster may share a host, so comparing hosts is not enough.
    fn refuse_other_member(&self, meant: &str) -> Result<()> {
        // A broker that does not answer is left for the verb to report, or to wait for.
        let Ok(nodes) = self.get(&["nodes"]) else {
            return Ok(());
        };
        let full_name = meant
            .parse::<NodeName>()
            .map(|name| name.to_string())
            .unwrap_or_default();
        let members = items(&nodes).iter().map(|node| text(&node["name"]));
        let matching: Vec<&str> = members
            .filter(|name| *name == full_name || name.split('@').next() == Some(meant))
            .collect();
        let name = self.node_name()?;
        if matching.is_empty() || matching.contains(&name.as_str()) {
            return Ok(());
        }
        Err(Status::Unavailable.because(format!(
            "this broker is {name}; use --data-dir or --url to reach {meant}"
        )))
    }

    /// Only the host is compared, so that a script may go on saying `rabbit@HOST`.
    fn refuse_other_host(&self, meant: &str) -> Result<()> {
        let Some(meant_host) = host_of_node(meant) else {
            return Ok(());
        };
        let this_host = short_host(&rustix::system::uname().nodename().to_string_lossy());
        let is_this_host = meant_host == "localhost" || meant_host == this_host;
        if self.client.is_local() && is_this_host {
            return Ok(());
        }
        let name = self.node_name()?;
        if host_of_node(&name) == Some(meant_host) {
            return Ok(());
        }
        Err(Status::Unavailable
            .because(format!("this broker is {name}; use --url to reach {meant}")))
    }

    /// For a verb that needs the HTTP status, or the body of a failure.
    pub(crate) fn send_raw(&self, request: Request) -> Result<Response> {
        self.client
            .send(request, self.timeout_or(Duration::from_secs(60)))
    }

    /// Returns the JSON of a success.
    pub(crate) fn send(&self, request: Request) -> Result<Value> {
        self.send_raw(request)?.json()
    }

    pub(crate) fn get(&self, path: &[&str]) -> Result<Value> {
        self.send(Request::new(Method::GET, path))
    }

    pub(crate) fn put(&self, path: &[&str], body: Value) -> Result<Value> {
        self.send(Request::new(Method::PUT, path).body(body.to_string()))
    }

    pub(crate) fn post(&self, path: &[&str], body: Value) -> Result<Value> {
        self.send(Request::new(Method::POST, path).body(body.to_string()))
    }

    pub(crate) fn delete(&self, path: &[&str]) -> Result<Value> {
        self.send(Request::new(Method::DELETE, path))
    }

    /// The node that answers.
    pub(crate) fn node(&self) -> Result<Value> {
        if let [only] = items(&self.get(&["nodes"])?) {
            return Ok(only.clone());
        }
        let overview = self.get(&["overview"])?;
        self.get(&["nodes", text(&overview["node"])])
    }

    pub(crate) fn node_name(&self) -> Result<String> {
        let node = match self.node() {
            Err(failure) if failure.is_starting && self.client.is_local() => self.startup()?,
            node => node?,
        };
        Ok(text(&node["name"]).to_owned())
    }

    /// Whether the node is still starting, and if so what it is doing.
    pub(crate) fn startup(&self) -> Result<Value> {
        self.get(&["node", "startup"])
    }

    /// How a message names a queue of the session's vhost.
    pub(crate) fn describe_queue(&self, queue: &str) -> String {
        format!("queue '{queue}' in vhost '{}'", self.vhost())
    }

    /// For a request whose 404 can only mean that the vhost is missing.
    pub(crate) fn in_vhost(&self, result: Result<Value>) -> Result<Value> {
        result.or_missing(Status::BadData, format!("Virtual host '{}'", self.vhost()))
    }

    /// To be called before a verb reads what it then changes or decides on. A node that is cut off
    /// still shows its last definitions.
    pub(crate) fn require_current_definitions(&self) -> Result<()> {
        // A broker without this check has nothing to report.
        self.get(&["health", "checks", "metadata-store", "initialized"])
            .optional()?;
        Ok(())
    }

    /// The vhost that `--vhost` names.
    pub(crate) fn require_vhost(&self, if_missing: Status) -> Result<Value> {
        self.get(&["vhosts", self.vhost()])
            .or_missing(if_missing, format!("Virtual host '{}'", self.vhost()))
    }

    pub(crate) fn require_user(&self, name: &str, if_missing: Status) -> Result<Value> {
        self.get(&["users", name])
            .or_missing(if_missing, format!("User \"{name}\""))
    }
}

/// `mq1` for `rabbit@MQ1.example:25672`. `None` if the name has no host.
fn host_of_node(node: &str) -> Option<String> {
    let (_, host) = node.split_once('@')?;
    Some(short_host(host))
}

/// A host's name in lower case, without its domain and port.
fn short_host(host: &str) -> String {
    let first_label = host.split(['.', ':']).next().unwrap_or_default();
    first_label.to_ascii_lowercase()
}
