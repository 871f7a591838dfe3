//! The end of `join_cluster`: a stopped node erases itself and starts again.

use std::os::unix::process::CommandExt;
use std::{env, fs, process};

use anyhow::Context;

use super::joining::new_identity;
use crate::base::{LogId, Name};
use crate::cluster::metadata::RaftStorage;
use crate::storage::{DataDir, Journal};

/// Makes a stopped node blank, and runs it again in this process, to join the cluster of `sponsor`.
pub(crate) fn start_over(data_dir: &DataDir, seed_node: &Name) -> anyhow::Result<()> {
    data_dir.mark_logs_begun(false)?;
    // The logs still have traces of deleted queues, whose ids the other cluster may give to new ones.
    for path in (0..data_dir.log_count()).map(|log| data_dir.log_path(LogId(log))) {
        fs::read_dir(&path)?.try_for_each(|file| fs::remove_file(file?.path()))?;
        fs::File::open(path)?.sync_all()?;
    }
    let mut random = fastrand::Rng::with_seed(getrandom::u64()?);
    let identity = new_identity(data_dir.log_count(), Some(seed_node.clone()), &mut random);
    RaftStorage::blank(Journal::open(data_dir)?.0, identity).save()?;
    tracing::info!(node = %seed_node, "starting again, to join another node's cluster");
    Err(process::Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec())
    .context("cannot start again")
}
