//! Publishes, gets and peeks at messages, with the permissions that AMQP would need.

use crate::audit::Fact;
use crate::auth::Permission;
use crate::base::ErrorKind;
use crate::definitions::commands::one_of;
use crate::definitions::json::{Object, missing};
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::direct_client::Fetched;
use crate::management::documents::message::Outgoing;
use crate::management::{Error, RequestContext, Result};
use crate::message::{Message, Settlement};

/// A frame's header and end, and the class, weight and body size that precede the properties.
const CONTENT_HEADER_OVERHEAD_BYTES: usize = 8 + 12;
const DEFAULT_PEEK_COUNT: u32 = 20;
const MAX_PEEK_COUNT: u32 = 1000;

/// Returns whether the message reached a queue. It is then as safe as a confirm would promise.
pub(crate) async fn publish(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    exchange: &str,
    outgoing: &Outgoing,
) -> Result<bool> {
    let message = Message {
        exchange,
        routing_key: outgoing.routing_key.as_bytes(),
        properties: &outgoing.properties,
        bcc_keys: &[],
        body: &outgoing.body,
        is_dead_lettered: false,
        is_moved: false,
    };
    check_size(context, &message)?;
    let actor = context.actor();
    let mut publish = context.state.direct_client.start_publish();
    let sent = context.with_access(vhost, |access, verdicts| {
        // As in RabbitMQ, a refusal by the exchange is a bad request and not a failed login.
        publish
            .send(access, verdicts, &actor, message)
            .map_err(|mut error| {
                if error.kind == ErrorKind::AccessRefused {
                    error.kind = ErrorKind::PreconditionFailed;
                }
                error
            })
    });
    let is_routed = sent.await?;
    publish.await_confirm().await?;
    Ok(is_routed)
}

pub(super) fn check_size(context: &RequestContext, message: &Message) -> Result<()> {
    let max_bytes = context.config().amqp.max_message_bytes;
    if message.body.len() as u64 > max_bytes {
        return Err(Error::bad_request(format!(
            "the payload is larger than {max_bytes} bytes, which is max_message_size"
        )));
    }
    // Properties cannot span frames. Delivering such a message would break the connection of each
    // consumer in turn.
    let frame_max = context.config().amqp.frame_max;
    if CONTENT_HEADER_OVERHEAD_BYTES + message.properties.len() > frame_max as usize {
        return Err(Error::bad_request(format!(
            "the properties and headers do not fit a frame of {frame_max} bytes, which is frame_max"
        )));
    }
    Ok(())
}

/// How many messages a get takes at most, and how it then settles them all.
#[derive(Clone, Copy)]
pub(crate) struct GetOptions {
    pub(crate) count: u64,
    settlement: Settlement,
}

impl GetOptions {
    /// Reads `ackmode` and `count`.
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let ack_mode = fields
            .keyword("ackmode")?
            .ok_or_else(|| missing("ackmode"))?;
        let settlement = match ack_mode.as_str() {
            "ack_requeue_false" => Settlement::Acked,
            "ack_requeue_true" => Settlement::Requeued,
            "reject_requeue_false" => Settlement::Rejected,
            "reject_requeue_true" => Settlement::RequeuedAsFailed,
            other => {
                let allowed = "ack_requeue_true, ack_requeue_false, reject_requeue_true or \
                               reject_requeue_false";
                return Err(one_of("ackmode", allowed, other).into());
            }
        };
        let count = fields.integer("count")?.ok_or_else(|| missing("count"))?;
        Ok(Self { count, settlement })
    }

    /// Whether the messages leave the queue.
    pub(crate) fn removes(self) -> bool {
        matches!(self.settlement, Settlement::Acked | Settlement::Rejected)
    }
}

pub(crate) async fn get(
    context: &RequestContext,
    vhost: &str,
    queue: &str,
    options: GetOptions,
) -> Result<Vec<Fetched>> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let client = &context.state.direct_client;
    let messages = client.get(queue, options.count, options.settlement).await?;
    if options.removes() && !messages.is_empty() {
        context
            .record(Fact::of_queue("queue.messages.taken", queue).affecting(messages.len() as u64));
    }
    Ok(messages)
}

/// Which ready messages a peek shows, by their place in delivery order.
#[derive(Clone, Copy)]
pub(crate) struct PeekRange {
    offset: u64,
    count: u32,
}

impl PeekRange {
    pub(crate) fn new(offset: u64, count: Option<u32>) -> Result<Self> {
        let count = count.unwrap_or(DEFAULT_PEEK_COUNT);
        if count > MAX_PEEK_COUNT {
            return Err(Error::bad_request(format!(
                "'count' may be at most {MAX_PEEK_COUNT}"
            )));
        }
        Ok(Self { offset, count })
    }
}

/// Reads ready messages, and changes nothing.
pub(crate) async fn peek(
    context: &RequestContext,
    vhost: &str,
    queue: &str,
    range: PeekRange,
) -> Result<Vec<Fetched>> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let client = &context.state.direct_client;
    Ok(client.peek(queue, range.offset, range.count).await?)
}
