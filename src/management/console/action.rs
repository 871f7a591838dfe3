//! How a form becomes a request to the API, and what follows it.

use std::time::Duration;

use serde_json::Value;

use super::form::Form;
use super::page_request::PageRequest;
use crate::management::{Error, RequestContext, Result};

/// How long a page waits for an action that reports its own progress.
const PATIENCE: Duration = Duration::from_millis(500);

/// In each text, `{name}` stands for that field of the form.
pub(crate) struct Action {
    /// On its button. No two actions have the same.
    pub(crate) label: &'static str,
    /// A method, and a path of the API.
    route: &'static str,
    body: Body,
    /// Asked before anything is destroyed.
    question: Option<&'static str>,
    is_harmless: fn(&Form) -> bool,
    runs_long: bool,
    pub(crate) done: &'static str,
    pub(crate) next: Next,
}

type Body = fn(&Form, &RequestContext) -> Result<Vec<u8>>;

/// Where a success leads. A failure always stays with its form.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    Return,
    Go(&'static str),
    /// To the same page, which shows the API's answer.
    Show,
}

impl Action {
    pub(crate) const fn new(label: &'static str, route: &'static str, done: &'static str) -> Self {
        let (body, is_harmless): (Body, fn(&Form) -> bool) = (|_, _| Ok(Vec::new()), |_| false);
        Self {
            label,
            route,
            body,
            question: None,
            is_harmless,
            runs_long: false,
            done,
            next: Next::Return,
        }
    }

    pub(crate) const fn sending(self, body: Body) -> Self {
        Self { body, ..self }
    }

    pub(crate) const fn asking(self, question: &'static str) -> Self {
        Self {
            question: Some(question),
            ..self
        }
    }

    /// The question is not asked if this holds.
    pub(crate) const fn unless(self, is_harmless: fn(&Form) -> bool) -> Self {
        Self {
            is_harmless,
            ..self
        }
    }

    /// It goes on after its page has been sent.
    pub(crate) const fn running_long(self) -> Self {
        Self {
            runs_long: true,
            ..self
        }
    }

    pub(crate) const fn then(self, next: Next) -> Self {
        Self { next, ..self }
    }

    pub(crate) fn destroys(&self) -> bool {
        self.question.is_some()
    }

    /// What must be answered before this form is acted on.
    pub(crate) fn question(&self, form: &Form) -> Option<String> {
        self.question
            .filter(|_| !form.has("confirmed") && !(self.is_harmless)(form))
            .map(|text| form.fill_text(text))
    }

    pub(crate) async fn perform(&self, visit: &PageRequest, form: &Form) -> Result<Value> {
        let (method, template) = self
            .route
            .split_once(' ')
            .expect("a route has a method and a path");
        let (api, path, body) = (
            visit.api.clone(),
            form.fill_link(template)?,
            (self.body)(form, visit)?,
        );
        let call = async move { api.call(method, &path, body).await };
        if !self.runs_long {
            return call.await;
        }
        match tokio::time::timeout(PATIENCE, tokio::spawn(call)).await {
            Ok(ended) => ended.map_err(|_| Error::unavailable("the broker is shutting down"))?,
            Err(_) => Ok(Value::Null),
        }
    }
}
