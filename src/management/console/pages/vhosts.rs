//! The list of vhosts, and the page of one with its history, limits and users.

use maud::{Markup, html};
use serde_json::Value;

use super::users::{LimitActions, PERMISSIONS, limits_card, permissions_form};
use super::{activity, overview};
use crate::audit::ObjectKind;
use crate::definitions::commands::VHOST_LIMITS;
use crate::management::console::actions::admin::{
    ADD_VHOST, DELETE_VHOST, LIFT_VHOST_LIMIT, SET_VHOST_LIMIT, UPDATE_VHOST, vhost_settings,
};
use crate::management::console::form::fingerprint;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{
    card, comma_separated, count, facts, live, plain, rate, text,
};
use crate::management::documents::projection::Document;
use crate::management::operations::{users, vhosts};
use crate::management::{Result, UserTag};

const COLUMNS: [Column; 6] = [
    Column::text("Name", "name", |_, row| {
        Link::named("vhost", text(&row["name"])).labelled(text(&row["name"]))
    }),
    Column::text("Description", "description", |_, row| {
        plain(&row["description"])
    })
    .minor(),
    Column::number("Ready", "messages_ready", |_, row| {
        count(&row["messages_ready"])
    }),
    Column::number("Unacked", "messages_unacknowledged", |_, row| {
        count(&row["messages_unacknowledged"])
    }),
    Column::number(
        "Publish/s",
        "message_stats.publish_details.rate",
        |_, row| rate(&row["message_stats"]["publish_details"]),
    )
    .minor(),
    Column::number(
        "Deliver/s",
        "message_stats.deliver_get_details.rate",
        |_, row| rate(&row["message_stats"]["deliver_get_details"]),
    )
    .minor(),
];

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let vhosts = vhosts::list(request);
    let table = Table::new("vhosts", &COLUMNS).searchable(request, &vhosts)?;
    let fields = form_fields(Field::text("name", "Name").required(), &Value::Null);
    let body = html! {
        @if request.caller.is(UserTag::Administrator) {
            (request.folded_form("New vhost", &ADD_VHOST, &fields))
        }
        (table)
    };
    Ok(Page::new("Vhosts", body))
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let name = request.query("name");
    let lookup = async { vhosts::find(request, name) };
    let found = request.find("vhost", &["name"], lookup).await?;
    let vhost = found.to_full_json(request);

    let is_administrator = request.caller.is(UserTag::Administrator);
    let settings = if is_administrator {
        let mut fields = form_fields(Field::hidden("name", name), &vhost).to_vec();
        fields.push(Field::checkbox(
            "tracing",
            "Copy messages to amq.rabbitmq.trace",
            vhost["tracing"] == true,
        ));
        fields.push(Field::seen(&fingerprint(&vhost_settings(
            &request.catalog,
            &found,
        ))));
        request.form(&UPDATE_VHOST, &fields)
    } else {
        facts(&[
            ("Description", plain(&vhost["description"])),
            ("Default queue type", plain(&vhost["default_queue_type"])),
        ])
    };
    let permissions = if is_administrator {
        permissions_card(request, name).await?
    } else {
        Markup::default()
    };
    let activity = activity::card(request, ObjectKind::Vhost, None, name).await?;
    let body = html! {
        (live("vhost", overview::history(request, [&found].into_iter())))
        .columns { (card("Settings", settings)) (limits(request, name, is_administrator)) }
        (permissions)
        (activity)
    };
    let tools = html! {
        a.button href=(Link::to("queues").with("vhost", name)) { "Queues" }
        a.button href=(Link::to("topology").with("vhost", name)) { "Topology" }
        @if is_administrator { (request.button(&DELETE_VHOST, &[("name", name)])) }
    };
    Ok(Page::new(name, body).about("Vhost", "").with_tools(tools))
}

/// Empty for a monitor who may know of the vhost, but may not enter it.
fn limits(request: &PageRequest, vhost: &str, may_change: bool) -> Markup {
    let Ok(mut entries) = vhosts::limits(request, Some(vhost)) else {
        return Markup::default();
    };
    // A vhost without limits has no entry.
    let entry = entries.pop().unwrap_or_default();
    let actions = may_change.then_some(LimitActions {
        set: &SET_VHOST_LIMIT,
        lift: &LIFT_VHOST_LIMIT,
    });
    let limit_names = VHOST_LIMITS.map(|(name, _)| name);
    limits_card(request, &entry["value"], limit_names, actions)
}

async fn permissions_card(request: &PageRequest, vhost: &str) -> Result<Markup> {
    let filter = users::Filter {
        vhost: Some(vhost),
        user: None,
    };
    let permissions = users::permissions(&request.admit().await?, filter)?;
    let table = Table::new("permissions", &PERMISSIONS).embedded(request, &permissions)?;
    let user = Field::text("user", "User").required();
    let form = permissions_form(request, user, Field::hidden("vhost", vhost));
    Ok(card("Permissions", html! { (table) (form) }))
}

/// `vhost` fills the form in. It is null for a new vhost.
fn form_fields(name: Field, vhost: &Value) -> [Field; 5] {
    [
        name,
        Field::text("description", "Description").value(text(&vhost["description"])),
        Field::text("tags", "Tags").value(&comma_separated(&vhost["tags"])),
        Field::choice(
            "default_queue_type",
            "Default queue type",
            ["classic", "quorum"],
        )
        .value(text(&vhost["default_queue_type"])),
        Field::checkbox(
            "protected",
            "Protected from deletion",
            vhost["protected_from_deletion"] == true,
        ),
    ]
}
