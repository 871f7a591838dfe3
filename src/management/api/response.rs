//! The shapes of the API's responses.

use std::iter;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::catalog::Outcome;
use crate::definitions::json::comma_separated;
use crate::management::Result;
use crate::management::documents::listing::{Paging, Selected};
use crate::management::http::body;

/// What a handler returns. An error becomes a response too.
pub(super) type Reply = Result<Response>;

pub(super) fn json(value: Value) -> Reply {
    Ok(Json(value).into_response())
}

pub(super) fn no_content() -> Reply {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// 201 if a change made a new object, and otherwise 204.
pub(super) fn changed(outcome: Outcome) -> Reply {
    match outcome {
        Outcome::Created => Ok(StatusCode::CREATED.into_response()),
        _ => no_content(),
    }
}

/// A JSON array. Its items are made as the socket takes them, so it is never in memory whole.
pub(super) fn array(items: impl Iterator<Item = Value> + Send + 'static) -> Reply {
    enclosed("[".into(), items, "]")
}

/// One page of a list, in the envelope that RabbitMQ uses.
pub(super) fn page<Item>(
    paging: Paging,
    selected: &Selected<Item>,
    items: impl ExactSizeIterator<Item = Value> + Send + 'static,
) -> Reply {
    let opening = format!(
        concat!(
            r#"{{"page":{},"page_size":{},"page_count":{},"#,
            r#""total_count":{},"filtered_count":{},"item_count":{},"items":["#
        ),
        paging.page,
        paging.page_size,
        selected.page_count,
        selected.total_count,
        selected.filtered_count,
        items.len(),
    );
    enclosed(opening, items, "]}")
}

fn enclosed(
    opening: String,
    items: impl Iterator<Item = Value> + Send + 'static,
    closing: &str,
) -> Reply {
    let pieces = iter::once(opening.into_bytes())
        .chain(comma_separated(items))
        .chain([closing.as_bytes().to_vec()]);
    Ok(body::streamed_json(pieces))
}
