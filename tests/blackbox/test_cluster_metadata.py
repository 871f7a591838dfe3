"""A node answers only from current definitions, an empty node destroys nothing, and defaults are the cluster's."""

import shutil

import pytest
from pika.spec import Queue

from harness.api import fetch
from harness.broker import READY
from harness.patience import wait_for
from support import QUORUM, texts
from traffic import read_all, store

CHECKS = [
    "health/checks/ready-to-serve-clients",
    "health/checks/is-in-service",
    "health/checks/metadata-store/initialized",
    "health/checks/virtual-hosts",
    "aliveness-test/%2F",
]


def check_statuses(node):
    return {node.api.send("GET", check).status_code for check in CHECKS}


def findings(node, kind):
    return {each["name"]: each["message"] for each in node.api.get("findings") if each["kind"] == kind}


def start_empty(node, other):
    """Starts a node that must wait, and returns what `other` says about it."""
    node.launch()
    wait_for(lambda: findings(other, "empty_node_waiting"), "the empty node to be reported")
    return findings(other, "empty_node_waiting")[node.name]


def test_node_that_missed_an_acknowledged_change_fails_its_checks_and_changes_nothing(new_cluster):
    cluster = new_cluster(proxied=True).start()
    a, _, cut = cluster.nodes
    assert check_statuses(cut) == {200}
    cluster.isolate(cut)
    wait_for(lambda: a.api.send("PUT", "queues/%2F/new", {}).ok, "the majority to declare a queue")

    assert check_statuses(cut) == {503}
    assert check_statuses(a) == {200}
    assert list(findings(cut, "definitions_stale")) == [cut.name]
    assert "\nlepus_definitions_current 0\n" in fetch("GET", f"{cut.prometheus_url}/metrics").text
    cut.await_log("cannot tell whether its definitions are current")
    for verb in ("check_running", "check_virtual_hosts", "clear_vhost_limits"):
        assert cut.ctl(verb).returncode == 69, verb
    message = {"routing_key": "new", "payload": "x", "properties": {}}
    assert cut.api.send("POST", "exchanges/%2F/amq.default/publish", message).status_code == 503
    assert cut.api.send("DELETE", "queues/%2F/new").status_code == 503

    cluster.heal()
    wait_for(lambda: check_statuses(cut) == {200}, "the node to catch up")
    assert cut.api.post("exchanges/%2F/amq.default/publish", message) == {"routed": True}


def bind_what_another_client_is_binding(node):
    node.channel().send(Queue.Bind(queue="q", exchange="amq.direct", routing_key="k"))
    wait_for(lambda: node.api.get("exchanges/%2F/amq.direct/bindings/source"), "the node to apply the binding")
    node.channel().bind("q", "amq.direct", "k")


def declare_what_another_client_is_declaring(node):
    node.channel().send(Queue.Declare(queue="new", durable=True))
    wait_for(lambda: node.api.send("GET", "queues/%2F/new").ok, "the node to apply the declare")
    node.channel().declare_queue("new")


def delete_queue(node):
    node.channel().delete_queue("q")


@pytest.mark.parametrize(
    "change", [bind_what_another_client_is_binding, declare_what_another_client_is_declaring, delete_queue]
)
def test_client_is_not_answered_while_a_node_without_the_change_still_serves(new_cluster, change):
    cluster = new_cluster(proxied=True).start()
    a, _, cut = cluster.nodes
    a.channel().declare_queue("q")
    cluster.isolate(cut)
    change(a)
    assert cut.api.send("GET", CHECKS[0]).status_code == 503


def test_empty_node_waits_and_its_real_directory_can_come_back(cluster):
    a, _, c = cluster.nodes
    channel = c.channel().confirm_select()
    channel.declare_queue("orders")
    channel.bind("orders", "amq.direct", "k")
    store(channel, "orders", range(3))
    c.kill()
    real, empty = c.data_dir, c.home / "empty"

    c.data_dir = empty
    assert "classic queue 'orders' in vhost '/'" in start_empty(c, a)
    c.await_log("would give up: classic queue 'orders' in vhost '/'")
    stranger = a.api.add_user("stranger", "management", vhost=None)
    assert "'orders'" not in str(stranger.get("findings"))
    assert "orders" in a.ctl("replace_cluster_node", c.name, "--dry-run").stdout
    assert not READY.search(c.log)
    c.kill()
    assert "is waiting" in a.ctl("replace_cluster_node", c.name).stderr

    c.data_dir = real
    assert texts(read_all(c.start().channel(), "orders")) == ["0", "1", "2"]
    c.kill()

    c.data_dir = empty
    start_empty(c, a)
    assert "orders" in a.ctl("replace_cluster_node", c.name).stdout
    channel = c.await_start().channel().confirm_select()
    channel.publish("amq.direct", "k", "after")
    assert all(channel.outcomes())
    assert texts(read_all(channel, "orders")) == ["after"]


def test_empty_node_waits_for_a_queue_whose_other_replica_has_not_caught_up_until_it_is_forgotten(cluster):
    a, b, c = cluster.nodes
    channel = c.channel().confirm_select()
    channel.declare_queue("q", QUORUM | {"x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"})
    store(channel, "q", range(3))
    c.stop()
    assert a.ctl("add_member", "q", b.name).returncode == 0
    shutil.rmtree(c.data_dir)
    assert "quorum queue 'q' in vhost '/'" in start_empty(c, a)
    c.await_log("would give up: quorum queue 'q'")

    assert a.ctl("delete_member", "q", b.name).returncode == 0
    assert a.ctl("forget_cluster_node", c.name).returncode == 0
    assert c.await_start().api.get("queues") == []


def test_defaults_change_only_once_all_members_have_started_with_them(cluster):
    a, b, c = cluster.nodes

    def reconfigure(node):
        node.config += "default_queue_type = quorum\n"
        node.restart()

    def type_of_new_queue(name):
        a.channel().declare_queue(name)
        return a.api.get(f"queues/%2F/{name}")["type"]

    reconfigure(a)
    reconfigure(b)
    assert type_of_new_queue("while they differ") == "classic"
    differing = findings(c, "defaults_differ")
    assert set(differing) == {a.name, b.name}
    assert "default_queue_type = quorum where the cluster has classic" in differing[a.name]

    # Another shard count rewrites the journal, so the second start reads the members' defaults from a snapshot.
    a.shards += 1
    a.restart().restart()
    reconfigure(c)
    assert type_of_new_queue("once they agree") == "quorum"
    assert findings(a, "defaults_differ") == {}
