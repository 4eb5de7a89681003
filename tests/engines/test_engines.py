"""The tap agrees with vLLM, SGLang and Dynamo on a good day, and tells the truth on a bad one.

The tests of a server share one process of it, so the test that kills it comes last.
"""

import json
import subprocess
from collections import Counter
from statistics import mean
from urllib.request import Request, urlopen

import pytest

from calls import ENDLESS, PATHS, Call, tool
from engines import STARTUP, command, installed
from inference import CHAT, CONTEXT
from servers import PATIENCE
from tokentap import scrape

# The mean gap between tokens is the mean TPOT where all answers are equally long.
METRICS = {
    "vllm": {
        "input_tokens": "vllm:prompt_tokens_total",
        "cached_input_tokens": "vllm:prompt_tokens_cached_total",
        "output_tokens": "vllm:generation_tokens_total",
        "ttft": "vllm:time_to_first_token_seconds",
        "tpot": "vllm:request_time_per_output_token_seconds",
    },
    "sglang": {
        "input_tokens": "sglang:prompt_tokens_total",
        "cached_input_tokens": "sglang:cached_tokens_total",
        "output_tokens": "sglang:generation_tokens_total",
        "ttft": "sglang:time_to_first_token_seconds",
        "tpot": "sglang:inter_token_latency_seconds",
    },
    "dynamo": {
        "input_tokens": "dynamo_frontend_input_sequence_tokens_sum",
        "cached_input_tokens": "dynamo_frontend_cached_tokens_sum",
        "output_tokens": "dynamo_frontend_output_tokens_total",
        "ttft": "dynamo_frontend_time_to_first_token_seconds",
        "tpot": "dynamo_frontend_inter_token_latency_seconds",
    },
}
TOKENS = ["input_tokens", "cached_input_tokens", "output_tokens"]
HISTOGRAMS = {"ttft": "time_to_first_token_seconds", "tpot": "time_per_output_token_seconds"}
VERDICTS = {"completed": "good", "client_error": "excluded"}


class Growth:
    """How far the server's own metrics have risen since this was made."""

    def __init__(self, engine):
        self.url = engine.url
        self.names = METRICS[engine.name]
        self.before = self.read()

    def read(self):
        values = {key: scrape(self.url, self.names[key]) for key in TOKENS}
        for key in HISTOGRAMS:
            for part in "sum", "count":
                values[key, part] = scrape(self.url, f"{self.names[key]}_{part}")
        return values

    def now(self):
        return {key: value - self.before[key] for key, value in self.read().items()}


def assert_equal_totals(tap, growth):
    """A server may count a request a moment after its answer has ended."""
    tap.servers.wait_for(
        "the server to count the output",
        lambda: growth.now()["output_tokens"] >= tap.metric("output_tokens_total"),
    )
    served = growth.now()
    totals = {key: tap.metric(f"{key}_total") for key in TOKENS}
    assert totals == {key: served[key] for key in TOKENS}
    assert tap.metric("token_counts_total", source="usage") == 2 * tap.metric("requests_total")
    assert tap.metric("meter_faults_total") == 0


def assert_ended(record, outcome, call):
    verdict = VERDICTS.get(outcome, "failed")
    assert (record["outcome"], record["verdict"]) == (outcome, verdict), call.answer[-1500:]


def each_api(outcome, **exceptions):
    return dict.fromkeys(PATHS, outcome) | exceptions


def wait_for_output(tap, streams):
    tap.servers.wait_for(
        "output", lambda: tap.metric("requests_in_flight", phase="streaming") == streams
    )


@pytest.mark.parametrize("api", PATHS)
def test_the_token_totals_equal_the_servers_own(engine, tap, api):
    """No request asks for usage, and the second finds its prompt in the cache."""
    growth = Growth(engine)
    prompt = f"{api} " + "Tell me a long story. " * 30
    streams = [True, True, False]
    for count, stream in enumerate(streams, 1):
        call = Call(tap.url, api, prompt, stream=stream)
        assert call.answer.startswith("200")
        record = tap.records(count)[-1]
        assert_ended(record, "completed", call)
        assert (record["streamed"], record["output_tokens"]) == (stream, 8)

    assert_equal_totals(tap, growth)
    # Dynamo's cache would be in the worker, which is the stand-in's.
    assert (tap.metric("cached_input_tokens_total") > 0) == (engine.name != "dynamo")


def test_ttft_and_tpot_agree_with_the_servers_histograms_and_with_vllm_bench(engine, tap, tmp_path):
    growth = Growth(engine)
    requests = 16
    subprocess.run(
        [
            *command("vllm", "vllm", tmp_path),
            *("bench", "serve", f"--base-url={tap.url}", f"--endpoint={PATHS['chat']}"),
            *("--backend=openai-chat", f"--model={CHAT}", f"--tokenizer={installed('standin')}"),
            *("--dataset-name=random", "--random-input-len=1000", "--random-output-len=48"),
            *(f"--num-prompts={requests}", "--max-concurrency=4", "--disable-tqdm"),
            *("--save-result", f"--result-dir={tmp_path}", "--result-filename=bench.json"),
        ],
        stdout=subprocess.DEVNULL,
        timeout=STARTUP,
        check=True,
    )
    bench = json.loads((tmp_path / "bench.json").read_text())
    records = tap.records(requests)
    assert bench["completed"] == tap.metric("slo_verdicts_total", verdict="good") == requests
    assert_equal_totals(tap, growth)
    for key in "input_tokens", "output_tokens":
        assert bench[f"total_{key}"] == tap.metric(f"{key}_total")
        print(f"\n{engine.name}, {key}: {bench[f'total_{key}']}", end="")

    served = growth.now()
    for key, histogram in HISTOGRAMS.items():
        at_server = served[key, "sum"] / served[key, "count"]
        at_tap = tap.metric(f"{histogram}_sum") / tap.metric(f"{histogram}_count")
        at_client = bench[f"mean_{key}_ms"] / 1000
        means = f"server {at_server:.5f}, tap {at_tap:.5f}, benchmark {at_client:.5f}"
        print(f"\n{engine.name}, mean {key} in seconds: {means}", end="")
        assert at_tap == pytest.approx(mean(r[f"{key}_seconds"] for r in records), abs=1e-5)
        assert at_tap == pytest.approx(at_server, rel=0.1)
        assert at_tap == pytest.approx(at_client, rel=0.1)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_answer_that_opens_with_a_tool_call_has_its_true_tpot_or_none(engine, tap, api):
    """A parser holds back the call's first tokens. Only a running count tells how many."""
    name = "look_up_the_weather_of_a_city"
    arguments = {"city": "the town where the river runs past the old mill and down to the sea " * 3}
    said = json.dumps({"name": name, "arguments": arguments})
    growth = Growth(engine)
    prompt = f"[say]<tool_call>{said}</tool_call>[/say]"
    call = Call(tap.url, api, prompt, 200, tools=[tool(api, name)])
    events = call.events()

    [record] = tap.records(1)
    assert_ended(record, "completed", call)
    assert record["finish_reason"] == "tool_calls"
    assert_equal_totals(tap, growth)
    if (engine.name, api) == ("vllm", "chat"):
        running = [e["usage"]["completion_tokens"] for e in events if '"function"' in json.dumps(e)]
        timed = (record["duration_seconds"] - record["ttft_seconds"]) / record["tpot_seconds"]
        assert running[0] > 10
        # Chunks that arrive together are one event, so the first event may be a later chunk.
        assert running[-1] - round(timed) in running
    else:
        assert record["tpot_seconds"] is None, call.answer[-1500:]


@pytest.mark.parametrize("api", PATHS)
def test_a_prompt_that_is_too_long_is_the_clients_error(engine, tap, api):
    call = Call(tap.url, api, "7" * (CONTEXT + 100))
    assert "length" in call.answer or call.answer.startswith("400")

    [record] = tap.records(1)
    # Here SGLang calls it a `server_error`.
    blames_itself = (engine.name, api) == ("sglang", "responses")
    assert_ended(record, "upstream_error" if blames_itself else "client_error", call)
    if not blames_itself:
        assert (record["input_tokens"], record["output_tokens"]) == (None, None), call.answer
        assert tap.metric("input_tokens_total") == 0


def test_an_overload_is_rejected_and_has_no_tokens(engine, tap):
    calls = [Call(tap.url, "chat", limit=64) for _ in range(24)]
    served = sum('"length"' in call.answer for call in calls)
    assert 0 < served < len(calls)

    records = tap.records(len(calls))
    assert Counter((record["outcome"], record["verdict"]) for record in records) == {
        ("completed", "good"): served,
        ("rejected", "failed"): len(calls) - served,
    }, calls[-1].answer
    for record in records:
        if record["outcome"] == "rejected":
            assert (record["input_tokens"], record["output_tokens"]) == (None, None)
    assert tap.metric("output_tokens_total") == 64 * served


# `completed` stands where the server reports an abort as an ordinary end.
ABORTED = {
    "vllm": each_api("upstream_error", responses="completed", messages="truncated"),
    "sglang": each_api("upstream_error", messages="completed"),
    "dynamo": each_api("completed"),
}
ABORT_ROUTES = {"vllm": ("/abort_requests", {}), "sglang": ("/abort_request", {"abort_all": True})}


@pytest.mark.parametrize("api", PATHS)
def test_an_abort_fails_wherever_the_server_tells_of_it(engine, tap, api):
    # An ordinary answer shows the tap that this server gives finish reasons.
    assert Call(tap.url, api).answer.startswith("200")
    tap.records(1)
    if engine.name == "dynamo":
        call = Call(tap.url, api, "[abort 5]", ENDLESS)
    else:
        call = Call(tap.url, api, limit=ENDLESS)
        wait_for_output(tap, 1)
        path, body = ABORT_ROUTES[engine.name]
        headers = {"content-type": "application/json"}
        abort = Request(engine.url + path, json.dumps(body).encode(), headers)
        urlopen(abort, timeout=PATIENCE).close()
    assert call.answer.startswith("200")

    record = tap.records(2)[-1]
    assert_ended(record, ABORTED[engine.name][api], call)
    assert 0 < record["output_tokens"] < ENDLESS


KILLED = {
    "vllm": each_api("upstream_error", responses="truncated"),
    "sglang": each_api("truncated"),
    "dynamo": each_api("upstream_error"),
}


def test_a_killed_engine_fails_every_open_request(engine, tap):
    calls = {api: Call(tap.url, api, limit=ENDLESS) for api in PATHS}
    wait_for_output(tap, len(calls))
    engine.kill_worker()

    records = {record["request_id"]: record for record in tap.records(len(calls))}
    for api, call in calls.items():
        assert_ended(records[api], KILLED[engine.name][api], call)
        assert records[api]["output_tokens"] > 0

    # vLLM and SGLang exit. Dynamo's front end stays, and forgets the model.
    status = "404" if engine.name == "dynamo" else "502"
    tap.servers.wait_for(status, lambda: Call(tap.url, "chat").answer.startswith(status))
    last = tap.records(tap.metric("requests_started_total"))[-1]
    assert last["outcome"] == ("client_error" if engine.name == "dynamo" else "unreachable")
