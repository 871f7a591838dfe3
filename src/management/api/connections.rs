//! Connections, channels and consumers.

use serde_json::Value;

use super::request::{self, ApiRequest, Reply};
use crate::management::clients::{Connection, Consumer};
use crate::management::projection::{Columns, Document};
use crate::management::{Error, Result, UserTag};

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list(scope(&call).await?)
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    call.show(Some(named(&call, call.part("name")).await?))
}

pub(crate) async fn close(call: ApiRequest) -> Reply {
    call.close_connection(&named(&call, call.part("name")).await?, &reason(&call))
        .await?;
    request::no_content()
}

pub(crate) async fn close_all_of_user(call: ApiRequest) -> Reply {
    if *call.caller.name() != *call.part("user") {
        call.caller.require(UserTag::Administrator)?;
    }
    for connection in scope(&call).await? {
        call.close_connection(&connection, &reason(&call)).await?;
    }
    request::no_content()
}

pub(crate) async fn channels(call: ApiRequest) -> Reply {
    call.list(scope(&call).await?.iter().flat_map(Connection::channels))
}

pub(crate) async fn channels_of_connection(call: ApiRequest) -> Reply {
    call.list(named(&call, call.part("name")).await?.channels())
}

pub(crate) async fn channel(call: ApiRequest) -> Reply {
    let (connection, _) = call
        .part("name")
        .rsplit_once(" (")
        .ok_or_else(Error::not_found)?;
    let channels = named(&call, connection).await?.channels();
    let channel = channels
        .iter()
        .find(|channel| *channel.name == *call.part("name"))
        .ok_or_else(Error::not_found)?;
    call.show(Some(with_consumers(&call, channel, &channel.consumers())?))
}

pub(crate) async fn consumers(call: ApiRequest) -> Reply {
    call.scope()?;
    let in_scope = |consumer: &Consumer| {
        call.optional_part("vhost")
            .is_none_or(|vhost| consumer.vhost() == vhost)
    };
    call.list(call.consumers().await.into_iter().filter(in_scope))
}

/// A queue or channel as it is shown alone.
pub(super) fn with_consumers(
    call: &ApiRequest,
    subject: &impl Document,
    consumers: &[Consumer],
) -> Result<Value> {
    let mut document = subject.to_json(call, Columns::ALL, !call.query_flag("disable_stats")?);
    document["consumer_details"] = consumers
        .iter()
        .map(|consumer| consumer.to_json(call, Columns::ALL, true))
        .collect();
    Ok(document)
}

/// Those that the caller may see, narrowed by any vhost or user in the path.
async fn scope(call: &ApiRequest) -> Result<Vec<Connection>> {
    let (vhost, user) = (call.optional_part("vhost"), call.optional_part("user"));
    if let Some(vhost) = vhost
        .filter(|vhost| call.catalog.vhost(vhost).is_none() || !call.caller.is(UserTag::Monitoring))
    {
        call.vhost(vhost)?;
    }
    if user.is_some_and(|user| !call.caller.may_watch(user)) {
        call.caller.require(UserTag::Monitoring)?;
    }
    let mut connections = call.connections().await;
    connections.retain(|Connection { report, .. }| {
        vhost.is_none_or(|vhost| *report.login.vhost == *vhost)
            && user.is_none_or(|user| *report.login.user == *user)
    });
    Ok(connections)
}

async fn named(call: &ApiRequest, name: &str) -> Result<Connection> {
    let found = call
        .all_connections()
        .await
        .into_iter()
        .find(|connection| *connection.name == *name);
    let connection = found.ok_or_else(Error::not_found)?;
    if !call.caller.may_watch(&connection.report.login.user) {
        call.caller.require(UserTag::Monitoring)?;
    }
    Ok(connection)
}

fn reason(call: &ApiRequest) -> String {
    let given = call
        .headers
        .get("x-reason")
        .map(|reason| String::from_utf8_lossy(reason.as_bytes()));
    given.map_or_else(|| "Closed via management plugin".into(), String::from)
}
