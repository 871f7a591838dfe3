//! Verbs that act on one queue, or on connections.

use hyper::Method;
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{NotFound, Result, Status};
use super::output::{Output, column, items, text};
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
    /// Stop a queue's deliveries. It goes on taking messages
    PauseQueue { queue: String },
    /// Let a paused queue deliver again
    ResumeQueue { queue: String },
    /// Change a queue's type, with its messages and bindings, while clients go on
    ConvertQueue {
        queue: String,
        #[arg(value_name = "TYPE", value_parser = ["classic", "quorum"])]
        kind: String,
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
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::PurgeQueue { queue } => {
                session.banner(format!("Purging {}", session.describe_queue(&queue)));
                session
                    .delete(&["queues", session.vhost(), &queue, "contents"])
                    .or_missing(Status::BadData, session.describe_queue(&queue))?;
                Ok(Output::Nothing)
            }
            Verb::DeleteQueue {
                queue,
                if_empty,
                if_unused,
            } => delete(session, &queue, if_empty, if_unused),
            Verb::PauseQueue { queue } => {
                session.banner(format!("Pausing {}", session.describe_queue(&queue)));
                session.act_on_queue(&queue, "pause", &json!({}))?;
                Ok(Output::Nothing)
            }
            Verb::ResumeQueue { queue } => {
                session.banner(format!("Resuming {}", session.describe_queue(&queue)));
                session.act_on_queue(&queue, "resume", &json!({}))?;
                Ok(Output::Nothing)
            }
            Verb::ConvertQueue { queue, kind } => {
                session.banner(format!("Converting {}", session.describe_queue(&queue)));
                let converted =
                    session.act_on_queue(&queue, "convert", &json!({ "type": kind }))?;
                Ok(Output::sentence(format!(
                    "It is a {kind} queue, with {} messages",
                    converted["messages"]
                )))
            }
            Verb::QuorumStatus { queue } => quorum_status(session, &queue),
            Verb::CloseConnection { name, reason } => {
                session.banner(format!("Closing connection {name}, reason: {reason}"));
                close(session, &name, &reason)
                    .or_missing(Status::Unavailable, format!("connection '{name}'"))?;
                Ok(Output::Nothing)
            }
            Verb::CloseAllConnections {
                reason,
                global,
                limit,
            } => {
                let limit = if limit == 0 { usize::MAX } else { limit };
                close_all(session, &reason, limit, |connection| {
                    global || connection["vhost"] == session.vhost()
                })
            }
            Verb::CloseAllUserConnections { user, reason } => {
                close_all(session, &reason, usize::MAX, |connection| {
                    connection["user"] == user
                })
            }
        }
    }
}

fn delete(session: &Session, queue: &str, if_empty: bool, if_unused: bool) -> Result<Output> {
    session.banner(format!("Deleting {}", session.describe_queue(queue)));
    let path = ["queues", session.vhost(), queue];
    let existing = session
        .get(&path)
        .or_missing(Status::Usage, session.describe_queue(queue))?;
    session.send(
        Request::new(Method::DELETE, &path)
            .query("if-empty", if_empty)
            .query("if-unused", if_unused),
    )?;
    let ready = existing["messages_ready"].as_u64().unwrap_or(0);
    Ok(Output::sentence(format!(
        "Queue was successfully deleted with {ready} ready messages"
    )))
}

fn quorum_status(session: &Session, name: &str) -> Result<Output> {
    session.banner(format!("Status of quorum {}", session.describe_queue(name)));
    let queue = session
        .get(&["queues", session.vhost(), name])
        .or_missing(Status::BadData, session.describe_queue(name))?;
    if queue["type"] != "quorum" {
        return Err(Status::BadData.because(format!(
            "{} is not a quorum queue",
            session.describe_queue(name)
        )));
    }
    let nodes = session.get(&["nodes"])?;
    let members = items(&queue["members"]);
    let voters = items(&queue["voters"]);
    let row = |member: &Value| {
        let is_online = items(&nodes)
            .iter()
            .any(|node| node["name"] == *member && node["running"] == true);
        let state = if *member == queue["leader"] {
            "leader"
        } else if is_online {
            "follower"
        } else {
            "noproc"
        };
        let membership = if voters.contains(member) {
            "voter"
        } else {
            "promotable"
        };
        json!({ "Node Name": member, "Raft State": state, "Membership": membership })
    };
    // A replica that is being removed is no longer a member, but votes until the group lets it go.
    let leaving = voters.iter().filter(|voter| !members.contains(voter));
    let rows = members.iter().chain(leaving).map(row).collect();
    let columns = ["Node Name", "Raft State", "Membership"].map(column);
    Ok(Output::bordered_table(&rows, &columns))
}

fn close(session: &Session, name: &str, reason: &str) -> Result<Value> {
    session.send(Request::new(Method::DELETE, &["connections", name]).reason(reason))
}

fn close_all(
    session: &Session,
    reason: &str,
    limit: usize,
    is_chosen: impl Fn(&Value) -> bool,
) -> Result<Output> {
    session.banner(format!("Closing connections, reason: {reason}"));
    let connections = session.get(&["connections"])?;
    let mut closed = 0;
    let chosen = items(&connections)
        .iter()
        .filter(|connection| is_chosen(connection));
    for connection in chosen.take(limit) {
        // It may have closed by itself since it was listed.
        let answer = close(session, text(&connection["name"]), reason).optional()?;
        if answer.is_some() {
            closed += 1;
        }
    }
    Ok(Output::sentence(format!("Closed {closed} connections")))
}
