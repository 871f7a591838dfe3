//! The hidden queues: deleted ones that drain, and those of delayed exchanges.

use super::*;
use crate::base::{NodeId, Timestamp};

const A: NodeId = NodeId(0xa << 44);
const B: NodeId = NodeId(0xb << 44);
const DELETED_AT: Timestamp = Timestamp(1234);

fn with_dead_letters() -> Table {
    table!("x-dead-letter-exchange": "dlx")
}

fn deletion(def: &QueueDef) -> Command {
    let mut command = def.deletion();
    command.keep_dead_letters(DELETED_AT);
    command
}

fn delete(rig: &mut Rig, name: &str) -> Arc<QueueDef> {
    let def = rig.vhost().queue(name).unwrap().clone();
    rig.all([deletion(&def)]);
    def
}

fn draining(catalog: &Catalog) -> Vec<(QueueRef, QueueSettings)> {
    let all = catalog.all_queues().filter(|def| def.is_draining());
    all.map(|def| (def.queue, def.settings.clone())).collect()
}

/// Node A's catalog, once it has formed a cluster with B.
fn clustered(lone: &Catalog) -> Catalog {
    let roster = Members::new([(A, "a".into()), (B, "b".into())]);
    let mut catalog = empty(9);
    let image = lone.to_snapshot_by(A, roster);
    catalog.install(image, A, &mut Vec::new()).unwrap();
    catalog
}

fn apply_from(catalog: &mut Catalog, node: NodeId, up: &[NodeId], command: Command) {
    let origin = Origin {
        node,
        up: up.to_vec(),
        drained: Vec::new(),
    };
    let outcome = catalog.apply_from(&origin, command, &mut Effects::default());
    outcome.unwrap();
}

#[test]
fn deleted_queue_frees_its_name_and_drains_across_restarts_until_it_is_removed() {
    let mut rig = Rig::new();
    rig.all([queue("q", with_dead_letters()), bind("amq.fanout", "q", "")]);
    let deleted = delete(&mut rig, "q");
    assert!(matches!(&rig.changes[..], [change] if change.ends_a_queue()));
    rig.all([queue("q", NONE), deletion(&deleted)]);

    let expected = draining(&rig.catalog);
    assert_eq!(expected.len(), 1);
    let mut compacted = rig.restarted();
    compacted.journal = rig.catalog.records().iter().map(Record::encode).collect();
    for mut rig in [rig.restarted(), compacted.restarted()] {
        assert_eq!(draining(&rig.catalog), expected);
        assert_eq!(rig.route("", "q", NONE), ["q"]);
        assert_eq!(rig.route("amq.fanout", "", NONE), [""; 0]);
        rig.all([deleted.removal()]);
        assert_eq!(draining(&rig.restarted().catalog), []);
    }
}

#[test]
fn queue_that_can_keep_no_dead_letters_is_deleted_in_one_step() {
    let mut rig = Rig::new();
    let transient = queue_with("transient", false, None, with_dead_letters());
    rig.all([queue("plain", NONE), transient]);
    for name in ["plain", "transient"] {
        delete(&mut rig, name);
        assert!(matches!(rig.changes[..], [Change::QueueDeleted(_)]));
    }
}

#[test]
fn draining_queue_is_in_a_clusters_image_and_goes_with_its_only_node() {
    let mut rig = Rig::new();
    rig.all([queue("q", with_dead_letters())]);
    delete(&mut rig, "q");
    let mut catalog = clustered(&rig.catalog);
    assert_eq!(draining(&catalog), draining(&rig.catalog));
    assert_eq!(catalog.all_queues().count(), 1);

    let forget = Membership::Forget { name: "a".into() };
    apply_from(&mut catalog, B, &[B], Command::Membership(forget));
    assert_eq!(catalog.all_queues().count(), 0);
}

#[test]
fn delayed_exchange_is_replicated_unless_an_old_journal_declared_it() {
    let declare = |name| {
        exchange(
            name,
            "x-delayed-message",
            table!("x-delayed-type": "fanout"),
        )
    };
    let mut catalog = clustered(&Rig::new().catalog);
    apply_from(&mut catalog, A, &[A, B], declare("old"));
    apply_from(&mut catalog, A, &[A, B], declare("new").for_cluster());
    let nodes = |catalog: &Catalog, name: &str| {
        let def = catalog.all_queues().find(|def| &*def.name == name);
        def.unwrap().placement.nodes().to_vec()
    };
    assert_eq!(nodes(&catalog, "old"), [A]);
    assert_eq!(nodes(&catalog, "new"), [A, B]);

    let forget = Membership::Forget { name: "b".into() };
    apply_from(&mut catalog, A, &[A], Command::Membership(forget));
    assert_eq!(nodes(&catalog, "new"), [A]);
    assert!(catalog.vhost("/").unwrap().queue("new").is_none());
}
