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
    let mut command = def.delete_command();
    command.keep_dead_letters(DELETED_AT);
    command
}

fn delete(fixture: &mut Fixture, name: &str) -> Arc<QueueDef> {
    let def = fixture.vhost().queue(name).unwrap().clone();
    fixture.apply_all([deletion(&def)]);
    def
}

fn draining(catalog: &Catalog) -> Vec<(QueueRef, QueueSettings)> {
    let all = catalog.all_queues().filter(|def| def.is_draining());
    all.map(|def| (def.queue, def.settings.clone())).collect()
}

/// Node A's catalog, once it has formed a cluster with B.
fn clustered(lone: &Catalog) -> Catalog {
    let members = Members::new([(A, "a".into()), (B, "b".into())]);
    let mut catalog = empty(9);
    let snapshot = lone.to_snapshot_as(A, members);
    catalog.install(snapshot, A, &mut Vec::new()).unwrap();
    catalog
}

fn apply_from(catalog: &mut Catalog, node: NodeId, up: &[NodeId], command: Command) {
    let origin = Origin {
        node,
        up: up.to_vec(),
        drained: Vec::new(),
    };
    let outcome = catalog.apply_from(&origin, command, &mut CatalogEffects::default());
    outcome.unwrap();
}

#[test]
fn deleted_queue_frees_its_name_and_drains_across_restarts_until_it_is_removed() {
    let mut fixture = Fixture::new();
    fixture.apply_all([queue("q", with_dead_letters()), bind("amq.fanout", "q", "")]);
    let deleted = delete(&mut fixture, "q");
    assert!(matches!(&fixture.changes[..], [change] if change.ends_a_queue()));
    fixture.apply_all([queue("q", NO_ARGUMENTS), deletion(&deleted)]);

    let expected = draining(&fixture.catalog);
    assert_eq!(expected.len(), 1);
    let mut compacted = fixture.restarted();
    compacted.journal = fixture
        .catalog
        .records()
        .iter()
        .map(Record::encode)
        .collect();
    for mut fixture in [fixture.restarted(), compacted.restarted()] {
        assert_eq!(draining(&fixture.catalog), expected);
        assert_eq!(fixture.route("", "q", NO_ARGUMENTS), ["q"]);
        assert_eq!(fixture.route("amq.fanout", "", NO_ARGUMENTS), [""; 0]);
        fixture.apply_all([deleted.remove_command()]);
        assert_eq!(draining(&fixture.restarted().catalog), []);
    }
}

#[test]
fn queue_that_can_keep_no_dead_letters_is_deleted_in_one_step() {
    let mut fixture = Fixture::new();
    let transient = queue_with("transient", false, None, with_dead_letters());
    fixture.apply_all([queue("plain", NO_ARGUMENTS), transient]);
    for name in ["plain", "transient"] {
        delete(&mut fixture, name);
        assert!(matches!(
            fixture.changes[..],
            [CatalogChange::QueueDeleted(_)]
        ));
    }
}

#[test]
fn draining_queue_is_in_a_clusters_snapshot_and_goes_with_its_only_node() {
    let mut fixture = Fixture::new();
    fixture.apply_all([queue("q", with_dead_letters())]);
    delete(&mut fixture, "q");
    let mut catalog = clustered(&fixture.catalog);
    assert_eq!(draining(&catalog), draining(&fixture.catalog));
    assert_eq!(catalog.all_queues().count(), 1);

    let forget = MembershipCommand::Forget { name: "a".into() };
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
    let mut catalog = clustered(&Fixture::new().catalog);
    apply_from(&mut catalog, A, &[A, B], declare("old"));
    apply_from(&mut catalog, A, &[A, B], declare("new").for_cluster());
    let nodes = |catalog: &Catalog, name: &str| {
        let def = catalog.all_queues().find(|def| &*def.name == name);
        def.unwrap().placement.nodes().to_vec()
    };
    assert_eq!(nodes(&catalog, "old"), [A]);
    assert_eq!(nodes(&catalog, "new"), [A, B]);

    let forget = MembershipCommand::Forget { name: "b".into() };
    apply_from(&mut catalog, A, &[A], Command::Membership(forget));
    assert_eq!(nodes(&catalog, "new"), [A]);
    assert!(catalog.vhost("/").unwrap().queue("new").is_none());
}
