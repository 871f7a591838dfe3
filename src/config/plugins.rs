//! RabbitMQ's `enabled_plugins` file. Lepus has no plugins, but does the work of some, whether or
//! not the file names them.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Environment;
use super::erlang_term::Term;
use super::problem::Origin;
use super::settings::Settings;

pub(crate) const FILE_NAME: &str = "enabled_plugins";

/// The plugins whose work is built in, in the order of their names.
pub(crate) const BUILT_IN: &[&str] = &[
    "rabbitmq_auth_backend_cache",
    "rabbitmq_auth_backend_http",
    "rabbitmq_auth_backend_ldap",
    "rabbitmq_auth_backend_oauth2",
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    "rabbitmq_event_exchange",
    "rabbitmq_exchange_federation",
    "rabbitmq_federation",
    "rabbitmq_federation_common",
    "rabbitmq_federation_management",
    "rabbitmq_federation_prometheus",
    "rabbitmq_management",
    "rabbitmq_management_agent",
    "rabbitmq_message_deduplication",
    "rabbitmq_peer_discovery_common",
    "rabbitmq_peer_discovery_k8s",
    "rabbitmq_prometheus",
    "rabbitmq_queue_federation",
    "rabbitmq_random_exchange",
    "rabbitmq_recent_history_exchange",
    "rabbitmq_shovel",
    "rabbitmq_shovel_management",
    "rabbitmq_shovel_prometheus",
    "rabbitmq_web_dispatch",
];

/// The file that RabbitMQ's variable names, or else the one beside the main configuration file if
/// there is one, or else one in the data directory.
pub(crate) fn file(env: &Environment, main_file: Option<&Path>, data_dir: &Path) -> PathBuf {
    if let Some(path) = env.get("RABBITMQ_ENABLED_PLUGINS_FILE") {
        return path.into();
    }
    let beside = main_file.map(|path| path.with_file_name(FILE_NAME));
    beside
        .filter(|path| path.exists())
        .unwrap_or_else(|| data_dir.join(FILE_NAME))
}

/// The names in the file. One that is missing or empty has none.
pub(crate) fn read(path: &Path) -> io::Result<Vec<String>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text?,
    };
    let text = text.trim_start_matches('\u{feff}');
    let names = match Term::parse_one(text) {
        _ if text.trim().is_empty() => Some(Vec::new()),
        Some(Term::List(items)) => {
            let names = items.iter().map(|item| item.as_atom().map(str::to_owned));
            names.collect()
        }
        _ => None,
    };
    names.ok_or_else(|| {
        io::Error::other("expected a list and a full stop, such as [rabbitmq_management].")
    })
}

/// Refuses a symbolic link: root may run this in a directory that the broker's user can write.
pub(crate) fn write(path: &Path, names: &[String]) -> io::Result<()> {
    let mut file = fs::OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)?;
    writeln!(file, "[{}].", names.join(","))
}

/// Warns of each plugin that the file names and Lepus lacks.
pub(super) fn check(path: &Path, settings: &mut Settings) {
    let origin = || Origin::File(path.into());
    match read(path) {
        Ok(names) => {
            for name in names
                .iter()
                .filter(|name| !BUILT_IN.contains(&name.as_str()))
            {
                settings.warn_at(origin(), format!("Lepus lacks the plugin {name:.80}"));
            }
        }
        // A data directory that cannot be read has an error of its own.
        Err(_) if !path.exists() => {}
        Err(error) => settings.warn_at(origin(), format!("cannot read the plugins: {error}")),
    }
}
