//! The verbs of `rabbitmq-plugins`. They keep the file `enabled_plugins`, so that a tool which
//! enables a plugin and looks again finds nothing left to do. What is built in runs either way.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use fancy_regex::Regex;
use serde_json::json;

use super::client::Client;
use super::failure::{Result, Status};
use super::output::Output;
use super::session::Session;
use crate::client::RABBITMQ_VERSION;
use crate::config::Environment;
use crate::config::plugins::{self, BUILT_IN};

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// List the plugins whose work is built in
    List {
        /// Only names that match this regular expression
        pattern: Option<Regex>,
        /// Print only names
        #[arg(short, long)]
        minimal: bool,
        /// Only those that the file enabled_plugins names
        #[arg(short = 'E', long)]
        enabled: bool,
        // Whatever is built in counts as enabled implicitly.
        #[arg(short = 'e', long = "implicitly-enabled", hide = true)]
        implicitly_enabled: bool,
        #[arg(short, long, hide = true)]
        verbose: bool,
    },
    /// Add these to enabled_plugins, if they are all built in
    Enable(Names),
    /// Make these all that enabled_plugins names, if they are built in
    Set(Names),
    /// Take these out of enabled_plugins. What is built in stays on.
    Disable(Names),
    /// Succeed if these are all built in
    IsEnabled(Names),
    /// Print the path of enabled_plugins
    Directories(Mode),
}

#[derive(clap::Args)]
pub(crate) struct Names {
    plugins: Vec<String>,
    /// All that are built in
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    mode: Mode,
}

// The verbs do the same whether or not the broker runs.
#[derive(clap::Args)]
pub(crate) struct Mode {
    #[arg(long, alias = "online", hide = true)]
    offline: bool,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::List {
                pattern,
                minimal,
                enabled,
                implicitly_enabled,
                ..
            } => {
                session.banner("Listing plugins");
                let named = read(session)?;
                let is_listed = |name: &&&str| {
                    let is_wanted =
                        !enabled || implicitly_enabled || named.iter().any(|it| it == *name);
                    is_wanted
                        && pattern
                            .as_ref()
                            .is_none_or(|it| it.is_match(**name).unwrap_or(false))
                };
                Ok(list(BUILT_IN.iter().filter(is_listed), &named, minimal))
            }
            Verb::Enable(names) => save(session, [read(session)?, names.built_in()?].concat()),
            Verb::Set(names) => save(session, names.built_in()?),
            Verb::Disable(names) => {
                let disabled = names.into_vec();
                for name in disabled.iter().filter(|name| is_built_in(name)) {
                    eprintln!("Warning: the work of {name} is built in, and stays on");
                }
                let mut named = read(session)?;
                named.retain(|name| !disabled.contains(name));
                save(session, named)
            }
            Verb::IsEnabled(names) => {
                let names = names.built_in()?.join(", ");
                Ok(Output::sentence(format!(
                    "Built in, and so enabled: {names}"
                )))
            }
            Verb::Directories(_) => {
                let path = file(session)?.to_string_lossy().into_owned();
                Ok(Output::Report {
                    lines: vec![format!("Enabled plugins file: {path}")],
                    json: json!({ "enabled_plugins_file": path }),
                })
            }
        }
    }
}

impl Names {
    fn into_vec(self) -> Vec<String> {
        if self.all {
            return BUILT_IN.iter().map(|&name| name.into()).collect();
        }
        self.plugins
    }

    /// Fails unless all of them are built in.
    fn built_in(self) -> Result<Vec<String>> {
        let (built_in, lacking): (Vec<_>, Vec<_>) = self
            .into_vec()
            .into_iter()
            .partition(|name| is_built_in(name));
        if !lacking.is_empty() {
            let reason = format!("Lepus has no plugins, and lacks {}", lacking.join(", "));
            return Err(Status::Unavailable.because(reason));
        }
        Ok(built_in)
    }
}

fn is_built_in(name: &str) -> bool {
    BUILT_IN.contains(&name)
}

fn list<'a>(
    names: impl Iterator<Item = &'a &'a str>,
    named: &[String],
    only_names: bool,
) -> Output {
    let mut lines = Vec::new();
    let mut plugins = Vec::new();
    for &name in names {
        // This is how rabbitmq-plugins marks a running plugin, enabled explicitly or implicitly.
        let (marker, state) = if named.iter().any(|it| it == name) {
            ("[E*]", "enabled")
        } else {
            ("[e*]", "implicit")
        };
        lines.push(if only_names {
            name.to_owned()
        } else {
            format!("{marker} {name} {RABBITMQ_VERSION}")
        });
        plugins.push(json!({
            "name": name,
            "enabled": state,
            "running": true,
            "version": RABBITMQ_VERSION,
        }));
    }
    let json = json!({ "status": "running", "plugins": plugins });
    Output::Report { lines, json }
}

/// The file that the running broker has read, or else the one that a start would read.
fn file(session: &Session) -> Result<PathBuf> {
    let Client::Local { data_dir } = &session.client else {
        return Err(Status::Usage.because("enabled_plugins is a file on the broker's own host"));
    };
    let node = session.node().unwrap_or_default();
    // Root may run this, so the broker must not be able to name just any file.
    let reported = node["enabled_plugins_file"].as_str().map(PathBuf::from);
    let reported = reported.filter(|path| path.ends_with(plugins::FILE_NAME));
    Ok(reported.unwrap_or_else(|| Environment::new(std::env::vars_os()).plugins_file(data_dir)))
}

/// A file that does not exist, or is on another host, counts as naming all that is built in.
fn read(session: &Session) -> Result<Vec<String>> {
    let Some(path) = file(session).ok().filter(|path| path.exists()) else {
        return Ok(BUILT_IN.iter().map(|&name| name.into()).collect());
    };
    plugins::read(&path).map_err(|error| {
        Status::BadData.because(format!("cannot read {}: {error}", path.display()))
    })
}

fn save(session: &Session, mut names: Vec<String>) -> Result<Output> {
    names.sort();
    names.dedup();
    if let Ok(path) = file(session)
        && names != read(session)?
    {
        let directory = path.parent().unwrap_or(&path);
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory);
        created
            .and_then(|()| plugins::write(&path, &names))
            .map_err(|error| {
                Status::Other.because(format!("cannot write {}: {error}", path.display()))
            })?;
    }
    let mut lines = vec!["The following plugins have been configured:".to_owned()];
    lines.extend(names.iter().map(|name| format!("  {name}")));
    let json = json!({ "result": "ok", "set": names });
    Ok(Output::Report { lines, json })
}
