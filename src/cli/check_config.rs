//! `lepus check-config`: reads a configuration as a start would, and prints what it comes to. It
//! changes nothing.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::auth::backends::Backends;
use crate::config::{Certificates, Config, Overrides};
use crate::definitions;

const EXAMPLES: &str = "\
Settings go to standard output, with secrets hidden; warnings and errors go to standard error.
The exit status is 1 if there is an error. Definitions are tried as on a new data directory.

Examples:
  lepus check-config /etc/rabbitmq/rabbitmq.conf
  AMQP_PORT=5672 lepus check-config rabbitmq.conf | grep ^listeners";

/// Check a rabbitmq.conf and print the settings that result
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The main file; conf.d/*.conf beside it and the RABBITMQ_* variables apply too
    file: Option<PathBuf>,

    #[command(flatten, next_help_heading = "As for serve")]
    overrides: Overrides,
}

pub(crate) fn run(Args { file, overrides }: Args) -> ExitCode {
    let overrides = Overrides {
        config_file: file.or(overrides.config_file),
        ..overrides
    };
    let (config, warnings) = match Config::load(overrides, std::env::vars_os()) {
        Ok(loaded) => loaded,
        Err(error) => {
            for line in error.to_string().lines() {
                eprintln!("error: {line}");
            }
            return ExitCode::FAILURE;
        }
    };
    for warning in warnings {
        eprintln!("warning: {warning}");
    }

    let lines: String = config
        .effective
        .iter()
        .map(|(key, value)| format!("{key} = {}\n", quoted(value)))
        .collect();
    let print_status = super::print(lines);
    let mut problems = unusable_certificates(&config);
    if let Err(error) = Backends::load(&config.auth) {
        problems.push(format!("{error:#}"));
    }
    match definitions::check_first_start(&config) {
        Ok(warnings) => {
            for warning in warnings {
                eprintln!("warning: {}", warning.replace(char::is_control, " "));
            }
        }
        Err(error) => problems.push(format!("{error:#}")),
    }
    for problem in &problems {
        eprintln!("error: {problem}");
    }
    if problems.is_empty() {
        print_status
    } else {
        ExitCode::FAILURE
    }
}

/// Quotes a value that would otherwise read back as something else.
fn quoted(value: &str) -> String {
    let needs_quotes =
        value.is_empty() || value.contains('#') || value.starts_with('\'') || value != value.trim();
    if needs_quotes {
        format!("'{value}'")
    } else {
        value.to_owned()
    }
}

/// An error for each TLS listener whose certificates cannot be loaded.
fn unusable_certificates(config: &Config) -> Vec<String> {
    let http_tls = [&config.management, &config.prometheus]
        .into_iter()
        .flat_map(|http| &http.tls_listener)
        .map(|(_address, tls)| tls);
    let mut errors = Vec::new();
    for tls in config.tls.iter().chain(http_tls) {
        if let Err(error) = Certificates::load(tls) {
            errors.push(error.to_string());
        }
    }
    errors
}
