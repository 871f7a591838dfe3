"""What the archives in tests/fixtures hold: how it was put there, and how to check that it still is.

tests/fixtures/make.py runs the `fill` functions against a release. The `assert` functions must go on passing on the
archives of every release, so add to them only together with a new archive.
"""

import json
import socket
import tarfile
from contextlib import ExitStack, closing

from harness.broker import FREE_PORTS, REPOSITORY
from harness.cluster import Cluster, Node
from harness.patience import wait_for
from support import QUORUM, dead_letter_to, letters
from traffic import KIB, PERSISTENT, numbered, read_all, store

FIXTURES = REPOSITORY / "tests/fixtures"
KINDS = {"classic": {}, "quorum": QUORUM}
# Longer than it takes to stop the nodes that write an archive. It has passed by the time a test opens that archive.
DELAY_MS = 8000
LARGE = numbered(1, 300 * KIB)


class FixedAddressCluster(Cluster):
    """Nodes with the names that an archive has in it. It waits while another run on this machine uses those."""

    PORT = 28417  # Below the ports that the kernel hands out.
    SUBNETS = {"stopped": "127.35.17", "killed": "127.35.18"}

    def __init__(self, ending, shards=(1, 2, 1)):
        self._cleanup = ExitStack()
        self.subnet = self.SUBNETS[ending]
        lock = self._cleanup.enter_context(socket.socket())
        wait_for(lambda: lock_by_binding(lock, (f"{self.subnet}.1", self.PORT - 1)), "another run to end", 100)
        self.nodes = [self.new_node(number, count) for number, count in enumerate(shards)]

    def new_node(self, number, shards):
        node = self._cleanup.enter_context(closing(Node(shards=shards)))
        node.host = f"{self.subnet}.{number + 1}"
        node.name = f"{'abcd'[number]}@{node.host}:{self.PORT}"
        (secret := node.home / "secret").write_text("a secret of some length\n")
        node.flags = (*FREE_PORTS, "--node-name", node.name, "--cluster-secret-file", str(secret))
        node.config = f"distribution.listener.interface = {node.host}\n"
        return node


def lock_by_binding(lock, address):
    try:
        lock.bind(address)
    except OSError:
        return False
    return True


def unpack(archive_name, brokers):
    """Gives each broker its directory, and returns the definitions as the release that wrote them exported them."""
    with tarfile.open(FIXTURES / f"{archive_name}.tar.xz") as archive:
        archive.extractall(unpacked := brokers[0].home / "unpacked", filter="data")
    for letter, broker in zip("abc", brokers, strict=False):
        (unpacked / letter).rename(broker.data_dir)
    return json.loads((unpacked / "definitions.json").read_text())


def run(node, *words):
    result = node.ctl(*words)
    assert result.returncode == 0, f"{words}: {result.stderr}"


# Definitions


def fill_definitions(node):
    """Uses every command of the catalog but those about members, and leaves something of each kind."""
    api = node.api
    for name in ("shop", "gone"):
        api.put(f"vhosts/{name}", {"description": "Orders", "tags": "eu,live", "default_queue_type": "quorum"})
        api.add_user(name, "monitoring", vhost="shop", configure="^shop")
        api.put(f"topic-permissions/shop/{name}", {"exchange": "amq.topic", "write": "^order", "read": ".*"})
        api.put(f"policies/%2F/{name}", {"pattern": f"^{name}", "definition": {"max-length": 2}, "priority": 3})
        limit = {"pattern": f"^{name}", "definition": {"max-length-bytes": 9000}, "apply-to": "queues"}
        api.put(f"operator-policies/%2F/{name}", limit)
        api.put(f"global-parameters/{name}", {"value": {"tier": [1, "two"]}})
    for path in ("topic-permissions/shop", "permissions/shop", "policies/%2F", "operator-policies/%2F"):
        api.delete(f"{path}/gone")
    for path in ("global-parameters", "users", "vhosts"):
        api.delete(f"{path}/gone")
    for limit in ("vhost-limits/shop/max-queues", "vhost-limits/shop/max-connections"):
        api.put(limit, {"value": 70})
    for limit in ("user-limits/shop/max-connections", "user-limits/shop/max-channels"):
        api.put(limit, {"value": 80})
    run(node, "enable_vhost_protection_from_deletion", "shop")
    imported = {"name": "shop.imported", "vhost": "shop", "durable": True, "auto_delete": False, "arguments": {}}
    api.post("definitions", {"queues": [imported]})

    channel = node.channel()
    for kind in ("direct", "fanout", "topic", "headers", "x-consistent-hash"):
        channel.declare_exchange(kind, kind, {"alternate-exchange": "amq.fanout"}, durable=True)
    channel.declare_exchange("gone", durable=True)
    channel.declare_exchange("transient")
    for queue in ("shop.limited", "gone"):
        channel.declare_queue(queue, {"x-message-ttl": 60_000})
    channel.bind("shop.limited", "headers", "", {"x-match": "any", "size": 5, "colour": "red"})
    channel.bind("shop.limited", "x-consistent-hash", "3")
    channel.bind_exchange("headers", "topic", "order.#")
    channel.bind("shop.limited", "direct", "gone")
    channel.unbind("shop.limited", "direct", "gone")
    channel.delete_exchange("gone")
    channel.delete_queue("gone")

    # The first connection's queues go when it closes, and the second's are there until the node stops.
    for stays_open in (False, True):
        owner = node.channel()
        owner.declare_queue("", durable=False, exclusive=True)
        owner.consume("amq.rabbitmq.reply-to", no_ack=True)
        if not stays_open:
            owner.connection.close()


def assert_definitions(node, expected):
    def as_text(entries):
        return sorted(json.dumps(entry, sort_keys=True) for entry in entries)

    exported = node.api.get("definitions")
    for kind in (kind for kind, entries in expected.items() if isinstance(entries, list)):
        # A later release may export more of each entry.
        known = {key for entry in expected[kind] for key in entry}
        found = [{key: value for key, value in entry.items() if key in known} for entry in exported[kind]]
        assert as_text(found) == as_text(expected[kind]), kind

    node.connect("shop", "shop-pw", "shop")
    channel = node.channel().confirm_select()
    for letter in "abc":
        channel.publish("topic", "order.new", letter, headers={"colour": "red"})
    assert all(channel.outcomes())
    assert letters(channel.collect("shop.limited", 2)) == "bc"


# Messages


def fill_queues(node, prefix):
    """For each kind of queue: priorities, acks, delivery counts, a large body, and dead letters without a target."""
    channel = node.channel().confirm_select()
    for kind, arguments in KINDS.items():
        queue = f"{prefix}.{kind}"
        channel.declare_queue(queue, arguments | {"x-max-priority": 9, "x-delivery-limit": 10})
        for letter, priority in zip("abcde", (1, 8, 5, 9, 5), strict=True):
            store(channel, queue, letter, priority=priority, headers={"letter": letter})
        store(channel, queue, [LARGE], priority=0)
        channel.ack(channel.await_get(queue).tag)
        for _ in range(2):
            channel.reject(channel.await_get(queue).tag)
            channel.await_ready(queue, 5)

        failing = dead_letter_to(f"{queue}.dead") | {"x-dead-letter-strategy": "at-least-once"}
        channel.declare_queue(f"{queue}.failing", arguments | failing | {"x-overflow": "reject-publish"})
        store(channel, f"{queue}.failing", "xyz")
        for _ in range(2):
            channel.reject(channel.await_get(f"{queue}.failing").tag, requeue=False)
    channel.sync()


def assert_queues(node, prefix):
    channel = node.channel()
    for kind in KINDS:
        queue = f"{prefix}.{kind}"
        *small, large = read_all(channel, queue)
        assert [message.headers["letter"] for message in small] == list(letters(small)) == list("bcea"), queue
        assert [message.headers.get("x-delivery-count", 0) for message in small] == [2, 0, 0, 0], queue
        assert large.body == LARGE

        assert letters(read_all(channel, f"{queue}.failing")) == "z"
        channel.declare_queue(f"{queue}.dead")
    for kind in KINDS:
        dead = channel.collect(f"{prefix}.{kind}.dead", 2)
        assert letters(dead) == "xy"
        assert [message.headers["x-first-death-reason"] for message in dead] == ["rejected"] * 2


def fill_delays(node):
    """Messages that wait in a delayed exchange, and for a retry. Stop the node within `DELAY_MS`."""
    channel = node.channel().confirm_select()
    channel.declare_exchange("delays", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    for kind, arguments in KINDS.items():
        channel.declare_queue(f"delayed.{kind}", arguments)
        channel.bind(f"delayed.{kind}", "delays")
        retry = {"x-delayed-retry-type": "all", "x-delayed-retry-min": DELAY_MS}
        channel.declare_queue(f"retried.{kind}", arguments | retry)
        store(channel, f"retried.{kind}", "r")
        channel.reject(channel.await_get(f"retried.{kind}").tag)
    for letter in "pq":
        channel.publish("delays", "", letter, delivery_mode=PERSISTENT, headers={"x-delay": DELAY_MS})
    assert all(channel.outcomes())


def assert_delays(node):
    channel = node.channel().confirm_select()
    channel.publish("delays", "", "s", delivery_mode=PERSISTENT, headers={"x-delay": 1})
    assert all(channel.outcomes())
    for kind in KINDS:
        assert sorted(letters(channel.collect(f"delayed.{kind}", 3))) == list("pqs")
        assert letters(channel.collect(f"retried.{kind}", 1)) == "r"


# Members

# The nodes that each of these queues is on in the end.
REPLICAS = {"pair": "ab", "half": "a", "moved": "bc", "growing": "abc", "rebuilt": "abc"}


def declare_on(queue, first, others):
    channel = first.channel().confirm_select()
    channel.declare_queue(queue, QUORUM | {"x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"})
    store(channel, queue, "12")
    for other in others:
        run(first, "add_member", queue, other.name)
    await_voters(first, queue, [first, *others])


def await_voters(node, queue, voters):
    names = {voter.name for voter in voters}
    wait_for(lambda: set(node.api.get(f"queues/%2F/{queue}").get("voters", ())) == names, f"the voters of {queue}")


def fill_membership(cluster):
    """Admits a fourth node and forgets it, replaces the third, and adds and removes replicas."""
    a, b, c = cluster.nodes
    d = cluster.new_node(3, shards=1)
    d.config += f"cluster_formation.classic_config.nodes.1 = {a.name}\n"
    d.start()
    cluster.await_running([a, b, c, d])
    declare_on("half", a, [d])
    d.channel().declare_queue("evicted", durable=False, exclusive=True)
    d.kill()
    wait_for(lambda: a.api.send("GET", "queues/%2F/evicted").status_code == 404, "the eviction")
    run(a, "forget_cluster_node", d.name)
    await_voters(a, "half", [a])

    declare_on("rebuilt", c, [a, b])
    c.channel().declare_queue("remade")
    c.channel().bind("remade", "amq.direct", "remade")
    c.kill()
    c.data_dir.rename(c.home / "lost")
    c.start()
    cluster.await_running()
    await_voters(a, "rebuilt", [a, b, c])

    declare_on("pair", a, [b])
    declare_on("growing", a, [b])
    declare_on("moved", a, [b, c])
    run(a, "delete_member", "moved", a.name)
    channel = a.channel().confirm_select()
    for queue in REPLICAS:
        store(channel, queue, "3")


def assert_membership(cluster):
    a = cluster.nodes[0]
    assert sorted(node["name"] for node in a.api.get("nodes")) == [node.name for node in cluster.nodes]
    channel = a.channel().confirm_select()
    for queue, holders in REPLICAS.items():
        await_voters(a, queue, [node for node in cluster.nodes if node.name[0] in holders])
        store(channel, queue, "4")
        assert letters(read_all(channel, queue)) == ("123k4" if queue == "rebuilt" else "1234"), queue
    channel.publish("amq.direct", "remade", "m")
    assert letters(channel.collect("remade", 1)) == "m"
