//! Key records, which keep the remembered keys across a restart and a failover.
//!
//! A key record is stored as a message of its queue, with a [mark](Meta::is_key_record) that keeps it
//! from clients. So it is replicated, repaired, converted and backed up as a message is. Its body is
//! a [`Body`] in postcard's encoding, which is part of the data format.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::key_set::KeyEntry;
use crate::base::{Seq, Timestamp};
use crate::message::{KeySource, Message, Meta};

const NO_PROPERTIES: &[u8] = &[0, 0];

/// A record that has yet to be stored.
#[derive(Debug)]
pub(crate) struct NewKeyRecord {
    pub(crate) meta: Meta,
    /// In the stored form of a message.
    pub(crate) stored: Vec<u8>,
    pub(crate) coverage: Coverage,
}

/// The numbers that a record's keys have in the cache. It is needed while any of them is remembered.
#[derive(Clone, Debug)]
pub(crate) struct Coverage(pub(super) Range<Seq>);

#[derive(Serialize, Deserialize)]
pub(super) struct Body {
    pub(super) source: KeySource,
    pub(super) keys: Vec<KeyEntry>,
}

impl Body {
    /// `stored` must have passed the store's checksum.
    pub(super) fn read(stored: &[u8]) -> Self {
        postcard::from_bytes(Message::read(stored).body).expect("a queue has written it")
    }

    pub(super) fn into_record(self, coverage: Coverage, now: Timestamp) -> NewKeyRecord {
        let body = postcard::to_stdvec(&self).expect("plain data can be written to memory");
        let message = Message {
            properties: NO_PROPERTIES,
            body: &body,
            ..Message::default()
        };
        let mut stored = Vec::new();
        message.write(&mut stored);
        let meta = Meta::of_key_record(body.len(), stored.len() - body.len());
        NewKeyRecord {
            meta: meta.with_enqueued_at(now),
            stored,
            coverage,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::KeyDigest;

    #[test]
    fn stored_form_does_not_change() {
        let key = KeyEntry {
            digest: KeyDigest([7; 16]),
            enqueued_at: Timestamp(9),
            own_window_ms: Some(5),
        };
        let body = Body {
            source: KeySource::Header("id".into()),
            keys: vec![key],
        };
        let record = body.into_record(Coverage(Seq(0)..Seq(1)), Timestamp(10));
        let expected = [&b"\0\x02id\x01"[..], &[7; 16], &[9, 1, 5]].concat();
        assert_eq!(Message::read(&record.stored).body, expected);
        assert!(record.meta.is_key_record());
    }
}
