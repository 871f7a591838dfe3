use super::*;
use crate::auth::{Permission, Resource, Verdicts};

#[test]
fn only_the_right_password_of_a_known_user_is_admitted() {
    let mut fixture = Fixture::new();
    for hashing in [Hashing::Sha256, Hashing::Sha512, Hashing::Md5] {
        fixture.apply_all([Command::PutUser {
            name: "bob".into(),
            password: Some(Password::new(hashing, b"pw")),
            tags: None,
        }]);
        let catalog = fixture.restarted().catalog;
        let admits = |name, password: &[u8]| catalog.authenticate(name, password).is_some();
        assert_eq!(
            [
                admits("bob", b"pw"),
                admits("bob", b"pW"),
                admits("bob", b""),
                admits("eve", b"pw")
            ],
            [true, false, false, false]
        );
    }
    assert!(!Password::none(Hashing::Sha256).matches(b"pw"));
}

#[test]
fn patterns_are_unanchored_may_look_ahead_and_fail_closed() {
    let mut fixture = Fixture::new();
    fixture.apply_all([permit(
        "ann",
        [r"^(?!amq\.)é?\w{1,200}$", "orders", r"^(a|aa)+\1(?=b)"],
    )]);
    let access = fixture.catalog.access("ann", "/").unwrap();
    let may = |permission, name: &str| {
        access
            .check(permission, Resource::Queue(name), &mut Verdicts::default())
            .is_ok()
    };
    assert!(may(Permission::Configure, "émail") && !may(Permission::Configure, "amq.x"));
    assert!(may(Permission::Write, "eu.orders.new") && !may(Permission::Write, "ORDERS"));
    assert!(may(Permission::Read, "aab") && !may(Permission::Read, &"a".repeat(255)));
    for pattern in [
        "(".into(),
        "a".repeat(20_000),
        "((a{1000}){1000}){1000}".into(),
        "(".repeat(5000),
    ] {
        fixture.refuses(permit("ann", [&pattern, "", ""]), 406);
    }
}

#[test]
fn a_name_in_a_topic_permission_is_text_and_not_a_pattern() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        user("a.b"),
        permit("a.b", [".*"; 3]),
        permit_topics("a.b", "^{username}-{vhost}$"),
    ]);
    let access = fixture.catalog.access("a.b", "/").unwrap();
    let may = |exchange, key: &[u8]| {
        access
            .check_topic(
                Permission::Write,
                fixture.vhost().exchange(exchange).unwrap(),
                key,
                &mut Verdicts::default(),
            )
            .is_ok()
    };
    assert_eq!(
        [
            may("amq.topic", b"a.b-/"),
            may("amq.topic", b"axb-/"),
            may("amq.direct", b"any")
        ],
        [true, false, true]
    );
    assert!(
        access
            .check_command(
                &bind("amq.topic", "q", "#"),
                fixture.vhost(),
                &mut Verdicts::default()
            )
            .is_err()
    );
}

#[test]
fn a_deleted_vhost_takes_its_queues_and_permissions() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        queue("q", NO_ARGUMENTS),
        user("bob"),
        permit("bob", [".*"; 3]),
        permit_topics("bob", ""),
    ]);
    let before = fixture.catalog.access_version();
    fixture.apply_all([Command::DeleteVhost { name: "/".into() }]);
    assert!(matches!(
        &fixture.changes[..],
        [CatalogChange::QueueDeleted(_), CatalogChange::AccessChanged]
    ));
    fixture.apply_all([vhost("/")]);
    assert!(
        fixture.catalog.access_version() > before && fixture.catalog.access("bob", "/").is_none()
    );
    assert!(
        fixture
            .catalog
            .user("bob")
            .unwrap()
            .topic_permissions
            .is_empty()
    );
}
