//! Describes an exchange.

use std::sync::Arc;

use serde_json::json;

use super::projection::{Document, Fields};
use super::queue::describe_deduplication;
use crate::base::{Counter, Name};
use crate::catalog::Exchange;
use crate::definitions::json::from_table;
use crate::management::rates::{EXCHANGE_STATS, Reading};
use crate::management::{RequestContext, diagnostics};

pub(crate) struct ExchangeInVhost {
    pub(crate) vhost: Name,
    pub(crate) exchange: Arc<Exchange>,
}

impl Document for ExchangeInVhost {
    fn name(&self) -> &str {
        &self.exchange.name
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        let exchange = &self.exchange;
        fields.put("name", &*exchange.name);
        fields.put("vhost", &*self.vhost);
        fields.put("type", &*exchange.kind);
        fields.put("durable", exchange.durable);
        fields.put("auto_delete", exchange.auto_delete);
        fields.put("internal", exchange.internal);
        // The catalog does not record who declared it.
        fields.put("user_who_performed_action", "rmq-internal");
        fields.put_with("arguments", || from_table(&exchange.arguments));
        if let Some(vhost) = context.catalog.vhost(&self.vhost)
            && let Some(policy) = vhost.exchange_policy(exchange)
        {
            fields.put("policy", &*policy.spec.name);
        }
        if let Some(holding_queue) = &exchange.holding_queue {
            let delayed_count = Reading::of_queue(holding_queue).messages();
            let counters = holding_queue.metrics.counters.read();
            let dropped_count = counters.get(Counter::DeadLettersDropped);
            fields.put("messages_delayed", delayed_count);
            fields.put("delayed_messages_dropped", dropped_count);
            if exchange.keys.is_some() {
                describe_deduplication(&holding_queue.metrics, fields);
            }
        }
        let trend = context.state.rates.of_exchange(exchange);
        trend.describe_stats(&[EXCHANGE_STATS], fields);
        if fields.with_stats {
            // RabbitMQ fills these only if `management.rates_mode` is `detailed`.
            fields.put("incoming", json!([]));
            fields.put("outgoing", json!([]));
            fields.put_with("unroutable", || diagnostics::unroutable_count(exchange));
            fields.put_with("unroutable_keys", || {
                exchange.unroutable_keys.newest_first()
            });
        }
    }
}
