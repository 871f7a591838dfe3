//! What a browser sent from a form, and the ways to read it.

use std::collections::BTreeMap;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::header;
use axum::http::request::Parts;
use serde_json::{Map, Value};
use url::form_urlencoded;

use super::link::escape;
use crate::definitions::json::Object;
use crate::management::api::request::read_body;
use crate::management::{Error, Result};

const MAX_FIELDS: usize = 64;

#[derive(Default)]
pub(crate) struct Form {
    fields: BTreeMap<String, String>,
    /// The field called `file`.
    pub(crate) file: Bytes,
}

impl Form {
    pub(crate) async fn read(head: &Parts, body: Body, max_bytes: u64) -> Result<Self> {
        let (bytes, mut form) = (read_body(body, max_bytes).await?, Self::default());
        let kind = head.headers.get(header::CONTENT_TYPE);
        let Some(kind) = kind.filter(|kind| kind.as_bytes().starts_with(b"multipart/form-data"))
        else {
            return form_urlencoded::parse(&bytes)
                .try_for_each(|(name, value)| form.add(&name, &value))
                .map(|()| form);
        };
        let mut request = Request::new(bytes.into());
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, kind.clone());
        DefaultBodyLimit::disable().apply(&mut request);
        let mut parts = Multipart::from_request(request, &())
            .await
            .map_err(|why| Error::bad_request(why.body_text()))?;
        while let Some(part) = parts
            .next_field()
            .await
            .map_err(|why| Error::bad_request(why.body_text()))?
        {
            let name = part.name().unwrap_or_default().to_owned();
            let bytes = part
                .bytes()
                .await
                .map_err(|why| Error::bad_request(why.body_text()))?;
            if name == "file" {
                form.file = bytes;
            } else {
                form.add(&name, &String::from_utf8_lossy(&bytes))?;
            }
        }
        Ok(form)
    }

    /// A browser sends every line break as CR LF.
    fn add(&mut self, name: &str, value: &str) -> Result<()> {
        if self.fields.len() >= MAX_FIELDS {
            return Err(Error::bad_request(format!(
                "a form may have at most {MAX_FIELDS} fields"
            )));
        }
        self.fields.insert(name.into(), value.replace("\r\n", "\n"));
        Ok(())
    }

    /// Empty if it is absent, as a box that is not ticked is.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        !self.get(name).is_empty()
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = (&String, &String)> {
        self.fields.iter()
    }

    /// These fields, as strings.
    pub(crate) fn pick(&self, names: &[&str]) -> Map<String, Value> {
        names
            .iter()
            .map(|&name| (name.into(), self.get(name).into()))
            .collect()
    }

    /// Those of these fields that were filled in.
    pub(crate) fn pick_given(&self, names: &[&str]) -> Map<String, Value> {
        self.pick(names)
            .into_iter()
            .filter(|(_, value)| value != "")
            .collect()
    }

    pub(crate) fn table(&self, name: &str) -> Result<Map<String, Value>> {
        parse_table(self.get(name)).map_err(|error| error.within(name))
    }

    /// Puts fields in place of `{name}`.
    pub(crate) fn fill_text(&self, template: &str) -> String {
        let parts = template.split(['{', '}']).enumerate();
        parts
            .map(|(index, part)| if index % 2 == 0 { part } else { self.get(part) })
            .collect()
    }

    /// The same for a link, where a field must not be empty. `{/name}` may be, and is a whole segment if it is not.
    pub(crate) fn fill_link(&self, template: &str) -> Result<String> {
        let fill = |(index, part): (usize, &str)| match part.strip_prefix('/') {
            _ if index % 2 == 0 => Ok(part.to_owned()),
            Some(name) if self.has(name) => Ok(format!("/{}", escape(self.get(name)))),
            Some(_) => Ok(String::new()),
            None if self.has(part) => Ok(escape(self.get(part))),
            None => Err(Error::bad_request(format!("The {part} must not be empty"))),
        };
        template.split(['{', '}']).enumerate().map(fill).collect()
    }
}

/// Arguments or headers as people type them: a JSON object, or lines of `name = value`, where a value that is not JSON
/// is a string.
pub(crate) fn parse_table(text: &str) -> Result<Map<String, Value>> {
    if text.trim_start().starts_with('{') {
        return Ok(Object::parse(text.as_bytes())?.0);
    }
    let entry = |(index, line): (usize, &str)| {
        let malformed = || {
            Error::bad_request(format!(
                "line {} is not of the form name = value",
                index + 1
            ))
        };
        let (name, value) = line
            .split_once('=')
            .filter(|(name, _)| !name.trim().is_empty())
            .ok_or_else(malformed)?;
        Ok((
            name.trim().into(),
            serde_json::from_str(value).unwrap_or_else(|_| value.trim().into()),
        ))
    };
    text.lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty())
        .map(entry)
        .collect()
}
