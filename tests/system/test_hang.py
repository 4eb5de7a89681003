"""A server that hangs burns its error budget while it hangs."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from clients import LIMIT, ask, chat
from inference import CHAT, CONTEXT, start_llama
from tokentap import Tap

# Only a silence can miss in the first class, and whole answers have none.
SETTINGS = """
windows = ["1h"]

[[slo]]
name = "default"
ttft = "10m"
tpot = "1m"
max_gap = "1s"

[[slo]]
name = "hurried"
match = { header = { x-class = "hurried" } }
ttft = "1s"
"""


def test_a_stopped_server_misses_at_once_and_each_request_counts_once(servers):
    tap = Tap(servers, start_llama(servers), settings=SETTINGS)
    llama, wait_for = servers.processes[CHAT], servers.wait_for

    def verdicts():
        names = "good", "stalled", "slow_start"
        counts = [tap.metric("slo_verdicts_total", verdict=name) for name in names]
        return counts, tap.metric("slo_verdicts_total")

    def attainment():
        return tap.metric("slo_attainment_ratio", slo="default")

    def silence(phase):
        return tap.metric("longest_silence_seconds", phase=phase)

    for _ in range(3):
        chat(tap.url, stream=False)
    tap.records(3)
    wait_for("full attainment", lambda: attainment() == 1)
    endless = ask(tap.url, stream=True, max_tokens=CONTEXT - 100, extra_body={"ignore_eos": True})
    next(chunk for chunk in endless if chunk.choices[0].delta.content)

    with ThreadPoolExecutor() as pool:
        llama.send_signal(signal.SIGSTOP)
        try:
            waiting = [
                pool.submit(lambda: list(ask(tap.url, "hurried", stream=True))) for _ in range(2)
            ]
            wait_for("three misses", lambda: verdicts() == ([3, 1, 2], 6))
            wait_for("attainment to fall", lambda: attainment() == pytest.approx(3 / 4))
            for phase, count in ("waiting", 2), ("streaming", 1):
                longer = max(silence(phase), 1) + 0.5
                wait_for("silence to grow", lambda p=phase, s=longer: silence(p) > s)
                assert tap.metric("requests_in_flight", phase=phase) == count
            assert tap.metric("requests_total") == len(tap.records()) == 3
        finally:
            llama.send_signal(signal.SIGCONT)
        for request in waiting:
            request.result()
    assert len(list(islice(endless, LIMIT))) == LIMIT
    endless.close()

    records = tap.records(6)
    assert Counter((record["outcome"], record["verdict"]) for record in records) == {
        ("completed", "good"): 3,
        ("completed", "slow_start"): 2,
        ("cancelled", "stalled"): 1,
    }
    wait_for("calm", lambda: tap.metric("requests_in_flight") == 0)
    wait_for("no silence", lambda: tap.metric("longest_silence_seconds") == 0)
    assert verdicts() == ([3, 1, 2], 6)
    assert attainment() == pytest.approx(3 / 4)
    for counter in "requests_started_total", "requests_total", "slo_class_verdicts_total":
        assert tap.metric(counter) == 6
    assert tap.metric("time_to_first_token_seconds_count") == 3
    assert tap.metric("output_tokens_total", slo="hurried") == 2 * LIMIT
    assert tap.metric("output_tokens_total") == sum(record["output_tokens"] for record in records)
