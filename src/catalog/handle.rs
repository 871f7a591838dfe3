//! How other threads reach the catalog's writer: they read its latest snapshot without a lock, and
//! send it commands without waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SendError, Sender};
use std::{mem, thread};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::{Answer, Catalog, Command};
use crate::base::{Error, ErrorKind, SteadyTime};

/// Freeing this many deleted definitions takes about a millisecond.
const MAX_FREED_IN_PLACE: usize = 1024;

/// Runs on the writer's thread, once the published catalog shows the outcome. It must not block.
pub type Reply = Box<dyn FnOnce(Answer) + Send>;

pub(crate) enum CatalogMessage {
    Command(Command, Reply),
    /// The writer has input on another channel, such as a message from a peer.
    Wake,
    Stop,
}

/// Any thread's access to the catalog. Clones share one writer.
#[derive(Clone)]
pub struct CatalogHandle {
    latest: Arc<Latest>,
    writer: Sender<CatalogMessage>,
}

/// The writer's side of a [`CatalogHandle`]: it receives commands, and publishes catalogs.
pub(crate) struct SnapshotWriter {
    latest: Arc<Latest>,
    pub(crate) inbox: Receiver<CatalogMessage>,
}

struct Latest {
    snapshot: ArcSwap<Catalog>,
    /// The version of `snapshot`, which can be polled without touching a reference count.
    version: AtomicU64,
    /// A [`SteadyTime`].
    lease_until: AtomicU64,
    /// No node serves a catalog older than this version.
    acknowledged_version: AtomicU64,
    /// Notified of each snapshot that [has had bridges](Catalog::has_had_bridges).
    bridges: Notify,
}

impl CatalogHandle {
    pub(crate) fn new(catalog: Catalog) -> (Self, SnapshotWriter) {
        let (writer, inbox) = mpsc::channel();
        let latest = Arc::new(Latest {
            version: catalog.version().into(),
            lease_until: u64::MAX.into(),
            acknowledged_version: u64::MAX.into(),
            bridges: Notify::new(),
            snapshot: ArcSwap::from_pointee(catalog),
        });
        let handle = Self {
            latest: latest.clone(),
            writer,
        };
        (handle, SnapshotWriter { latest, inbox })
    }

    pub fn snapshot(&self) -> Arc<Catalog> {
        self.latest.snapshot.load_full()
    }

    /// Replaces `held` with the latest snapshot.
    ///
    /// Whoever drops the last old snapshot frees all that has been deleted since. If that is much,
    /// a thread is started for it, so that a shard's clients do not wait.
    pub(crate) fn refresh(&self, held: &mut Arc<Catalog>) {
        let outdated = mem::replace(held, self.snapshot());
        if is_costly_to_free(&outdated, held) {
            // If no thread can be started, the snapshot is dropped here.
            let thread = thread::Builder::new().name("catalog-drop".into());
            _ = thread.spawn(move || drop(outdated));
        }
    }

    /// One atomic load. A snapshot taken after it is at least this new.
    pub(crate) fn version(&self) -> u64 {
        self.latest.version.load(Ordering::Acquire)
    }

    /// Until this time, a snapshot taken after this call holds every change that any node has
    /// acknowledged. A lone node's lease never ends.
    pub(crate) fn lease_until(&self) -> SteadyTime {
        SteadyTime(self.latest.lease_until.load(Ordering::Acquire))
    }

    /// Whether no node can serve a catalog older than this snapshot. Until then, a declare or bind
    /// that the snapshot already satisfies must be submitted all the same, since its client may at
    /// once rely on it at another node. On a lone node this always holds.
    pub(crate) fn is_acknowledged(&self, snapshot: &Catalog) -> bool {
        snapshot.version() <= self.latest.acknowledged_version.load(Ordering::Acquire)
    }

    /// For one task only. It returns after a change, unless the catalog has never had a bridge.
    pub(crate) async fn await_change_for_bridges(&self) {
        self.latest.bridges.notified().await;
    }

    /// Queues a command for the writer. If the writer has ended, `reply` runs at once with an
    /// error.
    pub fn submit(&self, command: Command, reply: Reply) {
        if let Err(SendError(CatalogMessage::Command(_, reply))) =
            self.writer.send(CatalogMessage::Command(command, reply))
        {
            reply(Error::new(ErrorKind::Terminated, "the broker is shutting down").into());
        }
    }

    pub fn wake(&self) {
        let _ = self.writer.send(CatalogMessage::Wake);
    }

    /// Tells the writer to end once it has answered what was submitted before.
    pub fn stop(&self) {
        // An error means that it has ended.
        let _ = self.writer.send(CatalogMessage::Stop);
    }
}

pub(super) fn is_costly_to_free(outdated: &Catalog, latest: &Catalog) -> bool {
    latest.dropped_count.saturating_sub(outdated.dropped_count) > MAX_FREED_IN_PLACE
}

impl SnapshotWriter {
    /// Publish the catalog that the lease covers before calling this.
    pub(crate) fn set_lease(&self, until: SteadyTime) {
        self.latest.lease_until.store(until.0, Ordering::Release);
    }

    pub(crate) fn set_acknowledged(&self, version: u64) {
        self.latest
            .acknowledged_version
            .store(version, Ordering::Release);
    }

    pub(crate) fn publish(&self, catalog: &Catalog) {
        self.latest.snapshot.store(Arc::new(catalog.clone()));
        self.latest
            .version
            .store(catalog.version(), Ordering::Release);
        if catalog.has_had_bridges() {
            self.latest.bridges.notify_one();
        }
    }
}
