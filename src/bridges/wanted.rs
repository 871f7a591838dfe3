//! Works out from the catalog which bridges should exist, on whichever node.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{BridgeId, BridgeKind};
use crate::base::{Name, NodeId};
use crate::catalog::{
    BridgeParameter, Catalog, Component, ParameterKey, Policy, PolicyKind, QueueDef, Vhost,
};
use crate::definitions::bridges::{AmqpUri, ShovelSpec, Upstream, upstreams_of, value_of};

#[derive(Clone)]
pub(super) struct Wanted {
    pub(super) id: BridgeId,
    pub(super) definition: Definition,
    pub(super) key: ParameterKey,
    pub(super) is_paused: bool,
    /// The node that the catalog gives its parameter to. A queue link ignores that.
    pub(super) node: Option<NodeId>,
}

#[derive(Clone)]
pub(super) enum Definition {
    Shovel {
        spec: Rc<ShovelSpec>,
        json: Arc<str>,
    },
    ExchangeLink(Rc<Upstream>),
    QueueLink(Rc<Upstream>, Arc<QueueDef>),
}

impl Wanted {
    fn new(id: BridgeId, definition: Definition, parameter: &BridgeParameter) -> Self {
        Self {
            id,
            definition,
            key: parameter.key.clone(),
            is_paused: parameter.is_paused,
            node: parameter.node,
        }
    }

    pub(super) fn shares_source_with(&self, other: &Self) -> bool {
        let is_shared = |one: &AmqpUri| other.source_uris().iter().any(|it| it.shown == one.shown);
        self.source_uris().iter().any(is_shared)
    }

    /// False for two shovels that copy from different exchanges, or with different keys.
    pub(super) fn binds_like(&self, other: &Self) -> bool {
        match (&self.definition, &other.definition) {
            (Definition::Shovel { spec: one, .. }, Definition::Shovel { spec: other, .. }) => {
                one.source.kind == other.source.kind
            }
            _ => true,
        }
    }

    fn source_uris(&self) -> &[AmqpUri] {
        match &self.definition {
            Definition::Shovel { spec, .. } => &spec.source.uris,
            Definition::ExchangeLink(upstream) | Definition::QueueLink(upstream, _) => {
                &upstream.uris
            }
        }
    }

    /// Whether a worker that was started for `other` can go on as this one.
    pub(super) fn runs_like(&self, other: &Self) -> bool {
        use Definition::{ExchangeLink, QueueLink, Shovel};
        let is_defined_alike = match (&self.definition, &other.definition) {
            (Shovel { json: one, .. }, Shovel { json: other, .. }) => one == other,
            (ExchangeLink(one), ExchangeLink(other)) => one.json == other.json,
            (QueueLink(one, queue), QueueLink(other, other_queue)) => {
                one.json == other.json && queue.queue == other_queue.queue
            }
            _ => false,
        };
        is_defined_alike && self.is_paused == other.is_paused
    }
}

pub(super) fn all(catalog: &Catalog) -> BTreeMap<BridgeId, Wanted> {
    let mut all = Vec::new();
    for vhost in catalog.vhosts() {
        all.extend(vhost.bridge_parameters().filter_map(shovel));
        if vhost
            .bridge_parameters()
            .any(|it| it.key.component == Component::Upstream)
        {
            add_links(vhost, &mut all);
        }
    }
    all.into_iter()
        .map(|wanted| (wanted.id.clone(), wanted))
        .collect()
}

fn shovel(parameter: &BridgeParameter) -> Option<Wanted> {
    let key = &parameter.key;
    if key.component != Component::Shovel {
        return None;
    }
    let definition = Definition::Shovel {
        spec: ShovelSpec::parse(&value_of(parameter)).ok()?.into(),
        json: parameter.json.clone(),
    };
    let id = BridgeId {
        vhost: key.vhost.clone(),
        kind: BridgeKind::Shovel,
        name: key.name.clone(),
        resource: Name::default(),
        upstream_resource: Name::default(),
    };
    Some(Wanted::new(id, definition, parameter))
}

fn add_links(vhost: &Vhost, all: &mut Vec<Wanted>) {
    let mut by_policy: BTreeMap<&Name, Vec<Rc<Upstream>>> = BTreeMap::new();
    for policy in vhost.policies(PolicyKind::Ordinary) {
        let upstreams = upstreams_of(policy, vhost).into_iter().map(Rc::new);
        by_policy.insert(&policy.spec.name, upstreams.collect());
    }
    let upstreams = |policy: Option<&Arc<Policy>>| {
        policy
            .and_then(|policy| by_policy.get(&policy.spec.name))
            .into_iter()
            .flatten()
    };

    for exchange in vhost.exchanges().filter(|exchange| !exchange.internal) {
        for upstream in upstreams(vhost.exchange_policy(exchange)) {
            all.extend(link(
                vhost,
                &exchange.name,
                Definition::ExchangeLink(upstream.clone()),
            ));
        }
    }
    // A downstream's link declares its queue with this argument.
    let is_federable = |queue: &&Arc<QueueDef>| {
        queue.owner.is_none() && queue.arguments.get("x-internal-purpose").is_none()
    };
    for queue in vhost.queues().filter(is_federable) {
        for upstream in upstreams(vhost.queue_policy(PolicyKind::Ordinary, queue)) {
            all.extend(link(
                vhost,
                &queue.name,
                Definition::QueueLink(upstream.clone(), queue.clone()),
            ));
        }
    }
}

fn link(vhost: &Vhost, resource: &Name, definition: Definition) -> Option<Wanted> {
    let (kind, upstream, other_name) = match &definition {
        Definition::ExchangeLink(upstream) => {
            (BridgeKind::ExchangeLink, upstream, &upstream.exchange)
        }
        Definition::QueueLink(upstream, _) => (BridgeKind::QueueLink, upstream, &upstream.queue),
        Definition::Shovel { .. } => return None,
    };
    let parameter = vhost.bridge_parameter(Component::Upstream, &upstream.name)?;
    let id = BridgeId {
        vhost: vhost.name.clone(),
        kind,
        name: upstream.name.clone(),
        resource: resource.clone(),
        upstream_resource: other_name.as_deref().map_or(resource.clone(), Name::from),
    };
    Some(Wanted::new(id, definition, parameter))
}
