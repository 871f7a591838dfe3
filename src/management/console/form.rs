//! The fields that a browser posted from a form.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::request::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};
use url::form_urlencoded;

use crate::definitions::json::Object;
use crate::management::http::body;
use crate::management::{Error, Result};

const MAX_FIELDS: usize = 64;
/// The hidden field that carries a file, in base64, from its preview to its import.
pub(crate) const PREVIEWED_FILE: &str = "previewed";
/// The hidden field that differs each time a form is rendered.
pub(crate) const ONCE: &str = "once";
/// The hidden field with what a page showed of an object, so that a change made since is noticed.
pub(crate) const SEEN: &str = "seen";

/// A field that is absent and one that is empty are the same. A browser leaves out a checkbox that
/// is not checked.
#[derive(Default)]
pub(crate) struct Form {
    fields: BTreeMap<String, String>,
    /// The content of the field named `file`.
    pub(crate) file: Bytes,
}

impl Form {
    pub(crate) async fn read(head: &Parts, body: Body, max_bytes: u64) -> Result<Self> {
        let bytes = body::read(body, max_bytes).await?;
        let mut form = Self::default();
        let Some(mut parts) = body::multipart(&head.headers, &bytes).await? else {
            for (name, value) in form_urlencoded::parse(&bytes) {
                form.add(&name, &value)?;
            }
            return Ok(form);
        };
        while let Some(part) = parts.next_field().await? {
            let name = part.name().unwrap_or_default().to_owned();
            let content = part.bytes().await?;
            if name == "file" {
                form.file = content;
            } else {
                form.add(&name, &String::from_utf8_lossy(&content))?;
            }
        }
        Ok(form)
    }

    /// Holds each field to the limit on the API's bodies. A previewed file is checked once it is
    /// decoded.
    pub(crate) fn check_size(&self, max_bytes: u64) -> Result<()> {
        for (name, value) in &self.fields {
            if name != PREVIEWED_FILE {
                body::check_size(value.as_bytes(), max_bytes)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, value: &str) -> Result<()> {
        if self.fields.len() >= MAX_FIELDS {
            return Err(Error::bad_request(format!(
                "a form may have at most {MAX_FIELDS} fields"
            )));
        }
        // A browser sends every line break as CR LF, whatever was typed.
        self.fields.insert(name.into(), value.replace("\r\n", "\n"));
        Ok(())
    }

    /// It is the same for two posts only if they are of one rendering, filled in alike.
    pub(super) fn id(&self) -> u64 {
        if !self.has(ONCE) {
            return fastrand::u64(..);
        }
        foldhash::quality::FixedState::default().hash_one((&self.fields, &self.file))
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.fields.remove(name);
    }

    /// Fails if the form edits an object that is no longer as its page showed it. `current` is `None`
    /// if the object is gone.
    pub(crate) fn require_unchanged(&self, current: Option<&Value>) -> Result<()> {
        let Some(seen) = self.optional(SEEN) else {
            return Ok(());
        };
        if fingerprint(current.ok_or_else(Error::not_found)?) == seen {
            return Ok(());
        }
        let reason =
            "This has been changed since the page was loaded, so nothing was done. Open it again";
        Err(Error::new(StatusCode::CONFLICT, "conflict", reason))
    }

    pub(crate) fn get(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        !self.get(name).is_empty()
    }

    pub(crate) fn optional(&self, name: &str) -> Option<&str> {
        self.has(name).then(|| self.get(name))
    }

    pub(crate) fn required(&self, name: &str) -> Result<&str> {
        self.optional(name)
            .ok_or_else(|| Error::bad_request(format!("The {name} must not be empty")))
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = (&String, &String)> {
        self.fields.iter()
    }

    /// These fields as JSON strings, even those that are empty.
    pub(crate) fn pick(&self, names: &[&str]) -> Object {
        let fields = names
            .iter()
            .map(|&name| (name.into(), self.get(name).into()));
        Object(fields.collect())
    }

    /// Those of these fields that are filled in, as JSON strings.
    pub(crate) fn pick_filled(&self, names: &[&str]) -> Object {
        let mut fields = self.pick(names);
        fields.0.retain(|name, _| self.has(name));
        fields
    }

    /// These checkboxes as JSON booleans.
    pub(crate) fn pick_checkboxes(&self, names: &[&str]) -> Object {
        let fields = names
            .iter()
            .map(|&name| (name.into(), self.has(name).into()));
        Object(fields.collect())
    }

    /// A field that [`parse_table`] reads.
    pub(crate) fn table(&self, name: &str) -> Result<Map<String, Value>> {
        parse_table(self.get(name)).map_err(|error| error.within(name))
    }

    /// Replaces each `{name}` in `template` with that field.
    pub(crate) fn fill_text(&self, template: &str) -> String {
        self.fill(template, str::to_owned)
    }

    /// Like [`fill_text`](Self::fill_text), but escapes the fields for a URL.
    pub(crate) fn fill_link(&self, template: &str) -> String {
        self.fill(template, |value| {
            utf8_percent_encode(value, NON_ALPHANUMERIC).to_string()
        })
    }

    fn fill(&self, template: &str, escape: fn(&str) -> String) -> String {
        let mut filled = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').expect("a template closes its braces");
            filled += before;
            filled += &escape(self.get(name));
            rest = after;
        }
        filled + rest
    }
}

/// A value for the field [`SEEN`].
pub(crate) fn fingerprint(object: &Value) -> String {
    crc32fast::hash(object.to_string().as_bytes()).to_string()
}

/// Parses arguments or headers as people type them: a JSON object, or lines of `name = value`. In
/// such a line, a value that is not valid JSON is taken as a string.
pub(crate) fn parse_table(text: &str) -> Result<Map<String, Value>> {
    if text.trim_start().starts_with('{') {
        return Ok(Object::parse(text.as_bytes())?.0);
    }
    let mut table = Map::new();
    for (number, line) in (1..).zip(text.lines()) {
        if line.trim().is_empty() {
            continue;
        }
        let entry = line.split_once('=');
        let Some((name, value)) = entry.filter(|(name, _)| !name.trim().is_empty()) else {
            return Err(Error::bad_request(format!(
                "line {number} is not of the form name = value"
            )));
        };
        let value = serde_json::from_str(value).unwrap_or_else(|_| value.trim().into());
        table.insert(name.trim().into(), value);
    }
    Ok(table)
}
