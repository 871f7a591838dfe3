//! What a node that belongs to no cluster should do, given whom it can see.
//!
//! A blank node founds a cluster only once it has seen that every listed node is blank too. Less
//! would let two wiped nodes begin afresh while the one with all the data is down. Where nobody
//! lists the nodes, it also waits a while for as many as the cluster is meant to have.

use std::time::Duration;

use crate::base::Name;
use crate::cluster::links::{ClusterId, NodeStatus};
use crate::config::FounderWait;

/// How long a node with data looks for an existing cluster before it founds one.
const DISCOVERY_TIME: Duration = Duration::from_secs(1);

/// The nodes that a cluster is to be formed with.
pub(crate) struct Expected {
    /// Each of these must be reached.
    pub(crate) listed: Vec<Name>,
    /// The one blank node that may found the cluster. `None` while that is not known.
    pub(crate) founder: Option<Name>,
    /// `None` if `listed` is all that there is to wait for.
    pub(crate) founder_wait: Option<FounderWait>,
    pub(crate) is_from_dns: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Wait(Awaited),
    /// Begin a new cluster, from this node's data if it has any.
    Found,
    Join(ClusterId),
    /// This node has data, and so has the other or its cluster.
    Conflict(Name),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Awaited {
    /// These nodes, to be reached.
    Nodes(Vec<Name>),
    /// This many more nodes, whichever they are.
    MoreNodes(usize),
    /// This node, to found the cluster.
    Founder(Name),
    /// To learn which node is to found the cluster.
    Discovery,
}

impl Expected {
    /// Of the listed nodes, the one whose name sorts first is the founder.
    pub(crate) fn listed(listed: Vec<Name>, founder_wait: Option<FounderWait>) -> Self {
        Self {
            founder: listed.iter().min().cloned(),
            listed,
            founder_wait,
            is_from_dns: false,
        }
    }
}

/// `peers` are the nodes that there is a link to, and `waited` is the time since the start.
pub(crate) fn next_step(
    own: &NodeStatus,
    expected: &Expected,
    peers: &[NodeStatus],
    waited: Duration,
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
    if own.has_data && waited > DISCOVERY_TIME {
        return Step::Found;
    }
    let is_missing =
        |name: &&Name| **name != own.name && peers.iter().all(|peer| peer.name != **name);
    let missing: Vec<_> = expected.listed.iter().filter(is_missing).cloned().collect();
    if !missing.is_empty() {
        return Step::Wait(Awaited::Nodes(missing));
    }

    // A node with data founds the cluster in place of any blank one.
    let with_data = peers.iter().chain([own]).find(|node| node.has_data);
    let Some(founder) = with_data
        .map(|node| &node.name)
        .or(expected.founder.as_ref())
    else {
        return Step::Wait(Awaited::Discovery);
    };
    if *founder != own.name {
        return Step::Wait(Awaited::Founder(founder.clone()));
    }
    // Two nodes may have had different answers from DNS, each with its own name first.
    if expected.is_from_dns
        && with_data.is_none()
        && let Some(earlier) = peers.iter().find(|peer| peer.name < own.name)
    {
        return Step::Wait(Awaited::Founder(earlier.name.clone()));
    }
    if let Some(founder_wait) = expected.founder_wait {
        let lacking = usize::from(founder_wait.node_count).saturating_sub(peers.len() + 1);
        if lacking > 0 && founder_wait.timeout.is_none_or(|timeout| waited < timeout) {
            return Step::Wait(Awaited::MoreNodes(lacking));
        }
    }
    Step::Found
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

    fn member(name: &str) -> NodeStatus {
        NodeStatus {
            cluster: Some(ClusterId(7)),
            ..blank(name)
        }
    }

    fn step(own: NodeStatus, peers: &[NodeStatus]) -> Step {
        let expected = Expected::listed(vec!["c".into(), "a".into(), "b".into()], None);
        next_step(&own, &expected, peers, Duration::MAX)
    }

    fn awaits_founder(name: &str) -> Step {
        Step::Wait(Awaited::Founder(name.into()))
    }

    #[test]
    fn only_the_first_blank_node_founds_and_only_once_it_has_seen_all() {
        let awaits_c = Step::Wait(Awaited::Nodes(vec!["c".into()]));
        assert_eq!(step(blank("a"), &[blank("b")]), awaits_c);
        assert_eq!(step(blank("a"), &[blank("b"), blank("c")]), Step::Found);
        assert_eq!(
            step(blank("b"), &[blank("a"), blank("c")]),
            awaits_founder("a")
        );
        let all = [blank("a"), blank("b"), blank("c")];
        assert_eq!(step(blank("0"), &all), awaits_founder("a"));
    }

    #[test]
    fn data_makes_a_founder_and_never_a_joiner() {
        assert_eq!(step(with_data("c"), &[]), Step::Found);
        assert_eq!(
            step(blank("a"), &[blank("b"), with_data("c")]),
            awaits_founder("c")
        );
        assert_eq!(step(blank("a"), &[member("b")]), Step::Join(ClusterId(7)));
        assert_eq!(
            step(with_data("a"), &[member("b")]),
            Step::Conflict("b".into())
        );
    }

    #[test]
    fn seed_waits_a_while_for_the_others_and_they_wait_for_it_for_ever() {
        let founder_wait = FounderWait {
            node_count: 3,
            timeout: Some(Duration::from_secs(10)),
        };
        let expected = Expected::listed(vec!["seed".into()], Some(founder_wait));
        let step = |own, peers: &[NodeStatus], seconds| {
            next_step(&blank(own), &expected, peers, Duration::from_secs(seconds))
        };
        assert_eq!(
            step("seed", &[blank("b")], 9),
            Step::Wait(Awaited::MoreNodes(1))
        );
        assert_eq!(step("seed", &[blank("b")], 10), Step::Found);
        assert_eq!(step("seed", &[blank("b"), blank("c")], 0), Step::Found);
        assert_eq!(step("seed", &[member("b")], 0), Step::Join(ClusterId(7)));
        let awaits_seed = Step::Wait(Awaited::Nodes(vec!["seed".into()]));
        assert_eq!(step("b", &[blank("c")], 1000), awaits_seed);
    }
}
