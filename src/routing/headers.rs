//! The condition that a binding of a headers exchange puts on a message.

use super::{InvalidRule, same_value};
use crate::message::{Table, TableView, Value};

#[derive(Debug)]
pub(super) struct Condition {
    needs_all: bool,
    fields: Table,
}

impl Condition {
    pub(crate) fn parse(arguments: &Table) -> Result<Self, InvalidRule> {
        let (needs_all, with_x) = match arguments.get("x-match").map(Value::as_str) {
            None | Some(Some("all")) => (true, false),
            Some(Some("any")) => (false, false),
            Some(Some("all-with-x")) => (true, true),
            Some(Some("any-with-x")) => (false, true),
            Some(_) => return Err(InvalidRule::MatchMode),
        };
        let fields = arguments
            .iter()
            .filter(|&(name, _)| name != b"x-match" && (with_x || !name.starts_with(b"x-")))
            .map(|(name, value)| (name, value.clone()));
        Ok(Self {
            needs_all,
            fields: fields.collect(),
        })
    }

    pub(crate) fn holds(&self, headers: Option<TableView>) -> bool {
        let matches = |(name, wanted): (&[u8], &Value)| {
            headers
                .and_then(|headers| headers.get(name))
                .is_some_and(|found| match wanted {
                    // A field without a value asks only that the header be there.
                    Value::Void => true,
                    Value::String(text) => found.as_bytes() == Some(text),
                    _ => same_value(wanted, &found.to_value()),
                })
        };
        if self.needs_all {
            self.fields.iter().all(matches)
        } else {
            self.fields.iter().any(matches)
        }
    }
}
