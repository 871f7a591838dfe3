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
            .delay_queue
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
            .delay_queue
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
    page.each(metric, &typed(scrape), |Typed(exchange)| {
        Some(exchange.def.bindings().len())
    });
}

pub(crate) fn names(scrape: &Scrape, page: &mut Page) {
    page.each(
        gauge("rabbitmq_cluster_exchange_name", "1 for each exchange"),
        &typed(scrape),
        |_| Some(1),
    );
}

pub(crate) fn vhosts(scrape: &Scrape, page: &mut Page) {
    let mut series = page.metric(gauge(
        "rabbitmq_cluster_vhost_status",
        "1 for each vhost that is running",
    ));
    scrape
        .vhosts()
        .for_each(|vhost| series.add(&[("vhost", &vhost.name)], 1));
}

struct Typed(PlacedExchange);

impl Object for Typed {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        self.0
            .labels()
            .into_iter()
            .chain([("type", &*self.0.def.kind)])
    }
}

/// All but the default exchanges, as RabbitMQ lists them.
fn typed(scrape: &Scrape) -> Arc<[Typed]> {
    scrape
        .exchanges()
        .filter(|exchange| !exchange.def.name.is_empty())
        .map(Typed)
        .collect()
}
