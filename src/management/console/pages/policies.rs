//! Policies and operator policies.

use maud::{Markup, html};
use serde_json::Value;

use super::Page;
use crate::catalog::{ApplyTo, PolicyKind};
use crate::management::console::action::Action;
use crate::management::console::actions::{
    DELETE_OPERATOR_POLICY, DELETE_POLICY, PUT_OPERATOR_POLICY, PUT_POLICY,
};
use crate::management::console::field::Field;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::console::table::{Column, Table};
use crate::management::console::widgets::{card, literal, pairs, plain, tabs, text};
use crate::management::{Result, UserTag};

/// How the two kinds differ.
struct Kind {
    title: &'static str,
    plural: &'static str,
    /// Of the list's page, and in the API.
    list_path: &'static str,
    path: &'static str,
    /// Who may change one.
    rank: UserTag,
    put: &'static Action,
    delete: &'static Action,
}

static KINDS: [Kind; 2] = [
    Kind {
        title: "Policy",
        plural: "Policies",
        list_path: "policies",
        path: "policy",
        rank: UserTag::Policymaker,
        put: &PUT_POLICY,
        delete: &DELETE_POLICY,
    },
    Kind {
        title: "Operator policy",
        plural: "Operator policies",
        list_path: "operator-policies",
        path: "operator-policy",
        rank: UserTag::Administrator,
        put: &PUT_OPERATOR_POLICY,
        delete: &DELETE_OPERATOR_POLICY,
    },
];

const COLUMNS: [Column; 6] = [
    Column::text("Name", "name", name),
    Column::VHOST,
    Column::text("Pattern", "pattern", |_, row| {
        literal(text(&row["pattern"]))
    }),
    Column::text("Applies to", "apply-to", |_, row| plain(&row["apply-to"])).minor(),
    Column::text("Definition", "", |_, row| pairs(&row["definition"])),
    Column::number("Priority", "priority", |_, row| plain(&row["priority"])).minor(),
];

pub(crate) async fn list(visit: &PageRequest, kind: PolicyKind) -> Result<Page> {
    let kind = &KINDS[usize::from(kind == PolicyKind::Operator)];
    let table = Table {
        noun: "policies",
        source: Link::to(kind.list_path),
        columns: &COLUMNS,
    };
    let table = table
        .searchable(visit, Some(&format!("{}/{{}}", kind.list_path)))
        .await?;
    let name = Field::text("name", "Name")
        .required()
        .hint("It replaces one of the same name");
    let body = html! {
        (tabs("Kinds of policy", &KINDS.each_ref().map(|kind| (kind.plural, Link::to(kind.list_path))), kind.plural))
        @if visit.caller.is(kind.rank) {
            (visit.folded_form("New policy", kind.put, &fields(name, visit.vhost_field(), &Value::Null)))
        }
        (table)
    };
    Ok(Page::new("Policies", body))
}

pub(crate) async fn show(visit: &PageRequest, kind: PolicyKind) -> Result<Page> {
    let (kind, vhost, name) = (
        &KINDS[usize::from(kind == PolicyKind::Operator)],
        visit.query("vhost"),
        visit.query("name"),
    );
    let policy = visit
        .fetch(
            "policy",
            &format!("{}/{{}}/{{}}", kind.list_path),
            &["vhost", "name"],
        )
        .await?;
    let form = visit.form(
        kind.put,
        &fields(
            Field::hidden("name", name),
            Field::hidden("vhost", vhost),
            &policy,
        ),
    );
    let delete = visit.button(kind.delete, &[("vhost", vhost), ("name", name)]);
    Ok(Page::new(name, card("Settings", form))
        .about(kind.title, vhost)
        .with_tools(delete))
}

fn name(visit: &PageRequest, policy: &Value) -> Markup {
    let name = text(&policy["name"]);
    match KINDS
        .iter()
        .find(|kind| kind.list_path == visit.route.path && visit.caller.is(kind.rank))
    {
        Some(kind) => Link::within(kind.path, text(&policy["vhost"]), name).labelled(name),
        None => html! { (name) },
    }
}

fn fields(name: Field, vhost: Field, policy: &Value) -> [Field; 6] {
    let definition = policy["definition"].as_object().into_iter().flatten();
    let definition: String = definition
        .map(|(name, value)| format!("{name} = {value}\n"))
        .collect();
    [
        name,
        vhost,
        Field::text("pattern", "Pattern")
            .value(text(&policy["pattern"]))
            .hint("A regular expression for names"),
        Field::choice("apply-to", "Applies to", ApplyTo::ALL.map(ApplyTo::name))
            .value(text(&policy["apply-to"])),
        Field::number("priority", "Priority")
            .value(&policy["priority"].as_i64().unwrap_or_default().to_string()),
        Field::table("definition", "Definition")
            .value(&definition)
            .hint("One on each line, such as max-length = 1000"),
    ]
}
