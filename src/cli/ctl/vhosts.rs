//! Verbs for virtual hosts, and for the limits on them and on users.

use serde_json::{Map, Value, json};

use super::failure::{NotFound, Result, Status};
use super::json_argument;
use super::output::{Output, Style, column, items};
use super::session::Session;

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
    /// Replace a virtual host's tags
    SetVhostTags { name: String, tags: Vec<String> },
    /// Delete a virtual host and all that is in it
    DeleteVhost { name: String },
    /// Make delete_vhost refuse a virtual host
    #[command(aliases = ["enable_vhost_protection_from_deletion", "enable_vhost_deletion_protection"])]
    ProtectVhost { name: String },
    /// Let a virtual host be deleted again
    #[command(aliases = ["disable_vhost_protection_from_deletion", "disable_vhost_deletion_protection"])]
    UnprotectVhost { name: String },
    /// Copy each publish and delivery of a vhost to amq.rabbitmq.trace
    TraceOn,
    /// Stop those copies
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
    /// Those that were given, as the API names them.
    fn fields(self) -> Map<String, Value> {
        let mut fields = Map::new();
        for (name, value) in [
            ("description", self.description),
            ("tags", self.tags),
            ("default_queue_type", self.default_queue_type),
        ] {
            if let Some(value) = value {
                fields.insert(name.to_owned(), value.into());
            }
        }
        fields
    }
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        let only_lists = matches!(
            self,
            Verb::ListVhostLimits { .. } | Verb::ListUserLimits { .. }
        );
        if !only_lists {
            session.require_current_definitions()?;
        }
        match self {
            Verb::AddVhost { name, metadata } => {
                session.banner(format!("Adding vhost \"{name}\""));
                let existing = session
                    .get(&["vhosts", &name])
                    .optional()?
                    .unwrap_or_default();
                put_vhost(session, &name, &existing, metadata.fields())
            }
            Verb::UpdateVhostMetadata { name, metadata } => {
                session.banner(format!("Updating metadata of vhost \"{name}\""));
                let existing = or_missing_vhost(session.get(&["vhosts", &name]), &name)?;
                put_vhost(session, &name, &existing, metadata.fields())
            }
            Verb::SetVhostTags { name, tags } => {
                session.banner(format!("Setting tags for vhost \"{name}\""));
                let existing = or_missing_vhost(session.get(&["vhosts", &name]), &name)?;
                let fields = Map::from_iter([("tags".to_owned(), tags.join(",").into())]);
                put_vhost(session, &name, &existing, fields)
            }
            Verb::DeleteVhost { name } => {
                session.banner(format!("Deleting vhost \"{name}\""));
                or_missing_vhost(session.delete(&["vhosts", &name]), &name)?;
                Ok(Output::Nothing)
            }
            Verb::ProtectVhost { name } => {
                let path = ["vhosts", &name, "deletion", "protection"];
                or_missing_vhost(session.post(&path, json!({})), &name)?;
                Ok(Output::Nothing)
            }
            Verb::UnprotectVhost { name } => {
                let path = ["vhosts", &name, "deletion", "protection"];
                or_missing_vhost(session.delete(&path), &name)?;
                Ok(Output::Nothing)
            }
            Verb::TraceOn => set_tracing(session, true),
            Verb::TraceOff => set_tracing(session, false),
            Verb::ListVhostLimits { global: true } => {
                Limits::list_all(session, "vhost-limits", "vhost")
            }
            Verb::ListUserLimits { global: true, .. } => {
                Limits::list_all(session, "user-limits", "user")
            }
            Verb::ListVhostLimits { global: false } => Limits::of_vhost(session, "Listing")?.list(),
            Verb::ListUserLimits {
                user,
                global: false,
            } => Limits::of_user(session, "Listing", &user)?.list(),
            Verb::SetVhostLimits { json } => {
                let limits = Limits::of_vhost(session, "Setting")?;
                let given = limits.set(&json)?;
                limits.clear(|name| !given.contains_key(name))
            }
            Verb::SetUserLimits { user, json } => {
                Limits::of_user(session, "Setting", &user)?.set(&json)?;
                Ok(Output::Nothing)
            }
            Verb::ClearVhostLimits => Limits::of_vhost(session, "Clearing")?.clear(|_| true),
            Verb::ClearUserLimits { user, limit } => Limits::of_user(session, "Clearing", &user)?
                .clear(|name| limit == "all" || name == limit),
        }
    }
}

fn or_missing_vhost(result: Result<Value>, name: &str) -> Result<Value> {
    result.or_missing(Status::BadData, format!("Virtual host '{name}'"))
}

/// A PUT replaces what it leaves out, so the fields that are not to change are sent again.
fn put_vhost(
    session: &Session,
    name: &str,
    existing: &Value,
    mut changes: Map<String, Value>,
) -> Result<Output> {
    for field in ["description", "tags", "default_queue_type", "tracing"] {
        if let Some(value) = existing.get(field) {
            changes.entry(field).or_insert_with(|| value.clone());
        }
    }
    session.put(&["vhosts", name], changes.into())?;
    Ok(Output::Nothing)
}

fn set_tracing(session: &Session, is_on: bool) -> Result<Output> {
    let activity = if is_on { "Starting" } else { "Stopping" };
    session.banner(format!(
        "{activity} tracing for vhost \"{}\"",
        session.vhost()
    ));
    let existing = session.require_vhost(Status::BadData)?;
    let changes = Map::from_iter([("tracing".to_owned(), is_on.into())]);
    put_vhost(session, session.vhost(), &existing, changes)
}

/// The limits of one vhost or user. Each constructor prints the banner, which starts with
/// `activity`, and checks that the owner exists.
struct Limits<'a> {
    session: &'a Session,
    route: &'static str,
    owner: &'a str,
    names: [&'static str; 2],
}

impl<'a> Limits<'a> {
    fn of_vhost(session: &'a Session, activity: &str) -> Result<Limits<'a>> {
        session.banner(format!(
            "{activity} limits for vhost \"{}\"",
            session.vhost()
        ));
        session.require_vhost(Status::BadData)?;
        Ok(Limits {
            session,
            route: "vhost-limits",
            owner: session.vhost(),
            names: ["max-connections", "max-queues"],
        })
    }

    fn of_user(session: &'a Session, activity: &str, user: &'a str) -> Result<Limits<'a>> {
        session.banner(format!("{activity} limits for user \"{user}\""));
        session.require_user(user, Status::NoUser)?;
        Ok(Limits {
            session,
            route: "user-limits",
            owner: user,
            names: ["max-connections", "max-channels"],
        })
    }

    fn list_all(session: &Session, route: &str, owner: &'static str) -> Result<Output> {
        session.banner(format!("Listing limits for all {owner}s"));
        let columns = [
            column(owner),
            column("limits").from("value").styled(Style::JsonText),
        ];
        Ok(Output::table(&session.get(&[route])?, &columns))
    }

    fn current(&self) -> Result<Map<String, Value>> {
        let list = self.session.get(&[self.route, self.owner])?;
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

    /// Returns the limits that were set. Each limit is a request of its own, so all are checked
    /// before the first is sent.
    fn set(&self, json: &str) -> Result<Map<String, Value>> {
        let is_limit = |(name, value): (&String, &Value)| {
            self.names.contains(&name.as_str()) && value.is_i64()
        };
        let given = match json_argument(json)? {
            Value::Object(given) if given.iter().all(is_limit) => given,
            _ => {
                let names = self.names.join(" or ");
                return Err(Status::Unavailable.because(format!(
                    "limits are an object of {names} with whole numbers"
                )));
            }
        };
        for (name, value) in &given {
            self.session
                .put(&[self.route, self.owner, name], json!({ "value": value }))?;
        }
        Ok(given)
    }

    fn clear(&self, is_chosen: impl Fn(&str) -> bool) -> Result<Output> {
        for name in self.current()?.keys().filter(|name| is_chosen(name)) {
            self.session.delete(&[self.route, self.owner, name])?;
        }
        Ok(Output::Nothing)
    }
}
