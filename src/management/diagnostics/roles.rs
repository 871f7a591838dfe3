//! Tells what each queue is for, by whether it has had consumers and by where dead letters go.

use std::cell::OnceCell;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::rules::Role;
use crate::base::{Counter, Name, QueueId};
use crate::catalog::{Destination, QueueDef, Routes, Vhost};
use crate::message::{DeadLetter, Properties, QueueSettings};

/// A shorter TTL is taken for a delay, even if nothing else speaks for that.
const MAX_PLAIN_DELAY: Duration = Duration::from_mins(15);
/// A route with more targets than this is no part of a retry loop.
const MAX_LOOP_TARGETS: usize = 16;

pub(super) struct Roles<'a> {
    vhost: &'a Vhost,
    /// It takes a pass over the vhost, so it is made only if a queue needs it.
    survey: OnceCell<Survey>,
}

#[derive(Default)]
struct Survey {
    /// The queues whose messages are meant to expire into another.
    delays: HashSet<QueueId>,
    fed_by_delays: HashSet<QueueId>,
    /// The queues that get the dead letters of any other queue.
    fed_by_failures: HashSet<QueueId>,
}

/// The queues that one dead-letter route leads to.
struct Targets {
    ids: HashSet<QueueId>,
    has_had_consumers: bool,
}

type RouteKey = (Name, Option<Name>);

impl<'a> Roles<'a> {
    pub(super) fn new(vhost: &'a Vhost) -> Self {
        let survey = OnceCell::new();
        Self { vhost, survey }
    }

    pub(super) fn of(&self, queue: &QueueDef, settings: &QueueSettings) -> Role {
        if has_had_consumers(queue) {
            return Role::Work;
        }
        let id = &queue.queue.id;
        let survey = || self.survey.get_or_init(|| Survey::of(self.vhost));
        if settings.dead_letter.is_some() {
            return if survey().delays.contains(id) {
                Role::Retry
            } else {
                Role::Work
            };
        }
        let counters = queue.metrics.counters.read();
        let published_count = counters.get(Counter::Published);
        let is_mostly_dead_letters =
            2 * counters.get(Counter::DeadLettersReceived) > published_count;
        // Counters start from zero at a restart. Until a message comes, only the routes can tell.
        let holds_dead_letters = (is_mostly_dead_letters || published_count == 0)
            && (survey().fed_by_failures.contains(id)
                || (is_mostly_dead_letters && !survey().fed_by_delays.contains(id)));
        if holds_dead_letters {
            Role::DeadLetters
        } else {
            Role::Work
        }
    }
}

impl Survey {
    fn of(vhost: &Vhost) -> Self {
        let queues: HashMap<QueueId, &QueueDef> =
            vhost.queues().map(|it| (it.queue.id, &**it)).collect();
        let mut routes: HashMap<RouteKey, Targets> = HashMap::default();
        let mut route_of: HashMap<QueueId, RouteKey> = HashMap::default();
        for (&id, queue) in &queues {
            if let Some(route) = &vhost.settings_of(queue).dead_letter {
                let key = (route.exchange.clone(), route.routing_key.clone());
                routes
                    .entry(key.clone())
                    .or_insert_with(|| Targets::of(vhost, route, &queues));
                route_of.insert(id, key);
            }
        }

        let mut survey = Self::default();
        let mut followed = HashSet::default();
        for (id, key) in &route_of {
            let targets = &routes[key];
            let leads_back = |target: &QueueId| {
                route_of
                    .get(target)
                    .is_some_and(|key| routes[key].ids.contains(id))
            };
            let is_loop =
                targets.ids.len() <= MAX_LOOP_TARGETS && targets.ids.iter().any(leads_back);
            let is_delay = is_delay(vhost, queues[id], targets.has_had_consumers || is_loop);
            if is_delay {
                survey.delays.insert(*id);
            }
            if followed.insert((key, is_delay)) {
                let fed = if is_delay {
                    &mut survey.fed_by_delays
                } else {
                    &mut survey.fed_by_failures
                };
                fed.extend(&targets.ids);
            }
        }
        // A delay that holds failures passes failures on, as at the end of a chain of retries.
        let late: HashSet<_> = survey
            .delays
            .intersection(&survey.fed_by_failures)
            .map(|id| &route_of[id])
            .collect();
        for key in late {
            survey.fed_by_failures.extend(&routes[key].ids);
        }
        survey
    }
}

impl Targets {
    fn of(vhost: &Vhost, route: &DeadLetter, queues: &HashMap<QueueId, &QueueDef>) -> Self {
        let mut ids = HashSet::default();
        match (vhost.exchange(&route.exchange), &route.routing_key) {
            (Some(exchange), Some(key)) if *exchange.kind != *"headers" => {
                let mut routes = Routes::default();
                vhost.route(
                    exchange,
                    &[key.as_bytes()],
                    &Properties::default(),
                    &mut routes,
                );
                ids.extend(routes.queues().iter().map(|queue| queue.id));
            }
            // The route depends on each message, so any binding may match.
            (Some(exchange), _) => {
                for binding in exchange.bindings() {
                    if let Destination::Queue(name) = &binding.destination {
                        ids.extend(vhost.queue(name).map(|queue| queue.queue.id));
                    }
                }
            }
            (None, _) => {}
        }
        let mut targets = ids.iter().filter_map(|id| queues.get(id));
        let has_had_consumers = targets.any(|queue| has_had_consumers(queue));
        Self {
            ids,
            has_had_consumers,
        }
    }
}

/// `feeds_work` says that the queue's dead letters go to one that is worked on.
fn is_delay(vhost: &Vhost, queue: &QueueDef, feeds_work: bool) -> bool {
    let has_expired_any = queue.metrics.counters.read().get(Counter::DeadExpired) > 0;
    let looks_like_delay = match vhost.settings_of(queue).message_ttl {
        Some(ttl) => feeds_work || ttl <= MAX_PLAIN_DELAY,
        // Each message may have a TTL of its own.
        None => has_expired_any,
    };
    looks_like_delay && !has_had_consumers(queue)
}

/// Since the node started. Of a queue on another node, only the counts are known.
fn has_had_consumers(queue: &QueueDef) -> bool {
    let metrics = &queue.metrics;
    let counters = metrics.counters.read();
    let delivered_count = counters.get(Counter::Delivered) + counters.get(Counter::DeliveredNoAck);
    metrics.has_had_consumers.get() > 0 || metrics.consumers.get() > 0 || delivered_count > 0
}
