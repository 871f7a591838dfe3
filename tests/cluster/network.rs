//! The links between simulated nodes. They keep the promise of real ones for relays: in order, and with loss only where
//! both ends then see the link go down. What replicas say is treated worse: it is lost, delayed, doubled and reordered.

use std::collections::{BTreeMap, VecDeque};

use lepus::cluster::queues::wire::{self, Note, ReplicaNote};
use lepus::cluster::{Parcel, Priority};
use protobuf::Message as _;
use raft::eraftpb::{Message, MessageType};

/// How long a link may be silent in one direction before it is taken for dead.
const SILENCE_MS: u64 = 1250;

/// From one node to another, by their places.
pub type Way = (usize, usize);

pub enum Mail {
    Parcel(Vec<u8>),
    Peer { is_up: bool },
}

#[derive(Default)]
pub struct Network {
    /// The chance that a replica's note is lost, and again that it is doubled or delayed.
    pub mischief: f64,
    /// Whether an append that is lost in a partition is acknowledged all the same.
    pub forges_acks: bool,
    /// The node whose entries and snapshots are lost, while its heartbeats and votes arrive.
    pub loses_bulk_of: Option<usize>,
    /// What is added to the time that any parcel takes, and to that of a bulk parcel besides.
    pub latency_ms: u64,
    pub bulk_latency_ms: u64,
    /// The bytes of the entries that have been sent.
    pub entry_bytes: usize,
    pub parcel_count: u64,
    /// Since when each way has been cut.
    cuts: BTreeMap<Way, u64>,
    /// The ways that are up, each with the time at which its last parcel in order arrives.
    up: BTreeMap<Way, u64>,
    /// By time of arrival, and then of sending.
    mail: BTreeMap<(u64, u64), (Way, Mail)>,
    mail_count: u64,
    recent: VecDeque<(Way, Vec<u8>)>,
}

impl Network {
    pub fn cut(&mut self, way: Way, now: u64) {
        self.cuts.entry(way).or_insert(now);
    }

    pub fn mend(&mut self, now: u64, random: &mut fastrand::Rng) {
        // What a cut swallowed is lost, so its link cannot go on.
        std::mem::take(&mut self.cuts)
            .into_keys()
            .for_each(|way| self.reset(way, now, random));
    }

    /// Ends a link. Each end learns of that in its own time.
    pub fn reset(&mut self, (a, b): Way, now: u64, random: &mut fastrand::Rng) {
        for way in [(a, b), (b, a)] {
            if self.up.remove(&way).is_some() {
                self.mail
                    .retain(|_, (other, mail)| *other != way || matches!(mail, Mail::Peer { .. }));
                self.post(now + random.u64(1..200), way, Mail::Peer { is_up: false });
            }
        }
    }

    /// Drops the links that have been silent for too long, and makes those that can be made.
    pub fn maintain(&mut self, running: &[usize], now: u64, random: &mut fastrand::Rng) {
        for (a, b) in running
            .iter()
            .flat_map(|&a| running.iter().map(move |&b| (a, b)))
            .filter(|(a, b)| a < b)
        {
            let ways = [(a, b), (b, a)];
            match ways.iter().filter_map(|way| self.cuts.get(way)).min() {
                Some(since) if since + SILENCE_MS <= now => self.reset((a, b), now, random),
                None if !self.up.contains_key(&(a, b))
                    && self.mail.values().all(|(way, _)| !ways.contains(way)) =>
                {
                    for way in ways {
                        self.up.insert(way, now);
                        self.post(now, way, Mail::Peer { is_up: true });
                    }
                }
                _ => {}
            }
        }
    }

    pub fn send(&mut self, way: Way, parcel: &Parcel, now: u64, random: &mut fastrand::Rng) {
        let is_bulk = parcel.priority == Priority::Bulk;
        let parcel = &parcel.bytes;
        self.parcel_count += 1;
        self.recent.drain(..self.recent.len().saturating_sub(24));
        self.recent.push_back((way, parcel.to_vec()));
        let Some(&last_arrival) = self.up.get(&way) else {
            return;
        };
        let (is_cut, mut in_order) = (self.cuts.contains_key(&way), Vec::new());
        let mut arrival = last_arrival.max(now + self.latency_ms + random.u64(..15));
        self.up.insert(way, arrival);
        if is_bulk {
            arrival += self.bulk_latency_ms;
        }
        for (note, payload) in wire::frames::<Note>(parcel) {
            if is_bulk && matches!(note, Note::Replica(_, ReplicaNote::Raft)) {
                let entries = Message::parse_from_bytes(payload).unwrap().entries;
                self.entry_bytes += entries.iter().map(|entry| entry.data.len()).sum::<usize>();
            }
            if is_bulk && self.loses_bulk_of == Some(way.0) && matches!(note, Note::Replica(..)) {
                continue;
            }
            if is_cut {
                if self.forges_acks && matches!(note, Note::Replica(_, ReplicaNote::Raft)) {
                    self.forge_ack(way, Message::parse_from_bytes(payload).unwrap(), now);
                }
                continue;
            }
            let mut is_harmed =
                || matches!(note, Note::Replica(..)) && random.f64() < self.mischief;
            let (is_missing, has_straggler) = (is_harmed(), is_harmed());
            if !is_missing {
                wire::put(&mut in_order, &note, payload);
            }
            if has_straggler {
                let mut alone = Vec::new();
                wire::put(&mut alone, &note, payload);
                self.post(arrival + random.u64(..1500), way, Mail::Parcel(alone));
            }
        }
        if !in_order.is_empty() {
            self.post(arrival, way, Mail::Parcel(in_order));
        }
    }

    pub fn receive(&mut self, now: u64) -> Option<(Way, Mail)> {
        self.mail
            .first_entry()
            .filter(|first| first.key().0 <= now)
            .map(|first| first.remove())
    }

    /// What was said last, to explain a failure.
    pub fn transcript(&self) -> String {
        let notes = self
            .recent
            .iter()
            .flat_map(|(way, parcel)| wire::frames(parcel).map(move |frame| (way, frame)));
        let line = |(way, (note, payload))| match note {
            Note::Replica(_, ReplicaNote::Raft) => {
                format!(
                    "{way:?} {:?}\n",
                    Message {
                        entries: Default::default(),
                        ..Message::parse_from_bytes(payload).unwrap()
                    }
                )
            }
            _ => format!("{way:?} {note:?}\n"),
        };
        notes.map(line).collect()
    }

    fn forge_ack(&mut self, (from, to): Way, append: Message, now: u64) {
        let Some(last) = append.entries.last() else {
            return;
        };
        let msg_type = MessageType::MsgAppendResponse;
        let ack = Message {
            msg_type,
            from: append.to,
            term: append.term,
            index: last.index,
            ..Message::default()
        };
        let mut parcel = Vec::new();
        wire::put(
            &mut parcel,
            &Note::Replica(0, ReplicaNote::Raft),
            &ack.write_to_bytes().unwrap(),
        );
        self.post(now, (to, from), Mail::Parcel(parcel));
    }

    fn post(&mut self, arrival: u64, way: Way, mail: Mail) {
        self.mail_count += 1;
        self.mail.insert((arrival, self.mail_count), (way, mail));
    }
}
