"""A quorum queue that has lost its majority, while the cluster has not."""

import json
import time

from support import QUORUM, texts
from traffic import read_all, store
from wire import eventually


def state(node, queue):
    return node.api.get(f"queues/%2F/{queue}")["state"]


def voters(node, queue):
    return set(node.api.get(f"queues/%2F/{queue}")["voters"])


def declare_pair(cluster, queue, arguments=None):
    """Returns the two nodes that hold the queue, and the third."""
    channel = cluster.nodes[0].channel().confirm_select()
    channel.declare_queue(queue, {**QUORUM, "x-quorum-initial-group-size": 2, **(arguments or {})})
    store(channel, queue, ["one", "two"])
    members = [cluster.named(name) for name in cluster.nodes[0].api.get(f"queues/%2F/{queue}")["members"]]
    return *members, *(node for node in cluster.nodes if node not in members)


def test_operator_is_told_the_cost_and_the_queue_recovers_only_when_confirmed(cluster):
    survivor, lost, other = declare_pair(cluster, "q")
    assert "needs no recovery" in other.ctl("recover_queue", "q", "--confirm").stderr
    lost.kill()
    cluster.await_running([survivor, other])

    (plan,) = json.loads(other.ctl("recover_queue", "--all", "--formatter", "json").stdout)
    assert (plan["name"], plan["survivor"], plan["missing"]) == ("q", survivor.name, [lost.name])
    assert plan["lossless"]
    assert other.api.send("POST", "recovery/queues/%2F/q", {}).status_code == 400
    assert state(other, "q") == "minority"

    run = other.ctl("recover_queue", "q", "--confirm")
    assert run.returncode == 0, run.stderr
    store(other.channel().confirm_select(), "q", ["three"])

    # The old replica is rebuilt, and then has all that the queue needs.
    lost.start()
    eventually(lambda: voters(other, "q"), {survivor.name, lost.name})
    assert other.ctl("delete_member", "q", survivor.name).returncode == 0
    survivor.kill()
    assert texts(read_all(other.channel(), "q")) == ["one", "two", "three"]


def test_deleted_queue_that_still_has_dead_letters_is_recovered_by_its_name(cluster):
    arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "later", "x-dead-letter-strategy": "at-least-once"}
    survivor, lost, other = declare_pair(cluster, "q", arguments)
    other.api.delete("queues/%2F/q")
    lost.kill()
    cluster.await_running([survivor, other])

    run = other.ctl("recover_queue", "q", "--confirm")
    assert run.returncode == 0, run.stderr
    other.api.put("exchanges/%2F/later", {"type": "fanout"})
    other.api.put("queues/%2F/parked", {"durable": True})
    other.api.post("bindings/%2F/e/later/q/parked", {})
    eventually(lambda: other.api.get("queues/%2F/parked")["messages"], 2)


def test_survivor_of_a_pair_goes_on_by_itself_once_the_other_is_forgotten(cluster):
    survivor, lost, other = declare_pair(cluster, "q")
    lost.kill()
    cluster.await_running([survivor, other])
    run = survivor.ctl("forget_cluster_node", lost.name)
    assert run.returncode == 0, run.stderr
    assert texts(read_all(other.channel(), "q")) == ["one", "two"]
    eventually(lambda: state(other, "q"), "running")


def test_node_said_to_be_spare_during_a_change_of_members_can_be_killed(cluster):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("q", QUORUM | {"x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"})
    store(channel, "q", ["one"])
    for node in (b, c):
        a.api.post(f"queues/quorum/replicas/on/{node.name}/grow", {"strategy": "all"})
    # The joint configuration lasts for about one tick of the leader, so this polls without a pause.
    deadline = time.monotonic() + 20
    while a.api.send("GET", "health/checks/node-is-quorum-critical").status_code != 200:
        assert time.monotonic() < deadline, "the queue never has a replica to spare"
    a.kill()
    assert texts(read_all(b.channel(), "q")) == ["one"]
