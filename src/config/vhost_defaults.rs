//! The limits, operator policies and users that a new vhost is given if its name matches their
//! pattern.

use super::auth::read_pattern;
use super::settings::{Settings, unescape};
use super::value::{Limit, MAX_MILLIS, Value, Word};
use super::{Secret, parse_size};

#[derive(Clone, Debug)]
pub struct VhostDefaults {
    /// Only the first that matches applies.
    pub(crate) limits: Vec<DefaultLimits>,
    pub(crate) policies: Vec<DefaultPolicy>,
    pub(crate) users: Vec<DefaultUser>,
}

/// Which vhosts a default is for.
#[derive(Clone, Debug)]
pub(crate) struct VhostSelector {
    /// What the default's keys start with, such as `default_users.monitor`.
    pub(crate) family: String,
    pub(crate) pattern: String,
}

#[derive(Clone, Debug)]
pub(crate) struct DefaultLimits {
    pub(crate) vhosts: VhostSelector,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_queues: Option<u64>,
}

#[derive(Clone, Debug)]
pub(crate) struct DefaultPolicy {
    pub(crate) vhosts: VhostSelector,
    pub(crate) name: String,
    pub(crate) queue_pattern: String,
    pub(crate) apply_to: String,
    /// The policy's keys, such as `max-length`, with their values.
    pub(crate) definition: Vec<(String, i64)>,
}

#[derive(Clone, Debug)]
pub(crate) struct DefaultUser {
    pub(crate) vhosts: VhostSelector,
    pub(crate) name: String,
    /// The password and the tags are used only if the user does not exist yet.
    pub(crate) password: Option<Secret>,
    pub(crate) tags: Vec<String>,
    pub(crate) configure: String,
    pub(crate) write: String,
    pub(crate) read: String,
}

impl VhostDefaults {
    pub(super) fn read(settings: &mut Settings) -> Self {
        Self {
            limits: read_each(settings, "default_limits.vhosts", DefaultLimits::read),
            policies: read_each(settings, "default_policies.operator", DefaultPolicy::read),
            users: read_each(settings, "default_users", DefaultUser::read),
        }
    }
}

/// Calls `read` with the start of the keys, and the name, of each `prefix.NAME.*`.
fn read_each<T>(
    settings: &mut Settings,
    prefix: &str,
    read: fn(&mut Settings, &str, String) -> T,
) -> Vec<T> {
    let labels = settings.group_labels(prefix);
    labels
        .iter()
        .map(|label| read(settings, &format!("{prefix}.{label}"), unescape(label)))
        .collect()
}

impl VhostSelector {
    fn read(settings: &mut Settings, family: &str, key: &str) -> Self {
        Self {
            family: family.to_owned(),
            pattern: read_pattern(settings, &format!("{family}.{key}")),
        }
    }
}

impl DefaultLimits {
    fn read(settings: &mut Settings, family: &str, _name: String) -> Self {
        let mut limit = |name| settings.optional::<Limit>(&format!("{family}.{name}"))?.0;
        Self {
            max_connections: limit("max_connections"),
            max_queues: limit("max_queues"),
            vhosts: VhostSelector::read(settings, family, "pattern"),
        }
    }
}

impl DefaultPolicy {
    fn read(settings: &mut Settings, family: &str, name: String) -> Self {
        let key = |name: &str| format!("{family}.{name}");
        let mut definition = Vec::new();
        let mut set = |name: &str, value: Option<i64>| {
            if let Some(value) = value {
                definition.push((name.replace('_', "-"), value));
            }
        };
        for name in ["expires", "message_ttl"] {
            set(
                name,
                settings.optional(&key(name)).map(|Span(millis)| millis),
            );
        }
        for name in ["max_length_bytes", "max_in_memory_bytes"] {
            set(
                name,
                settings.optional(&key(name)).map(|BinarySize(bytes)| bytes),
            );
        }
        for name in ["max_length", "max_in_memory_length", "delivery_limit"] {
            let count = settings.optional::<u32>(&key(name)).map(i64::from);
            // RabbitMQ refuses 0 here, and a queue would drop every message under it.
            if count == Some(0) {
                settings.fail(&key(name), format!("{} must be at least 1", key(name)));
            }
            set(name, count);
        }
        let version = settings.optional::<u8>(&key("classic_queues.queue_version"));
        set("queue_version", version.map(i64::from));

        let Word(apply_to) = settings.get(&key("apply_to"), Word("all".to_owned()));
        Self {
            vhosts: VhostSelector::read(settings, family, "vhost_pattern"),
            name,
            queue_pattern: read_pattern(settings, &key("queue_pattern")),
            apply_to,
            definition,
        }
    }
}

impl DefaultUser {
    fn read(settings: &mut Settings, family: &str, name: String) -> Self {
        let key = |name: &str| format!("{family}.{name}");
        Self {
            vhosts: VhostSelector::read(settings, family, "vhost_pattern"),
            name,
            password: settings.optional(&key("password")),
            tags: settings
                .optional(&key("tags"))
                .map_or(Vec::new(), |Tags(tags)| tags),
            configure: read_pattern(settings, &key("configure")),
            write: read_pattern(settings, &key("write")),
            read: read_pattern(settings, &key("read")),
        }
    }
}

/// A time in milliseconds, written as `1h30m` or the like.
struct Span(i64);

impl Span {
    /// Each unit with its length in milliseconds. `ms` must come before `m`, and `f` is a
    /// fortnight.
    const UNITS: [(&str, u64); 7] = [
        ("ms", 1),
        ("s", 1000),
        ("m", 60_000),
        ("h", 3_600_000),
        ("d", 86_400_000),
        ("w", 604_800_000),
        ("f", 1_209_600_000),
    ];

    fn millis(text: &str) -> Option<u64> {
        if let Ok(millis) = text.parse() {
            return Some(millis);
        }
        let mut rest = text;
        let mut total: u64 = 0;
        loop {
            let (count, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
            let (unit, millis) = Self::UNITS
                .iter()
                .find(|(unit, _)| after.starts_with(unit))?;
            total = total.checked_add(count.parse::<u64>().ok()?.checked_mul(*millis)?)?;
            rest = &after[unit.len()..];
            if rest.is_empty() {
                return Some(total);
            }
        }
    }
}

impl Value for Span {
    fn parse(text: &str) -> Result<Self, String> {
        match Self::millis(text) {
            Some(millis @ ..=MAX_MILLIS) => Ok(Self(millis as i64)),
            _ => Err("a time in whole units, such as 500ms, 30s, 1h30m or 7d".to_owned()),
        }
    }

    fn show(&self) -> String {
        format!("{}ms", self.0)
    }
}

/// A size in bytes. In these keys, unlike its others, RabbitMQ takes `KB`, `MB` and `GB` for powers
/// of 1024.
struct BinarySize(i64);

impl Value for BinarySize {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let stem = text.strip_suffix('b').unwrap_or(&text);
        let bytes = if stem.ends_with(['k', 'm', 'g', 't', 'p']) {
            parse_size(&format!("{stem}i"))
        } else {
            parse_size(&text)
        };
        match bytes.map(i64::try_from) {
            Some(Ok(bytes @ 1..)) => Ok(Self(bytes)),
            _ => Err("a size above 0, such as 1048576 or 1MB".to_owned()),
        }
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

struct Tags(Vec<String>);

impl Value for Tags {
    fn parse(text: &str) -> Result<Self, String> {
        let tags: Vec<String> = text.split(',').map(|tag| tag.trim().to_owned()).collect();
        let is_word = |tag: &String| {
            !tag.is_empty() && tag.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        if tags.iter().all(is_word) {
            Ok(Self(tags))
        } else {
            Err("words with commas between them, such as monitoring,management".to_owned())
        }
    }

    fn show(&self) -> String {
        self.0.join(",")
    }
}
