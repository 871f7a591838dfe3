//! Verbs about plugins and Erlang. Lepus has neither, and each of these says so.

use serde_json::json;

use super::failure::{Result, Status};
use super::output::Output;
use super::session::Session;

/// RabbitMQ's plugins whose work Lepus always does.
const BUILT_IN: &[&str] = &[
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    "rabbitmq_management",
    "rabbitmq_management_agent",
    "rabbitmq_prometheus",
    "rabbitmq_web_dispatch",
];

const ERLANG_VERBS: [&str; 13] = [
    "eval_file",
    "exec",
    "erlang_version",
    "erlang_cookie_hash",
    "erlang_cookie_sources",
    "environment",
    "observer",
    "remote_shell",
    "runtime_thread_stats",
    "maybe_stuck",
    "force_gc",
    "encode",
    "decode",
];

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// Act as rabbitmq-plugins: Lepus has no plugins, but has some built in
    #[command(subcommand)]
    Plugins(PluginVerb),
    #[command(hide = true, aliases = ERLANG_VERBS)]
    Eval(Unread),
    #[command(hide = true, aliases = ["start_app", "reset", "force_reset"])]
    StopApp(Unread),
    #[command(hide = true)]
    ForceBoot(Unread),
}

#[derive(clap::Args)]
pub(crate) struct Unread {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum PluginVerb {
    /// List the plugins whose work is built in
    List {
        /// Only names that match this regular expression
        pattern: Option<fancy_regex::Regex>,
        /// Print only names
        #[arg(short, long)]
        minimal: bool,
        #[arg(short = 'E', long, short_aliases = ['e', 'v'], aliases = ["implicitly-enabled", "verbose"], hide = true)]
        enabled: bool,
    },
    /// Succeed if these are all built in
    #[command(aliases = ["is_enabled", "set"])]
    Enable(Names),
    /// Succeed if none of these is built in
    Disable(Names),
}

#[derive(clap::Args)]
pub(crate) struct Names {
    #[arg(required = true)]
    plugins: Vec<String>,
    #[arg(long, alias = "online", hide = true)]
    offline: bool,
}

impl Names {
    fn those(&self, built_in: bool) -> Option<String> {
        let names = self
            .plugins
            .iter()
            .map(String::as_str)
            .filter(|name| BUILT_IN.contains(name) == built_in);
        Some(names.collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())
    }
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        match self {
            Verb::Eval(_) => Err(Status::Usage.because("this verb is about Erlang, which Lepus does not run on")),
            Verb::StopApp(_) => Err(Status::Usage.because(
                "Lepus has no Erlang runtime that outlives the broker. \
                 Use stop and `lepus serve`; to reset it, remove its data directory in between",
            )),
            Verb::ForceBoot(_) => Err(Status::Usage
                .because("a member serves only with a majority, and that cannot be forced: start the other nodes")),
            Verb::Plugins(PluginVerb::List { pattern, minimal, .. }) => {
                ctl.banner("Listing plugins: Lepus has none, but has the work of these built in");
                let matches = |name: &&str| pattern.as_ref().is_none_or(|regex| regex.is_match(*name).unwrap_or(false));
                let names = BUILT_IN.iter().copied().filter(matches);
                let lines = names.clone().map(|name| format!("{}{name}", if minimal { "" } else { "[E*] " })).collect();
                let plugins = names.map(|name| json!({ "name": name, "enabled": "enabled", "running": true }));
                Ok(Output::Report {
                    lines,
                    json: json!({ "status": "running", "plugins": plugins.collect::<Vec<_>>() }),
                })
            }
            Verb::Plugins(PluginVerb::Enable(names)) => match names.those(false) {
                Some(lacking) => Err(Status::Unavailable.because(format!("Lepus has no plugins, and lacks {lacking}"))),
                None => Ok(Output::sentence("Lepus has no plugins; these are built in and always on")),
            },
            Verb::Plugins(PluginVerb::Disable(names)) => match names.those(true) {
                Some(fixed) => Err(Status::Unavailable.because(format!("Lepus has no plugins; {fixed} is built in"))),
                None => Ok(Output::sentence("Lepus has no plugins; there is nothing to disable")),
            },
        }
    }
}
