"""The runbook's commands as they are written, and the names of the panels that it sends to."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fleet import start_tap
from project import DASHBOARDS, ROOT, run
from servers import Servers
from upstream import INPUT, PREFILL, QUEUE

RUNBOOK = (ROOT / "docs/runbook.md").read_text()
MISSES, OPEN, OUTCOMES = re.findall(r"```sh\n(.+?)```", RUNBOOK, re.S)


def test_the_commands_show_a_miss_a_hang_and_a_renamed_model(tmp_path):
    with Servers(tmp_path) as servers, ThreadPoolExecutor(1) as pool:
        tap = start_tap(servers, "tap", "", f"--request-log={tmp_path}/requests.jsonl")

        def lines(command):
            command = command.replace("127.0.0.1:8401", tap.instance)
            return run("bash", "-o", "pipefail", "-c", command, cwd=tmp_path).splitlines()

        def listed(command):
            [line] = servers.wait_for(command, partial(lines, command))
            request = json.loads(line)
            # A misspelt field would be null.
            assert None not in request.values(), request
            return request

        tap.ask("voice", "llama", "acme", "answer")
        assert (
            listed(MISSES).items()
            >= {
                "verdict": "slow_start",
                "labels": {"tenant": "acme"},
                "input_tokens": INPUT,
                "queue_seconds": QUEUE,
                "prefill_seconds": PREFILL,
            }.items()
        )

        tap.upstream.working.clear()
        pool.submit(tap.ask, "chat", "renamed", "zenith", "answer")
        try:
            servers.wait_for("the request's model", lambda: "renamed" in "".join(lines(OPEN)))
            hung = listed(OPEN)
        finally:
            tap.upstream.working.set()
        assert (hung["labels"], hung["phase"]) == ({"tenant": "zenith"}, "waiting")

        refused = '1 {"outcome":"client_error","status":404,"model":"renamed"'
        servers.wait_for("the 404", lambda: refused in "".join(lines(OUTCOMES)))


def test_every_name_in_italics_is_on_a_dashboard_or_the_status_page():
    titles = {panel["title"] for board in DASHBOARDS.values() for panel in board["panels"]}
    titles |= {board["title"].removeprefix("tokentap / ") for board in DASHBOARDS.values()}
    status_page = "".join(file.read_text() for file in (ROOT / "src/view/admin/status").glob("*.rs"))
    titles |= set(re.findall(r'h\d \{ "(.+?)" \}', status_page))
    prose = " ".join(re.sub(r"```.+?```", "", RUNBOOK, flags=re.S).split())
    named = set(re.findall(r"(?<!\*)\*(\w[^*]+)\*(?!\*)", prose))
    # That one is a page of Prometheus.
    assert named - titles == {"Targets"}
