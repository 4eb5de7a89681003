"""podman with a store of its own, and the tap in a container."""

import json
import os
import resource
import subprocess
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import yaml

from inference import CHAT
from servers import PATIENCE
from tokentap import scrape

ROOT = Path(__file__).parents[2]
SIDECAR = ROOT / "config/kubernetes/sidecar"
CHART = yaml.safe_load((ROOT / "config/helm/tokentap/values.yaml").read_text())
IMAGE = "localhost/tokentap:latest"
TRAFFIC, ADMIN = "http://127.0.0.1:8400", "http://127.0.0.1:8401"
MIB = 1 << 20


def memory_limit(container):
    return int(container["resources"]["limits"]["memory"].removesuffix("Mi")) * MIB


class Podman:
    def __init__(self, folder):
        # podman's default limits may be higher than root is allowed to set.
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        (folder / "containers.conf").write_text(f"""
            [containers]
            default_ulimits = ["nofile={files}:{files}", "nproc=4096:4096"]
            http_proxy = false
            log_driver = "k8s-file"
            [network]
            network_config_dir = "{folder}/networks"
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            runtime = "runc"
        """)
        self.folder = folder
        self.environment = os.environ | {"CONTAINERS_CONF": str(folder / "containers.conf")}
        self.command = ["podman", "--storage-driver=vfs"]
        self.command += [f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")]

    def attempt(self, *arguments):
        command = [*self.command, *arguments]
        # conmon leaves a file in the working directory when a container runs out of memory.
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, "cwd": self.folder}
        return subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, **options)

    def __call__(self, *arguments):
        """The standard output of a command that must succeed."""
        done = self.attempt(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(self, *flags, arguments=(), memory=None, read_only=True):
        """As the chart does. The user is left to the image, and the seccomp profile to podman."""
        memory = memory or memory_limit(CHART)
        return self.attempt(
            *("run", "--pull=never", "--network=host"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges"),
            # Kubernetes gives a container no swap, and a read-only one no /tmp to write to.
            *(f"--memory={memory}", f"--memory-swap={memory}"),
            *(f"--read-only={read_only}", "--read-only-tmpfs=false"),
            *(*flags, IMAGE, *arguments),
        )

    def clear(self):
        self("pod", "rm", "--all", "--force", "--time=0")
        self("rm", "--all", "--force", "--time=0")


class Container:
    """A tap that has the default ports, and writes its request log to standard output."""

    def __init__(self, podman, servers, name):
        self.podman, self.servers, self.name = podman, servers, name
        self.process = Path("/proc") / podman("inspect", "--format={{.State.Pid}}", name).strip()
        self.wait_for("the tap", lambda: status(f"{ADMIN}/readyz") == 200)

    def wait_for(self, what, condition):
        def while_alive():
            assert self.process.exists(), f"the tap ended with {self.wait()}: {self.messages()}"
            return condition()

        return self.servers.wait_for(what, while_alive)

    def wait(self):
        return int(self.podman("wait", self.name))

    def messages(self):
        return self.podman.attempt("logs", self.name).stderr

    def lines(self):
        return [json.loads(line) for line in self.podman("logs", self.name).split("\n")[:-1]]

    def records(self, at_least):
        self.wait_for(f"{at_least} records", lambda: len(self.lines()) >= at_least)
        return self.lines()

    def metric(self, name, **labels):
        return scrape(ADMIN, f"tokentap_{name}", **labels)

    def restrictions(self):
        """What the kernel holds the process to, whatever podman was asked for."""
        lines = (self.process / "status").read_text().splitlines()
        fields = {name: values for name, *values in map(str.split, lines)}
        groups = self.process / "root/sys/fs/cgroup"
        limits = groups / "memory.max", groups / "memory/memory.limit_in_bytes"
        return {
            "ids": {*fields["Uid:"], *fields["Gid:"], *fields["Groups:"]},
            "capabilities": {int(it[0], 16) for name, it in fields.items() if name[:3] == "Cap"},
            "no_new_privileges": fields["NoNewPrivs:"] == ["1"],
            "seccomp_filter": fields["Seccomp:"] == ["2"],
            "read_only": bool(os.statvfs(self.process / "root").f_flag & os.ST_RDONLY),
            "memory": [int(file.read_text()) for file in limits if file.exists()],
        }


def restricted(memory):
    return {
        "ids": {"65532"},
        "capabilities": {0},
        "no_new_privileges": True,
        "seccomp_filter": True,
        "read_only": True,
        "memory": [memory],
    }


def status(url):
    try:
        with urlopen(url, timeout=PATIENCE) as response:
            return response.status
    except HTTPError as error:
        return error.code


def chat():
    """The events of a whole streamed answer."""
    body = {
        "model": CHAT,
        "messages": [{"role": "user", "content": "Count to ten."}],
        "max_tokens": 6,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"content-type": "application/json"}
    request = Request(f"{TRAFFIC}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urlopen(request, timeout=PATIENCE) as response:
        *events, done = (line.removeprefix(b"data: ") for line in response if line.strip())
    assert done == b"[DONE]\n"
    return [json.loads(event) for event in events]
