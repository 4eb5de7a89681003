"""Raises the load on a real llama.cpp in stages, and checks the capacity that the report finds:
a steady run a little below it must hold, and one well above it must fail."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from inference import CHAT, start_llama
from servers import Servers
from tokentap import Tap

SLOTS = 4
TARGET = 0.99
OBJECTIVES = "--slo-ttft=1s", "--slo-tpot=500ms", f"--slo-target={TARGET}"
# Shares of the most that the server completes when it is never idle.
STAGES = 0.6, 0.75, 0.9, 1.05, 1.2
# Shares of the reported capacity.
BELOW, ABOVE = 0.9, 1.5
# A tenth more than the report needs for one stretch.
SECONDS, REQUESTS = 66, 1100
# Clients give up long after their miss is certain, which bounds the backlog of an overload.
GIVE_UP = 5.0

BODY = json.dumps(
    {"model": CHAT, "prompt": "Once upon a time", "max_tokens": 2, "temperature": 0, "stream": True}
)


def main() -> None:
    parser = argparse.ArgumentParser("benches/real/capacity", description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the logs")
    parser.add_argument("--seconds", type=float, help="cut each stage and run to this, as a trial")
    parser.add_argument("--capacity", type=float, help="skip the stages and check this rate")
    options = parser.parse_args()
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="tokentap-capacity-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {folder}", flush=True)

    with Servers(folder) as servers:
        bench = Bench(servers, options.seconds)
        capacity = options.capacity or bench.find_capacity()
        below, above = (
            bench.steady("below", BELOW * capacity),
            bench.steady("above", ABOVE * capacity),
        )
    if not below >= TARGET > above:
        sys.exit(f"Not confirmed: only the first steady run should reach {TARGET:.0%}.")
    print(f"Confirmed: {BELOW} times {capacity:.1f} requests/s held, and {ABOVE} times failed.")


class Bench:
    def __init__(self, servers: Servers, seconds: float | None):
        self.servers, self.seconds = servers, seconds
        self.llama = start_llama(servers, slots=SLOTS)
        self.random = random.Random(1)
        asyncio.run(saturate(self.llama, 2))

    def find_capacity(self) -> float:
        most = asyncio.run(saturate(self.llama, min(self.seconds or 10, 10)))
        rates = [share * most for share in STAGES]
        minutes = sum(map(self.length, rates)) / 60
        print(f"At most {most:.1f} requests/s; the stages take {minutes:.1f} minutes.", flush=True)
        tap = self.run("stages", rates)
        print(tap.report(), flush=True)
        capacity = upstream(tap)["capacity"]
        if not capacity or capacity["bound"] != "measured":
            sys.exit("The report has no measured capacity.")
        return float(capacity["requests_per_second"])

    def steady(self, name: str, rate: float) -> float:
        """Returns the attainment."""
        found = upstream(self.run(name, [rate]))
        print(
            f"Steady at {rate:.1f} requests/s: {found['attainment']:.2%} of {found['requests']} "
            f"good, {found['throughput']['requests_per_second']:.1f} completed a second, "
            f"p99 TTFT {found['ttft_seconds']['p99']:.2f} s",
            flush=True,
        )
        return float(found["attainment"])

    def run(self, name: str, rates: Iterable[float]) -> Tap:
        """Poisson arrivals at each rate in turn, through a tap of their own."""
        arrivals, now = [], 0.0
        for rate in rates:
            end = now + self.length(rate)
            while (now := now + self.random.expovariate(rate)) < end:
                arrivals.append(now)
        (self.servers.folder / f"{name}.jsonl").unlink(missing_ok=True)
        tap = Tap(self.servers, self.llama, *OBJECTIVES, name=name)
        asyncio.run(offer(tap.url, arrivals))
        tap.records(len(arrivals))
        # This waits behind any backlog, which must not spill into the next run.
        asyncio.run(request(self.llama, give_up=None))
        return tap

    def length(self, rate: float) -> float:
        return self.seconds or max(SECONDS, REQUESTS / rate)


def upstream(tap: Tap) -> Any:
    return json.loads(tap.report("--format=json"))["upstreams"][0]


async def saturate(url: str, seconds: float) -> float:
    """Requests a second, with one waiting behind each slot."""
    start, completed = time.monotonic(), 0

    async def client() -> None:
        nonlocal completed
        while time.monotonic() < start + seconds:
            await request(url, give_up=None)
            completed += 1

    await asyncio.gather(*(client() for _ in range(2 * SLOTS)))
    return completed / (time.monotonic() - start)


async def offer(url: str, arrivals: list[float]) -> None:
    """Each request leaves at its time, whatever became of the others."""
    start = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for arrival in arrivals:
            await asyncio.sleep(start + arrival - time.monotonic())
            requests.create_task(request(url, GIVE_UP))


async def request(url: str, give_up: float | None) -> None:
    """On a bare socket: an HTTP client in Python would take its CPU from the server."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(BODY)}\r\n\r\n{BODY}".encode()
    )
    try:
        await asyncio.wait_for(reader.read(), give_up)
    except (TimeoutError, ConnectionError):
        pass  # The tap counts it.
    finally:
        writer.close()


if __name__ == "__main__":
    main()
