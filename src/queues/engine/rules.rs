//! The settings that give a message its priority level and its deadline.

use std::time::Duration;

use crate::message::{Meta, QueueKind, QueueSettings};

/// The level of a quorum queue's messages that name no priority.
const DEFAULT_QUORUM_PRIORITY: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rules {
    pub(super) max_priority: u8,
    pub(super) default_priority: u8,
    pub(super) message_ttl: Option<Duration>,
    ignores_own_ttl: bool,
}

impl Rules {
    pub(super) fn of(settings: &QueueSettings) -> Self {
        let default_priority = if settings.kind == QueueKind::Quorum {
            DEFAULT_QUORUM_PRIORITY
        } else {
            0
        };
        Self {
            max_priority: settings.max_priority,
            default_priority,
            message_ttl: settings.message_ttl,
            ignores_own_ttl: settings.is_salvaged,
        }
    }

    #[inline]
    pub(super) fn level(self, meta: Meta) -> u8 {
        meta.priority()
            .unwrap_or(self.default_priority)
            .min(self.max_priority)
    }

    /// The level of a message that has this number in [`Meta::PRIORITY_COLUMN`].
    #[inline]
    pub(super) fn level_of_column(self, number: u64) -> u8 {
        self.level(Meta::from_column(Meta::PRIORITY_COLUMN, number))
    }

    #[inline]
    pub(super) fn own_ttl(self, meta: Meta) -> Option<Duration> {
        meta.ttl().filter(|_| !self.ignores_own_ttl)
    }

    /// The own TTL of a message that has this number in [`Meta::TTL_COLUMN`].
    #[inline]
    pub(super) fn own_ttl_of_column(self, number: u64) -> Option<Duration> {
        self.own_ttl(Meta::from_column(Meta::TTL_COLUMN, number))
    }

    /// The shorter of the message's TTL and the queue's.
    #[inline]
    pub(super) fn ttl(self, meta: Meta) -> Option<Duration> {
        match (self.own_ttl(meta), self.message_ttl) {
            (Some(own), Some(of_queue)) => Some(own.min(of_queue)),
            (own, of_queue) => own.or(of_queue),
        }
    }
}
