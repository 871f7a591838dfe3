"""A real `lepus serve` process on a real disk, with listeners on free loopback ports.

LEPUS_BIN names the binary (by default the dev build), and LEPUS_TEST_DIR the folder that holds the data
directories (by default /var/tmp). LEPUS_IO_BACKEND is passed on to every broker.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import wire
from harness.api import Api
from harness.patience import DEADLINE, wait_for

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
BINARY = Path(os.environ.get("LEPUS_BIN", TARGET / "debug" / "lepus")).resolve()
HOST = "127.0.0.1"
FREE_PORTS = ("--amqp", f"{HOST}:0", "--management", f"{HOST}:0", "--prometheus", f"{HOST}:0")
CAPABILITIES = wire.CAPABILITIES | {"connection.blocked": True}

# A child that outlives an interrupted run would hold its ports and its disk for ever.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")

# Both match the plain and the JSON form of the log.
LISTENER = re.compile(r"listening.*?protocol\W+([\w/]+).*?address\W+\S*?:(\d+)(?![\d:\]])")
READY = re.compile(r"\bready\b")


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's environment without the variables that configure a broker, plus `extra`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("LEPUS_", "RABBITMQ_"))}
    if backend := os.environ.get("LEPUS_IO_BACKEND"):
        kept["LEPUS_IO_BACKEND"] = backend
    return kept | dict(extra or {})


def lepus(*arguments: str | Path, env: Mapping[str, str] | None = None, **options: Any) -> Any:
    """Runs the binary to its end, and returns the `CompletedProcess` with its output as text."""
    command = [BINARY, *arguments]
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=DEADLINE, **options)


def new_home() -> Path:
    """An empty folder on a real file system, with a path short enough for a Unix socket."""
    parent = os.environ.get("LEPUS_TEST_DIR", "/var/tmp")
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", parent], text=True).strip()
    assert kind != "tmpfs", f"{parent} is a tmpfs, which has no direct I/O: set LEPUS_TEST_DIR to a folder on a disk"
    return Path(tempfile.mkdtemp(prefix="lepus-", dir=parent))


class Broker:
    """One data directory and the process that serves it, if any. The attributes apply at the next start."""

    def __init__(
        self,
        config: str = "",
        *,
        shards: int | None = 2,
        env: Mapping[str, str] | None = None,
        flags: Sequence[str] = FREE_PORTS,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.config = config  # The text of rabbitmq.conf. If it is empty, there is no --config.
        self.shards = shards
        self.env = dict(env or {})
        self.flags = flags
        self.wrapper = wrapper  # A command that execs the broker, such as prlimit.
        self.home = new_home()
        self.data_dir: Path | None = self.home / "data"
        self.client_host = HOST  # Where clients reach the listeners that `flags` set.
        self.ports: dict[str, int] = {}  # By the protocol's name in the log. They change at each start.
        self._log_path = self.home / "log"
        self._process: subprocess.Popen[bytes] | None = None
        self._connections: list[wire.Connection] = []

    # The process

    def start(self) -> "Broker":
        """Starts the process, and waits until it serves."""
        return self.launch().await_start()

    def launch(self) -> "Broker":
        """Starts the process without waiting, as a node must be that needs others before it serves."""
        self._spawn()
        return self

    def await_start(self) -> "Broker":
        process = self._running()
        wait_for(lambda: process.poll() is not None or READY.search(self.log), "the broker to start")
        if process.poll() is not None:
            raise AssertionError(f"the broker exited with {self.await_exit()}:\n{self.log}")
        self.ports = {protocol: int(port) for protocol, port in LISTENER.findall(self.log)}
        return self

    def refuses_to_start(self) -> str:
        """Starts a process that must fail without a panic, and returns what it said."""
        process = self._spawn()
        wait_for(lambda: process.poll() is not None or READY.search(self.log), "the broker to give up")
        assert not READY.search(self.log), f"the broker started:\n{self.log}"
        assert self.await_exit() > 0, self.log
        return self.log

    def stop(self) -> None:
        """Stops the process cleanly. Its clients hang up once they are told, so that it need not wait for them."""
        self.signal(signal.SIGTERM)
        process = self._running()

        def has_ended() -> bool:
            for connection in (each for each in self._connections if each.sock.fileno() >= 0):
                with suppress(wire.Disconnected, OSError):
                    connection.pump(0)
                    if connection.failure:
                        connection.sock.shutdown(socket.SHUT_WR)
            return process.poll() is not None

        wait_for(has_ended, "the broker to stop")
        assert self.await_exit() == 0, self.log

    def kill(self) -> None:
        """kill -9."""
        self.signal(signal.SIGKILL)
        assert self.await_exit() == -signal.SIGKILL, self.log

    def restart(self) -> "Broker":
        self.stop()
        return self.start()

    def crash(self) -> "Broker":
        """kill -9, and start again."""
        self.kill()
        return self.start()

    def signal(self, number: int) -> None:
        self._running().send_signal(number)

    def await_exit(self) -> int:
        """Waits for the process to end, and returns its exit status."""
        status = self._running().wait(DEADLINE)
        self._process = None
        assert "panicked" not in self.log, self.log
        return status

    def close(self) -> None:
        """Removes every trace. A process that is still meant to run must stop cleanly."""
        for connection in self._connections:
            connection.drop()
        try:
            if self._process:
                self.stop()
        finally:
            if self._process:
                self._process.kill()
                self._process.wait()
            shutil.rmtree(self.home)

    def _spawn(self) -> subprocess.Popen[bytes]:
        assert self._process is None, "the broker is already running"
        command = [*DIE_WITH_PARENT, *self.wrapper, str(BINARY), "serve", *self.flags]
        if self.data_dir:
            command += ["--data-dir", str(self.data_dir)]
        if self.shards:
            command += ["--shards", str(self.shards)]
        if self.config:
            (file := self.home / "rabbitmq.conf").write_text(self.config)
            command += ["--config", str(file)]
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment(self.env), cwd=self.home, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self._process

    def _running(self) -> subprocess.Popen[bytes]:
        assert self._process, "the broker is not running"
        return self._process

    # What it shows

    @property
    def pid(self) -> int:
        return self._running().pid

    @property
    def log(self) -> str:
        """All that the latest process has printed."""
        return self._log_path.read_text(errors="replace") if self._log_path.exists() else ""

    def await_log(self, text: str) -> None:
        wait_for(lambda: text in self.log, f"{text!r} in the log")

    @property
    def rss_bytes(self) -> int:
        return self._status_bytes("VmRSS")

    @property
    def peak_rss_bytes(self) -> int:
        return self._status_bytes("VmHWM")

    def _status_bytes(self, field: str) -> int:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    # Its clients

    def amqp_url(self, user: str = "guest", password: str = "guest") -> str:
        return f"amqp://{user}:{password}@{self.client_host}:{self.ports['amqp']}/%2F"

    @property
    def management_url(self) -> str:
        return f"http://{self.client_host}:{self.ports['http']}"

    @property
    def prometheus_url(self) -> str:
        return f"http://{self.client_host}:{self.ports['http/prometheus']}"

    @property
    def api(self) -> Api:
        """The HTTP API as guest."""
        return Api(self.management_url, "guest", "guest")

    def ctl(self, *arguments: str | Path, **options: Any) -> Any:
        """Runs `lepus ctl` against this broker's control socket."""
        return lepus("ctl", "--data-dir", str(self.data_dir), *arguments, **options)

    def dial(self, user: str = "guest", password: str = "guest", vhost: str = "/") -> wire.Connection:
        """The conformance suite's raw client, on a socket where nothing has been sent."""
        connection = wire.Connection(self.client_host, self.ports["amqp"], user, password, vhost)
        self._connections.append(connection)
        return connection

    def connect(
        self,
        user: str = "guest",
        password: str = "guest",
        vhost: str = "/",
        *,
        capabilities: Mapping[str, bool] = CAPABILITIES,
        **tuning: int,
    ) -> wire.Connection:
        connection = self.dial(user, password, vhost)
        connection.login(capabilities=dict(capabilities))
        connection.tune_and_open(**tuning)
        return connection

    def channel(self, *login: str, **options: Any) -> wire.Channel:
        """A channel on a connection of its own. Takes the arguments of `connect`."""
        return self.connect(*login, **options).channel()
