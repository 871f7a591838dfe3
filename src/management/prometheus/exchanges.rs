//! What has been published to exchanges, and which exchanges and vhosts there are.

use std::sync::Arc;

use super::page::{Level, Metric, Object, Page, counter, gauge};
use super::scrape::{PlacedExchange, Scrape};
use crate::base::Counter::{self, Published, UnroutableDropped, UnroutableReturned};

const PUBLISHES: [(Metric, Counter); 3] = [
    (
        counter(
            "rabbitmq_exchange_messages_published_total",
            "Messages published",
        ),
        Published,
    ),
    (
        counter(
            "rabbitmq_exchange_messages_unroutable_dropped_total",
            "Unroutable and dropped",
        ),
        UnroutableDropped,
    ),
    (
        counter(
            "rabbitmq_exchange_messages_unroutable_returned_total",
            "Unroutable and returned",
        ),
        UnroutableReturned,
    ),
];

const DELAYED: Level<PlacedExchange> = (
    gauge(
        "lepus_exchange_messages_delayed",
        "Messages that wait in an x-delayed-message exchange",
    ),
    |exchange| {
        exchange
            .def
            .holding_queue
            .as_ref()
            .map_or(0, |queue| queue.metrics.delayed.get())
    },
);

pub(crate) fn publishes(scrape: &Scrape, page: &mut Page) {
    let total = scrape.node_state.server.metrics.read();
    page.counts(
        &scrape.exchanges().collect(),
        |exchange| exchange.def.metrics.read(),
        &total,
        &PUBLISHES,
    );
}

pub(crate) fn delayed(scrape: &Scrape, page: &mut Page) {
    let is_here = |exchange: &PlacedExchange| {
        exchange
            .def
            .holding_queue
            .as_ref()
            .is_some_and(|queue| scrape.nodes.runs_here(queue))
    };
    page.levels(&scrape.exchanges().filter(is_here).collect(), &[DELAYED]);
}

pub(crate) fn bindings(scrape: &Scrape, page: &mut Page) {
    let metric = gauge(
        "rabbitmq_cluster_exchange_bindings",
        "Bindings from an exchange",
    );
    page.per_object(
        metric,
        &typed_exchanges(scrape),
        |TypedExchange(exchange)| Some(exchange.def.bindings().len()),
    );
}

pub(crate) fn names(scrape: &Scrape, page: &mut Page) {
    page.per_object(
        gauge("rabbitmq_cluster_exchange_name", "1 for each exchange"),
        &typed_exchanges(scrape),
        |_| Some(1),
    );
}

pub(crate) fn vhosts(scrape: &Scrape, page: &mut Page) {
    let mut series = page.metric(gauge(
        "rabbitmq_cluster_vhost_status",
        "1 for each vhost that is running",
    ));
    for vhost in scrape.vhosts() {
        series.add(&[("vhost", &vhost.name)], 1);
    }
}

/// An exchange that is also labelled with its type.
struct TypedExchange(PlacedExchange);

impl Object for TypedExchange {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        self.0
            .labels()
            .into_iter()
            .chain([("type", &*self.0.def.kind)])
    }
}

/// All but the default exchanges, as RabbitMQ lists them.
fn typed_exchanges(scrape: &Scrape) -> Arc<[TypedExchange]> {
    scrape
        .exchanges()
        .filter(|exchange| !exchange.def.name.is_empty())
        .map(TypedExchange)
        .collect()
}
