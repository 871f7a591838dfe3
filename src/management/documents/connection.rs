//! Describes a connection, a channel and a consumer.

use serde_json::{Value, json};

use super::projection::{Document, Fields, rated};
use crate::client::{ChannelReport, ConnectionReport};
use crate::definitions::json::from_table;
use crate::management::RequestContext;
use crate::management::cluster::connections::{Channel, Connection, Consumer};
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS, Reading, Trend, per_second};

impl Document for Connection {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let report = &*self.report;
        let ConnectionReport { peer, login, .. } = report;
        fields.put("name", &*self.name);
        fields.put("node", &*self.node_name);
        fields.put("type", "network");
        fields.put("protocol", "AMQP 0-9-1");
        fields.put("state", report.state.name());
        fields.put("user", &*login.user);
        fields.put("user_who_performed_action", &*login.user);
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
        if let Some(name) = login.client_properties.get("connection_name")
            && let Some(name) = name.as_str()
        {
            fields.put("user_provided_name", name);
        }
        describe_traffic(self, fields);
        describe_tls(report, fields);
    }
}

fn describe_traffic(connection: &Connection, fields: &mut Fields) {
    let now = connection.report.traffic;
    let earlier = connection.earlier.as_ref().map(|earlier| earlier.traffic);
    fields.put("recv_cnt", now.read_count);
    fields.put("send_cnt", now.write_count);
    fields.put_rated(rated!("recv_oct"), now.received_bytes, || {
        let before = earlier.map_or(0, |earlier| earlier.received_bytes);
        per_second(before, now.received_bytes, connection.elapsed)
    });
    fields.put_rated(rated!("send_oct"), now.sent_bytes, || {
        let before = earlier.map_or(0, |earlier| earlier.sent_bytes);
        per_second(before, now.sent_bytes, connection.elapsed)
    });
}

fn describe_tls(report: &ConnectionReport, fields: &mut Fields) {
    let tls = report.peer.tls.as_deref();
    fields.put("ssl", tls.is_some());
    fields.put("ssl_protocol", tls.map(|tls| &*tls.protocol));
    fields.put("ssl_cipher", tls.map(|tls| &*tls.cipher));
    fields.put("ssl_hash", tls.map(|tls| &*tls.hash));
    fields.put("ssl_key_exchange", tls.map(|tls| &*tls.key_exchange));
    let cert = tls.and_then(|tls| tls.certificate.as_ref());
    fields.put("peer_cert_subject", cert.map(|cert| &*cert.subject));
    fields.put("peer_cert_issuer", cert.map(|cert| &*cert.issuer));
    fields.put("peer_cert_validity", cert.map(|cert| &*cert.validity));
}

impl Document for Channel {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let report = self.report();
        let ConnectionReport { peer, login, .. } = &*self.connection.report;
        fields.put("name", &*self.name);
        fields.put("number", report.number);
        fields.put("node", &*self.connection.node_name);
        fields.put("user", &*login.user);
        fields.put("user_who_performed_action", &*login.user);
        fields.put("vhost", &*login.vhost);
        fields.put("state", report.state.name());
        fields.put("confirm", report.confirming);
        fields.put("transactional", report.transactional);
        fields.put("consumer_count", report.consumers.len());
        fields.put("prefetch_count", report.prefetch_count);
        fields.put("global_prefetch_count", report.global_prefetch_count);
        fields.put("messages_unacknowledged", report.unacked_count);
        fields.put("messages_unconfirmed", report.unconfirmed_count);
        fields.put("messages_uncommitted", report.uncommitted_message_count);
        fields.put("acks_uncommitted", report.uncommitted_ack_count);
        fields.put_with("connection_details", || {
            json!({
                "name": self.connection.name,
                "peer_host": peer.remote.ip(),
                "peer_port": peer.remote.port(),
            })
        });
        if fields.wants("message_stats") {
            trend_of(self).describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
        }
    }
}

fn trend_of(channel: &Channel) -> Trend {
    let reading = |report: &ChannelReport| Reading {
        counters: report.counters,
        ..Reading::default()
    };
    let now = reading(channel.report());
    let number = channel.report().number;
    let earlier = channel.connection.earlier.as_deref();
    let before = earlier
        .and_then(|earlier| earlier.channels.iter().find(|old| old.number == number))
        .map(reading);
    // Counters never fall, so a higher one belongs to a closed channel that had the same number.
    let is_same_channel = |before: &Reading| {
        QUEUE_STATS
            .iter()
            .all(|(_, counters)| before.sum(counters) <= now.sum(counters))
    };
    Trend {
        now,
        before: before.filter(is_same_channel).unwrap_or_default(),
        elapsed: channel.connection.elapsed,
        past: None,
    }
}

/// A channel as it is shown alone, with its consumers.
pub(crate) struct ChannelDetails(pub(crate) Channel);

impl Document for ChannelDetails {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        self.0.describe(context, fields);
        describe_consumers(context, &self.0.consumers(), fields);
        // RabbitMQ fills these only if `management.rates_mode` is `detailed`.
        fields.put("publishes", json!([]));
        fields.put("deliveries", json!([]));
    }
}

pub(super) fn describe_consumers(
    context: &RequestContext,
    consumers: &[Consumer],
    fields: &mut Fields,
) {
    fields.put_with("consumer_details", || {
        Value::from_iter(
            consumers
                .iter()
                .map(|consumer| consumer.to_full_json(context)),
        )
    });
}

impl Document for Consumer {
    fn name(&self) -> &str {
        &self.report().tag
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        let report = self.report();
        let timeout_millis = u64::try_from(report.timeout.as_millis()).unwrap_or(u64::MAX);
        fields.put("consumer_tag", report.tag.as_str());
        fields.put_with(
            "queue",
            || json!({ "name": report.queue, "vhost": self.vhost() }),
        );
        fields.put("ack_required", !report.options.no_ack);
        fields.put("exclusive", report.options.exclusive);
        fields.put("active", report.active);
        fields.put("activity_status", activity_status(context, self));
        fields.put("prefetch_count", report.options.prefetch_count);
        fields.put("messages_unacknowledged", report.unacked_count);
        fields.put("consumer_timeout", timeout_millis);
        fields.put_with("arguments", || from_table(&report.arguments));
        fields.put_with("channel_details", || channel_summary(&self.channel));
    }
}

fn activity_status(context: &RequestContext, consumer: &Consumer) -> &'static str {
    let report = consumer.report();
    let vhost = context.catalog.vhost(consumer.vhost());
    let queue = vhost.and_then(|vhost| vhost.queue(&report.queue));
    if !queue.is_some_and(|queue| queue.settings.single_active_consumer) {
        "up"
    } else if report.active {
        "single_active"
    } else {
        "waiting"
    }
}

fn channel_summary(channel: &Channel) -> Value {
    let ConnectionReport { peer, login, .. } = &*channel.connection.report;
    json!({
        "name": channel.name,
        "number": channel.report().number,
        "connection_name": channel.connection.name,
        "node": channel.connection.node_name,
        "user": login.user,
        "peer_host": peer.remote.ip(),
        "peer_port": peer.remote.port(),
    })
}
