"""What an operator sees of a cluster, and the verbs that change one."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
from collections import Counter
from contextlib import ExitStack, suppress

from harness.api import Api, fetch, segment
from harness.broker import BINARY, DIE_WITH_PARENT, HOST, environment, lepus, new_home
from harness.patience import DEADLINE, wait_for
from support import QUORUM
from traffic import await_connection_close, read_all, store
from wire import eventually
from workload import declare_led_by_each, leader


def ctl(node, *arguments):
    run = node.ctl(*arguments, "--formatter", "json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def refusal(node, *arguments):
    run = node.ctl(*arguments)
    assert run.returncode == 69, run.stdout + run.stderr
    return run.stderr


def metrics(node, path="metrics"):
    lines = fetch("GET", f"{node.prometheus_url}/{path}").text.splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def members(node, queue):
    return set(node.api.get(f"queues/%2F/{queue}")["members"])


def test_any_node_shows_all_nodes_queues_and_clients(cluster):
    a, b, c = cluster.nodes
    names, queues = [node.name for node in cluster.nodes], declare_led_by_each(cluster, "q")
    consumer = c.channel().confirm_select()
    consumer.declare_queue("classic")
    store(consumer, "classic", ["held", "waiting"])
    consumer.qos(1)
    consumer.consume("classic", tag="far")

    shown = b.api.get("nodes")
    assert [(node["name"], node["os_pid"]) for node in shown] == [(node.name, str(node.pid)) for node in cluster.nodes]
    assert b.api.get(f"nodes/{segment(c.name)}")["mem_used"] > 0
    assert ctl(a, "cluster_status")["running_nodes"] == names
    for queue, name in zip(queues, names, strict=True):
        eventually(lambda queue=queue: leader(b, queue), name)
        assert members(b, queue) == set(b.api.get(f"queues/%2F/{queue}")["online"]) == set(names)
    states = {row["Node Name"]: row["Raft State"] for row in ctl(b, "quorum_status", queues[0])}
    assert states == {a.name: "leader", b.name: "follower", c.name: "follower"}
    columns = {"node": c.name, "messages_ready": 1, "messages_unacknowledged": 1, "consumers": 1}
    eventually(lambda: b.api.get("queues/%2F/classic", columns=",".join(columns)), columns)
    assert [metrics(node)["rabbitmq_queue_messages"] for node in cluster.nodes] == [0, 0, 2]
    assert [metrics(node)["rabbitmq_queues"] for node in cluster.nodes] == [1, 1, 2]

    assert ctl(a, "list_queues", "--local", "name") == [{"name": queues[0]}]

    (far,) = b.api.get("consumers")
    assert (far["consumer_tag"], far["channel_details"]["node"]) == ("far", c.name)
    assert {channel["node"] for channel in b.api.get("channels")} == {a.name, c.name}
    eventually(lambda: b.api.get("overview")["object_totals"]["connections"], 2)
    b.api.delete(f"connections/{segment(far['channel_details']['connection_name'])}")
    assert await_connection_close(consumer.connection).reply_code == 320

    assert f"this broker is {a.name}" in refusal(a, "-n", b.name, "stop")
    ctl(c, "set_disk_free_limit", "100000TB")
    wait_for(lambda: a.api.send("GET", "health/checks/alarms").status_code == 503, "the alarm of another node")
    assert a.api.get("health/checks/local-alarms") == {"status": "ok"}
    assert c.name in refusal(a, "check_alarms")
    ctl(a, "check_local_alarms")


def test_lead_goes_to_the_node_with_the_fewest_and_among_equals_to_the_clients(cluster):
    a, b, c = cluster.nodes
    channel = b.channel()

    def led_by(queue, arguments=None):
        return leader(b, channel.declare_queue(queue, QUORUM | (arguments or {})).queue)

    assert led_by("one") == b.name
    assert {led_by("two"), led_by("three")} == {a.name, c.name}
    channel.delete_queue("one")
    assert led_by("four") == led_by("five") == led_by("six", {"x-queue-leader-locator": "client-local"}) == b.name


def test_all_nodes_call_the_cluster_by_one_name_and_tell_clients(cluster):
    a, b, _ = cluster.nodes
    eventually(lambda: len({node.api.get("cluster-name")["name"] for node in cluster.nodes}), 1)
    ctl(a, "set_cluster_name", "shop")
    eventually(lambda: b.dial().start().server_properties["cluster_name"], "shop")


def test_configuration_of_a_cluster_is_checked_with_its_secret(tmp_path):
    (file := tmp_path / "rabbitmq.conf").write_text("cluster_formation.classic_config.nodes.1 = a@localhost\n")
    (secret := tmp_path / "secret").write_text("a secret of some length\n")
    assert "--cluster-secret-file" in lepus("check-config", file).stderr
    assert lepus("check-config", file, "--cluster-secret-file", secret).returncode == 0


def test_lost_nodes_and_majorities_are_shown(cluster):
    a, b, c = cluster.nodes
    declare_led_by_each(cluster, "q")
    ctl(a, "await_online_quorum_plus_one")
    ctl(a, "check_if_node_is_quorum_critical")
    c.kill()
    cluster.await_running([a, b])
    assert "queue 'q0' in vhost '/'" in refusal(a, "check_if_node_is_quorum_critical")
    assert [(each["kind"], each["name"]) for each in a.api.get("findings")] == [("node_down", c.name)]

    b.kill()
    cluster.await_running([a])
    assert {(queue["state"], queue["leader"]) for queue in a.api.get("queues")} == {("minority", None)}
    assert Counter(each["kind"] for each in a.api.get("findings")) == {"node_down": 2, "no_majority": 3}
    assert len(ctl(a, "list_queues", "--offline")) == 3 and not ctl(a, "list_queues", "--online")
    shown = metrics(a, "metrics/per-object")
    assert shown["rabbitmq_unreachable_cluster_peers_count"] == 2
    assert shown["lepus_queues_without_majority"] == 3
    assert shown[f'lepus_cluster_node_up{{node="{b.name}"}}'] == 0
    assert shown['lepus_queue_replicas_online{vhost="/",queue="q0"}'] == 1


def test_replicas_move_and_a_node_is_forgotten(cluster):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("q", QUORUM | {"x-quorum-initial-group-size": 1})
    store(channel, "q", range(10))
    first = cluster.named(leader(a, "q"))
    second, third = cluster.others(first)
    assert "only replica" in refusal(a, "delete_member", "q", first.name)
    assert "whose members are" in refusal(a, "add_member", "q", "nobody@nowhere")
    ctl(b, "add_member", "q", second.name)
    assert ctl(c, "grow", third.name, "all", "--queue-pattern", "^other") == []
    assert ctl(c, "grow", third.name, "even") == [{"vhost": "/", "name": "q", "size": 3, "result": "ok"}]
    ctl(first, "await_online_quorum_plus_one")
    assert ctl(a, "shrink", first.name) == [{"vhost": "/", "name": "q", "size": 2, "result": "ok"}]
    assert members(second, "q") == {second.name, third.name}

    assert "stop it first" in refusal(second, "forget_cluster_node", first.name)
    first.stop()
    cluster.await_running([second, third])
    ctl(second, "forget_cluster_node", first.name)
    assert ctl(third, "cluster_status")["disk_nodes"] == [second.name, third.name]
    assert [message.text for message in read_all(third.channel(), "q")] == list("0123456789")


def test_drain_hands_over_the_lead_and_rebalance_takes_it_back(cluster):
    a, b, _ = cluster.nodes
    channel, queues = a.channel().confirm_select(), declare_led_by_each(cluster, "q")
    ctl(b, "drain")
    assert b.name not in {leader(b, queue) for queue in queues}
    ctl(b, "revive")
    wait_for(lambda: not any(node["being_drained"] for node in a.api.get("nodes")), "the revival to be known")
    assert [row["Number of quorum queues"] for row in ctl(a, "rebalance", "quorum")] == [1, 1, 1]
    for queue in queues:
        store(channel, queue, ["served"])


def test_running_node_joins_a_cluster(new_cluster):
    cluster = new_cluster()
    a, b, c = cluster.nodes
    cluster.start([a, b]).start([c])
    a.channel().declare_queue("q")
    assert "cannot join itself" in refusal(c, "join_cluster", c.name)
    ctl(c, "join_cluster", a.name)
    assert ctl(c, "list_queues", "name") == [{"name": "q"}]
    assert "already" in ctl(c, "join_cluster", b.name)["message"]


def test_lone_node_says_that_it_is_in_no_cluster(broker):
    assert "--cluster-secret-file" in refusal(broker, "join_cluster", "a@localhost")
    assert "not part of a cluster" in refusal(broker, "forget_cluster_node", "a@localhost")
    ctl(broker, "check_if_node_is_quorum_critical")
    broker.api.put("vhosts/quorum")
    broker.api.put("queues/quorum/replicas", {"durable": True})
    assert broker.api.get("queues/quorum/replicas/bindings")


def free_base_port():
    """One from which all the ports of a local cluster are free. They lie below those that the kernel hands out."""
    for base in random.sample(range(6000, 12000), 100):
        with suppress(OSError), ExitStack() as sockets:
            for port in (base + kind + node for kind in (0, 10000, 10020, 20000) for node in range(3)):
                sockets.enter_context(socket.create_server((HOST, port)))
            return base
    raise AssertionError("no ports are free")


def test_one_command_runs_a_cluster_that_outlives_a_node():
    home, port = new_home(), free_base_port()
    arguments = ["local-cluster", "--port", str(port), "--data-dir"]
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, home)
        log = cleanup.enter_context((home / "log").open("wb"))
        command = [*DIE_WITH_PARENT, BINARY, *arguments, home]
        process = cleanup.enter_context(subprocess.Popen(command, env=environment(), stdout=log, stderr=log))
        cleanup.callback(process.terminate)
        wait_for(lambda: "The cluster is ready" in (home / "log").read_text(), "the cluster")
        api = Api(f"http://{HOST}:{port + 10000}", "guest", "guest")
        eventually(lambda: [node["running"] for node in api.get("nodes")], [True] * 3)
        rival = lepus(*arguments, home / "rival")
        assert rival.returncode == 1 and "--port" in rival.stderr

        os.kill(int(api.get("nodes")[2]["os_pid"]), signal.SIGKILL)
        wait_for(lambda: "To start it again" in (home / "log").read_text(), "the death to be told")
        api.put("queues/%2F/q", {"durable": True, "arguments": QUORUM})
        process.terminate()
        assert process.wait(DEADLINE) == 0
        assert lepus("ctl", "--data-dir", home / "a", "ping").returncode == 69
