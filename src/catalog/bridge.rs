//! The parameters that define shovels and federation upstreams.
//!
//! The catalog keeps their values as JSON text, and never looks inside. `definitions::bridges`
//! checks and reads them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalog, CatalogEffects, Edit, Outcome, Record, Vhost, check_name};
use crate::base::{Error, Name, NodeId};

/// This is stored, so add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Component {
    Shovel,
    Upstream,
    UpstreamSet,
}

/// Names a parameter throughout the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ParameterKey {
    pub(crate) vhost: Name,
    pub(crate) component: Component,
    pub(crate) name: Name,
}

/// This is stored, so never change a field.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BridgeParameter {
    pub(crate) key: ParameterKey,
    /// It may hold passwords.
    pub(crate) json: Arc<str>,
    pub(crate) is_paused: bool,
    /// In a cluster, the node that runs the shovel, or the upstream's exchange links.
    pub(crate) node: Option<NodeId>,
}

/// This is stored, so add variants only at the end.
#[derive(Clone, Serialize, Deserialize)]
pub enum BridgeChange {
    /// With `None`, the parameter stays as paused as it is.
    Set {
        json: Arc<str>,
        is_paused: Option<bool>,
    },
    Clear,
    /// Does nothing unless the parameter is still on the node `from`, so that only one of two nodes
    /// that claim it at once succeeds.
    Move {
        from: Option<NodeId>,
        to: NodeId,
    },
    /// Clears the parameter if it still has this value.
    Finish {
        json: Arc<str>,
    },
    Pause(bool),
}

impl Component {
    pub(crate) const ALL: [Self; 3] = [Self::Shovel, Self::Upstream, Self::UpstreamSet];

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shovel => "shovel",
            Self::Upstream => "federation-upstream",
            Self::UpstreamSet => "federation-upstream-set",
        }
    }
}

impl ParameterKey {
    pub(crate) fn new(vhost: &str, component: Component, name: &str) -> Self {
        Self {
            vhost: vhost.into(),
            component,
            name: name.into(),
        }
    }
}

impl std::fmt::Debug for BridgeParameter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.key.fmt(formatter)
    }
}

impl std::fmt::Debug for BridgeChange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::mem::discriminant(self).fmt(formatter)
    }
}

impl BridgeChange {
    pub(super) fn run(
        &self,
        key: &ParameterKey,
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        check_name("a parameter's name", &key.name)?;
        let vhost = catalog.find_vhost(&key.vhost)?;
        let current = vhost.bridge_parameter(key.component, &key.name).cloned();
        let wanted = self.applied_to(key, current.clone());
        let outcome = match (&current, &wanted) {
            (None, None) => return Ok(Outcome::Absent),
            _ if current == wanted => return Ok(Outcome::Unchanged),
            (None, Some(_)) => Outcome::Created,
            (Some(_), Some(_)) => Outcome::Updated,
            (Some(_), None) => Outcome::Deleted,
        };
        let record = match wanted {
            Some(parameter) => Record::BridgeParameter(parameter),
            None => Record::BridgeParameterCleared(key.clone()),
        };
        if !matches!(self, Self::Move { .. }) {
            effects.edits.push(Edit::Recorded {
                old: current.map(Record::BridgeParameter).map(Box::new),
                new: Box::new(record.clone()),
            });
        }
        catalog.apply_record(record, effects)?;
        Ok(outcome)
    }

    fn applied_to(
        &self,
        key: &ParameterKey,
        current: Option<BridgeParameter>,
    ) -> Option<BridgeParameter> {
        match self {
            Self::Set { json, is_paused } => Some(BridgeParameter {
                key: key.clone(),
                json: json.clone(),
                is_paused: is_paused.unwrap_or(current.as_ref().is_some_and(|it| it.is_paused)),
                node: current.and_then(|it| it.node),
            }),
            Self::Clear => None,
            Self::Move { from, to } => current.map(|mut parameter| {
                if parameter.node == *from {
                    parameter.node = Some(*to);
                }
                parameter
            }),
            Self::Finish { json } => current.filter(|parameter| parameter.json != *json),
            Self::Pause(is_paused) => current.map(|parameter| BridgeParameter {
                is_paused: *is_paused,
                ..parameter
            }),
        }
    }
}

impl Vhost {
    pub(crate) fn bridge_parameter(
        &self,
        component: Component,
        name: &str,
    ) -> Option<&BridgeParameter> {
        self.bridge_parameters.get(&(component, name.into()))
    }

    /// By component, and then by name.
    pub(crate) fn bridge_parameters(&self) -> impl Iterator<Item = &BridgeParameter> {
        self.bridge_parameters.values()
    }
}

impl Catalog {
    /// Whether a bridge's parameter has been set since the node started, or was at the start.
    pub(crate) fn has_had_bridges(&self) -> bool {
        self.has_had_bridges
    }
}
