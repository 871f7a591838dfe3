//! Verbs for shovels and federation. `set_parameter` defines them.

use serde_json::{Value, json};

use super::failure::{NotFound, Result, Status};
use super::output::{Column, Output, column, items, text};
use super::session::Session;

const SHOVEL_COLUMNS: [Column; 10] = [
    column("name"),
    column("vhost"),
    column("type"),
    column("state"),
    column("source").from("src_uri"),
    column("destination").from("dest_uri"),
    column("source_queue").from("src_queue"),
    column("destination_queue").from("dest_queue"),
    column("termination_reason").from("reason"),
    column("last_changed").from("timestamp"),
];

const LINK_COLUMNS: [Column; 12] = [
    column("id"),
    column("vhost"),
    column("type"),
    column("exchange"),
    column("upstream_exchange"),
    column("queue"),
    column("upstream_queue"),
    column("upstream"),
    column("status"),
    column("uri"),
    column("last_changed").from("timestamp"),
    column("error"),
];

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// List the shovels of all vhosts, and how each is doing
    ShovelStatus,
    /// Make a shovel connect again
    RestartShovel { name: String },
    /// Remove a shovel
    DeleteShovel { name: String },
    /// List the federation links of all vhosts, and how each is doing
    FederationStatus {
        /// Only those that are not running
        #[arg(long = "only-down")]
        only_down: bool,
    },
    /// Make a federation link connect again
    RestartFederationLink { id: String },
    /// Stop a shovel, or the links to an upstream, until it is resumed
    PauseBridge { name: String },
    /// Start a paused shovel, or the links to a paused upstream
    ResumeBridge { name: String },
    /// Start every paused shovel and upstream, in all vhosts
    ResumeBridges,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        let vhost = session.vhost();
        match self {
            Verb::ShovelStatus => {
                session.banner("Listing shovels");
                return Ok(Output::table(&session.get(&["shovels"])?, &SHOVEL_COLUMNS));
            }
            Verb::FederationStatus { only_down } => {
                session.banner("Listing federation links");
                let path: &[&str] = if only_down {
                    &["federation-links", "state", "down"]
                } else {
                    &["federation-links"]
                };
                return Ok(Output::table(&session.get(path)?, &LINK_COLUMNS));
            }
            Verb::RestartShovel { name } => {
                session.banner(format!("Restarting shovel \"{name}\" in vhost \"{vhost}\""));
                session
                    .delete(&["shovels", "vhost", vhost, &name, "restart"])
                    .or_missing(Status::Unavailable, format!("Shovel \"{name}\""))?;
            }
            Verb::DeleteShovel { name } => {
                session.banner(format!("Deleting shovel \"{name}\" in vhost \"{vhost}\""));
                session
                    .delete(&["shovels", "vhost", vhost, &name])
                    .or_missing(Status::Unavailable, format!("Shovel \"{name}\""))?;
            }
            Verb::RestartFederationLink { id } => restart_link(session, &id)?,
            Verb::PauseBridge { name } => act_on_named(session, &name, "pause")?,
            Verb::ResumeBridge { name } => act_on_named(session, &name, "resume")?,
            Verb::ResumeBridges => {
                for parameter in items(&session.get(&["parameters"])?)
                    .iter()
                    .filter(|it| it["paused"] == true)
                {
                    act_on(session, parameter, "resume")?;
                }
            }
        }
        Ok(Output::Nothing)
    }
}

fn restart_link(session: &Session, id: &str) -> Result<()> {
    session.banner(format!("Restarting federation link \"{id}\""));
    let links = session.get(&["federation-links"])?;
    let link = items(&links).iter().find(|link| link["id"] == id);
    let link =
        link.ok_or_else(|| Status::Unavailable.because(format!("Link \"{id}\" does not exist")))?;
    session
        .delete(&[
            "federation-links",
            "vhost",
            text(&link["vhost"]),
            id,
            text(&link["node"]),
            "restart",
        ])
        .map(drop)
}

/// Acts on the shovel and on the upstream of this name, whichever exist.
fn act_on_named(session: &Session, name: &str, action: &str) -> Result<()> {
    let mut is_found = false;
    for component in ["shovel", "federation-upstream"] {
        if let Some(parameter) = session
            .get(&["parameters", component, session.vhost(), name])
            .optional()?
        {
            act_on(session, &parameter, action)?;
            is_found = true;
        }
    }
    if !is_found {
        return Err(Status::Unavailable.because(format!(
            "vhost '{}' has no shovel or upstream \"{name}\"",
            session.vhost()
        )));
    }
    Ok(())
}

/// `action` is `pause` or `resume`.
fn act_on(session: &Session, parameter: &Value, action: &str) -> Result<()> {
    let [component, vhost, name] = ["component", "vhost", "name"].map(|key| text(&parameter[key]));
    let verb = if action == "pause" {
        "Pausing"
    } else {
        "Resuming"
    };
    session.banner(format!(
        "{verb} {component} \"{name}\" in vhost \"{vhost}\""
    ));
    session
        .post(&["parameters", component, vhost, name, action], json!({}))
        .map(drop)
}
