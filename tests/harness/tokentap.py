"""tokentap as a process, and the three ways to read it: its log, its metrics and its report."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from servers import PATIENCE, Servers

TOKENTAP = Path(os.environ["TOKENTAP"])
Record = dict[str, Any]


class Tap:
    def __init__(
        self,
        servers: Servers,
        upstream: str,
        *flags: str,
        settings: str = "",
        name: str = "tap",
        discover: bool = False,
    ):
        """Discovery is off unless asked for, so that a test chooses what the tap knows."""
        self.servers = servers
        self.log = servers.folder / f"{name}.jsonl"
        file = servers.folder / f"{name}.toml"
        file.write_text(settings)
        servers.start(
            name,
            *(TOKENTAP, "--config", file, "--upstream", upstream, "--request-log", self.log),
            *("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", *flags),
            *(() if discover else ("--discover", "false")),
        )
        self.url = servers.url(name, "listening on")
        self.admin = servers.url(name, "admin on")

    def records(self, at_least: int = 0) -> list[Record]:
        """The request log, once it is that long."""

        def lines() -> list[bytes]:
            return self.log.read_bytes().split(b"\n")[:-1]

        self.servers.wait_for(f"{at_least} records", lambda: len(lines()) >= at_least)
        return [json.loads(line) for line in lines()]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series of tokentap_NAME that have these labels."""
        return scrape(self.admin, f"tokentap_{name}", **labels)

    def report(self, *flags: str) -> str:
        return subprocess.check_output([TOKENTAP, "report", self.log, *flags], text=True)


def scrape(url: str, name: str, **labels: str) -> float:
    with urlopen(f"{url}/metrics", timeout=PATIENCE) as page:
        lines = [line for line in page.read().decode().splitlines() if line.startswith(name)]
    return sum(
        sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
