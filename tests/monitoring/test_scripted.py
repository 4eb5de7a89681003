"""The autoscaler and the panels on scripted forecasts and incidents, which `promtool` evaluates."""

import json
import re
from pathlib import Path

import pytest

from project import CONFIG, DASHBOARDS, ROOT, kustomize, panels, run

FORECAST = "tokentap_capacity_forecast_requests_per_second"


def replica(name, rate, used=None, job="inference/tokentap", upstream="vllm", **bounds):
    """Five minutes of a tap with this many requests a second, utilization and forecast."""
    labels = f'job="{job}",instance="{name}",upstream="{upstream}"'
    series = {
        f"tokentap_requests_started_total{{{labels}}}": f"0+{60 * rate}x5",
        f"tokentap_upstream_info{{{labels}}}": "1x5",
    }
    for bound, value in bounds.items():
        series[f'{FORECAST}{{{labels},bound="{bound}"}}'] = f"{value}x5"
    if used is not None:
        series[f"tokentap_utilization_ratio{{{labels}}}"] = f"{used}x5"
        series[f"tokentap_headroom_ratio{{{labels}}}"] = f"{1 / max(used, 0.01)}x5"
    return series


def assert_answers(folder, series, answers):
    """`answers` has a value for each query, or None where it must be empty."""
    checks = [
        {
            "expr": query,
            "eval_time": "5m",
            "exp_samples": [] if value is None else [{"labels": "{}", "value": value}],
        }
        for query, value in answers.items()
    ]
    inputs = [{"series": key, "values": values} for key, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (folder / "test.yml").write_text(json.dumps({"tests": [test]}))
    run("promtool", "test", "rules", folder / "test.yml")


KNOWN = replica("a", 12, 1.25, low=10, estimate=12, high=15)
# The answers of the triggers `forecast` and `arrivals`.
FLEETS = {
    "every replica has a forecast": (KNOWN | replica("b", 100, 0.5), 1.75, 0),
    "a new replica has none": (KNOWN | replica("b", 6), 1.875, 0),
    "all are idle": (replica("a", 0, 0), 0, 0),
    "none has one": (replica("a", 12) | replica("b", 8), None, 20),
    "only other fleets have one": (
        replica("a", 12) | replica("a", 5, 1, "other/tokentap") | replica("b", 5, 1, upstream="q"),
        None,
        12,
    ),
    "no tap is scraped": (replica("a", 5, job="other/tokentap"), None, None),
}


@pytest.mark.parametrize("name", FLEETS)
def test_the_autoscaler_uses_the_forecast_or_else_the_arrivals(tmp_path, name):
    series, forecast, arrivals = FLEETS[name]
    scaler = kustomize(CONFIG / "kubernetes/autoscaling")["ScaledObject", "vllm"]
    triggers = {trigger["name"]: trigger["metadata"] for trigger in scaler["spec"]["triggers"]}
    answers = {triggers["forecast"]["query"]: forecast, triggers["arrivals"]["query"]: arrivals}
    assert_answers(tmp_path, series, answers)
    # An empty answer is otherwise an error, which keeps a fleet from ever shrinking.
    assert triggers["forecast"]["ignoreNullValues"] == "true"
    assert triggers["arrivals"]["ignoreNullValues"] == "false"


def queries(dashboard, title):
    """A panel's queries in their order, each added up, with every filter on All."""
    [panel] = [panel for panel in panels(DASHBOARDS[dashboard]) if panel["title"] == title]
    windows = (re.sub(r"\[\$\w+\]", "[2m]", target["expr"]) for target in panel["targets"])
    return ["sum(" + re.sub(r"\$\w+", ".+", query) + ")" for query in windows]


@pytest.mark.parametrize(
    ("dashboard", "title", "answers"),
    [
        ("capacity", "Offered load against the forecast range", [8, 8, 12, 30]),
        ("capacity", "Utilization by the forecast", [1.75]),
        ("capacity", "Replicas needed", [1.75, 3]),
        ("capacity", "Headroom", [0.8]),
        ("capacity", "Servers", [3, 256, 9000]),
        ("overview", "Incident", [2]),
        ("overview", "Incidents over time", [2]),
    ],
)
def test_a_panel_shows_the_script(tmp_path, dashboard, title, answers):
    series = KNOWN | replica("b", 8, 0.5, low=8, high=30) | replica("c", 4)
    for name in "ab":
        labels = f'job="inference/tokentap",instance="{name}",upstream="vllm"'
        series[f'tokentap_incident_info{{{labels},cause="hang"}}'] = "1x5"
        series[f"tokentap_upstream_slots{{{labels}}}"] = "256x5"
        series[f"tokentap_upstream_kv_tokens{{{labels}}}"] = "9000x5"
    assert_answers(tmp_path, series, dict(zip(queries(dashboard, title), answers, strict=True)))


@pytest.mark.parametrize(("cached", "share"), [("0x5", None), ("0+25x5", 0.25)])
def test_the_cache_share_is_unknown_until_a_server_reports_it(tmp_path, cached, share):
    labels = '{job="tokentap",instance="a",upstream="vllm"}'
    series = {
        f"tokentap_input_tokens_total{labels}": "0+100x5",
        f"tokentap_cached_input_tokens_total{labels}": cached,
    }
    [query] = queries("capacity", "Cache share")
    assert_answers(tmp_path, series, {query: share})


def test_the_scripted_names_are_the_taps_own():
    """A test in Rust holds that page to the code."""
    documented = re.findall(r"^\| `(tokentap_\w+)", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert set(re.findall(r"tokentap_\w+", Path(__file__).read_text())) <= set(documented)
