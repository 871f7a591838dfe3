//! `lepus migrate`: checks another broker, copies its definitions, and moves its messages.
//!
//! It keeps no state of its own, so it can be killed and run again. A message must never be acked
//! on the old broker before the new one has confirmed it.

mod broker;
mod check;
mod copy;
mod mover;
mod progress;
mod rounds;
mod sink;
mod survey;

use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use tokio::task::LocalSet;

use self::broker::Broker;
use self::copy::Definitions;
use self::survey::{Scope, Survey};
use super::ctl::client::Client;
use super::ctl::failure::{Result, Status};
use super::ctl::output::one_line;

const EXAMPLES: &str = "\
Examples:
  lepus migrate --from http://admin:s3cret@old:15672 --dry-run
  lepus migrate --from http://admin:s3cret@old:15672 --until-empty
  lepus migrate --from http://admin:s3cret@new:15672 --to http://admin:s3cret@old:15672   The way back

Exit status: 64 usage, 65 the check found problems, 69 a broker is down, 75 something is left, 77 not allowed.";

/// Move the definitions and messages of RabbitMQ to Lepus, or back, while clients go on working
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The old broker's management port, with an administrator: http[s]://USER:PASSWORD@HOST:PORT
    #[arg(
        long,
        env = "LEPUS_MIGRATE_FROM",
        hide_env_values = true,
        value_name = "URL"
    )]
    from: String,
    /// Reach the new broker through the socket in this directory [default: as for serve]
    #[arg(long, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Reach the new broker through its management port instead. It may be a RabbitMQ
    #[arg(long, visible_alias = "to", env = "LEPUS_URL", hide_env_values = true)]
    url: Option<String>,

    /// Only check, and change nothing
    #[arg(long, conflicts_with_all = ["copy_only", "until_empty"])]
    dry_run: bool,
    /// Check and copy the definitions, and move no message
    #[arg(long, conflicts_with = "until_empty")]
    copy_only: bool,
    /// Exit once the old broker has no messages and no clients left
    #[arg(long)]
    until_empty: bool,
    /// Go on although the check finds problems, and leave out what they are about
    #[arg(long)]
    skip_faults: bool,
    /// Take only this vhost. It can be repeated
    #[arg(short = 'p', long = "vhost", value_name = "NAME")]
    vhosts: Vec<String>,
    /// Move only this queue's messages. It can be repeated
    #[arg(long = "queue", value_name = "NAME")]
    queues: Vec<String>,

    /// The old broker's AMQP listener, if it is not where its API says: amqp[s]://HOST:PORT
    #[arg(long, value_name = "URI")]
    from_amqp: Option<String>,
    /// The same for a new broker that is a RabbitMQ
    #[arg(long, value_name = "URI")]
    to_amqp: Option<String>,
    /// Trust the authorities in this PEM file for the old broker, in place of the system's
    #[arg(long, value_name = "FILE")]
    from_cacert: Option<PathBuf>,
    /// The same for the new broker
    #[arg(long, env = "LEPUS_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
}

/// What all steps share.
struct Migration {
    old: Broker,
    new: Broker,
    scope: Scope,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.map_err(|error| Status::Other.because(error.to_string()));
    match runtime.and_then(|runtime| LocalSet::new().block_on(&runtime, migrate(args))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("Error: {}", one_line(&failure.text));
            ExitCode::from(failure.status as u8)
        }
    }
}

async fn migrate(args: Args) -> Result<()> {
    let old = Client::Remote {
        url: args.from,
        cacert: args.from_cacert,
    };
    let new = Client::new(args.url, args.cacert, args.data_dir.as_deref());
    let mut migration = Migration {
        old: Broker::reach("old", old, args.from_amqp).await?,
        new: Broker::reach("new", new, args.to_amqp).await?,
        scope: Scope {
            vhosts: args.vhosts.into_iter().collect(),
            queues: args.queues.into_iter().collect(),
        },
    };
    if migration.old.is_same_as(&migration.new) {
        return Err(Status::Usage.because("the old broker and the new one are the same"));
    }
    say(format!(
        "Checking the move from {} to {}",
        migration.old, migration.new
    ));
    migration.scope.resolve(&migration.old).await?;
    let mut survey = Survey::take(&migration).await?;
    // The check reports a vhost that cannot be opened.
    _ = survey.count_afresh(&migration).await;
    let definitions = Definitions::read(&migration, &survey).await?;
    let problem_count = check::run(&migration, &survey, &definitions).await?;
    if problem_count > 0 && !args.skip_faults {
        return Err(Status::BadData.because(format!(
            "nothing was changed, because the check found problems: {problem_count}. --skip-faults goes on without what they are about"
        )));
    }
    if args.dry_run {
        say("Nothing was changed, since this is a dry run");
        return Ok(());
    }
    let copied = definitions.copy(&mut migration).await?;
    if args.copy_only {
        return Ok(());
    }
    rounds::run(Rc::new(migration), copied, args.until_empty).await
}

/// Prints a line, in which the names that clients chose cannot break out.
fn say(line: impl AsRef<str>) {
    super::print(format!("{}\n", one_line(line.as_ref())));
}
