//! The web console: pages rendered on the server, with a stylesheet and a script that are compiled in.
//!
//! It is a client of the API, called in process as the user who logged in, so it can do nothing that the API refuses.
//! All markup is made by maud, which escapes it.

mod action;
mod actions;
mod assets;
mod chart;
mod drawing;
mod field;
mod form;
mod graph_layout;
mod layout;
mod link;
mod message_view;
mod page_request;
mod pages;
mod session;
mod table;
mod widgets;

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
use self::page_request::PageRequest;
use self::pages::Route;
use self::session::{Session, Sessions};
use super::http::server::Peer;
use super::{Caller, Error, ManagementState, RequestContext, Result};

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'self'; frame-ancestors 'none'";
const MAX_LOGIN_BYTES: u64 = 16 * 1024;
/// The script sets it when it fetches a page again to keep its figures current.
const REFRESH_HEADER: &str = "x-lepus-refresh";

struct Console {
    context: Arc<ManagementState>,
    api: Router,
    sessions: Sessions,
}

/// `api` has the routes under `/api`.
pub(crate) fn router(context: &Arc<ManagementState>, api: Router) -> Router {
    let sessions = Sessions::new(&context.config().api);
    let console = Arc::new(Console {
        context: context.clone(),
        api,
        sessions,
    });
    pages::ROUTES
        .iter()
        .fold(assets::router(), |router, route| {
            let console = console.clone();
            let handler = move |request| async move { console.serve(route, request).await };
            router.route(
                &format!("/{}", route.path),
                on(MethodFilter::GET.or(MethodFilter::POST), handler),
            )
        })
}

impl Console {
    async fn serve(&self, route: &'static Route, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let peer = *head
            .extensions
            .get::<Peer>()
            .expect("the server names the peer of every request");
        let catalog = self.context.node_state.catalog.snapshot();
        let mut response =
            match self
                .sessions
                .resume(&head.headers, &catalog, &self.context.config().auth, peer)
            {
                Some((session, caller)) => {
                    let actor = RequestContext::new(self.context.clone(), catalog, caller);
                    let visit = PageRequest::new(
                        actor,
                        self.api.clone(),
                        route,
                        &head.uri,
                        session.form_token.clone(),
                    );
                    self.attend(visit, &session, &head, body).await
                }
                None if head.method == Method::POST => self.log_in(route, peer, &head, body).await,
                None => layout::login(self.prefix(), "", None).into_response(),
            };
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

    /// Every page is its own login form, so a link that someone was sent leads where it says.
    async fn log_in(&self, route: &Route, peer: Peer, head: &Parts, body: Body) -> Response {
        let form = Form::read(head, body, MAX_LOGIN_BYTES)
            .await
            .unwrap_or_default();
        let (catalog, auth) = (
            self.context.node_state.catalog.snapshot(),
            &self.context.config().auth,
        );
        let caller = match form.get("action") {
            layout::LOG_IN => Caller::log_in(
                &catalog,
                auth,
                peer,
                form.get("user"),
                form.get("password").as_bytes(),
            ),
            _ => Err(Error::not_authorized(
                "Your session has ended, so nothing was done. Log in and try again",
            )),
        };
        match caller.and_then(|caller| self.sessions.open(&caller, peer, &head.headers)) {
            Ok(cookie) => {
                let here = format!("{}?{}", route.path, head.uri.query().unwrap_or_default());
                (
                    [(header::SET_COOKIE, cookie)],
                    self.redirect(here.trim_end_matches('?')),
                )
                    .into_response()
            }
            Err(error) => {
                let user = if form.get("action") == layout::LOG_IN {
                    form.get("user")
                } else {
                    ""
                };
                (
                    StatusCode::FORBIDDEN,
                    layout::login(self.prefix(), user, Some(&error)),
                )
                    .into_response()
            }
        }
    }

    async fn attend(
        &self,
        mut visit: PageRequest,
        session: &Session,
        head: &Parts,
        body: Body,
    ) -> Response {
        if head.method == Method::POST {
            return match self.submit(&mut visit, session, head, body).await {
                Ok(Some(response)) => response,
                Ok(None) => pages::render(&visit, None).await,
                Err(error) => layout::failure(&visit, &error),
            };
        }
        let notice = if head.headers.contains_key(REFRESH_HEADER) {
            None
        } else {
            session.take_notice()
        };
        pages::render(&visit, notice).await
    }

    /// `None` means that the page is to be shown again, with what came of its form.
    async fn submit(
        &self,
        visit: &mut PageRequest,
        session: &Session,
        head: &Parts,
        body: Body,
    ) -> Result<Option<Response>> {
        // A file of definitions comes back from its preview in base64.
        let form = Form::read(
            head,
            body,
            self.context.config().api.max_body_bytes.saturating_mul(2),
        )
        .await?;
        if form.get("action") == layout::LOG_IN {
            return Ok(Some(self.redirect(&visit.here().to_string())));
        }
        session.check_form_token(form.get("token"))?;
        if form.get("action") == layout::LOG_OUT {
            let cookie = self.sessions.close(&head.headers);
            return Ok(Some(
                ([(header::SET_COOKIE, cookie)], self.redirect("")).into_response(),
            ));
        }
        let action = actions::named(form.get("action"))?;
        if let Some(question) = action.question(&form) {
            return Ok(Some(layout::confirmation(visit, action, &question, &form)));
        }
        let outcome = action.perform(visit, &form).await;
        let destination = match action.next {
            Next::Return if outcome.is_ok() => visit.here().to_string(),
            Next::Go(template) if outcome.is_ok() => form.fill_link(template)?,
            _ => {
                visit.remember(action, form, outcome);
                return Ok(None);
            }
        };
        session.leave_notice(form.fill_text(action.done));
        Ok(Some(self.redirect(&destination)))
    }

    fn redirect(&self, link: &str) -> Response {
        Redirect::to(&format!(
            "{}/{}",
            self.prefix(),
            link.trim_start_matches("./")
        ))
        .into_response()
    }

    fn prefix(&self) -> &str {
        &self.context.config().api.path_prefix
    }
}
