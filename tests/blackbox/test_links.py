"""The links between real nodes, on networks that are slow, lose large packets, or join two nodes only by a third."""

import glob
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.api import fetch
from harness.patience import wait_for
from support import QUORUM
from traffic import KIB, PERSISTENT, numbered, read_all, store
from workload import Workload, leader

LED_HERE = QUORUM | {"x-queue-leader-locator": "client-local"}


def findings(node):
    return {(each["kind"], each["name"]) for each in node.api.get("findings")}


def metric(node, name, peer):
    lines = fetch("GET", f"{node.prometheus_url}/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f'{name}{{node="{peer.name}"}}'))


def received_bytes(node):
    """From its peers, by the count of its network namespace."""
    lines = Path(f"/proc/{node.pid}/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "peers:" in line)


def test_large_message_on_a_slow_link_does_not_hold_up_another_queue(new_namespace_cluster):
    cluster = new_namespace_cluster((1, 1, 1)).start()
    a, b, _ = cluster.nodes
    for queue in ("large", "small"):
        b.channel().declare_queue(queue)
    large, small = a.channel().confirm_select(), a.channel().confirm_select()
    cluster.limit_rate(b, 10)
    large.put("large", [bytes(15 << 20)], delivery_mode=PERSISTENT)  # It needs 12 s to cross.
    wait_for(lambda: received_bytes(b) > 1 << 20, "the large message to be under way")
    for number in range(5):
        store(small, "small", [number])
    large.connection.pump(0)
    assert not large.confirms
    cluster.heal()
    assert all(large.outcomes())
    assert "node is down" not in a.log


@pytest.mark.parametrize("direction", ["outward", "inward"])
def test_leader_that_loses_large_packets_is_replaced(new_namespace_cluster, direction):
    cluster = new_namespace_cluster((1, 1, 1)).start()
    a, b, c = cluster.nodes
    a.channel().declare_queue("q", LED_HERE)
    channel = b.channel().confirm_select()
    store(channel, "q", [numbered(0, 8 * KIB)])
    if direction == "outward":
        cluster.drop_large_packets(a)
    else:
        for other in (b, c):
            cluster.drop_large_packets(other, targets=[a])
    store(channel, "q", [numbered(1, 8 * KIB)])
    assert leader(b, "q") != a.name
    b.await_log("Check the MTU")
    assert b.log.count(f"node is up node={a.name}") == 1
    cluster.heal()
    cluster.await_running()
    assert len(read_all(a.channel(), "q")) == 2


def test_two_nodes_that_reach_only_a_third_work_through_it_and_return_to_direct(new_namespace_cluster):
    cluster = new_namespace_cluster((1, 1, 1)).start()
    a, b, c = cluster.nodes
    owners = {node: node.channel() for node in (a, b)}
    for node, owner in owners.items():
        owner.declare_queue(node.name, durable=False, exclusive=True)
    with Workload(cluster, a) as load:
        load.advance()
        cluster.partition([a], [b])
        wait_for(lambda: ("link_relayed", b.name) in findings(a), "a finding")
        a.await_log(f"another node relays the link node={b.name} relay={c.name}")
        assert [metric(a, "lepus_cluster_link_relayed", peer) for peer in (b, c)] == [1, 0]
        load.advance()
        a.channel().declare_exchange("made-meanwhile")
        cluster.heal()
        a.await_log("direct again")
        load.advance()
        load.audit()
    assert a.log.count(f"node is down: it does not answer node={b.name}") == a.log.count("node is down") == 1
    assert ("link_relayed", b.name) not in findings(a)
    for node, owner in owners.items():
        owner.put(node.name, [0])
        assert len(read_all(owner, node.name)) == 1


def test_idle_strangers_on_the_cluster_port_do_not_keep_a_new_node_out(new_cluster):
    cluster = new_cluster((1, 1, 1))
    a, b, _ = cluster.nodes
    cluster.start([a])
    b.config += f"cluster_formation.classic_config.nodes.1 = {a.name}\n"
    with ExitStack() as strangers:

        def crowd_and_look():
            for _ in range(2):
                strangers.enter_context(socket.create_connection((a.host, a.ports["clustering"])))
            return "node is up" in b.log

        for _ in range(40):
            crowd_and_look()
        b.launch()
        wait_for(crowd_and_look, "the link")
    assert "cannot reach" not in b.log


def test_node_whose_clock_is_wrong_is_reported_at_both_ends(new_cluster):
    cluster = new_cluster((1, 1, 1))
    a, b, _ = cluster.nodes
    (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    b.env |= {"LD_PRELOAD": library, "FAKETIME": "+60", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    cluster.start([a, b])
    for node, peer, seconds in ((a, b, 60), (b, a, -60)):
        node.await_log("clock disagrees")
        assert ("clocks_disagree", peer.name) in findings(node)
        assert metric(node, "lepus_cluster_clock_offset_seconds", peer) == pytest.approx(seconds, abs=5)
