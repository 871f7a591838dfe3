//! Evaluates a query against the directory.
//!
//! A result is true, false or unknown. It is unknown if the query needs an entry that cannot be
//! seen, or has no case for the question. The negation of unknown is unknown, so a group that is
//! misspelt or hidden never grants anything.

use std::collections::HashSet;
use std::pin::Pin;

use anyhow::bail;
use ldap3_proto::proto::{LdapFilter, LdapSearchResultEntry};

use super::connection::Connection;
use super::variables::Variables;
use crate::catalog::Pattern;
use crate::config::{LdapQuery, LdapText, SearchScope};

/// The most groups that one search for a nested membership visits.
const MAX_GROUPS: usize = 10_000;

type Outcome = anyhow::Result<Option<bool>>;

pub(super) struct Evaluation<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) variables: &'a Variables,
    pub(super) user_dn: &'a str,
    pub(super) group_base: &'a str,
}

impl Evaluation<'_> {
    /// A query nests, so its future is boxed.
    pub(super) fn evaluate<'a>(
        &'a mut self,
        query: &'a LdapQuery,
    ) -> Pin<Box<dyn Future<Output = Outcome> + Send + 'a>> {
        Box::pin(self.evaluate_unboxed(query))
    }

    async fn evaluate_unboxed(&mut self, query: &LdapQuery) -> Outcome {
        match query {
            LdapQuery::Constant(answer) => Ok(Some(*answer)),
            LdapQuery::Exists(dn) => Ok(Some(self.read(dn, None).await?.is_some())),
            LdapQuery::InGroup { group, attribute } => self.is_in_group(group, attribute).await,
            LdapQuery::InNestedGroup {
                group,
                attribute,
                scope,
            } => self.is_in_nested_group(group, attribute, *scope).await,
            LdapQuery::For(cases) => {
                let variables = self.variables;
                let mut cases = cases.iter();
                match cases.find(|case| variables.get(&case.variable) == Some(&case.value)) {
                    Some(case) => self.evaluate(&case.query).await,
                    None => Ok(None),
                }
            }
            LdapQuery::Not(query) => Ok(self.evaluate(query).await?.map(|answer| !answer)),
            LdapQuery::And(queries) => self.until_one_is(false, queries).await,
            LdapQuery::Or(queries) => self.until_one_is(true, queries).await,
            LdapQuery::Equals(one, other) => {
                let ones = self.values(one, Variables::fill).await?;
                let others = self.values(other, Variables::fill).await?;
                Ok(any_pair(&ones, &others, |one, other| one == other))
            }
            LdapQuery::Matches(subject, pattern) => {
                let subjects = self.values(subject, Variables::fill).await?;
                let patterns = self.values(pattern, Variables::fill_regex).await?;
                let patterns = patterns.iter().map(|pattern| Pattern::new(pattern));
                let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
                let mut pairs = patterns.iter().flat_map(|pattern| {
                    let subjects = subjects.iter();
                    subjects.map(|subject| pattern.try_match(subject.as_bytes()))
                });
                if pairs.any(|result| result.is_none()) {
                    bail!("a regular expression has backtracked too often");
                }
                Ok(any_pair(&subjects, &patterns, |subject, pattern| {
                    pattern.matches(subject.as_bytes())
                }))
            }
        }
    }

    /// `decisive` is the result of one query that settles the result of all.
    async fn until_one_is(&mut self, decisive: bool, queries: &[LdapQuery]) -> Outcome {
        let mut result = Some(!decisive);
        for query in queries {
            match self.evaluate(query).await? {
                Some(answer) if answer == decisive => return Ok(Some(decisive)),
                Some(_) => {}
                None => result = None,
            }
        }
        Ok(result)
    }

    /// Unknown if the group cannot be seen, or shows no such attribute at all.
    async fn is_in_group(&mut self, group: &str, attribute: &str) -> Outcome {
        let group = self.variables.fill_dn(group);
        let has_user = LdapFilter::Equality(attribute.to_owned(), self.user_dn.to_owned());
        if self.entry_matches(&group, has_user).await? {
            return Ok(Some(true));
        }
        let has_members = LdapFilter::Present(attribute.to_owned());
        if self.entry_matches(&group, has_members).await? {
            return Ok(Some(false));
        }
        tracing::info!(
            ?group,
            attribute,
            "an LDAP group is missing, or shows no members"
        );
        Ok(None)
    }

    async fn entry_matches(&mut self, dn: &str, filter: LdapFilter) -> anyhow::Result<bool> {
        let search = self.connection.search(dn, SearchScope::Base, filter, None);
        Ok(search.await?.is_some_and(|entries| !entries.is_empty()))
    }

    /// Walks from the user up through the groups that have it, or have one of its groups.
    async fn is_in_nested_group(
        &mut self,
        group: &str,
        attribute: &str,
        scope: SearchScope,
    ) -> Outcome {
        // One DN has many spellings. The directory uses the same one in every result.
        let Some(wanted) = self.read(group, None).await? else {
            return Ok(None);
        };
        let mut seen = HashSet::new();
        let mut members = vec![self.user_dn.to_owned()];
        while let Some(member) = members.pop() {
            let filter = LdapFilter::Equality(attribute.to_owned(), member);
            let search = self.connection.search(self.group_base, scope, filter, None);
            let Some(groups) = search.await? else {
                return Ok(None);
            };
            for group in groups {
                if group.dn.eq_ignore_ascii_case(&wanted.dn) {
                    return Ok(Some(true));
                }
                if seen.insert(group.dn.clone()) {
                    members.push(group.dn);
                }
            }
            if seen.len() > MAX_GROUPS {
                bail!("the user is in more than {MAX_GROUPS} groups");
            }
        }
        Ok(Some(false))
    }

    async fn values(
        &mut self,
        text: &LdapText,
        fill: fn(&Variables, &str) -> String,
    ) -> anyhow::Result<Vec<String>> {
        match text {
            LdapText::Pattern(pattern) => Ok(vec![fill(self.variables, pattern)]),
            LdapText::Attribute { dn, name } => {
                let entry = self.read(dn, Some(name)).await?;
                let attributes = entry.into_iter().flat_map(|entry| entry.attributes);
                let values = attributes.flat_map(|attribute| attribute.vals);
                Ok(values
                    .filter_map(|value| String::from_utf8(value).ok())
                    .collect())
            }
        }
    }

    /// The entry with the DN that `pattern` gives.
    async fn read(
        &mut self,
        pattern: &str,
        attribute: Option<&str>,
    ) -> anyhow::Result<Option<LdapSearchResultEntry>> {
        let dn = self.variables.fill_dn(pattern);
        let any = LdapFilter::Present("objectClass".to_owned());
        let search = self
            .connection
            .search(&dn, SearchScope::Base, any, attribute);
        Ok(search.await?.and_then(|mut entries| entries.pop()))
    }
}

/// Unknown if either side has no value.
fn any_pair<A, B>(ones: &[A], others: &[B], agree: impl Fn(&A, &B) -> bool) -> Option<bool> {
    let agrees_with_any = |one| others.iter().any(|other| agree(one, other));
    (!ones.is_empty() && !others.is_empty()).then(|| ones.iter().any(agrees_with_any))
}
