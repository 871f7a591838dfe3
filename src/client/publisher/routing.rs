//! Authorises a client's publish, and routes it. Every protocol and the HTTP API publish through
//! [`PublishContext::authorise_and_route`], so none can skip a check.

use super::sliced::finish_route;
use super::{ExchangeCache, Publisher, REPLY_TO};
use crate::audit::{Actor, Output, QueueNames, Sighting, SightingKind};
use crate::auth::{Access, Verdicts};
use crate::base::{Address, ClientAddress, Error, ErrorKind, LocalCounters, Name, Now, is_same};
use crate::catalog::{
    Catalog, Exchange, IfUnroutable, MessageRouter, Routes, Routing, Vhost, count_publish,
};
use crate::client::Server;
use crate::message::{Message, Outbox, Properties, Unconfirmed};
use crate::routing::{Allowance, RoutingBudget, RoutingShare};

/// Who publishes, and where.
pub(super) struct PublishContext<'a, 'catalog> {
    pub(super) vhost: &'catalog Vhost,
    pub(super) access: &'a Access,
    pub(super) verdicts: &'a mut Verdicts,
    pub(super) exchange_cache: &'a mut ExchangeCache,
    /// Receives the message's queues.
    pub(super) routes: &'a mut Routes,
    /// The exchange of `vhost` that `routes` began at, if that is known.
    pub(super) routed_exchange: &'a mut Option<&'catalog Exchange>,
    pub(super) reply_to: ReplyTo<'a>,
    pub(super) allowance: Allowance<'a>,
}

/// What to do with a message whose `reply_to` is [`REPLY_TO`].
#[derive(Clone, Copy)]
pub(super) enum ReplyTo<'a> {
    /// Put the channel's reply queue in its place, and refuse the message if there is none.
    Resolve(Option<&'a Name>),
    /// Leave it, since the publisher has no channel.
    Keep,
}

/// Room for a message's properties, in the rare case that they must be encoded again.
#[derive(Default)]
pub(super) struct Scratch {
    with_reply_queue: Vec<u8>,
    with_new_headers: Vec<u8>,
}

impl PublishContext<'_, '_> {
    /// Checks that the client may publish `message`, puts it into the form in which it is stored,
    /// and finds its queues as far as the allowance goes.
    #[inline(always)]
    pub(super) fn authorise_and_route<'m>(
        self,
        message: &mut Message<'m>,
        if_unroutable: IfUnroutable,
        scratch: &'m mut Scratch,
    ) -> Result<Routing, Error> {
        let access = self.access;
        let previous = self.routed_exchange.take();
        let previous = previous
            .filter(|exchange| is_same(exchange.name.as_bytes(), message.exchange.as_bytes()));
        let exchange = match previous {
            Some(exchange) => exchange,
            None => self.vhost.find_exchange(message.exchange)?,
        };
        let cached = self
            .exchange_cache
            .get_or_authorise(exchange, access, self.verdicts)?;
        let mut properties = Properties::default();
        properties.fill_from(message.properties)?;
        access.check_user_id(&properties)?;

        if properties.reply_to == Some(REPLY_TO.as_bytes())
            && let ReplyTo::Resolve(reply_queue) = self.reply_to
        {
            let reply_queue = reply_queue.ok_or_else(no_reply_consumer)?;
            let readdressed = Properties {
                reply_to: Some(reply_queue.as_bytes()),
                ..properties
            };
            readdressed.encode(&mut scratch.with_reply_queue);
            message.properties = &scratch.with_reply_queue;
        }
        let must_rewrite_headers = properties
            .headers
            .is_some_and(|headers| headers.get("BCC").is_some() || headers.has_capital_l_type());
        if must_rewrite_headers {
            message.rewrite_headers(&mut scratch.with_new_headers)?;
        }

        let checks_each_message = cached.checks_each_message;
        let router = MessageRouter {
            skips_deduplication: false,
            vhost: self.vhost,
            exchange,
            routes: self.routes,
            continues_exchange: previous.is_some(),
            counters: &mut cached.counters,
            allowance: self.allowance,
        };
        let routing = router.route(message, &properties, if_unroutable, |keys| {
            if checks_each_message {
                access.check_message(exchange, keys, self.verdicts)?;
            }
            Ok(())
        })?;
        if matches!(routing, Routing::Done(_)) {
            *self.routed_exchange = Some(exchange);
        }
        Ok(routing)
    }
}

/// A publisher that has no connection, such as a request to the HTTP API.
pub(crate) struct DirectPublisher<'a> {
    pub(crate) access: &'a Access,
    pub(crate) verdicts: &'a mut Verdicts,
    pub(crate) catalog: &'a Catalog,
    pub(crate) server: &'a Server,
    pub(crate) now: Now,
    pub(crate) actor: &'a Actor,
    /// Where the queues send their confirms.
    pub(crate) address: ClientAddress,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) unconfirmed: &'a mut Unconfirmed,
}

impl Publisher {
    /// Publishes one message with a confirm, and returns how many queues it was routed to.
    ///
    /// Unlike a channel's publish, it takes no credit and does not wait for the lease. The caller
    /// learns of an unroutable message, so one is counted as returned.
    pub(crate) fn publish_direct(from: DirectPublisher, message: Message) -> Result<usize, Error> {
        let vhost = from.catalog.find_vhost(from.access.vhost())?;
        let mut exchange_cache = ExchangeCache::default();
        let mut routes = Routes::default();
        let mut scratch = Scratch::default();
        let mut stamped = Vec::new();
        let mut message = match &from.server.stamps {
            Some(stamps) => stamps.apply(message, from.now.wall, &mut stamped)?,
            None => message,
        };
        let context = PublishContext {
            vhost,
            access: from.access,
            verdicts: from.verdicts,
            exchange_cache: &mut exchange_cache,
            routes: &mut routes,
            routed_exchange: &mut None,
            reply_to: ReplyTo::Keep,
            allowance: Allowance {
                budget: &mut RoutingBudget::default(),
                share: &mut RoutingShare::default(),
            },
        };
        let mut routing =
            context.authorise_and_route(&mut message, IfUnroutable::Return, &mut scratch)?;
        let (meta, queues) = match &mut routing {
            Routing::Done(meta) => (*meta, routes.queues()),
            // This is not a shard's thread, so no client waits for it.
            Routing::Sliced(route) => {
                finish_route(route);
                (route.meta, route.queues())
            }
        };

        exchange_cache.clear();
        let mut counters = LocalCounters::default();
        count_publish(&mut counters, queues.len(), IfUnroutable::Return);
        vhost.metrics.absorb(&counters);
        from.server.metrics.absorb(&counters);

        let confirm_number = from.unconfirmed.next_confirm_number();
        let sent = from
            .outbox
            .publish(from.address, &message, meta, queues, confirm_number);
        from.unconfirmed.push(sent.partition_count);

        let sighting = Sighting {
            kind: SightingKind::Published { queues },
            vhost,
            message,
            client: from.actor.clone(),
            channel_number: 0,
        };
        let mut output = Output {
            catalog: from.catalog,
            outbox: from.outbox,
            now: from.now.wall,
        };
        let audit = &from.server.audit;
        let names = &mut QueueNames::default();
        audit.follows.offer(&sighting, names, from.now);
        audit.trace(&sighting, Address::Nobody, names, &mut output);
        Ok(queues.len())
    }
}

fn no_reply_consumer() -> Error {
    let text = "fast reply consumer does not exist";
    Error::new(ErrorKind::PreconditionFailed, text)
}
