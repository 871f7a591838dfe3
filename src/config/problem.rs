//! What is wrong with a configuration, and where. No text here may hold the value of a secret.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Where a setting was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    File(Arc<Path>),
    Line(Arc<Path>, usize),
    Variable(String),
    /// A setting that is needed and was not written at all.
    Nowhere,
}

/// Something that an operator should know about a setting.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Warning {
    pub(super) origin: Origin,
    pub(super) text: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = &self.text;
        match &self.origin {
            Origin::File(path) => write!(f, "{}: {text}", path.display()),
            Origin::Line(path, line) => write!(f, "{}, line {line}: {text}", path.display()),
            Origin::Variable(name) => write!(f, "{name}: {text}"),
            Origin::Nowhere => f.write_str(text),
        }
    }
}

/// Every problem that keeps a configuration from being used, one to a line, so that all can be
/// fixed in one edit.
#[derive(Debug)]
pub(crate) struct Error(pub(super) Vec<Warning>);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Warning::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Error {}
