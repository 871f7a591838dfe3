"""A disk that is full, fails, or gives back other bytes than it was given."""

import re
from contextlib import suppress

import pytest

from harness.broker import lepus
from harness.patience import wait_for
from keyed import ORDERED, REMEMBERING
from support import letters
from traffic import (
    KIB,
    MIB,
    PERSISTENT,
    assert_served,
    await_blocked,
    await_unblocked,
    number_of,
    numbered,
    read_all,
    read_until_hangup,
    store,
)
from wire import Closed, Disconnected

pytestmark = pytest.mark.usefixtures("io_backend")

NO_FREE_SPACE_LIMIT = "disk_free_limit.absolute = 0"
BODY_BYTES = 100 * KIB
SEGMENT_BYTES = 8 * MIB


def fill_the_disk(broker, disk, arguments=None):
    """Publishes to `q` until the disk is really full, and returns the blocked channel."""
    ch = broker.channel().confirm_select()
    ch.declare_queue("q", arguments)
    disk.leave_free(60 * MIB)
    notices = ch.connection.control.inbox
    while not notices:
        assert ch.published * BODY_BYTES < 200 * MIB, "the broker confirmed more than the disk holds"
        keys = {"x-deduplication-header": ch.published, "account": "a"}
        ch.publish("", "q", numbered(ch.published, BODY_BYTES), delivery_mode=PERSISTENT, headers=keys)
        ch.wait(lambda: notices or ch.published - len(ch.confirms) < 4, "a confirm, or connection.blocked")
    assert await_blocked(ch.connection) == "low on disk"
    assert len(ch.confirms) * BODY_BYTES > 20 * MIB and all(ch.confirms.values())
    return ch


def work_off(broker, count):
    """Consumes and acks so many messages of `q`, and returns their numbers."""
    consumer = broker.channel()
    consumer.qos(20)
    consumer.consume("q")
    seen = []
    for _ in range(count):
        message = consumer.delivery()
        seen.append(number_of(message))
        consumer.ack(message.tag)
    consumer.close()
    return seen


def has_disk_alarm(broker):
    return broker.api.get("nodes")[0]["disk_free_alarm"]


@pytest.mark.parametrize("arguments", [{}, REMEMBERING | ORDERED], ids=["plain", "with_keys"])
def test_full_disk_blocks_publishers_until_consumers_have_drained_it(disk, new_broker, arguments):
    broker = disk.host(new_broker(NO_FREE_SPACE_LIMIT, shards=1)).start()
    ch = fill_the_disk(broker, disk, arguments)
    assert has_disk_alarm(broker)
    broker.channel().declare_queue("declared-on-a-full-disk")

    assert work_off(broker, ch.published) == list(range(ch.published))
    await_unblocked(ch.connection)
    assert all(ch.outcomes())
    assert_served(broker, MIB)
    assert broker.restart().channel().ready("q") == 0


def test_broker_restarts_on_a_full_disk_with_all_that_it_confirmed(disk, new_broker, reboot):
    broker = disk.host(new_broker(NO_FREE_SPACE_LIMIT, shards=1)).start()
    ch = fill_the_disk(broker, disk)
    reboot(broker)
    read_until_hangup(ch.connection)
    reboot(broker)

    kept = broker.channel().ready("q")
    assert kept >= max(ch.confirms)
    assert work_off(broker, kept) == list(range(kept))
    wait_for(lambda: not has_disk_alarm(broker), "the alarm to clear")
    assert_served(broker, MIB)


def test_publishers_resume_when_another_program_frees_the_disk(disk, new_broker):
    broker = disk.host(new_broker(NO_FREE_SPACE_LIMIT, shards=2)).start()
    ch = fill_the_disk(broker, disk)
    (disk.root / "ballast").unlink()
    await_unblocked(ch.connection)
    assert all(ch.outcomes())
    assert broker.crash().channel().ready("q") == ch.published


def test_disk_space_comes_back_around_a_few_old_messages(broker, ch):
    def used_bytes():
        with suppress(FileNotFoundError):
            return sum(file.stat().st_blocks * 512 for file in broker.data_dir.rglob("*"))

    for queue in ("old", "other-shard", "bulk"):
        ch.declare_queue(queue)
    for number in range(300):
        ch.put("bulk", [bytes(MIB)], delivery_mode=PERSISTENT)
        ch.put("old", [numbered(number, KIB)], delivery_mode=PERSISTENT)
    assert all(ch.outcomes())
    assert ch.purge("bulk") == 300
    wait_for(lambda: (used := used_bytes()) and used < 130 * MIB, "compaction")

    ch = broker.crash().channel()
    assert [number_of(message) for message in read_all(ch, "old")] == list(range(300))
    assert ch.ready("bulk") == 0


def test_failing_disk_stops_the_broker_and_nothing_unsynced_is_confirmed(disk, new_broker):
    broker = disk.host(new_broker(shards=1)).start()
    ch = broker.channel().confirm_select()
    ch.declare_queue("q")
    store(ch, "q", "a")
    disk.fail_under(broker)
    with pytest.raises((Closed, Disconnected)):
        store(ch, "q", "b")
        ch.declare_queue("never")
    assert broker.await_exit() > 0
    assert str(broker.data_dir) in broker.log and "Input/output error" in broker.log

    disk.power_cycle()
    assert letters(read_all(broker.start().channel(), "q")).startswith("ab"[: len(ch.confirms)])


def damage(broker, sought, bits=0b1):
    """Flips bits inside the first copy of `sought` in the data directory, and returns the file and the offset."""
    for file in sorted(path for path in broker.data_dir.rglob("*") if path.is_file()):
        if (offset := file.read_bytes().find(sought)) >= 0:
            with file.open("r+b") as opened:
                opened.seek(offset)
                opened.write(bytes([sought[0] ^ bits]))
            return file, offset
    raise AssertionError(f"{sought} is nowhere on disk")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damaged(new_broker, later_bytes):
    """A stopped broker with 100 messages in each of two queues, and the place where message 40 of `hurt` is damaged."""
    broker = new_broker(shards=1).start()
    ch = broker.channel().confirm_select()
    for first, queue in ((0, "hurt"), (100, "whole")):
        ch.declare_queue(queue)
        store(ch, queue, [numbered(number, KIB) for number in range(first, first + 100)])
    ch.declare_queue("later")
    store(ch, "later", [bytes(MIB)] * (later_bytes // MIB))
    broker.stop()
    return broker, *damage(broker, numbered(40, 64))


def assert_names_the_place(log, file, offset):
    line = next(line for line in log.splitlines() if "fails its checksum" in line)
    assert str(file) in line
    assert offset - KIB < int(re.search(r"offset=(\d+)", line)[1]) <= offset


@pytest.mark.parametrize("later_bytes", [0, 2 * SEGMENT_BYTES], ids=["newest", "sealed"])
def test_damaged_message_is_never_delivered_and_all_others_are(new_broker, later_bytes):
    broker, *place = damaged(new_broker, later_bytes)
    ch = broker.start().channel()
    ch.consume("hurt")
    assert [number_of(message) for message in ch.deliveries(99)] == [*range(40), *range(41, 100)]
    assert_names_the_place(broker.log, *place)
    assert [number_of(message) for message in read_all(broker.channel(), "whole")] == list(range(100, 200))


@pytest.mark.parametrize("later_bytes", [0, 2 * SEGMENT_BYTES], ids=["newest", "sealed"])
def test_repair_reports_the_loss_and_changes_nothing_until_told_to(new_broker, later_bytes):
    broker, file, _ = damaged(new_broker, later_bytes)
    before = snapshot(broker.data_dir)
    report = lepus("repair", "--data-dir", broker.data_dir)
    assert report.returncode != 0
    assert file.name in report.stdout and "hurt" in report.stdout
    assert snapshot(broker.data_dir) == before

    assert lepus("repair", "--data-dir", broker.data_dir, "--apply").returncode == 0
    assert before[file] in snapshot(broker.data_dir).values(), "the damaged file was not kept"
    assert lepus("repair", "--data-dir", broker.data_dir).returncode == 0
    ch = broker.start().channel()
    assert [number_of(message) for message in read_all(ch, "hurt")] == [*range(40), *range(41, 100)]
    assert [number_of(message) for message in read_all(ch, "whole")] == list(range(100, 200))


def test_one_flipped_bit_in_the_catalog_costs_nothing(broker, ch):
    ch.declare_queue("unlucky")
    store(ch, "unlucky", "a")
    broker.stop()
    damage(broker, b"unlucky")
    assert broker.start().channel().ready("unlucky") == 1
    assert "corrected a flipped bit" in broker.log


def test_damaged_catalog_stops_the_start_until_it_is_repaired(broker, ch):
    for queue in ("first", "unlucky", "last"):
        ch.declare_queue(queue)
        store(ch, queue, "a")
    broker.stop()
    file, _ = damage(broker, b"unlucky", bits=0b11)
    message = broker.refuses_to_start()
    assert str(file) in message and "offset" in message

    assert lepus("repair", "--data-dir", broker.data_dir, "--apply").returncode == 0
    ch = broker.start().channel()
    assert [ch.ready(queue) for queue in ("first", "last")] == [1, 1]


def test_missing_log_file_is_not_mistaken_for_an_empty_queue(new_broker):
    broker = new_broker(shards=1).start()
    ch = broker.channel().confirm_select()
    ch.declare_queue("q")
    store(ch, "q", [numbered(number, MIB) for number in range(30)])
    broker.stop()
    damage(broker, numbered(15, 64))[0].unlink()
    assert "lepus repair" in broker.refuses_to_start()


def test_repair_leaves_a_running_brokers_directory_alone(broker):
    outcome = lepus("repair", "--data-dir", broker.data_dir, "--apply")
    assert outcome.returncode != 0 and "in use" in outcome.stderr
    assert_served(broker)


def test_newer_format_is_refused_untouched(broker):
    broker.stop()
    (broker.data_dir / "format").write_text("lepus data format 9999\n")
    before = snapshot(broker.data_dir)
    assert "9999" in broker.refuses_to_start()
    assert snapshot(broker.data_dir) == before
