//! The bindings of a headers exchange, and the conditions that they put on a message.

use std::sync::Arc;

use super::target::Targets;
use super::{BindingArguments, InvalidRule, Rule, SmallMap, Target, same_value};
use crate::message::{Table, TableView, Value};

/// Bindings with the same arguments are grouped, so that each condition is tested once.
#[derive(Clone, Debug, Default)]
pub(super) struct HeaderBindings(SmallMap<BindingArguments, Group>);

#[derive(Clone, Debug)]
struct Group {
    condition: Arc<Condition>,
    targets: Targets,
}

impl HeaderBindings {
    pub(super) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        let condition = Arc::new(Condition::parse(&rule.arguments.to_table())?);
        let group = self.0.get_or_insert(rule.arguments.clone(), || Group {
            condition,
            targets: Targets::default(),
        });
        group.targets.add(rule.target);
        Ok(())
    }

    pub(super) fn remove(&mut self, rule: Rule) {
        self.0.update_or_remove(rule.arguments, |group| {
            group.targets.remove(rule.target);
            !group.targets.is_empty()
        });
    }

    #[inline]
    pub(super) fn route<'a>(
        &'a self,
        headers: Option<TableView>,
        found: &mut impl FnMut(&'a Target),
    ) {
        self.0.for_each(|_, group| {
            if group.condition.holds(headers) {
                group.targets.for_each(found);
            }
        });
    }
}

#[derive(Debug)]
struct Condition {
    /// Whether all of `fields` must match, or any one.
    needs_all: bool,
    fields: Table,
}

impl Condition {
    fn parse(arguments: &Table) -> Result<Self, InvalidRule> {
        let mode = match arguments.get("x-match") {
            Some(mode) => mode.as_str().ok_or(InvalidRule::MatchMode)?,
            None => "all",
        };
        let needs_all = match mode {
            "all" | "all-with-x" => true,
            "any" | "any-with-x" => false,
            _ => return Err(InvalidRule::MatchMode),
        };
        // Arguments that start with `x-` are compared only if the mode asks for that.
        let with_x = mode.ends_with("-with-x");
        let fields = arguments
            .iter()
            .filter(|&(name, _)| name != b"x-match" && (with_x || !name.starts_with(b"x-")))
            .map(|(name, value)| (name, value.clone()));
        Ok(Self {
            needs_all,
            fields: fields.collect(),
        })
    }

    fn holds(&self, headers: Option<TableView>) -> bool {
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
