"""Forecasts a real server's capacity from about half load, and then runs it at the forecast's
`low`, at its estimate and above it. On vLLM it also compares that server with a slower one."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines import Sglang, Vllm
from inference import CHAT, CONTEXT, start_llama
from load import describe, offer, poisson, report, saturate
from servers import Servers
from tokentap import TOKENTAP, Tap

OBJECTIVES = "--slo-ttft=1s", "--slo-tpot=200ms", "--slo-target=0.99"
# The share of the most that the server completes when it is never idle.
ORDINARY_LOAD = 0.45
# More than a forecast needs, which narrows its range.
ORDINARY_REQUESTS, STEADY_REQUESTS = 2300, 1000
# A multiple of the forecast's estimate.
ABOVE = 1.2
SLOWDOWN = 1.2
WORDS = "river", "mill", "sea", "boat", "tide", "wind", "hill", "road", "town", "field", "stone"


@dataclass(frozen=True)
class Subject:
    """A server with its limits, and the lengths of the requests that it gets."""

    start: Callable[[Servers, int], str]
    slots: int
    kv_tokens: int
    prompt_words: range
    answer_tokens: range


def start_vllm(servers: Servers, slots: int) -> str:
    return Vllm(servers, f"--max-num-seqs={slots}").url


def start_sglang(servers: Servers, slots: int) -> str:
    return Sglang(servers, f"--max-running-requests={slots}").url


SUBJECTS = {
    # These requests are too short to fill any of the KV caches.
    "vllm": Subject(start_vllm, 16, 16 * CONTEXT, range(10, 70), range(10, 31)),
    "sglang": Subject(start_sglang, 16, 65536, range(10, 70), range(10, 31)),
    "llama.cpp": Subject(
        lambda servers, slots: start_llama(servers, slots=slots),
        slots=8,
        kv_tokens=8 * CONTEXT,
        prompt_words=range(1, 6),
        answer_tokens=range(8, 11),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser("benches/real/forecast", description=__doc__)
    parser.add_argument("server", choices=SUBJECTS)
    parser.add_argument("--folder", type=Path, help="where to keep the logs")
    options = parser.parse_args()
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="tokentap-forecast-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {folder}", flush=True)
    subject = SUBJECTS[options.server]

    with Servers(folder) as servers:
        bench = Bench(servers, subject)
        rate = ORDINARY_LOAD * saturate(bench.url, bench.body, subject.slots, 15)
        ordinary = bench.run("ordinary", rate, ORDINARY_REQUESTS)
        limits = f"--slots={subject.slots}", f"--kv-tokens={subject.kv_tokens}"
        forecast = report(ordinary, *limits)["forecast"]
        print(f"Forecast: {json.dumps(forecast)}", flush=True)
        if forecast["unknown"]:
            sys.exit("There is no forecast to check.")
        busier = bench.run("low", forecast["low"], STEADY_REQUESTS)
        bench.run("estimate", forecast["requests_per_second"], STEADY_REQUESTS)
        bench.run("above", ABOVE * forecast["requests_per_second"], STEADY_REQUESTS)
    compare("The same server, busier", ordinary, busier)

    if options.server == "vllm":
        os.environ["STANDIN_SLOWDOWN"] = str(SLOWDOWN)
        with Servers(folder) as servers:
            slower = Bench(servers, subject).run("slower", rate, STEADY_REQUESTS)
        compare(f"A server whose steps take {SLOWDOWN} times as long", ordinary, slower)


class Bench:
    """A server that has started and warmed up."""

    def __init__(self, servers: Servers, subject: Subject):
        self.servers, self.subject = servers, subject
        self.url = subject.start(servers, subject.slots)
        self.random = random.Random(1)
        saturate(self.url, self.body, subject.slots, 3)

    def body(self) -> dict[str, Any]:
        words = self.random.choices(WORDS, k=self.random.choice(self.subject.prompt_words))
        return {
            "model": CHAT,
            "prompt": " ".join(words),
            "max_tokens": self.random.choice(self.subject.answer_tokens),
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def run(self, name: str, rate: float, requests: int) -> Tap:
        """Poisson arrivals at a steady rate, through a tap of their own."""
        (self.servers.folder / f"{name}.jsonl").unlink(missing_ok=True)
        tap = Tap(self.servers, self.url, *OBJECTIVES, name=name)
        offer(tap, self.url, self.body, poisson(self.random, [(rate, requests / rate)]))
        print(f"Run '{name}' at {describe(rate, report(tap))}", flush=True)
        return tap


def compare(title: str, before: Tap, after: Tap) -> None:
    print(f"\n{title}:", flush=True)
    subprocess.run([TOKENTAP, "compare", before.log, after.log], check=True)


if __name__ == "__main__":
    main()
