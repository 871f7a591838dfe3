//! This node's name, the secret that it shares with the rest of its cluster, and where to find
//! them.

use std::fs;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use dns_lookup::AddrInfoHints;

use super::discovery::{BACKEND, Backend, Discovery, MEMBERS, SIZE_HINT};
use super::problem::Origin;
use super::settings::Settings;
use super::value::ANY;
use super::{Environment, NodeName, Overrides, Secret};

const COOKIE: &str = "RABBITMQ_ERLANG_COOKIE";
const NODE_NAME: &str = "RABBITMQ_NODENAME";
const USE_LONG_NAME: &str = "RABBITMQ_USE_LONGNAME";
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
    pub discovery: Discovery,
    /// How many members the cluster is meant to have. The configured queues are not declared before
    /// it has them, or quorum queues would get too few replicas.
    pub(crate) size_hint: Option<u16>,
    pub(crate) listener: SocketAddr,
}

impl Clustering {
    pub(super) fn read(settings: &mut Settings, overrides: &Overrides, env: &Environment) -> Self {
        let backend = Backend::read(settings);
        let node_name = read_node_name(settings, overrides, env, backend);
        let size_hint = settings.optional(SIZE_HINT);
        let discovery = Discovery::read(settings, backend, &node_name, size_hint);
        let has_peers = discovery.is_configured();

        let cookie = env.get(COOKIE).map(|cookie| Secret::new(cookie.trim()));
        let secret_file = match &overrides.cluster_secret_file {
            None if has_peers && cookie.is_none() => erlang_cookie_file(env),
            named => named.clone(),
        };
        let secret = match &secret_file {
            Some(path) => read_secret(settings, path),
            None => cookie,
        };

        // RabbitMQ's node names have no port, so one that has was written for a Lepus cluster.
        let is_named_for_cluster = overrides.node_name.is_some()
            || env.get(NODE_NAME).is_some_and(|name| name.contains(':'));
        let is_wanted =
            secret_file.is_some() || has_peers || (is_named_for_cluster && secret.is_some());

        // A secret file that cannot be read has been reported already.
        if has_peers && secret.is_none() && secret_file.is_none() {
            let key = if backend == Backend::List {
                MEMBERS
            } else {
                BACKEND
            };
            let text =
                format!("a cluster needs a secret: pass --cluster-secret-file, or set {COOKIE}");
            settings.fail(key, text);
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
            discovery,
            size_hint,
            listener: SocketAddr::new(interface, port),
        }
    }

    /// Whether a cluster of `member_count` is as large as it is meant to be.
    pub(crate) fn is_complete(&self, member_count: usize) -> bool {
        self.size_hint
            .is_none_or(|size| member_count >= size.into())
    }

    /// A lone node that waited for more members would never declare the configured queues.
    pub(super) fn check_definitions_can_load(&self, settings: &mut Settings) {
        if !self.is_wanted && !self.is_complete(1) {
            let text = format!(
                "{SIZE_HINT} cannot be honoured: the queues of the definitions would wait for more \
                 nodes, and this node looks for none. Set {BACKEND}, or list the nodes in {MEMBERS}.*"
            );
            settings.fail(SIZE_HINT, text);
        }
    }
}

fn read_node_name(
    settings: &mut Settings,
    overrides: &Overrides,
    env: &Environment,
    backend: Backend,
) -> NodeName {
    if let Some(name) = &overrides.node_name {
        return name.clone();
    }
    let written = env.get(NODE_NAME).unwrap_or("lepus");
    let mut name: NodeName = written.parse().unwrap_or_else(|why| {
        settings.fail_at(Origin::Variable(NODE_NAME.into()), why);
        NodeName::on_this_host("lepus")
    });
    let wants_long_name = matches!(env.get(USE_LONG_NAME), Some("true" | "1" | "yes"));
    if !wants_long_name || written.contains('@') {
        return name;
    }
    let origin = Origin::Variable(USE_LONG_NAME.into());
    // A listed member must keep the name under which it joined.
    if backend == Backend::List {
        let text = format!("this variable has no effect: give the whole name in {NODE_NAME}");
        settings.warn_at(origin, text);
        return name;
    }
    match full_host_name() {
        Some(host) => name.host = host,
        None => {
            let text = format!("this host's full name is unknown: give it in {NODE_NAME}");
            settings.fail_at(origin, text);
        }
    }
    name
}

/// What `hostname --fqdn` prints.
fn full_host_name() -> Option<String> {
    let hints = AddrInfoHints {
        flags: libc::AI_CANONNAME,
        ..AddrInfoHints::default()
    };
    let host = dns_lookup::get_hostname().ok()?;
    let answers = dns_lookup::getaddrinfo(Some(&host), None, Some(hints)).ok()?;
    answers.flatten().find_map(|answer| answer.canonname)
}

/// Where RabbitMQ keeps its secret, and where its cluster operator mounts one.
fn erlang_cookie_file(env: &Environment) -> Option<PathBuf> {
    let path = Path::new(env.get("HOME")?).join(".erlang.cookie");
    path.exists().then_some(path)
}

fn read_secret(settings: &mut Settings, path: &Path) -> Option<Secret> {
    read_secret_file(path)
        .map_err(|why| settings.fail_at(Origin::File(path.into()), why))
        .ok()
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
