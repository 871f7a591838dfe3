//! Moves, replays and removes ready messages. [`Transfer`](crate::client::transfer::Transfer) says
//! why none is lost.

use std::sync::Arc;

use crate::audit::{Fact, ObjectKind};
use crate::auth::{Permission, Resource};
use crate::catalog::QueueDef;
use crate::client::transfer::{Progress, Selection, Target};
use crate::definitions::json::{Object, missing};
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::direct_client::MessageId;
use crate::management::{Error, RequestContext, Result, diagnostics};

const MAX_IDS: usize = 100_000;

/// Moves the messages that `fields` chooses, by `ids` or `count`, to the queue `to`.
pub(crate) async fn move_messages(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    queue: &str,
    fields: &Object,
) -> Result<Progress> {
    let source = context.queue(vhost, queue, Permission::Read).await?;
    refuse_other_fields("move", &["ids", "count", "to"], fields)?;
    let selection = selection(source, fields)?;
    let selection = selection.ok_or_else(|| Error::bad_request("a move needs 'ids' or 'count'"))?;
    let target = move_target(context, source, fields.required_text("to")?).await?;
    let fact = Fact::of_queue("queue.messages.moved", source)
        .with("to", &*target.name)
        .also_about(ObjectKind::Queue, &target.name);
    let target = Target::Queue(target.clone());
    run(context, source, selection, target, fact, |_| {}).await
}

/// The queue called `name`, if the caller may move messages there from `source`.
pub(crate) async fn move_target<'a>(
    context: &'a RequestContext,
    source: &QueueDef,
    name: &str,
) -> Result<&'a Arc<QueueDef>> {
    let vhost = &source.vhost;
    if require_default_exchange(context, vhost).await.is_err() {
        context
            .check(vhost, Permission::Write, Resource::Queue(name))
            .await?;
    }
    if name == &*source.name {
        return Err(Error::bad_request(
            "messages cannot be moved to the queue that they are in",
        ));
    }
    let target = context.vhost(vhost)?.usable_queue(name, None);
    target.map_err(|error| Error::from(error).not_found_as_bad_request())
}

/// Removes the messages that `fields` lists as `ids`. They are not dead-lettered.
pub(crate) async fn remove(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    queue: &str,
    fields: &Object,
) -> Result<Progress> {
    let source = context.queue(vhost, queue, Permission::Read).await?;
    refuse_other_fields("removal", &["ids"], fields)?;
    let selection = selection(source, fields)?.ok_or_else(|| missing("ids"))?;
    let fact = Fact::of_queue("queue.messages.removed", source);
    run(context, source, selection, Target::Nowhere, fact, |_| {}).await
}

/// Returns dead letters to the queues that they last died in: all of them, unless `fields` has `ids`
/// or `count`.
pub(crate) async fn replay(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    queue: &str,
    fields: &Object,
) -> Result<Progress> {
    let source = context.queue(vhost, queue, Permission::Read).await?;
    refuse_other_fields("replay", &["ids", "count"], fields)?;
    let selection = selection(source, fields)?.unwrap_or(Selection::First(u64::MAX));
    require_default_exchange(context, vhost).await?;
    let running = context.state.diagnostics.replays.begin(source.queue.id)?;
    let fact = Fact::of_queue("queue.messages.replayed", source);
    let report = |progress| running.report(progress);
    let result = run(context, source, selection, Target::Origin, fact, report).await;
    result.inspect_err(|error| running.report_failure(error))
}

/// Fails with 404 unless a replay of the queue is running or has just ended.
pub(crate) async fn replay_progress(
    context: &RequestContext,
    vhost: &str,
    queue: &str,
) -> Result<diagnostics::Progress> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let replays = &context.state.diagnostics.replays;
    let progress = replays.progress(queue.queue.id);
    progress.ok_or_else(Error::not_found)
}

async fn run(
    context: &RequestContext,
    source: &Arc<QueueDef>,
    selection: Selection,
    target: Target,
    fact: Fact,
    report: impl Fn(Progress),
) -> Result<Progress> {
    let mut latest = Progress::default();
    let on_progress = |progress| {
        latest = progress;
        report(progress);
    };
    let client = &context.state.direct_client;
    let result = client
        .transfer(source, selection, target, on_progress)
        .await;
    let fact = fact.affecting(latest.done);
    match result {
        Ok(()) => {
            context.record(fact);
            Ok(latest)
        }
        Err(error) => {
            context.record(fact.with("outcome", "interrupted"));
            Err(Error::from(error).within(&format!("stopped after {} messages", latest.done)))
        }
    }
}

/// Whoever may write to the default exchange can publish to any queue.
async fn require_default_exchange(context: &RequestContext, vhost: &str) -> Result<()> {
    context
        .check(vhost, Permission::Write, Resource::Exchange(""))
        .await
}

/// A misspelt `count` must not replay everything.
fn refuse_other_fields(noun: &str, known: &[&str], fields: &Object) -> Result<()> {
    match fields.0.keys().find(|name| !known.contains(&name.as_str())) {
        Some(unknown) => Err(Error::bad_request(format!(
            "a {noun} takes only '{}', not '{unknown:.60}'",
            known.join("', '")
        ))),
        None => Ok(()),
    }
}

/// Reads `ids` or `count`. The id of a message in another queue selects nothing.
fn selection(queue: &QueueDef, fields: &Object) -> Result<Option<Selection>> {
    let count = fields.integer("count")?;
    if !fields.0.contains_key("ids") {
        return Ok(count.map(Selection::First));
    }
    if count.is_some() {
        return Err(Error::bad_request("give either 'ids' or 'count', not both"));
    }
    let texts = fields.list("ids")?.ok_or_else(|| missing("ids"))?;
    if texts.len() > MAX_IDS {
        return Err(Error::bad_request(format!(
            "'ids' may have at most {MAX_IDS} entries"
        )));
    }
    let ids: Vec<MessageId> = texts
        .iter()
        .map(|text| text.parse())
        .collect::<Result<_>>()?;
    let own = ids.iter().filter(|id| id.queue == queue.queue.id);
    Ok(Some(Selection::Listed(own.map(|id| id.seq).collect())))
}
