"""A small file system that a test can fill, break, or cut the power of.

It is mounted in a namespace of its own, so it is gone when the test is, however that ends. Where loop devices may be
mounted it is ext4. Elsewhere it is a tmpfs in a user namespace, which runs out of room just as truly, but has no
unsynced writes to lose.
"""

import fcntl
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.broker import DIE_WITH_PARENT, Broker, new_home
from harness.patience import wait_for

EXT4_IOC_SHUTDOWN = 0x8004587D
EXT4_GOING_FLAGS_NOLOGFLUSH = 2
FIFREEZE = 0xC0045877
FITHAW = 0xC0045878


class SmallDisk:
    def __init__(self, size_bytes: int) -> None:
        self._home = new_home()
        self._image, self._mount_point = self._home / "image", self._home / "mount"
        self._mount_point.mkdir()
        with self._image.open("wb") as image:
            image.truncate(size_bytes)
        mkfs = shutil.which("mkfs.ext4") or "/usr/sbin/mkfs.ext4"
        subprocess.run([mkfs, "-q", "-m", "0", "-b", "4096", self._image], check=True)

        self._ext4 = ["mount", "-o", "loop", str(self._image), str(self._mount_point)]
        tmpfs = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", str(self._mount_point)]
        self._is_ext4 = self._mount(self._ext4, as_guest=False)
        if not self._is_ext4:
            assert self._mount(tmpfs, as_guest=True), "this test needs root, or unprivileged user namespaces"

    def _mount(self, command: list[str], as_guest: bool) -> bool:
        """Starts the process that keeps the namespace, and tells whether the mount succeeded."""
        unshare = ["unshare", "--mount", *(["--map-root-user"] if as_guest else [])]
        script = ["sh", "-c", '"$@" && echo mounted && exec cat', "sh", *command]
        self._keeper = subprocess.Popen(
            [*unshare, *script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        user = ["--user", "--preserve-credentials"] if as_guest else []
        self._enter = ["nsenter", f"--target={self._keeper.pid}", "--mount", *user]
        assert self._keeper.stdout
        if self._keeper.stdout.readline():
            return True
        self._keeper.communicate()
        return False

    def host(self, broker: Broker) -> Broker:
        """Puts the data directory of a broker that has not yet started on this disk."""
        broker.wrapper = [*self._enter, *DIE_WITH_PARENT]
        broker.data_dir = self._mount_point / "data"
        return broker

    @property
    def root(self) -> Path:
        """The file system as this process can reach it."""
        return Path(f"/proc/{self._keeper.pid}/root{self._mount_point}")

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def leave_free(self, free_bytes: int) -> Path:
        """Takes the rest of the room with a file, as another program would, and returns that file."""
        ballast = self.root / "ballast"
        with ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, self.free_bytes - free_bytes)
        return ballast

    def fail_under(self, broker: Broker) -> None:
        """From now on, the broker gets EIO."""
        if self._is_ext4:
            self._shut_down()
            return
        inject = ["-e", "trace=fsync,fdatasync", "-e", "inject=fsync,fdatasync:error=EIO"]
        command = [*self._enter, "strace", "--follow-forks", "--output=/dev/null", *inject, f"--attach={broker.pid}"]
        tracer = subprocess.Popen(command, stderr=subprocess.PIPE)
        assert tracer.stderr and b"attached" in tracer.stderr.readline()

    @property
    def can_hang(self) -> bool:
        return self._is_ext4

    @contextmanager
    def hung(self) -> Iterator[None]:
        """Meanwhile every write to this file system waits. Reads go on."""
        folder = os.open(self.root, os.O_RDONLY)
        try:
            assert os.fstat(folder).st_dev != self._home.stat().st_dev, "only the test's own file system may be frozen"
            fcntl.ioctl(folder, FIFREEZE, 0)
            try:
                yield
            finally:
                fcntl.ioctl(folder, FITHAW, 0)
        finally:
            os.close(folder)

    def power_cycle(self) -> None:
        """Forgets what the kernel had not yet written to the device. The broker must be dead."""
        if self._is_ext4:
            self._shut_down()
            # The kernel closes the files of a dead process's io_uring a moment after the process is gone.
            unmount = [*self._enter, "umount", str(self._mount_point)]
            wait_for(lambda: subprocess.run(unmount, capture_output=True).returncode == 0, "the disk to unmount")
            subprocess.run([*self._enter, *self._ext4], check=True)

    def _shut_down(self) -> None:
        folder = os.open(self.root, os.O_RDONLY)
        fcntl.ioctl(folder, EXT4_IOC_SHUTDOWN, struct.pack("I", EXT4_GOING_FLAGS_NOLOGFLUSH))
        os.close(folder)

    def close(self) -> None:
        self._keeper.communicate()
        shutil.rmtree(self._home)
