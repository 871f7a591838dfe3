//! `backup`: writes a data directory from a running broker's stream.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use hyper::Method;
use indicatif::{HumanBytes, HumanCount};
use serde_json::json;

use super::client::Request;
use super::failure::{Result, Status};
use super::output::Output;
use super::session::Session;
use crate::storage::backup::{self, BackupError, Progress};

/// The broker sends nothing while it waits for a queue, which it does for less than this.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(180);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run(session: &Session, dir: &Path) -> Result<Output> {
    require_empty(dir)?;
    session.banner(format!("Backing up to {}", dir.display()));
    let request = Request::new(Method::POST, &["backup"]);
    let stream = session
        .client
        .download(request, session.timeout_or(SILENCE_TIMEOUT))?;

    // On a terminal, each report replaces the last.
    let line_end = if io::stderr().is_terminal() {
        '\r'
    } else {
        '\n'
    };
    let mut reported_at = Instant::now();
    let report = |progress: Progress| {
        if !session.is_quiet() && reported_at.elapsed() >= REPORT_INTERVAL {
            reported_at = Instant::now();
            let total = HumanCount(progress.expected_count.max(progress.message_count));
            eprint!(
                "{} of {total} messages, {}{line_end}",
                HumanCount(progress.message_count),
                HumanBytes(progress.bytes)
            );
        }
    };
    let done = backup::write(dir, stream, report).map_err(|error| {
        let status = match error {
            BackupError::Storage(_) => Status::Other,
            _ => Status::Unavailable,
        };
        status.because(format!(
            "the backup failed: {error}. Delete what is in {}, which is incomplete",
            dir.display()
        ))
    })?;

    let mut lines = vec![format!(
        "Backed up the definitions and {} messages, {}, to {}",
        HumanCount(done.message_count),
        HumanBytes(done.bytes),
        dir.display()
    )];
    if done.transient_queue_count > 0 {
        lines.push(format!(
            "Queues left out because they would not survive a start: {}",
            done.transient_queue_count
        ));
    }
    let json = json!({
        "messages": done.message_count,
        "bytes": done.bytes,
        "transient_queues": done.transient_queue_count,
    });
    Ok(Output::Report { lines, json })
}

fn require_empty(dir: &Path) -> Result<()> {
    let refuse = |why: &str| {
        Err(Status::Usage.because(format!("cannot back up to {}: {why}", dir.display())))
    };
    // The root of a new file system has this entry.
    let has_files = fs::read_dir(dir).map(|entries| {
        entries
            .flatten()
            .any(|entry| entry.file_name() != "lost+found")
    });
    match has_files {
        Ok(true) => refuse("it is not empty"),
        Err(error) if error.kind() != io::ErrorKind::NotFound => refuse(&error.to_string()),
        _ => Ok(()),
    }
}
