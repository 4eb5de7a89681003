"""Incidents on the real vLLM, and the cause that the shipped alerts give in a real Prometheus."""

import json
import os
import random
import re
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest

from calls import Call
from engines import Vllm
from rules import shorten
from servers import PATIENCE, Servers, free_port
from tokentap import Tap

RULES = Path(__file__).parents[2] / "config/prometheus/rules.yml"
# A healthy token takes about 25 ms, so that a loaded machine alone causes no miss.
SETTINGS = """
[[slo]]
name = "default"
ttft = "2s"
tpot = "90ms"
[labels.fields]
tenant = "user"
"""
WORDS = ["river", "mill", "sea", "boat", "tide", "stone", "field", "wind"]
# The server's 12 slots serve about 24 requests a second.
SLOTS, USUAL_RATE, FLOOD_RATE = 12, 3, 40
HEALTHY_REQUESTS = 200

pytestmark = pytest.mark.skipif(
    "vllm" not in os.environ["TOKENTAP_TEST_ENGINES"], reason="it needs vLLM"
)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Vllm]:
    with Servers(tmp_path_factory.mktemp("vllm")) as servers:
        flags = "--enable-force-include-usage", "--enable-prompt-tokens-details"
        engine = Vllm(servers, f"--max-num-seqs={SLOTS}", *flags)
        assert Call(engine.url, "chat").answer.startswith("200")
        yield engine


@contextmanager
def traffic(tap: Tap, tenant: str, rate: float) -> Iterator[None]:
    """Sends at a steady rate, except while 100 of this tenant's requests are open."""
    done, room, dice = threading.Event(), threading.Semaphore(100), random.Random(tenant)

    def ask(prompt: str, limit: int) -> None:
        try:
            _ = Call(tap.url, "completions", prompt, limit, user=tenant).answer
        finally:
            room.release()

    def send() -> None:
        while not done.wait(dice.uniform(0.5, 1.5) / rate):
            if room.acquire(blocking=False):
                prompt = " ".join(dice.choices(WORDS, k=dice.randint(10, 30)))
                pool.submit(ask, prompt, dice.randint(8, 20))

    with ThreadPoolExecutor(101) as pool:
        sender = pool.submit(send)
        try:
            yield
        finally:
            done.set()
            sender.result()


class Pager:
    """A tap with two tenants' healthy traffic, and the Prometheus that watches it."""

    def __init__(self, servers: Servers, vllm: Vllm):
        self.tap = Tap(servers, vllm.url, settings=SETTINGS, discover=True)
        self.address = f"127.0.0.1:{free_port()}"
        targets = [{"targets": [self.tap.admin.removeprefix("http://")]}]
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "tokentap", "static_configs": targets}],
        }
        (servers.folder / "rules.yml").write_text(shorten(RULES.read_text()))
        (servers.folder / "prometheus.yml").write_text(json.dumps(settings))
        servers.start(
            "prometheus",
            *("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=samples"),
            f"--web.listen-address={self.address}",
        )
        for tenant in "shop", "support":
            servers.enter_context(traffic(self.tap, tenant, USUAL_RATE))
        self.tap.records(HEALTHY_REQUESTS)

    def cause(self, alert: str) -> str:
        """The first cause other than `unknown` in this alert's text, while it fires."""

        def named() -> str | None:
            with urlopen(f"http://{self.address}/api/v1/alerts", timeout=PATIENCE) as answer:
                alerts = json.load(answer)["data"]["alerts"]
            for it in alerts:
                found = re.search(r"Cause: (?!unknown)(.+)\.$", it["annotations"]["description"])
                if found and (it["labels"]["alertname"], it["state"]) == (alert, "firing"):
                    return found[1]
            return None

        return self.tap.servers.wait_for(f"a cause in {alert}", named)


@pytest.fixture
def pager(vllm: Vllm, tmp_path: Path) -> Iterator[Pager]:
    with Servers(tmp_path) as servers:
        yield Pager(servers, vllm)


def test_an_overload_names_its_tenant(pager: Pager) -> None:
    with traffic(pager.tap, "batch", FLOOD_RATE):
        assert pager.cause("TokentapBudgetBurningFast") == 'more_requests, from tenant="batch"'


def test_a_slower_engine_is_not_taken_for_load(pager: Pager, vllm: Vllm) -> None:
    with vllm.slowed(5):
        assert pager.cause("TokentapBudgetBurningFast") == "slower_server"


def test_a_hang_pages_and_fails_the_probe(pager: Pager, vllm: Vllm) -> None:
    probe = f"{pager.tap.admin}/healthz/upstream"
    urlopen(probe, timeout=PATIENCE).close()
    with ExitStack() as stack:
        vllm.signal_worker(signal.SIGSTOP)
        stack.callback(vllm.signal_worker, signal.SIGCONT)
        assert pager.cause("TokentapUpstreamHung") == "hang"
        with pytest.raises(OSError, match="503"):
            urlopen(probe, timeout=PATIENCE)
