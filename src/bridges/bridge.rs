//! What a worker needs of each kind of bridge, and what all kinds share.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::end::{Delivery, End, LocalHub};
use super::{BridgeId, BridgeKind};
use crate::base::{Error, ErrorKind};
use crate::catalog::{IfUnroutable, MAX_NAME_BYTES};
use crate::definitions::bridges::{AmqpUri, Forwarding};
use crate::message::{Message, Table, Value};

/// What sets one kind of bridge apart.
pub(super) trait Bridge {
    fn environment(&self) -> &Environment;

    fn forwarding(&self) -> Forwarding;

    /// For [`Report::ends`](super::Report::ends).
    fn describe_ends(&self) -> Vec<(&'static str, String)>;

    /// Connects, and declares what is missing.
    async fn open_destination(&mut self) -> Result<End, Error>;

    /// Connects, declares what is missing, and subscribes.
    async fn open_source(&mut self) -> Result<End, Error>;

    /// How many messages to move in all. It is asked once the source has first been opened.
    fn limit(&self) -> Option<u64> {
        None
    }

    /// Returns when [`adjust`](Self::adjust) has something to do. It may be cancelled.
    async fn await_change(&mut self) {
        pending().await
    }

    async fn adjust(&mut self, _source: &End) -> Result<(), Error> {
        Ok(())
    }

    /// What to publish for a delivery, or `None` to ack it unpublished. `scratch` is empty.
    fn address<'a>(
        &'a self,
        delivery: &'a Delivery,
        scratch: &'a mut Vec<u8>,
    ) -> Option<(Message<'a>, IfUnroutable)>;

    /// Acts on the queue that the bridge has declared for itself, if it has one.
    async fn clean_up(&mut self, _cleanup: Cleanup) -> Result<(), Error> {
        Ok(())
    }
}

/// What becomes of a bridge's own queue when the bridge stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cleanup {
    Keep,
    /// The next worker takes the backlog over, and binds the queue in another way.
    Unbind,
    DeleteIfEmpty,
    Delete,
}

/// Who a bridge is, and how it opens an end.
pub(super) struct Environment {
    pub(super) id: BridgeId,
    pub(super) cluster_name: String,
    pub(super) hub: Rc<LocalHub>,
    /// Both ends notify this.
    pub(super) wake: Rc<Notify>,
    /// How many consumers of the source's queue are not the bridge's own, if that is known.
    pub(super) other_consumer_count: Option<u32>,
}

impl Environment {
    /// Tries the URIs in a random order, and returns the end with the index of its URI.
    pub(super) async fn open(&self, uris: &[AmqpUri]) -> Result<(End, usize), Error> {
        let mut order = Vec::from_iter(0..uris.len());
        fastrand::shuffle(&mut order);
        let mut errors = Vec::new();
        for index in order {
            let uri = &uris[index];
            let opened = match &uri.remote {
                Some(address) => {
                    End::connect(
                        address,
                        &uri.vhost,
                        self.connection_name(),
                        self.wake.clone(),
                    )
                    .await
                }
                None => self.open_local(&uri.vhost),
            };
            match opened {
                Ok(end) => return Ok((end, index)),
                Err(error) => errors.push(format!("{}: {error}", uri.shown)),
            }
        }
        errors.sort();
        Err(Error::new(ErrorKind::Unavailable, errors.join("; ")))
    }

    pub(super) fn open_local(&self, vhost: &str) -> Result<End, Error> {
        End::open_local(
            &self.hub,
            vhost,
            self.connection_name(),
            &self.cluster_name,
            self.wake.clone(),
        )
    }

    pub(super) async fn delete_queue(
        &self,
        uris: &[AmqpUri],
        queue: &str,
        cleanup: Cleanup,
    ) -> Result<(), Error> {
        let (end, _) = self.open(uris).await?;
        // RabbitMQ's quorum queues do not take the condition themselves.
        let result = match end.count_ready(queue).await {
            Ok(count) if count > 0 && cleanup != Cleanup::Delete => Err(Error::new(
                ErrorKind::PreconditionFailed,
                format!("queue '{queue}' is not empty"),
            )),
            Ok(_) => end.delete_queue(queue).await,
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        };
        end.close().await;
        result
    }

    /// After a link was cut or a node was lost, the source may not know yet. Until its heartbeats
    /// tell it, the old consumer holds the oldest messages, and a new one would get later ones first.
    pub(super) async fn await_old_consumer(
        &mut self,
        source: &End,
        uri: &AmqpUri,
        queue: &str,
    ) -> Result<(), Error> {
        let heartbeat_seconds = uri.remote.as_ref().map_or(0, |it| it.heartbeat_seconds);
        let deadline = Instant::now() + Duration::from_secs(3 * u64::from(heartbeat_seconds));
        loop {
            let count = source.declare_queue_passively(queue).await?.consumer_count;
            if self
                .other_consumer_count
                .is_none_or(|others| count <= others)
                || Instant::now() >= deadline
            {
                self.other_consumer_count = Some(count);
                return Ok(());
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    /// As RabbitMQ names them.
    fn connection_name(&self) -> String {
        match self.id.kind {
            BridgeKind::Shovel => format!("Shovel {}", self.id.name),
            _ => format!(
                "Federation link (upstream: {}, {}: {})",
                self.id.name,
                self.id.kind.name(),
                self.id.resource
            ),
        }
    }
}

/// Shortens a name that is made of others until it fits AMQP, with room for a short suffix.
pub(crate) fn fit_name(name: String) -> String {
    const MAX_BYTES: usize = MAX_NAME_BYTES - 2;
    if name.len() <= MAX_BYTES {
        return name;
    }
    let checksum = format!(" {:08x}", crc32fast::hash(name.as_bytes()));
    name[..name.floor_char_boundary(MAX_BYTES - checksum.len())].to_owned() + &checksum
}

/// Puts `hop` first in the list that `table` has under `name`.
pub(super) fn prepend_hop(table: &mut Table, name: &str, hop: Table) {
    match table.get_mut(name) {
        Some(Value::Array(hops)) => hops.insert(0, hop.into()),
        _ => table.insert(name, vec![Value::from(hop)].into()),
    }
}
