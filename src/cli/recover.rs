//! `lepus recover`: makes the data directory of a cluster's stopped member serve again, when it
//! cannot simply be started. It says what may be lost, and changes nothing without `--apply`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;

use super::member_directory::{MemberDirectory, Recovery};
use super::repair;
use crate::catalog::{Placement, QueueDef};
use crate::config::Environment;

const EXAMPLES: &str = "\
The exit status is 0 once the directory has been changed, and otherwise 1.

Examples:
  lepus recover alone --data-dir /var/lib/lepus             See what this node has; this changes nothing
  lepus recover alone --data-dir /var/lib/lepus --apply     Give up the other members for good
  lepus recover rejoin --data-dir /var/lib/lepus --apply    Bring an old copy back into its running cluster";

/// Make a stopped cluster member serve again: without its majority, or from an old copy
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// How the node is to go on
    how: Recovery,

    /// The member's directory [default: as for serve]
    #[arg(long, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// Accept the losses that are listed, and change the directory
    #[arg(long)]
    apply: bool,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let data_dir = Environment::new(std::env::vars_os()).data_dir(args.data_dir.as_deref());
    recover(&data_dir, args.how, args.apply).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn recover(data_dir: &Path, recovery: Recovery, apply: bool) -> anyhow::Result<ExitCode> {
    let repair = repair::check(data_dir)?;
    let path = data_dir.display();
    ensure!(
        MemberDirectory::belongs_to_cluster(data_dir, &repair),
        "{path} does not belong to a cluster, and needs no recovery. If it is damaged, run `lepus \
         repair`"
    );
    ensure!(
        repair.faults().is_empty(),
        "{path} is damaged. Run `lepus repair` on it first"
    );
    let member = MemberDirectory::read(data_dir, repair)?;
    ensure!(
        member.stored.has_catalog,
        "{path} has no data, because its node never became a member. Check --data-dir"
    );

    let mut text = describe_queues(&member)?;
    let next_step = match recovery {
        Recovery::Alone => {
            text += &describe_going_alone(&member)?;
            "Start the node with its usual settings. To add members, start them empty, and then \
             run `lepus ctl grow`."
        }
        Recovery::Rejoin => {
            ensure!(
                member.stored.cluster.is_some(),
                "{path} no longer says which cluster it belongs to. Use `lepus recover alone`"
            );
            text += REJOINING;
            "Start the node with its usual settings, while a majority of the other members is \
             running."
        }
    };
    super::print(text);
    if !apply {
        super::print("\nNothing was changed. To go ahead, run this again with --apply.\n");
        return Ok(ExitCode::FAILURE);
    }
    let backup_dir = member.apply(Some(recovery))?;
    Ok(super::print(format!(
        "\nDone. The old journal is kept in {}.\n{next_step}\n",
        backup_dir.display()
    )))
}

const REJOINING: &str = "
The node takes its former place under a new identity. It gets the cluster's definitions, and its replicas catch up.
The queues that only this node has keep the messages above, unless the cluster has deleted them.

What may be lost:
- What those queues were sent after this copy of the directory was made. What was acked since then is delivered again.
";

fn describe_queues(member: &MemberDirectory) -> anyhow::Result<String> {
    let catalog = &member.stored.catalog;
    let mut text = format!(
        "This directory has the definitions ({} vhosts, {} users), and these messages:\n{:>10}  queue\n",
        catalog.vhosts().count(),
        catalog.users().count(),
        "messages"
    );
    for row in &member.queues {
        writeln!(text, "{:>10}  {}", row.counts.whole, name_of(&row.def))?;
    }
    Ok(text)
}

fn describe_going_alone(member: &MemberDirectory) -> anyhow::Result<String> {
    let mut text = String::from("\nWhat may be lost:\n");
    for def in member.absent_queues() {
        let name = name_of(def);
        let holders = member.holder_names(def).join(", ");
        if def.is_draining() {
            writeln!(
                text,
                "- The dead letters of {name}, which lived on {holders:?}."
            )?;
        } else {
            writeln!(
                text,
                "- All messages of {name}, which lived on {holders:?}. It comes back empty, with \
                 its bindings."
            )?;
        }
    }
    let is_replicated = |def: &QueueDef| matches!(def.placement, Placement::Replicas { .. });
    if member.queues.iter().any(|row| is_replicated(&row.def)) {
        text += "- Messages that the other replicas confirmed and this one had not received. If several members survive,\n  \
                 compare their reports, and recover the one that ran last.\n";
    }
    text += "- Changes to definitions that this node had not received, such as a revoked permission.\n\
             - Acks that it had not received. Their messages are delivered again, and so may be some that were never confirmed.\n";

    let others = member.other_members();
    if !others.is_empty() {
        writeln!(
            text,
            "\nThese members are given up for good: {:?}.",
            others.join(", ")
        )?;
        text += if member.stored.would_supersede() {
            "Each of them STOPS when it meets this node, even if it is serving clients, unless they have already forgotten\n\
             or replaced this node. If they still have a majority, use `lepus recover rejoin` instead.\n"
        } else {
            "If they are still running, they go on as a cluster of their own, and never link with this node again.\n"
        };
    }
    Ok(text)
}

fn name_of(def: &QueueDef) -> String {
    let kind = def.kind_label();
    format!("{kind} {:?} in vhost {:?}", def.name, def.vhost)
}
