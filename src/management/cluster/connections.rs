//! Collects the connections, channels and consumers of all nodes, by asking their shards.
//!
//! Nothing may sample them in the background, since that would wake every shard of an idle broker.
//! So a rate is measured from an earlier listing, or else from when the connection opened.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use super::rpc::{self, Request, Response};
use crate::base::{ConnectionId, Name, NodeId};
use crate::client::{ChannelReport, ConnectionReport, ConsumerReport};
use crate::cluster::Member;
use crate::management::RequestContext;
use crate::management::rates::sample_period;

const LISTING_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) name: Arc<str>,
    pub(crate) node: NodeId,
    pub(crate) node_name: Name,
    pub(crate) report: Arc<ConnectionReport>,
    /// The report that rates are measured from. `None` if no earlier listing has the connection.
    pub(crate) earlier: Option<Arc<ConnectionReport>>,
    /// The time since `earlier`, or else since the connection opened.
    pub(crate) elapsed: Duration,
}

#[derive(Clone)]
pub(crate) struct Channel {
    pub(crate) name: Arc<str>,
    pub(crate) connection: Connection,
    /// Into the channels of the connection's report.
    index: usize,
}

pub(crate) struct Consumer {
    pub(crate) channel: Channel,
    /// Into the consumers of the channel's report.
    index: usize,
}

/// Earlier listings of the connections, kept to measure rates from.
#[derive(Default)]
pub(crate) struct Listings(Mutex<LastTwo>);

/// They are at least a sample period apart, so a rate measured from `older` covers a whole period
/// however often the connections are listed.
#[derive(Default)]
struct LastTwo {
    older: Option<Arc<Listing>>,
    newer: Option<Arc<Listing>>,
}

struct Listing {
    taken_at: Instant,
    reports: foldhash::HashMap<(NodeId, ConnectionId), Arc<ConnectionReport>>,
}

/// The connections of every user, oldest first.
pub(crate) async fn all(context: &RequestContext) -> Vec<Connection> {
    let mut reports = Vec::new();
    for (node, response) in rpc::ask_all(context, Request::ListConnections).await {
        if let Response::Connections(open) = response {
            reports.extend(open.into_iter().map(|report| (node, Arc::new(report))));
        }
    }
    reports.sort_unstable_by_key(|(_, report)| (report.connected_at, report.id));
    let period = sample_period(context.config());
    let baseline = context.state.listings.advance(&reports, period);
    let now = SystemTime::now();
    reports
        .into_iter()
        .map(|(node, report)| Connection::new(node, report, baseline.as_deref(), now))
        .collect()
}

impl Listings {
    /// Keeps `reports` if the last listing is a `period` old. Returns the listing to measure from.
    fn advance(
        &self,
        reports: &[(&Member, Arc<ConnectionReport>)],
        period: Duration,
    ) -> Option<Arc<Listing>> {
        let mut kept = self.0.lock().expect("a panic ends the process");
        let is_recent = |listing: &Arc<Listing>| listing.taken_at.elapsed() < period;
        if !kept.newer.as_ref().is_some_and(is_recent) {
            let listing = Listing {
                taken_at: Instant::now(),
                reports: reports
                    .iter()
                    .map(|(node, report)| ((node.id, report.id), report.clone()))
                    .collect(),
            };
            kept.older = kept.newer.replace(Arc::new(listing));
        }
        kept.older.clone()
    }

    /// Frees the listings once nobody lists connections any more.
    pub(crate) fn forget_old(&self) {
        let mut kept = self.0.lock().expect("a panic ends the process");
        let is_old = |listing: &mut Arc<Listing>| listing.taken_at.elapsed() > LISTING_LIFETIME;
        kept.older.take_if(is_old);
        kept.newer.take_if(is_old);
    }
}

impl Connection {
    fn new(
        node: &Member,
        report: Arc<ConnectionReport>,
        baseline: Option<&Listing>,
        now: SystemTime,
    ) -> Self {
        let opened_at = SystemTime::UNIX_EPOCH + Duration::from_millis(report.connected_at.0);
        let mut elapsed = now.duration_since(opened_at).unwrap_or_default();
        let mut earlier = None;
        if let Some(baseline) = baseline
            && let Some(earlier_report) = baseline.reports.get(&(node.id, report.id))
        {
            elapsed = baseline.taken_at.elapsed();
            earlier = Some(earlier_report.clone());
        }
        Self {
            name: report.peer.to_string().into(),
            node: node.id,
            node_name: node.name.clone(),
            report,
            earlier,
            elapsed,
        }
    }

    pub(crate) fn user(&self) -> &str {
        &self.report.login.user
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.report.login.vhost
    }

    pub(crate) fn channels(&self) -> Vec<Channel> {
        let reports = self.report.channels.iter().enumerate();
        reports
            .map(|(index, report)| Channel {
                name: format!("{} ({})", self.name, report.number).into(),
                connection: self.clone(),
                index,
            })
            .collect()
    }
}

impl Channel {
    pub(crate) fn report(&self) -> &ChannelReport {
        &self.connection.report.channels[self.index]
    }

    pub(crate) fn consumers(&self) -> Vec<Consumer> {
        (0..self.report().consumers.len())
            .map(|index| Consumer {
                channel: self.clone(),
                index,
            })
            .collect()
    }
}

impl Consumer {
    pub(crate) fn report(&self) -> &ConsumerReport {
        &self.channel.report().consumers[self.index]
    }

    pub(crate) fn vhost(&self) -> &str {
        self.channel.connection.vhost()
    }
}
