//! What a lone node's journal restores, and how it is encoded.

use proptest::prelude::*;

use super::*;

#[test]
fn transient_things_touch_no_disk() {
    let mut fixture = Fixture::new();
    let entries = fixture.journal.len();
    fixture.apply_all([
        queue_with("q", false, None, NO_ARGUMENTS),
        queue_with("mine", true, Some(connection(1)), NO_ARGUMENTS),
    ]);
    fixture.apply_all([
        exchange_with("x", "fanout", false, true, NO_ARGUMENTS),
        bind("x", "q", ""),
        bind("amq.topic", "mine", "#"),
    ]);
    fixture.apply_all([
        bind("amq.topic", "x", "#"),
        Command::ReleaseOwner(connection(1)),
    ]);
    fixture.delete_queue("q");
    assert_eq!(fixture.journal.len(), entries);
}

#[derive(Clone, Copy, Debug)]
enum Action {
    DeclareQueue,
    DeclareExchange,
    DeclareDelayedExchange,
    BindQueue,
    BindExchange,
    Unbind,
    DeleteExchange,
    DeleteQueue,
    ReleaseOwner,
    PutPolicy,
    SetLimit,
    DeleteVhost,
    PutVhost,
}

/// An action that is listed more than once is chosen more often.
const ACTIONS: &[Action] = &[
    Action::DeclareQueue,
    Action::DeclareQueue,
    Action::DeclareExchange,
    Action::DeclareDelayedExchange,
    Action::BindQueue,
    Action::BindQueue,
    Action::BindQueue,
    Action::BindExchange,
    Action::Unbind,
    Action::DeleteExchange,
    Action::DeleteQueue,
    Action::ReleaseOwner,
    Action::PutPolicy,
    Action::SetLimit,
    Action::DeleteVhost,
    Action::PutVhost,
];

/// `first` and `second` choose among three names, and with `flag` they vary the command.
fn step(fixture: &mut Fixture, action: Action, first: u8, second: u8, flag: bool) {
    let queue = &format!("q{first}");
    let source = &format!("x{second}");
    let other_exchange = &format!("x{first}");
    let command = match action {
        Action::DeclareQueue => {
            let owner = (second == 0).then(|| connection(1));
            queue_with(queue, flag, owner, NO_ARGUMENTS)
        }
        Action::DeclareExchange => exchange_with(source, "topic", flag, first == 0, NO_ARGUMENTS),
        Action::DeclareDelayedExchange => {
            let arguments = table! {"x-delayed-type": "direct"};
            exchange_with(source, "x-delayed-message", flag, first == 0, arguments)
        }
        Action::BindQueue => bind(source, queue, if flag { "#" } else { "k" }),
        Action::BindExchange => bind(source, other_exchange, "k"),
        Action::Unbind => {
            let destination = if flag { queue } else { other_exchange };
            Command::Unbind(binding(source, destination, "k"))
        }
        Action::DeleteExchange => Command::DeleteExchange {
            vhost: "/".into(),
            name: source.as_str().into(),
            if_unused: flag,
        },
        Action::DeleteQueue => return fixture.delete_queue(queue),
        Action::ReleaseOwner => Command::ReleaseOwner(connection(1)),
        Action::PutPolicy => {
            let definition = table! {"max-length": i64::from(second)};
            policy(
                PolicyKind::Ordinary,
                source,
                queue,
                second.into(),
                definition,
            )
        }
        Action::SetLimit => Command::SetLimit {
            limit: Limit::VhostQueues,
            of: "/".into(),
            value: flag.then_some(2),
        },
        // Seldom, so that a topology has time to grow.
        Action::DeleteVhost if first + second == 0 => Command::DeleteVhost { name: "/".into() },
        Action::DeleteVhost | Action::PutVhost => vhost("/"),
    };
    // Many are refused, which must leave no trace either.
    let _ = fixture.apply(command);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_journal_and_its_rewrite_both_give_back_all_that_is_durable(
        steps in prop::collection::vec(
            (prop::sample::select(ACTIONS), 0..3u8, 0..3u8, prop::bool::weighted(0.7)),
            0..120,
        ),
    ) {
        let mut fixture = Fixture::new();
        for (action, first, second, flag) in steps {
            step(&mut fixture, action, first, second, flag);
        }
        let durable = fixture.catalog.records();
        let rewritten: Vec<_> = durable.iter().map(Record::encode).collect();
        for loaded in [fixture.restarted().catalog, empty(2).load(&rewritten).unwrap()] {
            prop_assert_eq!(&loaded.records(), &durable);
            let queues = |catalog: &Catalog, all: bool| -> OrdMap<QueueRef, QueueSettings> {
                let kept = catalog.all_queues().filter(|def| all || def.settings.survives_restart);
                kept.map(|def| (def.queue, def.settings.clone())).collect()
            };
            prop_assert_eq!(queues(&loaded, true), queues(&fixture.catalog, false));
        }
    }
}

/// A failure here means that existing data directories would be misread.
#[test]
fn records_keep_their_released_encoding() {
    let mut fixture = Fixture {
        catalog: empty(1),
        journal: Vec::new(),
        changes: Vec::new(),
    };
    let password = Some(Password {
        hashing: Hashing::Md5,
        hash: vec![1, 2],
    });
    let vhost_name = Name::from("/");
    let ann = Name::from("ann");
    fixture.apply_all([
        Command::PutUser {
            name: ann.clone(),
            password,
            tags: Some(vec!["t".into()]),
        },
        vhost("/"),
        Command::SetLimit {
            limit: Limit::VhostQueues,
            of: vhost_name.clone(),
            value: Some(9),
        },
        Command::SetLimit {
            limit: Limit::UserChannels,
            of: ann.clone(),
            value: Some(8),
        },
        permit("ann", ["c", "w", "r"]),
        permit_topics("ann", "w"),
        policy(
            PolicyKind::Operator,
            "p",
            "^q",
            -1,
            table! {"expires": 5i64},
        ),
        Command::SetParameter {
            name: "n".into(),
            json: Some("1".into()),
        },
        exchange("x", "x-delayed-message", table! {"x-delayed-type": "topic"}),
        queue("q", NO_ARGUMENTS),
        bind("x", "q", "k"),
        Command::Unbind(binding("x", "q", "k")),
        Command::DeleteQueue {
            vhost: vhost_name.clone(),
            name: "q".into(),
            id: QueueId((1 << 40) + 1),
        },
        Command::DeleteExchange {
            vhost: vhost_name.clone(),
            name: "x".into(),
            if_unused: false,
        },
        Command::SetParameter {
            name: "n".into(),
            json: None,
        },
        Command::DeletePolicy {
            vhost: vhost_name.clone(),
            kind: PolicyKind::Operator,
            name: "p".into(),
        },
        Command::ClearTopicPermissions {
            vhost: vhost_name.clone(),
            user: ann.clone(),
            exchange: None,
        },
        Command::ClearPermissions {
            vhost: vhost_name.clone(),
            user: ann.clone(),
        },
        Command::DeleteUser { name: ann },
        Command::DeleteVhost { name: vhost_name },
    ]);
    let written: String = fixture
        .journal
        .iter()
        .map(|entry| format!("[{}]\n", entry.escape_ascii()))
        .collect();
    assert_eq!(written, include_str!("records.txt"));
    assert!(fixture.restarted().catalog.records().is_empty());
}

#[test]
fn an_unknown_record_stops_the_load() {
    assert!(
        empty(1)
            .load(&[[99]])
            .unwrap_err()
            .to_string()
            .contains("newer release")
    );
}

#[test]
fn a_journal_that_lost_any_one_record_still_loads_and_routes() {
    let mut fixture = Fixture::new();
    fixture.apply_all([queue("q", NO_ARGUMENTS), bind("amq.fanout", "q", "")]);
    fixture.delete_queue("q");
    fixture.apply_all([queue("q", NO_ARGUMENTS), bind("amq.fanout", "q", "")]);
    for lost in 0..fixture.journal.len() {
        let mut repaired = fixture.restarted();
        repaired.journal.remove(lost);
        let repaired = repaired.restarted();
        assert!(
            repaired.catalog.vhost("/").is_none()
                || repaired.route("amq.fanout", "", NO_ARGUMENTS).len() <= 1
        );
    }
}
