//! Verbs that export and import definitions. The broker reads the file; here it is only bytes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hyper::{Method, StatusCode};

use super::client::Request;
use super::failure::{Result, Status};
use super::output::{Output, items, one_line, text};
use super::session::Session;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Save users, vhosts, permissions, policies, exchanges, queues and bindings as JSON
    ExportDefinitions {
        /// - is standard output
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Load definitions, all or nothing
    #[command(after_help = "Example:\n  lepus ctl import_definitions --dry-run definitions.json")]
    ImportDefinitions {
        /// - is standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        /// List what would change, and change nothing
        #[arg(long = "dry-run")]
        dry_run: bool,
        /// Leave out the entries that are faulty, with a warning for each, and import the rest
        #[arg(long = "skip-faults")]
        skip_faults: bool,
        #[command(flatten)]
        format: Format,
    },
}

// Scripts pass `--format json`, which is the only format there is.
#[derive(clap::Args)]
pub(crate) struct Format {
    #[arg(long, value_parser = ["json"], ignore_case = true, hide = true)]
    format: Option<String>,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::ExportDefinitions { file, .. } => export(session, &file),
            Verb::ImportDefinitions {
                file,
                dry_run,
                skip_faults,
                ..
            } => import(session, &file, dry_run, skip_faults),
        }
    }
}

fn export(session: &Session, file: &Path) -> Result<Output> {
    let json = format!("{:#}\n", session.get(&["definitions"])?).into_bytes();
    if file == "-" {
        return Ok(Output::Verbatim(json));
    }
    session.banner(format!(
        "Exporting definitions in JSON to a file at \"{}\"",
        file.display()
    ));
    save(file, &json).map_err(|error| {
        Status::BadData.because(format!("cannot write {}: {error}", file.display()))
    })?;
    Ok(Output::Nothing)
}

/// Replaces the file by a rename, so that an earlier backup survives a write that fails. A new file
/// is readable by its owner alone, since it holds password hashes.
fn save(file: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = file.symlink_metadata().ok();
    // A rename would replace a link, a pipe or a device, and not write to it.
    if let Some(metadata) = &existing
        && !metadata.is_file()
    {
        return fs::write(file, bytes);
    }
    let partial = file.with_added_extension(format!("{}.partial", std::process::id()));
    let mut output = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&partial)?;
    let write_and_rename = || {
        if let Some(metadata) = existing {
            output.set_permissions(metadata.permissions())?;
        }
        output.write_all(bytes)?;
        output.sync_all()?;
        fs::rename(&partial, file)
    };
    let result = write_and_rename();
    if result.is_err() {
        _ = fs::remove_file(&partial);
    }
    result
}

/// `-` is standard input.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    if file != "-" {
        return fs::read(file);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn import(session: &Session, file: &Path, dry_run: bool, skip_faults: bool) -> Result<Output> {
    let activity = if dry_run { "Checking" } else { "Importing" };
    session.banner(format!(
        "{activity} definitions from \"{}\"",
        file.display()
    ));
    let bytes = read(file).map_err(|error| {
        Status::BadData.because(format!("cannot read {}: {error}", file.display()))
    })?;

    let mut request = Request::new(Method::POST, &["definitions"]).body(bytes);
    if dry_run {
        // RabbitMQ would ignore the parameter, and import for real.
        if session.get(&["overview"])?["lepus_version"].is_null() {
            return Err(Status::Usage.because("this broker is not Lepus, and has no dry run"));
        }
        request = request.query("dry_run", true);
    }
    if skip_faults {
        request = request.query("skip_faults", true);
    }
    let response = session.send_raw(request)?;
    let is_file_refused = matches!(
        response.status,
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE
    );
    let json = response.json().map_err(|mut failure| {
        if is_file_refused {
            failure.status = Status::BadData;
            // The broker gives a summary, and then each fault on a line of its own.
            if let Some((summary, faults)) = failure.text.split_once(":\n") {
                for fault in faults.lines() {
                    eprintln!("Fault: {}", one_line(fault));
                }
                failure.text = format!("{summary}. --skip-faults imports the rest");
            }
        }
        failure
    })?;

    for warning in items(&json["warnings"]) {
        eprintln!("Warning: {}", one_line(text(warning)));
    }
    if !dry_run {
        return Ok(Output::Nothing);
    }
    let lines = match items(&json["changes"]) {
        [] => vec!["Nothing would change".to_owned()],
        changes => changes
            .iter()
            .map(|change| text(change).to_owned())
            .collect(),
    };
    Ok(Output::Report { lines, json })
}
