//! The catalogs of several nodes, given the same commands.

use std::collections::BTreeSet;

use super::*;
use crate::base::NodeId;

const A: NodeId = NodeId(0xa << 44);
const B: NodeId = NodeId(0xb << 44);
const C: NodeId = NodeId(0xc << 44);
const D: NodeId = NodeId(0xd << 44);

/// The catalogs of A and B, in a cluster with C.
struct Pair {
    catalogs: [Catalog; 2],
    up: Vec<NodeId>,
}

impl Pair {
    fn new() -> Self {
        let members = Members::new([(A, "a".into()), (B, "b".into()), (C, "c".into())]);
        let lone = Fixture::new().catalog;
        Self {
            catalogs: [A, B].map(|me| installed(lone.to_snapshot_as(A, members.clone()), me)),
            up: vec![A, B, C],
        }
    }

    #[track_caller]
    fn apply(&mut self, node: NodeId, command: Command) -> Result<Outcome, Error> {
        let origin = Origin {
            node,
            up: self.up.clone(),
            drained: Vec::new(),
        };
        let [one, other] = self.catalogs.each_mut().map(|catalog| {
            catalog.apply_from(&origin, command.clone(), &mut CatalogEffects::default())
        });
        assert_eq!(one, other);
        one
    }

    fn apply_all(&mut self, node: NodeId, commands: impl IntoIterator<Item = Command>) {
        for command in commands {
            self.apply(node, command).unwrap();
        }
    }

    fn nodes(&self, queue: &str) -> Option<Vec<NodeId>> {
        self.catalogs[0]
            .all_queues()
            .find(|def| *def.name == *queue)
            .map(|def| def.placement.nodes().to_vec())
    }
}

fn installed(snapshot: CatalogSnapshot, me: NodeId) -> Catalog {
    let mut catalog = empty(9);
    catalog.install(snapshot, me, &mut Vec::new()).unwrap();
    catalog
}

fn quorum(name: &str) -> Command {
    queue(name, table! { "x-queue-type": "quorum" })
}

/// One queue of each kind, all of which C holds. C is down.
fn with_queues_on_c() -> Pair {
    let mut pair = Pair::new();
    let delayed = exchange(
        "xd",
        "x-delayed-message",
        table! { "x-delayed-type": "direct" },
    );
    let transient = [
        queue_with("transient", false, None, NO_ARGUMENTS),
        queue_with("own", true, Some(connection(1)), NO_ARGUMENTS),
    ];
    pair.apply_all(
        C,
        [
            queue("classic", NO_ARGUMENTS),
            quorum("quorum"),
            delayed,
            bind("amq.direct", "classic", "k"),
        ],
    );
    pair.apply_all(C, transient);
    pair.up = vec![A, B];
    pair
}

#[test]
fn same_connection_id_on_two_nodes_is_two_owners_even_through_a_snapshot() {
    let mut pair = Pair::new();
    pair.apply_all(
        A,
        [queue_with("of-a", false, Some(connection(1)), NO_ARGUMENTS)],
    );
    pair.apply_all(
        B,
        [queue_with("of-b", false, Some(connection(1)), NO_ARGUMENTS)],
    );
    pair.catalogs[1] = installed(pair.catalogs[0].to_snapshot(), B);
    let may_use = |catalog: &Catalog| {
        ["of-a", "of-b"].map(|name| {
            catalog
                .vhost("/")
                .unwrap()
                .usable_queue(name, Some(connection(1)))
                .is_ok()
        })
    };
    assert_eq!(
        pair.catalogs.each_ref().map(may_use),
        [[true, false], [false, true]]
    );
    pair.apply_all(B, [Command::ReleaseOwner(connection(1))]);
    assert_eq!(
        (pair.nodes("of-a"), pair.nodes("of-b")),
        (Some(vec![A]), None)
    );
}

#[test]
fn leaders_are_spread_over_nodes_and_logs_and_avoid_a_node_that_is_down() {
    let mut pair = Pair::new();
    pair.apply_all(A, (0..6).map(|number| quorum(&format!("q{number}"))));
    let places = pair.catalogs[0]
        .all_queues()
        .map(|def| (def.placement.nodes()[0], def.queue.log));
    assert_eq!(places.collect::<BTreeSet<_>>().len(), 6);
    pair.up = vec![A, B];
    pair.apply_all(A, ["r", "s"].map(quorum));
    assert_eq!(
        [pair.nodes("r").unwrap(), pair.nodes("s").unwrap()],
        [[A, B, C], [B, A, C]]
    );
}

#[test]
fn forgotten_node_takes_only_what_it_alone_held() {
    let mut pair = with_queues_on_c();
    assert!(
        pair.apply(
            A,
            Command::Membership(MembershipCommand::Forget { name: "b".into() })
        )
        .is_err()
    );
    pair.apply_all(
        A,
        [Command::Membership(MembershipCommand::Forget {
            name: "c".into(),
        })],
    );
    let left = ["classic", "quorum", "xd", "transient", "own"].map(|name| pair.nodes(name));
    assert_eq!(left, [None, Some(vec![A, B]), Some(vec![A]), None, None]);
}

#[test]
fn successor_gets_the_replicas_and_new_classic_queues_with_the_old_bindings() {
    let mut pair = with_queues_on_c();
    let old = pair.catalogs[0]
        .vhost("/")
        .unwrap()
        .queue("classic")
        .unwrap()
        .queue
        .id;
    pair.apply_all(
        A,
        [Command::Membership(MembershipCommand::Admit {
            node: D,
            name: "c".into(),
        })],
    );
    let left = ["classic", "quorum", "xd", "transient"].map(|name| pair.nodes(name));
    assert_eq!(
        left,
        [Some(vec![D]), Some(vec![A, B, D]), Some(vec![D]), None]
    );
    let fixture = Fixture {
        catalog: pair.catalogs[1].clone(),
        journal: Vec::new(),
        changes: Vec::new(),
    };
    assert_ne!(fixture.vhost().queue("classic").unwrap().queue.id, old);
    assert_eq!(fixture.route("amq.direct", "k", NO_ARGUMENTS), ["classic"]);
}

#[test]
fn snapshot_tells_the_shards_only_what_differs() {
    let mut pair = with_queues_on_c();
    let mut behind = pair.catalogs[1].clone();
    let drop_replica = MembershipCommand::DeleteReplica {
        vhost: "/".into(),
        queue: "quorum".into(),
        node: "c".into(),
    };
    pair.apply_all(
        A,
        [MembershipCommand::Evict(C), drop_replica].map(Command::Membership),
    );
    pair.apply_all(A, [queue("new", NO_ARGUMENTS)]);
    let mut changes = Vec::new();
    behind
        .install(pair.catalogs[0].to_snapshot(), B, &mut changes)
        .unwrap();
    let told = changes.iter().filter_map(|change| match change {
        CatalogChange::QueueCreated(def) => Some(format!("+{}", def.name)),
        CatalogChange::QueueChanged(def) => Some(format!("~{}", def.name)),
        CatalogChange::QueueDeleted(def) => Some(format!("-{}", def.name)),
        _ => None,
    });
    assert!(
        told.collect::<BTreeSet<_>>()
            .iter()
            .eq(["+new", "-own", "-transient", "~quorum"])
    );
    assert_eq!(behind.records().len(), pair.catalogs[1].records().len());
}

#[test]
fn replica_is_neither_added_on_a_node_that_is_down_nor_deleted_if_it_is_the_last() {
    let add = |node: &str| {
        Command::Membership(MembershipCommand::AddReplica {
            vhost: "/".into(),
            queue: "quorum".into(),
            node: node.into(),
        })
    };
    let delete = |node: &str| {
        Command::Membership(MembershipCommand::DeleteReplica {
            vhost: "/".into(),
            queue: "quorum".into(),
            node: node.into(),
        })
    };
    let mut pair = with_queues_on_c();
    assert_eq!(pair.apply(A, add("c")), Ok(Outcome::Unchanged));
    assert_eq!(pair.apply(A, delete("c")), Ok(Outcome::Deleted));
    assert_eq!(pair.apply(A, delete("c")), Ok(Outcome::Absent));
    assert_eq!(
        pair.apply(A, add("c")).unwrap_err().text,
        "node 'c' is down, and cannot take a replica of queue 'quorum' in vhost '/'"
    );
    assert_eq!(pair.apply(A, delete("a")), Ok(Outcome::Deleted));
    assert_eq!(
        pair.apply(A, delete("b")).unwrap_err().text,
        "node 'b' has the only replica of queue 'quorum' in vhost '/'"
    );
    assert_eq!(pair.apply(A, add("a")), Ok(Outcome::Created));
    assert_eq!(pair.nodes("quorum"), Some(vec![B, A]));
}

#[test]
fn first_of_two_rival_refoundings_counts_and_survives_a_snapshot() {
    let mut pair = with_queues_on_c();
    let find = |catalog: &Catalog| catalog.vhost("/").unwrap().queue("quorum").unwrap().clone();
    let def = find(&pair.catalogs[0]);
    assert_eq!(pair.apply(A, def.seal_command()), Ok(Outcome::Updated));
    assert!(pair.apply(A, def.refound_command(D)).is_err());
    assert_eq!(pair.apply(B, def.refound_command(B)), Ok(Outcome::Updated));
    assert_eq!(
        pair.apply(A, def.refound_command(A)),
        Ok(Outcome::Unchanged)
    );
    assert_eq!(pair.apply(A, def.seal_command()), Ok(Outcome::Unchanged));

    let bytes = postcard::to_stdvec(&pair.catalogs[0].to_snapshot()).unwrap();
    let restored = installed(postcard::from_bytes(&bytes).unwrap(), B);
    let expected = crate::catalog::Generation {
        number: 1,
        founder: Some(B),
        is_sealed: false,
    };
    assert_eq!(find(&restored).placement.generation(), expected);
}

#[test]
fn placement_stored_without_a_generation_is_of_the_first() {
    let stored: crate::catalog::Placement = postcard::from_bytes(&[2, 1, 7, 1, 7]).unwrap();
    assert_eq!(stored, crate::catalog::Placement::replicas(vec![NodeId(7)]));
}

#[test]
fn admission_without_an_operator_gives_up_no_queue() {
    let admit = |predecessor| {
        Command::Membership(MembershipCommand::AdmitWithoutLoss {
            node: D,
            name: "c".into(),
            predecessor,
        })
    };
    assert!(with_queues_on_c().apply(A, admit(Some(C))).is_err());

    let mut pair = Pair::new();
    pair.apply_all(
        C,
        [quorum("quorum"), queue_with("t", false, None, NO_ARGUMENTS)],
    );
    pair.up = vec![A, B];
    assert!(pair.apply(A, admit(None)).is_err());
    assert_eq!(pair.apply(A, admit(Some(C))), Ok(Outcome::Created));
}

fn limited() -> Defaults {
    Defaults {
        vhost_max: Some(7),
        ..Defaults::default()
    }
}

#[test]
fn defaults_change_when_the_last_member_that_differed_is_forgotten() {
    let mut pair = Pair::new();
    for (node, name, defaults) in [
        (C, "c", Defaults::default()),
        (A, "a", limited()),
        (B, "b", limited()),
    ] {
        let name = name.into();
        pair.apply_all(
            node,
            [Command::Membership(MembershipCommand::Booted {
                name,
                defaults,
            })],
        );
    }
    assert_eq!(pair.catalogs[0].defaults(), Defaults::default());
    pair.up = vec![A, B];
    pair.apply_all(
        A,
        [Command::Membership(MembershipCommand::Forget {
            name: "c".into(),
        })],
    );
    assert_eq!(pair.catalogs[0].defaults(), limited());
}

#[test]
fn start_in_an_old_journal_still_sets_the_defaults_at_once() {
    let mut pair = Pair::new();
    let started = MembershipCommand::Started {
        name: "c".into(),
        defaults: limited(),
    };
    pair.apply_all(C, [Command::Membership(started)]);
    assert_eq!(pair.catalogs[0].defaults(), limited());
}
