//! Generations of a quorum queue's Raft group. A group that has lost its majority for good is
//! founded anew from one survivor's log, and the catalog records that here, so that all nodes agree
//! on which replicas count.

use serde::{Deserialize, Serialize};

use super::{Command, MembershipCommand, Placement, QueueDef};
use crate::base::NodeId;

/// A replica takes part in its group only while its data is of the generation that the catalog
/// names, and that generation is not sealed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    /// 0 for a group that has never been founded anew.
    pub number: u64,
    /// The node whose replica this generation starts from. It keeps every message that it has,
    /// committed or not, and is at first the only voter. The other replicas are erased and rebuilt
    /// from it. `None` in generation 0, and once the founding is on its disk: a founder that later
    /// lost its log must not found the generation again.
    pub(crate) founder: Option<NodeId>,
    /// The replicas have been told to stop, so that their logs can be compared. Only a later
    /// generation undoes this.
    pub(crate) is_sealed: bool,
}

impl Placement {
    /// Generation 0 for a queue that has no replicas.
    pub fn generation(&self) -> Generation {
        match self {
            Self::Replicas { generation, .. } => *generation,
            Self::Local | Self::Home(_) => Generation::default(),
        }
    }

    /// Seals generation `number`, unless the group has moved on. Returns whether anything changed.
    pub(crate) fn seal(&mut self, number: u64) -> bool {
        match self {
            Self::Replicas { generation, .. }
                if generation.number == number && !generation.is_sealed =>
            {
                generation.is_sealed = true;
                true
            }
            _ => false,
        }
    }

    /// Clears the founder of generation `number`. Returns whether anything changed.
    pub(crate) fn confirm_founding(&mut self, number: u64) -> bool {
        match self {
            Self::Replicas { generation, .. } if generation.number == number => {
                generation.founder.take().is_some()
            }
            _ => false,
        }
    }

    /// Begins generation `number`. Returns false if the group has already reached it, so that of
    /// two rival requests only the first counts.
    pub(crate) fn refound(&mut self, number: u64, founder: NodeId) -> bool {
        match self {
            Self::Replicas {
                generation,
                members,
                ..
            } if generation.number < number => {
                *generation = Generation {
                    number,
                    founder: Some(founder),
                    is_sealed: false,
                };
                // A queue is deleted with the last of its members, so the node with the only copy
                // must be one.
                if !members.contains(&founder) {
                    members.push(founder);
                }
                true
            }
            _ => false,
        }
    }
}

impl QueueDef {
    /// The command that stops the replicas of this queue's current generation.
    pub(crate) fn seal_command(&self) -> Command {
        Command::Membership(MembershipCommand::SealQueue {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
            generation: self.placement.generation().number,
        })
    }

    /// The command with which a founder says that it leads this queue's current generation.
    pub(crate) fn confirm_founding_command(&self) -> Command {
        Command::Membership(MembershipCommand::ConfirmFounding {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
            generation: self.placement.generation().number,
        })
    }

    /// The command that founds this queue's next generation from whatever `founder` has on its
    /// disk: a voter's log, a learner's, that of a replica that was being removed, a part of a
    /// snapshot, or nothing.
    pub fn refound_command(&self, founder: NodeId) -> Command {
        Command::Membership(MembershipCommand::RefoundQueue {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
            generation: self.placement.generation().number + 1,
            founder,
        })
    }
}
