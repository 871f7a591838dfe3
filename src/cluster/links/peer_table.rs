//! The table of links that are up. It passes on what arrives, and tells the shards and the
//! catalog's thread when a link comes or goes.
//!
//! It never touches a connection. When a method returns an error, the caller must close the link's
//! connection and then call [`PeerTable::remove`].

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use tokio::sync::oneshot;

use super::dialer::Route;
use super::frame::Lane;
use super::handle::LinkCommand;
use super::link::Link;
use super::router::BatchRouter;
use super::wire::{ControlFrame, Heartbeat, Neighbor};
use super::{
    Expulsion, Fence, LinkError, LinkEvent, LinkListener, LinkReport, Links, MembershipView,
    NodeStatus, PeerBatch, Protocols, QueueChanges, Refusal,
};
use crate::base::{Name, NodeId, Timestamp};
use crate::catalog::Catalog;

/// What exists once the shards run.
struct Serving {
    listener: Arc<dyn LinkListener>,
    router: BatchRouter,
}

pub(super) struct PeerTable {
    own: NodeStatus,
    membership: MembershipView,
    protocols: Protocols,
    handle: Links,
    on_event: Box<dyn Fn(LinkEvent) + Send>,
    links: BTreeMap<NodeId, Link>,
    /// The fence of each peer whose link went down. It is alive until every shard has heard of
    /// that, and until then no new link starts. So nothing meant for the old link can cross the new
    /// one.
    fences: BTreeMap<NodeId, Weak<()>>,
    serving: Option<Serving>,
    last_call_number: u64,
}

impl PeerTable {
    pub(super) fn new(
        mut own: NodeStatus,
        protocols: Protocols,
        handle: Links,
        on_event: Box<dyn Fn(LinkEvent) + Send>,
    ) -> Self {
        handle
            .progress()
            .begin(own.id, std::mem::take(&mut own.progress));
        Self {
            own,
            membership: MembershipView::default(),
            protocols,
            handle,
            on_event,
            links: BTreeMap::new(),
            fences: BTreeMap::new(),
            serving: None,
            last_call_number: 0,
        }
    }

    /// This node's status as it was at the start. [`Self::heartbeat`] has the current one.
    pub(super) fn own(&self) -> &NodeStatus {
        &self.own
    }

    pub(super) fn own_id(&self) -> NodeId {
        self.own.id
    }

    pub(super) fn protocols(&self) -> Protocols {
        self.protocols
    }

    pub(super) fn link(&self, node: NodeId) -> Option<&Link> {
        self.links.get(&node)
    }

    pub(super) fn link_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.links.get_mut(&node)
    }

    pub(super) fn nodes(&self) -> Vec<NodeId> {
        self.links.keys().copied().collect()
    }

    pub(super) fn link_named(&self, name: &Name) -> Option<&Link> {
        self.links.values().find(|link| link.peer.name == *name)
    }

    pub(super) fn name_of(&self, node: NodeId) -> Option<Name> {
        self.link(node).map(|link| link.peer.name.clone())
    }

    /// The possible relays to the node of this name.
    pub(super) fn routes_to(&self, name: &Name) -> Vec<Route> {
        let mut routes = Vec::new();
        for (&relay, link) in &self.links {
            let neighbor = link.neighbors.iter().find(|each| each.name == *name);
            if let Some(neighbor) = neighbor
                && link.is_direct()
            {
                let peer = neighbor.id;
                routes.push(Route { relay, peer });
            }
        }
        routes
    }

    pub(super) fn heartbeat(&self) -> Heartbeat {
        let cluster = self.membership.cluster;
        let status = NodeStatus {
            cluster,
            stats: self
                .serving
                .as_ref()
                .map(|serving| serving.listener.stats()),
            has_data: self.own.has_data && cluster.is_none(),
            progress: self.handle.progress().report(),
            ..self.own.clone()
        };
        let direct_links = self.links.values().filter(|link| link.is_direct());
        let neighbors = direct_links.map(|link| Neighbor {
            id: link.peer.id,
            name: link.peer.name.clone(),
        });
        Heartbeat {
            status,
            neighbors: neighbors.collect(),
            clock: None,
        }
    }

    pub(super) fn refusal(&self, peer: &NodeStatus) -> Option<Refusal> {
        let namesake = self.link_named(&peer.name);
        let is_name_taken =
            peer.name == self.own.name || namesake.is_some_and(|link| link.peer.id != peer.id);
        self.refusal_of_member(peer)
            .or_else(|| is_name_taken.then(|| Refusal::NameTaken(peer.name.clone())))
    }

    fn refusal_of_member(&self, peer: &NodeStatus) -> Option<Refusal> {
        if let Some(refusal) = self.membership.refusal(peer) {
            return Some(refusal);
        }
        let is_old_copy = self.handle.progress().is_old_copy(peer.id, &peer.progress);
        is_old_copy.then_some(Refusal::Expelled(Expulsion::RolledBack))
    }

    pub(super) fn notify(&self, event: LinkEvent) {
        (self.on_event)(event);
    }

    pub(super) fn set_membership(&mut self, membership: MembershipView) {
        self.handle.progress().set_cluster(membership.cluster);
        self.membership = membership;
        self.publish();
    }

    pub(super) fn open(&mut self, listener: Arc<dyn LinkListener>, catalog: &Catalog) {
        let router = BatchRouter::new(catalog);
        self.serving = Some(Serving { listener, router });
    }

    pub(super) fn update_queues(&mut self, routes: QueueChanges) {
        if let Some(Serving { listener, router }) = &mut self.serving {
            router.update(routes, &**listener);
        }
    }

    pub(super) fn is_fenced(&self, node: NodeId) -> bool {
        self.fences.contains_key(&node)
    }

    /// The peers whose fences every shard has dropped.
    pub(super) fn dropped_fences(&self) -> Vec<NodeId> {
        let nodes = self
            .fences
            .iter()
            .filter(|(_, fence)| fence.strong_count() == 0)
            .map(|(node, _)| *node)
            .collect();
        // Makes visible all that a shard sent before it dropped its fence.
        std::sync::atomic::fence(Ordering::Acquire);
        nodes
    }

    pub(super) fn lift_fence(&mut self, node: NodeId) {
        self.fences.remove(&node);
    }

    /// The caller must announce this node's status next, which lets the peer open its end.
    pub(super) fn add(&mut self, link: Link) {
        let node = link.peer.id;
        debug_assert!(!self.is_fenced(node) && !self.links.contains_key(&node));
        match link.relay.and_then(|relay| self.name_of(relay)) {
            Some(relay) => tracing::warn!(
                node = %link.peer.name,
                relay = %relay,
                "node is up, but cannot be reached directly: another node relays the link"
            ),
            None => tracing::info!(node = %link.peer.name, "node is up"),
        }
        self.links.insert(node, link);
        self.publish_and_notify();
    }

    pub(super) fn remove(&mut self, node: NodeId, why: &LinkError) {
        let Some(link) = self.links.remove(&node) else {
            return;
        };
        tracing::warn!(node = %link.peer.name, "node is down: {why}");
        self.publish_and_notify();
        if let Some(Serving { listener, router }) = &mut self.serving
            && link.is_open
        {
            router.forget(node);
            let fence = Fence::default();
            self.fences.insert(node, Arc::downgrade(&fence));
            listener.peer_down(node, fence);
        }
    }

    /// Makes a status the next frame on every link.
    pub(super) fn announce(&mut self, now: Timestamp) {
        let mut heartbeat = self.heartbeat();
        for link in self.links.values_mut() {
            heartbeat.clock = Some(link.clock_offset.reading(now));
            link.unsent_status = Some(ControlFrame::Status(heartbeat.to_sections()).encode());
        }
    }

    /// Fails if the peer no longer belongs. Otherwise opens the link, if the shards run at both
    /// ends.
    pub(super) fn admit_or_refuse(&mut self, node: NodeId) -> Result<(), LinkError> {
        if let Some(refusal) = self
            .link(node)
            .and_then(|link| self.refusal_of_member(&link.peer))
        {
            return Err(LinkError::Refused(refusal));
        }
        if let Some(link) = self.links.get_mut(&node)
            && let Some(serving) = &self.serving
            && !link.is_open
            && link.peer.stats.is_some()
        {
            link.is_open = true;
            serving.listener.peer_up(node);
        }
        Ok(())
    }

    pub(super) fn forget_abandoned_calls(&mut self) {
        for link in self.links.values_mut() {
            link.pending_calls.retain(|_, reply| !reply.is_closed());
        }
    }

    /// The message is dropped if the link is down.
    pub(super) fn send(
        &mut self,
        to: NodeId,
        lane: Lane,
        message: Vec<u8>,
    ) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) => link.send(lane, message.into()),
            None => Ok(()),
        }
    }

    pub(super) fn send_batch(&mut self, to: NodeId, batch: PeerBatch) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) if link.is_open => {
                link.send(Lane::Queue(batch.queue, batch.priority), batch.bytes)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn send_request(
        &mut self,
        to: NodeId,
        request: Vec<u8>,
        reply: oneshot::Sender<Vec<u8>>,
    ) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) if link.is_open => {
                self.last_call_number += 1;
                link.pending_calls.insert(self.last_call_number, reply);
                link.send(Lane::Request(self.last_call_number), request.into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn handle_batch(&mut self, from: NodeId, batch: PeerBatch) -> Result<(), LinkError> {
        let is_open = self.links.get(&from).is_some_and(|link| link.is_open);
        if let Some(Serving { listener, router }) = &mut self.serving
            && is_open
        {
            router.route(from, batch, &**listener);
            if router.is_overfull() {
                return Err(LinkError::CatalogBehind);
            }
        }
        Ok(())
    }

    pub(super) fn handle_request(&self, from: NodeId, number: u64, request: Vec<u8>) {
        let (Some(link), Some(answerer)) = (self.link(from), self.handle.shared.answerer.get())
        else {
            return;
        };
        let handle = self.handle.clone();
        let link_serial = link.serial;
        let reply = move |response| {
            handle.command(LinkCommand::Response {
                to: from,
                link_serial,
                number,
                response,
            });
        };
        answerer(request, Box::new(reply));
    }

    pub(super) fn handle_response(&mut self, from: NodeId, number: u64, response: Vec<u8>) {
        if let Some(link) = self.links.get_mut(&from)
            && let Some(reply) = link.pending_calls.remove(&number)
        {
            _ = reply.send(response);
        }
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        from: NodeId,
        heartbeat: Heartbeat,
        now: Timestamp,
    ) -> Result<(), LinkError> {
        let Some(link) = self.links.get_mut(&from) else {
            return Ok(());
        };
        let peer = heartbeat.status;
        if peer.id != from {
            return Err(LinkError::Violation("the status of another node"));
        }
        let concerns_catalog = peer.cluster != link.peer.cluster
            || peer.stats.is_some() != link.peer.stats.is_some()
            || peer.is_drained() != link.peer.is_drained();
        link.peer = peer;
        link.neighbors = heartbeat.neighbors;
        if let Some(reading) = heartbeat.clock {
            link.clock_offset.record(reading, now);
        }
        self.admit_or_refuse(from)?;
        let peer = &self.links[&from].peer;
        self.handle
            .progress()
            .learn(peer.cluster, &peer.progress, &self.membership.retired);
        self.log_clock_offset(from);
        if concerns_catalog {
            self.publish_and_notify();
        } else {
            self.publish();
        }
        Ok(())
    }

    fn log_clock_offset(&mut self, node: NodeId) {
        let Some(report) = self.link(node).map(|link| self.report(link)) else {
            return;
        };
        let link = self.links.get_mut(&node).expect("it was just found");
        if link.has_clock_warning == report.clocks_disagree() {
            return;
        }
        link.has_clock_warning = report.clocks_disagree();
        if report.clocks_disagree() {
            tracing::warn!(
                node = %report.peer,
                offset_millis = report.clock_offset_millis,
                "the node's clock disagrees with this one's: messages may expire or be released at \
                 the wrong time. Check NTP on both"
            );
        } else {
            tracing::info!(node = %report.peer, "the node's clock agrees with this one's again");
        }
    }

    fn report(&self, link: &Link) -> LinkReport {
        LinkReport {
            peer: link.peer.name.clone(),
            relayed_by: link.relay.and_then(|relay| self.name_of(relay)),
            clock_offset_millis: link.clock_offset.millis(),
            protocol: self.protocols.newest.min(link.protocols.newest),
        }
    }

    /// Publishes the peers, and wakes the catalog's thread for them.
    fn publish_and_notify(&self) {
        self.publish();
        self.notify(LinkEvent::Peers(self.handle.peers()));
    }

    /// Shows other threads the peers as they now are.
    pub(super) fn publish(&self) {
        let shared = &self.handle.shared;
        let peers = self.links.values().map(|link| link.peer.clone());
        shared.peers.store(Arc::new(peers.collect()));
        let reports = self.links.values().map(|link| self.report(link));
        shared.reports.store(Arc::new(reports.collect()));
        let lowest_protocol = self.lowest_protocol();
        shared
            .lowest_protocol
            .store(lowest_protocol, Ordering::Release);
        self.publish_alarms();
    }

    fn lowest_protocol(&self) -> u32 {
        let Protocols { oldest, newest } = self.protocols;
        let protocol_of = |name: &Name| match self.link_named(name) {
            Some(link) => newest.min(link.protocols.newest),
            None if *name == self.own.name => newest,
            None => oldest,
        };
        let protocols = self.membership.members.iter().map(protocol_of);
        protocols.min().unwrap_or(oldest)
    }

    fn publish_alarms(&self) {
        let mut memory = false;
        let mut disk = false;
        for link in self.links.values() {
            if let Some(stats) = &link.peer.stats {
                memory |= stats.memory_alarm;
                disk |= stats.disk_alarm;
            }
        }
        let shared = &self.handle.shared;
        let had_memory = shared.memory_alarm.swap(memory, Ordering::AcqRel);
        let had_disk = shared.disk_alarm.swap(disk, Ordering::AcqRel);
        if had_memory == memory && had_disk == disk {
            return;
        }
        if memory || disk {
            tracing::warn!(
                memory,
                disk,
                "another node has an alarm: publishers are blocked"
            );
        } else {
            tracing::info!("no other node has an alarm any more");
        }
        if let Some(serving) = &self.serving {
            serving.listener.alarm_changed();
        }
    }
}
