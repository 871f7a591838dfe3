//! Verbs for virtual hosts, and for the limits on them and on users.

use serde_json::{Map, Value, json};

use super::failure::{NotFound, Result, Status};
use super::output::{Output, Style, column, items};
use super::session::Session;
use super::{done, json_argument};

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Create a virtual host
    AddVhost {
        name: String,
        #[command(flatten)]
        metadata: Metadata,
    },
    /// Change a virtual host's description, tags or default queue type
    UpdateVhostMetadata {
        name: String,
        #[command(flatten)]
        metadata: Metadata,
    },
    /// Delete a virtual host and all that is in it
    DeleteVhost { name: String },
    /// Make delete_vhost refuse a virtual host
    #[command(alias = "enable_vhost_protection_from_deletion")]
    ProtectVhost { name: String },
    /// Let a virtual host be deleted again
    #[command(alias = "disable_vhost_protection_from_deletion")]
    UnprotectVhost { name: String },
    /// Refused, as Lepus has no message tracing
    TraceOn,
    /// Confirm that message tracing is off
    TraceOff,
    /// Show a virtual host's limits
    ListVhostLimits {
        /// Those of every virtual host
        #[arg(long)]
        global: bool,
    },
    /// Replace a virtual host's limits: max-connections, max-queues
    #[command(
        after_help = "Example:\n  lepus ctl set_vhost_limits -p shop '{\"max-queues\": 100}'"
    )]
    SetVhostLimits { json: String },
    /// Remove a virtual host's limits
    ClearVhostLimits,
    /// Show a user's limits
    ListUserLimits {
        #[arg(long, default_value = "guest")]
        user: String,
        /// Those of every user
        #[arg(long)]
        global: bool,
    },
    /// Set limits on a user: max-connections, max-channels
    #[command(
        after_help = "Example:\n  lepus ctl set_user_limits billing '{\"max-connections\": 10}'"
    )]
    SetUserLimits { user: String, json: String },
    /// Remove one of a user's limits, or all
    ClearUserLimits {
        user: String,
        #[arg(value_parser = ["max-connections", "max-channels", "all"])]
        limit: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Metadata {
    #[arg(long)]
    description: Option<String>,
    /// Separated by commas
    #[arg(long)]
    tags: Option<String>,
    /// classic or quorum
    #[arg(long, value_name = "TYPE")]
    default_queue_type: Option<String>,
}

impl Metadata {
    fn fields(self) -> Map<String, Value> {
        let all = [
            ("description", self.description),
            ("tags", self.tags),
            ("default_queue_type", self.default_queue_type),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?.into())))
            .collect()
    }
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        if !matches!(
            self,
            Verb::ListVhostLimits { .. } | Verb::ListUserLimits { .. }
        ) {
            ctl.require_current_definitions()?;
        }
        match self {
            Verb::AddVhost { name, metadata } => {
                ctl.banner(format!("Adding vhost \"{name}\""));
                put(
                    ctl,
                    &name,
                    ctl.get(&["vhosts", &name]).optional()?.unwrap_or_default(),
                    metadata.fields(),
                )
            }
            Verb::UpdateVhostMetadata { name, metadata } => {
                ctl.banner(format!("Updating metadata of vhost \"{name}\""));
                put(
                    ctl,
                    &name,
                    named(ctl.get(&["vhosts", &name]), &name)?,
                    metadata.fields(),
                )
            }
            Verb::DeleteVhost { name } => {
                ctl.banner(format!("Deleting vhost \"{name}\""));
                named(ctl.delete(&["vhosts", &name]), &name).map(done)
            }
            Verb::ProtectVhost { name } => named(
                ctl.post(&["vhosts", &name, "deletion", "protection"], json!({})),
                &name,
            )
            .map(done),
            Verb::UnprotectVhost { name } => named(
                ctl.delete(&["vhosts", &name, "deletion", "protection"]),
                &name,
            )
            .map(done),
            Verb::TraceOn => trace(ctl, true),
            Verb::TraceOff => trace(ctl, false),
            Verb::ListVhostLimits { global: true } => {
                Limits::list_all(ctl, "vhost-limits", "vhost")
            }
            Verb::ListUserLimits { global: true, .. } => {
                Limits::list_all(ctl, "user-limits", "user")
            }
            Verb::ListVhostLimits { global: false } => Limits::of_vhost(ctl, "Listing")?.list(),
            Verb::ListUserLimits {
                user,
                global: false,
            } => Limits::of_user(ctl, "Listing", &user)?.list(),
            Verb::SetVhostLimits { json } => {
                let limits = Limits::of_vhost(ctl, "Setting")?;
                let given = limits.set(&json)?;
                limits.clear(|name| !given.contains_key(name))
            }
            Verb::SetUserLimits { user, json } => {
                Limits::of_user(ctl, "Setting", &user)?.set(&json).map(done)
            }
            Verb::ClearVhostLimits => Limits::of_vhost(ctl, "Clearing")?.clear(|_| true),
            Verb::ClearUserLimits { user, limit } => Limits::of_user(ctl, "Clearing", &user)?
                .clear(|name| limit == "all" || name == limit),
        }
    }
}

fn named(result: Result<Value>, name: &str) -> Result<Value> {
    result.or_missing(Status::BadData, format!("Virtual host '{name}'"))
}

/// A PUT replaces what it leaves out, so the fields that are not to change are sent again.
fn put(
    ctl: &Session,
    name: &str,
    existing: Value,
    mut changes: Map<String, Value>,
) -> Result<Output> {
    for field in ["description", "tags", "default_queue_type", "tracing"] {
        if let Some(value) = existing.get(field) {
            changes.entry(field).or_insert_with(|| value.clone());
        }
    }
    ctl.put(&["vhosts", name], changes.into()).map(done)
}

fn trace(ctl: &Session, on: bool) -> Result<Output> {
    ctl.banner(format!(
        "{} tracing for vhost \"{}\"",
        if on { "Starting" } else { "Stopping" },
        ctl.vhost()
    ));
    put(
        ctl,
        ctl.vhost(),
        ctl.require_vhost(Status::BadData)?,
        Map::from_iter([("tracing".to_owned(), on.into())]),
    )
}

/// The limits of one vhost or user.
struct Limits<'a> {
    ctl: &'a Session,
    route: &'static str,
    owner: &'a str,
    names: [&'static str; 2],
}

impl<'a> Limits<'a> {
    fn of_vhost(ctl: &'a Session, doing: &str) -> Result<Limits<'a>> {
        ctl.banner(format!("{doing} limits for vhost \"{}\"", ctl.vhost()));
        ctl.require_vhost(Status::BadData)?;
        Ok(Limits {
            ctl,
            route: "vhost-limits",
            owner: ctl.vhost(),
            names: ["max-connections", "max-queues"],
        })
    }

    fn of_user(ctl: &'a Session, doing: &str, user: &'a str) -> Result<Limits<'a>> {
        ctl.banner(format!("{doing} limits for user \"{user}\""));
        ctl.require_user(user, Status::NoUser)?;
        Ok(Limits {
            ctl,
            route: "user-limits",
            owner: user,
            names: ["max-connections", "max-channels"],
        })
    }

    fn list_all(ctl: &Session, route: &str, owner: &'static str) -> Result<Output> {
        ctl.banner(format!("Listing limits for all {owner}s"));
        Ok(Output::table(
            &ctl.get(&[route])?,
            &[
                column(owner),
                column("limits").from("value").styled(Style::Encoded),
            ],
        ))
    }

    fn current(&self) -> Result<Map<String, Value>> {
        let list = self.ctl.get(&[self.route, self.owner])?;
        Ok(items(&list)
            .first()
            .and_then(|entry| entry["value"].as_object())
            .cloned()
            .unwrap_or_default())
    }

    fn list(&self) -> Result<Output> {
        let json = Value::from(self.current()?);
        Ok(Output::Report {
            lines: vec![json.to_string()],
            json,
        })
    }

    /// Each limit is a request of its own, so all are checked before the first is sent.
    fn set(&self, json: &str) -> Result<Map<String, Value>> {
        let is_limit = |(name, value): (&String, &Value)| {
            self.names.contains(&name.as_str()) && value.is_i64()
        };
        let given = json_argument(json)?
            .as_object()
            .filter(|given| given.iter().all(is_limit))
            .cloned();
        let given = given.ok_or_else(|| {
            Status::Unavailable.because(format!(
                "limits are an object of {} with whole numbers",
                self.names.join(" or ")
            ))
        })?;
        for (name, value) in &given {
            self.ctl
                .put(&[self.route, self.owner, name], json!({ "value": value }))?;
        }
        Ok(given)
    }

    fn clear(&self, is_chosen: impl Fn(&str) -> bool) -> Result<Output> {
        for name in self.current()?.keys().filter(|name| is_chosen(name)) {
            self.ctl.delete(&[self.route, self.owner, name])?;
        }
        Ok(Output::Nothing)
    }
}
