//! The fields, each a name and a value, that the bindings of one exchange ask for. A message's
//! headers are looked up here, so fields that it does not have cost it nothing.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::message::{TableView, Value, ValueView};
use crate::routing::arguments::canonical;
use crate::routing::target::Targets;
use crate::routing::{Seen, SmallMap, Steps};

/// Names a field for as long as any binding asks for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FieldId(u64);

#[derive(Clone, Debug)]
pub(super) struct Field {
    pub(super) id: FieldId,
    /// The targets of the bindings for which this field alone is enough.
    pub(super) any_targets: Targets,
    /// How often bindings ask for it.
    use_count: u64,
}

/// The fields that a message has, in the order of their ids.
pub(super) type FoundFields<'a> = SmallVec<[&'a Field; 8]>;

#[derive(Clone, Debug, Default)]
pub(super) struct Fields {
    by_name: SmallMap<Arc<[u8]>, FieldsOfName>,
    last_id: FieldId,
}

#[derive(Clone, Debug, Default)]
struct FieldsOfName {
    /// Strings are apart, so that a header's bytes are looked up where they lie.
    strings: SmallMap<Arc<[u8]>, Field>,
    others: SmallMap<Arc<Value>, Field>,
}

impl Fields {
    /// Counts one more use of a field, whose value must be in canonical form.
    pub(super) fn acquire(&mut self, name: &[u8], value: &Value) -> &mut Field {
        let new = || {
            self.last_id.0 += 1;
            Field {
                id: self.last_id,
                any_targets: Targets::default(),
                use_count: 0,
            }
        };
        let fields = self
            .by_name
            .get_or_insert(name.into(), FieldsOfName::default);
        let field = match value {
            Value::String(text) => fields.strings.get_or_insert(text[..].into(), new),
            other => fields.others.get_or_insert(other.clone().into(), new),
        };
        field.use_count += 1;
        field
    }

    /// Shows a field to `visit`, and undoes one [`acquire`](Self::acquire).
    pub(super) fn release(&mut self, name: &[u8], value: &Value, visit: impl FnOnce(&mut Field)) {
        let release = |field: &mut Field| {
            visit(field);
            field.use_count -= 1;
            field.use_count > 0
        };
        self.by_name.update_or_remove(name, |fields| {
            match value {
                Value::String(text) => fields.strings.update_or_remove(&text[..], release),
                other => fields.others.update_or_remove(other, release),
            }
            !fields.strings.is_empty() || !fields.others.is_empty()
        });
    }

    /// Does not pause, since the size of a frame bounds its work.
    pub(super) fn find(&self, headers: TableView, steps: &mut Steps) -> FoundFields<'_> {
        let mut found = FoundFields::new();
        let mut known_names = Seen::default();
        steps.spend_on(headers.as_bytes());
        for (name, value) in headers.iter() {
            steps.spend(1);
            // Of several headers with one name, only the first counts.
            if let Some(fields) = self.by_name.get(name)
                && known_names.insert(&name)
            {
                steps.spend(fields.lookup_steps(value, headers));
                fields.find(value, &mut found);
            }
        }
        found.sort_unstable_by_key(|field| field.id);
        found
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }
}

impl FieldsOfName {
    /// Adds the fields that a header with this value satisfies.
    fn find<'a>(&'a self, value: ValueView, found: &mut FoundFields<'a>) {
        // A byte array satisfies a string, but a string does not satisfy a byte array.
        if let Some(field) = value.as_bytes().and_then(|bytes| self.strings.get(bytes)) {
            found.push(field);
        }
        if self.others.is_empty() {
            return;
        }
        if let Some(presence) = self.others.get(&Value::Void) {
            found.push(presence);
        }
        if !matches!(value, ValueView::String(_) | ValueView::Void)
            && let Some(field) = self.others.get(&canonical(&value.to_value()))
        {
            found.push(field);
        }
    }

    /// What [`find`](Self::find) costs at most, for a value among `headers`.
    fn lookup_steps(&self, value: ValueView, headers: TableView) -> usize {
        let is_nested = matches!(value, ValueView::Table(_) | ValueView::Array(_));
        if is_nested && !self.others.is_empty() {
            // It is decoded, and may have an item in each byte.
            headers.as_bytes().len()
        } else {
            2
        }
    }
}
