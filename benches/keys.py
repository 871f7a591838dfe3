"""Measures what deduplication and order per key cost, beside a plain queue in the same run.

Each figure is from a fresh broker with one shard on core 0, and the load on core 1.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pika

PORT = 5798
URI = f"amqp://127.0.0.1:{PORT}"
MILLION = 1_000_000
NO_WINDOW = "--scenario deduplicated --queue-args x-cache-ttl=0"
LOADS = {
    "plain": "--scenario durable",
    "ordered": "--scenario ordered",
    "deduplicated, no window": NO_WINDOW,
    "deduplicated, remembered": "--scenario deduplicated",
}


@dataclass
class Broker:
    binaries: Path
    home: Path
    process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        settings = f"listeners.tcp.default = 127.0.0.1:{PORT}\nmanagement.tcp.port = 0\nprometheus.tcp.port = 0\n"
        (self.home / "conf").write_text(settings)
        flags = ["--shards", "1", "--config", str(self.home / "conf"), "--data-dir", str(self.home / "data")]
        command = ["taskset", "-c", "0", str(self.binaries / "lepus"), "serve", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(500):
            try:
                return pika.BlockingConnection(pika.URLParameters(URI)).close()
            except pika.exceptions.AMQPConnectionError:
                time.sleep(0.01)
        raise TimeoutError("the broker did not start")

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()

    def resident_bytes(self) -> int:
        assert self.process
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * 4096

    def load(self, flags: str) -> Any:
        assert self.process
        report = self.home / "report.json"
        common = ["--quiet", "--uri", URI, "--broker-pid", str(self.process.pid), "--json", str(report)]
        command = ["taskset", "-c", "1", str(self.binaries / "lepus-loadgen"), *common, *flags.split()]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(report.read_text())


@contextmanager
def fresh_broker(options: argparse.Namespace) -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(dir=options.directory) as home:
        broker = Broker(options.binaries, Path(home))
        try:
            broker.start()
            yield broker
        finally:
            broker.stop()


def measure(options: argparse.Namespace, name: str) -> dict[str, float]:
    flags = LOADS[name]
    figures = {}
    for count in (MILLION // 10, MILLION):
        with fresh_broker(options) as broker:
            report = broker.load(f"{flags} -u q --keep-queues -y 0 -C {count}")
            figures[f"µs to fill to {count:,}"] = report["broker_process"]["cpu_us_per_message"]
            time.sleep(2)
            figures["MB when full"] = broker.resident_bytes() / MILLION
            broker.stop()
            broker.start()
            began = time.monotonic()
            with pika.BlockingConnection(pika.URLParameters(URI)) as connection:
                connection.channel().basic_get("q")
            figures["s from a start to a get"] = time.monotonic() - began
    with fresh_broker(options) as broker:
        figures["messages/s"] = broker.load(f"{flags} -u q --keep-queues -C {MILLION}")["per_second"]["received"]
        time.sleep(3)
        figures["MB afterwards"] = broker.resident_bytes() / MILLION
    return figures


def measure_deep_key(options: argparse.Namespace, depth: int) -> float:
    """The rate of distinct keys, while one key has so many messages and its first is not acked."""
    with fresh_broker(options) as broker:
        one_key = "--queue-args x-order-by-header=key --message-properties key=deep -f persistent -c 1000"
        broker.load(f"-u q --keep-queues -y 0 -C {depth} {one_key}")
        with pika.BlockingConnection(pika.URLParameters(URI)) as connection:
            connection.channel().basic_get("q")
            return float(broker.load(f"{LOADS['ordered']} -u q -C {MILLION} -D {MILLION}")["per_second"]["received"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="such as target/release")
    parser.add_argument("--directory", default="/var/tmp", help="where the data goes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [{name: measure(options, name) for name in LOADS} for _ in range(options.rounds)]
    for name in LOADS:
        print(name)
        for figure in rounds[0][name]:
            print(f"  {statistics.median(each[name][figure] for each in rounds):12,.2f} {figure}")
    for depth in (1, MILLION):
        rate = statistics.median(measure_deep_key(options, depth) for _ in range(options.rounds))
        print(f"beside a key with {depth:,} messages: {rate:,.0f} messages/s")


if __name__ == "__main__":
    main()
