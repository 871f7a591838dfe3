//! A route that is found a slice at a time, over several turns of a shard.

use std::fmt;

use self_cell::self_cell;
use smallvec::SmallVec;

use super::{Routes, Walk, ignore};
use crate::base::{Name, QueueRef};
use crate::catalog::{Exchange, Vhost};
use crate::message::{Message, Properties};
use crate::routing::{Allowance, Progress, Subject};

/// A walk that owns all that it reads. It keeps its own snapshot of the vhost, so the message goes
/// where it would have gone had it been routed at once.
pub(in crate::catalog) struct SlicedWalk {
    cell: WalkCell,
    routes: Routes,
}

struct Inputs {
    vhost: Vhost,
    exchange: Name,
    routing_key: Vec<u8>,
    properties: Vec<u8>,
    bcc_keys: Vec<u8>,
}

struct BorrowingWalk<'a> {
    keys: Vec<&'a [u8]>,
    properties: Properties<'a>,
    walk: Walk<'a>,
}

self_cell!(
    struct WalkCell {
        owner: Inputs,
        #[not_covariant]
        dependent: BorrowingWalk,
    }
);

impl SlicedWalk {
    /// `exchange` must be one of `vhost`, and the message's keys must have been checked.
    pub(in crate::catalog) fn new(
        vhost: &Vhost,
        exchange: &Exchange,
        message: &Message,
        properties: &Properties,
        skips_deduplication: bool,
    ) -> Self {
        let mut inputs = Inputs {
            vhost: vhost.clone(),
            exchange: exchange.name.clone(),
            routing_key: message.routing_key.to_vec(),
            properties: Vec::new(),
            bcc_keys: message.bcc_keys.to_vec(),
        };
        properties.encode(&mut inputs.properties);
        let cell = WalkCell::new(inputs, |inputs| {
            let message = Message {
                routing_key: &inputs.routing_key,
                properties: &inputs.properties,
                bcc_keys: &inputs.bcc_keys,
                ..Message::default()
            };
            let properties = message.decoded_properties();
            let mut keys = SmallVec::new();
            let added = message.add_routing_keys(&properties, &mut keys);
            added.expect("the keys have been checked");
            BorrowingWalk {
                keys: keys.into_vec(),
                properties,
                walk: Walk::new(&inputs.vhost, inputs.exchange()),
            }
        });
        Self {
            cell,
            routes: Routes {
                skips_deduplication,
                ..Routes::default()
            },
        }
    }

    pub(in crate::catalog) fn advance(&mut self, allowance: Allowance) -> Progress {
        self.with_walk(|walk, subject, routes| walk.advance_within(subject, routes, allowance))
    }

    /// Does at once whatever is left.
    pub(in crate::catalog) fn finish(&mut self) {
        self.with_walk(|walk, subject, routes| walk.finish(subject, routes, &mut ignore));
    }

    /// The queues that have been found so far.
    pub(in crate::catalog) fn queues(&self) -> &[QueueRef] {
        self.routes.queues()
    }

    pub(in crate::catalog) fn exchange(&self) -> &Exchange {
        self.cell.borrow_owner().exchange()
    }

    pub(in crate::catalog) fn routing_key(&self) -> &[u8] {
        &self.cell.borrow_owner().routing_key
    }

    fn with_walk<R>(&mut self, act: impl FnOnce(&mut Walk, Subject, &mut Routes) -> R) -> R {
        self.cell.with_dependent_mut(|_, borrowing| {
            let subject = Subject {
                keys: &borrowing.keys,
                properties: &borrowing.properties,
            };
            act(&mut borrowing.walk, subject, &mut self.routes)
        })
    }
}

impl Inputs {
    fn exchange(&self) -> &Exchange {
        let exchange = self.vhost.exchange(&self.exchange);
        exchange.expect("the exchange is one of the vhost")
    }
}

impl fmt::Debug for SlicedWalk {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("SlicedWalk")
            .field("exchange", &self.exchange().name)
            .finish_non_exhaustive()
    }
}
