//! Follows the messages that are published to an exchange or delivered from a queue, on all nodes.
//!
//! It needs the permissions that it would take to get the same messages over AMQP. They are checked
//! again at each look, and only the user who started a follow may look at it.

use std::sync::Arc;
use std::time::Duration;

use crate::audit::{Fact, Follow, Followed, HeaderFilter, ObjectKind, Sighted, Watch};
use crate::auth::{Permission, Resource};
use crate::base::Name;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::cluster::rpc::{self, Request, Response};
use crate::management::operations::exchanges::resolve_alias;
use crate::management::{Error, RequestContext, Result, UserTag};

const DEFAULT_SECONDS: u64 = 60;
const MAX_SECONDS: u64 = 900;
const MAX_FILTER_BYTES: usize = 1024;

/// What a follow has seen so far.
pub(crate) struct Sightings {
    pub(crate) watch: Watch,
    pub(crate) is_running: bool,
    /// How many messages have matched. Each node keeps only its latest.
    pub(crate) matched_count: u64,
    /// Oldest first, each with the name of the node that has seen it.
    pub(crate) latest: Vec<(Name, Sighted)>,
}

/// Reads `exchange` or `queue`, and `routing_key`, `header` and `seconds`. Returns the follow's id.
pub(crate) async fn start(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    fields: &Object,
) -> Result<String> {
    let watch = parse_watch(context, vhost, fields)?;
    authorize(context, &watch).await?;
    let responses = rpc::ask_all(context, Request::StartFollow(watch.clone())).await;
    if responses
        .iter()
        .any(|(_, it)| matches!(it, Response::TooManyFollows))
    {
        rpc::ask_all(context, Request::StopFollow(watch.id)).await;
        return Err(Error::unavailable(
            "too many follows are under way: stop one, or wait for one to end",
        ));
    }
    let fact = match &watch.followed {
        Followed::Exchange(name) => Fact::new("exchange.followed", ObjectKind::Exchange, name),
        Followed::Queue(name) => Fact::new("queue.followed", ObjectKind::Queue, name),
    };
    context.record(fact.in_vhost(vhost));
    Ok(format!("{:x}", watch.id))
}

pub(crate) async fn read(context: &RequestContext, vhost: &str, id: &str) -> Result<Sightings> {
    let follow = find(context, vhost, id)?;
    authorize(context, &follow.watch).await?;
    let mut sightings = Sightings {
        watch: follow.watch.clone(),
        is_running: follow.is_active(context.node_state().now().steady),
        matched_count: 0,
        latest: Vec::new(),
    };
    for (node, response) in rpc::ask_all(context, Request::ReadFollow(follow.watch.id)).await {
        if let Response::Sighted(latest) = response {
            sightings.matched_count += latest.last().map_or(0, |last| last.number);
            sightings
                .latest
                .extend(latest.into_iter().map(|it| (node.name.clone(), it)));
        }
    }
    for (_, Sighted { client, .. }) in &mut sightings.latest {
        if !context.caller.may_view_connections_of(&client.user) {
            client.peer = "".into();
        }
    }
    sightings.latest.sort_by_key(|(_, sighted)| sighted.time);
    Ok(sightings)
}

/// Ends a follow, and forgets what it has seen.
pub(crate) async fn stop(context: &RequestContext, vhost: &str, id: &str) -> Result<()> {
    let follow = find(context, vhost, id)?;
    rpc::ask_all(context, Request::StopFollow(follow.watch.id)).await;
    Ok(())
}

fn find(context: &RequestContext, vhost: &str, id: &str) -> Result<Arc<Follow>> {
    context.vhost(vhost)?;
    let follows = &context.node_state().server.audit.follows;
    let follow = u64::from_str_radix(id, 16)
        .ok()
        .and_then(|id| follows.get(id));
    let is_own =
        |it: &Arc<Follow>| it.watch.user == context.caller.name() && *it.watch.vhost == *vhost;
    follow.filter(is_own).ok_or_else(Error::not_found)
}

fn parse_watch(context: &RequestContext, vhost: &str, fields: &Object) -> Result<Watch> {
    let vhost = context.vhost(vhost)?.name.clone();
    let followed = match (fields.text("exchange")?, fields.text("queue")?) {
        (Some(name), None) => Followed::Exchange(resolve_alias(name).into()),
        (None, Some(name)) => Followed::Queue(name.into()),
        _ => return Err(Error::bad_request("give either 'exchange' or 'queue'")),
    };
    let seconds = fields.integer("seconds")?.unwrap_or(DEFAULT_SECONDS);
    if !(1..=MAX_SECONDS).contains(&seconds) {
        return Err(Error::bad_request(format!(
            "'seconds' goes from 1 to {MAX_SECONDS}"
        )));
    }
    let filter = |name| match fields.text(name)? {
        Some(text) if text.len() > MAX_FILTER_BYTES => Err(Error::bad_request(format!(
            "'{name}' may have at most {MAX_FILTER_BYTES} bytes"
        ))),
        text => Ok(text.filter(|text| !text.is_empty())),
    };
    Ok(Watch {
        id: fastrand::u64(..),
        user: context.caller.name(),
        vhost,
        followed,
        routing_key: filter("routing_key")?.map(str::to_owned),
        header: filter("header")?.map(HeaderFilter::parse),
        duration: Duration::from_secs(seconds),
    })
}

async fn authorize(context: &RequestContext, watch: &Watch) -> Result<()> {
    let vhost = &watch.vhost;
    let name = match &watch.followed {
        Followed::Queue(name) => {
            return context.queue(vhost, name, Permission::Read).await.map(drop);
        }
        Followed::Exchange(name) => name,
    };
    let exchange = context.vhost(vhost)?.find_exchange(name)?;
    // Nothing can be bound to the default exchange, and it carries messages for every queue.
    if name.is_empty() {
        context.caller.require(UserTag::Administrator)?;
    }
    let checked = context.with_access(vhost, |access, verdicts| {
        access.check(Permission::Read, Resource::Exchange(name), verdicts)?;
        access.check_topic(Permission::Read, exchange, b"#", verdicts)
    });
    checked.await
}
