"""Real nodes under load and random faults lose nothing that they confirmed, and serve again once they are healed.

    LEPUS_FAULT_SECONDS=3600 tests/run -n0 -s tests/blackbox/test_random_faults.py

runs for an hour, on a fresh seed unless LEPUS_SEED gives one, and LEPUS_FAULT_NODES=5 takes five nodes. A seed fixes
the faults and their order, but not the timing of real processes.
"""

import os
import random
import signal
import time

import pytest

from mixed_load import QUORUM_QUEUES, MixedLoad

IS_LONG_RUN = "LEPUS_FAULT_SECONDS" in os.environ
SECONDS = float(os.environ.get("LEPUS_FAULT_SECONDS", 18))
NODES = int(os.environ.get("LEPUS_FAULT_NODES", 3))


class Faults:
    """Each fault takes the nodes in a random order, and lasts until `heal`."""

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.killed = []
        self.frozen = []
        self.upcoming = []

    def inject_next(self):
        """Goes through all the kinds before it repeats one, so that a short run has most of them."""
        if not self.upcoming:
            self.upcoming = [self.kill, self.freeze, self.split, self.cut_one_link, self.block_one_way]
            self.upcoming += [self.lose_packets, self.slow_link, self.drop_large_packets, self.change_members]
            self.random.shuffle(self.upcoming)
        fault = self.upcoming.pop()
        nodes = self.random.sample(self.cluster.nodes, len(self.cluster.nodes))
        print(time.strftime("%T"), fault.__name__, *(node.name[0] for node in nodes), flush=True)
        fault(nodes)

    def heal(self):
        self.cluster.heal()
        while self.frozen:
            self.frozen.pop().signal(signal.SIGCONT)
        for node in self.killed:
            node.launch()
        while self.killed:
            self.killed.pop().await_start()

    def kill(self, nodes):
        for node in nodes[: self.random.choice([1, 1, 2, len(nodes)])]:
            if node not in self.killed + self.frozen:
                node.kill()
                self.killed.append(node)

    def freeze(self, nodes):
        for node in nodes[: self.random.choice([1, 1, 2])]:
            if node not in self.killed + self.frozen:
                node.signal(signal.SIGSTOP)
                self.frozen.append(node)

    def split(self, nodes):
        half = len(nodes) // 2
        self.cluster.partition(nodes[:half], nodes[half:])

    def cut_one_link(self, nodes):
        self.cluster.partition(nodes[:1], nodes[1:2])

    def block_one_way(self, nodes):
        is_deaf = self.random.random() < 0.5
        for other in nodes[1:]:
            if is_deaf:
                self.cluster.block(other, nodes[0])
            else:
                self.cluster.block(nodes[0], other)

    def lose_packets(self, nodes):
        self.cluster.lose_packets(nodes[0], self.random.choice([5, 20, 40]))

    def slow_link(self, nodes):
        self.cluster.limit_rate(nodes[0], self.random.choice([0.3, 2, 10]))

    def drop_large_packets(self, nodes):
        self.cluster.drop_large_packets(nodes[0])

    def change_members(self, nodes):
        """Any of these may fail, or be left half done by the next fault."""
        queue = self.random.choice(list(QUORUM_QUEUES))
        changes = [
            ("delete_member", queue, nodes[1].name),
            self.random.choice([("shrink", nodes[1].name), ("rebalance",), ("grow", nodes[2].name, "all")]),
            self.random.choice([("add_member", queue, nodes[1].name), ("grow", nodes[1].name, "all")]),
        ]
        for change in changes:
            nodes[0].ctl(*change, "--timeout", "1")


@pytest.mark.timeout(SECONDS + 600)
def test_nothing_confirmed_is_lost_under_random_faults(new_namespace_cluster):
    seed = int(os.environ.get("LEPUS_SEED", random.randrange(1 << 32) if IS_LONG_RUN else 1))
    print(f"LEPUS_SEED={seed}")
    cluster = new_namespace_cluster([1 + number % 2 for number in range(NODES)]).start()
    faults = Faults(cluster, seed)
    with MixedLoad(cluster) as load:
        load.await_service()
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            try:
                for _ in range(faults.random.choice([1, 2, 3])):
                    faults.inject_next()
                    time.sleep(faults.random.choice([0.3, 1, 2, 6] if IS_LONG_RUN else [0.3, 1, 2]))
            finally:
                faults.heal()
            time.sleep(faults.random.choice([0.2, 1]))
            load.check_clients()
        print(load.audit())
