//! Actions on nodes.

use crate::definitions::json::Object;
use crate::management::console::action::{Action, Answer};
use crate::management::console::form::Form;
use crate::management::operations::{nodes, replicas};
use crate::management::{RequestContext, Result};

pub(super) static ALL: &[&Action] = &[&REBALANCE, &SET_LOG_LEVEL];

pub(crate) static REBALANCE: Action =
    Action::new("Rebalance", |context, _| Box::pin(rebalance(context)))
        .with_notice("Spread the leaders of the quorum queues over the nodes.");

async fn rebalance(context: &RequestContext) -> Result<Answer> {
    replicas::rebalance(&context.admit().await?, &Object::default()).await?;
    Ok(Answer::Done)
}

pub(crate) static SET_LOG_LEVEL: Action = Action::new("Set log level", |context, form| {
    Box::pin(set_log_level(context, form))
})
.with_notice("This node logs at the level {level} until it restarts.");

async fn set_log_level(context: &RequestContext, form: &Form) -> Result<Answer> {
    nodes::set_log_level(&context.admit().await?, form.required("level")?)?;
    Ok(Answer::Done)
}
