//! `lepus ctl`: the verbs, output and exit statuses of RabbitMQ's command-line tools. It is only a
//! client of the management API, and never opens the broker's data.
//!
//! Each group of verbs is a module with a `Verb` enum. Its `run` makes requests through a
//! [`Session`], and returns an [`Output`] or a failure, which [`run`] prints.

mod audit;
mod backup;
mod bridges;
pub(super) mod client;
mod cluster;
mod definitions;
mod diagnostics;
mod erlang;
pub(super) mod failure;
mod health;
mod lists;
mod messages;
mod node;
pub(super) mod output;
mod plugins;
mod policies;
mod queues;
mod report;
mod session;
mod status;
mod users;
mod vhosts;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

use self::failure::{Result, Status};
use self::output::{Formatter, Output};
use self::session::Session;

const EXAMPLES: &str = "\
Examples:
  lepus ctl status
  lepus ctl list_queues -p shop name messages consumers
  lepus ctl add_user billing s3cret
  lepus ctl set_permissions -p shop billing '^billing\\.' '.*' '.*'
  lepus ctl set_policy retry '^orders$' '{\"dead-letter-exchange\": \"dlx\"}'
  lepus ctl peek orders.dead --count 5
  lepus ctl import_definitions --dry-run definitions.json
  lepus ctl --url https://admin:s3cret@mq.example:15671 findings

Exit status: 64 usage, 65 bad data, 67 no such user, 69 broker down or check failed, 70 other, 77 not allowed.";

/// Inspect and manage a running broker, with the verbs of rabbitmqctl and rabbitmq-diagnostics
#[derive(Parser)]
#[command(after_help = EXAMPLES, subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
pub(crate) struct Args {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Options of every verb")]
struct Flags {
    /// The virtual host
    #[arg(short = 'p', long, global = true, default_value = "/")]
    vhost: String,

    /// Print no banner
    #[arg(short, long, global = true)]
    quiet: bool,

    /// Print no banner and no header row
    #[arg(short, long, global = true)]
    silent: bool,

    /// Print no header row
    #[arg(long, global = true)]
    no_table_headers: bool,

    /// How to print the result
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t)]
    formatter: Formatter,

    /// Reach the local broker through the socket in this directory [default: as for serve]
    #[arg(long, global = true, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// Reach a broker through its management port instead: http[s]://USER:PASSWORD@HOST:PORT
    #[arg(long, global = true, env = "LEPUS_URL", hide_env_values = true)]
    url: Option<String>,

    /// Trust the authorities in this PEM file for an https URL, in place of the system's
    #[arg(long, global = true, env = "LEPUS_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,

    /// The node that is meant; another node of the cluster, or one on another host, is refused
    #[arg(short, long, global = true)]
    node: Option<String>,

    /// Give up after this many seconds, or `infinity` [default: 60]
    #[arg(short, long, global = true, value_name = "SECONDS")]
    timeout: Option<session::Timeout>,

    // Scripts pass these for the sake of Erlang's distribution.
    #[arg(short, long, global = true, hide = true)]
    longnames: bool,
    #[arg(long, global = true, hide = true)]
    erlang_cookie: Option<String>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
enum Verb {
    #[command(flatten)]
    Node(node::Verb),
    #[command(flatten)]
    Cluster(cluster::Verb),
    #[command(flatten)]
    Health(health::Verb),
    #[command(flatten)]
    Lists(lists::Verb),
    #[command(flatten)]
    Queues(queues::Verb),
    #[command(flatten)]
    Messages(messages::Verb),
    #[command(flatten)]
    Audit(audit::Verb),
    /// Copy the running broker to a new directory, which `lepus serve --data-dir` opens
    #[command(after_help = "Example:\n  lepus ctl backup /var/backups/lepus/monday")]
    Backup { dir: PathBuf },
    #[command(flatten)]
    Diagnostics(diagnostics::Verb),
    #[command(flatten)]
    Users(users::Verb),
    #[command(flatten)]
    Vhosts(vhosts::Verb),
    #[command(flatten)]
    Policies(policies::Verb),
    #[command(flatten)]
    Bridges(bridges::Verb),
    #[command(flatten)]
    Definitions(definitions::Verb),
    /// Print the node's status and every listing, for a bug report
    Report,
    /// Act as rabbitmq-plugins: Lepus has no plugins, but has the work of some built in
    #[command(subcommand)]
    Plugins(plugins::Verb),
    #[command(flatten)]
    Erlang(erlang::Verb),
}

impl Verb {
    fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::Node(verb) => verb.run(session),
            Verb::Cluster(verb) => verb.run(session),
            Verb::Health(verb) => verb.run(session),
            Verb::Lists(verb) => verb.run(session),
            Verb::Queues(verb) => verb.run(session),
            Verb::Messages(verb) => verb.run(session),
            Verb::Audit(verb) => verb.run(session),
            Verb::Backup { dir } => backup::run(session, &dir),
            Verb::Diagnostics(verb) => verb.run(session),
            Verb::Users(verb) => verb.run(session),
            Verb::Vhosts(verb) => verb.run(session),
            Verb::Policies(verb) => verb.run(session),
            Verb::Bridges(verb) => verb.run(session),
            Verb::Definitions(verb) => verb.run(session),
            Verb::Report => report::run(session),
            Verb::Plugins(verb) => verb.run(session),
            Verb::Erlang(verb) => Err(verb.refusal()),
        }
    }
}

pub(crate) fn run(Args { verb, flags }: Args) -> ExitCode {
    let session = Session::new(flags);
    let result = session.check_node_flag().and_then(|()| verb.run(&session));
    match result {
        Ok(output) => super::print(session.render(output)),
        Err(failure) => {
            eprintln!("Error: {}", output::one_line(&failure.text));
            ExitCode::from(failure.status as u8)
        }
    }
}

/// Acts as one of RabbitMQ's tools, if that is the name this program was started under.
pub(crate) fn run_if_linked(arguments: &[OsString]) -> Option<ExitCode> {
    let (program, rest) = arguments.split_first()?;
    let implied_verb = match Path::new(program).file_name()?.to_str()? {
        "rabbitmqctl" | "rabbitmq-diagnostics" | "rabbitmq-queues" | "rabbitmq-upgrade" => None,
        "rabbitmq-plugins" => Some(OsStr::new("plugins")),
        _ => return None,
    };
    let arguments = [program.as_os_str()]
        .into_iter()
        .chain(implied_verb)
        .chain(rest.iter().map(OsString::as_os_str));
    Some(Args::try_parse_from(arguments).map_or_else(report_usage, run))
}

/// Reports a bad command line, or prints the help that was asked for, with rabbitmqctl's exit
/// status.
pub(crate) fn report_usage(error: clap::Error) -> ExitCode {
    let _ = error.print();
    if error.use_stderr() {
        ExitCode::from(Status::Usage as u8)
    } else {
        ExitCode::SUCCESS
    }
}

/// Reads an argument that is JSON.
fn json_argument(text: &str) -> Result<serde_json::Value> {
    serde_json::from_str(text)
        .map_err(|error| Status::Unavailable.because(format!("{text} is not JSON: {error}")))
}
