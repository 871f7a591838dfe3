//! The cluster as the rest of a node sees it: who the members are, and which of them are up.

use std::sync::OnceLock;

use super::Links;
use super::links::NodeStats;
use super::metadata::replacement::{self, Loss};
use crate::base::{Name, NodeId};
use crate::catalog::{Catalog, CatalogHandle};
use crate::config::NodeName;

/// A node's view of its cluster, which combines the catalog's members with the state of the links.
pub struct Cluster {
    me: NodeId,
    pub(crate) links: Links,
    catalog: CatalogHandle,
    seed_node: OnceLock<Name>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) id: NodeId,
    pub(crate) name: Name,
    /// Whether it serves clients, and this node has a link to it.
    pub(crate) is_up: bool,
    /// Blank for a node that is down. Also blank for this node, whose own figures are at hand.
    pub(crate) stats: NodeStats,
}

impl Cluster {
    pub(crate) fn new(me: NodeId, links: Links, catalog: CatalogHandle) -> Self {
        Self {
            me,
            links,
            catalog,
            seed_node: OnceLock::new(),
        }
    }

    pub fn me(&self) -> NodeId {
        self.me
    }

    /// In the order of their names, this node among them.
    pub(crate) fn members(&self) -> Vec<Member> {
        let catalog = self.catalog.snapshot();
        let peers = self.links.peers();
        let Some(roster) = catalog.members() else {
            return Vec::new();
        };
        let mut members = Vec::new();
        for (id, name) in roster.members() {
            let peer = peers.iter().find(|peer| peer.id == id);
            let stats = peer.and_then(|peer| peer.stats.clone());
            members.push(Member {
                id,
                name: name.clone(),
                is_up: id == self.me || stats.is_some(),
                stats: stats.unwrap_or_default(),
            });
        }
        members.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        members
    }

    /// The empty node that has started under a member's name, and waits to take its place.
    pub(crate) fn waiting_successor(&self, member: NodeId, catalog: &Catalog) -> Option<NodeId> {
        let peers = self.links.peers();
        let mut of_this_cluster = peers.iter().filter(|peer| peer.cluster.is_some());
        of_this_cluster
            .find(|peer| replacement::predecessor_of(peer, catalog) == Some(member))
            .map(|peer| peer.id)
    }

    /// What would be lost if an empty node took a member's place.
    pub(crate) fn losses_without(&self, member: NodeId, catalog: &Catalog) -> Vec<Loss> {
        let peers = self.links.peers();
        replacement::losses(catalog, member, |node| {
            node == self.me || peers.iter().any(|peer| peer.id == node)
        })
    }

    /// Checks that this node can join the cluster of `seed_node`, and arranges for it to do so when
    /// it next stops. Returns false if it is already a member of that cluster.
    pub(crate) async fn prepare_to_join(&self, seed_node: NodeName) -> Result<bool, String> {
        let name = Name::from(seed_node.to_string());
        let catalog = self.catalog.snapshot();
        let members = self.members();
        match members.iter().find(|member| member.name == name) {
            Some(member) if member.id == self.me => return Err("a node cannot join itself".into()),
            Some(_) => return Ok(false),
            None if members.len() > 1 => {
                return Err(
                    "this node is in a cluster with others, which must forget it first".into(),
                );
            }
            None if catalog.all_queues().next().is_some() => {
                return Err(
                    "joining would erase this node's queues: delete them, or have the others join this node".into()
                );
            }
            None => {}
        }
        let probed = self.links.probe(seed_node).await;
        let peer = probed.map_err(|why| format!("cannot join {name}: {why}"))?;
        if peer.name != name {
            return Err(format!(
                "cannot join {name}: the node there calls itself {}",
                peer.name
            ));
        }
        if peer.stats.is_none() {
            return Err(format!("cannot join {name}: it is still starting"));
        }
        if self.seed_node.set(name).is_err() {
            return Err("this node is already joining a cluster".into());
        }
        Ok(true)
    }

    /// The node whose cluster this one is to join once it has stopped.
    pub(crate) fn seed_node(&self) -> Option<&Name> {
        self.seed_node.get()
    }
}
