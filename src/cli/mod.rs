//! The command line. Each command is a module with its clap `Args`, and a `run` that returns the
//! exit status. The doc comments on arguments are the text of `--help`.

mod check_config;
mod ctl;
mod doctor;
mod local_cluster;
mod member_directory;
mod migrate;
mod recover;
mod repair;
mod serve;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const EXAMPLES: &str = "\
Examples:
  lepus serve                               Run a broker on port 5672
  lepus serve --config rabbitmq.conf        Run it with RabbitMQ's settings
  lepus check-config rabbitmq.conf          See what those settings come to
  lepus ctl list_queues name messages       Ask the running broker
  lepus local-cluster                       Try out three nodes on this machine
  lepus migrate --from http://u:p@mq:15672  Move in from RabbitMQ
  lepus doctor                              Check this host
  source <(lepus completions bash)          Complete commands with Tab";

/// An AMQP 0-9-1 message broker that RabbitMQ's clients and tools can use unchanged
#[derive(Parser)]
#[command(name = "lepus", version, after_help = EXAMPLES)]
enum Command {
    Serve(serve::Args),
    LocalCluster(local_cluster::Args),
    CheckConfig(check_config::Args),
    Ctl(Box<ctl::Args>),
    Migrate(Box<migrate::Args>),
    Doctor(doctor::Args),
    Repair(repair::Args),
    Recover(recover::Args),
    /// Print a completion script for a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if let Some(status) = ctl::run_if_linked(&arguments) {
        return status;
    }
    let command = match Command::try_parse_from(&arguments) {
        Ok(command) => command,
        // Scripts expect rabbitmqctl's exit status for a bad command line, which is not clap's.
        Err(error)
            if arguments
                .get(1)
                .is_some_and(|command| command == "ctl" || command == "migrate") =>
        {
            return ctl::report_usage(error);
        }
        Err(error) => error.exit(),
    };
    match command {
        Command::Serve(args) => serve::run(args),
        Command::LocalCluster(args) => local_cluster::run(args),
        Command::CheckConfig(args) => check_config::run(args),
        Command::Ctl(args) => ctl::run(*args),
        Command::Migrate(args) => migrate::run(*args),
        Command::Doctor(args) => doctor::run(args),
        Command::Repair(args) => repair::run(args),
        Command::Recover(args) => recover::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "lepus", &mut script);
            print(&script)
        }
    }
}

/// Writes a command's result. A reader that has seen enough, such as `head`, is no failure.
fn print(output: impl AsRef<[u8]>) -> ExitCode {
    let mut stdout = io::stdout();
    let written = stdout
        .write_all(output.as_ref())
        .and_then(|()| stdout.flush());
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("error: cannot write the output: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_or_verbs_clash() {
        Command::command().debug_assert();
    }
}
