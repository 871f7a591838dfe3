//! The first part of a member's start-up: it loads its journal, starts its links, and founds or
//! finds a cluster if it has none. A [`ReplicatedCatalog`] takes over from there.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::Poll;

use anyhow::{Context, anyhow, bail};
use fastrand::Rng;

use super::catalog_lifecycle::{Boot, LinkSetup, WaitReason};
use super::catalog_output::CatalogOutput;
use super::replicated_catalog::ReplicatedCatalog;
use crate::base::{Name, SteadyTime};
use crate::catalog::{Catalog, CatalogEffects, CatalogHandle, CatalogMessage, Defaults, Members};
use crate::cluster::Cluster;
use crate::cluster::links::{
    ClusterId, Expulsion, Incarnation, LinkEvent, Links, MembershipView, NodeStatus,
};
use crate::cluster::metadata::formation::{self, Awaited, Expected, Step};
use crate::cluster::metadata::{self, Identity, MetadataRaft, RaftStorage, TICK};
use crate::cluster::progress::KnownProgress;
use crate::config::{Config, Discovery, NodeName};
use crate::definitions;
use crate::storage::Journal;

/// Call [`open`](Self::open), then [`step`](Self::step) until it is ready, and then
/// [`into_member`](Self::into_member).
pub(super) struct Joining {
    config: Config,
    shard_count: u16,
    storage: RaftStorage,
    /// The catalog that the node had while it ran alone. A cluster that it founds starts from this.
    lone: Catalog,
    /// What this node tells the others about itself.
    own: NodeStatus,
    expected: Expected,
    /// As of the last step.
    awaited: Awaited,
    peers: Arc<Vec<NodeStatus>>,
    output: CatalogOutput,
    events: Receiver<LinkEvent>,
    random: Rng,
    started_at: SteadyTime,
    next_step_at: SteadyTime,
}

impl Joining {
    pub(super) fn open(
        config: &Config,
        boot: Boot,
        journal: Journal,
        records: &[Vec<u8>],
        now: SteadyTime,
        start_links: impl FnOnce(LinkSetup) -> anyhow::Result<(Links, Receiver<LinkEvent>)>,
    ) -> anyhow::Result<(Self, CatalogHandle, Cluster)> {
        let mut random = Rng::with_seed(boot.seed);
        let mut lone = Catalog::new(boot.epoch, boot.shard_count, config.into());
        let is_member = metadata::is_member(records);
        let has_data = !records.is_empty() && !is_member;
        let mut storage = if is_member {
            RaftStorage::load(journal, records)
                .context("cannot read the catalog's journal. Was it written by a newer Lepus?")?
        } else {
            lone = lone.load(records)?;
            RaftStorage::blank(journal, new_identity(boot.shard_count, None, &mut random))
        };
        if let Some(expulsion) = storage.identity().expulsion {
            return Err(expulsion.into());
        }
        if let Some(log) = &boot.emptied_log {
            bail!(
                "{} has lost its files, so this node could break its promises. Mount it again. If \
                 it is lost for good, run `lepus repair`, which keeps the other logs",
                log.display()
            );
        }
        // A directory that only ever waited to be admitted is as good as an empty one. If it went
        // on naming that cluster, it would draw other empty nodes into one that may be gone.
        let is_empty = storage.is_blank() && storage.predecessor().is_none();
        if is_empty && storage.identity().cluster.is_some() {
            storage.edit_identity(|identity| identity.cluster = None);
        }
        // The id must be stored before any other node learns it. But a lone node's records must
        // not be overwritten until it founds a cluster.
        if !has_data {
            storage.save()?;
        }

        let identity = storage.identity().clone();
        let run = Incarnation {
            epoch: boot.epoch,
            nonce: random.u64(..),
        };
        let own = NodeStatus {
            id: identity.id,
            name: config.node_name.as_str().into(),
            incarnation: run,
            cluster: identity.cluster,
            has_data,
            stats: None,
            progress: KnownProgress::at_start(identity.id, run, storage.saved_position()),
        };
        let discovery = &config.clustering.discovery;
        let mut seeds = match discovery {
            Discovery::Listed(nodes) => names(nodes),
            Discovery::Kubernetes { .. } | Discovery::Dns { .. } => Vec::new(),
        };
        seeds.extend(identity.seed_node.clone());
        let (handle, snapshots) =
            CatalogHandle::new(Catalog::new(boot.epoch, 1, Defaults::default()));
        let (links, events) = start_links(LinkSetup {
            own: own.clone(),
            membership: MembershipView {
                cluster: own.cluster,
                superseded: storage.superseded(),
                ..MembershipView::default()
            },
            seeds,
            catalog: handle.clone(),
        })?;
        let cluster = Cluster::new(own.id, links.clone(), handle.clone());
        if let Discovery::Kubernetes { seed, siblings, .. } = discovery {
            links.set_candidates(names(siblings.iter().chain([seed])));
        }
        // A node that was told to join one particular node ignores the configuration.
        let expected = match identity.seed_node {
            Some(seed_node) => Expected::listed(vec![seed_node], None),
            None => expected_at_start(discovery, &own.name),
        };
        let joining = Self {
            config: config.clone(),
            shard_count: boot.shard_count,
            storage,
            lone,
            own,
            expected,
            awaited: Awaited::Discovery,
            peers: Arc::default(),
            output: CatalogOutput::new(links, snapshots, now),
            events,
            random,
            started_at: now,
            next_step_at: now,
        };
        Ok((joining, handle, cluster))
    }

    pub(super) fn inbox(&self) -> &Receiver<CatalogMessage> {
        self.output.inbox()
    }

    pub(super) fn next_timeout(&self) -> SteadyTime {
        self.next_step_at
    }

    /// Takes the latest answer of the `dns` backend.
    pub(super) fn set_discovered(&mut self, nodes: &[NodeName]) {
        let nodes = names(nodes);
        self.output.links.set_candidates(nodes.clone());
        if self.storage.identity().seed_node.is_none() {
            self.expected = Expected::listed(nodes, self.expected.founder_wait);
            self.expected.is_from_dns = true;
        }
    }

    pub(super) fn wait_reason(&self) -> WaitReason {
        WaitReason::ordinary(match &self.awaited {
            Awaited::Nodes(missing) => {
                format!(
                    "waiting to reach {} to form a cluster (if a node answers and is refused, \
                     the log says why)",
                    missing.join(", ")
                )
            }
            Awaited::MoreNodes(count) => format!(
                "waiting for {count} more of the cluster's nodes before founding it, since they \
                 may belong to one"
            ),
            Awaited::Founder(name) => format!("waiting for {name} to found the cluster"),
            Awaited::Discovery => "waiting for peer discovery to name a node".into(),
        })
    }

    /// Ready once the node has a cluster.
    pub(super) fn step(&mut self, now: SteadyTime) -> anyhow::Result<Poll<()>> {
        if self.own.cluster.is_some() {
            return Ok(Poll::Ready(()));
        }
        self.next_step_at = now + TICK;
        // Raft messages can be dropped, because their senders repeat them.
        for event in self.events.try_iter() {
            if let LinkEvent::Peers(peers) = event {
                self.peers = peers;
            }
        }
        let waited = now.since(self.started_at);
        match formation::next_step(&self.own, &self.expected, &self.peers, waited) {
            Step::Wait(awaited) => {
                self.awaited = awaited;
                return Ok(Poll::Pending);
            }
            Step::Conflict(rival) => bail!(
                "this node has data, and so has {rival}. Only the first member of a cluster keeps \
                 its data: start this node with an empty data directory, or without the list of \
                 nodes"
            ),
            Step::Join(cluster) => self
                .storage
                .edit_identity(|identity| identity.cluster = Some(cluster)),
            Step::Found => self.found_cluster()?,
        }
        self.storage.save()?;
        Ok(Poll::Ready(()))
    }

    fn found_cluster(&mut self) -> anyhow::Result<()> {
        if !self.own.has_data && self.config.definitions.is_none() {
            let default_user_and_vhost = definitions::boot_command(&self.config, &self.lone, true)?;
            self.lone
                .apply(&default_user_and_vhost, &mut CatalogEffects::default())?;
        }
        let founders = self.peers.iter().chain([&self.own]);
        let members = Members::new(founders.map(|node| (node.id, node.name.clone())));
        tracing::info!("founding a cluster");
        self.storage
            .found(ClusterId(self.random.u64(..)), &self.lone, members)
    }

    pub(super) fn into_member(mut self, now: SteadyTime) -> anyhow::Result<ReplicatedCatalog> {
        let mut raft = MetadataRaft::new(
            self.storage,
            self.own.incarnation,
            self.shard_count,
            self.random.u64(..),
            now,
            &mut self.output,
        )?;
        raft.set_peers(&self.peers);
        raft.campaign_if_alone();
        Ok(ReplicatedCatalog::new(
            raft,
            self.output,
            self.events,
            self.config,
            now,
        ))
    }
}

fn expected_at_start(discovery: &Discovery, own_name: &Name) -> Expected {
    match discovery {
        Discovery::Listed(nodes) if nodes.is_empty() => {
            Expected::listed(vec![own_name.clone()], None)
        }
        Discovery::Listed(nodes) => Expected::listed(names(nodes), None),
        Discovery::Kubernetes {
            seed, founder_wait, ..
        } => Expected::listed(names([seed]), Some(*founder_wait)),
        Discovery::Dns { founder_wait, .. } => Expected::listed(Vec::new(), Some(*founder_wait)),
    }
}

fn names<'a>(nodes: impl IntoIterator<Item = &'a NodeName>) -> Vec<Name> {
    let nodes = nodes.into_iter();
    nodes.map(|node| node.to_string().into()).collect()
}

/// Adds the remedy to an error that has one.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    let Some(expulsion) = error.downcast_ref::<Expulsion>() else {
        return error;
    };
    let remedy = match expulsion {
        Expulsion::RolledBack => {
            "If the newer directory still exists, start the node there. If not, run `lepus \
             recover rejoin` on this one, which keeps its classic queues"
        }
        Expulsion::Retired | Expulsion::Superseded { .. } | Expulsion::Unidentified => {
            "Start it with an empty data directory, and it joins as a new member. To get at the \
             messages in this one, run `lepus recover alone` on it"
        }
    };
    anyhow!("this node can no longer be a member: {expulsion}. {remedy}")
}

pub(super) fn new_identity(
    shard_count: u16,
    seed_node: Option<Name>,
    random: &mut Rng,
) -> Identity {
    Identity {
        id: metadata::new_node_id(random),
        cluster: None,
        shard_count,
        seed_node,
        expulsion: None,
    }
}
