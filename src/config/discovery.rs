//! How a node with an empty data directory finds the others. A backend that Lepus lacks is
//! refused, because each node would then start as a separate broker.

use std::time::Duration;

use super::NodeName;
use super::settings::Settings;
use super::value::Word;

pub(super) const MEMBERS: &str = "cluster_formation.classic_config.nodes";
pub(super) const BACKEND: &str = "cluster_formation.peer_discovery_backend";
pub(super) const SIZE_HINT: &str = "cluster_formation.target_cluster_size_hint";
const RETRY_LIMIT: &str = "cluster_formation.discovery_retry_limit";
const DNS_HOSTNAME: &str = "cluster_formation.dns.hostname";

/// How many nodes a founder hopes for if the configuration does not say.
const USUAL_SIZE: u16 = 3;
/// Bounds the pods of a StatefulSet that a new node dials.
const MAX_SIBLINGS: u16 = 16;

/// The way that `peer_discovery_backend` names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backend {
    List,
    Kubernetes,
    Dns,
}

#[derive(Clone, Debug)]
pub enum Discovery {
    /// These nodes, all of which must have met before one of them founds the cluster.
    Listed(Vec<NodeName>),
    /// The pods of a StatefulSet. Only the seed may found the cluster.
    Kubernetes {
        seed: NodeName,
        /// The first few pods. A seed that has lost its volume finds its cluster through them.
        siblings: Vec<NodeName>,
        founder_wait: FounderWait,
    },
    /// The hosts that have the addresses of `hostname`.
    Dns {
        hostname: String,
        founder_wait: FounderWait,
    },
}

/// How long a node that could found a cluster waits for more nodes, any of which may know of an
/// existing one.
#[derive(Clone, Copy, Debug)]
pub struct FounderWait {
    /// It waits until there are this many, itself included.
    pub(crate) node_count: u16,
    /// `None` means for ever.
    pub(crate) timeout: Option<Duration>,
}

impl Backend {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let Some(Word(name)) = settings.optional(BACKEND) else {
            return Self::List;
        };
        match name.trim_start_matches("rabbit_peer_discovery_") {
            "classic_config" | "classic" | "config" => Self::List,
            "k8s" | "kubernetes" => Self::Kubernetes,
            "dns" => Self::Dns,
            _ => {
                let text = format!(
                    "{BACKEND} cannot be honoured: Lepus lacks {name:.60}, so each node would be a \
                     broker of its own. Use k8s or dns, or list the nodes in {MEMBERS}.*"
                );
                settings.fail(BACKEND, text);
                Self::List
            }
        }
    }
}

impl Discovery {
    pub(super) fn read(
        settings: &mut Settings,
        backend: Backend,
        own_name: &NodeName,
        size_hint: Option<u16>,
    ) -> Self {
        match backend {
            Backend::List => Self::Listed(settings.list(MEMBERS, Vec::new())),
            Backend::Kubernetes => {
                let founder_wait = FounderWait::read(settings, size_hint);
                read_kubernetes(settings, own_name, founder_wait)
            }
            Backend::Dns => {
                let hostname = settings.optional_bare(DNS_HOSTNAME);
                if hostname.is_none() {
                    settings.fail(BACKEND, format!("the dns backend needs {DNS_HOSTNAME}"));
                }
                Self::Dns {
                    hostname: hostname.unwrap_or_default(),
                    founder_wait: FounderWait::read(settings, size_hint),
                }
            }
        }
    }

    /// Whether it could ever name a node.
    pub(super) fn is_configured(&self) -> bool {
        !matches!(self, Self::Listed(nodes) if nodes.is_empty())
    }
}

fn read_kubernetes(
    settings: &mut Settings,
    own_name: &NodeName,
    founder_wait: FounderWait,
) -> Discovery {
    let first: u32 = settings.get("cluster_formation.k8s.ordinal_start", 0);
    let named_seed = settings.optional("cluster_formation.k8s.seed_node");
    let seed = named_seed.or_else(|| own_name.with_ordinal(first));
    if seed.is_none() {
        let text = format!(
            "the k8s backend needs the node name of a StatefulSet's pod, such as \
             rabbit@mq-0.mq-nodes, and this node is {own_name}. Set RABBITMQ_NODENAME, or \
             cluster_formation.k8s.seed_node"
        );
        settings.fail(BACKEND, text);
    }
    let count = founder_wait.node_count.min(MAX_SIBLINGS);
    let ordinals = first..first.saturating_add(count.into());
    Discovery::Kubernetes {
        seed: seed.unwrap_or_else(|| own_name.clone()),
        siblings: ordinals.filter_map(|n| own_name.with_ordinal(n)).collect(),
        founder_wait,
    }
}

impl FounderWait {
    fn read(settings: &mut Settings, size_hint: Option<u16>) -> Self {
        let interval = settings.duration("cluster_formation.discovery_retry_interval", 1000);
        let is_unlimited = settings.take_word(RETRY_LIMIT, "unlimited");
        let retries = (!is_unlimited).then(|| settings.get(RETRY_LIMIT, 30_u32));
        Self {
            node_count: size_hint.unwrap_or(USUAL_SIZE),
            timeout: retries.map(|retries| interval.saturating_mul(retries)),
        }
    }
}
