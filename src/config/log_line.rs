//! Writes one event as a line of the log. It is always one line, whatever text a client put in it.

use std::fmt::{self, Write as _};

use tracing::Level;
use tracing::field::{Field, Visit};

pub(super) fn level_name(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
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
