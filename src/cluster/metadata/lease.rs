//! Leases on the catalog. While a node holds one, its snapshot has every change that any node has
//! acknowledged, so it may route and answer from that snapshot.
//!
//! Leases come from a quorum of voters and not from the leader, so elections do not interrupt them,
//! and a deposed leader can give away nothing.
//!
//! - A voter's *grant* names the index that the voter has applied. It counts for the holder once
//!   the holder has applied that index too, and until [`LEASE`] after the request was sent.
//! - A voter's *floor* is the lowest index that any node may still be serving on its grants.
//! - A change is acknowledged once a majority of the voters have floors at or above its index.
//! - A node holds a lease while it has grants from at least half of the voters.
//!
//! Any half and any majority share a voter. That voter's floor shows that the holder has applied
//! the change, or that the grant has run out.
//!
//! The two may disagree on who the voters are, but only by one step of joint consensus, in which
//! the overlap remains. That is because the leader takes no such step until the last one has been
//! acknowledged: see [`Leases::is_membership_acknowledged`].

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{NodeId, SteadyTime};
use crate::cluster::links::Incarnation;
use crate::message::GroupMembers;

/// How long a grant lasts for its holder. A node that dies delays changes for about this long.
pub(crate) const LEASE: Duration = Duration::from_secs(3);
/// How long the voter honours a grant. The excess allows for clocks that run at different rates.
const GRANT_HONOURED_FOR: Duration = Duration::from_millis(3150);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// A node that lags by one to two of these gets no more grants, or it would delay every change.
const LAG_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// Any of these may be lost, repeated or reordered.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LeaseMessage {
    Request(Request, Progress),
    Grant {
        request: Request,
        index: u64,
    },
    Progress(Progress),
    /// The sender is stopping. It has given up its lease, and will not ask for another.
    Release(Incarnation),
    Released(Incarnation),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    /// Keeps a restarted node from taking a grant that it asked for before the restart.
    incarnation: Incarnation,
    /// The requester's steady time. Only the requester interprets it.
    sent_at_millis: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The sender serves no snapshot older than this index.
    applied: u64,
    /// The lowest index that any node may still be serving on the sender's grants.
    floor: u64,
}

/// One node's leases, both as a holder and as a voter.
///
/// Give it input with the `set_` and `handle_` methods, and with [`tick`](Self::tick). After any of
/// those, put [`lease_until`](Self::lease_until) into effect *before* sending what
/// [`take_messages`](Self::take_messages) returns: the messages promise that a shortened lease has
/// ended.
pub(crate) struct Leases {
    me: NodeId,
    incarnation: Incarnation,
    started_at: SteadyTime,
    /// The index of the published snapshot.
    applied: u64,
    /// Raft's members as of that index. Its voters give the grants.
    raft_members: GroupMembers,
    /// The catalog's members as of that index. Only they may hold a lease.
    members: BTreeSet<NodeId>,
    /// The index at which either of those last changed.
    membership_changed_at: u64,
    peers: BTreeMap<NodeId, Peer>,
    lag: LagSamples,
    requested_at: Option<SteadyTime>,
    is_released: bool,
    /// What the linked peers were last told.
    announced: Option<Progress>,
    outbox: Vec<(NodeId, LeaseMessage)>,
}

#[derive(Default)]
struct Peer {
    is_linked: bool,
    incarnation: Option<Incarnation>,
    progress: Progress,
    /// This node's grants to the peer.
    given: Vec<GivenGrant>,
    /// The peer's grants to this node.
    received: Vec<ReceivedGrant>,
    knows_of_release: bool,
}

struct GivenGrant {
    index: u64,
    /// Set at the next tick. The time that came with the request may have been read before the
    /// request was even sent, if the process was frozen in between.
    expires_at: Option<SteadyTime>,
}

struct ReceivedGrant {
    index: u64,
    expires_at: SteadyTime,
}

/// What this node had applied at the last two samples.
#[derive(Default)]
struct LagSamples {
    older: u64,
    newer: u64,
    next_at: SteadyTime,
}

#[derive(Clone, Copy)]
enum Quorum {
    /// At least half of the voters, as a lease needs.
    Half,
    /// More than half, as an acknowledgement needs.
    Majority,
}

impl Quorum {
    fn size(self, voter_count: usize) -> usize {
        match self {
            Self::Half => voter_count.div_ceil(2),
            Self::Majority => voter_count / 2 + 1,
        }
    }
}

impl Leases {
    pub(crate) fn new(me: NodeId, incarnation: Incarnation, now: SteadyTime) -> Self {
        Self {
            me,
            incarnation,
            started_at: now,
            applied: 0,
            raft_members: GroupMembers::default(),
            members: BTreeSet::new(),
            membership_changed_at: 0,
            peers: BTreeMap::new(),
            lag: LagSamples::default(),
            requested_at: None,
            is_released: false,
            announced: None,
            outbox: Vec::new(),
        }
    }

    /// To be called once the snapshot of `index` is published. The first call must be for an index
    /// no lower than any that this node applied before it restarted.
    pub(crate) fn set_applied(
        &mut self,
        index: u64,
        raft_members: &GroupMembers,
        members: BTreeSet<NodeId>,
    ) {
        debug_assert!(index > self.applied);
        if self.applied == 0 {
            self.assume_earlier_grants(raft_members, &members);
        }
        if *raft_members != self.raft_members || members != self.members {
            self.raft_members = raft_members.clone();
            self.members = members;
            self.membership_changed_at = index;
        }
        self.applied = index;
    }

    /// Grants are not stored, so after a restart any node may hold one, of any age of the catalog.
    /// A removed member stays in Raft's configuration until its lease has surely ended.
    fn assume_earlier_grants(&mut self, raft_members: &GroupMembers, members: &BTreeSet<NodeId>) {
        let mut holders = members.clone();
        holders.extend(raft_members.all_voters());
        holders.extend(&raft_members.learners);
        holders.remove(&self.me);
        for holder in holders {
            let peer = self.peers.entry(holder).or_default();
            peer.given.push(GivenGrant {
                index: 0,
                expires_at: Some(self.started_at + GRANT_HONOURED_FOR),
            });
        }
    }

    /// `linked` is every node that there is a link to now.
    pub(crate) fn set_linked(&mut self, linked: impl Iterator<Item = (NodeId, Incarnation)>) {
        for peer in self.peers.values_mut() {
            peer.is_linked = false;
        }
        for (node, incarnation) in linked {
            let peer = self.peers.entry(node).or_default();
            peer.is_linked = true;
            // A node that has restarted speaks for itself again, in case it lost data meanwhile.
            if peer.incarnation != Some(incarnation) {
                peer.incarnation = Some(incarnation);
                peer.progress = Progress::default();
            }
        }
        self.announced = None;
    }

    pub(crate) fn handle_message(&mut self, from: NodeId, message: LeaseMessage) {
        let Some(peer) = self.peers.get_mut(&from) else {
            return;
        };
        match message {
            LeaseMessage::Progress(progress) => peer.record_progress(progress),
            LeaseMessage::Request(request, progress) => {
                peer.record_progress(progress);
                let is_lagging = peer.progress.applied < self.lag.older;
                if self.members.contains(&from) && !is_lagging {
                    let index = self.applied;
                    peer.given.push(GivenGrant {
                        index,
                        expires_at: None,
                    });
                    self.outbox
                        .push((from, LeaseMessage::Grant { request, index }));
                }
            }
            LeaseMessage::Grant { request, index } if request.incarnation == self.incarnation => {
                let expires_at = SteadyTime(request.sent_at_millis) + LEASE;
                peer.received.push(ReceivedGrant { index, expires_at });
            }
            LeaseMessage::Release(incarnation) if peer.incarnation == Some(incarnation) => {
                peer.given.clear();
                self.outbox
                    .push((from, LeaseMessage::Released(incarnation)));
            }
            LeaseMessage::Released(incarnation) if incarnation == self.incarnation => {
                peer.knows_of_release = true
            }
            // These are from or for an earlier incarnation.
            LeaseMessage::Grant { .. } | LeaseMessage::Release(_) | LeaseMessage::Released(_) => {}
        }
    }

    /// `now` must have been read after all the messages that were handled so far had arrived.
    pub(crate) fn tick(&mut self, now: SteadyTime) {
        for peer in self.peers.values_mut() {
            peer.expire_grants(now);
        }
        self.peers.retain(|node, peer| {
            peer.is_linked || !peer.given.is_empty() || self.members.contains(node)
        });
        if now >= self.lag.next_at {
            self.lag = LagSamples {
                older: self.lag.newer,
                newer: self.applied,
                next_at: now + LAG_SAMPLE_INTERVAL,
            };
        }
        if self.is_released {
            self.send_release();
        } else if self.members.contains(&self.me) {
            self.renew(now);
        }
    }

    /// Without a lease, it asks at every tick.
    fn renew(&mut self, now: SteadyTime) {
        let is_fresh = |requested_at| now < requested_at + RENEWAL_INTERVAL;
        if now < self.lease_until() && self.requested_at.is_some_and(is_fresh) {
            return;
        }
        self.requested_at = Some(now);
        let request = Request {
            incarnation: self.incarnation,
            sent_at_millis: now.0,
        };
        self.broadcast(LeaseMessage::Request(request, self.progress()));
    }

    /// Gives up the lease for good, so that nobody waits for it to run out after a clean stop.
    pub(crate) fn release(&mut self) {
        self.is_released = true;
        self.send_release();
    }

    /// Whether every linked node has heard of the release.
    pub(crate) fn is_release_known(&self) -> bool {
        self.peers
            .values()
            .all(|peer| peer.knows_of_release || !peer.is_linked)
    }

    fn send_release(&mut self) {
        for (&node, peer) in &self.peers {
            if peer.is_linked && !peer.knows_of_release {
                self.outbox
                    .push((node, LeaseMessage::Release(self.incarnation)));
            }
        }
    }

    /// This moves back as well as forward, since only the present voters' grants count.
    pub(crate) fn lease_until(&self) -> SteadyTime {
        if self.is_released || !self.members.contains(&self.me) {
            return SteadyTime(0);
        }
        let granted_until = |voter: NodeId| {
            if voter == self.me {
                return u64::MAX;
            }
            let grants = self.peers.get(&voter).map_or(&[][..], |it| &it.received);
            let usable = grants.iter().filter(|grant| grant.index <= self.applied);
            usable.map(|grant| grant.expires_at.0).max().unwrap_or(0)
        };
        SteadyTime(self.reached_by(Quorum::Half, granted_until))
    }

    /// Every node has applied the entries up to this index, or cannot hold a lease until it has.
    pub(crate) fn acknowledged_index(&self) -> u64 {
        let floor_of = |voter: NodeId| {
            if voter == self.me {
                return self.floor();
            }
            self.peers.get(&voter).map_or(0, |it| it.progress.floor)
        };
        // This node knows the voters only as of what it has applied.
        self.reached_by(Quorum::Majority, floor_of)
            .min(self.applied)
    }

    /// Whether no node can still hold a lease by an earlier set of members or voters.
    pub(crate) fn is_membership_acknowledged(&self) -> bool {
        self.acknowledged_index() >= self.membership_changed_at
    }

    pub(crate) fn take_messages(&mut self) -> Vec<(NodeId, LeaseMessage)> {
        let progress = self.progress();
        if self.announced != Some(progress) {
            self.announced = Some(progress);
            self.broadcast(LeaseMessage::Progress(progress));
        }
        std::mem::take(&mut self.outbox)
    }

    fn progress(&self) -> Progress {
        Progress {
            applied: self.applied,
            floor: self.floor(),
        }
    }

    /// A holder serves nothing older than its oldest grant, nor than what it says it has applied.
    fn floor(&self) -> u64 {
        let mut floor = self.applied;
        for peer in self.peers.values() {
            if let Some(oldest) = peer.given.iter().map(|grant| grant.index).min() {
                floor = floor.min(oldest.max(peer.progress.applied));
            }
        }
        floor
    }

    /// The highest value that a quorum of the voters has reached. In a joint configuration that
    /// takes a quorum of the old voters and one of the new.
    fn reached_by(&self, quorum: Quorum, value_of: impl Fn(NodeId) -> u64) -> u64 {
        let reached_in = |voters: &Vec<NodeId>| {
            let mut values: Vec<u64> = voters.iter().map(|&voter| value_of(voter)).collect();
            values.sort_unstable();
            values[values.len() - quorum.size(values.len())]
        };
        [&self.raft_members.voters, &self.raft_members.outgoing]
            .into_iter()
            .filter(|voters| !voters.is_empty())
            .map(reached_in)
            .min()
            .unwrap_or(0)
    }

    fn broadcast(&mut self, message: LeaseMessage) {
        for (&node, peer) in &self.peers {
            if peer.is_linked {
                self.outbox.push((node, message));
            }
        }
    }
}

impl Peer {
    fn expire_grants(&mut self, now: SteadyTime) {
        for grant in &mut self.given {
            grant.expires_at.get_or_insert(now + GRANT_HONOURED_FOR);
        }
        self.given.retain(|grant| grant.expires_at > Some(now));
        self.received.retain(|grant| grant.expires_at > now);
    }

    /// Messages may be reordered, so the figures only rise.
    fn record_progress(&mut self, progress: Progress) {
        self.progress.applied = self.progress.applied.max(progress.applied);
        self.progress.floor = self.progress.floor.max(progress.floor);
    }
}
