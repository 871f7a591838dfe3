//! `lepus repair`: checks a stopped broker's directory, reports what each queue has lost, and
//! salvages the rest. It must change nothing without `--apply`.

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
use crate::catalog::{Catalog, CatalogEffects, Command, Defaults, QueueDef, Record, SalvagedQueue};
use crate::config::Environment;
use crate::storage::repair::{MessageCounts, Repair};

const EXAMPLES: &str = "\
The exit status is 0 if the directory is whole or has been repaired, and 1 if it is damaged or cannot be checked.

Examples:
  lepus repair --data-dir /var/lib/lepus            See what is lost; this changes nothing
  lepus repair --data-dir /var/lib/lepus --apply    Salvage the rest, and set the damaged files aside";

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
    pub(crate) counts: MessageCounts,
    /// Part of the log is missing, so more may be lost than `counts` shows, and acked messages may
    /// come back.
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
    if MemberDirectory::belongs_to_cluster(data_dir, &repair) {
        return repair_member(MemberDirectory::read(data_dir, repair)?, apply);
    }
    let counts_by_queue = repair.message_counts();
    let records = if repair.is_journal_damaged() {
        add_lost_declarations(repair.records(), &counts_by_queue)?
    } else {
        repair.records().to_vec()
    };
    let catalog = blank_catalog().load(&records)?;
    let rows = catalog.all_queues().map(|def| QueueRow {
        def: def.clone(),
        counts: counts_by_queue.get(&def.queue).copied().unwrap_or_default(),
        has_uncounted_loss: repair.has_gap(def.queue.log),
    });
    super::print(report(&repair, &rows.collect::<Vec<_>>())?);

    if repair.faults().is_empty() {
        Ok(super::print("No damage was found.\n"))
    } else if apply {
        let backup_dir = apply_as_owner(data_dir, &repair, &records, &catalog)?;
        Ok(print_repaired(&backup_dir))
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
    let recovery = member.recovery_after_repair();
    if recovery == Some(Recovery::Rejoin) {
        super::print(
            "This node is a member of a cluster. Once repaired, it rejoins as a new member when it starts: it keeps\n\
             its classic queues, and what its replicas lack comes from the others. That needs a majority without it.\n\
             If there is none, repair it and then run `lepus recover alone`.\n",
        );
    }
    if apply {
        Ok(print_repaired(&member.apply(recovery)?))
    } else {
        Ok(print_unchanged())
    }
}

fn print_repaired(backup_dir: &Path) -> ExitCode {
    super::print(format!(
        "Repaired. The damaged files are kept in {}.\n",
        backup_dir.display()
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

/// Makes `records` the journal, and salvages the damaged logs. Returns the directory in which the
/// old files are kept.
///
/// If root runs this on another user's directory, the process first becomes that user. Otherwise
/// the broker could not open the new files.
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
    let queue_ids = catalog.all_queues().map(|def| def.queue.id.0);
    let highest_queue_id = queue_ids.max().unwrap_or_default();
    Ok(repair.apply(records, highest_queue_id, &progress_bar("salvaging"))?)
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
    for row in queues {
        let def = &row.def;
        let marker = if row.has_uncounted_loss { "+" } else { "" };
        let lost = format!("{}{marker}", row.counts.lost);
        write!(
            text,
            "{:>10} {lost:>10}  {:?} in vhost {:?}",
            row.counts.whole, def.name, def.vhost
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

/// Returns the journal's intact records, with new ones for the vhosts and queues whose records are
/// lost. Without those, the next start would discard the queues' messages.
fn add_lost_declarations(
    intact: &[Vec<u8>],
    counts_by_queue: &BTreeMap<QueueRef, MessageCounts>,
) -> anyhow::Result<Vec<Vec<u8>>> {
    // These come first, so that a vhost's own record replaces them if it is intact.
    let mut records = records_for_named_vhosts(intact)?;
    records.extend_from_slice(intact);

    let mut effects = CatalogEffects::default();
    let mut catalog = blank_catalog().load(&records)?;
    let known: BTreeSet<_> = catalog.all_queues().map(|def| def.queue).collect();
    for queue in counts_by_queue
        .keys()
        .filter(|queue| !known.contains(queue))
    {
        let salvaged = SalvagedQueue::new(queue.id);
        catalog.apply(&Command::ensure_vhost(salvaged.vhost.clone()), &mut effects)?;
        let declare = Command::DeclareQueue {
            vhost: salvaged.vhost,
            name: salvaged.name,
            durable: true,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments: salvaged.arguments,
        };
        catalog.apply(&declare, &mut effects)?;
        for mut record in effects.records.drain(..) {
            if let Record::Queue(record) = &mut record {
                // The declare chose a new id and log, but the messages are stored under the old.
                record.log = queue.log.0;
                record.id = queue.id.0;
            }
            records.push(record.encode());
        }
    }
    Ok(records)
}

/// A record for each vhost that a queue or an exchange names.
fn records_for_named_vhosts(records: &[Vec<u8>]) -> anyhow::Result<Vec<Vec<u8>>> {
    let vhosts: BTreeSet<Name> = records
        .iter()
        .filter_map(|bytes| match Record::decode(bytes) {
            Ok(Record::Queue(queue)) => Some(queue.vhost),
            Ok(Record::Exchange(exchange)) => Some(exchange.vhost),
            _ => None,
        })
        .collect();
    let mut scratch = blank_catalog();
    let mut effects = CatalogEffects::default();
    for name in vhosts {
        scratch.apply(&Command::ensure_vhost(name), &mut effects)?;
    }
    Ok(effects.records.iter().map(Record::encode).collect())
}

fn blank_catalog() -> Catalog {
    Catalog::new(BootEpoch::default(), 1, Defaults::default())
}

/// Returns a callback for bytes done and bytes in all. It draws on standard error, if that is a
/// terminal, until it is dropped.
fn progress_bar(activity: &'static str) -> impl Fn(u64, u64) {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
        .expect("the template is valid");
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear);
    move |done_bytes, total_bytes| {
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    }
}
