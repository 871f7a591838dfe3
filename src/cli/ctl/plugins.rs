//! Verbs about plugins and Erlang. Lepus has neither, and each of these says so.

use fancy_regex::Regex;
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
    Eval(IgnoredArguments),
    #[command(hide = true, aliases = ["start_app", "reset", "force_reset"])]
    StopApp(IgnoredArguments),
    #[command(hide = true)]
    ForceBoot(IgnoredArguments),
}

#[derive(clap::Args)]
pub(crate) struct IgnoredArguments {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum PluginVerb {
    /// List the plugins whose work is built in
    List {
        /// Only names that match this regular expression
        pattern: Option<Regex>,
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

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        let refusal = match self {
            Verb::Plugins(verb) => return verb.run(session),
            Verb::Eval(_) => "this verb is about Erlang, which Lepus does not run on",
            Verb::StopApp(_) => {
                "Lepus has no Erlang runtime that outlives the broker. \
                 Use stop and `lepus serve`; to reset it, remove its data directory in between"
            }
            Verb::ForceBoot(_) => {
                "a member serves only with a majority, and that cannot be forced: \
                 start the other nodes"
            }
        };
        Err(Status::Usage.because(refusal))
    }
}

impl PluginVerb {
    fn run(self, session: &Session) -> Result<Output> {
        match self {
            PluginVerb::List {
                pattern, minimal, ..
            } => {
                session
                    .banner("Listing plugins: Lepus has none, but has the work of these built in");
                Ok(list(pattern.as_ref(), minimal))
            }
            PluginVerb::Enable(names) => enable(names.plugins),
            PluginVerb::Disable(names) => disable(names.plugins),
        }
    }
}

fn list(pattern: Option<&Regex>, only_names: bool) -> Output {
    // This is how rabbitmq-plugins marks a plugin that is enabled and running.
    let marker = if only_names { "" } else { "[E*] " };
    let mut lines = Vec::new();
    let mut plugins = Vec::new();
    for &name in BUILT_IN {
        if pattern.is_none_or(|regex| regex.is_match(name).unwrap_or(false)) {
            lines.push(format!("{marker}{name}"));
            plugins.push(json!({ "name": name, "enabled": "enabled", "running": true }));
        }
    }
    let json = json!({ "status": "running", "plugins": plugins });
    Output::Report { lines, json }
}

fn enable(mut names: Vec<String>) -> Result<Output> {
    names.retain(|name| !BUILT_IN.contains(&name.as_str()));
    let lacking = names.join(", ");
    if !lacking.is_empty() {
        let reason = format!("Lepus has no plugins, and lacks {lacking}");
        return Err(Status::Unavailable.because(reason));
    }
    Ok(Output::sentence(
        "Lepus has no plugins; these are built in and always on",
    ))
}

fn disable(mut names: Vec<String>) -> Result<Output> {
    names.retain(|name| BUILT_IN.contains(&name.as_str()));
    let built_in = names.join(", ");
    if !built_in.is_empty() {
        let reason = format!("Lepus has no plugins; {built_in} is built in");
        return Err(Status::Unavailable.because(reason));
    }
    Ok(Output::sentence(
        "Lepus has no plugins; there is nothing to disable",
    ))
}
