//! A federated exchange's link to one upstream. It declares upstream just what RabbitMQ's does, so
//! either broker can take over from the other.
//!
//! ```text
//! upstream exchange ─ copies of the local bindings → inner exchange → queue → this link
//! ```
//!
//! The inner exchange's name ends in A or B. Each connection builds the other one and then deletes
//! the old, which removes bindings that went while the link was down, and misses no message.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::BridgeId;
use super::bridge::{Bridge, Cleanup, Environment, fit_name, prepend_hop};
use super::end::{Delivery, End};
use crate::auth::Resource;
use crate::base::{Error, ErrorKind};
use crate::catalog::{BindingDef, Catalog, Exchange, FEDERATION_UPSTREAM, IfUnroutable};
use crate::client::{BindingRequest, Call, ExchangeDeclaration};
use crate::definitions::bridges::{AmqpUri, Forwarding, Upstream};
use crate::message::{EncodedTable, Message, Table, Value, ValueView};
use crate::routing::{HopLimit, RECEIVED_FROM, is_hop_at};

/// The argument of a copied binding that lists where it has come from, the latest first.
const BOUND_FROM: &str = "x-bound-from";

pub(super) struct ExchangeLink {
    upstream: Rc<Upstream>,
    environment: Environment,
    catalog: watch::Receiver<Arc<Catalog>>,
    hop_limit: HopLimit,
    /// Which of the upstream's URIs is in use.
    uri: usize,
    upstream_cluster_name: String,
    /// The local exchange as it was when its bindings were last copied, and those copies.
    copied_from: Option<Exchange>,
    copies: BTreeSet<BindingCopy>,
    suffix: char,
}

/// A key and arguments. Several local bindings may have the same.
type BindingCopy = (Arc<[u8]>, EncodedTable);

impl ExchangeLink {
    pub(super) fn new(
        upstream: Rc<Upstream>,
        catalog: watch::Receiver<Arc<Catalog>>,
        environment: Environment,
    ) -> Self {
        Self {
            hop_limit: HopLimit {
                max_hops: upstream.max_hops,
                cluster_name: environment.cluster_name.clone(),
                vhost: environment.id.vhost.to_string(),
            },
            upstream,
            environment,
            catalog,
            uri: 0,
            upstream_cluster_name: String::new(),
            copied_from: None,
            copies: BTreeSet::new(),
            suffix: 'A',
        }
    }

    /// The name of its queue upstream, which leaves out what is the same on both sides.
    pub(super) fn own_queue(upstream: &Upstream, id: &BridgeId, cluster_name: &str) -> String {
        let BridgeId {
            vhost,
            resource,
            upstream_resource,
            ..
        } = id;
        let downstream = if upstream.uris[0].vhost != *vhost {
            format!(":{vhost}:{resource}")
        } else if resource != upstream_resource {
            format!(":{resource}")
        } else {
            String::new()
        };
        fit_name(format!(
            "federation: {upstream_resource} -> {cluster_name}{downstream}"
        ))
    }

    fn queue(&self) -> String {
        Self::own_queue(
            &self.upstream,
            &self.environment.id,
            &self.environment.cluster_name,
        )
    }

    fn inner_exchange(&self, suffix: char) -> String {
        format!("{} {suffix}", self.queue())
    }

    fn uri(&self) -> &AmqpUri {
        &self.upstream.uris[self.uri]
    }

    fn local_exchange(&self) -> Result<Exchange, Error> {
        let id = &self.environment.id;
        self.catalog
            .borrow()
            .find_vhost(&id.vhost)?
            .find_exchange(&id.resource)
            .cloned()
    }

    async fn ensure_upstream_exchange(&self, source: &End) -> Result<(), Error> {
        let name = &self.environment.id.upstream_resource;
        if source.has_exchange(name).await? {
            return Ok(());
        }
        let local = self.local_exchange()?;
        let arguments = local.arguments.encoded();
        let declaration = ExchangeDeclaration {
            name,
            kind: &local.kind,
            durable: local.durable,
            auto_delete: local.auto_delete,
            internal: false,
            arguments: arguments.view(),
        };
        source
            .call(Call::DeclareExchange(declaration))
            .await
            .map(drop)
    }

    /// Builds the inner exchange with this suffix, and then deletes the other.
    async fn switch_to(&mut self, suffix: char, source: &End) -> Result<(), Error> {
        self.suffix = suffix;
        self.copies.clear();
        let name = self.inner_exchange(suffix);
        if !source.has_exchange(&name).await? {
            self.declare_inner_exchange(&name, source).await?;
        }
        source.bind_queue(&self.queue(), &name, "").await?;
        self.adjust(source).await?;
        source
            .delete_exchange(&self.inner_exchange(if suffix == 'A' { 'B' } else { 'A' }))
            .await
    }

    async fn declare_inner_exchange(&self, name: &str, source: &End) -> Result<(), Error> {
        let mut arguments = self.hop_limit.to_arguments();
        arguments.insert("x-internal-purpose", "federation".into());
        let arguments = arguments.encoded();
        let declaration = |kind| ExchangeDeclaration {
            name,
            kind,
            durable: true,
            auto_delete: true,
            internal: true,
            arguments: arguments.view(),
        };
        // A RabbitMQ without its federation plugin lacks the type. The link checks the hops too.
        match source
            .call(Call::DeclareExchange(declaration(FEDERATION_UPSTREAM)))
            .await
        {
            Err(error) if error.kind == ErrorKind::PreconditionFailed => {
                source
                    .call(Call::DeclareExchange(declaration("fanout")))
                    .await
            }
            declared => declared,
        }?;
        Ok(())
    }

    /// `None` for a binding that has itself been copied as far as it may go, or from this upstream.
    fn copy_of(&self, binding: &BindingDef) -> Option<BindingCopy> {
        let mut arguments = binding.arguments.to_table();
        let mut hops_left = i64::from(self.upstream.max_hops);
        let encoded = arguments.encoded();
        if let Some(earlier) = encoded.view().get(BOUND_FROM).and_then(ValueView::as_array) {
            let mut earlier = earlier.filter_map(ValueView::as_table).peekable();
            hops_left = hops_left.min(earlier.peek()?.get("hops")?.as_i64()?.saturating_sub(1));
            if hops_left <= 0
                || earlier.any(|hop| is_hop_at(hop, &self.upstream_cluster_name, &self.uri().vhost))
            {
                return None;
            }
        }
        let Environment {
            id, cluster_name, ..
        } = &self.environment;
        let hop = Table::from([
            ("cluster-name", cluster_name.as_str().into()),
            ("vhost", (&*id.vhost).into()),
            (
                "exchange",
                format!("{}:{} {}", id.vhost, id.resource, self.suffix).into(),
            ),
            ("hops", Value::I16(hops_left.try_into().unwrap_or(i16::MAX))),
        ]);
        prepend_hop(&mut arguments, BOUND_FROM, hop);
        Some((binding.routing_key.clone(), arguments.encoded()))
    }

    fn request<'a>(
        &'a self,
        inner_exchange: &'a str,
        (key, arguments): &'a BindingCopy,
    ) -> BindingRequest<'a> {
        BindingRequest {
            source: &self.environment.id.upstream_resource,
            destination: Resource::Exchange(inner_exchange),
            routing_key: key,
            arguments: arguments.view(),
        }
    }
}

impl Bridge for ExchangeLink {
    fn environment(&self) -> &Environment {
        &self.environment
    }

    fn forwarding(&self) -> Forwarding {
        self.upstream.forwarding
    }

    fn describe_ends(&self) -> Vec<(&'static str, String)> {
        let id = &self.environment.id;
        vec![
            ("uri", self.uri().shown.clone()),
            ("exchange", id.resource.to_string()),
            ("upstream_exchange", id.upstream_resource.to_string()),
        ]
    }

    async fn open_destination(&mut self) -> Result<End, Error> {
        self.environment.open_local(&self.environment.id.vhost)
    }

    async fn open_source(&mut self) -> Result<End, Error> {
        let (source, uri) = self.environment.open(&self.upstream.uris).await?;
        self.uri = uri;
        self.upstream_cluster_name = source.cluster_name().into();
        self.ensure_upstream_exchange(&source).await?;
        let queue = self.queue();
        source
            .ensure_queue(&queue, &self.upstream.queue_arguments)
            .await?;

        let has_a = source.has_exchange(&self.inner_exchange('A')).await?;
        let has_b = source.has_exchange(&self.inner_exchange('B')).await?;
        // If both exist, either may be half built, so A is completed before B is built afresh.
        if has_b || !has_a {
            self.switch_to('A', &source).await?;
        }
        if has_a {
            self.switch_to('B', &source).await?;
        }
        self.environment
            .await_old_consumer(&source, &self.upstream.uris[uri], &queue)
            .await?;
        source
            .subscribe(
                &queue,
                &self.upstream.consumer_tag,
                Table::new(),
                self.forwarding(),
            )
            .await?;
        Ok(source)
    }

    async fn await_change(&mut self) {
        loop {
            if let (Ok(present), Some(copied)) = (self.local_exchange(), &self.copied_from)
                && !present.shares_bindings_with(copied)
            {
                return;
            }
            if self.catalog.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn adjust(&mut self, source: &End) -> Result<(), Error> {
        let local = self.local_exchange()?;
        let wanted: BTreeSet<_> = local
            .bindings()
            .filter_map(|binding| self.copy_of(binding))
            .collect();
        let inner_exchange = self.inner_exchange(self.suffix);
        for added in wanted.difference(&self.copies) {
            source
                .call(Call::Bind(self.request(&inner_exchange, added)))
                .await?;
        }
        for removed in self.copies.difference(&wanted) {
            source
                .call(Call::Unbind(self.request(&inner_exchange, removed)))
                .await?;
        }
        self.copies = wanted;
        self.copied_from = Some(local);
        Ok(())
    }

    fn address<'a>(
        &'a self,
        delivery: &'a Delivery,
        scratch: &'a mut Vec<u8>,
    ) -> Option<(Message<'a>, IfUnroutable)> {
        let mut message = delivery.message();
        let mut properties = message.decoded_properties();
        let headers = properties.headers.unwrap_or_default();
        if !self.hop_limit.admits(headers) {
            return None;
        }
        message.exchange = &self.environment.id.resource;
        let hop = Table::from([
            ("uri", self.uri().shown.as_str().into()),
            ("exchange", message.exchange.into()),
            ("redelivered", delivery.redelivered.into()),
            ("cluster-name", self.upstream_cluster_name.as_str().into()),
            ("vhost", (&*self.uri().vhost).into()),
        ]);
        let mut headers = headers.to_table();
        prepend_hop(&mut headers, RECEIVED_FROM, hop);
        properties
            .user_id
            .take_if(|_| !self.upstream.trusts_user_id);
        properties.encode_with_headers(Some(&headers), scratch);
        message.properties = scratch;
        Some((message, IfUnroutable::Drop))
    }

    /// The inner exchange is auto-delete, and so goes with the queue.
    async fn clean_up(&mut self, cleanup: Cleanup) -> Result<(), Error> {
        if !self.upstream.cleans_up {
            return Ok(());
        }
        self.environment
            .delete_queue(&self.upstream.uris, &self.queue(), cleanup)
            .await
    }
}
