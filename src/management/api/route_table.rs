//! Builds the API's router. A request reaches a handler only if it passes the handler's rule.

use std::sync::Arc;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use futures_lite::future::Boxed;

use super::request::ApiRequest;
use super::response::Reply;
use crate::management::access::rule::Rule;
use crate::management::{Error, ManagementState};

pub(super) const GET: MethodFilter = MethodFilter::GET;
pub(super) const PUT: MethodFilter = MethodFilter::PUT;
pub(super) const POST: MethodFilter = MethodFilter::POST;
pub(super) const DELETE: MethodFilter = MethodFilter::DELETE;

/// With every route behind this one type, axum's generic code is compiled once and not per route.
type Endpoint = Arc<dyn Fn(Arc<ManagementState>, Request) -> Boxed<Response> + Send + Sync>;

pub(super) struct RouteTable {
    state: Arc<ManagementState>,
    router: Router,
}

impl RouteTable {
    pub(super) fn new(state: Arc<ManagementState>) -> Self {
        Self {
            state,
            router: Router::new(),
        }
    }

    /// Serves each of `paths`, which are relative to `/api/`.
    pub(super) fn add<R, F>(
        &mut self,
        method: MethodFilter,
        paths: &[&str],
        handler: fn(ApiRequest<R>) -> F,
    ) -> &mut Self
    where
        R: Rule,
        F: Future<Output = Reply> + Send + 'static,
    {
        let endpoint: Endpoint =
            Arc::new(move |state, request| Box::pin(serve(state, request, handler)));
        self.add_endpoint(method, paths, endpoint);
        self
    }

    /// Serves a `GET` of `path` to anybody, as RabbitMQ does. It is for probes, which have no login.
    pub(super) fn add_public(
        &mut self,
        path: &str,
        handler: fn(&ManagementState) -> Reply,
    ) -> &mut Self {
        let endpoint: Endpoint =
            Arc::new(move |state, _| Box::pin(async move { handler(&state).into_response() }));
        self.add_endpoint(GET, &[path], endpoint);
        self
    }

    fn add_endpoint(&mut self, method: MethodFilter, paths: &[&str], endpoint: Endpoint) {
        let state = self.state.clone();
        let handler = move |request: Request| endpoint(state.clone(), request);
        for path in paths {
            let router = std::mem::take(&mut self.router);
            self.router = router.route(&format!("/api/{path}"), on(method, handler.clone()));
        }
    }

    pub(super) fn into_router(self) -> Router {
        self.router.method_not_allowed_fallback(async || {
            Error::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this path does not take that method",
            )
        })
    }
}

async fn serve<R, F>(
    state: Arc<ManagementState>,
    request: Request,
    handler: fn(ApiRequest<R>) -> F,
) -> Response
where
    R: Rule,
    F: Future<Output = Reply>,
{
    let has_body = !request.body().is_end_stream();
    let admitted = ApiRequest::read(state, request).await;
    match admitted {
        Ok(request) => handler(request).await.into_response(),
        Err(error) => refusal(error, has_body),
    }
}

/// The response to a request that did not reach its handler.
fn refusal(error: Error, has_body: bool) -> Response {
    let is_unauthorized = error.status == StatusCode::UNAUTHORIZED;
    let mut response = error.into_response();
    let headers = response.headers_mut();
    if is_unauthorized {
        // Some clients send their password only once they have been asked for it.
        let challenge = HeaderValue::from_static(r#"Basic realm="RabbitMQ Management""#);
        headers.insert(header::WWW_AUTHENTICATE, challenge);
    }
    if has_body {
        // hyper may close a connection whose body was not read, so the client must not reuse it.
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
