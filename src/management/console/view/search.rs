//! Finds the rows of a list that show some text. Case is ignored.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::catalog::Pattern;
use crate::management::documents::projection::{Columns, Document, Projection};
use crate::management::rates::SampleRanges;
use crate::management::{Error, RequestContext, Result};

/// [`Pattern`] bounds the backtracking on one text. This bounds the total.
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// A search with one of these is also tried as a pattern. A dot is too common in names to count.
const PATTERN_CHARS: [char; 9] = ['*', '^', '$', '|', '[', '(', '?', '+', '\\'];

/// What was typed is sought as it is, as a regular expression, and with `*` for any text.
struct Search {
    text: String,
    patterns: Vec<Pattern>,
}

/// `fields` are the paths, with commas, of what a row shows.
pub(super) fn filter<'a, T: Document>(
    context: &RequestContext,
    typed: &str,
    fields: &str,
    items: Vec<&'a T>,
) -> Result<Vec<&'a T>> {
    if typed.is_empty() {
        return Ok(items);
    }
    let search = Search::new(typed);
    let projection = Projection {
        columns: Columns::parse(fields),
        with_stats: true,
        ranges: SampleRanges::NONE,
    };
    let deadline = Instant::now() + TIME_LIMIT;
    let mut found = Vec::new();
    for item in items {
        if Instant::now() >= deadline {
            return Err(Error::bad_request("That search takes too long"));
        }
        if search.finds_in(&item.to_json(context, &projection)) {
            found.push(item);
        }
    }
    Ok(found)
}

impl Search {
    fn new(typed: &str) -> Self {
        let mut sources = Vec::new();
        if typed.contains(PATTERN_CHARS) {
            let wildcard = typed.replace('.', r"\.").replace('*', ".*");
            sources = vec![format!("(?i){typed}"), format!("(?i)^(?:{wildcard})$")];
        }
        Self {
            text: typed.to_lowercase(),
            // What is half typed is often no valid pattern.
            patterns: sources
                .iter()
                .filter_map(|source| Pattern::new(source).ok())
                .collect(),
        }
    }

    fn finds_in(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.matches(text),
            Value::Array(items) => items.iter().any(|item| self.finds_in(item)),
            Value::Object(fields) => fields.values().any(|field| self.finds_in(field)),
            _ => false,
        }
    }

    fn matches(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.text)
            || self.patterns.iter().any(|it| it.matches(text.as_bytes()))
    }
}
