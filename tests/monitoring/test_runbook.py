"""The runbook's commands as they are written."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fleet import start_tap
from project import ROOT, run
from servers import Servers
from upstream import INPUT, PREFILL, QUEUE

RUNBOOK = (ROOT / "docs/runbook.md").read_text()
OUTCOMES, OPEN, MISSES = re.findall(r"```sh\n(.+?)```", RUNBOOK, re.S)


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
