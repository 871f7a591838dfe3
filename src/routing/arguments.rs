//! The arguments of a binding in one canonical form, so that neither their order nor the width that
//! a client chose for an integer makes two bindings differ.

use crate::message::{EncodedTable, Table, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BindingArguments(EncodedTable);

impl BindingArguments {
    pub(crate) fn new(table: &Table) -> Self {
        Self(canonical_table(table).encoded())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.view().is_empty()
    }

    pub(crate) fn to_table(&self) -> Table {
        self.0.view().to_table()
    }

    /// Equal for equal arguments, in every run.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.view().as_bytes()
    }
}

/// Whether two values differ at most in the width of their numbers and the order of their fields.
pub(crate) fn same_value(a: &Value, b: &Value) -> bool {
    canonical(a) == canonical(b)
}

pub(super) fn canonical(value: &Value) -> Value {
    match value {
        Value::Table(table) => Value::Table(canonical_table(table)),
        Value::Array(values) => Value::Array(values.iter().map(canonical).collect()),
        Value::F32(number) => Value::F64((*number).into()),
        Value::Timestamp(_) => value.clone(),
        _ => value.as_i64().map_or_else(|| value.clone(), Value::I64),
    }
}

fn canonical_table(table: &Table) -> Table {
    let mut fields: Vec<_> = table
        .iter()
        .map(|(name, value)| (name, canonical(value)))
        .collect();
    fields.sort_by_key(|&(name, _)| name);
    fields.into_iter().collect()
}
