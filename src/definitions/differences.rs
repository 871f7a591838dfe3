//! Says in words what an update changes. A password is never shown, nor is the value of a parameter.

use serde::Serialize;
use serde_json::json;

use super::json::from_table;
use crate::catalog::{Edit, Record, UserRecord};

/// Empty for an edit that replaces nothing.
pub(super) fn describe(edit: &Edit) -> Vec<String> {
    let Edit::Recorded {
        old: Some(old),
        new,
    } = edit
    else {
        return Vec::new();
    };
    let differences = match (&**old, &**new) {
        (Record::User(old), Record::User(new)) => vec![
            password(old, new),
            field("tags", &old.tags, &new.tags),
            field("max-connections", old.max_connections, new.max_connections),
            field("max-channels", old.max_channels, new.max_channels),
        ],
        (Record::Vhost(old), Record::Vhost(new)) => vec![
            field("description", &old.description, &new.description),
            field("tags", &old.tags, &new.tags),
            field(
                "default queue type",
                &old.default_queue_type,
                &new.default_queue_type,
            ),
            field("deletion protection", old.protected, new.protected),
            field("max-connections", old.max_connections, new.max_connections),
            field("max-queues", old.max_queues, new.max_queues),
        ],
        (Record::BridgeParameter(old), Record::BridgeParameter(new)) => vec![
            (old.json != new.json).then(|| "changes the value".into()),
            field("paused", old.is_paused, new.is_paused),
        ],
        (Record::Policy(old), Record::Policy(new)) => vec![
            field("pattern", &old.pattern, &new.pattern),
            field("apply-to", &old.apply_to, &new.apply_to),
            field("priority", old.priority, new.priority),
            field(
                "definition",
                from_table(&old.definition),
                from_table(&new.definition),
            ),
        ],
        (old, new) => {
            let pairs = patterns(old).into_iter().zip(patterns(new));
            pairs
                .map(|((name, old), (_, new))| field(name, old, new))
                .collect()
        }
    };
    differences.into_iter().flatten().collect()
}

/// Those of a permission or a topic permission, by name.
fn patterns(record: &Record) -> Vec<(&'static str, &String)> {
    match record {
        Record::Permissions {
            configure,
            write,
            read,
            ..
        } => vec![("configure", configure), ("write", write), ("read", read)],
        Record::TopicPermissions { write, read, .. } => vec![("write", write), ("read", read)],
        _ => Vec::new(),
    }
}

fn password(old: &UserRecord, new: &UserRecord) -> Option<String> {
    let verb = match (&old.password_hash[..], &new.password_hash[..]) {
        (old, new) if old == new => return None,
        (_, []) => "erases",
        ([], _) => "sets",
        _ => "changes",
    };
    Some(format!("{verb} the password"))
}

fn field<T: PartialEq + Serialize>(name: &str, old: T, new: T) -> Option<String> {
    (old != new).then(|| format!("{name} from {} to {}", json!(old), json!(new)))
}
