//! Verbs that change a cluster: its members, and the replicas and leaders of its quorum queues.

use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::Request;
use super::done;
use super::failure::{Result, Status};
use super::output::{Output, Table, column, items, text};
use super::queues::describe;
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
    },
    /// Remove a stopped node for good, and delete the queues that it alone held
    ForgetClusterNode {
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Let the empty node that waits under a member's name take its place, and list the data that this gives up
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
        choice: Choice,
    },
    /// Remove the replicas of all quorum queues from a node
    Shrink {
        #[arg(value_name = "NODE")]
        member: String,
    },
    /// Show how a quorum queue without a majority could go on from its best replica, and with --confirm do that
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
    Rebalance {
        #[arg(value_parser = ["all", "classic", "quorum", "stream"], default_value = "all")]
        kind: String,
        #[command(flatten)]
        choice: Choice,
    },
}

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// Only in the vhosts that match this regular expression
    #[arg(long, default_value = ".*")]
    vhost_pattern: String,
    /// Only the queues that match this regular expression
    #[arg(long, default_value = ".*")]
    queue_pattern: String,
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        match self {
            Verb::JoinCluster { member } => join(ctl, &member),
            Verb::ForgetClusterNode { member } => {
                ctl.banner(format!("Removing node {member} from the cluster"));
                ctl.delete(&["nodes", &member]).map(done)
            }
            Verb::ReplaceClusterNode { member, dry_run } => {
                ctl.banner(if dry_run {
                    format!("Listing what replacing node {member} would give up")
                } else {
                    format!("Replacing node {member}, and listing what that gives up")
                });
                let request = Request::new(Method::POST, &["nodes", &member, "replace"])
                    .query("dry_run", dry_run);
                let columns = ["vhost", "name", "kind", "given_up"].map(column);
                Ok(Output::table(&ctl.send(request)?, &columns))
            }
            Verb::AddMember { queue, member } => {
                ctl.banner(format!(
                    "Adding a replica of {} on node {member}",
                    describe(ctl, &queue)
                ));
                let path = ["queues", "quorum", ctl.vhost(), &queue, "replicas", "add"];
                ctl.post(&path, json!({ "node": member })).map(done)
            }
            Verb::DeleteMember { queue, member } => {
                ctl.banner(format!(
                    "Deleting the replica of {} on node {member}",
                    describe(ctl, &queue)
                ));
                let path = [
                    "queues",
                    "quorum",
                    ctl.vhost(),
                    &queue,
                    "replicas",
                    "delete",
                ];
                ctl.send(
                    Request::new(Method::DELETE, &path).body(json!({ "node": member }).to_string()),
                )
                .map(done)
            }
            Verb::Grow {
                member,
                strategy,
                choice,
            } => {
                ctl.banner(format!("Growing {strategy} quorum queues on {member}"));
                let mut body = choice.into_json();
                body["strategy"] = strategy.into();
                resized(&ctl.post(
                    &["queues", "quorum", "replicas", "on", &member, "grow"],
                    body,
                )?)
            }
            Verb::Shrink { member } => {
                ctl.banner(format!("Shrinking quorum queues on {member}"));
                resized(&ctl.delete(&["queues", "quorum", "replicas", "on", &member, "shrink"])?)
            }
            Verb::RecoverQueue { queue, confirm, .. } => {
                let mut path = vec!["recovery", "queues"];
                if let Some(queue) = &queue {
                    path.extend([ctl.vhost(), queue]);
                }
                if confirm {
                    ctl.banner("Starting quorum queues again from their best replicas");
                    let results = ctl.post(&path, json!({ "confirm": true }))?;
                    require_all_ok(&results)?;
                    Ok(recovery_table(&results))
                } else {
                    ctl.banner(
                        "Listing what a recovery would do. Nothing is changed without --confirm",
                    );
                    Ok(recovery_table(&ctl.get(&path)?))
                }
            }
            Verb::Rebalance { kind, choice } => {
                ctl.banner("Re-balancing leaders of queues");
                if matches!(kind.as_str(), "all" | "quorum") {
                    ctl.post(&["rebalance", "queues"], choice.into_json())?;
                }
                leaders(ctl)
            }
        }
    }
}

impl Choice {
    fn into_json(self) -> Value {
        json!({ "vhost_pattern": self.vhost_pattern, "queue_pattern": self.queue_pattern })
    }
}

/// Returns once the node serves again, as a member.
fn join(ctl: &Session, member: &str) -> Result<Output> {
    ctl.banner(format!(
        "Clustering node {} with {member}",
        ctl.node_name()?
    ));
    let request =
        Request::new(Method::POST, &["node", "join"]).body(json!({ "node": member }).to_string());
    let response = ctl.send_raw(request)?;
    if response.status != StatusCode::ACCEPTED {
        return response
            .json()
            .map(|_| Output::sentence("The node is already a member of this cluster"));
    }
    ctl.persist(Duration::from_secs(60), || match ctl.get(&["nodes"]) {
        Ok(nodes) if items(&nodes).len() > 1 => Ok(Output::Nothing),
        _ => Err(Status::Unavailable
            .because("the node has not joined yet, and keeps trying: see its log")),
    })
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

fn resized(results: &Value) -> Result<Output> {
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
    let (failed, all, why) = (
        failures.count() + 1,
        items(results).len(),
        text(&first["result"]),
    );
    Err(Status::Unavailable.because(format!(
        "{failed} of {all} queues were not changed; the first because {why}"
    )))
}

fn leaders(ctl: &Session) -> Result<Output> {
    let nodes = ctl.get(&["nodes"])?;
    if let [only] = items(&nodes) {
        return Ok(Output::sentence(format!(
            "Nothing to move: {} is the only node",
            text(&only["name"])
        )));
    }
    let queues = ctl.send(Request::new(Method::GET, &["queues"]).query("columns", "leader"))?;
    let row = |node: &Value| {
        let count = items(&queues)
            .iter()
            .filter(|queue| queue["leader"] == node["name"])
            .count();
        json!({ "Node name": node["name"], "Number of quorum queues": count })
    };
    let rows = items(&nodes).iter().map(row).collect();
    let mut table = Table::new(&rows, &["Node name", "Number of quorum queues"].map(column));
    table.is_drawn = true;
    Ok(Output::Table(table))
}
