//! The settings of the log: where it goes, in which form, and from which level on.

use std::path::{Path, PathBuf};

use tracing::level_filters::LevelFilter;

use super::log_line::level_name;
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
