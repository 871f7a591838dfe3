//! The lists of policies and operator policies, and the page of one.

use maud::{Markup, html};
use serde_json::Value;

use super::activity;
use crate::audit::ObjectKind;
use crate::catalog::{ApplyTo, PolicyKind};
use crate::management::Result;
use crate::management::access::rule::Rule;
use crate::management::console::action::{Action, reword_not_found};
use crate::management::console::actions::policies::{
    DELETE_OPERATOR_POLICY, DELETE_POLICY, NUMBER_KEYS, PUT_OPERATOR_POLICY, PUT_POLICY, TEXT_KEYS,
};
use crate::management::console::form::fingerprint;
use crate::management::console::link::Link;
use crate::management::console::link::exchange_label;
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::field::Field;
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table};
use crate::management::console::view::widgets::{card, literal, pairs, plain, tabs, text};
use crate::management::operations::policies::{self, Kind};

const OVERFLOWS: [&str; 5] = [
    "",
    "drop-head",
    "drop-lowest-priority",
    "reject-publish",
    "reject-publish-dlx",
];

/// The words, links and actions in which the pages of the two kinds of policy differ.
struct Wording {
    singular: &'static str,
    plural: &'static str,
    list_path: &'static str,
    show_path: &'static str,
    put: &'static Action,
    delete: &'static Action,
}

static ORDINARY: Wording = Wording {
    singular: "Policy",
    plural: "Policies",
    list_path: "policies",
    show_path: "policy",
    put: &PUT_POLICY,
    delete: &DELETE_POLICY,
};

static OPERATOR: Wording = Wording {
    singular: "Operator policy",
    plural: "Operator policies",
    list_path: "operator-policies",
    show_path: "operator-policy",
    put: &PUT_OPERATOR_POLICY,
    delete: &DELETE_OPERATOR_POLICY,
};

fn wording<K: Kind>() -> &'static Wording {
    match K::KIND {
        PolicyKind::Ordinary => &ORDINARY,
        PolicyKind::Operator => &OPERATOR,
    }
}

fn columns<K: Kind>() -> [Column; 6] {
    [
        Column::text("Name", "name", name_cell::<K>),
        Column::VHOST,
        Column::text("Pattern", "pattern", |_, row| {
            literal(text(&row["pattern"]))
        }),
        Column::text("Applies to", "apply-to", |_, row| plain(&row["apply-to"])).minor(),
        Column::text("Definition", "", |_, row| pairs(&row["definition"]))
            .also_showing("definition"),
        Column::number("Priority", "priority", |_, row| plain(&row["priority"])).minor(),
    ]
}

pub(crate) async fn list<K: Kind>(request: &PageRequest) -> Result<Page> {
    let wording = wording::<K>();
    let policies =
        policies::list::<K>(request, request.optional_query("vhost")).map_err(reword_not_found)?;
    let table = Table::new("policies", &columns::<K>())
        .with_vhost_choice()
        .searchable(request, &policies)?;
    let name = Field::text("name", "Name")
        .required()
        .hint("It replaces one of the same name");
    let fields = form_fields::<K>(name, request.vhost_field(), &Value::Null);
    let kinds = [&ORDINARY, &OPERATOR].map(|kind| {
        (
            kind.plural,
            Link::to(kind.list_path).with("vhost", request.query("vhost")),
        )
    });
    let body = html! {
        (tabs("Kinds of policy", &kinds, wording.plural))
        @if may_edit::<K>(request) { (request.folded_form("New policy", wording.put, &fields)) }
        (table)
    };
    Ok(Page::new("Policies", body))
}

pub(crate) async fn show<K: Kind>(request: &PageRequest) -> Result<Page> {
    let wording = wording::<K>();
    let vhost = request.query("vhost");
    let name = request.query("name");
    let lookup = async { policies::find::<K>(&request.admit().await?, vhost, name) };
    let policy = request.find("policy", &["vhost", "name"], lookup).await?;
    let mut fields = form_fields::<K>(
        Field::hidden("name", name),
        Field::hidden("vhost", vhost),
        &policy,
    );
    fields.push(Field::seen(&fingerprint(&policy)));
    let activity = activity::card(request, ObjectKind::Policy, Some(vhost), name).await?;
    let form = request.form(wording.put, &fields);
    let delete = request.button(wording.delete, &[("vhost", vhost), ("name", name)]);
    Ok(
        Page::new(name, html! { (card("Settings", form)) (activity) })
            .about(wording.singular, vhost)
            .with_tools(delete),
    )
}

/// Decides only what is offered. The operations check the tag themselves.
fn may_edit<K: Kind>(request: &PageRequest) -> bool {
    request.caller.is(K::Editor::TAG)
}

fn name_cell<K: Kind>(request: &PageRequest, policy: &Value) -> Markup {
    let name = text(&policy["name"]);
    if !may_edit::<K>(request) {
        return html! { (name) };
    }
    Link::within(wording::<K>().show_path, text(&policy["vhost"]), name).labelled(name)
}

/// `policy` fills the form in. It is null for a new policy.
fn form_fields<K: Kind>(name: Field, vhost: Field, policy: &Value) -> Vec<Field> {
    let mut fields = vec![
        name,
        vhost,
        Field::text("pattern", "Pattern")
            .value(text(&policy["pattern"]))
            .required()
            .hint("A regular expression for names; .* matches all"),
        Field::choice("apply-to", "Applies to", ApplyTo::ALL.map(ApplyTo::name))
            .value(text(&policy["apply-to"])),
        Field::number("priority", "Priority")
            .value(&policy["priority"].as_i64().unwrap_or_default().to_string()),
    ];
    let mut definition = policy["definition"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    let text_keys = if K::KIND == PolicyKind::Ordinary {
        &TEXT_KEYS[..]
    } else {
        &[]
    };
    for &key in NUMBER_KEYS.iter().chain(text_keys) {
        let value = match definition.get(key) {
            Some(Value::String(name)) if key == "dead-letter-exchange" => {
                exchange_label(name).to_owned()
            }
            Some(Value::String(text)) => text.clone(),
            Some(number) => number.to_string(),
            None => String::new(),
        };
        // A blank field means no key, so an empty value stays among the other keys.
        if !value.is_empty() {
            definition.remove(key);
        }
        fields.push(key_field(key).value(&value));
    }
    let others: Vec<_> = definition
        .iter()
        .map(|(key, value)| format!("{key} = {value}"))
        .collect();
    let hint = "One name = value on each line, such as alternate-exchange, consumer-timeout or dead-letter-strategy";
    fields.push(
        Field::table("definition", "Other keys")
            .value(&others.join("\n"))
            .hint(hint),
    );
    fields
}

fn key_field(key: &'static str) -> Field {
    match key {
        "max-length" => Field::number(key, key).hint("The most ready messages"),
        "max-length-bytes" => Field::number(key, key).hint("The most bytes of ready messages"),
        "message-ttl" => Field::number(key, key).hint("Milliseconds until a message expires"),
        "expires" => Field::number(key, key).hint("Milliseconds until an unused queue is deleted"),
        "delivery-limit" => Field::number(key, key).hint("How often a message may be requeued"),
        "overflow" => Field::choice(key, key, OVERFLOWS).hint("What a full queue does"),
        "dead-letter-exchange" => Field::text(key, key).hint("amq.default routes by queue name"),
        _ => Field::text(key, key),
    }
}
