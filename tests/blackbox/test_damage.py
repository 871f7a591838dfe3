"""Damaged bytes on a disk cost only the messages in them, and on a quorum queue not even those."""

import shutil

import pytest

from harness.api import fetch
from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import KIB, MIB, number_of, numbered, read_all, store

NO_SCRUB = "scrub.bytes_per_second = 0\n"
QUICK_SCRUB = "scrub.bytes_per_second = 1GB\nscrub.interval_seconds = 1\n"
COUNT = 20


def flip(broker, sought):
    """Flips a bit in every copy of `sought` in the broker's logs."""
    copies = 0
    for path in broker.data_dir.glob("log-*/*.segment"):
        content, offset = path.read_bytes(), -len(sought)
        with path.open("r+b") as file:
            while (offset := content.find(sought, offset + len(sought))) >= 0:
                file.seek(offset + 1)
                file.write(bytes([sought[1] ^ 1]))
                copies += 1
    assert copies, "it is nowhere on disk"


def flip_message(broker, number):
    flip(broker, numbered(number, KIB))


def numbers(messages):
    return [number_of(message) for message in messages]


def all_but(*lost):
    return [number for number in range(COUNT) if number not in lost]


def metric(broker, name):
    lines = fetch("GET", broker.prometheus_url + "/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def findings(broker, kind):
    return [finding for finding in broker.api.get("findings") if finding["kind"] == kind]


def fill(broker, queue="q", arguments=None):
    ch = broker.channel().confirm_select()
    ch.declare_queue(queue, arguments)
    store(ch, queue, [numbered(number, KIB) for number in range(COUNT)])
    return ch


@pytest.fixture
def hurt(new_broker):
    """Starts a broker whose queue `q` has damaged messages that it finds only when it reads them."""

    def start(*lost, arguments=None, config=NO_SCRUB):
        broker = new_broker(config, shards=1).start()
        ch = fill(broker, arguments=arguments)
        # It seals the segment, which a start then does not read, and keeps that from being compacted.
        ch.declare_queue("later")
        store(ch, "later", [bytes(MIB)] * 9)
        broker.stop()
        for number in lost:
            flip_message(broker, number)
        return broker.start()

    return start


@pytest.mark.parametrize("shared", [False, True], ids=["consumer", "channel"])
def test_prefetch_of_one_gets_past_damaged_messages(hurt, shared):
    broker = hurt(0, 7, 8)
    ch = broker.channel()
    ch.qos(1, shared)
    ch.consume("q")
    for number in all_but(0, 7, 8):
        message = ch.delivery()
        assert number_of(message) == number
        ch.ack(message.tag)
    ch.sync()
    wait_for(lambda: broker.api.get("queues/%2F/q")["messages"] == 0, "the counts to be right")


@pytest.mark.parametrize("no_ack", [False, True])
def test_get_gets_the_next_message(hurt, no_ack):
    ch = hurt(0, 1, COUNT - 1).channel()
    assert numbers(ch.get("q", no_ack) for _ in range(COUNT - 3)) == all_but(0, 1, COUNT - 1)
    assert ch.get("q", no_ack) is None


def test_peek_passes_over_a_damaged_message(hurt):
    broker = hurt(3)
    shown = broker.api.get("queues/%2F/q/peek", count=COUNT)
    assert [int(message["payload"][:7]) for message in shown] == all_but(3)
    broker.channel().await_ready("q", COUNT - 1)


def test_dead_letters_get_past_a_damaged_one(hurt):
    broker = hurt(3, arguments=dead_letter_to("dead"))
    ch = broker.channel()
    ch.declare_queue("dead")
    broker.api.put("policies/%2F/empty", {"pattern": "^q$", "definition": {"max-length": 0}})
    ch.await_ready("dead", COUNT - 1)
    assert numbers(read_all(ch, "dead")) == all_but(3)


def test_scrub_finds_damage_that_nobody_reads_and_the_loss_is_reported_once(hurt):
    broker = hurt(5, config=QUICK_SCRUB)
    broker.channel().await_ready("q", COUNT - 1)
    line = next(line for line in broker.log.splitlines() if "dropped damaged messages" in line)
    assert " queue=q " in line
    assert wait_for(lambda: findings(broker, "messages_lost"), "a finding")[0]["name"] == "q"
    assert findings(broker, "disk_damage")
    assert metric(broker, "lepus_log_damaged_messages_total") == 1
    assert metric(broker, "lepus_log_scrubbed_bytes_total") > 0
    (kept,) = broker.data_dir.glob("log-0/*.damaged")
    assert numbered(5, KIB)[8:] in kept.read_bytes()

    assert numbers(read_all(broker.restart().channel(), "q")) == all_but(5)
    assert metric(broker, "lepus_log_damaged_messages_total") == 0


def test_spilled_transient_message_that_is_damaged_is_dropped(new_broker):
    broker = new_broker(NO_SCRUB, shards=1).start()
    ch = broker.channel().confirm_select()
    ch.declare_queue("q")
    ch.declare_queue("older")
    # The cache keeps the oldest and the newest bodies, so only those in between are on disk alone.
    ch.put("older", [numbered(COUNT, MIB)] * 60)
    ch.put("q", [numbered(number, KIB) for number in range(COUNT)])
    ch.put("q", [numbered(COUNT, MIB)] * 60)
    assert all(ch.outcomes())
    flip_message(broker, 4)
    assert numbers(ch.get("q", no_ack=True) for _ in range(COUNT - 1)) == all_but(4)


# Quorum queues


@pytest.fixture
def replicas(new_cluster):
    """Three nodes with the quorum queue `q`."""
    cluster = new_cluster(shards=(1, 1, 1))
    for node in cluster.nodes:
        node.config += QUICK_SCRUB
    cluster.start()
    fill(cluster.nodes[0], arguments=QUORUM)
    return cluster


def await_checkpoints(nodes):
    """An idle queue moves its messages out of its Raft log, so each is on disk a second time."""

    def copies(node):
        return sum(path.read_bytes().count(numbered(COUNT - 1, KIB)) for path in node.data_dir.glob("log-*/*.segment"))

    wait_for(lambda: all(copies(node) >= 2 for node in nodes), "checkpoints")


def start_again(*nodes):
    for node in nodes:
        node.launch()
    for node in nodes:
        node.await_start()


def restart_with(cluster, harm):
    """Stops every node, calls `harm`, and starts them again."""
    for node in cluster.nodes:
        node.stop()
    harm()
    start_again(*cluster.nodes)


def can_be_spared(node):
    return node.ctl("check_if_node_is_quorum_critical").returncode == 0


def test_replicas_repair_each_other_and_give_up_only_what_none_has(replicas):
    await_checkpoints(replicas.nodes)

    def harm():
        for whole, node in enumerate(replicas.nodes):
            for number in {0, 1, 2, 9} - {whole}:
                flip_message(node, number)

    restart_with(replicas, harm)
    for node in replicas.nodes:
        wait_for(lambda node=node: metric(node, "lepus_log_repaired_messages_total") == 2, "repairs")
    wait_for(lambda: can_be_spared(replicas.nodes[0]), "all replicas to be in sync")
    assert numbers(read_all(replicas.nodes[1].channel(), "q")) == all_but(9)


def test_delivery_waits_in_order_for_the_only_replica_that_has_the_message(replicas):
    a, b, c = replicas.nodes
    await_checkpoints(replicas.nodes)
    for node in (c, b, a):
        node.stop()
    for node in (a, b):
        flip_message(node, 5)
    start_again(a, b)
    ch = a.channel()
    ch.consume("q")
    assert numbers(ch.deliveries(5)) == list(range(5))
    ch.assert_quiet(1.5)
    assert findings(a, "disk_damage")

    c.start()
    assert numbers(ch.deliveries(COUNT - 5)) == list(range(5, COUNT))


def test_damaged_leader_rebuilds_a_replaced_replica(replicas):
    a, b, c = replicas.nodes
    await_checkpoints(replicas.nodes)
    for node in replicas.nodes:
        node.config = node.config.replace(QUICK_SCRUB, NO_SCRUB)
    store(ch := a.channel().confirm_select(), ch.declare_queue("later", QUORUM).queue, [bytes(MIB)] * 9)
    restart_with(replicas, lambda: [flip_message(node, number) for number, node in enumerate((a, b))])
    wait_for(lambda: can_be_spared(c), "all replicas to be in sync")
    c.kill()
    shutil.rmtree(c.data_dir)
    c.start()
    wait_for(lambda: can_be_spared(a), "the new replica to be in sync")
    assert numbers(read_all(c.channel(), "q")) == all_but()


def store_in_the_raft_log_alone(cluster, numbers):
    """Confirms each message in an entry of its own, and kills the nodes before a checkpoint is due."""
    ch = cluster.nodes[0].channel().confirm_select()
    for number in numbers:
        store(ch, "q", [numbered(number, KIB)])
    # The last commit before a crash cannot be told from a torn one.
    store(ch, "q", ["end"])


def read_up_to_the_end(node):
    ch = node.channel()
    ch.consume("q", no_ack=True)
    return numbers(iter(lambda: None if (message := ch.delivery()).body == b"end" else message, None))


def test_replica_with_a_damaged_raft_log_does_not_vote_for_one_that_lacks_its_entries(replicas):
    a, b, c = replicas.nodes
    c.kill()
    store_in_the_raft_log_alone(replicas, range(COUNT, COUNT + 5))
    a.kill()
    b.kill()
    flip_message(a, COUNT + 1)

    start_again(a, c)
    a.await_log("Raft log is damaged")
    publisher = c.channel().confirm_select()
    publisher.put("q", ["too early"])
    publisher.assert_quiet(3)
    assert not publisher.confirms

    b.start()
    assert read_up_to_the_end(c) == list(range(COUNT + 5))
    wait_for(lambda: can_be_spared(b), "the damaged replica to be in sync")


def test_entry_that_every_replica_has_lost_costs_only_its_messages(replicas):
    store_in_the_raft_log_alone(replicas, range(COUNT, COUNT + 5))
    for node in replicas.nodes:
        node.kill()
    for node in replicas.nodes:
        flip_message(node, COUNT + 1)
    start_again(*replicas.nodes)
    assert read_up_to_the_end(replicas.nodes[1]) == [*range(COUNT + 1), *range(COUNT + 2, COUNT + 5)]
