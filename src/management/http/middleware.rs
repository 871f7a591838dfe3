//! What applies to every request to the management port, whichever route answers it: the path
//! prefix, CORS, security headers, and the refusal of cross-site request forgeries.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::config;
use crate::management::Error;
use crate::management::console::POSTED_TOKEN;

/// Puts `routes` under the configured prefix, and adds every layer of this module.
pub(crate) fn for_management_port(routes: Router, settings: &config::Api) -> Router {
    let prefixed = match settings.path_prefix.as_str() {
        "" => routes,
        prefix => Router::new().nest(prefix, routes),
    };
    let guarded = with_lenient_paths(prefixed).layer(middleware::from_fn_with_state(
        Arc::new(settings.clone()),
        guard,
    ));
    if settings.cors_origins.is_empty() {
        guarded
    } else {
        guarded.layer(cors(settings))
    }
}

/// Accepts the spellings of a path that RabbitMQ accepts, and answers an unknown path with JSON.
pub(crate) fn with_lenient_paths(routes: Router) -> Router {
    let routes = routes.fallback(async || Error::not_found());
    // A layer runs after its router has chosen a route, so the path is rewritten by an outer
    // router.
    Router::new()
        .fallback_service(routes)
        .layer(middleware::map_request(async |mut request: Request| {
            let uri = request.uri();
            if let Some(path) = normalize_path(uri.path())
                && let Ok(normalized) =
                    format!("{path}?{}", uri.query().unwrap_or_default()).parse()
            {
                *request.uri_mut() = normalized;
            }
            request
        }))
}

/// Drops a trailing slash, and spells an empty exchange name as `amq.default`. `None` if the path
/// needs no change.
fn normalize_path(path: &str) -> Option<String> {
    let trimmed = path
        .strip_suffix('/')
        .filter(|trimmed| !trimmed.is_empty())
        .unwrap_or(path);
    let normalized = match trimmed.split_once("/api/exchanges/") {
        Some((before, after)) => format!(
            "{before}/api/exchanges/{}",
            after.replacen("//", "/amq.default/", 1)
        ),
        None => trimmed.into(),
    };
    (normalized != path).then_some(normalized)
}

async fn guard(State(settings): State<Arc<config::Api>>, request: Request, next: Next) -> Response {
    // A portal on another site signs a browser in by having it post a token.
    let is_sign_in = settings.sign_in.takes_posted_tokens()
        && request.uri().path() == format!("{}/{POSTED_TOKEN}", settings.path_prefix);
    let mut response =
        if !is_sign_in && is_forged(request.method(), request.headers(), &settings.cors_origins) {
            let reason = "the request comes from another site; see management.cors.allow_origins";
            Error::forbidden(reason).into_response()
        } else {
            next.run(request).await
        };
    add_security_headers(response.headers_mut(), &settings);
    response
}

/// A route may have set its own caching and content policy, which are kept.
fn add_security_headers(headers: &mut HeaderMap, settings: &config::Api) {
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
    if let Some(policy) = &settings.hsts_policy
        && let Ok(policy) = policy.parse()
    {
        headers.insert(header::STRICT_TRANSPORT_SECURITY, policy);
    }
}

/// Whether a page of another site, which is not allowed to, made a browser ask for a change. A
/// browser adds remembered credentials to such a request.
fn is_forged(method: &Method, headers: &HeaderMap, allowed_origins: &[String]) -> bool {
    if method.is_safe() || !is_cross_site(headers) {
        return false;
    }
    let origin = header_text(headers, "origin");
    let is_listed = allowed_origins
        .iter()
        .any(|allowed| Some(allowed.as_str()) == origin);

    // `*` admits only requests that need a CORS preflight, because the answer to that keeps the
    // browser from adding credentials. A form's POST is sent without one.
    let allows_any = allowed_origins.iter().any(|allowed| allowed == "*");
    let is_json = header_text(headers, "content-type")
        .is_some_and(|kind| kind.starts_with("application/json"));
    let needs_preflight = method != Method::POST || is_json;

    let is_allowed = is_listed || (allows_any && needs_preflight);
    !is_allowed
}

/// A browser says where the requesting page is from. Other clients send neither header.
fn is_cross_site(headers: &HeaderMap) -> bool {
    if let Some(site) = header_text(headers, "sec-fetch-site") {
        return !matches!(site, "same-origin" | "none");
    }
    let Some(origin) = header_text(headers, "origin") else {
        return false;
    };
    match origin.split_once("://") {
        Some((_scheme, host)) => Some(host) != header_text(headers, "host"),
        None => true,
    }
}

/// A header that is not ASCII counts as present and empty.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let value = headers.get(name)?;
    Some(value.to_str().unwrap_or_default())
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
