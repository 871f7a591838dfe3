//! This node's name, the secret that it shares with the rest of its cluster, and where to find
//! them.

use std::io::Read;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use super::problem::Origin;
use super::settings::Settings;
use super::value::{ANY, Value};
use super::{Environment, Overrides, Secret};

const DEFAULT_PORT: u16 = 25672;
pub(super) const MEMBERS: &str = "cluster_formation.classic_config.nodes";
const COOKIE: &str = "RABBITMQ_ERLANG_COOKIE";
const NODE_NAME: &str = "RABBITMQ_NODENAME";
/// Whoever can reach the cluster port can try a few guesses each second, so a shorter secret gets a
/// warning.
const SAFE_SECRET_BYTES: usize = 16;
const MAX_SECRET_FILE_BYTES: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Clustering {
    pub node_name: NodeName,
    pub(crate) secret: Option<Secret>,
    /// Whether a node that is not yet a member should become one. A cookie alone does not ask for
    /// that, since lone RabbitMQ nodes are often given one.
    pub is_wanted: bool,
    pub members: Vec<NodeName>,
    pub(crate) listener: SocketAddr,
}

/// `NAME@HOST:PORT`. It is shown without the default port, so that a node has one spelling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName {
    name: String,
    /// A host name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Clustering {
    pub(super) fn read(settings: &mut Settings, overrides: &Overrides, env: &Environment) -> Self {
        let node_name = read_node_name(settings, overrides, env);
        let members = settings.list(MEMBERS, Vec::new());
        let secret = read_secret(settings, overrides, env);

        let has_secret_file = overrides.cluster_secret_file.is_some();
        let has_members = !members.is_empty();
        // RabbitMQ's node names have no port, so one that has was written for a Lepus cluster.
        let is_named_for_cluster = overrides.node_name.is_some()
            || env.get(NODE_NAME).is_some_and(|name| name.contains(':'));
        let is_wanted =
            has_secret_file || has_members || (is_named_for_cluster && secret.is_some());

        // A secret file that cannot be read has been reported already.
        if has_members && secret.is_none() && !has_secret_file {
            settings.fail(
                MEMBERS,
                format!("a cluster needs a secret: pass --cluster-secret-file, or set {COOKIE}"),
            );
        }
        if is_wanted
            && let Some(secret) = &secret
            && secret.expose().len() < SAFE_SECRET_BYTES
        {
            let text = format!(
                "the cluster's secret can be guessed: make it {SAFE_SECRET_BYTES} random characters or more"
            );
            settings.warn_at(Origin::Nowhere, text);
        }
        let interface = settings
            .optional("distribution.listener.interface")
            .unwrap_or(ANY);
        let port = settings
            .optional("distribution.listener.port_range.min")
            .unwrap_or(node_name.port);
        Self {
            node_name,
            secret,
            is_wanted,
            members,
            listener: SocketAddr::new(interface, port),
        }
    }
}

fn read_node_name(settings: &mut Settings, overrides: &Overrides, env: &Environment) -> NodeName {
    if let Some(name) = &overrides.node_name {
        return name.clone();
    }
    if let Some(text) = env.get(NODE_NAME) {
        match text.parse() {
            Ok(name) => return name,
            Err(why) => settings.fail_at(Origin::Variable(NODE_NAME.into()), why),
        }
    }
    NodeName::on_this_host("lepus")
}

fn read_secret(
    settings: &mut Settings,
    overrides: &Overrides,
    env: &Environment,
) -> Option<Secret> {
    let Some(path) = &overrides.cluster_secret_file else {
        return env.get(COOKIE).map(|cookie| Secret::new(cookie.trim()));
    };
    match read_secret_file(path) {
        Ok(secret) => Some(secret),
        Err(why) => {
            settings.fail_at(Origin::File(path.as_path().into()), why);
            None
        }
    }
}

fn read_secret_file(path: &Path) -> Result<Secret, String> {
    let cannot_read = |error| format!("cannot read the cluster's secret: {error}");
    let mut text = String::new();
    let file = fs::File::open(path).map_err(cannot_read)?;
    file.take(MAX_SECRET_FILE_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(cannot_read)?;
    if text.len() as u64 > MAX_SECRET_FILE_BYTES {
        return Err(format!(
            "the cluster's secret may have at most {MAX_SECRET_FILE_BYTES} bytes"
        ));
    }
    // An editor may have put a byte order mark in front.
    let secret = text.trim_start_matches('\u{feff}').trim();
    if secret.is_empty() {
        return Err(
            "the cluster's secret is empty; `openssl rand -base64 32` prints a good one".into(),
        );
    }
    Ok(Secret::new(secret))
}

impl NodeName {
    /// How far its port is from the default, which is what tells the nodes of one machine apart.
    pub(crate) fn port_offset(&self) -> usize {
        self.port.abs_diff(DEFAULT_PORT).into()
    }

    fn from_text(text: &str) -> Option<Self> {
        let Some((name, address)) = text.split_once('@') else {
            return is_word(text).then(|| Self::on_this_host(text));
        };
        // The colons inside the brackets of an IPv6 address do not start a port.
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !address.ends_with(']') => (host, port.parse().ok()?),
            _ => (address, DEFAULT_PORT),
        };
        let bracketed = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        let host = match bracketed {
            Some(address) => address.parse::<Ipv6Addr>().ok()?.to_string(),
            None if is_word(host) => host.to_owned(),
            None => return None,
        };
        if !is_word(name) || port == 0 {
            return None;
        }
        Some(Self {
            name: name.into(),
            host,
            port,
        })
    }

    /// A node on this host, which is known by its short name.
    fn on_this_host(name: &str) -> Self {
        let system = rustix::system::uname();
        let host = system
            .nodename()
            .to_string_lossy()
            .split('.')
            .next()
            .unwrap_or_default()
            .to_owned();
        Self {
            name: name.into(),
            host,
            port: DEFAULT_PORT,
        }
    }
}

fn is_word(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_alphanumeric() || "-_.".contains(c))
}

impl FromStr for NodeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        <Self as Value>::parse(text.trim()).map_err(|expected| format!("expected {expected}"))
    }
}

impl Value for NodeName {
    fn parse(text: &str) -> Result<Self, String> {
        Self::from_text(text)
            .ok_or_else(|| "NAME@HOST or NAME@HOST:PORT, with a port from 1 to 65535".to_owned())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, host, port } = self;
        if host.contains(':') {
            write!(f, "{name}@[{host}]")?;
        } else {
            write!(f, "{name}@{host}")?;
        }
        if *port != DEFAULT_PORT {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}
