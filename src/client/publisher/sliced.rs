//! A publish whose routing has used up the connection's share of the turn.
//!
//! It takes all of the connection's credit, so nothing more is parsed until it has been sent. That
//! bounds a burst of expensive publishes as well as a single one.

use super::{Publisher, Targets};
use crate::base::{Error, LocalCounters};
use crate::catalog::SlicedRoute;
use crate::client::session::CREDIT_BYTES;
use crate::client::{ClientContext, Sink};
use crate::message::Message;
use crate::routing::{Allowance, Progress};

#[derive(Debug)]
pub(super) struct SlicedPublish {
    /// In its stored form.
    message: Vec<u8>,
    route: Box<SlicedRoute>,
}

impl SlicedPublish {
    fn cost_bytes(&self) -> u64 {
        CREDIT_BYTES + self.message.len() as u64
    }
}

impl Publisher {
    /// Whether a publish is still being routed. No other may be given to it meanwhile.
    #[inline]
    pub(crate) fn is_routing(&self) -> bool {
        self.sliced.is_some()
    }

    /// Goes on routing as far as the turn's budget allows, and sends the publish if that ends it.
    pub(crate) fn resume_routing(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let Some(sliced) = &mut self.sliced else {
            return Ok(());
        };
        let allowance = Allowance {
            budget: context.routing_budget,
            share: &mut context.session.routing_share,
        };
        if sliced.route.advance(allowance) == Progress::Paused {
            return Ok(());
        }
        self.finish_routing(context, sink)?;
        Ok(())
    }

    #[cold]
    pub(super) fn route_in_slices(
        &mut self,
        message: &Message,
        route: Box<SlicedRoute>,
        context: &mut ClientContext,
    ) {
        debug_assert!(!self.is_routing());
        let mut sliced = Box::new(SlicedPublish {
            message: Vec::new(),
            route,
        });
        message.write(&mut sliced.message);
        context.session.in_flight_bytes += sliced.cost_bytes();
        self.sliced = Some(sliced);
    }

    /// Does at once whatever routing is left, and sends the publish. Returns how many queues it has.
    pub(super) fn finish_routing(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<usize, Error> {
        let mut sliced = self
            .take_sliced(context)
            .expect("a publish is being routed");
        let route = &mut sliced.route;
        finish_route(route);
        self.stage_or_send(
            &Message::read(&sliced.message),
            route.meta,
            Targets::Listed(route.queues()),
            route.if_unroutable,
            context,
            sink,
        )?;
        Ok(route.queues().len())
    }

    pub(super) fn take_sliced(
        &mut self,
        context: &mut ClientContext,
    ) -> Option<Box<SlicedPublish>> {
        let sliced = self.sliced.take()?;
        context.session.return_credit(sliced.cost_bytes());
        Some(sliced)
    }
}

/// Does whatever is left of a route, and adds the message to its exchange's metrics.
pub(super) fn finish_route(route: &mut SlicedRoute) {
    let mut counters = LocalCounters::default();
    route.finish(&mut counters);
    route.exchange().metrics.absorb(&counters);
}
