//! One request to the API, from a caller who has logged in and has the route's tag, and the ways to answer it.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::convert::{Infallible, identity};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;

use crate::catalog::{Catalog, Command, Outcome, Vhost};
use crate::definitions::json::{Object, joined, parse_flag};
use crate::management::http::server::Peer;
use crate::management::listing::{Page, Selection, invalid_paging};
use crate::management::projection::{Columns, Document};
use crate::management::{Caller, Error, ManagementState, RequestContext, Result, UserTag};

const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_QUERY_BYTES: usize = 8 * 1024;
const CHUNK_BYTES: usize = 32 * 1024;

pub(crate) type Reply = Result<Response>;

pub(crate) struct ApiRequest {
    pub(crate) actor: RequestContext,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
}

impl Deref for ApiRequest {
    type Target = RequestContext;

    fn deref(&self) -> &RequestContext {
        &self.actor
    }
}

impl ApiRequest {
    /// A layer may have put a [`Caller`] among the request's extensions. The body is read only for a known caller.
    pub(super) async fn admit(
        context: Arc<ManagementState>,
        catalog: Arc<Catalog>,
        rank: UserTag,
        request: Request,
    ) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let caller = match (
            head.extensions.get::<Caller>(),
            head.extensions.get::<Peer>(),
        ) {
            (Some(caller), _) => caller.clone(),
            (None, Some(&peer)) => {
                Caller::of_request(&catalog, &context.config().auth, peer, &head.headers)?
            }
            (None, None) => unreachable!("the server names the peer of every request"),
        };
        caller.require(rank)?;
        if head
            .uri
            .query()
            .is_some_and(|query| query.len() > MAX_QUERY_BYTES)
        {
            return Err(Error::bad_request(format!(
                "a query may have at most {MAX_QUERY_BYTES} bytes"
            )));
        }
        let Path(path) = Path::from_request_parts(&mut head, &())
            .await
            .map_err(|why| Error::bad_request(why.body_text()))?;
        let Query(query) =
            Query::try_from_uri(&head.uri).map_err(|why| Error::bad_request(why.body_text()))?;
        let body = read_body(body, context.config().api.max_body_bytes).await?;
        Ok(Self {
            actor: RequestContext::new(context, catalog, caller),
            headers: head.headers,
            body,
            path,
            query,
        })
    }

    /// A part of the path, by its name in the route. Empty if the route has none of that name.
    pub(crate) fn part(&self, name: &str) -> &str {
        self.optional_part(name).unwrap_or_default()
    }

    pub(crate) fn optional_part(&self, name: &str) -> Option<&str> {
        self.path.get(name).map(String::as_str)
    }

    /// A part of the path that names an exchange. The default one goes by `amq.default`.
    pub(crate) fn exchange_part(&self, name: &str) -> &str {
        Some(self.part(name))
            .filter(|name| *name != "amq.default")
            .unwrap_or_default()
    }

    /// The vhost in the path, if the caller may look inside it.
    pub(crate) fn own_vhost(&self) -> Result<&Vhost> {
        self.vhost(self.part("vhost"))
    }

    /// The vhost in the path or, in a route without one, all that the caller may look inside.
    pub(crate) fn scope(&self) -> Result<Vec<&Vhost>> {
        match self.optional_part("vhost") {
            Some(name) => Ok(vec![self.vhost(name)?]),
            None => Ok(self.vhosts().collect()),
        }
    }

    pub(crate) fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// False if it is absent. A value that is neither true nor false is refused: `dry_run=1` must not import.
    pub(crate) fn query_flag(&self, name: &str) -> Result<bool> {
        let parse = |text| {
            parse_flag(text)
                .ok_or_else(|| crate::definitions::commands::one_of(name, "true or false", text))
        };
        Ok(self.query(name).map_or(Ok(false), parse)?)
    }

    pub(crate) fn fields(&self) -> Result<Object> {
        Ok(Object::parse(&self.body)?)
    }

    /// Runs a command, and answers 201 if it made something, 404 if it found nothing to delete, and otherwise 204.
    pub(crate) async fn answer(&self, command: Command) -> Reply {
        match self.run(command).await? {
            Outcome::Created => Ok(StatusCode::CREATED.into_response()),
            Outcome::Absent => Err(Error::not_found()),
            Outcome::Updated | Outcome::Unchanged | Outcome::Deleted => no_content(),
        }
    }

    /// One object, or 404.
    pub(crate) fn show(&self, object: Option<impl Document>) -> Reply {
        let object = object.ok_or_else(Error::not_found)?;
        json(object.to_json(self, &self.columns(), !self.query_flag("disable_stats")?))
    }

    /// A list, or a page of it. It is written as the socket takes it, so a long one is never in memory whole.
    pub(crate) fn list<T: Document>(&self, items: impl IntoIterator<Item = T>) -> Reply {
        self.list_borrowed::<T, T>(Vec::from_iter(items), identity)
    }

    /// The same, where only the items that are shown are worth the cost of `own`.
    pub(crate) fn list_borrowed<T: Document, Item: Borrow<T>>(
        &self,
        items: Vec<Item>,
        own: fn(Item) -> T,
    ) -> Reply {
        let selection = self.selection()?;
        let Page {
            items,
            total_count,
            filtered_count,
            page_count,
        } = selection.select::<T, _>(self, items)?;
        let items: Vec<T> = items.into_iter().map(own).collect();
        let (opening, closing) = match selection.page {
            None => ("[".into(), "]"),
            Some((page, size)) => {
                let counts = format!(
                    r#""total_count":{total_count},"filtered_count":{filtered_count},"item_count":{}"#,
                    items.len()
                );
                (
                    format!(
                        r#"{{"page":{page},"page_size":{size},"page_count":{page_count},{counts},"items":["#
                    ),
                    "]}",
                )
            }
        };
        let (actor, columns, with_stats) = (
            self.actor.clone(),
            self.columns(),
            !self.query_flag("disable_stats")?,
        );
        let documents = items
            .into_iter()
            .map(move |item| item.to_json(&actor, &columns, with_stats));
        Ok(streamed(
            [opening.into_bytes()]
                .into_iter()
                .chain(joined(documents))
                .chain([closing.into()]),
        ))
    }

    fn columns(&self) -> Columns {
        Columns::parse(self.query("columns").unwrap_or_default())
    }

    fn selection(&self) -> Result<Selection<'_>> {
        let number = |name| {
            self.query(name)
                .map(|text| text.parse().map_err(|_| invalid_paging()))
                .transpose()
        };
        Ok(Selection {
            name: self.query("name").unwrap_or_default(),
            use_regex: self.query_flag("use_regex")?,
            sort: self.query("sort").unwrap_or_default(),
            sort_reverse: self.query_flag("sort_reverse")?,
            page: number("page")?.zip(number("page_size")?.or(Some(100))),
        })
    }
}

pub(crate) fn json(value: Value) -> Reply {
    Ok(Json(value).into_response())
}

pub(crate) fn no_content() -> Reply {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// JSON that is made a piece at a time. Other requests are served between the pieces.
pub(crate) fn streamed(mut pieces: impl Iterator<Item = Vec<u8>> + Send + 'static) -> Response {
    let mut next_chunk = move || {
        let mut chunk = pieces.next()?;
        while chunk.len() < CHUNK_BYTES
            && let Some(piece) = pieces.next()
        {
            chunk.extend(piece);
        }
        Some(chunk)
    };
    let first = next_chunk().unwrap_or_default();
    let body = if first.len() < CHUNK_BYTES {
        Body::from(first)
    } else {
        let chunks = [first].into_iter().chain(std::iter::from_fn(next_chunk));
        Body::from_stream(futures_lite::stream::unfold(chunks, |mut chunks| async {
            tokio::task::yield_now().await;
            Some((Ok::<_, Infallible>(chunks.next()?), chunks))
        }))
    };
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// Refuses a body that is too long by its declared length, or else as soon as it has become so.
pub(crate) async fn read_body(body: Body, max_bytes: u64) -> Result<Bytes> {
    let too_large = || {
        let reason = format!(
            "the body is larger than {max_bytes} bytes, which is management.http.max_body_size"
        );
        Error::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
    };
    if hyper::body::Body::size_hint(&body).lower() > max_bytes {
        return Err(too_large());
    }
    match tokio::time::timeout(
        BODY_TIMEOUT,
        Limited::new(body, max_bytes as usize).collect(),
    )
    .await
    {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(why)) if why.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(why)) => Err(Error::bad_request(format!(
            "the body cannot be read: {why}"
        ))),
        Err(_) => Err(Error::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            "the body took too long to arrive",
        )),
    }
}
