//! Tells operators who did what, and shows them messages on their way.
//!
//! A [`Fact`] is something that was done. It becomes a line of the log, an entry of the [`Trail`],
//! and a message on the event exchange. A [`Sighting`] is a message that is being published or
//! delivered. It becomes a copy on the firehose, and an entry for each [`Follow`] that it matches.
//!
//! None of these may ever hold a password, its hash, a token or the value of a parameter.

mod edits;
mod fact;
mod firehose;
mod follow;
mod publish;
mod trail;

use crate::base::{Address, Name, Timestamp};
use crate::catalog::{Catalog, EVENT_EXCHANGE};
use crate::config::Config;
use crate::message::{Outbox, Properties, Table, Value};

pub(crate) use self::edits::facts_of;
pub(crate) use self::fact::{ACTOR_HEADER, ObjectKind, Weight};
pub use self::fact::{Actor, Fact};
pub(crate) use self::firehose::{QueueNames, Sighting, SightingKind};
pub(crate) use self::follow::{Follow, Followed, Follows, HeaderFilter, Sighted, Watch};
use self::publish::Announcement;
pub(crate) use self::trail::{Entry, Trail, TrailFilter};

const PERSISTENT: u8 = 2;

/// One for each node. Any thread may use it.
#[derive(Debug)]
pub(crate) struct Audit {
    pub(crate) trail: Trail,
    pub(crate) follows: Follows,
    pub(crate) node_name: Name,
    event_vhost: Name,
    frame_max: u32,
}

/// Where the messages go that a fact or a sighting gives rise to.
pub(crate) struct Output<'a> {
    pub(crate) catalog: &'a Catalog,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) now: Timestamp,
}

impl Audit {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            trail: Trail::default(),
            follows: Follows::default(),
            node_name: config.node_name.as_str().into(),
            event_vhost: config.events.vhost.as_str().into(),
            frame_max: config.amqp.frame_max,
        }
    }

    pub(crate) fn record(&self, actor: &Actor, fact: Fact, output: &mut Output) {
        if fact.weight != Weight::EventOnly {
            let entry = Entry::new(actor, &fact, &self.node_name, output.now);
            entry.log();
            self.trail.add(entry, fact.weight);
        }
        self.announce(fact.action, output, || {
            let mut headers = fact.fields;
            if let Some(vhost) = &fact.vhost {
                headers.insert("vhost", (&**vhost).into());
            }
            if let Some(count) = fact.message_count {
                headers.insert("messages", count.cast_signed().into());
            }
            headers.insert(ACTOR_HEADER, (&*actor.user).into());
            headers
        });
    }

    /// Publishes an event. `headers` is called only if something is bound to the event exchange.
    pub(crate) fn announce(&self, key: &str, output: &mut Output, headers: impl FnOnce() -> Table) {
        let Some(to) =
            publish::Destination::if_bound(output.catalog, &self.event_vhost, EVENT_EXCHANGE)
        else {
            return;
        };
        let mut headers = headers();
        headers.insert("timestamp_in_ms", Value::I64(output.now.0.cast_signed()));
        let event = Announcement {
            routing_key: key,
            headers,
            properties: Properties {
                delivery_mode: Some(PERSISTENT),
                timestamp: Some(output.now.0 / 1000),
                ..Properties::default()
            },
            body: &[],
        };
        to.publish(event, Address::Nobody, self.frame_max, output.outbox);
    }
}
