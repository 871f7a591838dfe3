"""Hosts and containers that withhold something: io_uring, locked memory, CPU time, direct I/O or a real disk."""

import os
import re
from pathlib import Path

import pytest

from harness.broker import DIE_WITH_PARENT
from traffic import MIB, assert_served, read_all, store

# Root ignores the limit on locked memory, unless it gives up this capability.
UNPRIVILEGED = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
OWN_MOUNTS = ["unshare", "--mount", "--cgroup", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("LEPUS_IO_BACKEND", raising=False)


def denying_io_uring(errno):
    inject = ["-e", "trace=io_uring_setup", "-e", f"inject=io_uring_setup:error={errno}"]
    return ["strace", "-D", "-f", "--seccomp-bpf", "--output=/dev/null", *inject]


def after_mounting(script):
    """A wrapper that runs `script` in a mount namespace of its own, and then the broker."""
    return [*OWN_MOUNTS, *DIE_WITH_PARENT, "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def in_cgroup(files):
    """A wrapper under which the broker reads these files as those of its cgroup. No limit is enforced."""
    writes = [f"echo {text} >/sys/fs/cgroup/{name}" for name, text in files.items()]
    return after_mounting("\n".join(["mount -t tmpfs none /sys/fs/cgroup", "mkdir /sys/fs/cgroup/cpu", *writes]))


def backend_line(broker):
    (line,) = re.findall(r"running on .*", broker.log)
    return line


def has_ring(broker):
    return any("io_uring" in os.readlink(link) for link in Path(f"/proc/{broker.pid}/fd").iterdir())


def keeps_a_message_across_a_crash(broker):
    channel = broker.channel().confirm_select()
    channel.declare_queue("kept")
    store(channel, "kept", ["a"])
    return [message.text for message in read_all(broker.crash().channel(), "kept")] == ["a"]


def test_io_uring_is_the_default_and_the_log_names_the_other(broker):
    assert has_ring(broker)
    assert re.match(r"running on io_uring.*io_backend = epoll", backend_line(broker))


@pytest.mark.parametrize("errno", ["EPERM", "ENOSYS"])
def test_broker_runs_on_epoll_where_io_uring_is_denied(new_broker, errno):
    broker = new_broker(wrapper=denying_io_uring(errno)).start()
    assert re.match(r"running on epoll.*seccomp", backend_line(broker))
    assert keeps_a_message_across_a_crash(broker)


def test_broker_runs_on_epoll_with_too_little_locked_memory(new_broker):
    broker = new_broker(wrapper=["prlimit", "--memlock=16384", *UNPRIVILEGED]).start()
    assert re.match(r"running on epoll.*locked memory.*ulimit -l", backend_line(broker))
    assert_served(broker)


def test_forced_io_uring_does_not_fall_back(new_broker):
    message = new_broker("io_backend = io_uring", wrapper=denying_io_uring("EPERM")).refuses_to_start()
    assert "seccomp" in message and "io_backend = auto" in message


def test_either_backend_opens_the_data_of_the_other(new_broker):
    broker = new_broker()
    for count, backend in enumerate(["epoll", "io_uring", "epoll"]):
        broker.config = f"io_backend = {backend}"
        channel = broker.start().channel().confirm_select()
        assert has_ring(broker) == (backend == "io_uring")
        assert channel.declare_queue("q").message_count == count
        store(channel, "q", [bytes([count]) * 3 * MIB])
        broker.kill()
    assert [message.body for message in read_all(broker.start().channel(), "q")] == [
        bytes([count]) * 3 * MIB for count in range(3)
    ]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="no quota is smaller than one CPU's mask")
def test_shard_is_not_pinned_under_a_quota_smaller_than_the_mask(new_broker, io_backend):
    version_1 = {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}
    version_2 = {"cgroup.controllers": "cpu", "cpu.max": "100000 100000"}
    broker = new_broker(shards=None, wrapper=in_cgroup(version_1 | version_2)).start()
    tasks = Path(f"/proc/{broker.pid}/task").iterdir()
    shards = [int(task.name) for task in tasks if (task / "comm").read_text().startswith("shard")]
    assert [os.sched_getaffinity(shard) for shard in shards] == [os.sched_getaffinity(0)]


def test_memory_high_counts_as_the_memory_there_is(new_broker):
    wrapper = in_cgroup({"memory.max": 4000 * MIB, "memory.high": 1000 * MIB})
    broker = new_broker("vm_memory_high_watermark.relative = 0.5", wrapper=wrapper).start()
    assert broker.api.get("nodes")[0]["mem_limit"] == 500 * MIB


@pytest.mark.parametrize("file_system", ["tmpfs", "ramfs"])
def test_data_in_memory_is_served_with_a_warning(new_broker, io_backend, file_system):
    """ramfs has no direct I/O, no fallocate and no size."""
    broker = new_broker()
    broker.data_dir.mkdir()
    broker.wrapper = after_mounting(f"mount -t {file_system} none {broker.data_dir}")
    assert_served(broker.start(), MIB)
    assert re.search(r"warning.*a reboot loses every message", broker.log)


def test_every_exclusive_lock_of_a_file_is_on_a_descriptor_that_may_write(new_broker, tmp_path):
    """NFS refuses any other with EBADF."""
    broker = new_broker().start()
    assert_served(broker)
    trace = ["-y", "-ff", f"--output={tmp_path}/trace", "--trace=openat,flock"]
    broker.wrapper = ["strace", "-D", "--seccomp-bpf", *trace]
    broker.restart().stop()
    modes = []
    for thread in tmp_path.iterdir():
        opened = {}
        for line in thread.read_text().splitlines():
            if call := re.match(r"openat\(.*, (O_RDONLY|O_WRONLY|O_RDWR).* = (\d+<.*>)", line):
                opened[call[2]] = call[1]
            elif (call := re.match(r"flock\((\d+<(.*)>), LOCK_EX", line)) and Path(call[2]).is_file():
                modes.append(opened[call[1]])
    assert modes and "O_RDONLY" not in modes
