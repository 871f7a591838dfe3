//! What the button of a form does: the operation that it calls, the question that it asks first,
//! and where it leads.

use std::pin::Pin;

use super::form::Form;
use crate::management::direct_client::Fetched;
use crate::management::operations::definitions::ImportReport;
use crate::management::{Error, RequestContext, Result};

/// In each of its texts, `{name}` stands for that field of the form.
pub(crate) struct Action {
    /// The text of its button. A posted form names its action by this, so it must be unique.
    pub(crate) label: &'static str,
    perform: Perform,
    /// Asked before an action that destroys something.
    question: Option<&'static str>,
    is_harmless: fn(&Form) -> bool,
    /// Shown on the next page after a success, unless it is empty.
    pub(crate) notice: &'static str,
    pub(crate) next: Next,
}

type Perform = for<'a> fn(
    &'a RequestContext,
    &'a Form,
) -> Pin<Box<dyn Future<Output = Result<Answer>> + Send + 'a>>;

/// What an action that succeeded has for its page to show.
pub(crate) enum Answer {
    Done,
    Published { is_routed: bool },
    Messages(Vec<Fetched>),
    ImportPreview(ImportReport),
}

/// Where a success leads. A failure always shows the same page again, with the form filled in.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    /// Redirects to the same page.
    Reload,
    /// Redirects to a link, in which `{name}` stands for that field of the form.
    GoTo(&'static str),
    /// Shows the same page without a redirect, with the action's [`Answer`].
    ShowAnswer,
}

impl Action {
    pub(crate) const fn new(label: &'static str, perform: Perform) -> Self {
        Self {
            label,
            perform,
            question: None,
            is_harmless: |_| false,
            notice: "",
            next: Next::Reload,
        }
    }

    pub(crate) const fn asking(self, question: &'static str) -> Self {
        Self {
            question: Some(question),
            ..self
        }
    }

    /// Skips the question for a form of which `is_harmless` holds.
    pub(crate) const fn unless(self, is_harmless: fn(&Form) -> bool) -> Self {
        Self {
            is_harmless,
            ..self
        }
    }

    pub(crate) const fn with_notice(self, notice: &'static str) -> Self {
        Self { notice, ..self }
    }

    pub(crate) const fn then(self, next: Next) -> Self {
        Self { next, ..self }
    }

    pub(crate) fn is_destructive(&self) -> bool {
        self.question.is_some()
    }

    /// What the user must still confirm before `form` is acted on.
    pub(crate) fn question(&self, form: &Form) -> Option<String> {
        let question = self.question?;
        if form.has("confirmed") || (self.is_harmless)(form) {
            return None;
        }
        Some(form.fill_text(question))
    }

    pub(crate) async fn perform(&self, context: &RequestContext, form: &Form) -> Result<Answer> {
        let result = (self.perform)(context, form).await;
        result.map_err(reword_not_found)
    }
}

/// Replaces the API's "Not Found", which is worded for tools, with a sentence for people.
pub(crate) fn reword_not_found(error: Error) -> Error {
    if !error.is_bare_not_found() {
        return error;
    }
    Error {
        reason: "That does not exist, or no longer does".into(),
        ..error
    }
}
