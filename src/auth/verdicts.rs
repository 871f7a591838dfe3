//! Questions for a backend that keeps a user's permissions, and the answers that it has given.

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Permission;
use super::backends::Authority;
use crate::base::{Error, ErrorKind, Name, SteadyTime};

/// How long a change of permissions in the backend may take to reach an open channel.
const MAX_AGE: Duration = Duration::from_secs(60);
const MAX_COUNT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Question {
    /// May the user open the vhost, from this address?
    Vhost { vhost: Name, address: IpAddr },
    /// May it use the queue or the exchange, or this key with the topic exchange?
    Resource {
        vhost: Name,
        kind: ResourceKind,
        name: Name,
        permission: Permission,
        /// Empty except for a topic.
        routing_key: Box<[u8]>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ResourceKind {
    Queue,
    Exchange,
    Topic,
}

/// A check inside a vhost. It borrows its names, so that one with a known answer allocates nothing.
#[derive(Clone, Copy)]
pub(super) struct Check<'a> {
    pub(super) kind: ResourceKind,
    pub(super) name: &'a str,
    pub(super) permission: Permission,
    pub(super) routing_key: &'a [u8],
}

/// A question, and whom to ask.
#[derive(Clone, Debug)]
pub(crate) struct Inquiry {
    pub(super) authority: Arc<Authority>,
    pub(super) question: Question,
}

/// The answers that one channel or one HTTP request has had. It stays empty for a user whose
/// permissions the broker has itself.
///
/// 1. Call [`begin_operation`](Self::begin_operation), and make the operation's checks.
/// 2. If one fails as undecided, [`take_inquiry`](Self::take_inquiry) and send it.
/// 3. [`record`](Self::record) the answer, and begin the same operation again.
#[derive(Debug, Default)]
pub(crate) struct Verdicts(Option<Box<Answers>>);

#[derive(Debug, Default)]
struct Answers {
    known: HashMap<Box<[u8]>, bool>,
    /// The key in `known` of the check that was made last.
    last_key: Vec<u8>,
    /// The question of the last check, if it was undecided and has not been sent.
    inquiry: Option<Inquiry>,
    is_awaiting_answer: bool,
    /// Whether the next operation is the one that the last answer was for.
    is_repeat: bool,
    forget_at: Option<SteadyTime>,
}

impl Verdicts {
    /// Forgets the answers if they are old or many. It never does so while an operation is being
    /// repeated, which could then go on for ever.
    pub(crate) fn begin_operation(&mut self, now: SteadyTime) {
        let Some(answers) = &mut self.0 else {
            return;
        };
        let forget_at = *answers.forget_at.get_or_insert(now + MAX_AGE);
        let is_repeat = mem::take(&mut answers.is_repeat);
        if !is_repeat && (forget_at <= now || answers.known.len() > MAX_COUNT) {
            self.0 = None;
        }
    }

    #[inline]
    pub(crate) fn is_awaiting_answer(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|answers| answers.is_awaiting_answer)
    }

    pub(crate) fn take_inquiry(&mut self) -> Option<Inquiry> {
        let answers = self.0.as_mut()?;
        let inquiry = answers.inquiry.take()?;
        answers.is_awaiting_answer = true;
        Some(inquiry)
    }

    /// Does nothing unless an inquiry has been taken.
    pub(crate) fn record(&mut self, is_allowed: bool) {
        if let Some(answers) = &mut self.0
            && mem::take(&mut answers.is_awaiting_answer)
        {
            answers
                .known
                .insert(answers.last_key[..].into(), is_allowed);
            answers.is_repeat = true;
        }
    }

    /// What `authority` has said to `check`. It fails as undecided if it has not been asked.
    pub(super) fn look_up(
        &mut self,
        authority: &Arc<Authority>,
        vhost: &Name,
        check: Check,
    ) -> Result<bool, Error> {
        let answers = self.0.get_or_insert_default();
        debug_assert!(!answers.is_awaiting_answer);
        check.write_key(&mut answers.last_key);
        if let Some(&is_allowed) = answers.known.get(&answers.last_key[..]) {
            return Ok(is_allowed);
        }
        answers.inquiry = Some(Inquiry {
            authority: authority.clone(),
            question: Question::Resource {
                vhost: vhost.clone(),
                kind: check.kind,
                name: check.name.into(),
                permission: check.permission,
                routing_key: check.routing_key.into(),
            },
        });
        let text = "the permission has yet to be checked by its backend";
        Err(Error::new(ErrorKind::Undecided, text))
    }
}

impl Check<'_> {
    fn write_key(&self, key: &mut Vec<u8>) {
        key.clear();
        key.extend([self.kind as u8, self.permission as u8]);
        key.extend(self.name.len().to_le_bytes());
        key.extend(self.name.as_bytes());
        key.extend(self.routing_key);
    }
}

impl ResourceKind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Exchange => "exchange",
            Self::Topic => "topic",
        }
    }
}
