//! The loop that carries out what Raft asks for. The crate hands that over in batches, each called
//! a `Ready`: things to store, messages to send and entries to apply.
//!
//! The rule that confirms depend on is kept here: no message may promise more than is synced.
//!
//! - A follower's or candidate's messages wait until their `Ready`, and each before it, is synced.
//! - A leader's messages go at once, so that the followers write while it does. Its own copy of an
//!   entry counts towards a commit only once it is synced. Followers alone can commit an entry, but
//!   no member applies it before its own copy is synced. The crate enforces that: it hands out
//!   committed entries only up to the index that it has been told is persisted.
//! - But a leader holds its messages back until its current term is synced.

use std::vec;

use raft_rs::eraftpb::{self as proto, MessageType};

use super::membership::from_conf_state;
use super::{Entry, HardState, Log, Message, RaftGroup, Snapshot};
use crate::message::GroupMembers;

/// What a group does while its disk syncs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SyncMode {
    /// It goes on: it writes further batches, answers heartbeats, and applies an entry as soon as
    /// that is committed and on its own disk. A restart may find an earlier commit index, so the
    /// state machine must tolerate applying an entry again.
    Pipelined,
    /// It does nothing else, and applies an entry only once the commit index is synced too. So the
    /// state machine never comes back from a restart older than it was.
    OneAtATime,
}

/// What [`RaftGroup::advance`] acts on: the disk, the links and the replicated state.
///
/// It is usually a short-lived struct of references. No method may call `advance`.
pub(crate) trait GroupHost<L: Log> {
    /// Adds `writes` to the log, and begins to store them. The order of their records is the log's
    /// choice, but a crash must leave no entry from a later term than the stored one, and no
    /// commit index past the stored entries.
    fn write(&mut self, log: &mut L, writes: Writes) -> anyhow::Result<Written<L::SyncPoint>>;

    /// Returns whether all that was written up to `point` is synced. It may block to bring that
    /// about. After `false`, the group asks again in a later `advance`.
    fn try_sync(&mut self, log: &mut L, point: L::SyncPoint) -> anyhow::Result<bool>;

    /// May drop the message.
    fn send(&mut self, group: &mut RaftGroup<L>, message: Message);

    /// Called for every committed entry, in order. If the entry changes the members, Raft has
    /// already put that into effect, and `new_members` has the result.
    fn apply(
        &mut self,
        group: &mut RaftGroup<L>,
        entry: &Entry,
        new_members: Option<GroupMembers>,
    ) -> anyhow::Result<()>;

    /// Called before the group looks for more to do, at least once in each `advance` that is not
    /// held up by the disk. What it proposes is handled in the same `advance`.
    fn between_batches(&mut self, _group: &mut RaftGroup<L>) -> anyhow::Result<()> {
        Ok(())
    }
}

/// What one `Ready` adds to the log.
pub(crate) struct Writes {
    /// `None` if it has not changed.
    pub(crate) hard_state: Option<HardState>,
    /// Replaces the state machine's state, and all earlier entries.
    pub(crate) snapshot: Option<Snapshot>,
    /// Each replaces any entries at and after its index.
    pub(crate) entries: NewEntries,
    /// `false` if nothing but the commit index has changed, which Raft can afford to lose.
    pub(crate) must_sync: bool,
}

pub(crate) struct NewEntries(vec::IntoIter<proto::Entry>);

impl Iterator for NewEntries {
    type Item = Entry;

    #[inline]
    fn next(&mut self) -> Option<Entry> {
        self.0.next().map(Entry::from_proto)
    }
}

/// The result of [`GroupHost::write`].
pub(crate) struct Written<P> {
    /// What must be synced before the writes count as stored.
    pub(crate) sync_point: P,
    /// Whether the current term would survive a crash right now.
    pub(crate) is_term_synced: bool,
}

/// The part of a `Ready` that waits for the disk.
pub(super) struct UnsyncedReady<P> {
    sync_point: P,
    number: u64,
    messages: Vec<proto::Message>,
    /// Always empty in [`SyncMode::Pipelined`].
    apply_after_sync: Vec<proto::Entry>,
}

impl<L: Log> RaftGroup<L> {
    /// Whether there has been input that [`advance`](Self::advance) has yet to act on.
    pub(crate) fn has_work(&self) -> bool {
        self.node.has_ready()
    }

    /// Whether something that was written is not yet known to be synced.
    pub(crate) fn awaits_sync(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// Does all that follows from the input so far, and from what the disk has synced.
    ///
    /// An error is the state machine's own, or an invalid change of members in the log. The group
    /// cannot be used after one.
    pub(crate) fn advance(&mut self, host: &mut impl GroupHost<L>) -> anyhow::Result<()> {
        loop {
            self.finish_synced(host)?;
            if self.config.sync_mode == SyncMode::OneAtATime && self.awaits_sync() {
                return Ok(());
            }
            // A snapshot counts as applied only once it is synced.
            let applied_index = self.state_machine_index.min(self.synced_index());
            self.node.advance_apply_to(applied_index);
            host.between_batches(self)?;
            if !self.has_work() {
                return Ok(());
            }
            self.start_ready(host)?;
        }
    }

    /// Writes the next `Ready`, and does the part of it that need not wait for the disk.
    fn start_ready(&mut self, host: &mut impl GroupHost<L>) -> anyhow::Result<()> {
        if self.config.limits_resends {
            self.shorten_probes();
        }
        let mut ready = self.node.ready();
        let mut snapshot = None;
        if !ready.snapshot().is_empty() {
            self.state_machine_index = ready.snapshot().get_metadata().index;
            snapshot = Some(Snapshot::from_proto(ready.snapshot()));
        }
        let writes = Writes {
            hard_state: ready.hs().map(HardState::from_proto),
            snapshot,
            entries: NewEntries(ready.take_entries().into_iter()),
            must_sync: ready.must_sync(),
        };
        let written = host.write(self.log_mut(), writes)?;

        let mut send_now = Vec::new();
        let mut send_after_sync = ready.take_persisted_messages();
        let mut apply_now = Vec::new();
        let mut apply_after_sync = Vec::new();
        match self.config.sync_mode {
            SyncMode::Pipelined => {
                // The answer to a heartbeat promises nothing, and a slow disk must not look like
                // a dead node.
                let answers = send_after_sync.extract_if(.., |message| {
                    message.msg_type == MessageType::MsgHeartbeatResponse
                });
                send_now.extend(answers);
                apply_now = ready.take_committed_entries();
            }
            SyncMode::OneAtATime => apply_after_sync = ready.take_committed_entries(),
        }
        let leader_messages = ready.take_messages();
        if written.is_term_synced {
            send_now.extend(leader_messages);
        } else {
            send_after_sync.extend(leader_messages);
        }
        self.unsynced.push_back(UnsyncedReady {
            sync_point: written.sync_point,
            number: ready.number(),
            messages: send_after_sync,
            apply_after_sync,
        });
        self.node.advance_append_async(ready);

        self.send_all(send_now, host);
        self.apply_all(apply_now, host)
    }

    /// Does the rest of each `Ready` that is now synced. None may overtake an earlier one, even if
    /// it wrote nothing itself, since its messages may speak of the earlier writes.
    fn finish_synced(&mut self, host: &mut impl GroupHost<L>) -> anyhow::Result<()> {
        while let Some(sync_point) = self.unsynced.front().map(|ready| ready.sync_point) {
            if !host.try_sync(self.log_mut(), sync_point)? {
                break;
            }
            let ready = self.unsynced.pop_front().expect("it was at the front");
            self.node.on_persist_ready(ready.number);
            self.send_all(ready.messages, host);
            self.apply_all(ready.apply_after_sync, host)?;
        }
        Ok(())
    }

    fn send_all(&mut self, messages: Vec<proto::Message>, host: &mut impl GroupHost<L>) {
        for message in messages {
            host.send(self, Message(message));
        }
    }

    fn apply_all(
        &mut self,
        entries: Vec<proto::Entry>,
        host: &mut impl GroupHost<L>,
    ) -> anyhow::Result<()> {
        for entry in entries.into_iter().map(Entry::from_proto) {
            debug_assert_eq!(entry.index, self.state_machine_index + 1);
            let new_members = match entry.conf_change()? {
                Some(change) => Some(self.change_members(&change)?),
                None => None,
            };
            host.apply(self, &entry, new_members)?;
            self.state_machine_index = entry.index;
        }
        Ok(())
    }

    fn change_members(&mut self, change: &proto::ConfChangeV2) -> anyhow::Result<GroupMembers> {
        let conf_state = self.node.apply_conf_change(change)?;
        // A member can be elected between the proposal to remove it and its taking effect. The
        // crate would let it go on leading.
        if self.is_leader() && !self.node.raft.promotable() {
            self.step_down();
        }
        Ok(from_conf_state(&conf_state))
    }
}
