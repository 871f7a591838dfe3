"""Times a shovel that moves a backlog of persistent 1 KiB messages between two vhosts of a running broker.

Run it against Lepus and against RabbitMQ in turn, each pinned to one core, and this on another.
"""

import argparse
import statistics
import subprocess
import time
from urllib.parse import urlsplit

import pika
import requests

VHOSTS = ("shovel-from", "shovel-to")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("amqp", help="such as amqp://guest:guest@127.0.0.1:5672")
    parser.add_argument("management", help="such as http://guest:guest@127.0.0.1:15672")
    parser.add_argument("--count", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--over-sockets", action="store_true", help="give the shovel URIs that have a host")
    parser.add_argument("--loadgen", default="lepus-loadgen")
    return parser.parse_args()


def measure(options: argparse.Namespace) -> float:
    """Returns messages per second, from the first message's arrival to the last's."""
    api = f"{options.management}/api"
    source, destination = VHOSTS
    for vhost in VHOSTS:
        requests.delete(f"{api}/vhosts/{vhost}")
        requests.put(f"{api}/vhosts/{vhost}").raise_for_status()
        everything = {"configure": ".*", "write": ".*", "read": ".*"}
        requests.put(f"{api}/permissions/{vhost}/{urlsplit(options.amqp).username}", json=everything).raise_for_status()
    fill = f"-x 1 -y 0 -u in -ad false -f persistent -s 1024 -c 1000 -C {options.count}".split()
    subprocess.run([options.loadgen, "--uri", f"{options.amqp}/{source}", *fill], check=True, capture_output=True)

    with pika.BlockingConnection(pika.URLParameters(f"{options.amqp}/{destination}")) as connection:
        channel = connection.channel()
        channel.queue_declare("out", durable=True)

        def await_count(least: int) -> tuple[int, float]:
            while (count := channel.queue_declare("out", passive=True).method.message_count or 0) < least:
                time.sleep(0.02)
            return count, time.monotonic()

        host = options.amqp if options.over_sockets else "amqp://"
        ends = {"src-uri": f"{host}/{source}", "dest-uri": f"{host}/{destination}"}
        value = ends | {"src-queue": "in", "dest-queue": "out"}
        requests.put(f"{api}/parameters/shovel/{source}/move", json={"value": value}).raise_for_status()
        first_count, began = await_count(1)
        last_count, ended = await_count(options.count)
    for vhost in VHOSTS:
        requests.delete(f"{api}/vhosts/{vhost}")
    return (last_count - first_count) / (ended - began)


if __name__ == "__main__":
    chosen = arguments()
    rates = sorted(measure(chosen) for _ in range(chosen.rounds))
    print(f"{statistics.median(rates):,.0f} messages/s, from {rates[0]:,.0f} to {rates[-1]:,.0f}")
