//! Actions on users, their limits and their permissions.

use maud::html;
use serde_json::Value;

use super::admin::current_catalog;
use crate::catalog::{Catalog, Command, User};
use crate::definitions::definition_json;
use crate::definitions::json::Object;
use crate::management::console::action::Next::GoTo;
use crate::management::console::action::{Action, Answer, Question};
use crate::management::console::form::{Form, SEEN};
use crate::management::console::view::widgets::{literal, text};
use crate::management::operations::users;
use crate::management::{Error, RequestContext, Result};

const KNOWN_TAGS: [&str; 5] = [
    "administrator",
    "monitoring",
    "policymaker",
    "management",
    "impersonator",
];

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
    &SAVE_PERMISSIONS,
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
.reviewed_by(|context, form| Box::pin(review_user_update(context, form)))
.with_notice("Updated user '{name}'.");

async fn review_user_update(context: &RequestContext, form: &Form) -> Result<Option<Question>> {
    let catalog = current_catalog(context)?;
    let user = catalog
        .user(form.required("name")?)
        .ok_or_else(Error::not_found)?;
    let tags = edited_tags(user, form)?;
    keep_an_administrator(context, &catalog, &set_tags(user, &tags))?;
    // A confirmation would have to carry a new password back to the browser.
    let is_unknown =
        |tag: &&String| !KNOWN_TAGS.contains(&tag.as_str()) && !user.tags.contains(tag);
    match tags.iter().find(is_unknown) {
        Some(tag) if form.has("password") => Err(Error::bad_request(format!(
            "The tag '{tag}' grants nothing. If it is meant, add it without changing the password"
        ))),
        Some(tag) => Ok(Some(
            format!(
                "The tag '{tag}' grants nothing. Give it to user '{}' all the same?",
                user.name
            )
            .into(),
        )),
        None => Ok(None),
    }
}

async fn update_user(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    let catalog = current_catalog(context)?;
    let user = catalog.user(name).ok_or_else(Error::not_found)?;
    let tags = edited_tags(user, form)?;
    keep_an_administrator(context, &catalog, &set_tags(user, &tags))?;
    // To the operation, no password means that the user is to have none. On this form it means that
    // the password stays, so the present hash is passed.
    let mut fields = if form.has("password") {
        form.pick(&["password"])
    } else {
        Object::new(definition_json::user(user))?
    };
    fields.0.insert("tags".into(), tags.into());
    users::put(&context.admit().await?, name, &fields).await?;
    Ok(Answer::Done)
}

/// The user's present tags, with only those changes that were made in the form. A tag that somebody
/// else has removed since the page was loaded stays removed.
fn edited_tags(user: &User, form: &Form) -> Result<Vec<String>> {
    let typed = form.pick(&["tags"]).list("tags")?.unwrap_or_default();
    if !form.has(SEEN) {
        return Ok(typed);
    }
    let seen: Vec<String> = serde_json::from_str(form.get(SEEN)).unwrap_or_default();
    let kept = user
        .tags
        .iter()
        .filter(|tag| typed.contains(tag) || !seen.contains(tag));
    let added = typed
        .iter()
        .filter(|tag| !seen.contains(tag) && !user.tags.contains(tag));
    Ok(kept.chain(added).cloned().collect())
}

fn set_tags(user: &User, tags: &[String]) -> Command {
    Command::PutUser {
        name: user.name.clone(),
        password: None,
        tags: Some(tags.to_vec()),
    }
}

/// Refuses a change after which nobody could use the console to undo it. An administrator who has
/// logged in through a backend needs no user of the catalog.
fn keep_an_administrator(
    context: &RequestContext,
    catalog: &Catalog,
    change: &Command,
) -> Result<()> {
    let mut after = catalog.clone();
    after.dry_run(change)?;
    if context.caller.user().is_none() || after.has_administrator() || !catalog.has_administrator()
    {
        return Ok(());
    }
    Err(Error::bad_request(
        "That would leave no user with the tag 'administrator', so nothing was done",
    ))
}

pub(crate) static DELETE_USER: Action = Action::new("Delete user", |context, form| {
    Box::pin(delete_user(context, form))
})
.asking("Delete user '{name}'? Its permissions are lost, and its connections are closed.")
.with_notice("Deleted user '{name}'.")
.then(GoTo("users"));

async fn delete_user(context: &RequestContext, form: &Form) -> Result<Answer> {
    let name = form.required("name")?;
    let deletion = Command::DeleteUser { name: name.into() };
    keep_an_administrator(context, &*current_catalog(context)?, &deletion)?;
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
.reviewed_by(|context, form| {
    Box::pin(review_replacement(
        context,
        form,
        definition_json::permissions,
    ))
})
.with_notice("Set the permissions of '{user}' in '{vhost}'.");

pub(crate) static SAVE_PERMISSIONS: Action = Action::new("Save permissions", |context, form| {
    Box::pin(save_permissions(context, form))
})
.with_notice("Set the permissions of '{user}' in '{vhost}'.")
.then(GoTo("user?name={user}"));

async fn save_permissions(context: &RequestContext, form: &Form) -> Result<Answer> {
    form.require_unchanged(present_entry(context, form, definition_json::permissions)?.as_ref())?;
    set_permissions(context, form).await
}

/// Gives a user's permissions of one kind in a vhost.
type EntriesOf = fn(&User, Option<&str>) -> Vec<Value>;

/// The permission or topic permission that the form would replace.
fn present_entry(
    context: &RequestContext,
    form: &Form,
    entries_of: EntriesOf,
) -> Result<Option<Value>> {
    let catalog = current_catalog(context)?;
    let entries = catalog
        .user(form.get("user"))
        .map(|user| entries_of(user, Some(form.get("vhost"))));
    let is_same = |entry: &Value| text(&entry["exchange"]) == form.get("exchange");
    Ok(entries.into_iter().flatten().find(is_same))
}

/// A form for new permissions starts with `.*`, which must not replace narrower ones unnoticed.
async fn review_replacement(
    context: &RequestContext,
    form: &Form,
    entries_of: EntriesOf,
) -> Result<Option<Question>> {
    let Some(present) = present_entry(context, form, entries_of)? else {
        return Ok(None);
    };
    let details = html! {
        ul.changes {
            @for name in ["configure", "write", "read"] {
                @if let Some(old) = present[name].as_str().filter(|&old| old != form.get(name)) {
                    li { (name) " from " (literal(old)) " to " (literal(form.get(name))) }
                }
            }
        }
    };
    let text = form
        .fill_text("User '{user}' has such permissions in vhost '{vhost}' already. Replace them?");
    Ok(Some(Question {
        details,
        ..text.into()
    }))
}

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
    .reviewed_by(|context, form| {
        Box::pin(review_replacement(
            context,
            form,
            definition_json::topic_permissions,
        ))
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
