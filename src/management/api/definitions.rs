//! Export and import of definitions.

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{HeaderValue, header};
use serde_json::json;

use super::request::{self, ApiRequest, Reply};
use crate::definitions::json::missing;
use crate::management::{Error, Result, definitions};

pub(crate) async fn export(call: ApiRequest) -> Reply {
    let mut response = request::streamed(definitions::export(&call, call.optional_part("vhost"))?);
    if call.query("download").is_some() {
        let attachment = HeaderValue::from_static(r#"attachment; filename="definitions.json""#);
        response
            .headers_mut()
            .insert(header::CONTENT_DISPOSITION, attachment);
    }
    Ok(response)
}

pub(crate) async fn import(call: ApiRequest) -> Reply {
    let dry_run = call.query_flag("dry_run")? || call.query_flag("dry-run")?;
    let report = call
        .import(&file(&call).await?, call.optional_part("vhost"), dry_run)
        .await?;
    if dry_run || !report.warnings.is_empty() {
        request::json(json!(report))
    } else {
        request::no_content()
    }
}

/// The body, or its part `file` if it is a form.
async fn file(call: &ApiRequest) -> Result<Bytes> {
    let kind = call.headers.get(header::CONTENT_TYPE);
    let Some(kind) = kind.filter(|kind| kind.as_bytes().starts_with(b"multipart/form-data")) else {
        return Ok(call.body.clone());
    };
    let mut request = Request::new(call.body.clone().into());
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, kind.clone());
    DefaultBodyLimit::disable().apply(&mut request);
    let mut form = Multipart::from_request(request, &())
        .await
        .map_err(|why| Error::bad_request(why.body_text()))?;
    while let Some(part) = form
        .next_field()
        .await
        .map_err(|why| Error::bad_request(why.body_text()))?
    {
        if part.name() == Some("file") {
            return part
                .bytes()
                .await
                .map_err(|why| Error::bad_request(why.body_text()));
        }
    }
    Err(missing("file").into())
}
