//! Actions on shovels, federation upstreams and their links.

use serde_json::{Map, Value};

use crate::catalog::Component;
use crate::definitions::json::Object;
use crate::management::console::action::{Action, Answer};
use crate::management::console::form::Form;
use crate::management::operations::bridges;
use crate::management::operations::parameters::{self, ParameterId};
use crate::management::{Error, RequestContext, Result};

/// The keys of a value that have fields of their own.
#[rustfmt::skip]
const KEYS: &[&str] = &[
    "src-uri", "src-queue", "src-exchange", "src-exchange-key", "dest-uri", "dest-queue",
    "dest-exchange", "dest-exchange-key", "uri", "exchange", "queue", "ack-mode",
];

pub(super) static ALL: &[&Action] = &[
    &ADD_SHOVEL,
    &ADD_UPSTREAM,
    &PAUSE,
    &RESUME,
    &RESTART,
    &DELETE,
];

pub(crate) static ADD_SHOVEL: Action =
    Action::new("Add shovel", |context, form| Box::pin(add(context, form)))
        .with_notice("Added shovel '{name}'.");

pub(crate) static ADD_UPSTREAM: Action =
    Action::new("Add upstream", |context, form| Box::pin(add(context, form))).with_notice(
        "Added upstream '{name}'. A policy with the key federation-upstream puts it to use.",
    );

async fn add(context: &RequestContext, form: &Form) -> Result<Answer> {
    let id = id_of(form)?;
    if parameters::find(&context.admit().await?, id).is_ok() {
        return Err(Error::bad_request(format!(
            "There is one named '{}' already",
            id.name
        )));
    }
    let mut value = form.table("other")?;
    value.extend(form.pick_filled(KEYS).0);
    let fields = Object(Map::from_iter([("value".into(), Value::from(value))]));
    parameters::put(&context.admit().await?, id, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static PAUSE: Action = Action::new("Pause bridge", |context, form| {
    Box::pin(set_paused(context, form, true))
})
.with_notice("Paused {component} '{name}'.");

pub(crate) static RESUME: Action = Action::new("Resume bridge", |context, form| {
    Box::pin(set_paused(context, form, false))
})
.with_notice("Resumed {component} '{name}'.");

async fn set_paused(context: &RequestContext, form: &Form, is_paused: bool) -> Result<Answer> {
    parameters::set_paused(&context.admit().await?, id_of(form)?, is_paused).await?;
    Ok(Answer::Done)
}

pub(crate) static RESTART: Action =
    Action::new("Restart", |context, form| Box::pin(restart(context, form)))
        .with_notice("Restarted it.");

async fn restart(context: &RequestContext, form: &Form) -> Result<Answer> {
    let id = id_of(form)?;
    if id.component == Component::Shovel.name() {
        bridges::restart_shovel(&context.admit().await?, id.vhost, id.name).await?;
    } else {
        bridges::restart_link(&context.admit().await?, id.vhost, id.name).await?;
    }
    Ok(Answer::Done)
}

pub(crate) static DELETE: Action = Action::new("Delete bridge", |context, form| Box::pin(delete(context, form)))
    .asking("Delete {component} '{name}' in vhost '{vhost}'? A queue that it has declared for itself at its source goes too, with its messages.")
    .with_notice("Deleted {component} '{name}'.");

async fn delete(context: &RequestContext, form: &Form) -> Result<Answer> {
    parameters::delete(&context.admit().await?, id_of(form)?).await?;
    Ok(Answer::Done)
}

fn id_of(form: &Form) -> Result<ParameterId<'_>> {
    Ok(ParameterId {
        component: form.required("component")?,
        vhost: form.required("vhost")?,
        name: form.required("name")?,
    })
}
