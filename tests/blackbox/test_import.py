"""An import is all or nothing, and all that an operator sets up outlives a kill -9."""

import copy
import json

import pytest

from harness.broker import REPOSITORY
from support import connection_error, letters
from wire import ChannelClosed, Closed

SHOP = json.loads((REPOSITORY / "tests/conformance/operations/samples/definitions.json").read_text())
VHOST = SHOP["queues"][0]["vhost"]
QUEUE = {"vhost": VHOST, "durable": True, "auto_delete": False, "arguments": {}}
BINDING = {"vhost": VHOST, "source": "amq.direct", "destination_type": "queue", "routing_key": "", "arguments": {}}
POLICY = {"vhost": VHOST, "pattern": "", "apply-to": "all", "priority": 0, "definition": {"max-length": 1}}

# Each names something `culprit`.
FAULTS = {
    "argument": ("queues", QUEUE | {"name": "culprit", "arguments": {"x-max-length": -1}}),
    "vhost": ("queues", QUEUE | {"name": "q", "vhost": "culprit"}),
    "exchange type": ("exchanges", QUEUE | {"name": "culprit", "type": "unheard-of"}),
    "binding": ("bindings", BINDING | {"destination": "culprit"}),
    "pattern": ("policies", POLICY | {"name": "culprit", "pattern": "("}),
    "user": ("permissions", {"user": "culprit", "vhost": VHOST, "configure": "", "write": "", "read": ""}),
}


def shop_with(section, entry):
    definitions = copy.deepcopy(SHOP)
    definitions[section].append(entry)
    return definitions


def test_failed_import_names_the_entry_and_changes_nothing(broker, subtests):
    before = broker.api.get("definitions")
    for name, fault in FAULTS.items():
        with subtests.test(name):
            reply = broker.api.send("POST", "definitions", shop_with(*fault))
            assert reply.status_code == 400 and "culprit" in reply.json()["reason"]
            assert broker.api.get("definitions") == before
    assert broker.crash().api.get("definitions") == before


def test_dry_run_lists_what_would_change_and_changes_nothing(broker):
    def dry_run(definitions):
        return broker.api.send("POST", "definitions", definitions, params={"dry_run": "true"})

    before = broker.api.get("definitions")
    listed = dry_run(SHOP).text
    assert [entry["name"] for entry in SHOP["queues"] + SHOP["policies"] if entry["name"] not in listed] == []
    assert dry_run(shop_with(*FAULTS["binding"])).status_code == 400
    assert broker.api.get("definitions") == before

    broker.api.post("definitions", SHOP)
    listed = dry_run(shop_with("queues", QUEUE | {"name": "newcomer"})).text
    assert "newcomer" in listed
    assert [entry["name"] for entry in SHOP["queues"] if entry["name"] in listed] == []


def test_retired_mirroring_keys_are_dropped_with_a_warning(broker):
    mirrored = POLICY | {"name": "old", "vhost": "/", "definition": {"ha-mode": "all", "max-length": 5}}
    broker.api.post("definitions", {"policies": [mirrored]})
    assert broker.api.get("policies/%2F/old")["definition"] == {"max-length": 5}
    broker.await_log("ha-mode")


def test_faulty_file_at_boot_stops_the_start_and_leaves_nothing(new_broker):
    broker = new_broker()
    (file := broker.home / "definitions.json").write_text(json.dumps(shop_with(*FAULTS["binding"])))
    broker.config = f"load_definitions = {file}"
    assert "culprit" in broker.refuses_to_start()
    broker.config = ""
    assert [vhost["name"] for vhost in broker.start().api.get("vhosts")] == ["/"]


def test_export_loads_into_an_empty_broker_and_outlives_a_crash(broker, new_broker):
    broker.api.post("definitions", SHOP)
    exported = broker.api.get("definitions")
    assert broker.crash().api.get("definitions") == exported
    other = new_broker(shards=3).start()
    other.api.post("definitions", exported)
    assert other.api.get("definitions") == exported


def test_access_rules_limits_and_policies_still_bite_after_a_restart(broker, reboot):
    api = broker.api
    api.put("vhosts/shop")
    api.add_user("app", "management", "shop", configure="^app")
    api.put("topic-permissions/shop/app", {"exchange": "amq.topic", "write": "^eu", "read": ".*"})
    api.put("vhost-limits/shop/max-queues", {"value": 1})
    api.put("user-limits/app/max-connections", {"value": 1})
    api.put("policies/shop/p", {"pattern": "", "definition": {"max-length": 3}})
    api.put("operator-policies/shop/p", {"pattern": "", "definition": {"max-length": 2}})
    api.put("global-parameters/note", {"value": {"owner": "ops"}})
    api.put("users/app", {"password": "changed", "tags": "monitoring"})

    api = reboot(broker).api
    assert (api.get("users/app")["tags"], api.get("global-parameters/note")["value"]) == (
        ["monitoring"],
        {"owner": "ops"},
    )
    with connection_error(403, None):
        broker.connect("app", "app-pw", "shop")
    ch = broker.channel("app", "changed", "shop")
    with pytest.raises(Closed, match="530"):
        broker.connect("app", "changed", "shop")
    with pytest.raises(ChannelClosed, match="403"):
        ch.connection.channel().declare_queue("other")
    ch.declare_queue("app-1")
    ch.put("app-1", "abc")
    assert letters(ch.drain("app-1")) == "bc"
    with pytest.raises(ChannelClosed, match="406.*limit"):
        ch.connection.channel().declare_queue("app-2")
    with pytest.raises(ChannelClosed, match="403"):
        ch.publish("amq.topic", "us")
        ch.await_close()


def test_deleted_defaults_are_not_seeded_again(broker):
    broker.api.put("vhosts/shop")
    broker.api.add_user("root", "administrator", "shop")
    broker.api.delete("vhosts/%2F")
    broker.api.delete("users/guest")
    api = broker.crash().api
    api.user, api.password = "root", "root-pw"
    assert [entry["name"] for entry in api.get("users") + api.get("vhosts")] == ["root", "shop"]


def definitions_of(*queues, exchange_type="direct", ttl=60_000):
    """Queues in the vhost /, each bound to the exchange `x`."""
    here = {"vhost": "/"}
    return {
        "exchanges": [QUEUE | here | {"name": "x", "type": exchange_type}],
        "queues": [QUEUE | here | {"name": name, "arguments": {"x-message-ttl": ttl}} for name in queues],
        "bindings": [BINDING | here | {"source": "x", "destination": name, "routing_key": "k"} for name in queues],
    }


def load_at_boot(broker, definitions):
    (file := broker.home / "definitions.json").write_text(json.dumps(definitions))
    broker.config = f"load_definitions = {file}"
    return broker.restart()


@pytest.mark.parametrize("way", ["api", "ctl", "boot"])
def test_queue_or_exchange_that_differs_is_left_with_a_warning(broker, way):
    broker.api.post("definitions", definitions_of("work"))
    changed = definitions_of("work", "new", exchange_type="fanout", ttl=90_000)
    if way == "api":
        said = str(broker.api.post("definitions", changed)["warnings"])
    elif way == "ctl":
        result = broker.ctl("import_definitions", input=json.dumps(changed))
        assert result.returncode == 0
        said = result.stderr
    else:
        said = load_at_boot(broker, changed).log

    assert all(word in said for word in ("x-message-ttl", "60000", "90000", "direct", "fanout")), said
    ttls = {queue["name"]: queue["arguments"]["x-message-ttl"] for queue in broker.api.get("queues")}
    assert ttls == {"work": 60_000, "new": 90_000}
    assert broker.api.get("exchanges/%2F/x")["type"] == "direct"
    assert len(broker.api.get("exchanges/%2F/x/bindings/source")) == 2


def test_exclusive_queue_with_the_name_gets_none_of_the_files_bindings(broker, ch):
    ch.declare_queue("work", exclusive=True)
    assert len(broker.api.post("definitions", definitions_of("work"))["warnings"]) == 2
    assert broker.api.get("exchanges/%2F/x/bindings/source") == []


def test_binding_that_only_the_files_type_of_exchange_would_take_is_skipped(broker):
    broker.api.put("exchanges/%2F/x", {"type": "x-consistent-hash"})
    assert "skipped binding" in broker.api.post("definitions", definitions_of("work"))["warnings"][1]


def test_limit_that_was_reached_since_does_not_stop_a_start(broker):
    load_at_boot(broker, definitions_of("work"))
    broker.api.delete("queues/%2F/work")
    broker.api.put("vhost-limits/%2F/max-queues", {"value": 0})
    assert "skipped queue 'work'" in broker.restart().log

    edited = definitions_of("work", "more") | {"vhosts": [{"name": "/"}]}
    assert "skipped queue 'more'" in load_at_boot(broker, edited).log
    assert broker.api.send("POST", "definitions", edited).status_code == 400


def test_vhost_that_was_deleted_since_does_not_stop_a_start(broker):
    load_at_boot(broker, definitions_of("work")).api.delete("vhosts/%2F")
    assert "skipped queue 'work'" in broker.restart().log


@pytest.mark.parametrize(
    ("apply_to", "other_keys", "policy_of_classic"),
    [
        ("all", {}, "old"),
        ("all", {"alternate-exchange": "spare"}, "old"),
        ("queues", {"delivery-limit": 1}, None),
        ("quorum_queues", {}, None),
    ],
)
def test_policy_that_mirrored_classic_queues_still_spares_quorum_queues(
    broker, apply_to, other_keys, policy_of_classic
):
    definition = {"ha-mode": "all", "max-length": 1} | other_keys
    mirrored = POLICY | {"name": "old", "vhost": "/", "apply-to": apply_to, "definition": definition}
    broker.api.post("definitions", {"policies": [mirrored]})
    broker.api.put("queues/%2F/quorum", {"arguments": {"x-queue-type": "quorum"}})
    broker.api.put("queues/%2F/classic", {})
    assert {queue["name"]: queue.get("policy") for queue in broker.api.get("queues")} == {
        "classic": policy_of_classic,
        "quorum": None,
    }
    if "alternate-exchange" in other_keys:
        assert broker.api.get("exchanges/%2F/amq.direct")["policy"] == "old"


def test_member_starts_while_a_client_of_another_holds_the_name_of_a_queue(cluster):
    restarted, other, _ = cluster.nodes
    other.channel().declare_queue("work", exclusive=True)
    (file := restarted.home / "definitions.json").write_text(json.dumps(definitions_of("work")))
    restarted.config += f"load_definitions = {file}\n"
    assert "left queue 'work'" in restarted.restart().log
