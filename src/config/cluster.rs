//! This node's name, the secret that it shares with the rest of its cluster, and where to find them.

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
/// Whoever can reach the cluster port can try a few guesses each second, so a shorter secret gets a warning.
const SOUND_SECRET_BYTES: usize = 16;
const MAX_SECRET_FILE_BYTES: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Clustering {
    pub node_name: NodeName,
    pub(crate) secret: Option<Secret>,
    /// Whether a node that is not yet a member should become one. A cookie alone does not ask for that, since many a
    /// lone RabbitMQ is given one.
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
        let from_env = || match env.get(NODE_NAME)?.parse() {
            Ok(name) => Some(name),
            Err(why) => {
                settings.fail_at(Origin::Variable(NODE_NAME.into()), why);
                None
            }
        };
        let node_name = overrides
            .node_name
            .clone()
            .or_else(from_env)
            .unwrap_or_else(|| NodeName::here("lepus"));
        let members = settings.list(MEMBERS, Vec::new());
        let secret = match &overrides.cluster_secret_file {
            Some(path) => read_secret(path)
                .map_err(|why| settings.fail_at(Origin::File(path.as_path().into()), why))
                .ok(),
            None => env.get(COOKIE).map(|cookie| Secret::new(cookie.trim())),
        };
        let is_named = overrides.node_name.is_some()
            || env.get(NODE_NAME).is_some_and(|name| name.contains(':'));
        let is_wanted = overrides.cluster_secret_file.is_some()
            || !members.is_empty()
            || is_named && secret.is_some();
        if !members.is_empty() && secret.is_none() && overrides.cluster_secret_file.is_none() {
            settings.fail(
                MEMBERS,
                format!("a cluster needs a secret: pass --cluster-secret-file, or set {COOKIE}"),
            );
        }
        if is_wanted
            && secret
                .as_ref()
                .is_some_and(|secret| secret.expose().len() < SOUND_SECRET_BYTES)
        {
            let text = format!(
                "the cluster's secret can be guessed: make it {SOUND_SECRET_BYTES} random characters or more"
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

fn read_secret(path: &Path) -> Result<Secret, String> {
    let cannot_read = |error| format!("cannot read the cluster's secret: {error}");
    let mut text = String::new();
    let file = fs::File::open(path).map_err(cannot_read)?;
    file.take(MAX_SECRET_FILE_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(cannot_read)?;
    match text.trim_start_matches('\u{feff}').trim() {
        _ if text.len() as u64 > MAX_SECRET_FILE_BYTES => Err(format!(
            "the cluster's secret may have at most {MAX_SECRET_FILE_BYTES} bytes"
        )),
        "" => {
            Err("the cluster's secret is empty; `openssl rand -base64 32` prints a good one".into())
        }
        secret => Ok(Secret::new(secret)),
    }
}

impl NodeName {
    /// How far its port is from the default, which is what tells the nodes of one machine apart.
    pub(crate) fn port_offset(&self) -> usize {
        self.port.abs_diff(DEFAULT_PORT).into()
    }

    fn here(name: &str) -> Self {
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

impl FromStr for NodeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        <Self as Value>::parse(text.trim()).map_err(|expected| format!("expected {expected}"))
    }
}

impl Value for NodeName {
    fn parse(text: &str) -> Result<Self, String> {
        let is_word = |word: &str| {
            (1..=255).contains(&word.len())
                && word
                    .chars()
                    .all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        let parse = || {
            let Some((name, address)) = text.split_once('@') else {
                return is_word(text).then(|| Self::here(text));
            };
            let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
                Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)?),
                None => (address, DEFAULT_PORT),
            };
            let host = match host
                .strip_prefix('[')
                .and_then(|host| host.strip_suffix(']'))
            {
                Some(address) => address.parse::<Ipv6Addr>().ok()?.to_string(),
                None => is_word(host).then(|| host.to_owned())?,
            };
            is_word(name).then(|| Self {
                name: name.into(),
                host,
                port,
            })
        };
        parse().ok_or_else(|| "NAME@HOST or NAME@HOST:PORT, with a port from 1 to 65535".to_owned())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, host, port } = self;
        if host.contains(':') {
            write!(f, "{name}@[{host}]")
        } else {
            write!(f, "{name}@{host}")
        }?;
        if *port == DEFAULT_PORT {
            Ok(())
        } else {
            write!(f, ":{port}")
        }
    }
}
