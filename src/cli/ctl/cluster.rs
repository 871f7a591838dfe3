//! Verbs that change a cluster: its members, and the replicas and leaders of its quorum queues.

use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{Result, Status};
use super::output::{Output, column, items, text};
use super::session::Session;

const JOIN_EXAMPLE: &str = "\
This node must have no queues. It loses its own users, vhosts and exchanges, and takes the cluster's.

Example:
  lepus ctl join_cluster lepus@mq1";

const RECOVER_EXAMPLE: &str = "\
Use this only if the missing nodes will not come back: otherwise the queue recovers by itself when they do.

Examples:
  lepus ctl recover_queue --all
  lepus ctl recover_queue orders --confirm";

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Make this node a member of another node's cluster
    #[command(after_help = JOIN_EXAMPLE)]
    JoinCluster {
        #[arg(value_name = "NODE")]
        member: String,
        // Every node keeps its definitions on disk.
        #[arg(long, alias = "ram", hide = true)]
        disc: bool,
    },
    /// Remove a stopped node for good, and delete the queues that it alone held
    ForgetClusterNode {
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Let the empty node that waits under a member's name take its place, and list the data that
    /// this gives up
    #[command(after_help = "Example:\n  lepus ctl replace_cluster_node lepus@mq3 --dry-run")]
    ReplaceClusterNode {
        #[arg(value_name = "NODE")]
        member: String,
        /// Only list what would be given up
        #[arg(long = "dry-run")]
        dry_run: bool,
    },
    /// Give a quorum queue a replica on a node
    AddMember {
        queue: String,
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Remove a quorum queue's replica from a node
    DeleteMember {
        queue: String,
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Give quorum queues a replica on a node: all, or those that have an even number
    Grow {
        #[arg(value_name = "NODE")]
        member: String,
        #[arg(value_parser = ["all", "even"])]
        strategy: String,
        #[command(flatten)]
        filter: QueueFilter,
    },
    /// Remove the replicas of all quorum queues from a node
    Shrink {
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Show how a quorum queue without a majority could go on from its best replica, and with
    /// --confirm do that
    #[command(after_help = RECOVER_EXAMPLE)]
    RecoverQueue {
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        queue: Option<String>,
        /// Every quorum queue that has no leader, in all vhosts
        #[arg(long)]
        all: bool,
        /// Go ahead, and give up whatever only the missing replicas have
        #[arg(long)]
        confirm: bool,
    },
    /// Spread the leaders of quorum queues over the nodes
    #[command(visible_alias = "post_upgrade")]
    Rebalance {
        #[arg(value_parser = ["all", "classic", "quorum", "stream"], default_value = "all")]
        kind: String,
        #[command(flatten)]
        filter: QueueFilter,
    },
}

#[derive(clap::Args)]
pub(crate) struct QueueFilter {
    /// Only in the vhosts that match this regular expression
    #[arg(long, default_value = ".*")]
    vhost_pattern: String,
    /// Only the queues that match this regular expression
    #[arg(long, default_value = ".*")]
    queue_pattern: String,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::JoinCluster { member, .. } => join(session, &member),
            Verb::ForgetClusterNode { member } => {
                session.banner(format!("Removing node {member} from the cluster"));
                session.delete(&["nodes", &member])?;
                Ok(Output::Nothing)
            }
            Verb::ReplaceClusterNode { member, dry_run } => {
                session.banner(if dry_run {
                    format!("Listing what replacing node {member} would give up")
                } else {
                    format!("Replacing node {member}, and listing what that gives up")
                });
                let request = Request::new(Method::POST, &["nodes", &member, "replace"])
                    .query("dry_run", dry_run);
                let columns = ["vhost", "name", "kind", "given_up"].map(column);
                Ok(Output::table(&session.send(request)?, &columns))
            }
            Verb::AddMember { queue, member } => {
                session.banner(format!(
                    "Adding a replica of {} on node {member}",
                    session.describe_queue(&queue)
                ));
                let path = [
                    "queues",
                    "quorum",
                    session.vhost(),
                    &queue,
                    "replicas",
                    "add",
                ];
                session.post(&path, json!({ "node": member }))?;
                Ok(Output::Nothing)
            }
            Verb::DeleteMember { queue, member } => {
                session.banner(format!(
                    "Deleting the replica of {} on node {member}",
                    session.describe_queue(&queue)
                ));
                let path = [
                    "queues",
                    "quorum",
                    session.vhost(),
                    &queue,
                    "replicas",
                    "delete",
                ];
                let body = json!({ "node": member }).to_string();
                session.send(Request::new(Method::DELETE, &path).body(body))?;
                Ok(Output::Nothing)
            }
            Verb::Grow {
                member,
                strategy,
                filter,
            } => {
                session.banner(format!("Growing {strategy} quorum queues on {member}"));
                let mut body = filter.into_json();
                body["strategy"] = strategy.into();
                let path = ["queues", "quorum", "replicas", "on", &member, "grow"];
                resize_table(&session.post(&path, body)?)
            }
            Verb::Shrink { member } => {
                session.banner(format!("Shrinking quorum queues on {member}"));
                let path = ["queues", "quorum", "replicas", "on", &member, "shrink"];
                resize_table(&session.delete(&path)?)
            }
            Verb::RecoverQueue { queue, confirm, .. } => {
                recover(session, queue.as_deref(), confirm)
            }
            Verb::Rebalance { kind, filter } => {
                session.banner("Re-balancing leaders of queues");
                if matches!(kind.as_str(), "all" | "quorum") {
                    session.post(&["rebalance", "queues"], filter.into_json())?;
                }
                leader_counts(session)
            }
        }
    }
}

impl QueueFilter {
    fn into_json(self) -> Value {
        json!({ "vhost_pattern": self.vhost_pattern, "queue_pattern": self.queue_pattern })
    }
}

/// Returns once the node serves again, as a member.
fn join(session: &Session, member: &str) -> Result<Output> {
    session.banner(format!(
        "Clustering node {} with {member}",
        session.node_name()?
    ));
    let request =
        Request::new(Method::POST, &["node", "join"]).body(json!({ "node": member }).to_string());
    let response = session.send_raw(request)?;
    if response.status != StatusCode::ACCEPTED {
        response.json()?;
        return Ok(Output::sentence(
            "The node is already a member of this cluster",
        ));
    }
    session.retry_while_unavailable(Duration::from_secs(60), || match session.get(&["nodes"]) {
        Ok(nodes) if items(&nodes).len() > 1 => Ok(Output::Nothing),
        _ => Err(Status::Unavailable
            .because("the node has not joined yet, and keeps trying: see its log")),
    })
}

/// Without a name, it covers every quorum queue that has no leader.
fn recover(session: &Session, queue: Option<&str>, is_confirmed: bool) -> Result<Output> {
    let mut path = vec!["recovery", "queues"];
    if let Some(queue) = queue {
        path.extend([session.vhost(), queue]);
    }
    if !is_confirmed {
        session.banner("Listing what a recovery would do. Nothing is changed without --confirm");
        return Ok(recovery_table(&session.get(&path)?));
    }
    session.banner("Starting quorum queues again from their best replicas");
    let results = session.post(&path, json!({ "confirm": true }))?;
    require_all_ok(&results)?;
    Ok(recovery_table(&results))
}

fn recovery_table(results: &Value) -> Output {
    let columns = [
        "vhost",
        "name",
        "survivor",
        "messages",
        "missing",
        "lossless",
        "result",
        "consequence",
    ];
    Output::table(results, &columns.map(column))
}

fn resize_table(results: &Value) -> Result<Output> {
    require_all_ok(results)?;
    Ok(Output::table(
        results,
        &["vhost", "name", "size", "result"].map(column),
    ))
}

/// A script that goes on to remove a node must not miss that a queue was left behind.
fn require_all_ok(results: &Value) -> Result<()> {
    let mut failures = items(results)
        .iter()
        .filter(|queue| queue["result"] != "ok");
    let Some(first) = failures.next() else {
        return Ok(());
    };
    let failed = 1 + failures.count();
    let all = items(results).len();
    let why = text(&first["result"]);
    Err(Status::Unavailable.because(format!(
        "{failed} of {all} queues were not changed; the first because {why}"
    )))
}

fn leader_counts(session: &Session) -> Result<Output> {
    let nodes = session.get(&["nodes"])?;
    if let [only] = items(&nodes) {
        return Ok(Output::sentence(format!(
            "Nothing to move: {} is the only node",
            text(&only["name"])
        )));
    }
    let queues = session.send(Request::new(Method::GET, &["queues"]).query("columns", "leader"))?;
    let row = |node: &Value| {
        let count = items(&queues)
            .iter()
            .filter(|queue| queue["leader"] == node["name"])
            .count();
        json!({ "Node name": node["name"], "Number of quorum queues": count })
    };
    let rows = items(&nodes).iter().map(row).collect();
    let columns = ["Node name", "Number of quorum queues"].map(column);
    Ok(Output::bordered_table(&rows, &columns))
}
