//! The environment, and the `RABBITMQ_*` variables in it that RabbitMQ's Docker image made common.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use super::problem::Origin;
use super::settings::Settings;
use super::{erlang, file, plugins};

const OWN_DIRECTORY: &str = "lepus";

/// Variables that are another way to write a key.
const KEYS: &[(&str, &str)] = &[
    ("LEPUS_IO_BACKEND", "io_backend"),
    ("RABBITMQ_DEFAULT_USER", "default_user"),
    ("RABBITMQ_DEFAULT_PASS", "default_pass"),
    ("RABBITMQ_DEFAULT_VHOST", "default_vhost"),
    ("RABBITMQ_DIST_PORT", "distribution.listener.port_range.min"),
    ("RABBITMQ_LOG_BASE", "log.dir"),
];

/// Prefixes of the variables that the Docker image has retired, each with the key that replaces it.
/// Ignoring one could leave a broker with a default password or without TLS.
const RETIRED: &[(&str, &str)] = &[
    ("RABBITMQ_DEFAULT_USER_FILE", "default_user"),
    ("RABBITMQ_DEFAULT_PASS_FILE", "default_pass"),
    ("RABBITMQ_SSL_", "ssl_options.*"),
    ("RABBITMQ_MANAGEMENT_SSL_", "management.ssl.*"),
    (
        "RABBITMQ_VM_MEMORY_HIGH_WATERMARK",
        "vm_memory_high_watermark.*",
    ),
];

const WITHOUT_EFFECT: &[&str] = &[
    "RABBITMQ_CTL_ERL_ARGS",
    "RABBITMQ_FEATURE_FLAGS",
    "RABBITMQ_PID_FILE",
    "RABBITMQ_PLUGINS_DIR",
];

/// Arguments for RabbitMQ's virtual machine, in the order of its command line.
const ERLANG_ARGUMENTS: &[&str] = &[
    "RABBITMQ_SERVER_ERL_ARGS",
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
    "RABBITMQ_SERVER_START_ARGS",
];

/// Arguments for every Erlang program on the host.
const SHARED_ERLANG_ARGUMENTS: &[&str] = &["ERL_AFLAGS", "ERL_FLAGS", "ERL_ZFLAGS"];

/// Names a directory for quorum queues. It may be the only persistent volume, so it cannot be
/// ignored.
const QUORUM_DIR: &str = "RABBITMQ_QUORUM_DIR";

/// Prefixes of the variables that say who may connect, where, and where the data is kept.
const SAFETY_RELEVANT: &[&str] = &[
    "RABBITMQ_ADVANCED_CONFIG_FILE",
    "RABBITMQ_CONFIG_FILE",
    "RABBITMQ_DEFAULT_",
    "RABBITMQ_MNESIA_",
    "RABBITMQ_NODE_",
    QUORUM_DIR,
];

/// The variables that are set. They may hold passwords, so this has no `Debug`.
#[derive(Default)]
pub(crate) struct Environment(BTreeMap<String, String>);

impl Environment {
    /// An empty variable counts as unset, which is what a compose file leaves for one that it was
    /// not given.
    pub(crate) fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Environment {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let set = variables.into_iter().filter(|(_, value)| !value.is_empty());
        Environment(set.map(|(name, value)| (text(name), text(value))).collect())
    }

    /// The data directory. Under RabbitMQ's own it is a subdirectory, so that the two brokers'
    /// files never mix.
    pub(crate) fn data_dir(&self, flag: Option<&Path>) -> PathBuf {
        if let Some(path) = flag {
            return path.to_owned();
        }
        if let Some(directory) = self.get("RABBITMQ_MNESIA_DIR") {
            return Path::new(directory).join(OWN_DIRECTORY);
        }
        if let Some(base) = self.get("RABBITMQ_MNESIA_BASE") {
            return data_dir_under(Path::new(base));
        }
        let parent = dirs::data_dir().unwrap_or_else(|| "/var/lib".into());
        parent.join(OWN_DIRECTORY)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn set(&mut self, name: &str, value: String) {
        self.0.insert(name.to_owned(), value);
    }

    /// The file that the command-line tools take for `enabled_plugins`.
    pub(crate) fn plugins_file(&self, data_dir: &Path) -> PathBuf {
        let main_file = file::main_file(self.get("LEPUS_CONFIG").map(Path::new), self);
        plugins::file(self, main_file.as_deref(), data_dir)
    }

    /// Checks `rabbitmq-env.conf`, a shell script that Lepus does not run. Erlang arguments in it
    /// are read, a variable that bears on safety stops the start, and any other gets a warning.
    pub(super) fn check_env_file(&self, text: &str, path: &Path, settings: &mut Settings) {
        for (index, line) in text.lines().enumerate() {
            let line = line.trim();
            if !line.is_empty() && !line.starts_with('#') {
                self.check_env_line(line, Origin::Line(path.into(), index + 1), settings);
            }
        }
    }

    fn check_env_line(&self, line: &str, origin: Origin, settings: &mut Settings) {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let Some((written, value)) = assignment.filter(|(name, _)| is_name(name.trim())) else {
            let text = "Lepus does not run this file, and cannot tell what this line sets. \
                        Set the variables in the environment, and remove the line";
            settings.fail_at(origin, text.to_owned());
            return;
        };
        // As in RabbitMQ, a name here may lack its prefix, and the environment takes precedence.
        let written = written.trim();
        let name = format!("RABBITMQ_{}", written.trim_start_matches("RABBITMQ_"));
        if self.get(&name).is_some() {
            return;
        }

        let has_erlang_arguments = ERLANG_ARGUMENTS.contains(&name.as_str());
        let needs_shell = value.contains(['$', '`', '\\']);
        let is_safety_relevant = SAFETY_RELEVANT
            .iter()
            .any(|prefix| name.starts_with(prefix));
        if has_erlang_arguments && !needs_shell {
            erlang::read_arguments(value, &origin, settings);
        } else if has_erlang_arguments || is_safety_relevant {
            let text = format!(
                "{written} cannot be honoured, as Lepus does not run this file. Set {name} in the environment instead"
            );
            settings.fail_at(origin, text);
        } else {
            let text = format!("{written} has no effect, as Lepus does not run this file");
            settings.warn_at(origin, text);
        }
    }

    /// Adds the variables to the settings, in place of what the files say.
    pub(super) fn apply(&self, settings: &mut Settings) {
        for name in SHARED_ERLANG_ARGUMENTS {
            if let Some(arguments) = self.get(name) {
                erlang::read_shared_arguments(arguments, &variable(name), settings);
            }
        }
        for name in ERLANG_ARGUMENTS {
            if let Some(arguments) = self.get(name) {
                erlang::read_arguments(arguments, &variable(name), settings);
            }
        }
        for (name, value) in &self.0 {
            if let Some((_, key)) = KEYS.iter().find(|(known, _)| known == name) {
                settings.insert(key, value, variable(name));
            } else if let Some((_, key)) = RETIRED
                .iter()
                .find(|(retired, _)| name.starts_with(retired))
            {
                settings.fail_at(
                    variable(name),
                    format!("this variable is retired: set {key} in the file instead"),
                );
            } else if name == QUORUM_DIR {
                let text = "this variable cannot be honoured: Lepus keeps all queues in its data directory. \
                            Put that on the volume with --data-dir, and unset the variable";
                settings.fail_at(variable(name), text.to_owned());
            } else if WITHOUT_EFFECT.contains(&name.as_str()) {
                settings.warn_at(
                    variable(name),
                    "this variable has no effect in Lepus".to_owned(),
                );
            }
        }

        self.apply_listener(settings);
        self.apply_log_target(settings);
    }

    fn apply_listener(&self, settings: &mut Settings) {
        let ip = self.get("RABBITMQ_NODE_IP_ADDRESS");
        let port = self.get("RABBITMQ_NODE_PORT");
        if ip.is_some() || port.is_some() {
            let address = format!("{}:{}", ip.unwrap_or_default(), port.unwrap_or("5672"));
            let name = if port.is_some() {
                "RABBITMQ_NODE_PORT"
            } else {
                "RABBITMQ_NODE_IP_ADDRESS"
            };
            settings.discard("listeners.tcp");
            settings.insert("listeners.tcp.1", &address, variable(name));
        }
    }

    fn apply_log_target(&self, settings: &mut Settings) {
        if let Some(target) = self.get("RABBITMQ_LOGS") {
            let to_console = matches!(target, "-" | "-stderr");
            settings.insert(
                "log.file",
                if to_console { "false" } else { target },
                variable("RABBITMQ_LOGS"),
            );
            settings.insert(
                "log.console",
                &to_console.to_string(),
                variable("RABBITMQ_LOGS"),
            );
        }
    }
}

/// RabbitMQ's cluster operator mounts the persistent volume on `mnesia`, and makes the directory
/// around it last only as long as the pod.
fn data_dir_under(base: &Path) -> PathBuf {
    let usual = base.join(OWN_DIRECTORY);
    let volume = base.join("mnesia");
    if !usual.exists() && is_mount_point(&volume) {
        return volume.join(OWN_DIRECTORY);
    }
    usual
}

/// The device does not tell, since two volumes may be on one disk.
fn is_mount_point(path: &Path) -> bool {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mut mount_points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
    mount_points.any(|mount_point| Path::new(mount_point) == path)
}

fn variable(name: &str) -> Origin {
    Origin::Variable(name.to_owned())
}
