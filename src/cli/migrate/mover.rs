//! Moves one queue's messages, a batch at a time.
//!
//! For each batch it subscribes with a prefetch of just what the new broker has room for, and cancels
//! before it acks. So it is seldom in the way of an exclusive or single active consumer. And it
//! seldom has a message to give back, which would count against a quorum queue's delivery limit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::Migration;
use super::sink::Sink;
use super::survey::Queue;
use crate::base::{Error, ErrorKind};
use crate::bridges::end::{Delivery, End};
use crate::cli::ctl::failure::Result;
use crate::client::{Answer, Appended, Call};
use crate::definitions::bridges::{AckMode, Forwarding};
use crate::message::Table;

/// After a kill, up to one batch arrives twice.
const MAX_BATCH_COUNT: u64 = 2000;
const BATCH_BYTES: u64 = 4 << 20;

/// Below that of the old broker's own consumers, which are served first while they have room.
const CONSUMER_PRIORITY: i32 = -100;

/// A batch ends early if nothing comes for this long, as when other consumers have taken the rest.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(1);

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(1);

const WAITING_FOR_ROOM: &str = "waiting for room, which a consumer on the new broker must make";

/// What a mover and the loop that started it know of each other.
pub(super) struct MoverState {
    pub(super) moved_count: Cell<u64>,
    /// The messages that are ready on the old broker or in hand, when it last looked.
    pub(super) left_count: Cell<Option<u64>>,
    pub(super) moved_at: Cell<Instant>,
    /// Why it is moving nothing.
    pub(super) hindrance: RefCell<Option<String>>,
    /// Set when the new broker turns out to lack the queue.
    pub(super) lacks_queue: Cell<bool>,
    pub(super) must_stop: Cell<bool>,
}

struct Mover<'a> {
    migration: &'a Migration,
    queue: &'a Queue,
    state: &'a MoverState,
    wake: Rc<Notify>,
    sink: Option<Sink>,
    held: VecDeque<Delivery>,
    /// Sizes are not known in advance, so batches start with one message, and grow.
    batch_count: u64,
    /// The largest body of the last batch, or at first the queue's mean.
    expected_bytes: u64,
}

impl Default for MoverState {
    fn default() -> Self {
        Self {
            moved_count: Cell::default(),
            left_count: Cell::default(),
            moved_at: Cell::new(Instant::now()),
            hindrance: RefCell::default(),
            lacks_queue: Cell::default(),
            must_stop: Cell::default(),
        }
    }
}

/// Goes on through failures until it is told to stop.
pub(super) async fn run(migration: Rc<Migration>, queue: Queue, state: Rc<MoverState>) {
    let mut mover = Mover {
        migration: &migration,
        queue: &queue,
        state: &state,
        wake: Rc::default(),
        sink: None,
        held: VecDeque::new(),
        batch_count: 1,
        expected_bytes: queue
            .bytes
            .checked_div(queue.message_count.unwrap_or(0))
            .unwrap_or(0),
    };
    while !state.must_stop.get() {
        mover.connect_and_move().await;
        mover.held.clear();
        state.left_count.set(None);
    }
    state.hindrance.take();
    if let Some(sink) = mover.sink {
        sink.close().await;
    }
}

impl Mover<'_> {
    async fn connect_and_move(&mut self) {
        let source = match self
            .migration
            .old
            .connect(&self.queue.key.vhost, self.wake.clone())
            .await
        {
            Ok(source) => source,
            Err(failure) => return self.wait(&failure.text, RETRY_DELAY).await,
        };
        let result = self.move_from(&source).await;
        source.close().await;
        match result {
            Ok(()) => {}
            // The same message would end each connection, until the queue dropped it and its neighbours.
            Err(error) if error.kind == ErrorKind::Malformed => {
                self.state.hindrance.replace(Some(format!(
                    "stopped at a message that must be removed by hand: {error}"
                )));
                pending().await
            }
            Err(error) => {
                self.wait(&format!("the old broker: {error}"), RETRY_DELAY)
                    .await
            }
        }
    }

    async fn move_from(&mut self, source: &End) -> std::result::Result<(), Error> {
        loop {
            let ready_count = u64::from(source.count_ready(&self.queue.key.name).await?);
            self.held
                .extend(std::iter::from_fn(|| source.next_delivery()));
            self.state
                .left_count
                .set(Some(ready_count + self.held.len() as u64));
            if self.held.is_empty() && self.state.must_stop.get() {
                return Ok(());
            }
            if self.held.is_empty() && ready_count == 0 {
                self.state.hindrance.take();
                sleep(POLL_INTERVAL).await;
                continue;
            }
            let appended = match self.append().await {
                Ok(appended) => appended,
                Err(failure) => {
                    self.state.lacks_queue.set(failure.is_not_found);
                    self.wait(&failure.text, RETRY_DELAY).await;
                    continue;
                }
            };
            let has_moved = self.ack(&appended.accepted, source);
            if self.held.is_empty() && !self.state.must_stop.get() {
                match self.fitting_count(&appended).min(ready_count) {
                    0 if !has_moved => self.wait(WAITING_FOR_ROOM, POLL_INTERVAL).await,
                    0 => {}
                    count => self.take_batch(source, count).await?,
                }
            } else if !has_moved && !self.held.is_empty() {
                let reason = if appended.was_empty {
                    "the new broker's queue refuses a message, even when it is empty"
                } else {
                    WAITING_FOR_ROOM
                };
                self.wait(reason, POLL_INTERVAL).await;
            }
        }
    }

    /// How many messages to take next.
    fn fitting_count(
        &self,
        Appended {
            room, was_empty, ..
        }: &Appended,
    ) -> u64 {
        let expected_bytes = self.expected_bytes.max(1);
        let by_bytes = room
            .bytes
            .map(|bytes| (bytes / expected_bytes).max((*was_empty).into()));
        let by_memory = (BATCH_BYTES / expected_bytes).max(1);
        [room.count, by_bytes, Some(by_memory)]
            .into_iter()
            .flatten()
            .fold(self.batch_count, u64::min)
    }

    async fn take_batch(&mut self, source: &End, count: u64) -> std::result::Result<(), Error> {
        // An auto-delete queue would go, with its messages, when its only consumer did.
        if self.queue.is_auto_delete {
            self.get_messages(source, count).await?;
        } else {
            self.consume_messages(source, count).await?;
        }
        if let Some(largest) = self.held.iter().map(|it| it.message().body.len()).max() {
            self.expected_bytes = largest as u64;
            self.batch_count = (4 * self.held.len() as u64).min(MAX_BATCH_COUNT);
        }
        self.state.hindrance.take();
        Ok(())
    }

    async fn consume_messages(
        &mut self,
        source: &End,
        count: u64,
    ) -> std::result::Result<(), Error> {
        let forwarding = Forwarding {
            ack_mode: AckMode::OnConfirm,
            prefetch_count: count as u16,
            reconnect_delay: None,
        };
        let arguments = Table::from([("x-priority", CONSUMER_PRIORITY.into())]);
        source
            .subscribe(&self.queue.key.name, "", arguments, forwarding)
            .await?;
        loop {
            self.held
                .extend(std::iter::from_fn(|| source.next_delivery()));
            source.flush();
            source.check()?;
            if self.held.len() as u64 >= count
                || timeout(SILENCE_TIMEOUT, self.wake.notified())
                    .await
                    .is_err()
            {
                return source.cancel().await;
            }
        }
    }

    async fn get_messages(&mut self, source: &End, count: u64) -> std::result::Result<(), Error> {
        let get = Call::Get {
            queue: &self.queue.key.name,
            no_ack: false,
        };
        while (self.held.len() as u64) < count
            && !matches!(source.call(get).await?, Answer::QueueEmpty)
        {
            self.held.extend(source.next_delivery());
        }
        Ok(())
    }

    /// Sends the messages in hand, as far as one request takes them.
    async fn append(&mut self) -> Result<Appended> {
        let new = &self.migration.new;
        let mut sink = match self.sink.take() {
            Some(sink) => sink,
            None => Sink::open(new, self.queue).await?,
        };
        // While it is hindered, one message is enough to find out whether it still is.
        let max_bytes = if self.state.hindrance.borrow().is_some() {
            0
        } else {
            BATCH_BYTES
        };
        let mut batch = Vec::new();
        let mut bytes = 0;
        for delivery in &self.held {
            bytes += delivery.bytes() as u64;
            if bytes > max_bytes && !batch.is_empty() {
                break;
            }
            batch.push(delivery.message());
        }
        let appended = sink.append(new, &batch).await?;
        self.sink = Some(sink);
        Ok(appended)
    }

    /// Acks the messages that were accepted, and returns whether there were any.
    fn ack(&mut self, accepted: &[bool], source: &End) -> bool {
        let count_before = self.held.len();
        let mut outcomes = accepted.iter();
        self.held.retain(|delivery| {
            let is_safe = outcomes.next() == Some(&true);
            if is_safe {
                source.ack(delivery.tag);
            }
            !is_safe
        });
        source.flush();
        let moved_count = (count_before - self.held.len()) as u64;
        if moved_count > 0 {
            self.state.moved_count.update(|count| count + moved_count);
            self.state.moved_at.set(Instant::now());
            self.state.hindrance.take();
        }
        moved_count > 0
    }

    async fn wait(&self, hindrance: &str, delay: Duration) {
        self.state.hindrance.replace(Some(hindrance.into()));
        sleep(delay).await;
    }
}
