//! Builds the JSON for one object, and only the columns that were asked for. Sorting asks for just one, or
//! takes a shortcut past the JSON.

use super::RequestContext;
use super::rates::Trend;
use crate::base::Counter;

use serde_json::{Map, Value, json};

/// Something that the API lists.
pub(crate) trait Document: Send + 'static {
    /// What the name filter looks at.
    fn name(&self) -> &str;

    fn describe(&self, actor: &RequestContext, fields: &mut Fields);

    /// How to sort by the field at `path` without describing each item. It must order them as that field would.
    fn shortcut(_path: &str) -> Option<Shortcut<Self>>
    where
        Self: Sized,
    {
        None
    }

    fn to_json(&self, actor: &RequestContext, columns: &Columns, with_stats: bool) -> Value {
        let mut fields = Fields {
            columns,
            with_stats,
            values: Map::new(),
        };
        self.describe(actor, &mut fields);
        Value::Object(fields.values)
    }
}

pub(crate) enum Shortcut<T> {
    Name,
    Level(fn(&T) -> u64),
    Rate(fn(&T, &RequestContext) -> Trend, &'static [Counter]),
}

impl Document for Value {
    fn name(&self) -> &str {
        self["name"].as_str().unwrap_or_default()
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        self.as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| fields.put_with(name, || value.clone()));
    }
}

/// A choice of fields, each with a choice of its own. An empty one chooses all.
#[derive(Debug, Default)]
pub(crate) struct Columns(Vec<(String, Columns)>);

impl Columns {
    pub(crate) const ALL: &Self = &Self(Vec::new());
    const MAX_DEPTH: usize = 8;

    /// From paths such as `name,message_stats.publish`.
    pub(crate) fn parse(paths: &str) -> Self {
        let mut root = Self::default();
        for path in paths
            .split(',')
            .map(str::trim)
            .filter(|path| !path.is_empty())
        {
            path.splitn(Self::MAX_DEPTH, '.')
                .fold(&mut root, |columns, name| {
                    let index = columns
                        .0
                        .iter()
                        .position(|(known, _)| known == name)
                        .unwrap_or_else(|| {
                            columns.0.push((name.into(), Self::default()));
                            columns.0.len() - 1
                        });
                    &mut columns.0[index].1
                });
        }
        root
    }

    fn below(&self, name: &str) -> Option<&Self> {
        if self.0.is_empty() {
            Some(self)
        } else {
            self.0
                .iter()
                .find(|(known, _)| known == name)
                .map(|(_, below)| below)
        }
    }

    fn prune(&self, value: &mut Value) {
        match value {
            _ if self.0.is_empty() => {}
            Value::Object(fields) => fields
                .retain(|name, value| self.below(name).map(|below| below.prune(value)).is_some()),
            Value::Array(items) => items.iter_mut().for_each(|item| self.prune(item)),
            _ => {}
        }
    }
}

pub(crate) struct Fields<'a> {
    columns: &'a Columns,
    /// False if the caller wants no rates or message counts.
    pub(crate) with_stats: bool,
    values: Map<String, Value>,
}

impl Fields<'_> {
    pub(crate) fn wants(&self, name: &str) -> bool {
        self.columns.below(name).is_some()
    }

    pub(crate) fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.put_with(name, || value);
    }

    pub(crate) fn put_with<V: Into<Value>>(&mut self, name: &str, value: impl FnOnce() -> V) {
        if let Some(below) = self.columns.below(name) {
            let mut value = value().into();
            below.prune(&mut value);
            self.values.insert(name.into(), value);
        }
    }

    /// A number, and its change a second under `details`.
    pub(crate) fn put_rated(
        &mut self,
        [name, details]: [&str; 2],
        value: u64,
        rate: impl FnOnce() -> f64,
    ) {
        self.put(name, value);
        if self.with_stats {
            self.put_with(details, || json!({ "rate": rate() }));
        }
    }

    pub(crate) fn nest(&mut self, name: &str, describe: impl FnOnce(&mut Fields)) {
        if let Some(columns) = self.columns.below(name) {
            let mut nested = Fields {
                columns,
                with_stats: self.with_stats,
                values: Map::new(),
            };
            describe(&mut nested);
            self.values
                .insert(name.into(), Value::Object(nested.values));
        }
    }
}

/// The two names that [`Fields::put_rated`] takes.
macro_rules! rated {
    ($name:literal) => {
        [$name, concat!($name, "_details")]
    };
}
pub(super) use rated;
