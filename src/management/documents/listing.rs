//! Filters, sorts and pages a list before any of it becomes JSON.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::Value;

use super::projection::{Columns, Document, Projection, SortShortcut};
use crate::catalog::Pattern;
use crate::management::rates::SampleRanges;
use crate::management::{Error, RequestContext, Result};

const MAX_PAGE_SIZE: usize = 500;
/// [`Pattern`] bounds the backtracking on one name. This bounds the total over all names.
const FILTER_TIMEOUT: Duration = Duration::from_secs(2);

/// Which part of a list is wanted, and in what order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Selection<'a> {
    /// Part of a name, or a regular expression for it. Case is ignored.
    pub(crate) name: &'a str,
    pub(crate) use_regex: bool,
    /// The path of a field, such as `message_stats.publish`. If empty, the list keeps its order.
    pub(crate) sort: &'a str,
    pub(crate) sort_reverse: bool,
    /// `None` selects the whole list.
    pub(crate) paging: Option<Paging>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Paging {
    /// Counts from 1.
    pub(crate) page: usize,
    pub(crate) page_size: usize,
}

/// The result of a [`Selection`].
pub(crate) struct Selected<Item> {
    pub(crate) items: Vec<Item>,
    /// The length of the list before the name filter.
    pub(crate) total_count: usize,
    /// The length of the list after the name filter, over all pages.
    pub(crate) filtered_count: usize,
    pub(crate) page_count: usize,
}

impl Selection<'_> {
    /// Items may be references, so that the caller need clone only those that are selected.
    pub(crate) fn apply<T: Document, Item: Borrow<T>>(
        &self,
        context: &RequestContext,
        items: Vec<Item>,
    ) -> Result<Selected<Item>> {
        let total_count = items.len();
        let mut items = self.filter::<T, _>(items)?;
        let filtered_count = items.len();

        let Paging { page, page_size } = self.checked_paging(filtered_count)?;
        let page_count = filtered_count.div_ceil(page_size);
        // An empty list has no pages, but its first page may still be asked for.
        if page > page_count.max(1) {
            return Err(Error::new(
                StatusCode::BAD_REQUEST,
                "page_out_of_range",
                format!("there is no page {page}, only {page_count} of size {page_size}"),
            ));
        }

        if !self.sort.is_empty() {
            self.sort::<T, _>(context, &mut items);
        }
        if self.sort_reverse {
            items.reverse();
        }
        let skipped_count = (page - 1) * page_size;
        let on_page = items.into_iter().skip(skipped_count).take(page_size);
        Ok(Selected {
            items: on_page.collect(),
            total_count,
            filtered_count,
            page_count,
        })
    }

    /// Without paging, the whole list is one page.
    fn checked_paging(&self, item_count: usize) -> Result<Paging> {
        let Some(paging) = self.paging else {
            return Ok(Paging {
                page: 1,
                page_size: item_count.max(1),
            });
        };
        if paging.page == 0 || !(1..=MAX_PAGE_SIZE).contains(&paging.page_size) {
            return Err(invalid_paging());
        }
        Ok(paging)
    }

    fn sort<T: Document, Item: Borrow<T>>(&self, context: &RequestContext, items: &mut [Item]) {
        match T::sort_shortcut(self.sort) {
            Some(SortShortcut::Name) => {
                items.sort_by(|a, b| a.borrow().name().cmp(b.borrow().name()));
            }
            Some(SortShortcut::Count(count)) => {
                items.sort_by_cached_key(|item| count(item.borrow()));
            }
            Some(SortShortcut::Rate(rate)) => {
                items.sort_by_cached_key(|item| Number(rate(item.borrow(), context)));
            }
            // `Columns` would read this as several fields, but no single field has such a path.
            None if self.sort.contains(',') => {}
            None => {
                let one_field = Projection {
                    ranges: SampleRanges::NONE,
                    columns: Columns::parse(self.sort),
                    with_stats: true,
                };
                items.sort_by_cached_key(|item| {
                    SortKey::at(self.sort, item.borrow().to_json(context, &one_field))
                });
            }
        }
    }

    fn filter<T: Document, Item: Borrow<T>>(&self, mut items: Vec<Item>) -> Result<Vec<Item>> {
        if self.name.is_empty() {
            return Ok(items);
        }
        if !self.use_regex {
            let part = self.name.to_lowercase();
            items.retain(|item| item.borrow().name().to_lowercase().contains(&part));
            return Ok(items);
        }
        let pattern = Pattern::new(&format!("(?i){}", self.name))?;
        let deadline = Instant::now() + FILTER_TIMEOUT;
        let mut matching = Vec::new();
        for item in items {
            if Instant::now() >= deadline {
                return Err(Error::bad_request(
                    "the pattern in 'name' takes too long to search with",
                ));
            }
            if pattern.matches(item.borrow().name().as_bytes()) {
                matching.push(item);
            }
        }
        Ok(matching)
    }
}

pub(crate) fn invalid_paging() -> Error {
    Error::new(
        StatusCode::BAD_REQUEST,
        "invalid_pagination_parameters",
        format!("'page' counts from 1, and 'page_size' goes from 1 to {MAX_PAGE_SIZE}"),
    )
}

/// Absent fields sort first, then numbers, then text.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SortKey {
    Absent,
    Number(Number),
    Text(String),
}

impl SortKey {
    fn at(path: &str, mut document: Value) -> Self {
        let field = path
            .split('.')
            .try_fold(&mut document, |value, name| value.get_mut(name));
        match field.map(Value::take) {
            None | Some(Value::Null) => Self::Absent,
            Some(Value::Number(number)) => {
                Self::Number(Number(number.as_f64().unwrap_or_default()))
            }
            Some(Value::String(text)) => Self::Text(text),
            Some(other) => Self::Text(other.to_string()),
        }
    }
}

/// JSON has no NaN, so its numbers are totally ordered.
#[derive(PartialEq)]
struct Number(f64);

impl Eq for Number {}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}
