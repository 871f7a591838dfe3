//! Reads the body of a request within the limits on its size and time, and streams that of a long
//! response.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::multipart::MultipartError;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::mpsc;

use crate::management::{Error, Result};

const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 32 * 1024;

/// Refuses a body by its declared length if that is too long, or else as soon as it passes
/// `max_bytes`.
pub(crate) async fn read(body: Body, max_bytes: u64) -> Result<Bytes> {
    if body.size_hint().lower() > max_bytes {
        return Err(too_large(max_bytes));
    }
    let reading = Limited::new(body, max_bytes as usize).collect();
    match tokio::time::timeout(BODY_TIMEOUT, reading).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(why)) if why.is::<LengthLimitError>() => Err(too_large(max_bytes)),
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

/// Holds a part of a console form to the limit on the API's bodies. The form as a whole has a
/// higher one, to leave room for its encoding.
pub(crate) fn check_size(content: &[u8], max_bytes: u64) -> Result<()> {
    if content.len() as u64 > max_bytes {
        return Err(too_large(max_bytes));
    }
    Ok(())
}

fn too_large(max_bytes: u64) -> Error {
    let reason = format!(
        "the body is larger than {max_bytes} bytes, which is management.http.max_body_size"
    );
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
}

/// The parts of a body that [`read`] returned. `None` unless it is `multipart/form-data`.
pub(crate) async fn multipart(headers: &HeaderMap, body: &Bytes) -> Result<Option<Multipart>> {
    let Some(content_type) = headers.get(header::CONTENT_TYPE) else {
        return Ok(None);
    };
    if !content_type.as_bytes().starts_with(b"multipart/form-data") {
        return Ok(None);
    }
    // axum parses only a whole request. Its own size limit is lifted, since `read` applied ours.
    let mut request = Request::new(Body::from(body.clone()));
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, content_type.clone());
    DefaultBodyLimit::disable().apply(&mut request);
    match Multipart::from_request(request, &()).await {
        Ok(parts) => Ok(Some(parts)),
        Err(why) => Err(Error::bad_request(why.body_text())),
    }
}

impl From<MultipartError> for Error {
    fn from(why: MultipartError) -> Self {
        Self::bad_request(why.body_text())
    }
}

/// A response of JSON that is made a piece at a time. The management thread serves other requests
/// between its chunks.
pub(crate) fn streamed_json(
    mut pieces: impl Iterator<Item = Vec<u8>> + Send + 'static,
) -> Response {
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
        // This is all of it, so the response can have a Content-Length.
        Body::from(first)
    } else {
        let chunks = [first].into_iter().chain(std::iter::from_fn(next_chunk));
        Body::from_stream(futures_lite::stream::unfold(chunks, |mut chunks| async {
            tokio::task::yield_now().await;
            let chunk = chunks.next()?;
            Some((Ok::<_, Infallible>(chunk), chunks))
        }))
    };
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// Makes a browser save a response as `definitions.json`.
pub(crate) fn mark_as_definitions_download(response: &mut Response) {
    let attachment = HeaderValue::from_static(r#"attachment; filename="definitions.json""#);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_DISPOSITION, attachment);
}

/// A response that a browser saves as a file, and never shows. `file_name` must need no escaping.
pub(crate) fn download(file_name: &str, content: Vec<u8>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (
            header::CONTENT_DISPOSITION,
            format!(r#"attachment; filename="{file_name}""#),
        ),
    ];
    (headers, content).into_response()
}

/// A response that lasts until the sender of `chunks` is dropped.
pub(crate) fn streamed_bytes(mut chunks: mpsc::Receiver<Vec<u8>>) -> Response {
    let stream = futures_lite::stream::poll_fn(move |task| {
        chunks
            .poll_recv(task)
            .map(|chunk| chunk.map(Ok::<_, Infallible>))
    });
    (
        [(header::CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(stream),
    )
        .into_response()
}
