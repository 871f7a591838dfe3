//! What one log owes to publishers: confirms, which wait for the sync, and credit, which waits for the disk to catch up.

use std::collections::VecDeque;
use std::mem;

use crate::message::{Client, ConnectionId, Event, Outbox};
use crate::runtime::disk::Disk;
use crate::store::{Store, Ticket};

type Batch = Vec<(Client, Event)>;

#[derive(Debug, Default)]
pub struct Answers {
    ready: Batch,
    unsynced: Batch,
    syncing: VecDeque<(Ticket, Batch)>,
    credit: Vec<(ConnectionId, u64)>,
}

impl Answers {
    #[inline]
    pub fn confirm(&mut self, to: Client, receipt: u64, is_accepted: bool, needs_sync: bool) {
        let batch = if needs_sync {
            &mut self.unsynced
        } else {
            &mut self.ready
        };
        if let Some((
            client,
            Event::Confirmed {
                first,
                count,
                accepted,
            },
        )) = batch.last_mut()
            && (*client, *first + u64::from(*count), *accepted) == (to, receipt, is_accepted)
        {
            *count += 1;
        } else {
            batch.push((
                to,
                Event::Confirmed {
                    first: receipt,
                    count: 1,
                    accepted: is_accepted,
                },
            ));
        }
    }

    pub fn tell_when_synced(&mut self, to: Client, event: Event) {
        self.unsynced.push((to, event));
    }

    #[inline]
    pub fn owe(&mut self, to: ConnectionId, bytes: u64) {
        match self.credit.last_mut() {
            Some((connection, owed_bytes)) if *connection == to => *owed_bytes += bytes,
            _ if bytes == 0 => {}
            _ => self.credit.push((to, bytes)),
        }
    }

    /// Asks for the sync that the latest answers need, and sends all that need wait no longer.
    pub fn send<D: Disk>(&mut self, store: &Store<D>, outbox: &mut Outbox) {
        if !self.unsynced.is_empty() {
            self.syncing
                .push_back((store.ticket(), mem::take(&mut self.unsynced)));
        }
        while let Some((_, batch)) = self
            .syncing
            .pop_front_if(|(ticket, _)| *ticket <= store.synced())
        {
            self.ready.extend(batch);
        }
        self.ready
            .drain(..)
            .for_each(|(to, event)| outbox.tell(to, event));
        if !self.credit.is_empty() && !store.is_congested() {
            self.credit
                .drain(..)
                .for_each(|(to, bytes)| outbox.tell(to.into(), Event::Credit { bytes }));
        }
    }
}
