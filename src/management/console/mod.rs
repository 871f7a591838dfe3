//! The web console: pages rendered on the server, with a stylesheet and a script that are compiled
//! in.
//!
//! A page reads, and a form changes, through the same [`operations`](super::operations) as the API,
//! as the user who logged in. So the console can do nothing that the API would refuse. All markup
//! must be made with maud, which escapes it.
//!
//! This file handles logins and forms. [`routes`] maps each URL to one of the [`pages`], which are
//! built from the parts in [`view`]. [`actions`] lists what a form can do.

mod action;
mod actions;
mod assets;
mod form;
mod link;
mod menu;
mod page_request;
mod pages;
mod routes;
mod session;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodFilter, on};

use self::action::Next;
use self::form::Form;
use self::link::Link;
use self::page_request::PageRequest;
use self::routes::{ROUTES, Route};
use self::session::{Session, Sessions};
use self::view::layout::{self, LOG_IN, LOG_OUT};
use super::http::server::Peer;
use super::{Caller, Error, ManagementState, RequestContext, Result};

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'self'; \
    frame-ancestors 'none'";
const MAX_LOGIN_BYTES: u64 = 16 * 1024;
/// The script sets this header when it fetches a page again to keep its figures current.
const REFRESH_HEADER: &str = "x-lepus-refresh";

struct Console {
    state: Arc<ManagementState>,
    sessions: Sessions,
}

pub(crate) fn router(state: &Arc<ManagementState>) -> Router {
    let console = Arc::new(Console {
        state: state.clone(),
        sessions: Sessions::new(&state.config().api),
    });
    let mut router = assets::router();
    for route in &ROUTES {
        let console = console.clone();
        let handler = move |request| async move { console.serve(route, request).await };
        let methods = MethodFilter::GET.or(MethodFilter::POST);
        router = router.route(&format!("/{}", route.path), on(methods, handler));
    }
    router
}

impl Console {
    async fn serve(&self, route: &'static Route, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let mut response = self.respond(route, &head, body).await;
        let headers = response.headers_mut();
        headers.insert(
            header::CONTENT_SECURITY_POLICY,
            HeaderValue::from_static(SECURITY_POLICY),
        );
        headers.insert(
            header::REFERRER_POLICY,
            HeaderValue::from_static("same-origin"),
        );
        response
    }

    async fn respond(&self, route: &'static Route, head: &Parts, body: Body) -> Response {
        let peer = *head
            .extensions
            .get::<Peer>()
            .expect("the server names the peer of every request");
        let catalog = self.state.node_state.catalog.snapshot();
        let auth = &self.state.config().auth;
        let is_post = head.method == Method::POST;

        // Without a session every page is a login form, so a shared link leads to its own page.
        let Some((session, caller)) = self.sessions.resume(&head.headers, &catalog, auth, peer)
        else {
            return if is_post {
                self.log_in(route, peer, head, body).await
            } else {
                layout::login(self.prefix(), "", None).into_response()
            };
        };

        let mut request = PageRequest::new(
            RequestContext::new(self.state.clone(), catalog, caller),
            Link::parse(route.path, head.uri.query().unwrap_or_default()),
            route.section,
            session.form_token.clone(),
        );
        if is_post {
            let result = self.submit(route, &mut request, &session, head, body).await;
            return result.unwrap_or_else(|error| layout::failure(&request, &error));
        }
        // A refresh by the script must leave the notice for the page that the user loads.
        let notice = if head.headers.contains_key(REFRESH_HEADER) {
            None
        } else {
            session.take_notice()
        };
        route.render(&request, notice).await
    }

    /// Handles a POST without a session. It is a login, or a form whose session has ended.
    async fn log_in(&self, route: &Route, peer: Peer, head: &Parts, body: Body) -> Response {
        let form = Form::read(head, body, MAX_LOGIN_BYTES).await;
        let form = form.unwrap_or_default();
        if form.get("action") != LOG_IN {
            let error = Error::not_authorized(
                "Your session has ended, so nothing was done. Log in and try again",
            );
            return self.refuse_login("", &error);
        }
        let user = form.get("user");
        let password = form.get("password").as_bytes();
        let catalog = self.state.node_state.catalog.snapshot();
        let cookie = Caller::log_in(&catalog, &self.state.config().auth, peer, user, password)
            .and_then(|caller| self.sessions.open(&caller, peer, &head.headers));
        match cookie {
            Ok(cookie) => {
                let here = format!("{}?{}", route.path, head.uri.query().unwrap_or_default());
                let redirect = self.redirect(here.trim_end_matches('?'));
                ([(header::SET_COOKIE, cookie)], redirect).into_response()
            }
            Err(error) => self.refuse_login(user, &error),
        }
    }

    fn refuse_login(&self, user: &str, error: &Error) -> Response {
        let page = layout::login(self.prefix(), user, Some(error));
        (StatusCode::FORBIDDEN, page).into_response()
    }

    /// Handles a POST within a session. A success usually redirects, so that reloading the page
    /// does not repeat the action.
    async fn submit(
        &self,
        route: &Route,
        request: &mut PageRequest,
        session: &Session,
        head: &Parts,
        body: Body,
    ) -> Result<Response> {
        // A definitions file comes back from its preview in base64, and so larger than it was.
        let max_bytes = request.config().api.max_body_bytes.saturating_mul(2);
        let form = Form::read(head, body, max_bytes).await?;
        if form.get("action") == LOG_IN {
            // Another tab has logged in since this login form was shown.
            return Ok(self.redirect(&request.here().to_string()));
        }
        session.check_form_token(form.get("token"))?;
        if form.get("action") == LOG_OUT {
            let cookie = self.sessions.close(&head.headers);
            return Ok(([(header::SET_COOKIE, cookie)], self.redirect("")).into_response());
        }

        let action = actions::named(form.get("action"))?;
        if let Some(question) = action.question(&form) {
            return Ok(layout::confirmation(request, action, &question, &form));
        }
        let result = match form.check_size(request.config().api.max_body_bytes) {
            Ok(()) => action.perform(request, &form).await,
            Err(error) => Err(error),
        };
        let destination = match action.next {
            Next::Reload if result.is_ok() => request.here().to_string(),
            Next::GoTo(template) if result.is_ok() => form.fill_link(template),
            _ => {
                request.set_submission(action, form, result);
                return Ok(route.render(request, None).await);
            }
        };
        session.leave_notice(form.fill_text(action.notice));
        Ok(self.redirect(&destination))
    }

    fn redirect(&self, link: &str) -> Response {
        let location = format!("{}/{}", self.prefix(), link.trim_start_matches("./"));
        Redirect::to(&location).into_response()
    }

    fn prefix(&self) -> &str {
        &self.state.config().api.path_prefix
    }
}
