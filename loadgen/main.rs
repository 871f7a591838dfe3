//! `lepus-loadgen` puts any AMQP 0-9-1 broker under load, measures throughput and latency, and
//! accounts for every message. `docs/loadgen.md` is its manual.

mod client;
mod compare;
mod cpus;
mod engine;
mod flags;
mod floor;
mod medians;
mod report;
mod scale;
mod scenario;
mod session;
mod spread;
mod sweep;

use std::env;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Parser, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::client::BrokerOptions;
use crate::compare::Comparison;
use crate::floor::{Floor, FloorOptions};
use crate::report::HdrLog;
use crate::scenario::{STANDARD_COUNT, Scenario};
use crate::session::{Options, Session, Status, Usage};

/// Puts an AMQP 0-9-1 broker under load, measures throughput and latency, and checks every message
#[derive(Parser)]
#[command(
    name = "lepus-loadgen",
    version,
    args_conflicts_with_subcommands = true,
    max_term_width = 120
)]
#[command(
    after_help = "Exit status: 0 success, 1 the run failed, 2 invalid options, 3 messages were lost, \
                        duplicated or out of order, 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Run,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run one scenario against one broker (the default)
    Run(Run),
    /// Run scenarios against several brokers in turn, and print each one's ratio to the first
    Compare {
        #[command(flatten)]
        selection: Selection,
        /// Let the floor take its turn too, as any of its options does
        #[arg(long)]
        floor: bool,
        #[command(flatten)]
        floor_options: FloorOptions,
        #[command(flatten)]
        brokers: BrokerOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Measure what a bare TCP relay and the disk alone do with the scenarios' traffic
    Floor {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        floor_options: FloorOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Raise the rate step by step, and plot p99 latency against throughput
    Sweep {
        /// The scenario
        #[arg(long, value_name = "NAME", default_value = "latency", value_parser = scenario())]
        #[arg(hide_possible_values = true)]
        scenario: Scenario,
        #[command(flatten)]
        steps: sweep::Steps,
        #[command(flatten)]
        brokers: BrokerOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Start a local Lepus with 1, 2, 4 and more shards, and plot the throughput of one load
    Scale {
        /// The scenario [default: 256 B on 16 queues, or on two for each shard if that is more]
        #[arg(long, value_name = "NAME", value_parser = scenario(), hide_possible_values = true)]
        scenario: Option<Scenario>,
        #[command(flatten)]
        scale_options: scale::ScaleOptions,
        #[command(flatten)]
        options: Options,
    },
    /// List the named scenarios
    Scenarios,
}

#[derive(clap::Args)]
struct Run {
    /// Start from one of the loads that `lepus-loadgen scenarios` lists
    #[arg(long, value_name = "NAME", value_parser = scenario(), hide_possible_values = true)]
    scenario: Option<Scenario>,
    /// Write each interval's latencies as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    hdr_log: Option<PathBuf>,
    /// End the run when a connection is lost, instead of reconnecting for up to --timeout
    #[arg(long)]
    disable_connection_recovery: bool,
    /// Seconds to wait before each attempt to reconnect, or a range such as 1-5 to draw them from
    #[arg(long, value_name = "SECONDS", default_value = "0.1", value_parser = range_of_seconds)]
    #[arg(conflicts_with = "disable_connection_recovery")]
    connection_recovery_interval: RangeInclusive<Duration>,
    #[command(flatten)]
    brokers: BrokerOptions,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Selection {
    /// The scenarios [default: chatty to latency]
    #[arg(long = "scenario", value_name = "NAME", value_delimiter = ',', value_parser = scenario())]
    #[arg(hide_possible_values = true)]
    scenarios: Vec<Scenario>,
    /// Runs of each scenario, to take the median of
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
}

impl Selection {
    fn scenarios(&self) -> Vec<Scenario> {
        if self.scenarios.is_empty() {
            Scenario::all().into_iter().take(STANDARD_COUNT).collect()
        } else {
            self.scenarios.clone()
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(flags::respell(env::args_os().collect()));
    // A connection takes a descriptor, and the usual soft limit is 1,024. If this fails, connecting
    // says so.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .ok();

    let status = execute(cli.command.unwrap_or(Command::Run(cli.run))).unwrap_or_else(|error| {
        writeln!(io::stderr(), "error: {error:#}").ok();
        if error.is::<Usage>() {
            Status::Usage
        } else {
            Status::Failure
        }
    });
    status.code().into()
}

fn execute(command: Command) -> Result<Status> {
    match command {
        Command::Run(arguments) => run(arguments),
        Command::Compare {
            selection,
            floor,
            floor_options,
            brokers,
            options,
        } => {
            let session = Session::new(options)?;
            let has_floor = floor || floor_options.is_given();
            let comparison = Comparison {
                session: &session,
                brokers: &brokers.several(session.timeout()).context(Usage)?,
                floor: has_floor.then(|| Floor::new(&floor_options)).transpose()?,
                rounds: selection.rounds,
            };
            comparison.run(&selection.scenarios())
        }
        Command::Floor {
            selection,
            floor_options,
            options,
        } => floor::floor(
            &Session::new(options)?,
            &Floor::new(&floor_options)?,
            &selection.scenarios(),
            selection.rounds,
        ),
        Command::Sweep {
            scenario,
            steps,
            brokers,
            options,
        } => {
            let session = Session::new(options)?;
            sweep::sweep(
                &session,
                &brokers.several(session.timeout()).context(Usage)?,
                &scenario,
                &steps,
            )
        }
        Command::Scale {
            scenario,
            scale_options,
            options,
        } => scale::scale(&Session::new(options)?, scenario, &scale_options),
        Command::Scenarios => {
            let line = |scenario: &Scenario| format!("{:<18}{}\n", scenario.name, scenario.summary);
            session::write(
                Path::new("-"),
                &Scenario::all().iter().map(line).collect::<String>(),
            )?;
            Ok(Status::Success)
        }
    }
}

fn run(arguments: Run) -> Result<Status> {
    let session = Session::new(arguments.options)?;
    let broker = &arguments.brokers.one(session.timeout()).context(Usage)?;
    let scenario = &arguments.scenario.unwrap_or_else(Scenario::custom);
    let mut plan = session.plan(scenario)?;
    if !arguments.disable_connection_recovery {
        plan.recovery_interval = Some(arguments.connection_recovery_interval);
    }
    let hdr_log = arguments.hdr_log.as_deref();
    if hdr_log.is_some_and(session::is_stdout) {
        return Err(anyhow!("--hdr-log cannot go to standard output").context(Usage));
    }
    let mut progress = session.progress(scenario.name.into());
    let create =
        |path| HdrLog::create(path).with_context(|| format!("cannot write {}", path.display()));
    progress.hdr_log = hdr_log.map(create).transpose()?;
    let result = engine::run(broker, &plan, &mut progress);
    let hdr_log_error = progress.hdr_log_error.take();
    drop(progress);
    if result.is_err() && session.is_interrupted() {
        return Ok(Status::Interrupted);
    }
    let outcome = result?;
    session.publish(report::summarise(&outcome), &session.stamp(&outcome))?;
    hdr_log_error.map_or(Ok(Status::of(&outcome)), |error| {
        Err(error.context("cannot write the HdrHistogram log"))
    })
}

fn range_of_seconds(text: &str) -> Result<RangeInclusive<Duration>, &'static str> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let range = session::some_seconds(least)?..=session::some_seconds(most)?;
    (!range.is_empty())
        .then_some(range)
        .ok_or("the range ends before it starts")
}

fn scenario() -> impl TypedValueParser<Value = Scenario> {
    let known = || Scenario::all().into_iter().chain([Scenario::custom()]);
    PossibleValuesParser::new(known().map(|scenario| PossibleValue::new(scenario.name))).try_map(
        move |name| {
            known()
                .find(|scenario| scenario.name == name)
                .ok_or("no such scenario")
        },
    )
}
