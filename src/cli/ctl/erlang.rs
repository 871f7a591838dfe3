//! RabbitMQ's verbs that are about Erlang or its runtime. Each is refused, and says why.

use super::failure::{Failure, Status};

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

impl Verb {
    pub(crate) fn refusal(self) -> Failure {
        let refusal = match self {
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
        Status::Usage.because(refusal)
    }
}
