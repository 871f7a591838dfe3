//! Moves one queue's messages, a batch at a time.
//!
//! It keeps the messages that it has taken for as long as the new broker is down or full. To give
//! them back would count against a quorum queue's delivery limit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::Migration;
use super::broker::OWN_NAME;
use super::sink::Sink;
use super::survey::Queue;
use crate::base::Error;
use crate::bridges::end::{Delivery, End};
use crate::cli::ctl::failure::{Failure, Result, Status};
use crate::client::{Answer, Call};
use crate::definitions::bridges::{AckMode, Forwarding};
use crate::message::Table;

/// After a kill, up to one batch arrives twice.
const BATCH_COUNT: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

/// Below that of the old broker's own consumers, which are served first while they have room.
const CONSUMER_PRIORITY: i32 = -100;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What a mover and the loop that started it know of each other.
pub(super) struct MoverState {
    pub(super) moved_count: Cell<u64>,
    pub(super) held_count: Cell<usize>,
    pub(super) moved_at: Cell<Instant>,
    /// Why it is moving nothing.
    pub(super) hindrance: RefCell<Option<String>>,
    pub(super) must_stop: Cell<bool>,
}

struct Mover<'a> {
    migration: &'a Migration,
    queue: &'a Queue,
    state: &'a MoverState,
    sink: Option<Sink>,
}

impl Default for MoverState {
    fn default() -> Self {
        Self {
            moved_count: Cell::default(),
            held_count: Cell::default(),
            moved_at: Cell::new(Instant::now()),
            hindrance: RefCell::default(),
            must_stop: Cell::default(),
        }
    }
}

/// Goes on through all failures until it is told to stop.
pub(super) async fn run(migration: Rc<Migration>, queue: Queue, state: Rc<MoverState>) {
    let mut mover = Mover {
        migration: &migration,
        queue: &queue,
        state: &state,
        sink: None,
    };
    while let Err(failure) = mover.connect_and_move().await {
        state.held_count.set(0);
        state.hindrance.replace(Some(failure.text));
        sleep(RETRY_DELAY).await;
    }
    state.held_count.set(0);
    state.hindrance.take();
    if let Some(sink) = mover.sink {
        sink.close().await;
    }
}

impl Mover<'_> {
    async fn connect_and_move(&mut self) -> Result<()> {
        if self.state.must_stop.get() {
            return Ok(());
        }
        self.append(&VecDeque::new()).await?;
        let wake = Rc::<Notify>::default();
        let source = self
            .migration
            .old
            .connect(&self.queue.key.vhost, wake.clone())
            .await?;
        let result = self.move_from(&source, &wake).await;
        source.close().await;
        result.map_err(|error| Status::Unavailable.because(format!("the old broker: {error}")))
    }

    async fn move_from(&mut self, source: &End, wake: &Notify) -> std::result::Result<(), Error> {
        // An auto-delete queue would go, with its messages, if its only consumer were interrupted.
        if !self.queue.is_auto_delete {
            self.subscribe(source).await?;
        }
        let mut held = VecDeque::new();
        while !self.state.must_stop.get() {
            if self.queue.is_auto_delete && held.is_empty() {
                self.get_batch(source).await?;
            }
            held.extend(std::iter::from_fn(|| source.next_delivery()));
            source.flush();
            source.check()?;
            self.state.held_count.set(held.len());
            if held.is_empty() {
                self.state.hindrance.take();
                _ = timeout(POLL_INTERVAL, wake.notified()).await;
                continue;
            }
            match self.append(&held).await {
                Ok(accepted) if accepted.contains(&true) => self.ack(&accepted, &mut held, source),
                Ok(_) => {
                    self.wait(
                        "waiting for room, which a consumer on the new broker must make".into(),
                        POLL_INTERVAL,
                    )
                    .await
                }
                Err(Failure { text, .. }) => self.wait(text, RETRY_DELAY).await,
            }
        }
        Ok(())
    }

    /// The prefetch is two batches, so that one arrives while the other is stored.
    fn prefetch_count(&self) -> u16 {
        let mean_bytes = self
            .queue
            .bytes
            .checked_div(self.queue.message_count.unwrap_or(0));
        let batch_count = BATCH_BYTES / mean_bytes.unwrap_or(0).max(1) as usize;
        2 * batch_count.clamp(1, BATCH_COUNT) as u16
    }

    async fn subscribe(&self, source: &End) -> std::result::Result<(), Error> {
        let forwarding = Forwarding {
            ack_mode: AckMode::OnConfirm,
            prefetch_count: self.prefetch_count(),
            reconnect_delay: None,
        };
        let arguments = Table::from([("x-priority", CONSUMER_PRIORITY.into())]);
        source
            .subscribe(&self.queue.key.name, OWN_NAME, arguments, forwarding)
            .await
    }

    async fn get_batch(&self, source: &End) -> std::result::Result<(), Error> {
        for _ in 0..self.prefetch_count() {
            let get = Call::Get {
                queue: &self.queue.key.name,
                no_ack: false,
            };
            if matches!(source.call(get).await?, Answer::QueueEmpty) {
                break;
            }
        }
        Ok(())
    }

    /// Sends one batch from the front of `held`.
    async fn append(&mut self, held: &VecDeque<Delivery>) -> Result<Vec<bool>> {
        let new = &self.migration.new;
        let mut sink = match self.sink.take() {
            Some(sink) => sink,
            None => Sink::open(new, self.queue).await?,
        };
        // While it waits for room, one message is enough to find out.
        let max_count = if self.state.hindrance.borrow().is_some() {
            1
        } else {
            BATCH_COUNT
        };
        let mut batch = Vec::new();
        let mut bytes = 0;
        for delivery in held.iter().take(max_count) {
            bytes += delivery.bytes();
            if bytes > BATCH_BYTES && !batch.is_empty() {
                break;
            }
            batch.push(delivery.message());
        }
        let accepted = sink.append(new, &batch).await?;
        self.sink = Some(sink);
        Ok(accepted)
    }

    fn ack(&self, accepted: &[bool], held: &mut VecDeque<Delivery>, source: &End) {
        let count_before = held.len();
        let mut outcomes = accepted.iter();
        held.retain(|delivery| {
            let is_safe = outcomes.next() == Some(&true);
            if is_safe {
                source.ack(delivery.tag);
            }
            !is_safe
        });
        source.flush();
        self.state
            .moved_count
            .update(|count| count + (count_before - held.len()) as u64);
        self.state.moved_at.set(Instant::now());
        self.state.hindrance.take();
    }

    async fn wait(&self, hindrance: String, delay: Duration) {
        self.state.hindrance.replace(Some(hindrance));
        sleep(delay).await;
    }
}
