//! Vhosts, with their history, limits and users.

use maud::html;
use serde_json::Value;

use super::{Page, overview, users};
use crate::definitions::commands::VHOST_LIMITS;
use crate::management::console::actions::{
    ADD_VHOST, DELETE_VHOST, LIMIT_VHOST, UNLIMIT_VHOST, UPDATE_VHOST,
};
use crate::management::console::field::Field;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::{card, count, facts, live, plain, rate, text, words};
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

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "vhosts",
        source: Link::to("vhosts"),
        columns: &COLUMNS,
    }
    .searchable(visit, None)
    .await?;
    let fields = fields(Field::text("name", "Name").required(), &Value::Null);
    let body = html! {
        @if visit.caller.is(UserTag::Administrator) { (visit.folded_form("New vhost", &ADD_VHOST, &fields)) }
        (table)
    };
    Ok(Page::new("Vhosts", body))
}

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let (name, vhost) = (
        visit.query("name"),
        visit.fetch("vhost", "vhosts/{}", &["name"]).await?,
    );
    let is_administrator = visit.caller.is(UserTag::Administrator);
    // A monitor may know of a vhost that it may not enter.
    let limits = visit
        .api
        .get(&Link::api("vhost-limits/{}", &[name]))
        .await
        .ok();
    let permissions = Table {
        noun: "permissions",
        source: Link::api("vhosts/{}/permissions", &[name]),
        columns: &users::PERMISSIONS,
    };
    let permissions = if is_administrator {
        Some(permissions.embedded(visit).await?)
    } else {
        None
    };
    let settings = match is_administrator {
        true => visit.form(&UPDATE_VHOST, &fields(Field::hidden("name", name), &vhost)),
        false => facts(&[
            ("Description", plain(&vhost["description"])),
            ("Default queue type", plain(&vhost["default_queue_type"])),
        ]),
    };
    let actions = is_administrator.then_some([&LIMIT_VHOST, &UNLIMIT_VHOST]);
    let user = Field::text("user", "User").required();
    let body = html! {
        (live("vhost", overview::history(visit, visit.monitored_vhosts().filter(|vhost| *vhost.name == *name))))
        .columns {
            (card("Settings", settings))
            @if let Some(limits) = limits {
                (users::limits(visit, &limits[0]["value"], VHOST_LIMITS.map(|(name, _)| name), actions))
            }
        }
        @if let Some(permissions) = permissions {
            (card("Permissions", html! {
                (permissions) (users::permitting(visit, user, Field::hidden("vhost", name)))
            }))
        }
    };
    let tools = html! {
        a.button href=(Link::to("queues").with("vhost", name)) { "Queues" }
        a.button href=(Link::to("topology").with("vhost", name)) { "Topology" }
        @if is_administrator { (visit.button(&DELETE_VHOST, &[("name", name)])) }
    };
    Ok(Page::new(name, body).about("Vhost", "").with_tools(tools))
}

fn fields(name: Field, vhost: &Value) -> [Field; 5] {
    [
        name,
        Field::text("description", "Description").value(text(&vhost["description"])),
        Field::text("tags", "Tags").value(&words(&vhost["tags"])),
        Field::choice(
            "default_queue_type",
            "Default queue type",
            ["classic", "quorum"],
        )
        .value(text(&vhost["default_queue_type"])),
        Field::tick(
            "protected",
            "Protected from deletion",
            vhost["protected_from_deletion"] == true,
        ),
    ]
}
