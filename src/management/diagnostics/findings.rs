//! Lists what is wrong in the vhosts that a caller may enter. Each finding is judged when it is
//! asked for, on the present counts and the last few samples, so it goes as soon as its cause does.

use std::time::Duration;

use super::broken_route::BrokenRoute;
use super::dead_letters::Undelivered;
use super::lock;
use super::policies::PassedOver;
use super::recent::{LONG_STEPS, RecentSamples};
use super::roles::Roles;
use super::rules::{self, Evidence};
use super::symptom::Symptom;
use crate::base::{Alarm, Counter, Name, Timestamp};
use crate::bridges::{Report, State};
use crate::catalog::{QueueDef, Vhost};
use crate::cluster::Member;
use crate::management::RequestContext;
use crate::management::cluster::nodes::Availability;
use crate::management::documents::projection::{Document, Fields};
use crate::management::operations::bridges;
use crate::message::{Dropped, QueueKind, QueueSettings};

pub(crate) struct Finding {
    /// `None` if the finding is about a node.
    vhost: Option<Name>,
    /// The name of the node, queue, exchange or policy.
    name: Name,
    symptom: Symptom,
}

/// What to look at.
#[derive(Clone, Copy)]
pub(crate) enum FindingScope<'a> {
    Everything,
    Queue(&'a Vhost, &'a QueueDef),
}

impl Finding {
    fn of_node(name: &Name, symptom: Symptom) -> Self {
        Self {
            vhost: None,
            name: name.clone(),
            symptom,
        }
    }

    fn in_vhost(vhost: &Vhost, name: Name, symptom: Symptom) -> Self {
        Self {
            vhost: Some(vhost.name.clone()),
            name,
            symptom,
        }
    }

    fn of_undelivered(vhost: &Vhost, undelivered: Undelivered) -> Self {
        let name = undelivered.name().clone();
        Self::in_vhost(vhost, name, Symptom::Undelivered(undelivered))
    }
}

impl Document for Finding {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        fields.put("kind", self.symptom.kind().name);
        fields.put("vhost", self.vhost.as_deref());
        fields.put("name", &*self.name);
        if let Symptom::BridgeDown { id, .. }
        | Symptom::BridgeBlocked { id, .. }
        | Symptom::BridgePaused(id) = &self.symptom
        {
            fields.put("component", id.kind.component().name());
        }
        if let Symptom::DeduplicationCacheFull { is_exchange, .. } = self.symptom {
            fields.put("component", if is_exchange { "exchange" } else { "queue" });
        }
        fields.put_with("message", || self.symptom.describe(&self.name));
    }
}

impl RequestContext {
    /// The most pressing come first.
    pub(crate) async fn findings(&self, subject: FindingScope<'_>) -> Vec<Finding> {
        let mut findings = match subject {
            FindingScope::Everything => self.examine_bridges().await,
            FindingScope::Queue(..) => Vec::new(),
        };
        let recent = lock(&self.state.diagnostics.recent);
        let drops = Undelivered::recent_drops(self);
        match subject {
            FindingScope::Queue(vhost, queue) => {
                self.examine_queues(&recent, &drops, vhost, [queue].into_iter(), &mut findings);
                examine_policies(vhost, Some(queue), &mut findings);
                for dropped in drops {
                    let is_of_queue = !dropped.is_delayed
                        && dropped.name == queue.name
                        && dropped.vhost == vhost.name;
                    if is_of_queue {
                        let undelivered = Undelivered::Dropped(dropped);
                        findings.push(Finding::of_undelivered(vhost, undelivered));
                    }
                }
            }
            FindingScope::Everything => {
                self.examine_nodes(&recent, &mut findings);
                for vhost in self.vhosts() {
                    let queues = vhost.queues().map(|queue| &**queue);
                    self.examine_queues(&recent, &drops, vhost, queues, &mut findings);
                    examine_exchanges(&recent, vhost, &mut findings);
                    for queue in vhost.holding_queues() {
                        let symptom = self.full_cache(queue, &queue.settings);
                        findings.extend(
                            symptom.map(|it| Finding::in_vhost(vhost, queue.name.clone(), it)),
                        );
                    }
                    examine_policies(vhost, None, &mut findings);
                    for undelivered in Undelivered::find(self, vhost, &drops) {
                        findings.push(Finding::of_undelivered(vhost, undelivered));
                    }
                }
            }
        }
        findings.sort_by_key(|finding| finding.symptom.kind().rank);
        findings
    }

    async fn examine_bridges(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for bridge in bridges::all(self).await {
            let Report { id, state, .. } = bridge.report;
            let Ok(vhost) = self.vhost(&id.vhost) else {
                continue;
            };
            let name = id.name.clone();
            let symptom = match state {
                State::Starting | State::Running => continue,
                State::Failed(reason) => Symptom::BridgeDown { id, reason },
                State::Blocked(reason) => Symptom::BridgeBlocked { id, reason },
                State::Paused => Symptom::BridgePaused(id),
            };
            findings.push(Finding::in_vhost(vhost, name, symptom));
        }
        findings
    }

    fn examine_nodes(&self, recent: &RecentSamples, findings: &mut Vec<Finding>) {
        for node in self.nodes.all() {
            let mut symptoms = self.member_symptoms(node);
            symptoms.extend(health_symptoms(node));
            for symptom in symptoms {
                findings.push(Finding::of_node(&node.name, symptom));
            }
        }

        // Only this node's connections are sampled.
        let node_state = &self.state.node_state;
        let closed = recent.closed_connections(node_state);
        let open = node_state.server.connections.taken();
        let interval = self.state.config().api.sample_interval;
        if let Some(churn) = rules::connection_churn(closed, open, interval) {
            findings.push(Finding::of_node(&self.nodes.me().name, churn));
        }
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

    fn full_cache(&self, queue: &QueueDef, settings: &QueueSettings) -> Option<Symptom> {
        let cache_size = settings.deduplication()?.cache_size;
        let evicted_at = Timestamp(queue.metrics.last_key_evicted_at.get());
        let age = self.state.node_state.now().wall.since(evicted_at);
        let is_recent = age < self.state.config().api.sample_interval * LONG_STEPS;
        is_recent.then_some(Symptom::DeduplicationCacheFull {
            is_exchange: settings.kind == QueueKind::Holding,
            cache_size,
        })
    }

    fn examine_queues<'a>(
        &self,
        recent: &RecentSamples,
        drops: &[Dropped],
        vhost: &Vhost,
        queues: impl Iterator<Item = &'a QueueDef>,
        findings: &mut Vec<Finding>,
    ) {
        let now = self.state.node_state.now().wall;
        let mut nodes = self.nodes.all().iter();
        let has_recent_damage = nodes.any(|node| node.stats.recent_damage_count > 0);
        let roles = Roles::new(vhost);
        for queue in queues {
            let finding = |symptom| Finding::in_vhost(vhost, queue.name.clone(), symptom);
            if let Some(outage) = self.outage(queue) {
                findings.push(finding(outage));
                continue;
            }
            let metrics = &queue.metrics;
            // The count never falls, so it is reported only while some node reports recent damage.
            if has_recent_damage {
                let count = metrics.counters.read().get(Counter::Damaged);
                if count > 0 {
                    findings.push(finding(Symptom::MessagesLost { count }));
                }
            }
            let settings = vhost.settings_of(queue);
            // Once messages have been dropped, another finding says how many.
            let has_dropped = || {
                drops
                    .iter()
                    .any(|it| it.name == queue.name && it.vhost == vhost.name)
            };
            if let Some(route) = BrokenRoute::of(vhost, &settings).filter(|_| !has_dropped()) {
                findings.push(finding(Symptom::BrokenRoute(route)));
            }
            findings.extend(self.full_cache(queue, &settings).map(finding));
            if settings.is_paused {
                let ready = metrics.ready.get();
                findings.push(finding(Symptom::Paused { ready }));
                continue;
            }
            if metrics.ready.get() + metrics.unacked.get() + metrics.delayed.get() == 0 {
                continue;
            }
            let window = recent.window_of(queue);
            let unsettled_since = recent.unsettled_since(queue, &window);
            let evidence = Evidence {
                window,
                interval: self.state.config().api.sample_interval,
                role: roles.of(queue, &settings),
                consumers: metrics.consumers.get(),
                delayed: metrics.delayed.get(),
                unsettled_for: now.since(unsettled_since.unwrap_or(now)),
                uses_priorities: uses_priorities(queue, &settings),
            };
            findings.extend(evidence.symptoms().into_iter().map(finding));
        }
    }
}

/// What is wrong with a node's own state: being down, its alarms and its disk.
fn health_symptoms(node: &Member) -> Vec<Symptom> {
    let stats = &node.stats;
    let mut symptoms = Vec::new();
    if !node.is_up {
        symptoms.push(Symptom::NodeDown);
    }
    if stats.memory_alarm {
        symptoms.push(Symptom::PublishersBlocked(Alarm::Memory));
    }
    if stats.disk_alarm {
        symptoms.push(Symptom::PublishersBlocked(Alarm::Disk));
    }
    if stats.disk_stalled_millis > 0 {
        let waited = Duration::from_millis(stats.disk_stalled_millis);
        symptoms.push(Symptom::DiskStalled { waited });
    }
    if stats.recent_damage_count > 0 || stats.unrepaired_count > 0 {
        symptoms.push(Symptom::DiskDamage {
            found: stats.recent_damage_count,
            unrepaired: stats.unrepaired_count,
        });
    }
    symptoms
}

fn uses_priorities(queue: &QueueDef, settings: &QueueSettings) -> bool {
    match settings.kind {
        // Every quorum queue has priorities, so only its messages show whether they are used.
        QueueKind::Quorum => queue.metrics.mixes_priorities.get() != 0,
        _ => settings.max_priority > 0,
    }
}

fn examine_policies(vhost: &Vhost, only: Option<&QueueDef>, findings: &mut Vec<Finding>) {
    for passed_over in PassedOver::find(vhost, only) {
        let name = passed_over.policy.clone();
        let symptom = Symptom::PolicyPassedOver(passed_over);
        findings.push(Finding::in_vhost(vhost, name, symptom));
    }
}

fn examine_exchanges(recent: &RecentSamples, vhost: &Vhost, findings: &mut Vec<Finding>) {
    for exchange in vhost.exchanges() {
        let Some(count) = recent.lately_unroutable(exchange) else {
            continue;
        };
        let name = if exchange.name.is_empty() {
            "amq.default".into()
        } else {
            exchange.name.clone()
        };
        let last_key = exchange.unroutable_keys.newest_first().into_iter().next();
        let symptom = Symptom::UnroutableMessages { count, last_key };
        findings.push(Finding::in_vhost(vhost, name, symptom));
    }
}
