//! Verbs that export and import definitions. The broker reads the file; here it is only bytes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hyper::{Method, StatusCode};

use super::client::Request;
use super::failure::{Failure, Result, Status};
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
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub(crate) struct Format {
    #[arg(long, value_parser = ["json"], ignore_case = true, hide = true)]
    format: Option<String>,
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        match self {
            Verb::ExportDefinitions { file, .. } => export(ctl, &file),
            Verb::ImportDefinitions { file, dry_run, .. } => import(ctl, &file, dry_run),
        }
    }
}

fn export(ctl: &Session, file: &Path) -> Result<Output> {
    let json = format!("{:#}\n", ctl.get(&["definitions"])?).into_bytes();
    if file == "-" {
        return Ok(Output::Verbatim(json));
    }
    ctl.banner(format!(
        "Exporting definitions in JSON to a file at \"{}\"",
        file.display()
    ));
    save(file, &json).map_err(|error| {
        Status::BadData.because(format!("cannot write {}: {error}", file.display()))
    })?;
    Ok(Output::Nothing)
}

/// A new file is for its owner alone, as it holds password hashes. An earlier backup survives a write that fails.
fn save(file: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = file.symlink_metadata().ok();
    if existing
        .as_ref()
        .is_some_and(|metadata| !metadata.is_file())
    {
        return fs::write(file, bytes);
    }
    let partial = file.with_added_extension(format!("{}.partial", std::process::id()));
    let mut output = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&partial)?;
    let finish = || {
        existing.map_or(Ok(()), |metadata| {
            output.set_permissions(metadata.permissions())
        })?;
        output.write_all(bytes)?;
        output.sync_all()?;
        fs::rename(&partial, file)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn import(ctl: &Session, file: &Path, dry_run: bool) -> Result<Output> {
    ctl.banner(format!(
        "{} definitions from \"{}\"",
        if dry_run { "Checking" } else { "Importing" },
        file.display()
    ));
    let mut bytes = Vec::new();
    let read = match file == "-" {
        true => io::stdin().read_to_end(&mut bytes),
        false => File::open(file).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|error| {
        Status::BadData.because(format!("cannot read {}: {error}", file.display()))
    })?;

    let mut request = Request::new(Method::POST, &["definitions"]).body(bytes);
    if dry_run {
        // RabbitMQ would pass over the parameter, and import for real.
        if ctl.get(&["overview"])?["lepus_version"].is_null() {
            return Err(Status::Usage.because("this broker is not Lepus, and has no dry run"));
        }
        request = request.query("dry_run", true);
    }
    let response = ctl.send_raw(request)?;
    let is_refused = matches!(
        response.status,
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE
    );
    let json = response.json().map_err(|why| {
        if is_refused {
            Failure {
                status: Status::BadData,
                ..why
            }
        } else {
            why
        }
    })?;

    items(&json["warnings"])
        .iter()
        .for_each(|warning| eprintln!("Warning: {}", one_line(text(warning))));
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
