//! One request for a page, by someone who is logged in, and the way from there to the API.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode, Uri};
use axum::response::Response;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;

use super::action::Action;
use super::form::Form;
use super::link::Link;
use super::pages::Route;
use crate::management::{Caller, Error, RequestContext, Result};

pub(crate) struct PageRequest {
    actor: RequestContext,
    pub(crate) api: Api,
    pub(crate) route: &'static Route,
    here: Link,
    pub(crate) form_token: String,
    submission: Option<Submission>,
}

/// The API, as one caller.
#[derive(Clone)]
pub(crate) struct Api {
    router: Router,
    caller: Caller,
}

/// A form that was sent, and what came of it.
pub(crate) struct Submission {
    action: &'static Action,
    pub(crate) form: Form,
    pub(crate) outcome: Result<Value>,
    is_shown: AtomicBool,
}

impl Deref for PageRequest {
    type Target = RequestContext;

    fn deref(&self) -> &RequestContext {
        &self.actor
    }
}

impl PageRequest {
    pub(crate) fn new(
        actor: RequestContext,
        router: Router,
        route: &'static Route,
        uri: &Uri,
        form_token: String,
    ) -> Self {
        let (api, here) = (
            Api {
                router,
                caller: actor.caller.clone(),
            },
            Link::parse(route.path, uri.query().unwrap_or_default()),
        );
        Self {
            actor,
            api,
            route,
            here,
            form_token,
            submission: None,
        }
    }

    pub(crate) fn here(&self) -> Link {
        self.here.clone()
    }

    /// Empty if it is absent.
    pub(crate) fn query(&self, name: &str) -> &str {
        self.here.get(name)
    }

    /// One object from the API. The parameters `names` of this page fill the template, and the last is its name.
    pub(crate) async fn fetch(&self, noun: &str, template: &str, names: &[&str]) -> Result<Value> {
        let names: Vec<_> = names.iter().map(|name| self.query(name)).collect();
        let found = if names.contains(&"") {
            Err(Error::not_found())
        } else {
            self.api.get(&Link::api(template, &names)).await
        };
        found.map_err(|error| match error.status {
            StatusCode::NOT_FOUND => absent(noun, names.last().unwrap_or(&"")),
            _ => error,
        })
    }

    pub(crate) fn remember(&mut self, action: &'static Action, form: Form, outcome: Result<Value>) {
        self.submission = Some(Submission {
            action,
            form,
            outcome,
            is_shown: false.into(),
        });
    }

    /// What was sent, if it was for this action.
    pub(crate) fn submission(&self, action: &Action) -> Option<&Submission> {
        self.submission
            .as_ref()
            .filter(|submission| submission.action.label == action.label)
    }

    /// The API's answer, if this action has just succeeded.
    pub(crate) fn answer(&self, action: &Action) -> Option<&Value> {
        self.submission(action)?.outcome.as_ref().ok()
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.submission.as_ref()?.outcome.as_ref().err()
    }

    /// Gives the failure once, so that it is shown in its form if the page has that, and else at the top.
    pub(crate) fn take_failure(&self) -> Option<&Error> {
        self.failure().filter(|_| {
            self.submission
                .iter()
                .any(|sent| !sent.is_shown.swap(true, Ordering::Relaxed))
        })
    }
}

impl Api {
    pub(crate) async fn get(&self, link: &Link) -> Result<Value> {
        self.call("GET", &link.to_string(), Vec::new()).await
    }

    /// `Null` if the answer has no body.
    pub(crate) async fn call(&self, method: &str, path: &str, body: Vec<u8>) -> Result<Value> {
        Ok(json_of(self.send(method, path, body).await?).await)
    }

    /// The answer, if it is a success.
    pub(crate) async fn send(&self, method: &str, path: &str, body: Vec<u8>) -> Result<Response> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/{path}"))
            .extension(self.caller.clone());
        let request = request
            .body(Body::from(body))
            .map_err(|why| Error::bad_request(why.to_string()))?;
        let Ok(response) = TowerToHyperService::new(self.router.clone())
            .call(request)
            .await;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(match json_of(response).await["reason"].as_str() {
                None | Some("Not Found") => Error::new(
                    status,
                    "not_found",
                    "That does not exist, or no longer does",
                ),
                Some(reason) => Error::new(status, "refused", reason),
            }),
        }
    }
}

pub(crate) fn absent(noun: &str, name: &str) -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        "not_found",
        format!("There is no {noun} '{name}' now"),
    )
}

async fn json_of(response: Response) -> Value {
    let bytes = axum::body::to_bytes(response.into_body(), usize::MAX)
        .await
        .unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}
