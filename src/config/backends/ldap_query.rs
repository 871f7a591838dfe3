//! RabbitMQ's language of LDAP queries, which are written as Erlang terms. A query that is not
//! understood stops the start, and so never has to be refused at a login.

use crate::config::erlang_term::Term;
use crate::config::value::Value;

const VARIABLES: &[&str] = &[
    "username",
    "user_dn",
    "ad_domain",
    "ad_user",
    "vhost",
    "resource",
    "name",
    "permission",
    "routing_key",
];

/// Each string in it is a pattern, with variables such as `${vhost}`, unless it names an attribute.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LdapQuery {
    Constant(bool),
    /// Whether there is an object with this DN.
    Exists(String),
    /// Whether the group's attribute holds the user's DN.
    InGroup {
        group: String,
        attribute: String,
    },
    /// The same, also through groups that are members of groups.
    InNestedGroup {
        group: String,
        attribute: String,
        scope: SearchScope,
    },
    /// The query of the first case whose variable has its value.
    For(Vec<Case>),
    Not(Box<LdapQuery>),
    And(Vec<LdapQuery>),
    Or(Vec<LdapQuery>),
    Equals(LdapText, LdapText),
    /// Whether the first text matches the second, which is a regular expression.
    Matches(LdapText, LdapText),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Case {
    pub(crate) variable: String,
    pub(crate) value: String,
    pub(crate) query: LdapQuery,
}

/// What a query compares. An attribute may have any number of values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LdapText {
    Pattern(String),
    Attribute { dn: String, name: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SearchScope {
    /// The base object alone.
    Base,
    OneLevel,
    Subtree,
}

/// `[{TAG, QUERY}, ...]`
pub(super) struct TagQueries(pub(super) Vec<(String, LdapQuery)>);

/// A value with the term that it was read from, on one line.
pub(super) struct Written<T> {
    pub(super) value: T,
    text: String,
}

/// An error says what was expected.
pub(super) trait FromTerm: Sized {
    fn from_term(term: &Term) -> Result<Self, String>;
}

impl<T: FromTerm> Value for Written<T> {
    const VERBATIM: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let term = Term::parse_one(text).ok_or("one Erlang term, with every bracket closed")?;
        Ok(Self {
            value: T::from_term(&term)?,
            text: term.to_string(),
        })
    }

    fn show(&self) -> String {
        self.text.clone()
    }
}

impl LdapQuery {
    pub(super) fn has_nested_group(&self) -> bool {
        match self {
            Self::InNestedGroup { .. } => true,
            Self::For(cases) => cases.iter().any(|case| case.query.has_nested_group()),
            Self::Not(query) => query.has_nested_group(),
            Self::And(queries) | Self::Or(queries) => queries.iter().any(Self::has_nested_group),
            _ => false,
        }
    }
}

impl FromTerm for LdapQuery {
    fn from_term(term: &Term) -> Result<Self, String> {
        let (name, arguments) = named_tuple(term).ok_or_else(|| expected("a query", term))?;
        let query = match (name, arguments) {
            ("constant", [Term::Word(word)]) if word == "true" => Self::Constant(true),
            ("constant", [Term::Word(word)]) if word == "false" => Self::Constant(false),
            ("exists", [dn]) => Self::Exists(text(dn)?),
            ("in_group", [group, rest @ ..]) if rest.len() <= 1 => Self::InGroup {
                group: text(group)?,
                attribute: member_attribute(rest.first())?,
            },
            ("in_group_nested", [group, rest @ ..]) if rest.len() <= 2 => Self::InNestedGroup {
                group: text(group)?,
                attribute: member_attribute(rest.first())?,
                scope: rest.get(1).map_or(Ok(SearchScope::Subtree), scope)?,
            },
            ("for", [cases]) => Self::For(list(cases)?),
            ("not", [query]) => Self::Not(Box::new(Self::from_term(query)?)),
            ("and", [queries]) => Self::And(list(queries)?),
            ("or", [queries]) => Self::Or(list(queries)?),
            ("equals", [one, other]) => {
                Self::Equals(LdapText::from_term(one)?, LdapText::from_term(other)?)
            }
            ("match", [subject, pattern]) => {
                Self::Matches(LdapText::from_term(subject)?, LdapText::from_term(pattern)?)
            }
            _ => return Err(expected("a query", term)),
        };
        Ok(query)
    }
}

impl FromTerm for Case {
    fn from_term(term: &Term) -> Result<Self, String> {
        let Some((variable, [value, query])) = named_tuple(term) else {
            return Err(expected("{VARIABLE, VALUE, QUERY}", term));
        };
        check_variable(variable)?;
        Ok(Self {
            variable: variable.to_owned(),
            value: value
                .as_atom()
                .map_or_else(|| text(value), |atom| Ok(atom.to_owned()))?,
            query: LdapQuery::from_term(query)?,
        })
    }
}

impl FromTerm for LdapText {
    fn from_term(term: &Term) -> Result<Self, String> {
        match named_tuple(term) {
            Some(("string", [pattern])) => text(pattern).map(Self::Pattern),
            Some(("attribute", [dn, name])) => Ok(Self::Attribute {
                dn: text(dn)?,
                name: text(name)?,
            }),
            _ => text(term).map(Self::Pattern),
        }
    }
}

impl FromTerm for TagQueries {
    fn from_term(term: &Term) -> Result<Self, String> {
        let tags = term.as_properties();
        let tags = tags.ok_or_else(|| expected("[{TAG, QUERY}, ...]", term))?;
        let parse = |(tag, query): (&str, _)| Ok((tag.to_owned(), LdapQuery::from_term(query)?));
        tags.into_iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// The name and the other members of `{name, ...}`.
fn named_tuple(term: &Term) -> Option<(&str, &[Term])> {
    let Term::Tuple(members) = term else {
        return None;
    };
    let (name, rest) = members.split_first()?;
    Some((name.as_atom()?, rest))
}

fn list<T: FromTerm>(term: &Term) -> Result<Vec<T>, String> {
    let Term::List(items) = term else {
        return Err(expected("a list", term));
    };
    items.iter().map(T::from_term).collect()
}

fn text(term: &Term) -> Result<String, String> {
    let text = term.as_text().ok_or_else(|| expected("a string", term))?;
    check_variables(text)?;
    Ok(text.to_owned())
}

/// A misspelt variable would never match, and so would grant everything under `not`.
pub(super) fn check_variables(pattern: &str) -> Result<(), String> {
    let references = pattern.split("${").skip(1);
    let mut names = references.filter_map(|rest| rest.split_once('}'));
    names.try_for_each(|(name, _)| check_variable(name))
}

fn check_variable(name: &str) -> Result<(), String> {
    if VARIABLES.contains(&name) {
        return Ok(());
    }
    let known = VARIABLES.join(", ");
    Err(format!(
        "one of the variables {known} where it has {name:.80}"
    ))
}

fn member_attribute(term: Option<&Term>) -> Result<String, String> {
    term.map_or_else(|| Ok("member".to_owned()), text)
}

fn scope(term: &Term) -> Result<SearchScope, String> {
    match term.as_atom() {
        Some("subtree") => Ok(SearchScope::Subtree),
        Some("single_level" | "singlelevel" | "one_level" | "onelevel") => {
            Ok(SearchScope::OneLevel)
        }
        _ => Err(expected("subtree or single_level", term)),
    }
}

fn expected(what: &str, term: &Term) -> String {
    format!("{what} where it has {:.80}", term.to_string())
}
