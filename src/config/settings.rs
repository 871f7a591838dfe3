//! The keys and values as they were written, from which each section takes its own.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::problem::Origin;
use super::value::{Bare, Limit, Millis, Value};
use super::{Error, Warning};

/// A file that is not a configuration at all would otherwise give an error for each of its lines.
const MAX_ERRORS: usize = 20;

pub(super) struct Entry {
    pub(crate) text: String,
    pub(crate) origin: Origin,
}

/// The state of one reading of the configuration.
///
/// 1. [`insert`](Self::insert) each written key, in rising precedence.
/// 2. Take keys with [`get`](Self::get), [`optional`](Self::optional), [`list`](Self::list) and the
///    like. A key can be taken only once. A bad value is noted as an error and treated as absent,
///    so that one pass finds every problem.
/// 3. Deal with the keys that are left, from [`take_unread`](Self::take_unread).
/// 4. Call [`finish`](Self::finish).
///
/// Taking a key also *records* its value as the one in effect. A section that then decides
/// otherwise corrects that with [`record`](Self::record) or [`unrecord`](Self::unrecord).
#[derive(Default)]
pub(super) struct Settings {
    unread: BTreeMap<String, Entry>,
    /// Where each key was written. It stays here after the key is taken.
    origins: BTreeMap<String, Origin>,
    /// Every key that a section asked for, written or not, to suggest in place of a misspelt one. A
    /// list appears as `key.*`.
    known: BTreeSet<String>,
    /// The value in effect for each key, with secrets hidden.
    effective: BTreeMap<String, String>,
    errors: Vec<Warning>,
    warnings: Vec<Warning>,
}

impl Settings {
    pub(crate) fn insert(&mut self, key: &str, text: &str, origin: Origin) {
        self.origins.insert(key.to_owned(), origin.clone());
        self.unread.insert(
            key.to_owned(),
            Entry {
                text: text.to_owned(),
                origin,
            },
        );
    }

    /// Makes `old`, and each key under it, a second spelling of `new`. Where both are written,
    /// `new` wins.
    pub(crate) fn rename(&mut self, old: &str, new: &str) {
        self.known.insert(old.to_owned());
        for key in self.keys_under(old).into_iter().chain([old.to_owned()]) {
            let Some(entry) = self.unread.remove(&key) else {
                continue;
            };
            let renamed = format!("{new}{}", &key[old.len()..]);
            if self.unread.contains_key(&renamed) {
                self.warn_at(
                    entry.origin,
                    format!("{key} has no effect, as {renamed} is also set"),
                );
            } else {
                self.insert(&renamed, &entry.text, entry.origin);
            }
        }
    }

    /// Whether `key`, or any key under it, is written and not yet taken.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.unread.contains_key(key) || !self.keys_under(key).is_empty()
    }

    /// Takes `key` if its value is the word `word`, which stands in for a value of the key's usual
    /// kind.
    pub(crate) fn take_word(&mut self, key: &str, word: &str) -> bool {
        let matches = self
            .unread
            .get(key)
            .is_some_and(|entry| bare(&entry.text).eq_ignore_ascii_case(word));
        if matches {
            self.unread.remove(key);
            self.record(key, word.to_owned());
        }
        matches
    }

    pub(crate) fn optional<T: Value>(&mut self, key: &str) -> Option<T> {
        self.known.insert(key.to_owned());
        self.take(key)
    }

    /// Takes a text that cannot begin and end with a double quote, and drops those if it does.
    pub(crate) fn optional_bare(&mut self, key: &str) -> Option<String> {
        self.optional(key).map(|Bare(text)| text)
    }

    pub(crate) fn get<T: Value>(&mut self, key: &str, default: T) -> T {
        self.optional(key).unwrap_or_else(|| {
            self.record(key, default.show());
            default
        })
    }

    pub(crate) fn duration(&mut self, key: &str, default_millis: u64) -> Duration {
        Duration::from_millis(self.get(key, Millis(default_millis)).0)
    }

    pub(crate) fn limit(&mut self, key: &str) -> Option<u64> {
        self.get(key, Limit(None)).0
    }

    /// The items `key.LABEL`, numbered ones in order. It is empty for `key = none`, and `None` if
    /// nothing is written.
    pub(crate) fn labelled<T: Value>(&mut self, key: &str) -> Option<Vec<(String, T)>> {
        self.known.insert(format!("{key}.*"));
        let mut keys = self.keys_under(key);
        if self.take_word(key, "none") {
            for item in keys {
                self.unread.remove(&item);
                self.warn(&item, format!("{item} has no effect, as {key} is none"));
            }
            return Some(Vec::new());
        }
        if self.unread.remove(key).is_some() {
            self.fail(key, format!("{key} is a list: give each item a key of its own, such as {key}.1, or write none"));
        }
        let label = |item: &str| unescape(&item[key.len() + 1..]);
        keys.sort_by_cached_key(|item| label(item).parse::<u64>().unwrap_or(u64::MAX));
        let items = keys
            .iter()
            .filter_map(|item| Some((label(item), self.take(item)?)))
            .collect();
        (!keys.is_empty()).then_some(items)
    }

    /// The distinct labels of the keys `key.LABEL.*` as they are written, numbered ones in order.
    pub(crate) fn group_labels(&self, key: &str) -> Vec<String> {
        let mut labels = BTreeSet::new();
        for item in self.keys_under(key) {
            let rest = &item[key.len() + 1..];
            let mut dots = rest.match_indices('.').map(|(at, _)| at);
            if let Some(end) = dots.find(|&at| !rest[..at].ends_with('\\')) {
                labels.insert(rest[..end].to_owned());
            }
        }
        let mut labels = Vec::from_iter(labels);
        labels.sort_by_key(|label| label.parse::<u64>().unwrap_or(u64::MAX));
        labels
    }

    /// The distinct labels of the keys `key.LABEL` and `key.LABEL.*`, numbered ones in order.
    pub(crate) fn first_labels(&mut self, key: &str) -> Vec<String> {
        self.known.insert(format!("{key}.*"));
        let keys = self.keys_under(key);
        let labels = keys
            .iter()
            .filter_map(|item| item[key.len() + 1..].split('.').next());
        let mut labels = Vec::from_iter(labels.map(str::to_owned).collect::<BTreeSet<_>>());
        labels.sort_by_key(|label| label.parse::<u64>().unwrap_or(u64::MAX));
        labels
    }

    pub(crate) fn list<T: Value>(&mut self, key: &str, default: Vec<T>) -> Vec<T> {
        if let Some(items) = self.labelled(key) {
            return items.into_iter().map(|(_, item)| item).collect();
        }
        if !default.is_empty() {
            self.record_list(key, &default);
        }
        default
    }

    /// Notes an error unless `value`, which was read from `key`, is in `range`.
    pub(crate) fn require_within(&mut self, key: &str, value: u64, range: RangeInclusive<u64>) {
        if !range.contains(&value) {
            self.fail(
                key,
                format!(
                    "{key} is {value}, but must be from {} to {}",
                    range.start(),
                    range.end()
                ),
            );
        }
    }

    /// Records the value that is in effect for `key`.
    pub(crate) fn record(&mut self, key: &str, shown: String) {
        self.effective.insert(key.to_owned(), shown);
    }

    pub(crate) fn record_list<T: Value>(&mut self, key: &str, items: &[T]) {
        self.unrecord(key);
        if items.is_empty() {
            self.record(key, "none".to_owned());
        }
        for (index, item) in items.iter().enumerate() {
            self.record(&format!("{key}.{}", index + 1), item.show());
        }
    }

    /// Records that neither `key` nor any key under it is in effect.
    pub(crate) fn unrecord(&mut self, key: &str) {
        self.effective
            .retain(|recorded, _| !is_within(recorded, key));
    }

    /// Drops `key`, and all under it, in favour of a setting of higher precedence.
    pub(crate) fn discard(&mut self, key: &str) {
        self.unread.retain(|written, _| !is_within(written, key));
    }

    /// Takes every key under `family`, with a warning that it has no effect for this reason.
    pub(crate) fn ignore_under(&mut self, family: &str, reason: &str) {
        self.ignore_starting_with(&format!("{family}."), reason);
    }

    pub(crate) fn ignore_starting_with(&mut self, prefix: &str, reason: &str) {
        let ignored = self.unread.extract_if(.., |key, _| key.starts_with(prefix));
        for (key, Entry { origin, .. }) in ignored.collect::<Vec<_>>() {
            self.warn_at(origin, format!("{key} has no effect: {reason}"));
        }
    }

    /// Notes an error if the password under `key` is in the form that RabbitMQ decrypts.
    pub(crate) fn refuse_encrypted(&mut self, key: &str, password: &str) {
        if password.starts_with("encrypted:") {
            let text = format!(
                "{key} cannot be honoured: Lepus does not decrypt values. Give it in a variable, as $(NAME)"
            );
            self.fail(key, text);
        }
    }

    /// Notes an error at the place where `key` was written. Reading goes on.
    pub(crate) fn fail(&mut self, key: &str, text: String) {
        self.fail_at(self.origin(key), text);
    }

    pub(crate) fn fail_at(&mut self, origin: Origin, text: String) {
        if !self.is_at_error_limit() {
            self.errors.push(Warning { origin, text });
        }
    }

    pub(crate) fn is_at_error_limit(&self) -> bool {
        self.errors.len() == MAX_ERRORS
    }

    pub(crate) fn warn(&mut self, key: &str, text: String) {
        self.warn_at(self.origin(key), text);
    }

    pub(crate) fn warn_at(&mut self, origin: Origin, text: String) {
        self.warnings.push(Warning { origin, text });
    }

    pub(crate) fn take_unread(&mut self) -> BTreeMap<String, Entry> {
        mem::take(&mut self.unread)
    }

    pub(crate) fn known_keys(&self) -> impl Iterator<Item = &str> {
        self.known.iter().map(String::as_str)
    }

    /// Returns the values in effect and the warnings, unless there were errors.
    pub(crate) fn finish(mut self) -> Result<(BTreeMap<String, String>, Vec<Warning>), Error> {
        self.errors.sort();
        self.warnings.sort();
        if self.errors.is_empty() {
            Ok((self.effective, self.warnings))
        } else {
            Err(Error(self.errors))
        }
    }

    fn take<T: Value>(&mut self, key: &str) -> Option<T> {
        let Entry { text, origin } = self.unread.remove(key)?;
        let is_in_file = matches!(origin, Origin::Line(..));
        let has_double_quotes = text.starts_with('"') && text.ends_with('"');
        if T::VERBATIM && is_in_file && has_double_quotes {
            self.warn(key, format!("the double quotes are part of the value of {key}; only single quotes are dropped"));
        }
        match T::parse(if T::VERBATIM { &text } else { bare(&text) }) {
            Ok(value) => {
                self.record(key, value.show());
                Some(value)
            }
            Err(expected) => {
                let excerpt: String = text.chars().take(80).collect();
                self.fail_at(
                    origin,
                    format!("{key} is {excerpt:?}, but must be {expected}"),
                );
                None
            }
        }
    }

    fn keys_under(&self, key: &str) -> Vec<String> {
        // `/` follows `.` in ASCII, so this range holds exactly the keys that start with `key.`.
        self.unread
            .range(format!("{key}.")..format!("{key}/"))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Where `key`, or else the first key under it, was written.
    fn origin(&self, key: &str) -> Origin {
        let first_under = || {
            self.origins
                .range(format!("{key}.")..format!("{key}/"))
                .next()
                .map(|(_, origin)| origin)
        };
        self.origins
            .get(key)
            .or_else(first_under)
            .cloned()
            .unwrap_or(Origin::Nowhere)
    }
}

/// A label as a name. In a key, `\.` is a dot that belongs to the label.
pub(super) fn unescape(label: &str) -> String {
    label.replace("\\.", ".")
}

fn is_within(key: &str, family: &str) -> bool {
    key.strip_prefix(family)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// `text` without the spaces and double quotes that people put around a value.
pub(super) fn bare(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .unwrap_or(text)
}
