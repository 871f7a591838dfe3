//! The state of all of a node's links: who is up, what waits to be written to each, and who must hear of a change.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::sorter::Sorter;
use super::wire::{self, NO_QUEUE, Signal};
use super::{Event, Fence, Links, Order, Parcel, Refusal, Routes, Standing, Status, Tenant};
use crate::catalog::Catalog;
use crate::message::{Name, NodeId};

/// A peer that sends nothing for this many beats is down. Beats are counted, so that a stall here blames nobody.
const MAX_SILENT_BEATS: u32 = 6;
/// Senders keep to their credit, so only a peer that talks and does not listen gets here.
const MAX_QUEUED_BYTES: usize = 768 << 20;

pub struct Hub {
    own: Status,
    standing: Standing,
    handle: Links,
    on_event: Box<dyn Fn(Event) + Send>,
    links: BTreeMap<NodeId, Link>,
    /// For each peer whose link went down, what is alive until every shard knows. Until then there is no new link, so
    /// nothing that was meant for the old one can cross it.
    fences: HashMap<NodeId, Weak<()>>,
    /// From when the shards run.
    served: Option<(Arc<dyn Tenant>, Sorter)>,
    last_question: u64,
}

/// A link's ends in the task that moves its bytes.
pub struct Pipe {
    pub output: UnboundedSender<Parcel>,
    pub queued_bytes: Rc<Cell<usize>>,
    pub silent_beats: Rc<Cell<u32>>,
    pub task: AbortHandle,
}

struct Link {
    peer: Status,
    pipe: Pipe,
    /// Whether the shards have been told that it is up.
    is_open: bool,
    questions: HashMap<u64, oneshot::Sender<Vec<u8>>>,
}

impl Hub {
    pub fn new(
        own: Status,
        standing: Standing,
        handle: Links,
        on_event: Box<dyn Fn(Event) + Send>,
    ) -> Self {
        let (links, fences) = Default::default();
        Self {
            own,
            standing,
            handle,
            on_event,
            links,
            fences,
            served: None,
            last_question: 0,
        }
    }

    pub fn status(&self) -> Status {
        let (cluster, vitals) = (
            self.standing.cluster,
            self.served.as_ref().map(|(tenant, _)| tenant.vitals()),
        );
        Status {
            cluster,
            vitals,
            has_data: self.own.has_data && cluster.is_none(),
            ..self.own.clone()
        }
    }

    pub fn refusal(&self, peer: &Status) -> Option<Refusal> {
        let is_namesake = |other: &Status| other.name == peer.name && other.id != peer.id;
        let is_taken =
            peer.name == self.own.name || self.links.values().any(|link| is_namesake(&link.peer));
        self.standing
            .refusal(peer)
            .or(is_taken.then(|| Refusal::NameTaken(peer.name.clone())))
    }

    pub fn is_linked(&self, node: NodeId) -> bool {
        self.links.contains_key(&node)
    }

    /// Those of `seeds` and the members that there is no link to.
    pub fn missing<'a>(&'a self, seeds: &'a [Name]) -> impl Iterator<Item = &'a Name> {
        let is_missing = |name: &&Name| {
            **name != self.own.name && self.links.values().all(|link| link.peer.name != **name)
        };
        seeds
            .iter()
            .chain(&self.standing.members)
            .filter(is_missing)
    }

    pub fn tell(&self, event: Event) {
        (self.on_event)(event);
    }

    pub fn add(&mut self, peer: Status, start: impl FnOnce() -> Pipe) {
        let node = peer.id;
        self.remove(node, "it has given up on the link");
        if self
            .fences
            .get(&node)
            .is_some_and(|fence| fence.strong_count() > 0)
        {
            return;
        }
        self.fences.remove(&node);
        tracing::info!(node = %peer.name, "node is up");
        let link = Link {
            peer: peer.clone(),
            pipe: start(),
            is_open: false,
            questions: HashMap::default(),
        };
        self.links.insert(node, link);
        self.send(node, wire::encode(&Signal::Status(self.status())));
        self.review(node);
        self.report(true);
    }

    pub fn remove(&mut self, node: NodeId, why: &str) {
        let Some(link) = self.links.remove(&node) else {
            return;
        };
        link.pipe.task.abort();
        tracing::warn!(node = %link.peer.name, "node is down: {why}");
        self.report(true);
        if let Some((tenant, sorter)) = self.served.as_mut().filter(|_| link.is_open) {
            sorter.forget(node);
            let fence = Fence::default();
            self.fences.insert(node, Arc::downgrade(&fence));
            tenant.peer_down(node, fence);
        }
    }

    pub fn beat(&mut self) {
        for node in self.nodes() {
            let silent_beats = &self.links[&node].pipe.silent_beats;
            if silent_beats.replace(silent_beats.get() + 1) >= MAX_SILENT_BEATS {
                self.remove(node, "it does not answer");
            }
        }
        self.links
            .values_mut()
            .for_each(|link| link.questions.retain(|_, asker| !asker.is_closed()));
        self.announce();
    }

    pub fn obey(&mut self, order: Order) {
        match order {
            Order::Send(to, parcel)
                if parcel.queue == NO_QUEUE || self.links.get(&to).is_some_and(|to| to.is_open) =>
            {
                self.send(to, parcel);
            }
            Order::Send(..) => {}
            Order::Standing(standing) => {
                self.standing = standing;
                self.announce();
            }
            Order::Open(tenant, catalog) => self.open(tenant, &catalog),
            Order::Routes(routes) => self.reroute(routes),
            Order::Ask(to, question, asker) => {
                self.last_question += 1;
                if let Some(link) = self.links.get_mut(&to).filter(|link| link.is_open) {
                    link.questions.insert(self.last_question, asker);
                    self.send(
                        to,
                        wire::encode(&Signal::Question(self.last_question, question)),
                    );
                }
            }
            Order::Announce => self.announce(),
            Order::Probe(..) => unreachable!("a probe needs a socket, and so never gets here"),
        }
    }

    pub fn receive(&mut self, from: NodeId, frame: Parcel) -> std::io::Result<()> {
        let Some(link) = self.links.get_mut(&from) else {
            return Ok(());
        };
        if frame.queue != NO_QUEUE {
            if let Some((tenant, sorter)) = self.served.as_mut().filter(|_| link.is_open) {
                sorter.sort(from, frame, &**tenant);
                if sorter.is_overfull() {
                    return Err(std::io::Error::other(
                        "this node's catalog is too far behind",
                    ));
                }
            }
            return Ok(());
        }
        match wire::decode(&frame)? {
            Signal::Status(peer) => {
                let gist = |peer: &Status| (peer.cluster, peer.vitals.is_some(), peer.is_drained());
                let is_news = gist(&peer) != gist(&link.peer);
                link.peer = peer;
                self.review(from);
                self.report(is_news);
            }
            Signal::Note(note) => self.tell(Event::Note(from, note)),
            Signal::Question(number, question) => {
                let links = self.handle.clone();
                let reply =
                    move |answer| links.send(from, wire::encode(&Signal::Answer(number, answer)));
                if let Some(answerer) = self.handle.shared.answerer.get() {
                    answerer(question, Box::new(reply));
                }
            }
            Signal::Answer(number, answer) => {
                _ = link
                    .questions
                    .remove(&number)
                    .map(|asker| asker.send(answer))
            }
        }
        Ok(())
    }

    fn open(&mut self, tenant: Arc<dyn Tenant>, catalog: &Catalog) {
        self.served = Some((tenant, Sorter::new(catalog)));
        self.announce();
        self.report(false);
    }

    fn reroute(&mut self, routes: Routes) {
        if let Some((tenant, sorter)) = &mut self.served {
            sorter.update(routes, &**tenant);
        }
    }

    /// The status goes first, so that a peer has opened its end of the link before any parcel comes.
    fn announce(&mut self) {
        let status = wire::encode(&Signal::Status(self.status()));
        for node in self.nodes() {
            self.send(node, status.clone());
            self.review(node);
        }
    }

    fn send(&mut self, to: NodeId, frame: Parcel) {
        let Some(Link { pipe, .. }) = self.links.get(&to) else {
            return;
        };
        if pipe
            .queued_bytes
            .replace(pipe.queued_bytes.get() + frame.weight())
            > MAX_QUEUED_BYTES
        {
            return self.remove(to, "it does not read what it is sent");
        }
        _ = pipe.output.send(frame);
    }

    /// Ends a link whose peer does not belong, and opens one once the shards run at both ends.
    fn review(&mut self, node: NodeId) {
        let Some(link) = self.links.get_mut(&node) else {
            return;
        };
        if let Some(refusal) = self.standing.refusal(&link.peer) {
            self.remove(node, &refusal.to_string());
        } else if let Some((tenant, _)) = self
            .served
            .as_ref()
            .filter(|_| !link.is_open && link.peer.vitals.is_some())
        {
            link.is_open = true;
            tenant.peer_up(node);
        }
    }

    /// Shows other threads the peers as they now are. The catalog's is woken only for news.
    fn report(&self, is_news: bool) {
        let peers: Arc<Vec<_>> =
            Arc::new(self.links.values().map(|link| link.peer.clone()).collect());
        let shared = &self.handle.shared;
        let vitals = || peers.iter().filter_map(|peer| peer.vitals.as_ref());
        let (memory, disk) = (
            vitals().any(|each| each.memory_alarm),
            vitals().any(|each| each.disk_alarm),
        );
        let alarm_changed = (shared.memory_alarm.swap(memory, Ordering::AcqRel) != memory)
            | (shared.disk_alarm.swap(disk, Ordering::AcqRel) != disk);
        shared.peers.store(peers.clone());
        if alarm_changed {
            match memory || disk {
                true => tracing::warn!(
                    memory,
                    disk,
                    "another node has an alarm: publishers are blocked"
                ),
                false => tracing::info!("no other node has an alarm any more"),
            }
            self.served
                .iter()
                .for_each(|(tenant, _)| tenant.alarm_changed());
        }
        if is_news {
            self.tell(Event::Peers(peers));
        }
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.links.keys().copied().collect()
    }
}
