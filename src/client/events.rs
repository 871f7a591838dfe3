//! The events about logins, connections, channels and consumers, with RabbitMQ's keys and headers.
//! Each is put together only if something is bound to the event exchange.

use super::{ClientContext, ClientSession, Login, Peer, ShardContext};
use crate::audit::{ACTOR_HEADER, Audit, Output};
use crate::base::{ChannelId, ConnectionId};
use crate::config::Mechanism;
use crate::message::{ConsumerOptions, Table};

impl ShardContext {
    pub(super) fn announce_login(
        &mut self,
        is_accepted: bool,
        user: &str,
        mechanism: Mechanism,
        peer: &Peer,
    ) {
        let key = if is_accepted {
            "user.authentication.success"
        } else {
            "user.authentication.failure"
        };
        self.announce(key, |_| {
            let mut headers = peer_headers(peer);
            headers.insert("name", user.into());
            headers.insert("connection_name", peer.to_string().into());
            headers.insert("connection_type", "network".into());
            headers.insert("auth_mechanism", mechanism.name().into());
            headers
        });
    }

    /// `key` is `connection.created` or `connection.closed`.
    pub(crate) fn announce_connection(
        &mut self,
        key: &str,
        session: &ClientSession,
        peer: &Peer,
        login: &Login,
    ) {
        self.announce(key, |audit| {
            let mut headers = peer_headers(peer);
            add_session_headers(&mut headers, session);
            headers.insert("pid", connection_pid(audit, session.id).into());
            headers.insert("name", (&*session.name).into());
            headers.insert("node", (&*audit.node_name).into());
            headers.insert("auth_mechanism", login.mechanism.name().into());
            headers.insert("connected_at", session.connected_at.0.cast_signed().into());
            headers.insert("client_properties", login.client_properties.clone().into());
            if let Some(name) = login.client_properties.get("connection_name") {
                headers.insert("user_provided_name", name.clone());
            }
            headers
        });
    }

    fn announce(&mut self, key: &str, headers: impl FnOnce(&Audit) -> Table) {
        let audit = &self.server.audit;
        let mut output = Output {
            catalog: &self.catalog,
            outbox: &mut self.outbox,
            now: self.now.wall,
        };
        audit.announce(key, &mut output, || headers(audit));
    }
}

impl ClientContext<'_> {
    /// `key` is `channel.created` or `channel.closed`.
    pub(crate) fn announce_channel(&mut self, key: &str, channel: ChannelId) {
        self.announce(key, |audit, session| {
            Table::from([
                ("pid", channel_pid(audit, session.id, channel).into()),
                (
                    "name",
                    format!("{} ({})", session.name, channel.number).into(),
                ),
                ("connection", connection_pid(audit, session.id).into()),
                ("number", i32::from(channel.number).into()),
            ])
        });
    }

    /// `key` is `consumer.created` or `consumer.deleted`.
    pub(super) fn announce_consumer(
        &mut self,
        key: &str,
        channel: ChannelId,
        queue: &str,
        tag: &[u8],
        options: ConsumerOptions,
    ) {
        self.announce(key, |audit, session| {
            Table::from([
                ("queue", queue.into()),
                ("consumer_tag", tag.into()),
                ("channel", channel_pid(audit, session.id, channel).into()),
                ("ack_required", (!options.no_ack).into()),
                ("exclusive", options.exclusive.into()),
                ("prefetch_count", i32::from(options.prefetch_count).into()),
            ])
        });
    }

    fn announce(&mut self, key: &str, headers: impl FnOnce(&Audit, &ClientSession) -> Table) {
        let audit = &self.server.audit;
        let mut output = Output {
            catalog: self.catalog,
            outbox: self.outbox,
            now: self.wall_time,
        };
        audit.announce(key, &mut output, || {
            let mut headers = headers(audit, self.session);
            add_session_headers(&mut headers, self.session);
            headers
        });
    }
}

fn peer_headers(peer: &Peer) -> Table {
    Table::from([
        ("protocol", "AMQP 0-9-1".into()),
        ("host", peer.local.ip().to_string().into()),
        ("port", i32::from(peer.local.port()).into()),
        ("peer_host", peer.remote.ip().to_string().into()),
        ("peer_port", i32::from(peer.remote.port()).into()),
        ("ssl", peer.tls.is_some().into()),
    ])
}

fn add_session_headers(headers: &mut Table, session: &ClientSession) {
    headers.insert("vhost", (&**session.vhost()).into());
    headers.insert("user", (&**session.user()).into());
    headers.insert(ACTOR_HEADER, (&**session.user()).into());
}

/// Listeners match the events of one connection by this, which in RabbitMQ is an Erlang process id.
fn connection_pid(audit: &Audit, id: ConnectionId) -> String {
    format!("<{}.{}.{}.0>", audit.node_name, id.shard.0, id.serial)
}

fn channel_pid(audit: &Audit, id: ConnectionId, channel: ChannelId) -> String {
    let node = &audit.node_name;
    format!("<{node}.{}.{}.{}>", id.shard.0, id.serial, channel.opening)
}
