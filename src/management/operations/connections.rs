//! Lists connections, channels and consumers, and closes connections.
//!
//! Users see and close their own connections. A monitor sees everybody's, and an administrator may
//! close them. Consumers are visible to whoever may enter their vhost.

use crate::management::cluster::connections::{self, Channel, Connection, Consumer};
use crate::management::cluster::rpc::{self, Request};
use crate::management::documents::connection::ChannelDetails;
use crate::management::{Error, RequestContext, Result, UserTag};

/// What a client is told if the caller gives no reason. These are RabbitMQ's words.
const DEFAULT_CLOSE_REASON: &str = "Closed via management plugin";

/// Narrows a listing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Filter<'a> {
    pub(crate) vhost: Option<&'a str>,
    pub(crate) user: Option<&'a str>,
}

/// The connections that the caller may see, oldest first.
pub(crate) async fn list(cx: &RequestContext, filter: Filter<'_>) -> Result<Vec<Connection>> {
    if let Some(vhost) = filter.vhost {
        cx.monitored_vhost(vhost)?;
    }
    if let Some(user) = filter.user {
        require_watcher_of(cx, user)?;
    }
    let mut connections = connections::all(cx).await;
    connections.retain(|connection| {
        cx.caller.may_view_connections_of(connection.user())
            && filter.vhost.is_none_or(|vhost| connection.vhost() == vhost)
            && filter.user.is_none_or(|user| connection.user() == user)
    });
    Ok(connections)
}

pub(crate) async fn find(cx: &RequestContext, name: &str) -> Result<Connection> {
    let connection = connections::all(cx)
        .await
        .into_iter()
        .find(|connection| *connection.name == *name)
        .ok_or_else(Error::not_found)?;
    require_watcher_of(cx, connection.user())?;
    Ok(connection)
}

pub(crate) async fn channels(cx: &RequestContext, filter: Filter<'_>) -> Result<Vec<Channel>> {
    let connections = list(cx, filter).await?;
    Ok(connections.iter().flat_map(Connection::channels).collect())
}

/// A channel's name is that of its connection, followed by its number in brackets.
pub(crate) async fn find_channel(cx: &RequestContext, name: &str) -> Result<ChannelDetails> {
    let (connection_name, _) = name.rsplit_once(" (").ok_or_else(Error::not_found)?;
    let channels = find(cx, connection_name).await?.channels();
    let channel = channels.into_iter().find(|channel| *channel.name == *name);
    channel.map(ChannelDetails).ok_or_else(Error::not_found)
}

/// The consumers of one vhost, or of all that the caller may enter.
pub(crate) async fn consumers(cx: &RequestContext, vhost: Option<&str>) -> Result<Vec<Consumer>> {
    if let Some(vhost) = vhost {
        cx.vhost(vhost)?;
    }
    let connections = connections::all(cx).await;
    let consumers = connections
        .iter()
        .filter(|connection| cx.caller.may_view_vhost(connection.vhost()))
        .filter(|connection| vhost.is_none_or(|vhost| connection.vhost() == vhost))
        .flat_map(Connection::channels)
        .flat_map(|channel| channel.consumers());
    Ok(consumers.collect())
}

pub(crate) async fn close(cx: &RequestContext, name: &str, reason: Option<&str>) -> Result<()> {
    let connection = find(cx, name).await?;
    require_closer_of(cx, connection.user())?;
    send_close(cx, &connection, reason).await
}

pub(crate) async fn close_all_of_user(
    cx: &RequestContext,
    user: &str,
    reason: Option<&str>,
) -> Result<()> {
    require_closer_of(cx, user)?;
    let filter = Filter {
        vhost: None,
        user: Some(user),
    };
    for connection in list(cx, filter).await? {
        send_close(cx, &connection, reason).await?;
    }
    Ok(())
}

async fn send_close(
    cx: &RequestContext,
    connection: &Connection,
    reason: Option<&str>,
) -> Result<()> {
    let request = Request::CloseConnection {
        connection: connection.report.id,
        reason: reason.unwrap_or(DEFAULT_CLOSE_REASON).into(),
    };
    match rpc::ask(&cx.state, connection.node, request).await {
        Some(_) => Ok(()),
        None => Err(Error::unavailable(format!(
            "node '{}' does not answer",
            connection.node_name
        ))),
    }
}

fn require_watcher_of(cx: &RequestContext, user: &str) -> Result<()> {
    if cx.caller.may_view_connections_of(user) {
        return Ok(());
    }
    cx.caller.require(UserTag::Monitoring)
}

fn require_closer_of(cx: &RequestContext, user: &str) -> Result<()> {
    if *cx.caller.name() == *user {
        return Ok(());
    }
    cx.caller.require(UserTag::Administrator)
}
