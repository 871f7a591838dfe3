//! The catalog's thread on a member of a cluster, where it takes the place of the lone writer: it feeds the Raft group
//! with commands, notes and ticks, and passes on what comes of them.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::catalog::{Catalog, Change, Handle, Mail, Publisher};
use crate::cluster::control::{Group, Note, TICK, World};
use crate::cluster::link::{Event, Links, Routes, Standing};
use crate::message::NodeId;
use crate::shard::Broker;

/// How long a stop waits for the last commands, and for another node to take the lead.
const FAREWELL: Duration = Duration::from_secs(1);
const BATCH_MAIL: usize = 1024;

pub struct Member {
    pub group: Group,
    wiring: Wiring,
    events: Receiver<Event>,
    standing: Standing,
    started: Instant,
    tick_at: Duration,
}

/// A member on its thread.
pub struct RunningMember {
    handle: Handle,
    broker: Sender<Arc<Broker>>,
    thread: JoinHandle<()>,
}

pub struct Wiring {
    links: Links,
    publisher: Publisher,
    audience: Audience,
}

enum Audience {
    /// The shards have yet to start, and will find their queues in the snapshot.
    Nobody,
    /// They are restoring their logs by the last snapshot, so it must stay as it is.
    Starting(Receiver<Arc<Broker>>, Option<Box<Catalog>>, Vec<Change>),
    Serving(Arc<Broker>),
}

impl Member {
    pub fn new(group: Group, wiring: Wiring, events: Receiver<Event>) -> Self {
        Self {
            group,
            wiring,
            events,
            standing: Standing::default(),
            started: Instant::now(),
            tick_at: Duration::ZERO,
        }
    }

    /// Waits up to a tick for input, and acts on it. Returns whether it was told to stop.
    pub fn turn(&mut self) -> anyhow::Result<bool> {
        let inbox = &self.wiring.publisher.inbox;
        let first = inbox.recv_timeout(self.tick_at.saturating_sub(self.started.elapsed()));
        let (now, mut is_stopping) = (self.started.elapsed(), false);
        for mail in first.into_iter().chain(inbox.try_iter()).take(BATCH_MAIL) {
            match mail {
                Mail::Command(command, reply) => self.group.submit(command, reply, now),
                Mail::Wake => {}
                Mail::Stop => is_stopping = true,
            }
        }
        for event in self.events.try_iter() {
            match event {
                Event::Peers(peers) => self.group.set_peers(&peers),
                Event::Note(from, note) => {
                    self.group
                        .handle_note(from, postcard::from_bytes(&note)?, now)?
                }
                Event::Banished(banishment) => return Err(self.group.banish(banishment)),
            }
        }
        if now >= self.tick_at {
            self.tick_at = now + TICK;
            self.group.tick(now, &mut self.wiring);
        }
        self.wiring.admit_broker();
        self.group.advance(now, &mut self.wiring)?;
        self.share_standing();
        Ok(is_stopping)
    }

    pub fn share_standing(&mut self) {
        let standing = self.group.standing();
        if standing != self.standing {
            if standing.members != self.standing.members {
                tracing::info!(members = %standing.members.join(","), "the cluster has these members");
            }
            self.wiring.links.set_standing(standing.clone());
            self.standing = standing;
        }
    }

    /// From now on the snapshot stays as it is, until [`RunningMember::serve`].
    pub fn spawn(mut self, handle: Handle) -> std::io::Result<RunningMember> {
        let (broker, arrival) = mpsc::channel();
        self.wiring.audience = Audience::Starting(arrival, None, Vec::new());
        let run = move || {
            if let Err(error) = self.run() {
                tracing::error!("stopping: {:#}", super::joining::explain(error));
                std::process::exit(1);
            }
        };
        Ok(RunningMember {
            handle,
            broker,
            thread: thread::Builder::new().name("catalog".into()).spawn(run)?,
        })
    }

    fn run(mut self) -> anyhow::Result<()> {
        while !self.turn()? {}
        let deadline = Instant::now() + FAREWELL;
        while Instant::now() < deadline && (!self.group.is_idle() || self.group.resign()) {
            self.turn()?;
        }
        Ok(())
    }
}

impl RunningMember {
    /// To be called once the shards have restored their queues.
    pub fn serve(&self, broker: Arc<Broker>) {
        _ = self.broker.send(broker);
        self.handle.wake();
    }

    pub fn stop(self) {
        self.handle.stop();
        self.thread.join().expect("a panic ends the process");
    }
}

impl Wiring {
    pub fn new(links: Links, publisher: Publisher) -> Self {
        Self {
            links,
            publisher,
            audience: Audience::Nobody,
        }
    }

    fn admit_broker(&mut self) {
        let Audience::Starting(arrival, latest, changes) = &mut self.audience else {
            return;
        };
        let Ok(broker) = arrival.try_recv() else {
            return;
        };
        let (latest, changes) = (latest.take(), std::mem::take(changes));
        self.audience = Audience::Serving(broker.clone());
        if let Some(catalog) = latest {
            self.publish(&catalog, changes);
        }
        self.links.open(broker.clone(), broker.catalog.snapshot());
    }
}

impl World for Wiring {
    fn send(&mut self, to: NodeId, note: &Note) {
        self.links.send_note(
            to,
            postcard::to_stdvec(note).expect("notes have known lengths"),
        );
    }

    /// Shards hear of a new queue before any snapshot shows it, and of a deleted one once none does.
    fn publish(&mut self, catalog: &Catalog, mut changes: Vec<Change>) {
        let broker = match &mut self.audience {
            Audience::Nobody => return self.publisher.publish(catalog),
            Audience::Starting(_, latest, held) => {
                *latest = Some(Box::new(catalog.clone()));
                return held.append(&mut changes);
            }
            Audience::Serving(broker) => broker,
        };
        let mut routes = Routes {
            created: Vec::new(),
            deleted: Vec::new(),
            horizon: catalog.next_queue_id(),
        };
        for change in &changes {
            match change {
                Change::QueueCreated(def) => routes.created.push(def.queue),
                Change::QueueDeleted(def) => routes.deleted.push(def.queue.id),
                _ => {}
            }
        }
        let comes_first =
            |change: &Change| matches!(change, Change::QueueCreated(_) | Change::QueueChanged(_));
        let (before, after): (Vec<_>, Vec<_>) = changes.into_iter().partition(comes_first);
        before
            .into_iter()
            .for_each(|change| broker.announce(change));
        self.publisher.publish(catalog);
        after.into_iter().for_each(|change| broker.announce(change));
        self.links.reroute(routes);
    }
}
