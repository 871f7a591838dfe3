//! Connections, channels and consumers, from the reports that the shards of all nodes give when asked.
//!
//! Nothing samples them in the background, which would wake every shard of an idle broker. Their rates run from an
//! earlier listing, or else from when the connection opened.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::projection::{Document, Fields, rated};
use super::rates::{PUBLISHER_STATS, QUEUE_STATS, Reading, Trend, per_second, sample_period};
use super::rpc::{Answer, Question};
use super::{Error, RequestContext, Result, UserTag};
use crate::base::{ConnectionId, Name, NodeId};
use crate::client::{ChannelReport, ConnectionReport, ConsumerReport};
use crate::cluster::Member;
use crate::definitions::json::from_table;

const LISTING_KEPT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) name: Arc<str>,
    pub(crate) report: Arc<ConnectionReport>,
    node: NodeId,
    node_name: Name,
    earlier: Option<Arc<ConnectionReport>>,
    elapsed: Duration,
}

#[derive(Clone)]
pub(crate) struct Channel {
    pub(crate) name: Arc<str>,
    pub(crate) connection: Connection,
    index: usize,
}

pub(crate) struct Consumer {
    pub(crate) channel: Channel,
    index: usize,
}

/// The last two listings that were an interval apart, the older first.
#[derive(Default)]
pub(crate) struct Listings(Mutex<[Option<Arc<Listing>>; 2]>);

struct Listing {
    taken_at: Instant,
    reports: foldhash::HashMap<(NodeId, ConnectionId), Arc<ConnectionReport>>,
}

impl Listings {
    /// Notes a listing if one is due, and returns the one to compare it with.
    fn advance(
        &self,
        reports: &[(&Member, Arc<ConnectionReport>)],
        period: Duration,
    ) -> Option<Arc<Listing>> {
        let [older, newer] = &mut *self.0.lock().ok()?;
        if newer
            .as_ref()
            .is_none_or(|newer| newer.taken_at.elapsed() >= period)
        {
            let reports = reports
                .iter()
                .map(|(node, report)| ((node.id, report.id), report.clone()))
                .collect();
            *older = newer.replace(Arc::new(Listing {
                taken_at: Instant::now(),
                reports,
            }));
        }
        older.clone()
    }

    pub(super) fn forget_old(&self) {
        for listing in self
            .0
            .lock()
            .iter_mut()
            .flat_map(|listings| listings.iter_mut())
        {
            listing.take_if(|listing| listing.taken_at.elapsed() > LISTING_KEPT);
        }
    }
}

impl RequestContext {
    /// Everybody's, oldest first. Whoever shows them must ask the caller's `may_watch` or `may_enter`.
    pub(super) async fn all_connections(&self) -> Vec<Connection> {
        let mut reports = Vec::new();
        for (node, answer) in self.ask_all(Question::Connections).await {
            if let Answer::Connections(open) = answer {
                reports.extend(open.into_iter().map(|report| (node, Arc::new(report))));
            }
        }
        reports.sort_unstable_by_key(|(_, report)| (report.connected_at, report.id));
        let listing = self
            .context
            .listings
            .advance(&reports, sample_period(self.context.config()));
        let now = SystemTime::now();
        let connection = |(node, report): (&Member, Arc<ConnectionReport>)| {
            let earlier = listing.as_ref().and_then(|listing| {
                Some((
                    listing.reports.get(&(node.id, report.id))?.clone(),
                    listing.taken_at.elapsed(),
                ))
            });
            let age = now.duration_since(
                SystemTime::UNIX_EPOCH + Duration::from_millis(report.connected_at.0),
            );
            let (earlier, elapsed) = earlier.unzip();
            Connection {
                name: report.peer.to_string().into(),
                report,
                node: node.id,
                node_name: node.name.clone(),
                earlier,
                elapsed: elapsed.or(age.ok()).unwrap_or_default(),
            }
        };
        reports.into_iter().map(connection).collect()
    }

    /// The caller's own or, for a monitor, everybody's.
    pub(crate) async fn connections(&self) -> Vec<Connection> {
        let mut connections = self.all_connections().await;
        connections.retain(|connection| self.caller.may_watch(&connection.report.login.user));
        connections
    }

    /// Those in the vhosts that the caller may enter.
    pub(crate) async fn consumers(&self) -> Vec<Consumer> {
        let connections = self.all_connections().await;
        let visible = connections
            .iter()
            .filter(|connection| self.caller.may_enter(&connection.report.login.vhost));
        visible
            .flat_map(Connection::channels)
            .flat_map(|channel| channel.consumers())
            .collect()
    }

    /// Anybody may close its own connections, and an administrator any.
    pub(crate) async fn close_connection(
        &self,
        connection: &Connection,
        reason: &str,
    ) -> Result<()> {
        if self.caller.name() != connection.report.login.user {
            self.caller.require(UserTag::Administrator)?;
        }
        let close = Question::Close {
            connection: connection.report.id,
            reason: reason.into(),
        };
        let silent =
            || Error::unavailable(format!("node '{}' does not answer", connection.node_name));
        self.ask(connection.node, close)
            .await
            .map(drop)
            .ok_or_else(silent)
    }
}

impl Connection {
    pub(crate) fn channels(&self) -> Vec<Channel> {
        let channel = |(index, report): (usize, &ChannelReport)| Channel {
            name: format!("{} ({})", self.name, report.number).into(),
            connection: self.clone(),
            index,
        };
        self.report
            .channels
            .iter()
            .enumerate()
            .map(channel)
            .collect()
    }

    fn describe_tls(&self, fields: &mut Fields) {
        let tls = self.report.peer.tls.as_deref();
        let certificate = tls.and_then(|tls| tls.certificate.as_ref());
        fields.put("ssl", tls.is_some());
        fields.put("ssl_protocol", tls.map(|tls| &*tls.protocol));
        fields.put("ssl_cipher", tls.map(|tls| &*tls.cipher));
        fields.put("ssl_hash", tls.map(|tls| &*tls.hash));
        fields.put("ssl_key_exchange", tls.map(|tls| &*tls.key_exchange));
        fields.put(
            "peer_cert_subject",
            certificate.map(|certificate| certificate.subject.as_str()),
        );
        fields.put(
            "peer_cert_issuer",
            certificate.map(|certificate| certificate.issuer.as_str()),
        );
        fields.put(
            "peer_cert_validity",
            certificate.map(|certificate| certificate.validity.as_str()),
        );
    }
}

impl Document for Connection {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let report @ ConnectionReport { peer, login, .. } = &*self.report;
        fields.put("name", &*self.name);
        fields.put("node", &*self.node_name);
        fields.put("type", "network");
        fields.put("protocol", "AMQP 0-9-1");
        fields.put("state", report.state.name());
        fields.put("user", &*login.user);
        fields.put("vhost", &*login.vhost);
        fields.put("auth_mechanism", login.mechanism.name());
        fields.put_with("host", || peer.local.ip().to_string());
        fields.put("port", peer.local.port());
        fields.put_with("peer_host", || peer.remote.ip().to_string());
        fields.put("peer_port", peer.remote.port());
        fields.put("connected_at", report.connected_at.0);
        fields.put("timeout", login.tuning.heartbeat_seconds);
        fields.put("frame_max", login.tuning.frame_max);
        fields.put("channel_max", login.tuning.channel_max);
        fields.put("channels", report.channels.len());
        fields.put("send_pend", report.unsent_bytes);
        fields.put_with("client_properties", || from_table(&login.client_properties));
        if let Some(name) = login
            .client_properties
            .get("connection_name")
            .and_then(|name| name.as_str())
        {
            fields.put("user_provided_name", name);
        }
        let (received, sent) = self.earlier.as_ref().map_or((0, 0), |earlier| {
            (earlier.received_bytes, earlier.sent_bytes)
        });
        fields.put_rated(rated!("recv_oct"), report.received_bytes, || {
            per_second(received, report.received_bytes, self.elapsed)
        });
        fields.put_rated(rated!("send_oct"), report.sent_bytes, || {
            per_second(sent, report.sent_bytes, self.elapsed)
        });
        self.describe_tls(fields);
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

    pub(crate) fn trend(&self) -> Trend {
        let reading = |report: &ChannelReport| Reading {
            tally: report.tally,
            ..Reading::default()
        };
        let now = reading(self.report());
        let mut earlier = self
            .connection
            .earlier
            .iter()
            .flat_map(|earlier| &earlier.channels);
        let before = earlier
            .find(|earlier| earlier.number == self.report().number)
            .map(reading);
        // Counts that fell belong to another channel that had this number.
        let rose = |before: &Reading| {
            QUEUE_STATS
                .iter()
                .all(|(_, counters)| before.sum(counters) <= now.sum(counters))
        };
        Trend {
            now,
            before: before.filter(rose).unwrap_or_default(),
            elapsed: self.connection.elapsed,
        }
    }

    fn details(&self) -> Value {
        let ConnectionReport { peer, login, .. } = &*self.connection.report;
        json!({
            "name": self.name,
            "number": self.report().number,
            "connection_name": self.connection.name,
            "node": self.connection.node_name,
            "user": login.user,
            "peer_host": peer.remote.ip(),
            "peer_port": peer.remote.port(),
        })
    }
}

impl Document for Channel {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let (report, ConnectionReport { peer, login, .. }) =
            (self.report(), &*self.connection.report);
        fields.put("name", &*self.name);
        fields.put("number", report.number);
        fields.put("node", &*self.connection.node_name);
        fields.put("user", &*login.user);
        fields.put("vhost", &*login.vhost);
        fields.put("state", report.state.name());
        fields.put("confirm", report.confirming);
        fields.put("transactional", report.transactional);
        fields.put("consumer_count", report.consumers.len());
        fields.put("prefetch_count", report.prefetch_count);
        fields.put("global_prefetch_count", report.shared_prefetch_count);
        fields.put("messages_unacknowledged", report.unacked_count);
        fields.put("messages_unconfirmed", report.unconfirmed_count);
        fields.put("messages_uncommitted", report.uncommitted_message_count);
        fields.put("acks_uncommitted", report.uncommitted_ack_count);
        fields.put_with(
            "connection_details",
            || json!({ "name": self.connection.name, "peer_host": peer.remote.ip(), "peer_port": peer.remote.port() }),
        );
        if fields.wants("message_stats") {
            self.trend()
                .describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
        }
    }
}

impl Consumer {
    pub(crate) fn report(&self) -> &ConsumerReport {
        &self.channel.report().consumers[self.index]
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.channel.connection.report.login.vhost
    }
}

impl Document for Consumer {
    fn name(&self) -> &str {
        &self.report().tag
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        let report = self.report();
        let queue = actor
            .catalog
            .vhost(self.vhost())
            .and_then(|vhost| vhost.queue(&report.queue));
        let status = match (
            queue.is_some_and(|queue| queue.settings.single_active_consumer),
            report.active,
        ) {
            (false, _) => "up",
            (true, true) => "single_active",
            (true, false) => "waiting",
        };
        fields.put("consumer_tag", report.tag.as_str());
        fields.put_with(
            "queue",
            || json!({ "name": report.queue, "vhost": self.vhost() }),
        );
        fields.put("ack_required", !report.options.no_ack);
        fields.put("exclusive", report.options.exclusive);
        fields.put("active", report.active);
        fields.put("activity_status", status);
        fields.put("prefetch_count", report.options.prefetch_count);
        fields.put("messages_unacknowledged", report.unacked_count);
        fields.put(
            "consumer_timeout",
            u64::try_from(report.timeout.as_millis()).unwrap_or(u64::MAX),
        );
        fields.put_with("arguments", || from_table(&report.arguments));
        fields.put_with("channel_details", || self.channel.details());
    }
}
