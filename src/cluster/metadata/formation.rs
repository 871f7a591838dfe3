//! What a node that belongs to no cluster should do, given whom it can see.
//!
//! A blank node founds a cluster only once it has seen that every listed node is blank too. Less
//! would let two wiped nodes begin afresh while the one with all the data is down.

use crate::base::Name;
use crate::cluster::links::{ClusterId, NodeStatus};

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// For these nodes to be reached, or else for another to found the cluster.
    Wait(Vec<Name>),
    /// Begin a new cluster, from this node's data if it has any.
    Found,
    Join(ClusterId),
    /// This node has data, and so has the other or its cluster.
    Conflict(Name),
}

/// `listed` are the nodes that the configuration names, and `peers` those that there is a link to.
/// `has_looked` says that the nodes which are running have had time to answer.
pub(crate) fn next_step(
    own: &NodeStatus,
    listed: &[Name],
    peers: &[NodeStatus],
    has_looked: bool,
) -> Step {
    let has_a_catalog = |peer: &&NodeStatus| peer.has_data || peer.cluster.is_some();
    if own.has_data
        && let Some(rival) = peers.iter().find(has_a_catalog)
    {
        return Step::Conflict(rival.name.clone());
    }
    if let Some(cluster) = peers.iter().find_map(|peer| peer.cluster) {
        return Step::Join(cluster);
    }
    let is_missing =
        |name: &&Name| **name != own.name && peers.iter().all(|peer| peer.name != **name);
    let missing: Vec<_> = listed.iter().filter(is_missing).cloned().collect();
    let is_founder = if own.has_data {
        missing.is_empty() || has_looked
    } else {
        // Of several blank nodes, the one whose name sorts first founds the cluster.
        let is_first = listed.iter().min().is_none_or(|first| *first == own.name);
        missing.is_empty() && is_first && peers.iter().all(|peer| !peer.has_data)
    };
    if is_founder {
        Step::Found
    } else {
        Step::Wait(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{BootEpoch, NodeId};
    use crate::cluster::links::Incarnation;

    fn blank(name: &str) -> NodeStatus {
        let run = Incarnation {
            epoch: BootEpoch(1),
            nonce: 0,
        };
        NodeStatus {
            id: NodeId(1),
            name: name.into(),
            incarnation: run,
            cluster: None,
            has_data: false,
            stats: None,
            progress: Default::default(),
        }
    }

    fn with_data(name: &str) -> NodeStatus {
        NodeStatus {
            has_data: true,
            ..blank(name)
        }
    }

    fn step(own: NodeStatus, peers: &[NodeStatus]) -> Step {
        next_step(&own, &["c".into(), "a".into(), "b".into()], peers, true)
    }

    #[test]
    fn only_the_first_blank_node_founds_and_only_once_it_has_seen_all() {
        assert_eq!(
            step(blank("a"), &[blank("b")]),
            Step::Wait(vec!["c".into()])
        );
        assert_eq!(step(blank("a"), &[blank("b"), blank("c")]), Step::Found);
        assert_eq!(
            step(blank("b"), &[blank("a"), blank("c")]),
            Step::Wait(vec![])
        );
        assert_eq!(
            step(blank("0"), &[blank("a"), blank("b"), blank("c")]),
            Step::Wait(vec![])
        );
    }

    #[test]
    fn data_makes_a_founder_and_never_a_joiner() {
        let member = || NodeStatus {
            cluster: Some(ClusterId(7)),
            ..blank("b")
        };
        assert_eq!(step(with_data("c"), &[]), Step::Found);
        assert_eq!(
            step(blank("a"), &[blank("b"), with_data("c")]),
            Step::Wait(vec![])
        );
        assert_eq!(step(blank("a"), &[member()]), Step::Join(ClusterId(7)));
        assert_eq!(
            step(with_data("a"), &[member()]),
            Step::Conflict("b".into())
        );
    }
}
