//! The links that are up: what waits to be sent on each, where what arrives goes, and who must hear
//! when one comes or goes. It never touches a connection. Where a method fails, the caller closes
//! the link's connection, and then calls [`PeerTable::remove`].

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::clock_offset::ClockOffset;
use super::connection::Peer;
use super::dialer::Route;
use super::frame::{FrameBuffer, FrameKind, Lane, MAX_MESSAGE_BYTES, Reassembler};
use super::handle::LinkCommand;
use super::router::BatchRouter;
use super::scheduler::Scheduler;
use super::wire::{ControlFrame, Heartbeat, Neighbor};
use super::{
    Event, Expulsion, Fence, LinkError, LinkListener, LinkReport, Links, MembershipView, PeerBatch,
    Protocols, Refusal, Routes, Status, StreamId,
};
use crate::base::{Name, NodeId, Timestamp};
use crate::catalog::Catalog;

/// Senders keep to their credit, so only a peer that talks and does not listen gets here.
const MAX_QUEUED_BYTES: usize = 768 << 20;

pub(crate) struct Link {
    pub(crate) peer: Status,
    pub(crate) serial: u64,
    pub(crate) stream: StreamId,
    /// The node that carries it, if it is not direct.
    pub(crate) relay: Option<NodeId>,
    pub(crate) flow: Flow,
    pub(crate) neighbors: Vec<Neighbor>,
    pub(crate) scheduler: Scheduler,
    pub(crate) reassembler: Reassembler,
    protocols: Protocols,
    /// Whether the shards have been told that it is up.
    is_open: bool,
    /// Goes ahead of all that is scheduled, so that the peer has opened its end of the link before
    /// any parcel comes. A newer one replaces it.
    unsent_status: Option<Bytes>,
    questions: BTreeMap<u64, oneshot::Sender<Vec<u8>>>,
    clock_offset: ClockOffset,
    has_clock_warning: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Running,
    /// This node has sent `Pause`, and moves the link to `target` when the peer agrees.
    Moving {
        target: StreamId,
    },
    /// This node has agreed to a `Pause`, and waits for `Resume`.
    Paused,
}

impl Link {
    pub(crate) fn new(peer: Peer, serial: u64, stream: StreamId, relay: Option<NodeId>) -> Self {
        Self {
            peer: peer.status,
            serial,
            stream,
            relay,
            flow: Flow::Running,
            neighbors: Vec::new(),
            scheduler: Scheduler::new(),
            reassembler: Reassembler::default(),
            protocols: peer.protocols,
            is_open: false,
            unsent_status: None,
            questions: BTreeMap::new(),
            clock_offset: ClockOffset::default(),
            has_clock_warning: false,
        }
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.relay.is_none()
    }

    pub(crate) fn has_output(&self) -> bool {
        self.flow == Flow::Running && (self.unsent_status.is_some() || !self.scheduler.is_empty())
    }

    /// Moves frames to `out` until it holds `target_bytes`, or nothing waits.
    pub(crate) fn fill(&mut self, out: &mut FrameBuffer, target_bytes: usize) {
        if self.flow != Flow::Running || out.len() >= target_bytes {
            return;
        }
        if let Some(status) = self.unsent_status.take() {
            out.push(FrameKind::Control, status);
        }
        self.scheduler.fill(out, target_bytes);
    }

    fn send(&mut self, lane: Lane, message: Vec<u8>) -> Result<(), LinkError> {
        if self.scheduler.queued_bytes() > MAX_QUEUED_BYTES {
            return Err(LinkError::NotReading);
        }
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(LinkError::Io("a message for it is too long".into()));
        }
        self.scheduler.push(lane, message);
        Ok(())
    }
}

/// What exists once the shards run.
struct Serving {
    link_listener: Arc<dyn LinkListener>,
    router: BatchRouter,
}

pub(crate) struct PeerTable {
    own: Status,
    membership: MembershipView,
    protocols: Protocols,
    handle: Links,
    on_event: Box<dyn Fn(Event) + Send>,
    links: BTreeMap<NodeId, Link>,
    /// For each peer whose link went down, what is alive until every shard knows. Until then there
    /// is no new link, so nothing that was meant for the old one can cross it.
    fences: BTreeMap<NodeId, Weak<()>>,
    serving: Option<Serving>,
    last_question: u64,
}

impl PeerTable {
    pub(crate) fn new(
        mut own: Status,
        protocols: Protocols,
        handle: Links,
        on_event: Box<dyn Fn(Event) + Send>,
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
            last_question: 0,
        }
    }

    /// Who this node is. The parts that change are in [`Self::heartbeat`].
    pub(crate) fn own(&self) -> &Status {
        &self.own
    }

    pub(crate) fn own_id(&self) -> NodeId {
        self.own.id
    }

    pub(crate) fn protocols(&self) -> Protocols {
        self.protocols
    }

    pub(crate) fn link(&self, node: NodeId) -> Option<&Link> {
        self.links.get(&node)
    }

    pub(crate) fn link_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.links.get_mut(&node)
    }

    pub(crate) fn nodes(&self) -> Vec<NodeId> {
        self.links.keys().copied().collect()
    }

    pub(crate) fn link_named(&self, name: &Name) -> Option<&Link> {
        self.links.values().find(|link| link.peer.name == *name)
    }

    pub(crate) fn name_of(&self, node: NodeId) -> Option<Name> {
        self.link(node).map(|link| link.peer.name.clone())
    }

    /// The ways to the node of this name through one other.
    pub(crate) fn routes_to(&self, name: &Name) -> Vec<Route> {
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

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        let cluster = self.membership.cluster;
        let status = Status {
            cluster,
            stats: self
                .serving
                .as_ref()
                .map(|serving| serving.link_listener.stats()),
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

    pub(crate) fn refusal(&self, peer: &Status) -> Option<Refusal> {
        let namesake = self.link_named(&peer.name);
        let is_name_taken =
            peer.name == self.own.name || namesake.is_some_and(|link| link.peer.id != peer.id);
        self.refusal_of_member(peer)
            .or_else(|| is_name_taken.then(|| Refusal::NameTaken(peer.name.clone())))
    }

    fn refusal_of_member(&self, peer: &Status) -> Option<Refusal> {
        let is_old_copy = self.handle.progress().is_old_copy(peer.id, &peer.progress);
        let old_copy = is_old_copy.then_some(Refusal::Expelled(Expulsion::RolledBack));
        self.membership.refusal(peer).or(old_copy)
    }

    pub(crate) fn notify(&self, event: Event) {
        (self.on_event)(event);
    }

    pub(crate) fn set_membership(&mut self, membership: MembershipView) {
        self.handle.progress().set_cluster(membership.cluster);
        self.membership = membership;
        self.publish();
    }

    pub(crate) fn open(&mut self, link_listener: Arc<dyn LinkListener>, catalog: &Catalog) {
        let router = BatchRouter::new(catalog);
        self.serving = Some(Serving {
            link_listener,
            router,
        });
    }

    pub(crate) fn reroute(&mut self, routes: Routes) {
        if let Some(Serving {
            link_listener,
            router,
        }) = &mut self.serving
        {
            router.update(routes, &**link_listener);
        }
    }

    pub(crate) fn is_fenced(&self, node: NodeId) -> bool {
        self.fences.contains_key(&node)
    }

    /// The peers whose fences every shard has dropped.
    pub(crate) fn dropped_fences(&self) -> Vec<NodeId> {
        let dropped = self.fences.iter();
        let dropped = dropped.filter(|(_, fence)| fence.strong_count() == 0);
        let nodes = dropped.map(|(node, _)| *node).collect();
        // Makes visible all that a shard sent before it dropped its fence.
        std::sync::atomic::fence(Ordering::Acquire);
        nodes
    }

    pub(crate) fn lift_fence(&mut self, node: NodeId) {
        self.fences.remove(&node);
    }

    /// The caller announces this node's status next, which opens the link.
    pub(crate) fn add(&mut self, link: Link) {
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
        self.publish_news();
    }

    pub(crate) fn remove(&mut self, node: NodeId, why: &LinkError) {
        let Some(link) = self.links.remove(&node) else {
            return;
        };
        tracing::warn!(node = %link.peer.name, "node is down: {why}");
        self.publish_news();
        if let Some(Serving {
            link_listener,
            router,
        }) = &mut self.serving
            && link.is_open
        {
            router.forget(node);
            let fence = Fence::default();
            self.fences.insert(node, Arc::downgrade(&fence));
            link_listener.peer_down(node, fence);
        }
    }

    /// Makes a status the next frame on every link.
    pub(crate) fn announce(&mut self, now: Timestamp) {
        let mut heartbeat = self.heartbeat();
        for link in self.links.values_mut() {
            heartbeat.clock = Some(link.clock_offset.reading(now));
            link.unsent_status = Some(ControlFrame::Status(heartbeat.to_sections()).encode());
        }
    }

    /// Fails if the peer does not belong, and opens the link once the shards run at both ends.
    pub(crate) fn review(&mut self, node: NodeId) -> Result<(), LinkError> {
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
            serving.link_listener.peer_up(node);
        }
        Ok(())
    }

    pub(crate) fn forget_abandoned_questions(&mut self) {
        for link in self.links.values_mut() {
            link.questions.retain(|_, reply| !reply.is_closed());
        }
    }

    /// The message is dropped if the link is down.
    pub(crate) fn send(
        &mut self,
        to: NodeId,
        lane: Lane,
        message: Vec<u8>,
    ) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) => link.send(lane, message),
            None => Ok(()),
        }
    }

    pub(crate) fn send_batch(&mut self, to: NodeId, batch: PeerBatch) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) if link.is_open => {
                link.send(Lane::Queue(batch.queue, batch.priority), batch.bytes)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn ask(
        &mut self,
        to: NodeId,
        question: Vec<u8>,
        reply: oneshot::Sender<Vec<u8>>,
    ) -> Result<(), LinkError> {
        match self.links.get_mut(&to) {
            Some(link) if link.is_open => {
                self.last_question += 1;
                link.questions.insert(self.last_question, reply);
                link.send(Lane::Question(self.last_question), question)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn handle_batch(&mut self, from: NodeId, batch: PeerBatch) -> Result<(), LinkError> {
        let is_open = self.links.get(&from).is_some_and(|link| link.is_open);
        if let Some(Serving {
            link_listener,
            router,
        }) = &mut self.serving
            && is_open
        {
            router.route(from, batch, &**link_listener);
            if router.is_overfull() {
                return Err(LinkError::CatalogBehind);
            }
        }
        Ok(())
    }

    pub(crate) fn handle_question(&self, from: NodeId, number: u64, question: Vec<u8>) {
        let (Some(link), Some(answerer)) = (self.link(from), self.handle.shared.answerer.get())
        else {
            return;
        };
        let handle = self.handle.clone();
        let link_serial = link.serial;
        let reply = move |answer| {
            handle.command(LinkCommand::Answer {
                to: from,
                link_serial,
                number,
                answer,
            });
        };
        answerer(question, Box::new(reply));
    }

    pub(crate) fn handle_answer(&mut self, from: NodeId, number: u64, answer: Vec<u8>) {
        if let Some(link) = self.links.get_mut(&from)
            && let Some(reply) = link.questions.remove(&number)
        {
            _ = reply.send(answer);
        }
    }

    pub(crate) fn handle_heartbeat(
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
        let is_news = peer.cluster != link.peer.cluster
            || peer.stats.is_some() != link.peer.stats.is_some()
            || peer.is_drained() != link.peer.is_drained();
        link.peer = peer;
        link.neighbors = heartbeat.neighbors;
        if let Some(reading) = heartbeat.clock {
            link.clock_offset.record(reading, now);
        }
        self.review(from)?;
        let peer = &self.links[&from].peer;
        self.handle
            .progress()
            .learn(peer.cluster, &peer.progress, &self.membership.retired);
        self.log_clock_offset(from);
        if is_news {
            self.publish_news();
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
    fn publish_news(&self) {
        self.publish();
        self.notify(Event::Peers(self.handle.peers()));
    }

    /// Shows other threads the peers as they now are.
    pub(crate) fn publish(&self) {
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
            serving.link_listener.alarm_changed();
        }
    }
}
