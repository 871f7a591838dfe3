"""Getting data out of a member's directory: without its majority, after damage, and from an old copy."""

import hashlib
import shutil
import signal
import subprocess
import time

import pytest

import stored_data
from harness.broker import BINARY, READY, lepus
from harness.patience import wait_for
from stored_data import await_voters
from support import QUORUM, dead_letter_to, letters
from traffic import KIB, PERSISTENT, number_of, numbered, read_all, store

OLD_COPY = "older than what the cluster has seen"
GIVEN_UP = "was given up"
ONLY_HERE = QUORUM | {"x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"}


def recover(node, how, *flags):
    return lepus("recover", how, "--data-dir", node.data_dir, *flags)


def apply(node, *command):
    result = lepus(*command, "--data-dir", node.data_dir, "--apply")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fingerprint(directory):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def counts(report):
    """The first number of each of a report's rows, by the queue's name."""
    rows = [line for line in report.splitlines() if line.strip()[:1].isdigit() and " in vhost " in line]
    return {row.split('"')[1]: int(row.split()[0]) for row in rows}


def fill(node):
    """Declares `classic` and `single` on this node alone and `quorum` on all, each with the messages a and b."""
    channel = node.channel().confirm_select()
    for queue, arguments in {"classic": None, "single": ONLY_HERE, "quorum": QUORUM}.items():
        channel.declare_queue(queue, arguments)
        store(channel, queue, "ab")
    return channel


def contents(node, *queues):
    return [letters(read_all(node.channel(), queue)) for queue in queues]


def leave_only_replica_on(node, queue, cluster):
    """Whatever the queue has after this, this node's replica had caught up with."""
    await_voters(node, queue, cluster.nodes)
    for other in cluster.others(node):
        stored_data.run(node, "delete_member", queue, other.name)


def copy_while_frozen(node, part=""):
    """What a snapshot of the node's volume would hold."""
    node.signal(signal.SIGSTOP)
    try:
        return shutil.copytree(node.data_dir / part, node.home / "copy", ignore=shutil.ignore_patterns("*.sock"))
    finally:
        node.signal(signal.SIGCONT)


def restore(node, copy, part=""):
    shutil.rmtree(node.data_dir / part)
    copy.rename(node.data_dir / part)


def damage(node, text, pattern="log-*/*.segment"):
    """Overwrites the start of `text` wherever it is stored."""
    files = [path for path in node.data_dir.glob(pattern) if text in path.read_bytes()]
    assert files, f"{text} is not stored"
    for path in files:
        path.write_bytes(path.read_bytes().replace(text, b"#" * 4 + text[4:]))


# Without a majority


def test_survivor_serves_alone_with_all_that_it_has_and_grows_again(cluster):
    a, b, c = cluster.nodes
    a.api.add_user("shop")
    b.channel().declare_queue("elsewhere")
    b.channel().bind("elsewhere", "amq.direct", "key")
    channel = fill(a)
    channel.declare_queue("busy", QUORUM)
    store(channel, "busy", [numbered(number, KIB) for number in range(500)])
    # Each confirm now needs this node's disk. No checkpoint covers the last entries.
    c.kill()
    store(channel, "quorum", "c")
    channel.await_ready("busy", 500)
    channel.ack(channel.await_get("busy").tag)
    store(channel, "busy", [numbered(500, KIB)])
    for node in (b, a):
        node.kill()

    before = fingerprint(a.data_dir)
    report = recover(a, "alone")
    assert (report.returncode, fingerprint(a.data_dir)) == (1, before)
    assert counts(report.stdout) == {"busy": 500, "classic": 2, "quorum": 3, "single": 2}
    assert f'All messages of classic queue "elsewhere" in vhost "/", which lived on "{b.name}"' in report.stdout

    apply(a, "recover", "alone")
    a.start().crash()
    assert [node["name"] for node in a.api.get("nodes")] == [a.name]
    channel = a.channel("shop", "shop-pw").confirm_select()
    channel.publish("amq.direct", "key", "e", delivery_mode=PERSISTENT)
    store(channel, "quorum", "d")
    assert contents(a, "classic", "single", "quorum", "elsewhere") == ["ab", "ab", "abcd", "e"]

    for node in (b, c):
        shutil.rmtree(node.data_dir)
        node.start()
        assert a.ctl("grow", node.name, "all").returncode == 0
    await_voters(a, "busy", cluster.nodes)
    stored_data.run(a, "delete_member", "busy", a.name)
    a.kill()
    assert [number_of(message) for message in read_all(b.channel(), "busy")] == list(range(1, 501))


def test_old_members_cannot_come_back_beside_the_survivor_but_their_data_can_be_got_out(cluster):
    a, b, c = cluster.nodes
    fill(b)
    a.kill()
    b.kill()
    apply(a, "recover", "alone")
    a.start()
    assert c.await_exit() == 1 and GIVEN_UP in c.log
    assert GIVEN_UP in b.refuses_to_start()
    a.await_log(GIVEN_UP)
    a.stop()
    assert GIVEN_UP in b.refuses_to_start()

    apply(b, "recover", "alone")
    a.start()
    b.start().await_log("belongs to another cluster")
    assert contents(b, "classic", "single") == ["ab", "ab"]
    assert contents(a, "classic", "single") == ["", ""]


@pytest.mark.parametrize("has_been_refused", [False, True])
def test_forgotten_node_serves_its_messages_and_leaves_its_cluster_running(cluster, has_been_refused):
    a, b, c = cluster.nodes
    fill(c)
    c.stop()
    cluster.await_running([a, b])
    assert a.ctl("forget_cluster_node", c.name).returncode == 0
    if has_been_refused:
        assert "lepus recover alone" in c.refuses_to_start()
        # It has no place to go back to, and must not lose its queues by trying.
        apply(c, "recover", "rejoin")
        assert "removed from the cluster" in c.refuses_to_start()
    apply(c, "recover", "alone")
    assert contents(c.start(), "classic", "single") == ["ab", "ab"]
    for node in (a, b):
        node.await_log("refused")
    store(a.channel().confirm_select(), "quorum", "c")
    cluster.await_running([a, b])


@pytest.mark.timeout(240)  # It may have to wait for another run, which uses the same addresses.
@pytest.mark.parametrize("syscall", ["fdatasync:when=1", "fdatasync:when=3", "rename,renameat,renameat2", "exit_group"])
def test_recovery_that_is_killed_can_be_repeated(new_cluster, syscall):
    # The recovered node calls the archive's old members and tells them to stop, so no other test may be running them.
    new_cluster("killed", kind=stored_data.FixedAddressCluster)
    node = new_cluster().nodes[0]
    stored_data.unpack("format-1-cluster-killed", [node])
    calls, _, when = syscall.partition(":")
    inject = ["strace", "-o", "/dev/null", "-e", f"inject={calls}:signal=KILL:{when or 'when=1'}"]
    command = [*inject, BINARY, "recover", "alone", "--apply", "--data-dir", node.data_dir]
    assert subprocess.run(command, capture_output=True).returncode != 0
    apply(node, "recover", "alone")

    # It has another name and address than when it was a member.
    node.start()
    assert contents(node, "pair", "growing", "rebuilt", "early.classic") == ["123", "123", "123k", ""]
    stored_data.assert_delays(node)


def test_recovery_refuses_what_it_is_not_for(broker):
    assert "is locked" in recover(broker, "alone", "--apply").stderr
    broker.stop()
    assert "does not belong to a cluster" in recover(broker, "alone", "--apply").stderr
    broker.start()


# Damage


def fill_and_damage(cluster):
    """Node a loses a message of each queue, and one of `quorum` that lay only in its Raft log."""
    a = cluster.nodes[0]
    channel = fill(a)
    # The confirms that follow show that the ack is committed.
    channel.ack(channel.await_get("quorum").tag)
    for queue in ("classic", "single", "quorum"):
        store(channel, queue, [b"X is to be damaged"])
        store(channel, queue, "c")
    cluster.nodes[2].kill()
    for queue in ("classic", "single", "quorum"):
        store(channel, queue, "d")
    a.kill()
    damage(a, b"X is to be damaged")


def test_repaired_member_rejoins_with_its_own_queues_and_its_replicas_rebuilt(cluster):
    a, b, c = cluster.nodes
    fill_and_damage(cluster)
    assert "Run `lepus repair`" in recover(a, "alone", "--apply").stderr
    report = lepus("repair", "--data-dir", a.data_dir)
    assert report.returncode == 1 and counts(report.stdout).keys() == {"classic", "single", "quorum"}
    apply(a, "repair")

    # With its old identity, it would make a majority with c, which lacks a message.
    b.kill()
    c.launch()
    a.launch().await_log("waiting")
    assert not READY.search(a.log + c.log)
    for node in (b.launch(), a, c):
        node.await_start()
    assert contents(b, "classic", "single") == ["abcd", "abcd"]
    leave_only_replica_on(a, "quorum", cluster)
    assert [message.text[0] for message in read_all(a.channel(), "quorum")] == list("bXcd")


def test_repaired_member_can_go_on_alone(cluster):
    a = cluster.nodes[0]
    fill_and_damage(cluster)
    cluster.nodes[1].kill()
    apply(a, "repair")
    apply(a, "recover", "alone")
    assert contents(a.start(), "classic", "single") == ["abcd", "abcd"]
    # The ack may have been in the same Raft entry as the damaged message.
    assert contents(a, "quorum") in (["bcd"], ["abcd"])


@pytest.mark.parametrize("how", ["rejoin", "alone"])
def test_member_that_has_lost_its_journal_keeps_its_messages(cluster, how):
    a = cluster.nodes[0]
    fill(a)
    a.stop()
    (a.data_dir / "catalog.journal").unlink()
    assert "salvaged-" in apply(a, "repair")
    if how == "rejoin":
        assert contents(a.start(), "classic", "single", "quorum") == ["ab"] * 3
        return
    for node in cluster.others(a):
        node.kill()
    apply(a, "recover", "alone")
    a.start()
    stored_data.run(a, "add_user", "guest", "guest")
    stored_data.run(a, "set_permissions", "guest", ".*", ".*", ".*")
    queues = a.ctl("list_queues", "name", "-s").stdout.split()
    assert contents(a, *queues).count("ab") >= 2


def test_salvaged_queues_keep_delayed_messages_and_dead_letters(new_broker):
    node = new_broker().start()
    channel = node.channel().confirm_select()
    channel.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    channel.declare_queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    channel.bind("full", "later")
    channel.publish("later", "", "a", headers={"x-delay": 1}, delivery_mode=PERSISTENT)
    channel.declare_queue("work", dead_letter_to("absent") | {"x-dead-letter-strategy": "at-least-once"})
    store(channel, "work", "b")
    channel.reject(channel.await_get("work").tag, requeue=False)
    store(channel, "work", "c", expiration="0")
    node.stop()
    (node.data_dir / "catalog.journal").unlink()
    apply(node, "repair")

    node.start()
    stored_data.run(node, "add_user", "guest", "guest")
    stored_data.run(node, "set_permissions", "guest", ".*", ".*", ".*")
    queues = node.ctl("list_queues", "name", "-s").stdout.split()
    assert sorted("".join(contents(node, *queues))) == list("abc")


# Old copies


@pytest.mark.parametrize("part", ["", "log-0"])
def test_copy_taken_since_the_latest_start_is_refused_and_can_rejoin(cluster, part):
    a, b, _ = cluster.nodes
    channel = fill(a)
    copy = copy_while_frozen(a, part)
    store(channel, "classic", "c")
    store(channel, "quorum", "c")
    a.stop()
    restore(a, copy, part)
    refusal = a.refuses_to_start()
    assert OLD_COPY in refusal and "lepus recover rejoin" in refusal

    apply(a, "recover", "rejoin")
    a.start()
    store(b.channel().confirm_select(), "classic", "d")
    leave_only_replica_on(a, "quorum", cluster)
    assert contents(a.restart(), "classic", "single", "quorum") == ["abd", "ab", "abc"]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_copy_is_refused_after_all_nodes_were_down(cluster, ending):
    a, b, c = cluster.nodes
    channel = fill(a)
    copy = copy_while_frozen(a)
    store(channel, "classic", "c")
    if ending == "kill":
        await_idle(cluster)
    for node in cluster.nodes:
        getattr(node, ending)()
    restore(a, copy)
    c.launch()
    assert OLD_COPY in a.refuses_to_start()
    b.start()


def await_idle(cluster):
    """Waits until no node has written what it knows of the others for a second."""

    def modified():
        return [path.stat().st_mtime_ns for node in cluster.nodes for path in sorted(node.data_dir.glob("peers-*"))]

    def is_idle():
        before = modified()
        time.sleep(1)
        return before == modified()

    wait_for(is_idle, "the cluster to stop writing")


def test_copy_of_a_stopped_member_that_has_not_run_since_is_accepted(cluster):
    a = cluster.nodes[0]
    fill(a)
    a.stop()
    a.data_dir = shutil.copytree(a.data_dir, a.home / "moved", ignore=shutil.ignore_patterns("*.sock"))
    assert contents(a.start(), "classic", "quorum") == ["ab", "ab"]


# Hidden queues: deleted ones that still hold dead letters, and those of delayed exchanges


def hold_dead_letters(channel, queue, arguments, bodies):
    """The dead letters wait until the queue `dead` is declared."""
    channel.declare_queue(queue, arguments | dead_letter_to("dead") | {"x-dead-letter-strategy": "at-least-once"})
    store(channel, queue, bodies, expiration="0")


def delay(channel, exchange, bodies, ms, durable=True):
    """The messages go to the queue `due`."""
    channel.declare_exchange(exchange, "x-delayed-message", {"x-delayed-type": "fanout"}, durable=durable)
    channel.bind("due", exchange)
    for body in bodies:
        channel.publish(exchange, "", body, headers={"x-delay": ms}, delivery_mode=PERSISTENT)
        assert all(channel.outcomes())


def test_deleted_pair_that_loses_a_node_still_sends_its_dead_letters(cluster):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    hold_dead_letters(channel, "work", QUORUM, "ab")
    stored_data.run(a, "delete_member", "work", c.name)
    await_voters(a, "work", [a, b])
    channel.delete_queue("work")
    a.kill()
    cluster.await_running([b, c])
    stored_data.run(b, "forget_cluster_node", a.name)
    channel = b.channel()
    channel.declare_queue("dead")
    assert set(letters(channel.collect("dead", 2))) == set("ab")


@pytest.mark.parametrize("how", ["rejoin", "alone"])
def test_recovery_keeps_dead_letters_of_deleted_queues_and_delayed_messages(cluster, how):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("due")
    sources = {"classic": {}, "single": ONLY_HERE, "quorum": QUORUM}
    for (queue, arguments), body in zip(sources.items(), "abc", strict=True):
        hold_dead_letters(channel, queue, arguments, body)
    hold_dead_letters(b.channel().confirm_select(), "elsewhere", {}, "d")
    for queue in (*sources, "elsewhere"):
        channel.delete_queue(queue)
    delay(channel, "later", "xy", 3000)
    for node in [a, b, c] if how == "alone" else [a]:
        node.kill()

    report = apply(a, "recover", how)
    assert all(f'deleted queue "{queue}"' in report for queue in sources)
    assert "comes back empty" not in report
    channel = a.start().channel()
    channel.declare_queue("dead")
    expected = "abc" if how == "alone" else "abcd"
    assert sorted(letters(channel.collect("dead", len(expected)))) == list(expected)
    assert letters(channel.collect("due", 2)) == "xy"


@pytest.mark.parametrize("durable", [True, False])
def test_repair_salvages_the_replica_of_a_delayed_exchange(cluster, durable):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("due")
    # Each confirm now needs this node's disk.
    c.kill()
    delay(channel, "later", ["a", "X is to be damaged", "b", "c"], 3000, durable)
    for node in (a, b):
        node.kill()
    damage(a, b"X is to be damaged")
    report = apply(a, "repair")
    apply(a, "recover", "alone")
    assert letters(a.start().channel().collect("due", 3)) == "abc"
    assert '"later" in vhost "/" (delayed exchange)' in report
