//! The permissions that a token's scopes give: `PERMISSION:VHOST/NAME` or
//! `PERMISSION:VHOST/NAME/KEY`, in which `*` stands for any text.
//!
//! The value of a variable is plain text. A `*` or a `/` in it never widens a scope.

use std::mem;

use percent_encoding::percent_decode_str;

use super::Permission;
use super::verdicts::{Check, ResourceKind};

/// A scope as the token has it, with every variable but `{vhost}` filled in.
#[derive(Debug)]
pub(super) struct Scope {
    permission: Permission,
    vhost: Template,
    name: Template,
    routing_key: Option<Template>,
}

/// What a token allows in one vhost.
#[derive(Debug)]
pub(super) struct VhostScopes(Vec<VhostScope>);

#[derive(Debug)]
struct VhostScope {
    permission: Permission,
    name: Wildcard,
    /// Without it, no key of a topic exchange is allowed.
    routing_key: Option<Wildcard>,
}

#[derive(Debug)]
struct Template(Vec<Piece>);

#[derive(Debug)]
enum Piece {
    Text(Vec<u8>),
    Star,
    Vhost,
}

/// The texts between the stars. There is at least one.
#[derive(Debug)]
struct Wildcard(Vec<Vec<u8>>);

/// Finds the value of a claim that is a string.
pub(super) type Claims<'a> = &'a dyn Fn(&str) -> Option<&'a str>;

impl Scope {
    /// `None` if `text`, which has lost its prefix, gives no permission.
    pub(super) fn parse(text: &str, claims: Claims) -> Option<Self> {
        let (permission, path) = text.split_once(':')?;
        let permission = match permission {
            "configure" => Permission::Configure,
            "write" => Permission::Write,
            "read" => Permission::Read,
            _ => return None,
        };
        let mut parts = path.split('/').map(|part| Template::parse(part, claims));
        let scope = Self {
            permission,
            vhost: parts.next()?,
            name: parts.next()?,
            routing_key: parts.next(),
        };
        parts.next().is_none().then_some(scope)
    }

    pub(super) fn is_for_vhost(&self, vhost: &str) -> bool {
        self.vhost.in_vhost(vhost).matches(vhost.as_bytes())
    }
}

impl VhostScopes {
    /// `None` if no scope is for that vhost, which is then closed to the token.
    pub(super) fn of(scopes: &[Scope], vhost: &str) -> Option<Self> {
        let scopes = scopes.iter().filter(|scope| scope.is_for_vhost(vhost));
        let scopes = Vec::from_iter(scopes.map(|scope| VhostScope {
            permission: scope.permission,
            name: scope.name.in_vhost(vhost),
            routing_key: scope.routing_key.as_ref().map(|key| key.in_vhost(vhost)),
        }));
        (!scopes.is_empty()).then_some(Self(scopes))
    }

    pub(super) fn allow(&self, check: Check) -> bool {
        self.0.iter().any(|scope| {
            let allows_key = |key: &Wildcard| key.matches(check.routing_key);
            scope.permission == check.permission
                && scope.name.matches(check.name.as_bytes())
                && (check.kind != ResourceKind::Topic
                    || scope.routing_key.as_ref().is_some_and(allows_key))
        })
    }
}

impl Template {
    /// A variable that the token has no claim for stays as it is written.
    fn parse(mut text: &str, claims: Claims) -> Self {
        let mut pieces = Vec::new();
        while let Some(at) = text.find(['*', '{']) {
            pieces.push(Piece::Text(decode(&text[..at])));
            let (mark, rest) = text[at..].split_at(1);
            let variable = rest.split_once('}').and_then(|(name, after)| match name {
                "vhost" => Some((Piece::Vhost, after)),
                _ => Some((Piece::Text(claims(name)?.into()), after)),
            });
            let (piece, after) = match mark {
                "*" => (Piece::Star, rest),
                _ => variable.unwrap_or((Piece::Text(mark.into()), rest)),
            };
            pieces.push(piece);
            text = after;
        }
        pieces.push(Piece::Text(decode(text)));
        Self(pieces)
    }

    fn in_vhost(&self, vhost: &str) -> Wildcard {
        let mut texts = Vec::new();
        let mut current = Vec::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => current.extend(text),
                Piece::Vhost => current.extend(vhost.as_bytes()),
                Piece::Star => texts.push(mem::take(&mut current)),
            }
        }
        texts.push(current);
        Wildcard(texts)
    }
}

/// Whether `subject` matches `pattern`, which has stars and no variables.
pub(super) fn matches_wildcard(pattern: &str, subject: &str) -> bool {
    Wildcard(pattern.split('*').map(decode).collect()).matches(subject.as_bytes())
}

/// As in a form, and in RabbitMQ, `+` stands for a space.
fn decode(text: &str) -> Vec<u8> {
    percent_decode_str(&text.replace('+', " ")).collect()
}

impl Wildcard {
    fn matches(&self, subject: &[u8]) -> bool {
        let [first, middle @ .., last] = &self.0[..] else {
            return self.0[0] == subject;
        };
        let inner = subject.strip_prefix(&first[..]);
        let Some(mut rest) = inner.and_then(|rest| rest.strip_suffix(&last[..])) else {
            return false;
        };
        for text in middle {
            match memchr::memmem::find(rest, text) {
                Some(at) => rest = &rest[at + text.len()..],
                None => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may_read(scope: &str, vhost: &str, queue: &str) -> bool {
        let claims = |name: &str| (name == "sub").then_some("a*/b");
        let scopes = Vec::from_iter(Scope::parse(scope, &claims));
        VhostScopes::of(&scopes, vhost).is_some_and(|scopes| {
            scopes.allow(Check {
                kind: ResourceKind::Queue,
                name: queue,
                permission: Permission::Read,
                routing_key: &[],
            })
        })
    }

    #[test]
    fn stars_match_any_text_and_the_rest_must_not_overlap() {
        assert!(matches_wildcard("a*b*a", "aba") && matches_wildcard("*", ""));
        assert!(!matches_wildcard("ab*ba", "aba") && !matches_wildcard("a", "ab"));
        assert!(matches_wildcard("%2A", "*") && !matches_wildcard("%2A", "x"));
    }

    #[test]
    fn value_of_a_variable_is_plain_text() {
        assert!(may_read("read:*/q-{sub}-*", "/", "q-a*/b-1"));
        assert!(!may_read("read:*/q-{sub}-*", "/", "q-ax/b-1"));
        assert!(may_read("read:*/{vhost}.q", "*", "*.q"));
        assert!(!may_read("read:*/{vhost}.q", "*", "other.q"));
        assert!(may_read("read:*/{absent}", "/", "{absent}"));
    }

    #[test]
    fn scope_with_too_few_or_too_many_parts_gives_nothing() {
        assert!(!may_read("read:*", "/", "q") && !may_read("read:*/*/*/*", "/", "q"));
        assert!(may_read("read:%2F/*/*", "/", "q"));
    }
}
