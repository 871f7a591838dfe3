"""Real nodes that form a cluster, share a catalog, refuse strangers and replace their dead."""

import shutil
import signal
import socket
from contextlib import ExitStack

import pytest
from pika import spec

from harness.broker import FREE_PORTS, HOST, READY, lepus
from harness.patience import wait_for
from traffic import await_blocked, await_unblocked, read_all, store
from wire import ChannelClosed, ConnectionClosed

SECRET = "a secret of some length"


@pytest.fixture
def names():
    """Three node names, whose ports stay reserved: a socket that is bound and not listening can share its port."""
    with ExitStack() as cleanup:
        sockets = [cleanup.enter_context(socket.socket()) for _ in range(3)]
        for each in sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((HOST, 0))
        yield [f"{name}@{HOST}:{each.getsockname()[1]}" for name, each in zip("abc", sockets, strict=True)]


def enlist(broker, name, members, secret=SECRET):
    (file := broker.home / "secret").write_text(f"{secret}\n")
    broker.flags = (*FREE_PORTS, "--node-name", name, "--cluster-secret-file", str(file))
    lines = [f"cluster_formation.classic_config.nodes.{number} = {each}" for number, each in enumerate(members, 1)]
    broker.config = "\n".join([f"distribution.listener.interface = {HOST}", *lines])
    return broker


def start_all(*nodes):
    for node in nodes:
        node.launch()
    return [node.await_start() for node in nodes]


@pytest.fixture
def trio(names, new_broker):
    """A running cluster whose nodes have one, two and three shards."""
    return start_all(*(enlist(new_broker(shards=count), name, names) for count, name in enumerate(names, 1)))


def queues(node):
    return sorted(queue["name"] for queue in node.api.get("queues"))


def definitions(node):
    exported = node.api.get("definitions")
    return {kind: exported[kind] for kind in ("users", "permissions", "policies", "exchanges", "queues", "bindings")}


def test_blank_nodes_wait_for_all_and_then_have_one_catalog(names, new_broker):
    a, b, c = (enlist(new_broker(), name, names) for name in names)
    c.launch()
    a.launch().await_log(f"waiting to reach {names[1]}")
    assert not READY.search(a.log + c.log)
    c.stop()
    start_all(b, c)
    a.await_start()

    b.api.add_user("ann", "administrator")
    c.channel("ann", "ann-pw").declare_exchange("x", durable=False)
    a.channel().declare_queue("q")
    b.channel().bind("q", "x", "k")
    c.api.put("policies/%2F/p", {"pattern": "q", "definition": {"max-length": 5}})
    assert definitions(a) == definitions(b) == definitions(c)
    assert [binding["routing_key"] for binding in a.api.get("exchanges/%2F/x/bindings/source")] == ["k"]


def test_change_needs_a_majority_and_the_cluster_heals(trio):
    a, b, c = trio
    a.channel().declare_queue("stranded")
    c.channel().declare_queue("spared")
    a.kill()
    b.channel().declare_exchange("with-two", durable=True)
    b.channel().delete_queue("stranded")
    b.kill()
    wait_for(lambda: c.log.count("node is down") >= 2, "the last node to notice")
    (deleter := c.channel()).send(spec.Queue.Delete(queue="spared"))
    with pytest.raises(ConnectionClosed, match="not made.*majority"):
        c.channel().declare_exchange("with-one", durable=True)
    with pytest.raises(ConnectionClosed, match="not made.*majority"):
        deleter.take(spec.Queue.DeleteOk)
    assert queues(a.start()) == ["spared"]
    assert [exchange["name"] for exchange in definitions(a)["exchanges"]] == ["with-two"]


def test_all_nodes_crash_and_keep_catalog_and_messages_with_other_shard_counts(trio):
    for number, node in enumerate(trio):
        channel = node.channel().confirm_select()
        for queue in (f"q{number}", f"r{number}"):
            channel.declare_queue(queue)
            store(channel, queue, [queue])
    before = definitions(trio[0])
    for node in trio:
        node.kill()
        node.shards = 4 - node.shards
    for number, node in enumerate(start_all(*trio)):
        assert definitions(node) == before
        for queue in (f"q{number}", f"r{number}"):
            assert [message.text for message in read_all(node.channel(), queue)] == [queue]


def test_exclusive_queue_is_locked_everywhere_and_goes_with_its_node(trio):
    a, b, _ = trio
    a.channel().declare_queue("own", exclusive=True)
    a.channel().declare_queue("lasting")
    with pytest.raises(ChannelClosed, match="405"):
        b.channel().declare_queue("own", exclusive=True)
    a.signal(signal.SIGSTOP)
    try:
        wait_for(lambda: queues(b) == ["lasting"], "the exclusive queue to go")
    finally:
        a.signal(signal.SIGCONT)
    wait_for(lambda: queues(a) == ["lasting"], "its node to hear of that")


def test_lone_node_founds_a_cluster_and_keeps_its_data(names, new_broker):
    old = new_broker().start()
    channel = old.channel().confirm_select()
    for queue, kind in (("classic", "classic"), ("quorum", "quorum")):
        channel.declare_queue(queue, {"x-queue-type": kind})
        store(channel, queue, [queue])
    assert "clustering" not in old.ports
    old.stop()
    _, b, _ = start_all(
        enlist(new_broker(), names[0], names), enlist(new_broker(), names[1], names), enlist(old, names[2], names)
    )
    assert queues(b) == ["classic", "quorum"]
    for queue in ("classic", "quorum"):
        assert [message.text for message in read_all(old.channel(), queue)] == [queue]

    old.stop()
    old.flags, old.config = FREE_PORTS, ""
    assert "belongs to a cluster" in old.refuses_to_start()


def test_second_node_with_data_is_told_and_loses_nothing(names, new_broker):
    enlist(new_broker(), names[0], []).start()
    other = new_broker().start()
    other.channel().declare_queue("kept")
    other.stop()
    assert "this node has data" in enlist(other, names[1], names[:2]).refuses_to_start()
    other.flags, other.config = FREE_PORTS, ""
    assert queues(other.start()) == ["kept"]


def test_wiped_node_is_rebuilt_and_its_old_self_is_refused(trio):
    a, b, c = trio
    b.channel().declare_queue("q")
    a.kill()
    old = a.data_dir.rename(a.home / "old")
    assert queues(a.start()) == ["q"]
    b.kill()
    a.channel().declare_exchange("needs-its-vote")
    b.start()

    a.stop()
    a.data_dir = old
    assert "removed from the cluster, or replaced" in a.refuses_to_start()


def test_node_restored_from_a_backup_is_refused_for_good(trio):
    a, b, _ = trio
    a.signal(signal.SIGSTOP)
    backup = shutil.copytree(a.data_dir, a.home / "backup", ignore=shutil.ignore_patterns("*.sock"))
    a.signal(signal.SIGCONT)
    a.restart().channel().declare_exchange("later")
    a.stop()
    a.data_dir = backup
    for _ in range(2):
        assert "older than what the cluster has seen" in a.refuses_to_start()
    assert lepus("repair", "--data-dir", backup).returncode == 0


def test_wrong_secret_and_another_cluster_are_refused_at_both_ends(names, new_broker):
    a = enlist(new_broker(), names[0], []).start()
    b = enlist(new_broker(), names[1], names[:2], secret="another secret altogether").launch()
    for node in (a, b):
        node.await_log("it has another cluster secret")
    c = enlist(new_broker(), names[2], []).start()
    enlist(c, names[2], [names[0], names[2]]).restart()
    for node in (a, c):
        node.await_log("it belongs to another cluster")
    with socket.create_connection((HOST, a.ports["clustering"])) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        a.await_log("does not speak Lepus's cluster protocol")
    assert not READY.search(b.log)


def test_alarm_blocks_publishers_on_other_nodes_while_its_node_is_up(trio):
    a, b, _ = trio
    connection = b.connect()
    assert a.ctl("set_disk_free_limit", "100000TB").returncode == 0
    b.await_log("another node has an alarm")
    connection.channel().publish("amq.direct", "k")
    assert await_blocked(connection) == "low on disk"
    a.kill()
    await_unblocked(connection)
