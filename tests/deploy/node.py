"""Stands in for the kubelet: runs rendered workloads as processes on loopback.

Only addresses and paths are rewritten. Each container port becomes a free port, each cluster
name the loopback address, and each mount a folder.
"""

import base64
import os
import re
import shutil
import signal
import ssl
import subprocess
import time
from contextlib import suppress

import psutil

from reach_cli.local.ports import free_block
from tests.deploy.manifests import labels, named, selects, workloads
from tests.support.certificates import ask
from tests.support.waiting import until
from tools.daemons import Daemon, accepts, ask_http
from tools.programs import find
from tools.servers import postgres_in

NAMESPACE = "agent-reach"
LOOPBACK = "127.0.0.1"
_CLUSTER_ADDRESS = re.compile(rf"((?:([\w-]+)\.)?([\w-]+)\.{NAMESPACE}\.svc):(\d+)")
# The kubelet does not verify a probe's certificate.
_UNVERIFIED = ssl._create_unverified_context()


class Pod:
    def __init__(self, node, workload, name):
        self.node, self.workload, self.name = node, workload, name
        self.root = node.directory / name
        self.log = node.directory / f"{name}.log"
        ports = self.container.get("ports", [])
        first = free_block(len(ports))
        self.ports = {each["containerPort"]: first + n for n, each in enumerate(ports)}
        self.port_names = {each["name"]: each["containerPort"] for each in ports}
        self.daemon = None

    @property
    def spec(self):
        return workloads(self.node.objects)[self.workload]["spec"]["template"]["spec"]

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    def port(self, number_or_name):
        return self.ports[self.port_names.get(number_or_name, number_or_name)]

    def start(self):
        self._mount()
        variables = self._variables()
        self.command = [
            self.rewrite(_expand(word, variables)) for word in self.container["command"]
        ]
        self.env = {name: self.rewrite(value) for name, value in variables.items()}
        options, stop_signal = self.node.image(self), signal.SIGKILL
        options["env"] |= self.env
        if self.workload == "postgres":
            stop_signal = signal.SIGQUIT  # frees its shared memory
        command = [*options.pop("prefix", ()), *self.command]
        self.daemon = Daemon(command, self.log, stop_signal, cwd=self.root, **options)
        self.daemon.start()

    def wait_ready(self):
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            if kind in self.container:
                self.daemon.wait_until(lambda: self._passes(self.container[kind]))  # noqa: B023

    def terminate(self):
        pause_s = self.container.get("lifecycle", {}).get("preStop", {}).get("sleep", {})
        grace_s = self.spec["terminationGracePeriodSeconds"] - pause_s.get("seconds", 0)
        os.kill(self.daemon.pid, signal.SIGTERM)
        until(lambda: not self.daemon.alive, grace_s)
        self.kill()

    def kill(self):
        if self.daemon:
            self.daemon.stop()

    def rewrite(self, text):
        if text.isdecimal():
            return str(self.ports.get(int(text), text))
        mounts = "|".join(each["mountPath"] for each in self.container["volumeMounts"])
        text = re.sub(rf"(?<![\w/])({mounts})\b", lambda found: f"{self.root}{found[0]}", text)
        text = re.sub(r"(?<=0\.0\.0\.0:)\d+", lambda found: str(self.port(int(found[0]))), text)
        return _CLUSTER_ADDRESS.sub(self.node.resolve, text.replace("0.0.0.0", LOOPBACK))

    def _variables(self):
        variables = {}
        for source in self.container.get("envFrom", []):
            variables |= self.node.data("ConfigMap", source["configMapRef"]["name"])
        fields = {"metadata.name": self.name, "metadata.namespace": NAMESPACE}
        fields["status.podIP"] = LOOPBACK
        for each in self.container.get("env", []):
            match each:
                case {"value": value}:
                    value = _expand(value, variables)
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case _:
                    key = each["valueFrom"]["secretKeyRef"]
                    value = self.node.data("Secret", key["name"])[key["key"]]
            variables[each["name"]] = value
        return variables

    def _mount(self):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            folder = self.root / mount["mountPath"].lstrip("/")
            # A mount without a volume is a StatefulSet's claim, which the API server has checked.
            volume = volumes.get(mount["name"], {"persistentVolumeClaim": {}})
            if "persistentVolumeClaim" not in volume:
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in self._files(volume).items():
                (folder / name).write_text(content)
                (folder / name).chmod(0o400)

    def _files(self, volume):
        match volume:
            case {"secret": {"secretName": name, "items": items}}:
                return {each["path"]: self.node.data("Secret", name)[each["key"]] for each in items}
            case {"secret": {"secretName": name}}:
                return self.node.data("Secret", name)
            case {"configMap": {"name": "kube-root-ca.crt"}}:
                return {"ca.crt": self.node.apiserver.tls.ca_file.read_text()}
            case {"configMap": {"name": name}}:
                return self.node.data("ConfigMap", name)
            case {"projected": {"sources": sources}}:
                return {name: text for each in sources for name, text in self._files(each).items()}
            case {"serviceAccountToken": token}:
                audience = [f"--audience={token['audience']}"] if "audience" in token else []
                account = self.spec["serviceAccountName"]
                return {token["path"]: self.node.token(account, *audience)}
        assert volume.keys() & {"emptyDir", "persistentVolumeClaim"}, volume
        return {}

    def _passes(self, probe):
        time.sleep(0.1)  # A process that is starting needs the processor more.
        if "exec" in probe:
            return subprocess.call([self.rewrite(word) for word in probe["exec"]["command"]]) == 0
        if "tcpSocket" in probe:
            return accepts(self.port(probe["tcpSocket"]["port"]))
        request = probe["httpGet"]
        port, path = self.port(request["port"]), request["path"]
        if request.get("scheme") != "HTTPS":
            return ask_http(f"{LOOPBACK}:{port}", path) is not None
        with suppress(OSError):
            return ask(port, _UNVERIFIED, path)[0] == 200


class Node:
    def __init__(self, directory, objects, apiserver, image):
        self.directory, self.objects, self.apiserver = directory, objects, apiserver
        self._image = image
        self.dialled = set()  # each cluster name that a workload was given, with its pod
        self.pods = {}
        for name, workload in workloads(objects).items():
            for _ in range(workload["spec"].get("replicas", 1)):
                self.add(name)

    def add(self, workload):
        name = next(name for n in range(9) if (name := f"{workload}-{n}") not in self.pods)
        self.pods[name] = Pod(self, workload, name)
        return self.pods[name]

    def of(self, *names):
        return [pod for pod in self.pods.values() if pod.workload in names]

    def run(self, *names):
        for pod in self.of(*names):
            pod.start()
        for pod in self.of(*names):
            pod.wait_ready()

    def kill(self):
        for pod in self.pods.values():
            pod.kill()

    def data(self, kind, name):
        data = named(self.objects, kind)[name]["data"]
        if kind == "ConfigMap":
            return data
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def token(self, account, *options):
        return self.apiserver.kubectl("-n", NAMESPACE, "create", "token", account, *options)

    def resolve(self, found):
        host, pod_name, service_name, port = found.groups()
        service = named(self.objects, "Service")[service_name]["spec"]
        (entry,) = [each for each in service["ports"] if each["port"] == int(port)]
        pod = next(
            pod
            for pod in self.pods.values()
            if pod_name in (None, pod.name)
            and selects(
                {"matchLabels": service["selector"]}, labels(workloads(self.objects)[pod.workload])
            )
        )
        self.dialled.add((host, pod))
        return f"{LOOPBACK}:{pod.port(entry.get('targetPort', entry['port']))}"

    def image(self, pod):
        """What the pod's image would give its process, as options of Popen and a `prefix`."""
        name = pod.container["image"].rpartition("/")[2].partition(":")[0]
        if name == "agent-reach":
            # The one variable that the manifests do not hold: the tests download no model.
            env = {
                name: pod.rewrite(value) for name, value in self._image.items() if name != "PATH"
            }
            return {"env": env | {"PATH": self._image["PATH"], "REACH_SEARCH_MODEL": "off"}}
        prefix, programs = postgres_in(pod.root) if name == "postgres" else ([], find(name).parent)
        return {"env": {"PATH": f"{programs}:{os.defpath}"}, "prefix": prefix}

    def connections(self):
        """Each open connection between pods, as (pod, pod, container port)."""
        listeners = {
            local: (pod, port) for pod in self.pods.values() for port, local in pod.ports.items()
        }
        found = set()
        for pod in self.pods.values():
            if pod.daemon and pod.daemon.alive:
                with suppress(psutil.NoSuchProcess):
                    for each in psutil.Process(pod.daemon.pid).net_connections("tcp"):
                        if each.raddr and each.raddr.port in listeners:
                            found.add((pod, *listeners[each.raddr.port]))
        # A pod's connections to itself never meet a policy.
        return {(source, target, port) for source, target, port in found if source is not target}


def _expand(text, variables):
    """As in Kubernetes, only the variables defined so far count; here any other is an error."""
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)
