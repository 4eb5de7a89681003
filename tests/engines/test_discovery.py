"""`tokentap --upstream URL` alone, in front of servers with their default flags."""

import os
import subprocess
from collections.abc import Iterator

import pytest

from calls import Call
from engines import ENGINES, Engine, installed
from servers import Servers
from tokentap import TOKENTAP, Tap, scrape

# Dynamo names no tokenizer.
NAMES = [name for name in os.environ["TOKENTAP_TEST_ENGINES"].split() if name != "dynamo"]
INPUT_TOKENS = {"vllm": "vllm:prompt_tokens_total", "sglang": "sglang:prompt_tokens_total"}
PROMPTS = [
    "Hi",
    "Tell me a long story. " * 30,
    "¿Qué tal? 你好世界 🙂",
    'def f():\n\treturn "  "\n',
]


@pytest.fixture(scope="module", params=NAMES)
def plain(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Engine]:
    with Servers(tmp_path_factory.mktemp(request.param)) as servers:
        yield ENGINES[request.param](servers)


@pytest.fixture
def lone_tap(plain: Engine, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tap]:
    with Servers(tmp_path_factory.mktemp("tap")) as servers:
        tap = Tap(servers, plain.url, discover=True)
        servers.wait_for("the tokenizer", lambda: "with its chat template" in servers.log("tap"))
        yield tap


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_input_counts_are_exact_without_usage(plain: Engine, lone_tap: Tap, api: str) -> None:
    def served() -> float:
        return scrape(plain.url, INPUT_TOKENS[plain.name])

    for count, prompt in enumerate(PROMPTS, 1):
        before = served()
        events = Call(lone_tap.url, api, prompt).events()
        assert events
        assert not any(event.get("usage") for event in events)
        record = lone_tap.records(count)[-1]
        lone_tap.servers.wait_for("the server to count", lambda at=before: served() > at)
        assert record["input_tokens_source"] == record["output_tokens_source"] == "tokenizer"
        assert record["input_tokens"] == served() - before
        assert record["output_tokens"] == pytest.approx(8, abs=1)


def test_the_log_and_the_metrics_have_what_the_server_tells(plain: Engine, lone_tap: Tap) -> None:
    assert Call(lone_tap.url, "chat").answer.startswith("200")
    [record] = lone_tap.records(1)
    assert (record["engine"], record["kv_tokens"]) == (plain.name, 65536)
    assert record["slots"] == {"vllm": None, "sglang": 4096}[plain.name]
    assert lone_tap.metric("upstream_info", version=record["engine_version"]) == 1
    assert lone_tap.metric("upstream_kv_tokens") == 65536
    assert lone_tap.metric("http_responses_total") == 1


def test_the_probe_finds_the_tokenizer(plain: Engine) -> None:
    found = subprocess.check_output(
        [TOKENTAP, "check", "--upstream", plain.url, "--probe"], text=True
    )
    assert f"{installed('standin')} (with its chat template)" in found
    assert "--tokenizer" not in found
    assert "--kv-tokens" not in found
