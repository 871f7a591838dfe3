//! One log: the bodies of its queues' messages, in memory while they are young and in segment files after that.
//!
//! A [`Store`]'s methods only change plain [`State`](state::State), and never wait. The loops of its driver watch that
//! state and do the I/O: the writer commits, the reader loads, the compactor and the keeper reclaim space,
//! and the scrub looks for damage.

mod cache;
mod commit;
mod compactor;
mod damage;
mod files;
mod live_records;
mod location;
mod metrics;
mod read_scheduler;
mod reader;
mod recovery;
mod scrub;
mod segments;
mod set_aside;
mod spare_segments;
mod state;
mod tombstones;
mod write_buffer;
mod writer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_lite::future::{self, poll_fn};

use self::files::Files;
pub use self::metrics::LogMetrics;
pub use self::scrub::ScrubOptions;
use self::set_aside::SetAside;
use self::state::State;
use self::writer::Head;
use super::format::notes::{MAX_BODY_OFFSET, MAX_TARGETS};
use super::{Error, LogEnd, Target};
use crate::base::{QueueId, Seq, SeqMap};
use crate::message::{DeliveryState, Meta};
use crate::runtime::disk::Disk;

#[derive(Clone, Debug)]
pub struct Options {
    /// The memory for bodies, written or not. It is allocated only as it is used.
    pub cache_bytes: usize,
    /// A commit takes no more messages once it is this large.
    pub commit_bytes: usize,
    /// A file starts at this size and doubles as it fills.
    pub min_file_bytes: usize,
    /// A segment is sealed at about this size, which is at most 8 MiB.
    pub segment_bytes: usize,
    /// `None` turns the scrub off.
    pub scrub: Option<ScrubOptions>,
    pub metrics: Arc<LogMetrics>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache_bytes: 32 << 20,
            commit_bytes: 512 << 10,
            min_file_bytes: 256 << 10,
            segment_bytes: MAX_BODY_OFFSET,
            scrub: None,
            metrics: Arc::default(),
        }
    }
}

/// A point in the order of a store's durable changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(u64);

/// How much memory is left for messages that need no sync, while the disk does not keep up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransientRoom {
    #[default]
    Ample,
    /// They cannot be spilled as fast as they come. Publishers to queues with a backlog should wait.
    Scarce,
    /// All publishers should wait.
    Exhausted,
}

/// The durable messages that a queue had when its log was last open.
#[derive(Debug, Default)]
pub struct Recovered {
    pub messages: SeqMap<Meta>,
    pub returns: SeqMap<DeliveryState>,
}

/// A handle to a log. Nothing reaches the disk unless [`run`](Self::run) is being polled.
///
/// Changes that no synced ticket covers may reach the disk in any order, except that durable appends keep theirs.
/// So a message that moves between queues must
/// not be removed from the first until the ticket of its append to the second is synced.
pub struct Store<D: Disk>(Rc<Log<D>>);

/// What a store's handles and its driver's loops share.
struct Log<D: Disk> {
    state: RefCell<State>,
    files: Files<D>,
    options: Options,
    /// Waits here for the driver.
    driver_state: RefCell<Option<DriverState>>,
}

/// What only one of the driver's loops needs.
struct DriverState {
    head: Head,
    set_aside: SetAside,
}

impl<D: Disk> Clone for Store<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Disk> Store<D> {
    /// Recovers the log, or begins one. The messages of queues that are not live are discarded.
    pub async fn open(
        disk: D,
        options: Options,
        is_live: impl Fn(QueueId) -> bool,
    ) -> Result<(Self, HashMap<QueueId, Recovered>), Error> {
        assert!(
            options.segment_bytes <= MAX_BODY_OFFSET,
            "the format has no room for larger offsets"
        );
        let files = Files::new(disk, options.metrics.clone());
        let (mut state, driver_state, recovered) =
            recovery::recover(&files, &options, is_live).await?;
        state.update_metrics();
        let end = LogEnd::new(state.segments.head().number, state.head_end);
        options.metrics.end.set(end);
        let log = Log {
            state: RefCell::new(state),
            files,
            options,
            driver_state: RefCell::new(Some(driver_state)),
        };
        Ok((Self(Rc::new(log)), recovered))
    }

    /// Drives the log until it has been closed and flushed. After an error no further ticket is ever synced.
    pub async fn run(&self) -> Result<(), Error> {
        let log = &*self.0;
        let DriverState { head, set_aside } =
            log.driver_state.take().expect("a store has one driver");
        let finite = async {
            let others = future::try_zip(spare_segments::run(log), damage::run(log, set_aside));
            future::try_zip(writer::run(log, head), others)
                .await
                .map(drop)
        };
        let endless = future::or(
            future::or(reader::run(log), scrub::run(log)),
            future::or(compactor::run(log), compactor::sweep(log)),
        );
        let mut loops = pin!(future::or(finite, endless));
        poll_fn(|cx| {
            log.state.borrow_mut().set_driver(cx.waker());
            let poll = loops.as_mut().poll(cx);
            log.state.borrow_mut().update_metrics();
            poll
        })
        .await
    }

    /// Stores `message` once for all of `targets`. A queue must never use a sequence number twice.
    pub fn append(&self, message: &[u8], meta: Meta, targets: &[Target]) {
        self.append_parts(&[message], meta, targets);
    }

    /// As [`append`](Self::append), for a message that is not in one piece.
    #[inline]
    pub(crate) fn append_parts(&self, message: &[&[u8]], meta: Meta, targets: &[Target]) {
        let mut state = self.0.state.borrow_mut();
        targets
            .chunks(MAX_TARGETS)
            .for_each(|targets| state.append(message, meta, targets));
    }

    /// Shows a message to `look`, which must not use the store.
    ///
    /// `None` means that it is not in memory. It is then loaded and kept until it is read or removed, and
    /// [`take_loaded`](Self::take_loaded) names its queue. That also happens if it turns out to be
    /// [damaged](Self::is_damaged), and then every read gives `None`.
    pub fn read<R>(&self, queue: QueueId, seq: Seq, look: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.0.state.borrow_mut().read(queue, seq, look)
    }

    /// Loads the first few of the messages that `queue` will read next.
    pub fn prefetch(&self, queue: QueueId, upcoming: impl Iterator<Item = Seq>) {
        self.0.state.borrow_mut().prefetch(queue, upcoming);
    }

    /// Whether a message's body is known to be damaged. It stays so until the queue's owner calls
    /// [`remove`](Self::remove) or [`replace`](Self::replace).
    pub fn is_damaged(&self, queue: QueueId, seq: Seq) -> bool {
        self.0.state.borrow().damage.is_confirmed((queue, seq))
    }

    /// The first `limit` of a queue's damaged messages. It costs next to nothing if there are none.
    #[inline]
    pub fn damaged(&self, queue: QueueId, limit: usize) -> Vec<Seq> {
        let damage = &self.0.state.borrow().damage;
        if damage.message_count() == 0 {
            return Vec::new();
        }
        damage.confirmed_in(queue).take(limit).collect()
    }

    /// Stores a whole copy of a damaged message in its place, and does nothing for any other.
    /// [`take_loaded`](Self::take_loaded) names its queue once it can be read.
    pub fn replace(&self, queue: QueueId, seq: Seq, message: &[u8], meta: Meta) {
        let mut state = self.0.state.borrow_mut();
        state.replace_body((queue, seq), message, meta);
    }

    /// Adds the queues whose failed [`read`](Self::read) is worth another try, or that have damage.
    pub fn take_loaded(&self, queues: &mut Vec<QueueId>) {
        self.0.state.borrow_mut().take_loaded(queues);
    }

    pub fn remove(&self, queue: QueueId, seq: Seq) {
        self.0.state.borrow_mut().remove(queue, seq);
    }

    pub fn set_returns(&self, queue: QueueId, seq: Seq, returns: DeliveryState) {
        self.0.state.borrow_mut().set_returns(queue, seq, returns);
    }

    /// Discards a queue's messages in the background. Its deletion must already be synced in the catalog.
    pub fn drop_queue(&self, queue: QueueId) {
        self.0.state.borrow_mut().drop_queue(queue);
    }

    /// Covers every durable append, remove and `set_returns` so far, and asks for a prompt commit.
    pub fn lsn(&self) -> Lsn {
        self.0.state.borrow_mut().lsn()
    }

    /// This ticket and all before it will survive a power cut.
    pub fn synced(&self) -> Lsn {
        self.0.state.borrow().synced
    }

    /// Whether publishers should wait: too much is unwritten, compaction lags or the disk is full.
    pub fn is_congested(&self) -> bool {
        self.0.state.borrow_mut().observe().is_congested
    }

    pub fn transient_room(&self) -> TransientRoom {
        self.0.state.borrow_mut().observe().transient_room
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.state.borrow_mut().observe().is_full
    }

    /// Ready once after any change to what `synced`, `take_loaded`, `is_congested`,
    /// `transient_room` or `is_full` would say.
    pub fn poll_progress(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.state.borrow_mut().poll_progress(cx)
    }

    /// Frees what can be read again from the disk, and spills transient messages.
    pub fn shrink_cache(&self) {
        self.0.state.borrow_mut().shrink_cache();
    }

    /// Has [`run`](Self::run) flush and end.
    pub fn close(&self) {
        let mut state = self.0.state.borrow_mut();
        state.is_closing = true;
        state.wake_driver();
    }
}

impl<D: Disk> Log<D> {
    /// Waits until `found` finds something. Whoever makes that so must wake the driver.
    async fn until<T>(&self, mut found: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| found(&mut self.state.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Changes the state in a way that another loop may be waiting for.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.borrow_mut();
        state.wake_driver();
        change(&mut state)
    }
}
