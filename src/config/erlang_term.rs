//! Reads the shape of Erlang terms: enough to tell which settings a text has, and the values of the
//! simple ones. Nothing is evaluated, and whatever is not plainly one of the known shapes is
//! [`Term::Other`].

const MAX_DEPTH: usize = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Term {
    /// A number, or an atom without quotes.
    Word(String),
    /// `'text'`. This and the next two hold only text that has no escapes.
    QuotedAtom(String),
    /// `"text"`
    String(String),
    /// `<<"text">>`
    Binary(String),
    List(Vec<Term>),
    Tuple(Vec<Term>),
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
            terms.push(self.term(depth)?);
        }
    }

    fn term(&mut self, depth: usize) -> Option<Term> {
        if self.take("[") {
            self.items("]", depth).map(Term::List)
        } else if self.take("{") {
            self.items("}", depth).map(Term::Tuple)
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
                // A map, a function or an expression.
                _ => items.push(Term::Other),
            }
            if !self.take(",") {
                return self.take(close).then_some(items);
            }
        }
    }

    fn quoted(&mut self, quote: char, make: fn(String) -> Term) -> Option<Term> {
        let mut is_escaped = false;
        for (at, letter) in self.rest.char_indices() {
            if letter == quote && !is_escaped {
                let text = &self.rest[..at];
                self.rest = &self.rest[at + 1..];
                let is_plain = !text.contains(['\\', char::REPLACEMENT_CHARACTER]);
                return Some(if is_plain {
                    make(text.into())
                } else {
                    Term::Other
                });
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
