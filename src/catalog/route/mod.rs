//! Follows a message from exchange to exchange until it has reached its queues.

mod explain;
mod sliced;

pub(crate) use self::explain::Hop;
pub(super) use self::sliced::SlicedWalk;
use std::sync::Arc;

use super::{Exchange, RecentHistory, Vhost, delay_of};
use crate::base::{Name, QueueRef, append, is_same};
use crate::message::Properties;
use crate::routing::{Allowance, FREE_STEPS, PausedSearch, Progress, Seen, Steps, Subject, Target};

/// Finding a queue or an exchange by its name reads memory in about this many places.
const STEPS_PER_NAME: usize = 4;

/// The queues that one message was routed to. Reuse one for many messages, so that routing does not
/// allocate.
#[derive(Debug, Default)]
pub struct Routes {
    queues: Seen<QueueRef>,
    /// The exchanges that were reached from the first one. Each is visited once, which ends cycles.
    exchanges: Seen<Name>,
    /// Those of the visited exchanges that keep their last messages.
    pub(super) histories: Vec<Arc<RecentHistory>>,
    routing_key: Vec<u8>,
    /// Whether nothing else of the message had a part in finding the queues.
    depend_only_on_key: bool,
    /// Whether the message passes through deduplication exchanges as through fanouts.
    pub(super) skips_deduplication: bool,
}

impl Routes {
    /// No queue appears twice.
    pub fn queues(&self) -> &[QueueRef] {
        self.queues.as_slice()
    }

    /// Whether a message with these keys would reach the same queues from the same exchange. The
    /// walk that found the queues must have finished.
    #[inline(always)]
    pub(super) fn are_valid_for(&self, keys: &[&[u8]]) -> bool {
        matches!(keys, [key] if self.depend_only_on_key && is_same(key, &self.routing_key))
    }

    #[inline(always)]
    fn begin(&mut self, keys: &[&[u8]]) {
        self.queues.clear();
        self.exchanges.clear();
        self.histories.clear();
        self.depend_only_on_key = keys.len() == 1;
        if let [key] = keys {
            self.routing_key.clear();
            append(&mut self.routing_key, key.len(), |copy| copy.put(key));
        }
    }
}

impl Vhost {
    /// Replaces `routes` with the queues of a message, however long that takes. `keys` holds its
    /// routing key, then those of CC and BCC.
    pub fn route(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        let subject = Subject { keys, properties };
        Walk::new(self, exchange).finish(subject, routes, &mut ignore);
    }

    /// As [`route`](Self::route), but it gives up when the allowance is spent. `routes` are then
    /// incomplete.
    #[inline(always)]
    pub(super) fn route_within(
        &self,
        exchange: &Exchange,
        subject: Subject,
        routes: &mut Routes,
        allowance: Allowance,
    ) -> Progress {
        let mut walk = Walk::new(self, exchange);
        let mut free_steps = FREE_STEPS;
        if walk.advance(subject, routes, &mut free_steps, &mut ignore) == Progress::Done {
            return Progress::Done;
        }
        walk.advance_within(subject, routes, allowance)
    }
}

/// The observer of a walk that nobody watches.
fn ignore(_: Observation) {}

/// What a walk reports to its observer.
enum Observation<'a> {
    Entered(&'a Exchange),
    /// The message went to the exchange's holding queue.
    Held,
    /// The default exchange found a queue of this name.
    Named(&'a Name),
    Matched(&'a Target),
    Alternate(&'a Name),
}

/// Visits an exchange, and then breadth first the exchanges that the message reaches from there.
///
/// Call [`advance`](Self::advance) until it is done, each time with the same subject and routes.
/// The first call empties the routes.
struct Walk<'a> {
    vhost: &'a Vhost,
    first: &'a Exchange,
    has_started: bool,
    /// How many of the exchanges in the routes have been entered.
    entered_count: usize,
    paused: Option<Box<PausedVisit<'a>>>,
}

/// A visit to one exchange whose steps have run out.
enum PausedVisit<'a> {
    DefaultExchange {
        /// How many keys have been looked up.
        done_count: usize,
    },
    Bindings {
        exchange: &'a Exchange,
        search: PausedSearch<'a>,
        has_matched: bool,
    },
}

/// What one call of [`Walk::advance`] works with.
struct Visitor<'v, F> {
    subject: Subject<'v>,
    routes: &'v mut Routes,
    steps: &'v mut Steps,
    observe: &'v mut F,
}

impl<'a> Walk<'a> {
    #[inline(always)]
    fn new(vhost: &'a Vhost, first: &'a Exchange) -> Self {
        Self {
            vhost,
            first,
            has_started: false,
            entered_count: 0,
            paused: None,
        }
    }

    #[inline(always)]
    fn advance(
        &mut self,
        subject: Subject,
        routes: &mut Routes,
        steps: &mut Steps,
        observe: &mut impl FnMut(Observation<'a>),
    ) -> Progress {
        if !self.has_started {
            self.has_started = true;
            routes.begin(subject.keys);
            let mut visitor = Visitor {
                subject,
                routes,
                steps,
                observe,
            };
            self.paused = visitor.enter(self.vhost, self.first);
            if self.paused.is_none() && routes.exchanges.as_slice().is_empty() {
                return Progress::Done;
            }
        }
        self.go_on(Visitor {
            subject,
            routes,
            steps,
            observe,
        })
    }

    #[inline(never)]
    fn advance_within(
        &mut self,
        subject: Subject,
        routes: &mut Routes,
        allowance: Allowance,
    ) -> Progress {
        allowance.spend(|steps| self.advance(subject, routes, steps, &mut ignore))
    }

    #[inline(always)]
    fn finish(
        &mut self,
        subject: Subject,
        routes: &mut Routes,
        observe: &mut impl FnMut(Observation<'a>),
    ) {
        let mut steps = Steps::UNLIMITED;
        let progress = self.advance(subject, routes, &mut steps, observe);
        debug_assert_eq!(progress, Progress::Done);
    }

    /// Finishes the visit that has paused, and visits the exchanges beyond the first.
    #[inline(never)]
    fn go_on(&mut self, mut visitor: Visitor<impl FnMut(Observation<'a>)>) -> Progress {
        if let Some(paused) = self.paused.take() {
            self.paused = visitor.resume(self.vhost, *paused);
        }
        while self.paused.is_none() {
            let Some(name) = visitor.routes.exchanges.as_slice().get(self.entered_count) else {
                return Progress::Done;
            };
            if visitor.steps.are_spent() {
                break;
            }
            visitor.steps.spend(STEPS_PER_NAME);
            self.entered_count += 1;
            // An alternate exchange may not exist, and a cycle may lead back to the first exchange.
            if let Some(exchange) = self.vhost.exchange(name)
                && exchange.name != self.first.name
            {
                self.paused = visitor.enter(self.vhost, exchange);
            }
        }
        Progress::Paused
    }
}

/// Each method that returns a [`PausedVisit`] does so only if the steps have run out.
impl<'a, F: FnMut(Observation<'a>)> Visitor<'_, F> {
    #[inline(always)]
    fn enter(&mut self, vhost: &'a Vhost, exchange: &'a Exchange) -> Option<Box<PausedVisit<'a>>> {
        (self.observe)(Observation::Entered(exchange));
        if exchange.name.is_empty() {
            return self.find_named_queues(vhost, 0);
        }
        self.routes.depend_only_on_key &=
            exchange.holding_queue.is_none() && exchange.matching.reads_only_keys();
        if let Some(holding_queue) = &exchange.holding_queue
            && self.must_hold(exchange)
        {
            (self.observe)(Observation::Held);
            self.routes.queues.insert(&holding_queue.queue);
            return None;
        }
        if let Some(history) = &exchange.history {
            self.routes.depend_only_on_key = false;
            self.routes.histories.push(history.clone());
        }
        let mut has_matched = false;
        let rest = exchange
            .router
            .route(self.subject, self.steps, &mut |target| {
                has_matched = true;
                add_target(target, self.routes, self.observe);
            });
        self.leave_or_pause(vhost, exchange, rest, has_matched)
    }

    /// Whether the message goes to the exchange's holding queue, and is routed later.
    fn must_hold(&mut self, exchange: &Exchange) -> bool {
        if exchange.keys.is_some() {
            // One without a key goes the same way, or it would overtake the others. One that has no
            // route is returned or dropped as usual, and leaves no key behind.
            return !self.routes.skips_deduplication && exchange.bindings().len() > 0;
        }
        let properties = self.subject.properties;
        self.steps
            .spend_on_table(properties.headers.unwrap_or_default());
        delay_of(properties).is_some()
    }

    fn resume(
        &mut self,
        vhost: &'a Vhost,
        paused: PausedVisit<'a>,
    ) -> Option<Box<PausedVisit<'a>>> {
        match paused {
            PausedVisit::DefaultExchange { done_count } => {
                self.find_named_queues(vhost, done_count)
            }
            PausedVisit::Bindings {
                exchange,
                search,
                mut has_matched,
            } => {
                let rest = search.resume(self.subject, self.steps, &mut |target| {
                    has_matched = true;
                    add_target(target, self.routes, self.observe);
                });
                self.leave_or_pause(vhost, exchange, rest, has_matched)
            }
        }
    }

    /// The default exchange has no bindings: each key is the name of a queue.
    #[inline(always)]
    fn find_named_queues(
        &mut self,
        vhost: &'a Vhost,
        mut done_count: usize,
    ) -> Option<Box<PausedVisit<'a>>> {
        while let Some(&key) = self.subject.keys.get(done_count) {
            if self.steps.are_spent() {
                return Some(Box::new(PausedVisit::DefaultExchange { done_count }));
            }
            self.steps.spend(STEPS_PER_NAME);
            self.steps.spend_on(key);
            done_count += 1;
            if let Some(queue) = str::from_utf8(key).ok().and_then(|name| vhost.queue(name)) {
                (self.observe)(Observation::Named(&queue.name));
                self.routes.queues.insert(&queue.queue);
            }
        }
        None
    }

    /// `rest` is what is left of the search in the exchange's bindings.
    #[inline(always)]
    fn leave_or_pause(
        &mut self,
        vhost: &'a Vhost,
        exchange: &'a Exchange,
        rest: Option<PausedSearch<'a>>,
        has_matched: bool,
    ) -> Option<Box<PausedVisit<'a>>> {
        if let Some(search) = rest {
            return Some(Box::new(PausedVisit::Bindings {
                exchange,
                search,
                has_matched,
            }));
        }
        if !has_matched && let Some(alternate) = vhost.alternate_of(exchange) {
            (self.observe)(Observation::Alternate(alternate));
            self.routes.exchanges.insert(alternate);
        }
        None
    }
}

#[inline(always)]
fn add_target<'a>(
    target: &'a Target,
    routes: &mut Routes,
    observe: &mut impl FnMut(Observation<'a>),
) {
    observe(Observation::Matched(target));
    match target {
        Target::Queue(queue) => routes.queues.insert(queue),
        Target::Exchange(name) => routes.exchanges.insert(name),
    };
}
