"""Under a real memory limit, a tokenizer that the server names never ends the tap."""

import os
import re

import pytest

from containers import MIB, TRAFFIC, status
from inference import CHAT, models
from stubs import site

UNIGRAM = os.environ["TOKENTAP_TEST_UNIGRAM"]
KILLED = 137


@pytest.fixture(scope="module")
def vllm():
    """As much of vLLM as names a tokenizer."""
    model = {"id": "model", "owned_by": "vllm", "root": "/model", "parent": None}
    with site({"/v1/models": {"data": [model]}}) as port:
        yield f"--upstream=http://127.0.0.1:{port}"


# The tap fits into the first limit, and the tokenizer only into the second.
@pytest.mark.parametrize(
    ("folder", "tight", "ample"),
    [(models() / CHAT, 20 * MIB, 148 * MIB), (UNIGRAM, 64 * MIB, 576 * MIB)],
    ids=["BPE", "Unigram"],
)
def test_it_survives_the_least_limit_at_which_it_loads(start, podman, vllm, folder, tight, ample):
    def loads(memory):
        print(f"With {memory // MIB} MiB")
        tap = start(vllm, flags=[f"--volume={folder}:/model:ro"], memory=memory)
        state = tap.wait_for("discovery", lambda: re.search(r"/model \((.*)\)", tap.messages()))[1]
        assert re.search("chat template|too large for the tap's memory limit", state)
        assert status(f"{TRAFFIC}/v1/models") == 200
        podman.clear()
        return "chat template" in state

    refused, loaded = tight, ample
    for _ in range(5):
        middle = (refused + loaded) // 2
        refused, loaded = (refused, middle) if loads(middle) else (middle, loaded)
    assert tight < refused < loaded < ample


def test_the_limit_ends_a_tap_that_is_told_to_load_the_tokenizer(podman):
    def check(*flags):
        arguments = "check", "--upstream=http://127.0.0.1:8000", *flags
        mount = f"--volume={UNIGRAM}:/model:ro"
        return podman.run(mount, arguments=arguments, memory=64 * MIB).returncode

    assert (check(), check("--tokenizer=/model")) == (0, KILLED)
