//! Actions on users, permissions, vhosts, limits, policies and definitions.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::catalog::Catalog;
use crate::definitions::definition_json;
use crate::definitions::json::Object;
use crate::management::console::action::Next::{GoTo, ShowAnswer};
use crate::management::console::action::{Action, Answer};
use crate::management::console::form::{Form, PREVIEWED_FILE};
use crate::management::http::body;
use crate::management::operations::definitions::{self, ImportMode, ImportReport, OnFault};
use crate::management::operations::policies::{self, Kind, Operator, Ordinary};
use crate::management::operations::{users, vhosts};
use crate::management::{Error, RequestContext, Result, UserTag};

pub(super) static ALL: &[&Action] = &[
    &ADD_USER,
    &UPDATE_USER,
    &DELETE_USER,
    &SET_USER_LIMIT,
    &LIFT_USER_LIMIT,
    &SET_PERMISSIONS,
    &CLEAR_PERMISSIONS,
    &SET_TOPIC_PERMISSIONS,
    &CLEAR_TOPIC_PERMISSIONS,
    &ADD_VHOST,
    &UPDATE_VHOST,
    &DELETE_VHOST,
    &SET_VHOST_LIMIT,
    &LIFT_VHOST_LIMIT,
    &PUT_POLICY,
    &DELETE_POLICY,
    &PUT_OPERATOR_POLICY,
    &DELETE_OPERATOR_POLICY,
    &PREVIEW_IMPORT,
    &IMPORT,
];

pub(crate) static ADD_USER: Action = Action::new("Add user", |context, form| {
    Box::pin(add_user(context, form))
})
.with_notice("Added user '{name}'.")
.then(GoTo("user?name={name}"));

async fn add_user(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    // The operation would replace the user, and with it the password.
    if current_catalog(context)?.user(name).is_some() {
        return Err(Error::bad_request(format!(
            "There already is a user '{name}'"
        )));
    }
    let fields = form.pick(&["password", "tags"]);
    users::put(&context.admit().await?, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static UPDATE_USER: Action = Action::new("Update user", |context, form| {
    Box::pin(update_user(context, form))
})
.with_notice("Updated user '{name}'.");

async fn update_user(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    let fields = match current_catalog(context)?.user(name) {
        // To the operation, no password means that the user is to have none. On this form it means
        // that the password stays, so the present hash is passed.
        Some(user) if !form.has("password") => {
            let mut fields = definition_json::user(user);
            fields["tags"] = form.get("tags").into();
            Object::new(fields)?
        }
        _ => form.pick(&["password", "tags"]),
    };
    users::put(&context.admit().await?, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_USER: Action = Action::new("Delete user", |context, form| {
    Box::pin(delete_user(context, form))
})
.asking("Delete user '{name}'? Its permissions are lost, and its connections are closed.")
.with_notice("Deleted user '{name}'.")
.then(GoTo("users"));

async fn delete_user(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    users::delete(&context.admit().await?, name).await?;
    Ok(Answer::Done)
}

pub(crate) static SET_USER_LIMIT: Action = Action::new("Set user limit", |context, form| {
    Box::pin(set_user_limit(context, form))
})
.with_notice("Set {limit} of '{name}' to {value}.");

async fn set_user_limit(context: &RequestContext, form: &Form) -> Result<Answer> {
    let user = form.required("name")?;
    let limit = form.required("limit")?;
    let fields = form.pick(&["value"]);
    users::set_limit(&context.admit().await?, user, limit, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static LIFT_USER_LIMIT: Action = Action::new("Lift user limit", |context, form| {
    Box::pin(lift_user_limit(context, form))
})
.asking("Lift the limit {limit} of user '{name}'?")
.with_notice("Lifted {limit} of '{name}'.");

async fn lift_user_limit(context: &RequestContext, form: &Form) -> Result<Answer> {
    let user = form.required("name")?;
    let limit = form.required("limit")?;
    users::lift_limit(&context.admit().await?, user, limit).await?;
    Ok(Answer::Done)
}

pub(crate) static SET_PERMISSIONS: Action = Action::new("Set permissions", |context, form| {
    Box::pin(set_permissions(context, form))
})
.with_notice("Set the permissions of '{user}' in '{vhost}'.");

async fn set_permissions(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let user = form.required("user")?;
    let fields = form.pick(&["configure", "write", "read"]);
    users::set_permissions(&context.admit().await?, vhost, user, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static CLEAR_PERMISSIONS: Action = Action::new("Revoke", |context, form| {
    Box::pin(clear_permissions(context, form))
})
.asking(
    "Revoke the permissions of user '{user}' in vhost '{vhost}'? It can no longer connect \
             there.",
)
.with_notice("Revoked the permissions of '{user}' in '{vhost}'.");

async fn clear_permissions(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let user = form.required("user")?;
    users::clear_permissions(&context.admit().await?, vhost, user).await?;
    Ok(Answer::Done)
}

pub(crate) static SET_TOPIC_PERMISSIONS: Action =
    Action::new("Set topic permissions", |context, form| {
        Box::pin(set_topic_permissions(context, form))
    })
    .with_notice("Restricted '{user}' on '{exchange}'.");

async fn set_topic_permissions(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let user = form.required("user")?;
    let fields = form.pick(&["exchange", "write", "read"]);
    users::set_topic_permissions(&context.admit().await?, vhost, user, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static CLEAR_TOPIC_PERMISSIONS: Action = Action::new("Clear", |context, form| {
    Box::pin(clear_topic_permissions(context, form))
})
.asking(
    "Clear the topic permissions of user '{user}' on exchange '{exchange}'? It may then \
             use any routing key there.",
)
.with_notice("Cleared the topic permissions of '{user}' on '{exchange}'.");

async fn clear_topic_permissions(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let user = form.required("user")?;
    let exchange = form.required("exchange")?;
    users::clear_topic_permissions(&context.admit().await?, vhost, user, Some(exchange)).await?;
    Ok(Answer::Done)
}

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
    Box::pin(put_vhost(context, form))
})
.with_notice("Updated vhost '{name}'.");

async fn put_vhost(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    let mut fields = form.pick(&["description", "tags", "default_queue_type"]);
    let is_protected = form.has("protected");
    fields
        .0
        .insert("protected_from_deletion".into(), is_protected.into());
    vhosts::put(&context.admit().await?, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_VHOST: Action = Action::new("Delete vhost", |context, form| {
    Box::pin(delete_vhost(context, form))
})
.asking(
    "Delete vhost '{name}'? All its messages and definitions are lost, and its connections \
             are closed.",
)
.with_notice("Deleted vhost '{name}'.")
.then(GoTo("vhosts"));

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

pub(crate) static PUT_POLICY: Action = Action::new("Save policy", |context, form| {
    Box::pin(put_policy::<Ordinary>(context, form))
})
.with_notice("Saved policy '{name}'.");

pub(crate) static PUT_OPERATOR_POLICY: Action =
    Action::new("Save operator policy", |context, form| {
        Box::pin(put_policy::<Operator>(context, form))
    })
    .with_notice("Saved operator policy '{name}'.");

async fn put_policy<K: Kind>(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    let definition = form.table("definition")?;
    let mut fields = form.pick(&["pattern", "apply-to"]);
    fields.0.extend(form.pick_filled(&["priority"]).0);
    fields.0.insert("definition".into(), definition.into());
    policies::put::<K>(&context.admit().await?, vhost, name, &fields).await?;
    Ok(Answer::Done)
}

pub(crate) static DELETE_POLICY: Action = Action::new("Delete policy", |context, form| {
    Box::pin(delete_policy::<Ordinary>(context, form))
})
.asking("Delete policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.")
.with_notice("Deleted policy '{name}'.")
.then(GoTo("policies"));

pub(crate) static DELETE_OPERATOR_POLICY: Action =
    Action::new("Delete operator policy", |context, form| {
        Box::pin(delete_policy::<Operator>(context, form))
    })
    .asking(
        "Delete operator policy '{name}' in vhost '{vhost}'? What it sets stops applying at once.",
    )
    .with_notice("Deleted operator policy '{name}'.")
    .then(GoTo("operator-policies"));

async fn delete_policy<K: Kind>(context: &RequestContext, form: &Form) -> Result<Answer> {
    let vhost = form.required("vhost")?;
    let name = form.required("name")?;
    policies::delete::<K>(&context.admit().await?, vhost, name).await?;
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
fn current_catalog(context: &RequestContext) -> Result<Arc<Catalog>> {
    context.caller.require(UserTag::Administrator)?;
    context.state.current_catalog()
}
