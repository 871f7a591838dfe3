"""Acts out the StatefulSet of tuning/kubernetes.yaml in network namespaces, behind a real HAProxy.

The settings, variables, probes and pre-stop command are read from that file. A hosts file stands in for the cluster's
DNS, and this module does what the kubelet would.
"""

import os
import re
import shutil
import signal
import subprocess
from typing import Any

import requests
import yaml

from harness.api import Api, fetch
from harness.broker import BINARY, DIE_WITH_PARENT, REPOSITORY, environment
from harness.cluster import Node
from harness.namespaces import TEST_ADDRESS, NamespaceCluster
from harness.patience import DEADLINE, wait_for
from wire import Disconnected

TUNING = REPOSITORY / "tuning"
NAMESPACE = "shop"
SECRET = {"username": "guest", "password": "guest", "cookie": "a secret of some length"}
MANAGEMENT_PORT = 15672


def _manifest(kind: str) -> Any:
    return next(each for each in yaml.safe_load_all((TUNING / "kubernetes.yaml").read_text()) if each["kind"] == kind)


class StatefulSet(NamespaceCluster):
    """Pods that are not yet started. `settings` replaces the text of the ConfigMap."""

    def __init__(self, settings: str | None = None) -> None:
        self._spec = _manifest("StatefulSet")["spec"]
        (self._container,) = self._spec["template"]["spec"]["containers"]
        super().__init__([1] * self._spec["replicas"])
        self.service = f"{self._spec['serviceName']}.{NAMESPACE}"
        self._addresses = {pod: pod.client_host for pod in self.nodes}
        self._hosts = self.nodes[0].home / "hosts"
        for ordinal, pod in enumerate(self.nodes):
            pod.env = self._environment(f"lepus-{ordinal}")
            pod.name = pod.env["RABBITMQ_NODENAME"]
            pod.flags = ()
            pod.config = (settings or "".join(_manifest("ConfigMap")["data"].values())) + "\nloopback_users = none\n"
            enter = f'mount --bind {self._hosts} /etc/hosts && hostname lepus-{ordinal} && exec "$@"'
            pod.wrapper = [*pod.wrapper, "unshare", "--mount", "--uts", "sh", "-c", enter, "-"]
        self._publish_names()

    def _environment(self, pod_name: str) -> dict[str, str]:
        fields = {"metadata.name": pod_name, "metadata.namespace": NAMESPACE}
        variables: dict[str, str] = {}
        for entry in self._container["env"]:
            source = entry.get("valueFrom", {})
            if "fieldRef" in source:
                value = fields[source["fieldRef"]["fieldPath"]]
            elif "secretKeyRef" in source:
                value = SECRET[source["secretKeyRef"]["key"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], entry["value"])
            variables[entry["name"]] = value
        return variables

    def _publish_names(self) -> None:
        lines = [
            f"{pod.host} lepus-{at}.{self.service} lepus-{at} {self.service}\n" for at, pod in enumerate(self.nodes)
        ]
        # The file is written in place, since the pods have it mounted.
        self._hosts.write_text("127.0.0.1 localhost\n" + "".join(lines))

    def passes(self, pod: Node, probe: str) -> bool:
        """Runs `livenessProbe` or `readinessProbe` once."""
        request = self._container[probe]["httpGet"]
        port = next(each["containerPort"] for each in self._container["ports"] if each["name"] == request["port"])
        try:
            return fetch("GET", f"http://{self._addresses[pod]}:{port}{request['path']}").ok
        except requests.ConnectionError:
            return False

    def await_ready(self, *pods: Node) -> None:
        wait_for(lambda: all(self.passes(pod, "readinessProbe") for pod in pods), "the readiness probes")
        for pod in pods:
            pod.await_start()

    def delete(self, pod: Node) -> None:
        """Runs the pre-stop hook, and then stops the process."""
        variables = {"LEPUS_DATA_DIR": str(pod.data_dir), "PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
        command = self._container["lifecycle"]["preStop"]["exec"]["command"]
        hook = subprocess.run(command, env=environment(variables), capture_output=True, text=True, timeout=DEADLINE)
        assert (hook.returncode, hook.stderr) == (0, "")
        assert not self.passes(pod, "readinessProbe")
        assert self.passes(pod, "livenessProbe")
        pod.signal(signal.SIGTERM)
        assert pod.await_exit() == 0

    def give_new_address(self, pod: Node) -> None:
        """The old one then leads nowhere."""
        old, pod.host = pod.host, f"10.1.0.{100 + self.nodes.index(pod)}"
        self.namespace(pod).run("ip", [f"address delete {old}/24 dev peers", f"address add {pod.host}/24 dev peers"])
        self._publish_names()

    def add_load_balancer(self) -> None:
        """Starts HAProxy with tuning/haproxy.cfg. Call it before the pods start. All clients then go through it."""
        text = (TUNING / "haproxy.cfg").read_text()
        for number, pod in enumerate(self.nodes, 1):
            text = text.replace(f" mq{number}:", f" {self._addresses[pod]}:")
            pod.config += "proxy_protocol = true\n"
            pod.client_host = TEST_ADDRESS
        (file := self.nodes[0].home / "haproxy.cfg").write_text(text)
        program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "haproxy is missing: run tests/install"
        process = subprocess.Popen([*DIE_WITH_PARENT, program, "-db", "-f", file], stdin=subprocess.DEVNULL)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)

    def await_load_balancer(self) -> None:
        def is_serving() -> bool:
            try:
                self.nodes[0].connect().close()
                return fetch("GET", f"http://{TEST_ADDRESS}:{MANAGEMENT_PORT}/api/version").ok
            except (Disconnected, OSError):
                return False

        wait_for(is_serving, "HAProxy to find a pod")

    def api_of(self, pod: Node) -> Api:
        """Reaches one pod, past the load balancer."""
        return Api(f"http://{self._addresses[pod]}:{MANAGEMENT_PORT}", SECRET["username"], SECRET["password"])
