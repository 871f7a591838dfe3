//! Verbs for policies, operator policies and runtime parameters.

use hyper::Method;
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{NotFound, Result, Status};
use super::json_argument;
use super::output::{Column, Output, Style, column, items, text};
use super::session::Session;

const VALUE: Column = column("value").styled(Style::JsonText);

const POLICY_EXAMPLE: &str = "\
Example:
  lepus ctl set_policy retry '^orders$' '{\"dead-letter-exchange\": \"dlx\"}' --apply-to queues";

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// List a vhost's policies
    ListPolicies,
    /// Create or replace a policy
    #[command(after_help = POLICY_EXAMPLE)]
    SetPolicy(Policy),
    /// Remove a policy
    ClearPolicy { name: String },
    /// List a vhost's operator policies
    ListOperatorPolicies,
    /// Create or replace an operator policy, which caps what policies and arguments may ask for
    SetOperatorPolicy(Policy),
    /// Remove an operator policy
    ClearOperatorPolicy { name: String },
    /// List a vhost's runtime parameters
    ListParameters,
    /// Set a runtime parameter to a JSON value
    SetParameter {
        component: String,
        name: String,
        json: String,
    },
    /// Remove a runtime parameter
    ClearParameter { component: String, name: String },
    /// List the global parameters
    ListGlobalParameters,
    /// Set a global parameter to a JSON value
    SetGlobalParameter { name: String, json: String },
    /// Remove a global parameter
    ClearGlobalParameter { name: String },
}

#[derive(clap::Args)]
pub(crate) struct Policy {
    name: String,
    /// A regular expression for the names that it applies to
    pattern: String,
    /// A JSON object
    definition: String,
    /// Of the policies that match, the highest applies
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i64,
    /// all, queues, classic_queues, quorum_queues or exchanges
    #[arg(long, value_name = "KIND")]
    apply_to: Option<String>,
    /// Show which queues it would touch and what it would drop, and change nothing
    #[arg(long = "dry-run")]
    dry_run: bool,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        let vhost = session.vhost();
        match self {
            Verb::ListPolicies => list_policies(session, "policies"),
            Verb::ListOperatorPolicies => list_policies(session, "operator-policies"),
            Verb::SetPolicy(policy) => policy.set(session, "policies", "all"),
            Verb::SetOperatorPolicy(policy) => policy.set(session, "operator-policies", "queues"),
            Verb::ClearPolicy { name } => {
                let path = ["policies", vhost, &name];
                clear(session, &path, format!("policy \"{name}\""))
            }
            Verb::ClearOperatorPolicy { name } => {
                let path = ["operator-policies", vhost, &name];
                clear(session, &path, format!("operator policy \"{name}\""))
            }
            Verb::ListParameters => {
                session.banner(format!("Listing runtime parameters for vhost \"{vhost}\""));
                session.require_vhost(Status::BadData)?;
                let mut list = session.get(&["parameters"])?;
                if let Some(parameters) = list.as_array_mut() {
                    parameters.retain(|parameter| parameter["vhost"] == vhost);
                }
                let columns = [column("component"), column("name"), VALUE];
                Ok(Output::table(&list, &columns))
            }
            Verb::SetParameter {
                component,
                name,
                json,
            } => {
                session.banner(format!(
                    "Setting parameter \"{name}\" of component \"{component}\" in vhost \"{vhost}\""
                ));
                let body = json!({ "value": json_argument(&json)? });
                session.in_vhost(session.put(&["parameters", &component, vhost, &name], body))?;
                Ok(Output::Nothing)
            }
            Verb::ClearParameter { component, name } => {
                let path = ["parameters", &component, vhost, &name];
                clear(session, &path, format!("parameter \"{name}\""))
            }
            Verb::ListGlobalParameters => {
                session.banner("Listing global runtime parameters");
                let list = session.get(&["global-parameters"])?;
                Ok(Output::table(&list, &[column("name"), VALUE]))
            }
            Verb::SetGlobalParameter { name, json } => {
                session.banner(format!("Setting global runtime parameter \"{name}\""));
                let body = json!({ "value": json_argument(&json)? });
                session.put(&["global-parameters", &name], body)?;
                Ok(Output::Nothing)
            }
            Verb::ClearGlobalParameter { name } => {
                let path = ["global-parameters", &name];
                clear(session, &path, format!("global parameter \"{name}\""))
            }
        }
    }
}

impl Policy {
    fn set(self, session: &Session, route: &str, default_apply_to: &str) -> Result<Output> {
        let Policy {
            name,
            pattern,
            definition,
            priority,
            apply_to,
            dry_run,
        } = self;
        let verb = if dry_run { "Trying" } else { "Setting" };
        session.banner(format!(
            "{verb} policy \"{name}\" for pattern \"{pattern}\" in vhost \"{}\"",
            session.vhost()
        ));
        let body = json!({
            "pattern": pattern,
            "definition": json_argument(&definition)?,
            "priority": priority,
            "apply-to": apply_to.as_deref().unwrap_or(default_apply_to),
        });
        let request =
            Request::new(Method::PUT, &[route, session.vhost(), &name]).body(body.to_string());
        let json = session.in_vhost(session.send(request.query("dry_run", dry_run)))?;
        if !dry_run {
            return Ok(Output::Nothing);
        }
        let lines = preview_lines(&json);
        Ok(Output::Report { lines, json })
    }
}

fn preview_lines(preview: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for queue in items(&preview["queues"]) {
        lines.push(format!("queue {}", text(&queue["name"])));
        lines.extend(
            items(&queue["effects"])
                .iter()
                .map(|effect| format!("  {}", text(effect))),
        );
    }
    lines.extend(
        items(&preview["exchanges"])
            .iter()
            .map(|name| format!("exchange {}", text(name))),
    );
    if lines.is_empty() {
        lines.push("It would apply to nothing that exists now".into());
    }
    lines.extend(
        items(&preview["warnings"])
            .iter()
            .map(|warning| text(warning).to_owned()),
    );
    lines
}

fn list_policies(session: &Session, route: &str) -> Result<Output> {
    session.banner(format!(
        "Listing {} for vhost \"{}\"",
        route.replace('-', " "),
        session.vhost()
    ));
    let definition = column("definition").styled(Style::JsonText);
    let columns = [
        column("vhost"),
        column("name"),
        column("pattern"),
        column("apply-to"),
        definition,
        column("priority"),
    ];
    let policies = session.in_vhost(session.get(&[route, session.vhost()]))?;
    Ok(Output::table(&policies, &columns))
}

fn clear(session: &Session, path: &[&str], what: String) -> Result<Output> {
    session.banner(format!("Clearing {what}"));
    session.delete(path).or_missing(Status::Unavailable, what)?;
    Ok(Output::Nothing)
}
