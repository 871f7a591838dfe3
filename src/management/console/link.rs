//! Links between pages.
//!
//! Names go in the query and never in the path, where a browser would resolve a queue called `..`.

use std::fmt;

use maud::{Markup, Render, html};
use url::form_urlencoded;

use crate::management::operations::exchanges::DEFAULT_EXCHANGE_ALIAS;

/// A URL relative to the console's root.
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
        let pairs = form_urlencoded::parse(query.as_bytes());
        Self {
            path: path.into(),
            query: pairs.into_owned().collect(),
        }
    }

    /// The page at `path` about an object that is in no vhost.
    pub(crate) fn named(path: &str, name: &str) -> Self {
        Self::to(path).with("name", name)
    }

    /// The page at `path` about an object in a vhost.
    pub(crate) fn within(path: &str, vhost: &str, name: &str) -> Self {
        Self::to(path).with("vhost", vhost).with("name", name)
    }

    pub(crate) fn queue(vhost: &str, name: &str) -> Self {
        Self::within("queue", vhost, name)
    }

    pub(crate) fn exchange(vhost: &str, name: &str) -> Self {
        Self::within("exchange", vhost, exchange_label(name))
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// A parameter of the query. Empty if it is absent.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.query
            .iter()
            .find(|(known, _)| known == name)
            .map_or("", |(_, value)| value)
    }

    /// Sets a parameter of the query. An empty value removes it.
    #[must_use]
    pub(crate) fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.query.retain(|(known, _)| known != name);
        let value = value.to_string();
        if !value.is_empty() {
            self.query.push((name.into(), value));
        }
        self
    }

    pub(crate) fn labelled(&self, text: &str) -> Markup {
        html! { a href=(self) { (text) } }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path = if self.path.is_empty() {
            "./"
        } else {
            &self.path
        };
        if self.query.is_empty() {
            return formatter.write_str(path);
        }
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&self.query)
            .finish();
        write!(formatter, "{path}?{query}")
    }
}

impl Render for Link {
    fn render_to(&self, buffer: &mut String) {
        self.to_string().render_to(buffer);
    }
}

/// What pages and links call an exchange: its name, or an alias for the default exchange.
pub(crate) fn exchange_label(name: &str) -> &str {
    if name.is_empty() {
        DEFAULT_EXCHANGE_ALIAS
    } else {
        name
    }
}
