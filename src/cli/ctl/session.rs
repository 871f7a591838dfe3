//! One run of `lepus ctl`: the broker it talks to, and the flags that every verb obeys.

use std::str::FromStr;
use std::time::{Duration, Instant};

use hyper::Method;
use serde_json::Value;

use super::Flags;
use super::client::{Client, Request, Response};
use super::failure::{NotFound, Result, Status};
use super::output::{Formatter, Output, items, one_line, text};
use crate::config::{Environment, NodeName};

/// Long enough to be for ever, and short enough to add to a clock.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy)]
pub(crate) struct Timeout(Duration);

impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Timeout, Self::Err> {
        match text {
            "infinity" => Ok(Timeout(FOR_EVER)),
            _ => text
                .parse()
                .map(|seconds| Timeout(FOR_EVER.min(Duration::from_secs(seconds))))
                .or(Err("expected seconds")),
        }
    }
}

pub(crate) struct Session {
    pub(crate) client: Client,
    flags: Flags,
}

impl Session {
    pub(super) fn new(mut flags: Flags) -> Session {
        let client = match flags.url.take().filter(|url| !url.is_empty()) {
            Some(url) => Client::Remote {
                url,
                cacert: flags.cacert.take(),
            },
            None => Client::Local {
                data_dir: Environment::new(std::env::vars_os()).data_dir(flags.data_dir.as_deref()),
            },
        };
        Session { client, flags }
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
    pub(crate) fn persist<T>(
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
                    std::thread::sleep(Duration::from_millis(50));
                }
                outcome => return outcome,
            }
        }
    }

    /// Says what is about to be done, unless a script is reading.
    pub(crate) fn banner(&self, what: impl AsRef<str>) {
        if !self.flags.quiet && !self.flags.silent && self.flags.formatter.is_for_people() {
            crate::cli::print(format!("{} ...\n", one_line(what.as_ref())));
        }
    }

    pub(crate) fn render(&self, output: Output) -> Vec<u8> {
        output.render(
            self.flags.formatter,
            !self.flags.silent && !self.flags.no_table_headers,
        )
    }

    pub(crate) fn wants_json(&self) -> bool {
        self.flags.formatter == Formatter::Json
    }

    /// `rabbitmqctl -n rabbit@elsewhere stop` must not stop the broker here.
    pub(crate) fn check_node_flag(&self) -> Result<()> {
        self.flags
            .node
            .iter()
            .try_for_each(|meant| self.refuse_other_member(meant))?;
        let short_host = |node: &str| {
            Some(
                node.split_once('@')?
                    .1
                    .split(['.', ':'])
                    .next()?
                    .to_ascii_lowercase(),
            )
        };
        let Some((meant, host)) = self
            .flags
            .node
            .as_ref()
            .and_then(|node| Some((node, short_host(node)?)))
        else {
            return Ok(());
        };
        let this_host = format!("@{}", rustix::system::uname().nodename().to_string_lossy());
        let is_local = matches!(self.client, Client::Local { .. });
        if is_local && (host == "localhost" || short_host(&this_host).as_ref() == Some(&host)) {
            return Ok(());
        }
        match self.node_name()? {
            name if short_host(&name) == Some(host) => Ok(()),
            name => Err(Status::Unavailable
                .because(format!("this broker is {name}; use --url to reach {meant}"))),
        }
    }

    /// The nodes of a cluster may share a host.
    fn refuse_other_member(&self, meant: &str) -> Result<()> {
        let Ok(nodes) = self.get(&["nodes"]) else {
            return Ok(());
        };
        let exact = meant
            .parse::<NodeName>()
            .map(|name| name.to_string())
            .unwrap_or_default();
        let names = items(&nodes).iter().map(|node| text(&node["name"]));
        let fitting: Vec<_> = names
            .filter(|name| *name == exact || name.split('@').next() == Some(meant))
            .collect();
        match self.node_name()? {
            name if fitting.is_empty() || fitting.contains(&name.as_str()) => Ok(()),
            name => Err(Status::Unavailable.because(format!(
                "this broker is {name}; use --data-dir or --url to reach {meant}"
            ))),
        }
    }

    pub(crate) fn send_raw(&self, request: Request) -> Result<Response> {
        self.client
            .send(request, self.timeout_or(Duration::from_secs(60)))
    }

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
        match items(&self.get(&["nodes"])?) {
            [only] => Ok(only.clone()),
            _ => self.get(&["nodes", text(&self.get(&["overview"])?["node"])]),
        }
    }

    pub(crate) fn node_name(&self) -> Result<String> {
        Ok(text(&self.node()?["name"]).to_owned())
    }

    /// For a request whose 404 can only mean that the vhost is missing.
    pub(crate) fn in_vhost(&self, result: Result<Value>) -> Result<Value> {
        result.or_missing(Status::BadData, format!("Virtual host '{}'", self.vhost()))
    }

    /// To be called before a verb reads what it then changes or decides on. A node that is cut off
    /// still shows its last definitions.
    pub(crate) fn require_current_definitions(&self) -> Result<()> {
        self.get(&["health", "checks", "metadata-store", "initialized"])
            .optional()
            .map(drop)
    }

    pub(crate) fn require_vhost(&self, otherwise: Status) -> Result<Value> {
        self.get(&["vhosts", self.vhost()])
            .or_missing(otherwise, format!("Virtual host '{}'", self.vhost()))
    }

    pub(crate) fn require_user(&self, name: &str, otherwise: Status) -> Result<Value> {
        self.get(&["users", name])
            .or_missing(otherwise, format!("User \"{name}\""))
    }
}
