//! What the release that wrote format 1 refused and later ones accept, and the other way round.
//!
//! A cluster's Raft log also holds the commands that were refused, and a node applies them again at
//! each start. If one succeeded then, it would take the id of the next queue, and with it that
//! queue's messages. So an entry from that release is held to its rules.

use super::exchange::{DEDUPLICATION, DELAYED, EVENT_EXCHANGE, LOCAL_RANDOM, RECENT_HISTORY};
use super::pattern::compile_untranslated;
use super::setting::Setting;
use super::{
    Command, Destination, FEDERATION_UPSTREAM, MAX_NAME_BYTES, PolicyKind, PolicySpec, key_settings,
};
use crate::message::{Table, Value};

const REFUSED_ARGUMENTS: &[&str] = &[
    "x-stream-filter-size-bytes",
    "x-quorum-target-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
];

const REFUSED_EXCHANGE_TYPES: &[&str] = &[
    DEDUPLICATION,
    LOCAL_RANDOM,
    "x-modulus-hash",
    "x-random",
    RECENT_HISTORY,
    FEDERATION_UPSTREAM,
];
const REFUSED_POLICY_KEYS: &[&str] = &[
    "max-age",
    "stream-max-segment-size-bytes",
    "stream-filter-size-bytes",
    "initial-cluster-size",
    "federation-upstream",
    "federation-upstream-set",
    "federation-upstream-pattern",
];

impl Command {
    /// Whether format 1's rules refuse this command on grounds that today's do not.
    pub(crate) fn breaks_format_1_rules(&self) -> bool {
        match self {
            Self::DeclareQueue { arguments, .. } => are_refused_queue_arguments(arguments),
            Self::DeclareExchange {
                name,
                kind,
                arguments,
                ..
            } => {
                let delayed_kind = arguments.get("x-delayed-type").and_then(Value::as_str);
                let routing_kind = delayed_kind.filter(|_| kind == DELAYED).unwrap_or(kind);
                arguments.get("alternate-exchange").is_some_and(is_no_name)
                    || REFUSED_EXCHANGE_TYPES.contains(&routing_kind)
                    || **name == *EVENT_EXCHANGE
            }
            Self::Bind(binding) => {
                let destination = Destination::Exchange(EVENT_EXCHANGE.into());
                *binding.source == *EVENT_EXCHANGE || binding.destination == destination
            }
            Self::PutPolicy { kind, policy, .. } => is_refused_policy(*kind, policy),
            Self::SetPermissions {
                configure,
                write,
                read,
                ..
            } => [configure, write, read]
                .iter()
                .any(|it| is_refused_pattern(it)),
            Self::SetTopicPermissions {
                exchange,
                write,
                read,
                ..
            } => exchange.is_empty() || is_refused_pattern(write) || is_refused_pattern(read),
            // The other commands that hold commands are of later releases.
            Self::Import(entries) => entries.iter().any(|it| it.command.breaks_format_1_rules()),
            _ => false,
        }
    }

    /// Drops the arguments that format 1's rules ignored, and for which today's would refuse it.
    pub(crate) fn drop_unchecked_arguments(&mut self) {
        match self {
            Self::DeclareQueue { arguments, .. } => {
                let has_conflict = key_settings::check_one_source(arguments, "x-").is_err();
                for name in key_settings::ARGUMENTS {
                    let given = Setting::of_argument(name).zip(arguments.get(name));
                    if has_conflict
                        || given.is_some_and(|(it, value)| it.check_argument(value).is_err())
                    {
                        arguments.remove(name);
                    }
                }
            }
            Self::Import(entries) => {
                for entry in entries {
                    entry.command.drop_unchecked_arguments();
                }
            }
            _ => {}
        }
    }
}

fn are_refused_queue_arguments(arguments: &Table) -> bool {
    // Each of several fields with one name was checked.
    let is_any_refused = arguments.iter().any(|(name, value)| {
        let name = str::from_utf8(name).unwrap_or_default();
        let setting = Setting::of_argument(name);
        let setting = setting.filter(|_| !key_settings::ARGUMENTS.contains(&name));
        REFUSED_ARGUMENTS.contains(&name) || setting.is_some_and(|it| is_refused_value(it, value))
    });
    let is_type_refused = arguments
        .get("x-queue-type")
        .is_some_and(|kind| matches!(kind.as_str(), None | Some("undefined")));

    let millis = |name| arguments.get(name).and_then(Value::as_i64);
    let has_retries = arguments
        .get("x-delayed-retry-type")
        .is_some_and(|kind| kind.as_str() != Some("disabled"));
    let are_retries_refused = match millis("x-delayed-retry-min") {
        Some(min) => millis("x-delayed-retry-max").is_some_and(|max| max < min),
        None => has_retries,
    };
    is_any_refused || is_type_refused || are_retries_refused
}

fn is_refused_policy(kind: PolicyKind, policy: &PolicySpec) -> bool {
    let is_any_refused = policy.definition.iter().any(|(key, value)| {
        let key = str::from_utf8(key).unwrap_or_default();
        REFUSED_POLICY_KEYS.contains(&key)
            || key_settings::ARGUMENTS
                .iter()
                .any(|argument| argument.strip_prefix("x-") == Some(key))
            || (kind == PolicyKind::Operator && key == "queue-master-locator")
            || Setting::of_policy(key).is_some_and(|it| is_refused_value(it, value))
    });
    is_any_refused || is_refused_pattern(&policy.pattern)
}

fn is_refused_value(setting: &Setting, value: &Value) -> bool {
    setting.check_argument(value).is_err()
        || (setting.name.ends_with("-exchange") && is_no_name(value))
}

fn is_no_name(value: &Value) -> bool {
    value
        .as_str()
        .is_none_or(|name| name.len() > MAX_NAME_BYTES)
}

fn is_refused_pattern(pattern: &str) -> bool {
    let expanded = pattern.replace("{username}", "u").replace("{vhost}", "v");
    compile_untranslated(&expanded).is_err()
}
