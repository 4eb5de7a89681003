"""PromQL returns what the clients of a real llama.cpp experienced."""

import json
import time
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from clients import LIMIT, USAGE, ask
from servers import PATIENCE
from tokentap import Tap

# No machine is too slow for the one class, and none fast enough for the other.
SETTINGS = """
windows = ["1h"]

[[slo]]
name = "default"
preset = "offline"

[[slo]]
name = "impossible"
match = { header = { x-class = "impossible" } }
ttft = "1ms"
"""
CLASSES = ["default", "impossible", "default", "impossible", "default"]
GOOD = CLASSES.count("default")


class Prometheus:
    def __init__(self, servers, tap):
        target = {"targets": [tap.admin.removeprefix("http://")]}
        job = {"job_name": "tokentap", "scrape_interval": "1s", "static_configs": [target]}
        (servers.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = "--config.file=prometheus.yml", "--web.listen-address=127.0.0.1:0"
        servers.start("prometheus", "prometheus", *flags, "--storage.tsdb.path=samples")
        self.url = servers.url("prometheus", 'Listening on" address')

    def value(self, query, at=None):
        parameters = urlencode({"query": query, "time": at or time.time()})
        with urlopen(f"{self.url}/api/v1/query?{parameters}", timeout=PATIENCE) as answer:
            series = json.load(answer)["data"]["result"]
        return float(series[0]["value"][1]) if series else None


class Witnessed(NamedTuple):
    """Seconds until the first and the last token: the server's are sooner than the tap's can be,
    and the client's later."""

    server_first: float
    server_last: float
    client_first: float
    client_last: float


def witness(url, slo):
    start, times = time.monotonic(), []
    for chunk in ask(url, slo, **USAGE):
        if chunk.choices and chunk.choices[0].delta.content:
            times.append(time.monotonic() - start)
    assert len(times) == chunk.usage.completion_tokens == LIMIT
    prefill, decode = chunk.timings["prompt_ms"] / 1000, chunk.timings["predicted_ms"] / 1000
    return Witnessed(prefill, prefill + decode, times[0], times[-1])


class Run:
    def __init__(self, servers, llama):
        self.launched = time.monotonic()
        tap = Tap(servers, llama, settings=SETTINGS, name="scraped-tap")
        self.listening = time.monotonic()
        self.prometheus = Prometheus(servers, tap)
        self.witnessed = [witness(tap.url, slo) for slo in CLASSES]
        self.records = sorted(tap.records(len(CLASSES)), key=lambda record: record["time"])

        self.ended, ended = time.monotonic(), time.time()
        later = f"timestamp(tokentap_build_info) > {ended}"
        scraped = servers.wait_for("a later scrape", lambda: self.prometheus.value(later))
        # Every query reads this one scrape, whatever becomes of the next.
        self.queried, self.at = time.monotonic(), scraped + 0.001

    def value(self, query):
        return self.prometheus.value(query, self.at)

    def mean(self, histogram):
        return self.value(f"sum(tokentap_{histogram}_sum) / sum(tokentap_{histogram}_count)")


@pytest.fixture(scope="module")
def run(shared, llama):
    return Run(shared, llama)


def test_the_taps_times_lie_between_the_servers_and_the_clients(run):
    for record, seen in zip(run.records, run.witnessed, strict=True):
        ttft, duration = record["ttft_seconds"], record["duration_seconds"]
        assert seen.server_first <= ttft <= seen.client_first
        assert seen.server_last <= duration <= seen.client_last
        assert record["tpot_seconds"] == pytest.approx((duration - ttft) / (LIMIT - 1), abs=1e-6)


@pytest.mark.parametrize(
    ("histogram", "field"),
    [
        ("time_to_first_token_seconds", "ttft_seconds"),
        ("time_per_output_token_seconds", "tpot_seconds"),
        ("request_duration_seconds", "duration_seconds"),
    ],
)
def test_promql_returns_the_latencies(run, histogram, field):
    truth = sorted(record[field] for record in run.records)
    assert run.value(f"sum(tokentap_{histogram}_count)") == len(truth)
    assert run.mean(histogram) == pytest.approx(sum(truth) / len(truth), abs=2e-6)

    # A percentile is known only to its bucket, and no edge is over 2.5 times the one before.
    median = run.value(f"histogram_quantile(0.5, sum by (le) (tokentap_{histogram}_bucket))")
    assert 1 / 2.5 <= median / truth[len(truth) // 2] <= 2.5


def test_promql_returns_goodput_and_throughput(run):
    assert run.value('sum(tokentap_slo_verdicts_total{verdict="good"})') == GOOD
    assert run.value('sum(tokentap_slo_verdicts_total{verdict="slow_start"})') == 2
    assert run.value("sum(tokentap_good_output_tokens_total)") == GOOD * LIMIT
    assert run.value('tokentap_slo_attainment_ratio{slo="default"}') == 1
    assert run.value('tokentap_slo_attainment_ratio{slo="impossible"}') == 0

    # The window is longer than the tap's life, so rates are over its uptime at the scrape.
    goodput = run.value("sum(tokentap_goodput_requests_per_second)")
    assert run.ended - run.listening <= GOOD / goodput <= run.queried - run.launched
    for query, truth in {
        "tokentap_throughput_requests_per_second": len(CLASSES),
        'tokentap_throughput_tokens_per_second{direction="output"}': len(CLASSES) * LIMIT,
        "tokentap_goodput_tokens_per_second": GOOD * LIMIT,
    }.items():
        assert run.value(f"sum({query})") == pytest.approx(goodput / GOOD * truth)
