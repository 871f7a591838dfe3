//! The environment, and the `RABBITMQ_*` variables in it that RabbitMQ's Docker image made common.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::erlang;
use super::problem::Origin;
use super::settings::Settings;

/// Variables that are another way to write a key.
const KEYS: &[(&str, &str)] = &[
    ("RABBITMQ_DEFAULT_USER", "default_user"),
    ("RABBITMQ_DEFAULT_PASS", "default_pass"),
    ("RABBITMQ_DEFAULT_VHOST", "default_vhost"),
    ("RABBITMQ_DIST_PORT", "distribution.listener.port_range.min"),
    ("RABBITMQ_LOG_BASE", "log.dir"),
];

/// Beginnings of variables that the image has retired, each with what replaces it. To pass over one would leave a
/// broker with a default password or without TLS.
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
    "RABBITMQ_ENABLED_PLUGINS_FILE",
    "RABBITMQ_FEATURE_FLAGS",
    "RABBITMQ_PID_FILE",
    "RABBITMQ_PLUGINS_DIR",
    "RABBITMQ_USE_LONGNAME",
];

/// Arguments for RabbitMQ's virtual machine, in the order of its command line.
const ERLANG_ARGUMENTS: &[&str] = &[
    "RABBITMQ_SERVER_ERL_ARGS",
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
    "RABBITMQ_SERVER_START_ARGS",
];

/// Arguments for every Erlang program on the host.
const SHARED_ERLANG_ARGUMENTS: &[&str] = &["ERL_AFLAGS", "ERL_FLAGS", "ERL_ZFLAGS"];

/// Names a volume for quorum queues, which may be the only one that lasts.
const QUORUM_DIR: &str = "RABBITMQ_QUORUM_DIR";

/// Beginnings of the variables that say who may connect, where, and where the data is kept.
const BEARING_ON_SAFETY: &[&str] = &[
    "RABBITMQ_ADVANCED_CONFIG_FILE",
    "RABBITMQ_CONFIG_FILE",
    "RABBITMQ_DEFAULT_",
    "RABBITMQ_MNESIA_",
    "RABBITMQ_NODE_",
    QUORUM_DIR,
];

/// It holds passwords, so it has no `Debug`.
#[derive(Default)]
pub(crate) struct Environment(BTreeMap<String, String>);

impl Environment {
    /// An empty variable counts as unset, which is what a compose file leaves for one that it was not given.
    pub(crate) fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Environment {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let set = variables.into_iter().filter(|(_, value)| !value.is_empty());
        Environment(set.map(|(name, value)| (text(name), text(value))).collect())
    }

    /// The data directory. Under RabbitMQ's own it is a subdirectory, so that the two brokers' files never mix.
    pub(crate) fn data_dir(&self, flag: Option<&Path>) -> PathBuf {
        let rabbitmq = self
            .get("RABBITMQ_MNESIA_DIR")
            .or(self.get("RABBITMQ_MNESIA_BASE"))
            .map(PathBuf::from);
        let parent = || {
            rabbitmq
                .or_else(dirs::data_dir)
                .unwrap_or_else(|| "/var/lib".into())
        };
        flag.map_or_else(|| parent().join("lepus"), Path::to_owned)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Judges `rabbitmq-env.conf`. It is a shell script, which Lepus does not run. As in RabbitMQ, a name there may lack
    /// `RABBITMQ_`, and the environment beats the file.
    pub(super) fn judge_env_file(&self, text: &str, path: &Path, settings: &mut Settings) {
        for (index, line) in text.lines().enumerate() {
            let origin = Origin::Line(path.into(), index + 1);
            let line = line.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
            let Some((written, value)) = assignment.filter(|(name, _)| is_name(name.trim())) else {
                let text = "Lepus does not run this file, and cannot tell what this line sets. \
                            Set the variables in the environment, and remove the line";
                settings.fail_at(origin, text.to_owned());
                continue;
            };
            let written = written.trim();
            let name = format!("RABBITMQ_{}", written.trim_start_matches("RABBITMQ_"));
            if self.get(&name).is_some() {
                continue;
            }
            if ERLANG_ARGUMENTS.contains(&name.as_str()) {
                // What the shell would expand is not known here.
                if !value.contains(['$', '`', '\\']) {
                    erlang::read_arguments(value, &origin, settings);
                    continue;
                }
            } else if !BEARING_ON_SAFETY
                .iter()
                .any(|start| name.starts_with(start))
            {
                let text = format!("{written} has no effect, as Lepus does not run this file");
                settings.warn_at(origin, text);
                continue;
            }
            let text = format!(
                "{written} cannot be honoured, as Lepus does not run this file. Set {name} in the environment instead"
            );
            settings.fail_at(origin, text);
        }
    }

    /// Lays the variables over the files' settings.
    pub(super) fn apply(&self, settings: &mut Settings) {
        let origin = |name: &str| Origin::Variable(name.to_owned());
        for name in SHARED_ERLANG_ARGUMENTS {
            if let Some(arguments) = self.get(name) {
                erlang::read_shared_arguments(arguments, &origin(name), settings);
            }
        }
        for name in ERLANG_ARGUMENTS {
            if let Some(arguments) = self.get(name) {
                erlang::read_arguments(arguments, &origin(name), settings);
            }
        }
        for (name, value) in &self.0 {
            if let Some((_, key)) = KEYS.iter().find(|(known, _)| known == name) {
                settings.insert(key, value, origin(name));
            } else if let Some((_, key)) = RETIRED
                .iter()
                .find(|(retired, _)| name.starts_with(retired))
            {
                settings.fail_at(
                    origin(name),
                    format!("this variable is retired: set {key} in the file instead"),
                );
            } else if name == QUORUM_DIR {
                let text = "this variable cannot be honoured: Lepus keeps all queues in its data directory. \
                            Put that on the volume with --data-dir, and unset the variable";
                settings.fail_at(origin(name), text.to_owned());
            } else if WITHOUT_EFFECT.contains(&name.as_str()) {
                settings.warn_at(
                    origin(name),
                    "this variable has no effect in Lepus".to_owned(),
                );
            }
        }

        let (ip, port) = (
            self.get("RABBITMQ_NODE_IP_ADDRESS"),
            self.get("RABBITMQ_NODE_PORT"),
        );
        if ip.is_some() || port.is_some() {
            let address = format!("{}:{}", ip.unwrap_or_default(), port.unwrap_or("5672"));
            let name = if port.is_some() {
                "RABBITMQ_NODE_PORT"
            } else {
                "RABBITMQ_NODE_IP_ADDRESS"
            };
            settings.discard("listeners.tcp");
            settings.insert("listeners.tcp.1", &address, origin(name));
        }

        if let Some(target) = self.get("RABBITMQ_LOGS") {
            let to_console = matches!(target, "-" | "-stderr");
            settings.insert(
                "log.file",
                if to_console { "false" } else { target },
                origin("RABBITMQ_LOGS"),
            );
            settings.insert(
                "log.console",
                &to_console.to_string(),
                origin("RABBITMQ_LOGS"),
            );
        }
    }
}
