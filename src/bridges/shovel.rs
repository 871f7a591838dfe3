//! A shovel: it moves all that arrives in a queue, or copies what an exchange routes to it.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

use super::BridgeId;
use super::bridge::{Bridge, Cleanup, Environment, fit_name, prepend_hop};
use super::end::{Delivery, End};
use crate::base::{Error, ErrorKind};
use crate::catalog::IfUnroutable;
use crate::client::Call;
use crate::definitions::bridges::{DeleteAfter, Forwarding, ShovelSpec, SourceKind};
use crate::message::{Message, Properties, Table};

/// The queue of an exchange source goes after this long without its shovel, which may have been
/// deleted while the source was out of reach.
const OWN_QUEUE_EXPIRY: Duration = Duration::from_hours(7 * 24);

/// An exchange that is deleted and declared again has lost its bindings, and nobody is told.
const REBIND_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Shovel {
    spec: Rc<ShovelSpec>,
    environment: Environment,
    /// Which of its URIs are in use.
    source_uri: usize,
    destination_uri: usize,
    /// How many messages were ready when the source was last opened.
    source_length: u32,
    /// The queue that it has consumed, once it has.
    source_queue: Option<String>,
    rebind_at: Instant,
}

impl Shovel {
    pub(super) fn new(spec: Rc<ShovelSpec>, environment: Environment) -> Self {
        Self {
            spec,
            environment,
            source_uri: 0,
            destination_uri: 0,
            source_length: 0,
            source_queue: None,
            rebind_at: Instant::now() + REBIND_INTERVAL,
        }
    }

    /// The name of the queue that it binds to an exchange source.
    pub(super) fn own_queue(
        spec: &ShovelSpec,
        id: &BridgeId,
        cluster_name: &str,
    ) -> Option<String> {
        let has_one = matches!(spec.source.kind, SourceKind::Exchange { .. });
        has_one.then(|| {
            fit_name(format!(
                "shovel: {} -> {cluster_name}:{}",
                id.name, id.vhost
            ))
        })
    }

    /// The queue is durable, so that what is published while the shovel is down is not lost. If the
    /// user may declare only temporary queues, it is one of those, as in RabbitMQ.
    async fn declare_own_queue(&mut self, source: &End) -> Result<String, Error> {
        let Environment {
            id, cluster_name, ..
        } = &self.environment;
        let name = Self::own_queue(&self.spec, id, cluster_name).unwrap_or_default();
        let mut arguments = Table::from([
            ("x-queue-type", "quorum".into()),
            ("x-delivery-limit", i32::MAX.into()),
            ("x-expires", (OWN_QUEUE_EXPIRY.as_millis() as i64).into()),
        ]);
        for (argument, value) in self.spec.source.queue_arguments.iter() {
            arguments.insert(argument, value.clone());
        }
        match source.ensure_queue(&name, &arguments).await {
            Ok(length) => {
                self.source_length = length;
                Ok(name)
            }
            Err(error) if error.kind == ErrorKind::AccessRefused => {
                Ok(source.declare_temporary_queue().await?.to_string())
            }
            Err(error) => Err(error),
        }
    }

    fn forward_header(&self) -> Table {
        let Environment {
            id, cluster_name, ..
        } = &self.environment;
        let mut hop = Table::from([
            ("shovelled-by", cluster_name.as_str().into()),
            ("shovel-type", "dynamic".into()),
            ("shovel-name", (&*id.name).into()),
            ("shovel-vhost", (&*id.vhost).into()),
        ]);
        for (key, value) in self.describe_ends() {
            hop.insert(key.replace('_', "-"), value.into());
        }
        hop
    }

    /// Sets the properties and adds the headers that the shovel is asked to.
    fn rewrite_properties(&self, original: Properties, output: &mut Vec<u8>) {
        let destination = &self.spec.destination;
        let replacements = destination
            .properties
            .as_deref()
            .and_then(|it| Properties::parse(it).ok());
        let properties = replacements.unwrap_or_default().or(original);
        if !destination.adds_forward_headers && !destination.adds_timestamp_header {
            return properties.encode(output);
        }
        let mut headers = properties.headers.unwrap_or_default().to_table();
        if destination.adds_forward_headers {
            prepend_hop(&mut headers, "x-shovelled", self.forward_header());
        }
        if destination.adds_timestamp_header {
            let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            headers.insert(
                "x-shovelled-timestamp",
                since_epoch.as_secs().cast_signed().into(),
            );
        }
        properties.encode_with_headers(Some(&headers), output);
    }
}

impl Bridge for Shovel {
    fn environment(&self) -> &Environment {
        &self.environment
    }

    fn forwarding(&self) -> Forwarding {
        self.spec.forwarding
    }

    fn describe_ends(&self) -> Vec<(&'static str, String)> {
        let ShovelSpec {
            source,
            destination,
            ..
        } = &*self.spec;
        let mut ends = vec![
            ("src_uri", source.uris[self.source_uri].shown.clone()),
            (
                "dest_uri",
                destination.uris[self.destination_uri].shown.clone(),
            ),
        ];
        match &source.kind {
            SourceKind::Queue(name) => ends.push(("src_queue", name.clone())),
            SourceKind::Exchange { name, binding_key } => {
                ends.push(("src_exchange", name.clone()));
                ends.push(("src_exchange_key", binding_key.clone()));
            }
        }
        ends.extend(destination.queue.clone().map(|name| ("dest_queue", name)));
        ends.extend(
            destination
                .exchange
                .clone()
                .map(|name| ("dest_exchange", name)),
        );
        ends.extend(
            destination
                .routing_key
                .clone()
                .map(|key| ("dest_exchange_key", key)),
        );
        ends
    }

    async fn open_destination(&mut self) -> Result<End, Error> {
        let destination = &self.spec.destination;
        let (end, uri) = self.environment.open(&destination.uris).await?;
        self.destination_uri = uri;
        match (&destination.queue, &destination.exchange) {
            (Some(queue), _) if destination.is_predeclared => _ = end.count_ready(queue).await?,
            (Some(queue), _) => {
                _ = end
                    .ensure_queue(queue, &destination.queue_arguments)
                    .await?
            }
            (_, Some(name)) if !name.is_empty() => {
                _ = end.call(Call::CheckExchange { name }).await?
            }
            _ => {}
        }
        Ok(end)
    }

    async fn open_source(&mut self) -> Result<End, Error> {
        let spec = self.spec.clone();
        let source = &spec.source;
        let (end, uri) = self.environment.open(&source.uris).await?;
        self.source_uri = uri;
        let queue = match &source.kind {
            SourceKind::Queue(name) => {
                self.source_length = if source.is_predeclared {
                    end.count_ready(name).await?
                } else {
                    end.ensure_queue(name, &source.queue_arguments).await?
                };
                name.clone()
            }
            SourceKind::Exchange { name, binding_key } => {
                end.call(Call::CheckExchange { name }).await?;
                let queue = self.declare_own_queue(&end).await?;
                end.bind_queue(&queue, name, binding_key).await?;
                queue
            }
        };
        if self.source_queue.is_none() && self.limit() == Some(0) {
            return Ok(end);
        }
        self.environment
            .await_old_consumer(&end, &source.uris[uri], &queue)
            .await?;
        let tag = source.consumer_tag.as_deref().unwrap_or_default();
        end.subscribe(
            &queue,
            tag,
            source.consumer_arguments.clone(),
            spec.forwarding,
        )
        .await?;
        self.source_queue = Some(queue);
        Ok(end)
    }

    async fn await_change(&mut self) {
        match self.spec.source.kind {
            SourceKind::Queue(_) => std::future::pending().await,
            SourceKind::Exchange { .. } => sleep_until(self.rebind_at).await,
        }
    }

    async fn adjust(&mut self, source: &End) -> Result<(), Error> {
        self.rebind_at = Instant::now() + REBIND_INTERVAL;
        match (&self.spec.source.kind, &self.source_queue) {
            (SourceKind::Exchange { name, binding_key }, Some(queue)) => {
                source.bind_queue(queue, name, binding_key).await
            }
            _ => Ok(()),
        }
    }

    fn limit(&self) -> Option<u64> {
        match self.spec.delete_after {
            DeleteAfter::Never => None,
            DeleteAfter::QueueLength => Some(self.source_length.into()),
            DeleteAfter::Count(count) => Some(count),
        }
    }

    fn address<'a>(
        &'a self,
        delivery: &'a Delivery,
        scratch: &'a mut Vec<u8>,
    ) -> Option<(Message<'a>, IfUnroutable)> {
        let destination = &self.spec.destination;
        let mut message = delivery.message();
        if destination.properties.is_some()
            || destination.adds_forward_headers
            || destination.adds_timestamp_header
        {
            self.rewrite_properties(message.decoded_properties(), scratch);
            message.properties = scratch;
        }
        if let Some(queue) = &destination.queue {
            message.exchange = "";
            message.routing_key = queue.as_bytes();
            // Without the return, a queue that has been deleted would confirm every message.
            return Some((message, IfUnroutable::Return));
        }
        message.exchange = destination.exchange.as_deref().unwrap_or(message.exchange);
        message.routing_key = destination
            .routing_key
            .as_ref()
            .map_or(message.routing_key, String::as_bytes);
        Some((message, IfUnroutable::Drop))
    }

    async fn clean_up(&mut self, cleanup: Cleanup) -> Result<(), Error> {
        let Environment {
            id, cluster_name, ..
        } = &self.environment;
        let source = &self.spec.source;
        let (SourceKind::Exchange { name, binding_key }, Some(queue)) =
            (&source.kind, Self::own_queue(&self.spec, id, cluster_name))
        else {
            return Ok(());
        };
        if cleanup != Cleanup::Delete {
            let (end, _) = self.environment.open(&source.uris).await?;
            let unbound = end.unbind_queue(&queue, name, binding_key).await;
            end.close().await;
            if cleanup == Cleanup::Unbind {
                return unbound;
            }
        }
        self.environment
            .delete_queue(&source.uris, &queue, cleanup)
            .await
    }
}
