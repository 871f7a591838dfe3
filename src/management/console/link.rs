//! Links between pages. Names go in the query, since a browser would resolve a queue called `..` in a path.

use std::fmt;

use maud::{Markup, Render, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use url::form_urlencoded;

pub(crate) const DEFAULT_EXCHANGE: &str = "amq.default";

/// Relative to the console's root.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    path: String,
    query: Vec<(String, String)>,
}

impl Link {
    pub(crate) fn to(path: &str) -> Self {
        Self {
            path: path.into(),
            query: Vec::new(),
        }
    }

    pub(crate) fn parse(path: &str, query: &str) -> Self {
        Self {
            path: path.into(),
            query: form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        }
    }

    /// A route of the API. Each `{}` of the template takes one of `names`.
    pub(crate) fn api(template: &str, names: &[&str]) -> Self {
        Self::to(&names.iter().fold(template.to_owned(), |path, name| {
            path.replacen("{}", &escape(name), 1)
        }))
    }

    /// The page at `path` for something in a vhost.
    pub(crate) fn within(path: &str, vhost: &str, name: &str) -> Self {
        Self::to(path).with("vhost", vhost).with("name", name)
    }

    pub(crate) fn queue(vhost: &str, name: &str) -> Self {
        Self::within("queue", vhost, name)
    }

    pub(crate) fn exchange(vhost: &str, name: &str) -> Self {
        Self::within("exchange", vhost, exchange_name(name))
    }

    pub(crate) fn named(path: &str, name: &str) -> Self {
        Self::to(path).with("name", name)
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// Empty if it is absent.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.query
            .iter()
            .find(|(known, _)| known == name)
            .map_or("", |(_, value)| value)
    }

    /// An empty value removes the parameter.
    #[must_use]
    pub(crate) fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.query.retain(|(known, _)| known != name);
        self.query
            .extend(Some((name.into(), value.to_string())).filter(|(_, value)| !value.is_empty()));
        self
    }

    pub(crate) fn labelled(&self, text: &str) -> Markup {
        html! { a href=(self) { (text) } }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.path.is_empty() {
            "./"
        } else {
            &self.path
        })?;
        if self.query.is_empty() {
            return Ok(());
        }
        write!(
            formatter,
            "?{}",
            form_urlencoded::Serializer::new(String::new())
                .extend_pairs(&self.query)
                .finish()
        )
    }
}

impl Render for Link {
    fn render_to(&self, buffer: &mut String) {
        self.to_string().render_to(buffer);
    }
}

/// Escaping even hyphens keeps a user called `without-permissions` from being taken for that route.
pub(crate) fn escape(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

pub(crate) fn exchange_name(name: &str) -> &str {
    if name.is_empty() {
        DEFAULT_EXCHANGE
    } else {
        name
    }
}
