//! Finds the dead-letter routes that lead nowhere, before any message is lost on them.

use crate::base::Name;
use crate::catalog::{Destination, Vhost};
use crate::management::operations::exchanges::DEFAULT_EXCHANGE_ALIAS;
use crate::message::QueueSettings;

/// The exchange that a route names and that does not exist, or the queue for a route through the
/// default exchange.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BrokenRoute(pub(crate) Destination);

impl BrokenRoute {
    pub(crate) fn of(vhost: &Vhost, settings: &QueueSettings) -> Option<Self> {
        let route = settings.dead_letter.as_ref()?;
        Self::to(vhost, &route.exchange, route.routing_key.as_deref())
    }

    pub(crate) fn to(vhost: &Vhost, exchange: &str, routing_key: Option<&str>) -> Option<Self> {
        if vhost.exchange(exchange).is_none() {
            return Some(Self(Destination::Exchange(exchange.into())));
        }
        let queue = routing_key.filter(|key| exchange.is_empty() && vhost.queue(key).is_none())?;
        Some(Self(Destination::Queue(Name::from(queue))))
    }

    /// For a form that is about to set this route.
    pub(crate) fn warning(&self) -> String {
        format!(
            "Dead letters would have nowhere to go: {}",
            self.explanation()
        )
    }

    pub(super) fn explanation(&self) -> String {
        match &self.0 {
            Destination::Exchange(name) if **name == *DEFAULT_EXCHANGE_ALIAS => format!(
                "the dead-letter exchange '{name}' does not exist. The default exchange's name is the empty string."
            ),
            Destination::Exchange(name) => {
                format!(
                    "the dead-letter exchange '{name}' does not exist. Declare it, or correct the name."
                )
            }
            Destination::Queue(name) => format!(
                "their routing key names the queue '{name}', which does not exist. Declare it, or correct the key."
            ),
        }
    }
}
