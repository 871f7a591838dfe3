"""The container's files fit the broker, as far as that can be told without Docker."""

import json
import re
import shutil
import subprocess

from harness.broker import REPOSITORY
from support import QUORUM
from traffic import read_all, store

TUNING = REPOSITORY / "tuning"


def test_seccomp_profile_allows_every_call_of_a_member(new_cluster, tmp_path):
    rules = json.loads((TUNING / "seccomp.json").read_text())["syscalls"]
    # The profile refuses clone3 on purpose, and libc then uses clone. With `?`, strace accepts a name that it lacks.
    expected = ",".join(f"?{name}" for rule in rules for name in [*rule["names"], "clone3"])
    trace = tmp_path / "trace"
    cluster = new_cluster()
    traced = cluster.nodes[0]
    traced.wrapper = ["strace", "-D", "-f", "--seccomp-bpf", f"--output={trace}", f"--trace=!{expected}"]
    cluster.start()

    channel = traced.channel().confirm_select()
    for name, arguments in [("classic", None), ("quorum", QUORUM)]:
        channel.declare_queue(name, arguments)
        store(channel, name, "abc")
        assert len(read_all(channel, name)) == 3
    traced.api.get("nodes")
    traced.stop()
    assert set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.MULTILINE)) == set()


def test_build_context_of_the_image_has_the_whole_workspace(tmp_path):
    for line in (TUNING / "Dockerfile.dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source, target = REPOSITORY / line[1:], tmp_path / line[1:]
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    command = ["cargo", "metadata", "--offline", "--no-deps", "--format-version=1"]
    read = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert read.returncode == 0, read.stderr
