//! Regular expressions that users supply. As in RabbitMQ they are unanchored, work on bytes and may look around.
//! None can hold a thread for long.

use std::sync::Arc;

use fancy_regex::{BytesMode, Regex, RegexBuilder};

use super::precondition_failed;
use crate::amqp::Error;

const MAX_SOURCE_BYTES: usize = 16 * 1024;
const MAX_COMPILED_BYTES: usize = 2 * 1024 * 1024;
const MAX_BACKTRACKS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Pattern {
    source: Arc<str>,
    test: Test,
}

#[derive(Clone, Debug)]
enum Test {
    Always,
    IsEmpty,
    Regex(Arc<Regex>),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, Error> {
        Self::compile(source, source)
    }

    /// In a permission, an empty pattern grants nothing.
    pub(super) fn permission(source: &str) -> Result<Self, Error> {
        Self::compile(source, if source.is_empty() { "^$" } else { source })
    }

    /// A permission in which `{username}` and `{vhost}` stand for exactly those names.
    pub(super) fn topic_permission(source: &str, user: &str, vhost: &str) -> Result<Self, Error> {
        check_length(source)?;
        let expand_vhost = |part: &str| part.replace("{vhost}", &fancy_regex::escape(vhost));
        let parts: Vec<_> = source.split("{username}").map(expand_vhost).collect();
        Ok(Self { source: source.into(), ..Self::permission(&parts.join(&fancy_regex::escape(user)))? })
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    /// A search that backtracks past the limit finds nothing, so it never grants a permission.
    pub fn matches(&self, text: &[u8]) -> bool {
        match &self.test {
            Test::Always => true,
            Test::IsEmpty => text.is_empty(),
            Test::Regex(regex) => regex.is_match(text).unwrap_or(false),
        }
    }

    fn compile(source: &str, expression: &str) -> Result<Self, Error> {
        check_length(expression)?;
        let test = match expression {
            "" | ".*" | "^.*" => Test::Always,
            "^$" => Test::IsEmpty,
            _ => RegexBuilder::new(expression)
                .bytes_mode(BytesMode::Ascii)
                .backtrack_limit(MAX_BACKTRACKS)
                .delegate_size_limit(MAX_COMPILED_BYTES)
                .build()
                .map(|regex| Test::Regex(Arc::new(regex)))
                .map_err(|why| precondition_failed(format!("'{source}' is not a valid regular expression: {why}")))?,
        };
        Ok(Self { source: source.into(), test })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

fn check_length(source: &str) -> Result<(), Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(precondition_failed(format!("a pattern may have at most {MAX_SOURCE_BYTES} bytes")));
    }
    Ok(())
}
