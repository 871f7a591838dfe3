//! What the arguments of a binding ask of a message's headers.

use crate::message::{Table, Value};
use crate::routing::{BindingArguments, InvalidRule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Needs {
    All,
    Any,
}

#[derive(Debug)]
pub(super) struct Condition {
    /// Whether all of `fields` must match, or any one.
    pub(super) needs: Needs,
    /// Their values are in canonical form. A void one asks only that the header be there.
    pub(super) fields: Table,
}

impl Condition {
    pub(super) fn parse(arguments: &BindingArguments) -> Result<Self, InvalidRule> {
        let arguments = arguments.to_table();
        let mode = match arguments.get("x-match").map(Value::as_str) {
            Some(mode) => mode.ok_or(InvalidRule::MatchMode)?,
            None => "all",
        };
        let needs = match mode {
            "all" | "all-with-x" => Needs::All,
            "any" | "any-with-x" => Needs::Any,
            _ => return Err(InvalidRule::MatchMode),
        };
        // Arguments that start with `x-` are compared only if the mode asks for that.
        let with_x = mode.ends_with("-with-x");
        let fields = arguments
            .iter()
            .filter(|&(name, _)| name != b"x-match" && (with_x || !name.starts_with(b"x-")))
            .map(|(name, value)| (name, value.clone()));
        Ok(Self {
            needs,
            fields: fields.collect(),
        })
    }
}
