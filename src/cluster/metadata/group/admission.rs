//! How a node becomes a member. It asks every node that it is linked to, again and again, and any
//! member may propose to admit it.
//!
//! No member may propose an admission that would give up messages. That takes an operator.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{MetadataMessage, MetadataRaft, RaftOutput};
use crate::base::{NodeId, SteadyTime};
use crate::catalog::{Command, MembershipCommand};
use crate::cluster::metadata::replacement;

const ASK_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Admission {
    /// When this node next asks, if it is no member.
    ask_at: SteadyTime,
    /// Why this node has not been admitted, as a member last put it.
    would_lose: Option<String>,
    /// The nodes that have asked since the last `advance`, each with the member whose data it has.
    applicants: BTreeMap<NodeId, Option<NodeId>>,
}

enum Decision {
    Propose(MembershipCommand),
    Refuse(MetadataMessage),
    Ignore,
}

impl Admission {
    pub(super) fn new(now: SteadyTime) -> Self {
        Self {
            ask_at: now,
            would_lose: None,
            applicants: BTreeMap::new(),
        }
    }

    pub(super) fn add_applicant(&mut self, node: NodeId, has_data_of: Option<NodeId>) {
        self.applicants.insert(node, has_data_of);
    }

    pub(super) fn record_refusal(&mut self, would_lose: String) {
        self.would_lose = Some(would_lose);
    }
}

impl MetadataRaft {
    /// While this node waits to take a member's place, what would be lost by that.
    pub(crate) fn would_lose(&self) -> Option<&str> {
        let is_admitted = self.catalog().members().is_some();
        if is_admitted {
            return None;
        }
        self.admission.would_lose.as_deref()
    }

    pub(super) fn ask_for_admission(&mut self, now: SteadyTime, output: &mut impl RaftOutput) {
        let storage = self.raft.log();
        let is_member = storage.state.is_member(self.me());
        if is_member || now < self.admission.ask_at || self.peers.is_empty() {
            return;
        }
        self.admission.ask_at = now + ASK_INTERVAL;
        let request = match storage.predecessor() {
            Some(predecessor) => MetadataMessage::Rejoin(predecessor),
            None => MetadataMessage::Join,
        };
        for peer in self.peers.linked() {
            output.send(peer, &request);
        }
    }

    pub(super) fn consider_applicants(&mut self, now: SteadyTime, output: &mut impl RaftOutput) {
        while let Some((applicant, has_data_of)) = self.admission.applicants.pop_first() {
            match self.decide(applicant, has_data_of, now) {
                Decision::Propose(change) => {
                    self.proposer
                        .submit_unanswered(Command::Membership(change), now);
                }
                Decision::Refuse(answer) => output.send(applicant, &answer),
                Decision::Ignore => {}
            }
        }
    }

    fn decide(&self, applicant: NodeId, has_data_of: Option<NodeId>, now: SteadyTime) -> Decision {
        let catalog = self.catalog();
        let (Some(peer), Some(members)) = (self.peers.status(applicant), catalog.members()) else {
            return Decision::Ignore;
        };
        let is_admitted = members.name(applicant).is_some();
        // Without a lease, this node may not know all the queues. The applicant asks again.
        let has_lease = now < self.lease_until();
        if is_admitted || !has_lease {
            return Decision::Ignore;
        }
        if let Some(predecessor) = has_data_of {
            if !members.can_rejoin(&peer.name, predecessor) {
                return Decision::Refuse(MetadataMessage::NoPlace);
            }
            return Decision::Propose(MembershipCommand::Rejoin {
                node: applicant,
                name: peer.name.clone(),
                predecessor,
            });
        }
        // An empty node with a member's name would take that member's place, without its data.
        let predecessor = replacement::predecessor_of(peer, catalog);
        if let Some(member) = predecessor {
            let losses = replacement::losses(catalog, member, |node| self.peers.is_up(node));
            if !losses.is_empty() {
                let summary = replacement::summarize(&losses, 0);
                return Decision::Refuse(MetadataMessage::WouldLose(summary));
            }
        }
        Decision::Propose(MembershipCommand::AdmitWithoutLoss {
            node: applicant,
            name: peer.name.clone(),
            predecessor,
        })
    }
}
