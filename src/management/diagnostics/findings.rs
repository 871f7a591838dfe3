//! Lists what is wrong in the vhosts that a caller may enter. Each finding is judged when it is asked for, on the
//! present counts and the last few samples, so it goes as soon as its cause does.

use std::cell::LazyCell;
use std::time::Duration;

use foldhash::HashSet;

use super::dead_letters::Undelivered;
use super::lock;
use super::policies::PassedOver;
use super::symptom::{Evidence, Role, Symptom};
use super::watch::Watch;
use crate::base::{Counter, Name};
use crate::catalog::{Destination, QueueDef, Vhost};
use crate::client::Alarm;
use crate::management::RequestContext;
use crate::management::nodes::Availability;
use crate::management::projection::{Document, Fields};
use crate::message::QueueKind;

pub(crate) struct Finding {
    /// None if it concerns the node.
    vhost: Option<Name>,
    name: Name,
    symptom: Symptom,
}

/// What to look at.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Everything,
    Queue(&'a Vhost, &'a QueueDef),
}

impl Finding {
    fn of_undelivered(vhost: &Vhost, undelivered: Undelivered) -> Self {
        Self {
            vhost: Some(vhost.name.clone()),
            name: undelivered.name().clone(),
            symptom: Symptom::Undelivered(undelivered),
        }
    }
}

impl Document for Finding {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        fields.put("kind", self.symptom.kind().1);
        fields.put("vhost", self.vhost.as_deref());
        fields.put("name", &*self.name);
        fields.put_with("message", || self.symptom.describe(&self.name));
    }
}

impl RequestContext {
    /// The most pressing first.
    pub(crate) fn findings(&self, subject: Subject) -> Vec<Finding> {
        let (watch, mut findings) = (lock(&self.context.diagnostics.watch), Vec::new());
        let mut drops = Undelivered::recent_drops(self);
        match subject {
            Subject::Queue(vhost, queue) => {
                self.examine_queues(&watch, vhost, [queue].into_iter(), &mut findings);
                examine_policies(vhost, Some(queue), &mut findings);
                drops
                    .retain(|it| !it.is_delayed && it.name == queue.name && it.vhost == vhost.name);
                let undelivered = drops.into_iter().map(Undelivered::Dropped);
                findings.extend(undelivered.map(|it| Finding::of_undelivered(vhost, it)));
            }
            Subject::Everything => {
                self.examine_node(&watch, &mut findings);
                for vhost in self.vhosts() {
                    self.examine_queues(
                        &watch,
                        vhost,
                        vhost.queues().map(|queue| &**queue),
                        &mut findings,
                    );
                    examine_exchanges(&watch, vhost, &mut findings);
                    examine_policies(vhost, None, &mut findings);
                    for undelivered in Undelivered::find(self, vhost, &drops) {
                        findings.push(Finding::of_undelivered(vhost, undelivered));
                    }
                }
            }
        }
        findings.sort_by_key(|finding| finding.symptom.kind().0);
        findings
    }

    fn examine_node(&self, watch: &Watch, findings: &mut Vec<Finding>) {
        let (node_state, config) = (&self.context.node_state, self.context.config());
        for node in self.nodes.all() {
            let symptoms = [
                (!node.is_up).then_some(Symptom::NodeDown),
                node.stats
                    .memory_alarm
                    .then_some(Symptom::PublishersBlocked(Alarm::Memory)),
                node.stats
                    .disk_alarm
                    .then_some(Symptom::PublishersBlocked(Alarm::Disk)),
                (node.stats.disk_stalled_millis > 0).then(|| Symptom::DiskStalled {
                    waited: Duration::from_millis(node.stats.disk_stalled_millis),
                }),
                (node.stats.recent_damage_count + node.stats.unrepaired_count > 0).then_some(
                    Symptom::DiskDamage {
                        found: node.stats.recent_damage_count,
                        unrepaired: node.stats.unrepaired_count,
                    },
                ),
            ];
            let finding = |symptom| Finding {
                vhost: None,
                name: node.name.clone(),
                symptom,
            };
            findings.extend(self.member_symptoms(node).into_iter().map(finding));
            findings.extend(symptoms.into_iter().flatten().map(finding));
        }
        let open = node_state.server.connections.taken();
        let churn = Symptom::of_churn(
            watch.closed_connections(node_state),
            open,
            config.api.sample_interval,
        );
        findings.extend(churn.map(|symptom| Finding {
            vhost: None,
            name: self.nodes.me().name.clone(),
            symptom,
        }));
    }

    fn outage(&self, queue: &QueueDef) -> Option<Symptom> {
        let nodes = &self.nodes;
        match nodes.availability(queue) {
            Availability::Running => None,
            Availability::Down => Some(Symptom::QueueDown {
                node: nodes.server(queue)?.name.clone(),
            }),
            Availability::Minority => Some(Symptom::NoMajority {
                online: nodes.online_holders(queue).count(),
                replicas: nodes.holders(queue).count(),
            }),
        }
    }

    fn examine_queues<'a>(
        &self,
        watch: &Watch,
        vhost: &Vhost,
        queues: impl Iterator<Item = &'a QueueDef>,
        findings: &mut Vec<Finding>,
    ) {
        let now = self.context.node_state.now().wall;
        let mut nodes = self.nodes.all().iter();
        let has_recent_damage = nodes.any(|node| node.stats.recent_damage_count > 0);
        let dead_letter_targets = LazyCell::new(|| dead_letter_targets(vhost));
        for queue in queues {
            let finding = |symptom| Finding {
                vhost: Some(vhost.name.clone()),
                name: queue.name.clone(),
                symptom,
            };
            if let Some(outage) = self.outage(queue) {
                findings.push(finding(outage));
                continue;
            }
            let (metrics, settings) = (&queue.metrics, &queue.settings);
            if has_recent_damage && let count @ 1.. = metrics.counters.read().get(Counter::Damaged)
            {
                findings.push(finding(Symptom::MessagesLost { count }));
            }
            if metrics.ready.get() + metrics.unacked.get() + metrics.delayed.get() == 0 {
                continue;
            }
            let (window, held_since) = watch.window_of(queue);
            let evidence = Evidence {
                window,
                interval: self.context.config().api.sample_interval,
                role: role(queue, || dead_letter_targets.contains(&queue.name)),
                consumers: metrics.consumers.get(),
                delayed: metrics.delayed.get(),
                held_for: now.since(held_since.unwrap_or(now)),
                // Every quorum queue has priorities, whether or not anybody wants them.
                uses_priorities: match settings.kind {
                    QueueKind::Quorum => metrics.mixes_priorities.get() != 0,
                    _ => settings.max_priority > 0,
                },
            };
            findings.extend(evidence.symptoms().map(finding));
        }
    }
}

fn examine_policies(vhost: &Vhost, only: Option<&QueueDef>, findings: &mut Vec<Finding>) {
    for passed_over in PassedOver::find(vhost, only) {
        findings.push(Finding {
            vhost: Some(vhost.name.clone()),
            name: passed_over.policy.clone(),
            symptom: Symptom::PolicyPassedOver(passed_over),
        });
    }
}

fn examine_exchanges(watch: &Watch, vhost: &Vhost, findings: &mut Vec<Finding>) {
    for exchange in vhost.exchanges() {
        let Some(count) = watch.lately_unroutable(exchange) else {
            continue;
        };
        findings.push(Finding {
            vhost: Some(vhost.name.clone()),
            name: if exchange.name.is_empty() {
                "amq.default".into()
            } else {
                exchange.name.clone()
            },
            symptom: Symptom::UnroutableMessages {
                count,
                last_key: exchange.unroutable_keys.newest_first().into_iter().next(),
            },
        });
    }
}

/// Counters start from zero at a restart, so until something comes into a queue, only its bindings can tell.
fn role(queue: &QueueDef, is_dead_letter_target: impl FnOnce() -> bool) -> Role {
    let tally = queue.metrics.counters.read();
    let (published, dead_letters) = (
        tally.get(Counter::Published),
        tally.get(Counter::DeadLettersReceived),
    );
    let expires_messages =
        queue.settings.message_ttl.is_some() || tally.get(Counter::DeadExpired) > 0;
    match &queue.settings.dead_letter {
        Some(_) if expires_messages && queue.metrics.consumers.get() == 0 => Role::Retry,
        None if 2 * dead_letters > published || published == 0 && is_dead_letter_target() => {
            Role::DeadLetters
        }
        _ => Role::Work,
    }
}

/// The queues that are one step from a dead-letter route, leaving out the routes by which retries come back.
fn dead_letter_targets(vhost: &Vhost) -> HashSet<&Name> {
    let sources = vhost
        .queues()
        .filter(|queue| queue.settings.message_ttl.is_none());
    let (mut targets, mut seen) = (HashSet::default(), HashSet::default());
    let routes: HashSet<_> = sources
        .filter_map(|queue| queue.settings.dead_letter.as_ref())
        .map(|route| (&route.exchange, route.routing_key.as_ref()))
        .collect();
    for (exchange, key) in routes {
        if exchange.is_empty() {
            targets.extend(key);
        } else if let Some(exchange) = vhost.exchange(exchange).filter(|_| seen.insert(exchange)) {
            let destinations = exchange.bindings().map(|binding| &binding.destination);
            targets.extend(
                destinations
                    .filter(|to| matches!(to, Destination::Queue(_)))
                    .map(Destination::name),
            );
        }
    }
    targets
}
