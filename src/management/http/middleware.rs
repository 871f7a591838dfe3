//! What holds for every request to the management port, whichever route answers it: the path prefix, CORS, response
//! headers, and the refusal of requests that another site made a browser send.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::config;
use crate::management::Error;

/// `routes` under the configured prefix, with all of the above.
pub(crate) fn public(routes: Router, settings: &config::Api) -> Router {
    let prefixed = match settings.path_prefix.as_str() {
        "" => routes,
        prefix => Router::new().nest(prefix, routes),
    };
    let guarded = forgiving(prefixed).layer(middleware::from_fn_with_state(
        Arc::new(settings.clone()),
        guard,
    ));
    if settings.cors_origins.is_empty() {
        guarded
    } else {
        guarded.layer(cors(settings))
    }
}

/// Takes the paths that RabbitMQ takes, and answers any other with JSON.
pub(crate) fn forgiving(routes: Router) -> Router {
    let routes = routes.fallback(async || Error::not_found());
    // A layer of the router itself would run after the route has been chosen.
    Router::new()
        .fallback_service(routes)
        .layer(middleware::map_request(async |mut request: Request| {
            let uri = request.uri();
            if let Some(path) = tidy(uri.path())
                && let Ok(tidied) = format!("{path}?{}", uri.query().unwrap_or_default()).parse()
            {
                *request.uri_mut() = tidied;
            }
            request
        }))
}

/// A slash at the end means nothing, and an empty name between two is the default exchange.
fn tidy(path: &str) -> Option<String> {
    let trimmed = path
        .strip_suffix('/')
        .filter(|trimmed| !trimmed.is_empty())
        .unwrap_or(path);
    let named = match trimmed.split_once("/api/exchanges/") {
        Some((before, after)) => format!(
            "{before}/api/exchanges/{}",
            after.replacen("//", "/amq.default/", 1)
        ),
        None => trimmed.into(),
    };
    (named != path).then_some(named)
}

async fn guard(State(settings): State<Arc<config::Api>>, request: Request, next: Next) -> Response {
    let mut response = match is_forged(request.method(), request.headers(), &settings.cors_origins)
    {
        true => Error::forbidden(
            "the request comes from another site; see management.cors.allow_origins",
        )
        .into_response(),
        false => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers
        .entry(header::CACHE_CONTROL)
        .or_insert(HeaderValue::from_static("no-store"));
    headers
        .entry(header::CONTENT_SECURITY_POLICY)
        .or_insert(HeaderValue::from_static(
            "default-src 'none'; frame-ancestors 'none'",
        ));
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    if let Some(policy) = settings
        .hsts_policy
        .as_ref()
        .and_then(|policy| policy.parse().ok())
    {
        headers.insert(header::STRICT_TRANSPORT_SECURITY, policy);
    }
    response
}

/// A browser adds remembered credentials to a request that any page makes, but it also says where that page is from.
/// Other clients send neither header.
fn is_forged(method: &Method, headers: &HeaderMap, allowed_origins: &[String]) -> bool {
    let text = |name: &str| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let is_foreign = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin
            .split_once("://")
            .is_none_or(|(_, host)| Some(host) != text("host")),
        (None, None) => false,
    };
    // Under `*`, only what needs a preflight is let in, since that keeps remembered credentials out of it.
    let needs_preflight = method != Method::POST
        || text("content-type").is_some_and(|kind| kind.starts_with("application/json"));
    let allows = |allowed: &String| {
        Some(allowed.as_str()) == text("origin") || allowed == "*" && needs_preflight
    };
    is_foreign && !method.is_safe() && !allowed_origins.iter().any(allows)
}

fn cors(settings: &config::Api) -> CorsLayer {
    let layer = CorsLayer::new()
        .allow_methods([
            Method::GET,
            Method::HEAD,
            Method::PUT,
            Method::POST,
            Method::DELETE,
        ])
        .allow_headers([
            header::AUTHORIZATION,
            header::CONTENT_TYPE,
            HeaderName::from_static("x-reason"),
        ])
        .expose_headers([header::LOCATION])
        .max_age(settings.cors_max_age);
    if settings.cors_origins.iter().any(|origin| origin == "*") {
        return layer.allow_origin(AllowOrigin::any());
    }
    let origins = settings
        .cors_origins
        .iter()
        .filter_map(|origin| origin.parse().ok());
    layer
        .allow_origin(AllowOrigin::list(origins))
        .allow_credentials(true)
}
