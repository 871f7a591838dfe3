"""Data directories of released formats open whole, for ever.

`tests/fixtures/format-1.tar.xz` is what `fill` left behind on a broker with two shards. It must never be made again:
a new format gets an archive of its own. `stored_data.py` describes the other archives.
"""

import tarfile

import pytest

import stored_data
from harness.broker import REPOSITORY, lepus
from support import QUORUM, letters
from traffic import MIB, PERSISTENT, read_all, store


def fill(broker):
    """Leaves a sealed segment and an open one, shared bodies, acks in both, a return and a deleted queue."""
    ch = broker.channel().confirm_select()
    ch.declare_exchange("orders", "topic", durable=True)
    queues = {"billing": None, "urgent": {"x-max-priority": 9}, "audit": QUORUM, "big": None, "deleted": None}
    for queue, arguments in queues.items():
        ch.declare_queue(queue, arguments)
    for queue in ("billing", "urgent", "audit", "deleted"):
        ch.bind(queue, "orders", "order.*")
    for priority, letter in enumerate("abcd"):
        ch.publish("orders", "order.new", letter, delivery_mode=PERSISTENT, priority=priority, headers={"n": priority})
    assert all(ch.outcomes())
    for number in range(10):
        store(ch, "big", [bytes([number]) * MIB])
    store(ch, "billing", "ef")
    ch.delete_queue("deleted")
    for queue in ("billing", "big"):
        ch.ack(ch.get(queue).tag)
    ch.reject(ch.get("audit").tag)
    ch.sync()
    assert broker.ctl("add_user", "shop", "secret").returncode == 0
    assert broker.ctl("set_permissions", "shop", ".*", ".*", ".*").returncode == 0


def assert_whole(broker):
    ch = broker.channel("shop", "secret").confirm_select()
    ch.publish("orders", "order.late", "z", delivery_mode=PERSISTENT)
    assert all(ch.outcomes())
    billing = read_all(ch, "billing")
    assert letters(billing) == "bcdefz"
    assert [(message.headers, message.redelivered) for message in billing[:2]] == [({"n": 1}, False), ({"n": 2}, False)]
    assert letters(read_all(ch, "urgent")) == "dcbaz"
    audit = read_all(ch, "audit")
    assert sorted(letters(audit)) == list("abcdz")
    assert [message.headers["x-delivery-count"] for message in audit if message.redelivered] == [1]
    assert [message.body for message in read_all(ch, "big")] == [bytes([number]) * MIB for number in range(1, 10)]
    assert {queue["name"] for queue in broker.api.get("queues")} == {"billing", "urgent", "audit", "big"}


@pytest.mark.parametrize("shards", [1, 3])
def test_format_1_opens_whole(new_broker, shards):
    broker = new_broker(shards=shards)
    with tarfile.open(REPOSITORY / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(broker.data_dir, filter="data")
    assert lepus("repair", "--data-dir", broker.data_dir).returncode == 0
    assert_whole(broker.start())


def test_current_format_opens_whole(broker):
    fill(broker)
    assert_whole(broker.restart())


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_lone_node_of_format_1_keeps_every_kind_of_definition_and_message(new_broker, ending):
    broker = new_broker()
    definitions = stored_data.unpack(f"format-1-lone-{ending}", [broker])
    assert lepus("repair", "--data-dir", broker.data_dir).returncode == 0
    assert_all_stored_data(broker.start(), definitions)


@pytest.mark.timeout(240)  # It may have to wait for another run, which uses the same addresses.
@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_cluster_of_format_1_opens_whole(new_cluster, ending):
    cluster = new_cluster(ending, kind=stored_data.FixedAddressCluster)
    definitions = stored_data.unpack(f"format-1-cluster-{ending}", cluster.nodes)
    for node in cluster.nodes:
        assert (check := lepus("repair", "--data-dir", node.data_dir)).returncode == 0, check.stdout
    cluster.start()
    assert_all_stored_data(cluster.nodes[1], definitions)
    stored_data.assert_membership(cluster)

    # What this release has added to the old files must open too.
    store(cluster.nodes[0].channel().confirm_select(), "late.quorum", "n")
    for node in cluster.nodes:
        node.kill()
    for node in cluster.nodes:
        node.launch()
    for node in cluster.nodes:
        node.await_start()
    assert letters(read_all(cluster.nodes[2].channel(), "late.quorum")).endswith("n")


def assert_all_stored_data(node, definitions):
    stored_data.assert_definitions(node, definitions)
    stored_data.assert_queues(node, "early")
    stored_data.assert_queues(node, "late")
    stored_data.assert_delays(node)
