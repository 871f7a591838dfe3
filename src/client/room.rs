//! How much a queue takes before its length limits drop or refuse a message.

use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, QueueDef};

/// What is left below the limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Room {
    pub(crate) count: Option<u64>,
    pub(crate) bytes: Option<u64>,
}

impl Room {
    /// `ready_count` is what the queue has just said.
    pub(crate) fn in_queue(queue: &QueueDef, ready_count: u32, catalog: &Catalog) -> Self {
        let vhost = catalog.vhost(&queue.vhost);
        let settings = vhost.map(|vhost| vhost.settings_of(queue));
        let settings = settings.as_deref().unwrap_or(&queue.settings);
        let ready_bytes = queue.metrics.ready_bytes.get();
        Self {
            count: settings
                .max_length
                .map(|max| max.saturating_sub(ready_count.into())),
            bytes: settings
                .max_length_bytes
                .map(|max| max.saturating_sub(ready_bytes)),
        }
    }

    /// Takes the room for one message, if there is enough.
    pub(crate) fn take(&mut self, body_bytes: usize) -> bool {
        let body_bytes = body_bytes as u64;
        let fits = self.count != Some(0) && self.bytes.is_none_or(|bytes| body_bytes <= bytes);
        if fits {
            self.count = self.count.map(|count| count - 1);
            self.bytes = self.bytes.map(|bytes| bytes - body_bytes);
        }
        fits
    }
}

/// What a queue has made of messages that were sent to it as far as it had room.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Appended {
    /// Whether each of those that were sent is safe. They are the first of those offered.
    pub(crate) accepted: Vec<bool>,
    /// What is left after them.
    pub(crate) room: Room,
    /// Whether the queue had no ready message before them.
    pub(crate) was_empty: bool,
}
