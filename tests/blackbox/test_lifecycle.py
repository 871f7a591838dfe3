"""Starting, failing to start, and stopping."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness.broker import FREE_PORTS, HOST
from support import letters
from traffic import PERSISTENT, assert_served, await_connection_close, read_all

# Root ignores file modes, unless it gives up these capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def shard_cpus(broker):
    """The CPUs that each shard's thread may run on."""
    statuses = [(task / "status").read_text() for task in Path(f"/proc/{broker.pid}/task").iterdir()]
    shards = [status for status in statuses if re.match(r"Name:\s+\S*shard", status)]
    return sorted(re.search(r"Cpus_allowed_list:\s+(\S+)", status)[1] for status in shards)


def test_first_lines_give_addresses_shards_and_data_directory(new_broker):
    broker = new_broker(shards=3).start()
    assert set(broker.ports) == {"amqp", "http", "http/prometheus"}
    assert "shards=3" in broker.log
    assert str(broker.data_dir) in broker.log


@pytest.mark.parametrize("count", [1, 2])
def test_there_is_one_pinned_shard_for_each_allowed_cpu(new_broker, count):
    cpus = sorted(map(str, sorted(os.sched_getaffinity(0))[-count:]))
    broker = new_broker(shards=None, wrapper=["taskset", "--cpu-list", ",".join(cpus)]).start()
    assert shard_cpus(broker) == cpus


def test_flags_have_environment_variables(new_broker):
    broker = new_broker(shards=None, flags=())
    (config := broker.home / "lepus.conf").write_text("heartbeat = 7\n")
    listeners = dict.fromkeys(["LEPUS_AMQP", "LEPUS_MANAGEMENT", "LEPUS_PROMETHEUS"], f"{HOST}:0")
    broker.env = listeners | {"LEPUS_SHARDS": "3", "LEPUS_CONFIG": str(config), "LEPUS_DATA_DIR": str(broker.data_dir)}
    data_dir, broker.data_dir = broker.data_dir, None
    broker.start()
    assert broker.dial().login().heartbeat == 7
    assert len(shard_cpus(broker)) == 3
    assert any(data_dir.iterdir())


def test_data_lives_under_the_users_data_directory_by_default(new_broker):
    broker = new_broker()
    broker.data_dir, broker.env = None, {"XDG_DATA_HOME": str(broker.home / "share")}
    broker.start()
    assert any((broker.home / "share" / "lepus").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_signal_closes_connections_with_320_flushes_and_exits_0(broker, number):
    channels = [broker.channel() for _ in range(3)]
    channels[0].declare_queue("q")
    channels[0].put("q", "abc", delivery_mode=PERSISTENT)
    channels[0].await_ready("q", 3)
    broker.dial().start()  # Neither this client, nor those that never answer the close, may hold up the stop.

    broker.signal(number)
    assert broker.await_exit() == 0
    for channel in channels:
        close = await_connection_close(channel.connection)
        assert (close.reply_code, close.reply_text.split()[0]) == (320, "CONNECTION_FORCED")
    assert letters(read_all(broker.start().channel(), "q")) == "abc"


def test_broker_can_listen_on_its_port_again_at_once(broker, ch, reboot):
    port = broker.ports["amqp"]
    broker.flags = ("--amqp", f"{HOST}:{port}", *FREE_PORTS[2:])
    assert reboot(broker).ports["amqp"] == port
    assert_served(broker)


@pytest.mark.parametrize("flag", ["--amqp", "--management", "--prometheus"])
def test_port_in_use_is_named_with_the_remedy(new_broker, flag):
    with socket.create_server((HOST, 0), reuse_port=True) as taken:
        address = f"{HOST}:{taken.getsockname()[1]}"
        flags = list(FREE_PORTS)
        flags[flags.index(flag) + 1] = address
        message = new_broker(flags=flags).refuses_to_start()
    assert address in message and "in use" in message and flag in message


def test_second_broker_is_locked_out_of_the_directory(broker, new_broker):
    second = new_broker()
    second.data_dir = broker.data_dir
    message = second.refuses_to_start()
    assert str(broker.data_dir) in message and "--data-dir" in message
    assert_served(broker)
    assert (broker.data_dir / "control.sock").is_socket()


def test_unwritable_directory_is_named_with_the_remedy(new_broker):
    broker = new_broker(wrapper=UNPRIVILEGED)
    (parent := broker.home / "read-only").mkdir(mode=0o500)
    broker.data_dir = parent / "data"
    message = broker.refuses_to_start()
    assert str(parent) in message and "--data-dir" in message
