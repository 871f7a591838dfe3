//! Queue arguments, policies, and the settings that follow from both.

use std::time::Duration;

use PolicyKind::{Operator, Ordinary};

use super::*;
use crate::message::{DelayedRetry, Overflow, RetryOn};

#[test]
fn an_invalid_argument_is_named_and_makes_nothing() {
    let mut fixture = Fixture::new();
    for arguments in [
        table! {"x-message-ttl": "1000"},
        table! {"x-message-ttl": i64::MAX},
        table! {"x-expires": 0},
        table! {"x-max-priority": 256},
        table! {"x-overflow": "drop-tail"},
        table! {"x-single-active-consumer": "true"},
        table! {"x-dead-letter-routing-key": "alone"},
        table! {"x-queue-type": "stream"},
        table! {"x-max-age": "1D"},
        table! {"x-queue-mode": "lazy", "x-queue-type": "quorum"},
    ] {
        let name = String::from_utf8_lossy(arguments.iter().next().unwrap().0).into_owned();
        assert!(
            fixture
                .refuses(queue("q", arguments), 406)
                .starts_with(&format!("invalid arg '{name}'")),
            "{name}"
        );
    }
}

#[test]
fn a_quorum_queue_has_its_own_priorities_and_delivery_limit() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        queue(
            "plain",
            table! {"x-queue-type": "quorum", "x-max-priority": 3},
        ),
        queue("classic", NO_ARGUMENTS),
    ]);
    fixture.apply_all([queue(
        "endless",
        table! {"x-queue-type": "quorum", "x-delivery-limit": -1},
    )]);
    let of = |name| {
        (
            fixture.settings(name).max_priority,
            fixture.settings(name).delivery_limit,
        )
    };
    assert_eq!(
        [of("plain"), of("endless"), of("classic")],
        [(31, Some(20)), (31, None), (0, None)]
    );
    fixture.apply_all([policy(
        Operator,
        "cap",
        "",
        0,
        table! {"delivery-limit": 50},
    )]);
    assert_eq!(fixture.settings("endless").delivery_limit, Some(50));
}

#[test]
fn a_default_of_quorum_spares_queues_that_cannot_be_one() {
    let mut fixture = Fixture::new();
    fixture.apply_all([Command::PutVhost {
        name: "/".into(),
        description: None,
        tags: None,
        default_queue_type: Some(QueueKind::Quorum),
        protected: None,
        creator: None,
    }]);
    fixture.apply_all([
        queue("durable", NO_ARGUMENTS),
        queue_with("transient", false, None, NO_ARGUMENTS),
    ]);
    assert_eq!(
        (
            fixture.settings("durable").kind,
            fixture.settings("transient").kind
        ),
        (QueueKind::Quorum, QueueKind::Classic)
    );
}

#[test]
fn the_lowest_limit_holds_and_otherwise_the_argument() {
    let mut fixture = Fixture::new();
    let arguments = table! {"x-max-length": 5, "x-message-ttl": 1, "x-overflow": "reject-publish", "x-delayed-retry-min": 7};
    let high = table! {
        "max-length": 4, "message-ttl": 9, "overflow": "drop-head", "max-priority": 9, "delayed-retry-type": "failed"
    };
    fixture.apply_all([
        queue("q", arguments),
        policy(Ordinary, "low", "q", 1, table! {"expires": 1}),
    ]);
    fixture.apply_all([
        policy(Ordinary, "high", "q", 2, high),
        policy(
            Operator,
            "cap",
            "q",
            0,
            table! {"max-length": 3, "max-priority": 20},
        ),
    ]);
    let delay = Duration::from_millis(7);
    let expected = QueueSettings {
        survives_restart: true,
        max_length: Some(3),
        message_ttl: Some(Duration::from_millis(1)),
        overflow: Overflow::RejectPublish,
        max_priority: 9,
        delayed_retry: Some(DelayedRetry {
            on: RetryOn::Failed,
            min: delay,
            max: delay,
        }),
        ..QueueSettings::default()
    };
    assert_eq!(
        (fixture.settings("q"), fixture.restarted().settings("q")),
        (expected.clone(), expected)
    );
}

#[test]
fn shards_reconfigure_only_the_queues_that_a_policy_changes() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        queue("tight", table! {"x-max-length": 1}),
        queue("loose", NO_ARGUMENTS),
        exchange("x", "direct", NO_ARGUMENTS),
    ]);
    fixture.apply_all([policy(
        Ordinary,
        "p",
        ".*",
        0,
        table! {"max-length": 2, "alternate-exchange": "amq.fanout"},
    )]);
    let [CatalogChange::PoliciesChanged(change)] = &fixture.changes[..] else {
        panic!("{:?}", fixture.changes)
    };
    let is_changed = |name| {
        let def = fixture.vhost().queue(name).unwrap();
        change.apply_to(def).is_some()
    };
    assert_eq!(["tight", "loose"].map(is_changed), [false, true]);
    let alternate = |fixture: &Fixture| {
        let vhost = fixture.vhost();
        vhost.alternate_of(vhost.exchange("x").unwrap()).cloned()
    };
    assert_eq!(alternate(&fixture).as_deref(), Some("amq.fanout"));
    fixture.apply_all([Command::DeletePolicy {
        vhost: "/".into(),
        kind: Ordinary,
        name: "p".into(),
    }]);
    assert_eq!(
        (fixture.settings("loose").max_length, alternate(&fixture)),
        (None, None)
    );
}

#[test]
fn a_policy_with_a_key_for_another_type_is_passed_over_whole() {
    let for_quorum = [
        table! {"delivery-limit": 2},
        table! {"dead-letter-strategy": "at-least-once"},
        table! {"max-in-memory-length": 1},
        table! {"max-in-memory-bytes": 1},
        table! {"target-group-size": 3},
    ];
    let for_classic = [
        table! {"queue-mode": "lazy"},
        table! {"queue-master-locator": "balanced"},
    ];
    let for_both = [
        table! {"max-priority": 5},
        table! {"delayed-retry-type": "all"},
        table! {"queue-version": 2},
        table! {"overflow": "reject-publish-dlx"},
    ];
    for (definitions, expected) in [
        (&for_quorum[..], [3, 1]),
        (&for_classic[..], [1, 3]),
        (&for_both[..], [1, 1]),
    ] {
        for definition in definitions {
            let mut definition = definition.clone();
            definition.insert("max-length", Value::from(1));
            let mut fixture = Fixture::new();
            fixture.apply_all([
                queue("classic", NO_ARGUMENTS),
                policy(Ordinary, "high", "", 9, definition.clone()),
                policy(Ordinary, "low", "", 1, table! {"max-length": 3}),
                queue("quorum", table! {"x-queue-type": "quorum"}),
            ]);
            for fixture in [&fixture, &fixture.restarted()] {
                let limits = ["classic", "quorum"].map(|name| fixture.settings(name).max_length);
                assert_eq!(limits, expected.map(Some), "{definition:?}");
            }
        }
    }
}
