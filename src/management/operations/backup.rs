//! Copies a running broker into a stream of [frames](crate::storage::backup), from which the command
//! line writes a lone node's data directory.
//!
//! The copy must have each message that was confirmed before it began and is not acked by its end.
//! One pass over the queues would miss a message that moves to a queue which has had its turn. So
//! further passes copy what each queue has gained. During the last two, dead letters and delayed
//! messages stay where they are, and the second of those finds any that were already on their way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::mpsc;

use super::nodes::node_fact;
use super::pace::Pace;
use crate::base::{ErrorKind, LogId, QueueId, QueueRef, Seq};
use crate::catalog::{Catalog, QueueDef, Record};
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::cluster::rpc::{self, Request};
use crate::management::direct_client::ScanBatch;
use crate::management::{Error, RequestContext, Result};
use crate::message::QueueKind;
use crate::storage::backup::{self, Frame};

/// How many batches wait for a slow reader.
const BUFFERED_COUNT: usize = 4;
/// How long a queue may be out of reach, as during an election, before the backup fails.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A node lets its dead letters go after this long, unless the backup has asked again.
const HOLD_DURATION: Duration = Duration::from_secs(30);
const HOLD_RENEWAL: Duration = Duration::from_secs(5);

struct Backup {
    context: RequestContext,
    output: mpsc::Sender<Vec<u8>>,
    id: u64,
    log_count: u16,
    queues: HashMap<QueueId, QueueCopy>,
    message_count: u64,
    /// When the nodes were last asked to hold their dead letters.
    held_at: Option<Instant>,
    pace: Pace,
}

/// A queue in the backup. Queues and messages are numbered from 1 there, below any number that a
/// node gives out.
#[derive(Clone, Copy)]
struct QueueCopy {
    queue: QueueRef,
    message_count: u64,
    /// Where the next pass over the original starts.
    next: Seq,
}

/// The stream ends with [`Frame::End`] or [`Frame::Failed`]. Dropping the receiver stops the backup.
pub(crate) fn start(context: &Admitted<Leased<Admin>>) -> mpsc::Receiver<Vec<u8>> {
    let (output, stream) = mpsc::channel(BUFFERED_COUNT);
    let backup = Backup {
        context: RequestContext::clone(context),
        output,
        id: fastrand::u64(..),
        log_count: context.node_state().inboxes.shard_count(),
        queues: HashMap::default(),
        message_count: 0,
        held_at: None,
        pace: Pace::default(),
    };
    tokio::spawn(backup.run());
    stream
}

impl Backup {
    async fn run(mut self) {
        let result = self.copy_all().await;
        self.release_dead_letters().await;
        let mut fact = node_fact(&self.context, "backup.taken").affecting(self.message_count);
        if let Err(error) = result {
            fact = fact
                .with("outcome", "failed")
                .with("reason", error.reason.as_str());
            _ = self.send_frame(Frame::Failed(error.reason)).await;
        }
        self.context.record(fact);
    }

    async fn copy_all(&mut self) -> Result<()> {
        let queues = self
            .context
            .catalog
            .all_queues()
            .filter(|queue| is_copied(queue));
        let begin = Frame::Begin {
            version: backup::VERSION,
            log_count: self.log_count,
            message_count: queues.map(|queue| queue.metrics.message_count()).sum(),
        };
        self.send_frame(begin).await?;
        self.pass().await?;
        let mut catalog = self.pass().await?;
        if catalog
            .all_queues()
            .any(|queue| passes_messages_on(&catalog, queue))
        {
            self.hold_dead_letters().await?;
            self.pass().await?;
            catalog = self.pass().await?;
            self.renew_hold().await?;
            self.release_dead_letters().await;
        }

        let mut bytes = Vec::new();
        for record in catalog.records() {
            if let Some(record) = self.renumbered(record) {
                Frame::Record.write(&record.encode(), &mut bytes);
            }
        }
        let queues = catalog.vhosts().flat_map(|vhost| vhost.queues());
        let end = Frame::End {
            message_count: self.message_count,
            transient_queue_count: queues.filter(|queue| !is_copied(queue)).count() as u64,
        };
        end.write(&[], &mut bytes);
        self.send(bytes).await
    }

    /// Copies what each queue has gained since the last pass. Returns the definitions that it went by.
    async fn pass(&mut self) -> Result<Arc<Catalog>> {
        let catalog = self.context.node_state().catalog.snapshot();
        for queue in catalog.all_queues().filter(|queue| is_copied(queue)) {
            let number = self.queues.len() as u64 + 1;
            let new = QueueCopy {
                queue: QueueRef {
                    log: LogId(queue.queue.log.0 % self.log_count),
                    id: QueueId(number),
                },
                message_count: 0,
                next: Seq(0),
            };
            let mut copy = *self.queues.entry(queue.queue.id).or_insert(new);
            self.copy_queue(queue, &mut copy).await?;
            self.queues.insert(queue.queue.id, copy);
        }
        Ok(catalog)
    }

    async fn copy_queue(&mut self, queue: &QueueDef, copy: &mut QueueCopy) -> Result<()> {
        // What arrives from now on is left to the next pass, so that this one ends.
        let mut first_end = None;
        while first_end.is_none_or(|end| copy.next < end) {
            self.renew_hold().await?;
            let began = Instant::now();
            let Some(batch) = self.scan(queue, copy.next).await? else {
                return Ok(());
            };
            first_end.get_or_insert(batch.end);
            copy.next = batch.next;
            if batch.messages.is_empty() {
                continue;
            }
            let mut bytes = Vec::new();
            for (status, fetched) in &batch.messages {
                copy.message_count += 1;
                self.message_count += u64::from(!status.meta.is_key_record());
                let frame = Frame::Message {
                    queue: copy.queue,
                    seq: Seq(copy.message_count),
                    meta: status.meta,
                    delivery_state: status.delivery_state,
                };
                frame.write(&fetched.stored, &mut bytes);
            }
            let step = began.elapsed();
            self.send(bytes).await?;
            self.pace.pause(step, self.context.node_state()).await;
        }
        Ok(())
    }

    /// `None` if the queue has been deleted.
    async fn scan(&self, queue: &QueueDef, from: Seq) -> Result<Option<ScanBatch>> {
        let deadline = Instant::now() + OUTAGE_TIMEOUT;
        loop {
            let error = match self
                .context
                .state
                .direct_client
                .scan(queue, from, u32::MAX)
                .await
            {
                Ok(batch) => return Ok(Some(batch)),
                Err(error) => error,
            };
            // A queue on a node that is down is also not found.
            if error.kind == ErrorKind::NotFound && !self.still_exists(queue) {
                return Ok(None);
            }
            if Instant::now() >= deadline {
                return Err(error.into());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn still_exists(&self, queue: &QueueDef) -> bool {
        let catalog = self.context.node_state().catalog.snapshot();
        let vhost = catalog.vhost(&queue.vhost);
        let current = vhost.and_then(|vhost| vhost.queue_with_id(&queue.name, queue.queue.id));
        current.is_some_and(|current| is_copied(current))
    }

    /// `None` for a record that the backup leaves out.
    fn renumbered(&self, mut record: Record) -> Option<Record> {
        let place_of = |id| {
            let QueueRef { log, id } = self.queues[&QueueId(id)].queue;
            (log.0, id.0)
        };
        match &mut record {
            Record::Queue(queue) => (queue.log, queue.id) = place_of(queue.id),
            Record::Exchange(exchange) => {
                exchange.holding_queue = exchange.holding_queue.map(|(_, id)| place_of(id));
            }
            Record::DrainingQueue(_) => return None,
            _ => {}
        }
        Some(record)
    }

    async fn hold_dead_letters(&mut self) -> Result<()> {
        self.held_at = Some(Instant::now());
        if self.ask_to_hold(HOLD_DURATION).await {
            return Ok(());
        }
        Err(Error::unavailable(
            "a node did not answer, so dead letters may have been missed: try again",
        ))
    }

    async fn renew_hold(&mut self) -> Result<()> {
        match self.held_at.map(|held_at| held_at.elapsed()) {
            Some(age) if age >= HOLD_DURATION => Err(Error::unavailable(
                "the backup stood still near its end, and may have missed dead letters: try again",
            )),
            Some(age) if age >= HOLD_RENEWAL => self.hold_dead_letters().await,
            _ => Ok(()),
        }
    }

    async fn release_dead_letters(&mut self) {
        if self.held_at.take().is_some() {
            self.ask_to_hold(Duration::ZERO).await;
        }
    }

    /// Returns whether every running node has answered.
    async fn ask_to_hold(&mut self, duration: Duration) -> bool {
        self.context.refresh_nodes();
        let request = Request::HoldDeadLetters {
            backup: self.id,
            duration,
        };
        rpc::ask_all(&self.context, request).await.len() == self.context.nodes.running().count()
    }

    async fn send_frame(&self, frame: Frame) -> Result<()> {
        let mut bytes = Vec::new();
        frame.write(&[], &mut bytes);
        self.send(bytes).await
    }

    async fn send(&self, bytes: Vec<u8>) -> Result<()> {
        let sent = self.output.send(bytes).await;
        sent.map_err(|_| Error::unavailable("its client has hung up"))
    }
}

/// A queue that would not survive a start is left out, and so is one that has been deleted.
fn is_copied(queue: &QueueDef) -> bool {
    queue.settings.survives_restart && !queue.is_draining()
}

fn passes_messages_on(catalog: &Catalog, queue: &Arc<QueueDef>) -> bool {
    queue.settings.kind == QueueKind::Holding
        || catalog.def_in_effect(queue).settings.dead_letter.is_some()
}
