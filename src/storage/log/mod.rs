//! One log: the message bodies of a set of queues, in memory while they are new and in segment
//! files after that.
//!
//! A [`Store`]'s methods only change plain [`State`], and never wait. All I/O is done by the
//! *driver*, [`Store::run`], whose loops watch that state:
//!
//! | Loop | Job |
//! |---|---|
//! | `writer` | Turns the write buffer and the pending tombstones into commits, one at a time |
//! | `reader` | Loads the bodies that are not in memory |
//! | `size_loader` | Loads the body sizes that have been evicted |
//! | `compactor` | Copies live messages out of sparse segments, and sweeps dropped queues |
//! | `spare_segments` | Keeps empty files ready for the writer |
//! | `scrub` | Reads everything that is live, to find damage early |
//! | `damage` | Confirms reports of damage, and tells the queues |
//!
//! The loops share one task, so the state needs no lock. It must never stay borrowed across an
//! `await`, and any `await` may let another loop change it.

mod cache;
mod commit;
mod compactor;
mod damage;
mod files;
mod live_records;
mod location;
mod metrics;
mod progress;
mod read_scheduler;
mod reader;
mod recovery;
mod scrub;
mod segments;
mod set_aside;
mod size_loader;
mod spare_segments;
mod state;
mod write_buffer;
mod writer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::iter;
use std::ops::Range;
use std::path::Path;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_lite::future::{self, poll_fn};

use self::files::Files;
use self::location::MessageId;
pub use self::metrics::LogMetrics;
use self::recovery::RecoveredLog;
pub use self::scrub::ScrubOptions;
use self::set_aside::SetAsideFiles;
use self::state::State;
use self::writer::HeadSegment;
use super::format::index_records::{MAX_BODY_OFFSET, MAX_TARGETS};
use super::{Error, LogEnd, Target};
use crate::base::{QueueId, Seq, SeqMap, SeqSet};
use crate::message::{DeliveryState, Meta};
use crate::runtime::disk::Disk;

/// The sizes that a log works with. Tests make them small to reach every limit quickly.
#[derive(Clone, Debug)]
pub struct Options {
    /// The memory for bodies, written or not. It is allocated only as it is used.
    pub cache_bytes: usize,
    /// The memory for the sizes of the bodies in sealed segments, where they vary.
    pub sizes_bytes: usize,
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
            sizes_bytes: 8 << 20,
            commit_bytes: 512 << 10,
            min_file_bytes: 256 << 10,
            segment_bytes: MAX_BODY_OFFSET,
            scrub: None,
            metrics: Arc::default(),
        }
    }
}

/// A log sequence number: a point in the order of a store's durable changes. It exists only in
/// memory, and starts again from zero when the log is opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(u64);

/// How much memory is left for transient messages. It runs short only when the disk does not keep
/// up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransientRoom {
    #[default]
    Ample,
    /// Transient messages arrive faster than they can be spilled to disk. Publishers to queues with
    /// a backlog should wait.
    Scarce,
    /// All publishers should wait.
    Exhausted,
}

/// The durable messages that a queue had when its log was last open.
#[derive(Debug, Default)]
pub struct Recovered {
    pub messages: SeqMap<Meta>,
    /// The delivery state of each message that has been requeued or dead-lettered.
    pub delivery_states: SeqMap<DeliveryState>,
}

/// A handle to a log. Clones share the log, and all stay on one thread.
///
/// # Calling contract
///
/// 1. [`open`](Self::open) the log, and keep one task polling [`run`](Self::run). Nothing reaches
///    the disk otherwise. No other method waits.
/// 2. [`append`](Self::append) each message, [`read`](Self::read) it for each delivery, and
///    [`remove`](Self::remove) it from each of its queues in the end.
/// 3. Before confirming a change, call [`request_sync`](Self::request_sync) after making it, and
///    wait until [`synced`](Self::synced) has reached that LSN.
/// 4. Whenever [`poll_progress`](Self::poll_progress) is ready, check `synced`, retry the reads of
///    the queues that [`take_loaded`](Self::take_loaded) names, and check
///    [`is_congested`](Self::is_congested) and [`transient_room`](Self::transient_room). The store
///    never refuses an append, so the caller must make publishers wait.
/// 5. Remove or [`replace`](Self::replace) each message that is listed as
///    [`damaged`](Self::damaged). The store never drops one by itself.
/// 6. [`close`](Self::close) the log, and wait for `run` to return.
///
/// # Order on disk
///
/// Durable appends reach the disk in the order they were made. Other changes that are not yet
/// synced may reach it in any order. So a message that moves between queues must not be removed
/// from the first until its append to the second is synced.
pub struct Store<D: Disk>(Rc<Log<D>>);

/// What a store's handles and its driver's loops share.
struct Log<D: Disk> {
    state: RefCell<State>,
    files: Files<D>,
    options: Options,
    /// Left here by `open` for `run` to take.
    driver_state: RefCell<Option<DriverState>>,
}

/// The results of recovery that each belong to one loop, and so are not part of [`State`].
struct DriverState {
    head: HeadSegment,
    set_aside: SetAsideFiles,
}

impl<D: Disk> Clone for Store<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Disk> Store<D> {
    /// Recovers the log, or creates one. Returns the messages of each queue for which `is_live` is
    /// true, and discards those of any other.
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
        let RecoveredLog {
            mut state,
            driver_state,
            queues,
        } = recovery::recover(&files, &options, is_live).await?;
        state.update_metrics();
        let end = LogEnd::new(state.segments.head().number, state.head_end);
        options.metrics.end.set(end);
        let log = Log {
            state: RefCell::new(state),
            files,
            options,
            driver_state: RefCell::new(Some(driver_state)),
        };
        Ok((Self(Rc::new(log)), queues))
    }

    /// Drives the log until it has been closed and flushed. Call it once. After an error, no
    /// further LSN is ever synced.
    pub async fn run(&self) -> Result<(), Error> {
        let log = &*self.0;
        let DriverState { head, set_aside } =
            log.driver_state.take().expect("a store has one driver");
        // These loops change files, so a close waits for each of them to finish.
        let writing_loops = async {
            let others = future::try_zip(spare_segments::run(log), damage::run(log, set_aside));
            future::try_zip(writer::run(log, head), others).await?;
            Ok(())
        };
        // These only read, and return only with an error. A close drops them wherever they are.
        let reading_loops = future::or(
            future::or(
                reader::run(log),
                future::or(size_loader::run(log), scrub::run(log)),
            ),
            future::or(compactor::run(log), compactor::sweep(log)),
        );
        let mut loops = pin!(future::or(writing_loops, reading_loops));
        poll_fn(|context| {
            log.state.borrow_mut().set_driver(context.waker());
            let poll = loops.as_mut().poll(context);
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
        for targets in targets.chunks(MAX_TARGETS) {
            state.append(iter::once((message, meta)), targets);
        }
    }

    /// As [`append`](Self::append) for each of `messages`, with one look-up of each queue.
    /// `first_targets` are those of the first message. Each later one goes to the same queues, with
    /// the next sequence number in each. `messages` must not use the store.
    #[inline]
    pub fn append_run<'a>(
        &self,
        messages: impl Iterator<Item = (&'a [u8], Meta)> + Clone,
        first_targets: &[Target],
    ) {
        let mut state = self.0.state.borrow_mut();
        for targets in first_targets.chunks(MAX_TARGETS) {
            let in_parts = messages.clone().map(|(message, meta)| ([message], meta));
            state.append(in_parts, targets);
        }
    }

    /// Calls `visit` with a message's bytes, and returns its result. `visit` must not use the
    /// store.
    ///
    /// Returns `None` if the message is not in memory. The store then loads it, keeps it until it
    /// is read or removed, and names its queue in [`take_loaded`](Self::take_loaded). The queue is
    /// also named if the message turns out to be [damaged](Self::is_damaged), after which every
    /// read returns `None`.
    pub fn read<R>(&self, queue: QueueId, seq: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.0
            .state
            .borrow_mut()
            .read(MessageId { queue, seq }, visit)
    }

    /// Stores a transient message again as a durable one. Returns `None` if it has to be loaded
    /// first, as [`read`](Self::read) does.
    pub(crate) fn make_durable(&self, queue: QueueId, seq: Seq, meta: Meta) -> Option<()> {
        let location = location::locate(&self.0.state.borrow().queues, MessageId { queue, seq });
        if location.is_some_and(|location| !location.is_durable) {
            let message = self.read(queue, seq, <[u8]>::to_vec)?;
            self.remove(queue, seq);
            let durable = true;
            self.append(
                &message,
                meta,
                &[Target {
                    queue,
                    seq,
                    durable,
                }],
            );
        }
        Some(())
    }

    /// The numbers of a queue's messages. It takes time in proportion to how many there are.
    pub(crate) fn seqs_of(&self, queue: QueueId) -> SeqSet {
        let state = self.0.state.borrow();
        let index = state.queues.get(&queue).into_iter();
        let locations = index.flat_map(|index| index.locations.iter());
        locations.map(|(seq, _)| seq).collect()
    }

    /// Loads the first few of the messages that `queue` will read next.
    pub fn prefetch(&self, queue: QueueId, upcoming: impl Iterator<Item = Seq>) {
        self.0.state.borrow_mut().prefetch(queue, upcoming);
    }

    /// Whether a message's body is known to be damaged. It stays so until the queue's owner calls
    /// [`remove`](Self::remove) or [`replace`](Self::replace).
    pub fn is_damaged(&self, queue: QueueId, seq: Seq) -> bool {
        self.0
            .state
            .borrow()
            .damage
            .is_confirmed(MessageId { queue, seq })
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
        state.replace_body(MessageId { queue, seq }, message, meta);
    }

    /// Appends to `queues` each queue whose failed [`read`](Self::read) is worth another try, or
    /// that has a newly damaged message. A queue may be named more than once.
    pub fn take_loaded(&self, queues: &mut Vec<QueueId>) {
        self.0.state.borrow_mut().take_loaded(queues);
    }

    /// Removes a message from one queue. It does nothing if the queue has no such message.
    pub fn remove(&self, queue: QueueId, seq: Seq) {
        self.0.state.borrow_mut().remove(MessageId { queue, seq });
    }

    /// As [`remove`](Self::remove) for each of `seqs`, with one look-up of the queue. The range may be of
    /// any width, and the caller must bound the number of messages in it.
    pub fn remove_range(&self, queue: QueueId, seqs: Range<Seq>) {
        self.0.state.borrow_mut().remove_range(queue, seqs);
    }

    /// Stores a durable message's delivery state, in place of any earlier one.
    pub fn save_delivery_state(&self, queue: QueueId, seq: Seq, delivery_state: DeliveryState) {
        let mut state = self.0.state.borrow_mut();
        state.set_delivery_state(MessageId { queue, seq }, delivery_state);
    }

    /// Discards a queue's messages in the background. Its deletion must already be synced in the
    /// catalog.
    pub fn drop_queue(&self, queue: QueueId) {
        self.0.state.borrow_mut().drop_queue(queue);
    }

    /// Returns an LSN that covers every durable append, removal and delivery state so far, and asks
    /// for a commit at once. Changes that nobody asks about wait a few milliseconds, to share a
    /// commit with later ones.
    pub fn request_sync(&self) -> Lsn {
        self.0.state.borrow_mut().request_sync()
    }

    /// As [`request_sync`](Self::request_sync), but the commit may wait for its few milliseconds.
    pub(crate) fn last_lsn(&self) -> Lsn {
        self.0.state.borrow().segments.last_lsn()
    }

    /// Every change up to and including this LSN will survive a power cut.
    pub fn synced(&self) -> Lsn {
        self.0.state.borrow().synced
    }

    /// For a tool that writes a log in `path`: waits until all changes so far are synced.
    pub(super) async fn sync(&self, path: &Path) -> Result<(), Error> {
        let lsn = self.request_sync();
        while self.synced() < lsn {
            if self.is_full() {
                let path = path.to_owned();
                return Err(Error::Full { path });
            }
            poll_fn(|context| self.poll_progress(context)).await;
        }
        Ok(())
    }

    /// Whether publishers should wait: too much is unwritten, compaction lags or the disk is full.
    pub fn is_congested(&self) -> bool {
        self.0.state.borrow_mut().refresh_status().is_congested
    }

    pub fn transient_room(&self) -> TransientRoom {
        self.0.state.borrow_mut().refresh_status().transient_room
    }

    /// Whether the disk has refused the log more space.
    pub(crate) fn is_full(&self) -> bool {
        self.0.state.borrow_mut().refresh_status().is_full
    }

    /// Is ready once after any change to the result of `synced`, `take_loaded`, `is_congested`,
    /// `transient_room` or `is_full`. Only the last task to poll is woken.
    pub fn poll_progress(&self, context: &mut Context<'_>) -> Poll<()> {
        self.0.state.borrow_mut().poll_progress(context)
    }

    /// Frees what can be read again from the disk, and spills transient messages.
    pub fn shrink_cache(&self) {
        self.0.state.borrow_mut().shrink_cache();
    }

    /// Makes [`run`](Self::run) commit the durable changes that are left, and return.
    pub fn close(&self) {
        let mut state = self.0.state.borrow_mut();
        state.is_closing = true;
        state.wake_driver();
    }
}

impl<D: Disk> Log<D> {
    /// Waits until `find` returns something. It is tried each time the driver is polled, so code
    /// that changes its result must wake the driver.
    async fn wait_for<T>(&self, mut find: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| match find(&mut self.state.borrow_mut()) {
            Some(found) => Poll::Ready(found),
            None => Poll::Pending,
        })
        .await
    }

    /// As [`wait_for`](Self::wait_for), for a condition.
    async fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        self.wait_for(|state| condition(state).then_some(())).await;
    }

    /// Changes the state and wakes the driver, because another loop may be waiting for the change.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.borrow_mut();
        state.wake_driver();
        change(&mut state)
    }
}
