"""Known traffic through three taps: what the panels show, and who is paged when a server hangs."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import urlopen

import pytest

from fleet import Fleet
from project import (
    CONFIG,
    DASHBOARDS,
    RULES,
    is_of_an_engine,
    is_scripted,
    kustomize,
    panels,
    run,
)
from servers import Servers
from upstream import CACHED, INPUT, OUTPUT, PREFILL, QUEUE, TTFT

pytestmark = pytest.mark.xdist_group("fleet")

GOOD_A = ("chat", "llama", "acme", "answer")
GOOD_B = ("chat", "qwen", "zenith", "answer")
FAILED = ("chat", "qwen", "zenith", "fail")
SLOW = ("voice", "llama", "acme", "answer")
# For each tap. They differ, so that a mean of the taps' ratios is not the fleet's ratio.
TRAFFIC = [
    {GOOD_A: 20, GOOD_B: 2, FAILED: 0, SLOW: 1},
    {GOOD_A: 8, GOOD_B: 4, FAILED: 1, SLOW: 1},
    {GOOD_A: 2, GOOD_B: 0, FAILED: 3, SLOW: 2},
]


class Measured:
    """A stretch of time that holds all of TRAFFIC, and the dashboards as they show it."""

    def __init__(self, fleet):
        self.fleet = fleet
        # A model or tenant has a label only after its first success, so failures come last.
        self.sent = 0
        self.send([(tap, kind) for tap in fleet.taps for kind in (GOOD_A, GOOD_B)])
        for tap in fleet.taps:
            fleet.wait_for("the labels of voice", partial(self.earn_labels, tap))
        self.send([(tap, FAILED) for tap in fleet.taps])
        fleet.scraped(self.sent)

        start = time.time()
        fleet.scraped(self.sent)
        mixes = zip(fleet.taps, TRAFFIC, strict=True)
        self.took = self.send(
            [(t, k) for t, mix in mixes for k, n in mix.items() for _ in range(n)]
        )
        fleet.scraped(self.sent)
        # The longer the stretch, the less Prometheus extrapolates.
        fleet.wait_for("a stretch of 12 s", lambda: time.time() > start + 12)
        self.end = round(time.time(), 3)
        self.seconds = round(self.end - start, 3)
        self.window = f"{self.seconds * 1000:.0f}ms"
        fleet.scraped(self.sent)

        scrapes = fleet.query(f"tokentap_build_info[{self.window}]", time=self.end)
        covered = min(tap["values"][-1][0] - tap["values"][0][0] for tap in scrapes)
        self.extrapolation = self.seconds / covered - 1 + 1e-6

    def earn_labels(self, tap):
        """On a loaded machine the deadline can pass before the 2xx, and the miss is `other`."""
        self.send([(tap, SLOW)])
        with urlopen(f"http://{tap.instance}/metrics") as page:
            lines = page.read().decode().splitlines()
        return any(all(f'"{label}"' in line for label in SLOW[:3]) for line in lines)

    def send(self, requests):
        self.sent += len(requests)
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda request: request[0].ask(*request[1]), requests))

    def fill(self, dashboard, query, chosen):
        """Variables take their defaults, as in Grafana, but every window is the stretch."""
        values = {
            variable["name"]: variable.get("allValue") or variable["current"]["value"]
            for variable in dashboard["templating"]["list"]
            if variable["type"] != "datasource"
        }
        values |= dict.fromkeys(["__rate_interval", "__range", "window", "period"], self.window)
        return re.sub(r"\$(\w+)", lambda name: (values | chosen)[name[1]], query)

    def series(self, dashboard, target, **chosen):
        query = self.fill(dashboard, target["expr"], chosen)
        found = self.fleet.query(query, time=self.end)
        return [(series["metric"], float(series["value"][1])) for series in found]

    def shown(self, name, title, **chosen):
        """A panel's values by legend, or a table's by row and column."""
        [panel] = [panel for panel in panels(DASHBOARDS[name]) if panel["title"] == title]
        shown = {}
        for target in panel["targets"]:
            for labels, value in self.series(DASHBOARDS[name], target, **chosen):
                legend = self.fill(DASHBOARDS[name], target["legendFormat"], chosen)
                for label, text in labels.items():
                    legend = legend.replace("{{" + label + "}}", text)
                key = " ".join([*labels.values(), legend]) if panel["type"] == "table" else legend
                assert key not in shown
                shown[key] = value
        return shown

    def about(self, truth):
        return pytest.approx(truth, rel=self.extrapolation)

    def per_second(self, counts):
        return self.about({key: count / self.seconds for key, count in counts.items()})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("fleet")) as servers:
        yield Fleet(servers)


@pytest.fixture(scope="module")
def measured(fleet):
    return Measured(fleet)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_of_every_panel_returns_data(measured, name):
    dashboard = DASHBOARDS[name]
    for panel in panels(dashboard):
        for target in panel["targets"]:
            series = measured.series(dashboard, target)
            has_data = any(math.isfinite(value) for _, value in series)
            is_tested_elsewhere = is_of_an_engine(target["expr"]) or is_scripted(target["expr"])
            assert has_data or is_tested_elsewhere, (panel["title"], target)
            legend = measured.fill(dashboard, target["legendFormat"], {})
            named = set(re.findall(r"{{(\w+)}}", legend))
            assert all(named <= labels.keys() for labels, _ in series), (panel["title"], target)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_filter_offers_values(measured, name):
    for variable in DASHBOARDS[name]["templating"]["list"]:
        if variable.get("multi") and not is_of_an_engine(variable["query"]):
            query = measured.fill(DASHBOARDS[name], variable["query"], {})
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            assert measured.fleet.api(f"label/{label}/values", **{"match[]": series}), query


def test_the_tenants_label_is_found_whatever_it_is_called(measured):
    variables = DASHBOARDS["overview"]["templating"]["list"]
    [variable] = [variable for variable in variables if variable["name"] == "tenant_label"]
    metric = re.fullmatch(r"label_names\((\w+)\)", variable["query"])[1]
    names = [*measured.fleet.api("labels", **{"match[]": metric}), "job_title", "pod"]
    offered = [name for name in names if re.match(variable["regex"].strip("/"), name)]
    assert offered == ["tenant", "job_title"]


def test_tenants_are_ranked_by_their_true_load(measured):
    def shown(measure, **chosen):
        return measured.shown("overview", f"{measure} by tenant", **chosen)

    def per_second(acme, zenith):
        return measured.per_second({"acme": acme, "zenith": zenith})

    # A miss that is certain before its first 2xx is `other`, but none such is in the stretch.
    def named(values):
        assert values.pop("other", 0) == 0
        return values

    assert named(shown("Input tokens")) == per_second(34 * INPUT, 6 * INPUT)
    assert named(shown("Output tokens")) == per_second(34 * OUTPUT, 6 * OUTPUT)
    assert named(shown("Misses")) == per_second(4, 4)
    assert shown("Misses", tenant_label="slo") == measured.per_second({"chat": 4, "voice": 4})
    open_seconds = {name: mean * measured.seconds for name, mean in shown("Concurrency").items()}
    assert open_seconds["acme"] > 34 * TTFT
    assert open_seconds["zenith"] > 6 * TTFT
    assert sum(open_seconds.values()) < sum(measured.took) * (1 + measured.extrapolation)


def test_the_parts_of_the_time_to_first_token_add_up(measured):
    parts = measured.shown("overview", "Parts of the time to first token")
    assert (parts["queue"], parts["prefill"]) == pytest.approx((QUEUE, PREFILL))
    mean = measured.shown("overview", "Queue time")["tap time to first token"]
    assert sum(parts.values()) == pytest.approx(mean)
    assert mean > TTFT


def test_the_overview_shows_the_truth(measured):
    def shown(title, **chosen):
        return measured.shown("overview", title, **chosen)

    # Chat: 36 good and 4 failed, where 8 may miss. Voice: all 4 slow, where 0.4 may.
    assert shown("Attainment") == measured.about({"chat": 0.9, "voice": 0})
    assert shown("Attainment", model="qwen") == measured.about({"chat": 0.6})
    assert shown("Burn rate") == measured.about({"chat": 0.5, "voice": 10})
    assert shown("Budget left", slo="chat") == measured.about({"chat": 0.5})
    assert shown("Attainment against target", slo="chat") == measured.about(
        {"chat": 0.9, "chat target": 0.8}
    )
    assert shown("Offered load, throughput and goodput") == measured.per_second(
        {"offered": 44, "throughput": 40, "goodput": 36}
    )
    assert shown("Goodput", instance=measured.fleet.taps[0].instance) == measured.per_second(
        {"goodput": 22}
    )
    assert shown("Misses by reason") == measured.per_second(
        {"slow_start": 4, "failed": 4, "stalled": 0, "slow_tokens": 0, "slow_total": 0}
    )
    assert shown("Output tokens") == measured.per_second(
        {"throughput": 40 * OUTPUT, "goodput": 36 * OUTPUT}
    )
    assert shown("Input tokens") == measured.per_second({"all": 40 * INPUT, "cached": 40 * CACHED})
    shares = zip(measured.fleet.taps, [1, 13 / 14, 4 / 7], strict=True)
    assert shown("Completed share by tap") == measured.about(
        {f"{tap.instance} vllm": share for tap, share in shares}
    )
    budgets = shown("Budget by tenant", model="qwen")
    assert budgets["chat zenith Attainment %"] == measured.about(60)
    assert budgets["chat zenith Budget used %"] == measured.about(200)
    assert budgets["chat zenith Misses"] == measured.about(4)
    assert shown("Requests waiting") == {"waiting": 0}
    for table, row, truth in [
        ("By model", "llama", 30 / 34),
        ("By class", "chat", 36 / 40),
        ("By upstream", "vllm", 36 / 44),
        ("By tenant", "zenith", 6 / 10),
    ]:
        assert shown(table)[f"{row} Attainment %"] == measured.about(100 * truth)
    assert shown("By tenant", tenant_label="unset")["Attainment %"] == measured.about(3600 / 44)

    # A percentile is known only to its bucket, and neighbouring edges here are within 2.5 times.
    ttft = shown("Time to first token", slo="chat")
    assert TTFT / 2.5 <= ttft["p50"] <= ttft["p99"] <= 2.5 * max(measured.took)
    assert ttft["chat threshold"] == 60


def test_capacity_and_cost_show_the_truth(measured):
    def shown(title):
        return measured.shown("capacity", title)

    # The two taps that state costs have 6 accelerators at 12 an hour, and 36 answers, 34 good.
    spent = 12 * measured.seconds / 3600
    assert shown("Output per accelerator") == measured.per_second({"vllm": 36 * OUTPUT / 6})
    for title, answers in ("Cost of a million tokens", 36), ("Cost of a million good tokens", 34):
        assert shown(title) == measured.about({"vllm": spent / (answers * OUTPUT) * 1e6})
    assert shown("Cache share") == measured.about({"vllm": CACHED / INPUT})
    assert shown("Goodput against offered load") == measured.per_second(
        {"offered load": 44 / 3, "throughput": 40 / 3, "goodput": 36 / 3}
    )
    assert shown("Fleet") == {"vllm Replicas": 3, "vllm Accelerators": 6, "vllm Cost per hour": 12}
    in_flight = shown("Speed for each user against concurrency")["requests in flight"]
    open_seconds = in_flight * 3 * measured.seconds
    assert 40 * TTFT < open_seconds < sum(measured.took) * (1 + measured.extrapolation)


def test_the_taps_own_dashboard_shows_the_taps_alone(measured):
    assert list(measured.shown("tap", "Taps by version").values()) == [3]
    for title in "CPU", "Memory", "File descriptors", "Series", "Uptime":
        assert measured.shown("tap", title).keys() == {tap.instance for tap in measured.fleet.taps}


def test_the_autoscaler_reads_the_truth(measured):
    scaler = kustomize(CONFIG / "kubernetes/autoscaling")["ScaledObject", "vllm"]
    read = {}
    for trigger in scaler["spec"]["triggers"]:
        query = trigger["metadata"]["query"].replace("[2m]", f"[{measured.window}]")
        for series in measured.fleet.query(query, time=measured.end):
            read[trigger["name"]] = float(series["value"][1]) * measured.seconds
    assert "forecast" not in read
    assert read["arrivals"] == measured.about(44)
    assert 0 < read["waiting"] < sum(measured.took) * (1 + measured.extrapolation)


def test_every_series_that_a_rule_selects_is_exported(measured):
    for name, matchers in re.findall(r"(?<![:\w])(tokentap_\w+)(\{.*?\})?", RULES.read_text()):
        found = measured.fleet.query(f"last_over_time({name}{matchers}[1m])")
        assert found or is_scripted(name), (name, matchers)


def test_the_metrics_pass_promtool(measured):
    with urlopen(f"http://{measured.fleet.taps[0].instance}/metrics") as page:
        run("promtool", "check", "metrics", input=page.read().decode())


def test_a_hung_upstream_pages_and_its_recovery_resolves_the_page(measured):
    fleet = measured.fleet
    hung, pages = fleet.taps[1], fleet.pages
    assert not pages("TokentapUpstreamHung", "firing")
    assert not pages("TokentapBudgetBurningFast", "firing")

    hung.upstream.working.clear()
    with ThreadPoolExecutor(20) as pool:
        try:
            asked = [pool.submit(hung.ask, *SLOW) for _ in range(20)]
            burns = fleet.wait_for(
                "the burn's page", lambda: pages("TokentapBudgetBurningFast", "firing")
            )
            hangs = fleet.wait_for(
                "the hang's page", lambda: pages("TokentapUpstreamHung", "firing")
            )
            assert not any(request.done() for request in asked)
        finally:
            hung.upstream.working.set()

    assert {(page["labels"]["upstream"], page["labels"]["slo"]) for page in burns} == {
        ("vllm", "voice")
    }
    assert burns[0]["annotations"]["description"].startswith("100% of the requests of class voice")
    assert {page["labels"]["instance"] for page in hangs} == {hung.instance}
    assert hangs[0]["annotations"]["description"].startswith(
        f"20 requests have waited in vain for vllm behind {hung.instance}"
    )
    fleet.wait_for("the all-clear", lambda: pages("TokentapUpstreamHung", "resolved"))
    rules = [rule for group in fleet.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_a_renamed_model_pages_until_requests_complete(measured):
    fleet = measured.fleet
    tap = fleet.taps[0]

    def paged_after(model, status):
        for _ in range(5):
            tap.ask("chat", model, "acme", "answer")
        return fleet.pages("TokentapNothingCompletes", status)

    assert not fleet.pages("TokentapNothingCompletes", "firing")
    page, *_ = fleet.wait_for("the page", lambda: paged_after("renamed", "firing"))
    assert re.fullmatch(
        rf"\d+ requests to vllm( behind {tap.instance})? ended without completing in the last 3 .*",
        page["annotations"]["description"],
    )
    fleet.wait_for("the all-clear", lambda: paged_after("llama", "resolved"))
