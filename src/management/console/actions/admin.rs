//! Actions on vhosts and definitions.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::catalog::{Catalog, Vhost};
use crate::management::console::action::Next::{GoTo, ShowAnswer};
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::{Form, PREVIEWED_FILE};
use crate::management::format::counted;
use crate::management::http::body;
use crate::management::operations::definitions::{self, ImportMode, ImportReport, OnFault};
use crate::management::operations::vhosts;
use crate::management::{Error, RequestContext, Result, UserTag};

pub(super) static ALL: &[&Action] = &[
    &ADD_VHOST,
    &UPDATE_VHOST,
    &DELETE_VHOST,
    &SET_VHOST_LIMIT,
    &LIFT_VHOST_LIMIT,
    &PREVIEW_IMPORT,
    &IMPORT,
];

pub(crate) static ADD_VHOST: Action = Action::new("Add vhost", |context, form| {
    Box::pin(add_vhost(context, form))
})
.with_notice("Added vhost '{name}'.")
.then(GoTo("vhost?name={name}"));

async fn add_vhost(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    // The operation would overwrite the vhost's settings.
    if current_catalog(context)?.vhost(name).is_some() {
        return Err(Error::bad_request(format!(
            "There already is a vhost '{name}'"
        )));
    }
    put_vhost(context, form).await
}

pub(crate) static UPDATE_VHOST: Action = Action::new("Update vhost", |context, form| {
    Box::pin(update_vhost(context, form))
})
.with_notice("Updated vhost '{name}'.");

async fn update_vhost(context: &RequestContext, form: &Form) -> Result<Answer> {
    let catalog = current_catalog(context)?;
    let vhost = catalog
        .vhost(form.required("name")?)
        .ok_or_else(Error::not_found)?;
    form.require_unchanged(Some(&vhost_settings(&catalog, vhost)))?;
    put_vhost(context, form).await
}

/// All that the form of a vhost sets.
pub(crate) fn vhost_settings(catalog: &Catalog, vhost: &Vhost) -> Value {
    let is_traced = catalog.is_traced(&vhost.name);
    json!([
        *vhost.description,
        *vhost.tags,
        vhost.default_queue_type,
        vhost.protected,
        is_traced
    ])
}

async fn put_vhost(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    let mut fields = form.pick(&["description", "tags", "default_queue_type"]);
    let is_protected = form.has("protected");
    fields
        .0
        .insert("protected_from_deletion".into(), is_protected.into());
    fields.0.extend(form.pick_checkboxes(&["tracing"]).0);
    vhosts::put(&context.admit().await?, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_VHOST: Action = Action::new("Delete vhost", |context, form| {
    Box::pin(delete_vhost(context, form))
})
.reviewed_by(|context, form| Box::pin(review_vhost_deletion(context, form)))
.destructive()
.with_notice("Deleted vhost '{name}'.")
.then(GoTo("vhosts"));

async fn review_vhost_deletion(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    context.caller.require(UserTag::Administrator)?;
    let vhost = context.vhost(form.required("name")?)?;
    let message_count = vhost
        .all_queues()
        .map(|queue| queue.metrics.message_count())
        .sum();
    let text = format!(
        "Delete vhost '{}' with {} in {}? All its definitions are lost, and its connections are closed.",
        vhost.name,
        counted(message_count, "message"),
        counted(vhost.queues().len() as u64, "queue")
    );
    Ok(Some(text.into()))
}

async fn delete_vhost(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    vhosts::delete(&context.admit().await?, name).await?;
    Ok(Answer::Done)
}

pub(crate) static SET_VHOST_LIMIT: Action = Action::new("Set vhost limit", |context, form| {
    Box::pin(set_vhost_limit(context, form))
})
.with_notice("Set {limit} of '{name}' to {value}.");

async fn set_vhost_limit(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("name")?;
    let limit = form.required("limit")?;
    let fields = form.pick(&["value"]);
    vhosts::set_limit(&context.admit().await?, vhost, limit, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static LIFT_VHOST_LIMIT: Action = Action::new("Lift vhost limit", |context, form| {
    Box::pin(lift_vhost_limit(context, form))
})
.asking("Lift the limit {limit} of vhost '{name}'?")
.with_notice("Lifted {limit} of '{name}'.");

async fn lift_vhost_limit(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("name")?;
    let limit = form.required("limit")?;
    vhosts::lift_limit(&context.admit().await?, vhost, limit).await?;
    Ok(Answer::Done)
}

pub(crate) static PREVIEW_IMPORT: Action = Action::new("Preview changes", |context, form| {
    Box::pin(preview_import(context, form))
})
.then(ShowAnswer);

async fn preview_import(context: &RequestContext, form: &Form) -> Result<Answer> {
    let report = import_file(context, form, &form.file, ImportMode::DryRun).await?;
    Ok(Answer::ImportPreview(report))
}

pub(crate) static IMPORT: Action =
    Action::new("Import", |context, form| Box::pin(import(context, form)))
        .with_notice("Imported the definitions.");

async fn import(context: &RequestContext, form: &Form) -> Result<Answer> {
    let file = BASE64_STANDARD
        .decode(form.get(PREVIEWED_FILE))
        .map_err(|why| Error::bad_request(why.to_string()))?;
    import_file(context, form, &file, ImportMode::Apply).await?;
    Ok(Answer::Done)
}

/// A blank field `into` stands for the whole cluster.
async fn import_file(
    context: &RequestContext,
    form: &Form,
    file: &[u8],
    mode: ImportMode,
) -> Result<ImportReport> {
    let admitted = context.admit().await?;
    body::check_size(file, context.config().api.max_body_bytes)?;
    let on_fault = match form.get("faults") {
        "skip" => OnFault::Skip,
        _ => OnFault::Fail,
    };
    definitions::import(&admitted, file, form.optional("into"), mode, on_fault).await
}

/// For an action that reads the catalog before it calls its operation. The tag is checked first, so
/// that an error cannot reveal which users exist. The catalog must be current, or the action could
/// write back an old password.
pub(super) fn current_catalog(context: &RequestContext) -> Result<Arc<Catalog>> {
    context.caller.require(UserTag::Administrator)?;
    context.state.current_catalog()
}
