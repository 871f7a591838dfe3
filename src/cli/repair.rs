//! `lepus repair`: checks a stopped broker's directory, says queue by queue what is lost, and salvages the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::{fs, io};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::member_directory::{MemberDirectory, Recovery};
use crate::base::{BootEpoch, Name, QueueRef};
use crate::catalog::{Catalog, Command, Defaults, Effects, QueueDef, Record, salvage_arguments};
use crate::config::Environment;
use crate::storage::repair::{MessageCounts, Repair};

const EXAMPLES: &str = "\
The exit status is 0 if the directory is whole or has been repaired, and 1 if it is damaged or cannot be checked.

Examples:
  lepus repair --data-dir /var/lib/lepus            See what is lost; this changes nothing
  lepus repair --data-dir /var/lib/lepus --apply    Salvage the rest, and set the damaged files aside";

/// Where the messages go whose queue's declaration is lost.
const SALVAGE_VHOST: &str = "/";

/// Check a stopped broker's data directory, and salvage a damaged one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The directory to check [default: as for serve]
    #[arg(long, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// Keep what is whole and give up what is not, so that the broker starts again
    #[arg(long)]
    apply: bool,
}

/// One line of a report.
pub(super) struct QueueRow {
    pub(crate) def: Arc<QueueDef>,
    pub(crate) tally: MessageCounts,
    /// More may be lost than the tally shows, and acked messages may come back.
    pub(crate) has_uncounted_loss: bool,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let data_dir = Environment::new(std::env::vars_os()).data_dir(args.data_dir.as_deref());
    repair(&data_dir, args.apply).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn repair(data_dir: &Path, apply: bool) -> anyhow::Result<ExitCode> {
    let repair = check(data_dir)?;
    if MemberDirectory::is_one(data_dir, &repair) {
        return repair_member(MemberDirectory::read(data_dir, repair)?, apply);
    }
    let tallies = repair.tallies();
    let records = if repair.is_journal_damaged() {
        mend(repair.records(), &tallies)?
    } else {
        repair.records().to_vec()
    };
    let catalog = blank_catalog().load(&records)?;
    let rows = catalog.all_queues().map(|def| QueueRow {
        def: def.clone(),
        tally: tallies.get(&def.queue).copied().unwrap_or_default(),
        has_uncounted_loss: repair.has_gap(def.queue.log),
    });
    super::print(report(&repair, &rows.collect::<Vec<_>>())?);

    if repair.faults().is_empty() {
        Ok(super::print("No damage was found.\n"))
    } else if apply {
        let kept = apply_as_owner(data_dir, &repair, &records, &catalog)?;
        Ok(print_repaired(&kept))
    } else {
        Ok(print_unchanged())
    }
}

/// A member that has lost data could outvote the nodes that have all of it, so it comes back under
/// a new id.
fn repair_member(member: MemberDirectory, apply: bool) -> anyhow::Result<ExitCode> {
    super::print(report(&member.repair, &member.queues)?);
    if member.repair.faults().is_empty() {
        return Ok(super::print("No damage was found.\n"));
    }
    let way_back = member.way_back_after_repair();
    if way_back == Some(Recovery::Rejoin) {
        super::print(
            "This node is a member of a cluster. Once repaired, it rejoins as a new member when it starts: it keeps\n\
             its classic queues, and what its replicas lack comes from the others. That needs a majority without it.\n\
             If there is none, repair it and then run `lepus recover alone`.\n",
        );
    }
    if apply {
        Ok(print_repaired(&member.apply(way_back)?))
    } else {
        Ok(print_unchanged())
    }
}

fn print_repaired(kept: &Path) -> ExitCode {
    super::print(format!(
        "Repaired. The damaged files are kept in {}.\n",
        kept.display()
    ))
}

fn print_unchanged() -> ExitCode {
    super::print(
        "Nothing was changed. To keep what is whole and give up the rest, run this again with --apply.\n",
    );
    ExitCode::FAILURE
}

/// Locks a directory and reads all of it.
pub(super) fn check(data_dir: &Path) -> anyhow::Result<Repair> {
    anyhow::ensure!(
        data_dir.is_dir(),
        "there is no data directory at {}. Check --data-dir",
        data_dir.display()
    );
    Ok(Repair::check(data_dir, &progress_bar("checking"))?)
}

/// If root runs this on another user's directory, it first becomes that user, or the broker could not
/// open the new files.
pub(super) fn apply_as_owner(
    data_dir: &Path,
    repair: &Repair,
    records: &[Vec<u8>],
    catalog: &Catalog,
) -> anyhow::Result<PathBuf> {
    let owner = fs::metadata(data_dir.join("format"))?;
    if rustix::process::geteuid().is_root() && owner.uid() != 0 {
        // SAFETY: these take plain numbers, and touch no memory of this process.
        let has_failed =
            unsafe { libc::setgid(owner.gid()) != 0 || libc::setuid(owner.uid()) != 0 };
        if has_failed {
            return Err(io::Error::last_os_error()).context("cannot act as the directory's owner");
        }
    }
    let last_id = catalog.all_queues().map(|def| def.queue.id.0).max();
    Ok(repair.apply(
        records,
        last_id.unwrap_or_default(),
        &progress_bar("salvaging"),
    )?)
}

fn report(repair: &Repair, queues: &[QueueRow]) -> anyhow::Result<String> {
    let mut text = String::new();
    for fault in repair.faults() {
        writeln!(
            text,
            "{} is damaged at offset {}: {}",
            fault.path.display(),
            fault.offset,
            fault.what
        )?;
    }
    writeln!(text, "{:>10} {:>10}  queue", "whole", "lost")?;
    for QueueRow {
        def,
        tally,
        has_uncounted_loss,
    } in queues
    {
        let lost = format!(
            "{}{}",
            tally.lost,
            if *has_uncounted_loss { "+" } else { "" }
        );
        write!(
            text,
            "{:>10} {lost:>10}  {:?} in vhost {:?}",
            tally.whole, def.name, def.vhost
        )?;
        if def.is_hidden() {
            write!(text, " ({})", def.kind_label())?;
        }
        text.push('\n');
    }
    if queues.iter().any(|row| row.has_uncounted_loss) {
        text += "+ Part of this queue's log is gone without a trace: more may be lost, and acked messages may return.\n";
    }
    if repair.is_journal_damaged() {
        text += "Some definitions may be lost: check users, permissions, exchanges and bindings after the next start.\n\
                 The messages of a queue whose declaration is lost are in a queue named salvaged-ID.\n\
                 A member that rejoins its cluster gets all definitions back, and its queues keep their names.\n";
    }
    Ok(text)
}

/// Adds records for the vhosts and queues whose own are lost, or the next start would discard their messages.
fn mend(
    whole: &[Vec<u8>],
    tallies: &BTreeMap<QueueRef, MessageCounts>,
) -> anyhow::Result<Vec<Vec<u8>>> {
    let vhosts: BTreeSet<Name> = whole
        .iter()
        .filter_map(|bytes| match Record::decode(bytes) {
            Ok(Record::Queue(queue)) => Some(queue.vhost),
            Ok(Record::Exchange(exchange)) => Some(exchange.vhost),
            _ => None,
        })
        .collect();
    let (mut scratch, mut effects) = (blank_catalog(), Effects::default());
    for name in vhosts {
        scratch.apply(&put_vhost(name), &mut effects)?;
    }
    let mut records: Vec<_> = effects
        .records
        .drain(..)
        .map(|record| record.encode())
        .chain(whole.to_vec())
        .collect();

    let mut catalog = blank_catalog().load(&records)?;
    let known: BTreeSet<_> = catalog.all_queues().map(|def| def.queue).collect();
    for queue in tallies.keys().filter(|queue| !known.contains(queue)) {
        let (vhost, name) = (
            Name::from(SALVAGE_VHOST),
            format!("salvaged-{}", queue.id.0).into(),
        );
        catalog.apply(&put_vhost(vhost.clone()), &mut effects)?;
        let (durable, auto_delete, server_named, arguments) =
            (true, false, false, salvage_arguments());
        let declare = Command::DeclareQueue {
            vhost,
            name,
            durable,
            auto_delete,
            owner: None,
            server_named,
            arguments,
        };
        catalog.apply(&declare, &mut effects)?;
        for mut record in effects.records.drain(..) {
            if let Record::Queue(record) = &mut record {
                (record.log, record.id) = (queue.log.0, queue.id.0);
            }
            records.push(record.encode());
        }
    }
    Ok(records)
}

fn put_vhost(name: Name) -> Command {
    Command::PutVhost {
        name,
        description: None,
        tags: None,
        default_queue_type: None,
        protected: None,
        creator: None,
    }
}

fn blank_catalog() -> Catalog {
    Catalog::new(BootEpoch::default(), 1, Defaults::default())
}

/// Draws on standard error, if that is a terminal, until it is dropped.
fn progress_bar(activity: &'static str) -> impl Fn(u64, u64) {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
        .expect("it is valid");
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear);
    move |done_bytes, total_bytes| {
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    }
}
