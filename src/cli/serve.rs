//! `lepus serve`: runs the broker.

use std::process::ExitCode;

use crate::config::{Config, Overrides, logger};
use crate::node;

/// Run the broker
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    overrides: Overrides,
}

pub(crate) fn run(args: Args) -> ExitCode {
    match serve(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn serve(args: Args) -> anyhow::Result<()> {
    let (config, warnings) = Config::load(args.overrides, std::env::vars_os())?;
    logger::install(&config.log)?;
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    node::serve(config)
}
