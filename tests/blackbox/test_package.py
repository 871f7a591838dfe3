"""The Debian package holds what it should. Installing it would change this machine, so it is only unpacked."""

import os
import shutil
import subprocess

import pytest

from harness.broker import BINARY, REPOSITORY, environment


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="it needs dpkg-dev")
def test_package_has_the_unit_and_tools_that_reach_a_broker(broker, tmp_path):
    build = [REPOSITORY / "tuning/build-deb", BINARY.parent]
    package = subprocess.check_output(build, env=os.environ | {"CARGO_TARGET_DIR": str(tmp_path)}, text=True).strip()
    root = tmp_path / "root"
    subprocess.run(["dpkg-deb", "--raw-extract", package, root], check=True)

    assert "libc6" in (root / "DEBIAN/control").read_text()
    assert "User=lepus" in (root / "lib/systemd/system/lepus.service").read_text()
    variables = environment({"LEPUS_DATA_DIR": str(broker.data_dir)})
    assert "guest" in subprocess.check_output([root / "usr/bin/rabbitmqctl", "list_users"], env=variables, text=True)
    check = [root / "usr/bin/lepus", "check-config", "--config", root / "etc/lepus/rabbitmq.conf"]
    subprocess.run(check, env=variables, check=True, capture_output=True)
    shutil.rmtree(tmp_path)
