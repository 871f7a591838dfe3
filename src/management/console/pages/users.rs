//! Users, with their permissions and limits.

use maud::{Markup, html};
use serde_json::Value;

use super::Page;
use crate::definitions::commands::USER_LIMITS;
use crate::management::Result;
use crate::management::console::action::Action;
use crate::management::console::actions::{
    ADD_USER, DELETE_USER, LIMIT_USER, PERMIT, PERMIT_TOPICS, REVOKE, REVOKE_TOPICS, UNLIMIT_USER,
    UPDATE_USER,
};
use crate::management::console::field::Field;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::{card, count, facts, items, literal, plain, text, words};

const TAGS: &str = "Any of administrator, monitoring, policymaker and management, with commas";
const VHOSTS_SHOWN: usize = 5;

const COLUMNS: [Column; 4] = [
    Column::text("Name", "name", |_, row| {
        Link::named("user", text(&row["name"])).labelled(text(&row["name"]))
    }),
    Column::text(
        "Tags",
        "tags",
        |_, row| html! { @for tag in items(&row["tags"]) { span.badge { (text(tag)) } " " } },
    ),
    Column::text("May use", "", vhosts_of).minor(),
    Column::text("Password", "", |_, row| {
        plain(&(row["password_hash"] != "").into())
    })
    .minor(),
];

const WRITE: Column = Column::text("Write", "write", |_, row| literal(text(&row["write"])));
const READ: Column = Column::text("Read", "read", |_, row| literal(text(&row["read"])));
const VHOST: Column = Column::text("Vhost", "vhost", |_, row| {
    Link::named("vhost", text(&row["vhost"])).labelled(text(&row["vhost"]))
});

pub(crate) const PERMISSIONS: [Column; 6] = [
    Column::text("User", "user", |_, row| {
        Link::named("user", text(&row["user"])).labelled(text(&row["user"]))
    }),
    VHOST,
    Column::text("Configure", "configure", |_, row| {
        literal(text(&row["configure"]))
    }),
    WRITE,
    READ,
    Column::number("", "", |visit, row| {
        visit.button(
            &REVOKE,
            &["vhost", "user"].map(|name| (name, text(&row[name]))),
        )
    }),
];

const TOPIC_PERMISSIONS: [Column; 5] = [
    VHOST,
    Column::text("Exchange", "exchange", |_, row| plain(&row["exchange"])),
    WRITE,
    READ,
    Column::number("", "", |visit, row| {
        visit.button(
            &REVOKE_TOPICS,
            &["vhost", "user", "exchange"].map(|name| (name, text(&row[name]))),
        )
    }),
];

pub(crate) async fn list(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "users",
        source: Link::to("users"),
        columns: &COLUMNS,
    }
    .searchable(visit, None)
    .await?;
    let fields = [
        Field::text("name", "Name").required(),
        Field::password("password", "Password").hint("If blank, the user cannot log in with one"),
        Field::text("tags", "Tags").hint(TAGS),
    ];
    Ok(Page::new(
        "Users",
        html! { (visit.folded_form("New user", &ADD_USER, &fields)) (table) },
    ))
}

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let (name, user) = (
        visit.query("name"),
        visit.fetch("user", "users/{}", &["name"]).await?,
    );
    let source = |template| Link::api(template, &[name]);
    let permissions = Table {
        noun: "permissions",
        source: source("users/{}/permissions"),
        columns: &PERMISSIONS[1..],
    };
    let topics = Table {
        noun: "topic permissions",
        source: source("users/{}/topic-permissions"),
        columns: &TOPIC_PERMISSIONS,
    };
    let (permissions, topics) = (
        permissions.embedded(visit).await?,
        topics.embedded(visit).await?,
    );
    let settings = [
        Field::hidden("name", name),
        Field::text("tags", "Tags")
            .value(&words(&user["tags"]))
            .hint(TAGS),
        Field::password("password", "New password").hint("If blank, it stays as it is"),
    ];
    let topic_fields = [
        Field::hidden("user", name),
        visit.vhost_field(),
        Field::text("exchange", "Topic exchange")
            .value("amq.topic")
            .required(),
        Field::text("write", "Keys to publish with").value(".*"),
        Field::text("read", "Keys to bind with").value(".*"),
    ];
    let body = html! {
        (card("Permissions", html! {
            (permissions) (permitting(visit, Field::hidden("user", name), visit.vhost_field()))
        }))
        (card("Topic permissions", html! {
            (topics) (visit.folded_form("Restrict routing keys", &PERMIT_TOPICS, &topic_fields))
        }))
        .columns {
            (card("Settings", visit.form(&UPDATE_USER, &settings)))
            (limits(visit, &user["limits"], USER_LIMITS.map(|(name, _)| name), Some([&LIMIT_USER, &UNLIMIT_USER])))
        }
    };
    Ok(Page::new(name, body)
        .about("User", "")
        .with_tools(visit.button(&DELETE_USER, &[("name", name)])))
}

pub(crate) fn permitting(visit: &PageRequest, user: Field, vhost: Field) -> Markup {
    let pattern = |name, label| {
        Field::text(name, label)
            .value(".*")
            .hint("A regular expression for names; blank allows none")
    };
    let fields = [
        user,
        vhost,
        pattern("configure", "Configure"),
        pattern("write", "Write"),
        pattern("read", "Read"),
    ];
    visit.folded_form("Grant permissions", &PERMIT, &fields)
}

/// The limits of the user or vhost that the page is about. `actions` set and lift one, if the caller may.
pub(crate) fn limits(
    visit: &PageRequest,
    values: &Value,
    known: [&str; 2],
    actions: Option<[&Action; 2]>,
) -> Markup {
    let name = visit.query("name");
    let row = |limit: &str| {
        html! {
            @if values[limit].is_null() { "unlimited" } @else {
                (count(&values[limit])) " "
                @if let Some([_, lift]) = actions { (visit.button(lift, &[("name", name), ("limit", limit)])) }
            }
        }
    };
    let fields = [
        Field::hidden("name", name),
        Field::choice("limit", "Limit", known),
        Field::number("value", "At most").required(),
    ];
    let body = html! {
        (facts(&known.map(|limit| (limit, row(limit)))))
        @if let Some([set, _]) = actions { (visit.folded_form("Set a limit", set, &fields)) }
    };
    card("Limits", body)
}

fn vhosts_of(visit: &PageRequest, user: &Value) -> Markup {
    let held = visit
        .catalog
        .user(text(&user["name"]))
        .into_iter()
        .flat_map(|user| user.permissions.keys());
    let names: Vec<&str> = held.map(|name| &**name).take(VHOSTS_SHOWN + 1).collect();
    html! {
        (names[..names.len().min(VHOSTS_SHOWN)].join(", "))
        @if names.len() > VHOSTS_SHOWN { ", …" } @else if names.is_empty() { span.zero { "no vhost" } }
    }
}
