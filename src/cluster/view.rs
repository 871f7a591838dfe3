//! The cluster as the rest of a node sees it: who the members are, and which of them are up.

use std::sync::OnceLock;

use super::Links;
use super::links::NodeStats;
use super::metadata::replacement::{self, Loss};
use crate::base::{Name, NodeId};
use crate::catalog::{Catalog, CatalogHandle};
use crate::config::NodeName;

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
    /// Blank for a node that is down, and for this one, which has them at first hand.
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
        let (catalog, peers) = (self.catalog.snapshot(), self.links.peers());
        let describe = |(id, name): (NodeId, &Name)| {
            let stats = peers
                .iter()
                .find(|peer| peer.id == id)
                .and_then(|peer| peer.stats.clone());
            Member {
                id,
                name: name.clone(),
                is_up: id == self.me || stats.is_some(),
                stats: stats.unwrap_or_default(),
            }
        };
        let mut members: Vec<_> = catalog
            .roster()
            .iter()
            .flat_map(|roster| roster.members())
            .map(describe)
            .collect();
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

    /// What an empty node would give up by taking a member's place.
    pub(crate) fn losses_without(&self, member: NodeId, catalog: &Catalog) -> Vec<Loss> {
        let peers = self.links.peers();
        replacement::losses(catalog, member, |node| {
            node == self.me || peers.iter().any(|peer| peer.id == node)
        })
    }

    /// Checks that this node can join the cluster of `sponsor`, and arranges for it to do so when it next stops. Returns
    /// false if it is a member of that cluster as it is.
    pub(crate) async fn prepare_to_join(&self, seed_node: NodeName) -> Result<bool, String> {
        let (name, catalog) = (Name::from(seed_node.to_string()), self.catalog.snapshot());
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
        match self
            .links
            .probe(seed_node)
            .await
            .map_err(|why| format!("cannot join {name}: {why}"))?
        {
            peer if peer.name != name => Err(format!(
                "cannot join {name}: the node there calls itself {}",
                peer.name
            )),
            peer if peer.stats.is_none() => {
                Err(format!("cannot join {name}: it is still starting"))
            }
            _ => self
                .seed_node
                .set(name)
                .map(|()| true)
                .map_err(|_| "this node is already joining a cluster".into()),
        }
    }

    /// Whom this node is to join, after a stop.
    pub(crate) fn seed_node(&self) -> Option<&Name> {
        self.seed_node.get()
    }
}
