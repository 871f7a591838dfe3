//! One of the two brokers: its management API, and the AMQP listener that the API names.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use hyper::Method;
use serde_json::Value;
use tokio::sync::Notify;
use url::Url;

use crate::bridges::end::End;
use crate::cli::ctl::client::{Client, Request, parse_url};
use crate::cli::ctl::failure::{Failure, Result, Status};
use crate::cli::ctl::output::{items, text};
use crate::definitions::bridges::{AmqpUri, RemoteAddress};

/// The name of the migration's own connections.
pub(super) const OWN_NAME: &str = "lepus migrate";

/// An import of many definitions takes RabbitMQ minutes.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Broker {
    /// `old` or `new`.
    role: &'static str,
    client: Client,
    /// The AMQP listener that was given in place of the API's.
    given_amqp: Option<String>,
    pub(super) overview: Value,
    pub(super) nodes: Value,
}

impl Broker {
    pub(super) async fn reach(
        role: &'static str,
        client: Client,
        given_amqp: Option<String>,
    ) -> Result<Self> {
        let mut broker = Self {
            role,
            client,
            given_amqp,
            overview: Value::Null,
            nodes: Value::Null,
        };
        broker.overview = broker.get(&["overview"]).await?;
        let whoami = broker.get(&["whoami"]).await?;
        if !broker.client.is_local() && !whoami["tags"].to_string().contains("administrator") {
            return Err(Status::NotAllowed.because(format!(
                "the {role} broker's user needs the tag 'administrator'"
            )));
        }
        broker.nodes = broker.get(&["nodes"]).await?;
        Ok(broker)
    }

    pub(super) fn is_lepus(&self) -> bool {
        self.overview["lepus_version"].is_string()
    }

    /// Whether one process is a node of both.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let is_same = |one: &Value, other: &Value| {
            !one["os_pid"].is_null() && ["name", "os_pid"].iter().all(|key| one[key] == other[key])
        };
        items(&self.nodes)
            .iter()
            .any(|one| items(&other.nodes).iter().any(|other| is_same(one, other)))
    }

    pub(super) async fn get(&self, path: &[&str]) -> Result<Value> {
        self.send(Request::new(Method::GET, path), READ_TIMEOUT)
            .await
    }

    /// A list with only these fields, which spares the broker much work.
    pub(super) async fn list(&self, kind: &str, columns: &str) -> Result<Value> {
        self.send(
            Request::new(Method::GET, &[kind]).query("columns", columns),
            READ_TIMEOUT,
        )
        .await
    }

    pub(super) async fn post(&self, request: Request) -> Result<Value> {
        self.send(request, WRITE_TIMEOUT).await
    }

    /// `None` through the control socket.
    pub(super) fn user(&self) -> Option<String> {
        Some(self.address().ok()?.user)
    }

    /// For when the copy of the definitions has given this broker's user the other's password.
    pub(super) fn adopt_password_of(&mut self, other: &Self) {
        if let (Some(mut own), Some(other), Client::Remote { url, .. }) =
            (self.url(), other.url(), &mut self.client)
        {
            _ = own.set_username(other.username());
            _ = own.set_password(other.password());
            *url = own.into();
        }
    }

    pub(super) async fn connect(&self, vhost: &str, wake: Rc<Notify>) -> Result<End> {
        let address = self.address()?;
        let connected = End::connect(&address, &vhost.into(), OWN_NAME.into(), wake).await;
        connected.map_err(|error| {
            self.blame(Status::Unavailable.because(format!(
                "AMQP at {}:{}: {error}",
                address.host, address.port
            )))
        })
    }

    fn url(&self) -> Option<Url> {
        match &self.client {
            Client::Remote { url, .. } => parse_url(url).ok(),
            Client::Local { .. } => None,
        }
    }

    /// The API's host and login, with the port of a listener on the node that has answered.
    fn address(&self) -> Result<RemoteAddress> {
        let invalid = |why: String| self.blame(Status::Usage.because(why));
        let (Some(url), Client::Remote { cacert, .. }) = (self.url(), &self.client) else {
            return Err(invalid("it has no URL".into()));
        };
        let listener = match &self.given_amqp {
            Some(uri) => uri.clone(),
            None => self
                .named_listener(&url)
                .ok_or_else(|| invalid("it has no AMQP listener".into()))?,
        };
        let mut uri = Url::parse(&listener)
            .map_err(|_| invalid("its AMQP listener must be amqp[s]://HOST:PORT".into()))?;
        if uri.username().is_empty() {
            _ = uri.set_username(url.username());
            _ = uri.set_password(url.password());
        }
        if let Some(file) = cacert {
            uri.query_pairs_mut()
                .append_pair("cacertfile", &file.to_string_lossy());
        }
        let parsed = AmqpUri::parse(uri.as_str()).map_err(invalid)?;
        parsed
            .remote
            .ok_or_else(|| invalid("its AMQP listener needs a host".into()))
    }

    fn named_listener(&self, url: &Url) -> Option<String> {
        let mut protocols = [("amqp", "amqp"), ("amqp/ssl", "amqps")];
        if url.scheme() == "https" {
            protocols.reverse();
        }
        protocols.into_iter().find_map(|(protocol, scheme)| {
            let mut listeners = items(&self.overview["listeners"]).iter();
            let listener = listeners
                .find(|it| it["protocol"] == protocol && it["node"] == self.overview["node"])?;
            Some(format!(
                "{scheme}://{}:{}",
                url.host_str()?,
                listener["port"]
            ))
        })
    }

    async fn send(&self, request: Request, timeout: Duration) -> Result<Value> {
        let client = self.client.clone();
        let sent = tokio::task::spawn_blocking(move || client.send(request, timeout)?.json());
        sent.await
            .expect("a request does not panic")
            .map_err(|failure| self.blame(failure))
    }

    fn blame(&self, failure: Failure) -> Failure {
        let cause = match failure.text.as_str() {
            "Not_Authorized" | "Login failed" => "the user or the password is wrong",
            other => other,
        };
        Failure {
            text: format!("the {} broker: {cause}", self.role),
            ..failure
        }
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (product, version) = if self.is_lepus() {
            ("Lepus", "lepus_version")
        } else {
            ("RabbitMQ", "rabbitmq_version")
        };
        write!(
            formatter,
            "{product} {} ({})",
            text(&self.overview[version]),
            text(&self.overview["node"])
        )
    }
}
