//! Exchanges.

use std::sync::Arc;

use serde_json::json;

use super::request::{self, ApiRequest, Reply};
use crate::base::{Counter, Name};
use crate::catalog::{Command, Exchange, Vhost};
use crate::definitions::commands;
use crate::definitions::json::from_table;
use crate::management::messages::Outgoing;
use crate::management::projection::{Document, Fields};
use crate::management::rates::{EXCHANGE_STATS, Reading};
use crate::management::{Error, RequestContext, diagnostics};

/// An exchange, with the name of its vhost.
pub(crate) struct ExchangeIn(pub Name, pub Arc<Exchange>);

impl ExchangeIn {
    /// In the order of their names.
    pub(crate) fn all(vhost: &Vhost) -> Vec<Self> {
        let mut all: Vec<_> = vhost
            .exchanges()
            .map(|exchange| Self(vhost.name.clone(), exchange.clone()))
            .collect();
        all.sort_unstable_by(|a, b| a.name().cmp(b.name()));
        all
    }
}

impl Document for ExchangeIn {
    fn name(&self) -> &str {
        &self.1.name
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        let Self(vhost, exchange) = self;
        fields.put("name", &*exchange.name);
        fields.put("vhost", &**vhost);
        fields.put("type", &*exchange.kind);
        fields.put("durable", exchange.durable);
        fields.put("auto_delete", exchange.auto_delete);
        fields.put("internal", exchange.internal);
        fields.put_with("arguments", || from_table(&exchange.arguments));
        if let Some(policy) = &exchange.policy {
            fields.put("policy", &*policy.spec.name);
        }
        if let Some(waiting) = &exchange.delay_queue {
            fields.put("messages_delayed", Reading::of_queue(waiting).messages());
            let counts = waiting.metrics.counters.read();
            fields.put(
                "delayed_messages_dropped",
                counts.get(Counter::DeadLettersDropped),
            );
        }
        actor
            .context
            .rates
            .of_exchange(exchange)
            .describe_stats(&[EXCHANGE_STATS], fields);
        if fields.with_stats {
            fields.put_with("unroutable", || diagnostics::unroutable_count(exchange));
            fields.put_with("unroutable_keys", || {
                exchange.unroutable_keys.newest_first()
            });
        }
    }
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list(call.scope()?.into_iter().flat_map(ExchangeIn::all))
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    let vhost = call.own_vhost()?;
    let exchange = vhost.exchange(call.exchange_part("name"));
    call.show(exchange.map(|exchange| ExchangeIn(vhost.name.clone(), Arc::new(exchange.clone()))))
}

pub(crate) async fn declare(call: ApiRequest) -> Reply {
    call.answer(commands::exchange(
        &call.own_vhost()?.name,
        call.exchange_part("name"),
        &call.fields()?,
    )?)
    .await
}

pub(crate) async fn delete(call: ApiRequest) -> Reply {
    let vhost = call.own_vhost()?;
    let name = vhost
        .exchange(call.exchange_part("name"))
        .ok_or_else(Error::not_found)?
        .name
        .clone();
    call.answer(Command::DeleteExchange {
        vhost: vhost.name.clone(),
        name,
        if_unused: call.query_flag("if-unused")?,
    })
    .await
}

pub(crate) async fn publish(call: ApiRequest) -> Reply {
    let routed = call
        .publish(
            &call.own_vhost()?.name,
            call.exchange_part("name"),
            &Outgoing::parse(&call.fields()?)?,
        )
        .await?;
    request::json(json!({ "routed": routed }))
}
