//! Lists connections, channels and consumers, and closes connections.
//!
//! Users see and close their own connections. A monitor sees everybody's, and an administrator may
//! close them. Consumers are visible to whoever may enter their vhost.

use crate::audit::{Fact, ObjectKind};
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
pub(crate) async fn list(context: &RequestContext, filter: Filter<'_>) -> Result<Vec<Connection>> {
    if let Some(vhost) = filter.vhost {
        context.monitored_vhost(vhost)?;
    }
    if let Some(user) = filter.user {
        require_watcher_of(context, user)?;
    }
    let mut connections = connections::all(context).await;
    connections.retain(|connection| {
        context.caller.may_view_connections_of(connection.user())
            && filter.vhost.is_none_or(|vhost| connection.vhost() == vhost)
            && filter.user.is_none_or(|user| connection.user() == user)
    });
    Ok(connections)
}

pub(crate) async fn find(context: &RequestContext, name: &str) -> Result<Connection> {
    let connection = connections::all(context)
        .await
        .into_iter()
        .find(|connection| *connection.name == *name)
        .ok_or_else(Error::not_found)?;
    require_watcher_of(context, connection.user())?;
    Ok(connection)
}

pub(crate) async fn channels(context: &RequestContext, filter: Filter<'_>) -> Result<Vec<Channel>> {
    let connections = list(context, filter).await?;
    Ok(connections.iter().flat_map(Connection::channels).collect())
}

/// A channel's name is that of its connection, followed by its number in brackets.
pub(crate) async fn find_channel(context: &RequestContext, name: &str) -> Result<ChannelDetails> {
    let (connection_name, _) = name.rsplit_once(" (").ok_or_else(Error::not_found)?;
    let channels = find(context, connection_name).await?.channels();
    let channel = channels.into_iter().find(|channel| *channel.name == *name);
    channel.map(ChannelDetails).ok_or_else(Error::not_found)
}

/// The consumers of one vhost, or of all that the caller may enter.
pub(crate) async fn consumers(
    context: &RequestContext,
    vhost: Option<&str>,
) -> Result<Vec<Consumer>> {
    if let Some(vhost) = vhost {
        context.vhost(vhost)?;
    }
    let connections = connections::all(context).await;
    let consumers = connections
        .iter()
        .filter(|connection| context.caller.may_view_vhost(connection.vhost()))
        .filter(|connection| vhost.is_none_or(|vhost| connection.vhost() == vhost))
        .flat_map(Connection::channels)
        .flat_map(|channel| channel.consumers());
    Ok(consumers.collect())
}

pub(crate) async fn close(
    context: &RequestContext,
    name: &str,
    reason: Option<&str>,
) -> Result<()> {
    let connection = find(context, name).await?;
    require_closer_of(context, connection.user())?;
    send_close(context, &connection, reason).await
}

pub(crate) async fn close_all_of_user(
    context: &RequestContext,
    user: &str,
    reason: Option<&str>,
) -> Result<()> {
    require_closer_of(context, user)?;
    let filter = Filter {
        vhost: None,
        user: Some(user),
    };
    for connection in list(context, filter).await? {
        send_close(context, &connection, reason).await?;
    }
    Ok(())
}

async fn send_close(
    context: &RequestContext,
    connection: &Connection,
    reason: Option<&str>,
) -> Result<()> {
    let reason = reason.unwrap_or(DEFAULT_CLOSE_REASON);
    let request = Request::CloseConnection {
        connection: connection.report.id,
        reason: reason.into(),
    };
    if rpc::ask(&context.state, connection.node, request)
        .await
        .is_none()
    {
        let node = &connection.node_name;
        return Err(Error::unavailable(format!("node '{node}' does not answer")));
    }
    let channels = connection.report.channels.iter();
    let fact = Fact::new(
        "connection.forced",
        ObjectKind::Connection,
        &connection.name,
    )
    .in_vhost(connection.vhost())
    .also_about(ObjectKind::User, connection.user())
    .with("user", connection.user())
    .with("reason", reason)
    .affecting(channels.map(|channel| channel.unacked_count).sum());
    context.record(fact);
    Ok(())
}

fn require_watcher_of(context: &RequestContext, user: &str) -> Result<()> {
    if context.caller.may_view_connections_of(user) {
        return Ok(());
    }
    context.caller.require(UserTag::Monitoring)
}

fn require_closer_of(context: &RequestContext, user: &str) -> Result<()> {
    if *context.caller.name() == *user {
        return Ok(());
    }
    context.caller.require(UserTag::Administrator)
}
