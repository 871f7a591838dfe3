//! The list of users, and the page of one with its permissions and limits.

use maud::{Markup, html};
use serde_json::Value;

use super::activity;
use crate::audit::ObjectKind;
use crate::definitions::commands::USER_LIMITS;
use crate::management::Error;
use crate::management::Result;
use crate::management::console::action::Action;
use crate::management::console::actions::users::{
    ADD_USER, CLEAR_PERMISSIONS, CLEAR_TOPIC_PERMISSIONS, DELETE_USER, LIFT_USER_LIMIT,
    SAVE_PERMISSIONS, SET_PERMISSIONS, SET_TOPIC_PERMISSIONS, SET_USER_LIMIT, UPDATE_USER,
};
use crate::management::console::form::fingerprint;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{
    card, comma_separated, count, facts, items, literal, plain, text,
};
use crate::management::operations::users::{self, Filter};

const TAGS_HINT: &str = "Any of administrator, monitoring, policymaker and management, with commas";
const MAX_VHOSTS_SHOWN: usize = 5;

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
        let has_password = row["password_hash"] != "";
        plain(&has_password.into())
    })
    .minor(),
];

const WRITE: Column = Column::text("Write", "write", |_, row| literal(text(&row["write"])));
const READ: Column = Column::text("Read", "read", |_, row| literal(text(&row["read"])));
const VHOST: Column = Column::text("Vhost", "vhost", |_, row| {
    Link::named("vhost", text(&row["vhost"])).labelled(text(&row["vhost"]))
});

/// The first column is the user, which a user's own page leaves out.
pub(super) const PERMISSIONS: [Column; 6] = [
    Column::text("User", "user", |_, row| {
        Link::named("user", text(&row["user"])).labelled(text(&row["user"]))
    }),
    VHOST,
    Column::text("Configure", "configure", |_, row| {
        literal(text(&row["configure"]))
    }),
    WRITE,
    READ,
    Column::number("", "", |request, row| {
        let edit = Link::within("permission", text(&row["vhost"]), text(&row["user"]));
        let fields = ["vhost", "user"].map(|name| (name, text(&row[name])));
        html! { a.button href=(edit) { "Edit" } " " (request.button(&CLEAR_PERMISSIONS, &fields)) }
    }),
];

const TOPIC_PERMISSIONS: [Column; 5] = [
    VHOST,
    Column::text("Exchange", "exchange", |_, row| plain(&row["exchange"])),
    WRITE,
    READ,
    Column::number("", "", |request, row| {
        request.button(
            &CLEAR_TOPIC_PERMISSIONS,
            &["vhost", "user", "exchange"].map(|name| (name, text(&row[name]))),
        )
    }),
];

pub(crate) async fn list(request: &PageRequest) -> Result<Page> {
    let users = users::list(&request.admit().await?);
    let table = Table::new("users", &COLUMNS).searchable(request, &users)?;
    let fields = [
        Field::text("name", "Name").required(),
        Field::password("password", "Password").hint("If blank, the user cannot log in with one"),
        Field::text("tags", "Tags").hint(TAGS_HINT),
    ];
    let form = request.folded_form("New user", &ADD_USER, &fields);
    Ok(Page::new("Users", html! { (form) (table) }))
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let name = request.query("name");
    let admitted = request.admit().await?;
    let lookup = async { users::find(&admitted, name) };
    let user = request.find("user", &["name"], lookup).await?;
    let filter = Filter {
        vhost: None,
        user: Some(name),
    };
    let permissions = users::permissions(&admitted, filter)?;
    let permissions =
        Table::new("permissions", &PERMISSIONS[1..]).embedded(request, &permissions)?;
    let topics = users::topic_permissions(&admitted, filter)?;
    let topics = Table::new("topic permissions", &TOPIC_PERMISSIONS).embedded(request, &topics)?;
    let settings = [
        Field::hidden("name", name),
        Field::text("tags", "Tags")
            .value(&comma_separated(&user["tags"]))
            .hint(TAGS_HINT),
        Field::seen(&user["tags"].to_string()),
        Field::password("password", "New password").hint("If blank, it stays as it is"),
    ];
    let topic_fields = [
        Field::hidden("user", name),
        request.vhost_field(),
        Field::text("exchange", "Topic exchange")
            .value("amq.topic")
            .required(),
        Field::text("write", "Keys to publish with").value(".*"),
        Field::text("read", "Keys to bind with").value(".*"),
    ];
    let limit_names = USER_LIMITS.map(|(name, _)| name);
    let limit_actions = LimitActions {
        set: &SET_USER_LIMIT,
        lift: &LIFT_USER_LIMIT,
    };
    let activity = activity::card(request, ObjectKind::User, None, name).await?;
    let body = html! {
        (card("Permissions", html! {
            (permissions)
            (permissions_form(request, Field::hidden("user", name), request.vhost_field()))
        }))
        (card("Topic permissions", html! {
            (topics)
            (request.folded_form("Restrict routing keys", &SET_TOPIC_PERMISSIONS, &topic_fields))
        }))
        .columns {
            (card("Settings", request.form(&UPDATE_USER, &settings)))
            (limits_card(request, &user["limits"], limit_names, Some(limit_actions)))
        }
        (activity)
    };
    Ok(Page::new(name, body)
        .about("User", "")
        .with_tools(request.button(&DELETE_USER, &[("name", name)])))
}

/// The permissions of the user `name` in one vhost, in a form that is filled in with them.
pub(crate) async fn edit_permissions(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let name = request.query("name");
    let filter = Filter {
        vhost: Some(vhost),
        user: Some(name),
    };
    let lookup = async {
        users::permissions(&request.admit().await?, filter)?
            .pop()
            .ok_or_else(Error::not_found)
    };
    let present = request
        .find("permission of", &["vhost", "name"], lookup)
        .await?;
    let mut fields = vec![
        Field::hidden("user", name),
        Field::hidden("vhost", vhost),
        Field::seen(&fingerprint(&present)),
    ];
    fields.extend(pattern_fields(|name| text(&present[name])));
    let body = card("Permissions", request.form(&SAVE_PERMISSIONS, &fields));
    Ok(Page::new(name, body).about("User", vhost))
}

pub(super) fn permissions_form(request: &PageRequest, user: Field, vhost: Field) -> Markup {
    let mut fields = vec![user, vhost];
    fields.extend(pattern_fields(|_| ".*"));
    request.folded_form("Grant permissions", &SET_PERMISSIONS, &fields)
}

fn pattern_fields<'a>(value_of: impl Fn(&str) -> &'a str) -> [Field; 3] {
    let labels = [
        ("configure", "Configure"),
        ("write", "Write"),
        ("read", "Read"),
    ];
    labels.map(|(name, label)| {
        Field::text(name, label)
            .value(value_of(name))
            .hint("A regular expression for names; blank allows none")
    })
}

#[derive(Clone, Copy)]
pub(super) struct LimitActions {
    pub(super) set: &'static Action,
    pub(super) lift: &'static Action,
}

/// The limits of the user or vhost that the page is about. `values` has those that are set, and
/// `actions` is `None` if the caller may not change them.
pub(super) fn limits_card(
    request: &PageRequest,
    values: &Value,
    limit_names: [&str; 2],
    actions: Option<LimitActions>,
) -> Markup {
    let name = request.query("name");
    let row = |limit: &str| {
        html! {
            @if values[limit].is_null() { "unlimited" } @else {
                (count(&values[limit])) " "
                @if let Some(actions) = actions {
                    (request.button(actions.lift, &[("name", name), ("limit", limit)]))
                }
            }
        }
    };
    let fields = [
        Field::hidden("name", name),
        Field::choice("limit", "Limit", limit_names),
        Field::number("value", "At most").required(),
    ];
    let body = html! {
        (facts(&limit_names.map(|limit| (limit, row(limit)))))
        @if let Some(actions) = actions {
            (request.folded_form("Set a limit", actions.set, &fields))
        }
    };
    card("Limits", body)
}

/// The first few vhosts in which a user has permissions.
fn vhosts_of(request: &PageRequest, user: &Value) -> Markup {
    let mut names: Vec<&str> = Vec::new();
    if let Some(user) = request.catalog.user(text(&user["name"])) {
        // One more than is shown tells whether there are more.
        let vhosts = user.permissions.keys().take(MAX_VHOSTS_SHOWN + 1);
        names.extend(vhosts.map(|name| &**name));
    }
    html! {
        (names[..names.len().min(MAX_VHOSTS_SHOWN)].join(", "))
        @if names.len() > MAX_VHOSTS_SHOWN { ", …" }
        @if names.is_empty() { span.zero { "no vhost" } }
    }
}
