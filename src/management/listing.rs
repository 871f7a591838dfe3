//! Filters, sorts and pages a list before any of it becomes JSON.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::Value;

use super::projection::{Columns, Document, Shortcut};
use super::{Error, RequestContext, Result};
use crate::catalog::Pattern;

const MAX_PAGE_SIZE: usize = 500;
/// One name bounds a pattern's backtracking, and this bounds it over all names.
const FILTER_BUDGET: Duration = Duration::from_secs(2);

/// Which part of a list is wanted, and in what order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Selection<'a> {
    /// Part of a name, in any case.
    pub(crate) name: &'a str,
    pub(crate) use_regex: bool,
    /// The path of a field, such as `message_stats.publish`. Without one the list keeps its order.
    pub(crate) sort: &'a str,
    pub(crate) sort_reverse: bool,
    /// The page's number, from 1, and its size.
    pub(crate) page: Option<(usize, usize)>,
}

pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) total_count: usize,
    pub(crate) filtered_count: usize,
    pub(crate) page_count: usize,
}

impl Selection<'_> {
    pub(crate) fn select<T: Document, Item: Borrow<T>>(
        &self,
        actor: &RequestContext,
        items: Vec<Item>,
    ) -> Result<Page<Item>> {
        let total_count = items.len();
        let mut items = self.filter::<T, _>(items)?;
        let filtered_count = items.len();
        let (number, size) = self.page.unwrap_or((1, filtered_count.max(1)));
        if self.page.is_some() && (number == 0 || !(1..=MAX_PAGE_SIZE).contains(&size)) {
            return Err(invalid_paging());
        }
        let page_count = filtered_count.div_ceil(size);
        if number > page_count.max(1) {
            let reason = format!("there is no page {number}, only {page_count} of size {size}");
            return Err(Error::new(
                StatusCode::BAD_REQUEST,
                "page_out_of_range",
                reason,
            ));
        }
        if !self.sort.is_empty() {
            self.order::<T, _>(actor, &mut items);
        }
        if self.sort_reverse {
            items.reverse();
        }
        let items = items
            .into_iter()
            .skip((number - 1) * size)
            .take(size)
            .collect();
        Ok(Page {
            items,
            total_count,
            filtered_count,
            page_count,
        })
    }

    fn order<T: Document, Item: Borrow<T>>(&self, actor: &RequestContext, items: &mut [Item]) {
        match T::shortcut(self.sort) {
            Some(Shortcut::Name) => items.sort_by(|a, b| a.borrow().name().cmp(b.borrow().name())),
            Some(Shortcut::Level(level)) => items.sort_by_cached_key(|item| level(item.borrow())),
            Some(Shortcut::Rate(trend, counters)) => items.sort_by_cached_key(|item| {
                Total(trend(item.borrow(), actor).rate(|reading| reading.sum(counters)))
            }),
            // It sorts by one field, so a list of them names none.
            None if self.sort.contains(',') => {}
            None => {
                let column = Columns::parse(self.sort);
                items.sort_by_cached_key(|item| {
                    SortKey::at(self.sort, item.borrow().to_json(actor, &column, true))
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
        let (pattern, deadline) = (
            Pattern::new(&format!("(?i){}", self.name))?,
            Instant::now() + FILTER_BUDGET,
        );
        let mut in_time = true;
        items.retain(|item| {
            in_time = in_time && Instant::now() < deadline;
            in_time && pattern.matches(item.borrow().name().as_bytes())
        });
        if in_time {
            Ok(items)
        } else {
            Err(Error::bad_request(
                "the pattern in 'name' takes too long to search with",
            ))
        }
    }
}

pub(super) fn invalid_paging() -> Error {
    let reason = format!("'page' counts from 1, and 'page_size' goes from 1 to {MAX_PAGE_SIZE}");
    Error::new(
        StatusCode::BAD_REQUEST,
        "invalid_pagination_parameters",
        reason,
    )
}

/// What is absent comes first, then numbers, then text.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SortKey {
    Absent,
    Number(Total),
    Text(String),
}

impl SortKey {
    fn at(path: &str, mut document: Value) -> Self {
        match path
            .split('.')
            .try_fold(&mut document, |value, name| value.get_mut(name))
            .map(Value::take)
        {
            None | Some(Value::Null) => Self::Absent,
            Some(Value::Number(number)) => Self::Number(Total(number.as_f64().unwrap_or_default())),
            Some(Value::String(text)) => Self::Text(text),
            Some(other) => Self::Text(other.to_string()),
        }
    }
}

/// JSON has no NaN, so its numbers are totally ordered.
#[derive(PartialEq)]
struct Total(f64);

impl Eq for Total {}

impl PartialOrd for Total {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Total {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}
