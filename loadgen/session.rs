//! What every command shares: the timing of a run, the output files and the exit status.

use std::collections::HashSet;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::value_parser;
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::engine::{Observer, Outcome, Plan};
use crate::flags::Flags;
use crate::report::{Document, Origin, Progress};
use crate::scenario::Scenario;

#[derive(clap::Args)]
#[command(next_help_heading = "Run")]
pub struct Options {
    /// Seconds to measure for, after the warm-up; 0 is until Ctrl-C [default: 10, or no limit with
    /// -C or -D]
    #[arg(short = 'z', long, visible_alias = "duration", value_name = "SECONDS", value_parser = seconds)]
    time: Option<Duration>,
    /// Seconds of load before measuring begins [default: 2, or 0 with -C, -D, phases or no
    /// publishers]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    warmup: Option<Duration>,
    /// Seconds between the points of the timeline and the HdrHistogram log
    #[arg(short = 'i', long, value_name = "SECONDS", default_value = "1", value_parser = some_seconds)]
    interval: Duration,
    /// Seconds that the broker may make no progress before the run gives up
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = some_seconds)]
    timeout: Duration,
    /// Threads that drive the connections [default: 1, or for scale one for each CPU of the load]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Poll instead of sleeping for this many microseconds before a paced message is due
    #[arg(long, value_name = "MICROSECONDS", default_value = "200")]
    spin: u32,
    /// A name for this test, to put in the title of its report
    #[arg(short = 'd', long, value_name = "TEXT")]
    id: Option<String>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output (a FILE of - is standard output)")]
struct Outputs {
    /// Write every figure as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a report with charts, as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the tables as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write the report's first chart
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Show no progress
    #[arg(long)]
    quiet: bool,
}

/// How the program ends, from best to worst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    #[default]
    Success,
    Interrupted,
    Failure,
    Usage,
    Faults,
}

impl Status {
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            _ if outcome.faults().is_some() => Self::Faults,
            Outcome {
                failure: Some(_), ..
            } => Self::Failure,
            Outcome {
                interrupted: true, ..
            } => Self::Interrupted,
            _ => Self::Success,
        }
    }

    pub fn code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failure => 1,
            Self::Usage => 2,
            Self::Faults => 3,
            Self::Interrupted => 130,
        }
    }
}

/// Marks an error as a mistake on the command line.
#[derive(Debug, thiserror::Error)]
#[error("invalid options")]
pub struct Usage;

/// What the runs of a command come to: the worst status, and every warning and error.
#[derive(Default)]
pub struct Verdict {
    pub status: Status,
    pub problems: Vec<String>,
}

impl Verdict {
    /// Takes in the run that `progress` showed, and returns its error if it went wrong.
    pub fn add(&mut self, result: &Result<Outcome>, progress: &Progress) -> Option<String> {
        let (status, mut problems) = match result {
            Ok(outcome) => (Status::of(outcome), outcome.problems().collect()),
            Err(_) if progress.is_interrupted() => (Status::Interrupted, Vec::new()),
            Err(error) => (Status::Failure, vec![format!("error: {error:#}")]),
        };
        self.status = self.status.max(status);
        for problem in &problems {
            self.problems.push(format!("{}: {problem}", progress.label));
        }
        problems.pop().filter(|_| status > Status::Interrupted)
    }

    pub fn fail(&mut self, label: &str, error: &anyhow::Error) {
        self.status = self.status.max(Status::Failure);
        self.problems.push(format!("{label}: error: {error:#}"));
    }
}

/// Figures for JSON, with the fields of their origin before them.
#[derive(Serialize)]
pub struct Stamped<'a, T> {
    #[serde(flatten)]
    origin: &'a Origin,
    #[serde(flatten)]
    figures: &'a T,
}

/// A command asks it for a `plan` of each scenario and a `progress` for each run, and ends with
/// `publish`.
pub struct Session {
    origin: Origin,
    options: Options,
    interrupted: Arc<AtomicBool>,
}

impl Session {
    pub fn new(options: Options) -> Result<Self> {
        let mut seen = HashSet::new();
        if let Some(path) = options.outputs.paths().find(|&path| !seen.insert(path)) {
            let error = anyhow!("two outputs name the same file: {}", path.display());
            return Err(error.context(Usage));
        }
        options
            .outputs
            .paths()
            .filter(|path| !is_stdout(path))
            .try_for_each(|path| check_writable(path))?;
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            // In this order, the first signal ends the run and a second ends the process.
            let code = Status::Interrupted.code().into();
            signal_hook::flag::register_conditional_shutdown(signal, code, interrupted.clone())?;
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        Ok(Self {
            origin: Origin::now(),
            options,
            interrupted,
        })
    }

    /// How long a broker may make no progress.
    pub fn timeout(&self) -> Duration {
        self.options.timeout
    }

    pub fn threads(&self) -> Option<usize> {
        self.options.threads.map(usize::from)
    }

    pub fn plan(&self, scenario: &Scenario) -> Result<Plan> {
        let options = &self.options;
        let scenario = options.flags.apply(scenario).context(Usage)?;
        let load = &scenario.load;
        let is_counted = (load.publishers > 0 && load.publish_count.is_some())
            || (load.consumers > 0 && load.consume_count.is_some());
        let warm_up = if is_counted || load.publishers == 0 || load.varies() {
            Duration::ZERO
        } else {
            Duration::from_secs(2)
        };
        let duration = options
            .time
            .or((!is_counted).then_some(Duration::from_secs(10)));
        Ok(Plan {
            scenario,
            warm_up: options.warmup.unwrap_or(warm_up),
            duration: duration.filter(|duration| !duration.is_zero()),
            interval: options.interval,
            spin: Duration::from_micros(options.spin.into()),
            threads: self.threads().unwrap_or(1),
            keep_queues: options.flags.keeps_queues(),
            recovery_interval: None,
            shard_spacing: None,
        })
    }

    pub fn progress(&self, label: String) -> Progress {
        Progress::new(label, self.options.outputs.quiet, self.interrupted.clone())
    }

    /// Shows what is being measured, for as long as the result is kept.
    pub fn announce(&self, label: String) -> Progress {
        let progress = self.progress(label);
        progress.show("measuring");
        progress
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// The exit status of a command whose runs came to `status`.
    pub fn worst_of(&self, status: Status) -> Status {
        if self.is_interrupted() {
            status.max(Status::Interrupted)
        } else {
            status
        }
    }

    pub fn stamp<'a, T>(&'a self, figures: &'a T) -> Stamped<'a, T> {
        Stamped {
            origin: &self.origin,
            figures,
        }
    }

    /// Prints the report and writes the files. One that cannot be written does not keep the others
    /// from it.
    pub fn publish(&self, mut document: Document, figures: &impl Serialize) -> Result<()> {
        if let Some(id) = &self.options.id {
            document.title = format!("{id}: {}", document.title);
        }
        if self.is_interrupted() {
            let line = "interrupted, so the figures may cover less than was planned";
            document.preface.push(line.into());
        }
        document.preface.extend(self.origin.lines());
        document.tables.retain(|table| !table.rows.is_empty());
        let outputs = &self.options.outputs;
        let text = document.to_text();
        let printed = if outputs.paths().any(|path| is_stdout(path)) {
            io::stderr().write_all(text.as_bytes()).map_err(Into::into)
        } else {
            write(Path::new("-"), &text)
        };
        for problem in &document.problems {
            writeln!(io::stderr(), "{problem}").ok();
        }
        let json = serde_json::to_string_pretty(figures)? + "\n";
        let svg = || {
            document
                .charts
                .first()
                .map(|chart| chart.to_svg().into_string())
                .unwrap_or_default()
        };
        let written = [
            outputs.json.as_ref().map(|path| write(path, &json)),
            outputs
                .html
                .as_ref()
                .map(|path| write(path, &document.to_html())),
            outputs
                .markdown
                .as_ref()
                .map(|path| write(path, &document.to_markdown())),
            outputs.svg.as_ref().map(|path| write(path, &svg())),
        ];
        written.into_iter().flatten().chain([printed]).collect()
    }
}

impl Outputs {
    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.json, &self.html, &self.markdown, &self.svg]
            .into_iter()
            .flatten()
    }
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Finds a bad path before a long run instead of after it, and leaves the file as it was.
fn check_writable(path: &Path) -> Result<()> {
    let existed = path.symlink_metadata().is_ok();
    let file = OpenOptions::new().append(true).create(true).open(path);
    file.and_then(|_| {
        if existed {
            Ok(())
        } else {
            fs::remove_file(path)
        }
    })
    .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, content: &str) -> Result<()> {
    let result = if is_stdout(path) {
        io::stdout().write_all(content.as_bytes())
    } else {
        fs::write(path, content)
    };
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.with_context(|| format!("cannot write {}", path.display())),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let number = text
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|number| (0.0..=YEAR).contains(number));
    number
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds, up to a year")
}

pub fn some_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?)
        .filter(|time| time.as_millis() >= 10)
        .ok_or("expected at least 0.01 seconds")
}
