//! A federated queue's link to one upstream. It consumes there only while the local queue has a
//! consumer and nothing ready, and at a priority below that of the upstream's own consumers.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::bridge::{Bridge, Environment, prepend_hop};
use super::end::{Delivery, End};
use crate::base::Error;
use crate::catalog::{IfUnroutable, QueueDef};
use crate::definitions::bridges::{Forwarding, Upstream};
use crate::message::{Message, Table, Value};
use crate::routing::RECEIVED_FROM;

/// How often the local queue is looked at.
const DEMAND_INTERVAL: Duration = Duration::from_millis(50);

const CONSUMER_PRIORITY: i32 = -1;

pub(super) struct QueueLink {
    upstream: Rc<Upstream>,
    queue: Arc<QueueDef>,
    environment: Environment,
    /// Which of the upstream's URIs is in use.
    uri: usize,
    is_subscribed: bool,
    look_at: Instant,
}

impl QueueLink {
    pub(super) fn new(
        upstream: Rc<Upstream>,
        queue: Arc<QueueDef>,
        environment: Environment,
    ) -> Self {
        Self {
            upstream,
            queue,
            environment,
            uri: 0,
            is_subscribed: false,
            look_at: Instant::now(),
        }
    }

    /// Another link is no reason to pull, or two queues would pass messages back and forth.
    fn has_demand(&self) -> bool {
        let metrics = &self.queue.metrics;
        metrics.has_regular_consumer.get() != 0 && metrics.ready.get() == 0
    }

    /// A message may visit a queue many times, so each has one entry, with a count.
    fn add_visit(&self, headers: &mut Table, redelivered: bool) {
        let uri = Value::from(self.upstream.uris[self.uri].shown.as_str());
        let queue = Value::from(&*self.environment.id.upstream_resource);
        let is_same = |hop: &mut Value| {
            hop.as_table()
                .is_some_and(|hop| hop.get("uri") == Some(&uri) && hop.get("queue") == Some(&queue))
        };
        let earlier_count = match headers.get_mut(RECEIVED_FROM) {
            Some(Value::Array(hops)) => hops
                .extract_if(.., is_same)
                .filter_map(|hop| hop.as_table()?.get("visit-count")?.as_i64())
                .max(),
            _ => None,
        };
        let hop = Table::from([
            ("uri", uri),
            ("queue", queue),
            ("redelivered", redelivered.into()),
            (
                "visit-count",
                earlier_count.unwrap_or(0).saturating_add(1).into(),
            ),
        ]);
        prepend_hop(headers, RECEIVED_FROM, hop);
    }
}

impl Bridge for QueueLink {
    fn environment(&self) -> &Environment {
        &self.environment
    }

    fn forwarding(&self) -> Forwarding {
        self.upstream.forwarding
    }

    fn describe_ends(&self) -> Vec<(&'static str, String)> {
        let id = &self.environment.id;
        vec![
            ("uri", self.upstream.uris[self.uri].shown.clone()),
            ("queue", id.resource.to_string()),
            ("upstream_queue", id.upstream_resource.to_string()),
            ("consumer_tag", self.upstream.consumer_tag.clone()),
        ]
    }

    async fn open_destination(&mut self) -> Result<End, Error> {
        self.environment.open_local(&self.queue.vhost)
    }

    async fn open_source(&mut self) -> Result<End, Error> {
        let (source, uri) = self.environment.open(&self.upstream.uris).await?;
        self.uri = uri;
        self.is_subscribed = false;
        source
            .ensure_queue(
                &self.environment.id.upstream_resource,
                &self.queue.arguments,
            )
            .await?;
        Ok(source)
    }

    async fn await_change(&mut self) {
        loop {
            sleep_until(self.look_at).await;
            self.look_at = Instant::now() + DEMAND_INTERVAL;
            if self.has_demand() != self.is_subscribed {
                return;
            }
        }
    }

    async fn adjust(&mut self, source: &End) -> Result<(), Error> {
        self.is_subscribed = !self.is_subscribed;
        if !self.is_subscribed {
            return source.cancel().await;
        }
        let queue = &self.environment.id.upstream_resource;
        let arguments = Table::from([("x-priority", CONSUMER_PRIORITY.into())]);
        source
            .subscribe(
                queue,
                &self.upstream.consumer_tag,
                arguments,
                self.forwarding(),
            )
            .await
    }

    fn address<'a>(
        &'a self,
        delivery: &'a Delivery,
        scratch: &'a mut Vec<u8>,
    ) -> Option<(Message<'a>, IfUnroutable)> {
        let original = delivery.message();
        let mut properties = original.decoded_properties();
        let mut headers = properties.headers.unwrap_or_default().to_table();
        if headers.get(RECEIVED_FROM).is_none() {
            headers.insert("x-original-exchange", original.exchange.into());
            headers.insert("x-original-routing-key", original.routing_key.into());
        }
        self.add_visit(&mut headers, delivery.redelivered);
        properties
            .user_id
            .take_if(|_| !self.upstream.trusts_user_id);
        properties.encode_with_headers(Some(&headers), scratch);
        let message = Message {
            exchange: "",
            routing_key: self.queue.name.as_bytes(),
            properties: scratch,
            ..original
        };
        Some((message, IfUnroutable::Return))
    }
}
