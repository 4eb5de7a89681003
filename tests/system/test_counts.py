"""The tap's token counts equal the servers' own, in every API that they serve."""

import pytest

import clients
from clients import Counts
from tokentap import Tap, scrape

# OpenAI's client calls the completions API deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:clients")

BOTH = [
    (clients.chat, "chat"),
    (clients.completions, "completion"),
    (clients.responses, "chat"),
    (clients.messages, "chat"),
]
GENERATING = [
    *(("llama", *api) for api in BOTH),
    ("llama", clients.llama_completion, "completion"),
    *(("ollama", *api) for api in BOTH),
    ("ollama", clients.ollama_chat, "chat"),
    ("ollama", clients.ollama_generate, "completion"),
]
CASES = [
    *((*case, stream) for case in GENERATING for stream in (True, False)),
    ("llama_embedding", clients.embeddings, "embedding", False),
    ("ollama", clients.embeddings, "embedding", False),
    ("ollama", clients.ollama_embed, "embedding", False),
]


@pytest.mark.parametrize(("server", "call", "operation", "stream"), CASES)
def test_the_log_and_the_metrics_have_the_servers_counts(
    request, servers, server, call, operation, stream
):
    tap = Tap(servers, request.getfixturevalue(server), "--slo-preset=offline")
    counts = call(tap.url, stream)
    generates = operation != "embedding"
    assert counts.input > 0
    assert (counts.output > 1) == generates

    [record] = tap.records(1)
    assert (record["outcome"], record["verdict"]) == ("completed", "good")
    assert (record["operation"], record["streamed"]) == (operation, stream)
    assert (record["input_tokens"], record["output_tokens"] or 0) == counts
    assert record["input_tokens_source"] == "usage"
    assert record["output_tokens_source"] == "usage" or not generates
    assert (record["ttft_seconds"] is not None) == stream
    assert (record["tpot_seconds"] is not None) == stream

    assert (tap.metric("input_tokens_total"), tap.metric("output_tokens_total")) == counts
    assert tap.metric("meter_faults_total") == 0


def test_the_totals_equal_llama_cpps_own_metrics(servers, llama):
    """Also for streams that did not ask for usage, and with the prompt cache at work."""

    def served():
        names = "prompt_tokens_total", "tokens_predicted_total"
        return Counts(*(scrape(llama, f"llamacpp:{name}") for name in names))

    tap, before = Tap(servers, llama), served()
    for stream in True, True, False:
        list(clients.ask(tap.url, stream=stream))
    tap.records(3)

    cached = tap.metric("cached_input_tokens_total")
    assert cached > 0
    computed = tap.metric("input_tokens_total") - cached
    expected = Counts(before.input + computed, before.output + tap.metric("output_tokens_total"))
    servers.wait_for(f"llama.cpp to count {expected}", lambda: served() == expected)
