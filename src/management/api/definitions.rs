//! Handlers that export and import definitions.

use axum::body::Bytes;
use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::definitions::json::missing;
use crate::management::Result;
use crate::management::access::rule::{Admin, Leased};
use crate::management::http::body;
use crate::management::operations::definitions::{self, ImportMode, OnFault};

pub(super) async fn export(request: ApiRequest<Admin>) -> Reply {
    let file = definitions::export(&request, request.optional_param("vhost"))?;
    let mut response = body::streamed_json(file);
    if request.query("download").is_some() {
        body::mark_as_definitions_download(&mut response);
    }
    Ok(response)
}

/// Responds with 204 as RabbitMQ does, unless there is a report to read.
pub(super) async fn import(request: ApiRequest<Leased<Admin>>) -> Reply {
    let mode = if request.query_flag("dry_run")? || request.query_flag("dry-run")? {
        ImportMode::DryRun
    } else {
        ImportMode::Apply
    };
    let on_fault = if request.query_flag("skip_faults")? {
        OnFault::Skip
    } else {
        OnFault::Fail
    };
    let file = uploaded_file(&request).await?;
    let vhost = request.optional_param("vhost");
    let report = definitions::import(&request, &file, vhost, mode, on_fault).await?;
    if mode == ImportMode::DryRun || !report.warnings.is_empty() {
        response::json(json!(report))
    } else {
        response::no_content()
    }
}

/// The body, or its part named `file` if it is a multipart form.
async fn uploaded_file(request: &ApiRequest<Leased<Admin>>) -> Result<Bytes> {
    let Some(mut parts) = body::multipart(&request.headers, &request.body).await? else {
        return Ok(request.body.clone());
    };
    while let Some(part) = parts.next_field().await? {
        if part.name() == Some("file") {
            return Ok(part.bytes().await?);
        }
    }
    Err(missing("file").into())
}
