"""A backup of a running broker or cluster opens as a lone node, with all that was confirmed before it began."""

import signal
import subprocess

import pytest

from harness.broker import BINARY, environment, lepus
from harness.patience import wait_for
from steady import SteadyPublisher
from support import QUORUM, dead_letter_to
from traffic import KIB, MIB, number_of, numbered, read_all, store


@pytest.fixture
def copy(new_broker):
    """A broker that is not started, whose data directory the backup is to be."""
    return new_broker(shards=3)


def back_up(node, copy, *flags):
    done = node.ctl("backup", copy.data_dir, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without_node(definitions):
    names = ("users", "vhosts", "permissions", "policies", "exchanges", "queues", "bindings")
    return {name: definitions[name] for name in names}


def test_it_has_the_definitions_and_each_message_that_is_not_acked(broker, ch, copy):
    broker.api.add_user("app")
    broker.api.put("policies/%2F/cap", {"pattern": "^q", "definition": {"max-length": 99}})
    ch.declare_queue("q", {"x-max-priority": 5})
    ch.declare_queue("replicated", QUORUM)
    ch.declare_queue("passing", durable=False)
    ch.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    ch.bind("q", "later")
    store(ch, "q", ["acked", "held", "ready"], headers={"a": 1})
    ch.ack(ch.get("q").tag)
    ch.get("q")
    ch.put("q", ["urgent and transient"], priority=5)
    ch.publish("later", "", "delayed", headers={"x-delay": 3_600_000}, delivery_mode=2)
    store(ch, "replicated", [numbered(1, 5 * MIB)])
    broker.api.post("queues/%2F/replicated/pause")
    said = back_up(broker, copy)
    assert "5 messages" in said and "would not survive a start: 1" in said

    ch.delete_queue("passing")
    restored = copy.start().restart().channel().confirm_select()
    assert without_node(copy.api.get("definitions")) == without_node(broker.api.get("definitions"))
    assert copy.api.get("exchanges/%2F/later")["messages_delayed"] == 1
    store(restored, "q", ["new"])
    messages = read_all(restored, "q")
    assert [message.body for message in messages] == [b"urgent and transient", b"held", b"ready", b"new"]
    assert messages[1].redelivered and messages[1].headers == {"a": 1}
    assert restored.get("replicated") is None
    copy.api.post("queues/%2F/replicated/resume")
    assert number_of(restored.get("replicated")) == 1


def test_a_cluster_under_load_gives_a_lone_node_through_a_url(cluster, copy):
    queues = []
    for number, node in enumerate(cluster.nodes):
        ch = node.channel()
        for arguments in ({}, QUORUM):
            queues.append(ch.declare_queue(f"q{number}-{len(arguments)}", arguments).queue)
            ch.bind(queues[-1], "amq.fanout")
    with SteadyPublisher(cluster.nodes[0], "amq.fanout", "") as publisher:
        wait_for(lambda: len(publisher.confirmed) > 3000, "a backlog")
        before = publisher.confirmed.copy()
        done = lepus("ctl", "--url", cluster.nodes[1].management_url, "backup", copy.data_dir)
        publisher.advance()
    assert done.returncode == 0, done.stderr
    ch = copy.start().channel()
    assert len(copy.api.get("nodes")) == 1
    for queue in queues:
        kept = [number_of(message) for message in read_all(ch, queue)]
        assert kept == list(range(len(kept))) and before <= set(kept)


def test_messages_that_keep_moving_between_queues_are_not_missed(broker, ch, copy):
    count, ring = 3000, [f"ring{number}" for number in range(6)]
    ch.declare_queue("end")
    for queue, following in zip(ring, ["end", *ring], strict=False):
        ch.declare_queue(queue, dead_letter_to(following) | {"x-message-ttl": 150})
    store(ch, ring[-1], (numbered(number, 4 * KIB) for number in range(count)))
    back_up(broker, copy)
    ch.await_ready("end", count)
    restored = copy.start().channel()
    wait_for(lambda: not any(each["messages"] for each in copy.api.get("queues") if each["name"] != "end"), "the end")
    seen = set()
    wait_for(lambda: seen.update(map(number_of, restored.drain("end"))) or len(seen) == count, "every message")


@pytest.mark.parametrize("victim", ["broker", "ctl"])
def test_one_that_is_cut_short_never_opens_and_the_broker_loses_nothing(broker, ch, copy, victim):
    ch.declare_queue("q")
    store(ch, "q", (numbered(number, 64 * KIB) for number in range(2000)))
    command = [BINARY, "ctl", "--data-dir", broker.data_dir, "backup", copy.data_dir]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as ctl:
        wait_for((copy.data_dir / "incomplete-backup").exists, "the backup to begin")
        ctl.send_signal(signal.SIGSTOP)
        (broker if victim == "broker" else ctl).kill()
        ctl.send_signal(signal.SIGCONT)
        assert victim == "ctl" or "the backup failed" in ctl.stderr.read()
    assert ctl.returncode != 0
    assert "format" in copy.refuses_to_start()
    if victim == "broker":
        broker.start()
    assert broker.channel().ready("q") == 2000


def test_it_refuses_a_directory_that_has_files_and_a_user_who_is_no_administrator(broker, copy):
    refused = broker.ctl("backup", broker.data_dir)
    assert refused.returncode == 64 and "not empty" in refused.stderr
    broker.api.add_user("watcher", "monitoring")
    url = broker.management_url.replace("//", "//watcher:watcher-pw@")
    assert lepus("ctl", "--url", url, "backup", copy.data_dir).returncode == 77
    assert not copy.data_dir.exists()
