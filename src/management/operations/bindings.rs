//! Lists, adds and removes bindings.
//!
//! As in RabbitMQ, a listing also shows each queue as bound to the default exchange by its name.
//! The catalog does not store these implicit bindings.

use std::sync::Arc;

use super::exchanges;
use crate::base::Name;
use crate::catalog::{BindingDef, Command, Destination, Exchange, Outcome, Vhost};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::documents::binding::{BindingInVhost, properties_key, split_properties_key};
use crate::management::{Error, RequestContext, Result};

/// The two ends of a binding. Several bindings can have the same ends.
pub(crate) struct Ends<'a> {
    vhost: &'a str,
    source: &'a str,
    destination: Destination,
}

impl<'a> Ends<'a> {
    /// Takes names as a path or a form has them. `kind` is `q` if the destination is a queue, and
    /// `e` if it is an exchange.
    pub(crate) fn parse(
        vhost: &'a str,
        source: &'a str,
        kind: &str,
        destination: &str,
    ) -> Result<Self> {
        let destination = match kind {
            "q" => Destination::Queue(destination.into()),
            "e" => Destination::Exchange(exchanges::resolve_alias(destination).into()),
            _ => return Err(Error::not_found()),
        };
        Ok(Self {
            vhost,
            source: exchanges::resolve_alias(source),
            destination,
        })
    }
}

/// The bindings of one vhost, or of all that the caller may enter, in the order of their sources.
pub(crate) fn list(context: &RequestContext, vhost: Option<&str>) -> Result<Vec<BindingInVhost>> {
    let mut all = Vec::new();
    for vhost in context.vhosts_in_scope(vhost)? {
        for source in exchanges::sorted_by_name(vhost) {
            all.extend(outbound(vhost, source));
        }
    }
    Ok(all)
}

pub(crate) fn from_exchange(
    context: &RequestContext,
    vhost: &str,
    source: &str,
) -> Result<Vec<BindingInVhost>> {
    let vhost = context.vhost(vhost)?;
    let source = vhost.exchange(source).ok_or_else(Error::not_found)?;
    Ok(outbound(vhost, source))
}

pub(crate) fn to_exchange(
    context: &RequestContext,
    vhost: &str,
    name: &str,
) -> Result<Vec<BindingInVhost>> {
    inbound(context.vhost(vhost)?, &Destination::Exchange(name.into())).ok_or_else(Error::not_found)
}

pub(crate) fn to_queue(
    context: &RequestContext,
    vhost: &str,
    name: &str,
) -> Result<Vec<BindingInVhost>> {
    inbound(context.vhost(vhost)?, &Destination::Queue(name.into())).ok_or_else(Error::not_found)
}

/// Empty if either end does not exist.
pub(crate) fn between(context: &RequestContext, ends: &Ends) -> Result<Vec<BindingInVhost>> {
    let mut bindings = inbound(context.vhost(ends.vhost)?, &ends.destination).unwrap_or_default();
    bindings.retain(|found| *found.binding.source == *ends.source);
    Ok(bindings)
}

/// The binding whose [`properties_key`] is `key`, however much of that is escaped.
pub(crate) fn find(context: &RequestContext, ends: &Ends, key: &str) -> Result<BindingInVhost> {
    let wanted = split_properties_key(key);
    between(context, ends)?
        .into_iter()
        .find(|found| split_properties_key(&properties_key(&found.binding)) == wanted)
        .ok_or_else(Error::not_found)
}

/// Returns the [`properties_key`] of the binding.
pub(crate) async fn bind(
    context: &Admitted<Leased<Management>>,
    ends: Ends<'_>,
    fields: &Object,
) -> Result<String> {
    let vhost = context.vhost(ends.vhost)?;
    let binding = commands::binding(&vhost.name, ends.source, ends.destination, fields)?;
    let key = properties_key(&BindingDef::from(&binding));
    context.run(Command::Bind(binding)).await?;
    Ok(key)
}

pub(crate) async fn unbind(
    context: &Admitted<Leased<Management>>,
    ends: &Ends<'_>,
    key: &str,
) -> Result<Outcome> {
    let found = find(context, ends, key)?;
    let command = Command::Unbind(found.binding.to_binding(&found.vhost));
    context.run_or_not_found(command).await
}

fn outbound(vhost: &Vhost, source: &Exchange) -> Vec<BindingInVhost> {
    if source.name.is_empty() {
        let queues = vhost.queues();
        return queues.map(|queue| implicit(vhost, &queue.name)).collect();
    }
    let bindings = source.bindings();
    bindings.map(|binding| stored(vhost, binding)).collect()
}

/// `None` if the destination does not exist.
fn inbound(vhost: &Vhost, destination: &Destination) -> Option<Vec<BindingInVhost>> {
    let mut bindings = match destination {
        Destination::Queue(name) if vhost.queue(name).is_some() => vec![implicit(vhost, name)],
        Destination::Exchange(name) if vhost.exchange(name).is_some() => Vec::new(),
        _ => return None,
    };
    for binding in vhost.bindings_to(destination) {
        bindings.push(stored(vhost, binding));
    }
    Some(bindings)
}

fn stored(vhost: &Vhost, binding: &Arc<BindingDef>) -> BindingInVhost {
    BindingInVhost {
        vhost: vhost.name.clone(),
        binding: binding.clone(),
    }
}

fn implicit(vhost: &Vhost, queue: &Name) -> BindingInVhost {
    let binding = BindingDef {
        source: Name::default(),
        destination: Destination::Queue(queue.clone()),
        routing_key: queue.clone().into(),
        arguments: Default::default(),
    };
    BindingInVhost {
        vhost: vhost.name.clone(),
        binding: Arc::new(binding),
    }
}
