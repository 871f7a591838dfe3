//! When, where and how a report was made, so that a reader can judge it and repeat it. It never
//! holds a password.

use std::{env, fs};

use jiff::Timestamp;
use serde::Serialize;

#[derive(Serialize)]
pub struct Origin {
    /// When the command began, in UTC.
    date: String,
    host: Host,
    command_line: String,
    loadgen_version: &'static str,
}

/// The machine of the load generator, which need not be the broker's.
#[derive(Serialize)]
struct Host {
    name: String,
    kernel: String,
    processor: String,
    cpus: usize,
}

impl Origin {
    pub fn now() -> Self {
        let now = Timestamp::now();
        let arguments = env::args_os()
            .skip(1)
            .map(|argument| quote(&mask_passwords(&argument.to_string_lossy())));
        let words: Vec<_> = ["lepus-loadgen".to_owned()]
            .into_iter()
            .chain(arguments)
            .collect();
        Self {
            date: format!("{now:.0}"),
            host: Host::this(),
            command_line: words.join(" "),
            loadgen_version: env!("CARGO_PKG_VERSION"),
        }
    }

    pub fn lines(&self) -> [String; 3] {
        let Host {
            name,
            kernel,
            processor,
            cpus,
        } = &self.host;
        [
            format!("date: {}", self.date),
            format!("host: {name}, {cpus} × {processor}, {kernel}"),
            format!("command: {}", self.command_line),
        ]
    }
}

impl Host {
    fn this() -> Self {
        let system = rustix::system::uname();
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let values_of = |key: &'static str| {
            let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields.filter_map(move |(name, value)| (name.trim() == key).then_some(value.trim()))
        };
        let architecture = system.machine().to_string_lossy();
        let processor = values_of("model name").next().unwrap_or(&architecture);
        Self {
            name: system.nodename().to_string_lossy().into(),
            kernel: format!("Linux {}", system.release().to_string_lossy()),
            processor: processor.into(),
            cpus: values_of("processor").count(),
        }
    }
}

/// Hides the password of each URI in an argument.
fn mask_passwords(argument: &str) -> String {
    let mut parts = argument.split("://");
    let mut masked = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        masked += "://";
        // A password may itself hold an '@' or a ':'.
        match (part.find(':'), part.rfind('@')) {
            (Some(colon), Some(at)) if colon < at => {
                masked += &format!("{}:***{}", &part[..colon], &part[at..]);
            }
            _ => masked += part,
        }
    }
    masked
}

/// Makes an argument one word for a shell.
fn quote(argument: &str) -> String {
    let is_plain =
        |character: char| character.is_alphanumeric() || "-_=:/.,@%+".contains(character);
    if !argument.is_empty() && argument.chars().all(is_plain) {
        argument.into()
    } else {
        format!("'{}'", argument.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_password_in_an_argument_is_masked() {
        for (argument, masked) in [
            ("--uri=a=amqp://u:p@h:1/v", "--uri=a=amqp://u:***@h:1/v"),
            ("amqp://u:p@:,q@h", "amqp://u:***@h"),
            (
                "amqp://u:p@h,amqps://:q@i:1,amqp://j:2",
                "amqp://u:***@h,amqps://:***@i:1,amqp://j:2",
            ),
            ("amqp://u@h:1", "amqp://u@h:1"),
        ] {
            assert_eq!(mask_passwords(argument), masked);
        }
    }
}
