//! Verbs that act on one queue, or on connections.

use hyper::Method;
use serde_json::{Value, json};

use super::client::Request;
use super::done;
use super::failure::{NotFound, Result, Status};
use super::output::{Output, Table, column, items, text};
use super::session::Session;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Drop a queue's ready messages
    PurgeQueue { queue: String },
    /// Delete a queue
    DeleteQueue {
        queue: String,
        /// Only if it has no messages
        #[arg(short = 'e', long = "if-empty")]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(short = 'u', long = "if-unused")]
        if_unused: bool,
    },
    /// Show a quorum queue's members
    QuorumStatus { queue: String },
    /// Close a connection, by the name that `list_connections name` gives
    CloseConnection { name: String, reason: String },
    /// Close the connections to a vhost
    CloseAllConnections {
        reason: String,
        /// To every vhost
        #[arg(long)]
        global: bool,
        /// At most this many; 0 is all
        #[arg(long, default_value_t = 0)]
        limit: usize,
    },
    /// Close a user's connections
    CloseAllUserConnections { user: String, reason: String },
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        match self {
            Verb::PurgeQueue { queue } => {
                ctl.banner(format!("Purging {}", describe(ctl, &queue)));
                let purged = ctl.delete(&["queues", ctl.vhost(), &queue, "contents"]);
                purged
                    .or_missing(Status::BadData, describe(ctl, &queue))
                    .map(done)
            }
            Verb::DeleteQueue {
                queue,
                if_empty,
                if_unused,
            } => delete(ctl, &queue, if_empty, if_unused),
            Verb::QuorumStatus { queue } => quorum_status(ctl, &queue),
            Verb::CloseConnection { name, reason } => {
                ctl.banner(format!("Closing connection {name}, reason: {reason}"));
                close(ctl, &name, &reason)
                    .or_missing(Status::Unavailable, format!("connection '{name}'"))
                    .map(done)
            }
            Verb::CloseAllConnections {
                reason,
                global,
                limit,
            } => {
                let limit = if limit == 0 { usize::MAX } else { limit };
                close_all(ctl, &reason, limit, |connection| {
                    global || connection["vhost"] == ctl.vhost()
                })
            }
            Verb::CloseAllUserConnections { user, reason } => {
                close_all(ctl, &reason, usize::MAX, |connection| {
                    connection["user"] == user
                })
            }
        }
    }
}

pub(crate) fn describe(ctl: &Session, queue: &str) -> String {
    format!("queue '{queue}' in vhost '{}'", ctl.vhost())
}

fn delete(ctl: &Session, queue: &str, if_empty: bool, if_unused: bool) -> Result<Output> {
    ctl.banner(format!("Deleting {}", describe(ctl, queue)));
    let path = ["queues", ctl.vhost(), queue];
    let existing = ctl
        .get(&path)
        .or_missing(Status::Usage, describe(ctl, queue))?;
    ctl.send(
        Request::new(Method::DELETE, &path)
            .query("if-empty", if_empty)
            .query("if-unused", if_unused),
    )?;
    let ready = existing["messages_ready"].as_u64().unwrap_or(0);
    Ok(Output::sentence(format!(
        "Queue was successfully deleted with {ready} ready messages"
    )))
}

fn quorum_status(ctl: &Session, name: &str) -> Result<Output> {
    ctl.banner(format!("Status of quorum {}", describe(ctl, name)));
    let queue = ctl
        .get(&["queues", ctl.vhost(), name])
        .or_missing(Status::BadData, describe(ctl, name))?;
    if queue["type"] != "quorum" {
        return Err(
            Status::BadData.because(format!("{} is not a quorum queue", describe(ctl, name)))
        );
    }
    let nodes = ctl.get(&["nodes"])?;
    let member = |node: &Value| {
        let is_online = items(&nodes)
            .iter()
            .any(|each| each["name"] == *node && each["running"] == true);
        let membership = if items(&queue["voters"]).contains(node) {
            "voter"
        } else {
            "promotable"
        };
        let state = if *node == queue["leader"] {
            "leader"
        } else if is_online {
            "follower"
        } else {
            "noproc"
        };
        json!({ "Node Name": node, "Raft State": state, "Membership": membership })
    };
    let leavers = items(&queue["voters"])
        .iter()
        .filter(|voter| !items(&queue["members"]).contains(voter));
    let members = items(&queue["members"])
        .iter()
        .chain(leavers)
        .map(member)
        .collect();
    let mut table = Table::new(
        &members,
        &[
            column("Node Name"),
            column("Raft State"),
            column("Membership"),
        ],
    );
    table.is_drawn = true;
    Ok(Output::Table(table))
}

fn close(ctl: &Session, name: &str, reason: &str) -> Result<Value> {
    ctl.send(Request::new(Method::DELETE, &["connections", name]).reason(reason))
}

fn close_all(
    ctl: &Session,
    reason: &str,
    limit: usize,
    is_chosen: impl Fn(&Value) -> bool,
) -> Result<Output> {
    ctl.banner(format!("Closing connections, reason: {reason}"));
    let connections = ctl.get(&["connections"])?;
    let mut closed = 0;
    for connection in items(&connections)
        .iter()
        .filter(|connection| is_chosen(connection))
        .take(limit)
    {
        closed += usize::from(
            close(ctl, text(&connection["name"]), reason)
                .optional()?
                .is_some(),
        );
    }
    Ok(Output::sentence(format!("Closed {closed} connections")))
}
