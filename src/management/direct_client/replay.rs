//! Returns dead letters to the queues that they were dead-lettered from.
//!
//! A dead letter is acknowledged only once its copy is confirmed, so a failure can duplicate a
//! message but never lose one.

use super::session::DirectSession;
use super::{DirectClient, Fetched};
use crate::base::{Error, QueueRef};
use crate::catalog::QueueDef;
use crate::message::{DELIVERY_COUNT, Message, Meta, QueueRequest, Settlement};
use crate::queues::engine::XDeath;

/// About how much a replay holds at once.
const BATCH_BYTES: usize = 4 << 20;
const MAX_BATCH_COUNT: u64 = 256;

/// How far a replay has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Replayed {
    pub(crate) replayed: u64,
    /// Those that had nowhere to go, or were refused there. They keep their places.
    pub(crate) skipped: u64,
    /// How many it set out to look at.
    pub(crate) total: u64,
}

/// A dead letter as it goes back.
struct Restored<'a> {
    queue: QueueRef,
    message: Message<'a>,
    meta: Meta,
}

impl DirectClient {
    /// Replays the messages that are ready in `queue` at the start, or the first `count` of them.
    pub(crate) async fn replay(
        &self,
        queue: &QueueDef,
        count: Option<u64>,
        mut on_progress: impl FnMut(Replayed),
    ) -> Result<Replayed, Error> {
        let mut session = self.open_session(Some(queue));
        let mut progress = Replayed {
            total: queue.metrics.ready.get().min(count.unwrap_or(u64::MAX)),
            ..Replayed::default()
        };
        // The messages' sizes are not known in advance, so batches start small and double.
        let mut batch_count = 1;
        loop {
            on_progress(progress);
            let remaining_count = progress.total - progress.replayed - progress.skipped;
            let batch = session.get(queue, batch_count.min(remaining_count)).await?;
            let Some(largest_bytes) = batch.iter().map(|fetched| fetched.stored.len()).max() else {
                break;
            };
            batch_count = (2 * batch_count)
                .min((BATCH_BYTES / largest_bytes) as u64)
                .clamp(1, MAX_BATCH_COUNT);

            let replayed_count = self.replay_batch(&batch, queue, &mut session).await?;
            progress.replayed += replayed_count;
            progress.skipped += batch.len() as u64 - replayed_count;
        }
        // The skipped messages were held until now, so that no get returned one twice.
        session
            .call(queue, QueueRequest::Release(Settlement::Released))
            .await?;
        session.call(queue, QueueRequest::Sync).await?;
        Ok(progress)
    }

    /// Returns how many of `batch` have left `source`.
    async fn replay_batch(
        &self,
        batch: &[Fetched],
        source: &QueueDef,
        session: &mut DirectSession<'_>,
    ) -> Result<u64, Error> {
        let mut sent = Vec::new();
        for fetched in batch {
            let x_death = XDeath::of(&fetched.message().decoded_properties());
            let mut scratch = Vec::new();
            let message = without_delivery_count(fetched.message(), &mut scratch);
            if let Some(restored) = self.restore(message, &x_death, source) {
                session.enqueue(restored.queue, &restored.message, restored.meta);
                sent.push(fetched.seq);
            }
        }
        let confirms = session.await_confirms().await?;

        let mut replayed_count = 0;
        for (seq, is_accepted) in sent.into_iter().zip(confirms) {
            if is_accepted {
                let ack = QueueRequest::Settle {
                    first: seq,
                    count: 1,
                    settlement: Settlement::Acked,
                };
                session.send_request(source.queue, ack);
                replayed_count += 1;
            }
        }
        Ok(replayed_count)
    }

    /// Gives a dead letter back the exchange and routing key that it had in its last queue. It is
    /// `None` if the message has no `x-death`, or that queue no longer exists.
    fn restore<'a>(
        &self,
        mut message: Message<'a>,
        x_death: &'a XDeath,
        source: &QueueDef,
    ) -> Option<Restored<'a>> {
        let catalog = self.node_state.catalog.snapshot();
        let queue = catalog
            .vhost(&source.vhost)?
            .queue(x_death.last_queue()?)?
            .queue;
        if let Some((exchange, routing_key)) = x_death.last_address() {
            message.exchange = exchange;
            message.routing_key = routing_key;
        }
        let meta = message.meta(&message.decoded_properties()).ok()?;
        Some(Restored {
            queue,
            message,
            meta,
        })
    }
}

/// A replayed message starts afresh, or a consumer that gives up by this header would do so at once.
fn without_delivery_count<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let properties = message.decoded_properties();
    if let Some(headers) = properties.headers
        && headers.get(DELIVERY_COUNT).is_some()
    {
        let mut headers = headers.to_table();
        headers.remove(DELIVERY_COUNT);
        properties.encode_with_headers(Some(&headers), scratch);
        message.properties = scratch;
    }
    message
}
