"""The dashboards' JSON, by the rules of Grafana's dashboard linter and a few of our own."""

import json
import re
import sys

import pytest

from project import DASHBOARDS, ROOT, is_of_an_engine, kustomize, panels, run

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
SELECTOR = re.compile(r"(\w+\()?([\w:]+)\{([^}]*)\}(?:\[([^\]]+)\])?")

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def queries(dashboard):
    return [target["expr"] for panel in panels(dashboard) for target in panel["targets"]]


def test_the_json_is_what_its_source_generates(tmp_path):
    run(sys.executable, ROOT / "dashboards/source/generate.py", tmp_path)
    generated = {file.stem: json.loads(file.read_text()) for file in tmp_path.iterdir()}
    assert generated == DASHBOARDS, "run dashboards/source/generate.py"


def test_every_dashboard_has_a_config_map():
    maps = kustomize(ROOT / "dashboards").values()
    shipped = {name: json.loads(text) for item in maps for name, text in item["data"].items()}
    assert shipped == {f"tokentap-{name}.json": board for name, board in DASHBOARDS.items()}


@each_dashboard
def test_everything_reads_from_the_one_chosen_data_source(dashboard):
    variables = dashboard["templating"]["list"]
    sources = [(v["name"], v["query"]) for v in variables if v["type"] == "datasource"]
    assert sources == [("datasource", "prometheus")]
    readers = [v for v in variables if v["type"] == "query"]
    readers += [reader for panel in panels(dashboard) for reader in [panel, *panel["targets"]]]
    assert all(reader["datasource"] == SOURCE for reader in readers)


@each_dashboard
def test_variables_are_defined_and_used(dashboard):
    defined = {variable["name"] for variable in dashboard["templating"]["list"]}
    used = set(re.findall(r"\$([a-z]\w*)", " ".join(queries(dashboard))))
    assert used == defined - {"datasource"}


@each_dashboard
def test_every_selector_is_filtered_and_every_counter_is_a_rate(dashboard):
    for query in queries(dashboard):
        assert not re.search(r"tokentap_|process_|vllm:|sglang:", SELECTOR.sub("", query)), query
        for function, metric, matchers, window in SELECTOR.findall(query):
            job, instance = (
                ("engine_job", "engine") if is_of_an_engine(metric) else ("job", "instance")
            )
            assert matchers.startswith(f'job=~"${job}", instance=~"${instance}"'), query
            is_counter = metric.endswith(("_total", "_bucket", "_sum", "_count"))
            assert is_counter == (function in ("rate(", "increase(")), query
            assert window in ("", "$__rate_interval", "$__range", "$window", "$period"), query


@each_dashboard
def test_panels_tile_the_grid(dashboard):
    for key in "id", "title":
        assert len({panel[key] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    cells = [
        (y, x)
        for place in (panel["gridPos"] for panel in dashboard["panels"])
        for y in range(place["y"], place["y"] + place["h"])
        for x in range(place["x"], place["x"] + place["w"])
    ]
    assert sorted(cells) == [divmod(cell, 24) for cell in range(len(cells))]
    assert len(cells) % 24 == 0
