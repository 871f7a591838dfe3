//! What the button of a form does: the operation that it calls, the question that it asks first,
//! and where it leads.

use std::pin::Pin;

use maud::Markup;

use super::form::Form;
use super::link::Link;
use crate::management::direct_client::Fetched;
use crate::management::operations::definitions::ImportReport;
use crate::management::{Error, RequestContext, Result};

/// In each of its texts, `{name}` stands for that field of the form.
pub(crate) struct Action {
    /// The text of its button. A posted form names its action by this, so it must be unique.
    pub(crate) label: &'static str,
    perform: Perform,
    asks: Asks,
    /// Its button is red.
    pub(crate) is_destructive: bool,
    /// Shown on the next page after a success, unless it is empty.
    pub(crate) notice: &'static str,
    pub(crate) next: Next,
}

type Perform = Step<Answer>;
type Review = Step<Option<Question>>;
type Step<T> = for<'a> fn(
    &'a RequestContext,
    &'a Form,
) -> Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

#[derive(Clone, Copy)]
enum Asks {
    Nothing,
    Always(&'static str),
    /// It looks at the broker to word its question, and may find no need for one.
    After(Review),
}

/// What the user must confirm before an action.
#[derive(Default)]
pub(crate) struct Question {
    pub(crate) text: String,
    pub(crate) details: Markup,
    /// A field that is set in the confirmed form, such as the count that the user has agreed to.
    pub(crate) agreed: Option<(&'static str, String)>,
}

/// What an action that succeeded has for its page to show.
pub(crate) enum Answer {
    Done,
    /// In place of the action's own notice.
    Notice(String),
    GoTo(Link),
    Published {
        is_routed: bool,
    },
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
    /// Redirects to the same page, which then shows the action's [`Answer`].
    ShowAnswer,
}

impl Action {
    pub(crate) const fn new(label: &'static str, perform: Perform) -> Self {
        Self {
            label,
            perform,
            asks: Asks::Nothing,
            is_destructive: false,
            notice: "",
            next: Next::Reload,
        }
    }

    /// For an action that destroys something.
    pub(crate) const fn asking(self, question: &'static str) -> Self {
        let asks = Asks::Always(question);
        Self { asks, ..self }.destructive()
    }

    pub(crate) const fn reviewed_by(self, review: Review) -> Self {
        let asks = Asks::After(review);
        Self { asks, ..self }
    }

    pub(crate) const fn destructive(self) -> Self {
        Self {
            is_destructive: true,
            ..self
        }
    }

    pub(crate) const fn with_notice(self, notice: &'static str) -> Self {
        Self { notice, ..self }
    }

    pub(crate) const fn then(self, next: Next) -> Self {
        Self { next, ..self }
    }

    /// What the user must still confirm before `form` is acted on.
    pub(crate) async fn question(
        &self,
        context: &RequestContext,
        form: &Form,
    ) -> Result<Option<Question>> {
        match self.asks {
            _ if form.has("confirmed") => Ok(None),
            Asks::Nothing => Ok(None),
            Asks::Always(template) => Ok(Some(form.fill_text(template).into())),
            Asks::After(review) => review(context, form).await.map_err(reword_not_found),
        }
    }

    pub(crate) async fn perform(&self, context: &RequestContext, form: &Form) -> Result<Answer> {
        let result = (self.perform)(context, form).await;
        result.map_err(reword_not_found)
    }
}

impl From<String> for Question {
    fn from(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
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
