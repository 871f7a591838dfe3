//! Sends the process's `tracing` events to the log. An operator can change the level and have the
//! file opened again while the broker runs.

use std::fs::{DirBuilder, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use super::log::{Log, LogFormat, LogOutput};
use super::log_line::Text;
use super::value::Value;

/// `tracing` has one subscriber for the whole process, and so there is one of these.
static INSTALLED: OnceLock<Installed> = OnceLock::new();

struct Installed {
    /// One for each output.
    filters: Vec<reload::Handle<Targets, Registry>>,
    file: Option<Arc<LogFile>>,
}

struct LogFile {
    path: PathBuf,
    file: ArcSwap<File>,
}

/// Fails if the file cannot be opened, or on a second call.
pub(crate) fn install(log: &Log) -> io::Result<()> {
    let mut outputs = Vec::new();
    if let Some(output) = log.console {
        let (sink, is_terminal) = if log.console_is_stdout {
            (Sink::Stdout, io::stdout().is_terminal())
        } else {
            (Sink::Stderr, io::stderr().is_terminal())
        };
        let colours = log.colours && is_terminal && std::env::var_os("NO_COLOR").is_none();
        outputs.push((Lines::new(sink, output, colours), output.level));
    }
    let mut installed = Installed {
        filters: Vec::new(),
        file: None,
    };
    if let Some((path, output)) = &log.file {
        let file = installed.file.insert(Arc::new(LogFile {
            path: path.clone(),
            file: ArcSwap::from_pointee(open(path)?),
        }));
        let sink = Sink::File(file.clone());
        outputs.push((Lines::new(sink, *output, false), output.level));
    }

    let mut layers = Vec::new();
    for (lines, level) in outputs {
        let (filter, handle) = reload::Layer::new(targets(level, log.connection_level));
        installed.filters.push(handle);
        layers.push(lines.with_filter(filter));
    }
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layers))
        .map_err(io::Error::other)?;
    _ = INSTALLED.set(installed);
    Ok(())
}

/// Gives every output and category the level of this name, until the process ends. The error says
/// what the name must be.
pub(crate) fn set_level(name: &str) -> Result<(), String> {
    let level = <LevelFilter as Value>::parse(name)?;
    for filter in INSTALLED.get().iter().flat_map(|it| &it.filters) {
        // This fails only once the subscriber is gone, and the global one never is.
        _ = filter.reload(targets(level, level));
    }
    Ok(())
}

/// Opens the log file again, as is needed once it has been renamed. After an error, the lines go on
/// to the file that was open.
pub(crate) fn reopen_file() -> io::Result<()> {
    if let Some(log) = INSTALLED.get().and_then(|it| it.file.as_ref()) {
        log.file.store(Arc::new(open(&log.path)?));
    }
    Ok(())
}

fn targets(level: LevelFilter, connection_level: LevelFilter) -> Targets {
    // Other crates are heard only at the level of warnings and above.
    Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("lepus", level)
        .with_target("connection", level.min(connection_level))
}

fn open(path: &Path) -> io::Result<File> {
    let create = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))?;
        File::options()
            .create(true)
            .append(true)
            .mode(0o640)
            .open(path)
    };
    create().map_err(|error| {
        let remedy = "set log.file to a path that this user can write, or to false";
        io::Error::new(
            error.kind(),
            format!(
                "cannot open the log file {}: {error}; {remedy}",
                path.display()
            ),
        )
    })
}

enum Sink {
    Stdout,
    Stderr,
    File(Arc<LogFile>),
}

struct Lines {
    sink: Sink,
    format: LogFormat,
    colours: bool,
}

impl Lines {
    fn new(sink: Sink, output: LogOutput, colours: bool) -> Self {
        Self {
            sink,
            format: output.format,
            colours,
        }
    }
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = Text::default();
        event.record(&mut text);
        let time = format!("{:.3}", jiff::Timestamp::now());
        let level = *event.metadata().level();
        let line = match self.format {
            LogFormat::Plain => text.plain(&time, level, self.colours),
            LogFormat::Json => text.json(&time, level),
        };
        // A closed pipe or a full disk must not stop the broker, and there is nowhere to report it.
        let _ = match &self.sink {
            Sink::Stdout => io::stdout().write_all(line.as_bytes()),
            Sink::Stderr => io::stderr().write_all(line.as_bytes()),
            Sink::File(log) => log.file.load().as_ref().write_all(line.as_bytes()),
        };
    }
}
