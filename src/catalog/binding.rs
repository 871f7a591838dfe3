//! Bindings, as a client asks for them and as a vhost keeps them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::Name;
use crate::message::Table;
use crate::routing::{BindingArguments, Rule, Target};

/// A binding as a command states it. A cluster stores this, so never change a field.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub vhost: Name,
    pub source: Name,
    pub destination: Destination,
    pub routing_key: Vec<u8>,
    pub arguments: Table,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Destination {
    Exchange(Name),
    Queue(Name),
}

/// A binding as its vhost keeps it. The arguments are in canonical form, so two of these are equal
/// exactly if they are the same binding.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BindingDef {
    pub(crate) source: Name,
    pub(crate) destination: Destination,
    pub(crate) routing_key: Arc<[u8]>,
    pub(crate) arguments: BindingArguments,
}

impl Destination {
    pub(crate) fn name(&self) -> &Name {
        match self {
            Self::Queue(name) | Self::Exchange(name) => name,
        }
    }

    /// `queue` or `exchange`.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Queue(_) => "queue",
            Self::Exchange(_) => "exchange",
        }
    }
}

impl BindingDef {
    pub(crate) fn to_binding(&self, vhost: &Name) -> Binding {
        Binding {
            vhost: vhost.clone(),
            source: self.source.clone(),
            destination: self.destination.clone(),
            routing_key: self.routing_key.to_vec(),
            arguments: self.arguments.to_table(),
        }
    }

    pub(super) fn rule<'a>(&'a self, target: &'a Target) -> Rule<'a> {
        Rule {
            key: &self.routing_key,
            arguments: &self.arguments,
            target,
            target_name: self.destination.name(),
        }
    }
}

impl From<&Binding> for BindingDef {
    fn from(binding: &Binding) -> Self {
        Self {
            source: binding.source.clone(),
            destination: binding.destination.clone(),
            routing_key: binding.routing_key.as_slice().into(),
            arguments: BindingArguments::new(&binding.arguments),
        }
    }
}
