//! The shovels and federation links that this node runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::page::{Metric, Object, Page, counter, gauge};
use super::scrape::Scrape;
use crate::bridges::{BridgeKind, Report, State};

pub(super) fn all(mut reports: Vec<Report>, scrape: &Scrape, page: &mut Page) {
    reports.retain(|report| scrape.covers(&report.id.vhost));
    let (shovels, links): (Vec<_>, Vec<_>) = reports
        .iter()
        .partition(|it| it.id.kind == BridgeKind::Shovel);
    count_by_status(
        gauge("rabbitmq_shovel_dynamic", "Shovels by status"),
        &shovels,
        page,
    );
    count_by_status(
        gauge("rabbitmq_federation_links", "Federation links by status"),
        &links,
        page,
    );

    let reports: Arc<[Report]> = reports.into();
    page.levels(
        &reports,
        &[
            (
                gauge("lepus_bridges_down", "Shovels and links that have failed"),
                |it| matches!(it.state, State::Failed(_)).into(),
            ),
            (
                gauge(
                    "lepus_bridges_blocked",
                    "Shovels and links whose destination takes nothing",
                ),
                |it| matches!(it.state, State::Blocked(_)).into(),
            ),
            (
                gauge(
                    "lepus_bridge_messages_pending",
                    "Messages taken and not yet acked",
                ),
                |it| it.pending_count,
            ),
        ],
    );
    let forwarded = counter(
        "lepus_bridge_messages_forwarded_total",
        "Publishes, repeats included",
    );
    page.per_object(forwarded, &reports, |report| Some(report.forwarded_count));
}

fn count_by_status(metric: Metric, reports: &[&Report], page: &mut Page) {
    let mut counts = BTreeMap::from([("running", 0)]);
    for report in reports {
        *counts.entry(report.state.name(report.id.kind)).or_default() += 1;
    }
    let mut series = page.metric(metric);
    for (status, count) in counts {
        series.add(&[("status", status)], count);
    }
}

impl Object for Report {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        let id = &self.id;
        [
            ("vhost", &*id.vhost),
            ("type", id.kind.name()),
            ("name", &*id.name),
            ("resource", &*id.resource),
            ("upstream_resource", &*id.upstream_resource),
        ]
    }
}
