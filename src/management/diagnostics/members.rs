//! What can be wrong with a cluster's members besides being down: a node without a lease, an empty
//! node that waits for a member's place, defaults that the members do not agree on, a link that is
//! relayed, and clocks that disagree.

use super::symptom::Symptom;
use crate::cluster::Member;
use crate::cluster::metadata::replacement;
use crate::management::RequestContext;
use crate::management::access::lease::has_lease;

impl RequestContext {
    pub(super) fn member_symptoms(&self, member: &Member) -> Vec<Symptom> {
        let node_state = &self.state.node_state;
        let Some(cluster) = &node_state.cluster else {
            return Vec::new();
        };
        let mut symptoms = Vec::new();
        if member.id == cluster.me() && !has_lease(node_state) {
            symptoms.push(Symptom::DefinitionsStale);
        }
        if cluster
            .waiting_successor(member.id, &self.catalog)
            .is_some()
        {
            // Queues in vhosts that the caller may not enter are counted, but not named.
            let (visible, hidden): (Vec<_>, Vec<_>) = cluster
                .losses_without(member.id, &self.catalog)
                .into_iter()
                .partition(|loss| self.caller.may_view_vhost(&loss.queue.vhost));
            if !visible.is_empty() || !hidden.is_empty() {
                symptoms.push(Symptom::EmptyNodeWaiting {
                    losses: replacement::summarize(&visible, hidden.len()),
                });
            }
        }
        if let Some(differences) = self.catalog.unmet_defaults(member.id) {
            symptoms.push(Symptom::DefaultsDiffer { differences });
        }
        let reports = cluster.links.reports();
        if let Some(link) = reports.iter().find(|link| link.peer == member.name) {
            if let Some(relay) = link.relayed_by.clone() {
                symptoms.push(Symptom::LinkRelayed { relay });
            }
            if link.clocks_disagree() {
                let offset_millis = link.clock_offset_millis;
                symptoms.push(Symptom::ClocksDisagree { offset_millis });
            }
        }
        symptoms
    }
}
