//! Where the log goes and how it is written. An event is always one line, whatever text a client
//! put in it.

use std::fmt::{self, Write as _};
use std::fs::{DirBuilder, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

use super::settings::Settings;
use super::value::{Value, keywords};

#[derive(Clone, Debug)]
pub struct Log {
    pub(crate) console: Option<LogOutput>,
    /// Whether the console is standard output, and not standard error.
    pub(crate) console_is_stdout: bool,
    pub(crate) colours: bool,
    pub(crate) file: Option<(PathBuf, LogOutput)>,
    /// A further limit on events whose target is `connection`.
    pub(crate) connection_level: LevelFilter,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LogOutput {
    pub(crate) level: LevelFilter,
    pub(crate) format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Plain,
    Json,
}

keywords!(LogFormat { Plain = "plaintext", Json = "json" });

#[derive(PartialEq)]
enum Stream {
    Out,
    Error,
}

keywords!(Stream { Out = "stdout", Error = "stderr" });

impl Log {
    pub(super) fn read(settings: &mut Settings, data_dir: &Path) -> Log {
        let level = settings
            .optional("log.default.level")
            .unwrap_or(LevelFilter::INFO);
        let mut output = |name: &str| LogOutput {
            level: settings.get(&format!("{name}.level"), level),
            format: settings.get(&format!("{name}.formatter"), LogFormat::Plain),
        };
        let console = output("log.console");
        let file = output("log.file");

        let directory: Option<PathBuf> = settings.optional("log.dir");
        let name = if settings.take_word("log.file", "false") {
            None
        } else if settings.take_word("log.file", "true") {
            Some("lepus.log".into())
        } else {
            settings
                .optional::<PathBuf>("log.file")
                .or(directory.as_ref().map(|_| "lepus.log".into()))
        };
        let path = name.map(|name| directory.as_deref().unwrap_or(data_dir).join(name));
        if path.is_none() {
            settings.unrecord("log.file");
        }
        settings.record(
            "log.file",
            path.as_ref().map_or("false".to_owned(), Value::show),
        );

        Log {
            console: settings.get("log.console", true).then_some(console),
            console_is_stdout: settings.get("log.console.stdio", Stream::Error) == Stream::Out,
            colours: settings.get("log.console.use_colors", true),
            file: path.map(|path| (path, file)),
            connection_level: settings
                .optional("log.connection.level")
                .unwrap_or(LevelFilter::TRACE),
        }
    }

    /// Sends this process's `tracing` events to the log. It fails if the file cannot be opened, or
    /// on a second call.
    pub(crate) fn install(&self) -> io::Result<()> {
        let console = self.console.map(|output| {
            let (sink, is_terminal) = if self.console_is_stdout {
                (Sink::Stdout, io::stdout().is_terminal())
            } else {
                (Sink::Stderr, io::stderr().is_terminal())
            };
            let colours = self.colours && is_terminal && std::env::var_os("NO_COLOR").is_none();
            self.layer(sink, output, colours)
        });
        let file = match &self.file {
            Some((path, output)) => Some(self.layer(Sink::File(open(path)?), *output, false)),
            None => None,
        };
        let layers: Vec<_> = console.into_iter().chain(file).collect();
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layers))
            .map_err(io::Error::other)
    }

    fn layer(
        &self,
        sink: Sink,
        output: LogOutput,
        colours: bool,
    ) -> impl Layer<tracing_subscriber::Registry> + use<> {
        // Other crates are heard only at the level of warnings and above.
        let targets = Targets::new()
            .with_default(output.level.min(LevelFilter::WARN))
            .with_target("lepus", output.level)
            .with_target("connection", output.level.min(self.connection_level));
        Lines {
            sink,
            format: output.format,
            colours,
        }
        .with_filter(targets)
    }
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

impl Value for LevelFilter {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "debug" => Ok(LevelFilter::DEBUG),
            "info" | "notice" => Ok(LevelFilter::INFO),
            "warning" | "warn" => Ok(LevelFilter::WARN),
            "error" | "critical" | "alert" | "emergency" => Ok(LevelFilter::ERROR),
            "none" => Ok(LevelFilter::OFF),
            _ => Err("one of debug, info, warning, error, critical, none".to_owned()),
        }
    }

    fn show(&self) -> String {
        self.into_level().map_or("none", level_name).to_owned()
    }
}

fn level_name(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
    }
}

enum Sink {
    Stdout,
    Stderr,
    File(File),
}

struct Lines {
    sink: Sink,
    format: LogFormat,
    colours: bool,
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
            Sink::File(file) => (&*file).write_all(line.as_bytes()),
        };
    }
}

/// The message and the fields of one event.
#[derive(Default)]
pub(super) struct Text {
    pub(crate) message: String,
    pub(crate) fields: Vec<(&'static str, String)>,
}

impl Text {
    pub(crate) fn plain(&self, time: &str, level: Level, colours: bool) -> String {
        let name = level_name(level);
        let colour = match level {
            Level::ERROR => 31,
            Level::WARN => 33,
            Level::INFO => 32,
            _ => 34,
        };
        let sentence = self.sentence();
        if colours {
            format!("\x1b[2m{time}\x1b[0m \x1b[{colour}m[{name}]\x1b[0m {sentence}\n")
        } else {
            format!("{time} [{name}] {sentence}\n")
        }
    }

    pub(crate) fn json(&self, time: &str, level: Level) -> String {
        let fields = self
            .fields
            .iter()
            .map(|(name, value)| (name.to_string(), value.as_str().into()));
        let mut object: serde_json::Map<_, _> = fields.collect();
        object.insert("time".into(), time.into());
        object.insert("level".into(), level_name(level).into());
        object.insert("msg".into(), self.sentence().into());
        format!("{}\n", serde_json::Value::Object(object))
    }

    /// The message, then `name=value` for each field. A value that could pass for more than one
    /// field is quoted.
    fn sentence(&self) -> String {
        // Besides control characters, these are Unicode's line separators and direction overrides.
        let breaks_line = |c: char| {
            c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        };
        let mut sentence = String::new();
        for c in self.message.chars() {
            if breaks_line(c) {
                sentence.extend(c.escape_default())
            } else {
                sentence.push(c)
            }
        }
        for (name, value) in &self.fields {
            let is_plain = !value.is_empty()
                && !value.contains(|c| breaks_line(c) || matches!(c, ' ' | '"' | '='));
            let _ = if is_plain {
                write!(sentence, " {name}={value}")
            } else {
                write!(sentence, " {name}={value:?}")
            };
        }
        sentence
    }
}

impl Visit for Text {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.to_owned(),
            name => self.fields.push((name, value.to_owned())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
