"""A disk that stops answering shows everywhere, holds up only what needs it, and is forgotten when it answers."""

import pytest

from harness.api import fetch
from harness.patience import wait_for
from traffic import KIB, MIB, PERSISTENT, numbered, push, read_all

pytestmark = pytest.mark.usefixtures("io_backend")

CHECKS = ["alarms", "local-alarms", "is-in-service", "ready-to-serve-clients"]


@pytest.fixture
def broker(disk, new_broker):
    if not disk.can_hang:
        pytest.skip("needs the right to mount a loop device")
    return disk.host(new_broker("disk_free_limit.absolute = 0", shards=1)).start()


def check_statuses(broker):
    return {broker.api.send("GET", f"health/checks/{check}").status_code for check in CHECKS}


def flood(broker, queue, **properties):
    """Publishes until the broker stops reading."""
    ch = broker.channel()
    push(ch.connection, b"".join(ch.publish_frames("", queue, bytes(100 * KIB), **properties)), times=2000)


def test_hung_disk_fails_the_health_checks_until_it_answers_again(disk, broker):
    ch = broker.channel().confirm_select()
    ch.declare_queue("q")
    with disk.hung():
        ch.put("q", "a", delivery_mode=PERSISTENT)
        wait_for(lambda: check_statuses(broker) == {503}, "the health checks to fail")
        assert "the disk has not answered" in broker.log
        assert broker.ctl("check_local_alarms").returncode == 69
        assert "\nlepus_disk_stalled_seconds 1" in fetch("GET", broker.prometheus_url + "/metrics").text
        assert "disk_stalled" in {finding["kind"] for finding in broker.api.get("findings")}
        assert not ch.confirms

    assert all(ch.outcomes())
    wait_for(lambda: check_statuses(broker) == {200}, "the health checks to pass")
    assert "the disk answers again" in broker.log


def test_transient_traffic_goes_on_while_the_disk_hangs_and_memory_stays_bounded(disk, broker):
    ch = broker.channel().confirm_select()
    for queue in ("persistent", "unread", "flowing"):
        ch.declare_queue(queue)
    with disk.hung():
        before = broker.rss_bytes
        flood(broker, "persistent", delivery_mode=PERSISTENT)
        flood(broker, "unread")
        assert broker.rss_bytes - before < 100 * MIB

        for _ in range(40):
            ch.put("flowing", [numbered(number, 10 * KIB) for number in range(20)])
            assert all(ch.outcomes())
            assert len(read_all(ch, "flowing")) == 20
