//! The broker's settings, read once at start from `rabbitmq.conf`, the environment and the flags,
//! in rising precedence. A setting is honoured, reported as having no effect, or refused. None is
//! ever dropped in silence.
//!
//! [`Config::load`] works in three steps:
//!
//! 1. `file`, `environment` and `erlang` collect keys and values, as text, in a `Settings`.
//! 2. The `read` function of each section, such as [`Amqp`], takes its keys out and parses them.
//! 3. `unsupported_keys` warns of or refuses each key that is left.
//!
//! To add a setting, add a field to its section and take its key in that section's `read`.

mod alarms;
mod amqp;
mod auth;
mod backends;
mod bitnami;
mod certificates;
mod client_tls;
mod client_verifier;
mod cluster;
mod declares;
mod discovery;
mod environment;
mod erlang;
mod erlang_term;
mod events;
mod file;
mod http;
mod log;
mod log_line;
pub(crate) mod logger;
mod node_name;
mod overrides;
mod peer;
pub(crate) mod plugins;
mod problem;
mod scrub;
mod settings;
mod sign_in;
#[cfg(test)]
mod tests;
mod tls;
mod unsupported_keys;
mod value;
mod vhost_defaults;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use self::alarms::Alarms;
pub(crate) use self::alarms::{DiskLimit, MemoryWatermark};
pub use self::amqp::Amqp;
pub(crate) use self::amqp::{Interceptors, Stamp};
pub use self::auth::{Auth, DefaultAccount};
pub(crate) use self::auth::{Mechanism, PasswordHashing};
pub(crate) use self::backends::{
    Backend, BackendKind, Backends, Cache, ChainLink, HttpBackend, HttpMethod, KeySource, Ldap,
    LdapBind, LdapQuery, LdapSecurity, LdapText, OAuth, Provider, ResourceServer, SearchScope,
};
pub(crate) use self::certificates::Certificates;
pub use self::certificates::crypto_provider;
pub(crate) use self::client_tls::ClientTls;
pub use self::cluster::Clustering;
pub use self::declares::DeclareLimits;
pub use self::discovery::{Discovery, FounderWait};
pub(crate) use self::environment::Environment;
pub use self::http::{Api, Http, Metrics};
pub use self::log::Log;
pub use self::node_name::NodeName;
pub(crate) use self::overrides::{ListenerFlag, Overrides};
pub(crate) use self::peer::{
    CertificateLogin, PeerCertificate, SanType, cipher_name, hash_name, key_exchange_name,
    protocol_name,
};
pub(crate) use self::sign_in::{CodeFlow, Flow, SignIn};

pub(crate) use self::problem::{Error, Warning};
pub use self::scrub::Scrub;
use self::settings::Settings;
pub(crate) use self::tls::ClientCertificates;
pub use self::tls::Tls;
use self::value::keywords;
pub(crate) use self::value::{Secret, parse_size};
pub use self::vhost_defaults::VhostDefaults;
pub(crate) use self::vhost_defaults::{DefaultLimits, DefaultPolicy, DefaultUser, VhostSelector};
use crate::base::IoBackend;

const BUSY_POLL: &str = "busy_poll_us";

/// Every setting, checked and with its default filled in.
///
/// In any list of listeners, the address `[::]` stands for **every interface, IPv6 and IPv4**: bind
/// it with `IPV6_V6ONLY` off, or bind `0.0.0.0` on a host without IPv6. Any other address means
/// just itself.
#[derive(Clone, Debug)]
pub struct Config {
    pub data_dir: PathBuf,
    pub plugins_file: PathBuf,
    pub events: events::Events,
    /// `None` asks for one shard for each CPU.
    pub shards: Option<u16>,
    /// `None` asks for io_uring where it works, and for epoll elsewhere.
    pub io_backend: Option<IoBackend>,
    /// The longest that a shard looks for work before it sleeps.
    pub busy_poll: Duration,
    pub node_name: String,
    pub cluster_name: String,
    pub clustering: Clustering,
    pub node_tags: Vec<(String, String)>,
    pub cluster_tags: Vec<(String, String)>,
    pub default_queue_type: QueueType,
    pub vhost_max: Option<u64>,
    pub vhost_defaults: VhostDefaults,
    pub declares: DeclareLimits,
    pub amqp: Amqp,
    pub auth: Auth,
    /// Present exactly when `amqp.tls_listeners` is not empty.
    pub tls: Option<Tls>,
    pub management: Http,
    pub api: Api,
    pub prometheus: Http,
    pub metrics: Metrics,
    pub alarms: Alarms,
    pub scrub: Scrub,
    pub seed: DefaultAccount,
    pub definitions: Option<Definitions>,
    pub log: Log,
    /// The files in the form of `rabbitmq.conf` that were read.
    pub files: Vec<PathBuf>,
    /// All of the above as `rabbitmq.conf` spells it, with secrets hidden.
    pub effective: BTreeMap<String, String>,
}

/// Definitions to import at each start. With these, the [`DefaultAccount`] is not used.
#[derive(Clone, Debug)]
pub struct Definitions {
    /// A JSON file, or a directory of them.
    pub(crate) path: PathBuf,
    pub(crate) skip_if_unchanged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueType {
    Classic,
    Quorum,
}

keywords!(QueueType { Classic = "classic" | "rabbit_classic_queue", Quorum = "quorum" | "rabbit_quorum_queue" });

impl Config {
    /// Reads the files that `overrides` and `env` name. For the process's own environment, pass
    /// `std::env::vars_os()`.
    pub(crate) fn load(
        overrides: Overrides,
        env: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(Config, Vec<Warning>), Error> {
        let mut env = Environment::new(env);
        let mut settings = Settings::default();
        bitnami::translate(&mut env, &mut settings);
        let flag = overrides.config_file.as_deref();
        let files = file::read_all(flag, &env, &mut settings);
        env.apply(&mut settings);

        let mut config = Config::read(&mut settings, &overrides, &env);
        let main_file = file::main_file(flag, &env);
        let plugins_file = plugins::file(&env, main_file.as_deref(), &config.data_dir);
        plugins::check(&plugins_file, &mut settings);
        let enabled = plugins::read(&plugins_file).unwrap_or_default();
        config.events.is_requested |= enabled.iter().any(|name| name == events::PLUGIN);
        config.plugins_file = std::path::absolute(&plugins_file).unwrap_or(plugins_file);
        config.files = files;
        unsupported_keys::check_unread(&mut settings);
        let (effective, warnings) = settings.finish()?;
        config.effective = effective;
        Ok((config, warnings))
    }

    fn read(settings: &mut Settings, overrides: &Overrides, env: &Environment) -> Config {
        let clustering = Clustering::read(settings, overrides, env);
        let definitions = Definitions::read(settings);
        if definitions.is_some() {
            clustering.check_definitions_can_load(settings);
        }
        let node_name = clustering.node_name.to_string();
        let data_dir = env.data_dir(overrides.data_dir.as_deref());
        let amqp = Amqp::read(settings, overrides.amqp);
        let auth = Auth::read(settings);
        let busy_poll_us = settings.get(BUSY_POLL, 0_u32).into();
        settings.require_within(BUSY_POLL, busy_poll_us, 0..=100_000);
        Config {
            shards: overrides.shards,
            io_backend: read_io_backend(settings),
            busy_poll: Duration::from_micros(busy_poll_us),
            cluster_name: settings.get("cluster_name", node_name.clone()),
            node_tags: settings.labelled("node_tags").unwrap_or_default(),
            cluster_tags: settings.labelled("cluster_tags").unwrap_or_default(),
            default_queue_type: settings.get("default_queue_type", QueueType::Classic),
            vhost_max: settings.limit("vhost_max"),
            vhost_defaults: VhostDefaults::read(settings),
            declares: DeclareLimits::read(settings),
            tls: Tls::read(settings, "ssl_options", !amqp.tls_listeners.is_empty()),
            management: Http::read_management(settings, overrides.management),
            api: Api::read(settings, &auth.backends),
            prometheus: Http::read_prometheus(settings, overrides.prometheus, env),
            metrics: Metrics::read(settings),
            alarms: Alarms::read(settings),
            scrub: Scrub::read(settings),
            seed: DefaultAccount::read(settings),
            log: Log::read(settings, &data_dir),
            files: Vec::new(),
            plugins_file: PathBuf::new(),
            events: events::Events::read(settings),
            effective: BTreeMap::new(),
            amqp,
            auth,
            definitions,
            node_name,
            clustering,
            data_dir,
        }
    }
}

impl Default for Config {
    fn default() -> Config {
        Config::read(
            &mut Settings::default(),
            &Overrides::default(),
            &Environment::default(),
        )
    }
}

fn read_io_backend(settings: &mut Settings) -> Option<IoBackend> {
    enum Choice {
        Auto,
        IoUring,
        Epoll,
    }
    keywords!(Choice { Auto = "auto", IoUring = "io_uring", Epoll = "epoll" });

    match settings.get("io_backend", Choice::Auto) {
        Choice::Auto => None,
        Choice::IoUring => Some(IoBackend::IoUring),
        Choice::Epoll => Some(IoBackend::Epoll),
    }
}

impl Definitions {
    fn read(settings: &mut Settings) -> Option<Definitions> {
        settings.rename("load_definitions", "definitions.local.path");
        settings.rename("management.load_definitions", "definitions.local.path");
        let skip_if_unchanged = settings.get("definitions.skip_if_unchanged", false);
        Some(Definitions {
            path: settings.optional("definitions.local.path")?,
            skip_if_unchanged,
        })
    }
}
