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
mod sign_in;
mod submissions;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodFilter, get, on, post};

use self::action::{Answer, Next};
use self::form::Form;
use self::link::Link;
use self::page_request::PageRequest;
use self::routes::{ROUTES, Route};
use self::session::{Login, Session, Sessions};
pub(super) use self::sign_in::POSTED_TOKEN;
use self::submissions::{Claim, Submission};
use self::view::layout::{self, LOG_IN, LOG_OUT};
use super::cluster::traffic;
use super::http::server::Peer;
use super::{Error, ManagementState, RequestContext, Result};
use crate::auth::{LoginAttempt, Proof};

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'self'; \
    frame-ancestors 'none'";
/// A password may be a token.
const MAX_LOGIN_BYTES: u64 = 64 * 1024;
/// The script sets this header when it fetches a page again to keep its figures current.
const REFRESH_HEADER: &str = "x-lepus-refresh";
/// The parameter that names the posted form whose answer a page is to show.
const ANSWER: &str = "answer";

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
    let sign_in = &state.config().api.sign_in;
    if !sign_in.clients.is_empty() {
        let console = console.clone();
        let handler = move |request| async move { console.serve_sign_in(request).await };
        router = router
            .route(&format!("/{}", sign_in::START), get(handler.clone()))
            .route(&format!("/{}", sign_in::CALLBACK), get(handler.clone()));
        if sign_in.takes_posted_tokens() {
            router = router.route(&format!("/{POSTED_TOKEN}"), post(handler));
        }
    }
    router
}

fn peer_of(head: &Parts) -> Peer {
    let peer = head.extensions.get();
    *peer.expect("the server names the peer of every request")
}

fn with_security_headers(mut response: Response) -> Response {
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

impl Console {
    async fn serve(&self, route: &'static Route, request: Request) -> Response {
        let (head, body) = request.into_parts();
        with_security_headers(self.respond(route, &head, body).await)
    }

    async fn serve_sign_in(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let result = match head.uri.path().trim_start_matches('/') {
            sign_in::START => self.start_sign_in(&head).await,
            sign_in::CALLBACK => self.finish_sign_in(&head).await,
            _ => self.take_posted_token(&head, body).await,
        };
        with_security_headers(result.unwrap_or_else(|error| self.refuse_login("", "", &error)))
    }

    async fn respond(&self, route: &'static Route, head: &Parts, body: Body) -> Response {
        let catalog = self.state.node_state.catalog.snapshot();
        let is_post = head.method == Method::POST;

        // Without a session every page is a login form, so a shared link leads to its own page.
        let resumed = self
            .sessions
            .resume(&head.headers, peer_of(head), &self.state, &catalog);
        let Some((session, caller)) = resumed.await else {
            let here = format!("{}?{}", route.path, head.uri.query().unwrap_or_default());
            let here = here.trim_end_matches('?');
            return if is_post {
                self.log_in(here, head, body).await
            } else {
                layout::login(&self.state.config().api, here, "", None).into_response()
            };
        };

        let link = Link::parse(route.path, head.uri.query().unwrap_or_default());
        let answered = link.get(ANSWER).parse().ok();
        let mut request = PageRequest::new(
            RequestContext::new(self.state.clone(), catalog, caller, peer_of(head)),
            link.with(ANSWER, ""),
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
        request.submission = answered.and_then(|id| session.submissions.finished(id));
        traffic::refresh(&self.state).await;
        route.render(&request, notice).await
    }

    /// Handles a POST without a session. It is a login, or a form whose session has ended.
    async fn log_in(&self, here: &str, head: &Parts, body: Body) -> Response {
        let form = Form::read(head, body, MAX_LOGIN_BYTES).await;
        let form = form.unwrap_or_default();
        match self.open_with_password(&form, head).await {
            Ok(cookie) => ([(header::SET_COOKIE, cookie)], self.redirect(here)).into_response(),
            Err(error) if form.get("action") == LOG_IN => {
                self.refuse_login(here, form.get("user"), &error)
            }
            Err(error) => self.refuse_login(here, "", &error),
        }
    }

    /// Returns the value of `Set-Cookie`.
    async fn open_with_password(&self, form: &Form, head: &Parts) -> Result<String> {
        if form.get("action") != LOG_IN {
            return Err(Error::not_authorized(
                "Your session has ended, so nothing was done. Log in and try again",
            ));
        }
        if !self.state.config().api.sign_in.console_takes_passwords {
            return Err(Error::not_authorized("Login with a password is disabled"));
        }
        let peer = peer_of(head);
        let attempt = LoginAttempt {
            user: form.get("user").into(),
            proof: Proof::Password(form.get("password").as_bytes().into()),
            address: peer.address(),
        };
        let login = Login::check(attempt, None, &self.state).await?;
        self.sessions.open(login, head)
    }

    /// `here` is the page that a login would lead to.
    fn refuse_login(&self, here: &str, user: &str, error: &Error) -> Response {
        let page = layout::login(&self.state.config().api, here, user, Some(error));
        (StatusCode::FORBIDDEN, page).into_response()
    }

    async fn log_out(&self, session: &Session, head: &Parts) -> Response {
        let cookie = [(header::SET_COOKIE, self.sessions.close(&head.headers))];
        let provider_url = match session.provider().await {
            Some(provider) => provider.end_session_url(&self.state).await,
            None => None,
        };
        match provider_url {
            // The content security policy lets no form be redirected to another site.
            Some(url) => {
                let refresh = [(header::REFRESH, format!("0; url={url}"))];
                let page = layout::login(&self.state.config().api, "", "", None);
                (cookie, refresh, page).into_response()
            }
            None => (cookie, self.redirect("")).into_response(),
        }
    }

    /// Handles a POST within a session. A success redirects, so that a reload asks for no
    /// second POST.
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
            return Ok(self.log_out(session, head).await);
        }

        let action = actions::named(form.get("action"))?;
        let checked = match form.check_size(request.config().api.max_body_bytes) {
            Ok(()) => action.question(request, &form).await,
            Err(error) => Err(error),
        };
        let submission = match checked {
            Ok(Some(question)) => {
                return Ok(layout::confirmation(request, action, &question, &form));
            }
            Ok(None) => match session
                .submissions
                .perform_once(action, request, form)
                .await
            {
                Claim::Latest(submission) => submission,
                Claim::Earlier => {
                    session.leave_notice(
                        "That form had been sent before, so nothing was done again.".into(),
                    );
                    return Ok(self.redirect(&request.here().to_string()));
                }
            },
            Err(error) => Arc::new(Submission::refused(action, form, error)),
        };
        let Ok(answer) = &submission.result else {
            request.submission = Some(submission);
            return Ok(route.render(request, None).await);
        };
        let destination = match (answer, action.next) {
            (Answer::GoTo(link), _) => link.to_string(),
            (_, Next::Reload) => request.here().to_string(),
            (_, Next::GoTo(template)) => submission.form.fill_link(template),
            (_, Next::ShowAnswer) => request.here().with(ANSWER, submission.id).to_string(),
        };
        session.leave_notice(match answer {
            Answer::Notice(text) => text.clone(),
            _ => submission.form.fill_text(action.notice),
        });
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
