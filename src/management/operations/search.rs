//! Finds messages in a queue, by their content or by their id, and changes nothing.

use std::time::{Duration, Instant};

use memchr::memmem;

use crate::audit::HeaderFilter;
use crate::auth::Permission;
use crate::base::Seq;
use crate::definitions::json::Object;
use crate::management::direct_client::{Fetched, MessageId};
use crate::management::{Error, RequestContext, Result};
use crate::message::Message;

const DEFAULT_COUNT: usize = 20;
const MAX_COUNT: usize = 1000;
/// A search returns what it has found after this long, or with this much.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_FOUND_BYTES: usize = 32 << 20;

/// A message must match each part that is given.
pub(crate) struct Query {
    /// In the body, the routing key, a property or a header.
    text: Option<memmem::Finder<'static>>,
    header: Option<HeaderFilter>,
    count: usize,
    from: Option<MessageId>,
}

#[derive(Default)]
pub(crate) struct Found {
    /// Ready messages, in the order of their arrival.
    pub(crate) messages: Vec<Fetched>,
    pub(crate) searched_count: u64,
    /// The `from` with which the search goes on, unless it has reached the end.
    pub(crate) next: Option<MessageId>,
}

impl Query {
    /// Reads `text`, `header`, `count` and `from`.
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let filled = |name| {
            fields
                .text(name)
                .map(|text| text.filter(|text| !text.is_empty()))
        };
        let query = Self {
            text: filled("text")?.map(|text| memmem::Finder::new(text).into_owned()),
            header: filled("header")?.map(HeaderFilter::parse),
            count: fields.integer("count")?.unwrap_or(DEFAULT_COUNT),
            from: filled("from")?.map(str::parse).transpose()?,
        };
        if query.text.is_none() && query.header.is_none() {
            return Err(Error::bad_request("a search needs 'text' or 'header'"));
        }
        if !(1..=MAX_COUNT).contains(&query.count) {
            return Err(Error::bad_request(format!(
                "'count' goes from 1 to {MAX_COUNT}"
            )));
        }
        Ok(query)
    }

    fn matches(&self, message: &Message) -> bool {
        let parts = [message.body, message.routing_key, message.properties];
        let has_text = |text: &memmem::Finder| parts.iter().any(|part| text.find(part).is_some());
        let has_header = |header: &HeaderFilter| header.matches(&message.decoded_properties());
        self.text.as_ref().is_none_or(has_text) && self.header.as_ref().is_none_or(has_header)
    }
}

pub(crate) async fn search(
    context: &RequestContext,
    vhost: &str,
    queue: &str,
    query: &Query,
) -> Result<Found> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let deadline = Instant::now() + TIME_LIMIT;
    let own_start = query.from.filter(|id| id.queue == queue.queue.id);
    let mut from = own_start.map_or(Seq(0), |id| id.seq);
    let mut found = Found::default();
    let mut found_bytes = 0;
    loop {
        let batch = context
            .state
            .direct_client
            .scan(queue, from, u32::MAX)
            .await?;
        for (status, fetched) in batch.messages {
            if found.messages.len() == query.count || found_bytes >= MAX_FOUND_BYTES {
                found.next = Some(fetched.id);
                return Ok(found);
            }
            found.searched_count += u64::from(status.is_ready);
            if status.is_ready && query.matches(&fetched.message()) {
                found_bytes += fetched.stored.len();
                found.messages.push(fetched);
            }
        }
        from = batch.next;
        if from >= batch.end {
            return Ok(found);
        }
        if Instant::now() >= deadline {
            found.next = Some(MessageId {
                queue: queue.queue.id,
                seq: from,
            });
            return Ok(found);
        }
    }
}

/// The message with this id, in whatever state it is.
pub(crate) async fn find(
    context: &RequestContext,
    vhost: &str,
    queue: &str,
    id: &str,
) -> Result<Fetched> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let id: MessageId = id.parse()?;
    let mut batch = context.state.direct_client.scan(queue, id.seq, 1).await?;
    let first = batch.messages.pop();
    let first = first
        .filter(|(status, _)| !status.meta.is_key_record())
        .map(|(_, fetched)| fetched);
    first
        .filter(|fetched| fetched.id == id)
        .ok_or_else(Error::not_found)
}
