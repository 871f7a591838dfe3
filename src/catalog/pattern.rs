//! Regular expressions that users supply. As in RabbitMQ they have PCRE's syntax, are unanchored
//! and work on bytes. None can hold a thread for long.

use std::sync::Arc;

use fancy_regex::{BytesMode, Expr, Regex, RegexBuilder};

use super::precondition_failed;
use crate::base::{Error, pcre};

const MAX_SOURCE_BYTES: usize = 16 * 1024;
const MAX_COMPILED_BYTES: usize = 2 * 1024 * 1024;
const MAX_UNROLLED_ITEMS: usize = 100_000;
const MAX_BACKTRACKS: usize = 100_000;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    source: Arc<str>,
    matcher: Matcher,
}

/// The commonest patterns need no regular expression.
#[derive(Clone, Debug)]
enum Matcher {
    Always,
    OnlyEmpty,
    Regex(Arc<Regex>),
}

impl Pattern {
    pub(crate) fn new(source: &str) -> Result<Self, Error> {
        Self::compile(source, source)
    }

    /// In a permission, an empty pattern matches only the empty name, and so grants nothing.
    pub(super) fn permission(source: &str) -> Result<Self, Error> {
        Self::compile(source, if source.is_empty() { "^$" } else { source })
    }

    /// A permission in which `{username}` and `{vhost}` stand for exactly those names.
    pub(super) fn topic_permission(source: &str, user: &str, vhost: &str) -> Result<Self, Error> {
        check_length(source)?;
        let expand_vhost = |part: &str| part.replace("{vhost}", &fancy_regex::escape(vhost));
        let parts: Vec<_> = source.split("{username}").map(expand_vhost).collect();
        Ok(Self {
            source: source.into(),
            ..Self::permission(&parts.join(&fancy_regex::escape(user)))?
        })
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.source
    }

    /// `None` for the patterns that need no regular expression.
    pub(super) fn syntax_tree(&self) -> Option<Expr> {
        match &self.matcher {
            Matcher::Regex(regex) => parse(regex.as_str()).ok(),
            Matcher::Always | Matcher::OnlyEmpty => None,
        }
    }

    /// A search that backtracks past the limit finds nothing, so it never grants a permission.
    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        self.try_match(text) == Some(true)
    }

    /// `None` if the search backtracks past the limit.
    pub(crate) fn try_match(&self, text: &[u8]) -> Option<bool> {
        match &self.matcher {
            Matcher::Always => Some(true),
            Matcher::OnlyEmpty => Some(text.is_empty()),
            Matcher::Regex(regex) => regex.is_match(text).ok(),
        }
    }

    fn compile(source: &str, expression: &str) -> Result<Self, Error> {
        check_length(expression)?;
        let matcher = match expression {
            "" | ".*" | "^.*" => Matcher::Always,
            "^$" => Matcher::OnlyEmpty,
            _ => compile_pcre(expression)
                .map(|regex| Matcher::Regex(Arc::new(regex)))
                .map_err(|why| {
                    precondition_failed(format!(
                        "'{source}' is not a valid regular expression: {why}"
                    ))
                })?,
        };
        Ok(Self {
            source: source.into(),
            matcher,
        })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

/// The syntax tree of an expression, as the engine reads it.
fn parse(expression: &str) -> Result<Expr, String> {
    const NO_FLAGS: u32 = 0;
    let tree = Expr::parse_tree_with_flags(expression, NO_FLAGS);
    tree.map(|tree| tree.expr).map_err(|why| why.to_string())
}

/// A catalog may hold a pattern that only the engine's own syntax allows, and it must still load.
fn compile_pcre(pattern: &str) -> Result<Regex, String> {
    let translated = pcre::translate(pattern);
    let mode = if translated.is_unicode {
        BytesMode::UnicodeBytes
    } else {
        BytesMode::Ascii
    };
    bounded_regex(&translated.expression, mode).or_else(|_| compile_untranslated(pattern))
}

pub(super) fn compile_untranslated(expression: &str) -> Result<Regex, String> {
    bounded_regex(expression, BytesMode::Ascii)
}

/// Compiles an expression whose cost is bounded.
///
/// The engine limits backtracking. It does not limit the copies that it makes of a group that is
/// called as a subroutine, nor the steps through repeats of something that consumes no text. A few
/// bytes of either could take all memory or time, so both are checked here.
fn bounded_regex(expression: &str, mode: BytesMode) -> Result<Regex, String> {
    let tree = parse(expression)?;
    if tree.has_descendant_or_self(|part| matches!(part, Expr::SubroutineCall(_))) {
        return Err("it calls a group, which is not supported".into());
    }
    if unrolled_items(&tree) > MAX_UNROLLED_ITEMS {
        return Err(format!(
            "its repeats multiply to more than {MAX_UNROLLED_ITEMS} items"
        ));
    }
    RegexBuilder::new(expression)
        .bytes_mode(mode)
        .backtrack_limit(MAX_BACKTRACKS)
        .delegate_size_limit(MAX_COMPILED_BYTES)
        .build()
        .map_err(|why| why.to_string())
}

/// The number of items in an expression, once every counted repeat is written out.
fn unrolled_items(expression: &Expr) -> usize {
    let copies = match *expression {
        Expr::Repeat {
            lo, hi: usize::MAX, ..
        } => lo,
        Expr::Repeat { lo, hi, .. } => lo.max(hi),
        _ => 1,
    };
    let once = expression
        .children_iter()
        .map(unrolled_items)
        .fold(0, usize::saturating_add);
    once.max(1).saturating_mul(copies.max(1))
}

fn check_length(source: &str) -> Result<(), Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(precondition_failed(format!(
            "a pattern may have at most {MAX_SOURCE_BYTES} bytes"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row has a pattern, a name that RabbitMQ 4.2 matches with it, and one that it does not.
    #[test]
    fn pcre_syntax_means_what_it_does_in_rabbitmq() {
        for (source, matched, unmatched) in [
            (r"^[\w-.]+$", "a-b.c", "a,b"),
            (r"^[a-\d]+$", "a-1", "b"),
            (r"^[+--]$", ",", "."),
            ("[[]", "[", "a"),
            ("^[]a]$", "]", "b"),
            ("^[a&&b]$", "&", "c"),
            ("^[[a]]$", "a]", "a"),
            ("^[[:digit:]x]+$", "1x", "y"),
            ("^[é]+$", "é", "e"),
            (r"^\Qa.b\E+$", "a.bb", "axb"),
            (r"^[\Qa-z\E]$", "-", "b"),
            (r"^\pL+$", "ab", "a1"),
            (r"^[\P{Lu}]$", "a", "A"),
            (r"^\141\x62\o{143}\y$", "abcy", "abc"),
            (r"(a)\g1(?<n>b)\k{n}", "aabb", "aab"),
            ("^a{,2}$", "a{,2}", "aa"),
            (r"^\<a\>$", "<a>", "a"),
            (r"\h", " ", "a"),
            ("(*UTF8)^.$", "é", "ab"),
            ("^(?|(a)|(b))$", "b", "c"),
        ] {
            let pattern = Pattern::new(source).unwrap();
            assert!(pattern.matches(matched.as_bytes()), "{source}");
            assert!(!pattern.matches(unmatched.as_bytes()), "{source}");
        }
    }

    #[test]
    fn any_text_translates_without_a_panic() {
        let pieces = Vec::from_iter(r"\\\[]^-{}(?:)QEpPxocgk019,é".chars());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let source = String::from_iter((0..8).map(|_| pieces[random.usize(..pieces.len())]));
            assert!(pcre::translate(&source).expression.len() < 10_000);
        }
    }
}
