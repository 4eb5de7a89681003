"""The released vLLM, SGLang and Dynamo, with the stand-in model of tests/engines/model.

`engines.py NAME PORT [FLAG]...` runs one until it is interrupted.
"""

import json
import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from inference import CHAT, CONTEXT
from servers import PATIENCE, Servers, free_port

STARTUP = 600


def installed(name: str) -> Path:
    return Path(os.environ[f"TOKENTAP_TEST_{name.upper()}"])


def command(name: str, program: str, home: Path, **variables: str) -> list[str]:
    """Runs an installed program so that it neither reports its use nor fetches a model."""
    variables |= {
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[1] / "engines/model"),
        "PYTHONDONTWRITEBYTECODE": "",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    settings = [f"{key}={value}" for key, value in variables.items()]
    return ["env", *settings, str(installed(name) / "bin" / program)]


class Engine(ABC):
    """A server that can answer once it is made. The flags go to its HTTP front end."""

    name: str
    # The command line of the process that runs the model starts like this.
    worker: str

    def __init__(self, servers: Servers, *flags: str, port: int = 0):
        self.servers = servers
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.groups: list[int] = []
        self.launch(*flags)
        servers.wait_for(self.name, self.is_ready, STARTUP)

    @abstractmethod
    def launch(self, *flags: str) -> None: ...

    def spawn(self, part: str, program: str, *arguments: str | Path, **variables: str) -> None:
        """Starts a process group, so that the program's children end with it."""
        start = command(self.name, program, self.servers.folder, **variables)
        group = self.servers.start(part, "setsid", *start, *arguments).pid
        self.servers.callback(kill_group, group)
        self.groups.append(group)

    def is_ready(self) -> bool:
        # Dynamo is healthy before it has a model, and SGLang has one before it has warmed up.
        with urlopen(f"{self.url}/v1/models", timeout=PATIENCE) as models:
            if CHAT.encode() not in models.read():
                return False
        with urlopen(f"{self.url}/health", timeout=PATIENCE):
            return True

    def kill_worker(self) -> None:
        self.signal_worker(signal.SIGKILL)

    def signal_worker(self, number: signal.Signals) -> None:
        """Signals the process that runs the model, and leaves the HTTP front end alone."""
        groups = ",".join(map(str, self.groups))
        found = subprocess.check_output(["pgrep", "--pgroup", groups, "--full", f"^{self.worker}"])
        os.kill(int(found), number)

    @contextmanager
    def slowed(self, times: float) -> Iterator[None]:
        """Makes every step take this many times as long."""
        written = self.servers.folder / "slowdown.new"
        written.write_text(str(times))
        file = written.replace(self.servers.folder / "slowdown")
        try:
            yield
        finally:
            file.unlink()


class Vllm(Engine):
    name = "vllm"
    worker = "VLLM::EngineCore"

    def launch(self, *flags: str) -> None:
        self.spawn(
            "vllm",
            *("vllm", "serve", installed("standin"), f"--served-model-name={CHAT}"),
            *("--host=127.0.0.1", f"--port={self.port}", f"--max-model-len={CONTEXT}"),
            *("--enforce-eager", "--no-async-scheduling", *flags),
            VLLM_HOST_IP="127.0.0.1",
            # This adds the route that aborts requests.
            VLLM_SERVER_DEV_MODE="1",
        )


class Sglang(Engine):
    name = "sglang"
    worker = "sglang::scheduler"

    def launch(self, *flags: str) -> None:
        # SGLang always builds a model, so it gets a tiny one with random weights, which never runs.
        tiny = dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 64)
        tiny |= dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1)
        tiny |= {"num_key_value_heads": 1}
        self.spawn(
            "sglang",
            *("python", "-m", "standin.sglang_server", "--model-path", installed("standin")),
            *(f"--served-model-name={CHAT}", "--host=127.0.0.1", f"--port={self.port}"),
            *(f"--context-length={CONTEXT}", "--max-total-tokens=65536", "--enable-metrics"),
            *("--device=cpu", "--attention-backend=torch_native", "--load-format=dummy"),
            *("--json-model-override-args", json.dumps(tiny)),
            *("--disable-overlap-schedule", "--sleep-on-idle", *flags),
            SGLANG_USE_CPU_ENGINE="1",
            SGLANG_HOST_IP="127.0.0.1",
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=(self.servers.folder / "rendezvous").as_uri(),
            GLOO_SOCKET_IFNAME="lo",
        )


class Dynamo(Engine):
    """Dynamo's front end. Its own mock worker is not used, since it listens on every interface."""

    name = "dynamo"
    worker = r"\S+ -m standin.dynamo_worker"

    def launch(self, *flags: str) -> None:
        variables = {"NO_COLOR": "1", "DYN_FILE_KV": str(self.servers.folder / "discovery")}
        for listener in "TCP_RPC", "SYSTEM", "TCP_RESPONSE_STREAM", "EVENT_PLANE":
            variables[f"DYN_{listener}_HOST"] = "127.0.0.1"
        self.spawn(
            "dynamo",
            *("python", "-m", "dynamo.frontend", "--discovery-backend=file", "--request-plane=tcp"),
            *("--event-plane=zmq", "--http-host=127.0.0.1", f"--http-port={self.port}", *flags),
            **variables,
        )
        self.spawn(
            "dynamo-worker",
            *("python", "-m", "standin.dynamo_worker", installed("standin"), CHAT, str(CONTEXT)),
            **variables,
        )


ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang, "dynamo": Dynamo}


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def main(name: str, port: str, *flags: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), TemporaryDirectory() as logs, Servers(Path(logs)) as servers:
        print(f"Starting {name} as process {os.getpid()}, with its logs in {logs}", flush=True)
        engine = ENGINES[name](servers, *flags, port=int(port))
        print(f"{engine.url} serves {CHAT}, with the tokenizer {installed('standin')}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
