//! Actions on policies and operator policies. A policy is tried before it is saved.

use maud::{Markup, html};

use crate::definitions::json::Object;
use crate::management::console::action::Next::GoTo;
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::Form;
use crate::management::console::link::exchange_label;
use crate::management::format::{amount, counted};
use crate::management::operations::exchanges::DEFAULT_EXCHANGE_ALIAS;
use crate::management::operations::policies::{self, Kind, Operator, Ordinary};
use crate::management::operations::policy_preview::{self, Preview};
use crate::management::{Error, RequestContext, Result};

/// The keys of a definition that have fields of their own.
pub(crate) const NUMBER_KEYS: [&str; 5] = [
    "max-length",
    "max-length-bytes",
    "message-ttl",
    "expires",
    "delivery-limit",
];
pub(crate) const TEXT_KEYS: [&str; 3] = [
    "overflow",
    "dead-letter-exchange",
    "dead-letter-routing-key",
];
const MAX_NAMES_SHOWN: usize = 200;

pub(super) static ALL: &[&Action] = &[
    &PUT_POLICY,
    &DELETE_POLICY,
    &PUT_OPERATOR_POLICY,
    &DELETE_OPERATOR_POLICY,
];

pub(crate) static PUT_POLICY: Action = Action::new("Save policy", |context, form| {
    Box::pin(put_policy::<Ordinary>(context, form))
})
.reviewed_by(|context, form| Box::pin(review::<Ordinary>(context, form)))
.with_notice("Saved policy '{name}'.")
.then(GoTo("policies?vhost={vhost}"));

pub(crate) static PUT_OPERATOR_POLICY: Action =
    Action::new("Save operator policy", |context, form| {
        Box::pin(put_policy::<Operator>(context, form))
    })
    .reviewed_by(|context, form| Box::pin(review::<Operator>(context, form)))
    .with_notice("Saved operator policy '{name}'.")
    .then(GoTo("operator-policies?vhost={vhost}"));

async fn put_policy<K: Kind>(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    let present = policies::find::<K>(&context.admit().await?, vhost, name);
    form.require_unchanged(present.ok().as_ref())?;
    policies::put::<K>(&context.admit().await?, vhost, name, &policy_fields(form)?).await?;
    Ok(Answer::Done)
}

fn policy_fields(form: &Form) -> Result<Object> {
    if form.get("pattern").trim().is_empty() {
        return Err(Error::bad_request(
            "The pattern must not be empty. To match every name, type .*",
        ));
    }
    let mut definition = form.table("definition")?;
    definition.extend(form.pick_filled(&TEXT_KEYS).0);
    let numbers = form.pick_filled(&NUMBER_KEYS);
    for key in numbers.0.keys() {
        definition.insert(key.clone(), numbers.integer::<i64>(key)?.into());
    }
    // A blank field means no dead-letter exchange, so the form names the default one by its alias.
    if let Some(exchange) = definition.get_mut("dead-letter-exchange")
        && *exchange == DEFAULT_EXCHANGE_ALIAS
    {
        *exchange = "".into();
    }
    let mut fields = form.pick(&["pattern", "apply-to"]);
    fields.0.extend(form.pick_filled(&["priority"]).0);
    fields.0.insert("definition".into(), definition.into());
    Ok(fields)
}

async fn review<K: Kind>(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    let admitted = context.admit().await?;
    let fields = policy_fields(form)?;
    let mut preview = policy_preview::preview::<K>(&admitted, vhost, name, &fields)?;
    let definition = fields.object("definition")?;
    if definition.text("dead-letter-exchange")? == Some("")
        && definition.get("dead-letter-routing-key").is_none()
    {
        preview.warnings.insert(
            "The default exchange routes by queue name. Without a dead-letter routing key, a dead \
             letter reaches only the queue that its own key names, if there is one."
                .into(),
        );
    }
    let is_new = context.vhost(vhost)?.policy(K::KIND, name).is_none();
    let text = format!(
        "{} policy '{name}' in vhost '{vhost}'? It touches {} and {}.",
        if is_new { "Save the new" } else { "Replace" },
        counted(preview.queues.len() as u64, "queue"),
        counted(preview.exchanges.len() as u64, "exchange"),
    );
    let details = preview_details(&preview);
    Ok(Some(Question {
        details,
        ..text.into()
    }))
}

fn preview_details(preview: &Preview) -> Markup {
    let hidden = |count: usize| count.saturating_sub(MAX_NAMES_SHOWN) as u64;
    let hidden_count = hidden(preview.queues.len()) + hidden(preview.exchanges.len());
    html! {
        @for warning in preview.warnings.iter().take(MAX_NAMES_SHOWN) { p.notice.warn { (warning) } }
        ul.changes tabindex="0" {
            @for queue in preview.queues.iter().take(MAX_NAMES_SHOWN) {
                li { "Queue " b { (queue.name) } " " span.bad { (queue.effects.join(", and ")) } }
            }
            @for name in preview.exchanges.iter().take(MAX_NAMES_SHOWN) {
                li { "Exchange " b { (exchange_label(name)) } }
            }
            @if hidden_count > 0 { li { "and " (amount(hidden_count)) " more" } }
        }
    }
}

pub(crate) static DELETE_POLICY: Action = Action::new("Delete policy", |context, form| {
    Box::pin(delete_policy::<Ordinary>(context, form))
})
.asking("Delete policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.")
.with_notice("Deleted policy '{name}'.")
.then(GoTo("policies?vhost={vhost}"));

pub(crate) static DELETE_OPERATOR_POLICY: Action =
    Action::new("Delete operator policy", |context, form| {
        Box::pin(delete_policy::<Operator>(context, form))
    })
    .asking(
        "Delete operator policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.",
    )
    .with_notice("Deleted operator policy '{name}'.")
    .then(GoTo("operator-policies?vhost={vhost}"));

async fn delete_policy<K: Kind>(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    policies::delete::<K>(&context.admit().await?, vhost, name).await?;
    Ok(Answer::Done)
}
