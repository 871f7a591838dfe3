//! One request for a page, from a user who is logged in.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;

use super::action::Action;
use super::link::Link;
use super::menu::Section;
use super::submissions::Submission;
use crate::management::{Error, RequestContext, Result};

/// A reference to it coerces to the [`RequestContext`] that operations take. For an operation with
/// a stricter rule, pass `&request.admit().await?`.
pub(crate) struct PageRequest {
    context: RequestContext,
    here: Link,
    pub(crate) section: &'static Section,
    pub(crate) form_token: String,
    /// The form that was posted to this page, or that has led to it.
    pub(super) submission: Option<Arc<Submission>>,
    /// Atomic only because a page's future must be `Send`.
    is_failure_shown: AtomicBool,
}

impl Deref for PageRequest {
    type Target = RequestContext;

    fn deref(&self) -> &RequestContext {
        &self.context
    }
}

impl PageRequest {
    pub(crate) fn new(
        context: RequestContext,
        here: Link,
        section: &'static Section,
        form_token: String,
    ) -> Self {
        Self {
            context,
            here,
            section,
            form_token,
            submission: None,
            is_failure_shown: AtomicBool::new(false),
        }
    }

    /// A link to this page, with its query.
    pub(crate) fn here(&self) -> Link {
        self.here.clone()
    }

    pub(crate) fn path(&self) -> &str {
        self.here.path()
    }

    /// A parameter of the query. Empty if it is absent.
    pub(crate) fn query(&self, name: &str) -> &str {
        self.here.get(name)
    }

    /// A parameter of the query, unless it is absent or empty.
    pub(crate) fn optional_query(&self, name: &str) -> Option<&str> {
        let value = self.query(name);
        (!value.is_empty()).then_some(value)
    }

    /// Looks up the object that the page is about, and words the error for a person if there is
    /// none. `parameters` are those of the query that identify it, and the last is its name.
    pub(crate) async fn find<T>(
        &self,
        noun: &str,
        parameters: &[&str],
        lookup: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let name = parameters.last().map_or("", |last| self.query(last));
        for parameter in parameters {
            if self.query(parameter).is_empty() {
                return Err(no_such(noun, name));
            }
        }
        match lookup.await {
            Err(error) if error.status == StatusCode::NOT_FOUND => Err(no_such(noun, name)),
            result => result,
        }
    }

    /// What was posted, if it was for `action`.
    pub(crate) fn submission(&self, action: &Action) -> Option<&Submission> {
        self.submission
            .as_deref()
            .filter(|submission| submission.action.label == action.label)
    }

    /// Why the posted form failed, if it did.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.submission.as_ref()?.result.as_ref().err()
    }

    /// Returns the failure only once. The form that failed takes it if the page has that form, and
    /// otherwise the layout shows it at the top.
    pub(crate) fn take_failure(&self) -> Option<&Error> {
        let was_shown = self.is_failure_shown.swap(true, Ordering::Relaxed);
        if was_shown { None } else { self.failure() }
    }
}

pub(crate) fn no_such(noun: &str, name: &str) -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        "not_found",
        format!("There is no {noun} '{name}' now"),
    )
}
