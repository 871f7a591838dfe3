//! Builds the JSON for one object, with only the columns that were asked for.
//!
//! A field that was not asked for is never computed. That keeps sorting cheap, since a sort asks
//! every item of a list for one field.

use serde_json::{Map, Value, json};

use crate::base::Timestamp;
use crate::management::RequestContext;
use crate::management::rates::SampleRanges;

/// An object that the API can show or list.
pub(crate) trait Document: Send + 'static {
    /// What a listing's name filter looks at.
    fn name(&self) -> &str;

    /// Puts every field into `fields`, which keeps those that were asked for.
    fn describe(&self, context: &RequestContext, fields: &mut Fields);

    /// How to sort by the field at `path` without describing each item. It must give the same order
    /// as the field would.
    fn sort_shortcut(_path: &str) -> Option<SortShortcut<Self>>
    where
        Self: Sized,
    {
        None
    }

    fn to_json(&self, context: &RequestContext, projection: &Projection) -> Value {
        let mut fields = Fields {
            columns: &projection.columns,
            with_stats: projection.with_stats,
            ranges: &projection.ranges,
            values: Map::new(),
        };
        self.describe(context, &mut fields);
        Value::Object(fields.values)
    }

    fn to_full_json(&self, context: &RequestContext) -> Value {
        self.to_json(context, &Projection::ALL)
    }
}

pub(crate) enum SortShortcut<T> {
    Name,
    Count(fn(&T) -> u64),
    Rate(RateOf<T>),
}

type RateOf<T> = Box<dyn Fn(&T, &RequestContext) -> f64>;

/// JSON that is already built, such as a user or a policy in the form of a definitions file.
impl Document for Value {
    fn name(&self) -> &str {
        self["name"].as_str().unwrap_or_default()
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        if let Value::Object(object) = self {
            for (name, value) in object {
                fields.put_with(name, || value.clone());
            }
        }
    }
}

/// Which parts of a document are wanted.
pub(crate) struct Projection {
    pub(crate) columns: Columns,
    /// False if the caller wants no rates or message counts.
    pub(crate) with_stats: bool,
    pub(crate) ranges: SampleRanges,
}

impl Projection {
    pub(crate) fn wants_statistic(&self, name: &str) -> bool {
        self.with_stats && self.columns.below(name).is_some()
    }

    const ALL: Self = Self {
        columns: Columns { chosen: Vec::new() },
        with_stats: true,
        ranges: SampleRanges::NONE,
    };
}

/// A tree of field names. A level that names no field chooses all of them.
#[derive(Debug, Default)]
pub(crate) struct Columns {
    chosen: Vec<(String, Columns)>,
}

impl Columns {
    /// Bounds the recursion that a request can cause.
    const MAX_DEPTH: usize = 8;

    /// Parses paths such as `name,message_stats.publish`.
    pub(crate) fn parse(paths: &str) -> Self {
        let mut root = Self::default();
        for path in paths.split(',').map(str::trim) {
            if path.is_empty() {
                continue;
            }
            let mut level = &mut root;
            for name in path.splitn(Self::MAX_DEPTH, '.') {
                level = level.choose(name);
            }
        }
        root
    }

    /// Adds a field if it is new, and returns the level below it.
    fn choose(&mut self, name: &str) -> &mut Self {
        let index = self.position(name).unwrap_or_else(|| {
            self.chosen.push((name.into(), Self::default()));
            self.chosen.len() - 1
        });
        let (_, below) = &mut self.chosen[index];
        below
    }

    /// The level below a field, or `None` if the field is not chosen.
    fn below(&self, name: &str) -> Option<&Self> {
        if self.chosen.is_empty() {
            return Some(self);
        }
        let (_, below) = &self.chosen[self.position(name)?];
        Some(below)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.chosen.iter().position(|(chosen, _)| chosen == name)
    }

    /// Removes from `value` the fields that are not chosen.
    fn prune(&self, value: &mut Value) {
        if self.chosen.is_empty() {
            return;
        }
        match value {
            Value::Object(object) => {
                object.retain(|name, _| self.below(name).is_some());
                for (name, below) in &self.chosen {
                    if let Some(value) = object.get_mut(name) {
                        below.prune(value);
                    }
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.prune(item);
                }
            }
            _ => {}
        }
    }
}

/// A JSON object under construction. It ignores the fields that were not asked for.
pub(crate) struct Fields<'a> {
    columns: &'a Columns,
    /// False if the caller wants no rates or message counts.
    pub(crate) with_stats: bool,
    ranges: &'a SampleRanges,
    values: Map<String, Value>,
}

impl Fields<'_> {
    pub(crate) fn wants(&self, name: &str) -> bool {
        self.columns.below(name).is_some()
    }

    pub(crate) fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.put_with(name, || value);
    }

    /// For a value that is costly to compute.
    pub(crate) fn put_with<V: Into<Value>>(&mut self, name: &str, value: impl FnOnce() -> V) {
        if let Some(below) = self.columns.below(name) {
            let mut value = value().into();
            below.prune(&mut value);
            self.values.insert(name.into(), value);
        }
    }

    /// Puts a number under `name`, and its change per second under `details`. [`rated!`] makes the
    /// pair of names.
    pub(crate) fn put_rated(&mut self, names: [&str; 2], value: u64, rate: impl FnOnce() -> f64) {
        self.put_sampled(names, value, rate, |_| None);
    }

    /// As [`put_rated`](Self::put_rated), for a number whose earlier values may be known.
    pub(crate) fn put_sampled(
        &mut self,
        [name, details]: [&str; 2],
        value: u64,
        rate: impl FnOnce() -> f64,
        value_at: impl Fn(Timestamp) -> Option<u64>,
    ) {
        self.put(name, value);
        if self.with_stats {
            let ranges = self.ranges;
            self.put_with(details, || match ranges.of(name) {
                Some(range) => range.details(value, rate(), value_at),
                None => json!({ "rate": rate() }),
            });
        }
    }

    /// Puts an object, whose fields `describe` supplies.
    pub(crate) fn nest(&mut self, name: &str, describe: impl FnOnce(&mut Fields)) {
        if let Some(columns) = self.columns.below(name) {
            let mut nested = Fields {
                columns,
                with_stats: self.with_stats,
                ranges: self.ranges,
                values: Map::new(),
            };
            describe(&mut nested);
            self.values
                .insert(name.into(), Value::Object(nested.values));
        }
    }
}

/// The two names that [`Fields::put_rated`] takes: `publish` and `publish_details`, for example.
macro_rules! rated {
    ($name:literal) => {
        [$name, concat!($name, "_details")]
    };
}
pub(crate) use rated;
