//! Reads the shape of Erlang terms: enough to tell which settings a text has, and the values of the
//! simple ones. Nothing is evaluated, and whatever is not plainly one of the known shapes is
//! [`Term::Other`].

use std::fmt;

const ARROW: &str = "=>";
const MAX_DEPTH: usize = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Term {
    /// A number, or an atom without quotes.
    Word(String),
    /// `'text'`
    QuotedAtom(String),
    /// `"text"`
    String(String),
    /// `<<"text">>`
    Binary(String),
    List(Vec<Term>),
    Tuple(Vec<Term>),
    /// `#{Key => Value}`
    Map(Vec<(Term, Term)>),
    Other,
}

impl Term {
    /// The terms of a text that has them side by side. `None` if a bracket or a quote is not
    /// closed.
    pub(crate) fn parse_all(text: &str) -> Option<Vec<Term>> {
        let mut parser = Parser { rest: text };
        let terms = parser.sequence(0)?;
        parser.rest.is_empty().then_some(terms)
    }

    /// The term of a text that has one, with or without a full stop after it.
    pub(crate) fn parse_one(text: &str) -> Option<Term> {
        let mut terms = Self::parse_all(text)?;
        terms.pop_if(|last| last.as_atom() == Some("."));
        <[Term; 1]>::try_from(terms).ok().map(|[term]| term)
    }

    /// A string or a binary.
    pub(crate) fn as_text(&self) -> Option<&str> {
        match self {
            Self::String(text) | Self::Binary(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn as_atom(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::QuotedAtom(name) => Some(name),
            _ => None,
        }
    }

    /// The members of `[{name, Value}, ...]`.
    pub(crate) fn as_properties(&self) -> Option<Vec<(&str, &Term)>> {
        let Self::List(items) = self else {
            return None;
        };
        let mut properties = Vec::new();
        for item in items {
            let Self::Tuple(pair) = item else {
                return None;
            };
            let [name, value] = &pair[..] else {
                return None;
            };
            properties.push((name.as_atom()?, value));
        }
        Some(properties)
    }
}

/// Writes the term on one line, so that it reads back the same. `?` stands for [`Term::Other`].
impl fmt::Display for Term {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escaped = |text: &str, quote: &str| {
            let text = text.replace('\\', "\\\\").replace('\n', "\\n");
            text.replace(quote, &format!("\\{quote}"))
        };
        let joined = |items: &[Term]| Vec::from_iter(items.iter().map(Term::to_string)).join(", ");
        match self {
            Self::Word(word) => formatter.write_str(word),
            Self::QuotedAtom(name) => write!(formatter, "'{}'", escaped(name, "'")),
            Self::String(text) => write!(formatter, "\"{}\"", escaped(text, "\"")),
            Self::Binary(text) => write!(formatter, "<<\"{}\">>", escaped(text, "\"")),
            Self::List(items) => write!(formatter, "[{}]", joined(items)),
            Self::Tuple(items) => write!(formatter, "{{{}}}", joined(items)),
            Self::Map(pairs) => {
                let pairs = pairs
                    .iter()
                    .map(|(key, value)| format!("{key} {ARROW} {value}"));
                write!(formatter, "#{{{}}}", Vec::from_iter(pairs).join(", "))
            }
            Self::Other => formatter.write_str("?"),
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Reads up to a comma, a closing bracket or the end.
    fn sequence(&mut self, depth: usize) -> Option<Vec<Term>> {
        if depth > MAX_DEPTH {
            return None;
        }
        let mut terms = Vec::new();
        loop {
            self.skip_blanks_and_comments();
            if self.rest.is_empty()
                || self.rest.starts_with([',', ']', '}'])
                || self.rest.starts_with(">>")
            {
                return Some(terms);
            }
            match (terms.last_mut(), self.term(depth)?) {
                // Erlang joins strings that stand side by side.
                (Some(Term::String(first)), Term::String(second)) => first.push_str(&second),
                (_, term) => terms.push(term),
            }
        }
    }

    fn term(&mut self, depth: usize) -> Option<Term> {
        if self.take("[") {
            self.items("]", depth).map(Term::List)
        } else if self.take("{") {
            self.items("}", depth).map(Term::Tuple)
        } else if self.take("#{") {
            self.map(depth)
        } else if self.take(ARROW) {
            Some(Term::Word(ARROW.into()))
        } else if self.take("<<") {
            Some(match &self.items(">>", depth)?[..] {
                [Term::String(text)] => Term::Binary(text.clone()),
                _ => Term::Other,
            })
        } else if self.take("\"") {
            self.quoted('"', Term::String)
        } else if self.take("'") {
            self.quoted('\'', Term::QuotedAtom)
        } else {
            Some(self.word())
        }
    }

    /// Reads what stands between the commas, and the closing bracket.
    fn items(&mut self, close: &str, depth: usize) -> Option<Vec<Term>> {
        let mut items = Vec::new();
        loop {
            let mut parts = self.sequence(depth + 1)?;
            match parts.len() {
                0 => {}
                1 => items.append(&mut parts),
                // A function or an expression.
                _ => items.push(Term::Other),
            }
            if !self.take(",") {
                return self.take(close).then_some(items);
            }
        }
    }

    /// Reads the pairs of a map, and the closing bracket.
    fn map(&mut self, depth: usize) -> Option<Term> {
        let mut pairs = Vec::new();
        let mut is_plain = true;
        loop {
            match <[Term; 3]>::try_from(self.sequence(depth + 1)?) {
                Ok([key, arrow, value]) if arrow.as_atom() == Some(ARROW) => {
                    pairs.push((key, value))
                }
                Err(parts) if parts.is_empty() => {}
                _ => is_plain = false,
            }
            if !self.take(",") {
                let map = if is_plain {
                    Term::Map(pairs)
                } else {
                    Term::Other
                };
                return self.take("}").then_some(map);
            }
        }
    }

    fn quoted(&mut self, quote: char, make: fn(String) -> Term) -> Option<Term> {
        let mut is_escaped = false;
        for (at, letter) in self.rest.char_indices() {
            if letter == quote && !is_escaped {
                let text = &self.rest[..at];
                self.rest = &self.rest[at + 1..];
                return Some(unescape(text).map_or(Term::Other, make));
            }
            is_escaped = letter == '\\' && !is_escaped;
        }
        None
    }

    /// Takes at least one character, so that the parser always moves on.
    fn word(&mut self) -> Term {
        let ends_word = |letter: char| letter.is_whitespace() || "[]{}<>,%\"'".contains(letter);
        let end = self
            .rest
            .char_indices()
            .skip(1)
            .find(|&(_, letter)| ends_word(letter))
            .map_or(self.rest.len(), |(at, _)| at);
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        Term::Word(word.into())
    }

    /// Skips `token` if it comes next, and returns whether it did.
    fn take(&mut self, token: &str) -> bool {
        let rest = self.rest.strip_prefix(token);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn skip_blanks_and_comments(&mut self) {
        loop {
            self.rest = self.rest.trim_start();
            if !self.rest.starts_with('%') {
                return;
            }
            let end = self.rest.find(['\n', '\r']).unwrap_or(self.rest.len());
            self.rest = &self.rest[end..];
        }
    }
}

/// `None` for text that was not UTF-8, or that has a numeric or a rare escape.
fn unescape(text: &str) -> Option<String> {
    let mut plain = String::new();
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        plain.push(match letter {
            char::REPLACEMENT_CHARACTER => return None,
            '\\' => match letters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                's' => ' ',
                other if other.is_ascii_alphanumeric() || other == '^' => return None,
                other => other,
            },
            other => other,
        });
    }
    Some(plain)
}
