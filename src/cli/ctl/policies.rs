//! Verbs for policies, operator policies and runtime parameters.

use serde_json::json;

use super::failure::{NotFound, Result, Status};
use super::output::{Column, Output, Style, column};
use super::session::Session;
use super::{done, json_argument};

const VALUE: Column = column("value").styled(Style::Encoded);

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
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        let vhost = ctl.vhost();
        match self {
            Verb::ListPolicies => list(ctl, "policies"),
            Verb::ListOperatorPolicies => list(ctl, "operator-policies"),
            Verb::SetPolicy(policy) => policy.set(ctl, "policies", "all"),
            Verb::SetOperatorPolicy(policy) => policy.set(ctl, "operator-policies", "queues"),
            Verb::ClearPolicy { name } => clear(
                ctl,
                &["policies", vhost, &name],
                format!("policy \"{name}\""),
            ),
            Verb::ClearOperatorPolicy { name } => clear(
                ctl,
                &["operator-policies", vhost, &name],
                format!("operator policy \"{name}\""),
            ),
            Verb::ListParameters => {
                ctl.banner(format!("Listing runtime parameters for vhost \"{vhost}\""));
                ctl.require_vhost(Status::BadData)?;
                let mut list = ctl.get(&["parameters"])?;
                list.as_array_mut()
                    .into_iter()
                    .for_each(|list| list.retain(|each| each["vhost"] == vhost));
                Ok(Output::table(
                    &list,
                    &[column("component"), column("name"), VALUE],
                ))
            }
            Verb::SetParameter {
                component,
                name,
                json,
            } => {
                ctl.banner(format!(
                    "Setting parameter \"{name}\" of component \"{component}\" in vhost \"{vhost}\""
                ));
                let body = json!({ "value": json_argument(&json)? });
                ctl.in_vhost(ctl.put(&["parameters", &component, vhost, &name], body))
                    .map(done)
            }
            Verb::ClearParameter { component, name } => clear(
                ctl,
                &["parameters", &component, vhost, &name],
                format!("parameter \"{name}\""),
            ),
            Verb::ListGlobalParameters => {
                ctl.banner("Listing global runtime parameters");
                Ok(Output::table(
                    &ctl.get(&["global-parameters"])?,
                    &[column("name"), VALUE],
                ))
            }
            Verb::SetGlobalParameter { name, json } => {
                ctl.banner(format!("Setting global runtime parameter \"{name}\""));
                ctl.put(
                    &["global-parameters", &name],
                    json!({ "value": json_argument(&json)? }),
                )
                .map(done)
            }
            Verb::ClearGlobalParameter { name } => clear(
                ctl,
                &["global-parameters", &name],
                format!("global parameter \"{name}\""),
            ),
        }
    }
}

impl Policy {
    fn set(self, ctl: &Session, route: &str, default_kind: &str) -> Result<Output> {
        let Policy {
            name,
            pattern,
            definition,
            priority,
            apply_to,
        } = self;
        ctl.banner(format!(
            "Setting policy \"{name}\" for pattern \"{pattern}\" in vhost \"{}\"",
            ctl.vhost()
        ));
        let body = json!({
            "pattern": pattern,
            "definition": json_argument(&definition)?,
            "priority": priority,
            "apply-to": apply_to.as_deref().unwrap_or(default_kind),
        });
        ctl.in_vhost(ctl.put(&[route, ctl.vhost(), &name], body))
            .map(done)
    }
}

fn list(ctl: &Session, route: &str) -> Result<Output> {
    ctl.banner(format!(
        "Listing {} for vhost \"{}\"",
        route.replace('-', " "),
        ctl.vhost()
    ));
    let definition = column("definition").styled(Style::Encoded);
    let columns = [
        column("vhost"),
        column("name"),
        column("pattern"),
        column("apply-to"),
        definition,
        column("priority"),
    ];
    Ok(Output::table(
        &ctl.in_vhost(ctl.get(&[route, ctl.vhost()]))?,
        &columns,
    ))
}

fn clear(ctl: &Session, path: &[&str], what: String) -> Result<Output> {
    ctl.banner(format!("Clearing {what}"));
    ctl.delete(path)
        .or_missing(Status::Unavailable, what)
        .map(done)
}
