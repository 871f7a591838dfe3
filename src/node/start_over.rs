//! The end of `join_cluster`: a stopped node erases itself and starts again.

use std::os::unix::process::CommandExt;
use std::{env, fs, process};

use anyhow::Context;

use super::joining::new_identity;
use crate::base::{LogId, Name};
use crate::cluster::metadata::RaftStorage;
use crate::storage::{DataDir, Journal};

/// Erases a stopped node, and replaces the process with a new one that joins `seed_node`'s cluster.
/// It returns only on failure.
pub(super) fn start_over(data_dir: &DataDir, seed_node: &Name) -> anyhow::Result<()> {
    data_dir.mark_logs_begun(false)?;
    // The logs still hold records of deleted queues, whose ids the other cluster may use again.
    for log in 0..data_dir.log_count() {
        let path = data_dir.log_path(LogId(log));
        for file in fs::read_dir(&path)? {
            fs::remove_file(file?.path())?;
        }
        fs::File::open(path)?.sync_all()?;
    }
    let mut random = fastrand::Rng::with_seed(getrandom::u64()?);
    let identity = new_identity(data_dir.log_count(), Some(seed_node.clone()), &mut random);
    let (journal, _) = Journal::open(data_dir)?;
    RaftStorage::blank(journal, identity).save()?;
    tracing::info!(node = %seed_node, "starting again, to join another node's cluster");
    let error = process::Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot start again")
}
