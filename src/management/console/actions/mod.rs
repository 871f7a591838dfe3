//! Everything that the console can change.
//!
//! Each action reads its form and calls an operation, which checks the user's rights and validates
//! the input. The fields of a new object are passed as the JSON that the API would take.

pub(super) mod admin;
pub(super) mod bridges;
pub(super) mod messages;
pub(super) mod nodes;
pub(super) mod policies;
pub(super) mod topology;
pub(super) mod transfers;
pub(super) mod users;

use super::action::Action;
use crate::management::{Error, Result};

static GROUPS: [&[&Action]; 8] = [
    admin::ALL,
    bridges::ALL,
    messages::ALL,
    nodes::ALL,
    policies::ALL,
    topology::ALL,
    transfers::ALL,
    users::ALL,
];

/// The action whose button has this label.
pub(super) fn named(label: &str) -> Result<&'static Action> {
    GROUPS
        .into_iter()
        .flatten()
        .copied()
        .find(|action| action.label == label)
        .ok_or_else(|| Error::bad_request(format!("There is no action '{label:.60}'")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_action_is_found_by_its_own_label() {
        for action in GROUPS.concat() {
            assert!(std::ptr::eq(named(action.label).unwrap(), action));
        }
    }
}
