//! One request to the API, from a caller who has passed the route's rule.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::convert::identity;
use std::ops::Deref;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;

use super::response::{self, Reply};
use crate::definitions::commands::one_of;
use crate::definitions::json::{Object, parse_flag};
use crate::management::access::rule::{Admitted, Claim, Management, Rule};
use crate::management::documents::listing::{Paging, Selection, invalid_paging};
use crate::management::documents::projection::{Columns, Document, Projection};
use crate::management::http::body;
use crate::management::http::server::Peer;
use crate::management::operations::exchanges;
use crate::management::rates::SampleRanges;
use crate::management::{Error, ManagementState, RequestContext, Result};

const MAX_QUERY_BYTES: usize = 8 * 1024;
const DEFAULT_PAGE_SIZE: usize = 100;

/// `R` is the route's rule. A reference to the request coerces to the context that an operation
/// with the same rule takes.
pub(super) struct ApiRequest<R = Management> {
    context: Admitted<R>,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
}

impl<R> Deref for ApiRequest<R> {
    type Target = Admitted<R>;

    fn deref(&self) -> &Admitted<R> {
        &self.context
    }
}

impl<R: Rule> ApiRequest<R> {
    /// Checks the rule first, so that the body of a refused caller is never read.
    pub(super) async fn read(state: Arc<ManagementState>, request: Request) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let peer = *head
            .extensions
            .get::<Peer>()
            .expect("the server names the peer of every request");
        let config = state.config();
        let path = Path::<HashMap<String, String>>::from_request_parts(&mut head, &()).await;
        let claim = Claim::Request {
            peer,
            headers: &head.headers,
            vhost: path
                .as_ref()
                .ok()
                .and_then(|path| Some(path.get("vhost")?.as_str())),
        };
        let context = Admitted::check(state.clone(), claim).await?;
        check_query_length(&head)?;
        let Path(path) = path.map_err(|why| Error::bad_request(why.body_text()))?;
        let Query(query) =
            Query::try_from_uri(&head.uri).map_err(|why| Error::bad_request(why.body_text()))?;
        let body = body::read(body, R::max_body_bytes(config)).await?;
        Ok(Self {
            context,
            headers: head.headers,
            body,
            path,
            query,
        })
    }

    /// A parameter of the path, which the route must have.
    pub(super) fn param(&self, name: &str) -> &str {
        debug_assert!(self.path.contains_key(name), "no {{{name}}} in the route");
        self.optional_param(name).unwrap_or_default()
    }

    /// A parameter that only some of the handler's routes have.
    pub(super) fn optional_param(&self, name: &str) -> Option<&str> {
        self.path.get(name).map(String::as_str)
    }

    /// The parameter `name`, where it names an exchange.
    pub(super) fn exchange_param(&self) -> &str {
        exchanges::resolve_alias(self.param("name"))
    }

    /// The parameter `vhost`, if the caller may enter that vhost. The operation checks this too,
    /// but a handler calls it before it parses the body, so that this refusal comes first.
    pub(super) fn vhost_param(&self) -> Result<&str> {
        let name = self.param("vhost");
        self.vhost(name)?;
        Ok(name)
    }

    pub(super) fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// False if the flag is absent. A value other than true or false is refused, since `dry_run=1`
    /// must not import.
    pub(super) fn query_flag(&self, name: &str) -> Result<bool> {
        let Some(text) = self.query(name) else {
            return Ok(false);
        };
        parse_flag(text).ok_or_else(|| one_of(name, "true or false", text).into())
    }

    /// The query as a JSON object of strings.
    pub(super) fn query_fields(&self) -> Object {
        let pairs = self.query.iter();
        let fields = pairs.map(|(name, value)| (name.clone(), value.as_str().into()));
        Object(fields.collect())
    }

    /// The body as a JSON object. An empty body is an empty object.
    pub(super) fn fields(&self) -> Result<Object> {
        Ok(Object::parse(&self.body)?)
    }

    /// Responds with the columns of one object that the query asks for.
    pub(super) fn show(&self, object: impl Document) -> Reply {
        response::json(object.to_json(self, &self.projection()?))
    }

    /// Responds with a list, filtered, sorted and paged as the query asks.
    pub(super) fn list<T: Document>(&self, items: Vec<T>) -> Reply {
        self.list_borrowed::<T, T>(items, identity)
    }

    /// Like [`list`](Self::list), but calls `to_owned` only on the items that are sent.
    pub(super) fn list_borrowed<T: Document, Item: Borrow<T>>(
        &self,
        items: Vec<Item>,
        to_owned: fn(Item) -> T,
    ) -> Reply {
        let selection = self.selection()?;
        let mut selected = selection.apply::<T, _>(self, items)?;
        let items = std::mem::take(&mut selected.items);
        let items: Vec<T> = items.into_iter().map(to_owned).collect();

        // The documents are built after the handler has returned, as the socket takes them.
        let projection = self.projection()?;
        let context = RequestContext::clone(self);
        let documents = items
            .into_iter()
            .map(move |item| item.to_json(&context, &projection));
        match selection.paging {
            Some(paging) => response::page(paging, &selected, documents),
            None => response::array(documents),
        }
    }

    /// Whether the response is to have this field, which is a statistic.
    pub(super) fn wants_statistic(&self, name: &str) -> Result<bool> {
        Ok(self.projection()?.wants_statistic(name))
    }

    fn projection(&self) -> Result<Projection> {
        Ok(Projection {
            columns: Columns::parse(self.query("columns").unwrap_or_default()),
            with_stats: !self.query_flag("disable_stats")?,
            ranges: SampleRanges::parse(|name| self.query(name), self.node_state().now().wall)?,
        })
    }

    fn selection(&self) -> Result<Selection<'_>> {
        Ok(Selection {
            name: self.query("name").unwrap_or_default(),
            use_regex: self.query_flag("use_regex")?,
            sort: self.query("sort").unwrap_or_default(),
            sort_reverse: self.query_flag("sort_reverse")?,
            paging: self.paging()?,
        })
    }

    /// `page_size` has no effect without `page`.
    fn paging(&self) -> Result<Option<Paging>> {
        let number = |name| {
            let parsed = self.query(name).map(str::parse::<usize>);
            parsed.transpose().map_err(|_| invalid_paging())
        };
        let page = number("page")?;
        let page_size = number("page_size")?.unwrap_or(DEFAULT_PAGE_SIZE);
        Ok(page.map(|page| Paging { page, page_size }))
    }
}

fn check_query_length(head: &Parts) -> Result<()> {
    if head.uri.query().unwrap_or_default().len() > MAX_QUERY_BYTES {
        return Err(Error::bad_request(format!(
            "a query may have at most {MAX_QUERY_BYTES} bytes"
        )));
    }
    Ok(())
}
