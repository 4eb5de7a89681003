"""Sharing connections to a real server costs no client its request."""

import json
from urllib.request import urlopen

from servers import PATIENCE
from tokentap import Tap

REQUESTS = 60


def test_streams_back_to_back_all_reach_llama_cpp(servers, llama):
    """It closes its connection after each stream, and a request sent just then would be lost."""
    tap = Tap(servers, llama)
    body = json.dumps({"prompt": "Hi", "max_tokens": 1, "stream": True}).encode()
    for _ in range(REQUESTS):
        with urlopen(f"{tap.url}/v1/completions", body, PATIENCE) as answer:
            assert answer.read().endswith(b"data: [DONE]\n\n")
    assert {record["outcome"] for record in tap.records(REQUESTS)} == {"completed"}
