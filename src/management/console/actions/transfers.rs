//! Actions that move, replay and remove the messages of a queue.

use std::time::Duration;

use crate::auth::Permission;
use crate::catalog::QueueDef;
use crate::client::transfer::Progress;
use crate::definitions::json::missing;
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::Form;
use crate::management::format::{amount, counted};
use crate::management::operations::transfers;
use crate::management::{Error, RequestContext, Result};

/// How long a page waits for a replay to end or fail. After that the page shows its progress.
const REPLAY_WAIT: Duration = Duration::from_millis(500);

pub(super) static ALL: &[&Action] = &[&REPLAY, &REPLAY_ONE, &MOVE, &MOVE_ONE, &REMOVE_ONE];

pub(crate) static REPLAY: Action =
    Action::new("Replay", |context, form| Box::pin(replay(context, form)))
        .reviewed_by(|context, form| Box::pin(review_replay(context, form)));

pub(crate) static REPLAY_ONE: Action =
    Action::new("Send back", |context, form| Box::pin(replay(context, form)));

async fn review_replay(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = source(context, form).await?;
    let ready_count = queue.metrics.ready.get();
    let asked_count = form.pick_filled(&["count"]).integer("count")?;
    let count = ready_count.min(asked_count.unwrap_or(u64::MAX));
    let all = if count == ready_count { "all " } else { "" };
    let text = format!(
        "Replay {all}{} from queue '{}' in vhost '{}'?",
        counted(count, "message"),
        queue.name,
        queue.vhost
    );
    let agreed = Some(("count", count.to_string()));
    Ok(Some(Question {
        agreed,
        ..text.into()
    }))
}

async fn replay(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?.to_owned();
    let queue = form.required("name")?.to_owned();
    let fields = form.pick_filled(&["count", "ids"]);
    let context = context.clone();
    // A task of its own, so that the replay goes on after the page has been sent.
    let task = tokio::spawn(async move {
        let context = context.admit().await?;
        transfers::replay(&context, &vhost, &queue, &fields).await
    });
    let Ok(ended) = tokio::time::timeout(REPLAY_WAIT, task).await else {
        return Ok(Answer::Done);
    };
    match ended {
        Ok(result) => result.map(|_| Answer::Done),
        Err(_cancelled) => Err(Error::unavailable("the broker is shutting down")),
    }
}

pub(crate) static MOVE: Action = Action::new("Move messages", |context, form| {
    Box::pin(move_messages(context, form))
})
.reviewed_by(|context, form| Box::pin(review_move(context, form)));

pub(crate) static MOVE_ONE: Action = Action::new("Move", |context, form| {
    Box::pin(move_messages(context, form))
});

async fn review_move(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let queue = source(context, form).await?;
    let target = transfers::move_target(context, queue, form.required("to")?).await?;
    let asked_count: u64 = form
        .pick_filled(&["count"])
        .integer("count")?
        .ok_or_else(|| missing("count"))?;
    let count = asked_count.min(queue.metrics.ready.get());
    let text = format!(
        "Move {} from queue '{}' to queue '{}' in vhost '{}'?",
        counted(count, "message"),
        queue.name,
        target.name,
        queue.vhost
    );
    let agreed = Some(("count", count.to_string()));
    Ok(Some(Question {
        agreed,
        ..text.into()
    }))
}

async fn move_messages(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let queue = form.required("name")?;
    let fields = form.pick_filled(&["count", "ids", "to"]);
    let Progress {
        done,
        skipped,
        total,
    } = transfers::move_messages(&context.admit().await?, vhost, queue, &fields).await?;
    let mut notice = format!(
        "Moved {} to '{}'.",
        counted(done, "message"),
        form.get("to")
    );
    if skipped > 0 {
        notice += &format!(" It is full, so {} stayed here.", amount(total - done));
    }
    Ok(Answer::Notice(notice))
}

pub(crate) static REMOVE_ONE: Action = Action::new("Remove", |context, form| Box::pin(remove(context, form)))
    .asking("Remove 1 message, with the id {ids}, from queue '{name}' in vhost '{vhost}'? It is not dead-lettered.");

async fn remove(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let queue = form.required("name")?;
    let removed =
        transfers::remove(&context.admit().await?, vhost, queue, &form.pick(&["ids"])).await?;
    Ok(Answer::Notice(format!(
        "Removed {}.",
        counted(removed.done, "message")
    )))
}

async fn source<'a>(context: &'a RequestContext, form: &Form) -> Result<&'a QueueDef> {
    let queue = context
        .queue(
            form.required("vhost")?,
            form.required("name")?,
            Permission::Read,
        )
        .await?;
    Ok(queue)
}
