//! Lists, declares and deletes exchanges, and explains how one would route a message.

use std::sync::Arc;

use serde_json::Value;
use smallvec::SmallVec;

use crate::catalog::{Command, Exchange, Outcome, Vhost};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::documents::exchange::ExchangeInVhost;
use crate::management::documents::message::Outgoing;
use crate::management::documents::routing::describe_route;
use crate::management::{Error, RequestContext, Result};
use crate::message::{Message, Properties};

/// What paths and forms call the default exchange, since they cannot hold its empty name.
pub(crate) const DEFAULT_EXCHANGE_ALIAS: &str = "amq.default";

/// The name that the catalog has for an exchange that a path or a form names.
pub(crate) fn resolve_alias(name: &str) -> &str {
    if name == DEFAULT_EXCHANGE_ALIAS {
        ""
    } else {
        name
    }
}

/// The exchanges of one vhost, or of all that the caller may enter.
pub(crate) fn list(context: &RequestContext, vhost: Option<&str>) -> Result<Vec<ExchangeInVhost>> {
    let mut all = Vec::new();
    for vhost in context.vhosts_in_scope(vhost)? {
        let exchanges = sorted_by_name(vhost).into_iter();
        all.extend(exchanges.map(|exchange| ExchangeInVhost {
            vhost: vhost.name.clone(),
            exchange: exchange.clone(),
        }));
    }
    Ok(all)
}

pub(super) fn sorted_by_name(vhost: &Vhost) -> Vec<&Arc<Exchange>> {
    let mut exchanges: Vec<_> = vhost.exchanges().collect();
    exchanges.sort_unstable_by(|a, b| str::cmp(&a.name, &b.name));
    exchanges
}

pub(crate) fn find(context: &RequestContext, vhost: &str, name: &str) -> Result<ExchangeInVhost> {
    let vhost = context.vhost(vhost)?;
    let exchange = vhost.exchange(name).ok_or_else(Error::not_found)?;
    Ok(ExchangeInVhost {
        vhost: vhost.name.clone(),
        exchange: Arc::new(exchange.clone()),
    })
}

pub(crate) async fn declare(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::exchange(&context.vhost(vhost)?.name, name, fields)?;
    context.run_or_not_found(command).await
}

pub(crate) async fn delete(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    if_unused: bool,
) -> Result<Outcome> {
    let found = find(context, vhost, name)?;
    let command = Command::DeleteExchange {
        vhost: found.vhost,
        name: found.exchange.name.clone(),
        if_unused,
    };
    context.run_or_not_found(command).await
}

/// Tells where a message would go from an exchange, and publishes nothing. `fields` has
/// `routing_key`, `properties` and `headers`, each of them optional.
pub(crate) fn explain(
    context: &RequestContext,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Value> {
    let vhost = context.vhost(vhost)?;
    let exchange = vhost.find_exchange(name)?;
    let mut properties = fields.object("properties")?;
    if let Some(headers) = fields.get("headers") {
        properties.0.insert("headers".into(), headers.clone());
    }
    let routing_key = fields.text("routing_key")?.unwrap_or_default();
    let outgoing = Outgoing::without_body(routing_key, &properties)?;

    // These are the steps of a real publish, so that the headers CC and BCC add their keys.
    let properties = Properties::parse(&outgoing.properties)?;
    let mut without_bcc = Vec::new();
    let mut message = Message {
        routing_key: routing_key.as_bytes(),
        properties: &outgoing.properties,
        ..Message::default()
    };
    message.rewrite_headers(&mut without_bcc)?;
    let mut routing_keys = SmallVec::new();
    message.add_routing_keys(&properties, &mut routing_keys)?;
    let explanation = vhost.explain(exchange, &routing_keys, &properties);
    Ok(describe_route(
        vhost,
        &explanation.queues,
        &explanation.hops,
    ))
}
