//! All that a log knows, as plain data. It does no I/O: it notes what is wanted and wakes the driver.

use std::task::{Context, Poll, Waker};

use foldhash::HashMap;

use super::compactor::{self, Moves};
use super::damage::Damage;
use super::location::{Location, Packed, Queues, locate};
use super::read_scheduler::ReadScheduler;
use super::segments::Segments;
use super::spare_segments::Spares;
use super::write_buffer::{Lane, WriteBuffer};
use super::{Lsn, Options, TransientRoom};
use crate::base::{QueueId, Seq, SeqMap};
use crate::message::{DeliveryState, Meta};
use crate::storage::Target;

pub(crate) struct State {
    pub(crate) queues: Queues,
    /// The messages of dropped queues, which are still to be swept away.
    pub(crate) dropped: Vec<(QueueId, SeqMap<Packed>)>,
    pub(crate) write_buffer: WriteBuffer,
    pub(crate) staged_returns: HashMap<(QueueId, Seq), DeliveryState>,
    pub(crate) segments: Segments,
    pub(crate) reads: ReadScheduler,
    pub(crate) moves: Moves,
    pub(crate) spares: Spares,
    pub(crate) damage: Damage,
    /// Where the synced commits of the newest segment end.
    pub(crate) head_end: usize,
    pub(crate) options: Options,
    pub(crate) asked: Lsn,
    pub(crate) synced: Lsn,
    /// Transient messages are spilled, however little room they take, until none is left.
    pub(crate) spills_all: bool,
    /// Messages wait for disk space.
    pub(crate) lacks_space: bool,
    /// The disk refuses the write that is under way.
    pub(crate) is_write_refused: bool,
    /// No message has been written for a while.
    pub(crate) is_idle: bool,
    pub(crate) is_closing: bool,
    pub(crate) is_closed: bool,
    driver: Option<Waker>,
    watcher: Watcher,
}

/// What the shard watches.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    synced: Lsn,
    has_loaded: bool,
    pub(crate) is_congested: bool,
    pub(crate) is_full: bool,
    pub(crate) transient_room: TransientRoom,
}

#[derive(Default)]
struct Watcher {
    seen: Progress,
    has_news: bool,
    waker: Option<Waker>,
}

impl State {
    pub(crate) fn new(
        options: Options,
        queues: Queues,
        segments: Segments,
        spares: Spares,
    ) -> Self {
        Self {
            queues,
            dropped: Vec::new(),
            write_buffer: WriteBuffer::new(options.cache_bytes),
            staged_returns: HashMap::default(),
            segments,
            reads: ReadScheduler::new(options.cache_bytes),
            moves: Moves::default(),
            spares,
            damage: Damage::default(),
            head_end: 0,
            options,
            asked: Lsn::default(),
            synced: Lsn::default(),
            spills_all: false,
            lacks_space: false,
            is_write_refused: false,
            is_idle: false,
            is_closing: false,
            is_closed: false,
            driver: None,
            watcher: Watcher::default(),
        }
    }

    #[inline]
    pub(crate) fn append(&mut self, message: &[&[u8]], meta: Meta, targets: &[Target]) {
        let (lane, lsn) = match targets.iter().any(|target| target.durable) {
            true => (Lane::Durable, self.segments.new_lsn()),
            false => (Lane::Transient, Lsn::default()),
        };
        let location = self.write_buffer.push(lane, lsn, message, meta, targets);
        for target in targets {
            let place = Location {
                is_durable: target.durable,
                ..location
            }
            .pack();
            let earlier = match self.queues.get_mut(&target.queue) {
                Some(index) => index.places.insert(target.seq, place),
                None => self
                    .queues
                    .entry(target.queue)
                    .or_default()
                    .places
                    .insert(target.seq, place),
            };
            assert!(
                earlier.is_none(),
                "a queue never uses a sequence number twice"
            );
        }
        if lane == Lane::Durable || self.must_spill() {
            self.wake_driver();
        }
    }

    pub(crate) fn read<R>(
        &mut self,
        queue: QueueId,
        seq: Seq,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        let index = self.queues.get_mut(&queue)?;
        let location = index.places.get(seq)?.unpack();
        if location.is_staged {
            return Some(look(self.write_buffer.body(location)));
        }
        if self.damage.contains((queue, seq)) {
            return None;
        }
        let seen = self
            .reads
            .read((queue, seq), location, &self.segments, look);
        if let Some(ahead) = index
            .read_ahead
            .take_if(|ahead| ahead.trigger <= seq && seen.is_some())
        {
            let upcoming = index
                .places
                .iter_from(ahead.resume.max(seq))
                .map(|(seq, place)| (seq, place.unpack()));
            index.read_ahead = self.reads.read_ahead(queue, upcoming, &self.segments);
        }
        if self.reads.has_work() {
            self.wake_driver();
        }
        if seen.is_none() {
            self.note_bad_bodies();
        }
        seen
    }

    pub(crate) fn note_bad_bodies(&mut self) {
        for (id, location) in std::mem::take(&mut self.reads.bad_bodies) {
            self.report_bad_body(id, location.slot, location.offset, None);
        }
    }

    /// Whether a consumer or a publisher is waiting for the disk.
    pub(crate) fn is_disk_awaited(&self) -> bool {
        self.reads.is_busy() || self.asked > self.synced || self.must_spill()
    }

    pub(crate) fn prefetch(&mut self, queue: QueueId, upcoming: impl Iterator<Item = Seq>) {
        if let Some(index) = self.queues.get_mut(&queue) {
            let upcoming = upcoming.filter_map(|seq| Some((seq, index.places.get(seq)?.unpack())));
            index.read_ahead = self.reads.read_ahead(queue, upcoming, &self.segments);
            self.wake_driver();
        }
    }

    pub(crate) fn remove(&mut self, queue: QueueId, seq: Seq) {
        let Some(index) = self.queues.get_mut(&queue) else {
            return;
        };
        let Some(place) = index.places.remove(seq) else {
            return;
        };
        if index.places.is_empty() {
            self.queues.remove(&queue);
        }
        self.release(queue, seq, place.unpack());
    }

    /// Lets go of a message that its queue's index no longer has.
    pub(crate) fn release(&mut self, queue: QueueId, seq: Seq, location: Location) {
        if location.is_staged {
            self.write_buffer.release(location.slot, 1);
            if !self.staged_returns.is_empty() {
                self.staged_returns.remove(&(queue, seq));
            }
        } else {
            self.segments.remove(location);
            self.reads.forget_message((queue, seq));
            self.damage.forget_message((queue, seq));
        }
        if location.is_durable || !location.is_staged {
            self.wake_driver();
        }
    }

    pub(crate) fn set_returns(&mut self, queue: QueueId, seq: Seq, returns: DeliveryState) {
        match locate(&self.queues, queue, seq).filter(|location| location.is_durable) {
            Some(location) if location.is_staged => {
                self.staged_returns.insert((queue, seq), returns);
            }
            Some(location) => self.segments.set_returns(location, returns),
            None => return,
        }
        self.wake_driver();
    }

    pub(crate) fn drop_queue(&mut self, queue: QueueId) {
        if let Some(index) = self.queues.remove(&queue) {
            self.dropped.push((queue, index.places));
            self.wake_driver();
        }
    }

    pub(crate) fn lsn(&mut self) -> Lsn {
        self.asked = self.segments.last_lsn();
        if self.asked > self.synced {
            self.wake_driver();
        }
        self.asked
    }

    /// The last ticket for which nothing is left to put into a commit.
    pub(crate) fn committed(&self) -> Lsn {
        let staged = self
            .write_buffer
            .oldest(Lane::Durable)
            .map(|staged| staged.lsn);
        let oldest = staged
            .into_iter()
            .chain(self.segments.oldest_pending())
            .min();
        oldest.map_or(self.segments.last_lsn(), |oldest| Lsn(oldest.0 - 1))
    }

    pub(crate) fn must_spill(&self) -> bool {
        self.write_buffer.bytes(Lane::Transient)
            > if self.spills_all {
                0
            } else {
                self.options.cache_bytes / 2
            }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.lacks_space || self.is_write_refused || self.spares.is_starved()
    }

    pub(crate) fn shrink_cache(&mut self) {
        self.reads.cache.evict_to(0);
        self.write_buffer.free_kept_chunks();
        self.spills_all = true;
        self.wake_driver();
    }

    pub(crate) fn trim_cache(&mut self) {
        let cache_bytes = self.options.cache_bytes;
        self.reads.cache.evict_to(
            cache_bytes
                .saturating_sub(self.staged_bytes())
                .max(cache_bytes / 4),
        );
    }

    pub(crate) fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    pub(crate) fn set_driver(&mut self, waker: &Waker) {
        self.driver.get_or_insert_with(|| waker.clone());
    }

    /// Brings the meters and the shard up to date.
    pub(crate) fn update_metrics(&mut self) {
        let (metrics, sealed, head) = (
            &self.options.metrics,
            self.segments.sealed(),
            self.segments.head().usage,
        );
        let unused_bytes = self.segments.retiring_bytes() + self.spares.bytes();
        metrics
            .disk_bytes
            .set((sealed.file_bytes + head.file_bytes + unused_bytes) as u64);
        metrics
            .live_bytes
            .set((sealed.live_bytes + head.live_bytes) as u64);
        metrics
            .cache_bytes
            .set((self.staged_bytes() + self.reads.cache.bytes()) as u64);
        metrics
            .unrepaired_messages
            .set(self.damage.message_count() as u64);
        self.observe();
    }

    /// Whoever looks may act on what they see, so each change from one look to the next is news.
    pub(crate) fn observe(&mut self) -> Progress {
        let cache_bytes = self.options.cache_bytes;
        let is_full = self.is_full();
        let is_congested = is_full
            || self.write_buffer.bytes(Lane::Durable) > cache_bytes / 4
            || self.write_buffer.bytes(Lane::Transient) > cache_bytes / 4 * 3
            || compactor::lags(self);
        let transient_bytes = self.write_buffer.bytes(Lane::Transient);
        let transient_room = if transient_bytes > cache_bytes {
            TransientRoom::Exhausted
        } else if is_congested && transient_bytes > cache_bytes / 2 {
            TransientRoom::Scarce
        } else {
            TransientRoom::Ample
        };
        let now = Progress {
            synced: self.synced,
            has_loaded: self.reads.has_loaded(),
            is_congested,
            is_full,
            transient_room,
        };
        if std::mem::replace(&mut self.watcher.seen, now) != now {
            self.watcher.has_news = true;
            self.watcher.waker.take().into_iter().for_each(Waker::wake);
        }
        now
    }

    pub(crate) fn take_loaded(&mut self, queues: &mut Vec<QueueId>) {
        self.reads.take_loaded(queues);
        self.watcher.seen.has_loaded = false;
    }

    pub(crate) fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.observe();
        if std::mem::take(&mut self.watcher.has_news) {
            return Poll::Ready(());
        }
        self.watcher
            .waker
            .get_or_insert_with(|| cx.waker().clone())
            .clone_from(cx.waker());
        Poll::Pending
    }

    fn staged_bytes(&self) -> usize {
        self.write_buffer.bytes(Lane::Durable) + self.write_buffer.bytes(Lane::Transient)
    }
}
