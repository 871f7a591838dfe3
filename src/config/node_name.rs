//! A node's name, which is also the address at which the other nodes reach it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use super::value::Value;

const DEFAULT_PORT: u16 = 25672;

/// `NAME@HOST:PORT`. It is shown without the default port, so that a node has one spelling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName {
    name: String,
    /// A host name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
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
    pub(super) fn on_this_host(name: &str) -> Self {
        let system = rustix::system::uname();
        Self {
            name: name.into(),
            host: first_label(&system.nodename().to_string_lossy()).to_owned(),
            port: DEFAULT_PORT,
        }
    }

    /// This node's counterpart on another host. It has a short name if this one has.
    pub(crate) fn on_host(&self, host: &str) -> Option<Self> {
        let has_long_name = self.host.contains('.');
        let host = if has_long_name {
            host.trim_end_matches('.')
        } else {
            first_label(host)
        };
        is_word(host).then(|| Self {
            host: host.to_owned(),
            ..self.clone()
        })
    }

    /// Another pod of the same StatefulSet: `rabbit@mq-0.nodes` for `rabbit@mq-2.nodes` and 0.
    /// `None` if the host is not named as such a pod is.
    pub(super) fn with_ordinal(&self, ordinal: u32) -> Option<Self> {
        let pod = first_label(&self.host);
        let domain = &self.host[pod.len()..];
        let (set, own_ordinal) = pod.rsplit_once('-')?;
        own_ordinal.parse::<u32>().ok()?;
        self.on_host(&format!("{set}-{ordinal}{domain}"))
    }
}

fn first_label(host: &str) -> &str {
    host.split('.').next().unwrap_or_default()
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
